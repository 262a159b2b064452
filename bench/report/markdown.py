"""Formats numbers and Markdown tables."""

from collections.abc import Iterable, Sequence


def format_number(value: float, digits: int = 3) -> str:
    """Rounds `value` to `digits` significant digits, and writes it without an exponent."""
    scientific = f"{value:.{digits - 1}e}"
    exponent = int(scientific.partition("e")[2])
    decimal_places = max(digits - 1 - exponent, 0)
    return f"{float(scientific):,.{decimal_places}f}"


def format_duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{format_number(seconds)} s"
    return f"{format_number(1e3 * seconds)} ms"


def format_megabytes(byte_count: float) -> str:
    return f"{byte_count / 1e6:,.0f}" if byte_count >= 1e6 else "<1"


def format_error(relative_error: float) -> str:
    return f"{relative_error:.0e}"


def format_speedup(baseline_seconds: float, seconds: float) -> str:
    return f"{format_number(baseline_seconds / seconds, digits=2)}×"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Returns a Markdown table. The first `text_columns` columns are left-aligned, and the rest right-aligned."""
    alignments = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, f"|{'|'.join(alignments)}|")
    return "\n".join(lines)
