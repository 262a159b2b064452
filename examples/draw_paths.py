"""Draws the path of Y from Y₀ to the image, one sample in each row: python examples/draw_paths.py runs/quick"""

import sys

import torch
from torch import Tensor
from torchvision.utils import save_image

from bsdegen_fast import BSDEGen, load


@torch.no_grad()
def render_frames(model: BSDEGen, count: int = 8, max_frame_count: int = 9) -> Tensor:
    """Returns (count, frames, C, H, W). The last frame is `model.sample(count, seed=0)`."""
    noise = model.draw_noise(count, seed=0)
    y = model.paths(noise.x0, noise.dw, noise.labels, noise.dropout).y  # (count, N + 1, d_Y)
    time_count = y.shape[1]
    time_indices = torch.linspace(0, time_count - 1, min(max_frame_count, time_count)).round().long()
    frames = [model.to_data(y[:, index], noise.decoder) for index in time_indices]
    return torch.stack(frames, dim=1)


def main(model_path: str = "runs/quick") -> None:
    frames = render_frames(load(model_path))
    save_image(frames.flatten(0, 1), "paths.png", nrow=frames.shape[1])
    print("Wrote paths.png")


if __name__ == "__main__":
    main(*sys.argv[1:2])
