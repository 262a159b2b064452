"""Builds the inputs of `z_net`, and runs the layers before its head on every time step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends import Backend
from .grid import TimeGrid, get_constant_vector
from .mlp import run_layers
from .network import Layer, is_rowwise


def _list_input_columns(x: Tensor, context: Tensor | None, grid: TimeGrid) -> list[Tensor]:
    """Returns the inputs that follow `x`, of shape (batch, N, d_X): the context, if there is one, and the time."""
    batch, steps, _ = x.shape
    time_column = get_constant_vector(grid.start_times, x).expand(batch, -1)[:, :, None]
    if context is None:
        return [time_column]
    context_columns = context[:, None].expand(-1, steps, -1)
    return [context_columns, time_column]


def build_network_inputs(x: Tensor, context: Tensor | None, grid: TimeGrid) -> Tensor:
    """Returns the rows (x, context, t), with shape (batch, N, features)."""
    return torch.cat([x, *_list_input_columns(x, context, grid)], dim=2)


def build_time_major_inputs(x: Tensor, context: Tensor | None, grid: TimeGrid) -> Tensor:
    """Returns the same rows with shape (N, batch, features), so that each step's rows are contiguous."""
    columns = [x, *_list_input_columns(x, context, grid)]
    return torch.cat([column.transpose(0, 1) for column in columns], dim=2)


def run_trunk(trunk: Sequence[Layer], inputs: Tensor, backend: Backend) -> Tensor:
    """Returns the head's input, with shape (batch, N, width). A trunk that is not rowwise is called once per step."""
    batch, steps, _ = inputs.shape
    if all(map(is_rowwise, trunk)):
        return run_layers(trunk, inputs.flatten(0, 1), backend).reshape(batch, steps, -1)
    outputs = []
    for step_inputs in inputs.unbind(1):
        # Both are copied, because the layers may modify their input in place or reuse their output buffer.
        rows = step_inputs.clone(memory_format=torch.contiguous_format)
        outputs.append(run_layers(trunk, rows, backend).reshape(batch, -1).clone())
    return torch.stack(outputs, dim=1)
