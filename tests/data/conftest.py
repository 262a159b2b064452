from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
from data.helpers import write_idx

from bsdegen_fast.data import named


@pytest.fixture(autouse=True)
def _isolate_datasets(monkeypatch, tmp_path_factory):
    """Hides the machine's data sets, and allows requests only to the loopback interface."""
    original_get = requests.get

    def get_from_loopback(url, **options):
        assert urlsplit(url).hostname == "127.0.0.1"
        return original_get(url, **options)

    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(requests, "get", get_from_loopback)
    monkeypatch.setattr(named, "user_cache_path", lambda name: home / name)
    monkeypatch.setattr(named, "SYSTEM_DATASET_ROOT", home / "system")


@pytest.fixture
def gray():
    """Six 8x10 images, each with a black and a white pixel."""
    images = np.random.default_rng(0).integers(0, 256, (6, 8, 10), np.uint8)
    images[:, 0, :2] = [0, 255]
    return images


@pytest.fixture
def rgb(gray):
    return np.stack([gray, gray[::-1], 255 - gray], axis=1)


@pytest.fixture
def write_mnist(gray):
    """Writes `gray` in MNIST's layout, with the labels 0 to 5. The test split is the last two images."""

    def write_files(directory, name_template="{}-{}-idx{}-ubyte.gz"):
        for prefix, start in (("train", 0), ("t10k", 4)):
            write_idx(directory / name_template.format(prefix, "images", 3), gray[start:])
            write_idx(directory / name_template.format(prefix, "labels", 1), np.arange(start, 6, dtype=np.uint8))
        return directory

    return write_files
