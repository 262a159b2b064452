"""Σₙ cₙ Zₙ ΔWₙ and Σₙ wₙ |Zₙ| for a linear head Zₙ = W hₙ + bias, without storing Z."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.euler import HEAD, list_head_entry_points
from ..backends.first_use import draw_seeded_normal
from ..interfaces.euler import HeadPrimitives
from .autograd import differentiate_with_graph, materialize_gradients
from .compilation import cache_constants, is_compiling_graph, materialize_operand, resolve_constant_backend
from .matmul import select_matmul
from .precision import Precision

_PROBE_TOLERANCES = {"full": 1e-4, "half": 3e-3, "int8": 3e-2}  # for the rounding of both factors of a gradient
_RANDOM_RANGE = 2**62  # so large that the remainder modulo a stratum's length has a negligible bias


@dataclass(frozen=True)
class HeadProbe:
    d_y: int
    d_w: int
    width: int
    precision: Precision
    batch: int = 131
    steps: int = 3

    @property
    def tolerance(self) -> float:
        return _PROBE_TOLERANCES[self.precision]

    def run(self, primitives: HeadPrimitives, device: torch.device) -> Sequence[Tensor]:
        hidden, row_weights, weight, bias, grad = draw_seeded_normal(
            device,
            (self.batch, self.steps, self.width),
            (self.batch, self.steps),
            (self.d_y, self.d_w, self.width),
            (self.d_y, self.d_w),
            (self.batch, self.d_y),
        )
        # With entries in {−1, 0, 1} and half-integer biases, rounding cannot flip a sign of Z at any precision.
        hidden = hidden.round().clamp(-1, 1)
        weight = weight.round().clamp(-1, 1)
        bias = bias.round() + 0.5
        # Small integers keep PyTorch's result exact even if the user has enabled TF32.
        row_weights = (4 * row_weights).round().abs()
        grad = (4 * grad).round()
        arguments = (hidden, row_weights, weight, bias, self.precision)

        total, signs = primitives.forward(*arguments, True)
        # The gradients start at 1, to check that `backward` accumulates.
        grad_hidden = torch.ones_like(hidden)
        grad_weight = torch.ones_like(weight)
        grad_bias = torch.ones_like(bias)
        primitives.backward(*arguments, signs, grad, grad_hidden, grad_weight, grad_bias)
        grad_hidden_only = torch.ones_like(hidden)
        primitives.backward(*arguments, signs, grad, grad_hidden_only, None, None)
        total_without_signs, _ = primitives.forward(*arguments, False)
        return total, total_without_signs, grad_hidden, grad_weight, grad_bias, grad_hidden_only


def _select_kernels(hidden: Tensor, weight: Tensor, precision: str, backend: str) -> HeadPrimitives:
    d_y, d_w, width = weight.shape
    probe = HeadProbe(d_y, d_w, width, cast(Precision, precision))
    return HEAD.primitives(cast(Backend, backend), hidden, probe, list_head_entry_points(precision))


def _select_rows(tensor: Tensor, row_indices: Tensor | None, batch: int) -> Tensor:
    """Selects k rows per sample from (batch, N, features), or all N if `row_indices` is None."""
    if row_indices is None:
        return tensor
    return tensor.flatten(0, 1)[row_indices].view(batch, -1, tensor.shape[2])


def _recompute_forward(
    row_weights: Tensor | None,
    row_indices: Tensor | None,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    increments: Tensor,
) -> list[Tensor]:
    """Computes the outputs of `_HeadFunction` in torch's differentiable operations, from a stored Z."""
    z = torch.einsum("bnk,ijk->bnij", hidden, weight) + bias
    noise = torch.einsum("bnij,bnj->bi", z, increments)
    if row_weights is None:
        return [noise]
    magnitudes = _select_rows(z.abs().sum(3), row_indices, len(hidden))
    magnitude = (magnitudes * row_weights[:, :, None]).sum(1)
    return [noise, magnitude]


