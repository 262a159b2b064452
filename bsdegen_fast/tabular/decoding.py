"""Decodes rows of numbers to a data frame. The model imports this module, so pandas is imported lazily."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from .dependencies import require_table_libraries
from .schema import Column, Schema, get_time_zone

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_HALF_MONTH = np.timedelta64(15, "D")
_MICROSECONDS_PER_SECOND = 1_000_000


def to_frame(rows: np.ndarray, schema: Schema) -> "DataFrame":
    """Decodes `rows`, (count, columns + empty-cell flags), to a frame with the dtypes in `schema`."""
    require_table_libraries()
    import pandas as pd

    columns = {}
    for column, values in zip(schema, rows.T, strict=False):  # the empty-cell flags follow the columns
        if column.kind == "category":
            cells = _build_levels(column).take(values.astype(int)).reset_index(drop=True)
        elif column.kind == "date":
            cells = _decode_dates(column, values)
        elif column.kind == "time":
            cells = _decode_clock_times(column, values)
        elif column.kind == "duration":
            cells = _convert_to_timedeltas(values).astype(column.dtype)
        else:
            cells = _decode_numbers(column, values)
        columns[column.name] = cells
    return pd.DataFrame(columns)


def _decode_numbers(column: Column, values: np.ndarray) -> "Series":
    import pandas as pd

    dtype_name = column.dtype.lower()
    if dtype_name in ("int64", "uint64"):  # float64 rounds their maximum up, and the cast would overflow
        values = np.minimum(values, np.nextafter(float(np.iinfo(dtype_name).max), 0))
    return pd.Series(values).astype(column.dtype)


def _build_levels(column: Column) -> "Series":
    import pandas as pd

    levels = pd.Series(column.levels, dtype=object)
    if column.dtype.startswith("bool"):
        levels = levels.map(lambda level: str(level).lower() == "true", na_action="ignore")
    if column.dtype.endswith("category"):
        return levels.astype(pd.CategoricalDtype(levels.dropna().tolist(), ordered=column.dtype != "category"))
    return levels.astype(column.dtype)


def _convert_to_microseconds(seconds: np.ndarray) -> "Series":
    import pandas as pd

    return pd.Series(seconds * _MICROSECONDS_PER_SECOND).round().astype("Int64")


def _convert_to_timedeltas(seconds: np.ndarray) -> "Series":
    import pandas as pd

    return pd.to_timedelta(_convert_to_microseconds(seconds), unit="us")


def _decode_dates(column: Column, seconds: np.ndarray) -> "Series":
    import pandas as pd

    dates = _convert_to_timedeltas(seconds) + pd.Timestamp(0, unit="s")
    if column.is_monthly:
        months = (dates.to_numpy() + _HALF_MONTH).astype("datetime64[M]")
        dates = pd.Series(months.astype("datetime64[us]"))
    if not column.dtype.startswith("datetime"):  # a number such as 20241231
        return pd.to_numeric(dates.dt.strftime(column.format)).astype(column.dtype)
    zone = get_time_zone(column)
    if not zone:
        return dates.astype(column.dtype)
    with suppress(KeyError, ValueError):  # formats 2 and 3 could store a zone by a name that cannot be parsed
        is_summer_time = np.zeros(len(dates), bool)
        dates = dates.dt.tz_localize(zone, is_summer_time, nonexistent="shift_forward").astype(column.dtype)
    return dates


def _decode_clock_times(column: Column, seconds: np.ndarray) -> "Series":
    """Formats times as text. Unlike `strftime`, it allows hours above 23."""
    minutes, microseconds = divmod(_convert_to_microseconds(seconds), 60 * _MICROSECONDS_PER_SECOND)

    def zero_pad(numbers: "Series", width: int = 2) -> "Series":
        return numbers.astype("str").str.zfill(width)

    texts = zero_pad(minutes // 60) + ":" + zero_pad(minutes % 60)
    if "%S" in column.dtype:
        texts += ":" + zero_pad(microseconds // _MICROSECONDS_PER_SECOND)
    if "%f" in column.dtype:
        texts += "." + zero_pad(microseconds % _MICROSECONDS_PER_SECOND, 6)
    return texts
