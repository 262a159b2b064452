"""An MLP of moderate width, alone or inside the Euler scheme; see csrc/euler_dense.h."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...interfaces.euler import DenseScheme, LayerSpecs
from .binding import c_function, require_shape
from .buffers import empty
from .narrow_mlp import ACTIVATIONS
from .toolchain import detect_toolchain

_TILE_ROWS = 6  # as in csrc/tile.h
_CACHE_LINE_FLOATS = 16
_MULTIPLICATIONS_PER_THREAD = 2**17  # a heuristic for the work that justifies one more thread
_NETWORK_SIGNATURE = "FFL iiiii"  # NETWORK_PARAMETERS


class _Layout(NamedTuple):
    """The columns of the matrix that the forward pass saves."""

    layers: tuple[tuple[int, ...], ...]  # the fields of LayerLayout
    output_offset: int
    width: int
    parameter_count: int


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


@lru_cache(maxsize=256)
def _compute_layout(specs: LayerSpecs) -> _Layout:
    max_lanes = 16 if "__AVX512F__" in detect_toolchain().macros else 8
    input_offset = 0
    width = _round_up(specs[0][0], max_lanes)
    parameter_count = 0
    layers = []
    for in_features, out_features, activation in specs:
        output_offset = width
        width += _round_up(out_features, max_lanes)
        layers.append((in_features, out_features, ACTIVATIONS.index(activation), input_offset, output_offset, width))
        if activation not in (None, "relu"):
            width += _round_up(out_features, max_lanes)  # for the derivatives
        input_offset = output_offset
        parameter_count += (in_features + 1) * out_features
    # Rows that are an odd number of cache lines apart use every cache set.
    line_count = (_round_up(width, _CACHE_LINE_FLOATS) // _CACHE_LINE_FLOATS) | 1
    return _Layout(tuple(layers), output_offset, line_count * _CACHE_LINE_FLOATS, parameter_count)


@lru_cache(maxsize=256)
def _encode_layers(specs: LayerSpecs) -> Tensor:
    return torch.tensor(_compute_layout(specs).layers, device="cpu")


def get_saved_shape(row_count: int, specs: LayerSpecs) -> tuple[int, int]:
    return _round_up(row_count, _TILE_ROWS), _compute_layout(specs).width


def unpack_saved(saved: Tensor, row_count: int, specs: LayerSpecs) -> tuple[Tensor, Tensor]:
    in_features, _, _ = specs[0]
    _, out_features, _ = specs[-1]
    rows = saved[:row_count]
    return rows[:, :in_features], rows.narrow(1, _compute_layout(specs).output_offset, out_features)


def _list_network_arguments(
    saved: Tensor | None, parameters: Tensor, specs: LayerSpecs, batch: int, steps: int
) -> tuple[Any, ...]:
    layout = _compute_layout(specs)
    row_count = batch * steps
    require_shape(parameters, (layout.parameter_count,))
    if saved is not None:
        require_shape(saved, (_round_up(row_count, _TILE_ROWS), layout.width))
    useful_threads = row_count * layout.parameter_count // _MULTIPLICATIONS_PER_THREAD + 1
    partition_count = min(torch.get_num_threads(), useful_threads)
    return saved, parameters, _encode_layers(specs), len(specs), layout.width, batch, steps, partition_count


def forward(x: Tensor, parameters: Tensor, specs: LayerSpecs, saves: bool) -> tuple[Tensor, Tensor | None]:
    row_count = x.shape[0]
    in_features, _, _ = specs[0]
    _, out_features, _ = specs[-1]
    require_shape(x, (row_count, in_features))
    output = empty(row_count, out_features)
    saved = empty(*get_saved_shape(row_count, specs)) if saves else None
    kernel = c_function("euler", "dense_mlp_forward", "FF" + _NETWORK_SIGNATURE)
    kernel(output, x, *_list_network_arguments(saved, parameters, specs, row_count, 1))
    return output, saved


def backward(
    saved: Tensor, parameters: Tensor, specs: LayerSpecs, grad: Tensor, needs_x: bool
) -> tuple[Tensor | None, Tensor]:
    row_count = grad.shape[0]
    in_features, _, _ = specs[0]
    _, out_features, _ = specs[-1]
    require_shape(grad, (row_count, out_features))
    grad_x = empty(row_count, in_features) if needs_x else None
    grad_parameters = torch.zeros_like(parameters)
    kernel = c_function("euler", "dense_mlp_backward", "FFF" + _NETWORK_SIGNATURE)
    kernel(grad_parameters, grad_x, grad, *_list_network_arguments(saved, parameters, specs, row_count, 1))
    return grad_x, grad_parameters


def forward_scheme(
    x0: Tensor, y0: Tensor, dw: Tensor, parameters: Tensor, specs: LayerSpecs, scheme: DenseScheme, saves: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    batch, steps, d_w = dw.shape
    in_features, _, _ = specs[0]
    _, out_features, _ = specs[-1]
    require_shape(x0, (batch, in_features - 1))
    require_shape(y0, (batch, out_features // d_w))
    require_shape(scheme.coefficients, (steps, 4))
    x_final = torch.empty_like(x0)
    y = torch.empty_like(y0)
    saved = empty(*get_saved_shape(batch * steps, specs)) if saves else None
    kernel = c_function("euler", "dense_scheme_forward", "FF FFF Frr i" + _NETWORK_SIGNATURE)
    kernel(x_final, y, x0, y0, dw, *scheme, d_w, *_list_network_arguments(saved, parameters, specs, batch, steps))
    return x_final, y, saved


def backward_scheme(saved: Tensor, parameters: Tensor, specs: LayerSpecs, grad_y: Tensor, steps: int) -> Tensor:
    batch, d_y = grad_y.shape
    grad_parameters = torch.zeros_like(parameters)
    kernel = c_function("euler", "dense_scheme_backward", "FF i" + _NETWORK_SIGNATURE)
    kernel(grad_parameters, grad_y, d_y, *_list_network_arguments(saved, parameters, specs, batch, steps))
    return grad_parameters
