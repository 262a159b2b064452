"""Parses formatted numbers: with thousands separators, decimal commas, currencies and units."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .errors import AmbiguousFormatError
from .schema import MIN_GROUP_SIZE
from .text import LETTERS, PROBE_SIZE, DistinctText, convert_to_arrow, extract_groups, match_text

INFINITY = r"(?i:[-+]?inf(?:inity)?)"
_CURRENCY = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL|Rs\.?|kr\.?) ?"
_WORD = rf"[{LETTERS}]{{1,12}}[23]?"
_UNIT = rf" ?(?:[%‰]|\p{{Sc}}|°|°?{_WORD}\.?(?:/{_WORD})?)"
NUMBER = (
    rf"(?P<open>\()?(?P<sign>[-+−–])? ?(?P<prefix>{_CURRENCY})?(?P<inner>[-−(])?"
    r"(?P<digits>[.,]?\d(?:[\d.,'’ ]*\d)?\.?)(?P<exponent>[eE][-+]?\d+)?"
    rf"(?P<trailing>[-)])?(?P<suffix>{_UNIT})?(?P<close>\))?"
)
# For each decimal mark. Groups of two digits are the Indian 12,34,567.
_DIGITS = {
    ".": r"(?:\d*|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|[1-9]\d{0,2}(?:['’ ]\d{3})+)(?:\.\d*)?",
    ",": r"(?:\d*|[1-9]\d{0,2}(?:[.'’ ]\d{3})+)(?:,\d+)?",
}
_PLURAL_UNIT = r"([A-Za-z]{2})s$"  # years and lbs, but not ms, which is not the plural of m
_SCALED_UNIT = r".*# ?(?:[kKMB]|[bm]n)"  # 5K is 5,000
_POINT_CURRENCIES = ("$", "£", "¥", "₹")
_MAX_VERSION_COUNT = 1000
_MAX_MINOR_VERSION = 30
_MIN_GROUPED_VALUES = 10


class ParsedNumbers(NamedTuple):
    values: np.ndarray
    decimal_mark: str = ""  # empty if the text does not show it
    unit: str = ""  # as in `Column`


def parse_plain_numbers(cells: pd.Series) -> ParsedNumbers | None:
    """Fast path that skips deduplication. Returns None unless `parse_numbers` would give the same result."""
    texts = convert_to_arrow(cells)
    try:
        texts[:PROBE_SIZE].cast(pa.float64())
        values = texts.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    starts_with_zero = pc.starts_with(texts, "0").fill_null(False).to_numpy(zero_copy_only=False)
    if (starts_with_zero & (values >= 1)).any():
        return None
    if not (values > np.floor(values)).any():
        has_point = pc.any(pc.match_substring(texts, ".")).as_py()
        return None if has_point else ParsedNumbers(values)
    probe = texts[:PROBE_SIZE].drop_null()
    may_be_grouped = match_text(probe, rf"[-+]?{_DIGITS[',']}").all()
    may_be_versions = len(probe.unique()) <= _MAX_VERSION_COUNT
    return None if may_be_grouped or may_be_versions else ParsedNumbers(values, ".")


def is_code_column(text: DistinctText, name: str) -> bool:
    """Whether digits would change their meaning if parsed: the postal code 02134, the versions 3.1 and 3.10."""
    if match_text(text.texts, r"0\d+").any():
        return True
    if match_text(text.texts, r"\d{4}[-/]\d\d").all():  # the season 2010-11, which is not a month
        return all(int(season[5:]) == (int(season[:4]) + 1) % 100 for season in text.texts.to_pylist())
    if re.search(r"(?i)(?<![a-z])version", name):
        return bool(match_text(text.texts, r"\d+(?:\.\d+)+").any())
    if len(text.texts) > _MAX_VERSION_COUNT or not match_text(text.texts, r"\d+\.(?:0|[1-9]\d?)").all():
        return False
    versions = set(text.texts.to_pylist())
    has_collision = any(f"{version}0" in versions for version in versions)
    has_small_minors = all(int(version.partition(".")[2]) <= _MAX_MINOR_VERSION for version in versions)
    return has_collision and has_small_minors


def parse_numbers(
    text: DistinctText, decimal_mark: str = "", preferred_mark: str = "", unit: str = ""
) -> ParsedNumbers:
    """Returns one value for each distinct text, or NaN.

    Args:
        text: the column.
        decimal_mark: the only mark to try.
        preferred_mark: the mark to take if both fit.
        unit: the unit that cells must have, if they have one. Empty for that of most cells.
    """
    groups = extract_groups(text.texts, NUMBER)
    if groups["digits"].null_count == len(text.texts):
        return ParsedNumbers(np.full(len(text.texts), np.nan))
    unit, has_unit, is_bare = _select_unit(text, groups["prefix"], groups["suffix"], unit)
    signs = np.where(has_unit | is_bare, _compute_signs(groups), np.nan)
    marks = [decimal_mark] if decimal_mark else list(_DIGITS)
    candidates = {mark: signs * _parse_digits(groups["digits"], groups["exponent"], mark) for mark in marks}
    mark = decimal_mark or _select_decimal_mark(text, candidates, preferred_mark, unit)
    values = np.where(match_text(text.texts, INFINITY), np.inf, candidates[mark or "."])
    values[is_bare & np.isfinite(values) & _find_other_scale(values, unit)] = np.nan
    unit_count = text.count_cells(has_unit)
    return ParsedNumbers(values, mark, unit if unit_count >= MIN_GROUP_SIZE else "")  # a rarer word may be a name


def _compute_signs(groups: dict[str, pa.Array]) -> np.ndarray:
    """Returns 1 or -1 for each text, or NaN if its signs and brackets are invalid."""
    parts = [groups[name] for name in ("open", "sign", "inner", "trailing", "close")]
    symbols = pc.binary_join_element_wise(*parts, pa.scalar("", parts[0].type))
    return np.select([match_text(symbols, r"\+?"), match_text(symbols, r"[-−–]|\(\)")], [1.0, -1.0], np.nan)


def _select_unit(
    text: DistinctText, prefixes: pa.Array, suffixes: pa.Array, unit: str
) -> tuple[str, np.ndarray, np.ndarray]:
    """Returns the column's unit, which texts have it, and which have no unit."""
    units = pc.binary_join_element_wise(prefixes, suffixes, pa.scalar("#", prefixes.type)).fill_null("#")
    keys = _normalize_units(units)
    is_bare = match_text(keys, "#")
    is_number = prefixes.is_valid().to_numpy(zero_copy_only=False)
    if not unit and text.count_cells(~is_bare) > text.count_cells(is_bare & is_number):
        present_units = units.filter(~is_bare).to_numpy(zero_copy_only=False)
        unit_counts = pd.Series(text.counts[~is_bare]).groupby(present_units).sum()
        unit = unit_counts.idxmax()
    unit_key = _normalize_units(pa.array([unit], units.type))[0]
    return unit, pc.equal(keys, unit_key).to_numpy(zero_copy_only=False), is_bare


