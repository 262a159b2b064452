"""For any z_net and generator, `fused_euler` gives the literal loop's values, gradients and side effects."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from bsdegen_fast import LinearGenerator, Process, fused_euler
from bsdegen_fast.reference.euler import reference_euler
from bsdegen_fast.testing.bounds import EULER_BOUNDS
from bsdegen_fast.testing.euler import Problem, compute_max_errors, compute_values_and_gradients

WIDTH = 6
SINGLE_CHUNK = 2**24  # elements of Z, more than any problem here has


class AlternatingLinear(nn.Module):
    """Selects a layer by a Python counter of its calls."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.call_count = 0

    def forward(self, x):
        self.call_count += 1
        return self.layers[self.call_count % 2](x)

    def get_extra_state(self):
        return self.call_count


class BatchAttention(nn.Module):
    def forward(self, x):
        attention = (x @ x.T / WIDTH).softmax(1)
        return attention @ x + x.mean(0)


class AddPreviousMean(nn.Module):
    """Adds the mean of the previous call's input, which it keeps in a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("previous_mean", torch.zeros(WIDTH))

    def forward(self, x):
        output = x + self.previous_mean
        self.previous_mean = x.detach().mean(0)
        return output


class PotentialGradient(nn.Module):
    """Computes the gradient of a learned potential with torch.func."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, 3)

    def forward(self, x):
        return torch.func.grad(lambda rows: self.linear(rows).sin().sum())(x)


class CenteringLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0) / 2)


def build_hooked_linear():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.register_forward_hook(lambda module, inputs, output: output + output.mean(0))
    return layer


def build_spectral_linear(out_features=WIDTH):
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, out_features))
    layer.parametrizations.weight[0]._v.uniform_()  # far from convergence, so that each call changes it
    return layer


LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "tanh": nn.Tanh,
    "in place": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ELU(inplace=True)),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "softmax within rows": lambda: nn.Softmax(1),
    "softmax across rows": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Softmax(0)),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH, eps=0.1),
    "batch norm in eval mode": lambda: nn.BatchNorm1d(WIDTH).eval(),
    "spectral norm": build_spectral_linear,
    "call counter": AlternatingLinear,
    "attention": BatchAttention,
    "stateful buffer": AddPreviousMean,
    "torch.func": PotentialGradient,
    "subclass": lambda: CenteringLinear(WIDTH, WIDTH),
    "hook": build_hooked_linear,
}
OUTPUT_LAYERS = {
    "head": lambda z_size: [nn.Linear(WIDTH, z_size)],
    "spectral head": lambda z_size: [build_spectral_linear(z_size)],
    "no head": lambda z_size: [nn.Linear(WIDTH, z_size), nn.Tanh()],
}


class StatefulGenerator:
    """Counts its calls, and saves Z, a view of Z and values derived from Z for the backward pass."""

    def __init__(self):
        self.call_count = 0

    def __call__(self, t, x, y, z):
        self.call_count += 1
        y_gradient = torch.func.grad(lambda y: y.cos().sum())(y)
        return (z.sin().square().sum(2) + z[:, :, -1].cos() * y_gradient) / self.call_count


GENERATORS = {
    "paper": lambda d_y: LinearGenerator(),
    "diagonal": lambda d_y: LinearGenerator(b=[0.5] * d_y),
    "custom": lambda d_y: StatefulGenerator(),
}


def build_network(layer_names, output_name, problem):
    torch.manual_seed(0)
    input_layers = [nn.ELU(inplace=True), nn.Linear(problem.d_w + 1, WIDTH)]
    hidden_layers = [LAYERS[name]() for name in layer_names]
    output_layers = OUTPUT_LAYERS[output_name](problem.d_y * problem.d_w)
    return nn.Sequential(*input_layers, *hidden_layers, *output_layers)


