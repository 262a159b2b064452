"""The head's forward pass: Σₙ wₙ |W hₙ + bias|, with one sign bit saved for each element of Z.

A *group* is 8 consecutive j of one output i, and has one byte of signs for each row. A tile's columns are ordered by
(j within the group, group). A group's 8 columns then lie in one thread's registers, so that neither the sum nor the
bit packing needs communication between threads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from .launch import Gpu, ceil_div, get_gpu, launch
from .matmul import TileConfig, compute_matmul_tile, select_tile_config
from .quantise import (
    OPERAND_FORMATS,
    PADDING,
    OperandFormat,
    compute_row_absmax,
    compute_scale,
    pad_size,
    quantize_steps,
    store_quantized_rows,
)

GROUP_SIZE = 8  # the bits of a byte
_GROUP_SIZE = tl.constexpr(GROUP_SIZE)
_GROUP_PADDING = 32  # the groups in the widest tile, of 256 columns
_QUANTIZE_BLOCK_G = 8  # heuristic
_MIN_WEIGHT_SCALE = tl.constexpr(1e-20)  # keeps bias / scale finite
_RESIDENT_ROW_BYTES = (128, 256, 512)  # sizes of a weight row at which two blocks fit one Hopper SM's shared memory
_TARGET_WAVES = 16  # heuristic: enough that a partial last wave costs little
_MIN_SPAN_LENGTH = 2  # steps, so that the first-use probe runs the loop twice


class _QuantizedHead(NamedTuple):
    weight: Tensor  # (8 · group_count, planes, depth)
    scales: Tensor  # (group_count,)
    scaled_bias: Tensor  # (8, group_count): the bias divided by its group's scale


def pad_to_groups(x: Tensor) -> Tensor:
    """(d_Y, d_W, ...) -> (columns, ...), with each output's last group padded with zeros."""
    padding = -x.shape[1] % GROUP_SIZE
    if padding:
        trailing_padding = (0, 0) * (x.ndim - 2)
        x = pad(x, (*trailing_padding, 0, padding))
    return x.flatten(0, 1)


def get_nonzero_columns(signs: Tensor) -> Tensor:
    """The last 8 rows of `signs`: a byte for each column, which is 0 if the column's weights and bias are all 0.

    The derivative of |z| is 0 in such a column, which a sign bit cannot represent.
    """
    return signs[-GROUP_SIZE:].flatten()


