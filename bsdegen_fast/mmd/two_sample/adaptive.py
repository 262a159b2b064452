"""The statistic of a test that needs no tuning: it combines many tests under one set of permutations.

Each test's statistic becomes an approximate p-value, from its moments over all permutations. The combined statistic is
log Σ weight / p. Nothing here depends on the observed labels, so the permutation test of that statistic is exact
however inaccurate those p-values are.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...backends import Backend
from ..settings import Bandwidths, Kernel, check_kernel, has_bandwidths
from .columns import SortedColumns, compute_normal_scores, compute_whitened_components
from .permutations import Permutations, compute_radial_bin_sums
from .z_scores import BinStatistics

TIE_TOLERANCE = 1e-4  # statistics closer than this may differ by float32 rounding alone, and count as equal

_BANDWIDTH_SAMPLE_ROWS = 128
_NEAR_QUANTILE = 0.05  # of the distances: that of near neighbors
_MIN_BANDWIDTH = 1e-6
_RANK_TEST_WEIGHT = 0.05  # the prior weight of the tests of single columns' ranks. The views have 0.95
_OUTLIER_TEST_WEIGHT = 0.1  # that of the tests of their outliers, which add only a constant where there are none
_MAX_CHUNK_ELEMENTS = 2**18  # columns × rows or permutations, in memory at once


class _View(NamedTuple):
    """The rows in one coordinate system, with the kernel and the prior weights of its tests."""

    rows: Tensor
    kernel: str
    bandwidths: slice  # of `choose_bandwidths`
    mmd_weight: float
    density_weight: float


class AdaptiveStatistics(NamedTuple):
    statistics: Tensor  # (1 + permutations,)
    column_scores: Tensor  # (d,): the observed z-score of each column alone


def is_adaptive(kernel: Kernel | None, bandwidths: Bandwidths) -> bool:
    """Whether the caller leaves the scale to be chosen from the data. Raises for an unknown kernel."""
    if kernel is not None:
        check_kernel(kernel)
    return bandwidths is None and (kernel is None or has_bandwidths(kernel))


def choose_bandwidths(rows: Tensor, generator: np.random.Generator) -> Tensor:
    """Returns five, from a quarter of near neighbors' distance up to the median one, independently of the labels."""
    indices = generator.choice(len(rows), min(len(rows), _BANDWIDTH_SAMPLE_ROWS), replace=False)
    sampled_rows = rows[torch.from_numpy(indices).to(rows.device)]
    distances = torch.pdist(sampled_rows.cpu()).numpy()
    distances = distances[distances > 0]
    near, median = np.quantile(distances, [_NEAR_QUANTILE, 0.5]) if len(distances) else (1, 1)
    bandwidths = np.array([near / 4, near / 2, near, math.sqrt(near * median), median])
    return torch.from_numpy(bandwidths.clip(_MIN_BANDWIDTH)).to(rows)


def _estimate_neg_log_p(z_scores: Tensor) -> Tensor:
    """Returns −log P(Z > z), by a bound on Mills' ratio that is tight in the tail. A negative z counts as 0."""
    z = z_scores.clamp_min(0)
    return z.square() / 2 + ((z + (z.square() + 8 / math.pi).sqrt()) * math.sqrt(math.pi / 2)).log()


def combine_p_values(
    pooled: Tensor,
    column_weights: Tensor,
    permutations: Permutations,
    kernel: str | None,
    generator: np.random.Generator,
    backend: Backend,
) -> AdaptiveStatistics:
    """`pooled` is (N, d), in `permutations.order`. The few rows in no bin are excluded."""
    pooled = pooled[: permutations.binned_row_count]
    bins = permutations.compute_bins()[: permutations.binned_row_count]
    columns = SortedColumns(pooled)
    ranks = columns.compute_ranks()
    statistics = BinStatistics(permutations.labels)

    normal_scores = compute_normal_scores(ranks) * column_weights.sqrt()
    z_scores = columns.compute_z_scores(pooled) * column_weights.sqrt()
    components = compute_whitened_components(normal_scores, generator)
    views = [
        _View(normal_scores, "laplace", slice(None), mmd_weight=0.33, density_weight=0.02),  # for any single column
        _View(z_scores, "rbf", slice(None), mmd_weight=0.35, density_weight=0.1),  # for changes within clusters
        _View(components, "rbf", slice(2, None), mmd_weight=0.14, density_weight=0.01),  # for correlations
    ]
    log_terms = []  # log(weight / p), each (tests, 1 + permutations)
    for view in views:
        bandwidths = choose_bandwidths(view.rows, generator)[view.bandwidths, None]
        count = len(bandwidths)
        sums = compute_radial_bin_sums(kernel or view.kernel, bandwidths, view.rows[None], bins, backend)
        mmd_scores = statistics.score_mmd(sums)
        density_scores = statistics.score_density(sums).abs()  # two-sided, so each side has half of the weight
        log_terms.append(_estimate_neg_log_p(mmd_scores) + math.log(view.mmd_weight / count))
        log_terms.append(_estimate_neg_log_p(density_scores) + math.log(view.density_weight / count / 2))

    column_scores = []
    log_priors = (column_weights / column_weights.sum()).log()[:, None]
    outliers = columns.compute_outlier_scores(pooled)
    chunk_width = max(_MAX_CHUNK_ELEMENTS // max(len(ranks), len(permutations.labels)), 1)
    for start in range(0, ranks.shape[1], chunk_width):
        chunk = slice(start, start + chunk_width)
        rank_scores = statistics.score_ranks(ranks[:, chunk])
        outlier_scores = statistics.score_outliers(outliers[:, chunk])
        column_scores.append(torch.maximum(rank_scores[:, 0], outlier_scores[:, 0]))
        for scores, weight in ((rank_scores, _RANK_TEST_WEIGHT), (outlier_scores, _OUTLIER_TEST_WEIGHT)):
            column_terms = _estimate_neg_log_p(scores) + log_priors[chunk]
            log_terms.append(column_terms.logsumexp(0, keepdim=True) + math.log(weight))
    return AdaptiveStatistics(torch.cat(log_terms).logsumexp(0), torch.cat(column_scores))


def combine_column_scores(scores: Tensor, feature_indices: Tensor) -> Tensor:
    """Returns each feature's z-score: its columns' maximum, corrected for their count, or Stouffer's sum if larger."""
    counts = feature_indices.bincount().to(scores.dtype)
    maxima = torch.zeros_like(counts).scatter_reduce(0, feature_indices, scores, "amax", include_self=False)
    corrected_squares = maxima.clamp_min(0).square() - 2 * counts.log()
    corrected = corrected_squares.clamp_min(0).sqrt().minimum(maxima)
    sums = torch.zeros_like(counts).index_add(0, feature_indices, scores)
    return corrected.maximum(sums / counts.sqrt())
