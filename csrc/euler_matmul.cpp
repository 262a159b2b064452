// out[n] = a[n] @ b[n] in float32, for operands with any strides.
#include "scratch.h"
#include "tile.h"

namespace {

// A packed block of b takes 512 kB, which is half of a Zen 5's L2 cache.
constexpr int64_t MAX_BLOCK_DEPTH = 256;
constexpr int64_t MAX_BLOCK_COLUMNS = 512;
constexpr int64_t MAX_BLOCK_ROWS = 1536;       // rows of a that reuse one packed block; set by hand
constexpr int64_t STRIP_ROWS = 8 * TILE_ROWS;  // rows of a that are packed together: whole tiles and whole vectors
constexpr int LOG2_MIN_WORK_PER_THREAD = 18;   // in multiply-adds; set by hand

struct MatrixView {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;

  MatrixView slice_from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  MatrixView transpose() const { return {data, column_stride, row_stride}; }
};

// Copies `source` into contiguous rows of WIDTH floats, padded with zeros.
template <int64_t WIDTH>
void pack_matrix(float* packed, MatrixView source, int64_t row_count, int64_t column_count) {
  if (source.column_stride == 1) {
    for (int64_t r = 0; r < row_count; ++r) {
      UNROLL
      for (int64_t c = 0; c < WIDTH; c += LANES) {
        store(packed + r * WIDTH + c, load_partial(source.slice_from(r, c).data, column_count - c));
      }
    }
    return;
  }
  if (column_count < WIDTH) {
    std::fill_n(packed, row_count * WIDTH, 0.f);
  }
  for (int64_t c = 0; c < column_count; c += LANES) {
    for (int64_t r = 0; r < row_count; r += LANES) {
      if (source.row_stride == 1 && c + LANES <= column_count && r + LANES <= row_count) {
        FloatVector block[LANES];
        UNROLL
        for (int lane = 0; lane < LANES; ++lane) {
          block[lane] = load(source.slice_from(r, c + lane).data);
        }
        transpose_block(block);
        UNROLL
        for (int lane = 0; lane < LANES; ++lane) {
          store(packed + (r + lane) * WIDTH + c, block[lane]);
        }
      } else {
        for (int64_t j = c; j < std::min(column_count, c + LANES); ++j) {
          for (int64_t i = r; i < std::min(row_count, r + LANES); ++i) {
            packed[i * WIDTH + j] = *source.slice_from(i, j).data;
          }
        }
      }
    }
  }
}

// One register tile of `out`, from TILE_ROWS rows of a and one packed panel of b.
template <int VECTORS>
INLINE void compute_tile(float* out, int64_t out_stride, MatrixView a, const float* panel, int64_t row_count,
                         int64_t depth, int64_t column_count, bool accumulate) {
  FloatVector sums[TILE_ROWS][VECTORS] = {};
  UNROLL
  for (int r = 0; r < TILE_ROWS; ++r) {
    UNROLL
    for (int v = 0; v < VECTORS; ++v) {
      __builtin_prefetch(out + r * out_stride + v * LANES, PREFETCH_WRITE);
    }
  }
  multiply_tile(sums, a.data, a.row_stride, a.column_stride, panel, TILE_COLUMNS, depth);
  UNROLL
  for (int r = 0; r < TILE_ROWS; ++r) {
    if (r >= row_count) break;
    UNROLL
    for (int v = 0; v < VECTORS; ++v) {
      float* target = out + r * out_stride + v * LANES;
      const int64_t count = column_count - v * LANES;
      store_partial(target, accumulate ? sums[r][v] + load_partial(target, count) : sums[r][v], count);
    }
  }
}

// Multiplies up to STRIP_ROWS rows of a by the packed panels of b. `strip` is scratch for a packed copy of the rows.
void multiply_strip(float* out, int64_t out_stride, MatrixView a, const float* panels, float* strip, int64_t row_count,
                    int64_t depth, int64_t column_count, bool accumulate) {
  if (a.column_stride != 1 || row_count % TILE_ROWS) {
    pack_matrix<STRIP_ROWS>(strip, a.transpose(), depth, row_count);
    a = {strip, 1, STRIP_ROWS};
  }
  for (int64_t r = 0; r < row_count; r += TILE_ROWS) {
    for (int64_t c = 0; c < column_count; c += TILE_COLUMNS) {
      const bool needs_full_width = column_count - c > TILE_COLUMNS / 2;
      auto* tile_kernel = needs_full_width ? compute_tile<TILE_VECTORS> : compute_tile<TILE_VECTORS / 2>;
      tile_kernel(out + r * out_stride + c, out_stride, a.slice_from(r, 0), panels + c * depth, row_count - r, depth,
                  column_count - c, accumulate);
    }
  }
}

}  // namespace

