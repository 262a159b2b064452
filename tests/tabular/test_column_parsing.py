"""Each column gets its kind and values from all of its cells, in any usual spelling and any row order."""

import datetime
import decimal
import io

import dateutil.tz
import numpy as np
import pandas as pd
import pytest
from data.helpers import get_load_error, load_dataset
from tabular.helpers import decode_table, encode_columns, round_trip_columns

from bsdegen_fast.data import DataError, DataSettings, load_data
from bsdegen_fast.data.loading import load_array
from bsdegen_fast.tabular.decoding import to_frame


@pytest.mark.parametrize(
    ("texts", "expected", "unit"),
    [
        (["1,234.5", "-7", "1e3", "12,34,567"], [1234.5, -7, 1000, 1234567], ""),
        (["1.234,5", "0,25", "3"], [1234.5, 0.25, 3], ""),
        (["1\xa0234,5", "2'000", "−3", "4-", "１２"], [1234.5, 2000, -3, -4, 12], ""),
        (["1,234,567", "1,234"], [1234567, 1234], ""),
        (["$1,234", "($5)", "-$6", "$(7)", "$-"], [1234, -5, -6, -7, np.nan], "$#"),
        (["12,50 €", "3 €"], [12.5, 3], "# €"),
        (["12.5%", "-3%", "0"], [12.5, -3, 0], "#%"),
        (["2 years", "1 year", "3 years"], [2, 1, 3], "# years"),
        (["59 kg", "60kg", "61 kg", "62 kg", "500 g"], [59, 60, 61, 62, np.nan], "# kg"),
        (["1", "?", "#DIV/0!", ".", " 2.5 "], [1, np.nan, np.nan, np.nan, 2.5], ""),
        (["2.5", "2.50", "3.75"], [2.5, 2.5, 3.75], ""),
    ],
)
def test_number_spellings_are_parsed(texts, expected, unit):
    table = encode_columns({"x": texts + texts[:1] * 4})
    np.testing.assert_array_equal(table.values[:-4, 0], expected)
    assert table.schema[0].kind == "number"
    assert table.schema[0].unit == unit


@pytest.mark.parametrize(
    "texts",
    [
        ["02134", "90210"],
        ["3.1", "3.10", "3.9"],
        ["1", "2", "4+"],
        ["1st", "2nd", "3rd"],
        ["0-4", "10-12"],
        ["2009-10", "2010-11"],
        ["Jan 15"],
    ],
    ids=str,
)
def test_codes_stay_text(texts):
    assert encode_columns({"x": texts * 5}).schema[0].levels == tuple(sorted(texts))


