"""Invalid arguments raise an error that names them."""

import math

import pytest
import torch
from torch import nn

from bsdegen_fast import MLP, LinearGenerator, LinearProcess, Process, fused_euler, fused_euler_step
from bsdegen_fast.testing.euler import Problem

pytestmark = pytest.mark.usefixtures("kernels_at_any_size")
PROBLEM = Problem(batch=4, steps=33, d_y=5, d_w=3, width=8)


class CastToFloat32(nn.Module):
    def forward(self, x):
        return x.float()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"x0": torch.zeros(4)}, "x0 must have"),
        ({"y0": torch.zeros(3, 5)}, "y0 has batch = 3"),
        ({"dw": torch.zeros(4, 0, 3)}, "dw must have"),
        ({"dw": torch.zeros(4, 2, 3, dtype=torch.int64)}, "dw must be a floating"),
        ({"dw": torch.zeros(4, 2, 3, device="meta")}, "dw is on meta"),
        ({"z_net": MLP([4, 8, 16])}, "z_net must return 5 × 3"),
        ({"z_net": lambda rows: rows}, "z_net must return 5 × 3"),
        ({"z_net": MLP([7, 8, 15])}, "7 inputs"),
        ({"z_net": MLP([4, 8, 15]).double()}, "network is torch.float64"),
        ({"z_net": nn.Sequential(CastToFloat32(), nn.Linear(4, 15)), "x0": torch.zeros(4, 3).double()}, "network is"),
        ({"precision": "fp8"}, "precision must be"),
        ({"backend": "cuda"}, "backend must be"),
        ({"backend": "cuda", "z_net": abs, "process": Process(max, max)}, "backend must be"),
        ({"backend": "cpp", "x0": torch.zeros(4, 3).double()}, "cannot run.*float32"),
        ({"drift_samples": 0}, "drift_samples must be"),
        ({"horizon": math.nan}, "horizon must be"),
        ({"times": (0, 1)}, "times must have 34"),
        ({"times": (0,) * 34}, "times must be finite and strictly increasing"),
        ({"process": LinearProcess([1, 2])}, "reversion must be"),
        ({"process": LinearProcess(1, torch.ones(3, 2))}, "volatility must be"),
        ({"process": Process(lambda t, x: x, lambda t, x: torch.eye(2))}, "diffusion must return"),
        ({"process": Process(lambda t, x: x, lambda t, x: None)}, "diffusion must return a tensor or a number"),
        ({"process": Process(lambda t, x: x[:, 0], lambda t, x: 1)}, "drift must return"),
        ({"generator": LinearGenerator(b=1e6)}, "Y overflows"),
        ({"generator": LinearGenerator(a=1)}, "a must be a 5 × 3 matrix"),
        ({"generator": LinearGenerator(kappa=[1, 2])}, "kappa must be"),
        ({"generator": lambda t, x, y, z: y.sum(1)}, "generator must return"),
    ],
)
def test_fused_euler_rejects_invalid_argument(overrides, message):
    x0, y0, dw = PROBLEM.draw_inputs()
    arguments = {"x0": x0, "y0": y0, "z_net": PROBLEM.build_network().eval(), "dw": dw} | overrides
    with pytest.raises((ValueError, TypeError), match=message):
        fused_euler(**arguments)


def test_stored_z_route_rejects_wrong_z_shape():
    z_net = nn.Sequential(nn.Linear(4, 16), nn.Unflatten(1, (2, 8)), nn.Linear(8, 3))
    with pytest.raises(ValueError, match="z_net must return 1 × 3"):
        fused_euler(torch.randn(8, 3), torch.zeros(8, 1), z_net, torch.randn(8, 5, 3))


@pytest.mark.parametrize(("z_shape", "h", "message"), [((2, 3, 4), 0.1, "z has d_Y = 3"), ((2, 4, 3), 0, "h must be")])
def test_fused_euler_step_rejects_invalid_argument(z_shape, h, message):
    x = torch.zeros(2, 3)
    y = torch.zeros(2, 4)
    dw = torch.zeros(2, 3)
    with pytest.raises(ValueError, match=message):
        fused_euler_step(x, y, torch.zeros(z_shape), dw, h)


def test_generator_rejects_infinite_coefficient():
    with pytest.raises(ValueError, match="kappa must be finite"):
        LinearGenerator(kappa=math.inf)


@pytest.mark.parametrize("argument", ["horizon", "times tensor", "times list", "h", "t"])
def test_time_rejects_requires_grad(argument):
    time = torch.tensor(1.0, requires_grad=True)
    x = torch.ones(2, 3)
    y = torch.ones(2, 1)
    z = torch.ones(2, 1, 3)
    dw = torch.ones(2, 1, 3)
    z_net = nn.Linear(4, 3)
    calls = {
        "horizon": lambda: fused_euler(x, y, z_net, dw, horizon=time),
        "times tensor": lambda: fused_euler(x, y, z_net, dw, times=time * torch.arange(2)),
        "times list": lambda: fused_euler(x, y, z_net, dw, times=[0.0, time]),
        "h": lambda: fused_euler_step(x, y, z, dw[:, 0], time),
        "t": lambda: fused_euler_step(x, y, z, dw[:, 0], 0.1, t=time),
    }
    with pytest.raises(ValueError, match="must not require a gradient"):
        calls[argument]()
