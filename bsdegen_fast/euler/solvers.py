"""One solver for each `Route`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..backends.eligibility import has_plain_storage
from ..backends.euler import STEP_INPUT_ENTRY_POINTS, STEP_INPUTS
from .calibration import ClosedFormProblem, select_precision
from .closed_form import compute_final_y, compute_stored_sums
from .compilation import is_compiling_graph, materialize_operand
from .dense_scheme import solve_dense_scheme
from .equations import LinearGenerator, is_linear_generator
from .grid import get_constant_vector
from .head import compute_head_sums
from .matmul import check_layer
from .mlp import run_layers
from .precision import Precision
from .problem import EulerProblem
from .routes import Route
from .step import advance_y, advance_y_over_steps, reshape_z
from .stepwise import compute_y_from_callable, compute_y_from_head, compute_y_from_network
from .trunk import build_network_inputs, build_time_major_inputs, run_trunk
from .x_path import compute_x_path, get_scalar_decay


class Paths(NamedTuple):
    """Whole paths of the scheme, with the time on axis 1."""

    x: Tensor  # (batch, N + 1, d_X)
    y: Tensor  # (batch, N + 1, d_Y)
    z: Tensor  # (batch, N, d_Y, d_W)


def _solve_x(problem: EulerProblem) -> tuple[Tensor, Tensor]:
    """Returns X₀ … X_N₋₁, with shape (batch, N, d_X), and X_N."""
    path = compute_x_path(problem.x0, problem.dw, problem.process, problem.grid, problem.backend)
    return path[:, :-1], path[:, -1].clone()


def _solve_time_major_x(problem: EulerProblem) -> tuple[Tensor, Tensor]:
    """Returns X₀ … X_N, with shape (N + 1, batch, d_X), and the inputs of `z_net`, (N, batch, features)."""
    x0 = problem.x0
    grid = problem.grid
    if problem.has_constant_inputs and problem.can_run_cpp(STEP_INPUT_ENTRY_POINTS):
        process: Any = problem.process
        times = get_constant_vector(grid.start_times, x0)
        decay = get_scalar_decay(process.reversion, grid, x0)
        kernels = STEP_INPUTS.get_module("cpp")
        return kernels.forward(x0.contiguous(), problem.dw.contiguous(), times, decay, process.volatility)
    path = compute_x_path(x0, problem.dw, problem.process, grid, problem.backend)
    return path.transpose(0, 1), build_time_major_inputs(path[:, :-1], problem.context, grid)


def _compute_hidden(problem: EulerProblem, x: Tensor) -> Tensor:
    """Returns the head's input for every step, with shape (batch, N, width)."""
    inputs = build_network_inputs(x, problem.context, problem.grid)
    return run_trunk(problem.network.trunk, inputs, problem.backend)


def solve_literal(problem: EulerProblem) -> tuple[Tensor, Tensor] | Paths:
    x = problem.x0
    y = problem.y0
    context_columns = [] if problem.context is None else [problem.context]
    x_steps = []
    y_steps = []
    z_steps = []
    for t, h, dw in zip(problem.grid.start_times, problem.grid.lengths, problem.dw.unbind(1), strict=True):
        inputs = torch.cat([x, *context_columns, torch.full_like(x[:, :1], t)], dim=1)
        z = reshape_z(problem.z_net(inputs), y, dw)
        if problem.return_paths:  # copies, because user code may modify its arguments in place
            x_steps.append(x.clone())
            y_steps.append(y.clone())
            z_steps.append(z.clone())
        x_next = problem.process.step(t, x, dw, h)
        y = advance_y(y, x, z, dw, t, h, problem.generator, is_linear_generator(problem.generator), backend=None)
        x = x_next
    if not problem.return_paths:
        return x, y
    return Paths(
        x=torch.stack([*x_steps, x], dim=1),
        y=torch.stack([*y_steps, y], dim=1),
        z=torch.stack(z_steps, dim=1),
    )


def solve_stored_paths(problem: EulerProblem) -> Paths:
    network = problem.network
    grid = problem.grid
    x_path = compute_x_path(problem.x0, problem.dw, problem.process, grid, problem.backend)
    x = x_path[:, :-1]
    if network.head is None:
        inputs = build_network_inputs(x, problem.context, grid)
        layers = network.layers
    else:
        inputs = _compute_hidden(problem, x)
        layers = [network.head]

    # The rows are in time-major order, so that each step's batch is contiguous.
    x_rows = x.transpose(0, 1).flatten(0, 1)
    input_rows = inputs.transpose(0, 1).flatten(0, 1)
    dw_rows = problem.dw.transpose(0, 1).flatten(0, 1)
    z_rows = reshape_z(run_layers(layers, input_rows, problem.backend), problem.y0, dw_rows)
    y_steps = advance_y_over_steps(
        problem.y0, x_rows, z_rows, dw_rows, grid.start_times, grid.lengths, problem.generator, problem.backend
    )
    y_path = torch.stack([problem.y0, *y_steps], dim=1)
    z_path = z_rows.unflatten(0, (-1, len(problem.y0))).transpose(0, 1)
    return Paths(x_path, y_path, z_path)


