// Accumulates the weighted kernel sums of one problem and their gradients.
#pragma once

#include "mmd_half_checks.h"
#include "mmd_tile.h"

namespace PRECISION {
namespace {

// Σ wᵢ wⱼ get_term(i, j) over the tile.
template <class GetTerm>
INLINE double sum_weighted_tile(const Tile& tile, GetTerm get_term) {
  Float64Sum sum;
  for (int j = 0; j < tile.padded_columns; j += LANES) {
    Float64Sum column_sums = sum_weighted_rows(tile.padded_rows, tile.a.weight, [&](int i) { return get_term(i, j); });
    column_sums.multiply(load(tile.b.weight + j));
    sum.add(column_sums);
  }
  return sum.reduce_lanes();
}

// Rows of `source` past `row_count` are read as 0.
void transpose_tile(const TileArray& source, int row_count, int column_count, TileArray& target) {
  for (int i = 0; i < pad_row_count(row_count); i += LANES) {
    for (int j = 0; j < column_count; j += LANES) {
      if (i + LANES <= row_count) {
        transpose_tile_block(source, i, j, /*row_count=*/i + LANES, target);
      } else {
        transpose_tile_block(source, i, j, row_count, target);
      }
    }
  }
}

// Returns Σ wᵢ wⱼ k over the tile, without its `value_offset`. If WITH_COEFFICIENTS, it writes scale · wᵢ wⱼ times each
// derivative to `derivatives`. With `keeps_values`, it writes `values`.
template <bool WITH_COEFFICIENTS>
double sum_kernel(Tile& tile, Real scale, bool keeps_values) {
  const Real* row_weights = tile.a.weight;
  const Real* column_weights = tile.b.weight;
  const bool skips_diagonal = tile.is_on_diagonal() && !tile.problem.pairs.has_diagonal();
  const int unit_weight_count = tile.problem.pairs.weights[tile.a.side] ? 0 : tile.a.row_count;
  const auto add_strip = [=, &tile](Float64Sum sum, int i, int j, KernelStrip strip) INLINE_LAMBDA {
    if (skips_diagonal) {
      UNROLL
      for (int r = 0; r < STRIP_ROWS; ++r) {
        strip.values[r] = get_lane_indices() == i + r - j ? RealVector{} : strip.values[r];
      }
    }
    if (keeps_values) {
      UNROLL
      for (int r = 0; r < STRIP_ROWS; ++r) {
        store(&tile.values[i + r][j], strip.values[r]);
      }
    }
    if (i + STRIP_ROWS > unit_weight_count) {
      UNROLL
      for (int r = 0; r < STRIP_ROWS; ++r) {
        strip.values[r] *= row_weights[i + r];
        strip.slopes[r] *= row_weights[i + r];
      }
    }
    const RealVector weights = load(column_weights + j);
    if (WITH_COEFFICIENTS) {
      const RealVector column_scales = weights * (scale * strip.slope_factor);
      UNROLL
      for (int r = 0; r < STRIP_ROWS; ++r) {
        store(&tile.derivatives[i + r][j], strip.slopes[r] * column_scales);
      }
    }
    sum.add(((strip.values[0] + strip.values[1]) + (strip.values[2] + strip.values[3])) * weights);
    return sum;
  };
  return tile.fold_kernel(/*allow_offset=*/IS_FLOAT32, Float64Sum{}, add_strip).reduce_lanes();
}

// An output that is not required is null. Arrays of two are indexed by side.
struct Outputs {
  double* block_sums;  // of one problem. The other arrays hold the whole batch
  Real* grad_points[2];
  double* grad_weights[2];
  double* grad_bandwidths;
};

// A side that needs a gradient becomes the columns, whose gradient needs no transposition.
inline Pairs orient_pairs(Pairs pairs, const Real* grad_x, const Real* grad_y) {
  pairs.column_side = grad_y && !grad_x ? 1 : 0;
  return pairs;
}

// The problem's pairs must come from orient_pairs.
class PairSumAccumulator {
 public:
  // The gradients are those of Σ block_factors[block] · block_sums[block].
  PairSumAccumulator(const Problem& problem, const double* block_factors, const Outputs& outputs)
      : problem_(problem), pairs_(problem.pairs), block_factors_(block_factors), outputs_(outputs) {}

