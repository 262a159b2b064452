"""Writes rows as CSV, Parquet or xlsx, a chunk at a time. Text is never written as a formula."""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter
from xlsxwriter.worksheet import Worksheet

from .decoding import to_frame
from .errors import TableError
from .schema import Column, Schema, get_time_zone

_MAX_WORKSHEET_ROWS = (1 << 20) - 1  # below the header
_MAX_WORKSHEET_COLUMNS = 1 << 14
_MAX_CELL_LENGTH = 32_767
_COLUMN_WIDTH = 19  # in characters. Excel shows a date that does not fit as ####
_FORMULA = re.compile(r"\s*[=@]|\s*[+-](?![\d.]*$)|[\t\r]")
_FIRST_EXCEL_DATE = pd.Timestamp("1900-03-01")  # Excel counts a 29 February 1900


def write_csv(file: BinaryIO, chunks: Iterable[np.ndarray], schema: Schema) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    header = [_escape_formula(column.name) for column in schema]
    escaped = tuple(replace(column, levels=tuple(map(_escape_formula, column.levels))) for column in schema)
    for index, rows in enumerate(chunks):
        frame = to_frame(rows, escaped)
        for column in schema:
            if column.unit:
                frame[column.name] = _attach_unit(frame[column.name], column.unit)
        text = frame.to_csv(index=False, header=header if index == 0 else False, lineterminator="\n")
        file.write(text.encode())


def write_parquet(file: BinaryIO, chunks: Iterable[np.ndarray], schema: Schema) -> None:
    schema = tuple(map(_unify_level_types, schema))
    empty_frame = to_frame(np.empty((0, len(schema))), schema)
    arrow_schema = pa.Schema.from_pandas(empty_frame, preserve_index=False)
    with pq.ParquetWriter(file, arrow_schema) as writer:
        for rows in chunks:
            writer.write_table(pa.Table.from_pandas(to_frame(rows, schema), arrow_schema, preserve_index=False))


def require_worksheet_size(row_count: int, column_count: int) -> None:
    if row_count > _MAX_WORKSHEET_ROWS or column_count > _MAX_WORKSHEET_COLUMNS:
        raise TableError(
            f"a worksheet holds at most {_MAX_WORKSHEET_ROWS:,} rows of {_MAX_WORKSHEET_COLUMNS:,} columns: "
            "write a .csv or .parquet file"
        )


def write_xlsx(file: BinaryIO, chunks: Iterable[np.ndarray], schema: Schema) -> None:
    for column in schema:
        if any(len(str(text)) > _MAX_CELL_LENGTH for text in (column.name, *column.levels)):
            raise TableError(
                f"column {column.name!r:.40} has text of more than the {_MAX_CELL_LENGTH:,} characters that a "
                "worksheet's cell holds: write a .csv or .parquet file"
            )
    with tempfile.TemporaryDirectory() as temporary_directory:
        workbook = xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": temporary_directory})
        sheet = workbook.add_worksheet()
        sheet.set_column(0, len(schema) - 1, _COLUMN_WIDTH)
        for column_index, column in enumerate(schema):
            sheet.write_string(0, column_index, column.name)
        number_formats = [_get_number_format(column) for column in schema]
        cell_formats = [workbook.add_format({"num_format": number_format}) for number_format in number_formats]
        day_format = workbook.add_format({"num_format": "yyyy-mm-dd"})
        for row_index, row in enumerate(_iterate_rows(chunks, schema), start=1):
            for column_index, value in enumerate(row):
                is_day = isinstance(value, pd.Timestamp) and value == value.normalize()
                _write_cell(sheet, row_index, column_index, value, day_format if is_day else cell_formats[column_index])
        workbook.close()


WRITERS: dict[str, Callable[[BinaryIO, Iterable[np.ndarray], Schema], None]] = {
    ".csv": write_csv,
    ".parquet": write_parquet,
    ".xlsx": write_xlsx,
}


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _unify_level_types(column: Column) -> Column:
    """Converts levels of mixed types to text, since a Parquet column has one type."""
    level_types = {type(level) for level in column.levels if level is not None}
    return replace(column, dtype="str") if len(level_types) > 1 or column.dtype == "object" else column


def _attach_unit(numbers: pd.Series, unit: str) -> pd.Series:
    prefix, _, suffix = unit.partition("#")
    texts = prefix + numbers.astype("str") + suffix
    return texts if re.fullmatch(r"[^-=+@(|!]*", unit) else texts.map(_escape_formula)


def _iterate_rows(chunks: Iterable[np.ndarray], schema: Schema) -> Iterator[tuple[Any, ...]]:
    for rows in chunks:
        frame = to_frame(rows, schema)
        for name in frame.select_dtypes("float32"):  # or 0.1 would be written as 0.10000000149
            frame[name] = frame[name].astype("str").astype("float64")
        yield from frame.itertuples(index=False, name=None)


def _get_number_format(column: Column) -> str:
    if column.kind == "date" and column.dtype.startswith("datetime") and not get_time_zone(column):
        return "yyyy-mm-dd hh:mm:ss"
    if column.kind == "duration":
        return "[h]:mm:ss"
    prefix, _, suffix = column.unit.replace('"', "").partition("#")
    return f'"{prefix}"General"{suffix}"' if column.unit else "General"


def _write_cell(sheet: Worksheet, row_index: int, column_index: int, value: Any, cell_format: object) -> None:
    """Writes one cell. A value with no Excel type, such as a date with a zone or before 1900, becomes text."""
    if pd.isna(value):
        return
    is_excel_date = isinstance(value, pd.Timestamp) and value.tz is None and value >= _FIRST_EXCEL_DATE
    if isinstance(value, bool | np.bool_):
        sheet.write_boolean(row_index, column_index, bool(value))
    elif is_excel_date or (isinstance(value, pd.Timedelta) and value >= pd.Timedelta(0)):
        sheet.write_datetime(row_index, column_index, value, cell_format)
    elif isinstance(value, int | float | np.number):
        sheet.write_number(row_index, column_index, value, cell_format)
    else:
        sheet.write_string(row_index, column_index, str(value))
