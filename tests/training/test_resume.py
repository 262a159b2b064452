"""Extending a run, the settings that it resumes with, and fine-tuning."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from training.helpers import (
    QUIET,
    TINY_LATENT,
    TINY_MODEL,
    assert_identical,
    assert_same_run,
    build_flags,
    make_images,
    make_tiny_settings,
    read_checkpoint,
    read_checkpoint_step,
    read_metrics,
    train_on_images,
)

from bsdegen_fast import BSDEGen, load
from bsdegen_fast.train import main, parse_command, resolve_settings
from bsdegen_fast.training import PRESETS, read_settings, train, trainer

pytestmark = pytest.mark.usefixtures("no_plots")
NEGLIGIBLE_RATE = 1e-20  # a learning rate that changes no float32 weight


@pytest.fixture
def run_directory(tmp_path, data_file):
    main(build_flags(data_file, tmp_path / "run", "--steps", 2, "--kept-codes", 32))
    return tmp_path / "run"


@pytest.mark.parametrize(
    "changes", [{}, {"optimizer": "rmsprop", "ema_decay": 0.0}, {"alpha": 0.5, "encoder_widths": (8,)}, {"alpha": 0.5}]
)
def test_extended_run_equals_uninterrupted_run(tmp_path, changes):
    for name, steps in (("extended", 2), ("extended", 5), ("uninterrupted", 5)):
        train_on_images(tmp_path / name, make_tiny_settings(steps=steps, **changes))
    assert_same_run(tmp_path / "extended", tmp_path / "uninterrupted")
    assert read_settings(tmp_path / "extended").steps == 5


@pytest.mark.parametrize(
    ("create_optimizer", "state_key"),
    [(partial(torch.optim.SGD, momentum=0.9), "momentum_buffer"), (torch.optim.NAdam, "mu_product")],
    ids=["SGD", "NAdam"],
)
def test_torch_optimizer_resumes_exactly(tmp_path, monkeypatch, create_optimizer, state_key):
    monkeypatch.setattr(trainer, "build_optimizer", lambda model, _: create_optimizer(model.parameters(), lr=0.01))
    for name, steps in (("extended", 2), ("extended", 4), ("uninterrupted", 4)):
        train_on_images(tmp_path / name, make_tiny_settings(steps=steps))
    assert_same_run(tmp_path / "extended", tmp_path / "uninterrupted")
    assert any(name.endswith(state_key) for name in read_checkpoint(tmp_path / "uninterrupted"))


def test_extended_run_keeps_each_finished_model(tmp_path):
    file_names = {2: "model-step-0000002.safetensors", 4: "model-step-0000004.safetensors", 5: "model.safetensors"}
    expected_weights = {}
    for steps, file_name in file_names.items():
        model = train_on_images(tmp_path, make_tiny_settings(steps=steps, lr_schedule="linear"))
        expected_weights[file_name] = model.state_dict()
    assert {path.name for path in tmp_path.glob("model*")} == expected_weights.keys()
    for file_name, expected in expected_weights.items():
        assert_identical(load(tmp_path / file_name).state_dict(), expected)


def test_resume_uses_stored_settings_after_preset_changes(run_directory, monkeypatch, capsys):
    stored_settings = read_settings(run_directory)
    monkeypatch.setitem(PRESETS, "quick", PRESETS["quick"].changed(code_depth=1, learning_rate=1.0))
    main(["--preset", "quick", "--out", run_directory, "--steps=3", "--ema_decay", stored_settings.ema_decay])
    assert read_settings(run_directory) == stored_settings.changed(steps=3)
    assert "--preset has no effect" in capsys.readouterr().out


def test_resume_accepts_new_learning_rate(run_directory):
    key = "model.y0_net.0.weight"
    expected = read_checkpoint(run_directory)[key]
    main(["--out", run_directory, "--steps", 3, "--learning-rate", NEGLIGIBLE_RATE])
    assert [entry["learning_rate"] for entry in read_metrics(run_directory)] == [3e-3, 3e-3, NEGLIGIBLE_RATE]
    assert torch.equal(read_checkpoint(run_directory)[key], expected)


def test_resume_requires_data_that_was_passed_in_python(tmp_path, refusal):
    train_on_images(tmp_path, make_tiny_settings(steps=1))
    assert "passed in Python" in refusal(main, ["--settings", tmp_path, "--out", tmp_path])


def test_run_without_checkpoint_accepts_other_settings(tmp_path, data_file, refusal):
    assert "diverged" in refusal(main, build_flags(data_file, tmp_path, "--learning-rate", 1e29, "--quiet"))
    main(["--data", data_file, "--out", tmp_path, "--steps", 1, "--batch-size", 8])
    assert read_settings(tmp_path).learning_rate == PRESETS["quick"].learning_rate


def test_settings_file_reproduces_its_run(tmp_path, data_file):
    original = tmp_path / "original"
    coefficients = ("--kappa", json.dumps([0.5] * 36), "--volatility", "[[1, 0, 0], [1, 1, 0], [0, 0, 2]]")
    main(build_flags(data_file, original, "--steps", 3, "--code-size", 0, *coefficients))
    main(["--settings", original / "settings.json", "--out", tmp_path / "repeated", "--device", "cpu"])
    assert_same_run(tmp_path / "repeated", original)
    main(["--settings", original, "--out", original, "--steps", 4])
    assert read_checkpoint_step(original) == 4


@pytest.mark.parametrize("source_name", ["", "model.safetensors"])
def test_fine_tuning_starts_from_ema_weights_and_resumes_without_source(run_directory, tmp_path, source_name):
    source_model = load(run_directory)
    new_images = make_images(seed=1)
    np.save(tmp_path / "new.npy", new_images.numpy())
    tuned_directory = tmp_path / "tuned"
    arguments = ["--init-from", run_directory / source_name, "--data", tmp_path / "new.npy", "--out", tuned_directory]
    arguments += ["--batch-size", 16, "--learning-rate", NEGLIGIBLE_RATE, "--time-steps", 6, "--device", "cpu"]
    main([*arguments, "--steps", 1])

    for ema in (True, False):
        tuned_model = load(tuned_directory, ema=ema)
        torch.testing.assert_close(tuned_model.state_dict(), source_model.state_dict(), rtol=0, atol=1e-18)
    assert tuned_model.config.d_x == 3
    assert tuned_model.config.n_steps == 6
    assert len(read_metrics(tuned_directory)) == 1
    queue = read_checkpoint(tuned_directory)["objective.codes"][0]
    distances = torch.cdist(queue, source_model.to_standard(new_images)).amin(1)
    assert distances.max() < 0.05  # the queue holds the new images' latents. Noise would be about 6 away

    run_directory.rename(tmp_path / "moved")
    main([*arguments, "--steps", 2])
    assert len(read_metrics(tuned_directory)) == 2


def test_fine_tuning_keeps_embedding_of_known_class(tmp_path):
    source_path = tmp_path / "source.safetensors"
    source_model = BSDEGen(make_tiny_settings(conditional=True, class_names=("b", "z")).model)
    source_model.save(source_path)
    settings = make_tiny_settings(steps=1, conditional=True, learning_rate=NEGLIGIBLE_RATE, init_from=source_path)
    tuned_model = train_on_images(tmp_path / "run", settings, labels=np.array(["a", "b", "c", "c"] * 10))
    assert torch.equal(tuned_model.classes.weight[1], source_model.classes.weight[0])
    assert tuned_model.classes.shares.tolist() == [0.25, 0.25, 0.5]


def test_fine_tuning_refuses_other_shape(tmp_path):
    source_path = tmp_path / "source.safetensors"
    BSDEGen(TINY_MODEL).save(source_path)
    with pytest.raises(ValueError, match=r"generates the shape \(1, 6, 6\), and the data has \(3,\)"):
        train(make_tiny_settings(init_from=source_path), tmp_path / "run", QUIET, data=torch.randn(9, 3))


def test_fine_tuning_refuses_other_decoder(tmp_path):
    source_path = tmp_path / "source.safetensors"
    BSDEGen(make_tiny_settings(**TINY_LATENT).model).save(source_path)
    settings = make_tiny_settings(**TINY_LATENT, decoder="modulated", init_from=str(source_path))
    with pytest.raises(ValueError, match="needs --decoder additive"):
        train_on_images(tmp_path / "run", settings)


@pytest.mark.parametrize("file_name", ["author.pt", "model.safetensors"])
def test_fine_tuning_paper_model_uses_paper_optimizer_and_loss(tmp_path, data_file, file_name):
    source_path = tmp_path / file_name
    model = BSDEGen(TINY_MODEL)
    if file_name == "author.pt":
        torch.save(nn.ModuleDict({"y0_nn": model.y0_net, "z_nn": model.z_net}).state_dict(), source_path)
    else:
        model.save(source_path)
    arguments = ["--init-from", source_path, "--data", data_file, "--steps", 7, "--out", tmp_path / "run"]
    settings = resolve_settings(parse_command([str(argument) for argument in arguments]))
    assert settings.optimizer == "rmsprop"
    assert settings.learning_rate == 1e-4
    assert settings.steps == 7
    assert settings.loss == PRESETS["paper"].loss
