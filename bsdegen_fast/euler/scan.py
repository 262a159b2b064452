"""Y_N for a generator that is a formula, as one autograd node whose backward pass has no loop over the steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.eligibility import has_readable_storage
from ..torch_internals import is_forward_ad_active
from .equations import Generator
from .formula import Recurrence, freeze_formula, trace_formula
from .grid import get_constant_vector
from .step import advance_y_over_steps, contract_z

# Of X or Z at one step. On a Zen 3, a scan was faster at 10,240. At 51,200 it was not, as a loop stays in cache.
_MAX_STEP_ELEMENTS = 2**15


def _list_y_steps(
    recurrence: Recurrence, lengths: Sequence[float], y: Tensor, noise: Tensor, terms: Sequence[Tensor]
) -> list[Tensor]:
    """Returns Y₀ … Y_N. `noise` and `terms` have shape (N · batch, d_Y)."""
    tensors_by_step = [rows.reshape(-1, *y.shape).unbind() for rows in (noise, *terms)]
    y_steps = [y]
    for h, step_noise, *step_terms in zip(lengths, *tensors_by_step, strict=True):
        y = torch.add(y + step_noise, recurrence.evaluate(y, step_terms), alpha=-h)
        y_steps.append(y)
    return y_steps


def _compute_partial_derivatives(
    recurrence: Recurrence, operands: Sequence[Tensor], needs_gradient: Sequence[bool]
) -> list[Tensor | None]:
    """Returns the elementwise derivative of f by each of `operands`, which are Y and the terms, or None for zero."""
    create_graph = torch.is_grad_enabled()
    inputs = []
    for operand, is_needed in zip(operands, needs_gradient, strict=True):
        if create_graph and operand.requires_grad:
            inputs.append(operand.view_as(operand))  # autograd stops here, although Y was computed from the terms
        else:
            inputs.append(operand.detach().requires_grad_(is_needed))
    with torch.enable_grad():
        f_sum = recurrence.evaluate(inputs[0], inputs[1:]).sum()
    if not f_sum.requires_grad:
        return [None] * len(inputs)
    variables = [tensor for tensor in inputs if tensor.requires_grad]
    derivatives = iter(torch.autograd.grad(f_sum, variables, create_graph=create_graph, allow_unused=True))
    return [next(derivatives) if tensor.requires_grad else None for tensor in inputs]


class _ScanFunction(torch.autograd.Function):
    """Yₙ₊₁ = Yₙ + noiseₙ − hₙ f(Yₙ, termsₙ). The gradient of Yₙ is that of Yₙ₊₁ times 1 − hₙ ∂f/∂Y."""

    @staticmethod
    def forward(
        ctx: Any, recurrence: Recurrence, lengths: tuple[float, ...], y0: Tensor, noise: Tensor, *terms: Tensor
    ) -> Tensor:
        with torch.inference_mode():  # which shortens each dispatch
            *y_steps, y_final = _list_y_steps(recurrence, lengths, y0, noise, terms)
        ctx.recurrence = recurrence
        ctx.lengths = lengths
        ctx.save_for_backward(torch.cat(y_steps), y0, noise, *terms)
        return y_final.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y_rows, y0, noise, *terms = ctx.saved_tensors
        if torch.is_grad_enabled():
            y_rows = torch.cat(_list_y_steps(ctx.recurrence, ctx.lengths, y0, noise, terms)[:-1])
        needs_gradient = (True, *ctx.needs_input_grad[4:])
        y_slope, *term_slopes = _compute_partial_derivatives(ctx.recurrence, [y_rows, *terms], needs_gradient)
        if y_slope is None:
            y_slope = torch.zeros_like(y_rows)

        lengths = get_constant_vector(ctx.lengths, y0).view(-1, 1, 1)
        factors = 1 - lengths * y_slope.reshape(-1, *y0.shape)
        grad_path = torch.cat([grad[None], factors.flip(0)]).cumprod(0).flip(0)
        grad_steps = grad_path[1:]
        grad_f = (-lengths * grad_steps).reshape(noise.shape)
        grad_terms = [None if slope is None else grad_f * slope for slope in term_slopes]
        return None, None, grad_path[0], grad_steps.reshape(noise.shape), *grad_terms


def freeze_scannable_generator(generator: Generator, y: Tensor, d_x: int, d_w: int) -> Generator | None:
    """Returns `freeze_formula(generator)` if a scan suits these sizes, else None."""
    step_elements = max(len(y) * d_x, y.numel() * d_w)
    if step_elements > _MAX_STEP_ELEMENTS or is_forward_ad_active():
        return None
    return freeze_formula(generator)


def compute_last_y(
    y: Tensor,
    x: Tensor,
    z: Tensor,
    dw: Tensor,
    times: Sequence[float],
    lengths: Sequence[float],
    generator: Generator,
    backend: Backend,
) -> Tensor:
    """Returns the last result of `advance_y_over_steps`, by a scan if `generator` is a formula."""
    formula = freeze_scannable_generator(generator, y, x.shape[1], dw.shape[1]) if len(times) > 1 else None
    if formula is not None and has_readable_storage(y, z):
        try:
            recurrence, terms = trace_formula(formula, times, x, y, z)
        except Exception:  # the trace has had no side effect, and the loop raises any error that is the user's
            pass
        else:
            noise, _ = contract_z(z, dw, False, backend)
            return _ScanFunction.apply(recurrence, tuple(lengths), y, noise, *terms)
    return advance_y_over_steps(y, x, z, dw, times, lengths, generator, backend)[-1]
