"""What a custom loop and custom modules rely on: validation passes, frozen modules and inherited signal handlers."""

import signal

import pytest
import torch
from torch import nn

from bsdegen_fast import BSDEGen
from bsdegen_fast.training import PRESETS, LatentLoss, TrainingStep
from bsdegen_fast.training.signals import list_termination_signals


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("is_grad_enabled", [False, True])
def test_latent_queue_changes_only_in_training_pass(is_training, is_grad_enabled):
    images = torch.rand(4, 1, 8, 8)
    model = BSDEGen(PRESETS["quick"].fitted_to(images).model)
    loss = LatentLoss(model, images, paths=8).train(is_training)
    initial_queue = loss.queue.clone()
    with torch.set_grad_enabled(is_grad_enabled):
        loss(images)
    has_changed = not torch.equal(loss.queue, initial_queue)
    assert has_changed == (is_training and is_grad_enabled)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_batch_norm_in_eval_mode_is_updated_unless_frozen(is_frozen):
    batch_norm = nn.BatchNorm1d(32).requires_grad_(not is_frozen).eval()
    y0_net = nn.Sequential(batch_norm, nn.Linear(32, 2))
    step = TrainingStep(PRESETS["table"].changed(batch_size=8), torch.randn(20, 2), "cpu", y0_net=y0_net)
    step()
    is_unchanged = torch.equal(batch_norm.running_var, torch.ones(32))
    assert is_unchanged == is_frozen


def test_sighup_stays_ignored_under_nohup():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert list_termination_signals() == [signal.SIGTERM]
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
