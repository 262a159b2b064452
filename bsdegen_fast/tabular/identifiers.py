"""Recognizes columns and values that identify rows or people."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .text import LETTERS, match_text

_MIN_ID_VALUES = 20  # with fewer, a column such as `store_id` is a category
_MIN_PERSONAL_FRACTION = 0.5  # of a column's distinct values
_MIN_GIVEN_NAME_FRACTION = 0.15  # the list below covers only the most frequent names
_MIN_LONG_NUMBER = 10**8
_MIN_SHORT_ID = 10**6  # under the heading of an ID, however few the values
_MIN_PHONE_NUMBER = 10**9
_MAX_EXTRA_DIGITS = 3
_MAX_IRREGULAR_FRACTION = 0.15  # of long numbers at either end: typing errors, or leading zeros that were lost
_MAX_ROUND_FRACTION = 0.5  # of long numbers that end in 00, as estimates do and account numbers do not
_YEARS = range(1500, 2500)

_ID_ENTITIES = "user|customer|client|account|card|order|member|patient|employee|student|serial|phone|passport"
_ID_HEADING = re.compile(
    rf"(?i:((^|[^a-z])(id|uuid|guid|e-?mail|phone|ssn|iban)|({_ID_ENTITIES}).?(id|no|num|number))$|^id[^a-z])|[a-z]I[dD]$"
)
_NAME_HEADING = re.compile(
    r"(?i)(first|last|middle|full|given|family|maiden|sur|fore|user|customer|client|patient|employee|student|contact)"
    r".?name$|^passw(or)?d$"
)
_QUANTITY_HEADING = re.compile(
    r"(?i)time|(?<!candi)(?<!man)date|epoch|stamp|_at$|^ts$"
    r"|revenue|sales|amount|price|total|volume|budget|gross|gdp|pop(ulation|$)|bytes"
)
_CONTACT_HEADING = re.compile(
    r"(?i)(mobile|cell|fax|contact|phone|account|card|(?<![a-z])tel)(.?(no|num|number))?\W*\d?$"
)

_STREET = (
    r"st|street|ave|avenue|rd|road|blvd|boulevard|ln|lane|dr|drive|ct|court|way|pl|place|terrace|close|crescent|circle"
    r"|square|hwy|highway|pkwy|parkway|trail"
)
_GIVEN_NAMES = """
aaron adam ahmed alan alice ali amanda amy ana andrea andrew angela ann anna anne anthony antonio ashley barbara ben
benjamin betty bob brandon brenda brian carlos carol catherine charles chris christina christine christopher cynthia
daniel david deborah dennis donald donna dorothy edward elena elizabeth emily emma eric fatima frank gary george
gregory hannah hans heather helen henry ivan jack jacob james jan jane janet jason jean jeffrey jennifer jessica john
jonathan jose joseph joshua juan julia julie justin karen katherine kathleen kelly kenneth kevin kimberly kyle larry
laura lauren linda lisa luis margaret maria marie mark mary matthew megan melissa michael michelle mohammed muhammad
nancy nicholas nicole oliver olivia pamela patricia patrick paul peter pierre priya rachel raymond rebecca richard
robert ronald ryan samantha samuel sandra sara sarah scott sharon shirley sofia stephanie stephen steven susan thomas
timothy tom tyler wei william
"""
_GIVEN_NAME = f"(?i:{'|'.join(_GIVEN_NAMES.split())})"
_CAPITAL = r"[A-ZÀ-Þ]"
_NAME_PART = rf"{_CAPITAL}[{LETTERS}'’.-]*"
_COMMON_NAME = rf"(?i:{_GIVEN_NAME}(?: {_NAME_PART}){{0,2}}|{_NAME_PART}, {_GIVEN_NAME}(?: {_NAME_PART})?)"
_EMAIL_ADDRESS = r"[^\s@]@[^\s@.]+\.[^\s\d]{2}"

# Each pattern may match anywhere in a text.
_PERSONAL_PATTERNS = (
    _EMAIL_ADDRESS,
    r"(?:\+|\b00?)\(?[1-9](?:[-./ ()]{0,2}\d){7,}",  # a phone number with a country or trunk prefix
    r"\b\d{3}\)?[-. ]?\d{3}[-. ]\d{4}\b",  # a North American phone number
    r"\b\d{2,5}(?:[-. ]\d{2,7}){2,}[-. ]\d{2,5}\b",  # a card, account or phone number in four groups or more
    r"\b\d{3,5}[-. ]\d{2,6}[-. ]\d{3,6}\b",  # a social security or phone number in three groups
    r"\d{9}",  # an account, card or passport number
    r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){3}",  # an IBAN
    r"(?:[*xX•]{4}[- ]?)+\d{4}\b",  # a masked card number
    r"\b(?:\d{1,3}\.){3}\d{1,3}\b",  # an IPv4 address
    r"(?i:\b(?:[\da-f]{1,4}::?){4,}[\da-f]{1,4}\b|\b(?:[\da-f]{2}-){5}[\da-f]{2}\b)",  # an IPv6 or MAC address
    r"(?i:\b[\da-f]{8}(?:-[\da-f]{4}){3}-|\b[\da-f]{24,}\b)",  # a UUID or a hash
    rf"(?i:\b\d+[a-z]?,? (?:[^\s,]+ ){{1,4}}(?:{_STREET})\b|\bp\.? ?o\.? box \d)",  # a street address
    r"(?i:\S(?:stra(?:ss|ß)e|str\.|weg|platz|gasse|allee|straat|laan|gatan|vägen|gata|veien|vej) \d)",
    r"(?i:\b\d+,? (?:rue|avenue|boulevard|chemin) \S|\b(?:calle|avenida|rua|via|viale|piazza|ul\.) \D+ \d+\b)",
    r", [A-Z]{2},? \d{5}\b|\b[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}\b|\b[A-Z]\d[A-Z] \d[A-Z]\d\b",  # a postal code
    rf"\b(?:Mr|Mrs|Ms|Miss|Dr|Prof)\.? {_CAPITAL}[{LETTERS}]",  # a name with a title
    rf"\b(?i:to|from|by|for|with|ask|call) {_GIVEN_NAME} {_CAPITAL}[{LETTERS}]",  # a name in a phrase
    r"^@\w{3,}$|(?i:(?:linkedin|facebook|instagram|twitter)\.com/\w)",  # a handle or a profile
)
_PERSONAL_TEXT = f"(?s:.*)(?:{'|'.join(_PERSONAL_PATTERNS)})(?s:.*)"
_LOCAL_NUMBER = r"\d{3,5}[- ]\d{2,6}(?:[1-8]\d|\d[1-8])"  # 555-0134, and not the range 500-1000
_FALSE_POSITIVE_PATTERNS = (
    r"[^\d@]*[1-9]\d{0,6}(?:00|99)[^\d@]+[1-9]\d{0,6}(?:00|99)[^\d@]*",  # a range of amounts
    r"(?:19|20)\d\d-(?:19|20)\d\d",  # a range of years
    r"[\d./-]{8,10}[ T]\d\d?:\d\d[\d:.+Z-]*",  # a timestamp
    r"-?\d+\.\d+",  # a decimal
    r"(?i:\d wheel drive)",
)


def find_personal_text(texts: pa.Array) -> np.ndarray:
    """Returns which of `texts` hold an address, a phone, card or account number, or the like."""
    texts = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKC"), "[‐‒]", "-")  # full-width and no-break forms
    is_personal = match_text(texts, _PERSONAL_TEXT) | match_text(texts, _LOCAL_NUMBER)
    return is_personal & ~match_text(texts, "|".join(_FALSE_POSITIVE_PATTERNS))


def is_personal_heading(name: str) -> bool:
    """Whether `name` is an e-mail address. The other patterns also match ordinary headings, such as gene IDs."""
    return bool(re.search(_EMAIL_ADDRESS, name))


def is_personal_column(name: str, texts: pa.Array) -> bool:
    """Whether a column with these distinct `texts` identifies people, however often they repeat."""
    if _NAME_HEADING.search(name) or find_personal_text(texts).mean() >= _MIN_PERSONAL_FRACTION:
        return True
    is_name = match_text(texts, _COMMON_NAME)
    return bool(is_name.sum() > 1 and is_name.mean() >= _MIN_GIVEN_NAME_FRACTION)


def has_id_heading(name: str, distinct_count: int, row_count: int) -> bool:
    return bool(_ID_HEADING.search(name)) and distinct_count >= min(_MIN_ID_VALUES, row_count)


def are_numeric_ids(name: str, numbers: np.ndarray) -> bool:
    """Whether `numbers` are whole, and count the rows, have the heading of an ID, or are all long and alike."""
    lowest = np.fmin.reduce(numbers)
    highest = np.fmax.reduce(numbers)
    if np.isnan(lowest) or (numbers > np.floor(numbers)).any():
        return False
    is_quantity = _QUANTITY_HEADING.search(name) and not _CONTACT_HEADING.search(name)  # sales_contact is not an amount
    is_long = highest >= _MIN_LONG_NUMBER and not is_quantity and _are_long_numbers(numbers)
    are_years = _YEARS.start < lowest <= highest < _YEARS.stop
    may_count_rows = len(numbers) - 1 <= highest - lowest < 2 * len(numbers) and not are_years
    if not (is_long or may_count_rows or _ID_HEADING.search(name)):
        return False
    distinct = pd.unique(numbers[~np.isnan(numbers)])
    if is_long and (distinct % 100 == 0).mean() <= _MAX_ROUND_FRACTION:
        return True
    if _ID_HEADING.search(name):
        return len(distinct) >= _MIN_ID_VALUES or highest >= _MIN_SHORT_ID
    return may_count_rows and len(distinct) == len(numbers) >= _MIN_ID_VALUES


def _are_long_numbers(numbers: np.ndarray) -> bool:
    """Whether most have 9 digits, or 10 or more and similar lengths, like phone numbers. Zeros are ignored."""
    low, high = np.quantile(
        numbers[numbers > 0], [_MAX_IRREGULAR_FRACTION, 1 - _MAX_IRREGULAR_FRACTION], method="nearest"
    )
    if low < _MIN_LONG_NUMBER:
        return False
    extra_digits = int(np.log10(high)) - int(np.log10(low))
    return extra_digits <= (_MAX_EXTRA_DIGITS if low >= _MIN_PHONE_NUMBER else 0)
