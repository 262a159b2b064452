"""Helpers shared by the fused autograd functions."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..backends.eligibility import materialize_tensor


def materialize_gradients(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a backward pass so that kernels can read the storage of its incoming gradients."""

    @wraps(backward)
    def run_backward(ctx: Any, *grads: Tensor | None) -> Any:
        materialized_grads = [None if grad is None else materialize_tensor(grad) for grad in grads]
        return backward(ctx, *materialized_grads)

    return run_backward


def refuse_double_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
    """As `materialize_gradients`, but also raises under `create_graph=True`, which `once_differentiable` accepts."""

    @wraps(backward)
    def run_backward(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError('This fused operation has no second derivative. For one, use backend="torch".')
        return backward(ctx, *grads)

    return materialize_gradients(run_backward)


def differentiate_with_graph(
    recompute_forward: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    """Runs a backward pass under `create_graph=True`, and returns a gradient or None for each of `inputs`.

    Args:
        recompute_forward: maps `inputs` to the outputs, in torch's differentiable operations.
        inputs: the forward pass's input tensors.
        grads: the gradient of each output.
    """
    # Autograd stops at these views, even if one input was computed from another.
    views = [tensor.view_as(tensor) for tensor in inputs]
    differentiable_views = [view for view in views if view.requires_grad]
    with torch.autocast(inputs[0].device.type, enabled=False):
        outputs = recompute_forward(*views)
        indices = [index for index, output in enumerate(outputs) if output.requires_grad]
        differentiable_outputs = [outputs[index] for index in indices]
        output_grads = [grads[index] for index in indices]
        gradients = torch.autograd.grad(differentiable_outputs, differentiable_views, output_grads, create_graph=True)
    remaining_gradients = iter(gradients)
    return [next(remaining_gradients) if view.requires_grad else None for view in views]
