"""Runs consecutive layers that are too narrow to fill a CPU's SIMD vectors in one C++ kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.eligibility import materialize_tensor
from ..backends.euler import NARROW_MLP
from ..interfaces.euler import LayerSpecs
from ..torch_internals import flatten_tensors
from .activation import apply_activation
from .autograd import differentiate_with_graph, materialize_gradients

MAX_NARROW_WIDTH = 32  # features; a heuristic, equal to two AVX-512 vectors of float32

_split_into_copies: Any = torch.split_with_sizes_copy  # its type stub wrongly returns None


def recompute_layers(specs: LayerSpecs, x: Tensor, *parameters: Tensor) -> list[Tensor]:
    """Computes the kernel's output in torch's differentiable operations."""
    weights = parameters[::2]
    biases = parameters[1::2]
    for (_, _, activation), weight, bias in zip(specs, weights, biases, strict=True):
        x = torch.addmm(bias, x, weight.T)
        if activation is not None:
            x = apply_activation(x, activation)
    return [x]


def split_gradient(grad_flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Returns the gradient of each of `parameters`, with its own storage, from that of their concatenation."""
    sizes = [parameter.numel() for parameter in parameters]
    return list(map(Tensor.view_as, _split_into_copies(grad_flat, sizes), parameters))


class _NarrowMLPFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, specs: LayerSpecs, *parameters: Tensor) -> Tensor:
        flat_parameters = flatten_tensors(parameters)
        ctx.kernels = NARROW_MLP.get_module("cpp")
        ctx.specs = specs
        ctx.save_for_backward(x, flat_parameters, *parameters)
        return ctx.kernels.forward(x, flat_parameters, specs)

    @staticmethod
    @materialize_gradients
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, flat_parameters, *parameters = ctx.saved_tensors
        if torch.is_grad_enabled():
            recompute_forward = partial(recompute_layers, ctx.specs)
            grad_x, *grad_parameters = differentiate_with_graph(recompute_forward, [x, *parameters], [grad])
            return grad_x, None, *grad_parameters
        needs_x = ctx.needs_input_grad[0]
        grad_x, grad_flat = ctx.kernels.backward(x, flat_parameters, ctx.specs, grad.contiguous(), needs_x)
        return grad_x, None, *split_gradient(grad_flat, parameters)


def run_narrow_mlp(x: Tensor, parameters: Sequence[Tensor], specs: LayerSpecs) -> Tensor:
    """`parameters` alternates each layer's weight and bias, which must match `specs` and be float32 on the CPU."""
    return _NarrowMLPFunction.apply(materialize_tensor(x).contiguous(), specs, *parameters)