  // With `allow_half`, it returns false if the outputs must be computed again in full precision.
  bool compute_sums(bool allow_half) const {
    prepare_panels(problem_, [&](Panel& panel) { clear_gradients(panel); });
    const bool is_half = HAS_HALF_PRECISION && allow_half && round_points(problem_);
    problem_.for_each_tile([&](Panel& a, Panel& b, double* totals) { add_tile(a, b, totals); });
    if (outputs_.grad_points[0] || outputs_.grad_points[1]) {
      problem_.for_each_panel([&](Panel& panel) { write_gradient(panel); });
    }
    for (int side = 0; is_half && side < 2; ++side) {
      if (outputs_.grad_points[side] && !is_gradient_accurate(problem_, side)) return false;
    }
    const Real overflow_flag = problem_.compute_overflow_flag();
    for (int block = 0; block < BLOCK_COUNT; ++block) {
      outputs_.block_sums[block] = problem_.reduce_total(block) + overflow_flag;
    }
    if (!outputs_.grad_bandwidths) return true;
    for (int64_t s = 0; s < pairs_.parameter_count; ++s) {
      outputs_.grad_bandwidths[problem_.index * pairs_.parameter_count + s] = problem_.reduce_total(BLOCK_COUNT + s);
    }
    return true;
  }

  // The points' gradients of a sum over the pairs, for which set_derivatives(tile) writes the derivative in each r².
  // `squared_distances` is the matrix that the forward pass saved, or null.
  template <class SetDerivatives>
  void backpropagate(const Real* squared_distances, SetDerivatives set_derivatives) const {
    prepare_panels(problem_, [&](Panel& panel) { clear_gradients(panel); });
    problem_.for_each_tile([&](Panel& a, Panel& b, double*) {
      if (!outputs_.grad_points[b.side]) return;
      Tile tile = squared_distances ? Tile(problem_, a, b, squared_distances) : Tile(problem_, a, b);
      set_derivatives(tile);
      const Real scale = get_coefficient_scale(1);
      tile.for_each_vector([&tile, scale, a_weights = a.weight, b_weights = b.weight](int i, int j) {
        store(&tile.derivatives[i][j], load(&tile.derivatives[i][j]) * (scale * a_weights[i]) * load(b_weights + j));
      });
      add_point_gradients(tile, scale, /*rows_need_grad=*/outputs_.grad_points[a.side] && &a != &b);
    });
    problem_.for_each_panel([&](Panel& panel) { write_gradient(panel); });
  }

 private:
  const Problem& problem_;
  const Pairs& pairs_;
  const double* block_factors_;
  const Outputs& outputs_;

  INLINE bool weights_need_grad() const { return outputs_.grad_weights[0] || outputs_.grad_weights[1]; }

  INLINE bool needs_grad(const Panel& panel) const {
    return outputs_.grad_points[panel.side] && problem_.owns_panel(panel);
  }

  // A pair's coefficient P is this times wᵢ wⱼ and the kernel's derivative, in a sum that is multiplied by `factor`.
  Real get_coefficient_scale(double factor) const {
    return pairs_.kernel == POLYNOMIAL ? factor / pairs_.d : 2 * factor;
  }

  Real* get_gradient_row(const Panel& panel, int i) const {
    return outputs_.grad_points[panel.side] + (panel.first_row + i) * pairs_.d;
  }

  // Close pairs add directly to the output, so the first one zeroes the panel's rows.
  Real* get_initialized_gradient_row(Panel& panel, int i) const {
    if (!std::exchange(panel.has_close_pairs, true)) {
      std::fill_n(get_gradient_row(panel, 0), panel.row_count * pairs_.d, 0.f);
    }
    return get_gradient_row(panel, i);
  }

  void clear_gradients(Panel& panel) const {
    if (weights_need_grad()) {
      std::fill_n(outputs_.grad_weights[panel.side] + panel.first_row, panel.row_count, 0.);
    }
    if (!needs_grad(panel)) return;
    std::fill_n(panel.row_sum, pad_row_count(panel.row_count), 0.);
    std::fill_n(panel.gradient, pairs_.get_panel_size(panel.side), 0.f);
  }