class _HeadFunction(torch.autograd.Function):
    """Computes both sums, so that their gradients accumulate in one buffer of the size of `hidden`."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # (batch, N, width)
        weight: Tensor,  # (d_Y, d_W, width)
        bias: Tensor,  # (d_Y, d_W)
        increments: Tensor,  # (batch, N, d_W): cₙ ΔWₙ
        row_weights: Tensor | None,  # (batch, k): wₙ, or None to skip |Z|
        row_indices: Tensor | None,  # (batch · k,): the rows of `hidden` that are weighted, or None for all
        precision: Precision,
        backend: Backend,
        keep_signs: bool,
    ) -> tuple[Tensor, Tensor | None]:
        matmul = select_matmul(backend, hidden)
        moments = matmul(increments.mT, hidden).flatten(1)  # Σₙ cₙ ΔWₙ ⊗ hₙ
        increment_sums = increments.sum(1)
        noise = matmul(moments, weight.flatten(1).T)
        noise.add_(matmul(increment_sums, bias.T))

        selected_hidden = None
        magnitude = None
        signs = None
        if row_weights is not None:
            selected_hidden = _select_rows(hidden, row_indices, hidden.shape[0])
            ctx.kernels = _select_kernels(hidden, weight, precision, backend)
            magnitude, signs = ctx.kernels.forward(selected_hidden, row_weights, weight, bias, precision, keep_signs)

        ctx.matmul = matmul
        ctx.precision = precision
        ctx.save_for_backward(
            hidden, weight, bias, increments, row_weights, row_indices, moments, increment_sums, selected_hidden, signs
        )
        return noise, magnitude

    @staticmethod
    @materialize_gradients
    def backward(ctx: Any, grad_noise: Tensor, grad_magnitude: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, increments, row_weights, row_indices, *intermediates = ctx.saved_tensors
        moments, increment_sums, selected_hidden, signs = intermediates
        if torch.is_grad_enabled():
            recompute_forward = partial(_recompute_forward, row_weights, row_indices)
            inputs = [hidden, weight, bias, increments]
            gradients = differentiate_with_graph(recompute_forward, inputs, [grad_noise, grad_magnitude])
            return *gradients, None, None, None, None, None

        needs_hidden, needs_weight, needs_bias, needs_increments = ctx.needs_input_grad[:4]
        needs_parameters = needs_weight or needs_bias
        matmul = ctx.matmul
        grad_hidden = None
        grad_weight = None
        grad_bias = None
        grad_increments = None

        # The gradients through Σₙ cₙ Zₙ ΔWₙ.
        if needs_hidden or needs_increments:
            grad_moments = matmul(grad_noise, weight.flatten(1)).view(len(hidden), *weight.shape[1:])
        if needs_hidden:
            grad_hidden = matmul(increments, grad_moments)
        if needs_increments:
            grad_increments = matmul(hidden, grad_moments.mT)
            grad_increments.add_(matmul(grad_noise, bias)[:, None])
        if needs_parameters:
            grad_weight = matmul(grad_noise.T, moments).view_as(weight)
            grad_bias = matmul(grad_noise.T, increment_sums)

        # The kernel adds the gradients through Σₙ wₙ |Zₙ|.
        if row_weights is not None and (needs_hidden or needs_parameters):
            arguments = (selected_hidden, row_weights, weight, bias, ctx.precision, signs, grad_magnitude.contiguous())
            if row_indices is None or grad_hidden is None:
                ctx.kernels.backward(*arguments, grad_hidden, grad_weight, grad_bias)
            else:
                grad_selected = torch.zeros_like(selected_hidden)
                ctx.kernels.backward(*arguments, grad_selected, grad_weight, grad_bias)
                # The indices are unique, so the result is deterministic.
                grad_hidden.flatten(0, 1).index_add_(0, row_indices, grad_selected.flatten(0, 1))
        return grad_hidden, grad_weight, grad_bias, grad_increments, None, None, None, None, None


@torch.library.custom_op("bsdegen_fast::euler_head", mutates_args=())
def _magnitude_operator(
    hidden: Tensor, row_weights: Tensor, weight: Tensor, bias: Tensor, precision: str, backend: str, keep_signs: bool
) -> tuple[Tensor, Tensor]:
    """`HeadPrimitives.forward`, for torch.compile. `backend` is resolved."""
    kernels = _select_kernels(hidden, weight, precision, backend)
    hidden, row_weights, weight, bias = map(Tensor.contiguous, (hidden, row_weights, weight, bias))
    magnitude, signs = kernels.forward(hidden, row_weights, weight, bias, precision, keep_signs)
    if signs is None:  # none were requested, or PyTorch's backend ran, perhaps in place of Triton
        signs = _allocate_signs(hidden, bias, backend, keep_signs)
    return magnitude.contiguous(), signs


def _allocate_signs(hidden: Tensor, bias: Tensor, backend: str, keep_signs: bool) -> Tensor:
    if not keep_signs:
        return hidden.new_empty(0, dtype=torch.uint8)
    batch, steps, _ = hidden.shape
    d_y, d_w = bias.shape
    shape = HEAD.get_module(cast(Backend, backend)).get_sign_shape(batch * steps, d_y, d_w)
    return hidden.new_empty(shape, dtype=torch.uint8)


@_magnitude_operator.register_fake
def _allocate_magnitude(
    hidden: Tensor, row_weights: Tensor, weight: Tensor, bias: Tensor, precision: str, backend: str, keep_signs: bool
) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape[0], bias.shape[0]), _allocate_signs(hidden, bias, backend, keep_signs)


@torch.library.custom_op("bsdegen_fast::euler_head_backward", mutates_args=())
def _magnitude_backward_operator(
    hidden: Tensor,
    row_weights: Tensor,
    weight: Tensor,
    bias: Tensor,
    signs: Tensor,
    grad: Tensor,
    precision: str,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `hidden`, `weight` and `bias`."""
    kernels = _select_kernels(hidden, weight, precision, backend)
    hidden, row_weights, weight, bias = map(Tensor.contiguous, (hidden, row_weights, weight, bias))
    gradients = (torch.zeros_like(hidden), torch.zeros_like(weight), torch.zeros_like(bias))
    kernels.backward(hidden, row_weights, weight, bias, precision, signs, grad.contiguous(), *gradients)
    return gradients


