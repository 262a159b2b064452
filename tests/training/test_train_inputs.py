"""The data and custom modules that `train` and the losses accept, and those that they refuse."""

import copy

import pytest
import torch
from torch import nn
from training.helpers import (
    QUIET,
    TINY_LATENT,
    assert_same_run,
    make_images,
    make_tiny_settings,
    read_directory,
    train_on_images,
)

from bsdegen_fast import BSDEGen, fused_mmd, load
from bsdegen_fast.euler import Process
from bsdegen_fast.training import PRESETS, LatentLoss, PaperLoss, memory, train

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.mark.parametrize("changes", [{}, {"alpha": 0.8, "d_x": 2, "d_w": 2}, {"alpha": 0.8, "encoder_widths": (16,)}])
def test_vectors_are_learned_and_sampled_in_original_units(tmp_path, changes):
    """Two clusters on a diagonal, which no Gaussian fits, with columns of very different scales."""
    centers = 2 * torch.randint(2, (1000, 1)) - 1
    standardized = centers + 0.2 * torch.randn(1000, 2)
    offset = torch.tensor([5000.0, -0.01])
    scale = torch.tensor([300.0, 0.001])
    settings = make_tiny_settings(
        steps=300, batch_size=128, y0_widths=(32, 32), dropout=0.0, head_scale=0.05, bandwidths=(0.3, 1.0), **changes
    )
    train(settings, tmp_path, QUIET, data=offset + scale * standardized)

    samples = (load(tmp_path).sample(1000, seed=0) - offset) / scale
    gaussian = torch.distributions.MultivariateNormal(standardized.mean(0), standardized.T.cov())
    gaussian_mmd = fused_mmd(gaussian.sample((1000,)), standardized, bandwidths=0.5)
    assert fused_mmd(samples, standardized, bandwidths=0.5) < 0.2 * gaussian_mmd


def test_constant_column_stays_constant(tmp_path):
    values = torch.stack([torch.randn(50), torch.full((50,), 7.0)], dim=1)
    model = train(make_tiny_settings(steps=1), tmp_path, QUIET, data=values)
    assert (model.sample(9, seed=0)[:, 1] == 7).all()


def test_bfloat16_data_matches_float32(tmp_path):
    values = torch.randn(20, 2).bfloat16()
    y = torch.tensor([[-9.0, 0.0], [0.5, 9.0]])
    actual = train(make_tiny_settings(steps=1), tmp_path / "bfloat16", QUIET, data=values).to_data(y)
    expected = train(make_tiny_settings(steps=1), tmp_path / "float32", QUIET, data=values.float()).to_data(y)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("data", ["sample", [[1.0], [2.0]]], ids=type)
def test_unsupported_data_type_raises(tmp_path, data):
    with pytest.raises(ValueError, match=f"not {type(data).__name__}"):
        train(make_tiny_settings(), tmp_path, QUIET, data=data)


def test_float_labels_raise_with_dtype_and_shape(tmp_path):
    with pytest.raises(ValueError, match=r"float32 of shape \(40, 3\)"):
        train_on_images(tmp_path, make_tiny_settings(conditional=True), labels=torch.randn(40, 3))


@pytest.mark.parametrize("changes", [{"bandwidths": 1.0}, {"global_mmd": "sometimes"}], ids=str)
def test_setting_of_wrong_type_raises_before_any_write(tmp_path, changes):
    (name,) = changes
    with pytest.raises(ValueError, match=name):
        train_on_images(tmp_path, make_tiny_settings(**changes))
    assert not read_directory(tmp_path)


def test_memory_check_counts_decoder_depth(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 4 * 10**9)
    settings = PRESETS["quick"].changed(code_depth=1000, decoder="modulated")
    with pytest.raises(MemoryError, match="--code-depth"):
        train(settings, tmp_path, QUIET, data=torch.rand(8, 1, 28, 28))


