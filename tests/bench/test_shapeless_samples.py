"""bench/shapeless_samples.py, on the bundled sample of FashionMNIST."""

import pytest
import torch
from shapeless_samples import compute_shapeless_fraction

from bsdegen_fast.data import DataSettings, load_data


@pytest.fixture(scope="module")
def images():
    values = load_data(DataSettings("sample")).values / 255
    return values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]


def test_held_out_images_score_about_two_percent(images):
    assert 0.005 < compute_shapeless_fraction(images[:500], images[500:]) < 0.05


def test_shade_does_not_count_as_shape(images):
    brightened = (2 * images[:500]).clamp(max=1)
    assert compute_shapeless_fraction(brightened, images[500:]) < 0.05


def test_spliced_images_are_shapeless(images):
    spliced = torch.cat([images[:500, :, :, :14], images[:500, :, :, 14:].roll(1, 0)], dim=3)
    assert compute_shapeless_fraction(spliced, images[500:]) > 0.3
