"""A decoder for photographs. It predicts a latent's mean image, and adds the details by denoising in a few passes.

A single pass turns noise into speckle. The denoiser is preconditioned and its loss weighted as in EDM (Karras et al.,
2022, arXiv 2206.00364, Table 1), with the residual from the mean image as the data. Every σ is in the units of pixels
in [−1, 1]. The attribute names of submodules are keys of stored state dicts.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..image.convolution import Convolution
from .convolutional import (
    PIXELS_PER_BLOCK,
    Pyramid,
    VectorToGrid,
    build_downsample,
    build_residual_blocks,
    build_upsample,
    clamp_pixels,
)

# A value below that cites no source was chosen by hand.

# The network. Stored weights were trained with these values.
_IMAGE_SIGMA = 0.5  # EDM's σ_data: the standard deviation of whole images
_DETAIL_SIGMA = 0.25  # σ_data of the residual: the RMS of what the mean image omits
_LOG_SIGMA_OFFSET = 2  # about −log(_MEDIAN_TRAINING_SIGMA), so it centres the input of the σ embedding
_SIGMA_EMBEDDING_SIZE = 24

# Sampling. Seeded samples depend on these values.
_PASS_COUNT = 8
_MAX_SIGMA = 1.5
_MIN_SIGMA = 0.04
# The noise level before each pass: a geometric sequence.
_SIGMAS = [_MAX_SIGMA * (_MIN_SIGMA / _MAX_SIGMA) ** (index / (_PASS_COUNT - 1)) for index in range(_PASS_COUNT)]
_EXTRAPOLATION_WEIGHT = 0.8  # on the change between consecutive estimates, which compensates for the few passes

# Training. σ is log-normal as in EDM, here with this median and a variance of 1 for log σ.
_MEDIAN_TRAINING_SIGMA = 0.15
_HEAD_INIT_SCALE = 0.1  # the untrained denoiser is then close to the optimal one for Gaussian details


def step_brownian_bridge(noisy: Tensor, clean: Tensor, sigma: float, next_sigma: float, noise: Tensor) -> Tensor:
    """Samples the Brownian bridge from `noisy`, at level `sigma`, to `clean`, at 0, at the level `next_sigma`."""
    variance_ratio = (next_sigma / sigma) ** 2
    return clean.lerp(noisy, variance_ratio) + next_sigma * math.sqrt(1 - variance_ratio) * noise


class _Conditioning(NamedTuple):
    """The denoiser's inputs that depend only on the latent."""

    mean_image: Tensor  # (batch, 4C, *finest_size)
    features: list[Tensor]  # one tensor for each level, from the finest to the coarsest


