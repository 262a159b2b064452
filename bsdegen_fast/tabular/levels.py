"""Chooses a category's levels, so that each is shared by at least MIN_GROUP_SIZE rows, and encodes cells by them."""

import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from .identifiers import find_personal_text
from .schema import MAX_LEVELS, MIN_GROUP_SIZE, OTHER_LEVEL, Column
from .text import MISSING_MARKERS


class Category(NamedTuple):
    column: Column
    pooled_count: int  # of the cells whose value is not a level


def count_values(cells: pd.Series) -> pd.Series:
    """Returns the number of rows of each value that occurs."""
    counts = cells.value_counts(sort=False)
    return counts[counts > 0]


def select_typical_values(counts: pd.Series) -> pa.Array:
    """Returns, as text, the values that could become levels. If those cover few cells, returns a sample of all."""
    frequent = counts[counts >= MIN_GROUP_SIZE]
    typical = frequent if frequent.sum() >= counts.sum() / 2 else counts[:MAX_LEVELS]
    return pa.array(map(str, typical.index), pa.string())


def build_category(
    name: str, cells: pd.Series, counts: pd.Series, allow_personal_text: bool, is_label: bool
) -> Category:
    """Selects the levels. Rare values, personal values and those beyond MAX_LEVELS are pooled.

    A pool of at least MIN_GROUP_SIZE rows becomes the level OTHER_LEVEL. A smaller one is merged with the empty cells
    or, if there are none, with the most frequent level. In a label column, fewer than MIN_GROUP_SIZE empty cells are
    pooled too.
    """
    frequent = counts[counts >= MIN_GROUP_SIZE].sort_index()  # a categorical's in its own order
    if len(frequent) > MAX_LEVELS:
        frequent = frequent[frequent.rank(method="first", ascending=False) < MAX_LEVELS]
    if not allow_personal_text:
        frequent = frequent[~find_personal_text(pa.array(map(str, frequent.index), pa.string()))]
    pooled_count = int(counts.sum() - frequent.sum())
    empty_count = int(cells.isna().sum())
    if is_label and empty_count < MIN_GROUP_SIZE:
        pooled_count += empty_count
        empty_count = 0
    levels: list[Any] = [_convert_to_json_scalar(value) for value in frequent.index.tolist()]
    is_ordered = getattr(cells.dtype, "ordered", False)
    dtype = f"ordered {cells.dtype}" if is_ordered else str(cells.dtype)
    has_merge_target = bool(levels) or empty_count > 0
    needs_other_level = pooled_count >= MIN_GROUP_SIZE or (pooled_count > 0 and not has_merge_target)
    if needs_other_level and OTHER_LEVEL not in levels:
        levels = [*map(str, levels), OTHER_LEVEL]
        dtype = dtype if dtype.endswith("category") else "str"
    if empty_count:
        levels.append(None)
    fallback_code = None
    if pooled_count and OTHER_LEVEL not in levels:
        fallback_code = len(levels) - 1 if empty_count else int(frequent.argmax())
    return Category(Column(name, "category", dtype, tuple(levels), fallback_code=fallback_code), pooled_count)


def encode_category(column: Column, cells: pd.Series) -> np.ndarray:
    """Returns the index of each cell's level. A value with no level gets the index after the last."""
    exact_codes = {str(level): code for code, level in enumerate(column.levels) if level is not None}
    # A rare spelling such as MALE gets the code of Male, and not the fallback code.
    ignores_case = column.dtype.startswith("bool") or column.fallback_code is not None
    loose_codes = {_normalize_level(level, ignores_case): code for level, code in exact_codes.items()}
    unknown_code = exact_codes.get(OTHER_LEVEL, len(column.levels))
    empty_code = column.levels.index(None) if None in column.levels else unknown_code

    def find_code(value: object) -> int:
        text = str(value)
        if text in exact_codes:
            return exact_codes[text]
        if text in MISSING_MARKERS:
            return empty_code
        return loose_codes.get(_normalize_level(text, ignores_case), unknown_code)

    value_indices, values = pd.factorize(cells)
    value_codes = np.array([*map(find_code, values.tolist()), empty_code], np.float64)  # an empty cell has index -1
    codes = value_codes[value_indices]
    is_unknown = codes == unknown_code
    # More unknown values than this can occur only in held-out data, where the metrics must see them.
    if column.fallback_code is not None and is_unknown.sum() < MIN_GROUP_SIZE:
        codes[is_unknown] = column.fallback_code
    return codes


def _convert_to_json_scalar(value: object) -> str | bool | int | float:
    return value if isinstance(value, str | int | float) else str(value)


def _normalize_level(text: str, ignores_case: bool) -> str:
    """Returns one key for all spellings of a value: 2 and 2.0, or é as one code point and as two."""
    key = re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFKC", text).strip())
    return key.casefold() if ignores_case else key
