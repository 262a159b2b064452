"""Recognizes the rows of a file that aggregate other rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .header import Row, is_value_cell
from .numbers import parse_numbers
from .overrides import DECIMAL_MARKS
from .text import DistinctText, match_text

_TOTAL_WORDS = "totals?|totale|sum|summe|gesamt|gesamtergebnis|average|avg|mean|median"
_TOTAL = rf"(?i)(?:grand |sub)?(?:{_TOTAL_WORDS})(?: all| \(.*\)| \d{{4}})?:?"
_SUBTOTAL_LABEL = r"(?i)(?:sub[- ]?total|zwischensumme):?"
_SUBTOTAL_WORD = r"(?i) (?:total|ergebnis)$"
_PROBE_ROWS = 100
_MIN_TERMS = 10  # a sum of fewer non-zero cells may equal the next cell by chance
_MAX_TERM_FRACTION = 0.5  # of the sum
_SUM_TOLERANCE = 1e-4  # relative, since a spreadsheet rounds the terms that it exports


def contains_cell(cells: pa.Array, cell: str) -> bool:
    return bool(pc.index(cells, cell).as_py() >= 0)


def is_total_row(row: Row, columns_above: list[pa.Array]) -> bool:
    """Whether `row` is labeled as a total or a mean, or holds a column's sum. A label seen above is a level."""
    label_index = next((index for index, cell in enumerate(row) if cell and not is_value_cell(cell)), None)
    if label_index is not None:
        if contains_cell(columns_above[label_index], row[label_index]):
            return False
        if match_text(pa.array([row[label_index]]), _TOTAL)[0]:
            return True
    if is_value_cell(row[0]):
        return False
    return any(
        _is_column_sum(cell, cells) for cell, cells in zip(row, columns_above, strict=True) if is_value_cell(cell)
    )


def find_subtotals(columns: list[pa.Array]) -> np.ndarray:
    """Returns a mask of the rows, such as "North Total" or "Subtotal", that follow each group."""
    is_subtotal = np.zeros(len(columns[0]), bool)
    for cells in columns:
        group_names = pc.replace_substring_regex(cells, _SUBTOTAL_WORD, "")
        has_word = pc.not_equal(group_names, cells).to_numpy(zero_copy_only=False)
        is_below_group = pc.equal(group_names[1:], cells[:-1]).to_numpy(zero_copy_only=False)
        is_subtotal[1:] |= has_word[1:] & is_below_group
        is_subtotal |= match_text(cells, _SUBTOTAL_LABEL)
    return is_subtotal


def _is_column_sum(cell: str, cells: pa.Array) -> bool:
    for decimal_mark in DECIMAL_MARKS:
        probe = _parse_cells(pa.array([*cells[:_PROBE_ROWS].to_pylist(), cell], cells.type), decimal_mark)
        total = probe[-1]
        if not total or np.abs(probe[:-1]).max(initial=0) > _MAX_TERM_FRACTION * abs(total):
            continue  # so most tables skip parsing the whole column
        terms = _parse_cells(cells, decimal_mark)
        if np.count_nonzero(terms) >= _MIN_TERMS and np.isclose(terms.sum(), total, rtol=_SUM_TOLERANCE, atol=0):
            return True
    return False


def _parse_cells(cells: pa.Array, decimal_mark: str) -> np.ndarray:
    """Returns a number for each cell, or 0 if it holds no finite number."""
    text = DistinctText.from_cells(cells.to_pandas().astype("str"))
    values = text.expand_to_rows(parse_numbers(text, decimal_mark).values)
    return np.nan_to_num(values, posinf=0, neginf=0)
