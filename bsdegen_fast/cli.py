"""What the commands share: one-line errors, and the flags that open a model."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import tyro

from .backends import Backend, resolve_backend
from .data import DataSettings
from .model import BSDEGen, ModelConfig, file_format, load
from .model.serialization import find_weights_file, is_safetensors
from .training import RunError, read_settings
from .training.config import PrecisionChoice, resolve_precision
from .training.distributed import resolve_device

_USER_ERRORS = (ValueError, OSError, RunError, FloatingPointError, MemoryError, torch.OutOfMemoryError)
_CPU_ALLOCATOR_MESSAGE = "can't allocate memory"  # torch's CPU allocator raises a plain RuntimeError
_MAX_UNEXPECTED_MESSAGE_LENGTH = 600
_SIGNAL_STATUS_OFFSET = 128  # by the shell's convention, a signal gives the exit status 128 + its number


@contextmanager
def report_errors() -> Iterator[None]:
    """Ends the process with one line, and no traceback. `python -X dev` shows the traceback of an unexpected error."""
    prefix = f"[rank {os.environ['RANK']}] " if "RANK" in os.environ else ""
    if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:  # as the package sets it while a command starts
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt as interrupt:
        print(f"{prefix}{str(interrupt) or 'interrupted'}", file=sys.stderr)
        sys.exit(_SIGNAL_STATUS_OFFSET + getattr(interrupt, "signal_number", signal.SIGINT))
    except Exception as error:
        message = " ".join(str(error).splitlines())
        if not isinstance(error, _USER_ERRORS) and _CPU_ALLOCATOR_MESSAGE not in message:
            if sys.flags.dev_mode:
                raise
            details = message[:_MAX_UNEXPECTED_MESSAGE_LENGTH]
            message = f"{type(error).__name__}: {details} (python -X dev shows the traceback)"
        print(f"{prefix}error: {message or 'out of memory'}", file=sys.stderr)
        sys.exit(1)


@dataclass(frozen=True)
class ModelFlags:
    run: tyro.conf.Positional[Path]
    """A model.safetensors file, a run directory, or a .pt checkpoint of the paper's author."""
    seed: int = 0
    """Determines the noise."""
    ema: bool = True
    """Uses the EMA weights if the run has them."""
    dropout: bool = True
    """Samples with the dropout that the model was trained with, if any. The paper's scripts sample without."""
    time_steps: int | None = None
    """Overrides the model's N. A .pt file does not record N, and is assumed to have 200."""
    precision: PrecisionChoice = "auto"
    """The lowest precision allowed for the |Z| matmuls. auto allows all, and so selects the device's fastest."""
    device: str = "auto"
    """cpu, cuda, cuda:1 and so on. auto is a CUDA GPU if there is one."""
    backend: Backend = "auto"
    """The backend that runs the kernels."""

    def open_model(self, sample_count: int) -> BSDEGen:
        """Loads the model onto its device, and prints the backend and precision for `sample_count` samples."""
        if not 0 <= self.seed < 2**64:
            raise ValueError(f"seed must be at least 0 and below 2^64, not {self.seed}")
        device = resolve_device(self.device)
        backend = resolve_backend(self.backend, device)
        changes = None if self.time_steps is None else {"time_steps": self.time_steps}
        model = load(self.run, resolve_precision(self.precision), self.backend, ema=self.ema, changes=changes)
        model.to(device)
        model.sampling_dropout = self.dropout
        model.precision = model.running_precision(min(sample_count, model.chunk_size))
        print(f"device {device}, backend {backend}, precision {model.precision}", flush=True)
        return model


def read_data_settings(path: Path, config: ModelConfig) -> DataSettings:
    """How the model at `path` read its training data: as its run directory or file records, or as its shape implies."""
    if (path / file_format.SETTINGS_FILE).is_file():
        return read_settings(path).data
    weights_path = find_weights_file(path)
    if is_safetensors(weights_path):
        stored_settings = file_format.read_metadata(weights_path, "data", DataSettings)
        if stored_settings is not None:
            return stored_settings
    if config.is_image:
        return DataSettings()
    if config.is_field:
        return DataSettings(layout="fields")
    return DataSettings(layout="series" if len(config.shape) == 2 else "vectors")


def match_model_shape(settings: DataSettings, config: ModelConfig) -> DataSettings:
    """Makes a directory of images load with the model's size and channels, instead of those that it would infer."""
    if config.is_field:
        return replace(settings, layout="fields", image_size=None)
    if not config.is_image or not Path(settings.data or "").expanduser().is_dir():
        return settings
    channel_count, height, width = config.shape
    return replace(settings, image_size=(height, width), color="gray" if channel_count == 1 else "rgb")
