"""Encodes data frames of any column types as numbers, for the adaptive test and witness. pandas is never imported.

Each choice depends on the pooled rows of x and y, and not on their order or sides. So a permutation test stays exact.
"""

import datetime
import re
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from ..arrays import NUMERIC_KINDS, align_columns, check_unique_columns, get_column_names

_MAX_INDICATORS = 32  # of one category. More levels share them
_ISO_DATE = re.compile(r"\d{4}-(0[1-9]|1[0-2])-[0-3]\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?")
_EPOCH = datetime.datetime(1970, 1, 1)
_SECOND = np.timedelta64(1, "s")


def is_tabular(sample: Any) -> bool:
    """Whether `sample` is a data frame, a series, or a NumPy array of text, dates or objects."""
    if isinstance(sample, np.ndarray):
        return sample.dtype.kind in "OUTMm" and sample.ndim in (1, 2)
    return bool(get_column_names(sample)) or (hasattr(sample, "to_numpy") and np.ndim(sample) == 1)


def encode_frames(samples: dict[str, Any]) -> tuple[list[np.ndarray], list[int]]:
    """Returns each sample as a float64 matrix with NaN for a missing number, and each column's original index.

    The first two samples are x and y. Any other is encoded by their levels.
    """
    names = get_column_names(samples["x"])
    check_unique_columns("x", names or [])
    tables = [_split_columns(align_columns(name, sample, names, "x")) for name, sample in samples.items()]
    for name, table in zip(samples, tables, strict=True):
        if len(table) != len(tables[0]):
            raise ValueError(f"x has {len(tables[0])} columns, but {name} has {len(table)}")
    row_counts = [len(table[0]) for table in tables]
    blocks = []
    feature_indices = []
    for index, columns in enumerate(zip(*tables, strict=True)):
        label = f"column {index if names is None else names[index]!r}"
        block = _encode_column(label, columns, pooled_count=row_counts[0] + row_counts[1])
        blocks.append(block)
        feature_indices += [index] * block.shape[1]
    matrices = np.split(np.hstack(blocks), np.cumsum(row_counts)[:-1])
    return matrices, feature_indices


def _split_columns(sample: Any) -> list[Any]:
    names = get_column_names(sample)
    if names:
        return [sample[name] for name in names]
    return [sample] if np.ndim(sample) == 1 else list(sample.T)


def _encode_column(label: str, columns: Sequence[Any], pooled_count: int) -> np.ndarray:
    """Encodes one column of each sample as a float64 matrix, (rows of all samples, count)."""
    is_categorical = any(str(column.dtype) == "category" for column in columns)
    arrays = [np.asarray(column) for column in columns]
    kinds = {array.dtype.kind for array in arrays}
    if "c" in kinds:
        raise TypeError(f"{label} must not hold complex numbers")
    if kinds <= set(NUMERIC_KINDS):
        arrays = _round_to_narrowest_float(arrays)
        if not is_categorical:
            return np.concatenate(arrays, dtype=np.float64)[:, None]
    if kinds == {"M"}:  # microseconds hold any year, and nanoseconds do not
        dates = np.concatenate(arrays, dtype="M8[us]")
        return (dates - np.datetime64(_EPOCH))[:, None] / _SECOND
    if kinds == {"m"}:
        return np.concatenate(arrays)[:, None] / _SECOND
    codes, levels = _factorize(label, arrays)
    return _encode_objects(codes, levels, pooled_count, is_categorical)


def _encode_objects(codes: np.ndarray, levels: Sequence[Any], pooled_count: int, is_categorical: bool) -> np.ndarray:
    """Encodes the levels that parse as numbers by their value, and text and categories by indicators."""
    numbers = np.array([_parse_level(level) for level in levels])
    pooled_codes = np.unique(codes[:pooled_count])
    if np.isnan(numbers[pooled_codes]).all() or (is_categorical and len(pooled_codes) <= _MAX_INDICATORS):
        return _encode_levels(codes, levels, pooled_count)
    # Numbers keep their order in a column that also has text, so only the text needs indicators.
    level_codes = codes if is_categorical else np.where(np.isnan(numbers[codes]), codes, 0)
    if not level_codes[:pooled_count].any():
        return numbers[codes, None]
    return np.column_stack([numbers[codes], _encode_levels(level_codes, levels, pooled_count)])


def _round_to_narrowest_float(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Rounds to the narrowest float dtype of x and y, so that the same number compares equal on both sides."""
    float_dtypes = [array.dtype for array in arrays[:2] if array.dtype.kind == "f"]
    if not float_dtypes:
        return arrays
    with np.errstate(over="ignore"):  # an infinity is an outlier
        return [array.astype(min(float_dtypes)) for array in arrays]


def _is_missing(cell: Any) -> bool:
    try:
        return cell is None or bool(cell != cell)
    except TypeError:  # pandas' NA has no truth value
        return True


def _factorize(label: str, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, list[Any]]:
    """Returns the index of each cell's level, and the levels. The first is None, for any missing cell."""
    indices: dict[Any, int] = {None: 0}
    codes = []
    try:
        for array in arrays:
            if array.dtype.kind in "Mm":  # nanoseconds would become integers
                array = array.astype(f"{array.dtype.kind}8[us]")
            for cell in array.tolist():
                level = None if _is_missing(cell) else cell
                codes.append(indices.setdefault(level, len(indices)))
    except (TypeError, ValueError):
        raise TypeError(f"{label} must hold numbers, dates or text, not {type(cell).__name__}") from None
    return np.array(codes, dtype=np.int64), list(indices)


def _parse_level(level: Any) -> float:
    """Returns the level as a number or as seconds, or NaN if it is neither."""
    if isinstance(level, str):
        try:
            level = datetime.datetime.fromisoformat(level) if _ISO_DATE.fullmatch(level) else float(level)
        except ValueError:
            return np.nan
    if isinstance(level, Real | Decimal):
        return float(level)
    level = getattr(level, "start_time", level)  # of a pandas Period
    if isinstance(level, datetime.time):
        level = datetime.datetime.combine(_EPOCH, level)
    if isinstance(level, datetime.datetime):
        level = level.replace(tzinfo=None) - _EPOCH - (level.utcoffset() or datetime.timedelta())
    if isinstance(level, datetime.date):
        level = level - _EPOCH.date()
    return level.total_seconds() if isinstance(level, datetime.timedelta) else np.nan


def _encode_levels(codes: np.ndarray, levels: Sequence[Any], pooled_count: int) -> np.ndarray:
    """Returns an indicator for each level. If levels share them, a last column has their pooled frequencies."""
    counts = np.bincount(codes[:pooled_count], minlength=len(levels))
    present = np.flatnonzero(counts).tolist()
    present.sort(key=lambda index: (-counts[index], repr(levels[index])))
    indicators = np.full(len(levels), -1)
    indicators[present] = np.arange(len(present)) % _MAX_INDICATORS
    indicator_count = 1 if len(present) <= 2 else min(len(present), _MAX_INDICATORS)
    encoded = indicators[codes, None] == np.arange(indicator_count)
    if len(present) > _MAX_INDICATORS:
        return np.column_stack([encoded, np.log1p(counts[codes])])
    return encoded.astype(np.float64)
