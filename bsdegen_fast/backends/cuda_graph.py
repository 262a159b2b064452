"""Captures a training update as a CUDA graph, so that a step costs the host one launch."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

Update = Callable[[Tensor], dict[str, Tensor]]  # maps a batch's row indices to the terms of its loss

_WARMUP_UPDATES = 2  # they compile and check the kernels, and fill the caches
_is_warming_up = ContextVar("is_warming_up", default=False)


class _CaptureRefusedError(RuntimeError):
    """Raised by `refuse_capture`, and caught by `capture_graph`."""


def refuse_capture() -> None:
    """Makes an enclosing `capture_graph` return None. For code that cannot be captured, yet never synchronizes."""
    if _is_warming_up.get():
        raise _CaptureRefusedError


@contextmanager
def forbid_host_sync() -> Iterator[None]:
    """Makes any CUDA call that synchronizes with the host raise a RuntimeError."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def _set_capturable(optimizer: torch.optim.Optimizer, capturable: bool) -> None:
    for group in optimizer.param_groups:
        group["capturable"] = capturable


def _warm_up_update(update: Update, indices: Tensor, stream: torch.cuda.Stream) -> bool:
    """Runs `update` a few times on `stream`, and returns whether it can be captured."""
    token = _is_warming_up.set(True)
    try:
        with torch.cuda.stream(stream):
            for _ in range(_WARMUP_UPDATES):
                update(indices)
            with forbid_host_sync():
                update(indices)
    except _CaptureRefusedError:
        return False
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return False
    finally:
        _is_warming_up.reset(token)
        torch.cuda.synchronize(indices.device)
    return True


def capture_graph(update: Update, indices: Tensor, optimizer: torch.optim.Optimizer) -> Update | None:
    """Returns a function that replays `update`, or None if it synchronizes with the host or calls `refuse_capture`.

    This runs `update` a few times. `indices` becomes the graph's input buffer.
    """
    # A fused optimizer is always capturable, but warns if the flag is set outside a capture, as after an earlier one.
    _set_capturable(optimizer, False)
    stream = torch.cuda.Stream(indices.device)
    stream.wait_stream(torch.cuda.current_stream(indices.device))
    if not _warm_up_update(update, indices, stream):
        return None

    _set_capturable(optimizer, True)
    gc.collect()  # destroying an earlier run's graph during this capture would invalidate it
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss_terms = update(indices)

    def replay_update(batch_indices: Tensor) -> dict[str, Tensor]:
        indices.copy_(batch_indices)
        graph.replay()
        copied_values = torch.stack(list(loss_terms.values()))  # the next replay overwrites `loss_terms`
        return dict(zip(loss_terms, copied_values, strict=True))

    return replay_update
