// Convolutions whose weights do not change, and so are transformed and packed once.
//
// Images are (batch, height, width, channels).
#include "image_panels.h"
#include "image_winograd.h"

namespace image_frozen {
namespace {

using namespace image_panels;
using namespace image_winograd;

constexpr int WINOGRAD_ROWS = 4;  // divides BLOCK_TILES

// One spatial dimension of a convolution, or of its adjoint.
struct Axis {
  int64_t input_size;
  int64_t stride;
  int64_t padding;
  bool is_adjoint;

  // Returns the input coordinate that `tap` connects to the coordinate `output`, or -1 if there is none.
  int64_t find_input(int64_t output, int64_t tap) const {
    int64_t input = output * stride + tap - padding;
    if (is_adjoint) {
      const int64_t strided_input = output + padding - tap;
      input = strided_input % stride == 0 ? strided_input / stride : -1;
    }
    return input >= 0 && input < input_size ? input : -1;
  }
};

}  // namespace

// A 3 x 3 convolution with stride 1 and padding 1. `weights` is G w Gt, as 36 packed (channels, channels) matrices.
EXPORT(frozen_winograd)(TEAM_PARAMETERS, float* out, const float* images, const float* weights, const float* bias,
                        int64_t batch_size, int64_t height, int64_t width, int64_t channels) {
  const auto multiply = [=](int point, float* products, const float* inputs) INLINE_LAMBDA {
    for (int64_t c = 0; c < channels; c += PANEL_COLUMNS) {
      const float* panel = weights + (point * channels + c) * channels;
      for (int64_t tile = 0; tile < BLOCK_TILES; tile += WINOGRAD_ROWS) {
        FloatVector sums[WINOGRAD_ROWS][PANEL_VECTORS] = {};
        multiply_tile(sums, inputs + tile * channels, channels, 1, panel, PANEL_COLUMNS, channels);
        store_tile(products + tile * channels + c, channels, sums);
      }
    }
  };
  const auto write = [=](int64_t offset, int64_t channel, FloatVector sum)
                         INLINE_LAMBDA { store(out + offset, sum + load(bias + channel)); };
  Team team(thread_count, poll_signals);
  convolve(team, TileGrid{batch_size, height, width, channels}, images, /*apply_silu=*/false, multiply, write);
}

// A convolution with a square kernel, or its adjoint, that skips the taps in the padding. On a 2 x 2 image those are 5
// of 9. `weights` is one packed matrix of depth (kernel_size, kernel_size, in_channels). The rows of a register tile
// are images, so `batch_size` must be at least TILE_ROWS.
EXPORT(frozen_direct)(TEAM_PARAMETERS, float* out, const float* images, const float* weights, const float* bias,
                      int64_t batch_size, int64_t height, int64_t width, int64_t in_channels, int64_t out_height,
                      int64_t out_width, int64_t out_channels, int64_t kernel_size, int64_t stride, int64_t padding,
                      int64_t is_adjoint) {
  const Axis vertical{height, stride, padding, is_adjoint != 0};
  const Axis horizontal{width, stride, padding, is_adjoint != 0};
  const int64_t image_size = height * width * in_channels;
  const int64_t out_size = out_height * out_width * out_channels;
  const int64_t tap_size = in_channels * PANEL_COLUMNS;
  const int64_t panel_count = out_channels / PANEL_COLUMNS;
  Team(thread_count, poll_signals).parallel_for(thread_count, panel_count * out_height, [=](int64_t task, int64_t) {
    const int64_t channel = task / out_height * PANEL_COLUMNS;
    const int64_t out_y = task % out_height;
    const float* panel = weights + channel * kernel_size * kernel_size * in_channels;
    for (int64_t start = 0; start < batch_size; start += TILE_ROWS) {
      const int64_t image = std::min(start, batch_size - TILE_ROWS);  // the last tile overlaps the one before
      for (int64_t out_x = 0; out_x < out_width; ++out_x) {
        FloatVector sums[TILE_ROWS][PANEL_VECTORS];
        UNROLL
        for (int r = 0; r < TILE_ROWS; ++r) {
          UNROLL
          for (int v = 0; v < PANEL_VECTORS; ++v) {
            sums[r][v] = load(bias + channel + v * LANES);
          }
        }
        for (int64_t tap_y = 0; tap_y < kernel_size; ++tap_y) {
          const int64_t y = vertical.find_input(out_y, tap_y);
          for (int64_t tap_x = 0; y >= 0 && tap_x < kernel_size; ++tap_x) {
            const int64_t x = horizontal.find_input(out_x, tap_x);
            if (x < 0) continue;
            const float* pixel = images + image * image_size + (y * width + x) * in_channels;
            const float* tap = panel + (tap_y * kernel_size + tap_x) * tap_size;
            multiply_tile(sums, pixel, image_size, 1, tap, PANEL_COLUMNS, in_channels);
          }
        }
        store_tile(out + image * out_size + (out_y * out_width + out_x) * out_channels + channel, out_size, sums);
      }
    }
  });
}

}  // namespace image_frozen
