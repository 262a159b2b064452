"""A lower precision runs only if it meets its error bounds, for any weights and equations, and as weights change."""

import copy
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from bsdegen_fast import MLP, LinearGenerator, LinearProcess, Process, fused_euler
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.euler import calibration, fastest_precision
from bsdegen_fast.reference.euler import reference_euler
from bsdegen_fast.testing.bounds import EULER_BOUNDS
from bsdegen_fast.testing.euler import Problem, compute_euler_errors, solve_without_measuring

PROBLEM = Problem(batch=8, steps=64, d_y=16, d_w=16, width=64)
PRECISION = fastest_precision("cpu", "cpp", PROBLEM.steps)
FLOAT32_ERROR = 2e-6  # a larger error in Y_T shows that a lower precision ran

pytestmark = pytest.mark.skipif(PRECISION == "full", reason="this processor has no lower precision")


def build_network():
    return MLP([PROBLEM.d_w + 1, 32, PROBLEM.width, PROBLEM.d_y * PROBLEM.d_w], dropout=0)


def compute_errors(net, precision=PRECISION, **options):
    return compute_euler_errors(PROBLEM, "cpp", "cpu", precision, net, **options)


def is_within_bounds(errors, precision=PRECISION):
    return all(error < bound for error, bound in zip(errors, EULER_BOUNDS[precision], strict=True))


def compute_y(net, precision=PRECISION, **options):
    x0, y0, dw = PROBLEM.draw_inputs()
    _, y = fused_euler(x0, y0, net, dw, precision=precision, **options)
    return y


def draw_heavy_tailed_weights(net):
    for layer in (net[0], net[2], net[-1]):
        values = torch.distributions.StudentT(2.0).sample(layer.weight.shape)
        layer.weight.copy_(values / (3 * layer.in_features**0.5))


def sparsify_head(net):
    net[-1].weight.mul_(torch.rand_like(net[-1].weight) < 0.1)


def reduce_head_rank(net):
    out_features, in_features = net[-1].weight.shape
    rank_two_weight = torch.randn(out_features, 2) @ torch.randn(2, in_features)
    net[-1].weight.copy_(rank_two_weight / in_features**0.5)


def cancel_off_diagonal(net):
    """Makes each off-diagonal entry of Z the difference of two equal features, as training can do."""
    for parameter in net[2].parameters():
        parameter[1] = parameter[0]
    off_diagonal = ~torch.eye(PROBLEM.d_y, dtype=torch.bool).flatten()
    net[-1].weight[off_diagonal] *= 1e-2
    net[-1].bias[off_diagonal] *= 1e-2
    net[-1].weight[off_diagonal, :2] += torch.tensor([1.0, -1.0])


def add_outlier_feature(net):
    net[-1].weight[:, 0] *= 100


WEIGHT_TRANSFORMS = [
    draw_heavy_tailed_weights,
    sparsify_head,
    reduce_head_rank,
    cancel_off_diagonal,
    add_outlier_feature,
]
EQUATIONS = [
    {},
    {"generator": LinearGenerator(kappa=8)},
    {"generator": LinearGenerator(kappa=[0.1] * 15 + [-30])},
    {"generator": LinearGenerator(b=25)},
    {"generator": LinearGenerator(b=0), "process": LinearProcess(0, 1), "horizon": 60.0},
    {"times": (*(n / 1000 for n in range(64)), 1.9)},
    {"process": LinearProcess(30)},
    {"process": Process(lambda t, x: -x.sin(), lambda t, x: 1.0)},
]


@pytest.fixture(scope="module")
def trained_network():
    """A network fitted to Z = diag(x)."""
    torch.manual_seed(0)
    net = build_network()
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(300):
        rows = torch.cat([torch.randn(64, PROBLEM.d_w), torch.rand(64, 1)], dim=1)
        target_z = torch.diag_embed(rows[:, :-1]).flatten(1)
        nn.functional.mse_loss(net(rows), target_z).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net


@pytest.fixture
def measurements(monkeypatch):
    """The result of each measurement so far."""
    results = []
    measure_precision = calibration.measure_precision

    def record_measurement(*arguments):
        results.append(measure_precision(*arguments))
        return results[-1]

    monkeypatch.setattr(calibration, "measure_precision", record_measurement)
    return results


