"""Training measures the precision of |Z| again as the weights change, and resumes in the stored precision."""

import pytest
import torch
from torch import nn
from training.helpers import make_images, make_tiny_settings

from bsdegen_fast import BSDEGen
from bsdegen_fast.backends import import_backend_module
from bsdegen_fast.euler import fastest_precision
from bsdegen_fast.training import TrainingStep
from bsdegen_fast.training.precision_monitor import CHECKPOINT_KEY, is_measurement_due

SETTINGS = make_tiny_settings(time_steps=64, kappa=0.3, d_w=15, z_widths=(8, 32), learning_rate=1e-5, batch_size=4)
FASTEST_PRECISION = fastest_precision("cpu", "cpp", steps=64)
FIRST_MEASUREMENT_STEP = next(filter(is_measurement_due, range(1000)))

pytestmark = pytest.mark.skipif(FASTEST_PRECISION == "full", reason="this processor has no lower precision")


def build_step():
    return TrainingStep(SETTINGS, make_images(), "cpu")


@torch.no_grad()
def add_cancellation(model):
    """Adds to Z a large difference of two equal features, which no lower precision resolves."""
    z_net = model.z_net
    for parameter in z_net[2].parameters():
        parameter[1] = parameter[0]
    z_net[3].p = 0.0
    z_net[-1].weight[:, :2] += torch.tensor([100.0, -100.0])


def copy_state(step):
    return {name: tensor.clone() for name, tensor in step.state_dict().items()}


def test_precision_rises_at_next_measurement(monkeypatch):
    step = build_step()
    add_cancellation(step.model)
    head = import_backend_module("cpp", "head")
    original_forward = head.forward
    used_precisions = []

    def record_precision(*arguments):
        used_precisions.append(arguments[4])
        return original_forward(*arguments)

    monkeypatch.setattr(head, "forward", record_precision)
    for _ in range(FIRST_MEASUREMENT_STEP):
        step()
    assert used_precisions == [FASTEST_PRECISION] * FIRST_MEASUREMENT_STEP
    step()
    assert used_precisions[-1] == step.model.precision == step.sampler.precision == "full"


def test_resumed_step_equals_uninterrupted_step():
    uninterrupted = build_step()
    add_cancellation(uninterrupted.model)  # a measurement at the resumed step would now give another precision
    uninterrupted()
    resumed = build_step()
    resumed.model.z_net[3].p = 0.0
    resumed.load_state_dict(copy_state(uninterrupted))
    assert resumed.model.precision == FASTEST_PRECISION
    for _ in range(FIRST_MEASUREMENT_STEP + 1):
        assert resumed() == uninterrupted()
    assert resumed.model.precision == "full"


def test_checkpoint_without_precision_is_measured():
    step = build_step()
    add_cancellation(step.model)
    checkpoint = copy_state(step)
    del checkpoint[CHECKPOINT_KEY]
    step.load_state_dict(checkpoint)
    assert step.model.precision == "full"


def test_measurement_preserves_buffers_and_rng_state():
    y0_net = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 36))
    model = BSDEGen(SETTINGS.model, precision="int8", y0_net=y0_net)
    expected_rng_state = torch.get_rng_state()
    assert model.running_precision(16) == FASTEST_PRECISION
    assert y0_net[0].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), expected_rng_state)


def test_measurement_interval_is_bounded():
    steps = torch.tensor([0, *filter(is_measurement_due, range(2000))])
    assert steps.diff().max() == 128  # as docs/precision.md specifies
