"""A table file gives the same rows however it was saved, or raises an error that names the cause."""

import gzip
import io
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from data.helpers import get_load_error, load_dataset
from tabular.helpers import decode_table

from bsdegen_fast import BSDEGen, ModelConfig, sample
from bsdegen_fast.data import DataSettings, memory, tables
from bsdegen_fast.data.loading import load_array
from bsdegen_fast.tabular.delimited import DelimitedText
from bsdegen_fast.tabular.errors import TableError
from bsdegen_fast.tabular.writing import WRITERS

HEADER = "price,count,day,city,sold\n"
CITIES = ("São Paulo", "Köln", "")
BODY = "".join(
    f"{1.25 * n},{n % 7 if n != 3 else ''},2024-01-{n % 19 + 1:02},{CITIES[n % 3]},{n % 2 == 0}\n" for n in range(30)
)
CLEAN_CSV = HEADER + BODY


def serialize_table(table, suffix):
    file = io.BytesIO()
    WRITERS[suffix](file, np.array_split(table.values.numpy(), 2), table.schema)
    return file.getvalue()


def assert_same_table(actual, expected):
    np.testing.assert_array_equal(actual.values, expected.values)
    assert actual.fingerprint() == expected.fingerprint()


def test_clean_csv_round_trips(write_table):
    table = load_dataset(write_table(CLEAN_CSV))
    assert [column.kind for column in table.schema] == ["number", "number", "date", "category", "category"]
    expected = [[2.5, 2, 1704240000, 2, 1, 0], [3.75, np.nan, 1704326400, 1, 0, 1]]
    np.testing.assert_array_equal(table.values[2:4], expected)
    assert table.description.endswith("30 rows of 5 columns, 2 of them categories")
    assert serialize_table(table, ".csv").decode() == CLEAN_CSV


def quote_cells(line):
    return ", ".join(f'"{cell}"' for cell in line.split(",")) + "\n"


VARIANTS = {
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "sep line": "sep=:\n" + CLEAN_CSV.replace(",", ":"),
    "BOM and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "mixed line ends": CLEAN_CSV.replace("True\n", "True\r\n").replace("Köln,False\n", "Köln,False\r"),
    "quotes and spaces": "".join(map(quote_cells, CLEAN_CSV.split("\n"))),
    "empty rows": CLEAN_CSV.replace("True\n", "True\n\n  \n") + ",,,,\n",
    "markers": CLEAN_CSV.replace("True", "TRUE", 4).replace("3.75,,", "3.75,NA,").replace(",,True", ",NULL,True"),
    "decomposed accents": CLEAN_CSV.replace("ö", "o\u0308", 3).replace("o P", "o\xa0P", 2),
    "title": "Sales in January, by day\n\n" + CLEAN_CSV,
    "padded title": "Sales,,,,\n,,,,\n" + CLEAN_CSV,
    "comments": "# exported, 2024\n" + CLEAN_CSV.replace("\n3.75", "\n# checked\n3.75") + "# end\n",
    "group names": "Sale,,Delivery,,Status\n" + CLEAN_CSV,
    "units": HEADER + "EUR,-,,,\n" + BODY,
    "totals": CLEAN_CSV + "Total,83,,,\n\nSource: the ledger\n",
    "unlabelled total": CLEAN_CSV + ",82,,,\n",
    "total in another language": CLEAN_CSV + "Итого,82,,,\n",
    "subtotals": CLEAN_CSV.replace("\n3.75", "\n2.5 Total,3,,,\n3.75") + "Grand Total,82,,,\n",
    "closing balance": CLEAN_CSV + "\nBalance,1234,,,\n",
    "psql rule": HEADER + "-----+-----+---+----+----\n" + BODY + "(30 rows)\n",
    "sqlcmd rule": HEADER + "-----,-----,---,----,----\n" + BODY,
    "MySQL nulls": CLEAN_CSV.replace(",,", ",\\N,"),
    "many blank lines": CLEAN_CSV + "\n" * 5000,
    "joined files": CLEAN_CSV.replace("\n3.75", f"\n{HEADER}3.75"),
    "trailing delimiter": HEADER + BODY.replace("\n", ",\n"),
    "row names": HEADER + "".join(f"row {index},{line}" for index, line in enumerate(BODY.splitlines(True))),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_text_variants_give_the_same_table(write_table, monkeypatch, text):
    expected = load_dataset(write_table(CLEAN_CSV))
    assert_same_table(load_dataset(write_table(text)), expected)
    monkeypatch.setattr(DelimitedText, "read_columns", lambda *_: None)
    assert_same_table(load_dataset(write_table(text)), expected)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_windows_encodings_give_the_same_table(write_table, encoding):
    assert_same_table(load_dataset(write_table(CLEAN_CSV, encoding)), load_dataset(write_table(CLEAN_CSV)))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "miasto Łódź Kraków Poznań"),
        ("cp1251", "город Москва Казань Омск"),
        ("cp1252", "Größe München Köln Düsseldorf"),
        ("cp1252", "état Besançon Orléans Sète"),
        ("cp1252", "beløb København Århus Næstved"),
        ("cp1253", "πόλη Αθήνα Πάτρα Βόλος"),
        ("cp1254", "şehir İstanbul Muğla Diyarbakır"),
        ("cp1255", "עיר ירושלים חיפה"),
        ("cp1256", "مدينة القاهرة الرياض"),
        ("cp932", "都市 東京 大阪 名古屋"),
    ],
)
def test_code_pages_give_the_same_letters(write_table, encoding, text):
    name, *levels = text.split()
    rows = "".join(f"{level};1,5\r\n" for level in levels)
    column = load_dataset(write_table(f"{name};x\r\n{rows * 9}", encoding)).schema[0]
    assert column.name == name
    assert set(column.levels) == set(levels)