@pytest.mark.parametrize("transform_weights", WEIGHT_TRANSFORMS)
@settings(max_examples=6)
@given(seed=st.integers(0, 2**16), precision=st.sampled_from(["half", "int8"]))
def test_bounds_hold_on_structured_weights(transform_weights, seed, precision):
    torch.manual_seed(seed)
    net = build_network()
    with torch.no_grad():
        transform_weights(net)
    assert is_within_bounds(compute_errors(net, precision), precision)


@pytest.mark.parametrize("equations", EQUATIONS)
@pytest.mark.parametrize("precision", ["half", "int8"])
def test_bounds_hold_on_any_equations(trained_network, equations, precision):
    for net in (build_network(), trained_network):
        assert is_within_bounds(compute_errors(net, precision, **equations), precision)


def test_trained_network_exceeds_bounds_without_measurement(trained_network):
    assert not is_within_bounds(compute_errors(trained_network, solver=solve_without_measuring))


@torch.no_grad()
def test_untrained_network_keeps_lower_precision(target, measurements):
    steps = 32 if target.backend == "triton" else 64  # the interpreter is slow, and AVX2's int8 needs 64
    problem = Problem(batch=4, steps=steps, d_y=64, d_w=8, width=32)
    x0, y0, dw = (tensor.to(target.device) for tensor in problem.draw_inputs())
    net = problem.build_network().to(target.device).eval()
    _, y = fused_euler(x0, y0, net, dw, precision="int8", backend=target.backend)
    _, reference_y = reference_euler(x0, y0, net[:], dw)
    error = compute_relative_error(y, reference_y)
    expected_precision = fastest_precision(target.device, target.backend, problem.steps)
    if expected_precision == "full":
        assert measurements == []
        assert error <= FLOAT32_ERROR
    else:
        assert measurements == [expected_precision]
        assert error > FLOAT32_ERROR


def test_measurement_is_reused_until_weights_change(trained_network, measurements):
    net = build_network()
    compute_y(net)
    compute_y(net)
    assert measurements == [PRECISION]
    for parameter, trained in zip(net.parameters(), trained_network.parameters(), strict=True):
        parameter.data.copy_(trained)  # does not increment the version counter
    compute_y(net)
    assert len(measurements) == 2
    assert measurements[1] != PRECISION


def test_measurement_is_repeated_for_other_settings_and_when_expired(measurements, monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_REUSE_COUNT", 2)
    net = build_network()
    for _ in range(3):
        compute_y(net)
    assert len(measurements) == 2
    compute_y(net, generator=LinearGenerator(kappa=8))
    assert len(measurements) == 3
    with torch.inference_mode():
        compute_y(net, generator=LinearGenerator(kappa=8))
    assert len(measurements) == 4


def test_measurement_leaves_random_state_and_gradients_unchanged():
    net = PROBLEM.build_network()
    hooked_gradients = []
    net[0].weight.register_hook(hooked_gradients.append)
    x0, y0, dw = PROBLEM.draw_inputs()
    results = []
    for solver in (fused_euler, solve_without_measuring):
        torch.manual_seed(1)
        _, y = solver(x0, y0, net, dw, precision=PRECISION)
        results.append([y, torch.get_rng_state()])
    assert all(map(torch.equal, *results))
    assert not hooked_gradients
    assert all(parameter.grad is None for parameter in net.parameters())


def test_measurement_does_not_call_process_again(measurements):
    drift = Mock(side_effect=lambda t, x: -x)
    compute_y(build_network(), process=Process(drift, lambda t, x: 1.0))
    assert len(measurements) == 1
    assert drift.call_count == PROBLEM.steps


def test_measurement_does_not_call_stateful_trunk_again(measurements):
    net = nn.Sequential(nn.BatchNorm1d(PROBLEM.d_w + 1), *build_network())
    compute_y(net)
    assert len(measurements) == 1
    assert net[0].num_batches_tracked == PROBLEM.steps


def test_measurement_works_under_activation_checkpointing():
    net = build_network()
    reference_net = copy.deepcopy(net)
    checkpoint(partial(compute_y, net), use_reentrant=False).sum().backward()
    compute_y(reference_net).sum().backward()
    assert torch.equal(net[0].weight.grad, reference_net[0].weight.grad)


def test_learned_coefficient_runs_in_full_precision():
    net = build_network()
    process = LinearProcess(1.0, nn.Parameter(torch.tensor(1.0)))
    assert torch.equal(compute_y(net, process=process), compute_y(net, process=process, precision="full"))