  void add_tile(Panel& a, Panel& b, double* totals) const {
    Tile tile(problem_, a, b);
    const int block = Problem::get_block(a, b);
    const bool is_on_diagonal = &a == &b;
    const bool columns_need_grad = needs_grad(b);
    const bool rows_need_grad = needs_grad(a) && !is_on_diagonal;
    // Each pair of XX and YY counts twice. A tile on the diagonal holds both copies, and updates only its columns.
    const bool is_visited_twice = block == XX && !problem_.owns_panel(a);  // by two shards
    const double multiplicity = block != XY && !is_on_diagonal && !is_visited_twice ? 2 : 1;
    const double factor = block_factors_[block] * (block != XY ? 2 : 1);
    const Real scale = get_coefficient_scale(factor);
    if (columns_need_grad) {
      totals[block] += multiplicity * sum_kernel</*WITH_COEFFICIENTS=*/true>(tile, scale, weights_need_grad());
    } else {
      totals[block] += multiplicity * sum_kernel</*WITH_COEFFICIENTS=*/false>(tile, scale, weights_need_grad());
    }
    if (is_on_diagonal && !pairs_.has_diagonal()) {
      for (int i = 0; i < a.row_count; ++i) {
        tile.derivatives[i][i] = 0;
        // With u + t = 0, the pair adds nothing in add_center_gradient.
        if (pairs_.kernel == POLYNOMIAL) {
          tile.squared_distances[i][i] = -a.norm[i];
        }
      }
    }

    if (tile.value_offset) {
      totals[block] += multiplicity * add_constant_kernel(tile.value_offset, a, b, factor);
      if (!is_on_diagonal && weights_need_grad()) {
        add_constant_kernel(tile.value_offset, b, a, factor);
      }
    }
    if (outputs_.grad_bandwidths) {
      add_bandwidth_gradients(tile, multiplicity * block_factors_[block], totals + BLOCK_COUNT);
    }
    if (weights_need_grad()) {
      add_weight_gradient(tile.values, a, b, factor);
      if (!is_on_diagonal) {
        alignas(CACHE_LINE_BYTES) TileArray transposed;
        transpose_tile(tile.values, a.row_count, tile.padded_columns, transposed);
        add_weight_gradient(transposed, b, a, factor);
      }
    }
    if (columns_need_grad) {
      add_point_gradients(tile, scale, rows_need_grad);
    }
  }

  // For the kernel k = `constant`, in float64: adds to the gradient of b's weights, and returns the weighted sum.
  double add_constant_kernel(double constant, const Panel& a, const Panel& b, double factor) const {
    const bool skips_diagonal = &a == &b && !pairs_.has_diagonal();
    if (!pairs_.weights[a.side] && !pairs_.weights[b.side] && !weights_need_grad()) {
      return constant * (a.row_count - skips_diagonal) * b.row_count;
    }
    // Without the diagonal, the other rows' weight is a prefix plus a suffix sum. The total minus wⱼ could cancel.
    double suffix_sums[PANEL_ROWS + 1] = {};
    for (int i = a.row_count - 1; i >= 0; --i) {
      suffix_sums[i] = suffix_sums[i + 1] + a.weight[i];
    }
    double prefix_sum = 0;
    double sum = 0;
    for (int j = 0; j < b.row_count; ++j) {
      const double column_sum = constant * (skips_diagonal ? prefix_sum + suffix_sums[j + 1] : suffix_sums[0]);
      sum += column_sum * b.weight[j];
      if (weights_need_grad()) {
        outputs_.grad_weights[b.side][b.first_row + j] += factor * column_sum;
      }
      prefix_sum += b.weight[j];
    }
    return sum;
  }

  // Uses ∂u/∂σ = −u/σ for u = r/σ, and twice that for u = r²/σ².
  void add_bandwidth_gradients(const Tile& tile, double factor, double* totals) const {
    dispatch_radial_kernel(pairs_.kernel, [&](auto kernel) {
      using Profile = RadialProfile<decltype(kernel)::value>;
      const double power = takes_square_root(kernel) ? 1 : 2;
      for (int64_t s = 0; s < pairs_.parameter_count; ++s) {
        const Bandwidth bandwidth = problem_.bandwidths[s];
        const double sum = sum_weighted_tile(tile, [&](int i, int j) {
          const RealVector argument[] = {Profile::compute_argument(load(&tile.squared_distances[i][j]))};
          RealVector value[1];
          Profile::compute_values(argument, bandwidth, value);
          return Profile::compute_slope(value[0], argument[0] * bandwidth.scale);
        });
        totals[s] -= power * Profile::DERIVATIVE_FACTOR * factor / problem_.parameters[s] * sum;
      }
    });
  }

