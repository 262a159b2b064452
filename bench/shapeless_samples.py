"""Counts the samples whose silhouette is far from every training image's, for objects on a black background.

    python bench/shapeless_samples.py RUN

The threshold is the distance that 2% of other real images exceed, so a perfect model scores 2%.
"""

from pathlib import Path

import torch
import tyro
from torch import Tensor

from bsdegen_fast import load
from bsdegen_fast.data import load_data
from bsdegen_fast.training import read_settings

_FOREGROUND_LEVEL = 1 / 8  # a pixel at least this bright belongs wholly to the silhouette
_REAL_QUANTILE = 0.98
_REFERENCE_DIVISOR = 3  # the first third of the data is the reference
_CALIBRATION_DIVISOR = 6  # the last sixth sets the threshold
_BATCH_SIZE = 500


def compute_silhouettes(images: Tensor) -> Tensor:
    """Returns one row for each image in [0, 1], at half its resolution."""
    foreground = (images / _FOREGROUND_LEVEL).clamp(max=1)
    return torch.nn.functional.avg_pool2d(foreground, 2).flatten(1)


def compute_nearest_distances(images: Tensor, reference: Tensor) -> Tensor:
    batches = compute_silhouettes(images).split(_BATCH_SIZE)
    return torch.cat([torch.cdist(batch, reference).amin(1) for batch in batches])


def compute_shapeless_fraction(samples: Tensor, images: Tensor) -> float:
    """Both arguments are (count, C, H, W) in [0, 1]."""
    reference = compute_silhouettes(images[: len(images) // _REFERENCE_DIVISOR])
    calibration_images = images[-(len(images) // _CALIBRATION_DIVISOR) :]
    threshold = compute_nearest_distances(calibration_images, reference).quantile(_REAL_QUANTILE)
    distances = compute_nearest_distances(samples, reference)
    return float((distances > threshold).float().mean())


def main(run: Path, /, count: int = 4000) -> None:
    """Prints the percentage of shapeless samples.

    Args:
        run: A run on 8-bit images.
        count: The number of samples.
    """
    images = load_data(read_settings(run).data).values / 255
    fraction = compute_shapeless_fraction(load(run).sample(count, seed=1), images)
    print(f"{fraction:.1%} of {count:,} samples are shapeless")


if __name__ == "__main__":
    tyro.cli(main)
