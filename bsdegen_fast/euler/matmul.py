"""Full-precision matmuls: the C++ kernel on a CPU, where the default BLAS can be far below peak, else torch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import Backend, resolve_backend
from ..backends.eligibility import materialize_tensor
from ..backends.euler import MATMUL
from .autograd import materialize_gradients


def select_matmul(backend: Backend, like: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns `MatmulPrimitives.matmul` for tensors such as `like`. It is not differentiable."""
    uses_cpp = resolve_backend(backend, like.device, like.dtype) == "cpp"
    return MATMUL.get_module("cpp" if uses_cpp else "torch").matmul


def _matmul_with_graph(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, backend: Backend) -> Tensor:
        matmul = select_matmul(backend, x)
        ctx.matmul = matmul
        ctx.save_for_backward(x, weight)
        if bias is None:
            return matmul(x, weight.T)
        if matmul is MATMUL.get_module("torch").matmul:  # cuBLAS adds the bias in the same launch
            output = x.new_empty(len(x), len(weight))
            return torch.addmm(bias, x, weight.T, out=output)
        return matmul(x, weight.T).add_(bias)

    @staticmethod
    @materialize_gradients
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        matmul = _matmul_with_graph if torch.is_grad_enabled() else ctx.matmul
        grad_x = matmul(grad, weight) if needs_x else None
        grad_weight = matmul(grad.T, x) if needs_weight else None
        grad_bias = grad.sum(0) if needs_bias else None
        return grad_x, grad_weight, grad_bias, None


def check_layer(x: Tensor, layer: nn.Linear) -> None:
    """Checks the shapes, dtypes and devices of `x` and `layer`, which the kernels do not validate."""
    weight = layer.weight
    bias = layer.bias
    out_features, in_features = weight.shape
    if x.ndim != 2 or x.shape[1] != in_features:
        raise ValueError(f"a layer with {in_features} inputs was given shape {tuple(x.shape)}")
    if bias is not None and bias.shape != (out_features,):
        raise ValueError(f"a layer with {out_features} outputs has a bias of shape {tuple(bias.shape)}")
    for tensor in (weight, bias):
        if tensor is not None and (tensor.dtype != x.dtype or tensor.device != x.device):
            raise ValueError(f"the network is {tensor.dtype} on {tensor.device}, its input {x.dtype} on {x.device}")


def run_linear(x: Tensor, layer: nn.Linear, backend: Backend, add_bias: bool = True) -> Tensor:
    """Returns `layer(x)` for `x` of shape (rows, in_features)."""
    check_layer(x, layer)
    x = materialize_tensor(x)
    weight = materialize_tensor(layer.weight)
    bias = layer.bias if add_bias else None
    return _LinearFunction.apply(x, weight, bias, backend)
