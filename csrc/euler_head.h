// Types and instructions that the forward and backward kernels of the |Z| term share.
#pragma once

#include "scratch.h"

constexpr int SIGNS_PER_BYTE = 8;
constexpr float MIN_QUANTIZATION_SCALE = 1e-37f;  // keeps 1 / scale finite in float32

// Z[r, i, j] = weight[i, j] . hidden[r] + bias[i, j], where row r = sample * step_count + step.
// Bit j % 8 of signs[(i * bytes_per_output() + j / 8) * sign_stride + r] is set if Z[r, i, j] < 0.
struct Head {
  const float* hidden;
  const float* row_weights;
  const float* weight;
  const float* bias;
  int64_t sign_stride;
  int64_t batch_size;
  int64_t step_count;
  int64_t width;
  int64_t d_y;
  int64_t d_w;

  int64_t row_count() const { return batch_size * step_count; }
  int64_t bytes_per_output() const { return ceil_div(d_w, SIGNS_PER_BYTE); }
};

// The backward pass sums groups of terms. One byte holds the signs of a group.
constexpr int GROUP_SIZE = SIGNS_PER_BYTE;

// One term of a group: factor * row[k], where row[width] is implicitly 1.
struct Term {
  const float* row;
  float factor;
};

// The destination of one lane's sums. The pointers of a padding lane are null.
struct GradientTarget {
  float* row;
  float* bias;
  float factor;

  // Adds the outputs from k on. `remaining` of them belong to `row`, and the next one to `bias`.
  INLINE void add_sums(int64_t k, FloatVector sums, int64_t remaining) const {
    if (row) {
      store_partial(row + k, load_partial(row + k, remaining) + factor * sums, remaining);
    }
    if (bias && remaining < LANES) {
      *bias += sums[remaining];
    }
  }
};

// Reads a group's terms, and its signs and scales for `lane_count` lanes. The terms of a group past the last are 0.
template <class Problem>
INLINE void read_group(const Problem& problem, int64_t group, int64_t first_lane, int64_t lane_count, Term* terms,
                       uint8_t* sign_bytes, float* scales) {
  const int64_t clamped_group = std::min(group, problem.group_count() - 1);
  for (int t = 0; t < GROUP_SIZE; ++t) {
    terms[t] = problem.get_term(clamped_group, t);
    if (group > clamped_group) {
      terms[t].factor = 0;
    }
  }
  problem.read_signs_and_scales(clamped_group, first_lane, lane_count, sign_bytes, scales);
}

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
#define HAS_BYTE_PRODUCTS
constexpr bool BYTE_PAIRS_SATURATE = false;

// Adds four products of an unsigned and a signed byte to each lane.
// It is inline assembly because GCC 12 spills the accumulators around the intrinsic.
INLINE IntVector add_byte_products(IntVector sum, FloatVector unsigned_bytes, FloatVector signed_bytes) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
  // Without the prefix, the assembler chooses the AVX-512 encoding.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
  return sum;
}
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define HAS_BYTE_PRODUCTS
constexpr bool BYTE_PAIRS_SATURATE = true;

// As above, with saturating 16-bit intermediates: the sum of each pair of signed bytes must lie in [-128, 128].
INLINE IntVector add_byte_products(IntVector sum, FloatVector unsigned_bytes, FloatVector signed_bytes) {
  IntVector pair_sums;
  asm("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
      : "+x"(sum), "=&x"(pair_sums)
      : "x"(unsigned_bytes), "x"(signed_bytes), "x"(_mm256_set1_epi16(1)));
  return sum;
}
#endif
