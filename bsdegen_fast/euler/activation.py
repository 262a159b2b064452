"""A hidden layer's bias, dropout and activation, in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.euler import ACTIVATION
from ..backends.first_use import draw_seeded_normal
from ..interfaces.euler import ActivationPrimitives
from .autograd import differentiate_with_graph, materialize_gradients

_SEED_RANGE = 2**31  # the non-negative values of an int32


def build_probe_seed(device: torch.device) -> Tensor:
    """Returns an arbitrary, fixed dropout seed."""
    return torch.arange(7, 9, dtype=torch.int32, device=device)


@dataclass(frozen=True)
class ActivationProbe:
    width: int
    activation: str
    dropout: float
    rows: int = 301
    tolerance = 1e-5

    def run(self, primitives: ActivationPrimitives, device: torch.device) -> Sequence[Tensor]:
        shape = (self.rows, self.width)
        pre, grad, bias = draw_seeded_normal(device, shape, shape, (self.width,))
        seed = build_probe_seed(device)
        output = primitives.activate(pre, bias, seed, self.dropout, self.activation)
        grad_pre = primitives.activate(pre, bias, seed, self.dropout, self.activation, grad)
        return output, grad_pre


def draw_dropout_seed(like: Tensor, dropout: float) -> Tensor:
    """Returns two int32 on the device of `like`. Without dropout they have no effect, and stay uninitialized."""
    seed = like.new_empty(2, dtype=torch.int32)
    return seed.random_() if dropout else seed


def apply_activation(x: Tensor, activation: str) -> Tensor:
    return getattr(torch.nn.functional, activation)(x)


def activate_with_graph(pre: Tensor, bias: Tensor, seed: Tensor, dropout: float, activation: str) -> Tensor:
    """Computes the kernels' result, with the same dropout mask, in torch's differentiable operations."""
    primitives = ACTIVATION.get_module("torch")
    dropout_scales = primitives.activate(torch.ones_like(pre), torch.zeros_like(bias), seed, dropout, "relu")
    return apply_activation((pre + bias) * dropout_scales, activation)


class ActivationFunction(torch.autograd.Function):
    """activation(dropout(pre + bias)). The mask is a hash of (seed, row, column), so it is never stored."""

    @staticmethod
    def forward(ctx: Any, pre: Tensor, bias: Tensor, dropout: float, activation: str, backend: Backend) -> Tensor:
        probe = ActivationProbe(pre.shape[1], activation, dropout)
        primitives = ACTIVATION.primitives(backend, pre, probe)
        seed = draw_dropout_seed(pre, dropout)
        ctx.save_for_backward(pre, bias, seed)
        ctx.kernels = primitives
        ctx.dropout = dropout
        ctx.activation = activation
        return primitives.activate(pre, bias, seed, dropout, activation)

    @staticmethod
    @materialize_gradients
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pre, bias, seed = ctx.saved_tensors
        if torch.is_grad_enabled():

            def recompute_forward(pre: Tensor, bias: Tensor) -> list[Tensor]:
                return [activate_with_graph(pre, bias, seed, ctx.dropout, ctx.activation)]

            gradients = differentiate_with_graph(recompute_forward, [pre, bias], [grad])
            return *gradients, None, None, None
        needs_bias = ctx.needs_input_grad[1]
        grad_pre = ctx.kernels.activate(pre, bias, seed, ctx.dropout, ctx.activation, grad.contiguous())
        grad_bias = grad_pre.sum(0) if needs_bias else None
        return grad_pre, grad_bias, None, None, None


@torch.library.custom_op("bsdegen_fast::euler_activate", mutates_args=())
def _activation_operator(
    pre: Tensor, bias: Tensor, seed: Tensor, dropout: float, activation: str, backend: str, grad: Tensor | None
) -> Tensor:
    """`ActivationPrimitives.activate`, for torch.compile."""
    primitives = ACTIVATION.primitives(cast(Backend, backend), pre, ActivationProbe(pre.shape[1], activation, dropout))
    if grad is not None:
        grad = grad.contiguous()
    return primitives.activate(pre.contiguous(), bias.contiguous(), seed, dropout, activation, grad)


@_activation_operator.register_fake
def _allocate_output(pre: Tensor, *_: Any) -> Tensor:
    return pre.new_empty(pre.shape)


def _setup_operator_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    pre, bias, seed, dropout, activation, backend, _ = inputs
    ctx.save_for_backward(pre, bias, seed)
    ctx.options = (dropout, activation, backend)


def _run_operator_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_pre = _activation_operator(*ctx.saved_tensors, *ctx.options, grad)
    return grad_pre, grad_pre.sum(0), None, None, None, None, None


_activation_operator.register_autograd(_run_operator_backward, setup_context=_setup_operator_context)


def activate_in_compiled_graph(pre: Tensor, bias: Tensor, dropout: float, activation: str, backend: Backend) -> Tensor:
    """`ActivationFunction` for torch.compile. The graph draws the seed, so each call has a new mask."""
    seed = torch.randint(_SEED_RANGE, (2,), dtype=torch.int32, device=pre.device)
    return _activation_operator(pre, bias, seed, dropout, activation, backend, None)
