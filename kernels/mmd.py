"""The MMD primitives (see interfaces/mmd.py) in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interfaces.mmd import Pairs, RequiredGradients, Sums, allocate_sums, encode_block_flags, get_row_stride
from .launch import ceil_div, get_gpu, launch, round_up_to_power_of_2
from .mmd_profile import evaluate_profile, load_inverse_variance
from .mmd_rows import UNSPECIALIZED, KernelConfig, PooledRows, locate_problem, locate_tile, pool_rows
from .mmd_scale import compute_rms_bandwidths
from .mmd_stream import mmd_stream_kernel
from .mmd_task import GROUP_LENGTH, encode_gradient_sides, get_block, has_flag
from .mmd_tile import BLOCK_SLOT_COUNT, compute_squared_distances, evaluate_polynomial, mask_pairs
from .mmd_wide import GRADIENT_WIDTH, launch_wide_kernels

__all__ = ["compute_distance_histogram", "compute_kernel_matrix", "compute_pair_sums", "compute_rms_bandwidths"]

_REDUCE_BLOCK_ELEMENTS = 2048  # heuristic: gradient elements in one program of the reduction
_MIN_SPAN_LENGTH = 4  # heuristic, in tiles: in a shorter span, loading the rows and storing the gradient would dominate
_PROGRAMS_PER_SM = 8  # heuristic
_WIDE_PROGRAMS_PER_SM = 2  # heuristic


@triton.jit(do_not_specialize=["factors_ptr", "factor_stride", "batch", "total_rows", "span_count", "x_rows", "y_rows"])
def _mmd_reduce_kernel(
    block_sums_ptr,  # (batch, 3)
    estimate_ptr,  # (batch,)
    totals_ptr,  # (batch, total_rows, TOTAL_COUNT)
    factors_ptr, factor_stride, batch, total_rows, is_clamped,
    x_gradient_ptr,  # (x_rows, d), or None
    y_gradient_ptr,  # (y_rows, d), or None
    gradient_ptr,  # (span_count, feature blocks, x_rows + y_rows, BLOCK_K), or None
    span_count, x_rows, y_rows, d,
    TOTAL_COUNT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The first `batch` programs each sum one problem's totals. The others each sum a block of partial gradients."""
    REDUCE_BLOCK_ROWS: tl.constexpr = 256  # heuristic: rows of partial totals in one iteration
    PAIR_BLOCK_COUNT: tl.constexpr = 3  # xx, yy and xy
    pid = tl.program_id(0).to(tl.int64)
    if pid < batch:
        slots = tl.arange(0, BLOCK_SLOT_COUNT)
        acc = tl.zeros((REDUCE_BLOCK_ROWS, BLOCK_SLOT_COUNT), tl.float64)
        for start in range(0, total_rows, REDUCE_BLOCK_ROWS):
            offs = start + tl.arange(0, REDUCE_BLOCK_ROWS)[:, None]
            totals_ptrs = totals_ptr + (pid * total_rows + offs) * TOTAL_COUNT + slots
            acc += tl.load(totals_ptrs, mask=offs < total_rows, other=0.0)
        block_sums = tl.sum(acc, axis=0)
        tl.store(block_sums_ptr + PAIR_BLOCK_COUNT * pid + slots, block_sums, mask=slots < PAIR_BLOCK_COUNT)
        factors = tl.load(factors_ptr + pid * factor_stride + slots, mask=slots < PAIR_BLOCK_COUNT, other=0.0)
        estimate = tl.sum(block_sums * factors)
        tl.store(estimate_ptr + pid, estimate - tl.where(is_clamped, tl.minimum(estimate, 0.0), 0.0))
    elif gradient_ptr is not None:
        block_count = tl.cdiv(d, BLOCK_K)
        offs_m = (pid - batch) // block_count * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        feature_block = (tl.program_id(0) - batch) % block_count
        offs_block = tl.arange(0, BLOCK_K)[None, :]
        offs_k = feature_block * BLOCK_K + offs_block
        row_count = x_rows.to(tl.int64) + y_rows
        gradient = tl.zeros((BLOCK_M, BLOCK_K), gradient_ptr.dtype.element_ty)
        for span in range(span_count):
            partial_index = span * block_count + feature_block
            ptrs = gradient_ptr + (partial_index * row_count + offs_m) * BLOCK_K + offs_block
            gradient += tl.load(ptrs, mask=offs_m < row_count, other=0.0)
        if x_gradient_ptr is not None:
            tl.store(x_gradient_ptr + offs_m * d + offs_k, gradient, mask=(offs_m < x_rows) & (offs_k < d))
        if y_gradient_ptr is not None:
            is_y = (offs_m >= x_rows) & (offs_m < row_count)
            tl.store(y_gradient_ptr + (offs_m - x_rows) * d + offs_k, gradient, mask=is_y & (offs_k < d))


