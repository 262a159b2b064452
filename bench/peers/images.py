"""Two small generative models to compare BSDE-Gen with: a GAN, and flow matching.

They use the optimizations of BSDE-Gen's own networks: 2 × 2 pixels folded into channels, the channels-last layout,
bfloat16 where the device has it, a decaying learning rate, and an EMA. Pixels lie in [−1, 1], and the sides of an
image must be multiples of 4.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from bsdegen_fast.image.convolution import Convolution, Upsample
from bsdegen_fast.image.residual import Residual
from bsdegen_fast.model.convolutional import has_bfloat16
from bsdegen_fast.model.denoising import step_brownian_bridge
from bsdegen_fast.training import Muon

_PATCH_SIDE = 2


def _enable_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, has_bfloat16(device))


def _fold_patches(images: Tensor) -> Tensor:
    return functional.pixel_unshuffle(images, _PATCH_SIDE).contiguous(memory_format=torch.channels_last)


def _compute_patch_channels(image_shape: tuple[int, ...]) -> int:
    return image_shape[0] * _PATCH_SIDE**2


def _compute_coarse_grid(image_shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the height and width after folding the patches and downsampling once."""
    _, height, width = image_shape
    return height // (2 * _PATCH_SIDE), width // (2 * _PATCH_SIDE)


@dataclass(frozen=True)
class GANSettings:
    channels: int = 32
    batch_size: int = 24
    learning_rate: float = 2e-3
    adam_betas: tuple[float, float] = (0.0, 0.99)
    noise_width: int = 64


def _build_generator(channels: int, patch_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.BatchNorm2d(2 * channels),
        nn.ReLU(),
        Convolution(2 * channels, 2 * channels),
        nn.BatchNorm2d(2 * channels),
        nn.ReLU(),
        Upsample(2 * channels, channels),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        Convolution(channels, channels),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        Convolution(channels, patch_channels),
        nn.PixelShuffle(_PATCH_SIDE),
    )


def _build_discriminator(channels: int, patch_channels: int, grid: tuple[int, int]) -> nn.Sequential:
    convolutions = [
        nn.Conv2d(patch_channels, channels, 3, stride=1, padding=1),
        nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1),
        nn.Conv2d(2 * channels, 2 * channels, 3, stride=1, padding=1),
        nn.Conv2d(2 * channels, 4 * channels, 3, stride=2, padding=1),
    ]
    position_count = math.prod(math.ceil(side / 2) for side in grid)
    output_layer = nn.Linear(4 * channels * position_count, 1)
    layers: list[nn.Module] = []
    for convolution in convolutions:
        layers += [spectral_norm(convolution), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Flatten(), spectral_norm(output_layer))


class GAN(nn.Module):
    """A convolutional generator with batch norm and a discriminator with spectral norm, under the hinge loss."""

    def __init__(self, image_shape: tuple[int, ...], settings: GANSettings) -> None:
        super().__init__()
        self.settings = settings
        self.grid = _compute_coarse_grid(image_shape)
        patch_channels = _compute_patch_channels(image_shape)
        self.projection = nn.Linear(settings.noise_width, 2 * settings.channels * math.prod(self.grid))
        self.generator = _build_generator(settings.channels, patch_channels)
        self.discriminator = _build_discriminator(settings.channels, patch_channels, self.grid)

    def _list_generator_parameters(self) -> list[nn.Parameter]:
        return [*self.projection.parameters(), *self.generator.parameters()]

    def build_optimizers(self) -> list[torch.optim.Optimizer]:
        settings = self.settings
        return [
            torch.optim.Adam(parameters, settings.learning_rate, settings.adam_betas, fused=True)
            for parameters in (self._list_generator_parameters(), self.discriminator.parameters())
        ]

    def sample(self, count: int) -> Tensor:
        device = self.projection.weight.device
        noise = torch.randn(count, self.settings.noise_width, device=device)
        with _enable_autocast(device):
            features = self.projection(noise).unflatten(1, (*self.grid, -1)).permute(0, 3, 1, 2)
            return self.generator(features).float().tanh()

    def accumulate_gradients(self, real_images: Tensor) -> None:
        """Both networks are updated simultaneously, so they share the discriminator's forward passes."""
        fake_images = self.sample(len(real_images))
        with _enable_autocast(real_images.device), nn.utils.parametrize.cached():
            real_scores = self.discriminator(_fold_patches(real_images)).float()
            fake_scores = self.discriminator(_fold_patches(fake_images)).float()
        discriminator_loss = (1 - real_scores).relu().mean() + (1 + fake_scores).relu().mean()
        generator_loss = -fake_scores.mean()
        discriminator_loss.backward(inputs=list(self.discriminator.parameters()), retain_graph=True)
        generator_loss.backward(inputs=self._list_generator_parameters())


@dataclass(frozen=True)
class FlowSettings:
    channels: int = 32
    batch_size: int = 32
    learning_rate: float = 2e-3
    depth: int = 2
    time_frequencies: int = 8
    time_width: int = 64
    global_channels: int = 8
    global_width: int = 256
    time_logit_mean: float = 0.5
    time_logit_std: float = 1.2
    sampling_steps: int = 16
    max_sigma: float = 20
    min_sigma: float = 0.04
    extrapolation: float = 0.8


