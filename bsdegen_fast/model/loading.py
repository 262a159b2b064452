"""`load`: builds a `BSDEGen` from a stored configuration and weights."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..backends import Backend
from ..euler import LinearGenerator, LinearProcess, Precision
from .bsde import BSDEGen
from .config import ModelConfig, require
from .custom_modules import STORED_MODULE_NAMES, CustomModules, require_registered_weights
from .serialization import StoredModel, load_weights, read_stored_model, require_custom_modules, strip_compiled_prefix


def load(
    path: str | os.PathLike[str],
    precision: Precision = "full",
    backend: Backend = "auto",
    *,
    ema: bool = True,
    changes: Mapping[str, Any] | None = None,
    **parts: Unpack[CustomModules],
) -> BSDEGen:
    """Loads a trained model. No code from the file is run.

    Args:
        path: a file from `model.save`, a run directory, or a .pt checkpoint of the paper's author.
        precision, backend: as for `fused_euler`.
        ema: loads the EMA weights if a run has them.
        changes: fields of the configuration to replace, such as the `time_steps` that a .pt file does not record.
        parts: the custom modules that the model was trained with. The model gets copies, and these stay unchanged.

    Returns:
        The model, on the CPU and in eval mode.

    Example:
        >>> BSDEGen(ModelConfig(shape=(2,))).save("model.safetensors")
        >>> samples = load("model.safetensors").sample(5)
    """
    stored = read_stored_model(Path(path), ema)
    config = _apply_changes(stored.config, changes or {})
    require_custom_modules(stored, parts.keys(), path)
    require(config.has_frozen_autoencoder or "autoencoder" not in parts, f"{path} has no custom autoencoder")
    _require_matching_shapes(config, stored, parts, path)

    with torch.random.fork_rng(devices=[]):  # the discarded initial weights must not advance the caller's generator
        model = BSDEGen(config, precision=precision, backend=backend, **copy.deepcopy(parts))
    float_dtypes = {tensor.dtype for tensor in stored.weights.values() if tensor.is_floating_point()}
    if float_dtypes == {torch.float64}:
        model.double()
    load_weights(model, stored, path)

    if len(parts) > 1:  # a closure over one of the passed modules would still use the weights of the original
        originals = nn.ModuleList(part for part in parts.values() if isinstance(part, nn.Module))
        require_registered_weights(model, among=list(originals.parameters()))
    return model.eval()


def build_meta_model(config: ModelConfig, **parts: Unpack[CustomModules]) -> BSDEGen:
    """Builds the networks on the meta device, with shapes and no memory. The weightless equations are placeholders."""
    placeholders: CustomModules = {"process": LinearProcess(), "generator": LinearGenerator()}
    with torch.device("meta"), _SkipMetaInitialization():
        return BSDEGen(config, **(placeholders | parts))


def _apply_changes(config: ModelConfig, changes: Mapping[str, Any]) -> ModelConfig:
    config = replace(config, **changes)
    if config.times is not None and ("time_steps" in changes or "horizon" in changes):
        raise ValueError("time_steps and horizon cannot replace this model's uneven grid of times")
    return config


def _require_matching_shapes(config: ModelConfig, stored: StoredModel, parts: CustomModules, path: object) -> None:
    """Checks that the file holds every tensor that `config` would allocate, before anything is allocated."""
    stored_shapes = {strip_compiled_prefix(key): tuple(tensor.shape) for key, tensor in stored.weights.items()}
    identities: Any = dict.fromkeys(STORED_MODULE_NAMES & parts.keys(), nn.Identity())  # these are already allocated
    prefix = f"the weights in {path} do not fit the model"
    for key, tensor in build_meta_model(config, **identities).state_dict().items():
        require(key in stored_shapes, f"{prefix}: {key} is missing")
        expected_shape = tuple(tensor.shape)
        require(
            stored_shapes[key] == expected_shape,
            f"{prefix}: size mismatch for {key}: the file has {stored_shapes[key]}, "
            f"and the configuration needs {expected_shape}",
        )


class _SkipMetaInitialization(TorchFunctionMode):
    """Skips in-place operations on meta tensors. They change nothing, and the first imports Dynamo, which is slow."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        name = getattr(func, "__name__", "")
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place and isinstance(target, Tensor) and target.is_meta:
            return target
        return func(*args, **kwargs)
