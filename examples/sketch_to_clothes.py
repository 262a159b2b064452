"""Generates clothes from a sketch: the outline of a FashionMNIST image at half resolution is its context.

    python examples/sketch_to_clothes.py [STEPS]

In the image that it writes, each row has a sketch that training did not see, its garment, and samples for that sketch.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.utils import save_image

from bsdegen_fast import BSDEGen
from bsdegen_fast.data import DataSettings, load_data
from bsdegen_fast.training import PRESETS, train

FOREGROUND_LEVEL = 0.1  # a brighter pixel belongs to the garment
HELD_OUT_COUNT = 12
SAMPLES_PER_SKETCH = 10


def draw_sketches(images: Tensor) -> Tensor:
    """Returns the outlines of uint8 images, (count, 1, H / 2, W / 2), with the values 0 and 1."""
    silhouettes = (functional.avg_pool2d(images / 255, 2) > FOREGROUND_LEVEL).float()
    background = functional.pad(1 - silhouettes, (1, 1, 1, 1), value=1)
    is_near_background = functional.max_pool2d(background, 3, stride=1)
    return silhouettes * is_near_background


def render_rows(model: BSDEGen, images: Tensor) -> Tensor:
    """Returns (count, 2 + SAMPLES_PER_SKETCH, 1, H, W): each image's sketch, the image, and samples."""
    sketches = draw_sketches(images)
    samples = model.sample(context=sketches.repeat_interleave(SAMPLES_PER_SKETCH, 0), seed=0)
    enlarged_sketches = functional.interpolate(sketches, scale_factor=2)
    columns = [enlarged_sketches[:, None], images[:, None] / 255, samples.cpu().unflatten(0, (len(images), -1))]
    return torch.cat(columns, dim=1)


def main(steps: int = PRESETS["quick"].steps) -> None:
    run_directory = Path("runs/sketches")
    images = load_data(DataSettings()).values
    training_images = images[HELD_OUT_COUNT:]
    settings = PRESETS["quick"].changed(steps=steps)
    model = train(settings, run_directory, data=training_images, context=draw_sketches(training_images))

    rows = render_rows(model, images[:HELD_OUT_COUNT])
    path = run_directory / "sketches.png"
    save_image(rows.flatten(0, 1), path, nrow=rows.shape[1])
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
