"""MMD² as factors on the sums of the xx, yy and xy blocks, with weights, several ranks or one y for a batch."""

import torch
from torch import Tensor

from ..interfaces.mmd import ONLY_YY, XY, Pairs, get_accumulator_dtype
from .distributed import partition_pairs, sum_over_ranks
from .inputs import expand_batch
from .modes import get_constant_row
from .pair_sum import compute_pair_sum
from .settings import Settings

_DOMINANT_WEIGHT_FRACTION = 0.75  # above 1/2, so at most one row is dominant. Below it, total − weight loses 2 bits


def compute_block_factors(pairs: Pairs, eager: bool) -> Tensor:
    """Returns the (B or 1, 3) factors that turn the sums of xx, yy and xy into mean xx + mean yy − 2 mean xy."""
    dtype = get_accumulator_dtype(pairs.x)
    if pairs.x_weights is None or pairs.y_weights is None:
        factors = compute_uniform_factors(pairs.x.shape[1], pairs.y.shape[1], pairs.diagonal)
        return get_constant_row(factors, dtype, pairs.x.device, eager)
    x_weights = pairs.x_weights.to(dtype)
    y_weights = pairs.y_weights.to(dtype)
    xx_weight = compute_row_pair_weights(x_weights, pairs.diagonal).sum(1)
    yy_weight = compute_row_pair_weights(y_weights, pairs.diagonal).sum(1)
    xy_divisor = -0.5 * x_weights.sum(1) * y_weights.sum(1)
    return torch.stack([xx_weight, yy_weight, xy_divisor], dim=1).reciprocal()


def compute_uniform_factors(n: int, m: int, diagonal: bool) -> tuple[float, float, float]:
    if diagonal:
        return 1 / (n * n), 1 / (m * m), -2 / (n * m)
    return 1 / (n * (n - 1)), 1 / (m * (m - 1)), -2 / (n * m)


def compute_row_pair_weights(weights: Tensor, diagonal: bool) -> Tensor:
    """Returns wᵢ Σⱼ wⱼ along the last dimension. j = i is included only with `diagonal`."""
    total = weights.sum(-1, keepdim=True)
    if diagonal:
        return weights * total
    # total − weight would cancel for a dominant row, so the other weights are summed directly.
    is_dominant = weights > _DOMINANT_WEIGHT_FRACTION * total
    remainder = weights.masked_fill(is_dominant, 0).sum(-1, keepdim=True)
    return weights * torch.where(is_dominant, remainder, total - weights)


def sum_blocks(pairs: Pairs, settings: Settings, eager: bool) -> Tensor:
    """Returns the terms of MMD² in `pairs.blocks`, (B,), in the accumulator dtype. All problems may share one y."""
    if pairs.y.shape[0] != pairs.x.shape[0]:
        return _sum_blocks_with_shared_y(pairs, settings, eager)
    factors = compute_block_factors(pairs, eager)
    if settings.group is None:
        value = compute_pair_sum(pairs, factors, settings.backend)
    else:
        value = _sum_blocks_over_ranks(pairs, factors, settings)

    if pairs.kernel == "polynomial" and not pairs.diagonal:
        if pairs.blocks.xx and pairs.x_weights is not None:
            value = value + _compute_centering_correction(pairs.x, pairs.x_weights, pairs.parameters)
        if pairs.blocks.yy and pairs.y_weights is not None:
            value = value + _compute_centering_correction(pairs.y, pairs.y_weights, pairs.parameters)
    return value


def _sum_blocks_over_ranks(pairs: Pairs, factors: Tensor, settings: Settings) -> Tensor:
    terms = []
    for partition, block in partition_pairs(pairs, settings.group):
        partition_factors = factors if block is None else factors[:, block, None].repeat(1, 3)
        multiplicity = 1 if block in (None, XY) else 2  # a part of xx or yy also represents its transpose
        terms.append(compute_pair_sum(partition, partition_factors, settings.backend) * multiplicity)
    return sum_over_ranks(torch.stack(terms).sum(0), settings.group)


def _sum_blocks_with_shared_y(pairs: Pairs, settings: Settings, eager: bool) -> Tensor:
    expanded = pairs._replace(
        y=expand_batch(pairs.y, pairs.x),
        y_weights=None if pairs.y_weights is None else expand_batch(pairs.y_weights, pairs.x),
        parameters=expand_batch(pairs.parameters, pairs.x),
    )
    # In one pass, the blocks' gradients in the bandwidths cancel before they are rounded.
    if not pairs.blocks.yy or len(pairs.parameters) > 1 or pairs.parameters.requires_grad:
        return sum_blocks(expanded, settings, eager)
    without_yy = expanded._replace(blocks=pairs.blocks._replace(yy=False))
    only_yy = pairs._replace(x=pairs.y, x_weights=pairs.y_weights, blocks=ONLY_YY)
    return sum_blocks(without_yy, settings, eager) + sum_blocks(only_yy, settings, eager)


def _compute_centering_correction(rows: Tensor, weights: Tensor, center: Tensor) -> Tensor:
    """Returns the terms k(a, c) that centering drops from the polynomial kernel. They cancel except in a weighted U."""
    dtype = get_accumulator_dtype(rows)
    rows = rows.to(dtype)
    weights = weights.to(dtype)
    center = center[:, None, :].to(dtype)
    s = center.square().mean(2) + 1
    u = ((rows - center) * center).mean(2)
    pair_weights = compute_row_pair_weights(weights, diagonal=False)
    excess = pair_weights / pair_weights.sum(1, keepdim=True) - weights / weights.sum(1, keepdim=True)
    return 2 * (excess * u * (3 * s * (s + u) + u**2)).sum(1)  # the polynomial in u is (s + u)³ − s³
