"""A generator that is a formula is traced and scanned. Any other is called for each step, with the same results."""

import math
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bsdegen_fast import MLP, fused_euler
from bsdegen_fast.euler import scan
from bsdegen_fast.reference.euler import reference_euler
from bsdegen_fast.testing.bounds import EULER_BOUNDS
from bsdegen_fast.testing.euler import Problem, compute_euler_errors, compute_max_errors, compute_values_and_gradients

RATE = 0.3
WEIGHTS = torch.tensor([1.0, -2.0, 3.0])
PROBLEM = Problem(batch=3, steps=4, d_y=3, d_w=3, width=8)  # equal sizes let a wrong axis broadcast silently
TIMES = (0.1, 0.15, 0.4, 0.5, 1.2)
call_count = 0


def compute_default_risk(t, x, y, z, recovery=0.4):
    intensity = torch.relu(torch.clamp(y - 0.1, max=0.5) * -2 + 0.2)
    return -(1 - recovery) * intensity * y - RATE * y


def scale_y_in_place(t, x, y, z):
    y *= 0.5
    return x


def count_calls(t, x, y, z):
    global call_count
    call_count = call_count + 1
    return y * (call_count % PROBLEM.steps)


def catch_errors(t, x, y, z):
    try:
        return y if t < 0.3 else -y
    except:  # noqa: E722
        return 2 * y


FORMULAS = {
    "sine": lambda t, x, y, z: y.sin() - z.square().sum(-1) / 2,
    "cubic": lambda t, x, y, z: y - y**3,
    "default risk": compute_default_risk,
    "time": lambda t, x, y, z: (1 - t) * y.tanh() + (t * z).mean(dim=2) / (2 + t**2) + math.pi * x[:, :1],
    "mask": lambda t, x, y, z: torch.where(y > z[..., 0], y, 2 * abs(y)) * (x > 0),
    "comparison": lambda t, x, y, z: y > x,
    "independent of y": lambda t, x, y, z: z.norm(dim=-1) * x[:, 0].unsqueeze(-1),
    "identity": lambda t, x, y, z: y,
}
OTHER_GENERATORS = {
    "mean of y": lambda t, x, y, z: y - y.mean(0),
    "sum of y": lambda t, x, y, z: y * y.sum(1, keepdim=True),
    "mean of x": lambda t, x, y, z: y * x.mean(0, keepdim=True),
    "negative row axis": lambda t, x, y, z: y * z.sum(-3),
    "total": lambda t, x, y, z: y * z.norm(2),
    "first row": lambda t, x, y, z: y * x[:1],
    "ellipsis": lambda t, x, y, z: y * x[..., :1, :],
    "lower rank": lambda t, x, y, z: y * x[:, 0],
    "mixed ranks": lambda t, x, y, z: y * (z * x).sum(2),
    "branch": lambda t, x, y, z: y if t < 0.3 else -y,
    "set": lambda t, x, y, z: y if t in {0.1, 0.4} else -y,
    "math": lambda t, x, y, z: y * math.exp(t),
    "type test": lambda t, x, y, z: y if torch.is_tensor(y) else -y,
    "tensor": lambda t, x, y, z: y * WEIGHTS,
    "number": lambda t, x, y, z: t,
    "in place": scale_y_in_place,
    "global": count_calls,
    "except": catch_errors,
}


@pytest.fixture
def scan_spy(monkeypatch):
    spy = Mock(wraps=scan._list_y_steps)
    monkeypatch.setattr(scan, "_list_y_steps", spy)
    return spy


def solve_with_callable(x0, y0, net, dw, **options):
    return fused_euler(x0, y0, lambda rows: net(rows), dw, **options)


def assert_within_bounds(errors):
    for error, bound in zip(errors, EULER_BOUNDS["full"], strict=True):
        assert error < bound


@pytest.mark.parametrize("solver", [fused_euler, solve_with_callable])
@pytest.mark.parametrize("name", FORMULAS)
def test_formula_is_scanned_and_matches_reference(name, solver, scan_spy):
    options = {"generator": FORMULAS[name], "times": TIMES}
    assert_within_bounds(compute_euler_errors(PROBLEM, "auto", "cpu", solver=solver, **options))
    assert scan_spy.call_count == 1