def test_custom_modules_train_resume_and_load(tmp_path):
    custom_modules = {
        "y0_net": nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 36)),
        "z_net": nn.Sequential(nn.Linear(4, 36 * 3), nn.Tanh()),
        "process": Process(lambda t, x: -x.sin(), lambda t, x: 0.5 * torch.eye(3).expand(len(x), 3, 3)),
        "generator": lambda t, x, y, z: z.square().sum(-1) - y.tanh(),
    }
    for name, steps in (("extended", 2), ("extended", 4), ("uninterrupted", 4)):
        model = train_on_images(tmp_path / name, make_tiny_settings(steps=steps), **copy.deepcopy(custom_modules))
    run_directory = tmp_path / "uninterrupted"
    assert_same_run(tmp_path / "extended", run_directory)
    assert not torch.equal(model.z_net[0].weight, custom_modules["z_net"][0].weight)
    assert model.y0_net[1].num_batches_tracked == 4

    loaded_model = load(run_directory, model.precision, **custom_modules)
    assert torch.equal(loaded_model.sample(5, seed=0), model.sample(5, seed=0))
    with pytest.raises(ValueError, match=r"load\(path, generator=..., process=..., y0_net=..., z_net=...\)"):
        load(run_directory)


def test_faulty_custom_module_leaves_directory_reusable(tmp_path):
    with pytest.raises(ValueError, match="y0_net must return 36 values"):
        train_on_images(tmp_path, y0_net=nn.Linear(3, 35))
    model = train_on_images(tmp_path, make_tiny_settings(steps=1))
    assert model.sample(1).shape == (1, 1, 6, 6)


class BatchCounter(nn.Linear):
    """Assigns a new tensor to its buffer, instead of writing in place."""

    def __init__(self):
        super().__init__(3, 36)
        self.register_buffer("batch_count", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.batch_count = self.batch_count + 1
        return super().forward(x)


def test_ema_tracks_reassigned_buffer(tmp_path):
    for steps in (2, 3):
        model = train_on_images(tmp_path, make_tiny_settings(steps=steps), y0_net=BatchCounter())
        assert model.y0_net.batch_count == steps
    assert load(tmp_path, y0_net=BatchCounter()).y0_net.batch_count == 3


@pytest.mark.parametrize(("loss_type", "changes"), [(LatentLoss, TINY_LATENT), (PaperLoss, {})])
@pytest.mark.parametrize(("scale", "offset"), [(2, -1), (255, 0)])
def test_loss_refuses_float_images_outside_unit_range(loss_type, changes, scale, offset):
    model = BSDEGen(make_tiny_settings(**changes).model)
    images = make_images() / 255
    rescaled_images = scale * images + offset
    with pytest.raises(ValueError, match=r"lie in \[0, 1\]"):
        loss_type(model, rescaled_images)
    with pytest.raises(ValueError, match=r"lie in \[0, 1\]"):
        loss_type(model, images)(rescaled_images)
    noisy_images = images + 0.05 * torch.randn_like(images)
    assert loss_type(model, images)(noisy_images)["mmd"].isfinite()


def save_and_load(path, settings):
    BSDEGen(settings.model).save(path)
    return load(path)


def test_latent_loss_fills_queue_for_loaded_model(tmp_path):
    model = save_and_load(tmp_path / "model.safetensors", make_tiny_settings(**TINY_LATENT))
    queue = LatentLoss(model, make_images()).queue[0]
    distances = torch.cdist(queue, model.to_standard(make_images())).amin(1)
    assert distances.max() < 0.01


def test_latent_loss_requires_filled_queue_for_loaded_conditional_model(tmp_path):
    settings = make_tiny_settings(**TINY_LATENT, conditional=True, class_names=("a", "b"))
    loss = LatentLoss(save_and_load(tmp_path / "model.safetensors", settings), make_images(), paths=8)
    images = make_images(8).unflatten(0, (2, 4))
    labels = torch.arange(2)
    with pytest.raises(ValueError, match="fill_queue"):
        loss(images, labels)
    loss.fill_queue(make_images(), torch.arange(40) % 2)
    assert loss(images, labels)["mmd"].isfinite()
