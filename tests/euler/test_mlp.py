"""`MLP` computes the same function as its unfused layers."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from bsdegen_fast import MLP
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.euler.narrow import MAX_NARROW_WIDTH

TOLERANCE = 1e-5


@pytest.mark.parametrize("activation", ["gelu", "relu", "silu", "tanh"])
@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_mlp_matches_unfused_layers(activation, scale, target):
    net = MLP([6, 20, 9, 33, 4], activation, backend=target.backend).to(target.device).eval()
    x = (scale * torch.randn(3, 50, 6, device=target.device)).requires_grad_()

    def compute_results(module):
        output = module(x)
        return [output, *torch.autograd.grad(output.square().sum(), [x, *net.parameters()])]

    assert type(net[:]) is nn.Sequential
    assert max(map(compute_relative_error, compute_results(net), compute_results(net[:]))) < TOLERANCE


def test_mlp_has_layer_order_of_paper():
    layer_names = [type(layer).__name__ for layer in MLP([3, 4, 5, 6, 7])]
    assert layer_names == ["Linear", "GELU", "Linear", "Dropout", "GELU", "Linear", "Dropout", "GELU", "Linear"]


@torch.no_grad()
def test_dropout_masks_are_unbiased_and_uncorrelated():
    # With these parameters, the output is the dropout mask divided by 1 − 0.2.
    net = MLP([1, 1, 256, 256], "relu", dropout=0.2)
    nn.init.zeros_(net[2].weight)
    nn.init.ones_(net[2].bias)
    nn.init.eye_(net[-1].weight)
    nn.init.zeros_(net[-1].bias)
    row_count = 4000
    first_mask = net(torch.zeros(row_count, 1))
    second_mask = net(torch.zeros(row_count, 1))
    assert first_mask.unique().tolist() == [0, 1.25]

    # Standardized to mean 0 and variance 1.
    first = (first_mask - 1) / 0.5
    second = (second_mask - 1) / 0.5
    assert (first.mean(0).abs() < 5 / row_count**0.5).all()
    across_calls = first * second
    across_rows = first[1:] * first[:-1]
    across_columns = first[:, 1:] * first[:, :-1]
    for terms in (first, across_calls, across_rows, across_columns):
        assert terms.mean().abs() < 4 / terms.numel() ** 0.5


def compute_shifted_results(module, x):
    """Returns the output plus 2, whose relative error is well defined, all parameter gradients, and the last gradient.

    The last gradient is that of `x` if it requires one, else that of the last bias.
    """
    parameters = list(module.parameters())
    leaves = [*parameters, x] if x.requires_grad else parameters
    shifted_output = module(x) + 2
    gradients = torch.autograd.grad(shifted_output.square().sum(), leaves)
    parameter_gradients = torch.cat([gradient.flatten() for gradient in gradients[: len(parameters)]])
    return [shifted_output, parameter_gradients, gradients[-1]]


@given(
    row_count=st.sampled_from([1, 63, 64, 200, 3000]),
    widths=st.lists(st.integers(1, MAX_NARROW_WIDTH + 2), min_size=2, max_size=5),
    activation=st.sampled_from(["gelu", "silu", "tanh"]),
    needs_x=st.booleans(),
)
def test_narrow_layers_run_in_one_kernel(row_count, widths, activation, needs_x):
    net = MLP(widths, activation, dropout=0, backend="cpp")
    reference = copy.deepcopy(net)[:].double()
    x = torch.randn(row_count, widths[0])
    actual = compute_shifted_results(net, x.clone().requires_grad_(needs_x))
    expected = compute_shifted_results(reference, x.double().requires_grad_(needs_x))
    assert max(map(compute_relative_error, actual, expected)) < TOLERANCE
    if max(widths) <= MAX_NARROW_WIDTH:
        node_before_view, _ = net(x).grad_fn.next_functions[0]
        assert "NarrowMLP" in node_before_view.name()


def test_narrow_relu_layers_are_exact_on_integers():
    net = MLP([3, 11, 32, 2], "relu", dropout=0, backend="cpp")
    x = torch.randint(-2, 3, (999, 3)).float().requires_grad_()
    for parameter in net.parameters():
        parameter.detach().random_(-1, 2)

    def compute_results(module):
        output = module(x)
        return [output, *torch.autograd.grad(output.sum(), [x, *net.parameters()])]

    assert all(map(torch.equal, compute_results(net), compute_results(net[:])))


@pytest.mark.parametrize("width", [8, 40])
def test_inactive_relu_blocks_infinite_gradient(width, target):
    net = MLP([2, width, 1], "relu", dropout=0, backend=target.backend).to(target.device)
    nn.init.constant_(net[0].bias, -99)
    output = net(torch.randn(9, 2, device=target.device))
    (grad_weight,) = torch.autograd.grad(output, net[0].weight, torch.full_like(output, torch.inf))
    assert not grad_weight.any()
