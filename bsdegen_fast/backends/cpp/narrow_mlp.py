"""Consecutive narrow layers in one kernel; see csrc/euler_narrow_mlp.cpp."""

from functools import lru_cache

import torch
from torch import Tensor

from ...interfaces.euler import LayerSpecs
from .binding import c_function, require_shape
from .buffers import empty

ACTIVATIONS = (None, "gelu", "relu", "silu", "tanh")  # the kernel identifies an activation by its index here
_MULTIPLICATIONS_PER_THREAD = 2**19  # a heuristic for the work that justifies one more thread


@lru_cache(maxsize=256)
def _encode_specs(specs: LayerSpecs) -> Tensor:
    rows = [(in_features, out_features, ACTIVATIONS.index(name)) for in_features, out_features, name in specs]
    return torch.tensor(rows, device="cpu")


def _count_partitions(row_count: int, parameter_count: int) -> int:
    """Returns the number of row ranges that run in parallel."""
    useful_threads = row_count * parameter_count // _MULTIPLICATIONS_PER_THREAD + 1
    return min(torch.get_num_threads(), useful_threads)


def _launch_kernel(
    output: Tensor | None,
    partial_gradients: Tensor | None,
    x: Tensor,
    grad: Tensor | None,
    parameters: Tensor,
    specs: LayerSpecs,
    partition_count: int,
) -> None:
    """Runs the forward pass if `grad` is None, and otherwise the backward pass, whose `output` is x's gradient."""
    row_count = x.shape[0]
    in_features, _, _ = specs[0]
    require_shape(x, (row_count, in_features))
    sizes = (len(specs), parameters.numel(), row_count, partition_count)
    kernel = c_function("euler", "narrow_mlp", "FFFFFL iiii")
    kernel(output, partial_gradients, x, grad, parameters, _encode_specs(specs), *sizes)


def forward(x: Tensor, parameters: Tensor, specs: LayerSpecs) -> Tensor:
    row_count = x.shape[0]
    _, out_features, _ = specs[-1]
    output = empty(row_count, out_features)
    partition_count = _count_partitions(row_count, parameters.numel())
    _launch_kernel(output, None, x, None, parameters, specs, partition_count)
    return output


def backward(
    x: Tensor, parameters: Tensor, specs: LayerSpecs, grad: Tensor, needs_x: bool
) -> tuple[Tensor | None, Tensor]:
    row_count = x.shape[0]
    _, out_features, _ = specs[-1]
    require_shape(grad, (row_count, out_features))
    grad_x = empty(*x.shape) if needs_x else None
    partition_count = _count_partitions(row_count, parameters.numel())
    partial_gradients = empty(partition_count, parameters.numel())
    _launch_kernel(grad_x, partial_gradients, x, grad, parameters, specs, partition_count)
    return grad_x, partial_gradients.sum(0)
