"""torch's convolutions, with a C++ kernel for the weight gradient in bfloat16 on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..backends import Backend
from ..backends.eligibility import can_run_convolution_kernel, materialize_tensor
from ..backends.image import IMAGE
from ..torch_internals import has_storage, is_functorch_active


class _Bfloat16ConvolutionFunction(torch.autograd.Function):
    """A convolution with padding 1 on a bfloat16 input, with float32 parameters."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: int, transposed: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        ctx.transposed = transposed
        # stride, padding, dilation, transposed, output_padding, groups
        ctx.geometry = ([stride, stride], [1, 1], [1, 1], transposed, [0, 0], 1)
        return torch.convolution(x, weight.bfloat16(), bias.bfloat16(), *ctx.geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_grad_x, needs_grad_weight = ctx.needs_input_grad[:2]
        grad = materialize_tensor(grad)
        # The kernel supports neither a second derivative nor a batch of gradients.
        is_supported = not torch.is_grad_enabled() and has_storage(grad) and not is_functorch_active()
        uses_kernel = needs_grad_weight and is_supported

        output_mask = [needs_grad_x, needs_grad_weight and not uses_kernel, False]
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
            grad, x, weight.bfloat16(), None, *ctx.geometry, output_mask
        )
        if uses_kernel:
            # A transposed convolution is the adjoint of a convolution from its output to its input.
            images = grad if ctx.transposed else x
            output_grad = x if ctx.transposed else grad
            primitives = IMAGE.get_module("cpp")
            grad_weight = primitives.compute_weight_gradient(images, output_grad, weight.shape[2], ctx.stride)
        grad_bias = grad.sum((0, 2, 3))
        return grad_x, grad_weight, grad_bias, None, None


class ConvolutionBase(nn.Module):
    """A mixin for `nn.Conv2d` and `nn.ConvTranspose2d` that uses the C++ kernel under bfloat16 autocast."""

    backend: Backend = "auto"

    # torch's class sets these.
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    kernel_size: tuple[int, ...]
    padding: str | tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int
    transposed: bool

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not self._can_use_kernel(input):
            return super().forward(input, *args, **kwargs)
        x = input.bfloat16()
        return _Bfloat16ConvolutionFunction.apply(x, self.weight, self.bias, self.stride[0], self.transposed)

    def has_supported_geometry(self) -> bool:
        """Whether the C++ kernels support this layer's attributes, which a user may have changed."""
        if self.bias is None or self.groups != 1 or self.padding_mode != "zeros":
            return False
        if self.padding != (1, 1) or self.dilation != (1, 1) or self.output_padding != (0, 0):
            return False
        return len(set(self.kernel_size)) == 1 and len(set(self.stride)) == 1

    def _can_use_kernel(self, x: Tensor) -> bool:
        if not torch.is_autocast_enabled("cpu") or torch.get_autocast_dtype("cpu") != torch.bfloat16:
            return False
        if is_parametrized(self):  # each access to the weight would run the parametrization again
            return False
        return can_run_convolution_kernel(self.backend, x, self.weight) and self.has_supported_geometry()


class Convolution(ConvolutionBase, nn.Conv2d):
    """A 3 × 3 convolution with zero padding."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        nn.Conv2d.__init__(self, in_channels, out_channels, kernel_size=3, stride=stride, padding=1)


class Upsample(ConvolutionBase, nn.ConvTranspose2d):
    """A transposed convolution that doubles the height and the width."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        nn.ConvTranspose2d.__init__(self, in_channels, out_channels, kernel_size=4, stride=2, padding=1)
