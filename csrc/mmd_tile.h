// A tile of 64 × 64 pairs: its squared distances, and the kernel's values and derivatives.
#pragma once

#include <limits>

#include "mmd_arithmetic.h"
#include "mmd_bfloat16.h"
#include "mmd_problem.h"
#include "mmd_radial.h"

namespace PRECISION {

// The features of one pass take 32 kB for both panels and stay in L1. Short passes also limit the rounding error.
constexpr int PASS_FEATURES = IS_FLOAT32 ? 64 : 32;

struct Tile {
  alignas(CACHE_LINE_BYTES) TileArray squared_distances;  // r², or t = (a − c)·(b − c)/d for the polynomial kernel
  alignas(CACHE_LINE_BYTES) TileArray values;
  alignas(CACHE_LINE_BYTES) TileArray derivatives;  // ∂k/∂r², or ∂k/∂t
  uint64_t close_pairs[PANEL_ROWS];                 // one bit for each pair whose r² was recomputed from differences
  bool has_close_pairs = false;                     // if false, `close_pairs` may be uninitialized
  bool is_direct;                                   // whether the distances and the gradient come from differences
  int value_offset = 0;                             // the kernel is `values` + value_offset
  const Problem& problem;
  Panel& a;  // the rows
  Panel& b;  // the columns
  const int padded_rows;
  const int padded_columns;

  // Computes the distances, unless the problem has saved them.
  Tile(const Problem& problem, Panel& a, Panel& b)
      : problem(problem),
        a(a),
        b(b),
        padded_rows(round_up(a.row_count, STRIP_ROWS)),
        padded_columns(pad_row_count(b.row_count)) {
    SavedDistances* saved = problem.find_saved_distances(a, b);
    if (saved && saved->is_valid) {
      copy_distances(*saved, *this);
      return;
    }
    compute_distances();
    if (saved) {
      copy_distances(*this, *saved);
      saved->is_valid = true;
    }
  }

  // Reads the distances from `matrix`, which an earlier pass stored.
  Tile(const Problem& problem, Panel& a, Panel& b, const Real* matrix)
      : problem(problem),
        a(a),
        b(b),
        padded_rows(round_up(a.row_count, STRIP_ROWS)),
        padded_columns(pad_row_count(b.row_count)) {
    is_direct = problem.pairs.has_uncentered_points();
    const MatrixLayout layout(problem, a, b);
    for (int i = 0; i < padded_rows; ++i) {
      const int column_count = i < a.row_count ? b.row_count : 0;
      for (int j = 0; j < column_count; ++j) {
        squared_distances[i][j] = matrix[layout.get_offset(i, j)];
      }
      std::fill(squared_distances[i] + column_count, squared_distances[i] + padded_columns, 0);
      uint64_t close_bits = 0;
      for (int j = 0; j < padded_columns; j += LANES) {
        const IntVector is_close = load(&squared_distances[i][j]) < CLOSE_RATIO * (a.norm[i] + load(b.norm + j));
        close_bits |= pack_mask_bits(is_close) << j;
      }
      close_pairs[i] = close_bits & get_pair_mask(i);
      has_close_pairs |= close_pairs[i] != 0;
    }
  }

  bool is_on_diagonal() const { return &a == &b; }

  // One bit for each pair of row i, without the padding and the diagonal.
  INLINE uint64_t get_pair_mask(int i) const {
    const uint64_t columns = i < a.row_count ? ~uint64_t{} >> (PANEL_ROWS - b.row_count) : 0;
    return is_on_diagonal() ? columns & ~(uint64_t{1} << i) : columns;
  }

  // Calls state = visit(state, i, j, strip) for each KernelStrip, whose first pair is (i, j), and returns the state.
  // A bandwidth that exceeds every distance gives values near 1, whose differences float32 would lose. With
  // `allow_offset`, that 1 is added to `value_offset` instead.
  template <class State, class Visit>
  State fold_kernel(bool allow_offset, State state, Visit visit) {
    if (problem.pairs.kernel == POLYNOMIAL) return fold_polynomial(state, visit);
    return fold_radial(problem.bandwidths.data(), problem.bandwidths.size(), allow_offset, state, visit);
  }

