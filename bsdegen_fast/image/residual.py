"""A convolutional residual block, with a fused kernel for training on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..backends.eligibility import can_run_residual_kernel, materialize_tensor
from ..backends.image import IMAGE
from ..euler.modules import is_unmodified_module
from .convolution import Convolution


def _compute_unfused_residual(x: Tensor, weight: Tensor) -> Tensor:
    """The block without its bias, in torch's differentiable operations. x is (batch, H, W, C)."""
    activated = nn.functional.silu(x).movedim(3, 1)
    return x + nn.functional.conv2d(activated, weight, padding=1).movedim(1, 3)


class _ResidualFunction(torch.autograd.Function):
    """`Residual` on (batch, H, W, C) by Winograd's algorithm, which needs fewer multiplications."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return IMAGE.get_module("cpp").residual_forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, weight = ctx.saved_tensors
        grad = materialize_tensor(grad).contiguous()
        if torch.is_grad_enabled():  # the kernel has no second derivative
            compute_vjp = torch.func.vjp(_compute_unfused_residual, x, weight)[1]
            grad_x, grad_weight = compute_vjp(grad)
        else:
            grad_x, grad_weight = IMAGE.get_module("cpp").residual_backward(x, weight, grad)
        grad_bias = grad.flatten(0, 2).sum(0)
        return grad_x, grad_weight, grad_bias


def _is_fusable_convolution(layer: nn.Module) -> bool:
    """Whether `layer`, which a user may have changed, is the convolution that the fused kernel computes."""
    if not is_unmodified_module(layer, Convolution) or not layer.has_supported_geometry():
        return False
    return layer.kernel_size == (3, 3) and layer.stride == (1, 1)


class Residual(nn.Module):
    """x + conv(silu(x)), with a 3 × 3 convolution."""

    backend: Backend = "auto"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolution = Convolution(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        layer = self.convolution
        # Winograd's algorithm has a larger rounding error, so only training uses it.
        if self.training and _is_fusable_convolution(layer) and can_run_residual_kernel(self.backend, x, layer.weight):
            channels_last = x.movedim(1, 3).contiguous()
            return _ResidualFunction.apply(channels_last, layer.weight, layer.bias).movedim(3, 1)
        return x + layer(nn.functional.silu(x))
