// The precision that the MMD kernels are compiled for: float32, or float64 if MMD_FLOAT64 is set. Each has a namespace,
// in which RealVector is a vector of LANES numbers. Namespace float64 redefines the functions of simd.h and
// transpose.h that are specific to float32.
#pragma once

#include "tile.h"
#include "transpose.h"

#if !defined(MMD_FLOAT64)
#define PRECISION float32
#define ENTRY_POINT(name) EXPORT(name##_float32)

namespace float32 {

using Real = float;
using RealVector = FloatVector;
using RealBits = uint32_t;  // the bit pattern of a Real
using RealBitsVector = UintVector;
constexpr Real CLOSE_RATIO = 1.f / 16;  // a pair that would lose more than 4 bits is close; see interfaces/mmd.py

// Returns one bit for each lane of a comparison's result.
INLINE uint64_t pack_mask_bits(IntVector mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((FloatVector)mask);
#else
  uint64_t bits = 0;
  UNROLL
  for (int lane = 0; lane < LANES; ++lane) {
    bits |= mask[lane] & (1 << lane);
  }
  return bits;
#endif
}

INLINE RealVector vector_sqrt(RealVector x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  UNROLL
  for (int lane = 0; lane < LANES; ++lane) {
    x[lane] = __builtin_sqrtf(x[lane]);
  }
  return x;
#endif
}

// Replaces each x by 2^(factor · x), with a relative error of 2e-7. Propagates NaN. Requires |factor · x| <= 127, and
// gives 0 at −127. Each step runs on all vectors before the next, which hides its latency.
// The Taylor series of vector_exp2 would leave a bias, which does not cancel between the blocks of an MMD.
template <int COUNT>
INLINE void apply_exp2(FloatVector (&x)[COUNT], float factor) {
  constexpr int EXPONENT_BIAS = 127;
  constexpr int MANTISSA_BITS = 23;
  // x + EXPONENT_ROUNDING_BIAS has the exponent field of 2^round(x) in the low bits of its mantissa.
  constexpr float EXPONENT_ROUNDING_BIAS = ROUNDING_BIAS + EXPONENT_BIAS;
  // The minimax fit of 2^fraction on |fraction| <= 1/2 that is exact at 0. Its relative error is 3e-9.
  constexpr int DEGREE = 6;
  constexpr float COEFFICIENTS[] = {
      0.000153264729f, 0.00133908074f, 0.00961850584f, 0.0555035993f, 0.240226477f, 0.693147182f, 1};
  FloatVector fractions[COUNT];
  FloatVector powers[COUNT];
  UNROLL
  for (int i = 0; i < COUNT; ++i) {
    const FloatVector shifted = x[i] * factor + EXPONENT_ROUNDING_BIAS;
    fractions[i] = x[i] * factor - (shifted - EXPONENT_ROUNDING_BIAS);
    powers[i] = (FloatVector)((UintVector)shifted << MANTISSA_BITS);
  }
  FloatVector series[COUNT];
  UNROLL
  for (int term = 0; term <= DEGREE; ++term) {
    UNROLL
    for (int i = 0; i < COUNT; ++i) {
      series[i] = term ? series[i] * fractions[i] + COEFFICIENTS[term] : broadcast(COEFFICIENTS[0]);
    }
  }
  UNROLL
  for (int i = 0; i < COUNT; ++i) {
    x[i] = series[i] * powers[i];
  }
}

}  // namespace float32

#else
#define PRECISION float64
#define ENTRY_POINT(name) EXPORT(name##_float64)

