"""Output buffers for the C++ kernels. The page faults of fresh memory can take longer than the kernel that fills it."""

import math
import mmap
import weakref
from contextlib import suppress
from threading import RLock

import numpy as np
import torch
from torch import Tensor

_MIN_POOLED_BYTES = 2**23  # smaller buffers come from torch's allocator. This is four huge pages; set by hand
_MAX_SIZE_OVER_PEAK = 1.25  # the pool's total size, relative to the peak in use; set by hand
_NUMPY_DTYPES: dict[torch.dtype, np.dtype] = {torch.float32: np.dtype(np.float32), torch.uint8: np.dtype(np.uint8)}


def _try_madvise(block: mmap.mmap, advice: str) -> None:
    with suppress(AttributeError, OSError):  # not every system supports every hint
        block.madvise(getattr(mmap, advice))


class BlockPool:
    """Allocates arrays on huge pages, and reuses the blocks of those that have been garbage collected.

    The operating system may reclaim the pages of a free block at any time.
    """

    def __init__(self) -> None:
        self.free_blocks: list[mmap.mmap] = []  # the least recently used first
        self._used_bytes = 0
        self._peak_used_bytes = 0
        self._lock = RLock()  # reentrant, because a garbage collection may release a block during an allocation

    def allocate_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Returns an uninitialized array, whose block returns to the pool when it is garbage collected."""
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            block = self._acquire_block(size)
            self._used_bytes += size
            self._peak_used_bytes = max(self._peak_used_bytes, self._used_bytes)
            self._evict_blocks()
        array = np.ndarray(shape, dtype, block)
        finalizer = weakref.finalize(array, self._release_block, block)
        finalizer.atexit = False
        return array

    def _acquire_block(self, size: int) -> mmap.mmap:
        for block in reversed(self.free_blocks):
            if len(block) == size:
                self.free_blocks.remove(block)
                return block
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # takes no memory until it is written
        _try_madvise(block, "MADV_HUGEPAGE")
        return block

    def _evict_blocks(self) -> None:
        max_bytes = _MAX_SIZE_OVER_PEAK * self._peak_used_bytes
        while self.free_blocks and self._used_bytes + sum(map(len, self.free_blocks)) > max_bytes:
            del self.free_blocks[0]

    def _release_block(self, block: mmap.mmap) -> None:
        _try_madvise(block, "MADV_FREE")
        with self._lock:
            self._used_bytes -= len(block)
            self.free_blocks.append(block)


_pool = BlockPool()


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """As `torch.empty` on the CPU, but a large tensor comes from the pool."""
    if math.prod(shape) * dtype.itemsize < _MIN_POOLED_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(_pool.allocate_array(shape, _NUMPY_DTYPES[dtype]))
