"""Bandwidths as multiples of the RMS distance, from the float64 mean and sum of squared deviations of each feature."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interfaces.mmd import Pairs
from .launch import ceil_div, launch

_BLOCK_M = tl.constexpr(64)  # heuristic, in rows; also the maximum number of spans
_BLOCK_K = tl.constexpr(64)  # heuristic, in features
_MIN_SPAN_LENGTH = 256  # heuristic, in rows
_MAX_SINGLE_PROGRAM_SIZE = 2**16  # heuristic, in elements: a smaller problem does not justify a second launch
_UNSPECIALIZED = ["x_ptr", "y_ptr", "x_weights_ptr", "y_weights_ptr", "n", "m", "d", "span_count"]


@triton.jit
def _load_sample_rows(sample_ptr, weights_ptr, rows, mask, offs_k, d):
    if weights_ptr is not None:
        mask &= tl.load(weights_ptr + rows, mask=mask, other=0.0) > 0
    return tl.load(sample_ptr + rows * d + offs_k, mask=mask & (offs_k < d), other=0.0), mask


@triton.jit
def _load_rows(samples, index, offs_m, end, offs_k):
    """A block of the pooled rows, and the mask of those before `end` whose weight is positive."""
    x_ptr, y_ptr, x_weights_ptr, y_weights_ptr, n, m, d = samples
    is_x = offs_m < tl.minimum(n, end)
    is_y = (offs_m >= n) & (offs_m < end)
    x, is_x = _load_sample_rows(x_ptr, x_weights_ptr, index * n + offs_m, is_x, offs_k, d)
    y, is_y = _load_sample_rows(y_ptr, y_weights_ptr, index * m + offs_m - n, is_y, offs_k, d)
    return (x + y).to(tl.float64), is_x | is_y


@triton.jit
def _compute_moments(samples, index, start, end, offs_k):
    """For the rows from `start` to `end`: their count, and each feature's mean and sum of squared deviations."""
    offs_block = tl.arange(0, _BLOCK_M)[:, None]
    counts = tl.zeros((_BLOCK_M, 1), tl.float64)
    sums = tl.zeros((_BLOCK_M, _BLOCK_K), tl.float64)
    for block_start in range(start, end, _BLOCK_M):
        values, mask = _load_rows(samples, index, block_start + offs_block, end, offs_k)
        counts += mask.to(tl.float64)
        sums += values
    count = tl.sum(counts)
    mean = tl.sum(sums, axis=0, keep_dims=True) / tl.maximum(count, 1.0)
    sums = tl.zeros_like(sums)
    for block_start in range(start, end, _BLOCK_M):
        values, mask = _load_rows(samples, index, block_start + offs_block, end, offs_k)
        deviations = values - mean
        sums += tl.where(mask, deviations * deviations, 0.0)
    return count, mean, tl.sum(sums, axis=0, keep_dims=True)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _mmd_moments_kernel(x_ptr, y_ptr, x_weights_ptr, y_weights_ptr, n, m, d, moments_ptr, span_count):
    """A program takes a block of features in a span of rows. The moments are (B, span_count, 3, d)."""
    block_count = tl.cdiv(d, _BLOCK_K)
    task = (tl.program_id(0) // block_count).to(tl.int64)
    offs_k = tl.program_id(0) % block_count * _BLOCK_K + tl.arange(0, _BLOCK_K)[None, :]
    span_length = tl.cdiv(n + m, span_count)
    start = (task % span_count).to(tl.int32) * span_length
    samples = (x_ptr, y_ptr, x_weights_ptr, y_weights_ptr, n, m, d)
    end = tl.minimum(start + span_length, n + m)
    count, mean, squares = _compute_moments(samples, task // span_count, start, end, offs_k)
    tl.store(moments_ptr + 3 * task * d + offs_k, count, mask=offs_k < d)
    tl.store(moments_ptr + (3 * task + 1) * d + offs_k, mean, mask=offs_k < d)
    tl.store(moments_ptr + (3 * task + 2) * d + offs_k, squares, mask=offs_k < d)


@triton.jit
def _merge_moments(moments_ptr, span_count, d, index, offs_k):
    """The count and the sums of squared deviations over all spans, by Chan's formula."""
    spans = tl.arange(0, _BLOCK_M)[:, None]
    span_ptrs = moments_ptr + 3 * (index * span_count + spans) * d
    counts = tl.load(span_ptrs, mask=spans < span_count, other=0.0)
    mask = (spans < span_count) & (offs_k < d)
    means = tl.load(span_ptrs + d + offs_k, mask=mask, other=0.0)
    squares = tl.load(span_ptrs + 2 * d + offs_k, mask=mask, other=0.0)
    count = tl.sum(counts)
    mean = tl.sum(counts * means, axis=0, keep_dims=True) / tl.maximum(count, 1.0)
    deviations = means - mean
    return count, tl.sum(squares + counts * deviations * deviations, axis=0, keep_dims=True)


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "factors_ptr", "bandwidth_count"])
def _mmd_bandwidths_kernel(
    x_ptr, y_ptr, x_weights_ptr, y_weights_ptr, n, m, d, moments_ptr, span_count,
    bandwidths_ptr, factors_ptr, bandwidth_count, min_distance: tl.float32, max_distance: tl.float32,
):  # fmt: skip
    """A program takes a problem. Without stored moments, it reads the rows itself."""
    index = tl.program_id(0).to(tl.int64)
    samples = (x_ptr, y_ptr, x_weights_ptr, y_weights_ptr, n, m, d)
    mean_square = tl.zeros((), tl.float64)
    for block_start in range(0, d, _BLOCK_K):
        offs_k = block_start + tl.arange(0, _BLOCK_K)[None, :]
        if moments_ptr is None:
            count, _, squares = _compute_moments(samples, index, 0, n + m, offs_k)
        else:
            count, squares = _merge_moments(moments_ptr, span_count, d, index, offs_k)
        mean_square += 2 * tl.sum(squares) / tl.maximum(count - 1, 1.0)
    distance = tl.where(mean_square == 0, 1.0, tl.sqrt(mean_square))
    is_in_range = (distance >= min_distance) & (distance <= max_distance)
    distance = tl.where(is_in_range, distance, float("nan"))
    for bandwidth in range(bandwidth_count):
        tl.store(bandwidths_ptr + index * bandwidth_count + bandwidth, distance * tl.load(factors_ptr + bandwidth))


def compute_rms_bandwidths(pairs: Pairs, limits: tuple[float, float]) -> Tensor:
    batch, n, d = pairs.x.shape
    m = pairs.y.shape[1]
    span_count = min(ceil_div(n + m, _MIN_SPAN_LENGTH), _BLOCK_M.value)
    block_count = ceil_div(d, _BLOCK_K.value)
    padded_size = (n + m) * block_count * _BLOCK_K.value
    moments = None
    if padded_size > _MAX_SINGLE_PROGRAM_SIZE:
        moments = pairs.x.new_empty(batch, span_count, 3, d, dtype=torch.float64)
    arguments = (pairs.x, pairs.y, pairs.x_weights, pairs.y_weights, n, m, d, moments, span_count)
    if moments is not None:
        launch(_mmd_moments_kernel, (batch * span_count * block_count,), *arguments, num_warps=8)
    bandwidth_count = pairs.parameters.shape[1]
    bandwidths = pairs.x.new_empty(batch, bandwidth_count)
    launch(
        _mmd_bandwidths_kernel,
        (batch,),
        *arguments,
        bandwidths,
        pairs.parameters,
        bandwidth_count,
        *limits,
        num_warps=8,
    )
    return bandwidths
