"""The training step: its equality in `train` and `TrainingStep`, its optimiser, batches, settings and precision."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from training.helpers import (
    QUIET,
    TINY_LATENT,
    assert_identical,
    make_images,
    make_tiny_settings,
    read_checkpoint,
    read_losses,
)

from bsdegen_fast.backends.pytorch import head
from bsdegen_fast.euler import fastest_precision
from bsdegen_fast.training import PRESETS, TrainingStep, TrainSettings, train
from bsdegen_fast.training.batches import BatchSampler
from bsdegen_fast.training.distributed import DistributedContext
from bsdegen_fast.training.optimizers import build_optimizer
from bsdegen_fast.training.unused_settings import find_unused_settings

pytestmark = pytest.mark.usefixtures("no_plots")
CPU = torch.device("cpu")
LARGE_Z = {"time_steps": 64, "d_w": 15, "z_widths": (8, 32)}  # a small Z is always computed in full precision


def build_step(**changes):
    return TrainingStep(make_tiny_settings(**changes), make_images(), CPU)


def compute_first_losses(precision="full", **changes):
    step = build_step(precision=precision, **changes)
    return [float(step()) for _ in range(2)]


@pytest.mark.parametrize(
    ("settings", "values"),
    [
        (make_tiny_settings(), make_images()),
        (make_tiny_settings(**TINY_LATENT, optimizer="muon", local_mmd=True), make_images()),
        (make_tiny_settings(conditional=True, batch_size=32), make_images()),
        (make_tiny_settings(), make_images().flatten(1)[:, :3] / 7),
        (PRESETS["quick"].changed(batch_size=8), make_images()),
    ],
    ids=["pixels", "latent", "conditional", "vectors", "quick preset"],
)
def test_train_and_training_step_give_identical_weights(tmp_path, settings, values):
    settings = settings.changed(steps=3, lr_schedule="cosine")
    labels = torch.arange(len(values)) % 2
    model = train(settings, tmp_path, QUIET, data=values, labels=labels)
    step = TrainingStep(settings, values, CPU, labels=labels)
    losses = [(step_number, float(step())) for step_number in (1, 2, 3)]

    assert losses == read_losses(tmp_path)
    assert_identical(step.state_dict(), read_checkpoint(tmp_path))
    assert_identical(step.sampler.state_dict(), model.state_dict())


def test_step_preserves_global_torch_state():
    expected_rng_state = torch.get_rng_state()
    build_step(y0_network="conv")()
    assert torch.equal(torch.get_rng_state(), expected_rng_state)
    assert not torch.backends.cudnn.deterministic


@pytest.mark.parametrize("gradient_scale", [1.0, 1e-7])
def test_fused_rmsprop_matches_torch(gradient_scale):
    """At 1e-7 the gradients are as small as the paper's, and the result depends on where ε is added."""
    actual = nn.Parameter(torch.zeros(37, 5))
    expected = nn.Parameter(torch.zeros(37, 5))
    fused_optimizer = build_optimizer(nn.ParameterList([actual]), TrainSettings())
    torch_optimizer = torch.optim.RMSprop([expected], 1e-4)
    for _ in range(50):
        actual.grad = expected.grad = gradient_scale * torch.randn(37, 5)
        fused_optimizer.step()
        torch_optimizer.step()
    torch.testing.assert_close(actual, expected, rtol=0, atol=50 * 1e-3 * 2**-21)  # 50 steps of ≤ 1e-3, 4 ulp each


