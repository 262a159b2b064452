"""A *task* is one tile of rows against a span of one side's tiles. It writes its own partial sums, with no atomics."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..interfaces.mmd import XY, BlockFlags, RequiredGradients
from .mmd_profile import compute_slope_scale
from .mmd_rows import CENTERED, UNSPECIALIZED, WEIGHT, locate_problem, locate_tile
from .mmd_tile import load_field, scale_rows

GROUP_LENGTH = tl.constexpr(32)  # the tiles whose moments are summed in float32; each has a bit in an int32 mask

_XY = tl.constexpr(XY)
_DIAGONAL_FLAG = tl.constexpr(BlockFlags.DIAGONAL.value)
TASK_UNSPECIALIZED = [
    *UNSPECIALIZED,
    "factors_ptr",
    "factor_stride",
    "span_count",
    "block_flags",
    "gradient_sides",
    "batch",
]


class Task(NamedTuple):
    start: Any  # the first tile of columns
    end: Any
    block: Any  # XX, YY or XY
    factor: Any  # the block's factor in the estimate
    multiplicity: Any  # 2 if only the upper triangle is visited, 0 if the other side counts the block, and else 1
    has_diagonal: Any
    has_gradient: Any
    span: Any
    gradient_row: Any  # the index of the tile's first row in the partial gradients
    gradient_row_count: Any


def encode_gradient_sides(needs: RequiredGradients) -> int:
    """A bit mask of the sides that need a gradient: bit 0 for x, and bit 1 for y."""
    return int(needs.x) | (int(needs.y) << 1)


@triton.jit
def has_flag(flags, index):
    return ((flags >> index) & 1) != 0


@triton.jit
def get_block(row_side, column_side):
    return tl.where(row_side == column_side, row_side, _XY)


@triton.jit
def locate_task(
    index, row_arguments, factors_ptr, factor_stride, span_count, block_flags, gradient_sides, batch, ALL_ROWS, CONFIG
):
    """Returns the problem and the task. The `gradient_sides`, or both if ALL_ROWS, visit every tile of columns."""
    X_SIDE: tl.constexpr = 0b01
    Y_SIDE: tl.constexpr = 0b10
    BOTH_SIDES: tl.constexpr = 0b11
    problem = locate_problem(index // span_count, *row_arguments, CONFIG)
    span = index % span_count
    row_side, first_row, row_count = locate_tile(problem, problem.row_tile, CONFIG)
    column_side = span % 2
    block = get_block(row_side, column_side)

    visits_all_columns = has_flag(BOTH_SIDES if ALL_ROWS else gradient_sides, row_side)
    counting_side = (gradient_sides == Y_SIDE).to(tl.int32)
    is_cross_block = block == _XY
    cross_multiplicity = (row_side == counting_side).to(tl.int32)
    multiplicity = tl.where(is_cross_block, cross_multiplicity, tl.where(visits_all_columns, 1, 2))
    first_tile = tl.where(multiplicity == 2, problem.row_tile, column_side * problem.x_tile_count)
    end_tile = tl.where(column_side == 0, problem.x_tile_count, problem.tile_count)
    span_length = tl.cdiv(end_tile - first_tile, span_count // 2)
    start = first_tile + span // 2 * span_length
    has_tiles = has_flag(block_flags, block) & (visits_all_columns | (multiplicity > 0))
    end = tl.where(has_tiles, tl.minimum(start + span_length, end_tile), start)

    # The partial gradients are (spans, feature blocks, the rows of x and then those of y, features in a block).
    x_rows = (gradient_sides & X_SIDE) * batch.to(tl.int64) * problem.n
    gradient_row_count = x_rows + (gradient_sides >> 1) * batch.to(tl.int64) * problem.m
    gradient_row = row_side * x_rows + problem.index * row_count + first_row
    factor = tl.load(factors_ptr + problem.index * factor_stride + block)
    has_diagonal = (block_flags & _DIAGONAL_FLAG) != 0
    has_gradient = has_flag(gradient_sides, row_side)
    task = Task(
        start, end, block, factor, multiplicity, has_diagonal, has_gradient, span, gradient_row, gradient_row_count
    )
    return problem, task


@triton.jit
def _store_or_add(ptrs, values, mask, is_first):
    if not is_first:
        tl.debug_barrier()  # another warp may have stored the old values
        values += tl.load(ptrs, mask=mask, other=0.0)
        tl.debug_barrier()  # several warps may hold the same element: all must read it before one writes
    tl.store(ptrs, values, mask=mask)


@triton.jit
def get_row_factor(task):
    """The factor of a row's derivatives. A row of xx or yy is also a column."""
    return tl.where(task.block == _XY, task.factor, 2 * task.factor)


