"""Selects the parser that accepts a column, and converts its values to float64."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from . import dates, numbers
from .errors import TableError
from .overrides import ColumnType
from .schema import MIN_GROUP_SIZE, Column, get_time_zone
from .text import DistinctText, match_text

# What the text of each kind looks like, in the order in which the kinds are tried.
_PATTERNS = {
    "number": f"{numbers.NUMBER}|{numbers.INFINITY}",
    "date": f"(?i:{dates.DATE})",
    "time": f"(?i:{dates.DURATION})",
    "duration": f"(?i:{dates.DURATION})",
}
_NATIVE_KINDS = {"i": "number", "u": "number", "f": "number", "M": "date", "m": "duration"}
_BOUND = r"[<>≤≥]=? ?[-\d.,]*\d.*|[\d.,]*\d ?\+"  # <0.5 or 90+
_INT64_LIMIT = 2**63
_MIN_COMPACT_DATES = 4  # fewer distinct numbers may have the digits of dates by chance


class ParsedColumn(NamedTuple):
    column: Column
    values: np.ndarray
    invalid_count: int = 0  # of the cells that hold other text, and became NaN
    has_infinity: bool = False  # among those


class ColumnParser:
    """Parses the cells of one column, whose dtype is one that `normalize_cells` gives."""

    def __init__(self, name: str, cells: pd.Series, preferred_formats: Mapping[str, str]) -> None:
        """`preferred_formats` gives, for a kind of column, the format to take if several fit."""
        self._name = name
        self._cells = cells
        self._preferred_formats = preferred_formats

    @cached_property
    def _text(self) -> DistinctText:
        return DistinctText.from_cells(self._cells.astype("str"))

    def infer_and_parse(self) -> ParsedColumn | None:
        """Returns None if no parser accepts the column, which is then a category."""
        parsed = self._parse_native() or self._parse_plain_text() or self._infer_from_text()
        if parsed is None or parsed.column.kind != "number":
            return parsed
        if parsed.has_infinity:
            raise TableError("holds an infinity; with the type number in --column-types, such cells become empty")
        if parsed.invalid_count:
            self._require_no_bounds()
        return self._parse_compact_dates(parsed) or parsed

    def _require_no_bounds(self) -> None:
        """Raises TableError for many bounds such as <0.5. As empty cells, they would truncate the distribution."""
        is_bound = match_text(self._text.texts, _BOUND)
        bound_count = self._text.count_cells(is_bound)
        if bound_count >= MIN_GROUP_SIZE:
            example = min(self._text.texts.filter(is_bound).to_pylist())
            raise TableError(
                f"{bound_count:,} cells hold a bound such as {example!r:.40}; replace them with numbers, or give it "
                "the type number in --column-types, and they become empty"
            )

    def parse_as(self, column_type: ColumnType, like: Column | None = None) -> ParsedColumn:
        """Parses the cells as that type, and in the unit and the time zone of `like`."""
        kind = column_type.kind
        parsed = self._parse_native(get_time_zone(like) if like else "")
        if parsed is None and column_type.format in ("", "."):
            parsed = self._parse_plain_text()
        if parsed is not None and kind == "date" and parsed.column.kind == "number" and not column_type.format:
            parsed = self._parse_compact_dates(parsed, min_values=1)
        if parsed is not None and parsed.column.kind == kind:
            return parsed
        parsed, is_parsed = self._parse_text(column_type, like)
        is_mostly_invalid = self._text.count_cells(~is_parsed) > self._text.count_cells(is_parsed)
        if is_mostly_invalid and not self._text.is_parse_acceptable(is_parsed):
            example = self._text.texts.filter(~is_parsed)[0].as_py()
            expected = f"{kind} in the format {column_type.format}" if column_type.format else kind
            raise TableError(f"holds {example!r:.40}, which is not a {expected}")
        return parsed

    def _build_column(self, column: Column, values: np.ndarray, invalid_count: int = 0) -> ParsedColumn:
        is_infinite = np.isinf(values)
        infinite_count = int(is_infinite.sum())
        if infinite_count:
            values = np.where(is_infinite, np.nan, values)
        is_monthly = column.kind == "date" and dates.has_only_month_starts(values)
        column = replace(column, has_empty_cells=bool(np.isnan(values).any()), is_monthly=is_monthly)
        return ParsedColumn(column, values, invalid_count + infinite_count, infinite_count > 0)

    def _parse_native(self, zone: str = "") -> ParsedColumn | None:
        kind = _NATIVE_KINDS.get(self._cells.dtype.kind)
        if kind is None:
            return None
        if kind == "date":
            values = dates.convert_to_seconds(self._cells, zone)
        else:
            cells = self._cells if kind == "number" else self._cells.dt.total_seconds()
            values = cells.to_numpy(np.float64, na_value=np.nan)
        return self._build_column(Column(self._name, kind, str(self._cells.dtype)), values)  # type: ignore[arg-type]

    def _parse_plain_text(self) -> ParsedColumn | None:
        if not isinstance(self._cells.dtype, pd.StringDtype) or self._cells.isna().all():
            return None
        plain = numbers.parse_plain_numbers(self._cells)
        if plain is not None:
            return self._build_column(self._describe_numbers(plain), plain.values)
        seconds = dates.parse_iso_dates(self._cells)
        return None if seconds is None else self._build_column(Column(self._name, "date", "datetime64[us]"), seconds)

    def _parse_compact_dates(self, parsed: ParsedColumn, min_values: int = _MIN_COMPACT_DATES) -> ParsedColumn | None:
        """A date such as 20241231 keeps its numeric dtype, and is written as such a number again."""
        compact = None if parsed.column.unit else dates.parse_compact_dates(parsed.values, min_values)
        if compact is None:
            return None
        seconds, date_format = compact
        return self._build_column(
            replace(parsed.column, kind="date", format=date_format), seconds, parsed.invalid_count
        )

    def _describe_numbers(self, parsed: numbers.ParsedNumbers) -> Column:
        has_fractions = (parsed.values > np.floor(parsed.values)).any()
        dtype = "float64"
        if not has_fractions and np.fmax.reduce(np.abs(parsed.values), initial=0) < _INT64_LIMIT:
            dtype = "Int64" if np.isnan(parsed.values).any() else "int64"
        return Column(self._name, "number", dtype, format=parsed.decimal_mark, unit=parsed.unit)

    def _infer_from_text(self) -> ParsedColumn | None:
        if not isinstance(self._cells.dtype, pd.StringDtype):
            return None
        has_digits = match_text(self._text.texts, rf"(?s).*\d.*|{numbers.INFINITY}")
        if not self._text.is_parse_acceptable(has_digits) or numbers.is_code_column(self._text, self._name):
            return None
        for kind, pattern in _PATTERNS.items():
            if not self._text.is_parse_acceptable(match_text(self._text.texts, pattern)):  # far faster than the parser
                continue
            parsed, is_parsed = self._parse_text(ColumnType(kind))
            if self._text.is_parse_acceptable(is_parsed):
                return parsed
        return None

    def _parse_text(self, column_type: ColumnType, like: Column | None = None) -> tuple[ParsedColumn, np.ndarray]:
        """Returns the parsed column, and which of the distinct texts the parser accepted."""
        text = self._text
        kind, text_format = column_type
        preferred_format = self._preferred_formats.get(kind, "")
        if kind == "number":
            parsed = numbers.parse_numbers(text, text_format, preferred_format, like.unit if like else "")
            distinct_values = parsed.values
            column = self._describe_numbers(parsed._replace(values=text.expand_to_rows(distinct_values)))
        else:
            if kind == "date":
                times = dates.parse_dates(text, text_format, preferred_format, get_time_zone(like) if like else "")
            elif kind == "time":
                times = dates.parse_clock_times(text, preferred_format)
            else:
                times = dates.parse_durations(text)
            distinct_values = times.seconds
            column = Column(self._name, kind, times.dtype, format=times.format)  # type: ignore[arg-type]
        is_parsed = ~np.isnan(distinct_values)
        return self._build_column(column, text.expand_to_rows(distinct_values), text.count_cells(~is_parsed)), is_parsed
