"""The first layer of the network for Y₀ that has a bias for each orthant of X₀."""

from dataclasses import replace

import pytest
import torch

from bsdegen_fast import BSDEGen, ModelConfig, load
from bsdegen_fast.training import PRESETS, TrainingStep

CONFIG = ModelConfig(shape=(2,), d_x=4, d_w=2, time_steps=2, y0_widths=(8, 8), z_widths=(8,), y0_orthant_bits=3)


@pytest.mark.parametrize("seed", range(3))
def test_each_orthant_has_its_own_bias(seed):
    torch.manual_seed(seed)
    layer = BSDEGen(CONFIG).y0_net[0]
    x = torch.randn(200, 4)
    biases = layer(x) - x @ layer.weight.T - layer.bias
    indices = [sum(2**axis for axis in range(3) if row[axis] > 0) for row in x]
    assert len(set(indices)) == 8
    torch.testing.assert_close(biases, layer.embeddings[indices])


def test_fused_layers_keep_the_orthant_bias():
    y0_net = BSDEGen(CONFIG).eval().y0_net
    x = torch.randn(5000, 4)  # enough rows for the kernels
    torch.testing.assert_close(y0_net(x), torch.nn.Sequential(*y0_net)(x))


def test_bit_count_is_limited_to_d_x():
    assert len(BSDEGen(replace(CONFIG, d_x=2)).y0_net[0].embeddings) == 4


@pytest.mark.parametrize("changes", [{"alpha": 0.5}, {"y0_widths": ()}, {"y0_orthant_bits": 0}])
def test_continuous_model_has_no_embeddings(changes):
    assert "y0_net.0.embeddings" not in BSDEGen(replace(CONFIG, **changes)).state_dict()


def test_excessive_bit_count_raises():
    with pytest.raises(ValueError, match="y0_orthant_bits must be at most 16"):
        BSDEGen(replace(CONFIG, d_x=40, y0_orthant_bits=40))


def test_saved_model_gives_equal_samples(tmp_path):
    model = BSDEGen(CONFIG).eval()
    model.save(tmp_path / "model.safetensors")
    assert torch.equal(load(tmp_path / "model.safetensors").sample(20, seed=0), model.sample(20, seed=0))


def measure_mass_between_modes(bit_count):
    generator = torch.Generator().manual_seed(0)
    context = torch.rand(2000, 1, generator=generator)
    modes = 2 * torch.randint(2, context.shape, generator=generator) - 1
    values = context + modes + 0.1 * torch.randn(context.shape, generator=generator)
    sizes = {"d_x": 2, "d_w": 1, "time_steps": 1, "y0_widths": (32, 32), "z_widths": (8,)}
    settings = PRESETS["table"].changed(
        steps=150, batch_size=128, learning_rate=0.02, y0_orthant_bits=bit_count, **sizes
    )
    step = TrainingStep(settings, values, "cpu", context=context)
    for _ in range(settings.steps):
        step()
    samples = step.sampler.sample(2000, seed=0, context=[0.5])
    return ((samples - 0.5).abs() < 0.5).float().mean()


def test_orthants_remove_mass_between_modes():
    assert measure_mass_between_modes(bit_count=2) < measure_mass_between_modes(bit_count=0) / 2
