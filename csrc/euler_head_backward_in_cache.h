// Multiplies by a matrix of signs through lookup tables in the L1 cache, for processors without AVX-512.
//
// A table has one row for each of the 16 signed sums of four terms, and the outputs k lie along the row. Four sign bits
// index a row, so one load and one addition replace four multiply-adds.
#pragma once

#include <type_traits>

#include "euler_head.h"

// A format defines a table's Entry, which is one vector with the values of FLOAT_VECTORS vectors of floats.
struct Float32Table {
  using Entry = FloatVector;
  static constexpr int FLOAT_VECTORS = 1;
  static constexpr bool IS_QUANTIZED = false;

  static INLINE FloatVector encode_scales(FloatVector scales) { return scales; }
  static INLINE Entry encode_entry(const FloatVector* values) { return values[0]; }
  static INLINE Entry accumulate(Entry sum, Entry entry, FloatVector scale) { return sum + scale * entry; }
  static INLINE FloatVector decode_sum(Entry sum, int /*part*/) { return sum; }
};

#if defined(__AVX2__)
// Each 32-bit lane holds two int16 values. The scales lie in [-255, 255], and are encoded as fractions of 256.
struct Int16Table {
  using Entry = int16_t __attribute__((vector_size(4 * LANES)));
  static constexpr int FLOAT_VECTORS = 2;
  static constexpr bool IS_QUANTIZED = true;
  static constexpr float MAX_SUM = 32600;               // INT16_MAX, less a margin for the rounding of the terms
  static constexpr float MIN_SCALE = 1e-35f;            // keeps 1 / scale finite and scale * DECODE_SCALE normal
  static constexpr float DECODE_SCALE = 256.f / 65536;  // undoes the scales' fraction and the shift in decode_sum

  static INLINE UintVector pack_pair(FloatVector low, FloatVector high) {
    return ((UintVector)round_to_int(low) & 0xFFFF) | ((UintVector)round_to_int(high) << 16);
  }
  static INLINE FloatVector encode_scales(FloatVector scales) {
    return (FloatVector)pack_pair(128 * scales, 128 * scales);
  }
  static INLINE Entry encode_entry(const FloatVector* values) { return (Entry)pack_pair(values[0], values[1]); }
  static INLINE Entry accumulate(Entry sum, Entry entry, FloatVector scale) {
    // With intrinsics, GCC defers the addition and spills the products.
    asm("vpmulhrsw %2, %1, %1\n vpaddw %1, %0, %0" : "+x"(sum), "+x"(entry) : "x"(scale));
    return sum;
  }
  static INLINE FloatVector decode_sum(Entry sum, int part) {
    const UintVector shifted = part ? (UintVector)sum & 0xFFFF0000 : (UintVector)sum << 16;
    return __builtin_convertvector((IntVector)shifted, FloatVector);
  }
};
#else
using Int16Table = Float32Table;
#endif

using FullFormat = Float32Table;
using HalfFormat = Float32Table;
using Int8Format = Int16Table;

constexpr int LANE_ALIGNMENT = SIGNS_PER_BYTE;  // a block of columns must begin at a byte
constexpr int64_t MAX_BLOCK_LANES = 1024;       // their signs, scales and one span of sums stay in L2; set by hand

// One thread's state. It computes a block of lanes at a time, over all groups.
template <class Format, class Problem>
class SignedProduct {
  using Entry = typename Format::Entry;
  static constexpr int FLOAT_VECTORS = Format::FLOAT_VECTORS;
  static constexpr int ENTRY_VALUES = FLOAT_VECTORS * LANES;
  static constexpr int TABLE_ROWS = 16;
  static constexpr int MAX_ROW_ENTRIES = 32 / LANES;    // a row of 128 bytes
  static constexpr int PASS_GROUPS = 6;                 // their tables take 24 kB, three quarters of a Zen 3's L1 cache
  static constexpr int BLOCK_GROUPS = 4 * PASS_GROUPS;  // they share one quantization scale; set by hand

 public:
  SignedProduct(const Problem& problem, int64_t block_lanes)
      : problem_(problem), sums_(round_up(problem.output_count(), MAX_ROW_ENTRIES * ENTRY_VALUES) * block_lanes) {}

