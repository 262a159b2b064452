// The gradient of a convolution's weights, from bfloat16 images of shape (batch, height, width, channels).
//
// oneDNN's kernel synchronizes its threads at spinning barriers, up to twice for each image. If another process
// competes for the cores, each barrier can cost a time slice. This kernel has no barrier.
#include "scratch.h"
#include "tile.h"

#if defined(__AVX512BF16__)
namespace image_convolution {
namespace {

// The register tile. Its accumulators take 24 of the 32 registers.
constexpr int ROWS = 8;
constexpr int VECTORS = 3;
constexpr int COLUMNS = VECTORS * LANES;

// The bfloat16 dot product adds two terms at once, so each 32-bit word holds the same element of two images.
// `second` is null for the last image of an odd batch.
INLINE void interleave_images(float* words, const uint16_t* first, const uint16_t* second, int64_t count) {
  auto* pairs = reinterpret_cast<uint32_t __attribute__((may_alias))*>(words);
  for (int64_t i = 0; i < count; ++i) {
    pairs[i] = first[i] | (second ? uint32_t(second[i]) << 16 : 0);
  }
}

}  // namespace

// For a square kernel and a zero padding of 1. `partial_grads` has the shape (partition_count, out_channels,
// kernel_size, kernel_size, in_channels), and sums to the gradient. Each partition has a fixed set of images, so the
// result is deterministic.
EXPORT_OPTIONAL(convolution_weight_gradient)(TEAM_PARAMETERS, float* partial_grads, const uint16_t* x,
                                             const uint16_t* grad, int64_t partition_count, int64_t batch_size,
                                             int64_t height, int64_t width, int64_t in_channels, int64_t out_channels,
                                             int64_t kernel_size, int64_t stride) {
  const int64_t out_height = (height + 2 - kernel_size) / stride + 1;
  const int64_t out_width = (width + 2 - kernel_size) / stride + 1;
  const int64_t row_size = width * in_channels;
  const int64_t padded_row_size = row_size + 2 * in_channels;
  const int64_t grad_size = out_height * out_width * out_channels;
  const int64_t kernel_row_size = kernel_size * in_channels;  // contiguous words under one row of the kernel
  const int64_t padded_size = (height + 2) * padded_row_size + COLUMNS;
  const int64_t weight_size = out_channels * kernel_size * kernel_row_size;
  Team team(thread_count, poll_signals);
  team.parallel_for(thread_count, partition_count, [&](int64_t partition, int64_t) {
    // Both buffers have a margin, because a tile may read past its operands.
    Scratch<float> padded_pair(padded_size);
    Scratch<float> grad_pair(grad_size + ROWS);
    float* const partial_grad = partial_grads + partition * weight_size;
    std::fill_n(&padded_pair[0], padded_size, 0.f);
    std::fill_n(grad_pair + grad_size, ROWS, 0.f);
    std::fill_n(partial_grad, weight_size, 0.f);
    for (int64_t image = 2 * partition; image < batch_size && !team.is_interrupted(); image += 2 * partition_count) {
      const auto get_next_image = [&](const uint16_t* address, int64_t image_size) {
        return image + 1 < batch_size ? address + image_size : nullptr;
      };
      for (int64_t y = 0; y < height; ++y) {
        const uint16_t* source = x + (image * height + y) * row_size;
        interleave_images(padded_pair + (y + 1) * padded_row_size + in_channels, source,
                          get_next_image(source, height * row_size), row_size);
      }
      const uint16_t* image_grad = grad + image * grad_size;
      interleave_images(grad_pair, image_grad, get_next_image(image_grad, grad_size), grad_size);
      for (int64_t channel = 0; channel < out_channels; channel += ROWS) {
        for (int64_t kernel_row = 0; kernel_row < kernel_size; ++kernel_row) {
          for (int64_t column = 0; column < kernel_row_size; column += COLUMNS) {
            FloatVector sums[ROWS][VECTORS] = {};
            for (int64_t y = 0; y < out_height; ++y) {
              const float* grad_row = grad_pair + y * out_width * out_channels + channel;
              const float* x_row = padded_pair + (y * stride + kernel_row) * padded_row_size + column;
              multiply_tile<Bfloat16Product>(sums, grad_row, 1, out_channels, x_row, stride * in_channels, out_width);
            }
            UNROLL
            for (int r = 0; r < ROWS; ++r) {
              UNROLL
              for (int v = 0; v < VECTORS; ++v) {
                float* target =
                    partial_grad + ((channel + r) * kernel_size + kernel_row) * kernel_row_size + column + v * LANES;
                const int64_t count = kernel_row_size - column - v * LANES;
                if (channel + r < out_channels) {
                  store_partial(target, load_partial(target, count) + sums[r][v], count);
                }
              }
            }
          }
        }
      }
    }
  });
}

}  // namespace image_convolution
#endif
