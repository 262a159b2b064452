// max_pool(relu(convolution(x))) with frozen weights and few input channels, and its gradient in x.
//
// The convolution's output is a network's largest tensor, and here it stays in the cache. Images are (batch, height,
// width, channels).
#include "image_panels.h"
#include "scratch.h"

namespace image_stem {
namespace {

using namespace image_panels;

constexpr int32_t NO_POSITION = -1;
constexpr int PATCH_VECTORS = 7;  // accumulators of the backward pass. They hold a third of a 7 x 7 x 3 patch with AVX2

// A square sliding window, and the size of its output.
struct Window {
  int64_t side;
  int64_t stride;
  int64_t padding;
  int64_t out_height;
  int64_t out_width;

  int64_t position_count() const { return out_height * out_width; }
};

// One image inside the zero padding of `convolution`.
struct PaddedLayout {
  int64_t height;
  int64_t width;
  int64_t channels;
  Window convolution;

  int64_t row_size() const { return (width + 2 * convolution.padding) * channels; }

  // The contiguous floats under one row of the kernel.
  int64_t patch_row_size() const { return convolution.side * channels; }

  // A margin follows the image, because the last register tile or vector may extend past it.
  int64_t size() const {
    return (height + 2 * convolution.padding) * row_size() + TILE_ROWS * convolution.stride * channels + LANES;
  }

  int64_t locate_image_row(int64_t y) const {
    return (y + convolution.padding) * row_size() + convolution.padding * channels;
  }