@pytest.mark.parametrize("solver", [fused_euler, solve_with_callable])
@pytest.mark.parametrize("name", OTHER_GENERATORS)
@torch.no_grad()
def test_other_generator_is_called_for_each_step(name, solver, scan_spy):
    generator = OTHER_GENERATORS[name]
    net = PROBLEM.build_network().eval()
    x0, y0, dw = PROBLEM.draw_inputs()
    _, actual = solver(x0, y0.clone(), net, dw, generator=generator, times=TIMES)
    # With `return_paths`, the generator is never traced.
    expected = fused_euler(x0, y0.clone(), net, dw, generator=generator, times=TIMES, return_paths=True).y[:, -1]
    torch.testing.assert_close(actual, expected)
    scan_spy.assert_not_called()


@given(batch=st.integers(1, 9), steps=st.integers(1, 60), d_y=st.integers(1, 3), d_w=st.integers(1, 5))
def test_scan_matches_reference_at_random_sizes(batch, steps, d_y, d_w):
    problem = Problem(batch, steps, d_y, d_w, width=8)
    assert_within_bounds(compute_euler_errors(problem, "auto", "cpu", generator=FORMULAS["sine"]))


@pytest.mark.parametrize("name", ["time", "independent of y"])
def test_scan_has_batched_and_second_derivatives(name, scan_spy):
    net = MLP([3, 3, 4], activation="tanh").double()
    inputs = [tensor.double().requires_grad_() for tensor in Problem(batch=2, steps=2, d_y=2, d_w=2).draw_inputs()]

    def solve(x0, y0, dw):
        return fused_euler(x0, y0, net, dw, generator=FORMULAS[name], backend="torch")[1]

    assert torch.autograd.gradcheck(solve, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(solve, inputs, fast_mode=True)
    x0, y0, dw = (tensor.detach() for tensor in inputs)
    compute_jacobian = partial(torch.autograd.functional.jacobian, lambda y0: solve(x0, y0, dw), y0)
    torch.testing.assert_close(compute_jacobian(vectorize=True), compute_jacobian())
    scan_spy.assert_called()


def test_formula_follows_its_variables_and_z_net_may_reuse_its_output():
    scale = 1.0

    def compute_results(solver, changes_scale):
        buffer = torch.zeros(PROBLEM.batch, PROBLEM.d_y * PROBLEM.d_w)

        def z_net(rows):
            nonlocal scale
            scale = float(rows[0, -1]) if changes_scale else scale
            return buffer.add_(rows[:, :1])

        x0, y0, dw = PROBLEM.draw_inputs()
        return solver(x0, y0, z_net, dw, generator=lambda t, x, y, z: scale * y + z.sum(2))

    for changes_scale in (False, True, False):
        actual = compute_results(fused_euler, changes_scale)
        torch.testing.assert_close(actual, compute_results(reference_euler, changes_scale))


def test_scan_runs_on_every_backend(target, scan_spy):
    net = PROBLEM.build_network().eval().to(target.device)
    inputs = [tensor.to(target.device) for tensor in PROBLEM.draw_inputs()]
    solver = partial(fused_euler, generator=FORMULAS["time"], backend=target.backend)
    actual = compute_values_and_gradients(solver, net, inputs)
    expected = compute_values_and_gradients(partial(reference_euler, generator=FORMULAS["time"]), net[:], inputs)
    assert_within_bounds(compute_max_errors(actual, expected))
    scan_spy.assert_called()


@pytest.mark.parametrize("generator", [lambda t, x, y, z: z.sum(2)[:, :1], lambda t, x, y, z: z])
def test_formula_of_wrong_shape_raises(generator):
    x0, y0, dw = PROBLEM.draw_inputs()
    with pytest.raises(ValueError, match="the shape of y"):
        fused_euler(x0, y0, PROBLEM.build_network(), dw, generator=generator)
