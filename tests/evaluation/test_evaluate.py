import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from training.helpers import QUIET, make_images, make_tiny_settings

from bsdegen_fast import BSDEGen
from bsdegen_fast.data import Dataset, DataSettings
from bsdegen_fast.evaluate import main
from bsdegen_fast.evaluation import evaluate
from bsdegen_fast.training import train


def train_tiny_run(directory, **arrays):
    """Trains for one step on `arrays`, which it saves as data.npz, and returns the run directory."""
    data_path = directory / "data.npz"
    np.savez(data_path, **arrays)
    settings = make_tiny_settings(steps=1, conditional="y_train" in arrays, data=DataSettings(str(data_path)))
    train(settings, directory / "run", QUIET)
    return directory / "run"


def read_log(directory):
    lines = (directory / "evaluations.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read_last_figures(directory):
    return read_log(directory)[-1]["figures"]


def write_random_images(directory, shapes):
    directory.mkdir()
    for index, shape in enumerate(shapes):
        pixels = torch.randint(256, shape, dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(directory / f"{index}.png")


def test_command_reports_every_metric_with_real_data_baseline(tmp_path, inception_weights, capsys):
    labels = np.arange(40) % 2
    run = train_tiny_run(
        tmp_path, x_train=make_images().numpy(), y_train=labels, x_test=make_images(8, 1).numpy(), y_test=labels[:8]
    )
    main([str(run), "--weights", str(inception_weights), "--count", "8", "--zero-z", "--device", "cpu"])
    output = capsys.readouterr().out
    assert f"{inception_weights} (sha256 " in output
    assert "against 8 held-out rows" in output
    assert 'No DINOv2 distance, since timm is not installed: pip install -e ".[pretrained]"' in output

    figures = read_last_figures(run)
    for metric in ("FID", "KID x 1000", "precision", "recall", "quick distance", "quick recall", "class agreement"):
        assert list(figures[metric]) == ["samples", "Z = 0", "real"]
        table_line = next(line for line in output.splitlines() if line.startswith(metric))
        assert f"{figures[metric]['samples']:.3f}" in table_line
    assert figures["quick distance"]["samples"] != figures["quick distance"]["Z = 0"]
    assert Image.open(run / "nearest.png").size == (8 * 8 + 2, 2 * 8 + 2)


def test_memorizing_model_matches_baseline_and_counts_as_copies():
    model = BSDEGen(make_tiny_settings().model)
    training_data = Dataset("train", "", make_images(400))
    test_data = replace(training_data, values=make_images(400, seed=1))
    model.sample_chunks = lambda count, *_, **__: iter([training_data.values[:count] / 255])
    report = evaluate(model, training_data, test_data, inception=False)
    distances = report.figures["quick distance"]
    assert distances["samples"] == pytest.approx(distances["real"], rel=1e-4)
    assert report.figures["copies, %"] == {"samples": 100, "real": 0}
    assert torch.equal(*report.closest)


def test_image_evaluation_needs_no_table_library(tmp_path, monkeypatch):
    run = train_tiny_run(tmp_path, x_train=make_images(16).numpy(), y_train=np.arange(16) % 2)
    table_libraries = {"pandas", "pyarrow", "scipy", "sklearn"}
    for name in {*table_libraries, *sys.modules}:
        if name.partition(".")[0] in table_libraries:
            monkeypatch.setitem(sys.modules, name, None)  # importing it raises
    main([str(run), "--no-inception"])
    assert "class agreement" in read_last_figures(run)


def test_held_out_classes_are_matched_by_name():
    labels = torch.arange(60) % 2
    values = torch.randn(60, 2) + 20 * labels[:, None] - 10
    training_data = Dataset("train", "", values, labels, ("a", "b"))
    test_data = Dataset("test", "", values[1::2], torch.zeros(30, dtype=torch.long), ("b",))
    model = BSDEGen(make_tiny_settings(shape=(2,), conditional=True, class_names=("a", "b")).model)
    assert evaluate(model, training_data, test_data).figures["class agreement"]["real"] == 1


def test_log_keeps_earlier_results(tmp_path):
    run = train_tiny_run(tmp_path, x=make_images().numpy())
    main([str(run), "--no-inception", "--seed", "1"])
    main([str(run), "--no-inception", "--seed", "2"])
    assert [(entry["step"], entry["flags"]["seed"]) for entry in read_log(run)] == [(1, 1), (1, 2)]


def test_command_notes_missing_test_split_and_accepts_test_data(tmp_path, capsys):
    run = train_tiny_run(tmp_path, x=np.random.default_rng(0).normal(size=(60, 3)))
    main([str(run)])
    assert "No data was held out" in capsys.readouterr().out
    figures = read_last_figures(run)
    assert "FID" not in figures

    test_path = tmp_path / "shifted.npy"
    output_directory = tmp_path / "shifted"
    np.save(test_path, np.random.default_rng(1).normal(9, size=(20, 3)))
    main([str(run), "--test-data", str(test_path), "--out", str(output_directory)])
    shifted_figures = read_last_figures(output_directory)
    assert shifted_figures["quick distance"]["real"] > 10 * figures["quick distance"]["real"]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--count 1", "count must be from 8"),
        ("--count 1000000", "to 100,000"),
        ("--weights missing.pth", "missing.pth"),
        ("--weights data.npz", "data.npz is damaged"),
        ("--data sample", "the model draws the shape (1, 6, 6), and sample has (1, 28, 28)"),
        ("--test-data three_images.npy", "too little data"),
        ("", "--no-inception"),
    ],
)
def test_invalid_arguments_print_one_error_line(tmp_path, monkeypatch, refusal, flags, expected_message):
    def fail_download(*_):
        raise RuntimeError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    monkeypatch.chdir(tmp_path)
    np.save("three_images.npy", make_images(3).numpy())
    run = train_tiny_run(tmp_path, x=make_images().numpy())
    assert expected_message in refusal(main, [run, *flags.split()])


