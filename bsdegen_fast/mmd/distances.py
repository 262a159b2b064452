"""The median and the RMS distance among the pooled rows, and the check that r² is in the dtype's range."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.eligibility import can_launch_kernel
from ..backends.mmd import MMD_ESTIMATE
from ..interfaces.mmd import Pairs
from .arrays import Array
from .distributed import Group, partition_pairs, sum_over_ranks
from .inputs import PooledRows, check_row_count, expand_batch, flatten_samples, pool_rows
from .modes import get_constant_row, is_eager
from .operators import check_operand_shapes, fold_vmap_dim
from .probe import is_cpp_selected, select_primitives
from .settings import Kernel

_UNDERFLOW_MARGIN = 1e3  # for the pairs that are closer than the typical one
# The smallest typical distance whose square is a normal number.
_MIN_DISTANCES = {dtype: _UNDERFLOW_MARGIN * torch.finfo(dtype).tiny ** 0.5 for dtype in (torch.float32, torch.float64)}
_MIN_UNCHECKED_VALUE = 1e-5  # no laplace or energy MMD² of rows within `_MIN_DISTANCES` of each other reaches this

# A large histogram saves passes, and pays off once the pairs outnumber its bins. Triton's must fit in registers.
_SMALL_HISTOGRAM_BITS = 8
_LARGE_HISTOGRAM_BITS = 16
_MAX_LARGE_HISTOGRAMS = 16


def median_distance(x: Array, y: Array | None = None, *, batched: bool = False, backend: Backend = "auto") -> Tensor:
    """What `bandwidths="median"` uses: the lower median of the non-zero distances among the rows of x and y.

    Args:
        x: (n, *features): a tensor, a NumPy array or a data frame.
        y: (m, *features), or None for the rows of x alone.
        batched: x and y have a leading dimension of B independent problems.
        backend: "auto", "triton", "cpp" or "torch".

    Returns:
        A tensor of shape (), or (B, 1), with no gradient. It is 1 if all rows coincide.

    Example:
        >>> median_distance(torch.tensor([0.0, 1.0, 5.0]))
        tensor(4.)
    """
    distance = compute_median(_pool_arrays(x, y, batched), backend, None)
    return distance if batched else distance[0, 0]  # as `bandwidths`, (B,) would be B bandwidths for each problem


def rms_distance(x: Array, y: Array | None = None, *, batched: bool = False) -> Tensor:
    """What `bandwidths="mean"` uses: the root of the mean r² among the rows of x and y.

    Args:
        x: (n, *features): a tensor, a NumPy array or a data frame.
        y: (m, *features), or None for the rows of x alone.
        batched: x and y have a leading dimension of B independent problems.

    Returns:
        A tensor of shape (), or (B, 1), with no gradient. It is 1 if all rows coincide.

    Example:
        >>> rms_distance(torch.tensor([[0.0, 0.0]]), torch.tensor([[3.0, 4.0]]))
        tensor(5.)
    """
    pooled = _pool_arrays(x, y, batched)
    finfo = torch.finfo(pooled.x.dtype)
    distance = compute_rms_multiples(pooled, (1.0,), (finfo.tiny, finfo.max), "auto")
    return distance if batched else distance[0, 0]


def _pool_arrays(x: Array, y: Array | None, batched: bool) -> PooledRows:
    flat_x, flat_y = flatten_samples(x, x if y is None else y, batched)
    check_row_count("x", flat_x.shape[1], unbiased=False)
    return pool_rows(flat_x, flat_x[:, :0] if y is None else flat_y)


def compute_rms_multiples(
    pooled: PooledRows, factors: tuple[float, ...], limits: tuple[float, float], backend: Backend
) -> Tensor:
    """Returns (B, len(factors)), with no gradient; see `MMDPrimitives.compute_rms_bandwidths`."""
    x = pooled.x
    y = expand_batch(pooled.y, x)
    x_mask = _get_row_mask(pooled.x_weights, x)
    y_mask = _get_row_mask(pooled.y_weights, x)
    if pooled.eager or can_launch_kernel(x, y, x_mask, y_mask):
        factor_row = get_constant_row(factors, x.dtype, x.device, pooled.eager)
        return _launch_rms_multiples(Pairs(x, y, x_mask, y_mask, factor_row, "energy"), limits, backend)
    return rms_operator(x.detach(), y.detach(), x_mask, y_mask, factors, limits, backend)


def _get_row_mask(weights: Tensor | None, x: Tensor) -> Tensor | None:
    """Returns (B, rows) in the dtype of x, positive where the weight is."""
    if weights is None:
        return None
    mask = weights.detach() if weights.dtype == x.dtype else (weights > 0).to(x.dtype)
    return expand_batch(mask, x).contiguous()


def _launch_rms_multiples(pairs: Pairs, limits: tuple[float, float], backend: Backend) -> Tensor:
    return select_primitives("compute_rms_bandwidths", pairs, backend).compute_rms_bandwidths(pairs, limits)


@torch.library.custom_op("bsdegen_fast::mmd_rms_multiples", mutates_args=())
def rms_operator(
    x: Tensor,
    y: Tensor,
    x_mask: Tensor | None,
    y_mask: Tensor | None,
    factors: Sequence[float],
    limits: Sequence[float],
    backend: str,
) -> Tensor:
    check_operand_shapes(Pairs(x, y, x_mask, y_mask, x.new_ones(1, 1), "energy"))
    x_mask = _get_row_mask(x_mask, x)
    y_mask = _get_row_mask(y_mask, x)
    factor_row = get_constant_row(tuple(factors), x.dtype, x.device, is_eager(x))
    pairs = Pairs(x.contiguous(), y.contiguous(), x_mask, y_mask, factor_row, "energy")
    return _launch_rms_multiples(pairs, (limits[0], limits[1]), cast(Backend, backend))


@rms_operator.register_fake
def _allocate_rms_multiples(
    x: Tensor, y: Tensor, x_mask: Any, y_mask: Any, factors: Sequence[float], *_: Any
) -> Tensor:
    return x.new_empty(x.shape[0], len(factors))


@rms_operator.register_vmap
def _vmap_rms_multiples(info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
    *tensors, factors, limits, backend = arguments
    multiples = rms_operator(*fold_vmap_dim(info.batch_size, tensors, dims), factors, limits, backend)
    return multiples.unflatten(0, (info.batch_size, -1)), 0


def raise_if_out_of_range(distances: Tensor, pooled: PooledRows, message: str) -> None:
    """Raises if finite data gave NaN, which marks a distance out of range. On a GPU or in a graph, the NaN stays."""
    if not distances.is_cpu or not pooled.eager:
        return
    if contains_nan(distances) and pooled.x.isfinite().all() and pooled.y.isfinite().all():
        raise ValueError(message)


def contains_nan(distances: Tensor) -> bool:
    """Reads the non-negative `distances`, (B, count), on the host."""
    total = sum(distances.tolist()[0]) if distances.shape[0] == 1 else distances.sum().item()  # tolist starts faster
    return math.isnan(total)


def can_skip_underflow_check(value: Tensor, kernel: Kernel, eager: bool) -> bool:
    if not value.is_cpu:
        return kernel == "laplace"  # its value stays correct, and the check would add launches
    if kernel not in ("laplace", "energy") or not eager:
        return False
    min_magnitude = abs(value.item()) if value.dim() == 0 else value.abs().min().item()
    return min_magnitude > _MIN_UNCHECKED_VALUE


def check_underflow(value: Tensor, pooled: PooledRows, kernel: Kernel, backend: Backend) -> Tensor:
    """For a kernel that is steep at r = 0. Returns `value` unless r² underflows; then raises, or returns NaN."""
    if can_skip_underflow_check(value, kernel, pooled.eager):
        return value
    dtype = pooled.x.dtype
    zero_or_nan = compute_rms_multiples(pooled, (0.0,), (_MIN_DISTANCES[dtype], math.inf), backend)
    raise_if_out_of_range(zero_or_nan, pooled, f"the distances in this data cannot be squared in {dtype}: rescale it")
    shape = [] if len(zero_or_nan) == 1 else [-1] + [1] * (value.dim() - 1)
    return torch.addcmul(value, value, zero_or_nan.view(shape))  # as a factor, NaN reaches the gradient too


def compute_mean_row(rows: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return rows.mean(1)
    return (rows * weights[:, :, None]).sum(1) / weights.sum(1, keepdim=True)


def compute_median(pooled: PooledRows, backend: Backend, group: Group | None) -> Tensor:
    """Returns (B, 1), with no gradient. It is 1 if the rows coincide, and NaN if r² is outside the dtype's range."""
    x = pooled.x.detach()
    y = expand_batch(pooled.y.detach(), x)
    is_used = None
    if pooled.x_weights is not None and pooled.y_weights is not None:
        is_used = torch.cat([pooled.x_weights, expand_batch(pooled.y_weights, x)], dim=1) > 0
    if group is None and not can_launch_kernel(x, y, is_used):
        median = median_operator(x, y, is_used, backend)[:, None]
    else:
        median = _select_median(x, y, is_used, backend, group)[:, None]

    min_distance = _MIN_DISTANCES[x.dtype]
    rms = compute_rms_multiples(pooled, (1.0,), (min_distance, math.inf), backend)
    median = median.where(median != 0, rms)  # no r² was positive
    is_in_range = (median >= min_distance) & _bound_squared_distance(x, y).isfinite()
    return median.where(is_in_range, torch.nan)


