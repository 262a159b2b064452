"""A model file loads on its own as the model that was saved, and holds nothing else."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from training.helpers import QUIET, TINY_MODEL, build_flags, make_images, make_tiny_settings

from bsdegen_fast import MLP, BSDEGen, LinearGenerator, LinearProcess, evaluate, load, sample, train, training
from bsdegen_fast.model.file_format import FORMAT_VERSION


@pytest.fixture
def model_file(tmp_path):
    return tmp_path / "model.safetensors"


def assert_same_samples(model, expected_model):
    assert torch.equal(model.sample(5, seed=0), expected_model.sample(5, seed=0))


def read_header(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize(
    "changes",
    [
        {"activation": "silu", "times": (0.0, 0.2, 1.5), "kappa": 0.3},
        {"code_size": 4, "conditional": True, "class_names": ("a", "ü")},
        {"y0_network": "unet", "z_network": "conv"},
        {"shape": (2,), "alpha": 0.5, "kappa": torch.tensor([1.0, 2.0]), "volatility": np.eye(3)},
    ],
    ids=["time grid", "latent", "convolutions", "vectors"],
)
def test_loaded_model_draws_same_samples(model_file, changes):
    model = BSDEGen(replace(TINY_MODEL, **changes))
    model.fit_units(5 * torch.randn(9, 2))
    rng_state = torch.get_rng_state()
    model.save(model_file)
    assert_same_samples(load(model_file), model)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_model_file_supports_float64_compiled_modules_and_any_suffix(tmp_path):
    path = tmp_path / "weights"
    model = BSDEGen(TINY_MODEL).double()
    expected = model.sample(3, seed=0)
    model.y0_net = torch.compile(model.y0_net)
    model.save(str(path))
    assert torch.equal(load(path).sample(3, seed=0), expected)
    load(path, z_net=torch.compile(model.z_net))


def test_load_requires_module_with_hook(model_file):
    model = BSDEGen(TINY_MODEL)
    model.z_net[0].register_forward_hook(lambda module, inputs, output: 3 * output)
    model.save(model_file)
    with pytest.raises(ValueError, match="z_net="):
        load(model_file)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("z_net", MLP(TINY_MODEL.z_layers, "tanh")),
        ("y0_net", MLP(TINY_MODEL.y0_layers, dropout=0.5)),
        ("generator", LinearGenerator(kappa=2)),
        ("generator", LinearGenerator(kappa=[1.0] * 36)),
        ("process", LinearProcess(2)),
    ],
)
@pytest.mark.parametrize("is_assigned_later", [False, True])
def test_load_requires_module_that_differs_from_config(model_file, name, module, is_assigned_later):
    if is_assigned_later:
        model = BSDEGen(TINY_MODEL)
        setattr(model, name, module)
    else:
        model = BSDEGen(TINY_MODEL, **{name: module})
    model.save(model_file)
    with pytest.raises(ValueError, match=rf"load\(path, {name}=...\)"):
        load(model_file)
    assert_same_samples(load(model_file, **{name: module}), model)


class OverridingModel(BSDEGen):
    def to_data(self, y):
        return y


@pytest.mark.parametrize(
    ("modify_model", "message"),
    [
        (lambda model: setattr(model, "config", replace(model.config, horizon=2.0)), "parameters or buffers"),
        (lambda model: setattr(model.autoencoder.synthesis, "last", nn.Tanh()), "autoencoder"),
        (lambda model: model.register_forward_hook(lambda *_: None), "methods or hooks"),
        (lambda model: setattr(model, "__class__", OverridingModel), "methods or hooks"),
        (lambda model: model.y0_net[0].bias.detach().fill_(torch.nan), "no longer finite"),
    ],
)
def test_save_rejects_model_that_load_cannot_restore(model_file, modify_model, message):
    model = BSDEGen(replace(TINY_MODEL, code_size=4))
    modify_model(model)
    with pytest.raises((ValueError, FloatingPointError), match=message):
        model.save(model_file)
    assert not list(model_file.parent.iterdir())


def increment_format_version(contents):
    entry = b'"format_version":"%d"'
    return contents.replace(entry % FORMAT_VERSION, entry % (FORMAT_VERSION + 1))


@pytest.mark.parametrize(
    ("modify_contents", "message"),
    [
        (lambda contents: contents[:-9] + b"\1" * 9, "does not match its checksum"),
        (
            lambda contents: contents.replace(b'time_steps\\": 4', b'time_steps\\": 5'),
            "config does not match its check",
        ),
        (increment_format_version, "upgrade bsdegen-fast"),
        (lambda contents: contents[:50], "damaged"),
    ],
)
def test_load_rejects_corrupt_or_newer_file(model_file, modify_contents, message):
    BSDEGen(TINY_MODEL).save(model_file)
    model_file.write_bytes(modify_contents(model_file.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load(model_file)


def test_load_rejects_bare_state_dict(model_file):
    save_file(BSDEGen(TINY_MODEL).state_dict(), model_file)
    with pytest.raises(ValueError, match=r"not from model\.save"):
        load(model_file)


@pytest.mark.parametrize("changes", [{"y0_widths": [10**7] * 3}, {"z_widths": [8, 8, 10**7, 10**7]}, {"code_size": 9}])
def test_load_rejects_mismatched_config_before_allocation(model_file, changes):
    """The first two would need hundreds of terabytes."""
    BSDEGen(TINY_MODEL).save(model_file)
    config = json.loads(read_header(model_file)["config"]) | changes
    tensors = {key: tensor.clone() for key, tensor in load_file(model_file).items()}
    save_file(tensors, model_file, {"format_version": "3", "config": json.dumps(config)})
    with pytest.raises(ValueError, match="do not fit the model"):
        load(model_file)


def test_model_file_of_run_is_self_contained_and_has_no_local_paths(tmp_path, monkeypatch, refusal):
    data_file = tmp_path / "private.npy"
    run_directory = tmp_path / "run"
    np.save(data_file, make_images().numpy())
    train.main(build_flags(data_file, run_directory, "--steps", 2, "--download-dir", tmp_path))
    shared_directory = tmp_path / "shared"
    shared_directory.mkdir()
    shared_file = shutil.copy(run_directory / "model.safetensors", shared_directory)

    header_text = json.dumps(read_header(shared_file))
    assert "private" not in header_text
    assert tmp_path.name not in header_text
    model = load(run_directory)
    assert load_file(shared_file).keys() == model.state_dict(prefix="model.").keys()
    assert_same_samples(load(shared_file), model)
    assert_same_samples(load(shared_directory), model)

    monkeypatch.chdir(shared_directory)
    sample.main(["model.safetensors"])
    assert (shared_directory / "samples.png").read_bytes() == (run_directory / "samples.png").read_bytes()
    assert "pass --data" in refusal(evaluate.main, [shared_file])
    assert "one set of weights" in refusal(sample.main, [shared_file, "--no-ema"])
    evaluate.main([shared_file, "--data", str(data_file), "--no-inception", "--out", "."])
    assert json.loads((shared_directory / "evaluations.jsonl").read_text())["step"] == 2


def test_model_file_records_public_dataset_for_evaluate(tmp_path, capsys):
    train.main(build_flags("sample", tmp_path, "--steps", 1, "--image-size", 8))
    evaluate.main([str(tmp_path / "model.safetensors"), "--no-inception", "--count", "20"])
    assert "quick distance" in capsys.readouterr().out


@pytest.mark.usefixtures("no_plots")
def test_large_config_is_stored_outside_header(tmp_path):
    images = torch.rand(20, 1, 13, 20)
    d_y = images[0].numel()
    matrix = torch.randn(d_y, d_y) / d_y
    generator_b = tuple(tuple(row) for row in matrix.tolist())
    for steps in (1, 2):  # the second call resumes
        model = training.train(make_tiny_settings(steps=steps, generator_b=generator_b), tmp_path, QUIET, data=images)
    for path in (tmp_path / "model.safetensors", tmp_path / "checkpoint.safetensors"):
        header_length = int.from_bytes(path.read_bytes()[:8], "little")
        assert header_length < 100_000
        assert load(path).config == model.config