  void compute_block(Team& team, int64_t first_lane, int64_t lane_count) {
    for (int64_t group = 0; group < problem_.group_count(); group += BLOCK_GROUPS) {
      if (team.is_interrupted()) return;
      const int64_t group_count =
          round_up(std::min<int64_t>(BLOCK_GROUPS, problem_.group_count() - group), PASS_GROUPS);
      read_groups(group, group_count, first_lane, lane_count);
      for_each_span([&](auto row_entries, int64_t k) {
        float* sums = sums_ + k * lane_count;
        if (group == 0) {
          std::fill_n(sums, row_entries * ENTRY_VALUES * lane_count, 0.f);
        }
        encode_terms<row_entries>(GROUP_SIZE * group_count, k);
        for (int64_t g = 0; g < group_count; g += PASS_GROUPS) {
          build_tables<row_entries>(encoded_terms_ + GROUP_SIZE * g);
          if (!Format::IS_QUANTIZED || group_count == PASS_GROUPS) {
            accumulate_pass<row_entries, /*IS_FIRST=*/true, /*IS_LAST=*/true>(sums, g, lane_count);
          } else if (g == 0) {
            accumulate_pass<row_entries, /*IS_FIRST=*/true, /*IS_LAST=*/false>(sums, g, lane_count);
          } else if (g + PASS_GROUPS < group_count) {
            accumulate_pass<row_entries, /*IS_FIRST=*/false, /*IS_LAST=*/false>(sums, g, lane_count);
          } else {
            accumulate_pass<row_entries, /*IS_FIRST=*/false, /*IS_LAST=*/true>(sums, g, lane_count);
          }
        }
      });
    }
    for (int64_t lane = 0; lane < lane_count; ++lane) {
      const GradientTarget target = problem_.get_target(first_lane + lane);
      for_each_span([&](auto row_entries, int64_t k) {
        const float* sums = sums_ + k * lane_count + lane * row_entries * ENTRY_VALUES;
        for (int offset = 0; offset < row_entries * ENTRY_VALUES && k + offset < problem_.output_count();
             offset += LANES) {
          target.add_sums(k + offset, load(sums + offset), problem_.width - k - offset);
        }
      });
    }
  }

 private:
  // Calls visit(row_entries, k) for each span of outputs that a table row covers. The last outputs use short rows.
  template <class Visit>
  INLINE void for_each_span(Visit visit) const {
    int64_t k = 0;
    for (; problem_.output_count() - k > ENTRY_VALUES * MAX_ROW_ENTRIES / 2; k += MAX_ROW_ENTRIES * ENTRY_VALUES) {
      visit(std::integral_constant<int, MAX_ROW_ENTRIES>{}, k);
    }
    for (; k < problem_.output_count(); k += ENTRY_VALUES) {
      visit(std::integral_constant<int, 1>{}, k);
    }
  }

  void read_groups(int64_t first_group, int64_t group_count, int64_t first_lane, int64_t lane_count) {
    for (int64_t g = 0; g < group_count; ++g) {
      read_group(problem_, first_group + g, first_lane, lane_count, terms_ + GROUP_SIZE * g, sign_bytes_[g],
                 scales_[g]);
      if constexpr (Format::IS_QUANTIZED) {
        for (int64_t lane = 0; lane < lane_count; lane += LANES) {
          store(scales_[g] + lane, Format::encode_scales(load(scales_[g] + lane)));
        }
      }
    }
  }

  // Encodes the span of each term that begins at output k.
  template <int ROW_ENTRIES>
  void encode_terms(int64_t term_count, int64_t k) {
    for (int v = 0; v < ROW_ENTRIES; ++v) {
      FloatVector values[GROUP_SIZE * BLOCK_GROUPS][FLOAT_VECTORS];
      FloatVector inverse_scales[FLOAT_VECTORS];
      for (int part = 0; part < FLOAT_VECTORS; ++part, k += LANES) {
        const int64_t remaining = problem_.width - k;
        const FloatVector bias_input =
            get_lane_indices() == int32_t(std::min<int64_t>(remaining, LANES)) ? broadcast(1) : FloatVector{};
        FloatVector abs_sum{};
        for (int t = 0; t < term_count; ++t) {
          __builtin_prefetch(terms_[t].row + k + ROW_ENTRIES * ENTRY_VALUES, PREFETCH_READ, PREFETCH_TO_L2);
          values[t][part] = terms_[t].factor * (load_partial(terms_[t].row + k, remaining) + bias_input);
          abs_sum += vector_abs(values[t][part]);
        }
        if constexpr (Format::IS_QUANTIZED) {
          const FloatVector scale = abs_sum / Format::MAX_SUM + Format::MIN_SCALE;
          inverse_scales[part] = 1 / scale;
          output_scales_[v][part] = scale * Format::DECODE_SCALE;
        }
      }
      for (int t = 0; t < term_count; ++t) {
        UNROLL
        for (int part = 0; part < FLOAT_VECTORS; ++part) {
          if (Format::IS_QUANTIZED) {
            values[t][part] *= inverse_scales[part];
          }
        }
        encoded_terms_[t][v] = Format::encode_entry(values[t]);
      }
    }
  }

