"""Locks a run directory, protects its contents, and writes its settings, checkpoint and model files."""

import json
import sys
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock
from torch import Tensor

from ..data.named import DATASET_TITLES
from ..evaluation.pretrained_metrics import read_architecture_name
from ..files import write_atomically
from ..locks import LockHeldError, hold_lock, is_lock_lost
from ..model import BSDEGen, file_format
from ..model.file_format import CHECKPOINT_FILE, FORMAT_VERSION, MODEL_FILE, SETTINGS_FILE, RunRecord
from ..model.json_codec import serialize_settings
from ..model.serialization import write_model_file
from .config import TrainSettings
from .errors import RunError
from .unused_settings import find_unused_settings

_SETTINGS_CHANGEABLE_ON_RESUME = ("steps", "learning_rate", "lr_schedule")
_MAX_REPORTED_CONFLICTS = 3
_LOCK_FILE = ".lock"


class Run(NamedTuple):
    """The contents of settings.json."""

    settings: TrainSettings
    record: RunRecord


def find_resume_conflicts(stored: TrainSettings, requested: TrainSettings) -> dict[str, str]:
    """Maps the name of each setting that prevents resuming to a description of its two values."""
    unused_names = find_unused_settings(stored).keys() & find_unused_settings(requested).keys()
    ignored_names = {
        *_SETTINGS_CHANGEABLE_ON_RESUME,
        *vars(stored.data),  # the data is compared by its fingerprint, so it may move
        "context",  # likewise
        *(unused_names - vars(stored.model).keys()),  # the checkpoint must match the whole model configuration
    }
    requested_values = serialize_settings(requested.flatten())
    conflicts = {}
    for name, stored_value in serialize_settings(stored.flatten()).items():
        requested_value = requested_values[name]
        if stored_value != requested_value and name not in ignored_names:
            conflicts[name] = f"{name} was {stored_value!s:.40} and is now {requested_value!s:.40}"
    return conflicts


