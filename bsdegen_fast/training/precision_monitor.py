"""Measures the precision of the |Z| matmuls between steps, so that a step itself never waits for the device."""

import torch
from torch import Tensor

from ..backends import resolve_backend
from ..backends.euler import HEAD
from ..euler import Precision
from ..euler.precision import list_allowed_precisions
from ..model import BSDEGen

CHECKPOINT_KEY = "progress.precision"
UNKNOWN_FORMAT = torch.tensor(-1)  # the default for a checkpoint that lacks CHECKPOINT_KEY

# The weights change fastest at first, so the interval between measurements doubles from the minimum to the maximum.
_MIN_INTERVAL = 8
_MAX_INTERVAL = 128
# A checkpoint holds an index into this list, so new entries must be appended.
_FORMAT_NAMES = ["torch.float32", "torch.float16", "torch.bfloat16", "torch.int8", "torch.int7"]


def is_measurement_due(step: int) -> bool:
    if step >= _MAX_INTERVAL:
        return step % _MAX_INTERVAL == 0
    return step >= _MIN_INTERVAL and step.bit_count() == 1


class PrecisionMonitor:
    """Keeps `model.precision` at the lowest allowed precision that meets its error bounds on the current weights.

    The result depends on the weights alone, so each rank measures for itself and none waits for another.

    Args:
        model: the model that trains. Its `precision` is the lowest allowed.
        ema_model: the model that samples, which gets the same precision.
        path_count: the number of paths in one step.
    """

    def __init__(self, model: BSDEGen, ema_model: BSDEGen, path_count: int) -> None:
        self._model = model
        self._ema_model = ema_model
        self._path_count = path_count
        self._lowest_precision = model.precision
        self.update_precision()

    def update_precision(self) -> None:
        self._model.precision = self._lowest_precision
        self._set_precision(self._model.running_precision(self._path_count))

    def _set_precision(self, precision: Precision) -> None:
        self._model.precision = precision
        self._ema_model.precision = precision

    def _get_format_indices(self) -> dict[str, int]:
        """The index in `_FORMAT_NAMES` of each precision that this device supports."""
        device = self._model.root_h.device
        backend = resolve_backend(self._model.backend, device)
        formats = HEAD.get_module(backend).native_formats(device)
        return {precision: _FORMAT_NAMES.index(str(dtype)) for precision, dtype in formats.items()}

    def state_dict(self) -> dict[str, Tensor]:
        format_index = self._get_format_indices()[self._model.precision]
        return {CHECKPOINT_KEY: torch.tensor(format_index)}

    def load_state_dict(self, checkpoint: dict[str, Tensor]) -> None:
        """Restores the stored format. If that is unknown or unsupported here, it measures the loaded weights."""
        stored_index = int(checkpoint[CHECKPOINT_KEY])
        format_indices = self._get_format_indices()
        for precision in list_allowed_precisions(self._lowest_precision):
            if format_indices.get(precision) == stored_index:
                self._set_precision(precision)
                return
        self.update_precision()
