"""Dictionary-encodes a text column, so that parsing neither repeats work nor depends on the row order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .schema import MIN_GROUP_SIZE

MISSING_MARKERS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "\\N")
# Among numbers or dates these mean a missing value too. In a category they are levels.
PLACEHOLDER = r"(?i)[-–—.?*_ ]*|n\.?/?a\.?|<na>|na[nt]|null|none|nil|\\n|#[a-z/0]+[!?]?|0000-00-00[ 0:]*"
# The range of a character class. RE2 takes milliseconds to compile the exact class, \pL.
LETTERS = r"A-Za-zµ\x{c0}-\x{1fff}\x{3040}-\x{d7ff}"
PROBE_SIZE = 4096  # rows that are tested first, to reject a column early

_MAX_INVALID_FRACTION = 0.05  # of the cells
_MAX_INVALID_WORDS = 3  # such as "unknown" and "not reported", in any number of cells
_MAX_CATEGORY_VALUES = 20  # with so few values beside it, frequent text is a level, as 4+ is in 1, 2, 3, 4+
_MIN_PARSED_PER_INVALID = 4


def match_text(texts: pa.Array, pattern: str) -> np.ndarray:
    """Whether `pattern` matches the whole of each text. RE2 takes linear time on any input."""
    matches = pc.match_substring_regex(texts, f"^(?:{pattern})$")
    return matches.fill_null(False).to_numpy(zero_copy_only=False)


def extract_groups(texts: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Returns the named groups of `pattern`: null if the text does not match, and empty if the group is absent."""
    groups = pc.extract_regex(texts, f"^(?:{pattern})$")
    return dict(zip(groups.type.names, groups.flatten(), strict=True))


def cast_to_floats(texts: pa.Array, default: float = np.nan) -> np.ndarray:
    """Casts texts of digits to float64. An empty text gives `default`, and a null gives NaN."""
    filled = pc.if_else(pc.equal(texts, ""), str(default), texts)
    return filled.cast(pa.float64()).to_numpy(zero_copy_only=False)


def convert_to_arrow(cells: pd.Series) -> pa.Array:
    array = pa.array(cells)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


@dataclass(frozen=True)
class DistinctText:
    """The distinct values of a column, placeholders aside. Each row's code is the index of its value, or -1."""

    texts: pa.Array
    codes: np.ndarray

    @classmethod
    def from_cells(cls, cells: pd.Series) -> "DistinctText":
        encoded = convert_to_arrow(cells).dictionary_encode()
        texts = encoded.dictionary
        if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
            texts = pc.utf8_normalize(texts, "NFKC")  # full-width digits and no-break spaces
        texts = pc.utf8_trim_whitespace(texts)
        is_value = ~match_text(texts, PLACEHOLDER)
        new_codes = np.where(is_value, np.cumsum(is_value) - 1, -1)
        codes = np.append(new_codes, -1)[encoded.indices.fill_null(-1).to_numpy()]
        return cls(texts.filter(is_value), codes)

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.texts) + 1)[1:]

    def expand_to_rows(self, values: np.ndarray) -> np.ndarray:
        """Maps `values`, one for each distinct text, to the rows. An empty cell gets NaN."""
        return np.append(values, np.nan)[self.codes]

    def count_cells(self, mask: np.ndarray) -> int:
        return int(self.counts[mask].sum())

    def is_parse_acceptable(self, is_parsed: np.ndarray) -> bool:
        """Whether the texts that a parser rejects are few enough to be invalid cells in a column of its kind."""
        parsed_count = self.count_cells(is_parsed)
        invalid_count = self.count_cells(~is_parsed)
        if not parsed_count or not invalid_count:
            return parsed_count > 0
        if invalid_count < MIN_GROUP_SIZE:
            return parsed_count >= _MIN_PARSED_PER_INVALID * invalid_count
        if is_parsed.sum() <= _MAX_CATEGORY_VALUES:
            return False
        is_rare = invalid_count <= _MAX_INVALID_FRACTION * (parsed_count + invalid_count)
        return is_rare or (~is_parsed).sum() <= _MAX_INVALID_WORDS
