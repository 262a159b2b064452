"""Tables, vectors and series, from a file or a data frame to samples in the same form."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from training.helpers import QUIET, assert_same_run, build_flags, make_tiny_settings, read_directory, read_losses

from bsdegen_fast import BSDEGen, evaluate, evaluation, load, sample
from bsdegen_fast.data import Dataset, DataSettings
from bsdegen_fast.model import Noise
from bsdegen_fast.tabular.transform import read_transform
from bsdegen_fast.train import main
from bsdegen_fast.training import PRESETS, train

pytestmark = pytest.mark.usefixtures("no_plots")

FIXTURES = Path(__file__).parents[1] / "fixtures"
GROUPS = ("young", "$old$")
AGE_GAP = 30  # between the groups
AGE_STD = 9.2  # within a group


def make_people_table(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    group_indices = rng.integers(2, size=row_count)
    base_ages = rng.integers(18, 50, row_count)
    is_pay_missing = rng.random(row_count) < 0.2
    pay = (base_ages * rng.lognormal(size=row_count)).round(2)
    day_offsets = pd.to_timedelta(rng.integers(900, size=row_count), "D")
    return pd.DataFrame(
        {
            "who": [f"Secret {index}" for index in range(row_count)],
            "age": base_ages + AGE_GAP * group_indices,
            "group": np.array(GROUPS)[group_indices],
            "pay": np.where(is_pay_missing, np.nan, pay),
            "since": pd.Timestamp("2020-01-01") + day_offsets,
        }
    )


def write_people_csv(path, seed=0):
    make_people_table(seed=seed).to_csv(path, index=False)
    return path


def copy_fixture_run(fixture, tmp_path):
    return Path(shutil.copytree(fixture / "run", tmp_path / "run"))


def assert_stored_next_losses(run, fixture):
    """next.json holds the two losses that follow the fixture's checkpoint."""
    actual = [loss for _, loss in read_losses(run)[2:]]
    expected = json.loads((fixture / "next.json").read_text())
    assert actual == pytest.approx(expected, rel=1e-4)


def test_csv_run_trains_samples_and_evaluates(tmp_path, capsys, refusal):
    train_csv = write_people_csv(tmp_path / "data.csv")
    test_csv = write_people_csv(tmp_path / "test.csv", seed=1)
    run = tmp_path / "run"
    main(build_flags(train_csv, run, "--steps", 2))
    assert "left out, as IDs or free text: who" in capsys.readouterr().out
    assert not any(b"Secret" in contents for contents in read_directory(run).values())
    assert Image.open(run / "samples.png").size == (1600, 600)

    samples_csv = tmp_path / "rows.csv"
    sample.main([str(run / "model.safetensors"), "--count", "5000", "--out", str(samples_csv)])
    samples = pd.read_csv(samples_csv)
    real_rows = pd.read_csv(train_csv).drop(columns="who")
    assert len(samples) == 5000
    assert samples.dtypes.equals(real_rows.dtypes)
    assert samples["since"].str.fullmatch(r"202\d-\d\d-\d\d").all()
    assert set(samples["group"]) <= set(GROUPS)
    assert "write a .csv file" in refusal(sample.main, [run, "--out", tmp_path / "rows.npy"])

    evaluate.main([str(run), "--test-data", str(test_csv)])
    figures = json.loads((run / "evaluations.jsonl").read_text())["figures"]
    assert figures["classifier AUC"]["real"] < 0.6 < figures["classifier AUC"]["samples"]
    assert {"column pay", "correlation error", "copies, %"} <= figures.keys()


def test_conditional_run_uses_column_as_class(tmp_path):
    csv_file = write_people_csv(tmp_path / "data.csv")
    run = tmp_path / "run"
    main(["--data", csv_file, "--conditional", "group", "--steps", 80, "--batch-size", 128, "--out", run])
    model = load(run)
    samples = model.sample(400, seed=0)
    assert set(samples["group"]) == set(GROUPS)
    mean_ages = samples.groupby("group")["age"].mean()
    standard_error = AGE_STD * (2 / 150 + 2 / 200) ** 0.5  # of two means of data and two of samples
    assert mean_ages["$old$"] - mean_ages["young"] == pytest.approx(AGE_GAP, abs=4 * standard_error)
    assert set(model.sample(9, seed=0, labels="young")["group"]) == {"young"}


def test_unknown_class_column_raises(tmp_path, refusal):
    csv_file = write_people_csv(tmp_path / "data.csv")
    message = refusal(main, build_flags(csv_file, tmp_path / "run", "--conditional", "grp"))
    assert "no column 'grp'; its columns are who, age" in message


