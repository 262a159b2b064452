"""`fused_euler` at the sizes of a PDE solver, where d_Y = 1, against looped, batched and compiled PyTorch."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any, Literal, NamedTuple, get_args

import torch
from measure import Row, measure_median_seconds
from torch import Tensor, nn

from bsdegen_fast import LinearGenerator, LinearProcess, fused_euler

Design = Literal["linear f", "nonlinear f", "per-step networks"]


class SolverCase(NamedTuple):
    design: Design
    batch: int
    steps: int
    d: int  # d_X and d_W


# (batch, steps, d)
_SIZES = [
    (64, 20, 1),
    (512, 100, 1),
    (64, 20, 3),
    (512, 100, 3),
    (64, 20, 20),
    (512, 100, 20),
    (64, 20, 100),
    (512, 20, 100),
    (64, 100, 100),
]
CASES = [SolverCase(design, *sizes) for design, sizes in product(get_args(Design), _SIZES)]

_EXTRA_WIDTH = 10  # the hidden layers have d + 10 units
_TOLERANCE = 1e-3
_ROUND_COUNT = 3
_MAX_UNROLLED_STEPS = 20  # torch.compile unrolls the loop over a nonlinear f, and its compile time grows with the steps


def _build_network(input_width: int, d: int) -> nn.Sequential:
    width = d + _EXTRA_WIDTH
    return nn.Sequential(
        nn.Linear(input_width, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, d),
    )


def _evaluate_linear_generator(t: float, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return z.abs().sum(-1) - y


def _evaluate_nonlinear_generator(t: float, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return y.sin() - z.square().sum(-1) / 2


class _Solvers:
    """Three implementations that compute Y_N for one case, where X is a Brownian motion."""

    def __init__(self, case: SolverCase, device: torch.device) -> None:
        self.case = case
        self.h = 1 / case.steps
        self.x0 = torch.randn(case.batch, case.d, device=device)
        self.y0 = torch.zeros(case.batch, 1, device=device)
        self.dw = torch.randn(case.batch, case.steps, case.d, device=device) * self.h**0.5
        self.shared_network = _build_network(case.d + 1, case.d).to(device)
        self.step_networks = [_build_network(case.d, case.d).to(device) for _ in range(case.steps)]
        self.is_linear = case.design == "linear f"
        self.has_step_networks = case.design == "per-step networks"
        self.generator = _evaluate_linear_generator if self.is_linear else _evaluate_nonlinear_generator
        self.fused_generator: Any = LinearGenerator() if self.is_linear else self.generator
        self.process = LinearProcess(0, 1)

    def solve_fused(self) -> Tensor:
        networks = iter(self.step_networks)

        def call_next_network(inputs: Tensor) -> Tensor:
            return next(networks)(inputs[:, :-1])

        z_net: Any = call_next_network if self.has_step_networks else self.shared_network
        _, y = fused_euler(self.x0, self.y0, z_net, self.dw, process=self.process, generator=self.fused_generator)
        return y

    def solve_in_loop(self) -> Tensor:
        h = self.h
        x = self.x0
        y = self.y0
        for n in range(self.case.steps):
            if self.has_step_networks:
                z = self.step_networks[n](x)
            else:
                times = x.new_full((self.case.batch, 1), n * h)
                z = self.shared_network(torch.cat([x, times], 1))
            z = z[:, None]
            y = y - self.generator(n * h, x, y, z) * h + (z * self.dw[:, n, None]).sum(-1)
            x = x + self.dw[:, n]
        return y

    def solve_batched(self) -> Tensor:
        """Evaluates the shared network at all time steps in one call."""
        h = self.h
        steps = self.case.steps
        step_indices = torch.arange(steps, device=self.dw.device)
        x = self.x0[:, None] + self.dw.cumsum(1) - self.dw
        times = (step_indices * h).expand(self.case.batch, -1)[:, :, None]
        z = self.shared_network(torch.cat([x, times], 2))
        diffusions = (z * self.dw).sum(2)
        if self.is_linear:
            discounts = (1 + h) ** (steps - 1 - step_indices[:, None])
            return (1 + h) ** steps * self.y0 + (diffusions - h * z.abs().sum(2)) @ discounts
        y = self.y0
        for n, (x_n, z_n, diffusion) in enumerate(zip(x.unbind(1), z.unbind(1), diffusions.unbind(1), strict=True)):
            y = y - self.generator(n * h, x_n, y, z_n[:, None]) * h + diffusion[:, None]
        return y


def _time_forward_and_backward(solve: Callable[[], Tensor], device: torch.device, min_seconds: float) -> float:
    return measure_median_seconds(lambda: solve().sum().backward(), device, min_seconds)


def measure_case(case: SolverCase, device: torch.device, min_seconds: float = 0.1) -> Row:
    """The implementations alternate for several rounds, and each keeps its lowest median time."""
    solvers = _Solvers(case, device)
    implementations = {"ours": solvers.solve_fused, "loop": solvers.solve_in_loop}
    if not solvers.has_step_networks:
        implementations["batched"] = solvers.solve_batched
        if solvers.is_linear or case.steps <= _MAX_UNROLLED_STEPS:
            torch.compiler.reset()  # every case compiles the same code object, which has a recompile limit
            implementations["compiled"] = torch.compile(solvers.solve_batched, fullgraph=True, dynamic=False)
    expected = solvers.solve_in_loop()
    for solve in implementations.values():
        actual = solve()
        torch.testing.assert_close(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
        actual.sum().backward()  # warms up the backward pass, which is compiled at its first call

    seconds = dict.fromkeys(implementations, torch.inf)
    for _ in range(_ROUND_COUNT):
        for name, solve in implementations.items():
            seconds[name] = min(seconds[name], _time_forward_and_backward(solve, device, min_seconds))
    return {
        "case": case.design,
        "batch": case.batch,
        "steps": case.steps,
        "d_y": 1,
        "d_w": case.d,
        "width": case.d + _EXTRA_WIDTH,
        "seconds": seconds.pop("ours"),
        "baseline_seconds": seconds,
    }


def measure_cases(device: torch.device, cases: Iterable[SolverCase] = CASES) -> Iterator[Row]:
    for case in cases:
        yield measure_case(case, device)