@pytest.mark.parametrize(("schedule", "factors"), [("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])])
def test_learning_rate_follows_schedule(schedule, factors):
    step = build_step(steps=3, lr_schedule=schedule, learning_rate=0.01)
    for factor in factors:
        step()
        assert step.optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * factor)


def test_ema_follows_its_formula():
    step = build_step(ema_decay=0.25)
    weight = step.model.y0_net[0].weight.detach()
    expected = weight.clone()
    for decay in (1 / 10, 2 / 11, 0.25, 0.25):
        step()
        expected = decay * expected + (1 - decay) * weight
    torch.testing.assert_close(step.sampler.y0_net[0].weight, expected)


def build_batch_sampler(row_count, batch_size):
    settings = make_tiny_settings(batch_size=batch_size)
    return BatchSampler(settings, torch.zeros(row_count, 1), None, DistributedContext(CPU))


@given(row_count=st.integers(1, 30), batch_size=st.integers(2, 70))
def test_row_order_is_whole_epochs_for_any_batch_size(row_count, batch_size):
    (order,) = build_batch_sampler(row_count, 400 * row_count).draw_indices(0)
    assert (order.view(-1, row_count).sort().values == torch.arange(row_count)).all()
    sampler = build_batch_sampler(row_count, batch_size)
    for start in range(0, 5 * batch_size, batch_size):
        assert torch.equal(sampler.draw_indices(start)[0], order[start : start + batch_size])


@pytest.mark.parametrize(
    "changes",
    [
        {"seed": 1},
        {"optimizer": "rmsprop"},
        {"learning_rate": 1e-3},
        {"clip_pixels": True},
        {"drift_samples": 2},
        {"estimator": "biased"},
        {"bandwidths": (3.0,)},
        {"relative_bandwidths": (0.5,)},
        {"activation": "silu"},
        {"dropout": 0.0},
        {"head_scale": 0.1},
        {"y0_orthant_bits": 2},
        {"kernel": "rbf"},
        {"kernel": "laplace"},
        {"kernel": "imq"},
        {"kernel": "polynomial"},
        {"kernel": "energy", "relative_bandwidths": (0.5,)},
    ],
    ids=str,
)
def test_setting_changes_loss(changes):
    losses = compute_first_losses(**changes)
    assert torch.tensor(losses).isfinite().all()
    assert losses != compute_first_losses()


ALTERNATIVE_VALUES = {
    "activation": "tanh",
    "beta": 2.0,
    "class_contrast": 0.5,
    "clip_pixels": True,
    "code_channels": 4,
    "code_depth": 2,
    "code_noise": 0.4,
    "decoder": "modulated",
    "dropout": 0.5,
    "grain_spread": 0.1,
    "horizon": 3.0,
    "feature_batch": 4,
    "feature_start": 1,
    "image_batch": 4,
    "kept_codes": 40,
    "label_column": "a",
    "local_mmd": True,
    "patch_weight": 2.0,
    "relative_bandwidths": (0.2,),
    "repulsion": 0.5,
    "texture_weight": 1.0,
    "time_steps": 7,
    "y0_channels": 4,
    "y0_orthant_bits": 2,
    "y0_widths": (5,),
    "z_channels": 4,
    "z_widths": (5,),
}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        TINY_LATENT | {"bandwidths": (1.0,)},
        TINY_LATENT | {"decoder": "denoising"},
        {"times": (0, 0.5, 1), "y0_network": "conv", "z_network": "conv"},
    ],
    ids=["pixels", "latent", "denoising", "convolutions"],
)
def test_unused_settings_do_not_change_loss(changes):
    unused_names = find_unused_settings(make_tiny_settings(**changes))
    alternatives = {name: ALTERNATIVE_VALUES[name] for name in unused_names}
    assert compute_first_losses("auto", **changes | alternatives) == compute_first_losses("auto", **changes)


def test_relative_bandwidths_are_multiples_of_rms_distance():
    step = build_step(relative_bandwidths=(0.5, 2.0))
    distances = torch.pdist(make_images().flatten(1) / 127.5)
    rms_distance = float(distances.square().mean().sqrt())
    assert step.loss.bandwidths == pytest.approx((0.5 * rms_distance, 2 * rms_distance), rel=1e-5)


@pytest.mark.parametrize(("precision", "lowest_allowed"), [("half", "half"), ("int8", "int8"), ("auto", "int8")])
def test_lower_precision_runs_if_hardware_supports_it(precision, lowest_allowed):
    is_supported = fastest_precision(CPU, steps=64, allowed=lowest_allowed) != "full"
    changes_loss = compute_first_losses(precision, **LARGE_Z) != compute_first_losses("full", **LARGE_Z)
    assert changes_loss == is_supported


@pytest.mark.parametrize(
    ("custom_modules", "is_stepwise"),
    [
        ({}, False),
        ({"z_net": nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 540))}, False),
        ({"z_net": nn.Sequential(nn.Linear(4, 540), nn.Tanh())}, True),
        ({"generator": lambda t, x, y, z: -y}, True),
    ],
)
def test_custom_modules_determine_precision(custom_modules, is_stepwise):
    step = TrainingStep(make_tiny_settings(**LARGE_Z, kappa=0.3), make_images(), CPU, **custom_modules)
    assert step.model.is_stepwise == is_stepwise
    assert step.model.precision == ("full" if is_stepwise else fastest_precision(CPU, steps=64))


@pytest.mark.parametrize(
    ("changes", "expected", "head_call_count"),
    [
        ({}, "int8", 1),
        ({"time_steps": 40, "batch_size": 2}, "full", 1),
        ({"kappa": 0.0}, "full", 0),
        ({"time_steps": 20}, "half", 1),
    ],
)
def test_reported_precision_is_used_by_head(monkeypatch, changes, expected, head_call_count):
    formats = {"full": torch.float32, "half": torch.float16, "int8": torch.int8}
    monkeypatch.setattr(head, "native_formats", lambda _: formats)
    step = TrainingStep(make_tiny_settings(**LARGE_Z | changes), make_images(), CPU, backend="torch")
    used_precisions = []
    original_forward = head.forward

    def record_precision(*arguments):
        used_precisions.append(arguments[4])
        return original_forward(*arguments)

    monkeypatch.setattr(head, "forward", record_precision)
    step()
    assert step.model.precision == expected
    assert used_precisions == [expected] * head_call_count
