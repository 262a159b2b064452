"""Tensor-core matmuls of quantized operands."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import HOPPER_CAPABILITY, Gpu, ceil_div, get_gpu, launch, round_up_to_power_of_2
from .quantise import pad_size

_MAX_SPAN_LENGTH = 2**17  # 2¹⁷ · 127² still fits the int32 accumulator
_MIN_SPAN_LENGTH = 512  # heuristic: in a shorter span, filling the pipeline and storing the tile would dominate
_LARGE_SHARED_BYTES = 160_000  # an A100 has more for each block, and consumer GPUs have less
_MIN_BLOCK_N = 32  # heuristic


class TileConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    unroll: int = 1

    def to_launch_options(self) -> dict[str, Any]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "UNROLL": self.unroll,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
        }


def select_tile_config(gpu: Gpu, dtype: torch.dtype, plane_count: int, column_count: int) -> TileConfig:
    """The largest tile whose accumulators fit the registers and whose three pipeline stages fit shared memory."""
    if not gpu.has_tensor_cores:
        return TileConfig(block_m=64, block_n=64, block_k=32, num_warps=8, num_stages=2)

    fits_long_blocks = gpu.is_hopper or (gpu.shared_bytes > _LARGE_SHARED_BYTES and plane_count == 1)
    block_k_bytes = 128 if fits_long_blocks else 64
    accumulator_columns = 256 if gpu.is_hopper else 128
    max_block_n = accumulator_columns // plane_count  # two planes need a second accumulator
    # On sm_8x, Triton prefetches the operands of a loop's only dot, and then repacks int8 byte by byte.
    needs_unrolling = dtype == torch.int8 and gpu.is_nvidia and gpu.capability < HOPPER_CAPABILITY
    return TileConfig(
        block_m=128,
        block_n=min(max(round_up_to_power_of_2(column_count), _MIN_BLOCK_N), max_block_n),
        block_k=block_k_bytes // dtype.itemsize,
        num_warps=8,
        num_stages=3,
        unroll=2 if needs_unrolling else 1,
    )


@triton.jit
def multiply_split_operands(a_high, a_low, b_high, b_low):
    """(a_high + a_low) @ (b_high + b_low), without the product of the low parts.

    Tensor cores truncate as they accumulate, so the result starts at 0 and the caller adds it to its own sum.
    """
    acc = tl.dot(a_low, b_high)
    acc = tl.dot(a_high, b_low, acc)
    return tl.dot(a_high, b_high, acc)


@triton.jit
def compute_matmul_tile(
    a_ptrs,  # (BLOCK_M, BLOCK_K): the first block of a
    b_ptrs,  # (BLOCK_K, BLOCK_N): the first block of b, which is contiguous along K
    stride_a_plane, stride_b_plane, stride_a_block, depth,
    PLANE_COUNT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
):  # fmt: skip
    """(BLOCK_M, depth) @ (depth, BLOCK_N)."""
    if a_ptrs.dtype.element_ty == tl.int8:
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    else:
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in tl.range(0, depth, BLOCK_K, loop_unroll_factor=UNROLL):
        a = tl.load(a_ptrs)
        b = tl.load(b_ptrs)
        if PLANE_COUNT == 2:
            a_low = tl.load(a_ptrs + stride_a_plane)
            b_low = tl.load(b_ptrs + stride_b_plane)
            acc += multiply_split_operands(a, a_low, b, b_low)
        else:
            acc = tl.dot(a, b, acc, out_dtype=acc.dtype)
        a_ptrs += stride_a_block
        b_ptrs += BLOCK_K
    return acc


@triton.jit(do_not_specialize=["row_count", "b_scales_ptr"])
def _add_matmul_kernel(
    out_ptr,  # (span_count, row_count, COLUMN_COUNT)
    a_ptr,  # (padded row_count, PLANE_COUNT, depth)
    b_ptr,  # (COLUMN_COUNT, PLANE_COUNT, depth)
    a_scales_ptr, b_scales_ptr, row_count, depth, span_length,
    stride_am, stride_a_plane, stride_ak, stride_bn, stride_b_plane,
    COLUMN_COUNT: tl.constexpr, PLANE_COUNT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Adds to `out` if one span covers the whole depth. Otherwise (split-K) each span overwrites its slice of `out`."""
    # Consecutive programs read the same rows of a, the larger operand, which then stay in L2.
    num_pid_n = tl.cdiv(COLUMN_COUNT, BLOCK_N)
    pid_m = tl.program_id(0) // num_pid_n
    offs_m = pid_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    pid_n = tl.program_id(0) % num_pid_n
    start_n = pid_n * BLOCK_N
    pid_k = tl.program_id(1)
    start_k = pid_k * span_length
    offs_n = start_n + tl.arange(0, BLOCK_N)
    offs_k = tl.arange(0, BLOCK_K)

    a_ptrs = a_ptr + start_k.to(tl.int64) * stride_ak + offs_m[:, None] * stride_am + offs_k[None, :] * stride_ak
    b_ptrs = b_ptr + start_k + (offs_n % COLUMN_COUNT).to(tl.int64)[None, :] * stride_bn + offs_k[:, None]
    stride_a_block = BLOCK_K * stride_ak
    span_depth = tl.minimum(span_length, depth - start_k)
    acc = compute_matmul_tile(
        a_ptrs, b_ptrs, stride_a_plane, stride_b_plane, stride_a_block, span_depth,
        PLANE_COUNT, BLOCK_M, BLOCK_N, BLOCK_K, UNROLL,
    )  # fmt: skip

    out_ptr += pid_k.to(tl.int64) * row_count * COLUMN_COUNT
    a_scales = tl.load(a_scales_ptr + offs_m, mask=offs_m < row_count, other=0).to(tl.float32)
    # The epilogue takes half the columns at a time, so that `out` and the accumulator fit the registers together.
    HALF_N: tl.constexpr = BLOCK_N // 2
    acc_by_half = tl.reshape(acc, (BLOCK_M, 2, HALF_N))
    acc_halves = tl.split(tl.permute(acc_by_half, (0, 2, 1)))
    for half in tl.static_range(2):
        offs_half = start_n + half * HALF_N + tl.arange(0, HALF_N)
        out_ptrs = out_ptr + offs_m[:, None] * COLUMN_COUNT + offs_half[None, :]
        mask = (offs_m < row_count)[:, None] & (offs_half < COLUMN_COUNT)[None, :]
        product = acc_halves[half].to(tl.float32)
        product *= tl.load(b_scales_ptr + offs_half, mask=offs_half < COLUMN_COUNT, other=0.0)[None, :]
        # The interpreter would convert `scalar & mask` to integers.
        mask_previous = tl.where(span_length >= depth, mask, False)
        previous = tl.load(out_ptrs, mask=mask_previous, other=0.0)
        tl.store(out_ptrs, previous + product * a_scales[:, None], mask=mask)


