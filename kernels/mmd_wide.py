"""Sums and gradients for rows of several blocks of features, whose gradient does not fit the registers.

One kernel evaluates some tasks' tiles and leaves their slopes in scratch, already split into planes. A second
multiplies those with the columns, a block of features at a time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .mmd_rows import CENTERED, SCALE, KernelConfig, PooledRows
from .mmd_task import TASK_UNSPECIALIZED, get_tile_factor, locate_task, store_gradient, store_sums
from .mmd_tile import (
    evaluate_tile,
    extract_close_pairs,
    has_anchors,
    load_planes,
    load_scalar,
    match_anchors,
    multiply_planes,
    split_slopes,
)

SCRATCH_TILES = 1848  # heuristic: 14 tiles for each of an H100's 132 SMs, which take at most 245 MB
GRADIENT_WIDTH = 128  # heuristic: the features in one program of the gradient kernel

# The row table has these fields for each tile in scratch, after the rows' scales in field 0.
_SLOPE_SUMS_FIELD = tl.constexpr(1)
_HAS_CLOSE_PAIRS_FIELD = tl.constexpr(2)
_ROW_FIELD_COUNT = tl.constexpr(3)

_UNSPECIALIZED = [*TASK_UNSPECIALIZED, "first_task", "first_step", "step_count"]


@triton.jit
def _locate_slot(slot, columns, plane_count, CONFIG):
    """Offsets of some columns of a tile in scratch."""
    offs_row = slot * plane_count * CONFIG.tile + tl.arange(0, CONFIG.tile)[:, None]
    return offs_row * CONFIG.tile + columns[None, :]


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _mmd_slopes_kernel(
    planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d,
    factors_ptr, factor_stride, span_count, block_flags, gradient_sides, batch, totals_ptr, potentials_ptr,
    slope_planes_ptr,  # (slots, plane_count, tile, tile), or None
    slopes_ptr,  # (slots, tile, tile), written only for a tile with close pairs; or None
    row_table_ptr,  # (slots, _ROW_FIELD_COUNT, tile), or None
    first_task, first_step, step_count,
    TOTAL_COUNT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    row_arguments = (planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d)
    slot = tl.program_id(0)
    problem, task = locate_task(
        first_task + slot // step_count, row_arguments, factors_ptr, factor_stride, span_count, block_flags,
        gradient_sides, batch, potentials_ptr is not None, CONFIG,
    )  # fmt: skip
    tile = task.start + first_step + slot % step_count
    offs_tile = tl.arange(0, CONFIG.tile)
    potentials = tl.zeros((CONFIG.tile,), tl.float64)
    totals = tl.zeros((TOTAL_COUNT,), tl.float64)
    if tile < task.end:
        potentials, slopes, center_sums, totals, is_irregular = evaluate_tile(
            problem, tile, True, task.has_diagonal, TOTAL_COUNT, CONFIG
        )
        if slopes_ptr is not None and task.has_gradient:
            has_close_pairs = False
            if CONFIG.kernel != "polynomial":
                has_close_pairs = has_anchors(problem, tile, CONFIG)
                if is_irregular:
                    has_close_pairs |= tl.min(slopes) < 0
                if has_close_pairs:
                    tl.store(slopes_ptr + _locate_slot(slot, offs_tile, 1, CONFIG), slopes)
                    slopes = tl.maximum(slopes, 0.0, tl.PropagateNan.ALL)
                if has_anchors(problem, tile, CONFIG):
                    slopes = tl.where(match_anchors(problem, tile, CONFIG), 0.0, slopes)
            planes, scales, slope_sums = split_slopes(slopes, CONFIG)
            plane_ptrs = slope_planes_ptr + _locate_slot(slot, offs_tile, CONFIG.plane_count, CONFIG)
            for plane in tl.static_range(CONFIG.plane_count):
                tl.store(plane_ptrs + plane * CONFIG.tile * CONFIG.tile, planes[plane])
            row_ptr = row_table_ptr + slot * (_ROW_FIELD_COUNT * CONFIG.tile)
            tl.store(row_ptr + offs_tile, scales * load_scalar(problem, CENTERED, tile, SCALE, CONFIG))
            row_sums = center_sums if CONFIG.kernel == "polynomial" else slope_sums
            tl.store(row_ptr + _SLOPE_SUMS_FIELD * CONFIG.tile + offs_tile, row_sums)
            tl.store(row_ptr + _HAS_CLOSE_PAIRS_FIELD * CONFIG.tile, has_close_pairs)
    tile_factor = get_tile_factor(problem, task, tile)
    index = first_task.to(tl.int64) * step_count + slot
    potentials *= tile_factor
    totals *= tile_factor
    store_sums(problem, task, totals_ptr, potentials_ptr, index, potentials, totals, first_step == 0, CONFIG)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _mmd_gradient_kernel(
    planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d,
    factors_ptr, factor_stride, span_count, block_flags, gradient_sides, batch, gradient_ptr,
    slope_planes_ptr, slopes_ptr, row_table_ptr, first_task, first_step, step_count,
    WIDTH: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    row_arguments = (planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d)
    task_index = tl.program_id(0) // tl.cdiv(d, WIDTH)
    block = tl.program_id(0) % tl.cdiv(d, WIDTH)
    first_block = block * (WIDTH // CONFIG.depth)
    problem, task = locate_task(
        first_task + task_index, row_arguments, factors_ptr, factor_stride, span_count, block_flags, gradient_sides,
        batch, False, CONFIG,
    )  # fmt: skip
    if task.has_gradient:
        start = task.start + first_step
        tile_count = tl.minimum(step_count, task.end - start)
        offs_tile = tl.arange(0, CONFIG.tile)
        moments = tl.zeros((CONFIG.tile, WIDTH), tl.float32)
        first_slot = task_index * step_count
        for column in range(0, tile_count * CONFIG.tile, CONFIG.depth):
            step = column // CONFIG.tile
            offs_j = tl.multiple_of(column - step * CONFIG.tile, CONFIG.depth) + tl.arange(0, CONFIG.depth)
            ptrs = slope_planes_ptr + _locate_slot(first_slot + step, offs_j, CONFIG.plane_count, CONFIG)
            high = tl.load(ptrs)
            low = tl.load(ptrs + (CONFIG.plane_count - 1) * CONFIG.tile * CONFIG.tile)
            columns = load_planes(problem, CENTERED, start + step, offs_j, first_block, WIDTH, CONFIG)
            scales = tl.load(row_table_ptr + (first_slot + step) * (_ROW_FIELD_COUNT * CONFIG.tile) + offs_tile)
            moments += multiply_planes((high, low), columns, CONFIG) * scales[:, None]
        slope_sums = tl.zeros((CONFIG.tile,), tl.float32)
        close_tile_count = 0.0
        for step in range(tile_count):
            row_ptr = row_table_ptr + (first_slot + step) * (_ROW_FIELD_COUNT * CONFIG.tile)
            slope_sums += tl.load(row_ptr + _SLOPE_SUMS_FIELD * CONFIG.tile + offs_tile)
            close_tile_count += tl.load(row_ptr + _HAS_CLOSE_PAIRS_FIELD * CONFIG.tile)
        store_gradient(problem, task, gradient_ptr, block, moments, slope_sums, first_step == 0, CONFIG)
        if CONFIG.kernel != "polynomial" and close_tile_count > 0:  # a second sum keeps spills out of the main loop
            moments = tl.zeros_like(moments)
            for step in tl.range(tile_count, num_stages=1, disable_licm=True):
                field_index = (first_slot + step) * _ROW_FIELD_COUNT + _HAS_CLOSE_PAIRS_FIELD
                if tl.load(row_table_ptr + field_index * CONFIG.tile) > 0:
                    slopes = tl.load(slopes_ptr + _locate_slot(first_slot + step, offs_tile, 1, CONFIG))
                    moments = extract_close_pairs(problem, start + step, slopes, True, first_block, moments, CONFIG)[1]
            store_gradient(problem, task, gradient_ptr, block, moments, 0 * slope_sums, False, CONFIG)


def _allocate_scratch(like: Tensor, config: KernelConfig, slot_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the slopes' planes, the slopes and the row table for `slot_count` tiles."""
    row_count = slot_count * config.tile
    slope_planes = like.new_empty(row_count * config.plane_count * config.tile, dtype=torch.float16)
    slopes = like.new_empty(row_count * config.tile, dtype=torch.float32)
    row_table = like.new_empty(row_count * _ROW_FIELD_COUNT.value, dtype=torch.float32)
    return slope_planes, slopes, row_table


