"""Convolutional networks for images of any size. All run at half resolution and below, in channels-last format.

The attribute names of submodules are keys of stored state dicts.
"""

import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from ..image.convolution import Convolution, Upsample
from ..image.residual import Residual

NoiseMode = Literal["additive", "modulated"]

# The architecture, chosen by hand. These values determine the shapes of stored weights.
_MAX_COARSEST_SIDE = 8
_MIN_LEVEL_WIDTH = 16
_DENSE_EXPANSION = 4  # the hidden size of a dense block, as a multiple of `channels`
_NOISE_CHANNELS = 4

# Factors on the initial weights of the decoder's noise layers, chosen by hand.
_COARSE_NOISE_INIT_SCALE = 0.3
_FINE_NOISE_INIT_SCALE = 1.0

# A network sees each 2 × 2 block of pixels as one position, with four times the channels.
_BLOCK_SIDE = 2
PIXELS_PER_BLOCK = _BLOCK_SIDE**2

_MIN_BFLOAT16_CUDA_CAPABILITY = (8, 0)  # Ampere, the first with bfloat16 tensor cores


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Returns whether `device` has bfloat16 instructions that torch uses."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= _MIN_BFLOAT16_CUDA_CAPABILITY
    if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def clamp_pixels(pixels: Tensor, minimum: float = -1, maximum: float = 1) -> Tensor:
    """Clamps pixels to their range. An infinite value becomes NaN, so that an overflow cannot pass as a valid pixel."""
    return pixels.clamp(minimum, maximum) + 0 * pixels.detach()


def build_residual_blocks(channels: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(Residual(channels) for _ in range(count)))


def build_downsample(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.SiLU(), Convolution(in_channels, out_channels, stride=2))


def build_upsample(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.SiLU(), Upsample(in_channels, out_channels))


def _build_dense_block(in_features: int, out_features: int, channels: int, min_hidden_size: int) -> nn.Sequential:
    hidden_size = max(_DENSE_EXPANSION * channels, min_hidden_size)
    return nn.Sequential(nn.Linear(in_features, hidden_size), nn.SiLU(), nn.Linear(hidden_size, out_features))


def _apply_per_position(layer: Callable[[Tensor], Tensor], rows: Tensor, grid_size: list[int]) -> Tensor:
    """Maps (batch, H·W·in_channels) to (batch, out_channels, H, W), by applying `layer` at each position."""
    positions = rows.unflatten(1, (*grid_size, -1))
    return layer(positions).permute(0, 3, 1, 2)