def add_matmul(out: Tensor, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> None:
    """out += (a · a_scales[:, None]) @ (b · b_scales[:, None])ᵀ, for operands of shape (rows, planes, depth).

    The rows of `a` are padded to whole tiles. If there are fewer tiles than SMs, the depth is split into spans.
    """
    row_count, column_count = out.shape
    _, plane_count, depth = a.shape
    gpu = get_gpu(out)
    tile = select_tile_config(gpu, a.dtype, plane_count, column_count)
    tile_count = ceil_div(row_count, tile.block_m) * ceil_div(column_count, tile.block_n)
    sms_per_tile = max(gpu.processors // tile_count, 1)
    span_length = pad_size(ceil_div(depth, sms_per_tile))
    span_length = min(max(span_length, _MIN_SPAN_LENGTH), _MAX_SPAN_LENGTH)
    span_count = ceil_div(depth, span_length)

    destination = out if span_count == 1 else out.new_empty(span_count, row_count, column_count)
    launch(
        _add_matmul_kernel, (tile_count, span_count),
        destination, a, b, a_scales, b_scales, row_count, depth, span_length, *a.stride(), *b.stride()[:2],
        COLUMN_COUNT=column_count, PLANE_COUNT=plane_count, **tile.to_launch_options(),
    )  # fmt: skip
    if span_count > 1:
        out += destination.sum(0)
