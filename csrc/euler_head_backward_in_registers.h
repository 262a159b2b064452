// Multiplies by a matrix of signs through lookup tables in AVX-512 registers.
//
// A group is eight terms and, for each lane, one byte of signs and one scale. The 16 signed sums of four terms fit in
// one register, so one permute replaces four multiply-adds. With narrower entries a register holds two or four tables,
// and a dot-product instruction adds the selected entries.
#pragma once

#include "euler_head.h"

constexpr int TABLE_BITS = 4;
constexpr int TABLES_PER_GROUP = ceil_div(GROUP_SIZE, TABLE_BITS);

INLINE UintVector widen_bytes(const uint8_t* bytes) {
  return (UintVector)_mm512_cvtepu8_epi32(load<__m128i>(bytes));
}

// The signs and scales of one step, encoded for a format.
struct Selector {
  UintVector index;
  FloatVector scales;
};

// A format processes STEP_GROUPS groups in one step, and packs their tables into TABLE_REGISTERS vectors. Its register
// tile spans TILE_OUTPUTS outputs. MAX_ENTRY bounds the entries if they are integers, and is 0 otherwise.
struct Float32Lookup {
  using Sum = FloatVector;
  static constexpr int STEP_GROUPS = 1;
  static constexpr int TABLE_REGISTERS = TABLES_PER_GROUP;
  static constexpr int TILE_OUTPUTS = 6;
  static constexpr int MAX_ENTRY = 0;

  static INLINE Selector encode_selector(const UintVector* sign_bytes, const FloatVector* scales) {
    return {sign_bytes[0], scales[0]};
  }

  static INLINE void pack_tables(FloatVector* packed, const FloatVector* tables, float /*inverse_scale*/) {
    UNROLL
    for (int table = 0; table < TABLE_REGISTERS; ++table) {
      packed[table] = tables[table];
    }
  }

  static INLINE Sum accumulate(Sum sum, const FloatVector* packed, Selector selector) {
    FloatVector selected = look_up_entries(packed[0], selector.index);
    UNROLL
    for (int table = 1; table < TABLE_REGISTERS; ++table) {
      selected += look_up_entries(packed[table], selector.index >> (table * TABLE_BITS));
    }
    return sum + selector.scales * selected;
  }

  static INLINE FloatVector look_up_entries(FloatVector table, UintVector index) {
    return _mm512_permutexvar_ps((__m512i)index, table);
  }
};

#ifdef __AVX512BF16__
// Entry e of table t is the 16-bit element 16 t + e.
struct Bfloat16Lookup {
  using Sum = FloatVector;
  static constexpr int STEP_GROUPS = 1;
  static constexpr int TABLE_REGISTERS = 1;
  static constexpr int TILE_OUTPUTS = 8;
  static constexpr int MAX_ENTRY = 0;

  static INLINE Selector encode_selector(const UintVector* sign_bytes, const FloatVector* scales) {
    const UintVector bfloat16_scales = ((UintVector)scales[0] + 0x8000) >> 16;
    const UintVector low_index = sign_bytes[0] & 15;
    const UintVector high_index = (sign_bytes[0] >> 4) | 16;
    return {low_index | (high_index << 16), (FloatVector)(bfloat16_scales | (bfloat16_scales << 16))};
  }

  static INLINE void pack_tables(FloatVector* packed, const FloatVector* tables, float /*inverse_scale*/) {
    packed[0] = (FloatVector)_mm512_cvtne2ps_pbh(tables[1], tables[0]);
  }

  static INLINE Sum accumulate(Sum sum, const FloatVector* packed, Selector selector) {
    const __m512i selected = _mm512_permutexvar_epi16((__m512i)selector.index, (__m512i)packed[0]);
    return _mm512_dpbf16_ps(sum, (__m512bh)selected, (__m512bh)selector.scales);
  }
};
#else
using Bfloat16Lookup = Float32Lookup;
#endif

