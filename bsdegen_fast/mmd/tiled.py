"""Weighted sums of any kernel, for several weightings at once, from stored tiles of its matrix.

Memory stays linear because the backward pass recomputes each tile.
"""

import ctypes
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import combinations_with_replacement, islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..backends.eligibility import can_launch_kernel, is_tracing
from ..backends.mmd import MMD_GRAM
from ..interfaces.mmd import OutputSpec, Pairs, RequiredGradients, finish_estimate
from ..interfaces.mmd_tiles import zero_diagonal
from ..torch_internals import is_functorch_active
from .gram import Gram
from .inputs import Layers
from .modes import make_readable
from .operators import make_independent_input

# The rows of a square tile, whose float64 values take 2 MiB on a CPU and 128 MiB on a GPU.
CPU_TILE_ROWS = 512
GPU_TILE_ROWS = 4096
_MAX_BATCH_SHRINK_FACTOR = 16  # of a tile's rows, when it holds many problems
_MAX_TRACED_TILE_ELEMENTS = GPU_TILE_ROWS**2
_TILES_PER_HEAP_TRIM = 32


class _Chunk(NamedTuple):
    """Consecutive rows of one sample."""

    layers: Layers
    weights: Tensor  # (B, C, rows)


def compute_quadratic_forms(
    gram: Gram, x: Layers, y: Layers, weights: Tensor, diagonal: bool, output: OutputSpec | None = None
) -> Tensor:
    """Returns Σ wᵢ wⱼ k(zᵢ, zⱼ) over the pooled rows z, (B, C). With `output`, the value is finished.

    `weights` is (B, C, n + m), in the accumulator dtype.
    """
    if gram.kernel == "linear":
        forms = _compute_linear_forms(torch.cat([*x, *y], dim=1).to(weights.dtype), weights, diagonal)
    elif gram.can_evaluate_in_cpp(x[0], y[0]) and not weights.requires_grad and can_launch_kernel(weights):
        constants = (gram, weights.contiguous(), diagonal, output)
        return _CppQuadraticFormsFunction.apply(x[0].contiguous(), y[0].contiguous(), constants)
    else:
        forms = _compute_tiled_forms(gram, x, y, weights, diagonal)
    return forms if output is None else finish_estimate(forms, output)


