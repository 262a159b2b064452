"""Sums and gradients for rows of one block of features, in the manner of an attention kernel.

A tile of rows stays on chip while the columns stream past, and both matmuls run on tensor cores. Where a row would lose
digits in a tile, the streaming loop leaves that pair of row and tile pending, for an exact second loop.
"""

import triton
import triton.language as tl

from .mmd_profile import RUN_LENGTH, evaluate_radial, load_inverse_variance, sum_runs
from .mmd_rows import CENTERED, MAX_NORM, NORM, SCALE, WEIGHT, locate_tile
from .mmd_task import GROUP_LENGTH, TASK_UNSPECIALIZED, get_tile_factor, locate_task, store_gradient, store_sums
from .mmd_tile import (
    BLOCK_SLOT_COUNT,
    add_tile_gradient,
    compute_close_limits,
    evaluate_tile,
    has_anchors,
    load_block,
    load_field,
    load_scalar,
    mask_pairs,
    multiply_planes,
    multiply_transposed,
    split_slopes,
)

# Limits, in units of σ², within which the accuracy test uses a row's mean r² instead of its smallest.
_MAX_SMOOTH_NORM = tl.constexpr(64)  # heuristic: a row within 8σ of the center
_MAX_SMOOTH_SQUARED = tl.constexpr(2.0**38)  # an outlier beyond it makes the other columns' planes underflow


@triton.jit
def _compute_smooth_variance(problem, CONFIG):
    """The smallest σ², if the kernel is smooth at r = 0, and else −1."""
    variance = -1.0 if CONFIG.kernel == "laplace" or CONFIG.kernel == "energy" else float("inf")
    for index in range(CONFIG.bandwidth_count):
        variance = tl.minimum(variance, 1 / load_inverse_variance(problem, index))
    return variance


@triton.jit
def _stream_tiles(problem, task, start, end, HAS_GRADIENT: tl.constexpr, CONFIG):
    """The sums over the tiles from `start` to `end`, and for each row a bit mask of its pending tiles."""
    EXCLUDED_SQUARED: tl.constexpr = 1e38  # replaces r² = ∞, so that its product with a zero slope is 0
    RUN_COUNT: tl.constexpr = CONFIG.tile // RUN_LENGTH
    potentials = tl.zeros((CONFIG.tile, RUN_COUNT), tl.float64)
    moments = tl.zeros((CONFIG.tile, CONFIG.depth), tl.float32)
    slope_sums = tl.zeros((CONFIG.tile,), tl.float32)
    pending = tl.full((CONFIG.tile,), -1, tl.int32)
    # If the rounding error of r² is small relative to every σ², a close pair matters only if it dominates its row.
    variance = _compute_smooth_variance(problem, CONFIG)
    max_row_norm = load_scalar(problem, CENTERED, problem.row_tile, MAX_NORM, CONFIG)
    has_small_rows = max_row_norm <= variance * _MAX_SMOOTH_NORM
    if not has_small_rows and (CONFIG.direct_features > 0 or has_anchors(problem, problem.row_tile, CONFIG)):
        end = start  # nearly every tile would be left pending
    _, first_column, column_count = locate_tile(problem, start, CONFIG)
    padded_tile = start + (column_count - first_column) // CONFIG.tile

    rows = load_block(problem, CENTERED, problem.row_tile, 0, CONFIG)
    row_norms = load_field(problem, CENTERED, problem.row_tile, NORM, CONFIG)
    row_scale = -2 * load_scalar(problem, CENTERED, problem.row_tile, SCALE, CONFIG)
    for tile in range(start, end):
        columns = load_block(problem, CENTERED, tile, 0, CONFIG)
        column_scale = load_scalar(problem, CENTERED, tile, SCALE, CONFIG)
        column_norms = load_field(problem, CENTERED, tile, NORM, CONFIG)
        max_column_norm = load_scalar(problem, CENTERED, tile, MAX_NORM, CONFIG)
        max_squared = 2 * (max_row_norm + max_column_norm)
        limits = compute_close_limits(problem, row_norms, max_squared) - row_norms
        is_smooth = has_small_rows & (max_squared <= variance * _MAX_SMOOTH_SQUARED)
        weights = load_field(problem, CENTERED, tile, WEIGHT, CONFIG) if CONFIG.is_weighted else 1.0

        products = multiply_transposed(rows, columns, CONFIG)
        # r² without the row's norm, which `evaluate_radial` adds at no cost
        distances = products * (row_scale * column_scale) + column_norms[None, :]
        is_edge = (tile == problem.row_tile) | (tile == padded_tile)
        if is_edge:  # r² = ∞ excludes the padding and the diagonal, since a decaying kernel is 0 there
            distances = tl.where(mask_pairs(problem, tile, True, CONFIG), distances, float("inf"))
        is_accurate = tl.full((CONFIG.tile,), True, tl.int1)
        offsets = row_norms
        if not is_smooth:
            is_accurate = tl.min(distances, axis=1) > limits
            offsets = tl.where(is_accurate, row_norms, max_squared + 1)  # the discarded slopes must be finite

        sums, slopes, large_count = evaluate_radial(problem, distances, offsets[:, None], weights, max_squared, CONFIG)
        if large_count > 0:
            weight_sum = tl.sum(tl.cast(weights, tl.float64)) if CONFIG.is_weighted else CONFIG.tile
            sums += large_count * weight_sum / RUN_COUNT
        if is_edge:
            distances = tl.minimum(distances, EXCLUDED_SQUARED)
            if (tile == problem.row_tile) & task.has_diagonal:
                diagonal_weights = load_field(problem, CENTERED, tile, WEIGHT, CONFIG).to(tl.float64)
                sums += diagonal_weights[:, None] * CONFIG.bandwidth_count / RUN_COUNT
            sums *= get_tile_factor(problem, task, tile)

        tile_slope_sums = tl.sum(sum_runs(slopes), axis=1)
        if is_smooth:  # the mean of r², weighted by the slopes, must not be close
            is_accurate = tl.sum(slopes * distances, axis=1) >= limits * tile_slope_sums
        is_accurate &= ~(is_edge & ((large_count > 0) | (CONFIG.kernel == "energy")))
        pending ^= tl.where(is_accurate, 1 << (tile - start), 0)
        potentials += tl.where(is_accurate[:, None], sums, 0.0)
        if HAS_GRADIENT:  # tensor cores truncate as they add, so each tile's products start at 0
            planes, scales, tile_slope_sums = split_slopes(slopes, CONFIG)
            scales = tl.where(is_accurate, scales * column_scale, 0.0)
            moments += multiply_planes(planes, columns, CONFIG) * scales[:, None]
            slope_sums += tl.where(is_accurate, tile_slope_sums, 0.0)
    return tl.sum(potentials, axis=1), moments, slope_sums, pending