def test_ambiguous_code_page_raises(write_table):
    text = "city;x\n" + "Tromsø;1\nOslo;2\n" * 9  # Tromsř in cp1250
    assert "may be cp1252 or cp1250" in get_load_error(write_table(text, "cp1252"))
    text = "město;x\r\n" + "Plzeň;1,5\r\nTřebíč;1,5\r\nDěčín;1,5\r\n" * 9
    assert "may be cp1250 or cp1251" in get_load_error(write_table(text, "cp1250"))


@pytest.mark.parametrize("name", ["table.xls", "table.ods"])
def test_other_workbooks_give_the_same_table(write_table, name):
    assert_same_table(load_dataset(Path(__file__).parents[1] / "fixtures" / name), load_dataset(write_table(CLEAN_CSV)))


def test_other_file_formats_give_the_same_table(write_table, tmp_path):
    expected = load_dataset(write_table(CLEAN_CSV))
    frame = pd.read_csv(io.StringIO(CLEAN_CSV), parse_dates=["day"])
    (tmp_path / "a.CSV.gz").write_bytes(gzip.compress(CLEAN_CSV.encode()))
    frame.to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        frame.describe()[:3].to_excel(workbook, sheet_name="summary")
        frame.to_excel(workbook, sheet_name="rows", index=False, startrow=2, startcol=1)
    for suffix in (".parquet", ".xlsx"):
        (tmp_path / f"written{suffix}").write_bytes(serialize_table(expected, suffix))
    (tmp_path / "misnamed.xls").write_bytes((tmp_path / "a.xlsx").read_bytes())
    for name in ("a.CSV.gz", "a.parquet", "a.xlsx", "misnamed.xls", "written.parquet", "written.xlsx"):
        assert_same_table(load_dataset(tmp_path / name), expected)
    assert_same_table(load_array(pd.read_csv(io.StringIO(CLEAN_CSV)), None, DataSettings()), expected)


def test_rows_that_start_with_a_hash_are_data(write_table):
    table = load_dataset(write_table("# a note\nrank,language\n" + "#N/A,C#\n#1,C\n" * 5))
    assert len(table.values) == 10
    assert [column.levels for column in table.schema] == [("#1", None), ("C", "C#")]


