"""Converts the settings of earlier format versions to the current one. docs/run-format.md lists the differences."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from .autoencoder import LATENT_BANDWIDTH_DIVISOR
from .config import ModelConfig, require
from .json_codec import parse_settings

_LAST_SETTINGS_CHANGE = 3  # later versions only add settings, whose defaults suit every earlier run
_V1_LATENT_BETA_SCALE = 0.003  # version 1 multiplied beta by this in a latent model


@dataclass(frozen=True)
class _RemovedLossSettings:
    """The loss settings that only versions 1 and 2 had, with their defaults."""

    code_narrowing: float = 3.5  # divided the relative bandwidths of a latent model
    late_step: int | None = None  # from this step on, late_spread replaced grain_spread
    late_spread: float = 0.85


def migrate_settings(settings: dict[str, Any], version: int, path: Path, read_step: Callable[[], int | None]) -> None:
    """Updates `settings` in place, so that a stored run continues with the same loss.

    Args:
        settings: the JSON object of a settings file.
        version: its format version.
        path: the file, for error messages.
        read_step: returns the step of the run's checkpoint, or None if it has none. It is called only if needed.
    """
    if version >= _LAST_SETTINGS_CHANGE:
        return
    config = parse_settings(ModelConfig, settings.get("model", {}), path)
    loss = settings.setdefault("loss", {})
    require(isinstance(loss, dict), f"{path}: loss must be a JSON object")
    removed = _pop_removed_settings(loss, path)

    old_divisor = removed.code_narrowing
    if version == 1:
        loss["beta"] = _convert_v1_beta(loss.get("beta", 1), config)
        if loss.get("kernel") != "laplace":  # version 1 divided the bandwidths of this kernel only
            old_divisor = 1
    if config.has_latent:
        _rescale_relative_bandwidths(loss, LATENT_BANDWIDTH_DIVISOR / old_divisor, path)
    if removed.late_step is not None:
        step = read_step()
        if step is not None and step >= removed.late_step:  # the run keeps the value that it has reached
            loss["grain_spread"] = removed.late_spread


def _pop_removed_settings(loss: dict[str, Any], path: Path) -> _RemovedLossSettings:
    values = {}
    for field in fields(_RemovedLossSettings):
        if field.name in loss:
            values[field.name] = loss.pop(field.name)
    removed = parse_settings(_RemovedLossSettings, values, path)
    require(removed.code_narrowing > 0, f"{path}: code_narrowing must be positive, not {removed.code_narrowing}")
    return removed


def _convert_v1_beta(beta: float, config: ModelConfig) -> float | None:
    if config.alpha == 0:
        return None
    return beta * _V1_LATENT_BETA_SCALE if config.has_latent else beta


def _rescale_relative_bandwidths(loss: dict[str, Any], factor: float, path: Path) -> None:
    bandwidths = parse_settings(tuple[float, ...], loss.get("relative_bandwidths") or (), path)
    if bandwidths:
        loss["relative_bandwidths"] = [bandwidth * factor for bandwidth in bandwidths]