class RunDirectory(ExitStack):
    """A run's files. The lock that `acquire` takes is held to the end of the `with` block."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._settings_path = path / SETTINGS_FILE
        self._checkpoint_path = path / CHECKPOINT_FILE
        self._lock: BaseFileLock | None = None

    @property
    def has_checkpoint(self) -> bool:
        return self._checkpoint_path.exists()

    def read(self) -> Run | None:
        """The stored run. None if there is no settings file, or only one that no run wrote."""
        if not self._settings_path.is_file():
            return None
        document, record = file_format.read_settings_file(self._settings_path)
        if record == RunRecord():
            return None
        return Run(file_format.parse_settings(TrainSettings, document, self._settings_path), record)

    def acquire(self) -> Run | None:
        """Creates and locks the directory, checks its contents, and returns the stored run."""
        if self.path.exists() and not self.path.is_dir():
            raise RunError(f"{self.path} is a file: --out must be a directory")
        has_visible_files = any(not entry.name.startswith(".") for entry in self.path.glob("*"))
        if has_visible_files and self.read() is None:
            raise RunError(f"{self.path} is not empty and is not a run directory: choose another --out")
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        self._acquire_lock()
        if is_new:
            self.callback(self._remove_if_unused)  # it runs while the lock is still held

        run = self.read()
        if run is None:
            return None
        if self.has_checkpoint:
            file_format.require_matching_checkpoint(self._checkpoint_path, run.settings.model)
        elif (self.path / "samples.png").exists() or (self.path / MODEL_FILE).exists():  # both follow a checkpoint
            raise RunError(f"{self.path} is missing its {CHECKPOINT_FILE}: restore it, or choose another --out")
        for partial_file in self.path.glob(".*.safetensors*.partial"):  # left by a process that was killed
            partial_file.unlink()
        return run

    def _acquire_lock(self) -> None:
        message = f"Waiting to see whether the process that locked {self.path} is still running"
        lock = hold_lock(self.path / _LOCK_FILE, blocking=False, on_wait=lambda: print(message, file=sys.stderr))
        try:
            self._lock = self.enter_context(lock)
        except LockHeldError as error:
            cause = f"{self.path} is in use by another training process, which holds {error}"
            raise RunError(f"{cause}: choose another --out") from error

    def _remove_if_unused(self) -> None:
        """Removes the directory of a run that was refused before it wrote a file."""
        with suppress(OSError):
            if [entry.name for entry in self.path.iterdir()] == [_LOCK_FILE]:
                (self.path / _LOCK_FILE).unlink()
                self.path.rmdir()

    def require_arguments(self, stored: Run, given_names: Collection[str]) -> None:
        """Checks that `given_names` includes each argument of `train` that the run has, and no file stores."""
        required_names = [*stored.record.own_parts, *stored.record.objective]
        if stored.record.context_fingerprint:
            required_names.append("context")
        missing_arguments = [f"{name}=..." for name in required_names if name not in given_names]
        if missing_arguments:
            call = f"train(..., {', '.join(missing_arguments)})"
            raise RunError(f"{self.path} holds a run that started with custom arguments: resume it with {call}")

    def require_resumable(self, stored: Run, requested: Run) -> None:
        causes = []
        if stored.record.data_fingerprint != requested.record.data_fingerprint:
            causes.append(f"its data, from {stored.settings.data.data}, was not this data")
        if stored.record.own_parts != requested.record.own_parts:
            causes.append(f"its custom modules are {list(stored.record.own_parts)}")
        if stored.record.objective != requested.record.objective:
            causes.append(f"its custom functions are {list(stored.record.objective)}")
        if stored.record.context_fingerprint != requested.record.context_fingerprint:
            causes.append(f"its context, from {stored.settings.context}, was not this context")
        causes += find_resume_conflicts(stored.settings, requested.settings).values()
        if causes:
            details = "; ".join(causes[:_MAX_REPORTED_CONFLICTS])
            advice = f"choose another --out, with --init-from {self.path} to start from its weights"
            raise RunError(f"{self.path} holds a run with other settings ({details}): {advice}")

    def write_settings(self, run: Run) -> None:
        document = {
            "format_version": FORMAT_VERSION,
            **serialize_settings(run.settings),
            "record": serialize_settings(run.record),
        }
        with write_atomically(self._settings_path) as file:
            file.write(json.dumps(document, indent=2).encode() + b"\n")

    def read_checkpoint(self) -> dict[str, Tensor] | None:
        if not self.has_checkpoint:
            return None
        return file_format.read_tensors(self._checkpoint_path, "")

    def write_checkpoint(self, tensors: dict[str, Tensor], settings: TrainSettings, launch_description: str) -> None:
        if self._lock is not None and is_lock_lost(self._lock):
            raise RunError(f"this process lost its lock on {self.path}, and another may be training there")
        metadata = {"launch": launch_description, "trained": settings.model}
        file_format.write_tensors(self._checkpoint_path, tensors, metadata)

    def write_finished_model(self, model: BSDEGen, settings: TrainSettings, step: int) -> Path:
        """Keeps the model of a run that is being extended, since the restarted schedule first makes it worse."""
        file_name = f"model-step-{step:07}.safetensors"
        self.write_model(model, settings, step, file_name)
        return self.path / file_name

    def write_model(self, model: BSDEGen, settings: TrainSettings, step: int, file_name: str = MODEL_FILE) -> None:
        """Writes the file to share. It records how the data was read, and its name only for a public data set."""
        public_name = settings.data.data if settings.data.data in DATASET_TITLES else None
        data_settings = replace(settings.data, data=public_name, download_dir=None).remove_column_overrides()
        metadata: dict[str, object] = {"step": step, "data": data_settings}
        if settings.loss.feature_extractor is not None:
            architecture = read_architecture_name(settings.loss.feature_extractor)  # its name may be a private path
            metadata["feature_extractor"] = json.dumps(architecture)
        write_model_file(self.path / file_name, model, model.own_parts, metadata)
