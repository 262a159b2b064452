"""Converts a data frame's columns to a few dtypes: numbers, booleans, dates, durations, categoricals and text."""

import datetime
from zoneinfo import ZoneInfoNotFoundError

import pandas as pd
import pyarrow as pa

from .errors import TableError

_NUMBER_OBJECTS = ("integer", "floating", "mixed-integer-float", "decimal")
_TEXT_OBJECTS = ("string", "empty", "time", "mixed", "mixed-integer")


def collect_columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """Returns the columns by name. An index is a column too if it has a name or holds times."""
    columns = {}
    names = [str(name).strip() for name in frame.columns]
    for level in range(frame.index.nlevels):
        index = frame.index.get_level_values(level)
        name = "index" if index.name is None else str(index.name).strip()
        holds_times = index.dtype.kind in "Mm" or isinstance(index, pd.PeriodIndex)
        if (index.name is not None or holds_times) and name not in names:
            columns[name] = pd.Series(index)
    for position, name in enumerate(names):
        if name in columns:
            raise TableError(f"has two columns named {name!r}")
        columns[name] = frame.iloc[:, position].reset_index(drop=True)
    return columns


def normalize_cells(cells: pd.Series) -> pd.Series:
    if isinstance(cells.dtype, pd.SparseDtype):
        cells = cells.sparse.to_dense()
    if isinstance(cells.dtype, pd.ArrowDtype):
        cells = _convert_arrow_cells(cells)
    if isinstance(cells.dtype, pd.PeriodDtype):
        return cells.dt.to_timestamp()
    if isinstance(cells.dtype, pd.IntervalDtype):
        return cells.astype("category")
    if isinstance(cells.dtype, pd.DatetimeTZDtype):
        return _rename_zone(cells)
    if isinstance(cells.dtype, pd.CategoricalDtype | pd.StringDtype) or cells.dtype.kind in "biufMm":
        return cells
    return _convert_objects(cells)


def _convert_arrow_cells(cells: pd.Series) -> pd.Series:
    array = pa.array(cells)
    if pa.types.is_integer(array.type) and array.null_count:
        return cells.convert_dtypes(dtype_backend="numpy_nullable")
    return array.to_pandas()


def _rename_zone(cells: pd.Series) -> pd.Series:
    """Converts to an equivalent zone whose name pandas can parse, since a model file stores the dtype as text."""
    try:
        return cells.dt.tz_convert(pa.array(cells[:0]).type.tz)
    except (ZoneInfoNotFoundError, ValueError):
        offset = cells.dt.tz.utcoffset(None)
        return cells.dt.tz_convert(datetime.timezone(offset) if offset else "UTC")


def _convert_objects(cells: pd.Series) -> pd.Series:
    content = pd.api.types.infer_dtype(cells)
    if content in _NUMBER_OBJECTS:
        return pd.to_numeric(cells)
    if content == "boolean":
        return cells.astype("boolean" if cells.hasnans else "bool")
    if content == "timedelta":
        return pd.to_timedelta(cells)
    if content in ("date", "datetime", "datetime64"):
        zone_names = {str(getattr(date, "tzinfo", None)) for date in cells.dropna()}
        return normalize_cells(pd.to_datetime(cells, utc=len(zone_names) > 1))
    if content in _TEXT_OBJECTS and (content == "string" or cells.map(pd.api.types.is_scalar).all()):
        return cells.astype("str")
    raise TableError(f"holds {content} values, and not numbers, dates or text; --drop-columns leaves it out")
