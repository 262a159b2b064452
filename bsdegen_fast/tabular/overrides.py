"""The user's choices for a table's columns, which override inference."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import TableError
from .schema import Schema

DECIMAL_MARKS = (".", ",")
DATE_ORDERS = ("dmy", "mdy", "ymd")
_KINDS = ("number", "category", "date", "time", "duration")


class ColumnType(NamedTuple):
    kind: str
    format: str = ""  # as in `Column`


def parse_column_types(words: Sequence[str]) -> dict[str, ColumnType]:
    """Parses the arguments of --column-types, in which names and types alternate."""
    if len(words) % 2:
        raise TableError(f"--column-types takes pairs of a column and a type, and {words[-1]!r} has no type")
    column_types = {}
    for name, word in zip(words[::2], words[1::2], strict=True):
        kind, _, text_format = word.partition(":")
        is_number_format = kind == "number" and text_format in DECIMAL_MARKS
        is_date_format = kind == "date" and (text_format in DATE_ORDERS or "%" in text_format)
        if kind not in _KINDS or (text_format and not is_number_format and not is_date_format):
            raise TableError(
                f"--column-types: the type of {name!r} must be one of {', '.join(_KINDS)}, or have a format "
                f"as in 'number:,', date:dmy or date:%d/%m/%y, not {word!r}"
            )
        column_types[name.strip()] = ColumnType(kind, text_format)
    return column_types


@dataclass(frozen=True)
class ColumnOverrides:
    dropped: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    types: dict[str, ColumnType] = field(default_factory=dict)
    label: str | None = None

    def __post_init__(self) -> None:
        for name in self.dropped:
            if name in (*self.kept, *self.types, self.label):
                raise TableError(f"--drop-columns names {name!r}, and another flag needs that column")

    def require_columns(self, names: Collection[str]) -> None:
        """Raises TableError for an override of an unknown column, since a typo could keep a private column."""
        for name in (*self.dropped, *self.kept, *self.types, self.label):
            if name is not None and name not in names:
                raise TableError(f"has no column {name!r}; its columns are {', '.join(names):.300}")

    def require_compatible(self, schema: Schema) -> None:
        """Raises TableError for overrides that a table with this fixed `schema` would ignore."""
        kinds = {column.name: column.kind for column in schema}
        for name in self.dropped:
            if name in kinds:
                raise TableError(f"--drop-columns names {name!r}, which is one of the model's columns")
        for name in (*self.kept, *self.types):
            if name not in kinds:
                raise TableError(f"--keep-columns or --column-types names {name!r}, which the model lacks")
        for name, column_type in self.types.items():
            if column_type.kind != kinds[name]:
                raise TableError(f"--column-types makes {name!r} a {column_type.kind}, and the model's is not")
