"""Partitions `Pairs` into tiles on which the formulas of mmd_formulas.py fit in memory."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .mmd import XX, XY, YY, Pairs, get_accumulator_dtype

RowIndex = tuple[slice, slice]  # problems, rows

# A tile's pairs times its features, which bounds the memory of its differences.
_MAX_CPU_TILE_ELEMENTS = 2**23
_MAX_GPU_TILE_ELEMENTS = 2**26
_MIN_BUDGETED_FEATURES = 64  # with fewer features, the temporaries of each pair take most of the memory
_MIN_TILE_ROWS = 8
_BLOCK_SIDES = {XX: (0, 0), YY: (1, 1), XY: (0, 1)}


class Tile(NamedTuple):
    block: int  # XX, YY or XY
    sides: tuple[int, int]  # the samples of its rows and of its columns: 0 for x, 1 for y
    rows: RowIndex
    columns: RowIndex

    @property
    def problems(self) -> slice:
        return self.rows[0]

    @property
    def is_on_diagonal(self) -> bool:
        return self.block != XY and self.rows == self.columns

    @property
    def multiplicity(self) -> int:
        """A tile above the diagonal of xx or yy also represents its transpose."""
        return 2 if self.block != XY and not self.is_on_diagonal else 1


class TileOperands(NamedTuple):
    """A tile's slices of the tensors in `Pairs`, in the accumulator dtype."""

    rows: Tensor
    columns: Tensor
    row_weights: Tensor
    column_weights: Tensor
    parameters: Tensor


def iterate_tiles(pairs: Pairs) -> Iterator[Tile]:
    """Yields the tiles of the selected blocks, and of xx and yy only those on or above the diagonal."""
    batch_size, n, d = pairs.x.shape
    row_counts = (n, pairs.y.shape[1])
    max_elements = _MAX_CPU_TILE_ELEMENTS if pairs.x.is_cpu else _MAX_GPU_TILE_ELEMENTS
    max_pairs = max_elements // max(d, _MIN_BUDGETED_FEATURES)
    tile_size = max(math.isqrt(max_pairs), _MIN_TILE_ROWS)
    pairs_per_problem = min(max(*row_counts, 1), tile_size) ** 2
    problems_per_tile = max(max_pairs // pairs_per_problem, 1)

    for block, sides in _BLOCK_SIDES.items():
        if not pairs.blocks[block]:
            continue
        problem_starts = range(0, batch_size, problems_per_tile)
        row_starts = range(0, row_counts[sides[0]], tile_size)
        column_starts = range(0, row_counts[sides[1]], tile_size)
        for problem_start, row_start, column_start in product(problem_starts, row_starts, column_starts):
            if block != XY and row_start > column_start:
                continue
            problems = slice(problem_start, problem_start + problems_per_tile)
            rows = slice(row_start, row_start + tile_size)
            columns = slice(column_start, column_start + tile_size)
            yield Tile(block, sides, (problems, rows), (problems, columns))


def slice_operands(pairs: Pairs, tile: Tile) -> TileOperands:
    rows, row_weights = _slice_sample(pairs, tile.sides[0], tile.rows)
    columns, column_weights = _slice_sample(pairs, tile.sides[1], tile.columns)
    parameters = pairs.parameters if len(pairs.parameters) == 1 else pairs.parameters[tile.problems]
    dtype = get_accumulator_dtype(rows)
    return TileOperands._make(tensor.to(dtype) for tensor in (rows, columns, row_weights, column_weights, parameters))


def _slice_sample(pairs: Pairs, side: int, index: RowIndex) -> tuple[Tensor, Tensor]:
    rows = (pairs.x, pairs.y)[side][index]
    weights = (pairs.x_weights, pairs.y_weights)[side]
    if weights is None:
        return rows, torch.ones_like(rows[..., 0])
    return rows, weights[index]


def zero_diagonal(matrices: Tensor) -> Tensor:
    """Returns the square `matrices`, (B, n, n), with 0 on their diagonals."""
    is_diagonal = torch.eye(matrices.shape[1], dtype=torch.bool, device=matrices.device)
    return matrices.masked_fill(is_diagonal, 0)
