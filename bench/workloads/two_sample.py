"""The problems on which mmd_power.py measures the power of two-sample tests."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from bsdegen_fast.data import DataSettings, load_data
from bsdegen_fast.testing.two_sample import Problem, draw_gaussian_mixture, draw_perturbed_uniform

Transform = Callable[[Tensor], Tensor]

_SHIRT_LABEL = 6
_SNEAKER_LABEL = 7
_IMAGE_SIDE = 28


def _draw_rows(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randperm(len(rows))[:count]]


def build_synthetic_problems(n: int = 500) -> dict[str, Problem]:
    """Returns the problems of the MMD-FUSE paper."""
    return {
        "mixture, σ = 1.3": partial(draw_gaussian_mixture, n, std=1.3),
        "mixture, σ = 1.6": partial(draw_gaussian_mixture, n, std=1.6),
        "perturbed uniform, d = 1, 0.3": partial(draw_perturbed_uniform, n, d=1, amplitude=0.3),
        "perturbed uniform, d = 2, 0.6": partial(draw_perturbed_uniform, n, d=2, amplitude=0.6),
    }


def build_diamond_problems(path: Path, n: int = 200) -> dict[str, Problem]:
    """Returns problems on the seven numeric columns of ggplot2's diamonds.csv."""
    import pandas as pd

    table = pd.read_csv(path)
    numeric_table = table.select_dtypes("number")
    column_names = list(numeric_table.columns)
    rows = torch.tensor(numeric_table.to_numpy(), dtype=torch.float32)
    good_rows = rows[torch.tensor((table["cut"] == "Good").to_numpy())]
    very_good_rows = rows[torch.tensor((table["cut"] == "Very Good").to_numpy())]
    depth_std = float(table["depth"].std())

    def draw_unchanged() -> tuple[Tensor, Tensor]:
        x, y = _draw_rows(rows, 2 * n).chunk(2)
        return x, y

    def draw_with_changed_column(column_name: str, transform: Transform) -> tuple[Tensor, Tensor]:
        index = column_names.index(column_name)
        x, y = draw_unchanged()
        return x, y.select_scatter(transform(y[:, index]), 1, index)

    return {
        "none": draw_unchanged,
        "depth + 1 deviation": partial(draw_with_changed_column, "depth", lambda depth: depth + depth_std),
        "carat × 5": partial(draw_with_changed_column, "carat", lambda carat: 5 * carat),
        "price × 1.5": partial(draw_with_changed_column, "price", lambda price: 1.5 * price),
        "carat shuffled": partial(draw_with_changed_column, "carat", lambda carat: _draw_rows(carat, n)),
        "cut Good against Very Good": lambda: (_draw_rows(good_rows, n), _draw_rows(very_good_rows, n)),
    }


def _add_noise(images: Tensor) -> Tensor:
    return (images + 0.03 * torch.randn_like(images)).clamp(0, 1)


def _shift_first_half(images: Tensor) -> Tensor:
    count = len(images) // 2
    shifted_images = images[:count].view(-1, _IMAGE_SIDE, _IMAGE_SIDE).roll(1, 2).flatten(1)
    return torch.cat([shifted_images, images[count:]])


def build_image_problems(n: int = 200) -> dict[str, Problem]:
    """Returns problems on FashionMNIST, as flat rows in [0, 1]."""
    dataset = load_data(DataSettings("fashion-mnist"))
    pixels = dataset.values.flatten(1)
    labels = dataset.labels
    assert labels is not None

    def draw_transformed(transform: Transform) -> tuple[Tensor, Tensor]:
        x, y = _draw_rows(pixels, 2 * n).div(255).chunk(2)
        return x, transform(y)

    def replace_with_class(label: int, fraction: float, images: Tensor) -> Tensor:
        count = round(fraction * n)
        class_indices = (labels == label).nonzero()[:, 0]
        replacements = pixels[_draw_rows(class_indices, count)] / 255
        return torch.cat([replacements, images[count:]])

    transforms: dict[str, Transform] = {
        "images unchanged": lambda images: images,
        "10% replaced by sneakers": partial(replace_with_class, _SNEAKER_LABEL, 0.1),
        "15% replaced by shirts": partial(replace_with_class, _SHIRT_LABEL, 0.15),
        "8% darker": lambda images: 0.92 * images,
        "noise of 0.03": _add_noise,
        "half shifted by a pixel": _shift_first_half,
    }
    return {name: partial(draw_transformed, transform) for name, transform in transforms.items()}
