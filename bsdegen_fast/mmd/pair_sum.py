"""Σ factors · (the weighted sums of the xx, yy and xy blocks), and its first derivatives.

The forward pass computes the gradients together with the value, so the backward pass only scales them.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..backends import Backend
from ..backends.eligibility import has_readable_storage, is_tracing
from ..interfaces.mmd import (
    NO_GRADIENTS,
    Blocks,
    MMDPrecision,
    PairOptions,
    Pairs,
    RequiredGradients,
    Sums,
    allocate_sums,
)
from ..torch_internals import is_forward_ad_active, is_functorch_active
from .hessian import INPUT_COUNT, PairSumInputs, make_gradients_differentiable
from .modes import may_require_grad
from .operators import check_operand_shapes, fold_vmap_dim, unfold_vmap_dim
from .probe import select_primitives


def compute_pair_sum(pairs: Pairs, factors: Tensor, backend: Backend) -> Tensor:
    """Returns (B,), in the accumulator dtype like `factors`, (B or 1, 3)."""
    inputs = (*pairs.tensors, factors)
    if is_forward_ad_active():
        _check_no_tangents(inputs)
    if is_functorch_active() and not is_tracing():
        needs = _get_required_gradients(pairs, is_transformed=True)
        value, *_ = _TransformedPairSumFunction.apply(*inputs, _get_options(pairs), needs, backend)
        return value

    needs = _get_required_gradients(pairs, is_transformed=False)
    if not has_readable_storage(*inputs):
        value, *_ = pair_sum_operator(
            *inputs, pairs.kernel, pairs.diagonal, list(pairs.blocks), list(needs), backend, pairs.precision
        )
        return value
    if any(needs) or (factors.requires_grad and torch.is_grad_enabled()):
        # The operator's dispatch would take as long as a small problem does.
        return _PairSumFunction.apply(*inputs, (pairs, factors, needs, backend))
    value, _ = _launch_pair_sums(pairs, factors, needs, backend)
    return value


def _check_no_tangents(inputs: Sequence[Tensor | None]) -> None:
    for tensor in inputs:
        if tensor is not None and unpack_dual(tensor).tangent is not None:
            raise NotImplementedError("The MMD has no forward-mode derivative: use torch.autograd.functional.jvp")


def _get_required_gradients(pairs: Pairs, is_transformed: bool) -> RequiredGradients:
    if not torch.is_grad_enabled():
        return NO_GRADIENTS
    if is_transformed:
        flags = [tensor is not None and may_require_grad(tensor) for tensor in pairs.tensors]
    else:
        flags = [tensor is not None and tensor.requires_grad for tensor in pairs.tensors]
    x, y, x_weights, y_weights, parameters = flags
    return RequiredGradients(x, y, x_weights or y_weights, parameters)


def _get_options(pairs: Pairs) -> PairOptions:
    return pairs.kernel, pairs.diagonal, pairs.blocks, pairs.precision


def _launch_pair_sums(pairs: Pairs, factors: Tensor, needs: RequiredGradients, backend: Backend) -> tuple[Tensor, Sums]:
    """Returns the value as `compute_pair_sum` does, and the backend's result."""
    sums = select_primitives("compute_pair_sums", pairs, backend, needs).compute_pair_sums(pairs, factors, needs)
    return torch.linalg.vecdot(sums.blocks, factors), sums


def _get_gradients(sums: Sums) -> tuple[Tensor | None, ...]:
    """Returns them in the order of `PairSumInputs`. The gradient in the factors is the blocks' sums."""
    return sums.x, sums.y, sums.x_weights, sums.y_weights, sums.bandwidths, sums.blocks


def _pack_outputs(value: Tensor, sums: Sums) -> list[Tensor]:
    """Returns the value and then the gradients, with an empty tensor for each that was not computed."""
    gradients = [value.new_empty(0) if gradient is None else gradient for gradient in _get_gradients(sums)]
    return [value, *gradients]


def _make_contiguous(inputs: Sequence[Tensor | None]) -> PairSumInputs:
    return PairSumInputs._make(None if tensor is None else tensor.contiguous() for tensor in inputs)