  // Adds to the gradient of b's weights.
  void add_weight_gradient(const TileArray& values, const Panel& a, const Panel& b, double factor) const {
    double sums[PANEL_ROWS] = {};
    for (int j = 0; j < b.row_count; j += LANES) {
      const auto get_value = [&](int i) { return load(&values[i][j]); };
      sum_weighted_rows(round_up(a.row_count, 4), a.weight, get_value).add_to(sums + j);
    }
    for (int j = 0; j < b.row_count; ++j) {
      outputs_.grad_weights[b.side][b.first_row + j] += factor * sums[j];
    }
  }

  // With the coefficients P in `derivatives`, a radial kernel gives column j the gradient Σᵢ P (zⱼ − zᵢ).
  void add_point_gradients(Tile& tile, Real scale, bool rows_need_grad) const {
    Panel& a = tile.a;
    Panel& b = tile.b;
    const bool is_polynomial = pairs_.kernel == POLYNOMIAL;
    if (is_polynomial) {
      add_center_gradient(tile.squared_distances, a, b, scale);
    } else if (!tile.is_direct) {
      add_close_pairs(tile, rows_need_grad);
    }
    if (is_rounded(a)) {
      round_coefficients(tile);
    }
    add_column_gradients(tile.derivatives, a, b, tile.is_direct);
    if (!rows_need_grad) return;

    TileArray& transposed = tile.values;  // the values are no longer needed
    transpose_tile(tile.derivatives, a.row_count, tile.padded_columns, transposed);
    add_column_gradients(transposed, b, a, tile.is_direct);
    if (!is_polynomial) return;
    transpose_tile(tile.squared_distances, a.row_count, tile.padded_columns, transposed);
    add_center_gradient(transposed, b, a, scale);
  }

  // Zeroes the coefficients of the close pairs, and adds their gradients from differences.
  void add_close_pairs(Tile& tile, bool rows_need_grad) const {
    const int64_t d = pairs_.d;
    for (int i = 0; tile.is_on_diagonal() && i < tile.a.row_count; ++i) {
      tile.derivatives[i][i] = 0;
    }
    for (int i = 0; tile.has_close_pairs && i < tile.a.row_count; ++i) {
      for (uint64_t bits = tile.close_pairs[i]; bits; bits &= bits - 1) {
        const int j = __builtin_ctzll(bits);
        const Real coefficient = std::exchange(tile.derivatives[i][j], 0.f);
        const Real* a_row = tile.a.source + i * d;
        const Real* b_row = tile.b.source + j * d;
        Real* grad_b = get_initialized_gradient_row(tile.b, j);
        Real* grad_a = rows_need_grad ? get_initialized_gradient_row(tile.a, i) : nullptr;
        for (int64_t k = 0; k < d && tile.squared_distances[i][j] != 0; k += LANES) {
          const RealVector term = coefficient * (load_partial(b_row + k, d - k) - load_partial(a_row + k, d - k));
          store_partial(grad_b + k, load_partial(grad_b + k, d - k) + term, d - k);
          if (grad_a) {
            store_partial(grad_a + k, load_partial(grad_a + k, d - k) - term, d - k);
          }
        }
      }
    }
  }

  // The polynomial kernel's gradient along the center: 3((s + v + u + t)² − (s + v)²); see Tile::fold_polynomial.
  void add_center_gradient(const TileArray& t, const Panel& a, Panel& b, Real scale) const {
    for (int j = 0; j < b.row_count; j += LANES) {
      const RealVector twice_s_plus_v = 2.f * (problem_.polynomial_offset + load(b.norm + j));
      Float64Sum sum = sum_weighted_rows(round_up(a.row_count, 4), a.weight, [&](int i) {
        const RealVector u_plus_t = a.norm[i] + load(&t[i][j]);
        return u_plus_t * (twice_s_plus_v + u_plus_t);
      });
      sum.multiply(load(b.weight + j));
      sum.add_to(b.row_sum + j, 3 * scale);
    }
  }

