"""The route that `fused_euler` takes for each kind of problem."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from bsdegen_fast import MLP, LinearGenerator, LinearProcess, Process, fused_euler
from bsdegen_fast.euler import fastest_precision, step
from bsdegen_fast.euler.routes import Route, is_stepwise
from bsdegen_fast.euler.solvers import SOLVERS
from bsdegen_fast.reference.euler import reference_euler
from bsdegen_fast.testing.euler import Problem

D_W = 2
CUSTOM_PROCESS = Process(lambda t, x: -x, lambda t, x: 1.0)


def custom_generator(t, x, y, z):
    return -y


def build_rowwise_function(z_size):
    net = nn.Linear(D_W + 1, z_size)

    def z_net(rows):
        return net(rows)

    z_net.rowwise = True
    return z_net


NETWORKS = {
    "mlp": lambda z_size: MLP([D_W + 1, 4, z_size]),
    "dropout": lambda z_size: MLP([D_W + 1, 4, 4, z_size]),
    "batch norm and head": lambda z_size: nn.Sequential(nn.BatchNorm1d(D_W + 1), nn.Linear(D_W + 1, z_size)),
    "no head": lambda z_size: nn.Sequential(nn.Linear(D_W + 1, z_size), nn.Tanh()),
    "batch norm, no head": lambda z_size: nn.Sequential(nn.Linear(D_W + 1, z_size), nn.BatchNorm1d(z_size)),
    "function": lambda z_size: nn.Linear(D_W + 1, z_size).forward,
    "rowwise function": build_rowwise_function,
}

# (network, d_Y, options, expected route)
CASES = [
    ("mlp", 3, {}, Route.CLOSED_FORM_FUSED_HEAD),
    ("mlp", 3, {"generator": LinearGenerator(kappa=0)}, Route.CLOSED_FORM_FUSED_HEAD),
    ("mlp", 3, {"process": CUSTOM_PROCESS}, Route.CLOSED_FORM_FUSED_HEAD),
    ("mlp", 1, {"drift_samples": 2}, Route.CLOSED_FORM_FUSED_HEAD),
    ("batch norm and head", 3, {}, Route.CLOSED_FORM_FUSED_HEAD),
    ("mlp", 1, {}, Route.CLOSED_FORM_ONE_KERNEL),
    ("mlp", 2, {}, Route.CLOSED_FORM_ONE_KERNEL),
    ("mlp", 1, {"backend": "torch"}, Route.CLOSED_FORM_STORED_Z),
    ("mlp", 1, {"process": CUSTOM_PROCESS}, Route.CLOSED_FORM_STORED_Z),
    ("mlp", 2, {"generator": LinearGenerator(a=1)}, Route.CLOSED_FORM_STORED_Z),
    ("mlp", 2, {"generator": LinearGenerator(kappa=[1, 2])}, Route.CLOSED_FORM_STORED_Z),
    ("dropout", 1, {}, Route.CLOSED_FORM_STORED_Z),
    ("mlp", 2, {"precision": "int8"}, Route.CLOSED_FORM_ONE_KERNEL),  # Z is too small for a lower precision
    ("batch norm and head", 1, {}, Route.CLOSED_FORM_STORED_Z),
    ("batch norm and head", 3, {"generator": custom_generator}, Route.STEPWISE_HEAD),
    ("mlp", 3, {"generator": custom_generator}, Route.STEPWISE_NETWORK),
    ("mlp", 3, {"generator": LinearGenerator(b=[1, 2, 3])}, Route.STEPWISE_NETWORK),
    ("no head", 3, {}, Route.STEPWISE_NETWORK),
    ("batch norm, no head", 3, {}, Route.STEPWISE_NETWORK),
    ("rowwise function", 3, {"process": CUSTOM_PROCESS}, Route.STEPWISE_NETWORK),
    ("function", 3, {}, Route.STEPWISE_CALLABLE),
    ("mlp", 3, {"return_paths": True}, Route.STORED_PATHS),
    ("no head", 3, {"return_paths": True, "process": CUSTOM_PROCESS}, Route.STORED_PATHS),
    ("function", 3, {"return_paths": True}, Route.LITERAL),
    ("function", 3, {"process": CUSTOM_PROCESS}, Route.LITERAL),
    ("batch norm and head", 3, {"process": CUSTOM_PROCESS}, Route.LITERAL),
]


def draw_inputs(d_y):
    return Problem(batch=4, steps=5, d_y=d_y, d_w=D_W).draw_inputs()


@pytest.fixture
def find_route(monkeypatch):
    """Returns `fused_euler`, with each solver replaced by a stub that returns its route."""
    for route in Route:
        monkeypatch.setitem(SOLVERS, route, lambda problem, route=route: route)
    return fused_euler


@pytest.mark.parametrize(("network", "d_y", "options", "expected"), CASES)
def test_route_follows_network_and_equations(find_route, network, d_y, options, expected):
    x0, y0, dw = draw_inputs(d_y)
    z_net = NETWORKS[network](d_y * D_W)
    assert find_route(x0, y0, z_net, dw, **options) == expected


@pytest.mark.parametrize(("network", "expected"), [("mlp", Route.STEPWISE_HEAD), ("no head", Route.STEPWISE_NETWORK)])
def test_route_separates_head_if_z_spans_several_chunks(find_route, network, expected, monkeypatch):
    monkeypatch.setattr(step, "CHUNK_ELEMENTS", 1)
    x0, y0, dw = draw_inputs(d_y=3)
    z_net = NETWORKS[network](3 * D_W)
    assert find_route(x0, y0, z_net, dw, generator=custom_generator) == expected


def test_route_fuses_small_head_for_lower_precision(find_route):
    if fastest_precision("cpu") == "full":
        pytest.skip("this processor has no lower precision")
    x0, y0, dw = Problem(batch=256, steps=128, d_y=1, d_w=D_W).draw_inputs()
    z_net = NETWORKS["mlp"](D_W)
    assert find_route(x0, y0, z_net, dw, precision="full") == Route.CLOSED_FORM_ONE_KERNEL
    assert find_route(x0, y0, z_net, dw, precision="int8") == Route.CLOSED_FORM_FUSED_HEAD


def test_route_stores_scalar_z_of_many_rows_for_narrow_network(find_route):
    x0, y0, dw = Problem(batch=256, steps=128, d_y=1, d_w=1).draw_inputs()
    assert find_route(x0, y0, MLP([2, 8, 1]), dw) == Route.CLOSED_FORM_STORED_Z
    assert find_route(x0, y0, MLP([2, 40, 1]), dw) == Route.CLOSED_FORM_ONE_KERNEL


@pytest.mark.parametrize("convert", [lambda tensor: tensor.to("meta"), lambda tensor: TwoTensor(tensor, tensor + 1)])
def test_route_is_literal_without_readable_storage(find_route, convert):
    x0, y0, dw = map(convert, draw_inputs(d_y=3))
    assert find_route(x0, y0, NETWORKS["mlp"](3 * D_W), dw) == Route.LITERAL


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("process", [LinearProcess(), CUSTOM_PROCESS])
@pytest.mark.parametrize("generator", [LinearGenerator(), custom_generator])
def test_is_stepwise_agrees_with_route(find_route, network, process, generator):
    x0, y0, dw = draw_inputs(d_y=3)
    z_net = NETWORKS[network](3 * D_W)
    route = find_route(x0, y0, z_net, dw, process=process, generator=generator)
    assert is_stepwise(z_net, 3 * D_W, process, generator) == (route != Route.CLOSED_FORM_FUSED_HEAD)


class WrapInSubclass(nn.Module):
    def forward(self, x):
        return TwoTensor(x, x.clone())


@pytest.mark.parametrize("d_y", [1, 3])
@torch.no_grad()
def test_closed_form_routes_accept_tensor_subclass_from_trunk(d_y):
    x0, y0, dw = draw_inputs(d_y)
    head = nn.Linear(D_W + 1, d_y * D_W)
    _, actual = fused_euler(x0, y0, nn.Sequential(WrapInSubclass(), head), dw)
    _, expected = reference_euler(x0, y0, head, dw)
    torch.testing.assert_close(actual.a, expected)
