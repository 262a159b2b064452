"""The adaptive test and witness on data frames with categories, dates, missing cells and sentinels."""

import datetime
import math
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

from bsdegen_fast import mmd_test, mmd_witness

ROW_COUNT = 400


def draw_frame(seed, row_count=ROW_COUNT):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": pd.array(generator.integers(18, 80, row_count), dtype="Int64"),
            "income": generator.lognormal(10, 0.5, row_count),
            "price": generator.choice([4.99, 9.99, 19.99], row_count),
            "plan": pd.Categorical(generator.choice([3, 1, 2], row_count)),
            "city": [f"city {index}" for index in generator.integers(60, size=row_count)],
            "is_member": generator.random(row_count) < 0.5,
            "joined": pd.Timestamp("2024-01-01", tz="Europe/Paris")
            + pd.to_timedelta(generator.integers(365, size=row_count), "D"),
            "wait": pd.to_timedelta(generator.exponential(60, row_count).round(), "s"),
            "email": [f"{index}@example.org" for index in generator.integers(10**9, size=row_count)],
        }
    )
    for name in ("age", "income", "plan", "city", "joined"):
        frame[name] = frame[name].mask(generator.random(row_count) < 0.03)
    return frame


def replace_first(cells, count, value):
    return cells.mask(np.arange(len(cells)) < count, value)