  int64_t locate_patch(int64_t y, int64_t x) const { return convolution.stride * (y * row_size() + x * channels); }
};

// Writes (positions, PANEL_COLUMNS) with no bias, and overwrites up to TILE_ROWS further positions.
INLINE void convolve_panel(float* out, const float* padded, const float* panel, const PaddedLayout& layout) {
  const Window convolution = layout.convolution;
  const int64_t depth = layout.patch_row_size();
  for (int64_t y = 0; y < convolution.out_height; ++y) {
    for (int64_t x = 0; x < convolution.out_width; x += TILE_ROWS) {
      FloatVector sums[TILE_ROWS][PANEL_VECTORS] = {};
      for (int64_t tap_y = 0; tap_y < convolution.side; ++tap_y) {
        const float* pixels = padded + layout.locate_patch(y, x) + tap_y * layout.row_size();
        const float* taps = panel + tap_y * depth * PANEL_COLUMNS;
        multiply_tile(sums, pixels, convolution.stride * layout.channels, 1, taps, PANEL_COLUMNS, depth);
      }
      store_tile(out + (y * convolution.out_width + x) * PANEL_COLUMNS, PANEL_COLUMNS, sums);
    }
  }
}

struct Maximum {
  FloatVector value;
  IntVector position;
};

// The first maximum of the pooling window at (out_y, out_x) and of 0, which is the ReLU. It propagates NaN.
INLINE Maximum find_maximum(const float* panel_output, FloatVector bias, Window convolution, Window pool, int64_t out_y,
                            int64_t out_x) {
  const int64_t top = out_y * pool.stride - pool.padding;
  const int64_t left = out_x * pool.stride - pool.padding;
  Maximum maximum{FloatVector{}, IntVector{} + NO_POSITION};
  for (int64_t y = std::max<int64_t>(top, 0); y < std::min(top + pool.side, convolution.out_height); ++y) {
    for (int64_t x = std::max<int64_t>(left, 0); x < std::min(left + pool.side, convolution.out_width); ++x) {
      const int32_t position = y * convolution.out_width + x;
      const FloatVector value = load(panel_output + int64_t(position) * PANEL_COLUMNS) + bias;
      const IntVector is_larger = (value > maximum.value) | (value != value);
      maximum.value = is_larger ? value : maximum.value;
      maximum.position = is_larger ? IntVector{} + position : maximum.position;
    }
  }
  return maximum;
}

}  // namespace

// `weights` is one packed matrix of depth (kernel_size, kernel_size, in_channels). `positions` has the shape of `out`,
// and receives the position in the convolution's output of each maximum, or NO_POSITION where the ReLU gives 0.
EXPORT(stem_forward)(TEAM_PARAMETERS, float* out, int32_t* positions, const float* images, const float* weights,
                     const float* bias, int64_t batch_size, int64_t height, int64_t width, int64_t in_channels,
                     int64_t out_channels, const int64_t* windows) {
  const Window convolution = load<Window>(windows);
  const Window pool = load<Window>(windows + sizeof(Window) / sizeof *windows);
  const PaddedLayout layout{height, width, in_channels, convolution};
  const int64_t panel_output_size = (convolution.position_count() + TILE_ROWS) * PANEL_COLUMNS;
  const int64_t scratch_per_worker = round_up(panel_output_size + layout.size(), CACHE_LINE_FLOATS);
  Scratch<float> scratch(thread_count * scratch_per_worker);
  Team(thread_count, poll_signals).parallel_for(thread_count, batch_size, [=, &scratch](int64_t image, int64_t worker) {
    float* panel_output = scratch + worker * scratch_per_worker;
    float* padded = panel_output + panel_output_size;
    std::fill_n(padded, layout.size(), 0.f);
    for (int64_t y = 0; y < height; ++y) {
      const float* row = images + (image * height + y) * width * in_channels;
      std::copy_n(row, width * in_channels, padded + layout.locate_image_row(y));
    }
    for (int64_t channel = 0; channel < out_channels; channel += PANEL_COLUMNS) {
      convolve_panel(panel_output, padded, weights + channel * convolution.side * layout.patch_row_size(), layout);
      int64_t offset = image * pool.position_count() * out_channels + channel;
      for (int64_t y = 0; y < pool.out_height; ++y) {
        for (int64_t x = 0; x < pool.out_width; ++x, offset += out_channels) {
          for (int c = 0; c < PANEL_COLUMNS; c += LANES) {
            const Maximum maximum = find_maximum(panel_output + c, load(bias + channel + c), convolution, pool, y, x);
            store(out + offset + c, maximum.value);
            store(positions + offset + c, maximum.position);
          }
        }
      }
    }
  });
}

// Only the maxima have a gradient, which is about a sixth of the convolution's outputs, so this skips the others.
// `weights` is (out_channels, kernel_size, kernel_size, in_channels).
EXPORT(stem_backward)(TEAM_PARAMETERS, float* grad_images, const float* grad, const int32_t* positions,
                      const float* weights, int64_t batch_size, int64_t height, int64_t width, int64_t in_channels,
                      int64_t out_channels, const int64_t* windows) {
  const Window convolution = load<Window>(windows);
  const Window pool = load<Window>(windows + sizeof(Window) / sizeof *windows);
  const PaddedLayout layout{height, width, in_channels, convolution};

  // Each row of a channel's patch is padded with zeros to whole vectors, and the patch to whole groups of them.
  const int64_t patch_row_size = layout.patch_row_size();
  const int64_t row_vectors = ceil_div(patch_row_size, LANES);
  const int64_t vector_count = round_up(convolution.side * row_vectors, PATCH_VECTORS);
  const int64_t patch_size = vector_count * LANES;
  Scratch<float> patches(out_channels * patch_size);
  Scratch<int64_t> vector_offsets(vector_count);  // in the padded image, from the patch's first pixel
  std::fill_n(&patches[0], out_channels * patch_size, 0.f);
  for (int64_t row = 0; row < out_channels * convolution.side; ++row) {
    float* target = patches + row / convolution.side * patch_size + row % convolution.side * row_vectors * LANES;
    std::copy_n(weights + row * patch_row_size, patch_row_size, target);
  }
  for (int64_t v = 0; v < vector_count; ++v) {
    vector_offsets[v] = v / row_vectors % convolution.side * layout.row_size() + v % row_vectors * LANES;
  }

  const int64_t dense_size = (convolution.position_count() + 1) * out_channels;  // the first row is NO_POSITION's
  const int64_t scratch_per_worker = round_up(dense_size + layout.size(), CACHE_LINE_FLOATS);
  const int64_t channels_per_worker = round_up(out_channels + 1, CACHE_LINE_FLOATS);
  Scratch<float> scratch(thread_count * scratch_per_worker);
  Scratch<int32_t> channel_scratch(thread_count * channels_per_worker);
  Team(thread_count, poll_signals).parallel_for(thread_count, batch_size, [&](int64_t image, int64_t worker) {
    float* const worker_scratch = scratch + worker * scratch_per_worker;
    std::fill_n(worker_scratch, scratch_per_worker, 0.f);
    float* const dense_grad = worker_scratch + out_channels;
    float* const padded = worker_scratch + dense_size;
    int32_t* const channels = channel_scratch + worker * channels_per_worker;

    const int64_t pooled_size = pool.position_count() * out_channels;
    for (int64_t offset = image * pooled_size; offset < (image + 1) * pooled_size; offset += out_channels) {
      for (int64_t c = 0; c < out_channels; ++c) {
        dense_grad[positions[offset + c] * out_channels + c] += grad[offset + c];
      }
    }

    const float* position_grad = dense_grad;
    for (int64_t y = 0; y < convolution.out_height; ++y) {
      for (int64_t x = 0; x < convolution.out_width; ++x, position_grad += out_channels) {
        int64_t channel_count = 0;
        for (int64_t c = 0; c < out_channels; ++c) {
          channels[channel_count] = c;
          channel_count += load<uint32_t>(position_grad + c) != 0;
        }
        float* const target = padded + layout.locate_patch(y, x);
        for (int64_t first = 0; first < vector_count; first += PATCH_VECTORS) {
          FloatVector sums[1][PATCH_VECTORS] = {};
          for (int64_t i = 0; i < channel_count; ++i) {
            multiply_tile(sums, position_grad + channels[i], 0, 0, patches + channels[i] * patch_size + first * LANES,
                          0, 1);
          }
          UNROLL
          for (int v = 0; v < PATCH_VECTORS; ++v) {
            float* const pixels = target + vector_offsets[first + v];
            store(pixels, load(pixels) + sums[0][v]);
          }
        }
      }
    }

    for (int64_t y = 0; y < height; ++y) {
      float* row = grad_images + (image * height + y) * width * in_channels;
      std::copy_n(padded + layout.locate_image_row(y), width * in_channels, row);
    }
  });
}

}  // namespace image_stem
