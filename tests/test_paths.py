"""`return_paths` gives every state of the reference loop, with its gradients."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from bsdegen_fast import MLP, Process, fused_euler
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.reference.euler import reference_step
from bsdegen_fast.testing.bounds import EULER_BOUNDS

TIMES = (0.0, 0.1, 0.4, 0.5, 1.0)
BATCH = 6
D_X = 3
D_Y = 5
D_W = 2
CASES = {
    "paper": {},
    "no head": {"z_net": nn.Sequential(nn.Linear(D_X + 1, D_Y * D_W), nn.Tanh())},
    "batch statistics": {"z_net": nn.Sequential(nn.BatchNorm1d(D_X + 1), nn.Linear(D_X + 1, D_Y * D_W))},
    "custom equations": {
        "process": Process(lambda t, x: -x.sin(), lambda t, x: torch.eye(D_X, D_W)),
        "generator": lambda t, x, y, z: t * y.tanh() + z.square().sum(2),
    },
}


def compute_reference_paths(x, y, z_net, dw, **equations):
    x_path = [x]
    y_path = [y]
    z_path = []
    for index, t in enumerate(TIMES[:-1]):
        time_column = torch.full_like(x[:, :1], t)
        z = z_net(torch.cat([x, time_column], dim=1)).view(-1, D_Y, D_W)
        x, y = reference_step(x, y, z, dw[:, index], TIMES[index + 1] - t, t=t, **equations)
        x_path.append(x)
        y_path.append(y)
        z_path.append(z)
    return [torch.stack(path, dim=1) for path in (x_path, y_path, z_path)]


def compute_paths_and_gradients(solve, z_net, inputs, device, dtype):
    z_net = copy.deepcopy(z_net).to(device, dtype)
    leaves = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in inputs]
    x0, y0, dw = leaves
    paths = solve(x0, y0, z_net, dw)
    loss = sum(path.sin().sum() for path in paths)
    return paths, torch.autograd.grad(loss, [*leaves, *z_net.parameters()])


@pytest.mark.parametrize("case", CASES)
def test_paths_and_gradients_match_reference(case, target, kernels_at_any_size):
    equations = dict(CASES[case])
    z_net = equations.pop("z_net", MLP([D_X + 1, 8, D_Y * D_W], dropout=0.0))
    inputs = [torch.randn(BATCH, D_X), torch.randn(BATCH, D_Y), torch.randn(BATCH, len(TIMES) - 1, D_W)]
    solve = partial(fused_euler, times=TIMES, return_paths=True, backend=target.backend, **equations)
    solve_reference = partial(compute_reference_paths, **equations)

    paths, gradients = compute_paths_and_gradients(solve, z_net, inputs, target.device, torch.float32)
    expected_paths, expected_gradients = compute_paths_and_gradients(
        solve_reference, z_net, inputs, "cpu", torch.float64
    )

    value_bound, gradient_bound = EULER_BOUNDS["full"]
    for actual, expected in zip(paths, expected_paths, strict=True):
        assert compute_relative_error(actual, expected) < value_bound
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert compute_relative_error(actual, expected) < gradient_bound
