"""Converts the rows of a text file or a worksheet to a frame of text, without the titles, totals and notes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched, chain, islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .errors import TableError
from .header import SAMPLE_ROWS, HeaderFinder, Row, is_value_cell
from .text import MISSING_MARKERS, match_text
from .totals import contains_cell, find_subtotals, is_total_row

_MAX_FOOTER_ROWS = 20
_MAX_CHECKED_GAPS = 100  # a file with more blank rows has them between its records
_BATCH_CELLS = 1 << 15  # Python strings at a time
_BATCHES_PER_CHUNK = 8  # transposed at a time, within the cache
_WHITESPACE = " \t\r\n\0\xa0\u3000\ufeff"
_UPPERCASE_CODE = r"[A-Z]{2,5}"

type ColumnReader = Callable[[int, int], list[pa.ChunkedArray] | None]


class TableLayout:
    """Reads `rows` into a frame, and collects notes on the rows that are not data."""

    def __init__(self, rows: Iterator[Row], expected_names: Sequence[str] = ()) -> None:
        """`expected_names` are the columns of a schema by which the frame will be encoded."""
        self.notes: list[str] = []
        sample = [_strip_cells(row) for row in islice(rows, SAMPLE_ROWS)]
        self._rows = chain(sample, rows)
        self._has_schema = bool(expected_names)
        self._finder = HeaderFinder(sample, expected_names)
        self._width = self._finder.width

    def read_frame(self, read_columns: ColumnReader = lambda start, width: None) -> pd.DataFrame:
        """`read_columns` is a fast path to the same cells. If it returns None, the rows are transposed instead."""
        header = self._finder.find_header()
        if header.skipped_count:
            self.notes.append(f"rows skipped as titles, comments or units: {header.skipped_count}")
        if header.headings is None:
            self.notes.append("its first row is data, so the columns are named by position")
        headings = header.headings or [""] * self._width
        chunked = read_columns(header.data_start, self._width) or self._transpose_rows(header.data_start)
        columns = [pc.utf8_trim(cells, _WHITESPACE).combine_chunks() for cells in _drain_list(chunked)]
        if header.headings and self._width > 1:
            columns = _drop_repeated_headers(columns, headings)
        columns = self._drop_footer(columns)
        self._require_one_table(columns)
        cells_by_name = {}
        for name, heading, cells in zip(_name_columns(headings), headings, columns, strict=True):
            if not self._has_schema:  # whose levels are matched in any spelling
                cells = _normalize_unicode(cells)
            cells = _mark_missing_cells(cells)
            if heading or cells.null_count < len(cells):  # a delimiter at the end of each line makes no column
                cells_by_name[name] = pd.Series(cells, dtype="str")
        return pd.DataFrame(cells_by_name, copy=False)

    def _transpose_rows(self, row_index: int) -> list[pa.ChunkedArray]:
        """Returns the columns of the rows from `row_index` on."""
        rows = islice(self._rows, row_index, None)
        width = self._width
        batches = []
        short_rows: list[tuple[int, Row]] = []  # notes below the table, unless data follows them
        for batch in batched(rows, max(_BATCH_CELLS // width, 1), strict=False):
            full_rows: Sequence[Row] = batch
            if short_rows or set(map(len, batch)) != {width}:
                full_rows = list(self._filter_rows(batch, row_index, short_rows))
            batches.append(pa.array(full_rows, pa.list_(pa.large_string(), width)).flatten())
            row_index += len(batch)
        if short_rows:
            self.notes.append(f"lines skipped below the table: {len(short_rows)}")
        chunks: list[list[pa.Array]] = [[] for _ in range(width)]
        for group in batched(_drain_list(batches), _BATCHES_PER_CHUNK, strict=False):
            cells = pa.concat_arrays(group)
            for index in range(width):
                chunks[index].append(cells.take(np.arange(index, len(cells), width)))
        return [pa.chunked_array(column, pa.large_string()) for column in chunks]

    def _filter_rows(self, rows: Sequence[Row], start: int, short_rows: list[tuple[int, Row]]) -> Iterator[Row]:
        """Yields the rows of data. A row that starts with # is a comment only if it has another number of cells."""
        is_after_blank = False
        for row_index, raw_row in enumerate(rows, start):
            row = _strip_cells(raw_row)
            is_full = len(row) >= self._width and not any(row[self._width :])
            if not any(row) and (self._width == 1 or not is_after_blank):
                yield [""] * self._width
            is_after_blank = not any(row)
            if is_after_blank:
                continue
            if row[0].startswith("#") and not is_full:
                continue
            if is_full and not short_rows:
                yield row[: self._width]
                continue
            short_rows.append((row_index, row))
            is_note = not is_full and (len(row) == 1 or not any(map(is_value_cell, row))) and not is_value_cell(row[0])
            is_truncated = len(row) > 1 and self._finder.has_recurring_cell(row)
            if not is_note or is_truncated or len(short_rows) > _MAX_FOOTER_ROWS:
                row_index, row = short_rows[0]
                raise TableError(f"row {row_index + 1:,} has {len(row)} cells, and the others have {self._width}")

    def _drop_footer(self, columns: list[pa.Array]) -> list[pa.Array]:
        """Drops a last row of totals, and notes that an empty row or the totals set apart from the data."""
        row_count = len(columns[0])
        stop = row_count
        tail_start = max(row_count - _MAX_FOOTER_ROWS, 0)
        tail = {index: _get_row(columns, index) for index in reversed(range(tail_start, row_count))}
        has_total = False
        for index, row in tail.items():
            if not any(row):
                stop = index
            elif is_total_row(row, [cells[:index] for cells in columns]):
                stop = index
                has_total = True
            elif not self._is_note_row(row, columns[0][:index]):
                break
        dropped_count = sum(any(tail[index]) for index in range(stop, row_count))
        columns = [cells[:stop] for cells in columns]
        if has_total:
            is_subtotal = find_subtotals(columns)
            dropped_count += int(is_subtotal.sum())
            columns = [cells.filter(~is_subtotal) for cells in columns]
        if dropped_count:
            self.notes.append(f"rows skipped as totals or notes: {dropped_count}")
        return columns

    def _is_note_row(self, row: Row, cells_above: pa.Array) -> bool:
        is_lone_text = self._width > 1 and not any(row[1:]) and not is_value_cell(row[0])
        return (is_lone_text or self._finder.is_summary_row(row)) and not contains_cell(cells_above, row[0])

    def _require_one_table(self, columns: list[pa.Array]) -> None:
        """Raises TableError if a second header follows a blank row, with at most a title between them."""
        gaps = np.flatnonzero(_find_equal_rows(columns, [""] * self._width))
        if self._width == 1 or len(gaps) > _MAX_CHECKED_GAPS:
            return
        for gap in gaps.tolist():
            for index in range(gap + 1, min(gap + 3, len(columns[0]))):
                row = _get_row(columns, index)
                if self._finder.has_words_above_values(row) and len(set(row)) == self._width:
                    raise TableError(f"holds a second table, from the row {', '.join(row)!r:.60}: save each on its own")