  // Fills `values`, and `derivatives` if WITH_DERIVATIVES.
  template <bool WITH_DERIVATIVES>
  void evaluate_kernel(bool allow_offset) {
    fold_kernel(allow_offset, this, StoreStrip<WITH_DERIVATIVES>{});
  }

  void evaluate_radial(const Bandwidth* bandwidths, int64_t bandwidth_count, bool allow_offset) {
    fold_radial(bandwidths, bandwidth_count, allow_offset, this, StoreStrip</*WITH_DERIVATIVES=*/false>{});
  }

  // Calls visit(i, j) at the start of each vector of the tile.
  template <class Visit>
  INLINE void for_each_vector(Visit visit) const {
    const int height = padded_rows;
    const int width = padded_columns;
    for (int j = 0; j < width; j += LANES) {
      UNROLL_4
      for (int i = 0; i < height; ++i) {
        visit(i, j);
      }
    }
  }

 private:
  static constexpr Real UNBOUNDED = std::numeric_limits<Real>::infinity();
  // The norms of a close pair differ by a factor of at most 2.07, so its r² is below this times either norm.
  static constexpr Real CLOSE_BOUND = 3.25f * CLOSE_RATIO;
  // A direct tile is faster if more than one pair in this many is close. Measured on Zen 3.
  static constexpr int CLOSE_PAIR_COST = 200;

  uint64_t suspect_columns_ = 0;  // one bit for each column that may have a close pair

  template <bool WITH_DERIVATIVES>
  struct StoreStrip {
    INLINE Tile* operator()(Tile* tile, int i, int j, const KernelStrip& strip) const {
      UNROLL
      for (int r = 0; r < STRIP_ROWS; ++r) {
        store(&tile->values[i + r][j], strip.values[r]);
        if (WITH_DERIVATIVES) {
          store(&tile->derivatives[i + r][j], strip.slopes[r] * strip.slope_factor);
        }
      }
      return tile;
    }
  };

  void compute_distances() {
    is_direct = problem.is_direct;
    if (!is_direct) {
      if (is_rounded(a)) {
        multiply_panels<WordProduct>(a.points, b.points);
      } else {
        multiply_panels<std::conditional_t<USE_WINOGRAD, WinogradProduct, DotProduct>>(a.points, b.points);
      }
      if (problem.pairs.kernel == POLYNOMIAL) return;
      is_direct = !find_close_pairs();
    }
    if (is_direct) {
      multiply_panels<SquaredDifference>(a.uncentered_points, b.uncentered_points);
    } else {
      recompute_close_pairs();
    }
  }

  template <class Source, class Target>
  void copy_distances(const Source& source, Target& target) const {
    for (int i = 0; i < padded_rows; ++i) {
      UNROLL
      for (int j = 0; j < PANEL_ROWS; j += LANES) {
        if (j >= padded_columns) break;
        store(&target.squared_distances[i][j], load(&source.squared_distances[i][j]));
      }
    }
    std::copy_n(source.close_pairs, source.has_close_pairs ? padded_rows : 0, target.close_pairs);
    target.has_close_pairs = source.has_close_pairs;
    target.is_direct = source.is_direct;
  }

  // Fills `squared_distances` from the Product of each pair, summed over the features.
  template <class Product>
  void multiply_panels(const Real* a_points, const Real* b_points) {
    dispatch_strip_width(b.row_count, [&](auto vectors) { multiply_strips<Product, vectors>(a_points, b_points); });
  }

