"""Z ΔW and |Z| from a stored Z, and the gradient of Z. The kernels view Z as a matrix of shape (batch · d_Y, d_W)."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, launch, round_up_to_power_of_2

# Heuristic limits on a program's block of Z.
Z_BLOCK_ELEMENTS = 2048  # 16 for each thread of 4 warps
MAX_Z_BLOCK_ROWS = 512
MAX_Z_BLOCK_COLUMNS = 128


@triton.jit
def multiply_by_sign(values, z):
    """values · sign(z), with sign(0) = 0."""
    return tl.where(z > 0, values, tl.where(z < 0, -values, 0.0))


@triton.jit
def _load_z_and_dw(
    z_ptr, dw_ptr, offs_m, start_j, row_count, D_Y: tl.constexpr, D_W: tl.constexpr, BLOCK_J: tl.constexpr
):
    """Returns a block of Z, the ΔW of each of its elements, and the block's offsets and mask."""
    offs_j = start_j + tl.arange(0, BLOCK_J)
    offs_z = offs_m[:, None] * D_W + offs_j[None, :]
    mask = (offs_m < row_count)[:, None] & (offs_j < D_W)[None, :]
    offs_sample = offs_m // D_Y
    dw = tl.load(dw_ptr + offs_sample[:, None] * D_W + offs_j[None, :], mask=mask, other=0.0)
    z = tl.load(z_ptr + offs_z, mask=mask, other=0.0)
    return z, dw, offs_z, mask


def _launch_over_z_rows(kernel: Any, z: Tensor, *tensors: Tensor) -> None:
    batch, d_y, d_w = z.shape
    row_count = batch * d_y
    block_j = min(round_up_to_power_of_2(d_w), MAX_Z_BLOCK_COLUMNS)
    block_m = min(Z_BLOCK_ELEMENTS // block_j, MAX_Z_BLOCK_ROWS)
    grid = (ceil_div(row_count, block_m),)
    launch(kernel, grid, z, *tensors, row_count, D_Y=d_y, D_W=d_w, BLOCK_M=block_m, BLOCK_J=block_j)


@triton.jit(do_not_specialize=["row_count"])
def _step_forward_kernel(
    z_ptr,  # (row_count, D_W)
    dw_ptr,  # (batch, D_W)
    noise_ptr,  # (row_count,)
    magnitude_ptr,  # (row_count,)
    row_count,
    D_Y: tl.constexpr,
    D_W: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_J: tl.constexpr,
):
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    noise = tl.zeros((BLOCK_M,), tl.float32)
    magnitude = tl.zeros((BLOCK_M,), tl.float32)
    for start_j in range(0, D_W, BLOCK_J):
        z, dw, _, _ = _load_z_and_dw(z_ptr, dw_ptr, offs_m, start_j, row_count, D_Y, D_W, BLOCK_J)
        noise += tl.sum(z * dw, axis=1)
        magnitude += tl.sum(tl.abs(z), axis=1)
    tl.store(noise_ptr + offs_m, noise, mask=offs_m < row_count)
    tl.store(magnitude_ptr + offs_m, magnitude, mask=offs_m < row_count)


def forward(z: Tensor, dw: Tensor) -> tuple[Tensor, Tensor]:
    noise = z.new_empty(z.shape[:2])
    magnitude = z.new_empty(z.shape[:2])
    _launch_over_z_rows(_step_forward_kernel, z, dw, noise, magnitude)
    return noise, magnitude


@triton.jit(do_not_specialize=["row_count"])
def _step_backward_kernel(
    z_ptr,  # (row_count, D_W)
    dw_ptr,  # (batch, D_W)
    grad_noise_ptr,  # (row_count,)
    grad_magnitude_ptr,  # (row_count,)
    grad_z_ptr,  # (row_count, D_W)
    row_count,
    D_Y: tl.constexpr,
    D_W: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_J: tl.constexpr,
):
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    grad_noise = tl.load(grad_noise_ptr + offs_m, mask=offs_m < row_count, other=0.0)[:, None]
    grad_magnitude = tl.load(grad_magnitude_ptr + offs_m, mask=offs_m < row_count, other=0.0)[:, None]
    for start_j in range(0, D_W, BLOCK_J):
        z, dw, offs_z, mask = _load_z_and_dw(z_ptr, dw_ptr, offs_m, start_j, row_count, D_Y, D_W, BLOCK_J)
        grad_z_ptrs = grad_z_ptr + offs_z
        grad_z = grad_noise * dw + multiply_by_sign(grad_magnitude, z)
        tl.store(grad_z_ptrs, grad_z, mask=mask)


def backward(z: Tensor, dw: Tensor, grad_noise: Tensor, grad_magnitude: Tensor) -> Tensor:
    grad_z = torch.empty_like(z)
    _launch_over_z_rows(_step_backward_kernel, z, dw, grad_noise, grad_magnitude, grad_z)
    return grad_z
