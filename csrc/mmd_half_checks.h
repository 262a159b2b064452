// Decides whether bfloat16 keeps a problem within the error bound of precision="half", which is 1e-2. One check
// precedes the sums, and one follows them.
#pragma once

#include <cmath>

#include "mmd_tile.h"

namespace PRECISION {

// Whether the caller and the shapes allow bfloat16.
INLINE bool allows_half_precision(const Pairs& pairs, bool x_needs_grad) {
  // With fewer features, the matmuls are too small a part of a tile to repay the rounding. Not tuned.
  constexpr int MIN_FEATURES = 256;
  if (!HAS_HALF_PRECISION || !(pairs.block_flags & HALF_PRECISION_FLAG)) return false;
  // The errors of the blocks cancel each other. Without YY, only the check of x's gradient shows that they are small.
  if (!pairs.has_block(XX) || !pairs.has_block(XY) || !(pairs.has_block(YY) || x_needs_grad)) return false;
  // A panel whose padding overlaps its next feature cannot be rounded.
  const auto is_padded = [](int stride) { return stride == pad_row_count(stride); };
  if (!is_padded(pairs.get_feature_stride(0)) || !is_padded(pairs.get_feature_stride(1))) return false;
  return pairs.d >= MIN_FEATURES && pairs.kernel != POLYNOMIAL;
}

// Sets the panel's `concentration`, from its unrounded points.
inline void measure_concentration(const Pairs& pairs, Panel& panel) {
  Float64Sum total;
  for (int i = 0; i < panel.row_count; i += LANES) {
    const RealVector norm = load(panel.norm + i);
    const RealVector inverse_norm = norm > 0.f ? 1.f / norm : RealVector{};
    RealVector sum{};
    for (int64_t k = 0; k < pairs.d; ++k) {
      const RealVector feature = load(panel.points + k * panel.stride + i);
      const RealVector fraction = feature * feature * inverse_norm;
      sum += fraction * fraction;
    }
    total.add(load(panel.weight + i) != 0.f ? sum : RealVector{});
  }
  panel.half.concentration = total.reduce_lanes();
}

// The rounding errors in r² average out only over many features, and an exponential kernel amplifies what remains.
// Returns false for a NaN or an infinite norm.
inline bool can_round_points(const Problem& problem) {
  // With the emulated product, a concentration of 1 gave errors of 2e-2 in the value, and the gradient's relative error
  // was 1.6e-3 · u · √concentration for the kernel exp(−u/2) or exp(−u).
  constexpr double MAX_CONCENTRATION = 0.25;
  constexpr double MAX_AMPLIFICATION = 3;

  double row_count = 0;
  double norm_sum = 0;
  double concentration_sum = 0;
  for (int64_t p = 0; p < problem.pairs.panel_count(); ++p) {
    const Panel& panel = problem.panels[p];
    concentration_sum += panel.half.concentration;
    for (int i = 0; i < panel.row_count; ++i) {
      const double is_used = panel.weight[i] != 0;
      row_count += is_used;
      norm_sum += is_used * panel.norm[i];
    }
  }
  const double concentration = concentration_sum / row_count;
  if (!std::isfinite(norm_sum) || !(concentration <= MAX_CONCENTRATION)) return false;
  const int64_t kernel = problem.pairs.kernel;
  if (kernel != RBF && kernel != LAPLACE) return true;

  const double sigma = *std::max_element(problem.parameters, problem.parameters + problem.pairs.parameter_count);
  const double squared_ratio = 2 * norm_sum / row_count / (sigma * sigma);  // the mean of r²/σ²
  const double u = kernel == RBF ? squared_ratio : std::sqrt(squared_ratio);
  return u * std::sqrt(concentration) <= MAX_AMPLIFICATION;
}

// Rounds the packed panels if that is accurate enough, and returns whether it did.
inline bool round_points(const Problem& problem) {
  problem.for_each_panel([&](Panel& panel) { measure_concentration(problem.pairs, panel); });
  if (problem.team.is_interrupted() || !can_round_points(problem)) return false;
  problem.for_each_panel([&](Panel& panel) { round_panel(problem.pairs, panel, problem.get_pooled_row(panel)); });
  return true;
}

// Rounds the coefficients P in `derivatives`, and adds to the panels' `error_variance`. The row sums must use them too,
// or the two terms of a pair's gradient would not cancel.
inline void round_coefficients(Tile& tile) {
  const int64_t first_row = tile.problem.get_pooled_row(tile.a);
  const int64_t first_column = tile.problem.get_pooled_row(tile.b);
  Float64Sum sum;
  tile.for_each_vector([&](int i, int j) {
    const RealVector coefficients = load(&tile.derivatives[i][j]);
    store(&tile.derivatives[i][j], round_with_dither(coefficients, first_row + i, first_column + j));
    // The gradient's term is P (zⱼ − zᵢ), in which P and one of the two points are rounded.
    const RealVector mean_norm = 0.5f * (tile.a.norm[i] + load(tile.b.norm + j));
    Float64Sum term;
    term.add(coefficients * (load(&tile.squared_distances[i][j]) + mean_norm));
    term.multiply(coefficients);
    sum.add(term);
  });
  const double variance = ROUNDING_ERROR * ROUNDING_ERROR * sum.reduce_lanes();
  tile.b.half.error_variance += variance;
  if (!tile.is_on_diagonal()) {
    tile.a.half.error_variance += variance;
  }
}

// Sets the panel's `squared_gradient`, from its rows of the output.
inline void measure_gradient(const Pairs& pairs, Panel& panel, const Real* gradient) {
  const int64_t size = panel.row_count * pairs.d;
  Float64Sum sum;
  for (int64_t k = 0; k < size; k += LANES) {
    const RealVector entries = load_partial(gradient + k, size - k);
    Float64Sum squares;
    squares.add(entries);
    squares.multiply(entries);
    sum.add(squares);
  }
  panel.half.squared_gradient = sum.reduce_lanes();
}

// False if the terms of the gradient have cancelled, as for near copies or for clusters of equal mass in x and y.
inline bool is_gradient_accurate(const Problem& problem, int side) {
  constexpr double MAX_ESTIMATED_ERROR = 7e-3;  // leaves room for the errors that can_round_points allows
  double error_variance = 0;
  double squared_gradient = 0;
  for (int64_t p = 0; p < problem.pairs.panel_count(); ++p) {
    const Panel& panel = problem.panels[p];
    if (panel.side != side) continue;
    error_variance += panel.half.error_variance;
    squared_gradient += panel.half.squared_gradient;
  }
  return error_variance <= MAX_ESTIMATED_ERROR * MAX_ESTIMATED_ERROR * squared_gradient;
}

}  // namespace PRECISION
