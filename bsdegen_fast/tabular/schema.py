"""The description of a table's columns, which model files store."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from .errors import TableError

MAX_COLUMNS = 1000
MAX_LEVELS = 1000
MIN_GROUP_SIZE = 5  # a model holds no value that fewer rows than this share
OTHER_LEVEL = "(other)"  # the level that pools a category's rare values


@dataclass(frozen=True)
class Column:
    """A category is held as the index of its level, and a date, a duration or a time of day in seconds."""

    name: str
    kind: Literal["number", "category", "date", "duration", "time", "array"]  # the last is a column of vectors
    dtype: str  # for a time of day, its format
    levels: tuple[str | bool | int | float | None, ...] = ()  # None is the empty cell
    has_empty_cells: bool = False  # of any other kind: they are NaN, and a further column of 0 and 1 marks them
    format: str = ""  # of the text that was read: a decimal mark, an order such as "dmy", or a format for `strptime`
    unit: str = ""  # what stands around each number in text, with # for the number: "$#" or "# kg"
    is_monthly: bool = False  # whether every date is the start of a month
    fallback_code: int | None = None  # the level of values that have none, if they were too few for OTHER_LEVEL


Schema = tuple[Column, ...]


def require_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise TableError(f"has {column_count:,} columns, and a table may have {MAX_COLUMNS:,}; save numbers as .npy")


def get_flag_columns(schema: Schema) -> dict[int, int]:
    """Maps the index of each empty-cell flag, which follow the table's own columns, to the column that it marks."""
    marked = [index for index, column in enumerate(schema) if column.has_empty_cells]
    return dict(enumerate(marked, start=len(schema)))


def get_category_indices(schema: Schema) -> list[int]:
    return [index for index, column in enumerate(schema) if column.kind == "category"]


def get_time_zone(column: Column) -> str:
    """Returns the zone in whose local time a date column counts its seconds, or an empty string."""
    return column.dtype.partition(", ")[2].removesuffix("]")


def is_table(schema: Schema) -> bool:
    """Whether `schema` describes a table. Vectors that hold NaN have a schema too."""
    return bool(schema) and schema[0].kind != "array"


def append_flag_columns(vectors: np.ndarray, like: Schema = ()) -> tuple[np.ndarray, Schema]:
    """Returns `vectors` followed by the columns that mark their NaN, and their schema."""
    schema = like or _build_array_schema(vectors)
    flags = np.isnan(vectors[:, list(get_flag_columns(schema).values())])
    return np.hstack([vectors, flags]), schema


def _build_array_schema(vectors: np.ndarray) -> Schema:
    columns = []
    for index, has_nan in enumerate(np.isnan(vectors).any(0).tolist()):
        columns.append(Column(str(index), "array", "float32", has_empty_cells=has_nan))
    return tuple(columns)
