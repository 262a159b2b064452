"""Interpolates between two samples through their latents or their noise: python examples/interpolate.py runs/quick"""

import sys

import torch
from torch import Tensor
from torchvision.utils import save_image

from bsdegen_fast import BSDEGen, Noise, load

FRAME_COUNT = 9


@torch.no_grad()
def interpolate_samples(model: BSDEGen, seed: int, count: int = FRAME_COUNT) -> Tensor:
    """Returns (count, C, H, W), from the first of `model.sample(2, seed)` to the second."""
    endpoints = model.draw_noise(2, seed)
    angles = torch.linspace(0, torch.pi / 2, count)
    weights = torch.stack([angles.cos(), angles.sin()], dim=1)  # their squares sum to 1, which preserves the variance
    nearest_endpoints = (angles > torch.pi / 4).long()  # labels and dropout masks cannot be mixed

    def mix_pair(pair: Tensor) -> Tensor:
        return torch.tensordot(weights, pair, dims=1)

    if endpoints.decoder is not None:  # a latent model. With y0_orthant_bits, its Y jumps along a path through X₀
        _, y = model(endpoints.x0, endpoints.dw, labels=endpoints.labels, dropout_keys=endpoints.dropout)
        return model.to_data(mix_pair(y), mix_pair(endpoints.decoder))

    noise = Noise(
        x0=mix_pair(endpoints.x0),
        dw=mix_pair(endpoints.dw),
        labels=None if endpoints.labels is None else endpoints.labels[nearest_endpoints],
        dropout=None if endpoints.dropout is None else endpoints.dropout[nearest_endpoints],
    )
    return model.sample(noise=noise)


def main(model_path: str = "runs/quick") -> None:
    model = load(model_path)
    rows = [interpolate_samples(model, seed) for seed in range(8)]
    save_image(torch.cat(rows), "interpolation.png", nrow=FRAME_COUNT)
    print("Wrote interpolation.png")


if __name__ == "__main__":
    main(*sys.argv[1:2])