@_magnitude_backward_operator.register_fake
def _allocate_gradients(hidden: Tensor, _: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (hidden, weight, bias))


def _setup_operator_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *operands, precision, backend, _ = inputs
    _, signs = output
    ctx.save_for_backward(*operands, signs)
    ctx.options = (precision, backend)


def _run_operator_backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_hidden, grad_weight, grad_bias = _magnitude_backward_operator(*ctx.saved_tensors, grad, *ctx.options)
    return grad_hidden, None, grad_weight, grad_bias, None, None, None


_magnitude_operator.register_autograd(_run_operator_backward, setup_context=_setup_operator_context)


def _trace_sums(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    increments: Tensor,
    row_weights: Tensor | None,
    row_indices: Tensor | None,
    precision: Precision,
    backend: Backend,
    keep_signs: bool,
) -> tuple[Tensor, Tensor | None]:
    """`_HeadFunction` for torch.compile, which differentiates the matmuls of the noise by itself."""
    moments = (increments.mT @ hidden).flatten(1)
    noise = moments @ weight.flatten(1).T + increments.sum(1) @ bias.T
    if row_weights is None:
        return noise, None
    selected_hidden = _select_rows(hidden, row_indices, hidden.shape[0])
    backend = resolve_constant_backend(backend, hidden.device, hidden.dtype, list_head_entry_points(precision))
    magnitude, _ = _magnitude_operator(selected_hidden, row_weights, weight, bias, precision, backend, keep_signs)
    return noise, magnitude


@cache_constants
def _compute_strata(steps: int, stratum_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Partitions the steps into `stratum_count` ranges, and returns their starts and lengths."""
    boundaries = torch.arange(stratum_count + 1, device=device) * steps // stratum_count
    return boundaries[:-1], boundaries.diff()


def _sample_steps(step_weights: Tensor, batch: int, stratum_count: int) -> tuple[Tensor, Tensor]:
    """Draws one step per stratum for each sample, and returns the unbiased weights and the flat row indices."""
    steps = len(step_weights)
    device = step_weights.device
    starts, lengths = _compute_strata(steps, stratum_count, device)
    offsets = torch.randint(_RANDOM_RANGE, (batch, stratum_count), device=device) % lengths
    step_indices = starts + offsets
    row_weights = step_weights[step_indices] * lengths
    first_rows = torch.arange(batch, device=device) * steps
    row_indices = (step_indices + first_rows[:, None]).flatten()
    return row_weights, row_indices


def compute_head_sums(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    precision: Precision,
    drift_samples: int | None,
    backend: Backend,
    increments: Tensor,
    step_weights: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Returns Σₙ Zₙ incrementsₙ and, unless `step_weights` is None, Σₙ step_weightsₙ |Zₙ|."""
    batch, steps, width = hidden.shape
    d_w = increments.shape[2]
    hidden = hidden.contiguous()
    weight = materialize_operand(weight).contiguous().view(-1, d_w, width)
    bias = weight.new_zeros(weight.shape[:2]) if bias is None else materialize_operand(bias).contiguous().view(-1, d_w)

    row_weights = None
    row_indices = None
    if step_weights is not None:
        if drift_samples is not None and drift_samples < steps:
            row_weights, row_indices = _sample_steps(step_weights, batch, drift_samples)
        else:
            row_weights = step_weights.repeat(batch, 1)

    keep_signs = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad or bias.requires_grad)
    compute_sums = _trace_sums if is_compiling_graph() else _HeadFunction.apply
    return compute_sums(hidden, weight, bias, increments, row_weights, row_indices, precision, backend, keep_signs)