#if defined(__AVX512VNNI__) && defined(__AVX512VBMI__)
// Entry e of table t is byte 4 e + t. The scales lie in [-255, 255], and their signs are folded into the index.
struct Int8Lookup {
  using Sum = IntVector;
  static constexpr int STEP_GROUPS = 2;
  static constexpr int TABLE_REGISTERS = 1;
  static constexpr int TILE_OUTPUTS = 8;
  static constexpr int MAX_ENTRY = 127;

  static INLINE Selector encode_selector(const UintVector* sign_bytes, const FloatVector* scales) {
    constexpr uint32_t TABLE_OFFSETS = 0x03020100;
    UintVector signs{};
    UintVector abs_scales{};
    UNROLL
    for (int group = 0; group < STEP_GROUPS; ++group) {
      signs |= (scales[group] < 0 ? sign_bytes[group] ^ 255 : sign_bytes[group]) << (16 * group);
      abs_scales |= (UintVector)_mm512_cvtps_epi32(vector_abs(scales[group])) << (16 * group);
    }
    const UintVector index = ((signs & 0x000F000F) << 2) | ((signs & 0x00F000F0) << 6) | TABLE_OFFSETS;
    return {index, (FloatVector)(abs_scales | (abs_scales << 8))};
  }

  static INLINE void pack_tables(FloatVector* packed, const FloatVector* tables, float inverse_scale) {
    UintVector entries{};
    UNROLL
    for (int table = 0; table < STEP_GROUPS * TABLES_PER_GROUP; ++table) {
      const UintVector codes = (UintVector)(tables[table] * inverse_scale + ROUNDING_BIAS);
      entries |= (codes << (8 * table)) & (255u << (8 * table));
    }
    packed[0] = (FloatVector)entries;
  }

  static INLINE Sum accumulate(Sum sum, const FloatVector* packed, Selector selector) {
    const __m512i selected = _mm512_permutexvar_epi8((__m512i)selector.index, (__m512i)packed[0]);
    return add_byte_products(sum, selector.scales, (FloatVector)selected);
  }
};
#else
using Int8Lookup = Float32Lookup;
#endif

using FullFormat = Float32Lookup;
using HalfFormat = Bfloat16Lookup;
using Int8Format = Int8Lookup;

constexpr int LANE_VECTORS = 3;  // in a register tile, whose accumulators take up to 24 of the 32 registers
constexpr int TILE_LANES = LANE_VECTORS * LANES;
constexpr int LANE_ALIGNMENT = TILE_LANES;
static_assert(TILE_LANES % SIGNS_PER_BYTE == 0, "a block of columns must begin at a byte");

// These are set by hand.
constexpr int64_t BLOCK_STEPS = 32;         // their tables stay in L1
constexpr int64_t MAX_BLOCK_LANES = 2112;   // their selectors stay in L2, and they amortize the building of a table
constexpr int TERM_PREFETCH_DISTANCE = 24;  // in floats

// One thread's state. It computes a block of lanes at a time, over all groups.
template <class Format, class Problem>
class SignedProduct {
  static constexpr int STEP_GROUPS = Format::STEP_GROUPS;
  static constexpr int STEP_TERMS = STEP_GROUPS * GROUP_SIZE;
  static constexpr int TILE_OUTPUTS = Format::TILE_OUTPUTS;
  static constexpr int TABLE_REGISTERS = Format::TABLE_REGISTERS;

 public:
  SignedProduct(const Problem& problem, int64_t block_lanes)
      : problem_(problem),
        padded_outputs_(round_up(problem.output_count(), TILE_OUTPUTS)),
        sums_(padded_outputs_ * block_lanes / LANES),
        selectors_(BLOCK_STEPS * block_lanes / LANES) {}

