"""One Euler step of X and Y with diagonal coefficients: one kernel for the step, and one for all its gradients.

The index b runs over samples, i over the components of Y, j over those of W, and k over those of X.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interfaces.euler import Diagonals, StepGradients, StepOperands
from .launch import ceil_div, get_gpu, launch, round_up_to_power_of_2, sum_partials
from .step import MAX_Z_BLOCK_COLUMNS, MAX_Z_BLOCK_ROWS, Z_BLOCK_ELEMENTS, multiply_by_sign

_PROGRAMS_PER_SM = 3  # heuristic


@triton.jit
def _load_tile(matrix_ptr, offs_b, offs_column, batch, WIDTH: tl.constexpr):
    ptrs = matrix_ptr + offs_b[:, None] * WIDTH + offs_column[None, :]
    mask = (offs_b < batch)[:, None] & (offs_column < WIDTH)
    return tl.load(ptrs, mask=mask, other=0.0)


@triton.jit
def _store_tile(matrix_ptr, values, offs_b, offs_column, batch, WIDTH: tl.constexpr):
    ptrs = matrix_ptr + offs_b[:, None] * WIDTH + offs_column[None, :]
    mask = (offs_b < batch)[:, None] & (offs_column < WIDTH)
    tl.store(ptrs, values, mask=mask)


@triton.jit
def _load_diagonal(diagonal_ptr, offs, SIZE: tl.constexpr):
    return tl.load(diagonal_ptr + offs, mask=offs < SIZE, other=0.0)[None, :]


@triton.jit
def _locate_z_tile(offs_b, offs_i, offs_j, batch, D_Y: tl.constexpr, D_W: tl.constexpr):
    """Returns the offsets and the mask of a (BLOCK_B, BLOCK_I, BLOCK_J) tile of Z."""
    offs_z = (offs_b[:, None, None] * D_Y + offs_i[None, :, None]) * D_W + offs_j[None, None, :]
    mask = (offs_b < batch)[:, None, None] & (offs_i < D_Y)[None, :, None] & (offs_j < D_W)[None, None, :]
    return offs_z, mask


def _select_tiling(z: Tensor) -> tuple[tuple[int, int], dict[str, Any]]:
    """Returns the grid and the constexpr sizes. Components are split into spans only if the samples leave SMs idle."""
    batch, d_y, d_w = z.shape
    block_j = min(round_up_to_power_of_2(d_w), MAX_Z_BLOCK_COLUMNS)
    block_rows = min(Z_BLOCK_ELEMENTS // block_j, MAX_Z_BLOCK_ROWS)
    block_i = min(round_up_to_power_of_2(d_y), block_rows)
    block_b = block_rows // block_i
    sample_block_count = ceil_div(batch, block_b)
    target_program_count = _PROGRAMS_PER_SM * get_gpu(z).processors
    span_count = min(ceil_div(target_program_count, sample_block_count), ceil_div(d_y, block_i))
    sizes = {"D_Y": d_y, "D_W": d_w, "BLOCK_B": block_b, "BLOCK_I": block_i, "BLOCK_J": block_j}
    return (sample_block_count, span_count), sizes


@triton.jit(do_not_specialize=["batch"])
def _linear_step_forward_kernel(
    x_next_ptr, y_next_ptr, x_ptr, y_ptr, z_ptr, dw_ptr,
    reversion_ptr, volatility_ptr, a_ptr, b_ptr, kappa_ptr,  # the diagonals of Λ, Σ, A (or None), B and κ
    h, batch, D_X: tl.constexpr, D_Y: tl.constexpr, D_W: tl.constexpr,
    BLOCK_B: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_J: tl.constexpr,
):  # fmt: skip
    """A program takes a block of samples and a span: a strided subset of the blocks of components."""
    offs_b = tl.program_id(0).to(tl.int64) * BLOCK_B + tl.arange(0, BLOCK_B)
    pid_span = tl.program_id(1)

    # X − h Λ X + Σ ΔW
    for start_k in range(pid_span * BLOCK_J, D_X, tl.num_programs(1) * BLOCK_J):
        offs_k = start_k + tl.arange(0, BLOCK_J)
        x = _load_tile(x_ptr, offs_b, offs_k, batch, D_X)
        volatility = _load_diagonal(volatility_ptr, offs_k, D_X)
        shock = volatility * _load_tile(dw_ptr, offs_b, offs_k, batch, D_W)
        reversion = _load_diagonal(reversion_ptr, offs_k, D_X)
        x_next = x - h * (reversion * x) + shock
        _store_tile(x_next_ptr, x_next, offs_b, offs_k, batch, D_X)

    # Y + Z ΔW − h (A X + B Y + κ |Z|)
    for start_i in range(pid_span * BLOCK_I, D_Y, tl.num_programs(1) * BLOCK_I):
        offs_i = start_i + tl.arange(0, BLOCK_I)
        noise = tl.zeros((BLOCK_B, BLOCK_I), tl.float32)
        magnitude = tl.zeros((BLOCK_B, BLOCK_I), tl.float32)
        for start_j in range(0, D_W, BLOCK_J):
            offs_j = start_j + tl.arange(0, BLOCK_J)
            offs_z, mask_z = _locate_z_tile(offs_b, offs_i, offs_j, batch, D_Y, D_W)
            z = tl.load(z_ptr + offs_z, mask=mask_z, other=0.0)
            dw = _load_tile(dw_ptr, offs_b, offs_j, batch, D_W)
            noise += tl.sum(z * dw[:, None, :], axis=2)
            magnitude += tl.sum(tl.abs(z), axis=2)
        y = _load_tile(y_ptr, offs_b, offs_i, batch, D_Y)
        generator = _load_diagonal(b_ptr, offs_i, D_Y) * y
        generator += _load_diagonal(kappa_ptr, offs_i, D_Y) * magnitude
        if a_ptr is not None:
            a = _load_diagonal(a_ptr, offs_i, D_Y)
            generator += a * _load_tile(x_ptr, offs_b, offs_i, batch, D_X)
        y_next = y + noise - h * generator
        _store_tile(y_next_ptr, y_next, offs_b, offs_i, batch, D_Y)


def forward(operands: StepOperands, diagonals: Diagonals, h: float) -> tuple[Tensor, Tensor]:
    batch, d_x = operands.x.shape
    grid, sizes = _select_tiling(operands.z)
    x_next = torch.empty_like(operands.x)
    y_next = torch.empty_like(operands.y)
    launch(_linear_step_forward_kernel, grid, x_next, y_next, *operands, *diagonals, h, batch, D_X=d_x, **sizes)
    return x_next, y_next


@triton.jit(do_not_specialize=["batch"])
def _linear_step_backward_kernel(
    grad_x_ptr, grad_y_ptr, grad_z_ptr,
    dw_partials_ptr,  # (span_count, batch, D_W), or None
    grad_x_next_ptr, grad_y_next_ptr, z_ptr, dw_ptr,
    reversion_ptr, volatility_ptr, a_ptr, b_ptr, kappa_ptr,
    h, batch, D_X: tl.constexpr, D_Y: tl.constexpr, D_W: tl.constexpr,
    BLOCK_B: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_J: tl.constexpr,
):  # fmt: skip
    offs_b = tl.program_id(0).to(tl.int64) * BLOCK_B + tl.arange(0, BLOCK_B)
    pid_span = tl.program_id(1)

    for start_k in range(pid_span * BLOCK_J, D_X, tl.num_programs(1) * BLOCK_J):
        offs_k = start_k + tl.arange(0, BLOCK_J)
        grad_x = _load_tile(grad_x_next_ptr, offs_b, offs_k, batch, D_X)
        reversion = _load_diagonal(reversion_ptr, offs_k, D_X)
        grad_x -= h * (reversion * grad_x)
        if a_ptr is not None:
            a = _load_diagonal(a_ptr, offs_k, D_Y)
            grad_x -= h * (a * _load_tile(grad_y_next_ptr, offs_b, offs_k, batch, D_Y))
        _store_tile(grad_x_ptr, grad_x, offs_b, offs_k, batch, D_X)

    for start_j in range(0, D_W, BLOCK_J):
        offs_j = start_j + tl.arange(0, BLOCK_J)
        dw = _load_tile(dw_ptr, offs_b, offs_j, batch, D_W)[:, None, :]
        grad_dw = tl.zeros((BLOCK_B, BLOCK_J), tl.float32)
        for start_i in range(pid_span * BLOCK_I, D_Y, tl.num_programs(1) * BLOCK_I):
            offs_i = start_i + tl.arange(0, BLOCK_I)
            grad_y_next = _load_tile(grad_y_next_ptr, offs_b, offs_i, batch, D_Y)
            if start_j == 0:
                b = _load_diagonal(b_ptr, offs_i, D_Y)
                grad_y = grad_y_next - h * (b * grad_y_next)
                _store_tile(grad_y_ptr, grad_y, offs_b, offs_i, batch, D_Y)
            offs_z, mask_z = _locate_z_tile(offs_b, offs_i, offs_j, batch, D_Y, D_W)
            z = tl.load(z_ptr + offs_z, mask=mask_z, other=0.0)
            grad_magnitude = (-h * (_load_diagonal(kappa_ptr, offs_i, D_Y) * grad_y_next))[:, :, None]
            grad_z_ptrs = grad_z_ptr + offs_z
            grad_z = grad_y_next[:, :, None] * dw + multiply_by_sign(grad_magnitude, z)
            tl.store(grad_z_ptrs, grad_z, mask=mask_z)
            if dw_partials_ptr is not None:
                grad_dw += tl.sum(grad_y_next[:, :, None] * z, axis=1)
        if dw_partials_ptr is not None:
            if pid_span == 0:  # only one span adds the contribution of Σ ΔW
                volatility = _load_diagonal(volatility_ptr, offs_j, D_X)
                grad_dw += volatility * _load_tile(grad_x_next_ptr, offs_b, offs_j, batch, D_X)
            span_ptr = dw_partials_ptr + pid_span.to(tl.int64) * batch * D_W
            _store_tile(span_ptr, grad_dw, offs_b, offs_j, batch, D_W)


def backward(
    z: Tensor, dw: Tensor, diagonals: Diagonals, h: float, grad_x: Tensor, grad_y: Tensor, needs_dw: bool
) -> StepGradients:
    batch, d_x = grad_x.shape
    grid, sizes = _select_tiling(z)
    _, span_count = grid
    input_grads = (torch.empty_like(grad_x), torch.empty_like(grad_y), torch.empty_like(z))
    dw_partials = dw.new_empty(span_count, *dw.shape) if needs_dw else None
    launch(
        _linear_step_backward_kernel, grid,
        *input_grads, dw_partials, grad_x, grad_y, z, dw, *diagonals, h, batch, D_X=d_x, **sizes,
    )  # fmt: skip
    grad_dw = None if dw_partials is None else sum_partials(dw_partials)
    return StepGradients(*input_grads, grad_dw)
