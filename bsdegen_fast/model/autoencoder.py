"""The autoencoder of a latent model. Its latents lie on the sphere of unit RMS."""

import torch
from torch import Tensor, nn

from ..backends.eligibility import is_tracing
from .config import ModelConfig
from .convolutional import ImageDecoder, ImageEncoder
from .denoising import DenoisingDecoder
from .rng import draw_normal

# Divides the relative bandwidths of a latent model: on the sphere, a narrow kernel cannot drive samples away from the
# data. Chosen by hand. The stored settings of runs depend on it: see migrations.py.
LATENT_BANDWIDTH_DIVISOR = 3.5

_MAX_SQUARABLE_VALUE = 2.0**40  # its square, summed over a row, stays far below float32's maximum of 2¹²⁸

# A CPU decodes in slices whose activations stay in the cache, and that malloc reuses with no page faults. On Zen 3,
# 2¹⁸ to 2²⁰ values took the same time. With fewer images than the minimum, reading the weights dominates.
_SLICE_VALUES_PER_THREAD = 2**19
_MIN_SLICE_IMAGES = 16


def normalize_rms(latents: Tensor) -> Tensor:
    """Scales each row to unit RMS."""
    # A square that overflowed would turn its row into zeros, so rows with larger values are first scaled down.
    max_magnitudes = latents.detach().abs().amax(-1, keepdim=True)
    divisors = max_magnitudes.mul(1 / _MAX_SQUARABLE_VALUE).clamp(min=1)
    return nn.functional.rms_norm(latents / divisors, latents.shape[-1:])


class Autoencoder(nn.Module):
    """Converts between pixels in [−1, 1], (batch, *shape), and latents, (batch, code_size).

    `analysis` is the encoder and `synthesis` the decoder. The names are keys of stored state dicts.
    """

    synthesis: ImageDecoder | DenoisingDecoder

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        latent_size = config.code_size
        channels = config.code_channels
        depth = config.code_depth
        min_hidden_size = 0 if config.decoder == "additive" else 2 * latent_size
        self.analysis = ImageEncoder(config.shape, latent_size, channels, min_hidden_size)
        if config.decoder == "denoising":
            self.synthesis = DenoisingDecoder(latent_size, config.shape, channels, depth, min_hidden_size)
        else:
            self.synthesis = ImageDecoder(latent_size, config.shape, channels, depth, config.decoder, min_hidden_size)

    def encode(self, pixels: Tensor) -> Tensor:
        return normalize_rms(self.analysis(pixels))

    def decode(self, latents: Tensor, noise: Tensor | None = None) -> Tensor:
        """Returns unclamped pixels. `noise` supplies the details that a latent omits, and is drawn if it is None."""
        if noise is None:
            noise = self.draw_noise(len(latents))
        if self.training or torch.is_grad_enabled() or not latents.is_cpu or is_tracing():
            return self.synthesis(latents, noise)
        images_per_thread = _SLICE_VALUES_PER_THREAD // self.synthesis.count_level_values()
        slice_size = max(images_per_thread * torch.get_num_threads(), _MIN_SLICE_IMAGES)
        if len(latents) <= slice_size or len(noise) != len(latents):  # one row of noise is broadcast
            return self.synthesis(latents, noise)
        slices = zip(latents.split(slice_size), noise.split(slice_size), strict=True)
        return torch.cat([self.synthesis(latent_slice, noise_slice) for latent_slice, noise_slice in slices])

    def draw_noise(self, count: int, rng: torch.Generator | None = None) -> Tensor:
        return draw_normal((count, self.synthesis.noise_size), self.synthesis.head.weight, rng)
