"""Device functions for one tile of pairs: its matmuls, and the exact treatment of close pairs, padding and diagonal.

Row i's gradient is proportional to zᵢ · slope_sumᵢ − momentᵢ, with slope_sumᵢ = Σⱼ slopeᵢⱼ and momentᵢ = Σⱼ slopeᵢⱼ zⱼ.
That cancels for a close pair, as r² = ‖a‖² + ‖b‖² − 2a·b does. So a pair with a common anchor takes both from the
anchored planes, and any pair that is still close takes them from differences. A negative sign marks the latter.
"""

import triton
import triton.language as tl

from ..interfaces.mmd import CLOSE_RATIO
from .matmul import multiply_split_operands
from .mmd_profile import differentiate_bandwidth, evaluate_radial, sum_runs
from .mmd_rows import (
    ANCHOR,
    ANCHORED,
    CENTERED,
    MAX_NORM,
    NORM,
    SCALE,
    WEIGHT,
    locate_field,
    locate_planes,
    locate_points,
    locate_tile,
)
from .quantise import compute_float16_scales, split_float16, split_float16_truncated

_CLOSE_ROW_RATIO = tl.constexpr(2 * CLOSE_RATIO)  # of one norm, since close rows have similar norms
_PENDING = tl.constexpr(float("-inf"))  # marks an r² that must be recomputed from differences
BLOCK_SLOT_COUNT = tl.constexpr(4)  # the totals start with the three blocks' sums, padded to a power of two


@triton.jit
def load_field(problem, ORIGIN, tile, FIELD, CONFIG):
    return tl.load(locate_field(problem, ORIGIN, tile, FIELD, CONFIG) + tl.arange(0, CONFIG.tile))


@triton.jit
def load_scalar(problem, ORIGIN, tile, FIELD, CONFIG):
    return tl.load(locate_field(problem, ORIGIN, tile, FIELD, CONFIG))


