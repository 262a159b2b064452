// The layout of frozen weights. A packed matrix is (columns / PANEL_COLUMNS, depth, PANEL_COLUMNS).
#pragma once

#include "tile.h"

namespace image_panels {

constexpr int PANEL_COLUMNS = 16;  // PANEL_COLUMNS of interfaces/image.py
constexpr int PANEL_VECTORS = PANEL_COLUMNS / LANES;

template <int ROWS>
INLINE void store_tile(float* out, int64_t row_stride, const FloatVector (&sums)[ROWS][PANEL_VECTORS]) {
  UNROLL
  for (int r = 0; r < ROWS; ++r) {
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; ++v) {
      store(out + r * row_stride + v * LANES, sums[r][v]);
    }
  }
}

}  // namespace image_panels
