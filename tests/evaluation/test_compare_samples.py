import json

import numpy as np
import pytest
import torch
from PIL import Image
from training.helpers import QUIET, make_images, make_tiny_settings

from bsdegen_fast import BSDEGen
from bsdegen_fast.data import Dataset, DataSettings
from bsdegen_fast.evaluate import main
from bsdegen_fast.evaluation import compare_samples, evaluate
from bsdegen_fast.training import train


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _no_classifier_auc(monkeypatch):
    """Gradient boosting takes most of the time of scoring rows."""
    monkeypatch.setattr("bsdegen_fast.evaluation.columns.compute_classifier_auc", lambda *_: 0.0)


def run_command(arguments):
    """Returns the log entry."""
    main([*arguments.split(), "--no-inception", "--out", "out"])
    with open("out/evaluations.jsonl") as log:
        return json.loads(log.readlines()[-1])


def test_exported_samples_score_as_their_model_does(tmp_path):
    model = BSDEGen(make_tiny_settings().model).eval()
    training_images = make_images(60)
    test_images = make_images(30, seed=1)
    datasets = (Dataset("train", "", training_images), Dataset("test", "", test_images))
    expected = evaluate(model, *datasets, count=20, inception=False)

    samples = torch.cat(list(model.export_chunks(20)))
    report = compare_samples(samples / 127.5 - 1, test_images.numpy(), train=training_images, inception=False)
    assert report.figures == expected.figures
    assert torch.equal(report.closest, expected.closest)

    np.savez("data.npz", x_train=training_images.numpy(), x_test=test_images.numpy())
    np.save("samples.npy", samples.numpy() / 10 + 3)
    entry = run_command("--samples samples.npy --data data.npz --value-range 3 28.5")
    assert entry["figures"] == expected.figures
    assert (tmp_path / "out/nearest.png").exists()


def test_all_data_is_the_reference_without_a_test_split(tmp_path):
    images = make_images(24)
    (tmp_path / "samples").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image[0].numpy()).save(f"samples/{index:02}.png")
    np.save("rgb.npy", images.expand(-1, 3, -1, -1).numpy())

    entry = run_command("--samples samples --data rgb.npy")
    assert entry["notes"] == ["24 samples against 24 reference rows"]
    assert entry["figures"]["quick distance"] == {"samples": pytest.approx(0, abs=1e-6)}
    assert "copies, %" not in entry["figures"]
    assert run_command("--samples samples --data rgb.npy --count 9 --image-size 5")["notes"][0].startswith("9 samples")


def test_tables_are_compared_with_the_columns_of_the_reference(_no_classifier_auc):
    pd = pytest.importorskip("pandas")
    reference = pd.DataFrame({"size": np.linspace(0, 1, 40), "kind": ["a", "b"] * 20})
    samples = pd.DataFrame({"kind": "b", "size": np.linspace(0, 1, 40)})
    figures = compare_samples(samples, reference).figures
    assert figures["column size"]["samples"] == 0
    assert figures["column kind"]["samples"] == 0.5

    reference.to_csv("reference.csv", index=False)
    samples.to_csv("samples.csv", index=False)
    assert run_command("--samples samples.csv --data reference.csv")["figures"]["column kind"]["samples"] == 0.5


def test_vectors_take_the_empty_cell_flags_of_the_reference(_no_classifier_auc):
    samples = np.random.default_rng(0).normal(size=(40, 2))
    reference = samples.copy()
    reference[:10, 1] = np.nan
    assert compare_samples(samples, reference).figures["column 1"]["samples"] == pytest.approx(0.25)
    with pytest.raises(ValueError, match="samples: has 1 columns"):
        compare_samples(samples[:, 0], reference)


def test_fields_score_as_their_flat_rows(_no_classifier_auc):
    samples, reference = 50 * torch.randn(2, 20, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    report = compare_samples(samples, reference, settings=DataSettings(layout="fields"))
    assert report.figures == compare_samples(samples.flatten(1), reference.flatten(1)).figures


def test_run_of_fields_is_scored_with_its_training_contexts(_no_classifier_auc, monkeypatch, refusal):
    contexts = np.arange(40, dtype=np.float32)[:, None]
    np.save("contexts.npy", contexts)
    np.save("fields.npy", np.random.default_rng(0).normal(0, 50, (40, 2, 2, 2)))
    data = DataSettings("fields.npy", layout="fields")
    train(make_tiny_settings(steps=1, data=data, context="contexts.npy"), "run", QUIET)

    passed_contexts = []
    export_chunks = BSDEGen.export_chunks

    def record_context(*arguments, context):
        passed_contexts.append(context)
        return export_chunks(*arguments, context=context)

    monkeypatch.setattr(BSDEGen, "export_chunks", record_context)
    assert "column 7" in run_command("run")["figures"]
    assert len(passed_contexts[0].unique()) == 20
    np.save("short.npy", contexts[:39])
    assert "each of 40 training rows, not 39" in refusal(main, ["run", "--context", "short.npy"])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("", "either a run"),
        ("run --samples images.npy", "either a run"),
        ("run --layout vectors", "--layout applies only to --samples"),
        ("--samples images.npy", "needs --data"),
        ("--samples images.npy --data images.npy --zero-z", "--zero-z needs a model"),
        ("--samples images.npy --data images.npy --count 2", "count must be from 8"),
        ("--samples images.npy --data sample", "images of shape (1, 6, 6), and reference has images of shape (1, 28"),
        ("--samples few.npy --data images.npy", "samples needs at least 8 rows"),
        ("--samples nan.npy --data images.npy", "nan.npy: item 0 holds NaN"),
    ],
)
def test_invalid_arguments_print_one_error_line(refusal, arguments, expected_message):
    np.save("images.npy", make_images().numpy())
    np.save("few.npy", make_images(3).numpy())
    np.save("nan.npy", np.full((9, 1, 6, 6), np.nan))
    assert expected_message in refusal(main, arguments.split())
