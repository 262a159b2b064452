"""A tile's distances from a matmul, with the close pairs recomputed from differences.

The matmul is float32 for float32 rows with many features on a CPU, unless the tile has close pairs. Otherwise it has
the accumulator dtype.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...interfaces.mmd import Pairs, get_accumulator_dtype, is_capturing
from ...interfaces.mmd_formulas import PairIndices, find_close_pairs, get_close_ratio, iterate_differences

MIN_FLOAT32_FEATURES = 48  # with fewer, matmuls are cheap and close pairs are common
_INITIAL_FAST_DTYPE_SCORE = 2
_CPU_MATMUL_SETTINGS = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]  # a user may allow bfloat16 here


class PooledTile(NamedTuple):
    """Rows of one sample against columns of both. Both are indices into the pooled rows."""

    side: int  # the sample of its rows: 0 for x, 1 for y
    problems: slice
    rows: slice
    columns: slice
    multiplicity: int  # 2 if its pairs within one sample also represent their transposes

    @property
    def diagonal_offset(self) -> int:
        return self.rows.start - self.columns.start

    def fill_diagonal(self, values: Tensor, fill_value: float) -> None:
        """Sets the entries of `values` that pair a row with itself."""
        if -values.shape[1] < self.diagonal_offset < values.shape[2]:
            values.diagonal(self.diagonal_offset, 1, 2).fill_(fill_value)


class _CenteredRows(NamedTuple):
    rows: Tensor  # less the mean of x
    squared_norms: Tensor
    max_close_squared: float  # no pair with a larger r² is close


class PooledPoints:
    """The rows of x and then of y, and their centered copies in each matmul dtype."""

    def __init__(self, pairs: Pairs) -> None:
        x = pairs.x
        self.rows = torch.cat([x, pairs.y], dim=1)
        self.accumulator_dtype = get_accumulator_dtype(x)
        self._center = (x if x.shape[1] else self.rows).mean(1, keepdim=True)
        self._centered: dict[torch.dtype, _CenteredRows] = {}
        is_ieee = x.is_cpu and _CPU_MATMUL_SETTINGS.fp32_precision in ("none", "ieee")
        self._fast_dtype = x.dtype if is_ieee and x.shape[2] >= MIN_FLOAT32_FEATURES else self.accumulator_dtype
        self._fast_dtype_score = _INITIAL_FAST_DTYPE_SCORE

    def get_matmul_dtypes(self) -> list[torch.dtype]:
        """Returns the dtypes to try on a tile. Once most tiles have had close pairs, the rest skip float32."""
        if self._fast_dtype_score > 0 and self._fast_dtype != self.accumulator_dtype:
            return [self._fast_dtype, self.accumulator_dtype]
        return [self.accumulator_dtype]

    def record_matmul_dtype(self, dtype: torch.dtype) -> None:
        self._fast_dtype_score += -1 if dtype == self.accumulator_dtype else 1

    def get_centered(self, dtype: torch.dtype) -> _CenteredRows:
        if dtype not in self._centered:
            rows = self.rows.to(dtype) - self._center
            squared_norms = torch.linalg.vecdot(rows, rows)
            limit = torch.inf if is_capturing(rows) else 2 * get_close_ratio(dtype) * float(squared_norms.max())
            self._centered[dtype] = _CenteredRows(rows, squared_norms, limit)
        return self._centered[dtype]

    def slice_tile(self, tile: PooledTile) -> tuple[Tensor, Tensor]:
        """Returns the uncentered points of the tile's rows and of its columns."""
        return self.rows[tile.problems, tile.rows], self.rows[tile.problems, tile.columns]


class MatmulDistances:
    """r² of a tile, in the accumulator dtype and with 1 where a row is paired with itself."""

    def __init__(self, points: PooledPoints, tile: PooledTile) -> None:
        self._points = points
        self._tile = tile
        for dtype in points.get_matmul_dtypes():
            centered = points.get_centered(dtype)
            self._a = centered.rows[tile.problems, tile.rows]
            self._b = centered.rows[tile.problems, tile.columns]
            squared, self._close_pairs = self._expand_distances(centered)
            if self._close_pairs is None:
                break
        points.record_matmul_dtype(dtype)
        for indices, differences in self._iterate_close_differences():
            squared[indices] = torch.linalg.vecdot(differences, differences)
        tile.fill_diagonal(squared, 1)
        self.squared = squared.to(points.accumulator_dtype)

    def _expand_distances(self, centered: _CenteredRows) -> tuple[Tensor, PairIndices | None]:
        """Returns ‖a‖² + ‖b‖² − 2a·b, and the close pairs if there are any."""
        tile = self._tile
        row_norms = centered.squared_norms[tile.problems, tile.rows, None]
        column_norms = centered.squared_norms[tile.problems, None, tile.columns]
        squared = (row_norms + column_norms).baddbmm_(self._a, self._b.mT, alpha=-2)
        tile.fill_diagonal(squared, torch.inf)
        if not is_capturing(squared) and centered.max_close_squared < float(squared.min()):
            return squared, None
        is_far = squared > get_close_ratio(squared.dtype) * (row_norms + column_norms)
        close_pairs = find_close_pairs(~is_far)  # which includes the NaN of an overflow
        return squared, close_pairs if len(close_pairs[0]) else None

    def _iterate_close_differences(self) -> Iterator[tuple[PairIndices, Tensor]]:
        if self._close_pairs is not None:
            yield from iterate_differences(self._close_pairs, *self._points.slice_tile(self._tile))

    def compute_row_gradient(self, derivatives: Tensor) -> Tensor:
        """Returns Σⱼ derivativesᵢⱼ (aᵢ − bⱼ), and overwrites `derivatives`."""
        if self._close_pairs is None:
            return self._compute_matmul_gradient(derivatives)
        close_gradient = torch.zeros_like(self._a)
        for indices, differences in self._iterate_close_differences():
            terms = differences.mul_(derivatives[indices][:, None])
            close_gradient.index_put_(indices[:2], terms, accumulate=True)
            derivatives.index_put_(indices, derivatives.new_zeros(()))
        return self._compute_matmul_gradient(derivatives).add_(close_gradient)

    def _compute_matmul_gradient(self, derivatives: Tensor) -> Tensor:
        dtype = self._a.dtype
        row_sums = derivatives.sum(2, keepdim=True).to(dtype)
        return (row_sums * self._a).baddbmm_(derivatives.to(dtype), self._b, alpha=-1)