def _drain_list[T](items: list[T]) -> Iterator[T]:
    """Empties `items` while it yields them, so that their memory is freed."""
    items.reverse()
    while items:
        yield items.pop()


def _strip_cells(row: Row) -> Row:
    return [cell.strip(_WHITESPACE) for cell in row]


def _get_row(columns: list[pa.Array], index: int) -> Row:
    return [cells[index].as_py() for cells in columns]


def _find_equal_rows(columns: list[pa.Array], row: Row) -> np.ndarray:
    is_equal = np.array([True])
    for cells, cell in zip(columns, row, strict=True):
        if is_equal.any():
            is_equal = is_equal & pc.equal(cells, cell).to_numpy(zero_copy_only=False)
    return is_equal


def _drop_repeated_headers(columns: list[pa.Array], headings: Row) -> list[pa.Array]:
    """Drops the copies of the header that concatenated files have."""
    is_header = _find_equal_rows(columns, headings)
    if not is_header.any() or all(map(is_value_cell, filter(None, headings))):
        return columns
    return [cells.filter(~is_header) for cells in columns]


def _name_columns(headings: Row) -> list[str]:
    """A column with no heading is named by its position, and a repeated heading gets a number."""
    digit_count = len(str(len(headings) - 1))
    names: dict[str, None] = {}
    for index, heading in enumerate(headings):
        name = heading or f"column{index:0{digit_count}}"
        unique_name = name
        suffix = 0
        while unique_name in names:
            suffix += 1
            unique_name = f"{name}_{suffix}"
        names[unique_name] = None
    return list(names)


def _normalize_unicode(cells: pa.Array) -> pa.Array:
    """Normalizes to NFC, and replaces no-break spaces."""
    if pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return cells
    return pc.replace_substring(pc.utf8_normalize(cells, "NFC"), "\xa0", " ")


def _mark_missing_cells(cells: pa.Array) -> pa.Array:
    """Replaces markers such as N/A with null. NA is kept among uppercase codes such as EU and APAC."""
    is_missing = pc.is_in(cells, pa.array(MISSING_MARKERS, cells.type))
    if not pc.any(is_missing).as_py():
        return cells
    is_na = pc.equal(cells, "NA")
    if pc.any(is_na).as_py():
        others = cells.filter(pc.invert(is_missing)).unique()
        are_codes = match_text(others, _UPPERCASE_CODE) & ~match_text(others, "TRUE|FALSE|YES")
        if len(others) and are_codes.all():
            is_missing = pc.and_not(is_missing, is_na)
    return pc.if_else(is_missing, None, cells)