  void add_column_gradients(const TileArray& coefficients, const Panel& a, Panel& b, bool is_direct) const {
    alignas(CACHE_LINE_BYTES) TileArray words;
    if (is_rounded(a)) {
      pack_coefficients(coefficients, a.row_count, pad_row_count(b.row_count), words);
    }
    dispatch_strip_width(b.row_count, [&](auto vectors) {
      for (int j = 0; j < b.row_count; j += vectors * LANES) {
        if (is_direct) {
          add_differences<vectors>(coefficients, a, b, j);
        } else if (is_rounded(a)) {
          add_products<WordProduct, vectors>(words, a, b, j);
        } else {
          add_products<DotProduct, vectors>(coefficients, a, b, j);
        }
      }
    });
    if (is_direct || pairs_.kernel == POLYNOMIAL) return;
    constexpr int CHUNK_ROWS = 16;  // that are summed in the precision of Real
    const int row_count = a.row_count;
    for (int j = 0; j < b.row_count; j += LANES) {
      Float64Sum sum;
      for (int chunk_begin = 0; chunk_begin < row_count; chunk_begin += CHUNK_ROWS) {
        RealVector chunk_sum = sum_four_rows(coefficients, chunk_begin, j);
        UNROLL
        for (int i = 4; i < CHUNK_ROWS; i += 4) {
          if (chunk_begin + i < row_count) {
            chunk_sum += sum_four_rows(coefficients, chunk_begin + i, j);
          }
        }
        sum.add(chunk_sum);
      }
      sum.add_to(b.row_sum + j);
    }
  }

  // b.gradient[k][j] += Σᵢ a[k][i] P[i][j]
  template <class Product, int VECTORS>
  NOINLINE void add_products(const TileArray& coefficients, const Panel& a, Panel& b, int j) const {
    constexpr int PREFETCH_DISTANCE = 16;  // in features; set by hand
    const int64_t d = pairs_.d;
    constexpr bool IS_ROUNDED = std::is_same_v<Product, WordProduct>;
    constexpr int ROWS_PER_ELEMENT = IS_ROUNDED ? 2 : 1;
    const int64_t row_count = ceil_div(a.row_count, ROWS_PER_ELEMENT);
    const int64_t a_stride = a.stride / ROWS_PER_ELEMENT;
    const int64_t b_stride = b.stride;
    const Real* points = IS_ROUNDED ? get_row_words(pairs_, a) : a.points;
    Real* gradient = b.gradient + j;
    for (int64_t k = 0; k < d; k += STRIP_ROWS) {
      if (j == 0 && k + PREFETCH_DISTANCE < d) {
        prefetch_strip(points + (k + PREFETCH_DISTANCE) * a_stride, a_stride);
        prefetch_strip(gradient + (k + PREFETCH_DISTANCE) * b_stride, b_stride);
      }
      RealVector sums[STRIP_ROWS][VECTORS] = {};
      multiply_tile<Product>(sums, points + k * a_stride, a_stride, 1, &coefficients[0][j], PANEL_ROWS, row_count);
      UNROLL
      for (int r = 0; r < STRIP_ROWS; ++r) {
        UNROLL
        for (int v = 0; v < VECTORS; ++v) {
          Real* target = gradient + (k + r) * b_stride + v * LANES;
          store(target, load(target) + sums[r][v]);
        }
      }
    }
  }

