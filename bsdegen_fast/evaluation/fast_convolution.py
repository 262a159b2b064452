"""Convolutions of stride 1 with fewer multiplications, for inference in float32 on a CPU.

oneDNN's direct convolutions already run at the processor's peak, so only less arithmetic is faster. Each algorithm
computes a tile of outputs as A [(G w) ⊙ (B x)], in which the sum over input channels is one matmul for each product
(Lavin and Gray, 2016).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..euler.matmul import select_matmul

_TOOM_COOK_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)  # and infinity. Mixed signs and reciprocals keep the error small


class AxisAlgorithm(NamedTuple):
    """Computes a tile of a correlation along one axis. The matrices are float64."""

    input_transform: Tensor  # B: (products, tile size + kernel size − 1)
    kernel_transform: Tensor  # G: (products, kernel size)
    output_transform: Tensor  # A: (tile size, products)


def build_winograd_algorithm(tile_size: int, kernel_size: int) -> AxisAlgorithm:
    """Takes tile_size + kernel_size − 1 products, which may be at most 8."""
    product_count = tile_size + kernel_size - 1
    points = torch.tensor(_TOOM_COOK_POINTS[: product_count - 1], dtype=torch.float64)

    def build_vandermonde(coefficient_count: int) -> Tensor:
        at_points = points[:, None] ** torch.arange(coefficient_count)
        at_infinity = torch.eye(coefficient_count, dtype=torch.float64)[-1:]
        return torch.cat([at_points, at_infinity])

    interpolation = build_vandermonde(product_count).inverse()
    return AxisAlgorithm(interpolation.T, build_vandermonde(kernel_size), build_vandermonde(tile_size).T)


def build_fourier_algorithm(line_length: int, kernel_size: int) -> AxisAlgorithm:
    """A real DFT of a whole line that has kernel_size // 2 zeros at each end, with three products for a frequency.

    Unlike Winograd's algorithm, it stays accurate for a long kernel.
    """
    period = line_length + kernel_size // 2  # the zeros at the two ends overlap
    positions = torch.arange(line_length + kernel_size - 1, dtype=torch.float64)
    input_rows = []
    kernel_rows = []
    output_rows = []
    for frequency in range(period // 2 + 1):
        angles = 2 * math.pi * frequency / period * positions
        cos = angles.cos()
        sin = angles.sin()
        if 2 * frequency % period == 0:  # the coefficient is real
            input_rows.append(cos)
            kernel_rows.append(cos)
            output_rows.append(cos)
        else:  # Gauss's complex multiplication, doubled for the conjugate frequency
            input_rows += [cos, -sin, cos - sin]
            kernel_rows += [cos, sin, cos + sin]
            output_rows += [2 * (cos + sin), 2 * (sin - cos), -2 * sin]
    kernel_transform = torch.stack(kernel_rows)[:, :kernel_size]
    output_transform = torch.stack(output_rows).T[:line_length] / period
    return AxisAlgorithm(torch.stack(input_rows), kernel_transform, output_transform)


class FastConvolution(nn.Module):
    """Replaces `convolution`, which has a bias, zero padding, stride 1 and one group. The output is channels-last."""

    def __init__(
        self, convolution: nn.Conv2d, vertical: AxisAlgorithm, horizontal: AxisAlgorithm, backend: Backend
    ) -> None:
        super().__init__()
        self._backend = backend
        self._padding = tuple(map(int, convolution.padding))
        self._kernel_size = convolution.kernel_size
        self._tile_size = (len(vertical.output_transform), len(horizontal.output_transform))

        transforms = [torch.kron(a.contiguous(), b.contiguous()) for a, b in zip(vertical, horizontal, strict=True)]
        input_transform, kernel_transform, output_transform = transforms
        weight = torch.einsum("pk,oik->pio", kernel_transform, convolution.weight.detach().double().flatten(2))
        self.weight = nn.Buffer(weight.float().contiguous())
        assert convolution.bias is not None
        self.bias = nn.Buffer(convolution.bias.detach())
        self.input_transform = nn.Buffer(input_transform.float())
        self.output_transform = nn.Buffer(output_transform.float())

    def forward(self, images: Tensor) -> Tensor:
        matmul = select_matmul(self._backend, images)
        product_count, in_channels, _ = self.weight.shape
        windows = self._extract_windows(images)
        window_rows = windows.reshape(self.input_transform.shape[1], -1)

        transformed = matmul(self.input_transform, window_rows).view(product_count, -1, in_channels)
        products = matmul(transformed, self.weight).view(product_count, -1)
        tiles = matmul(self.output_transform, products).view(*self._tile_size, *windows.shape[2:5], -1)

        tiles = tiles.permute(2, 3, 0, 4, 1, 5)  # (batch, tile rows, tile height, tile columns, tile width, channels)
        output = torch.add(tiles, self.bias, out=tiles.new_empty(tiles.shape))
        output = output.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
        return output[:, :, : self._count_outputs(images, 0), : self._count_outputs(images, 1)]

    def _count_outputs(self, images: Tensor, axis: int) -> int:
        return images.shape[2 + axis] + 2 * self._padding[axis] - self._kernel_size[axis] + 1

    def _extract_windows(self, images: Tensor) -> Tensor:
        """Returns each tile's inputs: (window height, window width, batch, tile rows, tile columns, channels)."""
        pad_widths = [0, 0]  # from the last dimension, which is the channels
        for axis in (1, 0):
            partial_tile_padding = -self._count_outputs(images, axis) % self._tile_size[axis]
            pad_widths += [self._padding[axis], self._padding[axis] + partial_tile_padding]
        windows = nn.functional.pad(images.permute(0, 2, 3, 1), pad_widths)
        for axis, tile_size in enumerate(self._tile_size):
            windows = windows.unfold(1 + axis, tile_size + self._kernel_size[axis] - 1, tile_size)
        return windows.permute(4, 5, 0, 1, 2, 3)
