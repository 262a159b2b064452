"""Converts settings dataclasses to and from JSON values. Each error is one line that names the file."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from .constraints import RANGE_ERROR_TYPES


def parse_json(text: str | bytes, path: Path) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} is damaged, or not valid JSON: {error}") from error


def serialize_settings(settings: object) -> Any:
    """Converts settings to JSON values."""
    return json.loads(json.dumps(settings, default=_convert_to_builtin))


def _convert_to_builtin(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Path):
        return str(value)
    return value.tolist()  # a coefficient may be a tensor or an array


def parse_settings[T](target_type: type[T], values: object, path: Path) -> T:
    """Converts JSON values to `target_type`. Absent fields take their defaults, and unknown fields are rejected."""
    try:
        return TypeAdapter(target_type).validate_python(values, extra="forbid")
    except ValidationError as error:
        raise ValueError(f"{path}: {_describe_first_error(error)}") from error


def _describe_first_error(error: ValidationError) -> str:
    details = error.errors()[0]
    if details["type"] == "value_error":  # raised by a `__post_init__`, whose message names the field
        return str(details["ctx"]["error"])
    field = ".".join(str(key) for key in details["loc"][:2])  # the section and the setting
    if details["type"] == "unexpected_keyword_argument":
        return f"{field}: no such setting in this release"
    if details["type"] in RANGE_ERROR_TYPES:
        return f"{field}: {details['msg']}, not {details['input']!r:.40}"
    return f"{field}: {details['msg']}"
