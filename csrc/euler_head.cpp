// total[i, b] = sum over steps n of row_weights[b, n] * sum_j |Z[b, n, i, j]|, with the signs of Z saved as bits.
// Each tile of Z is reduced while it is still in registers.
#include <cmath>

#include "euler_head.h"
#include "tile.h"

namespace {

// A block of packed rows stays in the L2 cache while the weights are streamed. Set by hand.
constexpr int64_t MAX_BLOCK_BYTES = 400'000;
constexpr int64_t MAX_PACKED_ROWS = 4096;
constexpr int WIDE_TILE_COLUMNS = VECTOR_REGISTERS / 4;  // the accumulators take up to three quarters of the registers
constexpr int NARROW_TILE_COLUMNS = 3;                   // for the columns that remain

// An encoded row represents offset + scale * code.
struct Quantization {
  float scale;
  float offset;
};

// A format packs VALUES_PER_WORD numbers into 32 bits, and multiplies such words. Each lane holds one row, and a panel
// is PANEL_VECTORS vectors of rows.
struct Float32Format : Float32Product {
  static constexpr int VALUES_PER_WORD = 1;
  static constexpr int PANEL_VECTORS = 3;
  static constexpr bool IS_QUANTIZED = false;
};

#ifdef __AVX512BF16__
struct Bfloat16Format : Bfloat16Product {
  static constexpr int VALUES_PER_WORD = 2;
  static constexpr int PANEL_VECTORS = 3;
  static constexpr bool IS_QUANTIZED = false;

  static Quantization encode_row(float* words, const float* row, int64_t width, bool /*is_weight*/) {
    for (int64_t k = 0; k < width; k += 2 * LANES) {
      const FloatVector low = load_partial(row + k, width - k);
      const FloatVector high = load_partial(row + k + LANES, width - k - LANES);
      store_partial(words + k / 2, (FloatVector)_mm512_cvtne2ps_pbh(high, low), ceil_div(width - k, 2));
    }
    return {1, 0};
  }
};
#endif

#ifdef HAS_BYTE_PRODUCTS
struct QuantizedFormat {
  using Sum = IntVector;
  static constexpr int VALUES_PER_WORD = 4;
  static constexpr int PANEL_VECTORS = BYTE_PAIRS_SATURATE ? 2 : 3;  // the 16-bit product needs extra registers
  static constexpr bool IS_QUANTIZED = true;
  static constexpr int MAX_WEIGHT_CODE = 127;
  static constexpr int ACTIVATION_CODE_RANGE = 254;  // of 255, so that the zero point can be rounded

  static INLINE Sum accumulate(Sum sum, FloatVector weights, FloatVector hidden) {
    return add_byte_products(sum, hidden, weights);
  }

  // Activations are quantized asymmetrically to 0..255, and weights symmetrically to -127..127. For weights, `offset`
  // returns the sum of the rounded row, which the activations' offset multiplies.
  static Quantization encode_row(float* words, const float* row, int64_t width, bool is_weight) {
    FloatVector lane_min{};
    FloatVector lane_max{};
    for (int64_t k = 0; k < width; k += LANES) {
      const FloatVector x = load_partial(row + k, width - k);
      lane_min = lane_min < x ? lane_min : x;
      lane_max = lane_max > x ? lane_max : x;
      if (BYTE_PAIRS_SATURATE && is_weight) {
        using PairVector = uint64_t __attribute__((vector_size(4 * LANES)));
        const FloatVector pair_sums = vector_abs(x + (FloatVector)((PairVector)x >> 32));
        lane_max = lane_max > pair_sums ? lane_max : pair_sums;
      }
    }
    float low = 0;
    float high = 0;
    UNROLL
    for (int lane = 0; lane < LANES; ++lane) {
      low = std::min(low, lane_min[lane]);
      high = std::max(high, lane_max[lane]);
    }
    const float raw_scale = is_weight ? std::max(high, -low) / MAX_WEIGHT_CODE : (high - low) / ACTIVATION_CODE_RANGE;
    const float scale = std::max(raw_scale, float{MIN_QUANTIZATION_SCALE});
    const float zero_point = is_weight ? 0 : std::nearbyint(-low / scale);  // dropped activations stay exactly 0
    FloatVector code_sum{};
    for (int64_t k = 0; k < width; k += LANES) {
      const IntVector codes = round_to_int(load_partial(row + k, width - k) * (1 / scale) + zero_point);
      code_sum += __builtin_convertvector(codes, FloatVector);
      const ByteVector bytes = extract_low_bytes((UintVector)codes);
      if (k + LANES <= width) {
        store(words + k / VALUES_PER_WORD, bytes);
      } else {
        std::memcpy(words + k / VALUES_PER_WORD, &bytes, round_up(width - k, VALUES_PER_WORD));
      }
    }
    return {scale, scale * (is_weight ? sum_lanes(code_sum) : -zero_point)};
  }
};
#endif

template <class Format>
class HeadForward {
  static constexpr int PANEL_VECTORS = Format::PANEL_VECTORS;
  static constexpr int PANEL_ROWS = PANEL_VECTORS * LANES;
  static constexpr bool IS_ENCODED = Format::VALUES_PER_WORD > 1;

