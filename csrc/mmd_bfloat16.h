// precision="half": the operands of the distance and gradient matmuls in bfloat16, two to each 32-bit word.
#pragma once

#include "mmd_arithmetic.h"

namespace PRECISION {

constexpr bool HAS_HALF_PRECISION = HAS_BFLOAT16_PRODUCT && sizeof(Real) == sizeof(float);
constexpr double ROUNDING_ERROR = 2.3e-3;  // the RMS relative error of round_with_dither
// Only a pair that would lose at most 2 bits to cancellation can use the rounded points.
constexpr Real HALF_CLOSE_RATIO = 0.25;
// The norms of such a close pair differ by a factor of at most 4.91, so its r² is below this times either norm.
constexpr Real HALF_CLOSE_BOUND = 6 * HALF_CLOSE_RATIO;

constexpr int BFLOAT16_BITS = 16;
using Bfloat16Vector = uint16_t __attribute__((vector_size(2 * LANES)));

// A product for multiply_tile.
struct WordProduct {
  using Sum = RealVector;
  static INLINE Sum accumulate(Sum sum, RealVector a, RealVector b) {
    return (Sum)Bfloat16Product::accumulate((FloatVector)sum, (FloatVector)a, (FloatVector)keep_in_register(b));
  }
};

INLINE bool is_rounded(const Panel& panel) {
  return HAS_HALF_PRECISION && panel.half.is_rounded;
}

// Rounds the entries of a matrix from (row, first_column) on, with an ordered dither. Rounding to nearest would give
// equal entries equal errors, which then add up over n rows where the gradient's terms cancel to √n.
INLINE RealVector round_with_dither(RealVector x, uint32_t row, uint32_t first_column) {
  // 2³²/ρ and 2³²/ρ² for the plastic number ρ, which give Roberts's low-discrepancy sequence R₂.
  constexpr uint32_t ROW_STEP = 0xC13FA9A9;
  constexpr uint32_t COLUMN_STEP = 0x91E10DA5;
  const RealBitsVector lane_phases = (RealBitsVector)get_lane_indices() * COLUMN_STEP;
  const RealBitsVector dither = (lane_phases + (row * ROW_STEP + first_column * COLUMN_STEP)) >> BFLOAT16_BITS;
  return (RealVector)(((RealBitsVector)x + dither) >> BFLOAT16_BITS << BFLOAT16_BITS);
}

// Both arguments must be rounded already.
INLINE RealBitsVector pack_words(RealVector low, RealVector high) {
  return (RealBitsVector)low >> BFLOAT16_BITS | (RealBitsVector)high;
}

// The gradient matmul's operand, [padded_d][stride / 2], whose words hold two rows of a feature.
INLINE Real* get_row_words(const Pairs& pairs, const Panel& panel) {
  return panel.points + pairs.padded_d() / 2 * panel.stride;
}

// Replaces a packed panel's points by two rounded copies: [padded_d / 2][stride] for the distances, whose words hold
// two features of a row, and get_row_words. The norms stay exact, so r² has no bias.
inline void round_panel(const Pairs& pairs, Panel& panel, int64_t first_row) {
  const int64_t word_count = pairs.padded_d() / 2;
  const int64_t stride = panel.stride;
  const int row_count = pad_row_count(panel.row_count);
  Real* const points = panel.points;
  for (int64_t word = 0; word < word_count; ++word) {
    const int64_t k = 2 * word;
    for (int i = 0; i < row_count; i += LANES) {
      const RealVector low = round_with_dither(load(points + k * stride + i), k, first_row + i);
      const RealVector high = round_with_dither(load(points + (k + 1) * stride + i), k + 1, first_row + i);
      store(points + word * stride + i, pack_words(low, high));
    }
  }
  uint16_t* const features = reinterpret_cast<uint16_t*>(get_row_words(pairs, panel));
  for (int64_t word = 0; word < word_count; ++word) {
    for (int i = 0; i < row_count; i += LANES) {
      const RealBitsVector words = load<RealBitsVector>(points + word * stride + i);
      uint16_t* target = features + 2 * word * stride + i;
      store(target, __builtin_convertvector(words, Bfloat16Vector));
      store(target + stride, __builtin_convertvector(words >> BFLOAT16_BITS, Bfloat16Vector));
    }
  }
  panel.half.is_rounded = true;
}

// Packs rows 2i and 2i + 1 of the rounded `coefficients` into row i of `words`.
inline void pack_coefficients(const TileArray& coefficients, int row_count, int column_count, TileArray& words) {
  for (int i = 0; i < row_count; i += 2) {
    for (int j = 0; j < column_count; j += LANES) {
      store(&words[i / 2][j], pack_words(load(&coefficients[i][j]), load(&coefficients[i + 1][j])));
    }
  }
}

}  // namespace PRECISION