  // b.gradient[k][j] += Σᵢ P[i][j] (a[k][i] − b[k][j])
  template <int VECTORS>
  void add_differences(const TileArray& coefficients, const Panel& a, Panel& b, int j) const {
    constexpr int CHUNK_ROWS = 16;  // the terms share a sign, so short partial sums limit the rounding error
    // These give eight accumulators, which hide the latency of an addition.
    constexpr int FEATURES = 2;
    constexpr int CHAINS = VECTOR_REGISTERS == 16 ? 2 : 1;
    const int row_count = a.row_count;
    const int64_t a_stride = a.stride;
    const int64_t b_stride = b.stride;
    for (int64_t k = 0; k < pairs_.d; k += FEATURES) {
      const Real* a_points = a.uncentered_points + k * a_stride;
      RealVector b_points[FEATURES][VECTORS];
      RealVector totals[FEATURES][VECTORS] = {};
      UNROLL
      for (int f = 0; f < FEATURES; ++f) {
        UNROLL
        for (int v = 0; v < VECTORS; ++v) {
          b_points[f][v] = load(b.uncentered_points + (k + f) * b_stride + j + v * LANES);
        }
      }
      for (int chunk_begin = 0; chunk_begin < row_count; chunk_begin += CHUNK_ROWS) {
        RealVector sums[CHAINS][FEATURES][VECTORS] = {};
        for (int i = chunk_begin; i < std::min(chunk_begin + CHUNK_ROWS, row_count); i += CHAINS) {
          UNROLL
          for (int c = 0; c < CHAINS; ++c) {
            UNROLL
            for (int v = 0; v < VECTORS; ++v) {
              const RealVector coefficient = keep_in_register(load(&coefficients[i + c][j + v * LANES]));
              UNROLL
              for (int f = 0; f < FEATURES; ++f) {
                sums[c][f][v] += coefficient * (a_points[f * a_stride + i + c] - b_points[f][v]);
              }
            }
          }
        }
        UNROLL
        for (int c = 0; c < CHAINS; ++c) {
          UNROLL
          for (int f = 0; f < FEATURES; ++f) {
            UNROLL
            for (int v = 0; v < VECTORS; ++v) {
              totals[f][v] += sums[c][f][v];
            }
          }
        }
      }
      UNROLL
      for (int f = 0; f < FEATURES; ++f) {
        UNROLL
        for (int v = 0; v < VECTORS; ++v) {
          Real* target = b.gradient + (k + f) * b_stride + j + v * LANES;
          store(target, load(target) + totals[f][v]);
        }
      }
    }
  }

  // Transposes the panel's gradient into the output, adding it to that of the close pairs.
  NOINLINE void write_gradient(Panel& panel) const {
    if (!needs_grad(panel)) return;
    if (is_rounded(panel)) {
      problem_.pack_panel(panel);  // restores the unrounded points
    }
    const int64_t d = pairs_.d;
    const int64_t row_count = panel.row_count;
    const int64_t stride = panel.stride;
    const bool is_polynomial = pairs_.kernel == POLYNOMIAL;
    const bool has_close_pairs = panel.has_close_pairs;
    const Real* sums = panel.gradient;
    const Real* points = panel.points;
    const Real* center = problem_.center;
    Real* output = get_gradient_row(panel, 0);
    for (int i = 0; i < row_count; i += LANES) {
      RealVector row_sums;
      UNROLL
      for (int lane = 0; lane < LANES; ++lane) {
        row_sums[lane] = panel.row_sum[i + lane];
      }
      for_each_feature_vector(d, [&](int64_t k, auto count) INLINE_LAMBDA {
        RealVector block[LANES] = {};
        UNROLL
        for (int f = 0; f < LANES; ++f) {
          if (f >= count) break;
          const RealVector sum = load(sums + (k + f) * stride + i);
          if (is_polynomial) {
            block[f] = row_sums * center[k + f] + sum;
          } else {
            block[f] = row_sums * load(points + (k + f) * stride + i) - sum;
          }
        }
        transpose_block(block);
        UNROLL
        for (int r = 0; r < LANES; ++r) {
          if (i + r >= row_count) break;
          Real* target = output + (i + r) * d + k;
          store_partial(target, has_close_pairs ? load_partial(target, count) + block[r] : block[r], count);
        }
      });
    }
    if (is_rounded(panel)) {
      measure_gradient(pairs_, panel, output);
    }
  }
};

// Writes the problem's `outputs`, in half precision if that is allowed and proves accurate enough.
inline void accumulate_pair_sums(Problem& problem, const double* block_factors, const Outputs& outputs) {
  const PairSumAccumulator accumulator(problem, block_factors, outputs);
  bool allow_half = allows_half_precision(problem.pairs, outputs.grad_points[0] != nullptr);
  while (!accumulator.compute_sums(allow_half)) {
    problem.reset_panels();
    allow_half = false;
  }
}

}  // namespace
}  // namespace PRECISION