 public:
  // `encoded_weight` is scratch for the weights in a narrow format.
  HeadForward(Head head, float* encoded_weight)
      : head_(head),
        depth_(ceil_div(head.width, Format::VALUES_PER_WORD)),
        block_rows_(compute_block_size(head.row_count(),
                                       std::clamp<int64_t>(MAX_BLOCK_BYTES / 4 / depth_, PANEL_ROWS, MAX_PACKED_ROWS),
                                       PANEL_ROWS)),
        encoded_weight_(encoded_weight),
        column_quantizations_(Format::IS_QUANTIZED ? head.d_y * head.d_w : 0),
        panels_(block_rows_ * depth_),
        row_scales_(block_rows_),
        row_offsets_(block_rows_) {}

  // Adds to `total`, and writes `signs` unless it is null.
  void compute_totals(Team team, float* total, uint8_t* signs) {
    Scratch<float> row_sums(team.thread_count * block_rows_);
    Scratch<float> encoded_rows(team.thread_count * LANES * depth_);
    if constexpr (IS_ENCODED) {
      team.parallel_for_rows(head_.d_y * head_.d_w, head_.width, [this](int64_t column) {
        const Quantization quantization = Format::encode_row(
            encoded_weight_ + column * depth_, head_.weight + column * head_.width, head_.width, /*is_weight=*/true);
        if (Format::IS_QUANTIZED) {
          column_quantizations_[column] = quantization;
        }
      });
    }
    for (int64_t first_row = 0; first_row < head_.row_count(); first_row += block_rows_) {
      const int64_t row_count = std::min(block_rows_, head_.row_count() - first_row);
      team.parallel_for(team.thread_count, ceil_div(row_count, PANEL_ROWS), [&](int64_t panel, int64_t worker) {
        for (int r = 0; r < PANEL_ROWS; r += LANES) {
          pack_rows(first_row, panel * PANEL_ROWS + r, encoded_rows + worker * LANES * depth_);
        }
      });
      team.parallel_for(team.thread_count, head_.d_y, [&](int64_t output, int64_t worker) {
        float* sums = row_sums + worker * block_rows_;
        sum_output(output, row_count, sums, signs ? signs + first_row : nullptr);
        add_by_sample(total + output * head_.batch_size, sums, first_row, row_count);
      });
    }
  }

 private:
  // Packs LANES rows, from row r of the block, into panels_[panel][word][lane]. Past the end, the last row repeats.
  void pack_rows(int64_t first_row, int64_t r, float* encoded_rows) {
    const float* sources[LANES];
    for (int lane = 0; lane < LANES; ++lane) {
      sources[lane] = head_.hidden + std::min(first_row + r + lane, head_.row_count() - 1) * head_.width;
      if constexpr (IS_ENCODED) {
        const Quantization quantization =
            Format::encode_row(encoded_rows + lane * depth_, sources[lane], head_.width, /*is_weight=*/false);
        row_scales_[r + lane] = quantization.scale;
        row_offsets_[r + lane] = quantization.offset;
        sources[lane] = encoded_rows + lane * depth_;
      }
    }
    float* target = panels_ + r / PANEL_ROWS * PANEL_ROWS * depth_ + r % PANEL_ROWS;
    for (int64_t k = 0; k < depth_; k += LANES) {
      FloatVector block[LANES];
      UNROLL
      for (int lane = 0; lane < LANES; ++lane) {
        block[lane] = load_partial(sources[lane] + k, depth_ - k);
      }
      transpose_block(block);
      UNROLL
      for (int word = 0; word < LANES; ++word) {
        if (k + word < depth_) {
          store(target + (k + word) * PANEL_ROWS, block[word]);
        }
      }
    }
  }

  const float* get_weight_words(int64_t column) const {
    return (IS_ENCODED ? encoded_weight_ : head_.weight) + column * depth_;
  }

  // For COLUMNS columns and the panel at row r: adds |Z| to `row_sums`, and its signs to `sign_bits` from `first_bit`.
  template <int COLUMNS>
  INLINE void reduce_tile(int64_t column, int first_bit, int64_t r, float* row_sums, UintVector* sign_bits) const {
    typename Format::Sum sums[COLUMNS][PANEL_VECTORS] = {};
    multiply_tile<Format>(sums, get_weight_words(column), depth_, 1, panels_ + r * depth_, PANEL_ROWS, depth_);
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; ++v) {
      const int64_t row = r + v * LANES;
      FloatVector abs_sum = load(row_sums + row);
      UintVector tile_signs{};
      UNROLL
      for (int c = COLUMNS - 1; c >= 0; --c) {
        FloatVector z = broadcast(head_.bias[column + c]);
        FloatVector dot = __builtin_convertvector(sums[c][v], FloatVector);
        if constexpr (Format::IS_QUANTIZED) {
          const Quantization quantization = column_quantizations_[column + c];
          z += quantization.offset * load(row_offsets_ + row);
          dot *= quantization.scale * load(row_scales_ + row);
        }
        z += dot;
        abs_sum += vector_abs(z);
        tile_signs = (tile_signs << 1) | ((UintVector)z >> 31);
      }
      store(row_sums + row, abs_sum);
      sign_bits[v] |= tile_signs << first_bit;
    }
  }