def _count_side_spans(pairs: Pairs, rows: PooledRows, side_tile_count: int) -> int:
    """The number of spans into which each side's columns are split, so that the tasks fill the GPU."""
    batch, _, d = pairs.x.shape
    program_count = batch * rows.tile_count * ceil_div(d, GRADIENT_WIDTH)
    programs_per_sm = _WIDE_PROGRAMS_PER_SM if rows.config.is_wide else _PROGRAMS_PER_SM
    span_count = ceil_div(programs_per_sm * get_gpu(pairs.x).processors, program_count)
    return min(span_count, ceil_div(side_tile_count, _MIN_SPAN_LENGTH))


def _count_task_steps(config: KernelConfig, span_length: int) -> int:
    """The tiles of one task in one launch of the wide kernels. Each has its own partial sums."""
    if not config.is_wide:
        return 1
    group_count = ceil_div(span_length, GROUP_LENGTH.value)
    return ceil_div(span_length, group_count)


def _reduce_weight_gradients(potentials: Tensor, rows: PooledRows, x_gradient: Tensor, y_gradient: Tensor) -> None:
    """Sums the partial potentials into the gradients of the weights, (batch, n) and (batch, m)."""
    batch, n = x_gradient.shape
    m = y_gradient.shape[1]
    tile = rows.config.tile
    pooled_gradient = potentials.view(batch, rows.tile_count, -1, tile).sum(2).flatten(1)
    y_start = ceil_div(n, tile) * tile
    x_gradient.copy_(pooled_gradient[:, :n])
    y_gradient.copy_(pooled_gradient.narrow(1, y_start, m))


def compute_pair_sums(pairs: Pairs, factors: Tensor, needs: RequiredGradients) -> Sums:
    batch, n, d = pairs.x.shape
    m = pairs.y.shape[1]
    sums = allocate_sums(pairs, needs)
    if n + m == 0:  # a rank may get no rows of a tiny sample
        return Sums._make(None if tensor is None else tensor.zero_() for tensor in sums)

    rows = pool_rows(pairs)
    config = rows.config
    side_tile_count = ceil_div(max(n, m), config.tile)
    side_span_count = _count_side_spans(pairs, rows, side_tile_count)
    span_count = 2 * side_span_count
    span_length = ceil_div(side_tile_count, side_span_count)
    problem_task_count = rows.tile_count * span_count
    task_count = batch * problem_task_count
    step_count = _count_task_steps(config, span_length)

    bandwidth_slot_count = config.bandwidth_count if needs.bandwidths else 0
    used_slot_count = BLOCK_SLOT_COUNT.value + bandwidth_slot_count
    total_count = round_up_to_power_of_2(used_slot_count)
    totals = factors.new_empty(task_count, step_count, total_count)
    potentials = factors.new_empty(task_count, step_count, config.tile) if needs.weights else None

    x_rows = batch * n if needs.x else 0
    y_rows = batch * m if needs.y else 0
    block_k = GRADIENT_WIDTH if config.is_wide else config.depth
    block_count = ceil_div(d, block_k)
    gradient = None
    if needs.x or needs.y:
        # A narrow task adds to its partial gradient after every group of tiles. A wide one has fewer, longer groups.
        dtype = torch.float32 if config.is_wide else torch.float64
        gradient = factors.new_empty(span_count, block_count, x_rows + y_rows, block_k, dtype=dtype)

    factor_stride = get_row_stride(factors)
    gradient_sides = encode_gradient_sides(needs)
    arguments = (*rows.arguments, factors, factor_stride, span_count, encode_block_flags(pairs), gradient_sides, batch)
    outputs = (totals, potentials, gradient)
    if config.is_wide:
        launch_wide_kernels(rows, arguments, outputs, span_length, block_count)
    else:
        launch(mmd_stream_kernel, (task_count,), *arguments, *outputs, total_count, **rows.options)

    estimate = pairs.x.new_empty(batch)
    block_m = _REDUCE_BLOCK_ELEMENTS // block_k
    gradient_program_count = ceil_div(x_rows + y_rows, block_m) * block_count
    launch(
        _mmd_reduce_kernel, (batch + gradient_program_count,),
        sums.blocks, estimate, totals, factors, factor_stride, batch, problem_task_count * step_count, pairs.diagonal,
        sums.x, sums.y, gradient, span_count, x_rows, y_rows, d, total_count, block_m, block_k,
    )  # fmt: skip
    if sums.bandwidths is not None:
        bandwidth_totals = totals.view(batch, -1, total_count)[..., BLOCK_SLOT_COUNT.value : used_slot_count]
        torch.sum(bandwidth_totals, 1, out=sums.bandwidths)
    if potentials is not None and sums.x_weights is not None and sums.y_weights is not None:
        _reduce_weight_gradients(potentials, rows, sums.x_weights, sums.y_weights)
    return sums._replace(estimate=estimate)


