"""The denoising decoder, in cases whose exact results are known."""

import math

import pytest
import torch

from bsdegen_fast.model import denoising
from bsdegen_fast.model.denoising import DenoisingDecoder

SHAPE = (3, 16, 20)
BATCH = 64
LATENT_SIZE = 5
VALUE_COUNT = BATCH * math.prod(SHAPE)


@pytest.fixture
def decoder():
    return DenoisingDecoder(LATENT_SIZE, SHAPE, channels=4, depth=1, min_hidden_size=8)


def test_decoder_without_correction_is_optimal_for_gaussian_details(decoder):
    for parameter in (*decoder.head.parameters(), *decoder.mean_head.parameters()):
        parameter.detach().zero_()
    latents = torch.randn(BATCH, LATENT_SIZE)
    images = denoising._DETAIL_SIGMA * torch.randn(BATCH, *SHAPE)
    for term in decoder.compute_loss_terms(latents, images).values():  # each is a mean of squares of N(0, 1)
        assert term.item() == pytest.approx(1, abs=4 * math.sqrt(2 / VALUE_COUNT))


def test_each_pass_receives_noise_of_its_sigma(decoder):
    latents = torch.randn(BATCH, LATENT_SIZE)
    for parameter in decoder.mean_head.parameters():
        parameter.detach().mul_(0.1)  # so that no pixel is clamped
    normalized_stds = []

    def denoise_exactly(noisy, sigma, conditioning):
        normalized_noise = (noisy - conditioning.mean_image) / sigma
        normalized_stds.append(normalized_noise.std().item())
        return conditioning.mean_image

    decoder._denoise = denoise_exactly
    images = decoder(latents, torch.randn(BATCH, decoder.noise_size))
    assert normalized_stds == pytest.approx([1] * denoising._PASS_COUNT, abs=4 / math.sqrt(2 * VALUE_COUNT))
    assert torch.equal(images, decoder.unpack_pixels(decoder._compute_conditioning(latents).mean_image))


@pytest.mark.parametrize("side", [4, 16, 40])
def test_loss_has_gradient_for_latents_and_every_parameter(side):
    decoder = DenoisingDecoder(LATENT_SIZE, (1, side, side), channels=4, depth=2, min_hidden_size=8)
    latents = torch.randn(3, LATENT_SIZE, requires_grad=True)
    terms = decoder.compute_loss_terms(latents, torch.randn(3, 1, side, side))
    sum(terms.values()).backward()
    assert all(leaf.grad.any() for leaf in (latents, *decoder.parameters()))
