"""Y_N by a loop over chunks of time steps, for any network and any generator.

If Z spans several chunks, the backward pass recomputes it, provided that this calls no user code twice.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..backends.eligibility import has_readable_storage
from ..torch_internals import get_version
from .equations import is_linear_generator
from .formula import freeze_formula
from .mlp import run_layers
from .network import Layer
from .problem import EulerProblem
from .recompute import build_head_recomputation, release_saved_z, run_with_checkpoint
from .scan import compute_last_y, freeze_scannable_generator
from .step import advance_y, advance_y_over_steps, call_generator, reshape_z

# (times, lengths, x, inputs, dw) for consecutive steps. The tensors have shape (steps, batch, features).
_Chunk = tuple[Sequence[float], Sequence[float], Tensor, Tensor, Tensor]


def _split_chunks(problem: EulerProblem, x: Tensor, inputs: Tensor, chunk_steps: int) -> Iterator[_Chunk]:
    grid = problem.grid
    x_chunks = x.transpose(0, 1).split(chunk_steps)
    input_chunks = inputs.transpose(0, 1).split(chunk_steps)
    dw_chunks = problem.dw.transpose(0, 1).split(chunk_steps)
    for index, start in enumerate(range(0, len(grid.lengths), chunk_steps)):
        steps = slice(start, start + chunk_steps)
        yield grid.start_times[steps], grid.lengths[steps], x_chunks[index], input_chunks[index], dw_chunks[index]


def _run_layers_on_chunk(layers: Sequence[Layer], inputs: Tensor, backend: Backend) -> Tensor:
    if layers:  # they get a contiguous copy, which they may view or modify in place
        inputs = inputs.clone(memory_format=torch.contiguous_format)
    return run_layers(layers, inputs.flatten(0, 1), backend)


def _advance_network_chunk(
    problem: EulerProblem,
    y: Tensor,
    times: Sequence[float],
    lengths: Sequence[float],
    x: Tensor,
    inputs: Tensor,
    dw: Tensor,
) -> Tensor:
    x_rows = x.flatten(0, 1)
    dw_rows = dw.flatten(0, 1)
    if problem.dense_network is None:
        output = _run_layers_on_chunk(problem.network.layers, inputs, problem.backend)
    else:
        output = problem.run_network(inputs.flatten(0, 1))
    z = reshape_z(output, y, dw_rows)
    return compute_last_y(y, x_rows, z, dw_rows, times, lengths, problem.generator, problem.backend)


def compute_y_from_network(problem: EulerProblem, x: Tensor, inputs: Tensor) -> Tensor:
    """Returns Y_N for Zₙ = z_net(inputs[:, n]). The backward pass may run the whole network again."""
    network = problem.network
    generator = problem.generator
    uses_checkpoint = (
        torch.is_grad_enabled() and network.is_rowwise and not problem.fits_one_chunk and is_linear_generator(generator)
    )
    advance_chunk = partial(_advance_network_chunk, problem)
    chunk_steps = problem.chunk_steps if network.is_rowwise else 1
    y = problem.y0
    for chunk in _split_chunks(problem, x, inputs, chunk_steps):
        if uses_checkpoint:
            y = run_with_checkpoint(advance_chunk, [*network.layers, generator], y, *chunk)
        else:
            y = advance_chunk(y, *chunk)
    return y


def _compute_y_after_all_calls(problem: EulerProblem, x: Tensor, input_steps: Sequence[Tensor]) -> Tensor:
    """Calls `z_net` for every step before it advances Y. The generator must be a formula, which has no side effect."""
    (z_net,) = problem.network.layers
    grid = problem.grid
    y = problem.y0
    dw = problem.dw.transpose(0, 1)
    first_dw = dw[0]
    z_steps = []
    formulas = []
    for rows in input_steps:
        z_steps.append(reshape_z(z_net(rows), y, first_dw).clone())  # a later call may overwrite its output
        formulas.append(freeze_formula(problem.generator) or problem.generator)  # it may also assign f's variables

    if len(set(formulas)) == 1:
        operands = (x.flatten(0, 1), torch.cat(z_steps), dw.flatten(0, 1))
        return compute_last_y(y, *operands, grid.start_times, grid.lengths, formulas[0], problem.backend)
    for t, h, x_n, z_n, dw_n, formula in zip(grid.start_times, grid.lengths, x, z_steps, dw, formulas, strict=True):
        y = advance_y(y, x_n, z_n, dw_n, t, h, formula, False, problem.backend)
    return y


def compute_y_from_callable(problem: EulerProblem, x_path: Tensor, inputs: Tensor) -> Tensor:
    """Returns Y_N for Zₙ = z_net(inputs[n]). It does little between two calls: all inputs are split in advance."""
    (z_net,) = problem.network.layers
    grid = problem.grid
    generator = problem.generator
    y = problem.y0
    batch, d_y = y.shape
    # Unlike views, these have separate version counters, so `z_net` may modify its input in place.
    input_steps = inputs.flatten(0, 1).unsafe_split(batch)
    formula = freeze_scannable_generator(generator, y, x_path.shape[2], problem.dw.shape[2])
    if formula is not None and problem.fits_one_chunk:
        return _compute_y_after_all_calls(problem, x_path, input_steps)

    x_steps = x_path.unbind()
    is_linear = is_linear_generator(generator)
    if is_linear or d_y > 1 or problem.backend != "auto" or not y.is_cpu:
        steps = zip(grid.start_times, grid.lengths, x_steps, input_steps, problem.dw.unbind(1), strict=True)
        for t, h, x, rows, dw in steps:
            z = reshape_z(z_net(rows), y, dw)
            y = advance_y(y, x, z, dw, t, h, generator, is_linear, problem.backend)
        return y

    # Z ΔW is then one dot product for each sample, for which torch's operation is faster than a kernel call.
    z_shape = (batch, 1, problem.dw.shape[2])
    flat_z_shape = (batch, problem.dw.shape[2])
    dw_steps = problem.dw[:, :, None].unbind(1)
    for t, h, x, rows, dw in zip(grid.start_times, grid.lengths, x_steps, input_steps, dw_steps, strict=True):
        output = z_net(rows)
        if isinstance(output, Tensor) and output.shape == flat_z_shape and output.dtype == y.dtype:
            z = output.view(z_shape)
        else:
            z = reshape_z(output, y, dw[:, 0])
        noise = (z * dw).sum(2)
        f = call_generator(generator, t, x, y, z)
        y = torch.add(y + noise, f, alpha=-h)
    return y


def compute_y_from_head(
    problem: EulerProblem, x: Tensor, inputs: Tensor, trunk: Sequence[Layer], head: nn.Linear
) -> Tensor:
    """Returns Y_N for Zₙ = head(trunk(inputs[:, n])). The backward pass may run the head again.

    `trunk` is called once per step, and is empty if `inputs` already is the head's input.
    """
    backend = problem.backend
    releases_z = torch.is_grad_enabled() and not problem.fits_one_chunk
    visited_nodes: set[Any] = set()

    def advance_chunk(
        y: Tensor, times: Sequence[float], lengths: Sequence[float], x: Tensor, inputs: Tensor, dw: Tensor
    ) -> Tensor:
        x_rows = x.flatten(0, 1)
        dw_rows = dw.flatten(0, 1)
        hidden = _run_layers_on_chunk(trunk, inputs, backend)
        z = reshape_z(run_layers([head], hidden, backend), y, dw_rows)
        z_version = get_version(z) if releases_z else None
        y = advance_y_over_steps(y, x_rows, z, dw_rows, times, lengths, problem.generator, backend)[-1]
        if not releases_z:
            return y
        is_z_unchanged = get_version(z) == z_version  # the generator may modify it in place
        if is_z_unchanged and has_readable_storage(hidden) and hidden.dtype == z.dtype:
            release_saved_z(z, build_head_recomputation(hidden, head, backend), y, visited_nodes)
        return y

    chunk_steps = 1 if trunk else problem.chunk_steps
    y = problem.y0
    for chunk in _split_chunks(problem, x, inputs, chunk_steps):
        y = advance_chunk(y, *chunk)
    return y