@pytest.mark.parametrize(
    ("text", "names", "row_count"),
    [
        ("1,a\n" + "2,a\n" * 9, ["column0", "column1"], 10),
        ("a,x\n" * 10, ["column0", "column1"], 10),
        ("0.5 1.5\n" * 10, ["column0", "column1"], 10),
        ("land,2019\n" + "a,7\n" * 9, ["land", "2019"], 9),
        ("land,18-24,1/22/20\n" + "a,7,8\n" * 9, ["land", "18-24", "1/22/20"], 9),
        ("400.5,402,410\n" + "0.1,0.2,0.3\n" * 9, ["400.5", "402", "410"], 9),
        ("# a, b\n" * 300 + "x;y\n" + "1;2\n" * 9, ["x", "y"], 9),
        ("0,1\n" + "0.5,1.5\n" * 9, ["0", "1"], 9),
        ("x,x,\n" + "1,2,3\n" * 9, ["x", "x_1", "column2"], 9),
        ("Exported,2024-01-01\nBy,Kim\n\nx,y\n" + "1,2\n" * 9, ["x", "y"], 9),
        ("full day\n" + "2024-01-01 10:00\n" * 9, ["full day"], 9),
        ("sex,age\nm,unknown\n" + "m,30\n" * 9, ["sex", "age"], 10),
        ("a,n,f\n" + "a,1,mean\n" * 9 + "a,2,sum\n", ["a", "n", "f"], 10),
        ("a,n\n" + "a,1\n" * 12 + "b,13\n", ["a", "n"], 13),
        pytest.param("a,b\n" + "x" * 200_000 + ",1\n" + "y,1\n" * 9, ["a", "b"], 10, id="long cell"),
        ("group,n\n" + "a,1\nTotal,2\n" * 5, ["group", "n"], 10),
    ],
)
def test_header_is_distinguished_from_data(write_table, text, names, row_count):
    table = load_dataset(write_table(text))
    assert [column.name for column in table.schema] == names
    assert len(table.values) == row_count


def test_quotes_may_be_doubled_or_escaped(write_table):
    for cell in ('"a ""b"", c"', r'"a \"b\", c"'):
        assert load_dataset(write_table("x,y\n" + f"{cell},1\n" * 5)).schema[0].levels == ('a "b", c',)


def test_na_is_level_only_among_codes(write_table):
    table = load_dataset(write_table("region,sex\n" + "NA,NA\nEU,female\nAPAC,male\n" * 5))
    assert [column.levels for column in table.schema] == [("APAC", "EU", "NA"), ("female", "male", None)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN_CSV.replace("\n3.75,", "\n"), "row 5 has 4 cells, and the others have 5"),
        (CLEAN_CSV.replace("\n3.75,", "\n3,75,"), "row 5 has 6 cells"),
        (CLEAN_CSV + "1,2\n", "row 32 has 2 cells"),
        (CLEAN_CSV.replace("\n3.75", "\nsee below\n3.75"), "row 5 has 1 cells"),
        (CLEAN_CSV.replace(",True\n", ',"True\n', 1), "unbalanced quote"),
        (HEADER + BODY * 40 + '1,2,2024-01-01,,"True\n' + BODY, "unbalanced quote"),
        (CLEAN_CSV.replace("\n3.75", "\ninf"), "column 'price': holds an infinity"),
        ("a,b\n" + "1,5,2,5\n" * 9, "row 2 has 4 cells, and no header"),
        (CLEAN_CSV + "\na,b,c,d,e\n" + BODY, "a second table, from the row 'a, b, c, d, e'"),
        ("a,b,c\n" + "x,y,z\n" * 9 + "x,y\n", "row 11 has 2 cells"),
        ("x\n" + "".join(f"{n}.5\n<0.5\n" for n in range(30)), "30 cells hold a bound such as '<0.5'"),
        ("PK\x03\x04" + "\0\x01\x02" * 99, "is not text"),
        ("a,b\n", "holds no rows"),
        (" \n\n", "is empty"),
        (",".join(map(str, range(50_000))), "may have 1,000"),
    ],
    ids=range(15),
)
def test_invalid_text_raises_with_cause(write_table, text, cause):
    assert cause in get_load_error(write_table(text))


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx"])
def test_corrupt_file_raises(write_table, name):
    assert f"{name}: cannot be read" in get_load_error(write_table(CLEAN_CSV, name=name))


def test_memory_check_uses_decompressed_size(tmp_path, monkeypatch):
    requested_byte_counts = []
    monkeypatch.setattr(tables, "require_memory", lambda byte_count, source: requested_byte_counts.append(byte_count))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress((HEADER + BODY * 100).encode()))
    load_dataset(tmp_path / "a.csv.gz")
    assert max(requested_byte_counts) > 100 * len(BODY)