def test_data_frame_run_resumes_exactly_and_stores_columns_with_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("bsdegen_fast.training.progress.render_preview", lambda *_: b"")
    table = make_people_table()
    extended_run = tmp_path / "extended"
    uninterrupted_run = tmp_path / "uninterrupted"
    for run, steps in ((extended_run, 1), (extended_run, 3), (uninterrupted_run, 3)):
        model = train(make_tiny_settings(steps=steps), run, QUIET, data=table)
    assert_same_run(extended_run, uninterrupted_run)
    expected = model.sample(20, seed=0)
    assert expected.dtypes.equals(table.dtypes.drop("who"))

    model.save(tmp_path / "model.safetensors")
    loaded_model = load(tmp_path / "model.safetensors")
    restored_model = BSDEGen(model.config)
    restored_model.load_state_dict(model.state_dict())
    tuning_settings = make_tiny_settings(steps=1, learning_rate=1e-20, init_from=uninterrupted_run)
    tuned_model = train(tuning_settings, tmp_path / "tuned", QUIET, data=table)
    for other_model in (loaded_model, restored_model.float(), tuned_model):
        pd.testing.assert_frame_equal(other_model.sample(20, seed=0), expected)

    with pytest.raises(ValueError, match="needs the columns"):
        train(tuning_settings, tmp_path / "reordered", QUIET, data=table.iloc[:, ::-1])


def test_series_samples_have_shape_and_units_of_data(tmp_path):
    random_walks = torch.randn(3000, 6, 2).cumsum(1) * torch.tensor([1e-3, 50.0]) + torch.tensor([1.0, 1e4])
    settings = PRESETS["table"].changed(steps=100, batch_size=256, data=DataSettings(layout="series"))
    samples = train(settings, tmp_path, QUIET, data=random_walks).sample(3000, seed=0)
    assert samples.shape == random_walks.shape
    increment_std = samples.diff(dim=1).std((0, 1))
    expected_std = random_walks.diff(dim=1).std((0, 1))
    torch.testing.assert_close(increment_std, expected_std, rtol=0.25, atol=0)


def test_v1_vector_run_keeps_its_standardization(tmp_path):
    fixture = FIXTURES / "format-1-vectors"
    run = copy_fixture_run(fixture, tmp_path)
    main(["--out", run, "--steps", 4, "--data", fixture / "data.npy"])
    assert_stored_next_losses(run, fixture)
    assert load(run).columns is None


def test_v2_table_model_gives_stored_rows():
    fixture = FIXTURES / "format-2"
    model = load(fixture / "table-model.safetensors")
    y = torch.linspace(-2, 2, 40).sin().view(8, 5) * 2
    expected = np.loadtxt(fixture / "table-rows.txt")  # it has 6 digits
    np.testing.assert_allclose(model.to_data(y).numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize(("version", "disclosure"), [(3, "values of single training rows"), (4, "5 or more rows")])
def test_stored_table_run_gives_stored_rows_and_resumes(tmp_path, capsys, version, disclosure):
    """The table has a class, a product, a rare level and empty cells."""
    fixture = FIXTURES / f"format-{version}-table"
    noise = Noise(**load_file(fixture / "noise.safetensors"))
    samples = load(fixture / "run/model.safetensors").sample(noise=noise)
    assert samples.to_csv(index=False) == (fixture / "expected.csv").read_text()

    run = copy_fixture_run(fixture, tmp_path)
    for steps in (3, 4):  # the second launch reads what the first has written
        main(["--out", run, "--steps", steps, "--data", FIXTURES / "format-3-table/table.csv", "--device", "cpu"])
    assert_stored_next_losses(run, fixture)
    assert disclosure in capsys.readouterr().out


def decode_with_state(state, y):
    return read_transform({"columns._extra_state": state}, "").decode(y)


def test_stored_tree_depth_is_ignored():
    state = load_file(FIXTURES / "format-3-table/run/model.safetensors")["model.columns._extra_state"]
    document = json.loads(state.numpy().tobytes())
    for _, column_model in document["codings"]:
        column_model["depth"] = 10**12
    edited_state = torch.frombuffer(bytearray(json.dumps(document).encode()), dtype=torch.uint8)
    y = torch.randn(20, len(document["codings"]))
    torch.testing.assert_close(decode_with_state(edited_state, y), decode_with_state(state, y), equal_nan=True)


def test_evaluate_reports_violated_relations():
    starts = 100 * torch.rand(60)
    ends = starts + 1 + torch.rand(60)
    dataset = Dataset("spans", "", torch.stack([starts, ends], dim=1))
    model = BSDEGen(make_tiny_settings(shape=(2,)).model)
    model.fit_units(dataset.values)
    report = evaluation.evaluate(model, dataset)

    samples = torch.cat(list(model.export_chunks(30)))
    violation_rate = (samples[:, 0] >= samples[:, 1]).double().mean().item()
    assert violation_rate > 0
    assert report.figures["broken relations, %"] == {"samples": pytest.approx(100 * violation_rate), "real": 0}
    assert f"{violation_rate:.2%} of samples break: 0 < 1" in str(report)


def test_nan_in_vectors_is_learned_as_missing_value(tmp_path):
    values = np.random.default_rng(0).normal(size=(300, 2))
    values[::2, 1] = np.nan
    vectors_file = tmp_path / "data.npy"
    np.save(vectors_file, values)
    run = tmp_path / "run"
    main(["--data", vectors_file, "--preset", "table", "--steps", 40, "--batch-size", 128, "--out", run])

    samples_file = tmp_path / "samples.npy"
    sample.main([str(run), "--count", "500", "--out", str(samples_file)])
    samples = np.load(samples_file)
    np.testing.assert_array_equal(samples, load(run).sample(500, seed=0).numpy(), strict=True)
    assert np.isnan(samples).mean(0) == pytest.approx([0, 0.5], abs=4 * 0.5 / 500**0.5)