  // A row of a table is the sum of its four terms, with term t negated if the row's index has bit t set.
  template <int ROW_ENTRIES>
  void build_tables(const Entry (*terms)[MAX_ROW_ENTRIES]) {
    for (int table = 0; table < 2 * PASS_GROUPS; ++table, terms += 4) {
      for (int v = 0; v < ROW_ENTRIES; ++v) {
        const Entry a = terms[0][v];
        const Entry b = terms[1][v];
        const Entry c = terms[2][v];
        const Entry d = terms[3][v];
        const Entry low_sums[] = {b + a, b - a, a - b, -b - a};
        const Entry high_sums[] = {d + c, d - c, c - d, -d - c};
        UNROLL
        for (int row = 0; row < TABLE_ROWS; ++row) {
          tables_[(TABLE_ROWS * table + row) * ROW_ENTRIES + v] = low_sums[row % 4] + high_sums[row / 4];
        }
      }
    }
  }

  // Adds PASS_GROUPS groups to every lane. Quantized totals carry over between the passes of a block of groups, and the
  // last pass adds them to `sums`.
  template <int ROW_ENTRIES, bool IS_FIRST, bool IS_LAST>
  NOINLINE void accumulate_pass(float* sums, int64_t first_group, int64_t lane_count) {
    asm volatile("" ::: "memory");  // without it, GCC 12 misses the stores to carried_totals_ and removes the call
    const auto* sign_bytes = sign_bytes_ + first_group;
    const auto* scales = scales_ + first_group;
    for (int64_t lane = 0; lane < lane_count; ++lane, sums += ROW_ENTRIES * ENTRY_VALUES) {
      Entry totals[ROW_ENTRIES] = {};
      Entry* carried = carried_totals_ + lane * ROW_ENTRIES;
      UNROLL
      for (int v = 0; v < ROW_ENTRIES; ++v) {
        if (!IS_FIRST) {
          totals[v] = carried[v];
        }
      }
      UNROLL
      for (int g = 0; g < PASS_GROUPS; ++g) {
        const uint64_t signs = sign_bytes[g][lane];
        const Entry* low_row = keep_address_in_register(tables_ + (signs & 15) * ROW_ENTRIES);
        const Entry* high_row = keep_address_in_register(tables_ + (signs >> 4) * ROW_ENTRIES);
        const FloatVector scale = load_broadcast(&scales[g][lane]);
        const int low_table = 2 * TABLE_ROWS * g * ROW_ENTRIES;
        const int high_table = low_table + TABLE_ROWS * ROW_ENTRIES;
        UNROLL
        for (int v = 0; v < ROW_ENTRIES; ++v) {
          totals[v] = Format::accumulate(totals[v], low_row[low_table + v] + high_row[high_table + v], scale);
        }
      }
      if constexpr (IS_LAST) {
        UNROLL
        for (int v = 0; v < ROW_ENTRIES; ++v) {
          UNROLL
          for (int part = 0; part < FLOAT_VECTORS; ++part) {
            float* target = sums + (v * FLOAT_VECTORS + part) * LANES;
            const FloatVector total = Format::decode_sum(totals[v], part);
            store(target, load(target) + (Format::IS_QUANTIZED ? total * output_scales_[v][part] : total));
          }
        }
      } else {
        UNROLL
        for (int v = 0; v < ROW_ENTRIES; ++v) {
          carried[v] = totals[v];
        }
      }
    }
  }

  // The loads from the result then need only constant displacements.
  static INLINE const Entry* keep_address_in_register(const Entry* address) {
    asm("" : "+r"(address));
    return address;
  }

  const Problem problem_;
  Scratch<float> sums_;  // [span][lane][k within the span]
  alignas(CACHE_LINE_BYTES) Entry tables_[2 * PASS_GROUPS * TABLE_ROWS * MAX_ROW_ENTRIES];
  alignas(CACHE_LINE_BYTES) Entry carried_totals_[MAX_BLOCK_LANES * MAX_ROW_ENTRIES];
  alignas(CACHE_LINE_BYTES) Entry encoded_terms_[GROUP_SIZE * BLOCK_GROUPS][MAX_ROW_ENTRIES];
  FloatVector output_scales_[MAX_ROW_ENTRIES][FLOAT_VECTORS];
  Term terms_[GROUP_SIZE * BLOCK_GROUPS];
  // The padding absorbs stores past the last lane, and spreads the groups over the cache sets.
  uint8_t sign_bytes_[BLOCK_GROUPS][MAX_BLOCK_LANES + CACHE_LINE_BYTES];
  float scales_[BLOCK_GROUPS][MAX_BLOCK_LANES + CACHE_LINE_FLOATS] = {};
};