def _normalize_units(units: pa.Array) -> pa.Array:
    """Removes spaces and plural endings, so that "1 year" and "2years" have one unit."""
    return pc.replace_substring_regex(pc.replace_substring(units, " ", ""), _PLURAL_UNIT, r"\1")


def _find_other_scale(values: np.ndarray, unit: str) -> np.ndarray:
    """Returns which `values`, if written with no unit, are not in `unit`: 900 beside 5K, or 0.12 beside 12%."""
    if re.fullmatch(_SCALED_UNIT, unit):
        return values != 0
    if unit.endswith("%"):
        return (values != 0) & (np.abs(values) < 1)
    return np.zeros(len(values), bool)


def _parse_digits(digits: pa.Array, exponents: pa.Array, decimal_mark: str) -> np.ndarray:
    digits = pc.if_else(match_text(digits, _DIGITS[decimal_mark]), digits, None)
    digits = pc.replace_substring_regex(digits, rf"[^\d{decimal_mark}]", "")
    digits = pc.replace_substring(digits, ",", ".")
    plain = pc.binary_join_element_wise(digits, exponents, pa.scalar("", digits.type))
    return plain.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _select_decimal_mark(text: DistinctText, candidates: dict[str, np.ndarray], preferred_mark: str, unit: str) -> str:
    """Returns the mark with which more cells parse, or an empty string if both give the same values."""
    with_point = candidates["."]
    with_comma = candidates[","]
    point_count = text.count_cells(~np.isnan(with_point))
    comma_count = text.count_cells(~np.isnan(with_comma))
    if point_count != comma_count:
        return "." if point_count > comma_count else ","
    differs = (with_point != with_comma) & ~(np.isnan(with_point) & np.isnan(with_comma))
    if not differs.any():
        return ""
    if preferred_mark:
        return preferred_mark
    if unit.startswith(_POINT_CURRENCIES):
        return "."
    raise AmbiguousFormatError(
        f"{pc.min(text.texts.filter(differs)).as_py()!r} may have a decimal mark or a thousands separator",
        ("number:.", "number:,"),
        "." if _is_plain_decimal(text.texts, differs) else "",
    )


def _is_plain_decimal(texts: pa.Array, differs: np.ndarray) -> bool:
    """Whether 1.234 defaults to a decimal. Many such cells beside integers such as 987 suggest grouping."""
    if not match_text(texts.filter(differs), r"[^,]*").all():
        return False
    return bool(differs.sum() < _MIN_GROUPED_VALUES or not match_text(texts, r"\D*[1-9]\d*\D*").any())