@triton.jit(do_not_specialize=TASK_UNSPECIALIZED)
def mmd_stream_kernel(
    planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d,
    factors_ptr, factor_stride, span_count, block_flags, gradient_sides, batch,
    totals_ptr,  # (tasks, TOTAL_COUNT)
    potentials_ptr,  # (tasks, tile), or None
    gradient_ptr,  # (span_count, rows that need a gradient, depth), or None
    TOTAL_COUNT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    row_arguments = (planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d)
    problem, task = locate_task(
        tl.program_id(0), row_arguments, factors_ptr, factor_stride, span_count, block_flags, gradient_sides, batch,
        potentials_ptr is not None, CONFIG,
    )  # fmt: skip
    potentials = tl.zeros((CONFIG.tile,), tl.float64)
    totals = tl.zeros((TOTAL_COUNT,), tl.float64)
    loop_end = tl.maximum(task.end, task.start + task.has_gradient)  # an empty span must still write its gradient
    for start in tl.range(task.start, loop_end, GROUP_LENGTH, disable_licm=True):
        end = tl.minimum(start + GROUP_LENGTH, task.end)
        if CONFIG.kernel == "polynomial" or TOTAL_COUNT > BLOCK_SLOT_COUNT:
            moments = tl.zeros((CONFIG.tile, CONFIG.depth), tl.float32)
            slope_sums = tl.zeros((CONFIG.tile,), tl.float32)
            pending = tl.full((CONFIG.tile,), -1, tl.int32)
        else:
            if gradient_ptr is not None and task.has_gradient:
                sums, moments, slope_sums, pending = _stream_tiles(problem, task, start, end, True, CONFIG)
            else:
                sums, moments, slope_sums, pending = _stream_tiles(problem, task, start, end, False, CONFIG)
            potentials += sums

        pending_tiles = tl.reduce_or(pending, axis=0)
        for tile in tl.range(start, end, num_stages=1, disable_licm=True):
            if (pending_tiles >> (tile - start)) & 1:
                is_active = ((pending >> (tile - start)) & 1) != 0
                tile_sums, slopes, center_sums, tile_totals, is_irregular = evaluate_tile(
                    problem, tile, is_active, task.has_diagonal, TOTAL_COUNT, CONFIG
                )
                potentials += tile_sums * get_tile_factor(problem, task, tile)
                totals += tile_totals * get_tile_factor(problem, task, tile)
                if gradient_ptr is not None and task.has_gradient:
                    moments, tile_slope_sums = add_tile_gradient(
                        problem, tile, slopes, is_active, is_irregular, moments, CONFIG
                    )
                    slope_sums += center_sums if CONFIG.kernel == "polynomial" else tile_slope_sums
        if gradient_ptr is not None and task.has_gradient:
            store_gradient(problem, task, gradient_ptr, 0, moments, slope_sums, start == task.start, CONFIG)
    store_sums(problem, task, totals_ptr, potentials_ptr, tl.program_id(0), potentials, totals, True, CONFIG)
