"""Splits the bytes of a CSV file, or of other delimited text, into cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile, islice

import chardet
import pyarrow as pa
import pyarrow.csv

from .errors import TableError
from .header import SAMPLE_ROWS, Row

UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
# chardet often misclassifies Western text as Baltic, Thai or Big5, so those code pages are excluded.
_CODE_PAGES = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gb18030", "cp949")
_AMBIGUOUS_CONFIDENCE_RATIO = 0.7  # of an alternative encoding's confidence to the best one's
_DELIMITERS = ("\t", ";", "|", ",")  # in order of preference, for ties
_SNIFFED_LINES = 200
_BLOCK_BYTES = 1 << 23
_MAX_CELLS_PER_BYTE = 2  # only blank lines give more than 1

csv.field_size_limit(2**31 - 1)  # Arrow has no such limit either


class DelimitedText:
    """Detects the encoding and the delimiter of `content`, and splits it by rows or by columns."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self.encoding = _detect_encoding(content)
        self._sample = list(islice(self._open_lines(), SAMPLE_ROWS))
        first_line = self._sample[0] if self._sample else ""
        self._declaration = re.fullmatch(r'"?sep=(.)"?\n', first_line)  # Excel's way to declare the delimiter
        self.delimiter = self._declaration[1] if self._declaration else _select_delimiter(self._sample)

    def _open_lines(self) -> Iterator[str]:
        return io.TextIOWrapper(io.BytesIO(self._content), self.encoding)  # also normalizes line endings

    def read_rows(self) -> Iterator[Row]:
        """Yields each row, whatever its length."""
        lines = self._open_lines()
        if self._declaration:
            lines = chain(["\n"], islice(lines, 1, None))
        if any(re.search(r'\\"\w', line) for line in self._sample):  # as MySQL escapes a quote
            lines = (line.replace('\\"', '""') for line in lines)
        return _read_rows(lines, self.delimiter, strict=True)

    def read_columns(self, start: int, width: int) -> list[pa.ChunkedArray] | None:
        """Fast path for the rows from index `start`. Returns None unless each has `width` cells and plain quoting."""
        has_multiline_heading = any(line.count('"') % 2 for line in self._sample[:start])
        if self.delimiter == " " or not self.delimiter.isascii() or has_multiline_heading:
            return None
        line_count = max(self._content.count(b"\n"), self._content.count(b"\r"))
        if line_count * width > _MAX_CELLS_PER_BYTE * len(self._content):  # Arrow fills each blank line with cells
            return None
        names = list(map(str, range(width)))
        encoding = "utf8" if self.encoding in ("ascii", "utf-8", "utf-8-sig") else self.encoding
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(self._content),
                pyarrow.csv.ReadOptions(
                    skip_rows=start, column_names=names, encoding=encoding, block_size=_BLOCK_BYTES
                ),
                pyarrow.csv.ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
        except pa.ArrowInvalid:
            return None
        if b'"' in self._content and any(map(_has_quote_or_line_end, table.columns)):
            return None  # Arrow accepts unbalanced quotes
        return table.columns


def _detect_encoding(content: bytes) -> str:
    """Returns chardet's best encoding. Raises TableError if another is almost as likely and gives other text."""
    best, *others = chardet.detect_all(
        content,
        ignore_threshold=True,
        max_bytes=len(content),
        include_encodings=UNICODE_ENCODINGS + _CODE_PAGES,
        compat_names=False,
    )
    encoding = best["encoding"]
    if encoding is None:
        raise TableError("is not text, though its suffix says so")
    if encoding == "cp1252":  # by far the most frequent, so it wins a near tie
        return encoding
    min_confidence = _AMBIGUOUS_CONFIDENCE_RATIO * best["confidence"]
    for other in others:
        alternative = other["encoding"]
        if other["confidence"] < min_confidence or alternative not in _CODE_PAGES:
            continue
        if content.decode(alternative, "replace") != content.decode(encoding):
            raise TableError(
                f"its encoding may be {alternative} or {encoding}, which give different letters: save it as UTF-8"
            )
    return encoding


def _has_quote_or_line_end(cells: pa.ChunkedArray) -> bool:
    for chunk in cells.chunks:
        _validity, _offsets, data = chunk.buffers()
        content = data.to_pybytes()
        if any(character in content for character in b'"\r\n'):
            return True
    return False


def _read_rows(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[Row]:
    """Splits `lines` into rows. Without `strict`, an unclosed quote joins all later rows into one cell."""
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        yield from reader
    except csv.Error as error:
        raise TableError(f"line {reader.line_num:,} has an unbalanced quote or is not text: {error}") from error


def _select_delimiter(sample: list[str]) -> str:
    """Returns the delimiter that gives the most lines the same number of cells."""
    lines = [line for line in sample if line.strip()]
    uncommented_lines = list(dropwhile(lambda line: line.startswith("#"), lines))
    lines = (uncommented_lines or lines)[:_SNIFFED_LINES]
    widths = {delimiter: _count_widths(lines, delimiter) for delimiter in _DELIMITERS}
    scores = {delimiter: _score_widths(counts) for delimiter, counts in widths.items()}
    best = max(scores, key=scores.__getitem__)
    if scores[best] > 0.5:
        return best
    if _is_space_delimited(lines):
        return " "
    unsplit_count = widths[best][1]
    splits_most_lines = scores[best] > 0 and unsplit_count < widths[best].total() / 2
    return best if splits_most_lines else ","


def _is_space_delimited(lines: list[str]) -> bool:
    """Whether spaces separate cells on every line, and not just the words of one column of names or timestamps."""
    body = lines[len(lines) // 2 :]
    if len(lines) < 2 or not all(re.search(r"(^|\s)[-+]?[\d.]+(e[-+]\d+)?(\s|$)", line) for line in body):
        return False
    width, *other_widths = _count_widths(body, " ")
    top_width = min(_count_widths(lines, " "))  # of a title, or of a header that leaves the row names unnamed
    return not other_widths and width > 1 and top_width > 1


def _count_widths(lines: list[str], delimiter: str) -> Counter[int]:
    return Counter(map(len, _read_rows(lines, delimiter, strict=False)))


def _score_widths(widths: Counter[int]) -> float:
    """Returns the fraction of the rows that have the most frequent width above 1."""
    return max((count / widths.total() for width, count in widths.items() if width > 1), default=0)
