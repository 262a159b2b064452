import pytest

from bsdegen_fast.mmd import tiled
from bsdegen_fast.mmd.two_sample import permutations


@pytest.fixture
def small_tiles(monkeypatch):
    """Makes small samples span several tiles."""
    monkeypatch.setattr(tiled, "CPU_TILE_ROWS", 16)
    monkeypatch.setattr(tiled, "GPU_TILE_ROWS", 16)


@pytest.fixture
def few_bins(monkeypatch):
    """Gives small samples bins of several rows, and rows in no bin."""
    monkeypatch.setattr(permutations, "_MIN_BINS", 10)
    monkeypatch.setattr(permutations, "_MIN_BINS_PER_SAMPLE", 2)
