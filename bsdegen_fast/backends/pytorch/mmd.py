"""`MMDPrimitives` (see interfaces/mmd.py) in tiled PyTorch."""

import torch
from torch import Tensor

from ...interfaces.mmd import ONLY_XY, Pairs, get_accumulator_dtype
from ...interfaces.mmd_formulas import compute_kernel, compute_squared_distances
from ...interfaces.mmd_tiles import iterate_tiles, slice_operands
from .mmd_sums import compute_pair_sums

__all__ = ["compute_distance_histogram", "compute_kernel_matrix", "compute_pair_sums", "compute_rms_bandwidths"]


def compute_kernel_matrix(pairs: Pairs) -> Tensor:
    matrix = pairs.x.new_empty(*pairs.x.shape[:2], pairs.y.shape[1])
    with torch.autocast(pairs.x.device.type, enabled=False):
        for tile in iterate_tiles(pairs._replace(blocks=ONLY_XY)):
            operands = slice_operands(pairs, tile)
            values = compute_kernel(pairs.kernel, operands.rows, operands.columns, operands.parameters)
            matrix[tile.problems, tile.rows[1], tile.columns[1]] = values
    return matrix


def compute_distance_histogram(pairs: Pairs, prefix: Tensor, shift: int, bits: int) -> Tensor:
    counts = prefix.new_zeros(len(prefix), 2**bits)
    key_dtype = torch.int32 if pairs.x.dtype == torch.float32 else torch.int64
    with torch.autocast(pairs.x.device.type, enabled=False):
        for tile in iterate_tiles(pairs):
            operands = slice_operands(pairs, tile)
            squared = compute_squared_distances(operands.rows, operands.columns).to(pairs.x.dtype)
            if tile.is_on_diagonal:
                squared = squared.triu(1)
            squared = squared.flatten(1)
            keys = squared.view(key_dtype).long() >> shift
            is_counted = (squared > 0) & (keys >> bits == prefix[tile.problems, None])
            counts[tile.problems].scatter_add_(1, keys & (2**bits - 1), is_counted.long())
    return counts


def compute_rms_bandwidths(pairs: Pairs, limits: tuple[float, float]) -> Tensor:
    """The mean of r² over distinct rows is twice the sum of the features' variances."""
    pooled = torch.cat([pairs.x, pairs.y], dim=1).detach()
    if pairs.x_weights is None or pairs.y_weights is None:
        is_counted = torch.ones_like(pooled[:, :, :1], dtype=torch.bool)
    else:
        is_counted = torch.cat([pairs.x_weights, pairs.y_weights], dim=1)[:, :, None] > 0
    row_count = is_counted.sum(1, keepdim=True)

    # Relative to one row and to the extent, a large offset leaves no rounding in the mean, and no square underflows.
    origin_index = is_counted.byte().argmax(1, keepdim=True)
    origin = pooled.gather(1, origin_index.expand_as(pooled[:, :1]))
    pooled = (pooled - origin).where(is_counted, 0)
    extent = pooled.abs().amax((1, 2), keepdim=True)
    pooled = pooled / extent

    deviations = (pooled - pooled.sum(1, keepdim=True) / row_count).where(is_counted, 0)
    row_squares = deviations.square().sum(2, keepdim=True)
    sum_of_squares = row_squares.sum(1, keepdim=True, dtype=get_accumulator_dtype(pooled))
    distance = extent * (2 * sum_of_squares / (row_count - 1)).sqrt()
    distance = distance.where(extent != 0, 1)[:, 0]
    is_in_range = (distance >= limits[0]) & (distance <= limits[1])
    return (distance.where(is_in_range, torch.nan) * pairs.parameters).to(pooled.dtype)