def _scale_saved_gradients(ctx: Any, grad_output: Tensor) -> list[Tensor | None]:
    """The backward pass of a node that saved its inputs and then their gradients."""
    saved_tensors = ctx.saved_tensors
    if torch.is_grad_enabled():
        gradients = make_gradients_differentiable(saved_tensors, ctx.options)
    else:
        gradients = saved_tensors[INPUT_COUNT:]
    results: list[Tensor | None] = []
    for gradient, is_needed in zip(gradients, ctx.needs_input_grad, strict=False):
        results.append(scale_gradient(gradient, grad_output) if is_needed else None)
    return results


def scale_gradient(gradient: Tensor, grad_output: Tensor, in_place: bool = False) -> Tensor:
    """`grad_output` is a scalar, or has one element for each problem."""
    if grad_output.dim() > 0:
        trailing_ones = [1] * (gradient.dim() - 1)
        grad_output = grad_output.to(gradient.dtype).view(-1, *trailing_ones)
    return gradient.mul_(grad_output) if in_place else gradient * grad_output


class _PairSumFunction(torch.autograd.Function):
    """The eager call, as one autograd node."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        pairs, factors, needs, backend = arguments[INPUT_COUNT]
        value, sums = _launch_pair_sums(pairs, factors, needs, backend)
        ctx.options = _get_options(pairs)
        ctx.save_for_backward(*arguments[:INPUT_COUNT], *_get_gradients(sums))
        return value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_scale_saved_gradients(ctx, grad_output), None


class _TransformedPairSumFunction(torch.autograd.Function):
    """`_PairSumFunction` in the form that torch.func needs, which is slower to call. It also returns the gradients."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        *tensors, options, needs, backend = arguments
        inputs = _make_contiguous(tensors)
        value, sums = _launch_pair_sums(inputs.create_pairs(options), inputs.factors, needs, backend)
        return tuple(_pack_outputs(value, sums))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.options = inputs[INPUT_COUNT]
        _save_inputs_and_gradients(ctx, inputs, output)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *_scale_saved_gradients(ctx, grad_output), None, None, None

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        *tensors, options, needs, backend = arguments
        folded = fold_vmap_dim(info.batch_size, tensors, dims)
        return unfold_vmap_dim(info.batch_size, _TransformedPairSumFunction.apply(*folded, options, needs, backend))


def _save_inputs_and_gradients(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    gradients = output[1:]
    ctx.mark_non_differentiable(*gradients)
    ctx.save_for_backward(*inputs[:INPUT_COUNT], *gradients)


@torch.library.custom_op("bsdegen_fast::mmd_pair_sum", mutates_args=())
def pair_sum_operator(
    x: Tensor,
    y: Tensor,
    x_weights: Tensor | None,
    y_weights: Tensor | None,
    parameters: Tensor,
    factors: Tensor,
    kernel: str,
    diagonal: bool,
    blocks: list[bool],
    needs: list[bool],
    backend: str,
    precision: str = "full",
) -> list[Tensor]:
    """The call for tracers and tensor subclasses. Returns the value and then the six gradients."""
    inputs = _make_contiguous((x, y, x_weights, y_weights, parameters, factors))
    pairs = inputs.create_pairs((kernel, diagonal, Blocks(*blocks), cast(MMDPrecision, precision)))
    check_operand_shapes(pairs, factors)
    value, sums = _launch_pair_sums(pairs, inputs.factors, RequiredGradients(*needs), cast(Backend, backend))
    return _pack_outputs(value, sums)


@pair_sum_operator.register_fake
def _allocate_outputs(x: Tensor, y: Tensor, *arguments: Any) -> list[Tensor]:
    _, _, parameters, _, kernel, _, _, needs, *_ = arguments
    pairs = Pairs(x.contiguous(), y.contiguous(), None, None, parameters, kernel)
    sums = allocate_sums(pairs, RequiredGradients(*needs))
    return _pack_outputs(sums.blocks.new_empty(x.shape[0]), sums)


def _setup_operator_context(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    kernel, diagonal, blocks, _, _, precision = inputs[INPUT_COUNT:]
    ctx.options = (kernel, diagonal, Blocks(*blocks), precision)
    _save_inputs_and_gradients(ctx, inputs, output)


def _run_operator_backward(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    return *_scale_saved_gradients(ctx, grad_outputs[0]), None, None, None, None, None, None


pair_sum_operator.register_autograd(_run_operator_backward, setup_context=_setup_operator_context)