@triton.jit
def get_tile_factor(problem, task, column_tile):
    """0.5 for the diagonal tile if `multiplicity` is 2, so that it counts once, and else 1."""
    return tl.where((task.multiplicity == 2) & (column_tile == problem.row_tile), 0.5, 1.0)


@triton.jit
def store_sums(problem, task, totals_ptr, potentials_ptr, index, potentials, totals, is_first, CONFIG):
    """`totals_ptr` takes the three blocks' sums, a zero, and the bandwidths' gradients."""
    slots = tl.arange(0, totals.shape[0])
    weights = load_field(problem, CENTERED, problem.row_tile, WEIGHT, CONFIG).to(tl.float64)
    is_block_slot = slots == task.block
    block_sum = tl.sum(potentials * weights, axis=0)
    totals = tl.where(is_block_slot, block_sum, totals * task.factor) * task.multiplicity
    totals_ptrs = totals_ptr + index.to(tl.int64) * totals.shape[0] + slots
    _store_or_add(totals_ptrs, totals, slots >= 0, is_first)
    if potentials_ptr is not None:
        offs_tile = tl.arange(0, CONFIG.tile)
        ptrs = potentials_ptr + index.to(tl.int64) * CONFIG.tile + offs_tile
        _store_or_add(ptrs, potentials * get_row_factor(task), offs_tile >= 0, is_first)


@triton.jit
def store_gradient(problem, task, gradient_ptr, feature_block, moments, slope_sums, is_first, CONFIG):
    """For the polynomial kernel, `slope_sums` are the coefficients of the center."""
    WIDTH: tl.constexpr = moments.shape[1]
    first_block = feature_block * (WIDTH // CONFIG.depth)
    if CONFIG.kernel == "polynomial":
        offs_k = feature_block * WIDTH + tl.arange(0, WIDTH)[None, :]
        center = tl.load(problem.parameters_ptr + offs_k, mask=offs_k < problem.d, other=0.0)
        moments += center * slope_sums[:, None]
        scale = 3 / problem.d
    else:
        moments -= scale_rows(problem, CENTERED, slope_sums, first_block, WIDTH, CONFIG)
        scale = 2 * compute_slope_scale(problem, CONFIG)
    row_weights = load_field(problem, CENTERED, problem.row_tile, WEIGHT, CONFIG)
    factors = row_weights * (get_row_factor(task) * scale)
    _, first_row, row_count = locate_tile(problem, problem.row_tile, CONFIG)
    offs_tile = tl.arange(0, CONFIG.tile)[:, None]
    partial_index = task.span * tl.cdiv(problem.d, WIDTH) + feature_block
    gradient_ptr += (partial_index * task.gradient_row_count + task.gradient_row) * WIDTH
    gradient = moments * factors.to(gradient_ptr.dtype.element_ty)[:, None]
    ptrs = gradient_ptr + (offs_tile * WIDTH + tl.arange(0, WIDTH)[None, :])
    _store_or_add(ptrs, gradient, offs_tile < row_count - first_row, is_first)
