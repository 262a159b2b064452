"""Compares `fused_euler` with the literal float64 loop on the same noise."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from bsdegen_fast import MLP, LinearGenerator, LinearProcess, Process, fused_euler
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.backends.pytorch import activation as pytorch_activation
from bsdegen_fast.backends.pytorch import head as pytorch_head
from bsdegen_fast.euler import step
from bsdegen_fast.testing.bounds import EULER_BOUNDS
from bsdegen_fast.testing.euler import Problem, compute_euler_errors, solve_without_measuring

RECTANGULAR_PROBLEM = Problem(batch=7, steps=5, d_y=6, d_w=3, width=9, d_x=4)


def assert_matches_reference(problem, target, precision="full", **options):
    value_error, gradient_error = compute_euler_errors(problem, *target, precision=precision, **options)
    value_bound, gradient_bound = EULER_BOUNDS[precision]
    assert value_error < value_bound
    assert gradient_error < gradient_bound


@pytest.mark.parametrize("target", ["torch", "cpp"], indirect=True)
@pytest.mark.parametrize("precision", EULER_BOUNDS)
@pytest.mark.parametrize(
    "problem",
    [
        Problem(batch=1, steps=1, d_y=1, d_w=1, width=1),
        Problem(batch=5, steps=1, d_y=20, d_w=5, width=40),
        Problem(batch=7, steps=32, d_y=30, d_w=1, width=33),
        Problem(batch=131, steps=4, d_y=9, d_w=32, width=130),
        Problem(batch=1, steps=65, d_y=31, d_w=33, width=100),
        Problem(batch=20, steps=35, d_y=19, d_w=5, width=67),
        Problem(batch=5, steps=35, d_y=47, d_w=11, width=33),
        Problem(batch=69, steps=32, d_y=30, d_w=1, width=33),
        Problem(batch=3, steps=67, d_y=59, d_w=9, width=67),
    ],
    ids=str,
)
def test_unaligned_sizes_match_reference(problem, target, precision):
    assert_matches_reference(problem, target, precision)


@pytest.mark.parametrize("target", ["triton"], indirect=True)
@pytest.mark.parametrize(
    ("problem", "precision"),
    [
        (Problem(batch=1, steps=1, d_y=1, d_w=1, width=1), "full"),
        (Problem(batch=5, steps=1, d_y=20, d_w=5, width=40), "full"),
        (Problem(batch=7, steps=9, d_y=31, d_w=33, width=100), "full"),
        (Problem(batch=131, steps=4, d_y=9, d_w=32, width=130), "half"),
        (Problem(batch=69, steps=32, d_y=30, d_w=1, width=33), "half"),
        (Problem(batch=5, steps=35, d_y=47, d_w=11, width=33), "int8"),
    ],
    ids=str,
)
def test_unaligned_sizes_match_reference_in_triton(problem, target, precision):
    """The interpreter is slow, so each problem runs only at the lowest precision that its sizes allow."""
    assert_matches_reference(problem, target, precision, solver=solve_without_measuring)


@pytest.mark.parametrize("precision", EULER_BOUNDS)
@pytest.mark.parametrize(
    "problem",
    [
        Problem(batch=23, steps=200, d_y=20, d_w=32, width=520),
        Problem(batch=3, steps=32, d_y=140, d_w=32, width=40),
    ],
    ids=str,
)
def test_cpp_matches_reference_across_cache_blocks(problem, precision):
    assert_matches_reference(problem, ("cpp", "cpu"), precision)


def test_pytorch_matches_reference_across_tiles(monkeypatch):
    monkeypatch.setattr(pytorch_activation, "_CPU_TILE_ELEMENTS", 500)
    monkeypatch.setattr(pytorch_head, "_TILE_ELEMENTS", 500)
    assert_matches_reference(Problem(batch=7, steps=9, d_y=5, d_w=4, width=20), ("torch", "cpu"))


@given(
    batch=st.integers(1, 20),
    steps=st.integers(1, 50),
    d_y=st.integers(1, 40),
    d_w=st.integers(1, 35),
    width=st.integers(1, 140),
)
def test_cpp_matches_reference_at_random_sizes(batch, steps, d_y, d_w, width):
    assert_matches_reference(Problem(batch, steps, d_y, d_w, width), ("cpp", "cpu"))


@pytest.mark.parametrize("precision", ["half", "int8"])
@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_lower_precision_accepts_any_gradient_scale(target, precision, scale, lower_precision_at_any_size):
    problem = Problem(batch=2, steps=64, d_y=16, d_w=8, width=48)
    assert_matches_reference(problem, target, precision, gradient_scale=scale, solver=solve_without_measuring)


def draw_matrix(row_count, column_count):
    rng = torch.Generator().manual_seed(row_count)
    return torch.randn(row_count, column_count, generator=rng) / math.sqrt(column_count)


def compute_state_dependent_diffusion(t, x):
    row_scales = x.cos() + t
    return row_scales[:, :, None] * draw_matrix(4, 3).to(x)


class SaturatingGenerator(LinearGenerator):
    def evaluate_from_magnitude(self, x, y, magnitude):
        return magnitude.tanh() - y


NONUNIFORM_TIMES = (0.1, 0.15, 0.4, 0.5, 1.2, 1.25)

# For the sizes of RECTANGULAR_PROBLEM.
EQUATIONS = {
    "brownian": {"process": LinearProcess(0, 1)},
    "diagonal reversion": {"process": LinearProcess([0.5, 1, 2, 3], draw_matrix(4, 3))},
    "dense reversion": {"process": LinearProcess(torch.eye(4) + draw_matrix(4, 4), draw_matrix(4, 3))},
    "callable process": {"process": Process(lambda t, x: t - x.sin(), compute_state_dependent_diffusion)},
    "a and kappa": {"generator": LinearGenerator(draw_matrix(6, 4), 0.7, [0, 1, 2, -1, 0.5, 3])},
    "zero kappa": {"generator": LinearGenerator(kappa=0)},
    "zero discounts": {"generator": LinearGenerator(b=5)},
    "diagonal b": {"generator": LinearGenerator(draw_matrix(6, 4), torch.linspace(-1, 1, 6))},
    "dense b": {"generator": LinearGenerator(b=draw_matrix(6, 6), kappa=0.5)},
    "callable generator": {"generator": lambda t, x, y, z: t * y.tanh() + z.square().sum(2) + x[:, :1]},
    "generator subclass": {"generator": SaturatingGenerator()},
    "learned scalar volatility": {"process": LinearProcess(1, nn.Parameter(torch.tensor(0.5)))},
    "nonuniform grid": {"times": NONUNIFORM_TIMES},
    "nonuniform grid, stepwise": {"times": NONUNIFORM_TIMES, "generator": lambda t, x, y, z: t * y},
    "long horizon": {"horizon": 3.0},
}


@pytest.fixture
def two_steps_per_chunk(monkeypatch):
    step_elements = RECTANGULAR_PROBLEM.batch * RECTANGULAR_PROBLEM.d_y * RECTANGULAR_PROBLEM.d_w
    monkeypatch.setattr(step, "CHUNK_ELEMENTS", 2 * step_elements)


@pytest.mark.parametrize("name", EQUATIONS)
def test_custom_equations_match_reference(name, target, two_steps_per_chunk):
    assert_matches_reference(RECTANGULAR_PROBLEM, target, **EQUATIONS[name])


class DoublingSequential(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)


def build_mlp_with_hooked_head():
    net = MLP([5, 8, 18])
    net[-1].register_forward_hook(lambda module, inputs, output: 2 * output)
    return net


NETWORKS = {
    "head only": lambda: nn.Sequential(nn.Linear(5, 18, bias=False)),
    "unfused trunk": lambda: nn.Sequential(nn.Linear(5, 8), nn.LayerNorm(8), nn.GELU("tanh"), nn.Linear(8, 18)),
    "tanh gelu": lambda: nn.Sequential(nn.Linear(5, 8), nn.GELU("tanh"), nn.Linear(8, 18)),
    "no linear head": lambda: nn.Sequential(nn.Linear(5, 18), nn.Tanh(), nn.Unflatten(1, (6, 3))),
    "shared head": lambda: nn.Sequential(nn.Linear(5, 12), nn.Unflatten(1, (6, 2)), nn.Linear(2, 3)),
    "overridden forward": lambda: DoublingSequential(nn.Linear(5, 18)),
    "hooked head": build_mlp_with_hooked_head,
    "weight norm": lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(5, 18))),
    "batch norm": lambda: nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 18)),
    "batch norm, no head": lambda: nn.Sequential(nn.Linear(5, 18), nn.Tanh(), nn.BatchNorm1d(18)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_custom_networks_match_reference(name, target, two_steps_per_chunk):
    assert_matches_reference(RECTANGULAR_PROBLEM, target, net=NETWORKS[name]())


@pytest.mark.parametrize("learns_b", [False, True])
def test_learned_coefficients_pass_gradcheck(learns_b, two_steps_per_chunk):
    net = MLP([3, 4, 3, 4], dropout=0.3).double()
    shapes = [(2,), (2, 2), (2, 2), (2,), ()]
    coefficients = [nn.Parameter(torch.rand(shape, dtype=torch.float64)) for shape in shapes]
    reversion, volatility, a, kappa, b = coefficients
    process = LinearProcess(reversion, volatility)
    generator = LinearGenerator(a, b if learns_b else -1, kappa)
    problem = Problem(batch=2, steps=3, d_y=2, d_w=2)
    inputs = [tensor.double().requires_grad_() for tensor in problem.draw_inputs()]

    def solve(x0, y0, dw, *parameters):
        torch.manual_seed(0)
        return fused_euler(x0, y0, net, dw, process=process, generator=generator, drift_samples=2)

    assert torch.autograd.gradcheck(solve, [*inputs, *net.parameters(), *coefficients])


class GeometricDecay(nn.Module):
    """Maps (x, t) to q^(N − n − 1) at t = n/N."""

    def __init__(self, q, steps):
        super().__init__()
        self.q = q
        self.steps = steps

    def forward(self, inputs):
        step_indices = (inputs[:, -1:] * self.steps).round()
        return self.q ** (self.steps - step_indices - 1)


def test_every_path_matches_analytic_solution(target):
    """With Y₀ = qᴺ C X₀ + √2 |C| ((1 + h)⁻ᴺ − qᴺ) and Zₙ = √2 q^(N−n−1) C, the scheme gives Y_N = C X_N."""
    problem = Problem(batch=4, steps=20, d_y=11, d_w=5)
    steps = problem.steps
    h = 1 / steps
    q = (1 - h) / (1 + h)
    c = torch.randn(problem.d_y, problem.d_w)
    x0, _, dw = problem.draw_inputs()
    y0 = q**steps * x0 @ c.T + math.sqrt(2) * c.abs().sum(1) * ((1 + h) ** -steps - q**steps)
    head = nn.Linear(1, c.numel(), bias=False)
    head.weight.data = math.sqrt(2) * c.view(-1, 1)
    net = nn.Sequential(GeometricDecay(q, steps), head)

    arguments = [argument.to(target.device) for argument in (x0, y0, net, dw)]
    x, y = fused_euler(*arguments, backend=target.backend)
    assert compute_relative_error(y, x.cpu() @ c.T) < 1e-5


@pytest.mark.parametrize("drift_samples", [1, 4, 7])
def test_drift_sampling_is_unbiased(drift_samples):
    problem = Problem(batch=1, steps=10, d_y=3, d_w=2, width=8)
    net = problem.build_network().eval()
    x0, y0, dw = problem.draw_inputs()
    _, expected = fused_euler(x0, y0, net, dw)
    _, y_from_all_steps = fused_euler(x0, y0, net, dw, drift_samples=problem.steps)
    assert torch.equal(y_from_all_steps, expected)

    draw_count = 20_000
    x0, y0, dw = (tensor.expand(draw_count, *tensor.shape[1:]) for tensor in (x0, y0, dw))
    _, estimates = fused_euler(x0, y0, net, dw, drift_samples=drift_samples)
    standard_error = estimates.std(0) / math.sqrt(draw_count)
    assert (estimates.std(0) > 1e-3).all()
    assert ((estimates.mean(0) - expected).abs() < 4 * standard_error).all()


@pytest.mark.parametrize("target", ["cpp", "triton"], indirect=True)
def test_drift_sampling_matches_pytorch_backend(target):
    problem = Problem(batch=9, steps=20, d_y=5, d_w=4, width=20)
    net = problem.build_network().to(target.device)
    x0, y0, dw = (tensor.to(target.device) for tensor in problem.draw_inputs())

    def compute_results(backend):
        torch.manual_seed(3)
        _, y = fused_euler(x0, y0, net, dw, drift_samples=3, backend=backend)
        return [y, *torch.autograd.grad(y.square().sum(), list(net.parameters()))]

    assert max(map(compute_relative_error, compute_results(target.backend), compute_results("torch"))) < 1e-5


FROZEN_PARAMETERS = {
    "trunk": slice(0, -2),
    "head": slice(-2, None),
    "head weight": slice(-2, -1),
    "head bias": slice(-1, None),
}


@pytest.mark.parametrize("name", FROZEN_PARAMETERS)
def test_partly_frozen_network_matches_reference(name, target):
    problem = Problem(batch=3, steps=4, d_y=5, d_w=3, width=8)
    net = problem.build_network()
    parameters = list(net.parameters())
    for parameter in parameters[FROZEN_PARAMETERS[name]]:
        parameter.requires_grad_(False)
    assert_matches_reference(problem, target, net=net, input_gradients=False)
