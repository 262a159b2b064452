"""One Euler step of X and Y together, for coefficients that are constant numbers or diagonals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.eligibility import materialize_tensor
from ..backends.euler import LINEAR_STEP
from ..backends.first_use import draw_seeded_normal
from ..interfaces.euler import Diagonals, LinearStepPrimitives, StepOperands
from .autograd import materialize_gradients
from .coefficients import Coefficient, is_zero
from .equations import Generator, LinearProcess, Process, is_linear_generator
from .grid import get_filled_vector


@dataclass(frozen=True)
class LinearStepProbe:
    d_x: int
    d_y: int
    d_w: int
    has_a: bool
    batch: int = 5
    tolerance = 1e-5

    def run(self, primitives: LinearStepPrimitives, device: torch.device) -> Sequence[Tensor]:
        x_shape = (self.batch, self.d_x)
        y_shape = (self.batch, self.d_y)
        z_shape = (self.batch, self.d_y, self.d_w)
        dw_shape = (self.batch, self.d_w)
        diagonal_shapes = [(self.d_x,), (self.d_x,), (self.d_y,), (self.d_y,), (self.d_y,)]
        tensors = draw_seeded_normal(device, x_shape, y_shape, x_shape, y_shape, z_shape, dw_shape, *diagonal_shapes)
        x, y, grad_x, grad_y, z, dw, reversion, volatility, a, b, kappa = tensors
        # float16 values are exact in TF32, which the user may have enabled for PyTorch.
        z = z.half().float()
        dw = dw.half().float()
        diagonals = Diagonals(reversion, volatility, a if self.has_a else None, b, kappa)
        h = 0.25

        results: list[Tensor | None] = list(primitives.forward(StepOperands(x, y, z, dw), diagonals, h))
        for needs_dw in (False, True):
            results += primitives.backward(z, dw, diagonals, h, grad_x, grad_y, needs_dw)
        return [result for result in results if result is not None]


class _LinearStepFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, z: Tensor, dw: Tensor, diagonals: Diagonals, h: float, backend: Backend
    ) -> tuple[Tensor, Tensor]:
        probe = LinearStepProbe(x.shape[1], y.shape[1], dw.shape[1], has_a=diagonals.a is not None)
        ctx.kernels = LINEAR_STEP.primitives(backend, x, probe)
        ctx.h = h
        ctx.save_for_backward(z, dw, *diagonals)
        x_next, y_next = ctx.kernels.forward(StepOperands(x, y, z, dw), diagonals, h)
        needs_x, _, _, needs_dw = ctx.needs_input_grad[:4]
        ctx.needs_dw = needs_dw
        if not (needs_x or needs_dw):
            ctx.mark_non_differentiable(x_next)
        return x_next, y_next

    @staticmethod
    @materialize_gradients
    def backward(ctx: Any, grad_x: Tensor, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        z, dw, *coefficients = ctx.saved_tensors
        diagonals = Diagonals(*coefficients)
        # Only PyTorch's backward pass is differentiable.
        kernels = LINEAR_STEP.get_module("torch") if torch.is_grad_enabled() else ctx.kernels
        gradients = kernels.backward(z, dw, diagonals, ctx.h, grad_x.contiguous(), grad_y.contiguous(), ctx.needs_dw)
        return *gradients, None, None, None


def _convert_to_vector(coefficient: Coefficient, like: Tensor) -> Tensor:
    if isinstance(coefficient, Tensor):
        return materialize_tensor(coefficient).to(like).contiguous()
    return get_filled_vector(coefficient, like)


def extract_diagonals(process: LinearProcess | Process, generator: Generator, x: Tensor, y: Tensor) -> Diagonals | None:
    """Returns the coefficients as vectors, or None if any is a matrix, a function or a learned tensor."""
    if type(process) is not LinearProcess or not is_linear_generator(generator):
        return None
    for coefficient in (process.reversion, process.volatility, generator.a, generator.b, generator.kappa):
        if isinstance(coefficient, Tensor) and (coefficient.ndim != 1 or coefficient.requires_grad):
            return None
    return Diagonals(
        reversion=_convert_to_vector(process.reversion, x),
        volatility=_convert_to_vector(process.volatility, x),
        a=None if is_zero(generator.a) else _convert_to_vector(generator.a, y),
        b=_convert_to_vector(generator.b, y),
        kappa=_convert_to_vector(generator.kappa, y),
    )


def run_linear_step(operands: StepOperands, diagonals: Diagonals, h: float, backend: Backend) -> tuple[Tensor, Tensor]:
    """Returns the next X and Y."""
    contiguous_operands = [operand.contiguous() for operand in operands]
    return _LinearStepFunction.apply(*contiguous_operands, diagonals, float(h), backend)
