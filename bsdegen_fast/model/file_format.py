"""Reads settings.json, and reads and writes the safetensors files. docs/run-format.md is the specification."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..files import write_atomically
from .config import ModelConfig, require
from .json_codec import parse_json, parse_settings, serialize_settings
from .migrations import migrate_settings

FORMAT_VERSION = 6
SETTINGS_FILE = "settings.json"
CHECKPOINT_FILE = "checkpoint.safetensors"
MODEL_FILE = "model.safetensors"

# safetensors limits its header to 100 MB, so a long metadata value is stored as a uint8 tensor.
_MAX_HEADER_VALUE_LENGTH = 1 << 20
_METADATA_TENSOR_PREFIX = "notes."
_METADATA_TENSOR_MARKER = '"stored as a tensor"'  # the header's entry for such a value


@dataclass(frozen=True)
class RunRecord:
    """The inputs of a run other than its settings."""

    data_fingerprint: str = ""
    own_parts: tuple[str, ...] = ()  # the names of the custom modules
    objective: tuple[str, ...] = ()  # the names of the custom functions in the loss, which sampling does not need
    context_fingerprint: str = ""


def read_settings_file(path: Path) -> tuple[dict[str, Any], RunRecord]:
    """Returns the settings as JSON values of the current format version, and the run's record."""
    settings = parse_json(path.read_bytes(), path)
    require(isinstance(settings, dict), f"{path} must hold a JSON object")
    version = settings.pop("format_version", FORMAT_VERSION)
    _require_supported_version(version, path)
    migrate_settings(settings, version, path, read_step=partial(_read_sibling_checkpoint_step, path))
    record = parse_settings(RunRecord, settings.pop("record", {}), path)
    return settings, record


def _read_sibling_checkpoint_step(settings_file: Path) -> int | None:
    checkpoint_file = settings_file.with_name(CHECKPOINT_FILE)
    return read_checkpoint_step(checkpoint_file) if checkpoint_file.is_file() else None


def _require_supported_version(version: object, path: Path) -> None:
    require(
        version in range(1, FORMAT_VERSION + 1),
        f"{path} has format version {version!r}, and this release reads up to {FORMAT_VERSION}: upgrade bsdegen-fast",
    )


def write_tensors(path: Path, state_dict: Mapping[str, Tensor], metadata: Mapping[str, object]) -> None:
    """Atomically writes a safetensors file with checksums. A metadata value that is not a string is stored as JSON.

    Raises:
        FloatingPointError: if a tensor is not finite. Nothing is written.
    """
    tensors = _prepare_tensors(state_dict)
    texts = {}
    for key, value in metadata.items():
        text = value if isinstance(value, str) else json.dumps(serialize_settings(value))
        if len(text) > _MAX_HEADER_VALUE_LENGTH:
            tensors[_METADATA_TENSOR_PREFIX + key] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
            text = _METADATA_TENSOR_MARKER
        texts[key] = text
    entries: dict[str, Tensor | str] = {**tensors, **texts}
    checksums = {key: _compute_checksum(value) for key, value in entries.items()}
    header = {"format_version": str(FORMAT_VERSION), **texts, "checksums": json.dumps(checksums)}
    with write_atomically(path) as file:
        file.write(safetensors.torch.save(tensors, header))


def _prepare_tensors(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns contiguous CPU tensors that share no storage, as safetensors requires."""
    tensors = {}
    storage_addresses = set()
    for key, tensor in state_dict.items():
        if not _is_finite(tensor):
            raise FloatingPointError(f"{key} is no longer finite")
        address = tensor.untyped_storage().data_ptr()
        tensors[key] = tensor.detach().to("cpu", copy=address in storage_addresses).contiguous()
        storage_addresses.add(address)
    return tensors


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    minimum, maximum = tensor.aminmax()  # any NaN or infinity appears in these, which take one pass and no copy
    return bool(minimum.isfinite() and maximum.isfinite())


def read_metadata[T](path: Path, key: str, target_type: type[T]) -> T | None:
    """Returns a JSON value from the metadata of a safetensors file as `target_type`, or None if `key` is absent."""
    with _open_safetensors(path) as file:
        header = file.metadata() or {}
        if key not in header:
            return None
        _require_supported_version(parse_json(header.get("format_version", "null"), path), path)
        text = header[key]
        _verify_checksums({key: text}, header, path)
        if text == _METADATA_TENSOR_MARKER:
            tensor_key = _METADATA_TENSOR_PREFIX + key
            tensor = file.get_tensor(tensor_key)
            _verify_checksums({tensor_key: tensor}, header, path)
            text = tensor.numpy().tobytes()
    return parse_settings(target_type, parse_json(text, path), path)


def read_tensors(path: Path, *prefixes: str) -> dict[str, Tensor]:
    """Returns the tensors under the first of `prefixes` that has any, with that prefix removed from their keys."""
    with _open_safetensors(path) as file:
        all_keys = file.keys()
        keys = [key for key in all_keys if not key.startswith(_METADATA_TENSOR_PREFIX)]
        for prefix in prefixes:
            tensors = {key: file.get_tensor(key) for key in keys if key.startswith(prefix)}
            _verify_checksums(tensors, file.metadata() or {}, path)
            if tensors:
                return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
    raise ValueError(f"{path} holds no weights of a model or a run")


def read_checkpoint_step(checkpoint_file: Path) -> int:
    return int(read_tensors(checkpoint_file, "progress.")["step"])


def require_matching_checkpoint(checkpoint_file: Path, config: ModelConfig) -> None:
    """Checks that a checkpoint was trained with `config`, which comes from the settings file in its directory."""
    trained_config = read_metadata(checkpoint_file, "trained", ModelConfig)
    if trained_config is None:
        return
    expected_values = serialize_settings(config)
    for name, value in serialize_settings(trained_config).items():
        if value != expected_values[name]:
            raise ValueError(
                f"{checkpoint_file} was trained with {name} = {value!s:.40}, but the {SETTINGS_FILE} beside it has "
                f"{expected_values[name]!s:.40}: restore the run's original files"
            )


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _compute_checksum(value: Tensor | str) -> int:
    if isinstance(value, str):
        return zlib.crc32(value.encode())
    return zlib.crc32(value.reshape(-1).view(torch.uint8).numpy().data)


def _verify_checksums(entries: Mapping[str, Tensor | str], header: dict[str, str], path: Path) -> None:
    """Compares `entries` with the checksums in the header. Some checkpoints have none."""
    if "checksums" not in header:
        return
    checksums = parse_json(header["checksums"], path)
    for key, value in entries.items():
        is_intact = isinstance(checksums, dict) and checksums.get(key) == _compute_checksum(value)
        require(is_intact, f"{path} is damaged: {key} does not match its checksum")
