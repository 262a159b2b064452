"""Models that take a continuous context: what they learn, and how they are trained and sampled."""

import numpy as np
import pytest
import torch
from training.custom_runs import make_context
from training.helpers import (
    QUIET,
    TINY,
    TINY_LATENT,
    assert_identical,
    build_flags,
    make_images,
    make_tiny_settings,
    read_logged_steps,
)

from bsdegen_fast import BSDEGen, load, sample
from bsdegen_fast.train import main
from bsdegen_fast.training import PRESETS, TrainingStep, train

pytestmark = pytest.mark.usefixtures("no_plots")


def draw_bimodal_values(context, generator):
    """Two modes at 2c ± (c + 1) / 2, each with the standard deviation 0.1."""
    signs = 2 * torch.randint(2, context.shape, generator=generator) - 1
    return 2 * context + signs * (context + 1) / 2 + 0.1 * torch.randn(context.shape, generator=generator)


def test_model_learns_conditional_mean_spread_and_modes():
    generator = torch.Generator().manual_seed(0)
    context = 2 * torch.rand(5000, 1, generator=generator) - 1
    sizes = {"d_x": 2, "d_w": 1, "time_steps": 1, "y0_widths": (32, 32, 32), "z_widths": (8,)}
    settings = PRESETS["table"].changed(steps=500, batch_size=192, learning_rate=0.02, **sizes)
    step = TrainingStep(settings, draw_bimodal_values(context, generator), "cpu", context=context)
    for _ in range(settings.steps):
        step()

    for value in (-0.5, 0.0, 0.7):
        samples = step.sampler.sample(2000, seed=0, context=[value])
        half_gap = (value + 1) / 2
        assert samples.mean() == pytest.approx(2 * value, abs=0.1)
        assert samples.std() == pytest.approx((half_gap**2 + 0.01) ** 0.5, rel=0.2)
    between_modes = (samples - 2 * value).abs() < half_gap / 2
    assert between_modes.float().mean() < 0.15  # 0.38 for a normal distribution with the same spread


def test_latent_queue_pairs_each_latent_with_its_context():
    images = make_images()
    settings = make_tiny_settings(**TINY_LATENT, image_batch=4, learning_rate=1e-12, precision="full")
    step = TrainingStep(settings, images, "cpu", context=torch.arange(len(images)))
    for _ in range(6):
        step()
    latents, indices = step.loss.queue[0].split(4, dim=1)
    torch.testing.assert_close(latents, step.model.to_standard(images[indices[:, 0].long()]))


@pytest.mark.parametrize("changes", [{}, TINY_LATENT | {"image_batch": 4}])
def test_mmd_target_excludes_rows_whose_contexts_paths_take(monkeypatch, changes):
    images = make_images(100)
    step = TrainingStep(make_tiny_settings(**changes), images, "cpu", context=torch.arange(100))
    for _ in range(6):  # these fill the queue
        step()
    calls = []
    compute_terms = step.loss.compute_context_terms

    def record_contexts(rows, target):
        calls.append((set(rows.context.flatten().tolist()), set(target.context.flatten().tolist())))
        return compute_terms(rows, target)

    monkeypatch.setattr(step.loss, "compute_context_terms", record_contexts)
    step.batches.draw_indices = lambda _: step.batches._get_epoch_order(0)[None, -step.batches.rows_per_group :]
    step()
    path_contexts, target_contexts = calls[0]
    assert len(path_contexts) == 8
    assert len(target_contexts) >= 8
    assert path_contexts.isdisjoint(target_contexts)


def test_units_of_context_do_not_change_loss():
    context = make_context(768)
    rescaled_context = context * torch.logspace(-3, 3, 768) + torch.logspace(-3, 3, 768)
    losses = [TrainingStep(TINY, make_images(), "cpu", context=rows)() for rows in (context, rescaled_context)]
    torch.testing.assert_close(*losses)


def test_sample_depends_only_on_its_own_context():
    model = BSDEGen(make_tiny_settings(context_size=3).model)
    context = make_context()
    samples = model.sample(context=context.numpy(), seed=0)
    shared_samples = model.sample(len(context), seed=0, context=context[5])
    is_equal = (samples == shared_samples).flatten(1).all(1)
    assert is_equal.nonzero().flatten().tolist() == [5]
    assert_identical(model.sample(noise=model.draw_noise(len(context), seed=0, context=context)), samples)


@pytest.mark.parametrize(
    ("context_size", "context", "message"),
    [
        (3, None, "needs a context of 3 values"),
        (3, torch.zeros(4), r"shape \(3,\) or \(n, 3\), not \(4,\)"),
        (3, torch.zeros(5, 2), r"not \(5, 2\)"),
        (3, torch.zeros(4, 3), "5 samples need one context or 5, not 4"),
        (3, [0.0, float("inf"), 0.0], "must be finite"),
        (0, torch.zeros(3), "takes no context"),
    ],
)
def test_sample_rejects_invalid_context(context_size, context, message):
    model = BSDEGen(make_tiny_settings(context_size=context_size).model)
    with pytest.raises(ValueError, match=message):
        model.sample(5, context=context)


def test_repeated_table_rows_keep_their_contexts():
    values = torch.arange(3000.0)[:, None].repeat(1, 2)
    values[::7, 1] = torch.nan  # so that the column transform applies
    step = TrainingStep(TINY, values.numpy(), "cpu", context=values[:, 0])
    batch = step.batches.get_batch(step.batches.draw_indices(0))
    decoded = step.model.to_data(batch.values[0])
    torch.testing.assert_close(decoded[:, 0].float(), batch.context[0, :, 0], atol=20, rtol=0)


def test_commands_train_resume_and_sample_with_context_file(tmp_path, data_file, capsys):
    context_file = tmp_path / "context.npy"
    np.save(context_file, make_context().double().numpy())
    run_directory = tmp_path / "run"
    main(build_flags(data_file, run_directory, "--context", context_file, "--code-size", 0, "--steps", 2))
    main(["--out", str(run_directory), "--steps", "20", "--device", "cpu"])
    assert read_logged_steps(run_directory) == list(range(1, 21))
    assert (run_directory / "samples.png").is_file()

    arguments = [str(run_directory), "--device", "cpu", "--precision", "full", "--out"]
    sample.main([*arguments, str(tmp_path / "samples.npy"), "--context", str(context_file)])
    expected = load(run_directory).sample(seed=0, context=make_context()).mul(255).round().byte()
    assert_identical(torch.from_numpy(np.load(tmp_path / "samples.npy")), expected)

    with pytest.raises(SystemExit):
        sample.main([*arguments, str(tmp_path / "missing.npy")])
    assert "--context FILE.npy" in capsys.readouterr().err
    assert not (tmp_path / "missing.npy").exists()


def test_context_with_classes_raises(tmp_path):
    labels = torch.arange(40) % 2
    with pytest.raises(ValueError, match="one-hot"):
        train(
            TINY.changed(conditional=True), tmp_path, QUIET, data=make_images(), labels=labels, context=make_context()
        )
