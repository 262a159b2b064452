"""The convolutional networks, the autoencoder and the class embedding."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bsdegen_fast import BSDEGen, ModelConfig
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.reference.euler import reference_euler

SMALL = ModelConfig(
    shape=(3, 5, 9), d_x=3, d_w=2, time_steps=3, y0_widths=(8,), z_widths=(8,), y0_channels=4, z_channels=4
)
LATENT = replace(SMALL, code_size=6, code_channels=4)
CONDITIONAL = {"conditional": True, "class_names": ("cat", "dog", "owl")}
CONFIGS = {
    "conv": replace(SMALL, y0_network="conv", z_network="conv"),
    "unet": replace(SMALL, y0_network="unet", z_network="unet"),
    "unet with X as its image": replace(SMALL, y0_network="unet", z_network="unet", d_x=135),
    "latent": LATENT,
    "denoising": replace(LATENT, decoder="denoising"),
}


@pytest.fixture
def conditional_model():
    return BSDEGen(replace(SMALL, **CONDITIONAL))


def run_conditional_reference(model, x0, dw, labels):
    context = model.classes(labels)

    def compute_z(rows):
        return model.z_net(torch.cat([rows[:, :-1], context, rows[:, -1:]], dim=1))

    y0 = model.y0_net(torch.cat([x0, context], dim=1)).flatten(1)
    return reference_euler(x0, y0, compute_z, dw)


def compute_gradients(y, model):
    parameters = [*model.y0_net.parameters(), *model.z_net.parameters(), model.classes.weight]
    return torch.autograd.grad(y.square().sum(), parameters)


@pytest.mark.parametrize("name", CONFIGS)
def test_conditional_model_matches_reference(name):
    model = BSDEGen(replace(CONFIGS[name], **CONDITIONAL)).eval()
    reference_model = copy.deepcopy(model).double()
    labels = torch.tensor([2, 0, 1, 0])
    x0 = torch.randn(4, model.config.d_x)
    dw = torch.randn(4, 3, 2) / 3**0.5

    _, y = model(x0, dw, labels=labels)
    _, expected_y = run_conditional_reference(reference_model, x0.double(), dw.double(), labels)
    assert compute_relative_error(y, expected_y) < 1e-5

    gradients = compute_gradients(y, model)
    expected_gradients = compute_gradients(expected_y, reference_model)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert compute_relative_error(actual, expected) < 1e-3


@given(
    name=st.sampled_from(["conv", "unet", "latent", "denoising"]),
    shape=st.tuples(st.sampled_from([1, 3]), st.integers(1, 70), st.integers(1, 70)),
)
def test_networks_accept_any_image_size(name, shape):
    model = BSDEGen(replace(CONFIGS[name], shape=shape))
    samples = model.sample(2, seed=0)
    assert samples.shape == (2, *shape)
    assert model.to_standard(samples).shape == (2, model.config.d_y)


def test_convolutional_z_has_one_row_per_pixel():
    z_net = BSDEGen(CONFIGS["conv"]).z_net
    rows = torch.randn(2, 4)
    z = z_net(rows).view(2, *SMALL.shape, SMALL.d_w)
    images = z_net.net(rows)
    channel = 2
    assert z[1, channel, 4, 7, 0] == images[1, channel * SMALL.d_w, 4, 7]


@pytest.mark.parametrize("name", ["unet", "latent"])
def test_without_z_depends_only_on_y0(name):
    model = BSDEGen(CONFIGS[name]).eval()
    x0 = torch.randn(4, 3)
    _, y = model.without_z()(x0)
    growth = (1 + 1 / SMALL.time_steps) ** SMALL.time_steps  # of Y under f = −y
    torch.testing.assert_close(y, growth * model.y0_net(x0).flatten(1))
    assert not torch.equal(model(x0)[1], model(x0)[1])


@pytest.mark.parametrize("name", ["latent", "denoising"])
def test_decoder_noise_and_labels_do_not_depend_on_count(name):
    model = BSDEGen(replace(CONFIGS[name], **CONDITIONAL))
    rng_state = torch.get_rng_state()
    samples = model.sample(200, seed=3)
    torch.testing.assert_close(model.sample(70, seed=3), samples[:70])
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_sample_accepts_indices_names_and_arrays_as_labels(conditional_model):
    cats = conditional_model.sample(4, seed=0, labels=0)
    dogs = conditional_model.sample(4, seed=0, labels="dog")
    assert not torch.equal(cats, dogs)
    expected = torch.stack([cats[0], dogs[1], cats[2], dogs[3]])
    for labels in ([0, "dog", "cat", 1], torch.tensor([0, 1, 0, 1]), np.array([0, 1, 0, 1])):
        torch.testing.assert_close(conditional_model.sample(4, seed=0, labels=labels), expected)
    owls = conditional_model.sample(4, seed=0, labels="owl")
    assert torch.equal(conditional_model.sample(4, seed=0, labels=torch.tensor(2)), owls)


def test_numeric_class_names_take_precedence_over_indices():
    model = BSDEGen(replace(SMALL, conditional=True, class_names=("-1", "1", "2")))
    assert model.checked_labels(torch.tensor([2, -1, 1]), 3).tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match="its classes are -1, 1, 2"):
        model.sample(1, labels=0)


def test_drawn_labels_follow_class_frequencies(conditional_model):
    conditional_model.classes.fit_probabilities(torch.tensor([1, 1]))
    assert torch.equal(conditional_model.sample(9, seed=0), conditional_model.sample(9, seed=0, labels=1))
    with pytest.raises(ValueError, match="no class '0'; its classes are 1 dog"):
        conditional_model.sample(1, labels=0)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (-1, "no class '-1'"),
        (0.5, "no class '0.5'"),
        ([0, 1], "one label or 5, not 2"),
        (torch.zeros(5, 3), r"float32 of shape \(5, 3\)"),
    ],
)
def test_sample_rejects_invalid_labels(conditional_model, labels, message):
    with pytest.raises(ValueError, match=message):
        conditional_model.sample(5, labels=labels)


def test_forward_rejects_float_labels(conditional_model):
    with pytest.raises(ValueError, match=r"float32 of shape \(5,\)"):
        conditional_model(torch.randn(5, 3), labels=torch.randn(5))


def test_unconditional_model_rejects_labels():
    with pytest.raises(ValueError, match="takes no labels"):
        BSDEGen(SMALL).sample(1, labels=0)
