"""The whole path of X, which depends on neither Y nor Z."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.eligibility import is_tracing
from ..backends.euler import X_PATH
from ..backends.first_use import draw_seeded_normal
from ..interfaces.euler import XPathPrimitives
from .autograd import materialize_gradients
from .coefficients import Coefficient, apply_coefficient, is_matrix
from .compilation import specialize_number
from .equations import LinearProcess, Process
from .grid import TimeGrid, get_constant_vector


@dataclass(frozen=True)
class XPathProbe:
    width: int
    batch: int = 37
    steps: int = 11
    tolerance = 1e-5

    def run(self, primitives: XPathPrimitives, device: torch.device) -> Sequence[Tensor]:
        start_shape = (self.batch, self.width)
        shocks_shape = (self.batch, self.steps, self.width)
        decay_shape = (self.steps, self.width)
        start, shocks, decay = draw_seeded_normal(device, start_shape, shocks_shape, decay_shape)
        return [primitives.forward(start, shocks, decay.tanh())]


def _launch_kernel(start: Tensor, shocks: Tensor, decay: Tensor, backend: str) -> Tensor:
    kernels = X_PATH.primitives(cast(Backend, backend), start, XPathProbe(start.shape[1]))
    return kernels.forward(start.contiguous(), shocks.contiguous(), decay.contiguous())


def _save_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _, _, decay, backend = inputs
    needs_decay = ctx.needs_input_grad[2]
    ctx.save_for_backward(output if needs_decay else None, decay)
    ctx.backend = backend


class _XPathFunction(torch.autograd.Function):
    """xₙ₊₁ = decayₙ xₙ + shockₙ, elementwise. The gradient follows the same recurrence in reverse time."""

    @staticmethod
    def forward(ctx: Any, start: Tensor, shocks: Tensor, decay: Tensor, backend: Backend) -> Tensor:
        path = _launch_kernel(start, shocks, decay, backend)
        _save_context(ctx, (start, shocks, decay, backend), path)
        return path

    @staticmethod
    @materialize_gradients
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        path, decay = ctx.saved_tensors
        adjoint = _run_recurrence(grad[:, -1], grad[:, :-1].flip(1), decay.flip(0), ctx.backend).flip(1)
        grad_decay = None
        if path is not None:
            grad_decay = (adjoint[:, 1:] * path[:, :-1]).sum(0)
        grad_start = adjoint[:, 0]
        grad_shocks = adjoint[:, 1:]
        return grad_start, grad_shocks, grad_decay, None


_x_path_operator = torch.library.custom_op("bsdegen_fast::euler_x_path", _launch_kernel, mutates_args=())
_x_path_operator.register_autograd(_XPathFunction.backward, setup_context=_save_context)


@_x_path_operator.register_fake
def _allocate_path(start: Tensor, shocks: Tensor, decay: Tensor, backend: str) -> Tensor:
    batch, steps, width = shocks.shape
    return start.new_empty(batch, steps + 1, width)


def _run_recurrence(start: Tensor, shocks: Tensor, decay: Tensor, backend: Backend) -> Tensor:
    if is_tracing():
        return _x_path_operator(start, shocks, decay, backend)
    return _XPathFunction.apply(start, shocks, decay, backend)


def get_scalar_decay(reversion: float, grid: TimeGrid, like: Tensor) -> Tensor:
    """Returns 1 − hₙ Λ, with shape (N,)."""
    reversion = specialize_number(reversion)
    return get_constant_vector(tuple([1 - reversion * h for h in grid.lengths]), like)


def _compute_decay(reversion: Coefficient, grid: TimeGrid, x0: Tensor) -> Tensor:
    """Returns 1 − hₙ Λ, with shape (N, d_X), for a number or diagonal Λ."""
    d_x = x0.shape[1]
    if isinstance(reversion, float):
        return get_scalar_decay(reversion, grid, x0)[:, None].expand(-1, d_x)
    lengths = get_constant_vector(grid.lengths, x0)[:, None].expand(-1, d_x)
    return 1 - apply_coefficient(reversion, lengths)


def compute_x_path(
    x0: Tensor, dw: Tensor, process: LinearProcess | Process, grid: TimeGrid, backend: Backend
) -> Tensor:
    """Returns X₀ … X_N, with shape (batch, N + 1, d_X)."""
    if type(process) is LinearProcess and not is_matrix(process.reversion):
        decay = _compute_decay(process.reversion, grid, x0)
        shocks = process.compute_shocks(dw, x0.shape[1])
        return _run_recurrence(x0, shocks, decay, backend)
    x_steps = [x0]
    for t, h, increment in zip(grid.start_times, grid.lengths, dw.unbind(1), strict=True):
        x = x_steps[-1]
        if isinstance(process, Process):
            x = x.clone()  # its functions may modify x in place
        x_steps.append(process.step(t, x, increment, h))
    return torch.stack(x_steps, dim=1)
