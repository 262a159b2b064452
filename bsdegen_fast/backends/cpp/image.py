"""The operations on images for which torch's CPU kernels are slow; see csrc/image_*.cpp and interfaces/image.py."""

from functools import cached_property

import torch
from torch import Tensor

from ...interfaces.image import PANEL_COLUMNS, TEXTURE_FILTER_COUNT, Window
from .binding import c_function, require_shape
from .buffers import empty
from .matmul import matmul

# The filter transform of Winograd's F(4 × 4, 3 × 3), for the points 0, 1, −1, 2, −2 and ∞.
_G = torch.tensor(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
    dtype=torch.float32,
    device="cpu",
)
_FILTER_TRANSFORM = torch.kron(_G, _G)  # (36, 9): w ↦ G w Gᵀ
_POINT_COUNT = len(_FILTER_TRANSFORM)
_MAX_RESIDUAL_PARTITIONS = 8  # each has its own copy of the weight gradient; set by hand
_MIN_WINOGRAD_SIDE = 3  # a 2 × 2 image has 16 taps outside the padding, and a Winograd tile has 36 products


def _transform_weight(weight: Tensor, channels: int) -> Tensor:
    """Returns G w Gᵀ, of shape (36, input channels · output channels)."""
    require_shape(weight, (channels, channels, 3, 3))
    return matmul(_FILTER_TRANSFORM, weight.permute(2, 3, 1, 0).reshape(9, -1))


def residual_forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    require_shape(bias, x.shape[3:])
    out = empty(*x.shape)
    transformed_weight = _transform_weight(weight, x.shape[3])
    kernel = c_function("image", "residual", "FFFFF iiii")
    kernel(out, x, transformed_weight, bias, None, *x.shape)
    return out


def residual_backward(x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    require_shape(grad, x.shape)
    channels = x.shape[3]

    grad_x = empty(*x.shape)
    adjoint_weight = _transform_weight(weight.transpose(0, 1).flip(2, 3), channels)
    input_kernel = c_function("image", "residual", "FFFFF iiii")
    input_kernel(grad_x, grad, adjoint_weight, None, x, *x.shape)

    partition_count = min(torch.get_num_threads(), _MAX_RESIDUAL_PARTITIONS)
    partial_grads = empty(partition_count * _POINT_COUNT, channels**2)
    weight_kernel = c_function("image", "residual_weight_gradient", "FFF iiiii")
    weight_kernel(partial_grads, x, grad, partition_count, *x.shape)
    # One product sums the partitions and applies the adjoint of the filter transform.
    grad_weight = matmul(_FILTER_TRANSFORM.T.repeat(1, partition_count), partial_grads)
    return grad_x, grad_weight.view(3, 3, channels, channels).permute(3, 2, 0, 1)


def _pack_panels(matrices: Tensor) -> Tensor:
    """Rearranges (..., depth, columns) to (..., columns / PANEL_COLUMNS, depth, PANEL_COLUMNS)."""
    return matrices.unflatten(-1, (-1, PANEL_COLUMNS)).transpose(-3, -2).contiguous()


def _pack_taps(weight: Tensor) -> Tensor:
    """Packs a convolution's weight as one matrix of depth (side, side, in_channels)."""
    return _pack_panels(weight.permute(2, 3, 1, 0).flatten(0, 2))


def _resolve_bias(weight: Tensor, bias: Tensor | None) -> Tensor:
    return weight.new_zeros(len(weight)) if bias is None else bias.contiguous()


class _FrozenDirection:
    """A frozen convolution or its adjoint. `weight` has the output channel first. It is packed at its first use."""

    def __init__(self, weight: Tensor, bias: Tensor | None, window: Window, is_adjoint: bool) -> None:
        self.weight = weight
        self.bias = _resolve_bias(weight, bias)
        self.window = window
        self.is_adjoint = is_adjoint

    @cached_property
    def _direct_weight(self) -> Tensor:
        return _pack_taps(self.weight)

    @cached_property
    def _winograd_weight(self) -> Tensor:
        channels = len(self.weight)
        weight = self.weight.flip(2, 3) if self.is_adjoint else self.weight
        return _pack_panels(_transform_weight(weight, channels).unflatten(1, (channels, channels)))

    def convolve(self, x: Tensor, output_size: tuple[int, ...]) -> Tensor:
        out_channels, in_channels = self.weight.shape[:2]
        require_shape(x, (*x.shape[:3], in_channels))
        out = empty(len(x), *output_size, out_channels)
        has_winograd_geometry = out_channels == in_channels and self.window == Window(side=3, stride=1, padding=1)
        if has_winograd_geometry and min(output_size) >= _MIN_WINOGRAD_SIDE:
            kernel = c_function("image", "frozen_winograd", "FFFF iiii")
            kernel(out, x, self._winograd_weight, self.bias, *x.shape)
            return out
        kernel = c_function("image", "frozen_direct", "FFFF iiii iii iiii")
        kernel(out, x, self._direct_weight, self.bias, *x.shape, *out.shape[1:], *self.window, self.is_adjoint)
        return out


class _FrozenKernel:
    def __init__(self, weight: Tensor, bias: Tensor | None, window: Window) -> None:
        self._forward = _FrozenDirection(weight, bias, window, is_adjoint=False)
        self._adjoint = _FrozenDirection(weight.transpose(0, 1), None, window, is_adjoint=True)

    def apply(self, x: Tensor) -> Tensor:
        return self._forward.convolve(x, self._forward.window.compute_output_size(x.shape[1:3]))

    def apply_adjoint(self, grad: Tensor, input_size: tuple[int, ...]) -> Tensor:
        return self._adjoint.convolve(grad, input_size)


def freeze_convolution(weight: Tensor, bias: Tensor | None, window: Window) -> _FrozenKernel:
    return _FrozenKernel(weight, bias, window)


class _StemKernel:
    def __init__(self, weight: Tensor, bias: Tensor | None, window: Window, pool: Window) -> None:
        self._out_channels, self._in_channels = weight.shape[:2]
        self._packed_weight = _pack_taps(weight)
        self._channels_last_weight = weight.movedim(1, 3).contiguous()
        self._bias = _resolve_bias(weight, bias)
        self._window = window
        self._pool = pool

    def _describe_windows(self, input_size: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...]]:
        """Returns the two `Window` structs of csrc/image_stem.cpp, and the output's height and width."""
        convolved_size = self._window.compute_output_size(input_size)
        output_size = self._pool.compute_output_size(convolved_size)
        if min(*convolved_size, *output_size) < 1:
            raise ValueError(f"images of size {tuple(input_size)} are smaller than {self._window} and {self._pool}")
        return torch.tensor([*self._window, *convolved_size, *self._pool, *output_size], device="cpu"), output_size

    def apply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        require_shape(x, (*x.shape[:3], self._in_channels))
        windows, output_size = self._describe_windows(x.shape[1:3])
        out = empty(len(x), *output_size, self._out_channels)
        positions = torch.empty_like(out, dtype=torch.int32)
        kernel = c_function("image", "stem_forward", "FIFFF iiii i L")
        kernel(out, positions, x, self._packed_weight, self._bias, *x.shape, self._out_channels, windows)
        return out, positions

    def apply_adjoint(self, grad: Tensor, positions: Tensor, input_size: tuple[int, ...]) -> Tensor:
        require_shape(grad, positions.shape)
        windows, _ = self._describe_windows(input_size)
        grad_x = empty(len(grad), *input_size, self._in_channels)
        kernel = c_function("image", "stem_backward", "FFIF iiii i L")
        kernel(grad_x, grad, positions, self._channels_last_weight, *grad_x.shape, self._out_channels, windows)
        return grad_x


