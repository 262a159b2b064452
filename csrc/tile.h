// The microkernel of every dense matrix product: a tile of accumulators held in registers.
#pragma once

#include <type_traits>

#include "simd.h"

// The accumulators take three quarters of the vector registers.
constexpr int TILE_ROWS = 6;
constexpr int TILE_VECTORS = VECTOR_REGISTERS / 8;
constexpr int TILE_COLUMNS = TILE_VECTORS * LANES;

struct Float32Product {
  using Sum = FloatVector;
  static INLINE Sum accumulate(Sum sum, FloatVector a, FloatVector b) { return sum + a * b; }
};

// The tests define EMULATE_BFLOAT16, to check the MMD's half precision on any processor.
#if defined(__AVX512BF16__) || defined(EMULATE_BFLOAT16)
constexpr bool HAS_BFLOAT16_PRODUCT = true;
#else
constexpr bool HAS_BFLOAT16_PRODUCT = false;
#endif

// Each lane of a and b holds two bfloat16 numbers.
struct Bfloat16Product {
  using Sum = FloatVector;
  static INLINE Sum accumulate(Sum sum, FloatVector a, FloatVector b) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum += (FloatVector)((UintVector)a >> 16 << 16) * (FloatVector)((UintVector)b >> 16 << 16);
    return sum + (FloatVector)((UintVector)a << 16) * (FloatVector)((UintVector)b << 16);
#endif
  }
};

template <class Product>
using Operand = std::conditional_t<std::is_same_v<typename Product::Sum, DoubleVector>, double, float>;

// sums[r][v] += sum over k < depth of a[r, k] * (vector v of row k of b).
// A Product may interpret each 32-bit element as several narrow numbers.
template <class Product = Float32Product, int ROWS, int VECTORS>
INLINE void multiply_tile(typename Product::Sum (&sums)[ROWS][VECTORS], const Operand<Product>* a, int64_t a_row_stride,
                          int64_t a_depth_stride, const Operand<Product>* b, int64_t b_depth_stride, int64_t depth) {
  using Vector = decltype(load_broadcast(a));
  constexpr int LANE_COUNT = sizeof(Vector) / sizeof *b;
  for (int64_t k = 0; k < depth; ++k, a += a_depth_stride, b += b_depth_stride) {
    Vector b_row[VECTORS];
    UNROLL
    for (int v = 0; v < VECTORS; ++v) {
      b_row[v] = load<Vector>(b + v * LANE_COUNT);
    }
    UNROLL
    for (int r = 0; r < ROWS; ++r) {
      const Vector a_element = load_broadcast(a + r * a_row_stride);
      UNROLL
      for (int v = 0; v < VECTORS; ++v) {
        sums[r][v] = Product::accumulate(sums[r][v], a_element, b_row[v]);
      }
    }
  }
}
