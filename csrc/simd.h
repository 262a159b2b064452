// The widest float vector of the target (AVX-512, AVX2, NEON or SSE), and the operations that the compiler's vector
// extension lacks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__AVX512F__) || (defined(__AVX2__) && defined(__clang__))
#include <immintrin.h>
#elif defined(__AVX2__)
// GCC takes 0.6 s to parse all of <immintrin.h>, which is longer than most kernels take to compile. Its parts require
// this macro, and this order.
// clang-format off
#define _IMMINTRIN_H_INCLUDED
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <fmaintrin.h>
// clang-format on
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_4 _Pragma("GCC unroll 4")

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int VECTOR_REGISTERS = 32;
#else
constexpr int VECTOR_REGISTERS = 16;
#endif

constexpr int CACHE_LINE_BYTES = 64;
constexpr int CACHE_LINE_FLOATS = CACHE_LINE_BYTES / sizeof(float);

// Arguments of __builtin_prefetch.
constexpr int PREFETCH_READ = 0;
constexpr int PREFETCH_WRITE = 1;
constexpr int PREFETCH_TO_L2 = 2;

constexpr float LOG2_E = 1.44269504f;

// x + ROUNDING_BIAS has round(x) in the low bits of its mantissa, for |x| < 2^22.
constexpr float ROUNDING_BIAS = 0x1.8p23f;

using FloatVector = float __attribute__((vector_size(4 * LANES)));
using DoubleVector = double __attribute__((vector_size(4 * LANES)));
using IntVector = int32_t __attribute__((vector_size(4 * LANES)));
using UintVector = uint32_t __attribute__((vector_size(4 * LANES)));
using ByteVector = uint8_t __attribute__((vector_size(LANES)));

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

INLINE FloatVector broadcast(float value) {
  return value - FloatVector{};  // the compiler folds x - 0, but not x + 0, because of negative zero
}

template <class Vector = IntVector>
INLINE Vector get_lane_indices() {
  Vector indices;
  constexpr int LANE_COUNT = sizeof indices / sizeof indices[0];
  UNROLL
  for (int lane = 0; lane < LANE_COUNT; ++lane) {
    indices[lane] = lane;
  }
  return indices;
}

template <class Vector = FloatVector>
INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
INLINE void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

// Broadcasts the 32 bits at `source`, which may hold several narrow numbers and not a float.
INLINE FloatVector load_broadcast(const float* source) {
  return (FloatVector)(load<uint32_t>(source) + UintVector{});
}

INLINE DoubleVector load_broadcast(const double* source) {
  return *source - DoubleVector{};
}

// Reads min(count, LANES) floats. The other lanes are 0.
INLINE FloatVector load_partial(const float* source, int64_t count) {
  if (count >= LANES) return load(source);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << std::max<int64_t>(count, 0)) - 1, source);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(source, (__m256i)(get_lane_indices() < int32_t(std::max<int64_t>(count, 0))));
#else
  FloatVector vector{};
  for (int lane = 0; lane < count; ++lane) {
    vector[lane] = source[lane];
  }
  return vector;
#endif
}

// Writes min(count, LANES) floats.
INLINE void store_partial(float* target, FloatVector vector, int64_t count) {
  if (count >= LANES) return store(target, vector);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, (1u << std::max<int64_t>(count, 0)) - 1, vector);
#else
  // One store for each set bit of `count`. AMD's masked store is slow, and a loop over lanes compiles to a memcpy call.
  const char* source = (const char*)&vector;
  UNROLL
  for (int length = LANES / 2; length; length /= 2) {
    if (count > 0 && count & length) {
      std::memcpy(target, source, sizeof(float) * length);
      target += length;
      source += sizeof(float) * length;
    }
  }
#endif
}

// Prevents the compiler from folding the load of x into each instruction that uses it.
INLINE FloatVector keep_in_register(FloatVector x) {
#if defined(__AVX2__)
  asm("" : "+v"(x));
#endif
  return x;
}

INLINE FloatVector vector_abs(FloatVector x) {
  return (FloatVector)((UintVector)x & 0x7fffffffu);
}

// Rounds to the nearest integer. Requires |x| < 2^22.
INLINE IntVector round_to_int(FloatVector x) {
  return (IntVector)(x + ROUNDING_BIAS) - (IntVector)broadcast(ROUNDING_BIAS);
}

INLINE ByteVector extract_low_bytes(UintVector x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
  const __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  return load<ByteVector>(&joined);
#else
  return __builtin_convertvector(x, ByteVector);
#endif
}

INLINE float sum_lanes(FloatVector x) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(x);
#else
  float sum = 0;
  UNROLL
  for (int lane = 0; lane < LANES; ++lane) {
    sum += x[lane];
  }
  return sum;
#endif
}

// 2^x for x <= 127, with a relative error of 2e-7. Returns 0 for x < -125, to avoid denormals. Propagates NaN.
INLINE FloatVector vector_exp2(FloatVector x) {
  constexpr int EXPONENT_BIAS = 127;
  constexpr int MANTISSA_BITS = 23;
  const FloatVector shifted = x + ROUNDING_BIAS;
  const FloatVector fraction = x - (shifted - ROUNDING_BIAS);
  // The Taylor series of 2^fraction, for |fraction| <= 1/2.
  FloatVector series = broadcast(1.5403530e-4f);
  for (float coefficient : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 2.4022651e-1f, 6.9314718e-1f, 1.f}) {
    series = series * fraction + coefficient;
  }
  return x < -125.f ? FloatVector{} : series * (FloatVector)(((UintVector)shifted + EXPONENT_BIAS) << MANTISSA_BITS);
}
