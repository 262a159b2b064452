"""A hidden layer: matmul, bias, dropout and activation."""

from torch import Tensor

from ...interfaces.euler import Layer, LayerGradients
from .activation import activate
from .matmul import matmul


def forward(x: Tensor, layer: Layer) -> Tensor:
    pre = matmul(x, layer.weight.T)
    return activate(pre, layer.bias, layer.seed, layer.dropout, layer.activation)


def backward(x: Tensor, layer: Layer, grad: Tensor, needs_x: bool) -> LayerGradients:
    pre = matmul(x, layer.weight.T)
    grad_pre = activate(pre, layer.bias, layer.seed, layer.dropout, layer.activation, grad)
    del pre  # before the gradients are allocated
    return LayerGradients(
        x=matmul(grad_pre, layer.weight) if needs_x else None,
        weight=matmul(grad_pre.T, x),
        bias=grad_pre.sum(0),
    )
