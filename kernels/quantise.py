"""Scales float32 matrices into the formats that tensor cores multiply: int8, float16, or two float16 planes.

With two planes, value = high + low. Three float16 matmuls then keep 22 bits, at twice the speed of three TF32 ones.
Operands are padded with zeros to a multiple of PADDING along the reduced dimension, so a matmul's loop needs no mask.
An *absmax* is a largest absolute value, held as the int32 with the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, launch

PADDING = 128  # a multiple of every BLOCK_M and BLOCK_K of the matmuls that loop over the depth

_ROW_KERNEL_BLOCK_M = 32  # heuristic
_COLUMN_KERNEL_BLOCK_K = 32  # heuristic
_MAX_ABSMAX_SPLITS = tl.constexpr(32)  # heuristic: the programs among which one column's absmax is split

_MIN_SCALE = tl.constexpr(1e-37)  # its reciprocal is finite in float32


class OperandFormat(NamedTuple):
    dtype: torch.dtype
    plane_count: int
    max_value: float  # the absmax after scaling. In float16, 1024 leaves 24 binades above the subnormals


OPERAND_FORMATS = {
    "full": OperandFormat(torch.float16, plane_count=2, max_value=1024.0),
    "half": OperandFormat(torch.float16, plane_count=1, max_value=1024.0),
    "int8": OperandFormat(torch.int8, plane_count=1, max_value=127.0),
}


class QuantizedMatrix(NamedTuple):
    """The matrix is the sum of the planes of `values`, times `scales`."""

    values: Tensor  # (rows, planes, padded depth)
    scales: Tensor


def pad_size(size: int) -> int:
    """Rounds up to a multiple of PADDING."""
    return ceil_div(size, PADDING) * PADDING


@triton.jit
def split_float16(values):
    """Returns the high and the low plane."""
    high = values.to(tl.float16)
    low = (values - high.to(tl.float32)).to(tl.float16)
    return high, low


@triton.jit
def split_float16_truncated(values):
    """`split_float16` in fewer instructions. The high plane is truncated, so the sum keeps one bit less."""
    FLOAT16_PRECISION_MASK: tl.constexpr = -(2**13)  # clears the 13 mantissa bits that float32 has beyond float16
    high_bits = values.to(tl.int32, bitcast=True) & FLOAT16_PRECISION_MASK
    high = high_bits.to(tl.float32, bitcast=True)
    return high.to(tl.float16), (values - high).to(tl.float16)


@triton.jit
def compute_float16_scales(max_magnitude):
    """Returns the power of two that scales `max_magnitude` into [2¹⁴, 2¹⁵), and its reciprocal."""
    MANTISSA_BITS: tl.constexpr = 23  # of float32
    EXPONENT_MASK: tl.constexpr = 255
    EXPONENT_BIAS: tl.constexpr = 127
    TARGET_EXPONENT: tl.constexpr = 14  # one below float16's largest, so that rounding cannot overflow
    exponent = (max_magnitude.to(tl.int32, bitcast=True) >> MANTISSA_BITS) & EXPONENT_MASK
    exponent = tl.maximum(exponent, TARGET_EXPONENT + 1)  # both results stay normal numbers
    inverse_exponent = 2 * EXPONENT_BIAS + TARGET_EXPONENT - exponent
    inverse_scale = (inverse_exponent << MANTISSA_BITS).to(tl.float32, bitcast=True)
    scale = ((exponent - TARGET_EXPONENT) << MANTISSA_BITS).to(tl.float32, bitcast=True)
    return inverse_scale, scale


@triton.jit
def compute_abs_bits(values):
    """Integers ordered like |values|, with NaN as the largest. A floating-point maximum would ignore NaN."""
    return tl.abs(values).to(tl.int32, bitcast=True)


@triton.jit
def compute_scale(absmax, MAX_VALUE: tl.constexpr, MIN_SCALE: tl.constexpr = _MIN_SCALE):
    """The divisor that maps `absmax` to MAX_VALUE. NaN propagates."""
    scale = absmax.to(tl.float32, bitcast=True) * (1 / MAX_VALUE)
    return tl.where(scale < MIN_SCALE, MIN_SCALE, scale)


@triton.jit
def store_quantized(ptrs, values, stride_plane, mask, PLANE_COUNT: tl.constexpr):
    """Rounds `values`, which are already scaled, to the element type of `ptrs`, and stores them."""
    ROUNDING_OFFSET: tl.constexpr = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits
    if ptrs.dtype.element_ty == tl.int8:
        rounded_bits = (values + ROUNDING_OFFSET).to(tl.int32, bitcast=True)
        tl.store(ptrs, rounded_bits.to(tl.int8), mask=mask)
    else:
        high, low = split_float16(values)
        tl.store(ptrs, high, mask=mask)
        if PLANE_COUNT == 2:
            tl.store(ptrs + stride_plane, low, mask=mask)


@triton.jit
def _load_tile(x_ptr, offs_m, offs_k, row_count, WIDTH: tl.constexpr):
    mask = (offs_m < row_count)[:, None] & (offs_k < WIDTH)[None, :]
    return tl.load(x_ptr + offs_m[:, None] * WIDTH + offs_k[None, :], mask=mask, other=0.0)


@triton.jit
def compute_row_absmax(x_ptr, offs_m, row_count, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr):
    absmax = tl.zeros((offs_m.shape[0], BLOCK_K), tl.int32)
    for start_k in range(0, WIDTH, BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)
        x = _load_tile(x_ptr, offs_m, offs_k, row_count, WIDTH)
        absmax = tl.maximum(absmax, compute_abs_bits(x))
    return tl.max(absmax, axis=1)


@triton.jit
def store_quantized_rows(
    out_row_ptrs, x_ptr, offs_m, row_count, scales,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, PLANE_COUNT: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Stores the rows `offs_m` of x divided by `scales`. Rows from `row_count` and columns from WIDTH are zeros."""
    inverse_scales = (1 / scales)[:, None]
    for start_k in range(0, DEPTH, BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)
        values = _load_tile(x_ptr, offs_m, offs_k, row_count, WIDTH) * inverse_scales
        store_quantized(out_row_ptrs[:, None] + offs_k[None, :], values, DEPTH, None, PLANE_COUNT)


