"""Measures the peak memory of a function call."""

import ctypes
import platform
import threading
from collections.abc import Callable

import psutil
import torch

_POLL_INTERVAL_SECONDS = 0.002


def _measure_peak_rss(function: Callable[[], object]) -> int:
    process = psutil.Process()
    finished = threading.Event()
    peak_bytes = process.memory_info().rss

    def poll_rss() -> None:
        nonlocal peak_bytes
        while not finished.wait(_POLL_INTERVAL_SECONDS):
            peak_bytes = max(peak_bytes, process.memory_info().rss)

    poller = threading.Thread(target=poll_rss)
    poller.start()
    try:
        function()
    finally:
        finished.set()
        poller.join()
    return max(peak_bytes, process.memory_info().rss)


def _measure_current_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise malloc reuses freed pages that are still resident, and the RSS does not rise.
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def measure_peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """Returns the peak memory during `function`: torch's allocations on a GPU, or the process's RSS on the CPU."""
    if device.type != "cuda":
        return _measure_peak_rss(function)
    torch.cuda.reset_peak_memory_stats(device)
    function()
    return torch.cuda.max_memory_allocated(device)


def measure_added_bytes(function: Callable[[], object], device: torch.device) -> int:
    """Returns the peak memory during `function`, minus the memory in use before it."""
    initial_bytes = _measure_current_bytes(device)
    peak_bytes = measure_peak_bytes(function, device)
    return max(peak_bytes - initial_bytes, 0)
