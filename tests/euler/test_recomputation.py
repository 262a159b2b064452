"""The backward pass of a stepwise route recomputes the forward pass's Z, even if the modules changed in between."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bsdegen_fast import LinearGenerator, fused_euler
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.euler import step
from bsdegen_fast.reference.euler import reference_euler
from bsdegen_fast.testing.euler import Problem

TOLERANCE = 1e-5
PROBLEM = Problem(batch=7, steps=5, d_y=6, d_w=3)


@pytest.fixture(autouse=True)
def one_step_per_chunk(monkeypatch):
    monkeypatch.setattr(step, "CHUNK_ELEMENTS", 1)


class SolverLoss(nn.Module):
    """‖Y_T‖² for a copy of `net`. With `as_function`, the solver cannot inspect the layers."""

    def __init__(self, solver, net, as_function=False):
        super().__init__()
        self.solver = solver
        self.net = copy.deepcopy(net)
        self.as_function = as_function

    def forward(self):
        x0, y0, dw = PROBLEM.draw_inputs()
        z_net = partial(self.net) if self.as_function else self.net
        generator = LinearGenerator(b=[0.5] * PROBLEM.d_y)
        torch.manual_seed(1)
        _, y = self.solver(x0, y0, z_net, dw, generator=generator)
        return y.square().sum()


def build_fused_and_reference(net, as_function=False):
    return SolverLoss(fused_euler, net, as_function), SolverLoss(reference_euler, net, as_function)


def assert_same_gradients(fused, reference):
    for actual, expected in zip(fused.parameters(), reference.parameters(), strict=True):
        assert compute_relative_error(actual.grad, expected.grad) < TOLERANCE


def build_stateful_network():
    linear = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 18), n_power_iterations=1)
    linear.parametrizations.weight[0]._v.normal_()  # far from convergence, so that each call changes it
    return nn.Sequential(linear, nn.Dropout(0.5), nn.BatchNorm1d(18), nn.Tanh())


def build_rowwise_network():
    return nn.Sequential(nn.Linear(4, 18), nn.ELU(), nn.Dropout(0.5), nn.Tanh())


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("build_network", [build_stateful_network, build_rowwise_network])
def test_repeated_backward_after_eval_matches_reference(as_function, build_network):
    fused, reference = build_fused_and_reference(build_network(), as_function)
    for module in (fused, reference):
        loss = module()
        module.eval()
        loss.backward(retain_graph=True)
        loss.backward()
        assert not module.net[1].training
    torch.testing.assert_close(fused.state_dict(), reference.state_dict())
    assert_same_gradients(fused, reference)


def test_function_is_called_per_step_within_one_chunk(monkeypatch):
    monkeypatch.setattr(step, "CHUNK_ELEMENTS", 2**24)
    net = nn.Sequential(nn.Linear(4, 18), nn.BatchNorm1d(18))
    fused, reference = build_fused_and_reference(net, as_function=True)
    assert compute_relative_error(fused(), reference()) < TOLERANCE


def compute_functional_gradients(module):
    parameters = {name: (2 * value).detach().requires_grad_() for name, value in module.named_parameters()}
    loss = torch.func.functional_call(module, parameters, ())
    return torch.autograd.grad(loss, list(parameters.values()))


@pytest.mark.parametrize("last_layers", [[], [nn.Tanh()]])
def test_backward_uses_parameters_of_functional_call(last_layers):
    fused, reference = build_fused_and_reference(nn.Sequential(nn.Linear(4, 18), *last_layers))
    actual = compute_functional_gradients(fused)
    expected = compute_functional_gradients(reference)
    assert max(map(compute_relative_error, actual, expected)) < TOLERANCE


@pytest.mark.parametrize("last_layers", [[], [nn.Tanh()]])
def test_backward_raises_after_in_place_parameter_change(last_layers):
    module = SolverLoss(fused_euler, nn.Sequential(nn.Linear(4, 18), *last_layers))
    loss = module()
    nn.init.zeros_(module.net[0].weight)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_recomputation_works_inside_checkpoint():
    fused, reference = build_fused_and_reference(nn.Sequential(nn.Linear(4, 18)))
    checkpoint(fused, use_reentrant=False).backward()
    reference().backward()
    assert_same_gradients(fused, reference)