def _build_residual_stack(channels: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(Residual(channels) for _ in range(depth)))


def _build_global_mixer(channels: int, grid: tuple[int, int], settings: FlowSettings) -> nn.Sequential:
    """Returns dense layers that give each position of the coarse grid the whole image as its receptive field."""
    feature_count = settings.global_channels * math.prod(grid)
    return nn.Sequential(
        nn.Linear(channels, settings.global_channels),
        nn.Flatten(),
        nn.Linear(feature_count, settings.global_width),
        nn.SiLU(),
        nn.Linear(settings.global_width, feature_count),
        nn.Unflatten(1, (*grid, settings.global_channels)),
        nn.Linear(settings.global_channels, channels),
    )


def _apply_film(features: Tensor, modulation: Tensor) -> Tensor:
    scale, shift = modulation.to(features.dtype).chunk(2, 1)
    return torch.addcmul(shift, features, 1 + scale)


class FlowMatching(nn.Module):
    """A U-Net for the velocity along straight lines from noise to images. It trains by Muon, at logit-normal times."""

    def __init__(self, image_shape: tuple[int, ...], settings: FlowSettings) -> None:
        super().__init__()
        self.settings = settings
        self.image_shape = image_shape
        fine_channels = settings.channels
        coarse_channels = 2 * settings.channels
        patch_channels = _compute_patch_channels(image_shape)
        # A scale and a shift for each of three stages, and the gain of the input's skip connection.
        self.modulation_widths = [2 * fine_channels, 2 * coarse_channels, 2 * coarse_channels, patch_channels]
        self.time_embedding = nn.Sequential(
            nn.Linear(2 * settings.time_frequencies, settings.time_width),
            nn.SiLU(),
            nn.Linear(settings.time_width, sum(self.modulation_widths)),
        )
        self.stem = Convolution(patch_channels, fine_channels)
        self.head = Convolution(fine_channels, patch_channels)
        self.downsample = Convolution(fine_channels, coarse_channels, 2)
        self.upsample = Upsample(coarse_channels, fine_channels)
        self.encoder_blocks = _build_residual_stack(fine_channels, 1)
        self.middle_blocks = _build_residual_stack(coarse_channels, settings.depth)
        self.decoder_blocks = _build_residual_stack(fine_channels, settings.depth)
        self.global_mixer = _build_global_mixer(coarse_channels, _compute_coarse_grid(image_shape), settings)

    def build_optimizers(self) -> list[torch.optim.Optimizer]:
        return [Muon(self.parameters(), self.settings.learning_rate, bfloat16=True)]

    def forward(self, images: Tensor, times: Tensor) -> Tensor:
        frequencies = torch.arange(1, self.settings.time_frequencies + 1, device=times.device)
        angles = times[:, None] * frequencies * 2
        modulations = self.time_embedding(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None]
        stem_film, downsample_film, middle_film, skip_gain = modulations.split(self.modulation_widths, 1)

        patches = _fold_patches(images)
        with _enable_autocast(images.device):
            fine = self.encoder_blocks(_apply_film(self.stem(patches), stem_film))
            coarse = _apply_film(self.downsample(functional.silu(fine)), downsample_film)
            coarse = coarse + self.global_mixer(coarse.movedim(1, 3)).movedim(3, 1)
            coarse = self.middle_blocks(_apply_film(coarse, middle_film))
            fine = self.decoder_blocks(fine + self.upsample(functional.silu(coarse)))
            velocity = self.head(functional.silu(fine))
        # The skip connection carries the noise, so that the network does not have to.
        return functional.pixel_shuffle(velocity + skip_gain * patches, _PATCH_SIDE)

    def _denoise(self, noisy_images: Tensor, sigma: float) -> Tensor:
        time = 1 / (1 + sigma)
        images = time * noisy_images
        velocity = self(images, images.new_full((len(images),), time))
        return (images + (1 - time) * velocity).clamp(-1, 1)

    def sample(self, count: int) -> Tensor:
        """Runs the stochastic second-order sampler of BSDE-Gen's denoising decoder."""
        settings = self.settings
        log_sigma_range = (math.log10(settings.max_sigma), math.log10(settings.min_sigma))
        sigmas = torch.logspace(*log_sigma_range, settings.sampling_steps).tolist()
        images = sigmas[0] * torch.randn(count, *self.image_shape, device=self.stem.weight.device)
        previous_estimate = None
        for sigma, next_sigma in pairwise([*sigmas, 0.0]):
            estimate = self._denoise(images, sigma)
            target = estimate
            if previous_estimate is not None and next_sigma > 0:
                target = estimate + settings.extrapolation * (estimate - previous_estimate)
            images = step_brownian_bridge(images, target, sigma, next_sigma, torch.randn_like(images))
            previous_estimate = estimate
        return images

    def accumulate_gradients(self, real_images: Tensor) -> None:
        noise = torch.randn_like(real_images)
        logits = torch.randn(len(real_images), device=real_images.device)
        times = (logits * self.settings.time_logit_std + self.settings.time_logit_mean).sigmoid()
        interpolated_images = noise.lerp(real_images, times.view(-1, 1, 1, 1))
        loss = functional.mse_loss(self(interpolated_images, times), real_images - noise)
        loss.backward()