CHANGES = {
    "tripled": ("income", lambda cells: 3 * cells),
    "tripled beside a word": ("income", lambda cells: replace_first((3 * cells).astype(object), 1, "?")),
    "tripled as text": ("income", lambda cells: (3 * cells).astype(str)),
    "tripled as categories": ("income", lambda cells: (3 * cells).astype("category")),
    "words among numbers": ("income", lambda cells: replace_first(cells.astype(object), 60, "?")),
    "more missing numbers": ("income", lambda cells: replace_first(cells, 60, np.nan)),
    "infinities": ("income", lambda cells: replace_first(cells, 30, np.inf)),
    "sentinel": ("age", lambda cells: replace_first(cells, 30, -999)),
    "category shares": ("plan", lambda cells: replace_first(cells, 160, 2)),
    "new level": ("city", lambda cells: replace_first(cells, 50, "new town")),
    "missing text": ("city", lambda cells: replace_first(cells, 70, None)),
    "new rare levels": ("city", lambda cells: replace_first(cells, 60, cells.index.astype(str).to_series())),
    "boolean": ("is_member", lambda cells: replace_first(cells, 160, True)),
    "later dates": ("joined", lambda cells: cells + pd.Timedelta(days=60)),
    "missing dates": ("joined", lambda cells: replace_first(cells, 60, pd.NaT)),
    "durations": ("wait", lambda cells: 2 * cells),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_in_any_column_type_is_detected_and_named(change):
    name, apply_change = CHANGES[change]
    x = draw_frame(0)
    y = draw_frame(1)
    y[name] = apply_change(y[name])
    result = mmd_test(x, y)
    assert result.p_value <= 0.01
    assert result.top_features(1) == [name]
    assert len(result.feature_scores) == x.shape[1]


@pytest.mark.parametrize(
    ("change", "count"),
    [("sentinel", 30), ("infinities", 30), ("new level", 50), ("more missing numbers", 60), ("missing dates", 60)],
)
def test_witness_ranks_changed_rows_first(change, count):
    name, apply_change = CHANGES[change]
    x = draw_frame(0)
    y = draw_frame(1)
    y[name] = apply_change(y[name])
    assert (mmd_witness(x, y, y).argsort()[:count] < count).sum() > 0.7 * count


def test_level_holds_for_frames_sorted_by_category():
    trial_count = 100
    frame = draw_frame(0, 80 * trial_count).drop(columns="joined")
    p_values = []
    for start in range(0, len(frame), 80):
        x = frame[start : start + 30].sort_values("city")
        y = frame[start + 30 : start + 80].sort_values("city")
        p_values.append(mmd_test(x, y, permutations=19).p_value)
    for level in (0.1, 0.5):
        assert abs(np.mean(np.array(p_values) <= level) - level) < 3 * math.sqrt(level * (1 - level) / trial_count)


STORAGE_CHANGES = {
    "float32": lambda frame: frame.astype({"price": "float32", "income": "float32"}),
    "widened float32": lambda frame: frame.astype({"price": "float32"}).astype({"price": "float64"}),
    "float16": lambda frame: frame.astype({"price": "float16"}),
    "decimals": lambda frame: frame.assign(price=[Decimal(str(price)) for price in frame["price"]]),
    "float32 categories": lambda frame: frame.astype({"price": "float32"}).astype({"price": "category"}),
    "numbers as text": lambda frame: frame.astype({"age": str, "price": str}),
    "periods": lambda frame: frame.assign(joined=frame["joined"].dt.tz_convert(None).dt.to_period("s")),
    "objects": lambda frame: frame.astype(object),
    "categories": lambda frame: frame.astype({"city": "category"}),
    "plain integers": lambda frame: frame.astype({"plan": "Int64", "age": "float64"}),
    "another zone": lambda frame: frame.assign(joined=frame["joined"].dt.tz_convert("Asia/Tokyo")),
    "naive UTC": lambda frame: frame.assign(joined=frame["joined"].dt.tz_convert(None).dt.as_unit("ns")),
    "ISO text": lambda frame: frame.assign(joined=frame["joined"].dt.strftime("%Y-%m-%dT%H:%M:%S%z")),
    "Arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "column order": lambda frame: frame[frame.columns[::-1]],
}


@pytest.mark.parametrize("change", STORAGE_CHANGES)
def test_storage_type_change_is_not_detected(change):
    frame = draw_frame(0, 100)
    converted = STORAGE_CHANGES[change](frame)
    assert mmd_test(frame, converted, permutations=99).p_value > 0.9
    assert mmd_witness(converted, frame, frame).abs().max() < 1e-6


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_float32_rounding_of_large_integers_is_not_detected(convert):
    rows = (np.arange(100)[:, None] % 3 + 1) * 123456789
    assert mmd_test(convert(rows.astype(np.float32)), convert(rows), permutations=99).p_value > 0.9


def test_sentinel_date_is_detected_against_nanoseconds():
    dates = np.arange(19_000, 19_200).astype("datetime64[D]")
    sentinels = np.where(np.arange(200) % 8 == 0, np.datetime64("9999-12-31"), dates)
    assert mmd_test(dates.astype("datetime64[ns]"), sentinels, permutations=99).p_value == 0.01


@pytest.mark.parametrize("cell", [None, "?"])
def test_witness_at_point_is_independent_of_other_points(cell):
    x = draw_frame(0, 100)
    y = draw_frame(1, 100)
    points = y.assign(price=replace_first(y["price"].astype(object), 1, cell))
    torch.testing.assert_close(mmd_witness(x, y, points)[1:], mmd_witness(x, y, y)[1:])


def test_integer_change_below_float32_precision_is_detected():
    x = np.full(50, 2**30)
    assert mmd_test(x, x + 1, permutations=99).p_value == 0.01


@pytest.mark.parametrize(
    "convert",
    [
        lambda numbers: pd.Series([datetime.date(2024, 1, number + 1) for number in numbers]),
        lambda numbers: pd.Series([datetime.time(number) for number in numbers]),
        lambda numbers: numbers.astype("datetime64[D]"),
        lambda numbers: numbers.astype(str),
    ],
)
def test_single_column_of_any_type_is_accepted(convert):
    numbers = np.arange(100) % 10
    assert mmd_test(convert(numbers), convert(numbers + 5), permutations=99).p_value == 0.01


def test_invalid_frames_raise():
    frame = draw_frame(0, 10)
    with pytest.raises(TypeError, match="column 'city' must hold numbers, dates or text, not list"):
        mmd_test(frame, frame.assign(city=[[1]] * 10))
    with pytest.raises(ValueError, match="y is empty"):
        mmd_test(frame, frame[:0])
    with pytest.raises(ValueError, match="but points has"):
        mmd_witness(frame, frame, frame.drop(columns="age"))
