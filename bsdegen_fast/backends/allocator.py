"""Tunes the C library's allocator for a training step on the CPU."""

import torch

_PRIMING_BLOCK_BYTES = 31 * 2**20  # just below 32 MB, the limit of glibc's dynamic mmap threshold


def keep_freed_memory() -> None:
    """Allocates and frees one large block, so that a step's tensors reuse memory and cause no page faults.

    After freeing a block of up to 32 MB, glibc serves that size from its heap, and keeps twice that much free memory.
    """
    torch.empty(_PRIMING_BLOCK_BYTES, dtype=torch.uint8, device="cpu")
