// The description of a batch of MMD problems, and the panels of up to 64 points into which each problem is divided.
#pragma once

#include <type_traits>
#include <utility>
#include <vector>

#include "mmd_real.h"
#include "team.h"

namespace PRECISION {

constexpr int PANEL_ROWS = 64;  // a row of a tile has one bit for each pair in a uint64_t
constexpr int STRIP_ROWS = 4;   // of a register tile. Rows and features are padded to a multiple of it
constexpr int PADDING_MULTIPLE = std::max(LANES, STRIP_ROWS);  // a multiple of both

// Up to here, close pairs are common and a matmul saves little, so all distances come directly from differences.
constexpr int MAX_DIRECT_FEATURES = 8;
// Up to here, a tile with many close pairs is computed from differences, which needs the points without centering.
// Both limits are set by hand.
constexpr int MAX_UNCENTERED_FEATURES = 16;
// From here on, padding a few rows to a whole panel would waste 2 MB or more.
constexpr int MIN_WIDE_FEATURES = 8192;

// AMD's cores have adders beside their multipliers. Applying Winograd's a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) − a₀a₁ − b₀b₁
// to two features of every four uses both, and computes the distances a quarter faster.
#if defined(__AVX512F__) && defined(__SSE4A__)
constexpr bool USE_WINOGRAD = true;
#else
constexpr bool USE_WINOGRAD = false;
#endif

// These match interfaces/mmd.py.
enum Kernel { MULTISCALE, RBF, LAPLACE, IMQ, ENERGY, POLYNOMIAL };
enum Block { XX, YY, XY, BLOCK_COUNT };
constexpr int64_t DIAGONAL_FLAG = 8;
constexpr int64_t HALF_PRECISION_FLAG = 16;  // allows mmd_pair_sums to use mmd_bfloat16.h

// The first parameters of an entry point that visits pairs, and the Pairs that they describe.
#define PAIRS_PARAMETERS                                                                                        \
  TEAM_PARAMETERS, char *workspace, const Real *x, const Real *y, const Real *x_weights, const Real *y_weights, \
      const Real *parameters, int64_t batch_size, int64_t n, int64_t m, int64_t d, int64_t parameter_count,     \
      int64_t parameter_stride, int64_t kernel, int64_t block_flags
// clang-format off
#define MAKE_PAIRS() \
  (Pairs{{x, y}, {x_weights, y_weights}, parameters, batch_size, {n, m}, d, parameter_count, parameter_stride, \
         kernel, block_flags})
// clang-format on

// How many rows of a panel are computed. Those past `row_count` repeat the last point.
INLINE int pad_row_count(int row_count) {
  return round_up(row_count, row_count <= 2 * LANES ? PADDING_MULTIPLE : TILE_COLUMNS);
}

// The Pairs of interfaces/mmd.py. Arrays of two are indexed by `side`, which is 0 for x and 1 for y.
struct Pairs {
  const Real* points[2];
  const Real* weights[2];
  const Real* parameters;
  int64_t batch_size;
  int64_t row_counts[2];
  int64_t d;
  int64_t parameter_count;
  int64_t parameter_stride;
  int64_t kernel;
  int64_t block_flags;              // a bit for each Block, DIAGONAL_FLAG and HALF_PRECISION_FLAG
  int64_t panel_rows = PANEL_ROWS;  // see BatchSchedule
  int column_side = 1;              // the side that is the columns of a tile in block XY
  int64_t shard_count = 1;          // see BatchSchedule

  bool has_block(int block) const { return (block_flags >> block) & 1; }
  bool has_diagonal() const { return block_flags & DIAGONAL_FLAG; }
  bool is_direct() const { return d <= MAX_DIRECT_FEATURES && kernel != POLYNOMIAL; }
  bool has_uncentered_points() const { return d <= MAX_UNCENTERED_FEATURES && kernel != POLYNOMIAL; }
  int64_t panel_count() const { return ceil_div(row_counts[0], panel_rows) + ceil_div(row_counts[1], panel_rows); }
  int64_t padded_d() const { return round_up(d, STRIP_ROWS); }

  int64_t get_feature_stride(int side) const {
    const int64_t row_count = std::min(row_counts[side], panel_rows);
    return d < MIN_WIDE_FEATURES ? pad_row_count(row_count) : row_count;
  }

  // The elements of a panel's packed points, with a margin for the vectors that begin in its last feature.
  int64_t get_panel_size(int side) const {
    return round_up(padded_d() * get_feature_stride(side) + TILE_COLUMNS, CACHE_LINE_FLOATS);
  }

  int64_t get_side_size(int side) const { return ceil_div(row_counts[side], panel_rows) * get_panel_size(side); }

  // Appends the rows of one problem's x and y, except those of weight 0.
  void append_weighted_rows(int64_t problem, std::vector<const Real*>& rows) const {
    rows.reserve(row_counts[0] + row_counts[1]);
    for (int side = 0; side < 2; ++side) {
      for (int64_t i = problem * row_counts[side]; i < (problem + 1) * row_counts[side]; ++i) {
        if (!weights[side] || weights[side][i] > 0) {
          rows.push_back(points[side] + i * d);
        }
      }
    }
  }
};

// What precision="half" keeps for each panel; see mmd_bfloat16.h and mmd_half_checks.h.
struct HalfPrecisionState {
  bool is_rounded;          // whether the panel's points are in bfloat16
  double concentration;     // Σ z⁴/‖z‖⁴ over the features and the rows. A normal row adds 3/d
  double error_variance;    // the expected squared norm of the gradient's rounding error
  double squared_gradient;  // the squared norm of the gradient
};

// Up to PANEL_ROWS consecutive points z of one side. c is the problem's center.
struct alignas(CACHE_LINE_BYTES) Panel {
  Real weight[PANEL_ROWS];               // 0 in the padding
  Real norm[PANEL_ROWS];                 // ‖z − c‖², or (z − c)·c/d for the polynomial kernel
  Real winograd_correction[PANEL_ROWS];  // Σ a₀a₁, which Winograd's product adds to a·b
  double row_sum[PANEL_ROWS];            // the coefficient of z − c in the gradient, or of c for the polynomial kernel
  const Real* source;                    // [row_count][d], the caller's rows
  Real* points;                          // [padded_d][stride], minus c
  Real* uncentered_points;               // [padded_d][stride], if Pairs::has_uncentered_points
  Real* gradient;                        // [padded_d][stride]
  int64_t stride;     // if below the padded row count, the padding overlaps the next features, and has a weight of 0
  int64_t first_row;  // among the rows of its side in all problems
  int side;
  int row_count;
  bool has_close_pairs;  // whether close pairs have initialized its rows of the output gradient
  HalfPrecisionState half;
};

// Calls visit(vectors) with the fewest vectors, as a compile-time constant, for a strip over `column_count` columns.
template <class Visit>
INLINE void dispatch_strip_width(int column_count, Visit visit) {
  if (column_count <= LANES) {
    return visit(std::integral_constant<int, 1>{});
  }
  if (column_count <= 2 * LANES) {
    return visit(std::integral_constant<int, 2>{});
  }
  visit(std::integral_constant<int, TILE_VECTORS>{});
}

// Calls visit(k, count) for each vector of d features. `count` is a compile-time constant except in the last call.
template <class Visit>
INLINE void for_each_feature_vector(int64_t d, Visit visit) {
  int64_t k = 0;
  for (; k + LANES <= d; k += LANES) {
    visit(k, std::integral_constant<int, LANES>{});
  }
  if (k < d) {
    visit(k, int(d - k));
  }
}

}  // namespace PRECISION
