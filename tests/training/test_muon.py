"""Muon: its orthogonalisation, its parameter groups and the contract of a torch optimiser."""

import copy

import pytest
import torch
from torch import nn

from bsdegen_fast.training import Muon
from bsdegen_fast.training.optimizers import orthogonalize

# The Newton-Schulz polynomial maps the singular values to the range 0.68 to 1.2. These bounds allow for rounding.
MIN_SINGULAR_VALUE = 0.6
MAX_SINGULAR_VALUE = 1.25


@pytest.mark.parametrize("shape", [(32, 100), (100, 32)])
@pytest.mark.parametrize(("scale", "in_bfloat16"), [(1e-9, True), (1e-9, False), (1e3, False)])
def test_orthogonalize_keeps_singular_vectors_and_equalizes_values(shape, scale, in_bfloat16):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = scale * left * torch.logspace(0, -1, 32) @ right
    _, result, _ = orthogonalize([torch.randn(32, 40), matrix, torch.zeros(50, 32)], in_bfloat16)
    projected = left.T @ result.float() @ right.T
    singular_values = projected.diagonal()
    assert singular_values.min() > MIN_SINGULAR_VALUE
    assert singular_values.max() < MAX_SINGULAR_VALUE
    assert (projected - singular_values.diag()).abs().max() < 0.1


@pytest.mark.parametrize("rank", [0, 1, 8, 64])
def test_orthogonalize_through_gram_matrix_matches_polynomial_of_singular_values(rank):
    matrix = torch.randn(64, rank) @ torch.randn(rank, 300)
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-20)
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = left * values @ right
    (actual,) = orthogonalize([matrix], False)
    bound = 3.4445**8 * torch.finfo(torch.float32).eps  # the steps amplify the Gram matrix's rounding by up to 3.4445⁸
    assert torch.linalg.matrix_norm(actual - expected, 2) < bound


def test_muon_updates_small_parameters_with_adam():
    large_parameter = nn.Parameter(torch.zeros(32, 4, 3, 3))
    small_parameter = nn.Parameter(torch.zeros(32, 4))
    adam_parameter = nn.Parameter(torch.zeros(32, 4))
    large_gradient = torch.randn_like(large_parameter)
    large_parameter.grad = large_gradient.clone()
    small_parameter.grad = torch.randn_like(small_parameter)
    adam_parameter.grad = small_parameter.grad.clone()

    Muon([large_parameter, small_parameter], 0.1).step()
    torch.optim.Adam([adam_parameter], 0.1, (0.9, 0.99), fused=True).step()
    assert torch.equal(small_parameter, adam_parameter)
    assert (large_parameter * large_gradient).sum() < 0
    assert torch.linalg.matrix_norm(large_parameter.flatten(1), 2) < 0.5 * MAX_SINGULAR_VALUE


def build_layer_and_loss():
    torch.manual_seed(0)
    layer = nn.Linear(32, 32)
    inputs = torch.randn(64, 32)

    def compute_loss():
        return layer(inputs).square().mean()

    return layer, compute_loss


def train_one_step():
    layer, compute_loss = build_layer_and_loss()
    compute_loss().backward()
    Muon(layer.parameters()).step()
    return layer


@pytest.mark.parametrize("overflows", [False, True])
def test_muon_supports_grad_scaler(overflows):
    layer, compute_loss = build_layer_and_loss()
    expected_layer = copy.deepcopy(layer) if overflows else train_one_step()
    loss_factor = torch.inf if overflows else 1
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(compute_loss() * loss_factor).backward()
    scaler.step(Muon(layer.parameters()))
    torch.testing.assert_close(layer.state_dict(), expected_layer.state_dict())


def test_muon_calls_closure():
    layer, compute_loss = build_layer_and_loss()
    expected_loss = compute_loss()

    def compute_gradients():
        loss = compute_loss()
        loss.backward()
        return loss

    assert Muon(layer.parameters()).step(compute_gradients) == expected_loss
    torch.testing.assert_close(layer.state_dict(), train_one_step().state_dict())


def test_copied_muon_accepts_new_parameter_group():
    layer, compute_loss = build_layer_and_loss()
    optimizer = copy.deepcopy(Muon(nn.Linear(2, 2).parameters()))
    optimizer.add_param_group({"params": layer.parameters()})
    compute_loss().backward()
    optimizer.step()
    torch.testing.assert_close(layer.state_dict(), train_one_step().state_dict())
