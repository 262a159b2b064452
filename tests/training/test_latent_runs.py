"""Training in a latent space and with detail terms, and the settings that presets choose from the images."""

import json

import pytest
import torch
from training.helpers import QUIET, assert_same_run, build_flags, make_images, make_tiny_settings

from bsdegen_fast import load
from bsdegen_fast.data import DataSettings, load_data
from bsdegen_fast.train import main
from bsdegen_fast.training import PRESETS, TrainingStep, train

pytestmark = pytest.mark.usefixtures("no_plots")

CPU = torch.device("cpu")
LATENT = {"code_size": 4, "code_channels": 16, "image_batch": 8, "kept_codes": 24, "optimizer": "muon"}
DETAIL_TERMS = {"patch_sizes": (3,), "feature_weight": 1.0}
LABELS = torch.tensor([0, 2] * 20)  # there is no class 1


def run_two_steps(step):
    return [float(step()) for _ in range(2)]


def compute_first_losses(**changes):
    settings = make_tiny_settings(**LATENT, **DETAIL_TERMS, kernel="laplace", relative_bandwidths=(1.0,))
    return run_two_steps(TrainingStep(settings.changed(**changes), make_images(), CPU))


@pytest.mark.parametrize(
    "changes",
    [
        LATENT | {"local_mmd": True, "decoder": "modulated"},
        LATENT | DETAIL_TERMS | {"decoder": "denoising"},
        LATENT | DETAIL_TERMS | {"conditional": True, "batch_size": 32, "alpha": 0.5},
        DETAIL_TERMS | {"y0_network": "unet", "z_network": "conv", "conditional": True},
    ],
    ids=["latent", "denoising", "all terms", "unet"],
)
def test_extended_run_equals_uninterrupted_run(tmp_path, changes):
    extended_run = tmp_path / "extended"
    uninterrupted_run = tmp_path / "uninterrupted"
    for run, steps in ((extended_run, 2), (extended_run, 4), (uninterrupted_run, 4)):
        model = train(make_tiny_settings(steps=steps, **changes), run, QUIET, data=make_images(), labels=LABELS)
    assert_same_run(extended_run, uninterrupted_run)
    assert torch.equal(load(uninterrupted_run).sample(3, seed=0), model.sample(3, seed=0))
    distance_lines = (extended_run / "distances.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in distance_lines] == [2, 4]


@pytest.mark.parametrize(
    "changes",
    [
        {"code_depth": 2},
        {"image_batch": 4},
        {"kept_codes": 8},
        {"code_noise": 0.5},
        {"local_mmd": True},
        {"texture_weight": 0.0},
        {"grain_spread": 0.0},
        {"decoder": "modulated"},
        {"patch_sizes": (3, 50)},
        {"patch_weight": 2.0},
        {"feature_weight": 2.0},
        {"optimizer": "adam"},
    ],
    ids=str,
)
def test_each_setting_changes_loss(changes):
    losses = compute_first_losses(**changes)
    assert torch.tensor(losses).isfinite().all()
    assert losses != compute_first_losses()


def test_load_state_dict_rewinds_learning_rate_schedule():
    step = TrainingStep(make_tiny_settings(**LATENT, lr_schedule="linear"), make_images(), CPU)
    initial_state = {key: tensor.clone() for key, tensor in step.state_dict().items()}
    expected = run_two_steps(step)
    step.load_state_dict(initial_state)
    assert run_two_steps(step) == expected


@pytest.mark.parametrize("preset", ["quick", "unet"])
@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (5, 3, 2, 37)])
def test_presets_accept_constant_images_of_unusual_shape(preset, shape):
    step = TrainingStep(PRESETS[preset].changed(batch_size=2), torch.zeros(shape), CPU)
    assert torch.tensor(run_two_steps(step)).isfinite().all()
    assert step.sampler.sample(1).isfinite().all()


def resolve_code_size(settings, images):
    return settings.fitted_to(images).model.code_size


def test_preset_fits_code_size_to_images_unless_given():
    quick = PRESETS["quick"]
    noise = torch.randint(256, (9, 1, 28, 28), dtype=torch.uint8)
    sparse = noise * (torch.rand(noise.shape) < 0.1)
    assert resolve_code_size(quick, torch.zeros_like(noise)) == 16
    assert resolve_code_size(quick, noise) == 64
    assert 16 < resolve_code_size(quick, sparse) < 64
    assert resolve_code_size(quick, sparse / 255) == resolve_code_size(quick, sparse)
    assert resolve_code_size(quick.changed(code_size=64), sparse) == 64
    assert resolve_code_size(quick.fitted_to(noise), sparse) == 64


def resolve_decoder(images):
    return PRESETS["quick"].fitted_to(images).model.decoder


def test_preset_selects_denoising_decoder_for_photographs():
    plain_images = load_data(DataSettings("sample")).values
    assert resolve_decoder(plain_images) == "modulated"
    assert resolve_decoder(plain_images.expand(-1, 3, -1, -1)) == "denoising"
    assert resolve_decoder(make_images()) == "denoising"


@pytest.mark.parametrize(("flags", "expected"), [([], "denoising"), (["--decoder", "modulated"], "modulated")])
def test_decoder_flag_overrides_preset(tmp_path, data_file, flags, expected):
    main(build_flags(data_file, tmp_path, "--steps", 1, *flags))
    assert load(tmp_path).config.decoder == expected


@pytest.mark.parametrize(
    ("image_count", "changes", "expected"),
    [
        (2_000, {}, (0, 1)),
        (49_999, {}, (0, 1)),
        (50_000, {}, (8, 0.85)),
        (50_000, {"feature_extractor": "timm/name"}, (0, 1)),
        (50_000, {"context_size": 3}, (0, 1)),
        (50_000, {"conditional": True}, (0, 1)),
    ],
)
def test_preset_uses_settings_that_can_copy_only_on_large_data(image_count, changes, expected):
    images = torch.zeros(image_count, 1, 4, 4, dtype=torch.uint8)
    settings = PRESETS["quick"].changed(**changes).fitted_to(images, torch.arange(image_count) % 2)
    assert (settings.model.y0_orthant_bits, settings.loss.repulsion) == expected


def test_preset_gives_photographs_no_orthants():
    images = torch.zeros(50_000, 3, 4, 4, dtype=torch.uint8)
    settings = PRESETS["quick"].fitted_to(images)
    assert (settings.model.y0_orthant_bits, settings.loss.repulsion) == (0, 1)


def test_preset_gives_vectors_no_orthants():
    assert PRESETS["quick"].fitted_to(torch.zeros(50_000, 2)).model.y0_orthant_bits == 0
