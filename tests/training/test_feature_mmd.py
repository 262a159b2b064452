"""Runs that end with an MMD in a frozen network's features. test_custom_arguments.py resumes them, on two ranks too."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from training.custom_runs import ConvolutionalExtractor
from training.helpers import (
    QUIET,
    TINY,
    TINY_LATENT,
    assert_identical,
    assert_same_run,
    build_flags,
    make_images,
    make_tiny_settings,
    read_metrics,
    train_on_images,
)

from bsdegen_fast import load
from bsdegen_fast.model.convolutional import ImageDecoder
from bsdegen_fast.model.serialization import read_stored_model
from bsdegen_fast.train import main
from bsdegen_fast.training import PRESETS, RunError, TrainingStep, read_settings, train
from bsdegen_fast.training.feature_extractor import load_extractor
from bsdegen_fast.training.feature_mmd import FeatureMMD
from bsdegen_fast.training.stripes import decay_periodic_weights

pytestmark = pytest.mark.usefixtures("no_previews")


@pytest.fixture(scope="module")
def timm_directory(tmp_path_factory):
    """A tiny ResNet with random weights and statistics, in the layout of a hub repository."""
    timm = pytest.importorskip("timm")
    directory = tmp_path_factory.mktemp("private_name")
    torch.manual_seed(0)
    network = timm.create_model("test_resnet")
    for name, tensor in network.state_dict().items():
        if "bn" in name and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    save_file(network.state_dict(), directory / "model.safetensors")
    config = {"architecture": "test_resnet", "pretrained_cfg": network.pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def build_feature_mmd(images, conditions=None):
    torch.manual_seed(0)
    return FeatureMMD(ConvolutionalExtractor().eval().requires_grad_(False), images, conditions, "auto")


def test_loaded_extractor_matches_timm(timm_directory):
    import timm

    network = timm.create_model(f"local-dir:{timm_directory}", pretrained=True, features_only=True).eval()
    images = torch.rand(7, 1, 16, 32, generator=torch.Generator().manual_seed(0))
    resized = torch.nn.functional.interpolate(images, (64, 128), mode="bilinear")
    mean, std = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected_maps = network((resized - mean) / std)[-4:]
    actual_maps = load_extractor(str(timm_directory), "auto", allows_bfloat16=False)(images)
    for actual, expected in zip(actual_maps, expected_maps, strict=True):
        assert (actual - expected).norm() < 1e-5 * expected.norm()


def test_transformer_gets_its_input_size_and_returns_channels_first(tmp_path):
    timm = pytest.importorskip("timm")
    architecture = "swin_tiny_patch4_window7_224"
    model_arguments = {"embed_dim": 4, "depths": [2, 1], "num_heads": [1, 1]}
    network = timm.create_model(architecture, **model_arguments)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": architecture, "model_args": model_arguments, "pretrained_cfg": network.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    maps = load_extractor(str(tmp_path), "auto", allows_bfloat16=False)(torch.rand(2, 3, 8, 8))
    assert [feature_map.shape for feature_map in maps] == [(2, 4, 56, 56), (2, 8, 28, 28)]


def test_command_resumes_in_feature_phase_and_stores_no_extractor(tmp_path, timm_directory, monkeypatch):
    np.save(tmp_path / "data.npy", make_images(12).numpy())
    monkeypatch.chdir(timm_directory.parent)
    flags = ["--feature-extractor", timm_directory.name, "--feature-start", 1, "--feature-batch", 6]
    main(build_flags(tmp_path / "data.npy", tmp_path / "uninterrupted", "--steps", 3, *flags))
    main(build_flags(tmp_path / "data.npy", tmp_path / "resumed", "--steps", 2, *flags))
    monkeypatch.chdir(tmp_path)
    main(["--out", "resumed", "--steps", "3", "--device", "cpu"])
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")

    main(build_flags(tmp_path / "data.npy", tmp_path / "plain", "--steps", 1, "--decoder", "modulated"))
    for name in ("model.safetensors", "checkpoint.safetensors"):
        assert load_file(tmp_path / "resumed" / name).keys() == load_file(tmp_path / "plain" / name).keys()
    assert load(tmp_path / "resumed").sample(2).shape == (2, 1, 6, 6)
    assert read_stored_model(tmp_path / "resumed/model.safetensors").feature_extractor == "test_resnet"
    assert timm_directory.name.encode() not in (tmp_path / "resumed/model.safetensors").read_bytes()


def test_feature_phase_follows_a_whole_schedule(tmp_path):
    settings = make_tiny_settings(**TINY_LATENT, steps=10, lr_schedule="linear")
    extractor = ConvolutionalExtractor()
    train_on_images(tmp_path / "features", settings, feature_extractor=extractor)
    train_on_images(tmp_path / "plain", settings.changed(steps=6))

    metrics = read_metrics(tmp_path / "features")
    assert [entry["step"] for entry in metrics if "feature_mmd" in entry] == [7, 8, 9, 10]
    assert [entry["loss"] for entry in metrics[:6]] == [entry["loss"] for entry in read_metrics(tmp_path / "plain")]
    assert all(entry["learning_rate"] > 0 for entry in metrics)
    assert_identical(extractor.state_dict(), ConvolutionalExtractor().state_dict())


def test_extended_run_keeps_feature_start_and_needs_extractor(tmp_path):
    train_on_images(tmp_path, TINY.changed(steps=3), feature_extractor=ConvolutionalExtractor())
    train_on_images(tmp_path, TINY.changed(steps=5), feature_extractor=ConvolutionalExtractor())
    assert read_settings(tmp_path).loss.feature_start == 2
    with pytest.raises(RunError, match=r"resume it with train\(\.\.\., feature_extractor=\.\.\.\)"):
        train_on_images(tmp_path, TINY.changed(steps=6))


def test_feature_mmd_trains_bsde_and_decoder():
    settings = make_tiny_settings(**TINY_LATENT, feature_start=0)
    step = TrainingStep(settings, make_images(), "cpu", feature_extractor=ConvolutionalExtractor())
    step()
    step.ddp_loss(step.batches.values[None, :4])["feature_mmd"].backward()
    trained_names = {name for name, parameter in step.model.named_parameters() if parameter.grad is not None}
    assert trained_names == {name for name, _ in step.model.named_parameters() if "analysis" not in name}


def test_descent_removes_stripes(monkeypatch):
    monkeypatch.setattr("bsdegen_fast.training.feature_mmd._LANDMARK_COUNT", 32)
    generator = torch.Generator().manual_seed(0)
    shades = torch.rand(300, 1, 1, 1, generator=generator)
    smooth_images = shades + 0.05 * torch.randn(300, 1, 6, 6, generator=generator)
    feature_mmd = build_feature_mmd(smooth_images[:200])
    stripes = torch.tensor([1.0, -1.0]).repeat(3)
    for amplitude in (-0.1, 0.1):
        parameter = torch.tensor(amplitude, requires_grad=True)
        loss = feature_mmd.compute_loss(smooth_images[200:] + parameter * stripes, None)
        assert torch.autograd.grad(loss, parameter)[0] * amplitude > 0
        assert loss > 10 * feature_mmd.compute_loss(smooth_images[200:], None).abs()


def measure_periodic_amplitude(decoder):
    """The largest deviation inside the image that a constant grid decodes to."""
    grid = torch.linspace(-1, 1, decoder.widths[-1])[None, :, None, None].expand(-1, -1, 16, 16)
    blocks = decoder.head(decoder.last(decoder.levels(grid)))
    interior = torch.nn.functional.pixel_shuffle(blocks, 2)[..., 24:40, 24:40]
    return (interior - interior.mean((2, 3), keepdim=True)).abs().max()


def test_decayed_decoder_maps_constant_grid_to_constant_image():
    torch.manual_seed(0)
    decoder = ImageDecoder(4, (3, 32, 32), channels=8).eval()
    original = measure_periodic_amplitude(decoder)
    decay_periodic_weights(decoder, fraction=0.5)
    assert 0.1 * original < measure_periodic_amplitude(decoder) < 0.9 * original
    decay_periodic_weights(decoder, fraction=1)
    assert measure_periodic_amplitude(decoder) < 1e-4 * original


def test_only_feature_phase_decays_periodic_weights():
    settings = make_tiny_settings(**TINY_LATENT, feature_start=1, learning_rate=1e-12)
    step = TrainingStep(settings, make_images(), "cpu", feature_extractor=ConvolutionalExtractor())
    bias = step.model.autoencoder.synthesis.head.bias.detach()
    original_std = bias.std()
    step()
    assert bias.std() == original_std
    step()
    assert bias.std() < original_std


def test_feature_mmd_detects_swapped_conditions():
    generator = torch.Generator().manual_seed(0)
    conditions = torch.arange(200.0)[:, None] % 2
    images = 0.5 * conditions[..., None, None] + 0.5 * torch.rand(200, 1, 6, 6, generator=generator)
    feature_mmd = build_feature_mmd(images[:100], conditions[:100])
    matched = feature_mmd.compute_loss(images[100:], conditions[100:])
    assert feature_mmd.compute_loss(images[100:], 1 - conditions[100:]) > 10 * matched.abs()


def test_constant_images_give_finite_gradient():
    images = make_images(8).div(255).requires_grad_()
    loss = build_feature_mmd(torch.zeros(2, 1, 6, 6)).compute_loss(images, None)
    assert torch.autograd.grad(loss, images)[0].isfinite().all()


def test_presets_decode_in_one_pass_with_extractor():
    for name in ("quick", "quality"):
        settings = PRESETS[name].changed(feature_extractor="timm/resnet18.a1_in1k").fitted_to(make_images())
        assert settings.model.decoder == "modulated"
        assert 0 < settings.loss.feature_start < settings.steps


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"feature_extractor": lambda images: images}, r"list of float tensors.*not a torch.float32 tensor"),
        ({"feature_extractor": lambda images: []}, "not an empty list"),
        ({"feature_extractor": lambda images: [images.flatten(1)]}, r"item 0 is .* shape \(2, 36\)"),
        ({"feature_extractor": lambda images: [images, images[:1]]}, "item 1 is"),
        ({"feature_extractor": lambda images: [images.detach()]}, "map 0 has no gradient"),
        ({"feature_extractor": lambda images: [images / 0]}, "map 0 is not finite"),
        ({"feature_extractor": lambda images: [(0 * images).sqrt()]}, "gradient is not finite"),
        ({"feature_extractor": 3}, "must be a module or a name"),
        ({"feature_extractor": "resnet18"}, "timm/resnet18|needs timm"),
        ({"feature_extractor": "./missing"}, "must be a directory with|needs timm"),
        ({"feature_extractor": lambda images: [images], "data": torch.ones(9, 2).cumsum(0)}, "needs images"),
    ],
)
def test_invalid_extractor_raises_before_any_file_is_written(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        train(TINY, tmp_path / "run", QUIET, **({"data": make_images()} | arguments))
    assert not (tmp_path / "run").exists()


def test_failed_download_raises_with_its_cause(tmp_path, monkeypatch):
    timm = pytest.importorskip("timm")

    def fail_download(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setattr(timm, "create_model", fail_download)
    with pytest.raises(ValueError, match=r"cannot load --feature-extractor timm/name.*no network"):
        train_on_images(tmp_path / "run", feature_extractor="timm/name")
    assert not (tmp_path / "run").exists()


def test_feature_start_must_precede_last_step(tmp_path):
    with pytest.raises(ValueError, match="feature_start must be below the 6 steps"):
        train_on_images(tmp_path, TINY.changed(feature_start=6), feature_extractor=ConvolutionalExtractor())