EXPORT(matmul)(TEAM_PARAMETERS, float* out, const float* a, int64_t a_batch_stride, int64_t a_row_stride,
               int64_t a_column_stride, const float* b, int64_t b_batch_stride, int64_t b_row_stride,
               int64_t b_column_stride, int64_t batch_size, int64_t row_count, int64_t depth, int64_t column_count) {
  if (depth == 0) {
    std::fill_n(out, batch_size * row_count * column_count, 0.f);
  }
  const int64_t work = batch_size * row_count * depth * column_count;
  if (work == 0) return;

  // The workers divide each matrix along its longer side.
  const int64_t worker_count = std::clamp<int64_t>(work >> LOG2_MIN_WORK_PER_THREAD, 1, thread_count);
  const int64_t workers_per_matrix = ceil_div(worker_count, batch_size);
  const bool is_tall = row_count >= column_count;
  const int64_t block_depth = compute_block_size(depth, MAX_BLOCK_DEPTH, 1);
  const int64_t block_rows = compute_block_size(row_count, MAX_BLOCK_ROWS, TILE_ROWS, is_tall ? workers_per_matrix : 1);
  const int64_t block_columns =
      compute_block_size(column_count, MAX_BLOCK_COLUMNS, TILE_COLUMNS, is_tall ? 1 : workers_per_matrix);
  const int64_t grid_height = ceil_div(row_count, block_rows);
  const int64_t grid_width = ceil_div(column_count, block_columns);
  const int64_t scratch_per_worker = block_depth * (block_columns + STRIP_ROWS);
  Scratch<float> scratch(worker_count * scratch_per_worker);

  Team team(thread_count, poll_signals);
  team.parallel_for(worker_count, batch_size * grid_height * grid_width, [&](int64_t block, int64_t worker) {
    const int64_t matrix = block / (grid_height * grid_width);
    const int64_t row_begin = block / grid_width % grid_height * block_rows;
    const int64_t column_begin = block % grid_width * block_columns;
    const int64_t row_end = std::min(row_count, row_begin + block_rows);
    const int64_t width = std::min(block_columns, column_count - column_begin);
    float* panels = scratch + worker * scratch_per_worker;
    float* strip = panels + block_depth * block_columns;
    const MatrixView a_view{a + matrix * a_batch_stride, a_row_stride, a_column_stride};
    const MatrixView b_view{b + matrix * b_batch_stride, b_row_stride, b_column_stride};
    for (int64_t k = 0; k < depth; k += block_depth) {
      if (k && team.is_interrupted()) break;
      const int64_t length = std::min(block_depth, depth - k);
      for (int64_t c = 0; c < width; c += TILE_COLUMNS) {
        pack_matrix<TILE_COLUMNS>(panels + c * length, b_view.slice_from(k, column_begin + c), length,
                                  std::min<int64_t>(TILE_COLUMNS, width - c));
      }
      for (int64_t r = row_begin; r < row_end; r += STRIP_ROWS) {
        float* target = out + (matrix * row_count + r) * column_count + column_begin;
        multiply_strip(target, column_count, a_view.slice_from(r, k), panels, strip, std::min(STRIP_ROWS, row_end - r),
                       length, width, /*accumulate=*/k > 0);
      }
    }
  });
}
