"""Seeded problems for the Euler scheme and the errors of `fused_euler` on them, for tests and benchmarks."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..backends.first_use import compute_relative_error, draw_seeded_normal
from ..euler import MLP, Precision, assume_precision, fused_euler
from ..reference.euler import reference_euler

_CPU = torch.device("cpu")
_EQUATION_OPTIONS = ("process", "generator", "horizon", "times")
_SKIPPED_DRAWS = (7,)  # without an offset, a direction would repeat the values of the problem's inputs


@dataclass(frozen=True)
class Problem:
    """The sizes of a problem, by default the paper's. `width` is the head's input size, and `d_x` defaults to `d_w`."""

    batch: int = 512
    steps: int = 200
    d_y: int = 784
    d_w: int = 32
    width: int = 512
    d_x: int | None = None

    def build_network(self) -> MLP:
        d_x = self.d_x or self.d_w
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return MLP([d_x + 1, 64, 32, self.width, self.d_y * self.d_w])

    def draw_inputs(self) -> list[Tensor]:
        """Returns x0, y0 and dw."""
        x0_shape = (self.batch, self.d_x or self.d_w)
        y0_shape = (self.batch, self.d_y)
        dw_shape = (self.batch, self.steps, self.d_w)
        x0, y0, dw = draw_seeded_normal(_CPU, x0_shape, y0_shape, dw_shape)
        return [x0, 0.1 * y0, dw / math.sqrt(self.steps)]


def disable_dropout(net: nn.Module) -> nn.Module:
    """Returns a copy of `net` whose dropout layers are in eval mode."""
    net = copy.deepcopy(net)
    for module in net.modules():
        if isinstance(module, nn.Dropout):
            module.eval()
    return net


def compute_values_and_gradients(
    solver: Callable[..., tuple[Tensor, Tensor]],
    net: nn.Module,
    inputs: list[Tensor],
    gradient_scale: float = 1e-6,
    input_gradients: bool = True,
) -> list[Tensor]:
    """Returns X_T, Y_T, and every gradient of a random linear function of them, whose terms do not add coherently."""
    x0, y0, dw = (tensor.detach().requires_grad_(input_gradients) for tensor in inputs)
    x_final, y_final = solver(x0, y0, net, dw)

    _, x_direction, y_direction = draw_seeded_normal(_CPU, _SKIPPED_DRAWS, x_final.shape, y_final.shape)
    grad_x = gradient_scale * x_direction.to(x_final)
    grad_y = gradient_scale * y_direction.to(y_final)
    loss = (x_final * grad_x).sum() + (y_final * grad_y).sum()

    leaves = [tensor for tensor in (x0, y0, dw, *net.parameters()) if tensor.requires_grad]
    return [x_final, y_final, *torch.autograd.grad(loss, leaves)]


def solve_without_measuring(x0: Tensor, y0: Tensor, net: nn.Module, dw: Tensor, **options: Any) -> Any:
    """Calls `fused_euler` without calibration, whose fallback to a higher precision would hide a faulty kernel."""
    with assume_precision(net):
        return fused_euler(x0, y0, net, dw, **options)


def compute_reference_results(
    problem: Problem, net: nn.Module, device: torch.device | str, **options: Any
) -> list[Tensor]:
    """Returns `compute_values_and_gradients` for the literal loop in float64."""
    equations = {name: options.pop(name) for name in _EQUATION_OPTIONS if name in options}
    if isinstance(net, MLP):
        net = nn.Sequential(*net)
    net = disable_dropout(net).to(device, torch.float64)
    inputs = [tensor.to(device, torch.float64) for tensor in problem.draw_inputs()]
    solver = partial(reference_euler, **equations)
    return compute_values_and_gradients(solver, net, inputs, **options)


def compute_max_errors(actual: list[Tensor], expected: list[Tensor]) -> tuple[float, float]:
    """Returns the largest relative error of X_T and Y_T, and that of the gradients. A NaN propagates."""
    errors = torch.tensor([compute_relative_error(*pair) for pair in zip(actual, expected, strict=True)])
    value_error = float(errors[:2].max())
    gradient_error = float(errors[2:].max())
    return value_error, gradient_error


def compute_euler_errors(
    problem: Problem,
    backend: Backend,
    device: torch.device | str,
    precision: Precision = "full",
    net: nn.Module | None = None,
    gradient_scale: float = 1e-6,
    input_gradients: bool = True,
    solver: Callable[..., tuple[Tensor, Tensor]] = fused_euler,
    **equations: Any,
) -> tuple[float, float]:
    """Returns `compute_max_errors` for `solver` against the literal loop in float64, both without dropout."""
    if net is None:
        net = problem.build_network()
    gradient_options: dict[str, Any] = {"gradient_scale": gradient_scale, "input_gradients": input_gradients}
    solver = partial(solver, precision=precision, backend=backend, **equations)
    inputs = [tensor.to(device) for tensor in problem.draw_inputs()]
    actual = compute_values_and_gradients(solver, disable_dropout(net).to(device), inputs, **gradient_options)
    expected = compute_reference_results(problem, net, device, **gradient_options, **equations)
    return compute_max_errors(actual, expected)
