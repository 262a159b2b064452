"""The files that the sample command writes for a trained run, and its errors."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.utils import make_grid
from training.helpers import build_flags, make_images, make_tiny_settings, read_directory, train_on_images

from bsdegen_fast import load, sample, train
from bsdegen_fast.evaluation.plots import render_image, render_samples
from bsdegen_fast.files import write_atomically
from bsdegen_fast.sample import export_samples

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    train_on_images(directory)
    return directory


def test_array_grid_and_directory_hold_model_samples(run_directory, tmp_path):
    expected = (load(run_directory).sample(70, seed=5) * 255).round().byte().numpy()
    flags = ["--device", "cpu", "--precision", "full", "--count", "70", "--seed", "5"]
    for name in ("array.npy", "grid.PNG", "new/images"):
        sample.main([str(run_directory), "--out", str(tmp_path / name), *flags])

    np.testing.assert_array_equal(np.load(tmp_path / "array.npy"), expected, strict=True)
    image_paths = sorted((tmp_path / "new/images").iterdir())
    np.testing.assert_array_equal([np.array(Image.open(path)) for path in image_paths], expected[:, 0])
    grid = np.array(Image.open(tmp_path / "grid.PNG"))
    assert grid.shape == (8 * 8 + 2, 9 * 8 + 2)
    np.testing.assert_array_equal(grid[10:16, 2:8], expected[9, 0])


@pytest.mark.parametrize("shape", [(1, 1, 4, 5), (7, 3, 4, 5), (9, 1, 2, 1)])
def test_grid_matches_torchvision(shape):
    images = torch.randint(256, shape, dtype=torch.uint8)
    channel_count = shape[1]
    assert render_samples(images) == render_image(make_grid(images, 3)[:channel_count])


def test_array_is_written_chunk_by_chunk(run_directory, tmp_path):
    chunk_size = 4096
    chunk_bytes = chunk_size * 36
    written_chunk_counts = []

    def record_written_chunks(*_):
        written_bytes = sum(path.stat().st_size for path in tmp_path.iterdir())
        written_chunk_counts.append(written_bytes // chunk_bytes)

    model = load(run_directory)
    model.register_forward_pre_hook(record_written_chunks)
    export_samples(model, 3 * chunk_size, tmp_path / "samples.npy")
    assert written_chunk_counts == [0, 1, 2]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--count 0", "count must be at least 1"),
        ("--seed -1", "seed must be at least 0"),
        ("--time-steps 1000000000000000", "time_steps must be at most"),
        ("--out a.jpg", "must end in .png, .npy, .csv"),
        ("--count 100000000 --out old/a.png", "one PNG file holds at most"),
        ("--count 100000000000000 --out a.npy", "GB free"),
        ("--out old", "already holds images"),
        ("--out old/a.png/b.png", "cannot write"),
    ],
)
def test_invalid_flags_leave_existing_files_unchanged(run_directory, tmp_path, monkeypatch, refusal, flags, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/a.png").write_bytes(b"existing")
    assert expected in refusal(sample.main, [run_directory, *flags.split()])
    assert list(read_directory(tmp_path).values()) == [b"existing"]


def test_non_finite_samples_raise(run_directory, tmp_path):
    model = load(run_directory)
    model.y0_net[-1].bias.detach()[0] = torch.nan
    with pytest.raises(FloatingPointError):
        export_samples(model, 3, tmp_path / "samples.npy")
    assert not read_directory(tmp_path)


def test_command_runs_as_module(tmp_path):
    result = subprocess.run([sys.executable, "-m", "bsdegen_fast.sample", tmp_path], capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"error: {tmp_path} ")
    assert line.endswith("it has no settings.json")


def test_unexpected_error_prints_one_line(run_directory, refusal, monkeypatch):
    def raise_key_error(*_, **__):
        raise KeyError("key")

    monkeypatch.setattr(sample, "export_samples", raise_key_error)
    assert "KeyError: 'key'" in refusal(sample.main, [run_directory])


def test_default_output_does_not_overwrite(run_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "samples.png").write_bytes(b"existing")
    sample.main([str(run_directory)])
    assert (tmp_path / "samples.png").read_bytes() == b"existing"
    assert Image.open(tmp_path / "samples-2.png").size == (66, 66)


def test_output_does_not_overwrite_training_data(tmp_path, refusal):
    data_path = tmp_path / "data.npy"
    np.save(data_path, make_images().numpy())
    train.main(build_flags(data_path, tmp_path / "run", "--steps", 1))
    assert "training data" in refusal(sample.main, [tmp_path / "run", "--out", data_path])
    np.testing.assert_array_equal(np.load(data_path), make_images().numpy())


def test_time_steps_cannot_override_uneven_grid(tmp_path):
    train_on_images(tmp_path, make_tiny_settings(steps=1, times=(0, 0.3, 1)))
    with pytest.raises(ValueError, match="uneven grid"):
        load(tmp_path, changes={"time_steps": 9})
    assert load(tmp_path, changes={"times": None, "time_steps": 9}).config.n_steps == 9


def test_concurrent_file_writes_do_not_interleave(tmp_path):
    path = tmp_path / "samples.npy"
    with write_atomically(path) as first_file:
        first_file.write(b"A" * 10_000)
        with write_atomically(path) as second_file:
            second_file.write(b"B" * 10)
        assert path.read_bytes() == b"B" * 10
        first_file.write(b"A" * 10_000)
    assert path.read_bytes() == b"A" * 20_000


def test_concurrent_directory_exports_do_not_interleave(run_directory, tmp_path):
    output_directory = tmp_path / "images"
    slow_model = load(run_directory)
    slow_model.register_forward_pre_hook(lambda *_: export_samples(load(run_directory), 2, output_directory, seed=1))
    with pytest.raises(OSError, match="cannot write"):
        export_samples(slow_model, 3, output_directory)
    assert len(list(output_directory.iterdir())) == 2