def freeze_stem(weight: Tensor, bias: Tensor | None, window: Window, pool: Window) -> _StemKernel:
    return _StemKernel(weight, bias, window, pool)


def compute_weight_gradient(x: Tensor, grad: Tensor, kernel_size: int, stride: int) -> Tensor:
    x = x.movedim(1, 3).contiguous()
    grad = grad.movedim(1, 3).contiguous()
    batch_size, height, width, in_channels = x.shape
    out_channels = grad.shape[3]
    output_size = Window(kernel_size, stride, padding=1).compute_output_size((height, width))
    require_shape(grad, (batch_size, *output_size, out_channels))

    pair_count = (batch_size + 1) // 2  # the kernel processes two images at a time
    partition_count = min(torch.get_num_threads(), pair_count)
    partial_grads = empty(partition_count, out_channels, kernel_size, kernel_size, in_channels)
    kernel = c_function("image", "convolution_weight_gradient", "FHH iiiii iii")
    kernel(partial_grads, x, grad, partition_count, *x.shape, out_channels, kernel_size, stride)
    return partial_grads.sum(0).movedim(3, 1)


def texture_forward(padded_images: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    batch_size, channels, padded_height, padded_width = padded_images.shape
    require_shape(filters, (channels, 3, 3, TEXTURE_FILTER_COUNT))
    height = padded_height - 2
    width = padded_width - 2
    means = padded_images.new_zeros(batch_size, (height + 1) // 2, (width + 1) // 2, TEXTURE_FILTER_COUNT)
    kernel = c_function("image", "texture_forward", "FFFF iiii")
    kernel(means, padded_images, filters, bias, batch_size, channels, height, width)
    return means


def texture_backward(padded_images: Tensor, filters: Tensor, bias: Tensor, grad: Tensor) -> Tensor:
    batch_size, channels, padded_height, padded_width = padded_images.shape
    grad_images = empty(*padded_images.shape)
    kernel = c_function("image", "texture_backward", "FFFFF iiii")
    kernel(grad_images, grad, padded_images, filters, bias, batch_size, channels, padded_height - 2, padded_width - 2)
    return grad_images