  template <class Product, int VECTORS>
  NOINLINE void multiply_strips(const Real* a_points, const Real* b_points) {
    constexpr bool IS_PRODUCT = !std::is_same_v<Product, SquaredDifference>;
    constexpr bool IS_ROUNDED = std::is_same_v<Product, WordProduct>;
    constexpr Real SUSPECT_BOUND = IS_ROUNDED ? HALF_CLOSE_BOUND : CLOSE_BOUND;
    const int64_t d = IS_ROUNDED ? ceil_div(problem.pairs.d, 2) : problem.pairs.d;  // in elements of a panel
    const int height = padded_rows;
    const int width = padded_columns;
    const int64_t a_stride = a.stride;
    const int64_t b_stride = b.stride;
    const Panel& row_panel = a;
    const Panel& column_panel = b;
    // A tile on the diagonal is symmetric, and copying its lower part is faster than computing it.
    constexpr int STRIP_COLUMNS = round_up(VECTORS * LANES, STRIP_ROWS);
    const bool is_symmetric = is_on_diagonal();
    const Real* next_source = is_symmetric ? problem.get_next_source(a) : nullptr;
    const auto get_row_end = [&](int j) {
      return is_symmetric ? std::min<int>(height, round_up(j + 1, STRIP_COLUMNS)) : height;
    };
    for (int64_t k = 0; k < d; k += PASS_FEATURES) {
      const int64_t depth = std::min<int64_t>(PASS_FEATURES, d - k);
      const bool is_last_pass = k + depth == d;
      const bool converts_products = IS_PRODUCT && is_last_pass && problem.pairs.kernel != POLYNOMIAL;
      for (int j = 0; j < width; j += VECTORS * LANES) {
        RealVector minima[VECTORS];
        std::fill_n(minima, VECTORS, broadcast(UNBOUNDED));
        const int row_end = get_row_end(j);
        for (int i = 0; i < row_end; i += STRIP_ROWS) {
          if (!is_last_pass && j == width - VECTORS * LANES) {
            prefetch_strip(a_points + (k + PASS_FEATURES + i) * a_stride, a_stride);
            prefetch_strip(b_points + (k + PASS_FEATURES + i) * b_stride, b_stride);
          }
          if (next_source && j == width - VECTORS * LANES) {
            prefetch_strip(next_source + k * height + i * depth, depth);
          }
          RealVector sums[STRIP_ROWS][VECTORS] = {};
          const Real* a_strip = a_points + k * a_stride + i;
          const Real* b_strip = b_points + k * b_stride + j;
          if constexpr (std::is_same_v<Product, WinogradProduct>) {
            multiply_winograd(sums, a_strip, a_stride, b_strip, b_stride, round_up(depth, 4));
          } else {
            multiply_tile<Product>(sums, a_strip, 1, a_stride, b_strip, b_stride, depth);
          }
          const auto for_each_sum = [&](auto visit) INLINE_LAMBDA {
            UNROLL
            for (int r = 0; r < STRIP_ROWS; ++r) {
              UNROLL
              for (int v = 0; v < VECTORS; ++v) {
                visit(sums[r][v], i + r, j + v * LANES, minima[v]);
              }
            }
          };
          if (k) {
            for_each_sum([&](RealVector& sum, int row, int column, RealVector&)
                             INLINE_LAMBDA { sum += load(&squared_distances[row][column]); });
          }
          if (std::is_same_v<Product, WinogradProduct> && is_last_pass) {
            for_each_sum([&](RealVector& sum, int row, int column, RealVector&) INLINE_LAMBDA {
              sum -= row_panel.winograd_correction[row] + load(column_panel.winograd_correction + column);
            });
          }
          if (converts_products) {
            for_each_sum([&](RealVector& sum, int row, int column, RealVector& minimum) INLINE_LAMBDA {
              sum = (row_panel.norm[row] + load(column_panel.norm + column)) - 2.f * sum;
              minimum = vector_min(sum, minimum);
            });
          }
          for_each_sum([&](RealVector& sum, int row, int column, RealVector&)
                           INLINE_LAMBDA { store(&squared_distances[row][column], sum); });
        }
        UNROLL
        for (int v = 0; v < VECTORS; ++v) {
          const int column = j + v * LANES;
          suspect_columns_ |= pack_mask_bits(minima[v] < SUSPECT_BOUND * load(column_panel.norm + column)) << column;
        }
      }
    }
    if (!is_symmetric) return;
    suspect_columns_ = ~uint64_t{};
    for (int j = 0; j < width; j += LANES) {
      for (int i = get_row_end(j); i < height; i += LANES) {
        transpose_tile_block(squared_distances, j, i, /*row_count=*/j + LANES, squared_distances);
      }
    }
  }

