"""Run directories and model files of every format version stay readable. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from training.helpers import read_losses

from bsdegen_fast import load, train
from bsdegen_fast.model.file_format import FORMAT_VERSION, read_settings_file
from bsdegen_fast.testing.bounds import EULER_BOUNDS
from bsdegen_fast.training import TrainSettings, read_settings

pytestmark = pytest.mark.usefixtures("no_plots")

FIXTURES = Path(__file__).parents[1] / "fixtures"
V1 = FIXTURES / "format-1"
V1_NETWORKS = FIXTURES / "format-1-networks"
V1_IMAGES = V1 / "images.npy"
LATENT = {"code_size": 4}
ENCODER = {"alpha": 0.5}


def copy_run(source, tmp_path):
    return Path(shutil.copytree(source, tmp_path / "run"))


def run_train_command(*arguments):
    train.main([str(argument) for argument in arguments])


def assert_resumes_with_stored_losses(fixture, tmp_path, *flags):
    """next.json holds the two losses that follow the checkpoint."""
    run = copy_run(fixture / "run", tmp_path)
    for steps in (3, 4):  # the second launch reads what the first has migrated
        run_train_command("--out", run, "--steps", steps, "--data", V1_IMAGES, "--device", "cpu", *flags)
    actual = [loss for _, loss in read_losses(run)[2:]]
    expected = json.loads((fixture / "next.json").read_text())
    _, gradient_bound = EULER_BOUNDS["full"]
    assert actual == pytest.approx(expected, rel=gradient_bound)


@pytest.mark.parametrize("weights", ["ema", "raw"])
def test_v1_run_gives_stored_outputs(weights):
    expected = load_file(V1 / "expected.safetensors")
    model = load(V1 / "run", ema=weights == "ema")
    _, y = model(expected["x0"], expected["dw"])
    torch.testing.assert_close(y, expected[f"y_{weights}"])


def test_v1_run_resumes(tmp_path):
    run = copy_run(V1 / "run", tmp_path)
    run_train_command("--out", run, "--steps", 5, "--data", V1_IMAGES)
    losses = read_losses(run)
    assert losses[:3] == read_losses(V1 / "run")
    assert [step for step, _ in losses] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", ["code", "pixels"])
def test_v1_conditional_convolutional_run_gives_stored_outputs(name):
    model = load(V1_NETWORKS / name)
    expected = load_file(V1_NETWORKS / f"{name}.safetensors")
    _, y = model(expected["x0"], expected["dw"], labels=expected["labels"])
    torch.testing.assert_close(y, expected["y"])
    torch.testing.assert_close(model.to_data(y, expected.get("grain")), expected["images"])
    torch.testing.assert_close(model.to_standard(expected["images"]), expected["encoded"])


@pytest.mark.parametrize("name", ["code", "pixels"])
def test_v1_conditional_convolutional_run_resumes(tmp_path, name):
    run = copy_run(V1_NETWORKS / name, tmp_path)
    run_train_command("--settings", run, "--out", run, "--steps", 4, "--data", V1_NETWORKS / "images.npz")
    assert read_losses(run)[:-1] == read_losses(V1_NETWORKS / name)


def test_v1_model_file_gives_stored_images():
    model = load(V1_NETWORKS / "code-model.safetensors")
    expected = load_file(V1_NETWORKS / "code.safetensors")
    _, y = model(expected["x0"], expected["dw"], labels=expected["labels"])
    torch.testing.assert_close(model.to_data(y, expected["grain"]), expected["images"])


@pytest.mark.parametrize("name", ["format-3", "format-3-denoising"])
def test_v3_model_file_gives_stored_images(name):
    model = load(FIXTURES / name / "run/model.safetensors")
    expected = load_file(FIXTURES / name / "expected.safetensors")
    torch.testing.assert_close(model.to_data(expected["y"], expected["noise"]), expected["images"])


@pytest.mark.parametrize("name", ["format-1", "format-1-networks", "format-2", "format-3"])
def test_defaults_equal_those_of_earlier_versions(tmp_path, name):
    defaults = json.loads((FIXTURES / name / "defaults.json").read_text())
    (tmp_path / "settings.json").write_text(json.dumps({"format_version": 1} | defaults))
    assert read_settings(tmp_path) == TrainSettings()


def test_v4_run_has_no_context_field_or_custom_function(tmp_path):
    run = copy_run(FIXTURES / "format-4-table/run", tmp_path)
    settings = read_settings(run)
    _, record = read_settings_file(run / "settings.json")
    assert settings.context is None
    assert (settings.model.context_size, settings.model.is_field, settings.model.latent_shape) == (0, False, ())
    assert (record.objective, record.context_fingerprint) == ((), "")
    assert load(run / "model.safetensors").config == settings.model


def test_v5_run_with_context_gives_stored_samples_and_losses(tmp_path):
    fixture = FIXTURES / "format-5-context"
    expected = load_file(fixture / "expected.safetensors")
    model = load(fixture / "run/model.safetensors")
    _, y = model(expected["x0"], expected["dw"], context=expected["context"])
    torch.testing.assert_close(y, expected["y"])
    assert_resumes_with_stored_losses(fixture, tmp_path, "--context", fixture / "context.npy")


def test_v6_run_with_orthants_gives_stored_samples_and_losses(tmp_path):
    fixture = FIXTURES / "format-6-orthants"
    expected = load_file(fixture / "expected.safetensors")
    _, y = load(fixture / "run/model.safetensors")(expected["x0"], expected["dw"])
    torch.testing.assert_close(y, expected["y"])
    assert_resumes_with_stored_losses(fixture, tmp_path)


def test_load_rejects_newer_version(tmp_path):
    newer_version = FORMAT_VERSION + 1
    run = copy_run(V1 / "run", tmp_path)
    settings_file = run / "settings.json"
    settings = json.loads(settings_file.read_text())
    settings_file.write_text(json.dumps(settings | {"format_version": newer_version}))
    with pytest.raises(ValueError, match=f"format version {newer_version}"):
        load(run)


def test_resuming_finished_run_writes_missing_model_file(tmp_path):
    run = copy_run(V1 / "run", tmp_path)
    run_train_command("--settings", run, "--out", run, "--data", V1_IMAGES)
    expected = load(V1 / "run").sample(3, seed=0)
    assert torch.equal(load(run / "model.safetensors").sample(3, seed=0), expected)


@pytest.mark.parametrize(
    ("version", "model", "loss", "expected_beta", "expected_bandwidth", "expected_spread"),
    [
        (1, LATENT | ENCODER, {"kernel": "laplace", "beta": 2}, 0.006, 2, 0.6),
        (1, LATENT | ENCODER, {}, 0.003, 7, 0.6),
        (1, LATENT, {"kernel": "rbf", "beta": 1}, None, 7, 0.6),
        (1, LATENT | ENCODER | {"shape": [7]}, {"kernel": "rbf", "beta": 2}, 2, 2, 0.6),
        (2, LATENT, {"code_narrowing": 7, "late_step": 8, "late_spread": 0.9}, None, 1, 0.9),
        (2, {}, {"code_narrowing": 7, "late_step": 9}, None, 2, 0.6),
    ],
)
def test_migration_preserves_loss(tmp_path, version, model, loss, expected_beta, expected_bandwidth, expected_spread):
    settings = {"format_version": version, "model": model, "loss": loss | {"relative_bandwidths": [2]}}
    settings_file = tmp_path / "settings.json"
    settings_file.write_text(json.dumps(settings))
    save_file({"progress.step": torch.tensor(8)}, tmp_path / "checkpoint.safetensors")

    migrated = read_settings(settings_file).loss
    assert migrated.beta == expected_beta
    assert migrated.relative_bandwidths == (expected_bandwidth,)
    assert migrated.grain_spread == expected_spread


@pytest.mark.parametrize("name", ["format-1-scaled", "format-2", "format-3", "format-3-denoising"])
def test_stored_run_continues_with_losses_of_its_release(tmp_path, name):
    """Each run has a latent and an MSE term."""
    assert_resumes_with_stored_losses(FIXTURES / name, tmp_path)