  void compute_block(Team& team, int64_t first_lane, int64_t lane_count) {
    const int64_t tile_count = ceil_div(lane_count, TILE_LANES);
    std::fill_n(&sums_[0], padded_outputs_ * tile_count * LANE_VECTORS, FloatVector{});
    for (int64_t group = 0; group < problem_.group_count(); group += BLOCK_STEPS * STEP_GROUPS) {
      if (team.is_interrupted()) return;
      const int64_t step_count = std::min(BLOCK_STEPS, ceil_div(problem_.group_count() - group, STEP_GROUPS));
      read_groups(group, step_count, first_lane, lane_count);
      FloatVector* out = sums_;
      for (int64_t k = 0; k < padded_outputs_; k += TILE_OUTPUTS) {
        FloatVector output_scales = build_tables(step_count, k);
        for (int64_t tile = 0; tile < tile_count; ++tile, out += TILE_OUTPUTS * LANE_VECTORS) {
          accumulate_tile(out, selectors_ + tile * step_count * LANE_VECTORS, step_count, output_scales);
        }
      }
    }
    write_sums(first_lane, lane_count);
  }

 private:
  void read_groups(int64_t group, int64_t step_count, int64_t first_lane, int64_t lane_count) {
    for (int64_t step = 0; step < step_count; ++step) {
      for (int g = 0; g < STEP_GROUPS; ++g, ++group) {
        Term* terms = terms_ + (step * STEP_GROUPS + g) * GROUP_SIZE;
        read_group(problem_, group, first_lane, lane_count, terms, sign_bytes_[g], scales_[g]);
      }
      for (int64_t v = 0; v < ceil_div(lane_count, TILE_LANES) * LANE_VECTORS; ++v) {
        UintVector sign_bytes[STEP_GROUPS];
        FloatVector scales[STEP_GROUPS];
        UNROLL
        for (int g = 0; g < STEP_GROUPS; ++g) {
          sign_bytes[g] = widen_bytes(sign_bytes_[g] + v * LANES);
          scales[g] = load(scales_[g] + v * LANES);
        }
        const int64_t tile = v / LANE_VECTORS;
        selectors_[(tile * step_count + step) * LANE_VECTORS + v % LANE_VECTORS] =
            Format::encode_selector(sign_bytes, scales);
      }
    }
  }

  // Builds the tables of TILE_OUTPUTS outputs from k on, and returns the quantization scale of each output.
  // Entry e of a table is the sum of its four terms, with term t negated if e has bit t set.
  FloatVector build_tables(int64_t step_count, int64_t k) {
    const int64_t count = std::min<int64_t>(TILE_OUTPUTS, problem_.width - k);
    const FloatVector bias_input = get_lane_indices() == int32_t(count) ? broadcast(1) : FloatVector{};
    FloatVector max_abs_sum{};
    for (int64_t first_term = 0; first_term < step_count * STEP_TERMS; first_term += TABLE_BITS) {
      FloatVector abs_sum{};
      UNROLL
      for (int64_t t = first_term; t < first_term + TABLE_BITS; ++t) {
        __builtin_prefetch(terms_[t].row + k + TERM_PREFETCH_DISTANCE, PREFETCH_READ, PREFETCH_TO_L2);
        const FloatVector values = terms_[t].factor * (load_partial(terms_[t].row + k, count) + bias_input);
        store(term_values_ + t * TILE_OUTPUTS, values);
        abs_sum += vector_abs(values);
      }
      max_abs_sum = abs_sum > max_abs_sum ? abs_sum : max_abs_sum;
    }
    FloatVector scales =
        Format::MAX_ENTRY ? max_abs_sum / float(Format::MAX_ENTRY) + MIN_QUANTIZATION_SCALE : broadcast(1);
    FloatVector inverse_scales = 1 / scales;
    for (int64_t step = 0; step < step_count; ++step) {
      for (int output = 0; output < TILE_OUTPUTS; ++output) {
        FloatVector tables[STEP_GROUPS * TABLES_PER_GROUP] = {};
        UNROLL
        for (int t = 0; t < STEP_TERMS; ++t) {
          const UintVector sign_bits = ((UintVector)get_lane_indices() >> (t % TABLE_BITS)) << 31;
          const FloatVector signs = (FloatVector)((UintVector)broadcast(1) ^ sign_bits);
          tables[t / TABLE_BITS] += signs * term_values_[(step * STEP_TERMS + t) * TILE_OUTPUTS + output];
        }
        Format::pack_tables(tables_[step][output], tables, inverse_scales[output]);
      }
    }
    return scales;
  }

