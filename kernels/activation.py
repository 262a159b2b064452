"""Bias, dropout and activation in one kernel, for the forward and the backward pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interfaces.euler import HASH_BITS, compute_drop_threshold
from .launch import ceil_div, launch, round_up_to_power_of_2

_HASH_MASK = tl.constexpr(2**HASH_BITS - 1)

_BLOCK_ELEMENTS = 2048  # heuristic: 16 for each thread of 4 warps
_MAX_BLOCK_N = 128  # heuristic


@triton.jit
def _mix_bits(x):
    """MurmurHash3's 32-bit finalizer, on uint32."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def compute_dropout_scale(seed_ptr, offs_m, offs_n, drop_threshold, keep_scale):
    """(rows, columns): `keep_scale` where dropout keeps the element, and 0 elsewhere."""
    GOLDEN_RATIO_HASH: tl.constexpr = 0x9E3779B9  # 2³² / φ, the multiplier of Fibonacci hashing
    row_keys = _mix_bits(offs_m.to(tl.uint32) + tl.load(seed_ptr).to(tl.uint32))
    row_keys = _mix_bits(row_keys ^ tl.load(seed_ptr + 1).to(tl.uint32))
    hashes = _mix_bits(row_keys[:, None] + offs_n.to(tl.uint32)[None, :] * GOLDEN_RATIO_HASH)
    is_kept = (hashes & _HASH_MASK).to(tl.int32) >= drop_threshold
    return tl.where(is_kept, keep_scale, 0.0)


@triton.jit
def evaluate_activation(x, ACTIVATION: tl.constexpr):
    """Returns the activation's value and derivative at x."""
    INVERSE_SQRT_2: tl.constexpr = 0.7071067811865476
    INVERSE_SQRT_2_PI: tl.constexpr = 0.3989422804014327
    MAX_TANH_SERIES_INPUT: tl.constexpr = 0.125  # below it, the first omitted term is under 2.1e-7 of the result
    if ACTIVATION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(x * INVERSE_SQRT_2)
        value = x * cdf
        derivative = cdf + x * INVERSE_SQRT_2_PI * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "relu":
        value = tl.where(x < 0, 0.0, x)
        derivative = tl.where(x > 0, 1.0, 0.0)
    elif ACTIVATION == "silu":
        sigmoid = tl.sigmoid(x)
        value = x * sigmoid
        derivative = sigmoid * (1 + x * (1 - sigmoid))
    else:
        # tanh(x) = 2 sigmoid(2x) − 1 cancels near 0, where the Taylor series replaces it.
        series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15)))
        is_small = tl.abs(x) < MAX_TANH_SERIES_INPUT
        value = tl.where(is_small, series, 2 * tl.sigmoid(2 * x) - 1)
        derivative = 1 - value * value
    return value, derivative


@triton.jit
def apply_chain_rule(grad, derivative):
    """grad · derivative. A zero derivative gives 0 even for an infinite `grad`, as in PyTorch's ReLU."""
    return tl.where(derivative == 0, 0.0, grad * derivative)


@triton.jit(do_not_specialize=["row_count", "drop_threshold"])
def _activation_kernel(
    out_ptr,  # (row_count, WIDTH)
    preactivation_ptr,  # (row_count, WIDTH)
    bias_ptr,  # (WIDTH,)
    grad_ptr,  # (row_count, WIDTH), or None in the forward pass
    seed_ptr,  # (2,)
    row_count,
    drop_threshold,
    keep_scale,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HAS_DROPOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs = offs_m[:, None] * WIDTH + offs_n[None, :]
    mask = (offs_m < row_count)[:, None] & (offs_n < WIDTH)[None, :]
    dropout_scale = compute_dropout_scale(seed_ptr, offs_m, offs_n, drop_threshold, keep_scale) if HAS_DROPOUT else 1.0

    preactivation = tl.load(preactivation_ptr + offs, mask=mask, other=0.0)
    bias = tl.load(bias_ptr + offs_n, mask=offs_n < WIDTH, other=0.0)
    x = (preactivation + bias[None, :]) * dropout_scale
    out, derivative = evaluate_activation(x, ACTIVATION)
    if grad_ptr is not None:
        grad = tl.load(grad_ptr + offs, mask=mask, other=0.0)
        out = apply_chain_rule(grad, derivative) * dropout_scale
    tl.store(out_ptr + offs, out, mask=mask)


def activate(
    pre: Tensor, bias: Tensor, seed: Tensor, dropout: float, activation: str, grad: Tensor | None = None
) -> Tensor:
    row_count, width = pre.shape
    out = torch.empty_like(pre)
    block_n = min(round_up_to_power_of_2(width), _MAX_BLOCK_N)
    block_m = _BLOCK_ELEMENTS // block_n
    grid = (ceil_div(row_count, block_m), ceil_div(width, block_n))
    drop_threshold = compute_drop_threshold(dropout)
    keep_scale = 1 / (1 - dropout)
    launch(
        _activation_kernel, grid,
        out, pre, bias, grad, seed, row_count, drop_threshold, keep_scale,
        WIDTH=width, ACTIVATION=activation, HAS_DROPOUT=dropout > 0, BLOCK_M=block_m, BLOCK_N=block_n,
    )  # fmt: skip
    return out
