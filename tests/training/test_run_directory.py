"""A run directory survives crashes, signals and full disks, and is never overwritten by another run."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import filelock
import pytest
import torch
from training.helpers import (
    TINY_LATENT,
    Fault,
    assert_same_run,
    build_flags,
    make_tiny_settings,
    read_checkpoint,
    read_checkpoint_step,
    read_directory,
    read_logged_steps,
    read_metrics,
    run_command,
    train_on_images,
    wait_for_exit_codes,
)

from bsdegen_fast import load
from bsdegen_fast.train import main
from bsdegen_fast.training import Interrupted

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture(scope="module")
def build_run_flags(data_file):
    """Builds the flags of a run of 8 steps. Later flags take precedence."""

    def build(run_directory, *extra_flags):
        flags = ("--steps", 8, "--checkpoint-every", 2, "--drift-samples", 2)
        return build_flags(data_file, run_directory, *flags, *extra_flags)

    return build


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory, build_run_flags):
    """An uninterrupted run, which tests must not change."""
    directory = tmp_path_factory.mktemp("reference")
    assert wait_for_exit_codes(1, directory, run_command, build_run_flags(directory / "run")) == [0]
    return directory / "run"


@pytest.fixture
def run_directory(tmp_path, reference_run):
    return Path(shutil.copytree(reference_run, tmp_path / "run"))


@pytest.fixture
def assert_refused(refusal, build_run_flags):
    """Asserts that the command fails with `expected` in its message, and changes no file."""

    def check(run_directory, expected, *extra_flags):
        files_before = read_directory(run_directory)
        assert expected in refusal(main, build_run_flags(run_directory, *extra_flags))
        assert read_directory(run_directory) == files_before

    return check


def test_run_writes_documented_files(reference_run):
    names = {str(path.relative_to(reference_run)) for path in read_directory(reference_run)}
    logs = {"metrics.jsonl", "distances.jsonl", "quick_mmd.jsonl"}
    images = {"samples.png", "loss.png", "samples/step-0000008.png"}
    weights = {"checkpoint.safetensors", "model.safetensors"}
    assert names == {"settings.json", *logs, *images, *weights}
    assert read_logged_steps(reference_run) == list(range(1, 9))
    for entry in read_metrics(reference_run):
        assert entry["seconds"] > 0
        terms = [entry[name] for name in ("reconstruction", "denoising", "mmd", "scale")]
        assert entry["loss"] == pytest.approx(sum(terms), rel=1e-6)
    assert json.loads((reference_run / "distances.jsonl").read_text())["floor"] > 0


def test_load_returns_ema_or_raw_weights(reference_run):
    checkpoint = read_checkpoint(reference_run)
    name = "y0_net.0.weight"
    assert not torch.equal(checkpoint[f"ema.{name}"], checkpoint[f"model.{name}"])
    assert torch.equal(load(reference_run).state_dict()[name], checkpoint[f"ema.{name}"])
    assert torch.equal(load(reference_run, ema=False).state_dict()[name], checkpoint[f"model.{name}"])


# fsync 1 is of the settings, 2 to 13 are of the metrics, the checkpoint and the model in turn, and 14 is of an image.
@pytest.mark.parametrize(
    ("function", "call_number"), [("fsync", 1), ("step", 2), ("fsync", 5), ("fsync", 9), ("step", 6), ("fsync", 13)]
)
def test_killed_run_resumes_exactly(tmp_path, build_run_flags, reference_run, function, call_number):
    run_directory = tmp_path / "run"
    arguments = build_run_flags(run_directory)
    fault = Fault(function, call_number, signal.SIGKILL)
    assert wait_for_exit_codes(1, tmp_path, run_command, arguments, fault) == [-signal.SIGKILL]
    if function == "step":
        with (run_directory / "metrics.jsonl").open("a") as file:
            file.write('{"step": 6, "lo')

    assert wait_for_exit_codes(1, tmp_path, run_command, arguments) == [0]
    assert_same_run(run_directory, reference_run)
    assert (run_directory / "samples.png").read_bytes() == (reference_run / "samples.png").read_bytes()
    model_file_samples = load(run_directory / "model.safetensors").sample(3, seed=0)
    assert torch.equal(model_file_samples, load(run_directory).sample(3, seed=0))
    assert not list(run_directory.glob(".*safetensors*"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_saves_checkpoint(tmp_path, build_run_flags, reference_run, signal_number):
    arguments = build_run_flags(tmp_path / "run")
    fault = Fault("step", 4, signal_number)
    assert wait_for_exit_codes(1, tmp_path, run_command, arguments, fault) == [128 + signal_number]
    assert f"stopped by {signal_number.name} and saved at step 3" in (tmp_path / "0.log").read_text()
    assert read_checkpoint_step(tmp_path / "run") == 3
    assert wait_for_exit_codes(1, tmp_path, run_command, arguments) == [0]
    assert_same_run(tmp_path / "run", reference_run)


class InterruptingNetwork(torch.nn.Sequential):
    """Has running statistics, and raises SIGINT during the backward pass of `interrupted_step`."""

    def __init__(self, interrupted_step=None):
        torch.manual_seed(0)
        super().__init__(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        self.interrupted_step = interrupted_step

    def forward(self, x):
        y = super().forward(x)
        if self.training and self[1].num_batches_tracked == self.interrupted_step:
            y.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
        return y


def test_signal_during_backward_rolls_back_step(tmp_path):
    settings = make_tiny_settings(**TINY_LATENT)
    with pytest.raises(Interrupted, match="saved at step 3"):
        train_on_images(tmp_path / "resumed", settings, y0_net=InterruptingNetwork(interrupted_step=4))
    for name in ("resumed", "uninterrupted"):
        train_on_images(tmp_path / name, settings, y0_net=InterruptingNetwork())
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_full_disk_leaves_checkpoint_intact(run_directory, build_run_flags, refusal, monkeypatch):
    def fail_on_checkpoint(descriptor):
        if any(run_directory.glob(".checkpoint*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    checkpoint_path = run_directory / "checkpoint.safetensors"
    expected_contents = checkpoint_path.read_bytes()
    arguments = build_run_flags(run_directory, "--steps", 10, "--quiet")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_on_checkpoint)
        line = refusal(main, arguments)
    assert "checkpoint.safetensors: No space left on device; the checkpoint of step 8 is intact" in line
    assert checkpoint_path.read_bytes() == expected_contents
    main(arguments)
    assert read_logged_steps(run_directory) == list(range(1, 11))


def test_resume_with_fewer_steps_changes_nothing(run_directory, build_run_flags, reference_run):
    main(build_run_flags(run_directory, "--steps", 3))
    assert_same_run(run_directory, reference_run)
    assert (run_directory / "settings.json").read_text() == (reference_run / "settings.json").read_text()


def test_resume_accepts_moved_dataset(run_directory, build_run_flags, data_file, tmp_path):
    moved_file = shutil.copy(data_file, tmp_path / "moved.npy")
    main(build_run_flags(run_directory, "--steps", 9, "--data", moved_file))
    assert read_checkpoint_step(run_directory) == 9


def test_resume_accepts_change_of_unused_setting(run_directory, build_run_flags):
    main(build_run_flags(run_directory, "--steps", 9, "--class-contrast", 0.5))
    assert read_checkpoint_step(run_directory) == 9


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text[:-1],
        lambda text: text.replace(b"\n", b"\n\n", 1),
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b'\n{"note": "x"}\n# lower rate?\n[1]\n{"step": 99, "fid": 3}\n\xff\n', 1),
    ],
    ids=["no final newline", "blank line", "BOM and CRLF", "user's lines"],
)
def test_resume_preserves_edited_log(run_directory, build_run_flags, edit):
    log_path = run_directory / "metrics.jsonl"
    edited_contents = edit(log_path.read_bytes())
    log_path.write_bytes(edited_contents)
    for steps in (10, 11):
        main(build_run_flags(run_directory, "--steps", steps))
    contents = log_path.read_bytes()
    assert contents.startswith(edited_contents)
    new_lines = contents.removeprefix(edited_contents).split(b"\n")
    assert [json.loads(line)["step"] for line in new_lines if line] == [9, 10, 11]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--seed 1", "seed was 0 and is now 1"),
        ("--kappa 0.5", "kappa was 1.0 and is now 0.5"),
        ("--kernel rbf", "kernel was laplace and is now rbf"),
        ("--value-range 0 200", "was not this data"),
    ],
)
def test_resume_refuses_other_settings(run_directory, assert_refused, flags, expected):
    assert_refused(run_directory, expected, *flags.split())


def test_locked_directory_is_refused(run_directory, assert_refused):
    with filelock.FileLock(run_directory / ".lock"):
        assert_refused(run_directory, "in use", "--steps", 20)


@pytest.mark.parametrize("name", ["samples.png", "settings.json"])
def test_directory_with_unrelated_files_is_refused(tmp_path, assert_refused, name):
    (tmp_path / name).write_text('{"steps": 3}')
    assert_refused(tmp_path, "is not a run directory")
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    "corrupt",
    [lambda contents: contents[:-100], lambda contents: contents[:-9000] + bytes(4096) + contents[-4904:]],
    ids=["truncated", "zeroed block"],
)
def test_corrupt_checkpoint_is_refused(run_directory, assert_refused, corrupt):
    checkpoint_path = run_directory / "checkpoint.safetensors"
    checkpoint_path.write_bytes(corrupt(checkpoint_path.read_bytes()))
    assert_refused(run_directory, f"{checkpoint_path} is damaged")


def test_missing_checkpoint_is_refused(run_directory, assert_refused):
    (run_directory / "checkpoint.safetensors").unlink()
    assert_refused(run_directory, "is missing its checkpoint")


def test_checkpoint_that_contradicts_settings_file_is_refused(run_directory, refusal):
    settings_path = run_directory / "settings.json"
    document = json.loads(settings_path.read_text())
    document["model"]["time_steps"] = 9
    settings_path.write_text(json.dumps(document))
    expected = "trained with time_steps = 4"
    with pytest.raises(ValueError, match=expected):
        load(run_directory)
    assert expected in refusal(main, ["--settings", run_directory, "--out", run_directory, "--steps", 9])