def test_memory_check_uses_expanded_size_of_repeated_text(tmp_path, monkeypatch):
    text = "x" * 10_000
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        workbook.add_worksheet().write_column(0, 0, [text] * 500)
    pq.write_table(pa.table({"a": [text] * 500}), tmp_path / "a.parquet")
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 10**6)
    for name in ("a.xlsx", "a.parquet"):
        assert "of memory" in get_load_error(tmp_path / name)


def test_blank_lines_are_not_expanded_to_cells():
    assert DelimitedText(CLEAN_CSV.encode() + b"\n" * 5000).read_columns(1, 5) is None


def test_text_too_long_for_worksheet_raises():
    table = load_array(pd.DataFrame({"a": ["x" * 40_000] * 5}), None, DataSettings())
    with pytest.raises(TableError, match="32,767 characters"):
        serialize_table(table, ".xlsx")


def test_written_text_stays_text():
    texts = ["=1+1", "@x", "-A1", "-", "007", "https://example.org"]
    table = load_array(pd.DataFrame({"=a": texts * 5, "n": "-$5"}), None, DataSettings())
    lines = serialize_table(table, ".csv").decode().split()
    assert [line.split(",")[0] for line in lines[:7]] == ["'=a", "'=1+1", "'@x", "'-A1", *texts[3:]]
    assert lines[1].endswith(",$-5")
    assert pd.read_parquet(io.BytesIO(serialize_table(table, ".parquet")))["=a"].tolist() == texts * 5
    cells = openpyxl.load_workbook(io.BytesIO(serialize_table(table, ".xlsx"))).active["A"]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in ["=a", *texts * 5]]


def test_every_kind_of_column_is_written_in_each_format(tmp_path):
    dates = pd.Series(pd.to_datetime(["2020-03-29 01:30", None, "1850-01-02 00:00"] * 5))
    frame = pd.DataFrame(
        {
            "date": dates,
            "zoned": dates.dt.tz_localize("UTC"),
            "wait": pd.to_timedelta(["1h", "30h", None] * 5),
            "single": np.float32([0.5, np.nan, 2.25] * 5),
            "size": pd.Categorical(["large", "small", None] * 5),
            "clock": ["09:30", None, "23:59"] * 5,
            "compact": pd.array([20240101 + index for index in range(14)] + [None]),
        }
    )
    table = load_array(frame, None, DataSettings())
    for suffix in WRITERS:
        (tmp_path / f"a{suffix}").write_bytes(serialize_table(table, suffix))
        assert_same_table(load_dataset(tmp_path / f"a{suffix}"), table)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "a.parquet"), decode_table(table))


def test_sample_writes_the_same_rows_in_each_format(tmp_path):
    model = BSDEGen(ModelConfig(shape=(3,), d_x=2, d_w=2, time_steps=2, z_widths=(8,))).eval()
    for suffix in WRITERS:
        sample.export_samples(model, 7, tmp_path / f"a{suffix}")
    expected = pd.read_parquet(tmp_path / "a.parquet")
    assert expected.shape == (7, 3)
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "a.csv").astype("float32"), expected)
    np.testing.assert_array_equal(pd.read_excel(tmp_path / "a.xlsx", engine="openpyxl").astype("float32"), expected)
    with pytest.raises(ValueError, match="at most 1,048,575 rows"):
        sample.export_samples(model, 1 << 20, tmp_path / "b.xlsx")


def test_first_record_with_unknown_number_is_not_header(write_table):
    records = "".join(f"{['flu', 'asthma'][index % 2]},{index % 9},{index}.5\n" for index in range(20))
    table = load_dataset(write_table("asthma,unknown,3.5\n" + records))
    assert [column.name for column in table.schema] == ["column0", "column1", "column2"]
    assert len(table.values) == 21


@pytest.mark.parametrize(
    "text",
    ["{0}{0}Average,2\n", "{0}{0}Total,40\nMean,2\n", "{0}Subtotal,20\n{0}Subtotal,20\nTotal,40\n"],
    ids=["average", "total and mean", "subtotals"],
)
def test_aggregate_rows_are_skipped(write_table, text):
    group = "a,1\nb,3\n" * 5
    table = load_dataset(write_table("kind,amount\n" + text.format(group)))
    assert table.values[:, 1].tolist() == [1, 3] * 10