  // row_sums[r] = sum_j |Z[r, output, j]| for the packed rows.
  void sum_output(int64_t output, int64_t row_count, float* row_sums, uint8_t* signs) const {
    std::fill_n(row_sums, round_up(row_count, PANEL_ROWS), 0.f);
    // The prefetches of the next 8 columns' weights are spread over the panels.
    const int64_t lines_per_panel =
        ceil_div(SIGNS_PER_BYTE * depth_, CACHE_LINE_FLOATS * ceil_div(row_count, PANEL_ROWS));
    for (int64_t j = 0; j < head_.d_w; j += SIGNS_PER_BYTE) {
      const int64_t column = output * head_.d_w + j;
      const int64_t column_count = std::min<int64_t>(SIGNS_PER_BYTE, head_.d_w - j);
      const float* next_weights = get_weight_words(column + column_count);
      for (int64_t r = 0; r < row_count; r += PANEL_ROWS) {
        for (int64_t line = 0; line < lines_per_panel; ++line, next_weights += CACHE_LINE_FLOATS) {
          __builtin_prefetch(next_weights, PREFETCH_READ, PREFETCH_TO_L2);
        }
        UintVector sign_bits[PANEL_VECTORS] = {};
        int bit = 0;
        for (; bit + WIDE_TILE_COLUMNS <= column_count; bit += WIDE_TILE_COLUMNS) {
          reduce_tile<WIDE_TILE_COLUMNS>(column + bit, bit, r, row_sums, sign_bits);
        }
        for (; bit + NARROW_TILE_COLUMNS <= column_count; bit += NARROW_TILE_COLUMNS) {
          reduce_tile<NARROW_TILE_COLUMNS>(column + bit, bit, r, row_sums, sign_bits);
        }
        for (; bit < column_count; ++bit) {
          reduce_tile<1>(column + bit, bit, r, row_sums, sign_bits);
        }
        if (!signs) continue;
        uint8_t* target = signs + (output * head_.bytes_per_output() + j / SIGNS_PER_BYTE) * head_.sign_stride + r;
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; ++v) {
          store(target + v * LANES, extract_low_bytes(sign_bits[v]));
        }
      }
    }
  }

  // Adds row_weights * row_sums to the total of each row's sample.
  void add_by_sample(float* total, const float* row_sums, int64_t first_row, int64_t row_count) const {
    int64_t r = 0;
    for (int64_t sample = first_row / head_.step_count; r < row_count; ++sample) {
      const int64_t end = std::min(row_count, (sample + 1) * head_.step_count - first_row);
      FloatVector sum{};
      for (; r < end; r += LANES) {
        sum += load_partial(row_sums + r, end - r) * load_partial(head_.row_weights + first_row + r, end - r);
      }
      total[sample] += sum_lanes(sum);
      r = end;
    }
  }

  const Head head_;
  const int64_t depth_;  // 32-bit words in an encoded row
  const int64_t block_rows_;
  float* encoded_weight_;
  Scratch<Quantization> column_quantizations_;
  Scratch<float> panels_;
  Scratch<float> row_scales_;
  Scratch<float> row_offsets_;
};

}  // namespace

#define EXPORT_FORWARD(name, Format)                                                                                  \
  EXPORT_OPTIONAL(name)(TEAM_PARAMETERS, float* total, uint8_t* signs, const float* hidden, const float* row_weights, \
                        const float* weight, const float* bias, int64_t sign_stride, int64_t batch_size,              \
                        int64_t step_count, int64_t width, int64_t d_y, int64_t d_w, float* encoded_weight) {         \
    Head head{hidden, row_weights, weight, bias, sign_stride, batch_size, step_count, width, d_y, d_w};               \
    HeadForward<Format>(head, encoded_weight).compute_totals({thread_count, poll_signals}, total, signs);             \
  }

// A format is exported only if the processor has its instructions.
EXPORT_FORWARD(head_forward_full, Float32Format)
#ifdef __AVX512BF16__
EXPORT_FORWARD(head_forward_half, Bfloat16Format)
#endif
#ifdef HAS_BYTE_PRODUCTS
EXPORT_FORWARD(head_forward_int8, QuantizedFormat)

extern "C" int byte_pairs_saturate() {
  return BYTE_PAIRS_SATURATE;
}
#endif
