// The passes over the pairs that compute gradients: the weighted kernel sums of the blocks XX, YY and XY, and the
// backward passes of mmd_scans.cpp.
#include "mmd_accumulator.h"

namespace PRECISION {
namespace {

// Multiplies each derivative by the sum of the pair's entries in `grad_matrix`.
template <class Number>
void scale_by_matrix(Tile& tile, const Number* grad_matrix) {
  const MatrixLayout layout(tile.problem, tile.a, tile.b);
  for (int i = 0; i < tile.a.row_count; ++i) {
    for (int j = 0; j < tile.b.row_count; ++j) {
      const Number mirror_grad = layout.is_symmetric ? grad_matrix[layout.get_mirror_offset(i, j)] : 0;
      tile.derivatives[i][j] *= grad_matrix[layout.get_offset(i, j)] + mirror_grad;
    }
  }
}

// Multiplies each derivative by 2 Σ grad_forms[w] · wᵢ wⱼ, summed over the weightings w.
void scale_by_weightings(Tile& tile, const Weightings& weightings, const double* grad_forms) {
  TileArray& factors = tile.values;  // the values are not needed
  for (int64_t first = 0; first < weightings.count; first += PANEL_ROWS) {
    const int count = std::min<int64_t>(PANEL_ROWS, weightings.count - first);
    alignas(CACHE_LINE_BYTES) TileArray row_factors;
    alignas(CACHE_LINE_BYTES) TileArray column_factors;
    for (int w = 0; w < count; ++w) {
      const double* row_weights = weightings.get_panel_weights(tile.problem, first + w, tile.a);
      const double scale = 2 * grad_forms[first + w];
      for (int i = 0; i < tile.a.row_count; ++i) {
        row_factors[w][i] = scale * row_weights[i];
      }
      std::fill(row_factors[w] + tile.a.row_count, row_factors[w] + PANEL_ROWS, 0);
      std::copy_n(weightings.get_panel_weights(tile.problem, first + w, tile.b), tile.b.row_count, column_factors[w]);
      std::fill(column_factors[w] + tile.b.row_count, column_factors[w] + PANEL_ROWS, 0);
    }
    for (int j = 0; j < tile.padded_columns; j += TILE_COLUMNS) {
      for (int i = 0; i < tile.padded_rows; i += STRIP_ROWS) {
        RealVector sums[STRIP_ROWS][TILE_VECTORS] = {};
        multiply_tile<DotProduct>(sums, &row_factors[0][i], 1, PANEL_ROWS, &column_factors[0][j], PANEL_ROWS, count);
        UNROLL
        for (int r = 0; r < STRIP_ROWS; ++r) {
          UNROLL
          for (int v = 0; v < TILE_VECTORS; ++v) {
            Real* target = &factors[i + r][j + v * LANES];
            store(target, first ? sums[r][v] + load(target) : sums[r][v]);
          }
        }
      }
    }
  }
  tile.for_each_vector(
      [&](int i, int j) { store(&tile.derivatives[i][j], load(&tile.derivatives[i][j]) * load(&factors[i][j])); });
}

}  // namespace

// Writes block_sums[problem][block], and each gradient of Σ block_factors · block_sums that is not null.
ENTRY_POINT(mmd_pair_sums)(PAIRS_PARAMETERS, int64_t total_count, const double* block_factors, int64_t factor_stride,
                           double* block_sums, Real* grad_x, Real* grad_y, double* grad_x_weights,
                           double* grad_y_weights, double* grad_bandwidths) {
  const Pairs pairs = orient_pairs(MAKE_PAIRS(), grad_x, grad_y);
  for_each_problem(pairs, {thread_count, poll_signals}, total_count, workspace, [&](Problem& problem) {
    double* problem_sums = block_sums + problem.index * BLOCK_COUNT;
    const Outputs outputs{problem_sums, {grad_x, grad_y}, {grad_x_weights, grad_y_weights}, grad_bandwidths};
    accumulate_pair_sums(problem, block_factors + problem.index * factor_stride, outputs);
  });
}

// The backward pass of mmd_gram, from `grad_values` unless it is null, and otherwise from `grad_squared_distances`.
ENTRY_POINT(mmd_gram_backward)(PAIRS_PARAMETERS, int64_t total_count, const Real* squared_distances,
                               const double* grad_values, const Real* grad_squared_distances, Real* grad_x,
                               Real* grad_y) {
  const Outputs outputs{nullptr, {grad_x, grad_y}, {}, nullptr};
  const Pairs pairs = orient_pairs(MAKE_PAIRS(), grad_x, grad_y);
  for_each_problem(pairs, {thread_count, poll_signals}, total_count, workspace, [&](const Problem& problem) {
    PairSumAccumulator(problem, nullptr, outputs).backpropagate(squared_distances, [&](Tile& tile) {
      if (grad_values) {
        tile.evaluate_kernel</*WITH_DERIVATIVES=*/true>(/*allow_offset=*/false);
        scale_by_matrix(tile, grad_values);
        return;
      }
      tile.for_each_vector([&](int i, int j) { store(&tile.derivatives[i][j], broadcast(1)); });
      scale_by_matrix(tile, grad_squared_distances);
      // The subgradient at r = 0 is 0, even if a square root in the user's kernel has given inf or NaN there.
      tile.for_each_vector([&](int i, int j) {
        const IntVector is_zero = load(&tile.squared_distances[i][j]) == 0.f;
        store(&tile.derivatives[i][j], is_zero ? RealVector{} : load(&tile.derivatives[i][j]));
      });
    });
  });
}

ENTRY_POINT(mmd_quadratic_forms_backward)(PAIRS_PARAMETERS, int64_t total_count, const double* weights,
                                          int64_t weighting_count, const Real* squared_distances,
                                          const double* grad_forms, Real* grad_x, Real* grad_y) {
  const Outputs outputs{nullptr, {grad_x, grad_y}, {}, nullptr};
  const Pairs pairs = orient_pairs(MAKE_PAIRS(), grad_x, grad_y);
  for_each_problem(pairs, {thread_count, poll_signals}, total_count, workspace, [&](const Problem& problem) {
    PairSumAccumulator(problem, nullptr, outputs).backpropagate(squared_distances, [&](Tile& tile) {
      tile.evaluate_kernel</*WITH_DERIVATIVES=*/true>(/*allow_offset=*/false);
      scale_by_weightings(tile, {weights, weighting_count}, grad_forms + problem.index * weighting_count);
    });
  });
}

}  // namespace PRECISION