def test_changed_or_unnamed_training_data_requires_data_flag(tmp_path, refusal):
    run = train_tiny_run(tmp_path, x=make_images().numpy())
    np.savez(tmp_path / "data.npz", x=make_images(seed=1).numpy())
    assert "has changed" in refusal(main, [run])

    train(make_tiny_settings(steps=1), tmp_path / "from_tensor", QUIET, data=make_images())
    assert "pass --data" in refusal(main, [tmp_path / "from_tensor"])


def test_classifier_uses_requested_backend_and_compacts_sparse_labels(tmp_path, no_cpp, kernels_at_any_size):
    data_path = tmp_path / "data.npz"
    run = tmp_path / "run"
    np.savez(data_path, x=torch.randn(40, 2).numpy(), y=np.arange(40) % 2 * 100_000)
    settings = make_tiny_settings(steps=1, conditional=True, data=DataSettings(str(data_path)))
    train(settings, run, replace(QUIET, backend="torch"))

    output_widths = set()

    def record_output_width(module, _, output):
        if isinstance(module, torch.nn.Linear):
            output_widths.add(output.shape[-1])

    with torch.nn.modules.module.register_module_forward_hook(record_output_width):
        main([str(run), "--backend", "torch"])
    assert max(output_widths) == 256  # the hidden layers: there is no output for an unused label

    main([str(run), "--backend", "torch"])  # the hook prevented the fused path
    assert 0 <= read_last_figures(run)["class agreement"]["samples"] <= 1


def test_held_out_images_are_converted_to_model_size_and_channels(tmp_path):
    train_directory = tmp_path / "train"
    test_directory = tmp_path / "held_out"
    run = tmp_path / "run"
    write_random_images(train_directory, [(size, size) for size in range(70, 86)])
    write_random_images(test_directory, [(80, 90, 3)] * 16)
    train(make_tiny_settings(steps=1, data=DataSettings(str(train_directory))), run, QUIET)
    main([str(run), "--no-inception", "--test-data", str(test_directory)])
    assert read_last_figures(run)["quick distance"]["samples"] > 0
