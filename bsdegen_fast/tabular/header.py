"""Finds a table's header among the first rows of a text file or a worksheet."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, dropwhile, pairwise
from typing import NamedTuple

import pyarrow as pa

from .errors import TableError
from .identifiers import find_personal_text
from .schema import require_column_count
from .text import PLACEHOLDER

type Row = list[str]

SAMPLE_ROWS = 1000
_BODY_ROWS = 100  # sampled to infer what each column holds
_MAX_DETAIL_ROWS = 10  # of export details that are as wide as the table
_MAX_VALUE_LENGTH = 40
_MIN_SEQUENCE_LENGTH = 3
_MIN_YEAR_FRACTION = 0.9
_OUTLIER_SPANS = 2  # a number is a heading if it is this many times a column's range outside that range
_VALUE = re.compile(r"(?i)\W{0,3}\d[\d\W]*(e[-+]?\d+|t[\d\W]+z?| ?[^\W\d]{1,3}[\d\W]*)?|[a-z]{3}\.? \d\d?,? \d{4}")
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_MISSING = re.compile(PLACEHOLDER)
_RULE = re.compile(r"[-+=: ]+")  # as database clients print below a header
_YEAR = re.compile(r"(19|20)\d\d")


class Header(NamedTuple):
    headings: Row | None  # None if the table has no header
    data_start: int  # the index of the first row of data
    skipped_count: int  # of the other rows above it, blank ones aside


def is_value_cell(cell: str) -> bool:
    """Whether `cell` looks like a number or a date."""
    return len(cell) <= _MAX_VALUE_LENGTH and bool(_VALUE.fullmatch(cell))


class HeaderFinder:
    """Classifies rows as header or data, by comparing them with the columns below."""

    def __init__(self, sample: list[Row], expected_names: Sequence[str]) -> None:
        """`sample` has the first rows. A row that holds all `expected_names` is always the header."""
        self._sample = sample
        self._expected_names = set(expected_names)
        rows = [row for row in sample if any(row)]
        if not rows:
            raise TableError("the file is empty")
        uncommented = list(dropwhile(lambda row: row[0].startswith("#"), rows)) or rows
        widths = Counter(map(len, uncommented))
        self.width = max(widths, key=lambda width: (widths[width], width))
        require_column_count(self.width)
        if len(rows) == 1:
            raise TableError("holds no rows")
        full_rows = [row for row in uncommented if len(row) == self.width]
        body_start = min(len(full_rows) // 2, _MAX_DETAIL_ROWS)
        body = full_rows[body_start : body_start + _BODY_ROWS]
        self._columns = list(zip(*body, strict=True))
        self._used_count = sum(map(any, self._columns))
        self._value_indices = [index for index, cells in enumerate(self._columns) if _holds_values(cells)]

    def find_header(self) -> Header:
        start = self._find_table_start()
        above = [row for row in self._sample[:start] if any(row)]
        if not self._is_header(self._sample[start]):
            if any(not row[0].startswith("#") for row in above):
                raise TableError(
                    f"row {start + 1} has {self.width} cells, and no header above it has as many: add one, and quote "
                    "cells that hold the delimiter, such as numbers with decimal commas"
                )
            return Header(None, start, len(above))
        stop = start + 1
        while stop < len(self._sample) - 1 and self._continues_header(self._sample[stop - 1], self._sample[stop]):
            stop += 1
        headings = max(self._sample[start:stop], key=self._rank_headings)
        unused_header_count = stop - start - 1
        return Header(self._align_headings(headings), stop, len(above) + unused_header_count)

    def has_words_above_values(self, row: Row) -> bool:
        """Whether `row` has words, and no number, in the columns that hold numbers or dates."""
        words = self._select_cells_above_values(row) if len(row) == self.width else []
        return bool(words) and not any(re.match(r"\W*\d", word) for word in words)

    def has_recurring_cell(self, row: Row) -> bool:
        """Whether a cell of `row` occurs in the same column of the first rows of data."""
        return any(cell in cells for cell, cells in zip(row, self._columns, strict=False) if cell)

    def is_summary_row(self, row: Row) -> bool:
        """Whether `row` has empty cells, and a label in a first column of numbers or dates: "Balance,,,1200"."""
        return 0 in self._value_indices and not all(row) and bool(row[0]) and not is_value_cell(row[0])

    def _has_headings(self, row: Row) -> bool:
        return self.has_words_above_values(row) and not self.has_recurring_cell(row)

    def _select_cells_above_values(self, row: Row) -> list[str]:
        return [row[index] for index in self._value_indices if not _MISSING.fullmatch(row[index])]

    def _find_table_start(self) -> int:
        start = next((index for index, row in enumerate(self._sample) if self._spans_table(row)), None)
        if start is None:
            raise TableError("has no row of column names")
        # Export details can be as wide as a narrow table. They start with a word, and a blank row follows them.
        for index in range(start + 1, min(start + _MAX_DETAIL_ROWS, len(self._sample))):
            row = self._sample[index]
            if any(row) and is_value_cell(row[0]):
                break
            follows_gap = not any(self._sample[index - 1]) and row != self._sample[start]
            if follows_gap and index > start + 1 and self._spans_table(row) and self._has_headings(row):
                return index
        return start

    def _spans_table(self, row: Row) -> bool:
        """Whether `row` is neither blank, a title nor a comment."""
        if not any(row) or len(row) < self.width - 1 or any(row[self.width :]):
            return False
        if row[0].startswith("#") and len(row) != self.width:
            return False
        filled_count = sum(map(bool, row))
        if row is self._sample[0] and len(row) == self.width and sum(map(is_value_cell, row)) > filled_count / 2:
            return True
        if not row[0]:  # pandas gives its index no name
            filled_count += 1
        return filled_count > self._used_count / 2

    def _is_header(self, row: Row) -> bool:
        if len(row) != self.width or (self._expected_names and self._expected_names <= set(row)):
            return True
        indices = [index for index in self._value_indices if not _MISSING.fullmatch(row[index])]
        if not indices:
            return not self._fits_text_columns(row)
        is_value = [is_value_cell(row[index]) for index in indices]
        if not all(is_value):
            # A record may have "unknown" for some of its numbers. Concatenated files repeat their header.
            is_record = any(is_value) and self._has_mostly_levels(row) and self._sample.count(row) == 1
            return not is_record
        mismatch_count = sum(
            _mask_numbers(row[index]) not in map(_mask_numbers, self._columns[index]) for index in indices
        )
        return mismatch_count >= len(indices) / 2 or self._has_numeric_headings(row)

    def _fits_text_columns(self, row: Row) -> bool:
        """Whether `row` holds personal text, or a level of most of the columns whose values repeat."""
        return self._has_mostly_levels(row) or bool(find_personal_text(pa.array(row)).any())

    def _has_mostly_levels(self, row: Row) -> bool:
        is_level = []
        for cell, cells in zip(row, self._columns, strict=True):
            has_repeats = len(set(cells)) <= len(cells) / 2
            if cell and has_repeats:
                is_level.append(cell in cells)
        return sum(is_level) > len(is_level) / 2

    def _has_numeric_headings(self, row: Row) -> bool:
        """Whether the numbers in `row` are column names: years, positions, or a sequence such as wavelengths."""
        indices = [index for index, cell in enumerate(row) if is_value_cell(cell)]
        if not all(_PLAIN_NUMBER.fullmatch(row[index]) for index in indices):
            return False
        if all(_YEAR.fullmatch(row[index]) for index in indices):
            cells = list(chain.from_iterable(self._columns[index] for index in indices))
            return sum(bool(_YEAR.fullmatch(cell)) for cell in cells) < _MIN_YEAR_FRACTION * len(cells)
        numbers = [float(row[index]) for index in indices]
        named_count = len(row) if row[0] else len(row) - 1  # pandas gives its index no name
        if numbers == list(range(named_count)) and all(row[index].isdigit() for index in indices):
            return True
        steps = {second - first for first, second in pairwise(numbers)}
        if len(numbers) < _MIN_SEQUENCE_LENGTH or min(steps) <= 0:
            return False
        return len(steps) == 1 or all(_is_outlier(float(row[index]), self._columns[index]) for index in indices)

    def _continues_header(self, previous_row: Row, row: Row) -> bool:
        """Whether `row` has units, or names below group names, and not a record with "unknown" for its numbers."""
        if _RULE.fullmatch("".join(row)) and self.width > 1:
            return True
        if not self._has_headings(row):
            return False
        words = self._select_cells_above_values(row)
        is_below_groups = len(set(filter(None, previous_row))) < self._used_count or previous_row[0].startswith("#")
        has_other_cells = len(words) < sum(not _MISSING.fullmatch(cell) for cell in row)
        return len(set(words)) > 1 or not has_other_cells or is_below_groups

    def _rank_headings(self, row: Row) -> tuple[bool, bool, int]:
        is_comment = row[0].startswith("# ")
        return self._expected_names <= set(row), not is_comment, len(set(filter(None, row)))

    def _align_headings(self, headings: Row) -> Row:
        if len(headings) >= self.width:
            return headings[: self.width]
        if not any(self._columns[-1]):
            return [*headings, ""]
        row_names = self._columns[0]  # R gives their column no heading
        if len(set(row_names)) < len(row_names):
            raise TableError(f"its header has {len(headings)} cells, and its rows have {self.width}")
        return ["", *headings]


def _holds_values(cells: Sequence[str]) -> bool:
    present = [cell for cell in cells if not _MISSING.fullmatch(cell)]
    return sum(map(is_value_cell, present)) > len(present) / 2


def _mask_numbers(cell: str) -> str:
    """Returns `cell` with 0 for each number, so that 18-24 and 25% differ from -1.5."""
    return re.sub(r"(^[-−])?[\d.,]*\d([eE][-+]?\d+)?", "0", cell[:_MAX_VALUE_LENGTH])


def _is_outlier(number: float, cells: Sequence[str]) -> bool:
    values = [float(cell) for cell in cells if _PLAIN_NUMBER.fullmatch(cell)]
    if not values:
        return True
    margin = _OUTLIER_SPANS * (max(values) - min(values))
    return not min(values) - margin <= number <= max(values) + margin
