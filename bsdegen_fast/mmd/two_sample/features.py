"""Encodes any samples as the finite columns that the adaptive test and witness compare."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inputs import check_row_count, flatten_samples
from .frames import encode_frames, is_tabular

_NARROW_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_INFINITY_FACTOR = 10  # an infinity becomes this multiple of the largest finite magnitude in its column


class Features(NamedTuple):
    """The encoded columns. A feature, which is a column of the input, may have several."""

    x: Tensor  # (n, columns)
    y: Tensor  # (m, columns)
    points: Tensor  # (k, columns); k is 0 if none were given
    indices: Tensor  # (columns,), on the CPU: the feature of each column

    @property
    def column_weights(self) -> Tensor:
        """(columns,) float32. Those of each feature sum to 1."""
        return 1 / self.indices.bincount()[self.indices].to(self.x.device, torch.float32)


def encode_features(x: Any, y: Any, points: Any = None) -> Features:
    """A missing value becomes its column's median, and a further column marks it. An infinity becomes an outlier."""
    samples = {"x": x, "y": y} if points is None else {"x": x, "y": y, "points": points}
    narrow_dtypes = [_get_narrow_dtype(sample) for sample in (x, y)]
    feature_indices = None
    if all(is_tabular(sample) for sample in samples.values()):
        matrices, feature_indices = encode_frames(samples)
        samples = dict(zip(samples, matrices, strict=True))
    flat_x, flat_y = flatten_samples(samples["x"], samples["y"], batched=False)
    n = flat_x.shape[1]
    m = flat_y.shape[1]
    check_row_count("x", n, unbiased=False)
    check_row_count("y", m, unbiased=False)
    flat_samples = [flat_x, flat_y]
    if points is not None:
        _, flat_points = flatten_samples(samples["x"], samples["points"], batched=False, y_name="points")
        flat_samples.append(flat_points.to(flat_x.device))
    rows = torch.cat(flat_samples, dim=1)[0].detach()

    for dtype in narrow_dtypes:
        if dtype is not None and dtype != rows.dtype:
            rows = _round_to(rows, dtype)
    if rows.dtype == torch.float64:
        rows = _match_float32_columns(rows, n, m)

    indices = torch.arange(rows.shape[1], device="cpu")
    if feature_indices is not None:
        indices = indices.new_tensor(feature_indices)
    if not all(extreme.isfinite() for extreme in rows.aminmax()):
        rows, incomplete_columns = _fill_missing(rows, n + m)
        indices = torch.cat([indices, indices[incomplete_columns.cpu()]])
    return Features(rows[:n], rows[n : n + m], rows[n + m :], indices)


def _get_narrow_dtype(sample: Any) -> torch.dtype | None:
    dtype_name = str(getattr(sample, "dtype", "")).removeprefix("torch.")
    return _NARROW_DTYPES.get(dtype_name)


def _round_to(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Ranks would distinguish a number from its copy in `dtype`. Values beyond that dtype's range are unchanged."""
    rounded = rows.to(dtype).to(rows.dtype)
    return rounded.where(rounded.isfinite(), rows)


def _match_float32_columns(rows: Tensor, n: int, m: int) -> Tensor:
    """Rounds each column whose values in x or in y are all float32, unless they are all integers."""
    rounded = _round_to(rows, torch.float32)
    is_float32 = torch.zeros_like(rows[0], dtype=torch.bool)
    for side in (slice(n), slice(n, n + m)):
        is_representable = ((rounded[side] == rows[side]) | rows[side].isnan()).all(0)
        has_fractions = (rows[side].frac().abs() > 0).any(0)
        is_float32 |= is_representable & has_fractions
    return rounded.where(is_float32, rows)


def _fill_missing(rows: Tensor, pooled_count: int) -> tuple[Tensor, Tensor]:
    """Returns finite rows with an indicator for each column with a NaN in x or y, and those columns' indices."""
    is_missing = rows.isnan()
    pooled = rows[:pooled_count]
    finite = pooled.where(pooled.isfinite(), torch.nan)
    medians = finite.nanmedian(0).values.nan_to_num(0)
    max_magnitudes = finite.abs().nan_to_num(0).amax(0)
    outliers = (_INFINITY_FACTOR * max_magnitudes).where(max_magnitudes > 0, 1).nan_to_num()  # which keeps them finite
    rows = rows.where(~rows.isinf(), rows.sign() * outliers).where(~is_missing, medians)
    incomplete_columns = is_missing[:pooled_count].any(0).nonzero()[:, 0]
    indicators = is_missing[:, incomplete_columns].to(rows.dtype)
    return torch.cat([rows, indicators], dim=1), incomplete_columns
