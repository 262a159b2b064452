"""Writes model files, and reads the configuration and weights of a model file, a run directory or a .pt checkpoint."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ..torch_internals import COMPILED_MODULE_ATTRIBUTE
from . import file_format
from .comparison import list_differences
from .config import ModelConfig, require
from .custom_modules import STORED_MODULE_NAMES, get_optional_tensors, require_registered_weights
from .file_format import CHECKPOINT_FILE, MODEL_FILE, SETTINGS_FILE
from .json_codec import parse_settings
from .paper_checkpoint import read_paper_checkpoint
from .protocol import Model

_HEADER_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header


class StoredModel(NamedTuple):
    config: ModelConfig
    weights: dict[str, Tensor]
    own_parts: tuple[str, ...] = ()  # the names of the custom modules
    step: int | None = None
    feature_extractor: str | None = None  # from a model file: the architecture that it was trained on


def save_model(model: Model, path: str | os.PathLike[str], model_class: Callable[[ModelConfig], Model]) -> None:
    """Implements `BSDEGen.save`. A module that differs from that of `model_class(config)` is recorded as custom."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        expected_model = model_class(model.config)
    expected_model.columns = model.columns
    differences = list_differences(cast(nn.Module, model), cast(nn.Module, expected_model))

    unrestorable = [name for name in differences if name not in STORED_MODULE_NAMES]
    if unrestorable:
        raise ValueError(
            f"this model's {' and '.join(unrestorable)} no longer match its config, so load could not rebuild it. "
            "Build a BSDEGen from the intended config, or save the weights with torch.save(model.state_dict(), path)"
        )
    if differences:
        require_registered_weights(model)
    own_parts = ["autoencoder", *differences] if model.config.has_frozen_autoencoder else differences
    write_model_file(Path(path), model, own_parts, {})


def write_model_file(path: Path, model: Model, own_parts: list[str], metadata: Mapping[str, object]) -> None:
    """Writes the state dict, the configuration, the names of the custom modules and further `metadata`."""
    state_dict = cast(nn.Module, model).state_dict(prefix="model.")
    file_format.write_tensors(path, state_dict, {"config": model.config, "own_parts": own_parts, **metadata})


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        prefix = file.read(_HEADER_LENGTH_BYTES + 1)
    return path.suffix == ".safetensors" or prefix[_HEADER_LENGTH_BYTES:] == b"{"


def find_weights_file(path: Path) -> Path:
    """Returns `path` if it is a file. For a directory, returns its checkpoint or, without one, its model file."""
    if not path.is_dir():
        return path
    if (path / MODEL_FILE).exists() and not (path / CHECKPOINT_FILE).exists():
        return path / MODEL_FILE
    return path / CHECKPOINT_FILE


def read_stored_model(path: Path, ema: bool = True) -> StoredModel:
    """Reads a model file, a run directory, a run's checkpoint or a .pt checkpoint of the paper's author."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir() and not is_safetensors(path):
        config, weights = read_paper_checkpoint(path)
        return StoredModel(config, weights)
    weights_file = find_weights_file(path)
    model_config = file_format.read_metadata(weights_file, "config", ModelConfig) if weights_file.is_file() else None
    if model_config is None:
        return _read_run(path, weights_file, ema)
    require(ema, f"{weights_file} holds one set of weights; the raw weights of a run are in its {CHECKPOINT_FILE}")
    return _read_model_file(weights_file, model_config)


def _read_model_file(path: Path, config: ModelConfig) -> StoredModel:
    own_parts = file_format.read_metadata(path, "own_parts", tuple[str, ...]) or ()
    weights = file_format.read_tensors(path, "model.")
    step = file_format.read_metadata(path, "step", int)
    feature_extractor = file_format.read_metadata(path, "feature_extractor", str)
    return StoredModel(config, weights, own_parts, step, feature_extractor)


def _read_run(path: Path, checkpoint_file: Path, ema: bool) -> StoredModel:
    settings_file = checkpoint_file.with_name(SETTINGS_FILE)
    if not settings_file.is_file():
        if path.is_dir():
            raise ValueError(f"{path} is not a run directory: it has no {SETTINGS_FILE}")
        raise ValueError(f"{path} is not from model.save, and has no {SETTINGS_FILE} beside it")
    settings, record = file_format.read_settings_file(settings_file)
    require(checkpoint_file.is_file(), f"the run in {path} has not saved a checkpoint yet")
    config = parse_settings(ModelConfig, settings.get("model", {}), settings_file)
    file_format.require_matching_checkpoint(checkpoint_file, config)
    prefixes = ("ema.", "model.") if ema else ("model.",)
    weights = file_format.read_tensors(checkpoint_file, *prefixes)
    return StoredModel(config, weights, record.own_parts, file_format.read_checkpoint_step(checkpoint_file))


def load_weights(model: Model, stored: StoredModel, path: object) -> None:
    """Copies the stored weights into `model`. `path` names their source in error messages."""
    require_custom_modules(stored, model.own_parts, path)
    module = cast(nn.Module, model)
    state_dict = module.state_dict()
    # Either model may have submodules that are wrapped by torch.compile.
    model_keys = {strip_compiled_prefix(key): key for key in state_dict}
    weights = {}
    for stored_key, tensor in stored.weights.items():
        weights[model_keys.get(strip_compiled_prefix(stored_key), stored_key)] = tensor
    if model.config.is_image:  # the units of images are fixed
        weights.pop("data_offset", None)
        weights.pop("data_scale", None)
    try:
        module.load_state_dict(get_optional_tensors(state_dict) | weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"the weights in {path} do not fit the model: {reason}") from error


def require_custom_modules(stored: StoredModel, given_names: Collection[str], path: object) -> None:
    """Checks that `given_names` includes every custom module that the stored model was trained with."""
    missing_arguments = [f"{name}=..." for name in stored.own_parts if name not in given_names]
    if missing_arguments:
        call = f"load(path, {', '.join(missing_arguments)})"
        raise ValueError(f"{path} was trained with custom modules: open it with {call}")


def strip_compiled_prefix(key: str) -> str:
    """Returns the state-dict key that `key` would be without `torch.compile`."""
    return key.replace(f"{COMPILED_MODULE_ATTRIBUTE}.", "")
