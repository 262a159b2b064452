"""Converts NumPy arrays and data frames to tensors. Frames are duck-typed, so pandas is never imported."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Tensor | np.ndarray | Any  # Any is a data frame or a series

NUMERIC_KINDS = "biuf"  # NumPy's dtype kinds for booleans, integers, unsigned integers and floats


def get_column_names(value: object) -> list[Any] | None:
    columns = getattr(value, "columns", None)
    return None if columns is None else list(columns)


def check_unique_columns(name: str, columns: list[Any]) -> None:
    if len(set(columns)) < len(columns):
        raise ValueError(f"{name} has duplicate column names: {columns}")


def align_columns(name: str, value: Any, expected_columns: list[Any] | None, source_name: str) -> Array:
    """Reorders the columns of `value` to those of the argument `source_name`, if both are data frames."""
    if expected_columns is None:
        return value
    columns = get_column_names(value)
    if columns is None or columns == expected_columns:
        return value
    if len(columns) != len(expected_columns) or set(columns) != set(expected_columns):
        raise ValueError(f"{source_name} has the columns {expected_columns}, but {name} has {columns}")
    return value[expected_columns]


def convert_to_tensor(name: str, value: Array, like: object = None) -> Tensor:
    """Returns a real tensor unchanged, and an array on the device of `like`, in a float dtype that holds its values."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise TypeError(f"{name} must be a real tensor, not {value.dtype}")
        if like is not None and isinstance(like, Tensor) and value.device != like.device:
            raise ValueError(f"{name} is on {value.device}, but x is on {like.device}")
        return value
    if not hasattr(value, "__array__"):
        raise TypeError(f"{name} must be a real tensor, a NumPy array or a data frame, not {type(value).__name__}")

    columns = get_column_names(value)
    if columns:
        check_unique_columns(name, columns)
        column_arrays = [_convert_to_numbers(f"column {column!r} of {name}", value[column]) for column in columns]
        array = np.stack(column_arrays, axis=1)
    else:
        array = _convert_to_numbers(name, value)
    dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    array = np.require(array, dtype, ["C", "A", "W", "E"])  # contiguous, aligned, writeable, and not a subclass
    if min(array.strides, default=0) < 0:
        array = array.copy()
    tensor = torch.from_numpy(array)
    return tensor.to(like.device) if isinstance(like, Tensor) else tensor


def _convert_to_numbers(name: str, value: Any) -> np.ndarray:
    """Returns a numeric array, with NaN for each missing or masked value."""
    array = np.asarray(value)
    # pandas converts a numeric column with missing values to objects, and a categorical one to numbers.
    declared_dtype = getattr(value, "dtype", array.dtype)
    if getattr(declared_dtype, "kind", array.dtype.kind) not in NUMERIC_KINDS:
        raise TypeError(
            f"{name} must hold real numbers, not {declared_dtype}: encode it as numbers. "
            "With no bandwidths, mmd_test and mmd_witness take any column"
        )
    if array.dtype.kind not in NUMERIC_KINDS:
        return value.to_numpy(dtype=np.float64, na_value=np.nan)
    if isinstance(value, np.ma.MaskedArray):
        return np.where(value.mask, np.nan, array)
    return array
