// The transforms of Winograd's F(4 x 4, 3 x 3), for convolutions with zero padding.
//
// A tile of 4 x 4 outputs is At [sum over inputs of (G w Gt) * (Bt d B)] A, where d is its 6 x 6 input pixels and * is
// elementwise. So 36 matrix products replace 144. Images are (batch, height, width, channels).
#pragma once

#include "activations.h"
#include "scratch.h"

namespace image_winograd {

constexpr int OUTPUT_SIDE = 4;
constexpr int INPUT_SIDE = 6;
constexpr int POINT_COUNT = INPUT_SIDE * INPUT_SIDE;  // elements of a transformed tile
constexpr int BLOCK_TILES = 32;                       // tiles that are transformed together and stay in L2; set by hand

// The transforms for the interpolation points 0, 1, -1, 2, -2 and infinity.
constexpr float B_TRANSPOSED[INPUT_SIDE][INPUT_SIDE] = {
    {4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
    {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1},
};
constexpr float A_TRANSPOSED[OUTPUT_SIDE][INPUT_SIDE] = {
    {1, 1, 1, 1, 1, 0},
    {0, 1, -1, 2, -2, 0},
    {0, 1, 1, 4, 4, 0},
    {0, 1, -1, 8, -8, 1},
};
constexpr float A[INPUT_SIDE][OUTPUT_SIDE] = {
    {1, 0, 0, 0}, {1, 1, 1, 1}, {1, -1, 1, -1}, {1, 2, 4, 8}, {1, -2, 4, -8}, {0, 0, 0, 1},
};

// Calls write(i, j, entry) for each entry of matrix @ x @ matrix.T. The zeros of `matrix` are skipped at compile time.
template <int OUT, int IN, class Write>
INLINE void transform_tile(const float (&matrix)[OUT][IN], const FloatVector (&x)[IN][IN], Write write) {
  const auto multiply_row = [&](int row, const FloatVector* terms) __attribute__((always_inline)) {
    FloatVector sum = -FloatVector{};  // the compiler folds an addition to negative zero
    UNROLL
    for (int k = 0; k < IN; ++k) {
      if (matrix[row][k] != 0) {
        sum += matrix[row][k] * terms[k];
      }
    }
    return sum;
  };
  FloatVector left_product[OUT][IN];
  UNROLL
  for (int j = 0; j < IN; ++j) {
    FloatVector column[IN];
    UNROLL
    for (int i = 0; i < IN; ++i) {
      column[i] = x[i][j];
    }
    UNROLL
    for (int i = 0; i < OUT; ++i) {
      left_product[i][j] = multiply_row(i, column);
    }
  }
  UNROLL
  for (int i = 0; i < OUT; ++i) {
    UNROLL
    for (int j = 0; j < OUT; ++j) {
      write(i, j, multiply_row(j, left_product[i]));
    }
  }
}

struct TileGrid {
  int64_t batch_size;
  int64_t height;
  int64_t width;
  int64_t channels;

  int64_t tile_count() const { return batch_size * ceil_div(height, OUTPUT_SIDE) * ceil_div(width, OUTPUT_SIDE); }

  // The floats of one point of a block. The padding spreads the points over the cache sets.
  int64_t point_stride() const { return BLOCK_TILES * channels + CACHE_LINE_FLOATS; }

  // The offsets of SIDE x SIDE pixels that begin `margin` before the tile. An offset is -1 outside the image.
  template <int SIDE>
  INLINE void compute_offsets(int64_t tile, int margin, int64_t (&offsets)[SIDE][SIDE]) const {
    const int64_t grid_width = ceil_div(width, OUTPUT_SIDE);
    const int64_t grid_height = ceil_div(height, OUTPUT_SIDE);
    const int64_t image = tile / grid_width / grid_height;
    for (int i = 0; i < SIDE; ++i) {
      for (int j = 0; j < SIDE; ++j) {
        const int64_t y = tile / grid_width % grid_height * OUTPUT_SIDE + i - margin;
        const int64_t x = tile % grid_width * OUTPUT_SIDE + j - margin;
        const bool is_inside = image < batch_size && y >= 0 && y < height && x >= 0 && x < width;
        offsets[i][j] = is_inside ? ((image * height + y) * width + x) * channels : -1;
      }
    }
  }

  // Writes points[point][tile][channel] for the block that begins at `first_tile`. Tiles past the last are 0.
  template <bool APPLY_SILU, int SIDE>
  INLINE void transform_block(const float (&matrix)[INPUT_SIDE][SIDE], const float* images, int64_t first_tile,
                              float* points) const {
    const int64_t stride = point_stride();
    const int64_t channel_count = channels;  // a local, which the stores cannot alias
    for (int64_t tile = 0; tile < BLOCK_TILES; ++tile, points += channel_count) {
      int64_t offsets[SIDE][SIDE];
      compute_offsets(first_tile + tile, (SIDE - OUTPUT_SIDE) / 2, offsets);
      for (int64_t c = 0; c < channel_count; c += LANES) {
        FloatVector pixels[SIDE][SIDE];
        for (int i = 0; i < SIDE; ++i) {
          UNROLL
          for (int j = 0; j < SIDE; ++j) {
            pixels[i][j] = offsets[i][j] < 0 ? FloatVector{} : load(images + offsets[i][j] + c);
            if (APPLY_SILU && offsets[i][j] >= 0) {
              pixels[i][j] = compute_silu(pixels[i][j]).value;
            }
          }
        }
        transform_tile(matrix, pixels, [&](int i, int j, FloatVector entry) {
          store(points + (INPUT_SIDE * i + j) * stride + c, entry);
        });
      }
    }
  }

  // Transforms the products of the block back to pixels. Calls write(offset, channel, vector) for each in the image.
  template <class Write>
  INLINE void invert_block(const float* points, int64_t first_tile, Write write) const {
    const int64_t stride = point_stride();
    const int64_t channel_count = channels;
    for (int64_t tile = 0; tile < BLOCK_TILES; ++tile, points += channel_count) {
      int64_t offsets[OUTPUT_SIDE][OUTPUT_SIDE];
      compute_offsets(first_tile + tile, 0, offsets);
      for (int64_t c = 0; c < channel_count; c += LANES) {
        FloatVector products[INPUT_SIDE][INPUT_SIDE];
        UNROLL
        for (int i = 0; i < INPUT_SIDE; ++i) {
          UNROLL
          for (int j = 0; j < INPUT_SIDE; ++j) {
            products[i][j] = load(points + (INPUT_SIDE * i + j) * stride + c);
          }
        }
        FloatVector sums[OUTPUT_SIDE][OUTPUT_SIDE];
        transform_tile(A_TRANSPOSED, products, [&](int i, int j, FloatVector entry) { sums[i][j] = entry; });
        for (int i = 0; i < OUTPUT_SIDE; ++i) {
          UNROLL
          for (int j = 0; j < OUTPUT_SIDE; ++j) {
            if (offsets[i][j] >= 0) {
              write(offsets[i][j] + c, c, sums[i][j]);
            }
          }
        }
      }
    }
  }
};

// Convolves `images`, or their SiLU. multiply(point, products, inputs) applies one point's weights to a block, whose
// operands are both (BLOCK_TILES, channels). `write` is that of invert_block.
template <class Multiply, class Write>
INLINE void convolve(Team& team, TileGrid grid, const float* images, bool apply_silu, Multiply multiply, Write write) {
  const int64_t stride = grid.point_stride();
  const int64_t scratch_per_worker = (POINT_COUNT + 1) * stride;
  const int64_t block_count = ceil_div(grid.tile_count(), BLOCK_TILES);
  Scratch<float> scratch(team.thread_count * scratch_per_worker);
  team.parallel_for(team.thread_count, block_count, [=, &scratch](int64_t block, int64_t worker) {
    // Point p is written to slot p + 1 and its product to slot p, so one buffer holds both.
    float* points = scratch + worker * scratch_per_worker;
    if (apply_silu) {
      grid.transform_block</*APPLY_SILU=*/true>(B_TRANSPOSED, images, block * BLOCK_TILES, points + stride);
    } else {
      grid.transform_block</*APPLY_SILU=*/false>(B_TRANSPOSED, images, block * BLOCK_TILES, points + stride);
    }
    for (int p = 0; p < POINT_COUNT; ++p) {
      multiply(p, points + p * stride, points + (p + 1) * stride);
    }
    grid.invert_block(points, block * BLOCK_TILES, write);
  });
}

}  // namespace image_winograd