def run_solver(solver, dtype, net, generator_name, problem, as_function, scale):
    """Returns [X_T, Y_T, all gradients], and the final state of the network and the generator."""
    net = copy.deepcopy(net).to(dtype)
    generator = GENERATORS[generator_name](problem.d_y)

    def solve(x0, y0, net, dw):
        z_net = partial(net) if as_function else net
        return solver(x0, y0, z_net, dw, generator=generator)

    x0, y0, dw = problem.draw_inputs()
    inputs = [tensor.to(dtype) for tensor in (x0, scale * y0, dw)]
    x, y, *gradients = compute_values_and_gradients(solve, net, inputs, scale)
    # A normalization makes some gradients 0, and their separate relative errors are undefined.
    flat_gradients = torch.cat([gradient.flatten() for gradient in gradients])
    state = [net.state_dict(), getattr(generator, "call_count", 0)]
    return [x, y, flat_gradients], state


def assert_matches_reference(net, generator_name, problem, chunk_elements, as_function=False, backend="cpp", scale=1.0):
    arguments = (net, generator_name, problem, as_function, scale)
    with patch("bsdegen_fast.euler.step.CHUNK_ELEMENTS", chunk_elements):
        actual, actual_state = run_solver(partial(fused_euler, backend=backend), torch.float32, *arguments)
    expected, expected_state = run_solver(reference_euler, torch.float64, *arguments)

    value_error, gradient_error = compute_max_errors(actual, expected)
    value_bound, gradient_bound = EULER_BOUNDS["full"]
    assert value_error < value_bound
    assert gradient_error < gradient_bound
    torch.testing.assert_close(actual_state, expected_state, rtol=1e-4, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("layer_name", LAYERS)
@pytest.mark.parametrize(
    ("output_name", "generator_name"), [("head", "paper"), ("head", "custom"), ("no head", "diagonal")]
)
def test_layer_matches_reference(layer_name, output_name, generator_name):
    problem = Problem(batch=5, steps=4, d_y=2, d_w=3)
    net = build_network([layer_name], output_name, problem)
    assert_matches_reference(net, generator_name, problem, chunk_elements=60)


@settings(max_examples=120)
@given(
    layer_names=st.lists(st.sampled_from(list(LAYERS)), max_size=3),
    output_name=st.sampled_from(list(OUTPUT_LAYERS)),
    generator_name=st.sampled_from(list(GENERATORS)),
    problem=st.builds(Problem, st.integers(2, 7), st.integers(2, 6), st.integers(1, 7), st.integers(1, 7)),
    as_function=st.booleans(),
    chunk_elements=st.sampled_from([1, 200, SINGLE_CHUNK]),
    backend=st.sampled_from(["auto", "cpp", "torch"]),
    scale=st.sampled_from([1e-12, 1.0]),
)
def test_random_network_matches_reference(
    layer_names, output_name, generator_name, problem, as_function, chunk_elements, backend, scale
):
    net = build_network(layer_names, output_name, problem)
    assert_matches_reference(net, generator_name, problem, chunk_elements, as_function, backend, scale)


@pytest.mark.parametrize(("rowwise", "expected_row_counts"), [(False, [5] * 4), (True, [20])])
def test_function_receives_several_steps_only_if_rowwise(rowwise, expected_row_counts):
    row_counts = []

    def z_net(inputs):
        row_counts.append(len(inputs))
        return inputs[:, :3]

    z_net.rowwise = rowwise
    x0, y0, dw = Problem(batch=5, steps=4, d_y=1, d_w=3).draw_inputs()
    fused_euler(x0, y0, z_net, dw)
    assert row_counts == expected_row_counts


@pytest.mark.parametrize("shares_state", [False, True])
@torch.no_grad()
def test_process_may_modify_x_and_share_state_with_z_net(shares_state):
    net = nn.Linear(4, 3)
    state = {"last_z": 0}

    def compute_and_store_z(rows):
        state["last_z"] = net(rows)
        return state["last_z"]

    z_net = compute_and_store_z if shares_state else net
    process = Process(lambda t, x: state["last_z"] - x.clamp_(min=0), lambda t, x: 1.0)
    x0, y0, dw = Problem(batch=5, steps=4, d_y=1, d_w=3).draw_inputs()
    actual = fused_euler(x0.clone(), y0, z_net, dw, process=process)
    expected = reference_euler(x0.clone(), y0, z_net, dw, process=process)
    torch.testing.assert_close(actual, expected)