  // Finds the pairs for which r² = ‖a‖² + ‖b‖² − 2 a·b has cancelled, and zeroes their r².
  // Returns false if there are so many that a direct tile is faster.
  bool find_close_pairs() {
    if (!suspect_columns_) return true;
    const int height = padded_rows;
    const Real* row_norms = a.norm;
    const Real close_ratio = is_rounded(a) ? HALF_CLOSE_RATIO : CLOSE_RATIO;
    const bool can_be_direct = problem.pairs.has_uncentered_points();
    const int max_count = can_be_direct ? a.row_count * b.row_count / CLOSE_PAIR_COST : PANEL_ROWS * PANEL_ROWS;
    int count = 0;
    std::fill_n(close_pairs, height, 0);
    for (int j = 0; j < padded_columns; j += LANES) {
      if ((suspect_columns_ >> j) % (1 << LANES) == 0) continue;
      const RealVector column_norms = load(b.norm + j);
      for (int i = 0; i < height; ++i) {
        const RealVector squared_distance = load(&squared_distances[i][j]);
        const IntVector is_close = squared_distance < close_ratio * (row_norms[i] + column_norms);
        if (!pack_mask_bits(is_close)) continue;
        store(&squared_distances[i][j], is_close ? RealVector{} : squared_distance);  // the padding keeps this 0
        const uint64_t bits = (pack_mask_bits(is_close) << j) & get_pair_mask(i);
        close_pairs[i] |= bits;
        count += __builtin_popcountll(bits);
      }
      if (count > max_count) return false;
    }
    has_close_pairs = count > 0;
    return true;
  }

  void recompute_close_pairs() {
    const int64_t d = problem.pairs.d;
    for (int i = 0; has_close_pairs && i < a.row_count; ++i) {
      for (uint64_t bits = close_pairs[i]; bits; bits &= bits - 1) {
        const int j = __builtin_ctzll(bits);
        // A pair in which both weights are 0 contributes to no output.
        if (a.weight[i] == 0 && b.weight[j] == 0) {
          close_pairs[i] &= ~(uint64_t{1} << j);
          continue;
        }
        squared_distances[i][j] = compute_squared_distance(a.source + i * d, b.source + j * d, d);
      }
    }
  }

  // Returns the largest r², or UNBOUNDED as soon as one reaches `limit`.
  Real find_max_below(Real limit) const {
    RealVector maxima[STRIP_ROWS] = {};
    RealVector overall{};
    for (int i = 0; i < padded_rows; i += STRIP_ROWS) {
      for (int j = 0; j < padded_columns; j += LANES) {
        UNROLL
        for (int r = 0; r < STRIP_ROWS; ++r) {
          maxima[r] = vector_max(maxima[r], load(&squared_distances[i + r][j]));
        }
      }
      overall = vector_max(vector_max(maxima[0], maxima[1]), vector_max(maxima[2], maxima[3]));
      if (pack_mask_bits(overall >= limit)) return UNBOUNDED;
    }
    Real maximum = 0;
    UNROLL
    for (int lane = 0; lane < LANES; ++lane) {
      maximum = std::max<Real>(maximum, overall[lane]);
    }
    return maximum;
  }

