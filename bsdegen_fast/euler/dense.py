"""Runs a whole network of moderate width, without dropout, in one C++ kernel for each pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.eligibility import materialize_tensor
from ..backends.euler import DENSE_MLP
from ..interfaces.euler import LayerSpecs
from ..torch_internals import flatten_tensors, get_parameter_slots
from .autograd import differentiate_with_graph, materialize_gradients
from .mlp import match_block
from .modules import is_unmodified_module
from .narrow import MAX_NARROW_WIDTH, recompute_layers, split_gradient

MAX_DENSE_WIDTH = 256  # features. A weight then takes 256 kB, which is half of a Zen 3's L2 cache


class DenseNetwork(NamedTuple):
    specs: LayerSpecs
    parameters: list[Tensor]  # alternates each layer's weight and bias

    @property
    def is_narrow(self) -> bool:
        """Whether the kernel of narrow.py, which saves no activations, can also run every layer."""
        return all(max(spec[:2]) <= MAX_NARROW_WIDTH for spec in self.specs)


def _fits_kernel(weight: Tensor, bias: Tensor) -> bool:
    if weight.ndim != 2:
        return False
    out_features, in_features = weight.shape
    if bias.shape != (out_features,) or not 0 < out_features <= MAX_DENSE_WIDTH or in_features > MAX_DENSE_WIDTH:
        return False
    return weight.dtype == bias.dtype == torch.float32 and weight.is_cpu and bias.is_cpu


def match_dense_network(layers: Sequence[Any]) -> DenseNetwork | None:
    """Returns `layers` as the kernels' arguments, or None if they cannot run all of them. The last must be linear."""
    specs: list[tuple[int, int, str | None]] = []
    parameters = []
    while layers:
        if not is_unmodified_module(layers[0], nn.Linear):
            return None
        slots = get_parameter_slots(layers[0])  # a parametrized weight is not among them
        weight = slots.get("weight")
        bias = slots.get("bias")
        if weight is None or bias is None or not _fits_kernel(weight, bias):
            return None
        block = match_block(layers)
        out_features, in_features = weight.shape
        if block.dropout or (specs and in_features != specs[-1][1]):
            return None
        specs.append((in_features, out_features, block.activation))
        parameters += [weight, bias]
        layers = layers[block.layer_count :]
    if not specs or specs[-1][2] is not None:
        return None
    return DenseNetwork(tuple(specs), parameters)


class _DenseMLPFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, specs: LayerSpecs, is_grad_enabled: bool, *parameters: Tensor) -> Tensor:
        flat_parameters = flatten_tensors(parameters)
        saves = is_grad_enabled and any(ctx.needs_input_grad)
        output, saved = DENSE_MLP.get_module("cpp").forward(x, flat_parameters, specs, saves)
        ctx.specs = specs
        ctx.save_for_backward(x, saved, flat_parameters, *parameters)
        return output

    @staticmethod
    @materialize_gradients
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, saved, flat_parameters, *parameters = ctx.saved_tensors
        if torch.is_grad_enabled():
            recompute_forward = partial(recompute_layers, ctx.specs)
            grad_x, *grad_parameters = differentiate_with_graph(recompute_forward, [x, *parameters], [grad])
            return grad_x, None, None, *grad_parameters
        needs_x = ctx.needs_input_grad[0]
        kernels = DENSE_MLP.get_module("cpp")
        grad_x, grad_flat = kernels.backward(saved, flat_parameters, ctx.specs, grad.contiguous(), needs_x)
        return grad_x, None, None, *split_gradient(grad_flat, parameters)


def run_dense_network(network: DenseNetwork, x: Tensor) -> Tensor:
    """Returns the output for `x` of shape (rows, in_features), which must be float32 on the CPU."""
    x = materialize_tensor(x).contiguous()
    return _DenseMLPFunction.apply(x, network.specs, torch.is_grad_enabled(), *network.parameters)
