"""A Wasserstein autoencoder (Tolstikhin et al., 2018) whose penalty is `fused_mmd`.

The penalty matches the latents of the data to N(0, I), so that decoding such noise gives new images.
"""

import torch
from torch import Tensor, nn
from torchvision.utils import save_image

from bsdegen_fast import fused_mmd
from bsdegen_fast.data import DataSettings, load_data

LATENT_SIZE = 8
HIDDEN_SIZE = 256
BATCH_SIZE = 128
# 2·LATENT_SIZE is the mean squared distance between two draws from the prior.
BANDWIDTHS = [(2 * LATENT_SIZE * scale) ** 0.5 for scale in (0.1, 0.2, 0.5, 1, 2, 5, 10)]


def train_autoencoder(images: Tensor, penalty_weight: float = 10.0, steps: int = 2000) -> tuple[nn.Module, nn.Module]:
    """Returns the encoder and the decoder for flat images in [0, 1]."""
    torch.manual_seed(0)
    pixel_count = images.shape[1]
    encoder = nn.Sequential(nn.Linear(pixel_count, HIDDEN_SIZE), nn.GELU(), nn.Linear(HIDDEN_SIZE, LATENT_SIZE))
    decoder = nn.Sequential(
        nn.Linear(LATENT_SIZE, HIDDEN_SIZE), nn.GELU(), nn.Linear(HIDDEN_SIZE, pixel_count), nn.Sigmoid()
    )
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=2e-3, fused=True)
    for _ in range(steps):
        batch = images[torch.randint(len(images), (BATCH_SIZE,))]
        latents = encoder(batch)
        penalty = fused_mmd(latents, torch.randn_like(latents), bandwidths=BANDWIDTHS, unbiased=True)
        reconstruction_loss = (decoder(latents) - batch).square().sum(1).mean()
        loss = reconstruction_loss + penalty_weight * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return encoder, decoder


def main() -> None:
    images = load_data(DataSettings("sample")).values.flatten(1) / 255
    encoder, decoder = train_autoencoder(images)
    with torch.no_grad():
        latents = encoder(images)
        samples = decoder(torch.randn(64, LATENT_SIZE))
    print(f"The latents have mean {latents.mean():.2f} and standard deviation {latents.std():.2f}")
    save_image(samples.view(-1, 1, 28, 28), "wae.png")
    print("Wrote wae.png")


if __name__ == "__main__":
    main()