  // out[output][vector] += the scaled sums of all steps. If it were inlined, its caller would take registers from it.
  NOINLINE void accumulate_tile(FloatVector* out, const Selector* selectors, int64_t step_count,
                                const FloatVector& output_scales) const {
    typename Format::Sum sums[TILE_OUTPUTS][LANE_VECTORS] = {};
    int64_t step = 0;
    do {
      __builtin_prefetch(out + step, PREFETCH_WRITE);
      UNROLL
      for (int output = 0; output < TILE_OUTPUTS; ++output) {
        FloatVector packed[TABLE_REGISTERS];
        UNROLL
        for (int r = 0; r < TABLE_REGISTERS; ++r) {
          packed[r] = keep_in_register(tables_[step][output][r]);
        }
        UNROLL
        for (int v = 0; v < LANE_VECTORS; ++v) {
          sums[output][v] = Format::accumulate(sums[output][v], packed, selectors[step * LANE_VECTORS + v]);
        }
      }
      ++step;
    } while (step < step_count);
    UNROLL
    for (int output = 0; output < TILE_OUTPUTS; ++output) {
      UNROLL
      for (int v = 0; v < LANE_VECTORS; ++v) {
        const float scale = Format::MAX_ENTRY ? output_scales[output] : 1;
        out[output * LANE_VECTORS + v] += __builtin_convertvector(sums[output][v], FloatVector) * scale;
      }
    }
  }

  // Adds the sums to the problem's targets, transposed so that k lies along the vector.
  void write_sums(int64_t first_lane, int64_t lane_count) const {
    const int64_t tile_count = ceil_div(lane_count, TILE_LANES);
    for (int64_t lane = 0; lane < lane_count; lane += LANES) {
      const FloatVector* lane_sums =
          sums_ + lane / TILE_LANES * TILE_OUTPUTS * LANE_VECTORS + lane % TILE_LANES / LANES;
      GradientTarget targets[LANES];
      const int64_t count = std::min<int64_t>(LANES, lane_count - lane);
      for (int i = 0; i < count; ++i) {
        targets[i] = problem_.get_target(first_lane + lane + i);
      }
      for (int64_t k = 0; k < problem_.output_count(); k += LANES) {
        FloatVector block[LANES];
        UNROLL
        for (int i = 0; i < LANES; ++i) {
          const int64_t output = std::min(k + i, padded_outputs_ - 1);
          block[i] =
              lane_sums[(output / TILE_OUTPUTS * tile_count * TILE_OUTPUTS + output % TILE_OUTPUTS) * LANE_VECTORS];
        }
        transpose_block(block);
        for (int i = 0; i < count; ++i) {
          targets[i].add_sums(k, block[i], problem_.width - k);
        }
      }
    }
  }

  const Problem problem_;
  const int64_t padded_outputs_;
  Scratch<FloatVector> sums_;    // [k / TILE_OUTPUTS][tile][k % TILE_OUTPUTS][vector]
  Scratch<Selector> selectors_;  // [tile][step][vector]
  FloatVector tables_[BLOCK_STEPS][TILE_OUTPUTS][TABLE_REGISTERS];
  Term terms_[BLOCK_STEPS * STEP_TERMS];
  float term_values_[BLOCK_STEPS * STEP_TERMS * TILE_OUTPUTS + LANES];
  uint8_t sign_bytes_[STEP_GROUPS][MAX_BLOCK_LANES + LANES] = {};
  float scales_[STEP_GROUPS][MAX_BLOCK_LANES + LANES] = {};
};
