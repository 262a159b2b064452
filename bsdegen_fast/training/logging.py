"""A run's metrics: their collection from the device, and the JSON Lines files and TensorBoard that receive them."""

import json
import math
import os
import time
from collections import defaultdict
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..files import add_path_to_errors, append_json_lines, write_atomically
from .distributed import DistributedContext
from .objective import LossTerms

_UNPLOTTED_KEYS = ("step", "seconds", "learning_rate", "samples")


class StepMetrics(NamedTuple):
    loss: float
    terms: dict[str, float]
    seconds: float


class StepBuffer:
    """Holds the loss terms and timestamps of recent steps on the device, so that the host need not wait for each."""

    def __init__(self, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self._terms: list[LossTerms] = []
        self._timestamps: list[Any] = []

    def __len__(self) -> int:
        return len(self._terms)

    def restart_timer(self) -> None:
        """Excludes the time since the last step from the next one's. The buffer must be empty."""
        self._timestamps = [self._record_timestamp()]

    def append(self, terms: LossTerms) -> None:
        self._terms.append(terms)
        self._timestamps.append(self._record_timestamp())

    def flush(self, stop_signal: int) -> tuple[list[StepMetrics], int]:
        """Removes the steps. Returns their metrics averaged over the ranks, and the largest `stop_signal` of any."""
        names = list(self._terms[0])
        flat_terms: list[torch.Tensor] = []
        for terms in self._terms:
            flat_terms += terms.values()
        self._terms = []
        local_table = torch.stack(flat_terms).view(-1, len(names))
        table, stop_signal = self._distributed.all_reduce_metrics(local_table, stop_signal)

        losses = table.sum(1).tolist()
        metrics = []
        for loss, row, (start, end) in zip(losses, table.tolist(), pairwise(self._timestamps), strict=True):
            metrics.append(StepMetrics(loss, dict(zip(names, row, strict=True)), _get_elapsed_seconds(start, end)))
        return metrics, stop_signal

    def _record_timestamp(self) -> Any:
        """A CUDA event, or else the time at which the device became idle."""
        device = self._distributed.device
        if device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            return event
        torch.get_device_module(device).synchronize()
        return time.perf_counter()


def _get_elapsed_seconds(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    return start.elapsed_time(end) / 1e3


def open_tensorboard(directory: Path, last_step: int) -> Any:
    """A `SummaryWriter` that discards earlier events after `last_step`."""
    if find_spec("tensorboard") is None:
        raise ValueError("--tensorboard needs the package: pip install tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(directory, purge_step=last_step + 1)


class MetricLog:
    """A JSON Lines file of metrics. Lines that it did not write, such as a user's notes, are preserved.

    Args:
        path: the file, which is created if necessary.
        required_key: an entry is a line that has numbers under this key and under "step".
        last_step: later entries are deleted, since a resumed run repeats their steps.
        tensorboard: a `SummaryWriter` that also receives new entries.

    Attributes:
        series: for each metric, its value at each step.
    """

    def __init__(self, path: Path, required_key: str, last_step: float = math.inf, tensorboard: Any = None) -> None:
        self.series: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self._path = path
        self._tensorboard = tensorboard
        with add_path_to_errors(path):
            path.touch()

        lines = path.read_bytes().splitlines(keepends=True)
        retained_lines = []
        for line in lines:
            entry = _parse_entry(line, required_key)
            if entry is None:
                if not _is_truncated_entry(line):
                    retained_lines.append(line)
            elif entry["step"] <= last_step:
                self._add_to_series(entry)
                retained_lines.append(line)
        if len(retained_lines) < len(lines):
            with write_atomically(path) as file:
                file.writelines(retained_lines)

    def append(self, entries: list[dict[str, Any]]) -> None:
        append_json_lines(self._path, entries)
        for entry in entries:
            self._add_to_series(entry)
            if self._tensorboard is not None:
                for name in entry.keys() - {"step"}:
                    self._tensorboard.add_scalar(name, entry[name], entry["step"])

    def sync_to_disk(self) -> None:
        with add_path_to_errors(self._path), self._path.open("a") as file:
            os.fsync(file.fileno())

    def _add_to_series(self, entry: dict[str, Any]) -> None:
        for name, value in entry.items():
            if isinstance(value, int | float) and name not in _UNPLOTTED_KEYS:
                self.series[name][entry["step"]] = value


def _parse_entry(line: bytes, required_key: str) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    if isinstance(entry, dict) and all(isinstance(entry.get(key), int | float) for key in ("step", required_key)):
        return entry
    return None


def _is_truncated_entry(line: bytes) -> bool:
    """Whether the process was killed while it wrote this line."""
    if line.endswith(b"\n") or not line.startswith(b'{"step'):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False