def test_invalid_text_among_numbers_becomes_empty_and_is_counted():
    table = encode_columns({"x": [f"{index}.5" for index in range(50)] + ["unknown"] * 20})
    assert table.values[:, 0].isnan().sum() == 20
    assert "became empty in: x (20)" in table.description


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%d-%b-%y",
        "%d%b%Y",
        "%b %d, %Y",
        "%A, %d %B %Y",
        "%Y-%m-%dT%H:%M:%S.%f",
        "%d/%m/%y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%Y%m%d %H:%M:%S",
    ],
)
def test_date_spellings_are_parsed(date_format):
    rng = np.random.default_rng(0)
    unit = "s" if "%S" in date_format else "D"
    expected = pd.Series(np.datetime64("1955-01-01") + rng.integers(2 * 10**9, size=60).astype("m8[s]")).dt.floor(unit)
    assert round_trip_columns({"x": expected.dt.strftime(date_format)})["x"].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["2024-01-05", "2024-02-01 13:45", "3rd Sept 2024"], ["2024-01-05 00:00:00", "2024-02-01 13:45:00"]),
        (["01.02.2024", "03.04.2024"], ["2024-02-01 00:00:00"]),
        (["15/01/24", "16/01/24"], ["2024-01-15 00:00:00"]),
        (["2024-02", "Mar 2024", "2024Q2"], ["2024-02-01 00:00:00", "2024-03-01 00:00:00", "2024-04-01 00:00:00"]),
        (["2024-01-05T10:00:00Z"], ["2024-01-05 10:00:00+00:00"]),
        (["2024-01-05 10:00:00-05:30"], ["2024-01-05 10:00:00-05:30"]),
        (
            ["2024-01-05 10:00+0100", "2024-07-05 10:00 CEST"],
            ["2024-01-05 09:00:00+00:00", "2024-07-05 08:00:00+00:00"],
        ),
        (["Tue Mar  5 10:00:00 UTC 2024", "2024-03-05 10:00:00 +0000 UTC"], ["2024-03-05 10:00:00+00:00"] * 2),
        (["2024年3月5日", "2024-03-05 00:00 AEST", "Q2 2024"], ["2024-03-05 00:00:00"] * 2 + ["2024-04-01 00:00:00"]),
        (["9:05 PM", "12:10 am", "45:30"], ["21:05", "00:10", "45:30"]),
        (["1 days 02:00:00", "0:00:01.5"], ["1 days 02:00:00", "0 days 00:00:01.500000"]),
    ],
)
def test_times_and_zones_are_parsed(texts, expected):
    assert list(map(str, round_trip_columns({"x": texts})["x"]))[: len(expected)] == expected


@pytest.mark.parametrize("known_zone", ["Z", " UTC", "+01:00", " CET"])
@pytest.mark.parametrize("unknown_zone", [" AEST", " (IST)", " Australia/Sydney"])
def test_unknown_time_zone_among_known_ones_raises(known_zone, unknown_zone):
    texts = [f"2024-03-05 10:00{known_zone}", f"2024-03-06 10:00{unknown_zone}"]
    with pytest.raises(ValueError, match="unknown time zone, such as '2024-03-06"):
        round_trip_columns({"x": texts})


@pytest.mark.parametrize(
    ("texts", "flags", "column_type", "expected"),
    [
        (["03/05/24", "04/05/24"], "date:dmy or --column-types x date:mdy", "date:mdy", "2024-03-05 00:00:00"),
        (["03/05/24", "04/05/24"], "date:dmy or", "date:%d/%m/%y", "2024-05-03 00:00:00"),
        (["24-01-15", "24-01-16"], "date:dmy or --column-types x date:ymd", "date:ymd", "2024-01-15 00:00:00"),
        (["1,234", "5,678"], "number:. or --column-types x number:,", "number:,", "1.234"),
    ],
)
def test_ambiguous_format_raises_with_resolving_flag(texts, flags, column_type, expected):
    with pytest.raises(DataError, match=f"column 'x': .* pass --column-types x {flags}"):
        encode_columns({"x": texts})
    assert str(round_trip_columns({"x": texts}, column_types=("x", column_type))["x"][0]) == expected


def test_ambiguous_format_is_resolved_by_other_columns(write_table):
    frame = round_trip_columns({"a": ["03/05/2024"], "b": ["25/05/2024"], "c": ["1.234"], "d": ["0,5"]})
    assert frame.iloc[0].tolist() == [pd.Timestamp("2024-05-03"), pd.Timestamp("2024-05-25"), 1234, 0.5]
    assert load_dataset(write_table('a,b\n"1,234",1.234\n')).values.tolist() == [[1234, 1.234]]


@pytest.mark.parametrize(
    ("common", "rare", "kind"),
    [
        ("90210", "02134", "category"),
        ("2024-01-05", "2024-02-01 13:45", "date"),
        ("1", "K", "category"),
        ("1", "2.5", "number"),
        ("", "7", "number"),
        ("1.234", "1,5", "number"),
    ],
)
def test_column_type_is_independent_of_row_order(write_table, common, rare, kind):
    lines = [f"{rare};a\n"] * 5 + [f"{common};a\n"] * 5000
    first = load_dataset(write_table("x;y\n" + "".join(lines)))
    last = load_dataset(write_table("x;y\n" + "".join(reversed(lines))))
    assert first.schema == last.schema
    assert first.schema[0].kind == kind
    np.testing.assert_array_equal(first.values.flip(0), last.values)


