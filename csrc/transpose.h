// Transposes a LANES x LANES block of floats in registers.
#pragma once

#include <utility>

#include "simd.h"

// Within each SPAN lanes, alternates units of UNIT lanes from a and b, taken from the first or the second HALF.
template <int UNIT, int SPAN, int HALF, size_t... LANE>
INLINE FloatVector interleave_lanes(FloatVector a, FloatVector b, std::index_sequence<LANE...>) {
  constexpr auto get_source = [](int lane) {
    const int unit = lane % SPAN / UNIT;
    return unit % 2 * LANES + lane / SPAN * SPAN + HALF * SPAN / 2 + unit / 2 * UNIT + lane % UNIT;
  };
#if defined(__clang__)
  return __builtin_shufflevector(a, b, get_source(LANE)...);
#else
  return __builtin_shuffle(a, b, IntVector{get_source(LANE)...});
#endif
}

// Transposes each square matrix of units that lies in SPAN lanes of rows[0], rows[UNIT], ..., rows[SPAN − UNIT].
template <int UNIT, int SPAN>
INLINE void transpose_units(FloatVector* rows) {
  constexpr int COUNT = SPAN / UNIT;
  UNROLL
  for (int round = 1; round < COUNT; round *= 2) {
    FloatVector interleaved[COUNT];
    UNROLL
    for (int i = 0; i < COUNT / 2; ++i) {
      const FloatVector a = rows[i * UNIT];
      const FloatVector b = rows[i * UNIT + SPAN / 2];
      interleaved[2 * i] = interleave_lanes<UNIT, SPAN, 0>(a, b, std::make_index_sequence<LANES>{});
      interleaved[2 * i + 1] = interleave_lanes<UNIT, SPAN, 1>(a, b, std::make_index_sequence<LANES>{});
    }
    UNROLL
    for (int i = 0; i < COUNT; ++i) {
      rows[i * UNIT] = interleaved[i];
    }
  }
}

// Transposes within and then across groups of 128 bits, so that each shuffle is one instruction.
INLINE void transpose_block(FloatVector (&block)[LANES]) {
  constexpr int GROUP_LANES = 4;
  UNROLL
  for (int i = 0; i < LANES; i += GROUP_LANES) {
    transpose_units<1, GROUP_LANES>(block + i);
  }
  UNROLL
  for (int i = 0; i < GROUP_LANES; ++i) {
    transpose_units<GROUP_LANES, LANES>(block + i);
  }
}
