// The entry points that compute a distance from the data, apart from an estimate.
#include "mmd_median.h"
#include "mmd_scale.h"

namespace PRECISION {

// bandwidths[problem][k] = RMS distance * factors[k], or NaN if the distance is outside [min_distance, max_distance].
ENTRY_POINT(mmd_rms_bandwidths)(TEAM_PARAMETERS, const Real* x, const Real* y, const Real* x_weights,
                                const Real* y_weights, const Real* factors, int64_t batch_size, int64_t n, int64_t m,
                                int64_t d, int64_t factor_count, double min_distance, double max_distance,
                                Real* bandwidths) {
  constexpr int64_t MIN_PARALLEL_SIZE = 1 << 17;  // elements from which threads are used; set by hand
  const Pairs pairs{{x, y}, {x_weights, y_weights}, factors, batch_size, {n, m}, d};
  Team team(thread_count, poll_signals);
  const int64_t worker_count = batch_size * (n + m) * d < MIN_PARALLEL_SIZE ? 1 : thread_count;
  team.parallel_for(worker_count, batch_size, [&](int64_t problem, int64_t) {
    const double distance = compute_rms_distance(pairs, problem, team, batch_size == 1 ? worker_count : 1);
    scale_bandwidths(distance, min_distance, max_distance, factors, factor_count, bandwidths + problem * factor_count);
  });
}

// medians[problem] is the lower median of the non-zero distances among the pooled rows of positive weight. It is 0 if
// there is none, and NaN if some r² may not be finite. The kernel, its parameters and `block_flags` are ignored.
ENTRY_POINT(mmd_median_distance)(PAIRS_PARAMETERS, int64_t total_count, Real* medians) {
  Pairs pairs = MAKE_PAIRS();
  pairs.kernel = ENERGY;
  pairs.parameter_count = 0;
  pairs.block_flags = (1 << BLOCK_COUNT) - 1;
  for_each_problem(pairs, {thread_count, poll_signals}, total_count, workspace, [&](const Problem& problem) {
    prepare_panels(problem);
    medians[problem.index] = compute_median_distance(problem);
  });
}

}  // namespace PRECISION