  template <class State, class Visit>
  State fold_radial(const Bandwidth* bandwidths, int64_t bandwidth_count, bool allow_offset, State state, Visit visit) {
    Real max_squared_bandwidth = 0;
    for (int64_t s = 0; s < bandwidth_count; ++s) {
      max_squared_bandwidth = std::max(max_squared_bandwidth, bandwidths[s].squared);
    }
    const bool has_offset = allow_offset && problem.pairs.kernel != ENERGY;
    const Real offset_threshold = has_offset ? find_max_below(max_squared_bandwidth) : UNBOUNDED;
    value_offset = 0;
    for (int64_t s = 0; s < bandwidth_count; ++s) {
      value_offset += bandwidths[s].squared > offset_threshold;
    }
    dispatch_radial_kernel(problem.pairs.kernel, [&](auto kernel) {
      constexpr int KERNEL = decltype(kernel)::value;
      if (bandwidth_count == 1) {
        state = fold_strips(state, visit, [=, bandwidth = *bandwidths](const Real* distances, int, int) INLINE_LAMBDA {
          return evaluate_radial_strip<KERNEL, /*IS_SINGLE=*/true>(distances, &bandwidth, 1, offset_threshold);
        });
        return;
      }
      state = fold_strips(state, visit, [=](const Real* distances, int, int) INLINE_LAMBDA {
        return evaluate_radial_strip<KERNEL, /*IS_SINGLE=*/false>(distances, bandwidths, bandwidth_count,
                                                                  offset_threshold);
      });
    });
    return state;
  }

  // k = (a·b/d + 1)³ = (s + u + v + t)³, where s is the polynomial offset and u and v are the panels' norms.
  // The values omit the terms that depend on one point alone, which cancel in the MMD.
  template <class State, class Visit>
  State fold_polynomial(State state, Visit visit) {
    const Real s = problem.polynomial_offset;
    const Real inverse_d = Real(1) / problem.pairs.d;
    const Real* a_norms = a.norm;
    const Real* b_norms = b.norm;
    return fold_strips(state, visit, [=](Real* products, int i, int j) INLINE_LAMBDA {
      KernelStrip strip;
      strip.slope_factor = 3;
      const RealVector v = load(b_norms + j);
      UNROLL
      for (int r = 0; r < STRIP_ROWS; ++r) {
        const RealVector t = load(products + r * PANEL_ROWS) * inverse_d;
        const RealVector q = s + (a_norms[i + r] + v);
        store(products + r * PANEL_ROWS, t);
        strip.values[r] = t * (3.f * q * (q + t) + t * t) + 3.f * a_norms[i + r] * v * (s + q);
        strip.slopes[r] = (q + t) * (q + t);
      }
      return strip;
    });
  }

  // The arguments are copies, which no store can alias, so that they stay in registers.
  template <class State, class Visit, class Evaluate>
  NOINLINE State fold_strips(const State initial_state, const Visit visit, const Evaluate evaluate) {
    const int height = padded_rows;
    const int width = padded_columns;
    State state = initial_state;
    for (int i = 0; i < height; i += STRIP_ROWS) {
      for (int j = 0; j < width; j += LANES) {
        state = visit(state, i, j, evaluate(&squared_distances[i][j], i, j));
      }
    }
    return state;
  }
};

// Packs each panel and calls initialize(panel). Then it tries the matmul on the first panels: if their close pairs make
// it useless, as in clustered data, no later tile tries it.
template <class Initialize>
void prepare_panels(const Problem& problem, Initialize initialize) {
  constexpr int PROBED_PANELS = 2;  // one of x and one of y
  if (std::exchange(problem.is_packed, true)) return problem.for_each_panel(initialize);
  problem.for_each_panel([&](Panel& panel) {
    problem.pack_panel(panel);
    initialize(panel);
  });
  problem.is_direct = problem.pairs.is_direct();
  if (!problem.pairs.has_uncentered_points() || problem.team.is_interrupted()) return;
  problem.is_direct |= problem.pairs.panel_count() <= PROBED_PANELS;  // the probe would cost more than it saves
  for (int p = 0; p < PROBED_PANELS && !problem.is_direct; ++p) {
    problem.is_direct = Tile(problem, problem.panels[p], problem.panels[p]).is_direct;
  }
}

inline void prepare_panels(const Problem& problem) {
  prepare_panels(problem, [](Panel&) {});
}

}  // namespace PRECISION
