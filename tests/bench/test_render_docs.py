"""bench/render_docs.py and its number formats."""

import pytest
from render_docs import PAGE_PATH, render_page
from report.markdown import format_number


def test_benchmark_page_matches_results():
    assert PAGE_PATH.read_text(encoding="utf-8") == render_page(), "run python bench/render_docs.py"


@pytest.mark.parametrize(
    ("value", "expected"), [(0.0000123456, "0.0000123"), (1.0, "1.00"), (9.996, "10.0"), (12345.6, "12,300")]
)
def test_format_number_keeps_three_significant_digits(value, expected):
    assert format_number(value) == expected
