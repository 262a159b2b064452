"""The memory pool of the C++ backend's large outputs."""

import numpy as np
import pytest

from bsdegen_fast.backends.cpp.buffers import BlockPool, empty

BYTE = np.dtype(np.uint8)


def test_block_is_reused_only_after_last_view_is_freed():
    first = empty(2**11, 2**11).fill_(1)
    address = first.data_ptr()
    view = first[5].detach()
    del first
    second = empty(2**11, 2**11).fill_(2)
    assert second.data_ptr() != address
    assert (view == 1).all()
    del view
    assert empty(2**22).data_ptr() == address


def test_pool_evicts_idle_blocks_when_sizes_change():
    pool = BlockPool()
    for size in range(10_000, 10_100):
        pool.allocate_array((size,), BYTE)
    assert [len(block) for block in pool.free_blocks] == [10_099]


def test_failed_allocation_does_not_increase_pool_limit():
    pool = BlockPool()
    with pytest.raises(OSError):
        pool.allocate_array((2**60,), BYTE)
    for size in (10_000, 10_001):
        pool.allocate_array((size,), BYTE)
    assert [len(block) for block in pool.free_blocks] == [10_001]
