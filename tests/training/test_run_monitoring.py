"""A run logs its progress, saves on a timer, and detects divergence."""

import json

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training.helpers import (
    QUIET,
    build_flags,
    make_images,
    make_tiny_settings,
    read_checkpoint,
    read_checkpoint_step,
    read_losses,
    train_on_images,
)

from bsdegen_fast import BSDEGen
from bsdegen_fast.evaluation.quick import QuickDistance, QuickMMD
from bsdegen_fast.train import main
from bsdegen_fast.training import RunError, RunOptions, recorder, train
from bsdegen_fast.training.progress import describe_regression

pytestmark = pytest.mark.usefixtures("no_plots")


class NanAtStepFive(torch.nn.Linear):
    """Gives a NaN gradient for the fifth full batch, and with `has_nan_output` a NaN output too."""

    def __init__(self, has_nan_output):
        super().__init__(3, 36)
        self.has_nan_output = has_nan_output
        self.batch_count = 0

    def forward(self, x):
        y = super().forward(x)
        if len(x) == 16:
            self.batch_count += 1
        if self.batch_count != 5 or not self.training:
            return y
        y.register_hook(lambda gradient: gradient * torch.nan)
        return y * torch.nan if self.has_nan_output else y


@pytest.mark.parametrize(
    ("has_nan_output", "expected"), [(True, "the loss of step 5 is nan"), (False, "no longer finite")]
)
def test_nan_leaves_last_finite_checkpoint(tmp_path, has_nan_output, expected):
    options = RunOptions(device="cpu", checkpoint_every=1, quiet=True)
    with pytest.raises(RunError, match=f"{expected}; the checkpoint of step 4 is intact"):
        train(make_tiny_settings(), tmp_path, options, data=make_images(), y0_net=NanAtStepFive(has_nan_output))
    assert read_checkpoint_step(tmp_path) == 4
    assert all(tensor.isfinite().all() for tensor in read_checkpoint(tmp_path).values())
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


@pytest.mark.parametrize("data", [make_images(), torch.randn(40, 3)], ids=["pixels", "vectors"])
@pytest.mark.parametrize("bias", [1e25, torch.inf])
def test_overflow_of_y_raises(tmp_path, data, bias):
    y0_net = torch.nn.Linear(3, data[0].numel())
    y0_net.bias.detach().fill_(bias)
    with pytest.raises(RunError, match="diverged"):
        train(make_tiny_settings(clip_pixels=bias == torch.inf), tmp_path, QUIET, data=data, y0_net=y0_net)


def test_timer_triggers_checkpoints_and_previews(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(recorder, "_MAX_CHECKPOINT_TIME_FRACTION", 1e9)
    monkeypatch.setattr(recorder, "_MAX_PREVIEW_TIME_FRACTION", 1e9)
    with pytest.raises(RunError, match="the checkpoint of step 4 is intact"):
        train_on_images(tmp_path, y0_net=NanAtStepFive(has_nan_output=True))
    assert len(list((tmp_path / "samples").iterdir())) == 4


def test_tensorboard_receives_losses_and_samples(tmp_path):
    options = RunOptions(device="cpu", tensorboard=True, quiet=True)
    train(make_tiny_settings(), tmp_path, options, data=make_images())
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == read_losses(tmp_path)
    assert events.Images("samples")[0].step == 6


@pytest.mark.parametrize(("learning_rate", "diverges"), [(1e-3, False), (10, True)])
def test_diverged_run_prints_warning_instead_of_done(tmp_path, capsys, learning_rate, diverges):
    np.save(tmp_path / "data.npy", torch.randn(200, 2).numpy())
    arguments = build_flags(tmp_path / "data.npy", tmp_path / "run", "--preset", "table", "--ema-decay", 0)
    main([*arguments, "--steps", 40, "--learning-rate", 0.01])
    capsys.readouterr()
    main([*arguments, "--steps", 45, "--learning-rate", learning_rate])
    output = capsys.readouterr()
    assert ("Done" in output.out) != diverges
    assert ("training diverged: the quick MMD" in output.err) == diverges


@pytest.mark.parametrize(("worst_class_mmd", "is_reported"), [(0.05, False), (0.6, True)])
def test_single_diverged_class_is_reported(tmp_path, worst_class_mmd, is_reported):
    entry = {"step": 9, "quick_mmd": worst_class_mmd / 4, "worst_class": worst_class_mmd, "median_class": 0.01}
    (tmp_path / "quick_mmd.jsonl").write_text(json.dumps(entry))
    message = describe_regression(tmp_path) or ""
    assert ("for one class" in message) == is_reported


def test_quick_mmd_is_near_zero_for_real_rows_and_grows_with_shift():
    model = BSDEGen(make_tiny_settings(shape=(3,), conditional=True, class_names=("a", "b")).model)
    quick_mmd = QuickMMD(model, torch.randn(2000, 3), torch.arange(2000) % 2)

    def measure_shifted_class(shift):
        """The MMD of class b, whose samples are shifted. Those of class a are not."""
        shifts = {"a": 0.0, "b": shift}
        model.export_chunks = lambda count, _, class_name: [torch.randn(count, 3) + shifts[class_name]]
        unshifted_mmd, shifted_mmd = quick_mmd.measure()
        assert abs(unshifted_mmd) < 0.03
        return shifted_mmd

    assert abs(measure_shifted_class(0.0)) < 0.03
    assert 0.03 < measure_shifted_class(1.0) < measure_shifted_class(3.0) / 2


def test_quick_distance_baseline_matches_real_rows():
    values = torch.randn(30_000, 3)
    model = BSDEGen(make_tiny_settings(shape=(3,)).model)
    model.export_chunks = lambda count, *_: iter([torch.randn(count, 3)])
    small_estimate = QuickDistance(model, values, 0)
    large_estimate = QuickDistance(model, values, 1e9)
    assert small_estimate.count == 64
    assert large_estimate.count == 4096
    assert large_estimate.baseline < small_estimate.baseline / 10
    assert large_estimate.measure() < small_estimate.baseline / 10