def solve_closed_form_fused_head(problem: EulerProblem) -> tuple[Tensor, Tensor]:
    head = cast(nn.Linear, problem.network.head)
    generator = cast(LinearGenerator, problem.generator)
    x, x_final = _solve_x(problem)
    hidden = _compute_hidden(problem, x)
    if not has_plain_storage(hidden):  # such as a tensor subclass from user code
        return x_final, compute_y_from_head(problem, x, hidden, trunk=[], head=head)
    hidden = materialize_operand(hidden).to(problem.dw)
    check_layer(hidden[:, 0], head)

    precision: Precision = "full"
    if problem.candidate_precisions and is_compiling_graph():
        precision = problem.candidate_precisions[0]  # a graph has candidates only under `assume_precision`
    elif problem.candidate_precisions:
        precision = _calibrate_head(problem, head, generator, x, hidden)
    compute_sums = partial(
        compute_head_sums, hidden, head.weight, head.bias, precision, problem.drift_samples, problem.backend
    )
    return x_final, compute_final_y(problem.y0, x, problem.dw, compute_sums, generator, problem.grid)


def _calibrate_head(
    problem: EulerProblem, head: nn.Linear, generator: LinearGenerator, x: Tensor, hidden: Tensor
) -> Precision:
    closed_form_problem = ClosedFormProblem(
        x0=problem.x0,
        y0=problem.y0,
        dw=problem.dw,
        context=problem.context,
        trunk=problem.network.trunk,
        head=head,
        process=problem.process,
        generator=generator,
        grid=problem.grid,
        backend=problem.backend,
    )
    return select_precision(closed_form_problem, problem.candidate_precisions, x, hidden)


def solve_closed_form_stored_z(problem: EulerProblem) -> tuple[Tensor, Tensor]:
    network = problem.network
    head = cast(nn.Linear, network.head)
    generator = cast(LinearGenerator, problem.generator)
    x, x_final = _solve_x(problem)
    compute_z: Callable[[Tensor], Tensor]
    if network.is_rowwise:  # the trunk and the head run together, so that they can share one kernel
        inputs = build_network_inputs(x, problem.context, problem.grid)
        compute_z = problem.run_network
    else:
        hidden = _compute_hidden(problem, x)
        if not has_plain_storage(hidden):  # such as a tensor subclass from user code
            return x_final, compute_y_from_head(problem, x, hidden, trunk=[], head=head)
        inputs = materialize_operand(hidden).to(problem.dw)
        compute_z = partial(run_layers, [head], backend=problem.backend)
    compute_sums = partial(compute_stored_sums, problem.y0, inputs, compute_z, problem.backend)
    return x_final, compute_final_y(problem.y0, x, problem.dw, compute_sums, generator, problem.grid)


def solve_stepwise_head(problem: EulerProblem) -> tuple[Tensor, Tensor]:
    network = problem.network
    head = cast(nn.Linear, network.head)
    x, x_final = _solve_x(problem)
    if network.is_rowwise:
        hidden = _compute_hidden(problem, x)
        return x_final, compute_y_from_head(problem, x, hidden, trunk=[], head=head)
    inputs = build_network_inputs(x, problem.context, problem.grid)
    return x_final, compute_y_from_head(problem, x, inputs, network.trunk, head)


def solve_stepwise_network(problem: EulerProblem) -> tuple[Tensor, Tensor]:
    path, inputs = _solve_time_major_x(problem)
    return path[-1].clone(), compute_y_from_network(problem, path[:-1].transpose(0, 1), inputs.transpose(0, 1))


def solve_stepwise_callable(problem: EulerProblem) -> tuple[Tensor, Tensor]:
    path, inputs = _solve_time_major_x(problem)
    return path[-1].clone(), compute_y_from_callable(problem, path[:-1], inputs)


SOLVERS: dict[Route, Callable[[EulerProblem], tuple[Tensor, Tensor] | Paths]] = {
    Route.LITERAL: solve_literal,
    Route.STORED_PATHS: solve_stored_paths,
    Route.CLOSED_FORM_FUSED_HEAD: solve_closed_form_fused_head,
    Route.CLOSED_FORM_STORED_Z: solve_closed_form_stored_z,
    Route.CLOSED_FORM_ONE_KERNEL: solve_dense_scheme,
    Route.STEPWISE_HEAD: solve_stepwise_head,
    Route.STEPWISE_NETWORK: solve_stepwise_network,
    Route.STEPWISE_CALLABLE: solve_stepwise_callable,
}
