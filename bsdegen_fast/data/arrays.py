"""Classifies a stored array as vectors, series, fields or images, and converts it for `Dataset.values`."""

import numpy as np
import torch

from ..tabular.schema import MAX_COLUMNS, Schema, append_flag_columns
from .dataset import DatasetContents
from .errors import DataError
from .image_arrays import convert_image_array
from .memory import require_memory
from .settings import DataSettings
from .value_range import compute_finite_range

_FLOAT32_BYTES = 4
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MIN_FLOAT32_STEPS = 100  # between the minimum and the maximum of a column that float32 rounds
_FLOAT64_NOISE = 1e-13  # a column whose relative range is smaller varies only by float64's rounding errors


def convert_to_numpy(data: torch.Tensor | np.ndarray | np.generic) -> np.ndarray:
    """The result may share the memory of `data`."""
    if not isinstance(data, torch.Tensor):
        return np.asarray(data)
    tensor = data.float() if data.dtype == torch.bfloat16 else data  # NumPy has no bfloat16
    return tensor.numpy(force=True)


def convert_array(
    contents: DatasetContents, settings: DataSettings, source: object, like: Schema = ()
) -> DatasetContents:
    """Converts `contents.values`, of any real dtype and memory order, to images, vectors, series or fields."""
    array = contents.values
    if array.dtype.kind not in "biuf":
        raise DataError(f"{source}: holds values of type {array.dtype}, not real numbers")
    if not array.ndim or not array.size:
        raise DataError(f"{source}: holds no data: its shape is {array.shape}")

    if settings.layout == "series":
        return contents._replace(values=_convert_series(array, source))
    if settings.layout == "fields":
        return contents._replace(values=_convert_fields(array, source), is_field=True)

    is_flat = array.ndim <= 2
    is_vectors = settings.layout == "vectors" or (is_flat and settings.image_size is None)
    if not is_vectors:
        images, notes = convert_image_array(array, settings, source)
        return contents._replace(values=images, notes=(*contents.notes, *notes))

    allows_empty_cells = is_flat and array[0].size <= MAX_COLUMNS
    if allows_empty_cells and (like or np.isnan(array.min())):
        if like and array[0].size != len(like):
            raise DataError(f"{source}: has {array[0].size} columns, and the data it is compared with has {len(like)}")
        rows, schema = append_flag_columns(_convert_vectors_with_nan(array, source), like)
        return contents._replace(values=rows, schema=schema)
    return contents._replace(values=_convert_vectors(array, source))


def _convert_series(array: np.ndarray, source: object) -> np.ndarray:
    if array.ndim not in (2, 3):
        raise DataError(f"{source}: series have the shape (count, T, d) or (count, T), not {array.shape}")
    return _convert_vectors(array, source).reshape(*array.shape[:2], -1)


def _convert_fields(array: np.ndarray, source: object) -> np.ndarray:
    if array.ndim not in (3, 4):
        raise DataError(f"{source}: fields have the shape (count, C, H, W) or (count, H, W), not {array.shape}")
    return _convert_vectors(array, source).reshape(len(array), -1, *array.shape[-2:])


def _convert_vectors_with_nan(array: np.ndarray, source: object) -> np.ndarray:
    """Converts like `_convert_vectors`, but keeps NaN, which stands for an empty cell."""
    is_empty = np.isnan(array)
    column_maxima = np.nan_to_num(np.fmax.reduce(array), posinf=np.inf)
    vectors = _convert_vectors(np.where(is_empty, column_maxima, array), source)
    return np.where(is_empty.reshape(vectors.shape), np.nan, vectors)


def _convert_vectors(array: np.ndarray, source: object) -> np.ndarray:
    """Returns a float32 copy of shape (count, d)."""
    require_memory(_FLOAT32_BYTES * array.size, source)
    low, high = compute_finite_range(array, source)
    if max(abs(low), abs(high)) > _FLOAT32_MAX:
        raise DataError(f"{source}: holds values too large for float32")
    vectors = np.array(array, np.float32, order="C").reshape(len(array), -1)
    if not np.can_cast(array.dtype, np.float32):
        _require_float32_resolution(array, vectors, source)
    return vectors


def _require_float32_resolution(array: np.ndarray, vectors: np.ndarray, source: object) -> None:
    """Raises DataError for a column, such as a timestamp, whose variation is lost in float32."""
    lows = np.ravel(array.min(0)).astype(np.float64)
    highs = np.ravel(array.max(0)).astype(np.float64)
    spans = highs - lows
    magnitudes = np.maximum(abs(lows), abs(highs))
    is_varying = spans > _FLOAT64_NOISE * magnitudes
    is_narrow = spans < _MIN_FLOAT32_STEPS * np.spacing(magnitudes.astype(np.float32))
    column_count = len(spans)
    for column in np.flatnonzero(is_varying & is_narrow):
        original = array.flat[column::column_count]
        if (original != vectors[:, column]).any():
            raise DataError(
                f"{source}: column {column} runs only from {lows[column]:.15g} to {highs[column]:.15g}, "
                "which float32 cannot resolve; subtract its mean first"
            )
