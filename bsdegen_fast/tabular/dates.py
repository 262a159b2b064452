"""Parses dates, times of day and durations from text, as seconds."""

import datetime
import re
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .errors import AmbiguousFormatError, TableError
from .overrides import DATE_ORDERS
from .schema import MIN_GROUP_SIZE
from .text import PROBE_SIZE, DistinctText, cast_to_floats, convert_to_arrow, extract_groups, match_text

SECONDS_PER_DAY = 86_400
_EPOCH = datetime.date(1970, 1, 1)
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NAME_LENGTHS = (3, 4, None)  # sep, sept and september
_MONTH_NUMBERS = {name[:length]: _MONTHS.index(name) + 1 for name, length in product(_MONTHS, _MONTH_NAME_LENGTHS)}
_UNIVERSAL_ZONES = {"z": 0, "utc": 0, "gmt": 0}
_EUROPEAN_ZONES = {"wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3}
_AMERICAN_ZONES = {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_ZONE_HOURS = _UNIVERSAL_ZONES | _EUROPEAN_ZONES | _AMERICAN_ZONES | {"jst": 9}  # offsets from UTC
_LATEST_TWO_DIGIT_YEAR = 2049  # fixed, so that a file gives the same rows in any year
_COMPACT_YEARS = range(1800, 2200)  # of a whole number such as 20241231
_MINUTES_FIRST = "%M:%S"  # the `Column.format` of times in which two fields are minutes and seconds

_CLOCK = (
    r"(?P<hours>\d{1,2}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d)(?:[.,](?P<fraction>\d+))?)?"
    r"(?: ?(?P<half>[ap])\.?m\.?)?"
)
_ZONE = rf"(?P<zone>{'|'.join(_ZONE_HOURS)})? ?(?P<offset>[-+]\d\d?(?::?\d\d)?)?"
_OTHER_ZONE = r"(?P<other_zone> \(?[a-z]{2,4}t\)?| utc|[ \[][a-z]+/[a-z_/]+\]?)?"  # whose dates keep their local clock
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]? +)?"
_FIELD = rf"(?:\d{{1,4}}(?:st|nd|rd|th)?|{'|'.join(_MONTH_NUMBERS)})"
_DAY_PATTERNS = (
    rf"{_FIELD}[-/., ]+{_FIELD}(?:[-/., ]+{_FIELD})?\.?",  # 31/12/24, Dec 31, 2024 or 2024-12
    r"\d\d?[a-z]{3}\d{2,4}",  # 31dec2024
    r"\d{4}[- ]?q[1-4]|q[1-4][- ]\d{4}",  # a quarter
    r"\d{8}",  # 20241231
    r"\d{4}[年년] ?\d\d?[月월](?: ?\d\d?[日일])?",  # Chinese, Japanese and Korean
)
_DAY = "|".join(_DAY_PATTERNS)
_CTIME = r"(?i)^([a-z]{3} [a-z]{3} +\d\d?)( [\d:]{8}(?: [-+a-z\d]+)?)( \d{4})$"  # Tue Mar 5 10:00:00 UTC 2024
_TIMESTAMP = rf"{_WEEKDAY}(?P<day>{_DAY})(?:(?:t|,? +(?:at )?|[:_]){_CLOCK} ?{_ZONE}{_OTHER_ZONE})?"
DATE = f"{_TIMESTAMP}|{_CTIME}"
DURATION = r"(?:(?P<days>-?\d+) days?,? \+?)?" + _CLOCK.replace(r"\d{1,2}", r"\d{1,6}")


class ParsedTimes(NamedTuple):
    seconds: np.ndarray  # for each distinct text, or NaN. Dates count from 1970 by the local clock
    dtype: str
    format: str = ""


def parse_iso_dates(cells: pd.Series) -> np.ndarray | None:
    """Fast path: returns seconds for each row if all cells are ISO 8601 dates with no zone, else None."""
    texts = convert_to_arrow(cells)
    try:
        texts[:PROBE_SIZE].cast(pa.timestamp("us"))
        return convert_to_seconds(texts.cast(pa.timestamp("us")).to_pandas())
    except pa.ArrowInvalid:
        return None


