"""The C++ convolutions and texture features, against torch's operations in float64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from bsdegen_fast.backends.cpp.build import has_function
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.image.convolution import Convolution, Upsample
from bsdegen_fast.image.residual import Residual
from bsdegen_fast.image.texture import compute_pooled_features

SIZES = st.integers(1, 19)


def assert_all_close(actual_tensors, expected_tensors, tolerance):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert compute_relative_error(actual, expected) < tolerance


def differentiate_residual(block, x, output_weights, second_order):
    """Returns the name of the output's autograd node, and the residual branch followed by its derivatives."""
    x = x.clone().requires_grad_()
    output = block(x)
    loss = (output * output_weights).square().sum()
    grads = torch.autograd.grad(loss, [x, *block.parameters()], create_graph=second_order)
    results = [output - x, *grads]
    if second_order:
        results += torch.autograd.grad(grads[0].square().sum(), x)
    return output.grad_fn.name(), results


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX2", reason="the kernel needs AVX2 without AVX-512")
@given(
    batch_size=st.integers(1, 9),
    channels=st.sampled_from([16, 32, 48]),
    height=SIZES,
    width=SIZES,
    second_order=st.booleans(),
)
def test_winograd_residual_matches_float64(batch_size, channels, height, width, second_order):
    block = Residual(channels)
    reference = copy.deepcopy(block).double()
    x, output_weights = torch.randn(2, batch_size, channels, height, width)

    node_name, actual = differentiate_residual(block, x, output_weights, second_order)
    reference_node_name, expected = differentiate_residual(reference, x.double(), output_weights, second_order)

    assert "Add" not in node_name
    assert "Add" in reference_node_name
    # The entries of the transforms reach 8 and 5 on each side, which amplifies rounding errors by a few hundred.
    assert_all_close(actual, expected, tolerance=256 * torch.finfo(torch.float32).eps)


def differentiate_convolution(layer, x, output_weights, second_order):
    """Returns the name of the output's autograd node, and the output followed by its derivatives."""
    x = x.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=x.dtype == torch.float32):
        output = layer(x)
    loss = (output * output_weights).sum()
    grad_x, grad_weight, grad_bias = torch.autograd.grad(loss, [x, layer.weight, layer.bias], create_graph=second_order)
    results = {"output": output, "grad_x": grad_x, "grad_weight": grad_weight, "grad_bias": grad_bias}
    if second_order:
        (results["second_derivative"],) = torch.autograd.grad(grad_weight.sum(), x)
    return output.grad_fn.name(), results


@pytest.mark.skipif(not has_function("image", "convolution_weight_gradient"), reason="the kernel needs AVX-512 BF16")
@given(
    batch_size=st.integers(1, 7),
    in_channels=SIZES,
    out_channels=SIZES,
    height=SIZES,
    width=SIZES,
    kind=st.sampled_from(["upsample", "same", "downsample"]),
    second_order=st.booleans(),
)
def test_bfloat16_convolution_is_exact_on_integers(
    batch_size, in_channels, out_channels, height, width, kind, second_order
):
    if kind == "upsample":
        layer = Upsample(in_channels, out_channels)
    else:
        layer = Convolution(in_channels, out_channels, stride=2 if kind == "downsample" else 1)
    for parameter in layer.parameters():
        parameter.detach().random_(-1, 2)
    reference = copy.deepcopy(layer).double()
    x = torch.randint(-1, 2, (batch_size, in_channels, height, width)).float()
    output_weights = torch.randint_like(layer(x), -1, 2)

    node_name, actual = differentiate_convolution(layer, x, output_weights, second_order)
    reference_node_name, expected = differentiate_convolution(reference, x.double(), output_weights, second_order)

    assert "Bfloat16" in node_name
    assert "Bfloat16" not in reference_node_name
    for name in expected:  # each is a sum of small integers, rounded once
        assert torch.equal(actual[name].bfloat16(), expected[name].bfloat16()), name
    if not second_order:  # the kernel's result is float32, and so exact
        assert torch.equal(actual["grad_weight"].double(), expected["grad_weight"])


def differentiate_texture_features(images, filters, bias, backend):
    images = images.clone().requires_grad_()
    local, regional = compute_pooled_features(images, filters, bias, backend)
    (grad_images,) = torch.autograd.grad(local.sin().sum() + regional.sum(), images)
    return local, regional, grad_images


@given(batch_size=st.integers(1, 5), channels=st.sampled_from([1, 3]), height=SIZES, width=SIZES)
def test_texture_features_match_float64(batch_size, channels, height, width):
    images = torch.randn(batch_size, channels, height, width)
    filters = torch.randn(16, channels, 3, 3)
    bias = torch.randn(16)

    actual = differentiate_texture_features(images, filters, bias, "cpp")
    expected = differentiate_texture_features(images.double(), filters.double(), bias.double(), "torch")

    assert_all_close(actual, expected, tolerance=1e-5)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "attributes", [{"padding_mode": "reflect"}, {"padding": (2, 2), "dilation": (2, 2)}, {"bias": None}]
)
def test_residual_respects_modified_convolution(attributes, autocast):
    block = Residual(16)
    x = torch.randn(2, 16, 5, 5)
    for name, value in attributes.items():
        setattr(block.convolution, name, value)

    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        expected = x + nn.Conv2d.forward(block.convolution, nn.functional.silu(x))
        assert torch.equal(block(x), expected)


def test_upsample_accepts_output_size():
    layer = Upsample(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(torch.randn(2, 3, 4, 4), output_size=(9, 9))
    assert output.shape == (2, 4, 9, 9)


def test_upsample_supports_batched_gradients():
    layer = Upsample(3, 4)
    x = torch.randn(2, 3, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(x)
        reference_output = nn.ConvTranspose2d.forward(layer, x)
    output_grads = torch.randn(3, *output.shape).bfloat16()

    (actual,) = torch.autograd.grad(output, layer.weight, output_grads, is_grads_batched=True)
    (expected,) = torch.autograd.grad(reference_output, layer.weight, output_grads, is_grads_batched=True)

    assert torch.equal(actual, expected)
