"""`fused_euler` under `torch.compile`: one graph with the fused kernels on the closed-form routes."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import AotEagerAndRecordGraphs

from bsdegen_fast import MLP, LinearGenerator, LinearProcess, Process, fused_euler
from bsdegen_fast.backends.euler import HEAD
from bsdegen_fast.euler import assume_precision, fastest_precision
from bsdegen_fast.testing.bounds import EULER_BOUNDS
from bsdegen_fast.testing.euler import Problem, compute_max_errors, compute_values_and_gradients

PROBLEM = Problem(batch=7, steps=5, d_y=4, d_w=3, width=16)


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def list_operators(recorder):
    """Returns the names of this package's operators in the only forward graph."""
    (graph,) = recorder.fw_graphs
    targets = [str(node.target) for node in graph.graph.nodes]
    return [target.split(".")[1] for target in targets if target.startswith("bsdegen_fast.")]


def assert_matches_eager(compiled, solver, net, inputs, **options):
    actual = compute_values_and_gradients(compiled, net, inputs, **options)
    expected = compute_values_and_gradients(solver, net, inputs, **options)
    value_error, gradient_error = compute_max_errors(actual, expected)
    value_bound, gradient_bound = EULER_BOUNDS["full"]
    assert value_error < value_bound
    assert gradient_error < gradient_bound


# (d_Y, whether x0, y0 and dw require gradients, options, the expected operators)
CASES = {
    "fused head": (
        4,
        True,
        {"horizon": 0.7, "process": LinearProcess(nn.Parameter(torch.ones(3)), 2)},
        ["euler_x_path", "euler_head"],
    ),
    "one kernel": (
        1,
        False,
        {"times": [0, 0.1, 0.3, 0.4, 0.8, 1], "process": LinearProcess(0.5, 2)},
        ["euler_dense_scheme"],
    ),
}


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")  # about the recording backend
@pytest.mark.parametrize("name", CASES)
def test_closed_form_compiles_once_for_any_batch_and_matches_eager(name):
    d_y, input_gradients, options, expected_operators = CASES[name]
    problem = replace(PROBLEM, d_y=d_y)
    net = MLP([4, 16, d_y * 3])
    solver = partial(fused_euler, **options)
    recorder = AotEagerAndRecordGraphs()
    compiled = torch.compile(solver, backend=recorder, fullgraph=True, dynamic=True)
    for batch in (7, 2, 40):
        inputs = replace(problem, batch=batch).draw_inputs()
        assert_matches_eager(compiled, solver, net, inputs, input_gradients=input_gradients)
    assert list_operators(recorder) == expected_operators


def test_stored_z_with_custom_process_compiles_in_one_graph():
    process = Process(lambda t, x: -x.sin(), lambda t, x: x.cos())
    net = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6))
    solver = partial(fused_euler, process=process, generator=LinearGenerator(b=0.5, kappa=[1, 2]))
    compiled = torch.compile(solver, backend="aot_eager", fullgraph=True)
    assert_matches_eager(compiled, solver, net, replace(PROBLEM, steps=2, d_y=2).draw_inputs())


def test_compiled_dropout_and_drift_samples_follow_the_seed_of_each_call(monkeypatch):
    # Eager mode then draws its dropout seed as the graph does.
    draw_seed = partial(torch.randint, 2**31, (2,), dtype=torch.int32)
    monkeypatch.setattr("bsdegen_fast.euler.activation.draw_dropout_seed", lambda *_: draw_seed())
    net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.GELU(), nn.Linear(16, 12))

    def solve_seeded(seed, solver, *arguments):
        torch.manual_seed(seed)
        return solver(*arguments)

    solver = partial(fused_euler, drift_samples=2)
    compiled = torch.compile(solver, backend="aot_eager", fullgraph=True)
    for seed in (1, 2):
        seeded_solvers = [partial(solve_seeded, seed, function) for function in (compiled, solver)]
        assert_matches_eager(*seeded_solvers, net, PROBLEM.draw_inputs())


def test_sign_shape_matches_kernel_output(target):
    hidden = torch.ones(2, 3, 4, device=target.device)
    weight = torch.ones(17, 9, 4, device=target.device)
    operands = (hidden, hidden[:, :, 0].contiguous(), weight, weight[:, :, 0].contiguous())
    _, signs = HEAD.get_module(target.backend).forward(*operands, "full", True)
    expected = (0,) if signs is None else signs.shape
    assert HEAD.get_module(target.backend).get_sign_shape(2 * 3, 17, 9) == expected


@torch.no_grad()
def test_compiled_precision_is_full_unless_assumed():
    if fastest_precision("cpu", steps=64) == "full":
        pytest.skip("this processor has no lower precision")
    x0, y0, dw = Problem(batch=16, steps=64, d_y=24, d_w=3).draw_inputs()
    net = MLP([4, 16, 72])

    def solve(precision):
        return fused_euler(x0, y0, net, dw, precision=precision)[1]

    compiled = torch.compile(solve, backend="eager", fullgraph=True)
    full_y = solve("full")
    with assume_precision(net):
        assumed_y = solve("int8")
        torch.testing.assert_close(compiled("int8"), assumed_y)
    assert not torch.allclose(assumed_y, full_y, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(compiled("int8"), full_y)


def test_stepwise_route_breaks_the_graph():
    x0, y0, dw = PROBLEM.draw_inputs()
    net = MLP([4, 16, 12])

    def solve():
        return fused_euler(x0, y0, net, dw, generator=lambda t, x, y, z: y.sin())[1]

    with pytest.raises(torch._dynamo.exc.Unsupported, match="disable"):
        torch.compile(solve, backend="eager", fullgraph=True)()


def test_autocast_does_not_change_compiled_gradients():
    x0, y0, dw = PROBLEM.draw_inputs()
    net = MLP([4, 16, 12])

    def compute_gradient(solver):
        with torch.autocast("cpu"):
            _, y = solver(x0, y0, net, dw)
        return torch.autograd.grad(y.square().sum(), net[0].weight)[0]

    compiled = torch.compile(fused_euler, backend="aot_eager")
    torch.testing.assert_close(compute_gradient(compiled), compute_gradient(fused_euler))