def parse_dates(text: DistinctText, date_format: str = "", preferred_order: str = "", zone: str = "") -> ParsedTimes:
    """Parses dates with optional times and zones.

    Args:
        text: the column.
        date_format: the only order of day, month and year to try, or a format for `strptime`.
        preferred_order: the order to take if several fit.
        zone: the time zone to convert to. Empty for the offset that all cells share, or else UTC.
    """
    if "%" in date_format:
        return _parse_with_strptime(text, date_format, zone)
    texts = pc.replace_substring_regex(pc.utf8_lower(text.texts), _CTIME, r"\1\3\2")
    groups = extract_groups(texts, _TIMESTAMP)
    is_compact = match_text(groups["day"], r"\d{8}") & match_text(groups["hours"], "")
    day_texts = groups["day"] if date_format else pc.if_else(is_compact, None, groups["day"])
    encoded = day_texts.dictionary_encode()
    days = DistinctText(encoded.dictionary, encoded.indices.fill_null(-1).to_numpy())
    day_numbers, order = _parse_days(days.texts.to_pylist(), date_format, preferred_order)
    seconds = days.expand_to_rows(day_numbers) * SECONDS_PER_DAY + _compute_clock_seconds(groups, max_hours=24)
    offsets = _parse_offsets(groups)
    if not zone:  # a stored schema has a zone, and reads its table as it did in training
        _require_known_zones(text, groups["other_zone"], offsets)
    seconds, zone = _apply_offsets(seconds, offsets, zone)
    seconds = np.round(seconds * 1e6) / 1e6  # bit-identical to a timestamp in microseconds
    return ParsedTimes(seconds, _format_date_dtype(zone), order)


def _parse_with_strptime(text: DistinctText, date_format: str, zone: str) -> ParsedTimes:
    dates = pd.to_datetime(text.texts.to_pandas(), format=date_format, errors="coerce", utc=True)
    if "%z" in date_format.lower():
        zone = zone or "UTC"
        seconds = convert_to_seconds(dates, zone)
    else:
        seconds = convert_to_seconds(dates)
    return ParsedTimes(seconds, _format_date_dtype(zone), date_format)


def parse_clock_times(text: DistinctText, preferred_format: str = "") -> ParsedTimes:
    """Parses times such as 9:30 pm, and elapsed times such as 45:30. The dtype is their output format."""
    groups = extract_groups(pc.utf8_lower(text.texts), DURATION)
    seconds = np.where(match_text(groups["days"], ""), _compute_clock_seconds(groups), np.nan)
    dtype = "%H:%M"
    for group, directive in (("seconds", ":%S"), ("fraction", ".%f")):
        if match_text(groups[group], r"\d+").any():
            dtype += directive
    has_two_fields = match_text(text.texts, r"\d+:\d\d")
    has_three_fields = match_text(text.texts, r"\d+:\d\d:\d\d(?:[.,]\d+)?")
    if preferred_format == _MINUTES_FIRST or _are_minutes_first(seconds[has_two_fields], seconds[has_three_fields]):
        return ParsedTimes(np.where(has_two_fields, seconds / 60, seconds), dtype, _MINUTES_FIRST)
    return ParsedTimes(seconds, dtype)


def _are_minutes_first(two_field_seconds: np.ndarray, three_field_seconds: np.ndarray) -> bool:
    """Whether 59:30 means minutes and seconds, as in race results where 1:02:03 follows it.

    Both arguments were parsed with the first field as hours.
    """
    if not len(two_field_seconds) or not len(three_field_seconds):
        return False
    return bool(three_field_seconds.max() < SECONDS_PER_DAY < two_field_seconds.max() < 60 * 3600)


def parse_durations(text: DistinctText) -> ParsedTimes:
    """Parses durations as pandas and Python print them: 2 days 03:00:00."""
    groups = extract_groups(pc.utf8_lower(text.texts), DURATION)
    seconds = cast_to_floats(groups["days"], 0) * SECONDS_PER_DAY + _compute_clock_seconds(groups)
    return ParsedTimes(seconds, "timedelta64[us]")


def parse_compact_dates(numbers: np.ndarray, min_values: int) -> tuple[np.ndarray, str] | None:
    """Returns seconds and the format if each of `numbers` is NaN or a date such as 20241231 or 202412."""
    lowest = np.fmin.reduce(numbers)
    highest = np.fmax.reduce(numbers)
    for date_format, scale in (("%Y%m%d", 10_000), ("%Y%m", 100)):
        if not _COMPACT_YEARS.start * scale <= lowest <= highest < _COMPACT_YEARS.stop * scale:
            continue
        codes, distinct = pd.factorize(numbers)
        if len(distinct) < min_values or (distinct % 1).any():
            return None
        texts = pd.Series(distinct.astype(int).astype(str))
        dates = pd.to_datetime(texts, format=date_format, errors="coerce")
        if dates.hasnans:
            return None
        distinct_seconds = np.append(convert_to_seconds(dates), np.nan)  # an empty cell has the code -1
        return distinct_seconds[codes], date_format
    return None


