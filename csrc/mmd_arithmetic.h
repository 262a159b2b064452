// The register-level products and sums of the MMD kernels.
#pragma once

#include "mmd_panels.h"

namespace PRECISION {

using TileArray = Real[PANEL_ROWS][PANEL_ROWS];

// Prefetches STRIP_ROWS rows of `stride` numbers. Wide panels exceed L2, and the hardware prefetcher starts too late
// for the short passes over them.
INLINE void prefetch_strip(const Real* strip, int64_t stride) {
  for (int offset = 0; offset < STRIP_ROWS * stride; offset += CACHE_LINE_BYTES / sizeof(Real)) {
    __builtin_prefetch(strip + offset, PREFETCH_READ, PREFETCH_TO_L2);
  }
}

// These return b if either is NaN.
INLINE RealVector vector_min(RealVector a, RealVector b) {
  return a < b ? a : b;
}

INLINE RealVector vector_max(RealVector a, RealVector b) {
  return a > b ? a : b;
}

// Writes the transpose of the block at source[i][j] to target[j][i]. Rows from `row_count` on are read as 0.
INLINE void transpose_tile_block(const TileArray& source, int i, int j, int row_count, TileArray& target) {
  RealVector block[LANES];
  UNROLL
  for (int r = 0; r < LANES; ++r) {
    block[r] = i + r < row_count ? load(&source[i + r][j]) : RealVector{};
  }
  transpose_block(block);
  UNROLL
  for (int r = 0; r < LANES; ++r) {
    store(&target[j + r][i], block[r]);
  }
}

// Products for multiply_tile.
struct DotProduct {
  using Sum = RealVector;
  static INLINE Sum accumulate(Sum sum, RealVector a, RealVector b) { return sum + a * keep_in_register(b); }
};

struct SquaredDifference {
  using Sum = RealVector;
  static INLINE Sum accumulate(Sum sum, RealVector a, RealVector b) {
    const RealVector difference = a - keep_in_register(b);
    return sum + difference * difference;
  }
};

// From the differences of two rows of d features.
INLINE Real compute_squared_distance(const Real* a, const Real* b, int64_t d) {
  RealVector sum{};
  for_each_feature_vector(d, [&](int64_t k, auto count) INLINE_LAMBDA {
    sum = SquaredDifference::accumulate(sum, load_partial(a + k, count), load_partial(b + k, count));
  });
  return sum_lanes(sum);
}

// A tag that selects multiply_winograd.
struct WinogradProduct {};

// Adds a·b and both points' Winograd corrections to `sums`; see USE_WINOGRAD. `depth` must be a multiple of 4.
template <int VECTORS>
INLINE void multiply_winograd(RealVector (&sums)[STRIP_ROWS][VECTORS], const Real* a, int64_t a_stride, const Real* b,
                              int64_t b_stride, int64_t depth) {
  for (const Real* end = a + depth * a_stride; a < end; a += 4 * a_stride, b += 4 * b_stride) {
    RealVector b_rows[3][VECTORS];
    UNROLL
    for (int k = 0; k < 3; ++k) {
      UNROLL
      for (int v = 0; v < VECTORS; ++v) {
        b_rows[k][v] = keep_in_register(load(b + k * b_stride + v * LANES));
      }
    }
    UNROLL
    for (int r = 0; r < STRIP_ROWS; ++r) {
      const RealVector a0 = keep_in_register(broadcast(a[r]));
      const RealVector a1 = keep_in_register(broadcast(a[a_stride + r]));
      UNROLL
      for (int v = 0; v < VECTORS; ++v) {
        sums[r][v] += (a0 + b_rows[1][v]) * (a1 + b_rows[0][v]);
      }
      const RealVector a2 = keep_in_register(broadcast(a[2 * a_stride + r]));
      UNROLL
      for (int v = 0; v < VECTORS; ++v) {
        sums[r][v] += a2 * b_rows[2][v];
      }
    }
    multiply_tile<DotProduct>(sums, a + 3 * a_stride, 1, a_stride, b + 3 * b_stride, b_stride, 1);
  }
}

// LANES accumulators in float64. The MMD is a small difference of large sums, so only a few terms are added in float32.
struct Float64Sum {
  static constexpr int PART_COUNT = sizeof(double) / sizeof(Real);
  static constexpr int PART_LANES = LANES / PART_COUNT;
  using PartVector = Real __attribute__((vector_size(sizeof(RealVector) / PART_COUNT)));

  DoubleVector parts[PART_COUNT] = {};

  static INLINE DoubleVector widen_part(const RealVector& terms, int part) { return load_part(&terms, part); }

  // Widens one part of the RealVector at `source`.
  static INLINE DoubleVector load_part(const void* source, int part) {
    const PartVector narrow = load<PartVector>((const char*)source + part * sizeof(PartVector));
#if defined(__AVX512F__) && !defined(MMD_FLOAT64)
    return _mm512_cvtps_pd(narrow);
#elif defined(__AVX2__) && !defined(MMD_FLOAT64)
    return _mm256_cvtps_pd(narrow);
#else
    return __builtin_convertvector(narrow, DoubleVector);
#endif
  }

  INLINE void add(RealVector terms) {
    UNROLL
    for (int p = 0; p < PART_COUNT; ++p) {
      parts[p] += widen_part(terms, p);
    }
  }

  INLINE void add(const Float64Sum& other) {
    UNROLL
    for (int p = 0; p < PART_COUNT; ++p) {
      parts[p] += other.parts[p];
    }
  }

  INLINE void multiply(RealVector factors) {
    UNROLL
    for (int p = 0; p < PART_COUNT; ++p) {
      parts[p] *= widen_part(factors, p);
    }
  }

  INLINE void add_to(double* target, double factor = 1) const {
    UNROLL
    for (int p = 0; p < PART_COUNT; ++p, target += PART_LANES) {
      store(target, load<DoubleVector>(target) + factor * parts[p]);
    }
  }

  INLINE double reduce_lanes() const {
    const DoubleVector lanes = PART_COUNT == 2 ? parts[0] + parts[PART_COUNT - 1] : parts[0];
    double sum = 0;
    UNROLL
    for (int lane = 0; lane < PART_LANES; ++lane) {
      sum += lanes[lane];
    }
    return sum;
  }
};

// The pairwise sum of rows i to i + 3, for the vector of columns at j.
INLINE RealVector sum_four_rows(const TileArray& values, int i, int j) {
  return (load(&values[i][j]) + load(&values[i + 1][j])) + (load(&values[i + 2][j]) + load(&values[i + 3][j]));
}

// Σᵢ weights[i] · get_term(i), for one vector of columns. `row_count` must be a multiple of 4.
template <class GetTerm>
INLINE Float64Sum sum_weighted_rows(int row_count, const Real* weights, GetTerm get_term) {
  Float64Sum sum;
  for (int i = 0; i < row_count; i += 4) {
    sum.add((weights[i] * get_term(i) + weights[i + 1] * get_term(i + 1)) +
            (weights[i + 2] * get_term(i + 2) + weights[i + 3] * get_term(i + 3)));
  }
  return sum;
}

}  // namespace PRECISION
