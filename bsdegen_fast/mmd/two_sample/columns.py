"""Transforms of a sample that are invariant to its columns' units, and robust to its outliers."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_CLIPPED_FRACTION = 0.01  # of each column, at either end
_DECILE = 0.1
_STD_SAMPLE_ROWS = 512
_MAX_ERFINV_INPUT = 1 - 2**-23  # two float32 steps below 1, where erfinv is infinite
_MAX_COMPONENTS = 32
_ROWS_PER_COMPONENT = 8
_SUBSPACE_ITERATIONS = 2
_MIN_RELATIVE_VARIANCE = 1e-4  # a smaller component may be rounding


class SortedColumns:
    """The distribution of each column of the pooled sample, (N, d). The transforms return float32."""

    def __init__(self, pooled: Tensor) -> None:
        self._sorted, self._order = pooled.T.contiguous().sort()

    def compute_ranks(self) -> Tensor:
        """Returns (N, d), in (0, 1). Equal values share their middle rank."""
        row_count = self._sorted.shape[1]
        indices = torch.arange(row_count, dtype=torch.int32, device=self._sorted.device).expand_as(self._sorted)
        first_indices = indices
        last_indices = indices
        is_tied = self._sorted[:, 1:] == self._sorted[:, :-1]
        if is_tied.any():
            first_indices = indices.masked_fill(pad(is_tied, (1, 0)), 0).cummax(1).values
            last_indices = indices.masked_fill(pad(is_tied, (0, 1)), row_count).flip(1).cummin(1).values.flip(1)
        ranks = (first_indices + last_indices + 2).float() / (2 * row_count + 2)
        return torch.empty_like(ranks).scatter_(1, self._order, ranks).T.contiguous()

    def compute_z_scores(self, rows: Tensor) -> Tensor:
        """Clips and standardizes any `rows`. A column that is constant except in its tails gives 0."""
        low, high = self._get_halved_quantiles(_CLIPPED_FRACTION)
        width = (high - low).masked_fill(high == low, torch.inf)

        def scale_to_unit_interval(values: Tensor) -> Tensor:
            return (((values / 2).clamp(low, high) - low) / width).float()

        stride = self._sorted.shape[1] // _STD_SAMPLE_ROWS + 1
        std = scale_to_unit_interval(self._sorted[:, ::stride].T).std(0)
        return scale_to_unit_interval(rows) / std.masked_fill(std == 0, 1)

    def compute_outlier_scores(self, rows: Tensor) -> Tensor:
        """Returns 0 within one interdecile range of the deciles, and beyond that the asinh of the excess."""
        low, high = self._get_halved_quantiles(_DECILE)
        extent = self._sorted[:, -1] / 2 - self._sorted[:, 0] / 2
        spread = high - low
        scale = spread.where(spread > 0, extent).masked_fill(extent == 0, 1)
        excess = rows / 2 - (rows / 2).clamp(low - spread, high + spread)
        return (excess / scale).nan_to_num().asinh().float()

    def _get_halved_quantiles(self, fraction: float) -> tuple[Tensor, Tensor]:
        """Returns the quantiles at `fraction` from each end, halved so that no difference overflows."""
        row_count = self._sorted.shape[1]
        index = min(int(fraction * row_count) + 1, (row_count - 1) // 2)
        return self._sorted[:, index] / 2, self._sorted[:, -1 - index] / 2


def compute_normal_scores(ranks: Tensor) -> Tensor:
    """Returns the standard normal's quantiles at `ranks`."""
    return (2 * ranks - 1).clamp(-_MAX_ERFINV_INPUT, _MAX_ERFINV_INPUT).erfinv() * 2**0.5


def compute_whitened_components(rows: Tensor, generator: np.random.Generator) -> Tensor:
    """Returns the leading principal components, each of norm 1, from a randomized subspace iteration."""
    component_count = min(_MAX_COMPONENTS, len(rows) // _ROWS_PER_COMPONENT + 1)
    rows = rows - rows.mean(0)
    if rows.shape[1] > component_count:
        basis = torch.from_numpy(generator.standard_normal((rows.shape[1], component_count))).to(rows)
        for _ in range(_SUBSPACE_ITERATIONS):
            basis = torch.linalg.qr((rows.T @ (rows @ basis)).cpu()).Q.to(rows)
        rows = rows @ basis
    variances, axes = torch.linalg.eigh((rows.T @ rows).cpu().double())
    is_kept = variances > _MIN_RELATIVE_VARIANCE * variances[-1]
    return rows @ (axes * variances.where(is_kept, torch.inf).rsqrt()).to(rows)