def test_compact_and_monthly_dates_decode_to_valid_dates():
    days = pd.date_range("2019-01-20", periods=40)
    table = encode_columns({"day": days.strftime("%Y%m%d").astype(int), "month": ["2019-01", "2019-03"] * 20})
    between = table.values[:2].mean(0, keepdim=True).numpy() + 12 * 86_400
    assert to_frame(between, table.schema).iloc[0].tolist() == [20190201, pd.Timestamp("2019-02-01")]


def build_typed_frame():
    dates = pd.Series(pd.to_datetime(["2020-03-29 01:30:00.25", None, "1950-01-01 00:00:00.00"] * 5))
    return pd.DataFrame(
        {
            "small": np.int8([1, -2, 3] * 5),
            "gaps": pd.array([1, None, 3] * 5, "Int64"),
            "single": np.float32([0.1, np.nan, 1e20] * 5),
            "flag": [True, False, True] * 5,
            "maybe": pd.array([True, None, False] * 5, "boolean"),
            "size": pd.Categorical(["small", "large", None] * 5, ["small", "large"], ordered=True),
            "text": ["a", None, "NA"] * 5,
            "when": dates,
            "zoned": dates.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
            "clock": ["09:30", None, "23:59"] * 5,
            "wait": dates - dates[0],
        }
    )


def test_frame_keeps_its_dtypes():
    pd.testing.assert_frame_equal(round_trip_columns(build_typed_frame()), build_typed_frame())


def test_arrow_backed_frame_gives_the_same_rows():
    frame = build_typed_frame()
    arrow_frame = pd.read_parquet(io.BytesIO(frame.to_parquet()), dtype_backend="pyarrow")
    assert encode_columns(arrow_frame).fingerprint() == encode_columns(frame).fingerprint()
    assert round_trip_columns(arrow_frame)["zoned"].equals(frame["zoned"])


@pytest.mark.parametrize("zone", [dateutil.tz.tzutc(), dateutil.tz.gettz("Asia/Tokyo"), dateutil.tz.tzoffset("x", 60)])
def test_dateutil_time_zone_round_trips(zone):
    dates = pd.date_range("2024-01-02", periods=3, tz=zone)
    assert list(map(str, round_trip_columns({"x": dates})["x"])) == list(map(str, dates))


def test_python_objects_and_an_index_of_dates_are_columns():
    columns = {"price": decimal.Decimal("1.5"), "day": datetime.date(2024, 1, 2), "clock": datetime.time(9, 30)}
    frame = round_trip_columns(pd.DataFrame(columns, index=pd.date_range("2020-01-02", periods=2)))
    assert frame.iloc[1].tolist() == [pd.Timestamp("2020-01-03"), 1.5, pd.Timestamp("2024-01-02"), "09:30:00"]
    with pytest.raises(DataError, match="column 'z': holds complex"):
        encode_columns({"z": [1j, 2j]})
    assert len(encode_columns({"z": [[1], [2]], "x": 1}, drop_columns="z").schema) == 1


