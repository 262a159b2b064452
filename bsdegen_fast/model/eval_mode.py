"""Puts a model in eval mode for the duration of a call, safely across threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn


@dataclass
class _SavedMode:
    was_training: bool
    reference_count: int = 0  # the active `use_eval_mode` blocks that include the module


_saved_modes: dict[nn.Module, _SavedMode] = {}
_saved_modes_lock = threading.Lock()


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Calls `model.eval()`. Blocks on several threads may overlap, so the last one to exit restores each mode."""
    modules = list(model.modules())
    _save_modes(modules)
    try:
        model.eval()
        yield
    finally:
        _restore_modes(modules)


def _save_modes(modules: list[nn.Module]) -> None:
    with _saved_modes_lock:
        for module in modules:
            saved_mode = _saved_modes.setdefault(module, _SavedMode(module.training))
            saved_mode.reference_count += 1


def _restore_modes(modules: list[nn.Module]) -> None:
    with _saved_modes_lock:
        for module in modules:
            saved_mode = _saved_modes[module]
            saved_mode.reference_count -= 1
            if saved_mode.reference_count == 0:
                module.training = saved_mode.was_training
                del _saved_modes[module]
