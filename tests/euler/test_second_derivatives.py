"""`create_graph=True` gives the literal loop's second derivatives on every route, at every size."""

import copy

import pytest
import torch
from torch import nn

from bsdegen_fast import MLP, LinearGenerator, LinearProcess, fused_euler, fused_euler_step
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.euler import step
from bsdegen_fast.reference.euler import reference_euler, reference_step
from bsdegen_fast.testing.euler import Problem

TOLERANCE = 1e-4


def compute_penalty_gradients(output, leaves):
    """Returns the gradients of the squared norm of the gradients of ‖output‖²."""
    gradients = torch.autograd.grad(output.square().sum(), leaves, create_graph=True)
    penalty = sum(gradient.square().sum() for gradient in gradients)
    return torch.autograd.grad(penalty, leaves)


def make_leaves(tensors, device, dtype):
    return [tensor.to(device, dtype).detach().requires_grad_() for tensor in tensors]


def assert_all_close(actual_tensors, expected_tensors):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert compute_relative_error(actual, expected) < TOLERANCE


@pytest.mark.parametrize("row_count", [8, 2100])
@pytest.mark.parametrize(("width", "activation"), [(16, "gelu"), (16, "silu"), (40, "tanh"), (40, "relu")])
def test_mlp_matches_unfused_layers_at_any_row_count(row_count, width, activation):
    net = MLP([4, width, width, 1], activation, dropout=0)
    rows = torch.randn(row_count, 4)

    def compute_gradients(module, dtype):
        (x,) = make_leaves([rows], "cpu", dtype)
        return compute_penalty_gradients(module(x), [x, *module.parameters()])

    reference = copy.deepcopy(net[:]).double()
    assert_all_close(compute_gradients(net, torch.float32), compute_gradients(reference, torch.float64))


def test_mlp_reuses_dropout_mask_under_create_graph(target):
    net = MLP([4, 8, 8, 1], dropout=0.5, backend=target.backend).to(target.device)
    loss = net(torch.randn(9, 4, device=target.device)).square().sum()
    with_graph = torch.autograd.grad(loss, list(net.parameters()), create_graph=True)
    assert_all_close(with_graph, torch.autograd.grad(loss, list(net.parameters())))


# (d_Y, layers after the MLP, generator)
CASES = {
    "fused head": (6, [], LinearGenerator()),
    "zero kappa": (6, [], LinearGenerator(kappa=0)),
    "stored z": (2, [], LinearGenerator()),
    "recomputed head": (6, [], lambda t, x, y, z: z.square().sum(2) - y),
    "recomputed network": (6, [nn.Tanh()], LinearGenerator()),
}


@pytest.mark.usefixtures("kernels_at_any_size")
@pytest.mark.parametrize("name", CASES)
def test_solver_matches_reference(name, monkeypatch):
    monkeypatch.setattr(step, "CHUNK_ELEMENTS", 1)
    d_y, last_layers, generator = CASES[name]
    inputs = Problem(batch=5, steps=4, d_y=d_y, d_w=4, width=1).draw_inputs()
    layers = nn.Sequential(*MLP([5, 8, 40, 4 * d_y], dropout=0), *last_layers)

    def compute_gradients(solver, dtype):
        net = copy.deepcopy(layers).to(dtype)
        process = LinearProcess(nn.Parameter(torch.linspace(0.5, 2, 4, dtype=dtype)))
        x0, y0, dw = make_leaves(inputs, "cpu", dtype)
        _, y = solver(x0, y0, net, dw, process=process, generator=generator)
        return compute_penalty_gradients(y, [x0, y0, dw, process.reversion, *net.parameters()])

    assert_all_close(compute_gradients(fused_euler, torch.float32), compute_gradients(reference_euler, torch.float64))


def test_sampled_drift_passes_gradgradcheck():
    net = MLP([3, 4, 3, 6], dropout=0.3).double()
    x0, y0, dw = make_leaves(Problem(batch=2, steps=3, d_y=3, d_w=2, width=1).draw_inputs(), "cpu", torch.float64)

    def solve(x0, dw):
        torch.manual_seed(0)
        return fused_euler(x0, y0, net, dw, drift_samples=2)[1]

    assert torch.autograd.gradgradcheck(solve, [x0, dw], fast_mode=True)
    with_graph = torch.autograd.grad(solve(x0, dw).sum(), [x0, dw], create_graph=True)
    assert_all_close(with_graph, torch.autograd.grad(solve(x0, dw).sum(), [x0, dw]))


def test_step_matches_reference(target):
    inputs = [torch.randn(shape) for shape in ((3, 4), (3, 5), (3, 5, 4), (3, 4))]
    leaves = make_leaves(inputs, target.device, torch.float32)
    outputs = fused_euler_step(*leaves, 0.1, backend=target.backend)
    actual = compute_penalty_gradients(torch.cat(outputs, dim=1), leaves)

    leaves = make_leaves(inputs, "cpu", torch.float64)
    outputs = reference_step(*leaves, 0.1)
    expected = compute_penalty_gradients(torch.cat(outputs, dim=1), leaves)
    assert_all_close(actual, expected)
