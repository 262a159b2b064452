"""Random streams as functions of the run's seed and position, so that a checkpoint needs no generator state."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch


class RandomStream(IntEnum):
    """The values are part of each derived seed, so stored runs rely on them."""

    WEIGHTS = 0
    ORDER = 1
    NOISE = 2
    CLASSES = 3
    REFERENCE = 4


def create_generator(device: torch.device | str, seed: int, stream: RandomStream, *position: int) -> torch.Generator:
    sequence = np.random.SeedSequence(seed, spawn_key=(stream, *position))
    (derived_seed,) = sequence.generate_state(1, np.uint64)
    return torch.Generator(device).manual_seed(int(derived_seed))


@contextmanager
def fork_seeded_rng(device: torch.device, seed: int, stream: RandomStream, *position: int) -> Iterator[None]:
    """Seeds torch's global generators and makes cuDNN deterministic inside the block, and restores both after it."""
    accelerators = [] if device.type == "cpu" else [device]
    was_deterministic = torch.backends.cudnn.deterministic
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.set_rng_state(create_generator("cpu", seed, stream, *position).get_state())
        if accelerators:
            device_state = create_generator(device, seed, stream, *position).get_state()
            torch.get_device_module(device).set_rng_state(device_state, device)
        try:
            torch.backends.cudnn.deterministic = True
            yield
        finally:
            torch.backends.cudnn.deterministic = was_deterministic
