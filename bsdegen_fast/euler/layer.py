"""A hidden layer, computed by the fastest kernels of its backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import Backend, resolve_backend
from ..backends.eligibility import materialize_tensor
from ..backends.euler import LAYER, MATMUL
from ..backends.first_use import draw_seeded_normal
from ..interfaces.euler import Layer, LayerPrimitives
from .activation import ActivationFunction, activate_with_graph, build_probe_seed, draw_dropout_seed
from .autograd import differentiate_with_graph, materialize_gradients
from .matmul import check_layer, run_linear

# Heuristic size limits of the Triton kernel that fuses the matmul with the activation.
_MAX_IN_FEATURES = 64  # a deeper matmul justifies a separate kernel
_MAX_OUT_FEATURES = 1024  # every 64 outputs need a partial gradient of the size of x

_TF32_TOLERANCE = 2e-3  # TF32 has 10 mantissa bits
_MIN_TOLERANCE = 1e-5
_FLOAT32_ROUNDOFF = 2**-24


@dataclass(frozen=True)
class LayerProbe:
    in_features: int
    out_features: int
    activation: str
    dropout: float
    rows: int = 75

    @property
    def tolerance(self) -> float:
        """The error of PyTorch's own result: that of TF32 if it is enabled, else of a float32 sum over the rows."""
        if MATMUL.get_module("torch").is_tf32_allowed():
            return _TF32_TOLERANCE
        return max(_MIN_TOLERANCE, _FLOAT32_ROUNDOFF * self.rows**0.5)

    def run(self, primitives: LayerPrimitives, device: torch.device) -> Sequence[Tensor]:
        shapes = [
            (self.rows, self.in_features),
            (self.out_features, self.in_features),
            (self.out_features,),
            (self.rows, self.out_features),
        ]
        # Multiples of 1/16 give exact pre-activations, so rounding cannot change a sign that ReLU depends on.
        x, weight, bias, grad = ((8 * tensor).round() / 16 for tensor in draw_seeded_normal(device, *shapes))
        layer = Layer(weight, bias, build_probe_seed(device), self.dropout, self.activation)
        results: list[Tensor | None] = [primitives.forward(x, layer)]
        for needs_x in (True, False):
            results += primitives.backward(x, layer, grad, needs_x)
        return [result for result in results if result is not None]


class _LayerFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, dropout: float, activation: str, backend: Backend
    ) -> Tensor:
        probe = LayerProbe(x.shape[1], len(bias), activation, dropout)
        ctx.kernels = LAYER.primitives(backend, x, probe)
        ctx.dropout = dropout
        ctx.activation = activation
        seed = draw_dropout_seed(x, dropout)
        ctx.save_for_backward(x, weight, bias, seed)
        return ctx.kernels.forward(x, Layer(weight, bias, seed, dropout, activation))

    @staticmethod
    @materialize_gradients
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, seed = ctx.saved_tensors
        if torch.is_grad_enabled():

            def recompute_forward(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
                return [activate_with_graph(x @ weight.T, bias, seed, ctx.dropout, ctx.activation)]

            gradients = differentiate_with_graph(recompute_forward, [x, weight, bias], [grad])
        else:
            needs_x = ctx.needs_input_grad[0]
            layer = Layer(weight, bias, seed, ctx.dropout, ctx.activation)
            gradients = ctx.kernels.backward(x, layer, grad.contiguous(), needs_x)
        return *gradients, None, None, None


def run_hidden_layer(x: Tensor, layer: nn.Linear, dropout: float, activation: str, backend: Backend) -> Tensor:
    """Returns activation(dropout(layer(x))) for `x` of shape (rows, in_features)."""
    check_layer(x, layer)
    fits_kernel = x.numel() > 0 and x.shape[1] <= _MAX_IN_FEATURES and 0 < len(layer.bias) <= _MAX_OUT_FEATURES
    if fits_kernel and resolve_backend(backend, x.device, x.dtype) == "triton":
        operands = [materialize_tensor(tensor).contiguous() for tensor in (x, layer.weight, layer.bias)]
        return _LayerFunction.apply(*operands, dropout, activation, backend)
    pre = run_linear(x, layer, backend, add_bias=False)
    bias = materialize_tensor(layer.bias).contiguous()
    return ActivationFunction.apply(pre, bias, dropout, activation, backend)
