// A whole estimate in one call: the bandwidths from the data, the sums with their gradients, and the finished value.
#include <algorithm>
#include <numeric>
#include <vector>

#include "mmd_accumulator.h"
#include "mmd_median.h"
#include "mmd_scale.h"

namespace PRECISION {

// What is constant among calls of the same shapes and settings. backends/cpp/mmd.py packs it.
struct EstimateSpec {
  int64_t batch_size;
  int64_t n;
  int64_t m;
  int64_t d;
  int64_t kernel;
  int64_t block_flags;
  int64_t is_nonnegative;
  double block_factors[BLOCK_COUNT];
  double min_distance;  // a distance from the data that is outside these limits gives NaN bandwidths
  double max_distance;
};

#define ESTIMATE_PARAMETERS                                                                                           \
  TEAM_PARAMETERS, char *workspace, const EstimateSpec *spec, const Real *x, const Real *y, const Real *y_weights,    \
      const Real *parameters, int64_t parameter_count, int64_t parameter_stride, const double *offsets, Real *values, \
      Real *grad_x, Real *grad_y, Real *bandwidths
#define ESTIMATE_ARGUMENTS                                                                                     \
  thread_count, poll_signals, workspace, spec, x, y, y_weights, parameters, parameter_count, parameter_stride, \
      offsets, values, grad_x, grad_y, bandwidths

namespace {

// values[problem] = Σ block_factors · block sums + offsets[problem], and its gradients. `offsets` and the gradients may
// be null. So may `y_weights`, which require that block YY is omitted. Unless `bandwidths` is null, it receives the
// factors in `parameters` times compute_distance(problem), which runs while the problem's rows are in the cache.
template <class ComputeDistance>
void compute_estimate(ESTIMATE_PARAMETERS, bool allows_shards, ComputeDistance compute_distance) {
  const int64_t m = spec->m;
  const Pairs pairs{{x, y},  {nullptr, y_weights}, parameters,       spec->batch_size, {spec->n, m},
                    spec->d, parameter_count,      parameter_stride, spec->kernel,     spec->block_flags};
  Team team(thread_count, poll_signals);
  BatchSchedule schedule(orient_pairs(pairs, grad_x, grad_y), thread_count);
  if (allows_shards && !grad_y && !allows_half_precision(pairs, grad_x != nullptr)) {
    schedule.prefer_shards(team, BLOCK_COUNT);
  }
  const int64_t shard_count = schedule.pairs.shard_count;
  std::vector<double> shard_values(spec->batch_size * shard_count);
  const auto solve_problem = [&](Problem& problem) {
    const int64_t index = problem.index;
    std::vector<Real> problem_bandwidths(bandwidths ? parameter_count : 0);
    if (bandwidths) {
      scale_bandwidths(compute_distance(problem), spec->min_distance, spec->max_distance, parameters, parameter_count,
                       problem_bandwidths.data());
      problem.set_parameters(problem_bandwidths.data());
    }
    if (bandwidths && problem.shard_index == 0) {
      std::copy_n(problem.parameters, parameter_count, bandwidths + index * parameter_count);
    }
    double factors[BLOCK_COUNT];
    std::copy_n(spec->block_factors, BLOCK_COUNT, factors);
    if (y_weights) {
      factors[XY] *= m / std::accumulate(y_weights + index * m, y_weights + (index + 1) * m, 0.);
    }
    double block_sums[BLOCK_COUNT];
    accumulate_pair_sums(problem, factors, {block_sums, {grad_x, grad_y}});
    shard_values[index * shard_count + problem.shard_index] =
        std::inner_product(factors, factors + BLOCK_COUNT, block_sums, 0.);
  };
  for_each_shard(schedule, team, BLOCK_COUNT, workspace, solve_problem);

  for (int64_t index = 0; index < spec->batch_size; ++index) {
    const double* shards = &shard_values[index * shard_count];
    double value = std::accumulate(shards, shards + shard_count, offsets ? offsets[index] : 0.);
    if (spec->is_nonnegative) {
      value -= std::min(value, 0.);  // as in finish_estimate, −∞ gives NaN
    }
    values[index] = value;
  }
}

}  // namespace

// compute_estimate with the RMS distance.
ENTRY_POINT(mmd_estimate)(ESTIMATE_PARAMETERS) {
  compute_estimate(ESTIMATE_ARGUMENTS, /*allows_shards=*/true, [](const Problem& problem) {
    return compute_rms_distance(problem.pairs, problem.index, problem.team, problem.thread_count);
  });
}

// compute_estimate with the median distance, whose pass over the pairs saves r² for that of the sums.
ENTRY_POINT(mmd_median_estimate)(ESTIMATE_PARAMETERS) {
  compute_estimate(ESTIMATE_ARGUMENTS, /*allows_shards=*/false, [grad_x](Problem& problem) {
    prepare_panels(problem);
    if (!allows_half_precision(problem.pairs, grad_x != nullptr)) {  // rounded points have other close pairs
      problem.enable_saved_distances();
    }
    return compute_median_distance(problem);
  });
}

}  // namespace PRECISION
