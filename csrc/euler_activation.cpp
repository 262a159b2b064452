// out = activation(dropout(input + bias)). If `grad`, the gradient of that, is given, out is the gradient of `input`.
#include "activations.h"
#include "team.h"

namespace {

constexpr uint32_t HASH_MASK = (1 << 24) - 1;             // 24 is HASH_BITS of interfaces/euler.py
constexpr uint32_t GOLDEN_RATIO_INCREMENT = 0x9E3779B9u;  // 2^32 divided by the golden ratio

// MurmurHash3's finalizer.
template <class Word>
INLINE Word mix_bits(Word x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

// Dropout keeps an element whose hash is at least `drop_threshold`, and multiplies it by `keep_scale`.
template <Activation (*compute_activation)(FloatVector)>
void apply_activation(Team team, float* out, const float* input, const float* bias, const float* grad,
                      const uint32_t* seed, int32_t drop_threshold, float keep_scale, int64_t row_count,
                      int64_t width) {
  team.parallel_for_rows(row_count, width, [=](int64_t row) {
    const uint32_t row_key = mix_bits(mix_bits(uint32_t(row) + seed[0]) ^ seed[1]);
    UintVector keys = row_key + (UintVector)get_lane_indices() * GOLDEN_RATIO_INCREMENT;
    for (int64_t k = 0; k < width; k += LANES, keys += LANES * GOLDEN_RATIO_INCREMENT) {
      const int64_t offset = row * width + k;
      const int64_t count = width - k;
      FloatVector scale = broadcast(keep_scale);
      if (drop_threshold) {
        scale = (IntVector)(mix_bits(keys) & HASH_MASK) >= drop_threshold ? scale : FloatVector{};
      }
      const FloatVector biased = load_partial(input + offset, count) + load_partial(bias + k, count);
      const Activation activation = compute_activation(biased * scale);
      const FloatVector result =
          grad ? apply_chain_rule(load_partial(grad + offset, count), activation.derivative) * scale : activation.value;
      store_partial(out + offset, result, count);
    }
  });
}

}  // namespace

#define EXPORT_ACTIVATION(name, function)                                                                              \
  EXPORT(name)(TEAM_PARAMETERS, float* out, const float* input, const float* bias, const float* grad,                  \
               const uint32_t* seed, int64_t drop_threshold, double keep_scale, int64_t row_count, int64_t width) {    \
    apply_activation<function>({thread_count, poll_signals}, out, input, bias, grad, seed, drop_threshold, keep_scale, \
                               row_count, width);                                                                      \
  }

EXPORT_ACTIVATION(activate_gelu, compute_gelu)
EXPORT_ACTIVATION(activate_relu, compute_relu)
EXPORT_ACTIVATION(activate_silu, compute_silu)
EXPORT_ACTIVATION(activate_tanh, compute_tanh)
