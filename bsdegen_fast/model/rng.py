"""Seeded generators and normal noise."""

import numpy as np
import torch
from torch import Tensor

from .config import require


def create_rng(device: torch.device, seed: int) -> torch.Generator:
    """Returns a generator that depends on all 64 bits of `seed`."""
    require(-(2**63) <= seed < 2**64, f"seed must fit in 64 bits, not {seed}")
    if not 0 <= seed < 2**32:  # torch's CPU generator reads only the low 32 bits, so any other seed is hashed
        seed_sequence = np.random.SeedSequence(seed % 2**64)
        seed = int(seed_sequence.generate_state(1, np.uint64)[0])
    return torch.Generator(device).manual_seed(seed)


def draw_normal(shape: tuple[int, ...], like: Tensor, rng: torch.Generator | None) -> Tensor:
    """Draws N(0, 1) noise with the device and dtype of `like`."""
    if rng is None:  # under torch.compile, the overload that takes a generator fails on a dynamic shape
        return torch.randn(shape, device=like.device, dtype=like.dtype)
    return torch.randn(shape, generator=rng, device=like.device, dtype=like.dtype)
