"""`mmd_witness`: the function that shows where two samples differ."""

import numpy as np
import torch
from torch import Tensor

from ...backends import Backend
from ...interfaces.mmd import get_accumulator_dtype
from ..arrays import Array
from ..bandwidths import resolve_parameters
from ..distances import check_underflow
from ..gram import Gram
from ..inputs import check_row_count, flatten_samples, pool_rows
from ..settings import Bandwidths, Kernel, needs_underflow_check, parse_bandwidths
from ..tiled import compute_kernel_sums
from .adaptive import choose_bandwidths, is_adaptive
from .columns import SortedColumns
from .features import Features, encode_features

_OUTLIER_GAIN = 3.0  # about the standard deviations in an interdecile range, which is an outlier score's unit
_MIN_RELEVANT_Z_SCORE = 3.0
_MAX_RELEVANCE = 4.0  # the most that is added to the weight of a column whose means differ


def mmd_witness(
    x: Array,
    y: Array,
    points: Array,
    kernel: Kernel | None = None,
    *,
    bandwidths: Bandwidths = None,
    backend: Backend = "auto",
) -> Tensor:
    """The witness function mean k(point, x) − mean k(point, y), in memory linear in the rows and the points.

    It is positive where x is denser than y, and negative where y is. With no bandwidths it takes categories, dates and
    missing cells, standardizes the columns and itself, and has no gradient. Otherwise its mean over x minus its mean
    over y is `fused_mmd` with the same arguments.

    Args:
        x: (n, *features): a tensor, a NumPy array or a data frame.
        y: (m, *features).
        points: (k, *features), such as the rows of y.
        kernel: as for `fused_mmd`. None is "rbf" if adaptive, and "multiscale" with bandwidths.
        bandwidths: as for `fused_mmd`, or None for the adaptive witness.
        backend: "auto", "triton", "cpp" or "torch".

    Returns:
        (k,), in float64 if an input is, and otherwise in float32.

    Example:
        >>> x, y = torch.randn(200, 2), torch.randn(200, 2) + 3
        >>> mmd_witness(x, y, torch.tensor([[0.0, 0.0], [3.0, 3.0]])).sign()
        tensor([ 1., -1.])
    """
    if is_adaptive(kernel, bandwidths):
        return _compute_adaptive_witness(encode_features(x, y, points), kernel or "rbf", backend)
    kernel = kernel or "multiscale"
    parsed = parse_bandwidths(kernel, bandwidths)
    _, points = flatten_samples(x, points, False, "points")
    x, y = flatten_samples(x, y, batched=False)
    check_row_count("x", x.shape[1], unbiased=False)
    check_row_count("y", y.shape[1], unbiased=False)
    dtype = torch.promote_types(x.dtype, points.dtype)
    pooled = torch.cat([x, y], dim=1).to(dtype)
    points = points.to(x.device, dtype)
    parameters = resolve_parameters(kernel, parsed, pool_rows(x.to(dtype), y.to(dtype)), backend)
    gram = Gram(kernel, parameters, backend)
    witness = _compute_kernel_means(gram, pooled, x.shape[1], points, [-1])[0].to(dtype)
    if needs_underflow_check(kernel, parsed) and len(witness):
        return check_underflow(witness, pool_rows(pooled, points), kernel, backend)
    return witness


def _compute_kernel_means(gram: Gram, pooled: Tensor, x_count: int, points: Tensor, y_factors: list[int]) -> Tensor:
    """Returns mean k(point, x) + factor · mean k(point, y), (len(y_factors), k). `pooled` is (1, n + m, d)."""
    row_count = pooled.shape[1]
    weights = pooled.new_full((1, len(y_factors), row_count), 1 / x_count, dtype=get_accumulator_dtype(pooled))
    for index, factor in enumerate(y_factors):
        weights[:, index, x_count:] = factor / (row_count - x_count)
    return compute_kernel_sums(gram, points, pooled, weights)[0]


def _compute_adaptive_witness(features: Features, kernel: Kernel, backend: Backend) -> Tensor:
    """Divides the densities' difference by the root of their sum, so its variance is equal in tails and bulk."""
    x_count = len(features.x)
    pooled = torch.cat([features.x, features.y])
    columns = SortedColumns(pooled)
    pooled = _standardize_rows(columns, pooled)
    points = _standardize_rows(columns, features.points)
    scales = (features.column_weights + _compute_relevance(pooled, x_count)).sqrt()
    pooled = pooled * scales
    bandwidths = choose_bandwidths(pooled, np.random.default_rng(0))
    gram = Gram(kernel, bandwidths[None], backend)
    difference, total = _compute_kernel_means(gram, pooled[None], x_count, (points * scales)[None], [-1, 1])
    return (difference / total.sqrt()).where(total > 0, 0).to(features.points.dtype)


def _standardize_rows(columns: SortedColumns, rows: Tensor) -> Tensor:
    return columns.compute_z_scores(rows) + _OUTLIER_GAIN * columns.compute_outlier_scores(rows)


def _compute_relevance(pooled: Tensor, x_count: int) -> Tensor:
    """Returns (d,): from 0, for a column whose means in x and y agree, up to `_MAX_RELEVANCE`."""
    difference = pooled[:x_count].mean(0) - pooled[x_count:].mean(0)
    variance = pooled.var(0) * (1 / x_count + 1 / (len(pooled) - x_count))
    squared_z_scores = (difference.square() / variance).nan_to_num(0)
    return (squared_z_scores / _MIN_RELEVANT_Z_SCORE**2 - 1).clamp(0, _MAX_RELEVANCE)
