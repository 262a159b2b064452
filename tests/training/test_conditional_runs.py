"""Training and sampling by class."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from training.helpers import (
    QUIET,
    assert_same_run,
    build_flags,
    make_images,
    make_tiny_settings,
    run_command,
    wait_for_exit_codes,
)

from bsdegen_fast import fused_mmd, sample
from bsdegen_fast.train import main
from bsdegen_fast.training import PRESETS, train
from bsdegen_fast.training.batches import BatchSampler
from bsdegen_fast.training.distributed import DistributedContext

pytestmark = pytest.mark.usefixtures("no_plots")

CPU = torch.device("cpu")


def test_conditional_run_on_two_ranks_resumes_exactly(tmp_path):
    labelled_file = tmp_path / "data.npz"
    np.savez(labelled_file, x=make_images().numpy(), y=np.array([0, 2] * 20))  # there is no class 1
    extended_run = tmp_path / "extended"
    uninterrupted_run = tmp_path / "uninterrupted"
    for run, steps in ((extended_run, 2), (extended_run, 4), (uninterrupted_run, 4)):
        flags = build_flags(labelled_file, run, "--steps", steps, "--conditional", "--global-mmd", "--batch-size", 32)
        assert wait_for_exit_codes(2, tmp_path, run_command, flags) == [0, 0]
    assert_same_run(extended_run, uninterrupted_run)


def draw_batch_labels(labels, batch_size, position, rank):
    settings = make_tiny_settings(batch_size=batch_size, conditional=True)
    sampler = BatchSampler(settings, labels, labels, DistributedContext(CPU, rank, 2))
    return labels[sampler.draw_indices(position)]


@given(class_count=st.integers(1, 40), batch_size=st.integers(2, 200), position=st.integers(0, 10**9))
def test_batch_has_one_class_per_group_and_same_classes_on_each_rank(class_count, batch_size, position):
    labels = 3 * torch.randint(class_count, (100,))
    batch_labels = draw_batch_labels(labels, batch_size, position, rank=0)
    group_count, group_size = batch_labels.shape
    assert group_size >= 2
    assert batch_size - group_count < batch_labels.numel() <= batch_size
    assert (batch_labels == batch_labels[:, :1]).all()
    assert len(batch_labels[:, 0].unique()) == group_count
    assert torch.equal(batch_labels, draw_batch_labels(labels, batch_size, position, rank=1))


def test_quick_preset_learns_each_class_of_vectors(tmp_path):
    class_names = np.array(["a", "b", "c"])
    labels = torch.arange(900) % 3
    values = 100 * torch.randn(900, 20) + 1000 * torch.eye(3, 20)[labels]
    settings = PRESETS["quick"].changed(conditional=True, steps=120, batch_size=192)
    model = train(settings, tmp_path, QUIET, data=values, labels=class_names[labels])
    for label, name in enumerate(class_names.tolist()):
        samples = model.sample(300, seed=0, labels=name)
        same_class_distance = fused_mmd(samples, values[labels == label], "energy")
        other_class_distance = fused_mmd(samples, values[labels == (label + 1) % 3], "energy")
        assert same_class_distance < other_class_distance / 10


def test_quick_preset_learns_overlapping_classes_without_bias(tmp_path):
    labels = torch.arange(8000) % 2
    values = torch.randn(8000, 1) + labels[:, None]
    settings = PRESETS["quick"].changed(conditional=True, y0_widths=(32, 32), steps=250, batch_size=512)
    model = train(settings, tmp_path, QUIET, data=values, labels=labels)
    mean_difference = model.sample(8000, seed=0, labels=1).mean() - model.sample(8000, seed=0, labels=0).mean()
    standard_error = (2 / 4000 + 2 / 8000) ** 0.5  # of two means of data and two of samples
    assert mean_difference == pytest.approx(1, abs=4 * standard_error)


def test_sample_command_selects_class_by_name_or_index(tmp_path, refusal):
    run = tmp_path / "run"
    output_file = tmp_path / "samples.npy"
    settings = make_tiny_settings(steps=1, conditional=True)
    model = train(settings, run, QUIET, data=make_images(), labels=np.array(["x", "w"] * 20))
    for label, class_index in (("x", 1), ("1", 1), ("w", 0)):
        sample.main([str(run), "--label", label, "--count", "2", "--device", "cpu", "--out", str(output_file)])
        np.testing.assert_array_equal(np.load(output_file), next(model.export_chunks(2, labels=class_index)))

    output_directory = tmp_path / "images"
    message = refusal(sample.main, [run, "--label", 7, "--out", output_directory])
    assert "no class '7'; its classes are 0 w, 1 x" in message
    assert not output_directory.exists()


def test_conditional_training_requires_labels(tmp_path, data_file, refusal):
    assert "needs labelled data" in refusal(main, build_flags(data_file, tmp_path, "--conditional"))