def _select_scan_grid(pairs: Pairs, rows: PooledRows) -> tuple[int, int]:
    """A program takes a tile of rows against a strided subset of the tiles of columns."""
    row_tile_count = len(pairs.x) * rows.tile_count
    target_program_count = _PROGRAMS_PER_SM * get_gpu(pairs.x).processors
    split_count = ceil_div(target_program_count, max(row_tile_count, 1))
    return row_tile_count, min(split_count, rows.tile_count)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _mmd_matrix_kernel(
    planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d, matrix_ptr, CONFIG: tl.constexpr
):
    row_arguments = (planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d)
    problem = locate_problem(tl.program_id(0), *row_arguments, CONFIG)
    offs_tile = tl.arange(0, CONFIG.tile)
    offs_i = problem.row_tile * CONFIG.tile + offs_tile[:, None]
    end = tl.where(problem.row_tile < problem.x_tile_count, problem.tile_count, 0)
    start = problem.x_tile_count + tl.program_id(1)
    for tile in tl.range(start, end, tl.num_programs(1), disable_licm=True):
        if CONFIG.kernel == "polynomial":
            values = evaluate_polynomial(problem, tile, CONFIG)[0]
        else:
            squared = tl.abs(compute_squared_distances(problem, tile, True, CONFIG)[0])
            values = tl.zeros_like(squared)
            for index in range(CONFIG.bandwidth_count):
                inverse_variance = load_inverse_variance(problem, index)
                values += evaluate_profile(squared, 0.0, inverse_variance, CONFIG)[0]
        offs_j = (tile - problem.x_tile_count) * CONFIG.tile + offs_tile[None, :]
        mask = (offs_i < n) & (offs_j < m)
        tl.store(matrix_ptr + (problem.index * n + offs_i) * m + offs_j, values, mask=mask)


def compute_kernel_matrix(pairs: Pairs) -> Tensor:
    rows = pool_rows(pairs)
    matrix = pairs.x.new_empty(*pairs.x.shape[:2], pairs.y.shape[1])
    launch(_mmd_matrix_kernel, _select_scan_grid(pairs, rows), *rows.arguments, matrix, **rows.options)
    return matrix


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "prefix_ptr", "shift", "block_flags"])
def _mmd_histogram_kernel(
    planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d, prefix_ptr, counts_ptr, shift,
    block_flags, BIN_COUNT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    row_arguments = (planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d)
    problem = locate_problem(tl.program_id(0), *row_arguments, CONFIG)
    row_side = locate_tile(problem, problem.row_tile, CONFIG)[0]
    offs_tile = tl.arange(0, CONFIG.tile)
    bins = tl.arange(0, BIN_COUNT)
    first_key = (tl.load(prefix_ptr + problem.index) * BIN_COUNT).to(tl.int32)
    counts = tl.zeros((BIN_COUNT,), tl.int64)
    start = problem.row_tile + tl.program_id(1)
    for tile in tl.range(start, problem.tile_count, tl.num_programs(1), disable_licm=True):
        column_side = locate_tile(problem, tile, CONFIG)[0]
        if has_flag(block_flags, get_block(row_side, column_side)):
            squared = tl.abs(compute_squared_distances(problem, tile, True, CONFIG)[0])
            keys = (squared.to(tl.int32, bitcast=True) >> shift) - first_key
            first_columns = tl.where(problem.row_tile == tile, offs_tile + 1, 0)
            is_counted = (squared > 0) & (keys >= 0) & (keys < BIN_COUNT)
            is_counted &= offs_tile[None, :] >= first_columns[:, None]
            is_counted &= mask_pairs(problem, tile, True, CONFIG)
            uncounted_count = CONFIG.tile * CONFIG.tile - tl.sum(is_counted.to(tl.int32))
            if uncounted_count < CONFIG.tile * CONFIG.tile:  # the other pairs go to bin 0, and are subtracted again
                counted_keys = tl.where(is_counted, keys, 0)
                histogram = tl.histogram(tl.ravel(counted_keys), BIN_COUNT)
                counts += (histogram - tl.where(bins == 0, uncounted_count, 0)).to(tl.int64)
    program_index = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(counts_ptr + program_index * BIN_COUNT + bins, counts)


def compute_distance_histogram(pairs: Pairs, prefix: Tensor, shift: int, bits: int) -> Tensor:
    bin_count = 2**bits
    if pairs.x.shape[1] + pairs.y.shape[1] == 0:
        return prefix.new_zeros(len(prefix), bin_count)
    rows = pool_rows(pairs)
    grid = _select_scan_grid(pairs, rows)
    counts = prefix.new_empty(len(prefix), rows.tile_count * grid[1], bin_count)
    arguments = (*rows.arguments, prefix, counts, shift, encode_block_flags(pairs))
    launch(_mmd_histogram_kernel, grid, *arguments, bin_count, **rows.options)
    return torch.sum(counts, 1)