def _bound_squared_distance(x: Tensor, y: Tensor) -> Tensor:
    """Returns an upper bound on r², (B, 1)."""
    extremes: list[Tensor] = []
    for rows in (x, y):
        if rows.shape[1]:
            extremes.extend(rows.flatten(1).aminmax(dim=1))
    return torch.stack(extremes, dim=1).square().amax(1, keepdim=True) * (4 * x.shape[2])


def _displace_padding_rows(x: Tensor, y: Tensor, is_used: Tensor) -> tuple[Tensor, Tensor]:
    """Moves all unused rows to one point, farther from each used row than any two used rows are from each other."""
    pooled = torch.cat([x, y], dim=1)
    center = compute_mean_row(pooled, is_used)[:, None]
    offsets = pooled - center
    farthest_index = offsets.square().sum(2).where(is_used, -1).argmax(1)
    farthest_offset = offsets.gather(1, farthest_index[:, None, None].expand_as(center))
    # The used rows lie within R of the center, so within 2R of each other, and at least 3R from this point.
    displaced = pooled.where(is_used[:, :, None], center + 4 * farthest_offset)
    x, y = displaced.split([x.shape[1], y.shape[1]], dim=1)
    return x.contiguous(), y.contiguous()


def _choose_histogram_bits(x: Tensor, y: Tensor, backend: Backend) -> int:
    if not x.is_cpu or backend == "triton" or len(x) > _MAX_LARGE_HISTOGRAMS:
        return _SMALL_HISTOGRAM_BITS
    pair_count = math.comb(x.shape[1] + y.shape[1], 2)
    return _LARGE_HISTOGRAM_BITS if pair_count > 2**_LARGE_HISTOGRAM_BITS else _SMALL_HISTOGRAM_BITS


