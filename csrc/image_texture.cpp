// A 3 x 3 convolution with 16 filters, a ReLU and a 2 x 2 average pooling in one pass, and the gradient of the images.
// The backward pass recomputes the filter responses.
#include "scratch.h"

namespace image_texture {
namespace {

constexpr int FILTER_COUNT = 16;  // TEXTURE_FILTER_COUNT of interfaces/image.py
constexpr int VECTORS = FILTER_COUNT / LANES;

struct TextureProblem {
  const float* images;   // (batch, channels, height + 2, width + 2), including the padding
  const float* filters;  // (channels, 3, 3, FILTER_COUNT)
  const float* bias;
  int64_t channels;
  int64_t height;
  int64_t width;

  int64_t image_size() const { return channels * (height + 2) * (width + 2); }

  // Calls visit(pixel, weights) for each pixel of the window whose top left pixel is `corner`.
  template <class Visit>
  INLINE void for_each_tap(int64_t corner, Visit visit) const {
    const float* weights = filters;
    for (int64_t channel = 0; channel < channels; ++channel, corner += (height + 2) * (width + 2)) {
      UNROLL
      for (int tap = 0; tap < 9; ++tap, weights += FILTER_COUNT) {
        visit(corner + tap / 3 * (width + 2) + tap % 3, weights);
      }
    }
  }

  // Calls visit(pooled_offset, corner, responses, pooling_weight) for each pixel of an image.
  template <class Visit>
  INLINE void for_each_response(int64_t image, Visit visit) const {
    const float* source = images + image * image_size();
    const int64_t pooled_height = ceil_div(height, 2);
    const int64_t pooled_width = ceil_div(width, 2);
    for (int64_t y = 0; y < height; ++y) {
      for (int64_t x = 0; x < width; ++x) {
        const int64_t corner = y * (width + 2) + x;
        FloatVector responses[VECTORS];
        UNROLL
        for (int v = 0; v < VECTORS; ++v) {
          responses[v] = load(bias + v * LANES);
        }
        for_each_tap(corner, [&](int64_t pixel, const float* weights) {
          UNROLL
          for (int v = 0; v < VECTORS; ++v) {
            responses[v] += source[pixel] * load(weights + v * LANES);
          }
        });
        // The last pooling window of an odd side has one pixel on that side.
        const float row_weight = (y | 1) < height ? 0.5f : 1;
        const float column_weight = (x | 1) < width ? 0.5f : 1;
        const int64_t pooled_offset = ((image * pooled_height + y / 2) * pooled_width + x / 2) * FILTER_COUNT;
        visit(pooled_offset, corner, responses, row_weight * column_weight);
      }
    }
  }
};

}  // namespace

// Adds to `means`, of shape (batch, ceil(height / 2), ceil(width / 2), FILTER_COUNT).
EXPORT(texture_forward)(TEAM_PARAMETERS, float* means, const float* images, const float* filters, const float* bias,
                        int64_t batch_size, int64_t channels, int64_t height, int64_t width) {
  Team(thread_count, poll_signals).parallel_for(thread_count, batch_size, [=](int64_t image, int64_t) {
    const TextureProblem problem{images, filters, bias, channels, height, width};
    problem.for_each_response(image,
                              [means](int64_t pooled_offset, int64_t, const FloatVector* responses, float weight) {
                                UNROLL
                                for (int v = 0; v < VECTORS; ++v) {
                                  float* target = means + pooled_offset + v * LANES;
                                  const FloatVector rectified = responses[v] < 0 ? FloatVector{} : responses[v];
                                  store(target, load(target) + weight * rectified);
                                }
                              });
  });
}

EXPORT(texture_backward)(TEAM_PARAMETERS, float* grad_images, const float* grad, const float* images,
                         const float* filters, const float* bias, int64_t batch_size, int64_t channels, int64_t height,
                         int64_t width) {
  Team(thread_count, poll_signals).parallel_for(thread_count, batch_size, [=](int64_t image, int64_t) {
    const TextureProblem problem{images, filters, bias, channels, height, width};
    const Scratch<FloatVector> scratch(problem.image_size());
    FloatVector* partial_sums = scratch;  // the lanes of each vector sum to one pixel's gradient
    std::fill_n(partial_sums, problem.image_size(), FloatVector{});
    problem.for_each_response(
        image, [&](int64_t pooled_offset, int64_t corner, const FloatVector* responses, float weight) {
          FloatVector grad_responses[VECTORS];
          UNROLL
          for (int v = 0; v < VECTORS; ++v) {
            grad_responses[v] = responses[v] > 0 ? weight * load(grad + pooled_offset + v * LANES) : FloatVector{};
          }
          problem.for_each_tap(corner, [&](int64_t pixel, const float* weights) {
            FloatVector sum = partial_sums[pixel];
            UNROLL
            for (int v = 0; v < VECTORS; ++v) {
              sum += grad_responses[v] * load(weights + v * LANES);
            }
            partial_sums[pixel] = sum;
          });
        });
    for (int64_t pixel = 0; pixel < problem.image_size(); ++pixel) {
      grad_images[image * problem.image_size() + pixel] = sum_lanes(partial_sums[pixel]);
    }
  });
}

}  // namespace image_texture