def convert_to_seconds(dates: pd.Series, zone: str = "") -> np.ndarray:
    """Returns seconds since 1970 in local time. Dates that have a zone are first converted to `zone`, if given."""
    if zone and dates.dt.tz is not None:
        dates = dates.dt.tz_convert(zone)
    elapsed = dates.dt.tz_localize(None) - pd.Timestamp(0, unit="s")
    return elapsed.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)


def has_only_month_starts(seconds: np.ndarray) -> bool:
    dates = seconds[~np.isnan(seconds)].astype("datetime64[s]")
    return bool((dates == dates.astype("datetime64[M]")).all()) and not (seconds % 1 > 0).any()


def _format_date_dtype(zone: str) -> str:
    return f"datetime64[us, {zone}]" if zone else "datetime64[us]"


def _compute_clock_seconds(groups: dict[str, pa.Array], max_hours: float = np.inf) -> np.ndarray:
    hours = cast_to_floats(groups["hours"], 0)
    is_afternoon = match_text(groups["half"], "p")
    has_half = is_afternoon | match_text(groups["half"], "a")
    half_start_hours = np.where(is_afternoon, 12, 0)
    hours = np.where(has_half & (hours <= 12), hours % 12 + half_start_hours, hours)
    fraction = pc.utf8_replace_slice(groups["fraction"], 0, 0, "0.")
    seconds = 3600 * hours + 60 * cast_to_floats(groups["minutes"], 0) + cast_to_floats(groups["seconds"], 0)
    return np.where(hours <= max_hours, seconds + cast_to_floats(fraction), np.nan)


def _parse_offsets(groups: dict[str, pa.Array]) -> np.ndarray:
    """Returns each text's offset from UTC in seconds, or NaN if it has none."""
    zone_indices = pc.index_in(groups["zone"], pa.array(_ZONE_HOURS.keys(), groups["zone"].type))
    zone_hours = np.array([*_ZONE_HOURS.values(), np.nan])[zone_indices.fill_null(-1).to_numpy()]
    offset = extract_groups(groups["offset"], r"(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?")
    magnitude = 3600 * cast_to_floats(offset["hours"]) + 60 * cast_to_floats(offset["minutes"], 0)
    signed = np.where(match_text(offset["sign"], "-"), -magnitude, magnitude)
    return np.where(np.isnan(signed), 3600 * zone_hours, signed)


def _require_known_zones(text: DistinctText, other_zones: pa.Array, offsets: np.ndarray) -> None:
    """Raises TableError if some times have an offset from UTC, and others only a zone whose offset is unknown."""
    has_offset = ~np.isnan(offsets)
    has_unknown_zone = match_text(other_zones, ".+") & ~has_offset
    if has_offset.any() and has_unknown_zone.any():
        unknown_example = min(text.texts.filter(has_unknown_zone).to_pylist())
        known_example = min(text.texts.filter(has_offset).to_pylist())
        raise TableError(
            f"mixes times in an unknown time zone, such as {unknown_example!r}, with times in a known one, such as "
            f"{known_example!r}; write each with its offset from UTC, such as +10:00"
        )


def _apply_offsets(seconds: np.ndarray, offsets: np.ndarray, zone: str) -> tuple[np.ndarray, str]:
    """Converts the times that have an offset to one zone, and returns them with that zone."""
    has_offset = ~np.isnan(offsets + seconds)
    if not has_offset.any():
        return seconds, zone
    if not zone:
        distinct = np.unique(offsets[has_offset])
        zone = str(datetime.timezone(datetime.timedelta(seconds=distinct[0]))) if len(distinct) == 1 else "UTC"
    instants = np.where(has_offset, np.floor(seconds) - offsets, 0)
    local = convert_to_seconds(pd.Series(instants.astype("datetime64[s]")).dt.tz_localize("UTC"), zone)
    return seconds + np.where(has_offset, local - instants - offsets, 0), zone


