"""Helpers for the MMD's registered operators and autograd functions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..interfaces.mmd import Pairs


def check_operand_shapes(pairs: Pairs, factors: Tensor | None = None) -> None:
    """A traced graph calls an operator on new tensors, without any of the checks in inputs.py."""
    batch_size, n, d = pairs.x.shape
    m = pairs.y.shape[1]
    parameter_count = pairs.parameters.shape[1]
    parameter_shapes = [(1, parameter_count), (batch_size, parameter_count)]
    if pairs.kernel == "polynomial":
        parameter_shapes = [(batch_size, d)]
    operands: dict[str, tuple[Tensor | None, Sequence[tuple[int, ...]]]] = {
        "y": (pairs.y, [(batch_size, m, d)]),
        "x_weights": (pairs.x_weights, [(batch_size, n)]),
        "y_weights": (pairs.y_weights, [(batch_size, m)]),
        "parameters": (pairs.parameters, parameter_shapes),
        "factors": (factors, [(1, 3), (batch_size, 3)]),
    }
    for name, (tensor, allowed_shapes) in operands.items():
        if tensor is not None and tuple(tensor.shape) not in allowed_shapes:
            raise ValueError(f"x has shape {(batch_size, n, d)}, which does not fit {name}: {tuple(tensor.shape)}")
    if 0 in (batch_size, d, parameter_count):
        raise ValueError(f"x and parameters must not be empty: {(batch_size, n, d)}, {tuple(pairs.parameters.shape)}")
    if (pairs.x_weights is None) != (pairs.y_weights is None):
        raise ValueError("x_weights and y_weights must both be tensors, or both be None")


def fold_vmap_dim(size: int, tensors: Sequence[Tensor | None], dims: Sequence[int | None]) -> list[Any]:
    """Merges vmap's dimension, of this `size` and at `dims`, into the batch dimension of `tensors`."""
    stacked = [_move_to_front(tensor, dim, size) for tensor, dim in zip(tensors, dims, strict=False)]
    batch_size = max(tensor.shape[1] for tensor in stacked if tensor is not None)
    folded = []
    for tensor in stacked:
        if tensor is not None:
            tensor = tensor.expand(size, batch_size, *tensor.shape[2:]).flatten(0, 1).contiguous()
        folded.append(tensor)
    return folded


def _move_to_front(tensor: Tensor | None, dim: int | None, size: int) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def unfold_vmap_dim(size: int, outputs: Sequence[Tensor | None]) -> tuple[Any, Any]:
    """Reverses `fold_vmap_dim`. Returns what a vmap rule does: the outputs, and the index of its dimension in each."""
    unfolded = [None if tensor is None else tensor.unflatten(0, (size, len(tensor) // size)) for tensor in outputs]
    dims = [None if tensor is None else 0 for tensor in outputs]
    return tuple(unfolded), tuple(dims)


def make_independent_input(tensor: Tensor) -> Tensor:
    """For `autograd.grad` in a backward pass: an alias that requires a gradient, and that no other input depends on."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
