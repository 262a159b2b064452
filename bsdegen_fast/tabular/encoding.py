"""Encodes a data frame as rows of float64 and their schema."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from .errors import AmbiguousFormatError, TableError
from .frames import collect_columns, normalize_cells
from .identifiers import are_numeric_ids, has_id_heading, is_personal_column, is_personal_heading
from .levels import build_category, count_values, encode_category, select_typical_values
from .overrides import DATE_ORDERS, DECIMAL_MARKS, ColumnOverrides, ColumnType
from .parsing import ColumnParser, ParsedColumn
from .schema import MIN_GROUP_SIZE, OTHER_LEVEL, Column, Schema, get_flag_columns, require_column_count

_DROPPED_ID_NOTE = "left out, as IDs or free text"
_DROPPED_PERSONAL_NOTE = "left out, as text that identifies people"
_DROPPED_BY_MODEL_NOTE = "left out, as in the model"
_POOLED_NOTE = f"personal values and those of fewer than {MIN_GROUP_SIZE} rows became {OTHER_LEVEL} in"
_MERGED_NOTE = f"fewer than {MIN_GROUP_SIZE} cells with rare values became empty or the commonest level in"
_INVALID_CELLS_NOTE = "cells of other text became empty in"


class EncodedTable(NamedTuple):
    rows: np.ndarray  # (row count, columns + empty-cell flags)
    schema: Schema
    notes: tuple[str, ...]  # the automatic choices


def encode_table(
    frame: pd.DataFrame, overrides: ColumnOverrides, like: Schema = (), decimal_mark: str | None = ""
) -> EncodedTable:
    """Encodes a frame, or raises TableError.

    Args:
        frame: the table. A text column is parsed as numbers or dates if it holds those.
        overrides: the user's choices.
        like: a schema that fixes the columns, their kinds and their codes.
        decimal_mark: the mark that the table's source implies, for numbers such as 1,234. With None, even 1.234 is
            ambiguous.
    """
    require_column_count(frame.shape[1])
    cells_by_name = _drop_empty_rows(collect_columns(frame))
    if like:
        overrides.require_compatible(like)
    else:
        overrides.require_columns(cells_by_name)
    encoder = _TableEncoder(overrides, decimal_mark)
    columns = encoder.encode_like(cells_by_name, like) if like else encoder.infer_columns(cells_by_name)
    notes = tuple(f"{note}: {', '.join(names):.300}" for note, names in encoder.notes.items())
    if not columns:
        raise TableError(f"has no column to learn ({'; '.join(notes) or 'all are dropped'}); see --keep-columns")
    schema = like or tuple(parsed.column for parsed in columns)
    values = [parsed.values for parsed in columns]
    flags = [np.isnan(values[index]) for index in get_flag_columns(schema).values()]
    return EncodedTable(np.stack(values + flags, axis=1), schema, notes)


def _drop_empty_rows(cells_by_name: dict[str, pd.Series]) -> dict[str, pd.Series]:
    is_empty = np.array([True])
    for cells in cells_by_name.values():
        if is_empty.any():
            is_empty = is_empty & cells.isna().to_numpy()
    if is_empty.all():
        raise TableError("holds no rows")
    if len(cells_by_name) == 1 or not is_empty.any():
        return cells_by_name
    return {name: cells[~is_empty].reset_index(drop=True) for name, cells in cells_by_name.items()}


@contextmanager
def _name_column_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except AmbiguousFormatError as error:
        flags = [f"--column-types {shlex.join([name, column_type])}" for column_type in error.column_types]
        raise TableError(f"column {name!r}: {error}; pass {' or '.join(flags)}") from error
    except ValueError as error:
        raise TableError(f"column {name!r}: {error}") from error


class _TableEncoder:
    """Encodes columns, and collects for each note the names of the columns to which it applies."""

    def __init__(self, overrides: ColumnOverrides, decimal_mark: str | None) -> None:
        self._overrides = overrides
        self._decimal_mark = decimal_mark
        self.notes: dict[str, list[str]] = defaultdict(list)

    def encode_like(self, cells_by_name: dict[str, pd.Series], schema: Schema) -> list[ParsedColumn]:
        columns = []
        for column in schema:
            if column.name not in cells_by_name:
                raise TableError(f"lacks the model's column {column.name!r}")
            with _name_column_in_errors(column.name):
                columns.append(self._encode_column_like(normalize_cells(cells_by_name[column.name]), column))
        model_names = {column.name for column in schema}
        for name in cells_by_name:
            if name not in model_names:
                self.notes[_DROPPED_BY_MODEL_NOTE].append(name)
        return columns

    def _encode_column_like(self, cells: pd.Series, column: Column) -> ParsedColumn:
        if column.kind == "category":
            return ParsedColumn(column, encode_category(column, cells))
        kind = "number" if column.kind == "array" else column.kind
        default_format = column.format
        if kind == "number" and not default_format:
            default_format = self._decimal_mark or "."
        parser = ColumnParser(column.name, cells, {kind: default_format})
        is_explicit = "%" in column.format and column.dtype.startswith("datetime")
        stored_type = ColumnType(kind, column.format if is_explicit else "")
        try:
            parsed = parser.parse_as(self._overrides.types.get(column.name, stored_type), column)
        except TableError:
            if not is_explicit:
                raise
            parsed = parser.parse_as(ColumnType(kind), column)  # for example, samples are written in ISO 8601
        self._note_invalid_cells(parsed)
        return parsed

    def infer_columns(self, cells_by_name: dict[str, pd.Series]) -> list[ParsedColumn]:
        """Infers each column's type. A column with an ambiguous format is parsed last, in the format of the others."""
        names = [name for name in cells_by_name if name not in self._overrides.dropped]
        columns: dict[str, ParsedColumn | None] = {}
        default_formats = {}
        for name in names:
            with _name_column_in_errors(name):
                try:
                    columns[name] = self._infer_column(name, cells_by_name[name], {})
                except AmbiguousFormatError as error:
                    default_formats[name] = "" if self._decimal_mark is None else error.default_format
        observed_formats = {parsed.column.format for parsed in columns.values() if parsed}
        decimal_mark = _get_only_format(observed_formats, DECIMAL_MARKS) or self._decimal_mark
        date_order = _get_only_format(observed_formats, DATE_ORDERS)
        for name, default_format in default_formats.items():
            with _name_column_in_errors(name):
                preferred_formats = {"number": decimal_mark or default_format, "date": date_order}
                columns[name] = self._infer_column(name, cells_by_name[name], preferred_formats)
        ordered_columns = [columns[name] for name in names]
        return [parsed for parsed in ordered_columns if parsed is not None]

    def _infer_column(self, name: str, cells: pd.Series, preferred_formats: Mapping[str, str]) -> ParsedColumn | None:
        """Returns None for a column that is dropped."""
        cells = normalize_cells(cells)
        parser = ColumnParser(name, cells, preferred_formats)
        column_type = self._overrides.types.get(name)
        is_kept = name in self._overrides.kept or column_type is not None
        if is_personal_heading(name) and not is_kept:
            self.notes[_DROPPED_PERSONAL_NOTE].append(name)
            return None
        needs_category = name == self._overrides.label or (column_type is not None and column_type.kind == "category")
        parsed = None
        if needs_category:
            with suppress(TableError):  # a level needs no format
                parsed = parser.infer_and_parse()
        else:
            parsed = parser.infer_and_parse() if column_type is None else parser.parse_as(column_type)
        if parsed is None:
            return self._encode_as_category(name, cells, is_kept)
        is_id = column_type is None and parsed.column.kind == "number" and are_numeric_ids(name, parsed.values)
        if is_id and not is_kept:
            self.notes[_DROPPED_ID_NOTE].append(name)
            return None
        if needs_category or (is_id and _has_repeating_values(parsed.values)):
            return self._encode_as_category(name, _convert_to_level_values(cells, parsed), is_kept, is_parsed=True)
        self._note_invalid_cells(parsed)
        return parsed

    def _encode_as_category(
        self, name: str, cells: pd.Series, is_kept: bool, is_parsed: bool = False
    ) -> ParsedColumn | None:
        cells = _convert_boolean_text(cells)
        counts = count_values(cells)
        is_trusted = name in self._overrides.kept or is_parsed  # a parsed date's digits are not a phone number
        if not is_kept and not is_trusted and len(counts) and is_personal_column(name, select_typical_values(counts)):
            self.notes[_DROPPED_PERSONAL_NOTE].append(name)
            return None
        is_label = name == self._overrides.label
        column, pooled_count = build_category(name, cells, counts, allow_personal_text=is_trusted, is_label=is_label)
        is_mostly_pooled = pooled_count > counts.sum() / 2
        if not is_kept and (is_mostly_pooled or has_id_heading(name, len(counts), len(cells))):
            self.notes[_DROPPED_ID_NOTE].append(name)
            return None
        if pooled_count:
            self.notes[_POOLED_NOTE if column.fallback_code is None else _MERGED_NOTE].append(name)
        return ParsedColumn(column, encode_category(column, cells))

    def _note_invalid_cells(self, parsed: ParsedColumn) -> None:
        if parsed.invalid_count:
            self.notes[_INVALID_CELLS_NOTE].append(f"{parsed.column.name} ({parsed.invalid_count:,})")