def launch_wide_kernels(
    rows: PooledRows,
    task_arguments: tuple[Any, ...],
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    span_length: int,
    feature_block_count: int,
) -> None:
    """`outputs` are the partial totals, (tasks, steps, totals), the potentials and the gradients."""
    totals, potentials, gradient = outputs
    task_count, step_count, total_count = totals.shape
    max_chunk_tasks = min(task_count, max(1, SCRATCH_TILES // step_count))
    scratch: tuple[Tensor | None, ...] = (None, None, None)
    if gradient is not None:
        scratch = _allocate_scratch(totals, rows.config, max_chunk_tasks * step_count)

    for first_task in range(0, task_count, max_chunk_tasks):
        chunk_tasks = min(max_chunk_tasks, task_count - first_task)
        for first_step in range(0, span_length, step_count):
            chunk_arguments = (*scratch, first_task, first_step, step_count)
            launch(
                _mmd_slopes_kernel, (chunk_tasks * step_count,),
                *task_arguments, totals, potentials, *chunk_arguments, total_count, **rows.options,
            )  # fmt: skip
            if gradient is not None:
                launch(
                    _mmd_gradient_kernel, (chunk_tasks * feature_block_count,),
                    *task_arguments, gradient, *chunk_arguments, GRADIENT_WIDTH, **rows.options,
                )  # fmt: skip