@triton.jit
def _quantize_head_kernel(
    out_ptr,  # (8 · GROUP_COUNT, PLANE_COUNT, DEPTH)
    scales_ptr,  # (GROUP_COUNT,)
    scaled_bias_ptr,  # (8, GROUP_COUNT)
    nonzero_columns_ptr,  # (8 · GROUP_COUNT,), or None
    weight_ptr,  # (COLUMN_COUNT, WIDTH)
    bias_ptr,  # (COLUMN_COUNT,)
    COLUMN_COUNT: tl.constexpr, GROUP_COUNT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    PLANE_COUNT: tl.constexpr, MAX_VALUE: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A group's columns share one scale. The forward kernel applies it after its loop, which saves registers."""
    BLOCK_N: tl.constexpr = _GROUP_SIZE * BLOCK_G
    offs_n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    absmax = compute_row_absmax(weight_ptr, offs_n, COLUMN_COUNT, WIDTH, BLOCK_K)
    bias_ptrs = bias_ptr + offs_n
    bias = tl.load(bias_ptrs, mask=offs_n < COLUMN_COUNT, other=0.0)

    group_absmax = tl.max(tl.reshape(absmax, (BLOCK_G, _GROUP_SIZE)), axis=1, keep_dims=True)
    group_absmax = tl.broadcast_to(group_absmax, (BLOCK_G, _GROUP_SIZE))
    scales = compute_scale(tl.reshape(group_absmax, (BLOCK_N,)), MAX_VALUE, _MIN_WEIGHT_SCALE)
    offs_g = offs_n // _GROUP_SIZE
    scales_ptrs = scales_ptr + offs_g
    offs_bit = offs_n % _GROUP_SIZE
    tl.store(scales_ptrs, scales, mask=offs_bit == 0)
    tl.store(scaled_bias_ptr + offs_bit * GROUP_COUNT + offs_g, bias / scales)

    out_row_ptrs = out_ptr + offs_n * (PLANE_COUNT * DEPTH)
    store_quantized_rows(out_row_ptrs, weight_ptr, offs_n, COLUMN_COUNT, scales, WIDTH, DEPTH, PLANE_COUNT, BLOCK_K)
    if nonzero_columns_ptr is not None:
        nonzero_ptrs = nonzero_columns_ptr + offs_n
        is_nonzero = (absmax != 0) | (bias != 0)
        tl.store(nonzero_ptrs, is_nonzero.to(tl.uint8))


def _quantize_head(
    weight: Tensor, bias: Tensor, operand_format: OperandFormat, group_count: int, signs: Tensor | None
) -> _QuantizedHead:
    """Quantizes `weight`, (columns, width). If `signs` is given, also marks the nonzero columns in it."""
    column_count, width = weight.shape
    dtype, plane_count, max_value = operand_format
    depth = pad_size(width)
    head = _QuantizedHead(
        weight=weight.new_empty(GROUP_SIZE * group_count, plane_count, depth, dtype=dtype),
        scales=weight.new_empty(group_count),
        scaled_bias=bias.new_empty(GROUP_SIZE, group_count),
    )
    nonzero_columns = None if signs is None else get_nonzero_columns(signs)
    launch(
        _quantize_head_kernel, (group_count // _QUANTIZE_BLOCK_G,),
        *head, nonzero_columns, weight, bias,
        COLUMN_COUNT=column_count, GROUP_COUNT=group_count, WIDTH=width, DEPTH=depth,
        PLANE_COUNT=plane_count, MAX_VALUE=max_value, BLOCK_G=_QUANTIZE_BLOCK_G, BLOCK_K=PADDING, num_warps=8,
    )  # fmt: skip
    return head


@triton.jit
def _pack_signs(packed, z):
    """Shifts the sign bits of z, (rows, groups, 2, ...), into `packed`, the last first. Each takes one funnel shift."""
    if len(z.shape) == 2:
        packed = (packed << 1) | (z.to(tl.uint32, bitcast=True) >> 31)
    else:
        first_half, second_half = tl.split(z)
        packed = _pack_signs(packed, second_half)
        packed = _pack_signs(packed, first_half)
    return packed


@triton.jit(do_not_specialize=["batch", "step_count", "span_length"])
def _head_forward_kernel(
    partials_ptr,  # (span_count, batch, GROUP_COUNT)
    signs_ptr,  # (batch, step_count, GROUP_COUNT), or None
    hidden_ptr,  # (step_count, batch padded to BLOCK_M, PLANE_COUNT, DEPTH)
    hidden_scales_ptr,  # (step_count, batch padded to BLOCK_M)
    row_weights_ptr,  # (batch, step_count)
    weight_ptr,  # (8 · GROUP_COUNT, PLANE_COUNT, DEPTH)
    weight_scales_ptr,  # (GROUP_COUNT,)
    scaled_bias_ptr,  # (8, GROUP_COUNT)
    batch, step_count, span_length,
    GROUP_COUNT: tl.constexpr, DEPTH: tl.constexpr, PLANE_COUNT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK_M samples through `span_length` steps, so the sum over steps is elementwise."""
    BLOCK_G: tl.constexpr = BLOCK_N // _GROUP_SIZE
    NUM_PID_G: tl.constexpr = GROUP_COUNT // BLOCK_G
    ROW_STRIDE: tl.constexpr = PLANE_COUNT * DEPTH
    IS_WEIGHT_RESIDENT: tl.constexpr = BLOCK_K == DEPTH and PLANE_COUNT == 1

    pid = tl.program_id(0)
    start_g = (pid % NUM_PID_G) * BLOCK_G
    start_m = (pid // NUM_PID_G).to(tl.int64) * BLOCK_M
    tile_rows = tl.arange(0, BLOCK_M)
    offs_m = start_m + tile_rows
    offs_g = start_g + tl.arange(0, BLOCK_G)
    offs_k = tl.arange(0, BLOCK_K)
    tile_columns = tl.arange(0, BLOCK_N)
    column_groups = start_g + tile_columns % BLOCK_G
    column_bits = tile_columns // BLOCK_G
    offs_n = column_groups * _GROUP_SIZE + column_bits
    weight_ptrs = weight_ptr + offs_n.to(tl.int64)[None, :] * ROW_STRIDE + offs_k[:, None]
    mask_m = (offs_m < batch)[:, None]

    acc = tl.zeros((BLOCK_M, BLOCK_G), tl.float32)
    pid_span = tl.program_id(1)
    start_step = pid_span * span_length
    padded_batch = tl.cdiv(batch, BLOCK_M).to(tl.int64) * BLOCK_M
    if IS_WEIGHT_RESIDENT:
        weight = tl.load(weight_ptrs)
        bias = tl.load(scaled_bias_ptr + column_bits * GROUP_COUNT + column_groups)
    end_step = tl.minimum(start_step + span_length, step_count)
    # Hoisted out of this loop, the bias of a streamed tile would take half as many registers as the tile itself.
    for step in tl.range(start_step, end_step, disable_licm=not IS_WEIGHT_RESIDENT):
        start_row = step * padded_batch + start_m
        hidden_ptrs = hidden_ptr + start_row * ROW_STRIDE + (tile_rows[:, None] * ROW_STRIDE + offs_k[None, :])
        if IS_WEIGHT_RESIDENT:
            z = tl.dot(tl.load(hidden_ptrs), weight)
        else:
            z = compute_matmul_tile(
                hidden_ptrs, weight_ptrs, DEPTH, DEPTH, BLOCK_K, DEPTH, PLANE_COUNT, BLOCK_M, BLOCK_N, BLOCK_K, UNROLL
            )
            bias = tl.load(scaled_bias_ptr + column_bits * GROUP_COUNT + column_groups)
        z = z.to(tl.float32) * tl.load(hidden_scales_ptr + start_row + tile_rows)[:, None]
        z = tl.reshape(z + bias[None, :], (BLOCK_M, _GROUP_SIZE, BLOCK_G))
        offs_row = tl.minimum(offs_m, batch - 1) * step_count + step
        magnitude = tl.sum(tl.abs(z), axis=1)
        acc += magnitude * tl.load(row_weights_ptr + offs_row)[:, None]
        if signs_ptr is not None:
            z_by_bit = tl.reshape(z, (BLOCK_M, 2, 2, 2, BLOCK_G))
            z_by_bit = tl.permute(z_by_bit, (0, 4, 3, 2, 1))
            signs = _pack_signs(tl.zeros((BLOCK_M, BLOCK_G), tl.uint32), z_by_bit)
            tl.store(signs_ptr + offs_row[:, None] * GROUP_COUNT + offs_g[None, :], signs.to(tl.uint8), mask=mask_m)

    offs_partial = pid_span.to(tl.int64) * batch + offs_m
    acc *= tl.load(weight_scales_ptr + offs_g)[None, :]
    tl.store(partials_ptr + offs_partial[:, None] * GROUP_COUNT + offs_g[None, :], acc, mask=mask_m)


def _select_forward_tile(gpu: Gpu, operand_format: OperandFormat, column_count: int, depth: int) -> TileConfig:
    """On Hopper, prefers a tile whose weights stay in shared memory, with two blocks on each SM.

    One block's sums of |Z| then overlap the other's matmul, and only the activations pass through L2.
    """
    dtype, plane_count, _ = operand_format
    if gpu.is_hopper and plane_count == 1 and depth * dtype.itemsize in _RESIDENT_ROW_BYTES:
        return TileConfig(block_m=64, block_n=128, block_k=depth, num_warps=4, num_stages=1)
    return select_tile_config(gpu, dtype, plane_count, column_count)


def get_sign_shape(row_count: int, d_y: int, d_w: int) -> tuple[int, int]:
    """A row has one byte for each group of columns. `get_nonzero_columns` reads the extra rows."""
    unpadded_group_count = d_y * ceil_div(d_w, GROUP_SIZE)
    return row_count + GROUP_SIZE, ceil_div(unpadded_group_count, _GROUP_PADDING) * _GROUP_PADDING


def forward(
    hidden: Tensor, row_weights: Tensor, weight: Tensor, bias: Tensor, precision: str, keep_signs: bool
) -> tuple[Tensor, Tensor | None]:
    batch, step_count, width = hidden.shape
    d_y, d_w = bias.shape
    gpu = get_gpu(hidden)
    operand_format = OPERAND_FORMATS[precision]
    weight = pad_to_groups(weight)
    bias = pad_to_groups(bias)
    unpadded_group_count = len(bias) // GROUP_SIZE
    sign_shape = get_sign_shape(batch * step_count, d_y, d_w)
    _, group_count = sign_shape
    column_count = GROUP_SIZE * group_count
    depth = pad_size(width)

    signs = None
    if keep_signs:
        signs = hidden.new_empty(sign_shape, dtype=torch.uint8)
    head = _quantize_head(weight, bias, operand_format, group_count, signs)

    tile = _select_forward_tile(gpu, operand_format, column_count, depth)
    row_tile_count = ceil_div(batch, tile.block_m)
    tile_count = row_tile_count * (column_count // tile.block_n)
    target_span_count = ceil_div(_TARGET_WAVES * gpu.processors, tile_count)
    span_length = max(ceil_div(step_count, target_span_count), _MIN_SPAN_LENGTH)
    span_count = ceil_div(step_count, span_length)

    partials = hidden.new_empty(span_count, batch, group_count)
    launch(
        _head_forward_kernel, (tile_count, span_count),
        partials, signs, *quantize_steps(hidden, operand_format, row_tile_count * tile.block_m), row_weights, *head,
        batch, step_count, span_length,
        GROUP_COUNT=group_count, DEPTH=depth, PLANE_COUNT=operand_format.plane_count, **tile.to_launch_options(),
    )  # fmt: skip
    partials_by_output = partials[:, :, :unpadded_group_count].unflatten(2, (d_y, -1))
    return partials_by_output.sum((0, 3)), signs
