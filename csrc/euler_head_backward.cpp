// The gradients of the |Z| term from the sign bits of Z. Both are products of the form
//
//   out[lane, k] += sum over groups of scale[group, lane] * sum over t < 8 of (+-) term[group, t][k]
//
// with the signs in sign_byte[group, lane]. This file defines the two problems. SignedProduct, from the header for the
// instruction set, computes them.
#include <vector>

#if defined(__AVX512F__)
#include "euler_head_backward_in_registers.h"
#else
#include "euler_head_backward_in_cache.h"
#endif

namespace {

// The gradient of `hidden`: a lane is a row, and a group is eight columns of one output.
struct HiddenGradient : Head {
  const uint8_t* signs;
  const float* grad;
  float* grad_hidden;

  int64_t lane_count() const { return row_count(); }
  int64_t group_count() const { return d_y * bytes_per_output(); }
  int64_t output_count() const { return width; }

  Term get_term(int64_t group, int t) const {
    const int64_t i = group / bytes_per_output();
    const int64_t j = group % bytes_per_output() * GROUP_SIZE + t;
    return j < d_w ? Term{weight + (i * d_w + j) * width, 1} : Term{weight, 0};
  }

  void read_signs_and_scales(int64_t group, int64_t first_lane, int64_t count, uint8_t* sign_bytes,
                             float* scales) const {
    std::memcpy(sign_bytes, signs + group * sign_stride + first_lane, count);
    // The rows of a sample, from `begin` to `end`, share one scale.
    const float* sample_grad = grad + first_lane / step_count * d_y + group / bytes_per_output();
    int64_t begin = 0;
    int64_t end = step_count - first_lane % step_count;
    while (begin < count) {
      for (int64_t lane = begin; lane < std::min(end, count); lane += LANES) {
        store(scales + lane, broadcast(*sample_grad));
      }
      begin = end;
      end += step_count;
      sample_grad += d_y;
    }
  }

  GradientTarget get_target(int64_t lane) const { return {grad_hidden + lane * width, nullptr, row_weights[lane]}; }
};

// The gradients of `weight` and `bias`: a lane is a column, with each output's columns padded to whole bytes, and a
// group is eight steps of one sample.
struct WeightGradient : Head {
  const uint8_t* signs;
  const float* grad;
  float* grad_weight;
  float* grad_bias;

  int64_t groups_per_sample() const { return ceil_div(step_count, GROUP_SIZE); }
  int64_t lane_count() const { return d_y * bytes_per_output() * SIGNS_PER_BYTE; }
  int64_t group_count() const { return batch_size * groups_per_sample(); }
  int64_t output_count() const { return width + 1; }

  Term get_term(int64_t group, int t) const {
    const int64_t step = group % groups_per_sample() * GROUP_SIZE + t;
    const int64_t row = group / groups_per_sample() * step_count + step;
    return step < step_count ? Term{hidden + row * width, row_weights[row]} : Term{hidden, 0};
  }

  void read_signs_and_scales(int64_t group, int64_t first_lane, int64_t count, uint8_t* sign_bytes,
                             float* scales) const {
    const int64_t sample = group / groups_per_sample();
    const int64_t row = sample * step_count + group % groups_per_sample() * GROUP_SIZE;
    const float* output_grad = grad + sample * d_y + first_lane / SIGNS_PER_BYTE / bytes_per_output();
    int64_t byte_in_output = first_lane / SIGNS_PER_BYTE % bytes_per_output();
    for (int64_t lane = 0; lane < count; lane += SIGNS_PER_BYTE) {
      const uint8_t* source = signs + (first_lane + lane) / SIGNS_PER_BYTE * sign_stride + row;
      __builtin_prefetch(source + CACHE_LINE_BYTES, PREFETCH_READ, PREFETCH_TO_L2);
      store(sign_bytes + lane, transpose_bits(load<uint64_t>(source)));
      std::fill_n(scales + lane, 8, *output_grad);
      ++byte_in_output;
      if (byte_in_output == bytes_per_output()) {
        byte_in_output = 0;
        ++output_grad;
      }
    }
  }

  GradientTarget get_target(int64_t lane) const {
    const int64_t lanes_per_output = bytes_per_output() * SIGNS_PER_BYTE;
    const int64_t i = lane / lanes_per_output;
    const int64_t j = lane % lanes_per_output;
    const int64_t column = i * d_w + j;
    if (j >= d_w || is_zero_column(column)) return {};
    return {grad_weight + column * width, grad_bias + column, 1};
  }

  // In a column of zeros, Z is exactly 0 and the derivative of |z| is 0, which a sign bit cannot represent.
  bool is_zero_column(int64_t column) const {
    const float* row = weight + column * width;
    return bias[column] == 0 && std::all_of(row, row + width, [](float entry) { return entry == 0; });
  }

  // Transposes an 8 x 8 bit matrix by swapping blocks of side 1, 2 and 4 across the diagonal.
  static INLINE uint64_t transpose_bits(uint64_t x) {
    constexpr uint64_t MASKS[] = {0x00AA00AA00AA00AA, 0x0000CCCC0000CCCC, 0x00000000F0F0F0F0};
    UNROLL
    for (int level = 0; level < 3; ++level) {
      const int shift = 7 << level;
      const uint64_t difference = (x ^ (x >> shift)) & MASKS[level];
      x ^= difference ^ (difference << shift);
    }
    return x;
  }
};

template <class Format, class Problem>
void compute_signed_product(Team& team, const Problem& problem) {
  using Product = SignedProduct<Format, Problem>;
  const int64_t block_lanes =
      compute_block_size(problem.lane_count(), MAX_BLOCK_LANES, LANE_ALIGNMENT, team.thread_count);
  std::vector<std::unique_ptr<Product>> products(team.thread_count);
  team.parallel_for(team.thread_count, ceil_div(problem.lane_count(), block_lanes), [&](int64_t block, int64_t worker) {
    if (!products[worker]) {
      products[worker] = std::make_unique<Product>(problem, block_lanes);
    }
    const int64_t first_lane = block * block_lanes;
    products[worker]->compute_block(team, first_lane, std::min(block_lanes, problem.lane_count() - first_lane));
  });
}

}  // namespace

// Adds to each gradient that is not null. The entries of `grad` must lie in [-255, 255].
#define EXPORT_BACKWARD(name, Format)                                                                                 \
  EXPORT(name)(TEAM_PARAMETERS, float* grad_hidden, float* grad_weight, float* grad_bias, const uint8_t* signs,       \
               const float* grad, const float* hidden, const float* row_weights, const float* weight,                 \
               const float* bias, int64_t sign_stride, int64_t batch_size, int64_t step_count, int64_t width,         \
               int64_t d_y, int64_t d_w) {                                                                            \
    Head head{hidden, row_weights, weight, bias, sign_stride, batch_size, step_count, width, d_y, d_w};               \
    Team team(thread_count, poll_signals);                                                                            \
    if (grad_hidden) compute_signed_product<Format>(team, HiddenGradient{head, signs, grad, grad_hidden});            \
    if (grad_weight) compute_signed_product<Format>(team, WeightGradient{head, signs, grad, grad_weight, grad_bias}); \
  }

EXPORT_BACKWARD(head_backward_full, FullFormat)
EXPORT_BACKWARD(head_backward_half, HalfFormat)
EXPORT_BACKWARD(head_backward_int8, Int8Format)