def _select_median(x: Tensor, y: Tensor, is_used: Tensor | None, backend: Backend, group: Group | None) -> Tensor:
    """Returns (B,), which is 0 if no distance is positive."""
    if group is not None or not is_cpp_selected(backend, x.device, x.dtype, "compute_median_distance"):
        return _select_median_by_radix(x, y, is_used, backend, group)
    x_mask = None
    y_mask = None
    if is_used is not None:
        x_mask = _get_row_mask(is_used[:, : x.shape[1]], x)
        y_mask = _get_row_mask(is_used[:, x.shape[1] :], x)
    pairs = Pairs(x, y, x_mask, y_mask, x.new_ones(1, 1), "energy")
    return MMD_ESTIMATE.get_module("cpp").compute_median_distance(pairs)


def _select_median_by_radix(
    x: Tensor, y: Tensor, is_used: Tensor | None, backend: Backend, group: Group | None
) -> Tensor:
    """Positive floats sort as their bits do, so each pass fixes the next bits of the median r²."""
    excluded_count: Tensor | int = 0  # of the largest distances
    if is_used is not None:
        x, y = _displace_padding_rows(x, y, is_used)
        excluded_count = is_used.sum(1, keepdim=True) * (~is_used).sum(1, keepdim=True)
    pairs = Pairs(x, y, None, None, x.new_ones(1, 1), "energy")
    primitives = select_primitives("compute_distance_histogram", pairs, backend)
    partitions = partition_pairs(pairs, group)
    bits = _choose_histogram_bits(x, y, backend)

    prefix = x.new_zeros(len(x), dtype=torch.int64)
    median_rank = None
    for shift in reversed(range(0, 8 * x.element_size(), bits)):
        histograms = [
            primitives.compute_distance_histogram(partition, prefix, shift, bits) for partition, _ in partitions
        ]
        counts = sum_over_ranks(torch.stack(histograms).sum(0), group)
        cumulative_counts = counts.cumsum(1)
        if median_rank is None:
            median_rank = (cumulative_counts[:, -1:] - excluded_count + 1) // 2  # of the lower median, from 1
        digit = (cumulative_counts < median_rank).sum(1, keepdim=True).clamp_max(2**bits - 1)
        median_rank = median_rank - (cumulative_counts - counts).gather(1, digit)
        prefix = (prefix << bits) + digit[:, 0]
    if x.dtype == torch.float32:
        prefix = prefix.int()
    return prefix.view(x.dtype).sqrt()


@torch.library.custom_op("bsdegen_fast::mmd_median_distance", mutates_args=())
def median_operator(x: Tensor, y: Tensor, is_used: Tensor | None, backend: str) -> Tensor:
    check_operand_shapes(Pairs(x, y, None, None, x.new_ones(1, 1), "energy"))
    return _select_median(x.contiguous(), y.contiguous(), is_used, cast(Backend, backend), None)


@median_operator.register_fake
def _allocate_median(x: Tensor, y: Tensor, is_used: Tensor | None, backend: str) -> Tensor:
    return x.new_empty(x.shape[0])


@median_operator.register_vmap
def _vmap_median(info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
    *tensors, backend = arguments
    x, y, is_used = fold_vmap_dim(info.batch_size, tensors, dims)
    return median_operator(x, y, is_used, backend).unflatten(0, (info.batch_size, -1)), 0