def test_overrides_replace_inferred_types():
    rows = np.arange(270)
    columns = {
        "size": 10**8 + 7919 * rows,
        "store_id": 3 * (rows % 45),
        "grade": rows % 3,
        "zip": "02134",
        "x": rows % 7,
    }
    assert [column.name for column in encode_columns(columns).schema] == ["grade", "zip", "x"]
    types = {"grade": "category", "zip": "number"}
    table = encode_columns(columns, keep_columns=["size", "store_id"], drop_columns="x", column_types=types)
    assert [column.kind for column in table.schema] == ["number", "category", "category", "number"]
    assert decode_table(table).iloc[1].tolist() == [10**8 + 7919, 3, 1, 2134]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"drop_columns": ("X",)}, "has no column 'X'; its columns are x"),
        ({"drop_columns": ("x",)}, "all are dropped"),
        ({"drop_columns": ("x",), "label_column": "x"}, "another flag needs that column"),
        ({"column_types": ("x",)}, "'x' has no type"),
        ({"column_types": ("x", "float")}, "must be one of"),
        ({"column_types": ("x", "date")}, "holds 'a', which is not a date"),
    ],
)
def test_invalid_overrides_raise(flags, cause):
    with pytest.raises(DataError, match=cause):
        encode_columns({"x": ["a"] * 5}, **flags)


def test_inapplicable_overrides_raise():
    assert "need a table" in get_load_error("sample", drop_columns=("x",))
    with pytest.raises(DataError, match="one of the model's columns"):
        load_array(encode_columns({"x": [1, 2]}), None, DataSettings(drop_columns=("x",)))


def test_second_table_uses_codes_and_formats_of_schema(write_table):
    columns = {"kind": ["a", "b"] * 5, "day": "25/05/2024", "at": "2024-01-01T12:00+02:00", "mass": "1,5 kg"}
    file = write_table("mass;at;day;kind;x\n1,250 kg;1970-01-01T00:00Z;02/01/1970;b;1\n2;;1970-01-03;new;1\n")
    table = load_data(DataSettings(str(file)), like=encode_columns(columns).schema)
    np.testing.assert_array_equal(table.values, [[1, 86_400, 7200, 1.25], [2, 172_800, np.nan, 2]])


@pytest.mark.parametrize(("template", "other_text"), [("{}K", "900"), ("{}%", "0.12"), ("{} ms", "7 m")])
def test_number_in_another_scale_becomes_empty_and_is_counted(template, other_text):
    table = encode_columns({"x": [other_text, *map(template.format, range(10))]})
    np.testing.assert_array_equal(table.values[:, 0], [np.nan, *range(10)])
    assert "became empty in: x (1)" in table.description


def test_mixed_day_and_month_order_raises():
    days = pd.date_range("2024-01-01", periods=360)
    texts = [*days.strftime("%d/%m/%Y"), *days[:20].strftime("%m/%d/%Y")]
    with pytest.raises(DataError, match="mixes day-first dates such as '13/01/2024' with month-first"):
        encode_columns({"x": texts})
    assert round_trip_columns({"x": texts}, column_types=("x", "date:dmy"))["x"].isna().sum() == 8


def test_two_fields_are_minutes_and_seconds_beside_shorter_hours():
    table = encode_columns({"x": ["9:05", "59:30", "1:02:03"]})
    assert decode_table(table)["x"].tolist() == ["00:09:05", "00:59:30", "01:02:03"]
    assert encode_columns({"x": ["9:05"]}, like=table.schema).values.item() == 545


@pytest.mark.parametrize("dtype", ["int64", "Int64", "uint64"])
def test_largest_integer_does_not_overflow(dtype):
    maximum = np.iinfo(dtype.lower()).max
    actual = round_trip_columns({"x": pd.Series(np.array([maximum, 1, 2] * 5, dtype.lower()), dtype=dtype)})["x"]
    assert actual.tolist()[:3] == pytest.approx([maximum, 1, 2], rel=2**-52)


def test_point_before_three_digits_is_ambiguous_between_semicolons(write_table):
    with pytest.raises(ValueError, match="decimal mark or a thousands separator"):
        load_dataset(write_table("a;b\n2.101;7\n"))
    assert load_dataset(write_table("a;b\n2.101;0,5\n")).values.tolist() == [[2101, 0.5]]
    assert load_dataset(write_table("a;b\n2.101;0.5\n")).values.tolist() == [[2.101, 0.5]]
