"""The primitives of the operations on images. Tensors are contiguous and float32 unless stated otherwise."""

from typing import NamedTuple, Protocol

from torch import Tensor

TEXTURE_FILTER_COUNT = 16  # one AVX-512 vector; csrc/image_texture.cpp is compiled for this number
PANEL_COLUMNS = 16  # of a packed matrix in csrc/image_panels.h. It must divide a frozen convolution's channels
MIN_FROZEN_BATCH = 6  # the rows of the register tile in csrc/image_frozen.cpp


class Window(NamedTuple):
    """The square sliding window of a convolution or a pooling."""

    side: int
    stride: int
    padding: int

    def compute_output_size(self, input_size: tuple[int, ...]) -> tuple[int, ...]:
        return tuple((length + 2 * self.padding - self.side) // self.stride + 1 for length in input_size)


class FrozenKernel(Protocol):
    """A convolution with fixed weights, on (batch, H, W, C)."""

    def apply(self, x: Tensor) -> Tensor: ...

    def apply_adjoint(self, grad: Tensor, input_size: tuple[int, ...]) -> Tensor:
        """Returns the gradient of an x whose height and width are `input_size`."""


class StemKernel(Protocol):
    """max_pool(relu(convolution(x))) with fixed weights, on (batch, H, W, C)."""

    def apply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output, and the int32 positions of its maxima."""

    def apply_adjoint(self, grad: Tensor, positions: Tensor, input_size: tuple[int, ...]) -> Tensor:
        """Returns the gradient of an x whose height and width are `input_size`."""


class ImagePrimitives(Protocol):
    def freeze_convolution(self, weight: Tensor, bias: Tensor | None, window: Window) -> FrozenKernel:
        """`weight` is (out_channels, in_channels, side, side), as in `nn.Conv2d`."""

    def freeze_stem(self, weight: Tensor, bias: Tensor | None, window: Window, pool: Window) -> StemKernel:
        """The first three arguments are those of `freeze_convolution`."""

    def residual_forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Returns x + conv(silu(x)), for x of shape (batch, H, W, C) and `weight` (C, C, 3, 3) as in `nn.Conv2d`."""

    def residual_backward(self, x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradients of x and `weight`."""

    def compute_weight_gradient(self, x: Tensor, grad: Tensor, kernel_size: int, stride: int) -> Tensor:
        """Returns the float32 weight gradient of a convolution with padding 1.

        x and `grad` are bfloat16, of shape (batch, channels, H, W) and with any strides.
        """

    def texture_forward(self, padded_images: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
        """Applies a convolution, a ReLU and a 2 × 2 average pooling, and returns (batch, ⌈H/2⌉, ⌈W/2⌉, 16).

        `padded_images` is (batch, C, H + 2, W + 2), and `filters` is (C, 3, 3, 16).
        """

    def texture_backward(self, padded_images: Tensor, filters: Tensor, bias: Tensor, grad: Tensor) -> Tensor:
        """Returns the gradient of `padded_images`."""