def _parse_days(day_texts: list[str], order: str, preferred_order: str) -> tuple[np.ndarray, str]:
    """Returns days since 1970 in the field order that accepts the most texts, and that order if it matters."""
    fields = list(map(_split_fields, day_texts))
    if order:
        return _count_days(fields, order), order
    candidates = {order: _count_days(fields, order) for order in DATE_ORDERS}
    if not preferred_order:
        _require_one_order(day_texts, candidates["dmy"], candidates["mdy"])
    failure_counts = {order: np.isnan(days).sum() for order, days in candidates.items()}
    min_failure_count = min(failure_counts.values())
    orders = [order for order in DATE_ORDERS if failure_counts[order] == min_failure_count]
    if all(np.array_equal(candidates[order], candidates[orders[0]], equal_nan=True) for order in orders):
        return candidates[orders[0]], orders[0] if len(orders) == 1 else ""
    if preferred_order in orders:
        return candidates[preferred_order], preferred_order
    # 24/01/15 is rarely year-first. It may be if its first field takes fewer values than its last, as years do.
    first_field_values = {date_fields[0] for date_fields in fields}
    last_field_values = {date_fields[-1] for date_fields in fields}
    if "ymd" in orders and len(first_field_values) >= len(last_field_values):
        orders.remove("ymd")
    if orders == ["dmy", "mdy"] and all("." in text for text in day_texts):
        orders.remove("mdy")  # no country writes 12.31.2024
    if len(orders) == 1:
        return candidates[orders[0]], orders[0]
    differs = candidates[orders[0]] != candidates[orders[1]]
    example = min(text for text, is_example in zip(day_texts, differs, strict=True) if is_example)
    column_types = tuple(f"date:{order}" for order in orders)
    raise AmbiguousFormatError(f"the order of day, month and year in {example!r} is ambiguous", column_types)


def _require_one_order(day_texts: list[str], day_first: np.ndarray, month_first: np.ndarray) -> None:
    """Raises TableError if several dates parse only day-first and several only month-first.

    In either order, a date such as 03/05/24 among them could be wrong.
    """
    texts = np.array(day_texts, dtype=object)
    only_day_first = texts[np.isnan(month_first) & ~np.isnan(day_first)]
    only_month_first = texts[np.isnan(day_first) & ~np.isnan(month_first)]
    if min(len(only_day_first), len(only_month_first)) >= MIN_GROUP_SIZE:
        raise TableError(
            f"mixes day-first dates such as {min(only_day_first)!r} with month-first dates such as "
            f"{min(only_month_first)!r}; write them in one order, or give it the type date:dmy or date:mdy in "
            "--column-types, and dates that are invalid in that order become empty"
        )


def _split_fields(day_text: str) -> list[str]:
    without_ordinals = re.sub(r"(?<=\d)(st|nd|rd|th)", "", day_text)
    fields = re.findall(r"\d+|[a-z]+", without_ordinals)
    if len(fields) == 1:  # 20241231
        return [day_text[:4], day_text[4:6], day_text[6:]]
    if "q" in fields:
        quarter = int(fields[fields.index("q") + 1])
        year = max(fields, key=len)
        first_month = 3 * quarter - 2
        return [year, str(first_month), "1"]
    is_day_of_month = re.fullmatch(r"[a-z]+\.? \d\d", day_text)  # Jan 15, where Excel's month is Jan-15
    return [""] * 3 if is_day_of_month else fields


def _count_days(fields: list[list[str]], order: str) -> np.ndarray:
    dates = [_assign_fields(date_fields, order) for date_fields in fields]
    full_years = _expand_years({int(date[0]) for date in dates if date and len(date[0]) == 2})
    days = np.full(len(dates), np.nan)
    for index, date in enumerate(dates):
        if date is None:
            continue
        year, month, day = date
        full_year = full_years[int(year)] if len(year) == 2 else int(year)
        with suppress(ValueError):
            days[index] = (datetime.date(full_year, month, day) - _EPOCH).days
    return days


def _assign_fields(fields: list[str], order: str) -> tuple[str, int, int] | None:
    """Returns the year as text, the month and the day. `order` applies only where the fields are ambiguous."""
    if len(fields) == 2:  # a month of a year, and not the range 10-12
        year, month = fields if len(fields[0]) == 4 and fields[0].isdigit() else fields[::-1]
        if len(year) != 4 and month.isdigit():
            return None
        fields = [year, month, "1"]
        order = "ymd"
    elif fields[0] in _MONTH_NUMBERS:
        order = "mdy"
    elif len(fields[0]) == 4:
        order = "ymd"
    elif fields[1] in _MONTH_NUMBERS and (order == "mdy" or len(fields[2]) == 4):
        order = "dmy"
    year, month, day = (fields[order.index(letter)] for letter in "ymd")
    month = str(_MONTH_NUMBERS.get(month, month))
    if not (year + month + day).isdigit() or len(year) not in (2, 4):
        return None
    return year, int(month), int(day)


def _expand_years(short_years: set[int]) -> dict[int, int]:
    """Maps two-digit years to the full years with the smallest range: 55, 99, 05 run from 1955 to 2005."""
    if not short_years:
        return {}
    years = sorted(short_years)
    gaps = np.diff([*years, years[0] + 100])
    last = years[int(gaps.argmax())]
    latest = _LATEST_TWO_DIGIT_YEAR - (_LATEST_TWO_DIGIT_YEAR - last) % 100
    return {year: latest - (latest - year) % 100 for year in years}