@triton.jit(do_not_specialize=["batch", "step_count", "padded_batch"])
def _quantize_steps_kernel(
    out_ptr,  # (step_count, padded_batch, PLANE_COUNT, DEPTH)
    scales_ptr,  # (step_count, padded_batch)
    x_ptr,  # (batch, step_count, WIDTH)
    batch, step_count, padded_batch,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, PLANE_COUNT: tl.constexpr, MAX_VALUE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    start_out = tl.program_id(0).to(tl.int64) * BLOCK_M
    offs_out = start_out + tl.arange(0, BLOCK_M)
    offs_sample = start_out % padded_batch + tl.arange(0, BLOCK_M)
    offs_m = offs_sample * step_count + start_out // padded_batch
    row_count = batch.to(tl.int64) * step_count

    absmax = compute_row_absmax(x_ptr, offs_m, row_count, WIDTH, BLOCK_K)
    scales = compute_scale(absmax, MAX_VALUE)
    tl.store(scales_ptr + offs_out, scales)
    out_row_ptrs = out_ptr + offs_out * (PLANE_COUNT * DEPTH)
    store_quantized_rows(out_row_ptrs, x_ptr, offs_m, row_count, scales, WIDTH, DEPTH, PLANE_COUNT, BLOCK_K)


def quantize_steps(x: Tensor, operand_format: OperandFormat, padded_batch: int) -> QuantizedMatrix:
    """Quantizes x, (batch, steps, width), to (steps, padded_batch, planes, depth), with a scale for each row.

    In this layout a block of one step's rows is contiguous.
    """
    batch, step_count, width = x.shape
    dtype, plane_count, max_value = operand_format
    depth = pad_size(width)
    values = x.new_empty(step_count, padded_batch, plane_count, depth, dtype=dtype)
    scales = x.new_empty(step_count, padded_batch)
    launch(
        _quantize_steps_kernel, (step_count * padded_batch // _ROW_KERNEL_BLOCK_M,),
        values, scales, x, batch, step_count, padded_batch,
        WIDTH=width, DEPTH=depth, PLANE_COUNT=plane_count, MAX_VALUE=max_value,
        BLOCK_M=_ROW_KERNEL_BLOCK_M, BLOCK_K=PADDING,
    )  # fmt: skip
    return QuantizedMatrix(values, scales)


@triton.jit
def _load_weighted_tile(x_ptr, row_factors_ptr, offs_m, offs_k, row_count, WIDTH: tl.constexpr):
    values = _load_tile(x_ptr, offs_m, offs_k, row_count, WIDTH)
    if row_factors_ptr is not None:
        values *= tl.load(row_factors_ptr + offs_m, mask=offs_m < row_count, other=0.0)[:, None]
    return values


@triton.jit(do_not_specialize=["row_count", "span_length", "split_count"])
def _column_absmax_kernel(
    absmax_ptr,  # (span_count, split_count, WIDTH)
    x_ptr,  # (row_count, WIDTH)
    row_factors_ptr,  # (row_count,), or None
    row_count, span_length, split_count,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program takes a block of columns in one split: a strided subset of the row blocks of a span."""
    pid = tl.program_id(0)
    span_start = (pid // split_count).to(tl.int64) * span_length
    offs_k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    absmax = tl.zeros((BLOCK_M, BLOCK_K), tl.int32)
    split = pid % split_count
    for start_m in range(split * BLOCK_M, span_length, split_count * BLOCK_M):
        offs_m = span_start + start_m + tl.arange(0, BLOCK_M)
        values = _load_weighted_tile(x_ptr, row_factors_ptr, offs_m, offs_k, row_count, WIDTH)
        absmax = tl.maximum(absmax, compute_abs_bits(values))
    absmax_ptrs = absmax_ptr + pid.to(tl.int64) * WIDTH + offs_k
    tl.store(absmax_ptrs, tl.max(absmax, axis=0), mask=offs_k < WIDTH)


@triton.jit(do_not_specialize=["row_count", "span_length", "split_count"])
def _quantize_columns_kernel(
    out_ptr,  # (WIDTH, PLANE_COUNT, depth)
    scales_ptr,  # (span_count, WIDTH)
    absmax_ptr, x_ptr, row_factors_ptr, row_count, span_length, split_count, depth,
    WIDTH: tl.constexpr, PLANE_COUNT: tl.constexpr, MAX_VALUE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    start_m = tl.program_id(0).to(tl.int64) * BLOCK_M
    offs_m = start_m + tl.arange(0, BLOCK_M)
    offs_k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    span = start_m // span_length
    offs_split = span * split_count + tl.minimum(tl.arange(0, _MAX_ABSMAX_SPLITS), split_count - 1)
    mask_k = offs_k < WIDTH

    absmax = tl.load(absmax_ptr + offs_split[:, None] * WIDTH + offs_k[None, :], mask=mask_k[None, :], other=0)
    scales = compute_scale(tl.max(absmax, axis=0), MAX_VALUE)
    if start_m % span_length == 0:
        tl.store(scales_ptr + span * WIDTH + offs_k, scales, mask=mask_k)

    values = _load_weighted_tile(x_ptr, row_factors_ptr, offs_m, offs_k, row_count, WIDTH)
    values *= (1 / scales)[None, :]
    out_ptrs = out_ptr + offs_k.to(tl.int64)[None, :] * PLANE_COUNT * depth + offs_m[:, None]
    store_quantized(out_ptrs, values, depth, mask_k[None, :], PLANE_COUNT)


def quantize_columns(
    x: Tensor, row_factors: Tensor | None, operand_format: OperandFormat, depth: int, span_length: int
) -> QuantizedMatrix:
    """Quantizes (x · row_factors[:, None])ᵀ, padded to `depth`.

    The scales are (spans, columns): each span of `span_length` rows of x has its own.
    """
    row_count, width = x.shape
    dtype, plane_count, max_value = operand_format
    span_count = ceil_div(depth, span_length)
    split_count = min(span_length // PADDING, _MAX_ABSMAX_SPLITS.value)
    column_block_count = ceil_div(width, _COLUMN_KERNEL_BLOCK_K)

    values = x.new_empty(width, plane_count, depth, dtype=dtype)
    scales = x.new_empty(span_count, width)
    absmax = x.new_empty(span_count * split_count, width, dtype=torch.int32)
    launch(
        _column_absmax_kernel, (span_count * split_count, column_block_count),
        absmax, x, row_factors, row_count, span_length, split_count,
        WIDTH=width, BLOCK_M=PADDING, BLOCK_K=_COLUMN_KERNEL_BLOCK_K,
    )  # fmt: skip
    launch(
        _quantize_columns_kernel, (depth // PADDING, column_block_count),
        values, scales, absmax, x, row_factors, row_count, span_length, split_count, depth,
        WIDTH=width, PLANE_COUNT=plane_count, MAX_VALUE=max_value, BLOCK_M=PADDING, BLOCK_K=_COLUMN_KERNEL_BLOCK_K,
    )  # fmt: skip
    return QuantizedMatrix(values, scales)
