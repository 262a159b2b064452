"""Pools x and y into padded tiles of centered rows, scaled by a power of two and split into float16 planes.

A tile of clustered rows is stored a second time, with each row centered on an *anchor*: a row of its own cluster.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..interfaces.mmd import CLOSE_RATIO, Pairs, get_row_stride
from .launch import ceil_div, get_gpu, launch, round_up_to_power_of_2
from .quantise import compute_abs_bits, compute_float16_scales, split_float16

# Heuristic: up to this d most tiles have close pairs, and direct differences cost less than the search for them.
_MAX_DIRECT_FEATURES = 6
_MIN_DOT_DEPTH = 16  # the smallest inner dimension that `tl.dot` accepts
_ROWS_PER_WARP = 16  # the rows of one tensor-core instruction

# The shared memory of a block above which the larger tile sizes fit. See KNOWN_GPUS.
_STREAM_128_SHARED_BYTES = 100_000
_WIDE_TILE_128_SHARED_BYTES = 160_000
_WIDE_DEPTH_64_SHARED_BYTES = 200_000

# The two origins that a row is stored relative to.
CENTERED = tl.constexpr(0)
ANCHORED = tl.constexpr(1)

# The fields of the table, for each origin and tile. c is the center of the polynomial kernel.
NORM = tl.constexpr(0)  # each row's squared norm, or for the polynomial kernel (z − c)·c/d
SCALE = tl.constexpr(1)  # the scale of the tile's planes; 0 under ANCHORED if the tile has no anchors
MAX_NORM = tl.constexpr(2)  # the tile's largest NORM, or for the polynomial kernel c·c/d + 1
WEIGHT = tl.constexpr(3)  # under CENTERED: each row's weight
ANCHOR = WEIGHT  # under ANCHORED: each row's index into the candidates, or NaN, which equals no other
FIELD_COUNT = tl.constexpr(4)

_CANDIDATE_COUNT = tl.constexpr(32)  # heuristic: the rows that may serve as anchors
_CLOSE_RATIO = tl.constexpr(CLOSE_RATIO)

# Triton would compile a kernel again when one of these is 1 or a multiple of 16, or is a misaligned view.
UNSPECIALIZED = ["parameters_ptr", "parameter_stride", "n", "m", "d"]


class KernelConfig(NamedTuple):
    """The compile-time settings of the kernels."""

    kernel: str
    bandwidth_count: int
    is_weighted: bool
    direct_features: int  # d, if an exact tile takes every distance from differences, and else 0
    is_wide: bool  # whether a row has more than one block of features
    plane_count: int
    tile: int  # rows in a tile
    depth: int  # features in a block


@cache
def _wrap_config(config: KernelConfig) -> KernelConfig:
    """The config as a kernel's argument. Triton 3.6 does not treat a plain field as a constexpr."""
    return KernelConfig._make(map(tl.constexpr, config))


class Problem(NamedTuple):
    """One problem of the batch, and the program's tile of rows in it."""

    index: Any
    row_tile: Any
    planes_ptr: Any  # (2 origins, tile_count, block_count, plane_count, tile, depth)
    points_ptr: Any  # (tile_count, block_count, tile, depth): the rows as given. If direct, (..., depth, tile)
    table_ptr: Any  # (2 origins, tile_count, FIELD_COUNT, tile)
    parameters_ptr: Any
    n: Any
    m: Any
    d: Any
    x_tile_count: Any
    tile_count: Any  # x's tiles, then y's. A padding row repeats its side's last row, with the weight 0
    block_count: Any


class PooledRows(NamedTuple):
    """The pooled rows, on the host."""

    arguments: tuple[Any, ...]  # those of `locate_problem`, from `planes_ptr` to `d`
    config: KernelConfig
    tile_count: int
    options: dict[str, Any]  # the keyword arguments of a launch


