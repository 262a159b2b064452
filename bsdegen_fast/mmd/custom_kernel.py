"""Evaluates a user's function of r² on a tile, and defines its derivatives where two rows are equal."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.eligibility import is_tracing
from ..interfaces.mmd import get_accumulator_dtype
from .modes import require_all

_NOT_ELEMENTWISE_MESSAGE = (
    "kernel must be elementwise, but its value at one r² depends on the others, which differ from tile to tile. "
    "Compute a mean or a median beforehand, with rms_distance or median_distance"
)
_INFINITE_DERIVATIVE_MESSAGE = (
    "two rows are equal, so a second derivative needs the kernel's derivative at r² = 0, which is not finite. "
    "Remove the duplicates, or smooth a square root, as in (r2 + 1e-12).sqrt() with float64 samples"
)


def evaluate_custom_kernel(kernel: Callable[..., Tensor], squared_by_layer: list[Tensor]) -> Tensor:
    """Returns the kernel's values, in the accumulator dtype."""
    expected_shape = tuple(squared_by_layer[0].shape)
    corners = [squared.detach()[:, :1, -1:].clone() for squared in squared_by_layer]  # the kernel may overwrite r²
    values = kernel(*squared_by_layer)
    if not isinstance(values, Tensor) or values.shape != expected_shape:
        actual = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"kernel must return a tensor with a value for each r², of shape {expected_shape}, not {actual}"
        )
    values = _require_elementwise(kernel, corners, values)
    return values.to(get_accumulator_dtype(values))


def _require_elementwise(kernel: Callable[..., Tensor], corners: list[Tensor], values: Tensor) -> Tensor:
    """Returns `values` if the kernel gives the tile's top right r² the same value beside much larger ones."""
    if not values.is_floating_point() or values.numel() == 0:
        return values
    with torch.no_grad():
        probes = [torch.cat([corner, 4 * corner + 1, 4 * corner + 1], dim=2) for corner in corners]
        first_row = values.detach()[:, :1]
        difference = (kernel(*probes)[:, :, :1] - first_row[:, :, -1:]).abs()
        tolerance = torch.finfo(values.dtype).eps ** 0.5 * first_row.abs().amax(2, keepdim=True)
    return require_all(~(difference > tolerance), values, _NOT_ELEMENTWISE_MESSAGE)  # NaN passes


def mask_infinite_gradient(squared: Tensor) -> Tensor:
    """The identity. Its gradient is the subgradient 0 where a square root has an infinite derivative at r² = 0."""
    if is_tracing():
        return _FiniteGradientFunction.apply(squared)
    return _FiniteGradientFunctionWithJvp.apply(squared)


class _FiniteGradientFunction(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        is_finite = grad_output.isfinite()
        gradient = grad_output.where(is_finite, 0)
        if not torch.is_grad_enabled():
            return gradient
        return gradient + _SecondDerivativeGuard.apply(*ctx.saved_tensors, is_finite)


class _FiniteGradientFunctionWithJvp(_FiniteGradientFunction):
    """Adds the rule for forward mode, which torch.compile cannot trace."""

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent


class _SecondDerivativeGuard(torch.autograd.Function):
    """Zeros to add to a gradient. Differentiating them raises unless the kernel's derivative at r² = 0 was finite."""

    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, is_finite: Tensor) -> Tensor:
        return torch.zeros_like(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, is_finite = inputs
        ctx.save_for_backward(is_finite)
        ctx.save_for_forward(is_finite)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _SecondDerivativeGuard.jvp(ctx, grad_output, None), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        (is_finite,) = ctx.saved_tensors
        return require_all(is_finite, torch.zeros_like(tangent), _INFINITE_DERIVATIVE_MESSAGE)