class DenoisingDecoder(Pyramid):
    """Maps latents, (batch, in_features), and noise, (batch, noise_size), to images, (batch, *shape)."""

    def __init__(
        self, in_features: int, shape: tuple[int, ...], channels: int, depth: int, min_hidden_size: int
    ) -> None:
        super().__init__(shape[1:], channels)
        block_channels = PIXELS_PER_BLOCK * shape[0]
        finest_width = self.widths[0]
        upsample_widths = list(pairwise(reversed(self.widths)))
        self.noise_size = _PASS_COUNT * block_channels * math.prod(self.finest_size)

        # The conditioning network.
        self.guiding = nn.ModuleList(build_upsample(coarse, fine) for coarse, fine in upsample_widths)
        self.entry = nn.Sequential(
            VectorToGrid(in_features, self, channels, min_hidden_size),
            build_residual_blocks(self.widths[-1], 1),
        )
        self.mean_head = nn.Sequential(nn.SiLU(), Convolution(finest_width, block_channels))

        # The denoiser, a U-Net. An embedding of σ scales the channels of each level, and those before the head.
        self.gain_sizes = [*self.widths, finest_width]
        self.gains = nn.Sequential(
            nn.Linear(1, _SIGMA_EMBEDDING_SIZE),
            nn.SiLU(),
            nn.Linear(_SIGMA_EMBEDDING_SIZE, sum(self.gain_sizes)),
        )
        self.downs = nn.ModuleList([Convolution(2 * block_channels, finest_width)])
        self.downs.extend(build_downsample(fine, coarse) for fine, coarse in pairwise(self.widths))
        self.blocks = nn.ModuleList(build_residual_blocks(width, 1) for width in self.widths)
        self.ups = nn.ModuleList(build_upsample(coarse, fine) for coarse, fine in upsample_widths)
        merge_depth = max(depth - 1, 1)
        self.merges = nn.ModuleList(build_residual_blocks(fine, merge_depth) for _, fine in upsample_widths)
        self.head = Convolution(finest_width, block_channels)
        self.head.weight.detach().mul_(_HEAD_INIT_SCALE)

    def forward(self, latents: Tensor, noise: Tensor) -> Tensor:
        conditioning = self._compute_conditioning(latents)
        channels_last_noise = noise.unflatten(1, (_PASS_COUNT, *self.finest_size, -1))
        initial_noise, *step_noises = channels_last_noise.movedim(4, 2).unbind(1)

        noisy = conditioning.mean_image + _SIGMAS[0] * initial_noise
        estimate = self._estimate_image(noisy, _SIGMAS[0], conditioning)
        previous_estimate = estimate
        for (sigma, next_sigma), step_noise in zip(pairwise(_SIGMAS), step_noises, strict=True):
            target = estimate + _EXTRAPOLATION_WEIGHT * (estimate - previous_estimate)
            noisy = step_brownian_bridge(noisy, target, sigma, next_sigma, step_noise)
            previous_estimate = estimate
            estimate = self._estimate_image(noisy, next_sigma, conditioning)
        return self.unpack_pixels(estimate)

    def compute_loss_terms(self, latents: Tensor, images: Tensor) -> dict[str, Tensor]:
        """Returns the weighted squared errors of the mean image and of one pass. Each is near 1 before training."""
        conditioning = self._compute_conditioning(latents)
        clean = self.pack_pixels(images)
        sigma = _MEDIAN_TRAINING_SIGMA * torch.randn_like(latents[:, :1, None, None]).exp()
        noisy = clean + sigma * torch.randn_like(clean)
        error = self._denoise(noisy, sigma, conditioning) - clean
        reconstruction_loss = nn.functional.mse_loss(conditioning.mean_image, clean) / _DETAIL_SIGMA**2
        loss_weight = sigma**-2 + _DETAIL_SIGMA**-2  # EDM's λ(σ)
        denoising_loss = (error.square() * loss_weight).mean()
        return {"reconstruction": reconstruction_loss, "denoising": denoising_loss}

    def _compute_conditioning(self, latents: Tensor) -> _Conditioning:
        with self.create_autocast(latents.device):
            hidden = self.entry(latents)
            features = [hidden]
            for upsample in self.guiding:
                hidden = upsample(hidden)
                features.append(hidden)
            mean_image = self.mean_head(hidden).to(latents.dtype)
        return _Conditioning(mean_image, features[::-1])

    def _estimate_image(self, noisy: Tensor, sigma: float, conditioning: _Conditioning) -> Tensor:
        sigma_tensor = conditioning.mean_image.new_full((1, 1, 1, 1), sigma)
        return clamp_pixels(self._denoise(noisy, sigma_tensor, conditioning))

    def _denoise(self, noisy: Tensor, sigma: Tensor, conditioning: _Conditioning) -> Tensor:
        """Returns the expected clean image, given noise of standard deviation `sigma`, (batch or 1, 1, 1, 1)."""
        mean_image = conditioning.mean_image.detach()
        detail_scale = (sigma.square() + _DETAIL_SIGMA**2).rsqrt()  # EDM's c_in
        scaled_detail = (noisy - mean_image) * detail_scale
        scaled_image = noisy * (sigma.square() + _IMAGE_SIGMA**2).rsqrt()
        correction = self._run_unet(torch.cat([scaled_detail, scaled_image], 1), sigma, conditioning.features)
        # EDM's c_skip·(noisy − mean_image) + c_out·correction, with the common factor taken out.
        detail = _DETAIL_SIGMA * detail_scale * (_DETAIL_SIGMA * scaled_detail + sigma * correction)
        return mean_image + detail

    def _run_unet(self, hidden: Tensor, sigma: Tensor, features: list[Tensor]) -> Tensor:
        with self.create_autocast(hidden.device):
            gains = 1 + self.gains(sigma.flatten(1).log() + _LOG_SIGMA_OFFSET)
            *level_gains, head_gain = gains[..., None, None].split(self.gain_sizes, 1)
            skips = []
            for downsample, block, feature, gain in zip(self.downs, self.blocks, features, level_gains, strict=True):
                hidden = block((downsample(hidden) + feature) * gain)
                skips.append(hidden)
            for upsample, merge, skip in zip(self.ups, self.merges, reversed(skips[:-1]), strict=True):
                hidden = merge(upsample(hidden) + skip)
            return self.head(nn.functional.silu(hidden) * head_gain)
