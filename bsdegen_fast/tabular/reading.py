"""Reads a table file into a data frame. Text files and worksheets give text, which `encode_table` then parses."""

import datetime
import gzip
import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from .delimited import UNICODE_ENCODINGS, DelimitedText
from .errors import TableError
from .header import Row
from .layout import TableLayout
from .schema import require_column_count
from .suffixes import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, has_suffix

_DECIMAL_MARK_BY_DELIMITER = {",": ".", ";": None}  # most, but not all, files with semicolons have decimal commas
_GZIP_MAGIC = b"\x1f\x8b"
_SHARED_STRINGS = "xl/sharedStrings.xml"
_SHARED_STRING_CELL = re.compile(rb't="s"[^<>]{0,99}>\s*<v>(\d+)')
_READ_BYTES = 1 << 26
# Estimates of the peak memory of reading, in bytes per unit of input.
_MEMORY_PER_TEXT_BYTE = 6
_MEMORY_PER_CELL = 24
_MEMORY_PER_ARROW_BYTE = 3
_PARQUET_BATCH_ROWS = 4096

type MemoryCheck = Callable[[int], None]


class TableFile(NamedTuple):
    frame: pd.DataFrame
    notes: tuple[str, ...] = ()
    decimal_mark: str | None = ""  # as `encode_table` takes it


def read_table(file: Path, require_memory: MemoryCheck, expected_names: Sequence[str] = ()) -> TableFile:
    """Reads `file` by its suffix. `require_memory` is called with a byte count before each large allocation."""
    if not file.stat().st_size:
        raise TableError("the file is empty")
    if has_suffix(file, PARQUET_SUFFIXES):
        return _read_parquet(file, require_memory)
    if has_suffix(file, WORKBOOK_SUFFIXES):
        return _read_workbook(file, require_memory, expected_names)
    text = DelimitedText(_read_bytes(file, require_memory))
    layout = TableLayout(text.read_rows(), expected_names)
    frame = layout.read_frame(text.read_columns)
    if text.encoding not in UNICODE_ENCODINGS:
        layout.notes.append(f"read as {text.encoding} (if letters come out wrong, save it as UTF-8)")
    return TableFile(frame, tuple(layout.notes), _DECIMAL_MARK_BY_DELIMITER.get(text.delimiter, ""))


def _read_bytes(file: Path, require_memory: MemoryCheck) -> bytes:
    require_memory(_MEMORY_PER_TEXT_BYTE * file.stat().st_size)
    content = file.read_bytes()
    if not content.startswith(_GZIP_MAGIC):
        return content
    decompressed = io.BytesIO()
    with gzip.open(io.BytesIO(content)) as stream:
        while decompressed.write(stream.read(_READ_BYTES)):
            require_memory(_MEMORY_PER_TEXT_BYTE * decompressed.tell())
    return decompressed.getvalue()


def _read_parquet(file: Path, require_memory: MemoryCheck) -> TableFile:
    with pq.ParquetFile(file) as parquet:
        metadata = parquet.metadata
        require_column_count(metadata.num_columns)
        require_memory(_MEMORY_PER_CELL * metadata.num_rows * metadata.num_columns)
        batches = []
        byte_count = 0
        for batch in parquet.iter_batches(_PARQUET_BATCH_ROWS):  # the metadata lacks the size of repeated text
            batches.append(batch)
            byte_count += batch.nbytes
            require_memory(_MEMORY_PER_ARROW_BYTE * byte_count)
        return TableFile(pa.Table.from_batches(batches, parquet.schema_arrow).to_pandas())


def _read_workbook(file: Path, require_memory: MemoryCheck, expected_names: Sequence[str]) -> TableFile:
    """Reads the largest visible worksheet, since the first is often a cover or a summary."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            require_memory(_MEMORY_PER_TEXT_BYTE * sum(member.file_size for member in archive.infolist()))
            require_memory(_MEMORY_PER_TEXT_BYTE * _count_shared_string_bytes(archive))
    with file.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as workbook:  # whatever its suffix
        sheet_names = [
            sheet.name
            for sheet in workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        ]
        sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in sheet_names)
        sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width, default=None)
        if sheet is None or not sheet.height:
            raise TableError("holds no rows")
        require_memory(_MEMORY_PER_CELL * sheet.height * sheet.width)
        layout = TableLayout(_iterate_sheet_rows(sheet), expected_names)
        frame = layout.read_frame()
    if len(sheet_names) > 1:
        layout.notes.append(f"from the sheet {sheet.name!r}, of {len(sheet_names)}")
    return TableFile(frame, tuple(layout.notes), ".")


def _count_shared_string_bytes(archive: zipfile.ZipFile) -> int:
    """An xlsx file stores each text once. calamine copies it to every cell, and aborts the process if it cannot."""
    names = archive.namelist()
    if _SHARED_STRINGS not in names:
        return 0
    lengths = dict(enumerate(map(len, archive.read(_SHARED_STRINGS).split(b"</si>"))))
    byte_count = 0
    for name in names:
        if name.startswith("xl/worksheets/"):
            references = _SHARED_STRING_CELL.finditer(archive.read(name))
            byte_count += sum(lengths.get(int(reference[1]), 0) for reference in references)
    return byte_count


def _iterate_sheet_rows(sheet: CalamineSheet) -> Iterator[Row]:
    """Yields the rows as text. Consecutive blank rows give one, except in a sheet with a single column."""
    for is_blank, rows in groupby(sheet.iter_rows(), lambda row: row.count("") == len(row) > 1):
        for row in islice(rows, 1 if is_blank else None):
            yield list(map(_format_cell, row))


def _format_cell(value: object) -> str:
    """Formats a worksheet's cell as it would be in a CSV file."""
    if isinstance(value, datetime.timedelta):
        return str(pd.Timedelta(value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
