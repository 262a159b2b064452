"""The statistic of a test with one kernel: MMD² under every permutation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...backends import Backend
from ...interfaces.mmd import Pairs, get_accumulator_dtype
from ..bandwidths import resolve_parameters
from ..gram import DOT_PRODUCT_KERNELS, Gram, launch_kernel_matrix
from ..inputs import pool_rows
from ..probe import resolve_mmd_backend
from ..settings import Kernel, ParsedBandwidths
from .permutations import Permutations, compute_bin_sums, compute_radial_bin_sums

_MIN_WIDE_BANDWIDTH = 2  # in median distances. Above it, the kernel is summed minus 1
# Outside this range of distances, r² may leave the range of float32.
_MIN_FLOAT32_DISTANCE = 1e-9
_MAX_FLOAT32_DISTANCE = 1e9
_MEDIAN_SAMPLE_ROWS = 16  # of each sample
_PERMUTATIONS_PER_CHUNK = 4096
_TIE_ULPS = 16


class PermutedMMD(NamedTuple):
    statistics: Tensor  # (1 + permutations,): MMD² − offset
    offset: float  # the term that all permutations share
    tie_tolerance: float  # the largest difference that rounding explains


def compute_permuted_mmd(
    x: Tensor,
    y: Tensor,
    pooled: Tensor,
    permutations: Permutations,
    kernel: Kernel,
    bandwidths: ParsedBandwidths,
    unbiased: bool,
    backend: Backend,
) -> PermutedMMD:
    """`pooled` is the rows of x and y, (1, n + m, d), in `permutations.order`."""
    n = x.shape[1]
    m = y.shape[1]
    median = _estimate_median_distance(x, y)
    if 0 < median < _MIN_FLOAT32_DISTANCE or _MAX_FLOAT32_DISTANCE < median < math.inf:
        if resolve_mmd_backend(backend, x) == "triton":
            backend = "torch"
        x = x.double()
        y = y.double()
        pooled = pooled.double()
    gram = Gram(kernel, resolve_parameters(kernel, bandwidths, pool_rows(x, y), backend), backend)
    bins = permutations.compute_bins()
    sums, diagonal = _sum_kernel_by_bins(gram, pooled, bins, median)
    bin_sizes = torch.bincount(bins, minlength=len(sums))

    offset = 0.0
    diagonal_sums = sums.new_zeros(len(sums))
    if not unbiased:
        # A radial kernel's diagonal is constant. As a separate offset, it cannot absorb much smaller values.
        offset = float(diagonal[0]) * (1 / n + 1 / m)
        prefix_sums = pad((diagonal - diagonal[0]).cumsum(0), (1, 0))
        bin_ends = bin_sizes.cumsum(0)
        diagonal_sums = prefix_sums[bin_ends] - prefix_sums[bin_ends - bin_sizes]
    statistics = _compute_statistics(sums, diagonal_sums, permutations.labels, n, m, unbiased)

    pair_counts = bin_sizes.outer(bin_sizes).clamp_min(1)
    typical_value = float((sums.square() / pair_counts).sum().sqrt()) / (n + m)
    relative_rounding = torch.finfo(pooled.dtype).eps / min(n, m) + torch.finfo(sums.dtype).eps
    return PermutedMMD(statistics, offset, typical_value * _TIE_ULPS * relative_rounding)


def _compute_statistics(sums: Tensor, diagonal_sums: Tensor, labels: Tensor, n: int, m: int, unbiased: bool) -> Tensor:
    """MMD is symmetric, so this sums over the smaller sample, and gets the larger one's sums by subtraction."""
    unbinned_labels = torch.tensor([True, False], device=labels.device)[: len(sums) - labels.shape[1]]
    is_in_x = torch.cat([labels, unbinned_labels.expand(len(labels), -1)], dim=1)
    is_in_small = is_in_x if n <= m else ~is_in_x
    small_count, large_count = sorted([n, m])
    small_pair_count = small_count * (small_count - 1) if unbiased else small_count**2
    large_pair_count = large_count * (large_count - 1) if unbiased else large_count**2
    bin_totals = torch.stack([sums.sum(1), diagonal_sums], dim=1)

    statistics = []
    for chunk in is_in_small.split(_PERMUTATIONS_PER_CHUNK):
        indicators = chunk.to(sums.dtype)
        small_sum = torch.linalg.vecdot(indicators @ sums, indicators)
        small_to_all, small_diagonal = (indicators @ bin_totals).T
        cross_sum = small_to_all - small_sum
        large_sum = bin_totals.sum() - small_to_all - cross_sum - small_diagonal
        within_means = (small_sum + small_diagonal) / small_pair_count + large_sum / large_pair_count
        statistics.append(within_means - 2 * cross_sum / (n * m))
    return torch.cat(statistics)


def _estimate_median_distance(x: Tensor, y: Tensor) -> float:
    """Returns the median of the non-zero distances among a few rows, at any scale, or 0 if there are none."""
    sampled_rows = [rows[0, :: rows.shape[1] // _MEDIAN_SAMPLE_ROWS + 1].detach() for rows in (x, y)]
    distances = torch.pdist(torch.cat(sampled_rows).cpu().double())
    return float(distances[distances > 0].median().nan_to_num(0))


def _sum_kernel_by_bins(gram: Gram, pooled: Tensor, bins: Tensor, median: float) -> tuple[Tensor, Tensor]:
    """Returns the (S, S) sums of `compute_bin_sums` and the (N,) diagonal, without terms that change no MMD."""
    kernel, parameters, backend = gram
    if isinstance(kernel, str) and kernel not in DOT_PRODUCT_KERNELS:
        return _sum_radial_kernel_by_bins(kernel, parameters, pooled, bins, median, backend)

    def compute_tile(a: Tensor, b: Tensor) -> Tensor:
        if kernel == "polynomial":
            return launch_kernel_matrix(Pairs(a, b, None, None, parameters, "polynomial"), backend)
        if kernel == "linear":
            dtype = get_accumulator_dtype(a)
            a = a.to(dtype) - pooled[:, :1]
            b = b.to(dtype) - pooled[:, :1]
        return gram.compute_tile([a], [b])

    sums, diagonal = compute_bin_sums(compute_tile, pooled, bins)
    return sums[0], diagonal[0]


def _sum_radial_kernel_by_bins(
    kernel: str, bandwidths: Tensor, pooled: Tensor, bins: Tensor, median: float, backend: Backend
) -> tuple[Tensor, Tensor]:
    if kernel == "energy":
        sums = compute_radial_bin_sums(kernel, bandwidths, pooled, bins, backend)[0]
        return sums, sums.new_zeros(bins.shape)
    is_wide = bandwidths[0] > _MIN_WIDE_BANDWIDTH * median
    wide_bandwidths = bandwidths[:, is_wide]
    narrow_bandwidths = bandwidths[:, ~is_wide]
    terms = []
    if wide_bandwidths.numel():
        terms.append(compute_radial_bin_sums(kernel, wide_bandwidths, pooled, bins, backend, minus_one=True))
    if narrow_bandwidths.numel():
        terms.append(compute_radial_bin_sums(kernel, narrow_bandwidths, pooled, bins, backend))
    sums = torch.cat(terms).sum(0)
    return sums, sums.new_full(bins.shape, narrow_bandwidths.numel())
