// x + convolution(silu(x)) and its gradients, for 3 x 3 weights and zero padding, by Winograd's algorithm.
#include "image_winograd.h"
#include "scratch.h"
#include "tile.h"

namespace image_residual {
namespace {

using namespace image_winograd;

// The register tile. The number of channels must be a multiple of VECTORS * LANES.
constexpr int ROWS = 4;
constexpr int VECTORS = 2;

// Writes or adds a @ b to `out`, where a is (row_count, depth) and b is (depth, column_count).
INLINE void multiply_matrices(float* out, const float* a, int64_t a_row_stride, int64_t a_depth_stride, const float* b,
                              int64_t row_count, int64_t depth, int64_t column_count, bool accumulate) {
  for (int64_t c = 0; c < column_count; c += VECTORS * LANES) {
    for (int64_t r = 0; r < row_count; r += ROWS) {
      FloatVector sums[ROWS][VECTORS] = {};
      multiply_tile(sums, a + r * a_row_stride, a_row_stride, a_depth_stride, b + c, column_count, depth);
      UNROLL
      for (int i = 0; i < ROWS; ++i) {
        UNROLL
        for (int v = 0; v < VECTORS; ++v) {
          float* target = out + (r + i) * column_count + c + v * LANES;
          store(target, accumulate ? load(target) + sums[i][v] : sums[i][v]);
        }
      }
    }
  }
}

}  // namespace

// `weights` is G w Gt, of shape (36, channels, channels) with the input channel first. One of `bias` and `x` is null.
// Forward, with `bias`: `images` is the input, and `out` the output.
// Backward, with the input `x`: `images` is the output's gradient, w is transposed and flipped, and `out` is the
// gradient of x.
EXPORT(residual)(TEAM_PARAMETERS, float* out, const float* images, const float* weights, const float* bias,
                 const float* x, int64_t batch_size, int64_t height, int64_t width, int64_t channels) {
  const auto multiply = [=](int point, float* products, const float* inputs) INLINE_LAMBDA {
    multiply_matrices(products, inputs, channels, 1, weights + point * channels * channels, BLOCK_TILES, channels,
                      channels, /*accumulate=*/false);
  };
  const auto write = [=](int64_t offset, int64_t channel, FloatVector sum) INLINE_LAMBDA {
    const FloatVector branch = x ? compute_silu(load(x + offset)).derivative * sum : sum + load(bias + channel);
    store(out + offset, load(images + offset) + branch);
  };
  Team team(thread_count, poll_signals);
  convolve(team, TileGrid{batch_size, height, width, channels}, images, /*apply_silu=*/!x, multiply, write);
}

// `partial_grads`, of shape (partition_count, 36, channels, channels), sums to the gradient of G w Gt. Each partition
// has a fixed set of blocks, so the result is deterministic.
EXPORT(residual_weight_gradient)(TEAM_PARAMETERS, float* partial_grads, const float* images, const float* grad,
                                 int64_t partition_count, int64_t batch_size, int64_t height, int64_t width,
                                 int64_t channels) {
  const TileGrid grid{batch_size, height, width, channels};
  const int64_t stride = grid.point_stride();
  const int64_t block_count = ceil_div(grid.tile_count(), BLOCK_TILES);
  const int64_t matrix_size = channels * channels;
  Team team(thread_count, poll_signals);
  team.parallel_for(thread_count, partition_count, [&](int64_t partition, int64_t) {
    if (partition >= block_count) {
      std::fill_n(partial_grads + partition * POINT_COUNT * matrix_size, POINT_COUNT * matrix_size, 0.f);
    }
    Scratch<float> input_points(POINT_COUNT * stride);
    Scratch<float> grad_points(POINT_COUNT * stride);
    for (int64_t block = partition; block < block_count && !team.is_interrupted(); block += partition_count) {
      grid.transform_block</*APPLY_SILU=*/true>(B_TRANSPOSED, images, block * BLOCK_TILES, input_points);
      grid.transform_block</*APPLY_SILU=*/false>(A, grad, block * BLOCK_TILES, grad_points);
      for (int p = 0; p < POINT_COUNT; ++p) {
        float* target = partial_grads + (partition * POINT_COUNT + p) * matrix_size;
        multiply_matrices(target, input_points + p * stride, 1, channels, grad_points + p * stride, channels,
                          BLOCK_TILES, channels, /*accumulate=*/block != partition);
      }
    }
  });
}

}  // namespace image_residual