@triton.jit
def locate_problem(global_tile, planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d, CONFIG):
    """`global_tile` is an index into the row tiles of all problems."""
    x_tile_count = tl.cdiv(n, CONFIG.tile)
    tile_count = x_tile_count + tl.cdiv(m, CONFIG.tile)
    block_count = tl.cdiv(d, CONFIG.depth) if CONFIG.is_wide else 1
    index = (global_tile // tile_count).to(tl.int64)
    first_row = index * tile_count * CONFIG.tile
    first_element = first_row * block_count * CONFIG.depth
    return Problem(
        index,
        global_tile % tile_count,
        planes_ptr + first_element * (2 * CONFIG.plane_count),
        points_ptr + first_element,
        table_ptr + first_row * (2 * FIELD_COUNT),
        parameters_ptr + index * parameter_stride,
        n,
        m,
        d,
        x_tile_count,
        tile_count,
        block_count,
    )


@triton.jit
def locate_tile(problem, tile, CONFIG):
    """The tile's side (0 for x), the index of its first row there, and that side's row count."""
    side = (tile >= problem.x_tile_count).to(tl.int32)
    first_row = (tile - side * problem.x_tile_count) * CONFIG.tile
    row_count = tl.where(side == 0, problem.n, problem.m)
    return side, first_row, row_count


@triton.jit
def locate_points(problem, tile, block, CONFIG):
    index = tl.cast(tile, tl.int64) * problem.block_count + block
    return problem.points_ptr + index * (CONFIG.tile * CONFIG.depth)


@triton.jit
def locate_field(problem, ORIGIN, tile, FIELD, CONFIG):
    return problem.table_ptr + ((tile + problem.tile_count * ORIGIN) * FIELD_COUNT + FIELD) * CONFIG.tile


@triton.jit
def locate_planes(problem, ORIGIN, tile, block, CONFIG):
    index = tl.cast(tile + problem.tile_count * ORIGIN, tl.int64) * problem.block_count + block
    return problem.planes_ptr + index * (CONFIG.plane_count * CONFIG.tile * CONFIG.depth)


@triton.jit
def _load_features(problem, row_ptrs, mask, block, CONFIG):
    offs_k = block * CONFIG.depth + tl.arange(0, CONFIG.depth)[None, :]
    return tl.load(row_ptrs + offs_k, mask=(offs_k < problem.d) & mask, other=0.0)


@triton.jit
def _load_candidates(problem, x_ptr, y_ptr, indices, block, CONFIG):
    """The candidates for anchors are the pooled rows at multiples of the golden ratio, which alias with no period."""
    GOLDEN_RATIO_HASH: tl.constexpr = 0x9E3779B9  # 2³² / φ
    fractions = (indices[:, None].to(tl.int64) * GOLDEN_RATIO_HASH) & 0xFFFFFFFF  # in 32-bit fixed point
    rows = (fractions * (problem.n + problem.m)) >> 32
    from_x = _load_features(problem, x_ptr + rows * problem.d, rows < problem.n, block, CONFIG)
    from_y = _load_features(problem, y_ptr + (rows - problem.n) * problem.d, rows >= problem.n, block, CONFIG)
    return from_x + from_y


@triton.jit
def _load_block(problem, x_ptr, y_ptr, anchors, block, CONFIG):
    """A block of the tile's rows, and of their origin."""
    CENTER_ROW_COUNT: tl.constexpr = 4  # heuristic: the center is the mean of this many rows
    side, first_row, row_count = locate_tile(problem, problem.row_tile, CONFIG)
    rows = tl.minimum(first_row + tl.arange(0, CONFIG.tile), row_count - 1).to(tl.int64)[:, None]
    side_ptr = x_ptr if side == 0 else y_ptr
    points = _load_features(problem, side_ptr + rows * problem.d, True, block, CONFIG)
    if anchors is not None:
        origin = _load_candidates(problem, x_ptr, y_ptr, anchors, block, CONFIG)
        origin = tl.where(anchors[:, None] < _CANDIDATE_COUNT, origin, points)
    elif CONFIG.kernel == "polynomial":
        origin = _load_features(problem, problem.parameters_ptr, True, block, CONFIG)
    else:  # centered on x, a generator that has collapsed has no close pairs
        sample_ptr = x_ptr if problem.n > 0 else y_ptr
        sample_size = tl.where(problem.n > 0, problem.n, problem.m)
        stride = (sample_size // CENTER_ROW_COUNT).to(tl.int64) * problem.d
        origin = _load_features(problem, sample_ptr, True, block, CONFIG)
        for row in tl.static_range(1, CENTER_ROW_COUNT):  # a running mean is exact if the rows are equal
            features = _load_features(problem, sample_ptr + row * stride, True, block, CONFIG)
            origin += (features - origin) / (row + 1)
    return points, origin


@triton.jit
def _store_tile(problem, x_ptr, y_ptr, anchors, CONFIG):
    """Stores the tile's rows relative to their anchors, or the center. Returns which candidates are close to each."""
    MAX_CANDIDATE_VALUE: tl.constexpr = 6e4  # just below the largest float16
    ORIGIN: tl.constexpr = CENTERED if anchors is None else ANCHORED
    max_magnitude = 0.0
    for block in range(problem.block_count):
        points, origin = _load_block(problem, x_ptr, y_ptr, anchors, block, CONFIG)
        max_magnitude = tl.maximum(max_magnitude, tl.max(tl.abs(points - origin)))
    inverse_scale, scale = compute_float16_scales(max_magnitude)

    offs_tile = tl.arange(0, CONFIG.tile)
    offsets = offs_tile[:, None] * CONFIG.depth + tl.arange(0, CONFIG.depth)[None, :]
    squares = tl.full((CONFIG.tile, CONFIG.depth), -0.0, tl.float32)
    candidate_squares = tl.full((_CANDIDATE_COUNT, CONFIG.depth), -0.0, tl.float32)
    products = tl.zeros((CONFIG.tile, _CANDIDATE_COUNT), tl.float32)
    center_norm = 0.0
    for block in range(problem.block_count):
        points, origin = _load_block(problem, x_ptr, y_ptr, anchors, block, CONFIG)
        rows = (points - origin) * inverse_scale
        high, low = split_float16(rows)
        plane_ptrs = locate_planes(problem, ORIGIN, problem.row_tile, block, CONFIG) + offsets
        tl.store(plane_ptrs, high)
        if CONFIG.plane_count == 2:
            tl.store(plane_ptrs + CONFIG.tile * CONFIG.depth, low)
        else:
            rows = high.to(tl.float32)  # so that r² is the distance between the rounded rows
        squares += rows * (origin if CONFIG.kernel == "polynomial" else rows)
        center_norm += tl.sum(origin * origin)
        if anchors is None:
            transposed_offsets = offs_tile[:, None] + tl.arange(0, CONFIG.depth)[None, :] * CONFIG.tile
            point_offsets = transposed_offsets if CONFIG.direct_features > 0 else offsets
            tl.store(locate_points(problem, problem.row_tile, block, CONFIG) + point_offsets, points)
            candidates = _load_candidates(problem, x_ptr, y_ptr, tl.arange(0, _CANDIDATE_COUNT), block, CONFIG)
            candidates = (candidates - origin) * inverse_scale
            candidate_squares += candidates * candidates
            clamped = tl.clamp(candidates, -MAX_CANDIDATE_VALUE, MAX_CANDIDATE_VALUE)
            products = tl.dot(high, tl.trans(clamped.to(tl.float16)), products)
    norms = tl.sum(squares, axis=1)
    candidate_norms = tl.sum(candidate_squares, axis=1)
    is_close = candidate_norms[None, :] - 2 * products < norms[:, None] * (_CLOSE_RATIO - 1)

    if CONFIG.kernel == "polynomial":
        norms *= scale / problem.d
        max_norm = center_norm / problem.d + 1
    else:
        norms = norms * scale * scale
        norms += 0.0 * (4 * norms)  # NaN if r² may be infinite, which a kernel would turn into 0
        max_norm = tl.max(compute_abs_bits(norms)).to(tl.float32, bitcast=True)
    tl.store(locate_field(problem, ORIGIN, problem.row_tile, NORM, CONFIG) + offs_tile, norms)
    tl.store(locate_field(problem, ORIGIN, problem.row_tile, SCALE, CONFIG), scale)
    tl.store(locate_field(problem, ORIGIN, problem.row_tile, MAX_NORM, CONFIG), max_norm)
    return is_close


@triton.jit(do_not_specialize=["parameters_ptr", "parameter_stride", "n", "m", "x_weights_ptr", "y_weights_ptr"])
def _mmd_pool_kernel(
    planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d,
    x_ptr, y_ptr, x_weights_ptr, y_weights_ptr, CONFIG: tl.constexpr,
):  # fmt: skip
    row_arguments = (planes_ptr, points_ptr, table_ptr, parameters_ptr, parameter_stride, n, m, d)
    problem = locate_problem(tl.program_id(0), *row_arguments, CONFIG)
    offs_tile = tl.arange(0, CONFIG.tile)
    side, first_row, row_count = locate_tile(problem, problem.row_tile, CONFIG)
    weights = (first_row + offs_tile < row_count).to(tl.float32)
    if CONFIG.is_weighted:
        weights_ptr = (x_weights_ptr if side == 0 else y_weights_ptr) + problem.index * row_count
        weights = tl.load(weights_ptr + first_row + offs_tile, mask=weights > 0, other=0.0)
    tl.store(locate_field(problem, CENTERED, problem.row_tile, WEIGHT, CONFIG) + offs_tile, weights)
    x_ptr += problem.index * n * d
    y_ptr += problem.index * m * d
    is_close = _store_tile(problem, x_ptr, y_ptr, None, CONFIG)
    if CONFIG.kernel != "polynomial" and CONFIG.direct_features == 0:
        if tl.sum(is_close.to(tl.float32)) > _CANDIDATE_COUNT:  # a candidate in this tile is close to itself
            close_candidates = tl.where(is_close, tl.arange(0, _CANDIDATE_COUNT), _CANDIDATE_COUNT)
            anchors = tl.min(close_candidates, axis=1)
            _store_tile(problem, x_ptr, y_ptr, anchors, CONFIG)
            labels = tl.where(anchors < _CANDIDATE_COUNT, anchors, float("nan"))
            tl.store(locate_field(problem, ANCHORED, problem.row_tile, ANCHOR, CONFIG) + offs_tile, labels)
        else:
            tl.store(locate_field(problem, ANCHORED, problem.row_tile, SCALE, CONFIG), 0.0)


def _select_config(pairs: Pairs) -> KernelConfig:
    d = pairs.x.shape[2]
    is_radial = pairs.kernel != "polynomial"
    has_many_features = d > _MAX_DIRECT_FEATURES
    shared_bytes = get_gpu(pairs.x).shared_bytes
    max_stream_features = 128 if shared_bytes > _STREAM_128_SHARED_BYTES else 64
    is_wide = d > max_stream_features
    wide_tile = 128 if shared_bytes > _WIDE_TILE_128_SHARED_BYTES else 64
    wide_depth = 64 if shared_bytes > _WIDE_DEPTH_64_SHARED_BYTES else 32
    return KernelConfig(
        kernel=pairs.kernel,
        bandwidth_count=pairs.parameters.shape[1] if is_radial else 0,
        is_weighted=pairs.x_weights is not None,
        direct_features=d if is_radial and not has_many_features else 0,
        is_wide=is_wide,
        plane_count=1 if pairs.precision == "half" and has_many_features else 2,  # rounding must average out
        tile=wide_tile if is_wide else 64,
        depth=wide_depth if is_wide else max(_MIN_DOT_DEPTH, round_up_to_power_of_2(d)),
    )


def pool_rows(pairs: Pairs) -> PooledRows:
    x = pairs.x
    y = pairs.y
    batch, n, d = x.shape
    m = y.shape[1]
    config = _select_config(pairs)
    tile_count = ceil_div(n, config.tile) + ceil_div(m, config.tile)
    row_count = batch * tile_count * config.tile
    points = x.new_empty(row_count * ceil_div(d, config.depth) * config.depth)
    planes = x.new_empty(2 * config.plane_count * points.numel(), dtype=torch.float16)
    table = x.new_empty(2 * FIELD_COUNT.value * row_count)
    arguments = (planes, points, table, pairs.parameters, get_row_stride(pairs.parameters), n, m, d)
    warp_count = config.tile // _ROWS_PER_WARP
    pool_config = config
    if config.kernel != "polynomial":  # all radial kernels share one compiled pooling kernel
        pool_config = config._replace(kernel="radial", bandwidth_count=0)
    launch(
        _mmd_pool_kernel, (batch * tile_count,), *arguments, x, y, pairs.x_weights, pairs.y_weights,
        _wrap_config(pool_config), num_warps=warp_count, num_stages=2,
    )  # fmt: skip
    stage_count = 2 if config.depth == 128 else 3
    options = {"CONFIG": _wrap_config(config), "num_warps": warp_count, "num_stages": stage_count}
    return PooledRows(arguments, config, tile_count, options)