def _get_only_format(observed_formats: set[str], candidates: tuple[str, ...]) -> str:
    formats = observed_formats.intersection(candidates)
    return formats.pop() if len(formats) == 1 else ""


def _has_repeating_values(values: np.ndarray) -> bool:
    """Whether most IDs repeat often enough to be levels, so that samples hold only existing IDs."""
    counts = pd.Series(values).value_counts()
    return counts[counts >= MIN_GROUP_SIZE].sum() > counts.sum() / 2


def _convert_to_level_values(cells: pd.Series, parsed: ParsedColumn) -> pd.Series:
    """Converts text of plain numbers to numbers, so that the levels sort numerically and have a numeric dtype."""
    if not isinstance(cells.dtype, pd.StringDtype) or parsed.column.kind != "number":
        return cells
    numbers = pd.Series(parsed.values).astype(parsed.column.dtype)
    formatted = numbers.astype("str")
    is_plain = (formatted == cells.str.removesuffix(".0")) | (formatted == cells)
    return numbers if (is_plain | cells.isna()).all() else cells


def _convert_boolean_text(cells: pd.Series) -> pd.Series:
    if not isinstance(cells.dtype, pd.StringDtype) or cells.isna().all():
        return cells
    if not cells.dropna().str.fullmatch("true|false", case=False).all():
        return cells
    booleans = cells.str.lower() == "true"
    return booleans.astype("boolean").mask(cells.isna()) if cells.hasnans else booleans.astype("bool")