@triton.jit
def _compute_feature_offsets(problem, first_block, block_stride, WIDTH: tl.constexpr, CONFIG):
    """The offsets of WIDTH features from the start of a block. Blocks past the last repeat it."""
    offs_k = tl.arange(0, WIDTH)[None, :]
    if CONFIG.depth < WIDTH:
        blocks = tl.minimum(offs_k // CONFIG.depth, problem.block_count - 1 - first_block)
        offs_k = blocks * block_stride + offs_k % CONFIG.depth
    return offs_k


@triton.jit
def load_planes(problem, ORIGIN, tile, offs_tile, first_block, WIDTH: tl.constexpr, CONFIG):
    """The high and the low plane of the given rows. With one plane, both are that plane."""
    offs_k = _compute_feature_offsets(
        problem, first_block, CONFIG.plane_count * CONFIG.tile * CONFIG.depth, WIDTH, CONFIG
    )
    ptrs = locate_planes(problem, ORIGIN, tile, first_block, CONFIG) + (offs_tile[:, None] * CONFIG.depth + offs_k)
    high = tl.load(ptrs)
    low = tl.load(ptrs + (CONFIG.plane_count - 1) * CONFIG.tile * CONFIG.depth)
    return high, low


@triton.jit
def load_block(problem, ORIGIN, tile, block, CONFIG):
    return load_planes(problem, ORIGIN, tile, tl.arange(0, CONFIG.tile), block, CONFIG.depth, CONFIG)


@triton.jit
def scale_rows(problem, ORIGIN, factors, first_block, WIDTH: tl.constexpr, CONFIG):
    """The program's rows, reconstructed from their planes, each times its factor."""
    high, low = load_planes(problem, ORIGIN, problem.row_tile, tl.arange(0, CONFIG.tile), first_block, WIDTH, CONFIG)
    rows = high.to(tl.float32)
    if CONFIG.plane_count == 2:
        rows += low.to(tl.float32)
    scale = load_scalar(problem, ORIGIN, problem.row_tile, SCALE, CONFIG)
    return rows * (factors * scale)[:, None]


@triton.jit
def multiply_planes(left, right, CONFIG):
    return multiply_split_operands(*left, *right) if CONFIG.plane_count == 2 else tl.dot(left[0], right[0])


@triton.jit
def multiply_transposed(left, right, CONFIG):
    return multiply_planes(left, (tl.trans(right[0]), tl.trans(right[1])), CONFIG)


@triton.jit
def split_slopes(slopes, CONFIG):
    """The planes of slopes that are not negative, each row's scale, and each row's sum, which bounds its entries."""
    sums = tl.sum(sum_runs(slopes), axis=1)  # the compiler shares these runs with the RBF kernel's values
    inverse_scales, scales = compute_float16_scales(sums)
    slopes *= inverse_scales[:, None]
    planes = split_float16_truncated(slopes) if CONFIG.plane_count == 2 else split_float16(slopes)
    return planes, scales, sums


@triton.jit
def _multiply_rows(problem, ORIGIN, column_tile, CONFIG):
    """The dot products of the planes, and the scale that makes them those of the rows."""
    products = tl.full((CONFIG.tile, CONFIG.tile), -0.0, tl.float32)
    for block in range(problem.block_count):
        rows = load_block(problem, ORIGIN, problem.row_tile, block, CONFIG)
        columns = load_block(problem, ORIGIN, column_tile, block, CONFIG)
        products += multiply_transposed(rows, columns, CONFIG)
    row_scale = load_scalar(problem, ORIGIN, problem.row_tile, SCALE, CONFIG)
    column_scale = load_scalar(problem, ORIGIN, column_tile, SCALE, CONFIG)
    return products, row_scale * column_scale


@triton.jit
def compute_close_limits(problem, row_norms, max_squared):
    """The r² below which a pair is close, or below which the planes or their scales underflow."""
    # Of r² to its bound, for each feature: below it the planes underflow
    PLANE_UNDERFLOW_RATIO: tl.constexpr = 2.0**-38
    SCALE_UNDERFLOW_SQUARED: tl.constexpr = 1e-33  # the r² below which the product of two scales underflows
    underflow_limit = max_squared * (problem.d * PLANE_UNDERFLOW_RATIO)
    underflow_limit += tl.minimum(max_squared, SCALE_UNDERFLOW_SQUARED)
    underflow_limit = tl.where(max_squared >= 0, underflow_limit, float("inf"))  # NaN if a row is not finite
    return row_norms * _CLOSE_ROW_RATIO + underflow_limit


@triton.jit
def _estimate_squared_distances(problem, ORIGIN, column_tile, CONFIG):
    """r² from the planes, each row's limit for close pairs, and a bound on r²."""
    products, scale = _multiply_rows(problem, ORIGIN, column_tile, CONFIG)
    row_norms = load_field(problem, ORIGIN, problem.row_tile, NORM, CONFIG)
    column_norms = load_field(problem, ORIGIN, column_tile, NORM, CONFIG)
    max_row_norm = load_scalar(problem, ORIGIN, problem.row_tile, MAX_NORM, CONFIG)
    max_column_norm = load_scalar(problem, ORIGIN, column_tile, MAX_NORM, CONFIG)
    max_squared = 2 * (max_row_norm + max_column_norm)
    squared = products * (-2 * scale) + column_norms[None, :] + row_norms[:, None]
    return squared, compute_close_limits(problem, row_norms, max_squared), max_squared


@triton.jit
def has_anchors(problem, column_tile, CONFIG):
    row_scale = load_scalar(problem, ANCHORED, problem.row_tile, SCALE, CONFIG)
    return (row_scale > 0) & (load_scalar(problem, ANCHORED, column_tile, SCALE, CONFIG) > 0)


@triton.jit
def match_anchors(problem, column_tile, CONFIG):
    row_anchors = load_field(problem, ANCHORED, problem.row_tile, ANCHOR, CONFIG)
    return row_anchors[:, None] == load_field(problem, ANCHORED, column_tile, ANCHOR, CONFIG)[None, :]


@triton.jit
def _subtract_features(problem, column_tile, feature, CONFIG):
    offsets = feature * CONFIG.tile + tl.arange(0, CONFIG.tile)
    rows = tl.load(locate_points(problem, problem.row_tile, 0, CONFIG) + offsets)
    return rows[:, None] - tl.load(locate_points(problem, column_tile, 0, CONFIG) + offsets)[None, :]


@triton.jit
def _subtract_partners(problem, column_tile, partners, block, WIDTH: tl.constexpr, CONFIG):
    offs_k = _compute_feature_offsets(problem, block, CONFIG.tile * CONFIG.depth, WIDTH, CONFIG)
    row_offsets = tl.arange(0, CONFIG.tile)[:, None] * CONFIG.depth + offs_k
    partner_offsets = (partners & (CONFIG.tile - 1))[:, None] * CONFIG.depth + offs_k
    rows = tl.load(locate_points(problem, problem.row_tile, block, CONFIG) + row_offsets)
    return rows - tl.load(locate_points(problem, column_tile, block, CONFIG) + partner_offsets)


@triton.jit
def _recompute_close_pairs(problem, column_tile, squared, CONFIG):
    MAX_SQUARED: tl.constexpr = 3e38  # below the largest float32
    offs_tile = tl.arange(0, CONFIG.tile)
    while tl.min(squared) == _PENDING:  # each iteration takes the next close pair of every row
        pending_columns = tl.where(squared == _PENDING, offs_tile[None, :], CONFIG.tile)
        partners = tl.min(pending_columns, axis=1)
        exact = tl.zeros((CONFIG.tile,), tl.float32)
        for block in tl.range(problem.block_count, num_stages=1):
            differences = _subtract_partners(problem, column_tile, partners, block, CONFIG.depth, CONFIG)
            exact += tl.sum(differences * differences, axis=1)
            exact = tl.minimum(exact, MAX_SQUARED)  # negated, an overflow would equal _PENDING
        exact = tl.gather(exact, offs_tile, 0)  # an identity that keeps the loads' register layout from spreading to r²
        squared = tl.where(offs_tile[None, :] == partners[:, None], -exact[:, None], squared)
    return squared


@triton.jit
def _count_columns(problem, column_tile, is_active, CONFIG):
    """For each row, how many of the tile's columns are not padding; 0 if the row is padding or is not active."""
    _, first_row, row_count = locate_tile(problem, problem.row_tile, CONFIG)
    _, first_column, column_count = locate_tile(problem, column_tile, CONFIG)
    is_active_row = (first_row + tl.arange(0, CONFIG.tile) < row_count) & is_active
    return tl.where(is_active_row, column_count - first_column, 0)


@triton.jit
def mask_pairs(problem, column_tile, is_active, CONFIG):
    """Which entries of the tile pair an active row with another row."""
    offs_tile = tl.arange(0, CONFIG.tile)
    diagonal_columns = tl.where(problem.row_tile == column_tile, offs_tile, -1)
    is_inside = offs_tile[None, :] < _count_columns(problem, column_tile, is_active, CONFIG)[:, None]
    return is_inside & (offs_tile[None, :] != diagonal_columns[:, None])


@triton.jit
def compute_squared_distances(problem, column_tile, is_active, CONFIG):
    """r² in the active rows, a bound on it, and whether the tile is *irregular*: it may have marks or zeros."""
    squared, limits, max_squared = _estimate_squared_distances(problem, CENTERED, column_tile, CONFIG)
    is_irregular = False
    if CONFIG.direct_features > 0:
        # A product of zeros has the register layout of the other tiles, in which a row's sum needs few shuffles.
        MIN_DOT_DEPTH: tl.constexpr = 16
        zeros = tl.zeros((CONFIG.tile, MIN_DOT_DEPTH), tl.float16)
        squared = tl.dot(zeros, tl.trans(zeros))
        for feature in tl.static_range(CONFIG.direct_features):
            differences = _subtract_features(problem, column_tile, feature, CONFIG)
            squared += differences * differences
    else:
        if has_anchors(problem, column_tile, CONFIG):
            anchored, anchored_limits, _ = _estimate_squared_distances(problem, ANCHORED, column_tile, CONFIG)
            is_anchored = match_anchors(problem, column_tile, CONFIG)
            squared = tl.where(is_anchored, anchored, squared)
            pair_limits = tl.where(is_anchored, anchored_limits[:, None], limits[:, None])
            squared = tl.where(squared < pair_limits, _PENDING, squared)
            limits = tl.zeros_like(limits)
        is_complete = _count_columns(problem, column_tile, is_active, CONFIG) >= CONFIG.tile
        is_regular_row = is_complete & (tl.min(squared, axis=1) > limits)
        is_irregular = tl.min(is_regular_row.to(tl.int32)) == 0
        if is_irregular:
            squared = tl.where(squared < limits[:, None], _PENDING, squared)
            squared = tl.where(mask_pairs(problem, column_tile, is_active, CONFIG), squared, 0.0)
            squared = _recompute_close_pairs(problem, column_tile, squared, CONFIG)
    return squared, max_squared, is_irregular


@triton.jit
def evaluate_polynomial(problem, column_tile, CONFIG):
    """The centered kernel's values, and a·b/d + 1 as base + rest, where base does not depend on the column.

    With the center c, a·b/d + 1 = s + u + v + t, where s = c·c/d + 1, u = (a − c)·c/d, v = (b − c)·c/d and
    t = (a − c)·(b − c)/d.
    """
    products, scale = _multiply_rows(problem, CENTERED, column_tile, CONFIG)
    t = products * (scale / problem.d)
    s = load_scalar(problem, CENTERED, problem.row_tile, MAX_NORM, CONFIG)
    u = load_field(problem, CENTERED, problem.row_tile, NORM, CONFIG)[:, None]
    v = load_field(problem, CENTERED, column_tile, NORM, CONFIG)[None, :]
    q = s + (u + v)
    values = t * (3 * q * (q + t) + t * t) + 3 * u * v * (s + q)
    base = s + u
    rest = v + t
    return values, base, rest


@triton.jit
def _sum_partner_weights(weights, skips_diagonal):
    DOMINANT_WEIGHT_FRACTION: tl.constexpr = 0.75  # above 1/2, so that at most one weight is dominant
    total = tl.sum(weights)
    is_dominant = weights > DOMINANT_WEIGHT_FRACTION * total  # total − weight would cancel
    non_dominant_sum = tl.sum(tl.where(is_dominant, 0.0, weights))
    off_diagonal_sums = tl.where(is_dominant, non_dominant_sum, total - weights)
    return tl.where(skips_diagonal, off_diagonal_sums, total)


@triton.jit
def evaluate_tile(problem, column_tile, is_active, has_diagonal, TOTAL_COUNT: tl.constexpr, CONFIG):
    """Evaluates any tile exactly.

    Returns:
        potentials: each active row's weighted sum of kernel values.
        slopes: each pair's slope, negated if the pair is close.
        center_sums: for the polynomial kernel, each row's coefficient of c in the gradient, which is
            3/d Σⱼ wⱼ ((base + rest)² (zⱼ − c) + ((base + rest)² − base²) c).
        totals: the bandwidths' gradients from index BLOCK_SLOT_COUNT, if TOTAL_COUNT is larger than that.
        is_irregular: as in `compute_squared_distances`.
    """
    offs_tile = tl.arange(0, CONFIG.tile)
    column_weights = load_field(problem, CENTERED, column_tile, WEIGHT, CONFIG)
    skips_diagonal = (problem.row_tile == column_tile) & ~has_diagonal
    skipped_columns = tl.where(skips_diagonal, offs_tile, -1)
    weights = tl.where(skipped_columns[:, None] == offs_tile[None, :], 0.0, column_weights[None, :])
    totals = tl.zeros((TOTAL_COUNT,), tl.float64)
    center_sums = tl.zeros((CONFIG.tile,), tl.float32)
    if CONFIG.kernel == "polynomial":
        values, base, rest = evaluate_polynomial(problem, column_tile, CONFIG)
        potentials = tl.sum(sum_runs(values * weights).to(tl.float64), axis=1)
        slopes = weights * (base + rest) * (base + rest)
        center_sums = tl.sum(weights * rest * (2 * base + rest), axis=1)
        is_irregular = False
    else:
        marked, max_squared, is_irregular = compute_squared_distances(problem, column_tile, is_active, CONFIG)
        squared = marked if CONFIG.direct_features > 0 else tl.abs(marked)
        nan_carrier = 0.0 * max_squared
        runs, slopes, large_count = evaluate_radial(problem, squared, nan_carrier, weights, max_squared, CONFIG)
        potentials = tl.sum(runs, axis=1)
        if large_count > 0:
            potentials += large_count * _sum_partner_weights(column_weights.to(tl.float64), skips_diagonal)
        potentials = tl.where(is_active, potentials, 0.0)
        if CONFIG.direct_features == 0 and is_irregular:
            SIGN_MASK: tl.constexpr = -(2**31)
            signs = marked.to(tl.int32, bitcast=True) & SIGN_MASK
            is_excluded = marked == 0
            slope_bits = slopes.to(tl.int32, bitcast=True) | signs
            slopes = tl.where(is_excluded, 0, slope_bits).to(tl.float32, bitcast=True)
        if TOTAL_COUNT > BLOCK_SLOT_COUNT:
            row_weights = load_field(problem, CENTERED, problem.row_tile, WEIGHT, CONFIG).to(tl.float64)
            for index in range(CONFIG.bandwidth_count):
                sums = tl.sum(differentiate_bandwidth(problem, squared, index, CONFIG) * weights, axis=1)
                is_bandwidth_slot = tl.arange(0, TOTAL_COUNT) == BLOCK_SLOT_COUNT + index
                totals = tl.where(is_bandwidth_slot, tl.sum(sums * row_weights), totals)
    return potentials, slopes, center_sums, totals, is_irregular


@triton.jit
def extract_close_pairs(problem, column_tile, slopes, is_irregular, first_block, moments, CONFIG):
    """Zeroes the slopes that are marked or have a common anchor, and subtracts their gradient from `moments`."""
    WIDTH: tl.constexpr = moments.shape[1]
    offs_tile = tl.arange(0, CONFIG.tile)
    if is_irregular:
        while tl.min(slopes) < 0:  # each iteration takes the next close pair of every row
            marked_columns = tl.where(slopes < 0, offs_tile[None, :], CONFIG.tile)
            partners = tl.min(marked_columns, axis=1)
            is_partner = offs_tile[None, :] == partners[:, None]
            partner_slopes = tl.sum(tl.where(is_partner, slopes, 0.0), axis=1)
            slopes = tl.where(is_partner, 0.0, slopes)
            differences = _subtract_partners(problem, column_tile, partners, first_block, WIDTH, CONFIG)
            moments += partner_slopes[:, None] * differences
    if has_anchors(problem, column_tile, CONFIG):
        is_anchored = match_anchors(problem, column_tile, CONFIG)
        planes, scales, slope_sums = split_slopes(tl.where(is_anchored, slopes, 0.0), CONFIG)
        slopes = tl.where(is_anchored, 0.0, slopes)
        scales *= load_scalar(problem, ANCHORED, column_tile, SCALE, CONFIG)
        columns = load_planes(problem, ANCHORED, column_tile, offs_tile, first_block, WIDTH, CONFIG)
        moments += multiply_planes(planes, columns, CONFIG) * scales[:, None]
        moments -= scale_rows(problem, ANCHORED, slope_sums, first_block, WIDTH, CONFIG)
    return slopes, moments


@triton.jit
def add_tile_gradient(problem, column_tile, slopes, is_active, is_irregular, moments, CONFIG):
    """For rows of one block: `moments` with an exact tile added, and the tile's slope sums."""
    if CONFIG.direct_features > 0:
        slope_sums = 0.0
        for feature in tl.static_range(CONFIG.direct_features):
            sums = tl.sum(slopes * _subtract_features(problem, column_tile, feature, CONFIG), axis=1)
            mask = is_active[:, None] & (tl.arange(0, CONFIG.depth) == feature)
            moments -= tl.where(mask, sums[:, None], 0.0)
    else:
        if CONFIG.kernel != "polynomial":
            slopes, moments = extract_close_pairs(problem, column_tile, slopes, is_irregular, 0, moments, CONFIG)
        planes, scales, slope_sums = split_slopes(slopes, CONFIG)
        scales *= load_scalar(problem, CENTERED, column_tile, SCALE, CONFIG)
        columns = load_block(problem, CENTERED, column_tile, 0, CONFIG)
        moments += multiply_planes(planes, columns, CONFIG) * scales[:, None]
    return moments, slope_sums