class Pyramid(nn.Module):
    """The base class of the networks: resolution levels, each half the size of the last, down to a side of at most 8.

    The coarsest level has a width of 2·channels, and each finer one half of that, down to 16. Images are padded to fit.
    """

    trains_in_bfloat16 = False

    def __init__(self, image_size: tuple[int, ...], channels: int) -> None:
        super().__init__()
        self.image_size = image_size
        halving_count = ((max(image_size) - 1) // _MAX_COARSEST_SIDE).bit_length()
        level_count = max(halving_count, 1)
        min_width = min(channels, _MIN_LEVEL_WIDTH)
        coarse_to_fine_widths = [max(2 * channels // 2**level, min_width) for level in range(level_count)]
        self.widths = coarse_to_fine_widths[::-1]  # from the finest level to the coarsest
        self.coarsest_size = [math.ceil(side / 2**level_count) for side in image_size]
        self.finest_size = [side * 2 ** (level_count - 1) for side in self.coarsest_size]

    def count_level_values(self) -> int:
        """Returns the number of activations of one image, summed over one tensor at each level."""
        finest_area = math.prod(self.finest_size)
        return sum(width * (finest_area // 4**level) for level, width in enumerate(self.widths))

    def create_autocast(self, device: torch.device) -> torch.autocast:
        """Returns a context that enables bfloat16 in training, if it is allowed and the device has it."""
        enabled = self.trains_in_bfloat16 and self.training and has_bfloat16(device)
        return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)  # CUDA graphs forbid the cache

    def pack_pixels(self, images: Tensor) -> Tensor:
        """Pads (batch, C, H, W), and rearranges it to blocks, (batch, 4C, *finest_size)."""
        height, width = self.image_size
        bottom_padding = _BLOCK_SIDE * self.finest_size[0] - height
        right_padding = _BLOCK_SIDE * self.finest_size[1] - width
        padded = nn.functional.pad(images, (0, right_padding, 0, bottom_padding))
        return nn.functional.pixel_unshuffle(padded, _BLOCK_SIDE).contiguous(memory_format=torch.channels_last)

    def unpack_pixels(self, blocks: Tensor) -> Tensor:
        """Inverts `pack_pixels`."""
        height, width = self.image_size
        return nn.functional.pixel_shuffle(blocks, _BLOCK_SIDE)[..., :height, :width]


class VectorToGrid(nn.Module):
    """Maps vectors, (batch, in_features), to activations at the coarsest level of `pyramid`."""

    def __init__(self, in_features: int, pyramid: Pyramid, channels: int, min_hidden_size: int = 0) -> None:
        super().__init__()
        self.grid_size = pyramid.coarsest_size
        self.dense = _build_dense_block(in_features, channels * math.prod(self.grid_size), channels, min_hidden_size)
        self.widen = nn.Linear(channels, pyramid.widths[-1])

    def forward(self, vectors: Tensor) -> Tensor:
        return _apply_per_position(self.widen, self.dense(vectors), self.grid_size)


class ImageEncoder(Pyramid):
    """Maps images, (batch, *shape), to vectors, (batch, out_features)."""

    def __init__(self, shape: tuple[int, ...], out_features: int, channels: int, min_hidden_size: int = 0) -> None:
        super().__init__(shape[1:], channels)
        self.levels = nn.Sequential(Convolution(PIXELS_PER_BLOCK * shape[0], self.widths[0]))
        for fine_width, coarse_width in pairwise(self.widths):
            self.levels.append(build_downsample(fine_width, coarse_width))
        self.levels.append(Residual(self.widths[-1]))
        self.levels.append(nn.SiLU())
        self.narrow = nn.Linear(self.widths[-1], channels)
        grid_features = channels * math.prod(self.coarsest_size)
        self.dense = _build_dense_block(grid_features, out_features, channels, min_hidden_size)

    def forward(self, images: Tensor) -> Tensor:
        with self.create_autocast(images.device):
            hidden = self.levels(self.pack_pixels(images))
            hidden = self.narrow(hidden.permute(0, 2, 3, 1))
            return self.dense(hidden.flatten(1)).to(images.dtype)


class _NoiseInjection(nn.Linear):
    """Injects a learned linear mixture of noise channels at each position of a level."""

    def __init__(self, grid_size: list[int], channels: int, init_scale: float, mode: NoiseMode) -> None:
        super().__init__(_NOISE_CHANNELS, channels, bias=False)
        self.grid_size = grid_size
        self.noise_size = _NOISE_CHANNELS * math.prod(grid_size)
        self.mode = mode
        self.weight.detach().mul_(init_scale)

    def inject_noise(self, hidden: Tensor, noise: Tensor) -> Tensor:
        mixture = _apply_per_position(self, noise, self.grid_size)
        if self.mode == "modulated":  # multiplicative noise can be strong in a texture and absent from the background
            return hidden * (mixture + 1)
        return hidden + mixture


class ImageDecoder(Pyramid):
    """Maps vectors, (batch, in_features), to images, (batch, *shape). With a `noise_mode`, noise supplies details."""

    def __init__(
        self,
        in_features: int,
        shape: tuple[int, ...],
        channels: int,
        depth: int = 1,
        noise_mode: NoiseMode | None = None,
        min_hidden_size: int = 0,
    ) -> None:
        super().__init__(shape[1:], channels)
        finest_width = self.widths[0]
        self.entry = VectorToGrid(in_features, self, channels, min_hidden_size)
        self.levels = nn.Sequential()
        for coarse_width, fine_width in pairwise(reversed(self.widths)):
            self.levels.append(build_residual_blocks(coarse_width, depth))
            self.levels.append(build_upsample(coarse_width, fine_width))
        self.last = nn.Sequential(build_residual_blocks(finest_width, depth), nn.SiLU())
        self.head = Convolution(finest_width, PIXELS_PER_BLOCK * shape[0])
        if noise_mode is not None:
            coarsest_width = self.widths[-1]
            self.coarse_grain = _NoiseInjection(
                self.coarsest_size, coarsest_width, _COARSE_NOISE_INIT_SCALE, noise_mode
            )
            self.fine_grain = _NoiseInjection(self.finest_size, finest_width, _FINE_NOISE_INIT_SCALE, noise_mode)

    @property
    def noise_size(self) -> int:
        return self.coarse_grain.noise_size + self.fine_grain.noise_size

    def forward(self, vectors: Tensor, noise: Tensor | None = None) -> Tensor:
        """`noise` is N(0, 1) noise of shape (batch, noise_size)."""
        with self.create_autocast(vectors.device):
            hidden = self.entry(vectors)
            hidden = self.levels(hidden) if noise is None else self._run_levels_with_noise(hidden, noise)
            blocks = self.head(self.last(hidden))
            return self.unpack_pixels(blocks).to(vectors.dtype)

    def _run_levels_with_noise(self, hidden: Tensor, noise: Tensor) -> Tensor:
        coarse_noise, fine_noise = noise.split([self.coarse_grain.noise_size, self.fine_grain.noise_size], dim=1)
        hidden = self.coarse_grain.inject_noise(hidden, coarse_noise)
        hidden = self.levels(hidden)
        return self.fine_grain.inject_noise(hidden, fine_noise)


class UNet(Pyramid):
    """Maps vectors, (batch, in_features), to images with `out_channels`, through an input image of shape `shape`.

    With `starts_with_image` the leading values of a vector are that image. Otherwise a linear layer computes it. The
    whole vector also enters at the coarsest level, which passes the time and the class to every position.
    """

    def __init__(
        self, in_features: int, shape: tuple[int, ...], out_channels: int, channels: int, starts_with_image: bool
    ) -> None:
        super().__init__(shape[1:], channels)
        self.shape = shape
        self.image_features = math.prod(shape)
        self.lift = None if starts_with_image else nn.Linear(in_features, self.image_features)
        self.entry = VectorToGrid(in_features, self, channels)
        self.stem = Convolution(PIXELS_PER_BLOCK * shape[0], self.widths[0])
        self.downs = nn.ModuleList(build_downsample(fine, coarse) for fine, coarse in pairwise(self.widths))
        self.middle = Residual(self.widths[-1])
        self.ups = nn.ModuleList(build_upsample(coarse, fine) for coarse, fine in pairwise(reversed(self.widths)))
        self.merges = nn.ModuleList(Residual(width) for width in reversed(self.widths[:-1]))
        self.head = Convolution(self.widths[0], PIXELS_PER_BLOCK * out_channels)

    def forward(self, vectors: Tensor) -> Tensor:
        with self.create_autocast(vectors.device):
            pixels = vectors[:, : self.image_features] if self.lift is None else self.lift(vectors)
            hidden = self.stem(self.pack_pixels(pixels.unflatten(1, self.shape)))
            skips = []
            for downsample in self.downs:
                skips.append(hidden)
                hidden = downsample(hidden)
            hidden = self.middle(hidden + self.entry(vectors))
            for upsample, merge in zip(self.ups, self.merges, strict=True):
                hidden = merge(upsample(hidden) + skips.pop())
            blocks = self.head(nn.functional.silu(hidden))
            return self.unpack_pixels(blocks).to(vectors.dtype)