def compute_kernel_sums(gram: Gram, points: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Returns Σ wᵢ k(rowᵢ, point), (B, C, points), for `weights` of shape (B, C, rows) in the accumulator dtype."""
    if gram.kernel == "linear":
        return weights @ rows.to(weights.dtype) @ points.to(weights.dtype).mT

    def sum_tile(point_chunk: Tensor, row_chunk: _Chunk) -> Tensor:
        return row_chunk.weights @ gram.compute_tile(row_chunk.layers, [point_chunk])

    tile_rows = _get_tile_rows(rows)
    if max(rows.shape[1], points.shape[1]) <= tile_rows:
        return sum_tile(points, _Chunk([rows], weights))
    row_chunks = _split_sample([rows], weights, tile_rows)
    point_chunks = points.split(tile_rows, dim=1)
    tile_sums = _map_with_checkpoints(sum_tile, product(point_chunks, row_chunks))
    sums = [reduce(torch.add, islice(tile_sums, len(row_chunks))) for _ in point_chunks]
    return torch.cat(sums, dim=2)


def _compute_linear_forms(points: Tensor, weights: Tensor, diagonal: bool) -> Tensor:
    if diagonal:
        return (weights @ points).square().sum(2)
    # The diagonal term of the largest weight could absorb all other terms, so it is never added.
    indices = torch.arange(weights.shape[2], device=weights.device)
    is_largest = indices == weights.abs().argmax(2, keepdim=True)
    other_weights = weights.masked_fill(is_largest, 0)
    other_sum = other_weights @ points
    other_diagonal = other_weights.square() @ points.square().sum(2, keepdim=True)
    twice_largest = 2 * (weights - other_weights) @ points
    return (other_sum * (other_sum + twice_largest)).sum(2) - other_diagonal[:, :, 0]


def _compute_tiled_forms(gram: Gram, x: Layers, y: Layers, weights: Tensor, diagonal: bool) -> Tensor:
    def sum_pooled_tile(first: Layers, second: Layers, tile_weights: Tensor) -> Tensor:
        values = gram.compute_tile(first, second, is_pooled=True)
        if not diagonal:
            values = zero_diagonal(values)
        return (tile_weights.bmm(values) * tile_weights).sum(2)

    def sum_tile(rows: _Chunk, columns: _Chunk) -> Tensor:
        if rows is columns:
            empty_layers = [layer[:, :0] for layer in rows.layers]
            return sum_pooled_tile(rows.layers, empty_layers, rows.weights)
        values = gram.compute_tile(rows.layers, columns.layers)
        return 2 * (rows.weights.bmm(values) * columns.weights).sum(2)

    batch_size, _, row_count = weights.shape
    # A traced graph unrolls the loop, so it is valid for one number of tiles. One large tile is valid for many sizes.
    if is_tracing() and batch_size * row_count**2 <= _MAX_TRACED_TILE_ELEMENTS:
        return sum_pooled_tile(x, y, weights)
    tile_rows = _get_tile_rows(x[0])
    if row_count <= tile_rows:
        return sum_pooled_tile(x, y, weights)
    n = x[0].shape[1]
    chunks = _split_sample(x, weights[:, :, :n], tile_rows) + _split_sample(y, weights[:, :, n:], tile_rows)
    return reduce(torch.add, _map_with_checkpoints(sum_tile, combinations_with_replacement(chunks, 2)))


def _get_tile_rows(rows: Tensor) -> int:
    max_rows = CPU_TILE_ROWS if rows.is_cpu else GPU_TILE_ROWS
    return max(int(max_rows / math.sqrt(len(rows))), max_rows // _MAX_BATCH_SHRINK_FACTOR)


def _split_sample(layers: Layers, weights: Tensor, chunk_rows: int) -> list[_Chunk]:
    chunks_by_layer = [layer.split(chunk_rows, dim=1) for layer in layers]
    chunks = []
    for index, chunk_weights in enumerate(weights.split(chunk_rows, dim=2)):
        chunk_layers = [layer_chunks[index] for layer_chunks in chunks_by_layer]
        chunks.append(_Chunk(chunk_layers, chunk_weights))
    return chunks


def _map_with_checkpoints(function: Callable[..., Tensor], arguments: Iterable[tuple[Any, ...]]) -> Iterator[Tensor]:
    """Yields `function` of each tuple of arguments, and saves no intermediate tensor for the backward pass."""

    def trim_heap_and_call(*tile_arguments: Any) -> Tensor:
        _trim_heap()
        return function(*tile_arguments)

    for count, tile_arguments in enumerate(arguments, 1):
        if not torch.is_grad_enabled() or is_functorch_active():  # torch.func does not support checkpoints
            yield function(*tile_arguments)
        elif count % _TILES_PER_HEAP_TRIM == 0:
            yield checkpoint(trim_heap_and_call, *tile_arguments, use_reentrant=False)
        else:
            yield checkpoint(function, *tile_arguments, use_reentrant=False)


def _trim_heap() -> None:
    """Small autograd nodes fragment the heap between freed tiles, which glibc then neither reuses nor releases."""
    if sys.platform != "linux" or is_tracing():
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


class _CppQuadraticFormsFunction(torch.autograd.Function):
    """`compute_quadratic_forms` for constant weights and bandwidths, in one C++ call for each pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, constants: tuple[Gram, Tensor, bool, OutputSpec | None]) -> Tensor:
        gram, weights, diagonal, output = constants
        pairs = Pairs(x, y, None, None, gram.parameters, str(gram.kernel), diagonal)
        saves_distances = any(ctx.needs_input_grad) and weights.shape[2] <= 2 * _get_tile_rows(x)
        forms, squared = MMD_GRAM.get_module("cpp").compute_quadratic_forms(pairs, weights, saves_distances)
        ctx.options = (pairs.kernel, diagonal)
        ctx.save_for_backward(x, y, gram.parameters, weights, squared)
        return forms if output is None else finish_estimate(forms, output)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, y, parameters, weights, squared = ctx.saved_tensors
        kernel, diagonal = ctx.options
        create_graph = torch.is_grad_enabled()
        if not create_graph and can_launch_kernel(grad_output):
            pairs = Pairs(x, y, None, None, parameters, kernel)
            needs = RequiredGradients(*ctx.needs_input_grad[:2])
            grad_x, grad_y = MMD_GRAM.get_module("cpp").compute_quadratic_forms_backward(
                pairs, weights, squared, make_readable(grad_output.double()), needs
            )
            return grad_x, grad_y, None

        with torch.enable_grad():  # higher derivatives come from PyTorch's operations
            x = make_independent_input(x)
            y = make_independent_input(y)
            forms = _compute_tiled_forms(Gram(kernel, parameters, "torch"), [x], [y], weights, diagonal)
            forms = forms.view(grad_output.shape)
        grad_x, grad_y = torch.autograd.grad(forms, (x, y), grad_output.double(), create_graph=create_graph)
        return grad_x, grad_y, None
