"""The lines that a run prints before its first step."""

from collections.abc import Collection
from pathlib import Path

import torch

from ..backends import describe_backend
from ..model.convolutional import has_bfloat16
from ..tabular.schema import is_table
from .latent_loss import LatentLoss
from .trainer import Trainer
from .unused_settings import find_unused_settings

VANISHING_GRADIENT_MESSAGE = (
    "the kernel is so narrow that its gradient vanishes in the latent space: pass --relative-bandwidths 2"
)


def has_vanishing_gradient(trainer: Trainer) -> bool:
    return isinstance(trainer.loss, LatentLoss) and trainer.loss.has_vanishing_gradient


def describe_launch(trainer: Trainer) -> str:
    """The device, backend, precision and bandwidths in effect, which can differ from those requested."""
    model = trainer.model
    settings = trainer.settings
    device = trainer.distributed.device

    items = [
        _describe_device(device),
        f"backend {describe_backend(model.backend, device)}",
        _describe_precision(trainer),
    ]
    allows_bfloat16 = any(getattr(module, "trains_in_bfloat16", False) for module in model.modules())
    if allows_bfloat16 and has_bfloat16(device):
        items.append("bfloat16 convolutions")
    if settings.drift_samples and "drift_samples" not in _find_unused_flags(trainer):
        items.append(f"{settings.drift_samples} drift samples")
    if trainer.distributed.size > 1:
        items.append(f"{trainer.distributed.size} ranks")
    if trainer.is_graphed:
        items.append("CUDA graph")
    if model.config.has_latent:
        items.append(f"a latent of {model.config.code_size}, {model.config.decoder} decoder")
    if model.config.has_frozen_autoencoder:
        items.append(f"a frozen latent of shape {model.config.latent_shape}")
    if model.config.context_size > 0:
        items.append(f"a context of {model.config.context_size}")
    items.append(_describe_kernel(trainer))
    if settings.loss.feature_extractor is not None:
        items.append(f"{settings.loss.feature_extractor} features from step {settings.loss.feature_start:,}")
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    items.append(f"{parameter_count:,} parameters")
    return ", ".join(items)


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"device {device} ({torch.cuda.get_device_name(device)})"
    return f"device {device}"


def _describe_precision(trainer: Trainer) -> str:
    actual = trainer.model.precision
    requested = trainer.settings.precision
    if requested in ("auto", actual):
        return f"precision {actual}"
    cause = "the stepwise route" if trainer.model.is_stepwise else "this device, or these sizes and equations"
    return f"precision {actual} ({requested} does not suit {cause})"


def _describe_kernel(trainer: Trainer) -> str:
    description = f"{trainer.settings.loss.kernel} kernel"
    if not trainer.loss.bandwidths:
        return description
    bandwidths = " ".join(f"{bandwidth:.3g}" for bandwidth in trainer.loss.bandwidths)
    return f"{description} at {bandwidths}"


def list_launch_notes(trainer: Trainer, explicit_names: Collection[str], run_path: Path) -> list[str]:
    """Lines on the `explicit_names` that have no effect, on a table's columns, and on resuming."""
    notes = []
    reasons = _find_unused_flags(trainer)
    for name in explicit_names:
        if name in reasons:
            notes.append(f"note: --{name.replace('_', '-')} has no effect, since {reasons[name]}")
    if has_vanishing_gradient(trainer):  # a new run raises instead
        notes.append(f"warning: {VANISHING_GRADIENT_MESSAGE} in a new run")
    if trainer.model.columns is not None:
        notes.append(trainer.model.columns.describe_contents())

    step = trainer.state.global_step
    if step >= trainer.settings.steps:
        notes.append(f"Already trained: {run_path} at step {step}")
    elif step > 0:
        notes.append(f"Resuming {run_path} at step {step}")
    return notes


def _find_unused_flags(trainer: Trainer) -> dict[str, str]:
    """`find_unused_settings`, and the flags that have no effect on this model, device or rank count."""
    reasons = find_unused_settings(trainer.settings)
    if trainer.model.is_stepwise:
        reasons["drift_samples"] = "Y takes the stepwise route"
    if trainer.distributed.size == 1:
        reasons |= dict.fromkeys(["global_mmd", "rank_timeout"], "there is one rank")
    if trainer.distributed.device.type != "cuda":
        reasons["cuda_graphs"] = "the device is not a CUDA GPU"
    if is_table(trainer.model.schema):
        reasons |= dict.fromkeys(["image_size", "npz_key", "layout"], "the data is a table")
    return reasons