namespace float64 {

constexpr int LANES = ::LANES / 2;
constexpr int TILE_COLUMNS = TILE_VECTORS * LANES;
using Real = double;
using RealVector = DoubleVector;
using RealBits = uint64_t;
using RealBitsVector = uint64_t __attribute__((vector_size(8 * LANES)));
using IntVector = int64_t __attribute__((vector_size(8 * LANES)));
constexpr Real CLOSE_RATIO = 0x1p-12;  // a pair that would lose more than 12 bits is close

INLINE RealVector broadcast(Real value) {
  return value - RealVector{};
}

INLINE RealVector keep_in_register(RealVector x) {
  return (RealVector)::keep_in_register((FloatVector)x);
}

template <class Vector = RealVector>
INLINE Vector load(const void* source) {
  return ::load<Vector>(source);
}

INLINE RealVector load_partial(const Real* source, int64_t count) {
  if (count >= LANES) return load(source);
  RealVector vector{};
  UNROLL
  for (int lane = 0; lane < LANES - 1; ++lane) {
    vector[lane] = lane < count ? source[lane] : 0;
  }
  return vector;
}

INLINE void store_partial(Real* target, RealVector vector, int64_t count) {
  if (count >= LANES) return store(target, vector);
  UNROLL
  for (int lane = 0; lane < LANES - 1; ++lane) {
    if (lane < count) {
      target[lane] = vector[lane];
    }
  }
}

INLINE IntVector get_lane_indices() {
  return ::get_lane_indices<IntVector>();
}

INLINE Real sum_lanes(RealVector x) {
  Real sum = 0;
  UNROLL
  for (int lane = 0; lane < LANES; ++lane) {
    sum += x[lane];
  }
  return sum;
}

INLINE uint64_t pack_mask_bits(IntVector mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi64_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_pd((RealVector)mask);
#else
  return (mask[0] & 1) | (mask[1] & 2);
#endif
}

INLINE RealVector vector_sqrt(RealVector x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_pd(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_pd(x);
#else
  return RealVector{__builtin_sqrt(x[0]), __builtin_sqrt(x[1])};
#endif
}

// 2^x for x <= 1023, with a relative error of 1e-15. Returns 0 for x < -1021, to avoid denormals. Propagates NaN.
INLINE RealVector vector_exp2(RealVector x) {
  constexpr int EXPONENT_BIAS = 1023;
  constexpr int MANTISSA_BITS = 52;
  // x + ROUNDING_BIAS has the exponent field of 2^round(x) in the low bits of its mantissa.
  constexpr Real ROUNDING_BIAS = 0x1.8p52 + EXPONENT_BIAS;
  const RealVector shifted = x + ROUNDING_BIAS;
  const RealVector fraction = x - (shifted - ROUNDING_BIAS);
  const RealVector fraction_squared = fraction * fraction;
  // The Chebyshev fit of (2^f − 1)/f on |f| <= 1/2, split into odd and even powers for instruction-level parallelism.
  RealVector odd = broadcast(7.070977866508138e-09);
  RealVector even = broadcast(1.0205905413765595e-07);
  for (Real coefficient :
       {1.3215451633221434e-06, 1.5403530424776529e-04, 9.618129107618665e-03, 0.24022650695910075}) {
    odd = odd * fraction_squared + coefficient;
  }
  for (Real coefficient : {1.5252672924850737e-05, 1.3333558200794592e-03, 5.550410866465167e-02, 0.6931471805599462}) {
    even = even * fraction_squared + coefficient;
  }
  return x < -1021.
             ? RealVector{}
             : ((odd * fraction + even) * fraction + 1.) * (RealVector)((RealBitsVector)shifted << MANTISSA_BITS);
}

template <int COUNT>
INLINE void apply_exp2(RealVector (&x)[COUNT], Real factor) {
  UNROLL
  for (int i = 0; i < COUNT; ++i) {
    x[i] = vector_exp2(x[i] * factor);
  }
}

INLINE void transpose_block(RealVector (&block)[LANES]) {
  RealVector columns[LANES];
  UNROLL
  for (int i = 0; i < LANES; ++i) {
    UNROLL
    for (int j = 0; j < LANES; ++j) {
      columns[j][i] = block[i][j];
    }
  }
  UNROLL
  for (int i = 0; i < LANES; ++i) {
    block[i] = columns[i];
  }
}

}  // namespace float64
#endif
