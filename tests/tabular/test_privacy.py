"""A schema holds no rare level and no text that identifies people."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tabular.helpers import encode_columns
from training.helpers import QUIET, build_flags, make_tiny_settings, read_losses

from bsdegen_fast import load
from bsdegen_fast.tabular.schema import MAX_LEVELS, MIN_GROUP_SIZE
from bsdegen_fast.train import main
from bsdegen_fast.training import RunError, train


@pytest.mark.parametrize("dtype", ["str", "object", "category", "int64"])
@pytest.mark.parametrize("seed", range(6))
def test_levels_and_classes_have_minimum_group_size(dtype, seed):
    rng = np.random.default_rng(seed)
    values = pd.Series(rng.geometric(0.2 + 0.1 * seed, size=60))
    cells = values if dtype == "int64" else ("level " + values.astype("str")).astype(dtype)
    table = encode_columns({"x": cells}, label_column="x")
    assert table.labels.bincount(minlength=len(table.class_names)).min() >= MIN_GROUP_SIZE
    counts = cells.astype("str").value_counts()
    assert set(table.class_names) - {"(other)"} == set(counts.index[counts >= MIN_GROUP_SIZE])
    assert encode_columns({"x": cells}, like=table.schema, label_column="x").fingerprint() == table.fingerprint()


def test_small_pool_merges_with_empty_cells_or_most_frequent_level():
    table = encode_columns({"x": ["a"] * 5 + ["b"] * 6 + ["rare"], "y": ["a"] * 10 + [None, "rare"]})
    assert [column.levels for column in table.schema] == [("a", "b"), ("a", None)]
    assert table.values[-1].tolist() == [1, 1]
    assert "commonest level in: x, y" in table.description


def test_rare_spelling_joins_its_own_level():
    table = encode_columns({"x": ["Female"] * 9 + ["Male"] * 5 + ["MALE"]})
    assert table.values[-1].tolist() == [1]


def test_new_level_in_held_out_data_is_not_merged():
    schema = encode_columns({"x": ["a"] * 9 + ["rare"]}).schema
    assert encode_columns({"x": ["a"] + ["new"] * MIN_GROUP_SIZE}, like=schema).values[:, 0].tolist() == [
        0,
        1,
        1,
        1,
        1,
        1,
    ]


def test_few_empty_labels_do_not_form_class():
    table = encode_columns({"x": ["a"] * 5 + ["b"] * 6 + [None], "y": 1}, label_column="x")
    assert table.class_names == ("a", "b")
    assert table.labels.bincount().tolist() == [5, 7]


def test_levels_beyond_the_limit_are_pooled():
    levels = encode_columns({"x": [f"x{index}" for index in range(MAX_LEVELS + 9)] * MIN_GROUP_SIZE}).schema[0].levels
    assert len(levels) == MAX_LEVELS
    assert levels[-1] == "(other)"


PERSONAL_TEMPLATES = [
    "p{}@example.org",
    "Pat <p{}@example.org>",
    "+49 30 12345{}",
    "(212) 555-01{}",
    "555-01{}",
    "07700 9001{}",
    "06 12 34 56 {}",
    "21255501{}",
    "4111 1111 1111 11{}",
    "41111111111111{}",
    "**** 12{}",
    "078-05-11{}",
    "DE89 3704 0044 0532 0130 {}",
    "ACC0012345{}",
    "192.0.2.{}",
    "{} Elm Street, Springfield",
    "Lindenstraße {}",
    "{} rue de la Paix",
    "PO Box {}",
    "Dr. Vexley {}",
    "@pat{}",
    "123e4567-e89b-12d3-a456-4266141740{}",
    "p100@x{}00.org",
    "21255{}100 / 2125550200",
    "212\u2011555\u201101{}",
    "p{}\uff20example.org",
    "06\u202f12\u202f34\u202f56\u202f{}",
    "Transfer to John Vexley {}",
]


@pytest.mark.parametrize("template", PERSONAL_TEMPLATES)
def test_personal_text_is_left_out_under_any_heading(template):
    table = encode_columns({"x": [template.format(11 + index % 4) for index in range(40)], "y": 1})
    assert [column.name for column in table.schema] == ["y"]
    assert table.description.endswith(": x")


def test_names_are_left_out():
    columns = {"x": ["Mary Vexley", "Tom Ott", "Ife Obi"] * 5, "last_name": ["Vexley", "Ott", "Obi"] * 5, "y": 1}
    assert encode_columns(columns).description.endswith("left out, as text that identifies people: x, last_name")


def test_lowercase_names_short_phone_numbers_and_addresses_as_headings_are_left_out():
    columns = {"x": ["mary vexley", "tom ott"] * 5, "phone": [20123411, 30112233] * 5, "p@example.org": 2, "y": 1}
    assert [column.name for column in encode_columns(columns).schema] == ["y"]
    assert len(encode_columns(columns, keep_columns=("x", "phone", "p@example.org")).schema) == 4


def test_repeated_passwords_are_left_out():
    table = encode_columns({"Password": ["swordfish", "letmein"] * 5, "y": 1})
    assert [column.name for column in table.schema] == ["y"]


def test_ordinary_categories_are_kept():
    columns = {
        "band": ["500-1000", "1000-2499", "10000-19999"],
        "town": ["New York", "George Town", "St. Louis"],
        "car": ["4 wheel drive", "2 wheel drive", "Boeing 737-800"],
        "title": ["Mr", "Mrs", "Dr"],
        "release": ["1.2.3", "1.2.4", "10.0.19045"],
        "season": ["2019-2020", "2020-2021", "2021-2022"],
        "income": ["$100,000 - $150,000", "Under $10,000", "100 000 - 150 000"],
    }
    table = encode_columns({name: levels * 5 for name, levels in columns.items()})
    assert {column.name: column.levels for column in table.schema} == {
        name: tuple(sorted(levels)) for name, levels in columns.items()
    }


def test_personal_level_among_ordinary_ones_is_pooled_unless_its_column_is_kept():
    columns = {"x": ["gift", "none", "express", "ask p@example.org"] * 5 + ["a rare note"]}
    assert encode_columns(columns, column_types=("x", "category")).schema[0].levels == (
        "express",
        "gift",
        "none",
        "(other)",
    )
    assert encode_columns(columns, keep_columns="x").schema[0].levels == (
        "ask p@example.org",
        "express",
        "gift",
        "none",
    )


def test_columns_that_identify_rows_are_left_out():
    rows = np.arange(300)
    identifying = {
        "row": rows[::-1] + 1,
        "customer_id": 7919 * (rows % 40),
        "who": [f"person {n}" for n in rows],
        "remark": [f"call {n}" if n < 9 else None for n in rows],
        "userid": 31 * (rows % 60),
        "contact": np.where(rows < 99, 0, 2125550111 + rows % 4),
        "ref": 4 * 10**15 + 7919 * (rows % 60),
    }
    kept = {
        "note": [f"call {n}" if n < 9 else "none" for n in rows],
        "year": 1700 + rows,
        "phone_calls": rows % 40,
        "income": rows**2,
        "revenue": 10**8 + 7919 * rows,
        "town": [f"town {n % 40}" for n in rows],
    }
    table = encode_columns(identifying | kept)
    assert [column.name for column in table.schema] == list(kept)
    assert "left out, as IDs or free text: row, customer_id, who, remark, userid, contact, ref" in table.description
    assert table.schema[0].levels == ("none", "(other)")


@pytest.fixture
def no_previews(monkeypatch):
    monkeypatch.setattr("bsdegen_fast.training.progress.render_preview", lambda *_: b"")


@pytest.mark.usefixtures("no_previews")
def test_model_file_holds_no_dropped_column_and_no_rare_class(tmp_path):
    frame = pd.DataFrame({"diagnosis": "asthma", "group": ["a", "b"] * 20 + ["Vexley"], "x": np.arange(41) / 8})
    settings = make_tiny_settings(steps=1, conditional=True, label_column="group", drop_columns=("diagnosis",))
    train(settings, tmp_path, QUIET, data=frame)
    stored = (tmp_path / "model.safetensors").read_bytes()
    assert [word for word in (b"group", b"diagnosis", b"asthma", b"Vexley") if word in stored] == [b"group"]
    with pytest.raises(RunError, match="was not this data"):
        train(settings.changed(steps=2, drop_columns=("diagnosis", "x")), tmp_path, QUIET, data=frame)


@pytest.mark.usefixtures("no_previews")
def test_stored_run_resumes_by_its_own_schema(tmp_path):
    """The current rules would infer a different type or levels for each column of this table but the last."""
    fixture = Path(__file__).parents[1] / "fixtures/format-3-table-reading"
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    main(["--out", run, "--data", fixture / "data.csv", "--steps", 3, "--quiet"])
    assert [step for step, _ in read_losses(run)] == [1, 2, 3]
    records = [json.loads((path / "settings.json").read_text())["record"] for path in (run, fixture / "run")]
    assert records[0]["data_fingerprint"] == records[1]["data_fingerprint"]
    assert load(run).schema[1].levels == ("basic", "gold")


@pytest.mark.usefixtures("no_previews")
def test_column_flags_reach_the_model_and_persist(tmp_path):
    frame = pd.DataFrame({"a": 1, "b": 2, "id": np.arange(40) % 20, "day": "03/05/24"})
    frame.to_parquet(tmp_path / "data.parquet")
    overrides = ["--drop-columns", "a", "b", "--keep-columns", "id", "--column-types", "day", "date:%d/%m/%y"]
    main(build_flags(tmp_path / "data.parquet", tmp_path / "run", "--steps", 1, "--quiet", *overrides))
    main(["--out", tmp_path / "run", "--steps", 2, "--quiet"])
    rows = load(tmp_path / "run").sample(3)
    assert list(rows) == ["id", "day"]
    assert set(rows["day"]) == {pd.Timestamp("2024-05-03")}


@pytest.mark.parametrize("heading", ["candidate", "mandate_ref", "sales_contact", "Daytime Tel", "sales_rep_mobile"])
def test_phone_numbers_are_left_out_under_heading_with_quantity_word(heading):
    numbers = 2125550111 + np.arange(40) % 4
    table = encode_columns({heading: numbers, "sales_total": numbers})
    assert [column.name for column in table.schema] == ["sales_total"]
