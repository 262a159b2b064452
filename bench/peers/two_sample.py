"""Other two-sample tests, written from their papers. Each returns whether it rejects at `SIGNIFICANCE_LEVEL`.

The kernel tests store their Gram matrices, and need samples of equal size.
"""

import math

import numpy as np
import torch
from torch import Tensor

from bsdegen_fast.testing.two_sample import SIGNIFICANCE_LEVEL, draw_seed

# MMD-FUSE and MMDAgg both use exp(−(r/σ)^p), with r in the p-norm: a Laplace and a Gaussian kernel.
_NORM_ORDERS = (1, 2)
_BANDWIDTH_COUNT = 10  # for each kernel, in both papers
_MIN_EXPONENT = -40  # smaller values give denormals, which slow the matmul

# MMDAgg's range of bandwidths.
_AGG_MAX_ROWS = 500
_AGG_MIN_LOWER_DISTANCE = 0.1
_AGG_MIN_UPPER_DISTANCE = 0.3
_AGG_MIN_DRAWS = 500  # fewer cannot resolve the tail quantiles of 20 kernels


def _draw_permutation_signs(row_count: int, permutations: int) -> Tensor:
    """Returns (row_count, 1 + permutations) signs, +1 for the first sample. Column 0 is the observed labeling."""
    keys = np.random.default_rng(draw_seed()).random((1 + permutations, row_count))
    keys[0] = np.arange(row_count)
    middle = row_count // 2
    median_keys = np.partition(keys, middle)[:, middle, None]
    is_first_sample = torch.from_numpy(keys < median_keys)
    return is_first_sample.float().mul_(2).sub_(1).T


def _compute_quadratic_forms(matrix: Tensor, signs: Tensor) -> Tensor:
    return ((matrix @ signs) * signs).sum(0)


def _is_significant(statistics: Tensor) -> bool:
    """`statistics` has the observed value first, and then those under the null hypothesis."""
    p_value = float((statistics >= statistics[0]).double().mean())
    return p_value <= SIGNIFICANCE_LEVEL


def _exponentiate_off_diagonal(exponents: Tensor) -> Tensor:
    return exponents.clamp_min_(_MIN_EXPONENT).exp_().fill_diagonal_(0)


def _compute_quantile(values: Tensor, fraction: float) -> float:
    return float(values.kthvalue(math.ceil(fraction * len(values))).values)


def run_dense_test(x: Tensor, y: Tensor, permutations: int, bandwidth: float) -> bool:
    """A permutation test with one Gaussian kernel: its Gram matrix times the matrix of signs."""
    pooled = torch.cat([x, y])
    signs = _draw_permutation_signs(len(pooled), permutations)
    norms = pooled.square().sum(1)
    squared_distances = torch.addmm(norms, pooled, pooled.T, alpha=-2).add_(norms[:, None])
    gram = squared_distances.mul_(-0.5 / bandwidth**2).exp_()
    return _is_significant(_compute_quadratic_forms(gram, signs))


def run_mmd_fuse(x: Tensor, y: Tensor, permutations: int) -> bool:
    """MMD-FUSE-N (Biggs, Schrab and Gretton, arXiv 2306.08777): a soft maximum of normalized MMD² estimates."""
    n = len(x)
    pooled = torch.cat([x, y])
    signs = _draw_permutation_signs(2 * n, permutations)
    statistics = []
    for p in _NORM_ORDERS:
        distances = torch.cdist(pooled, pooled, p=p)
        positive_distances = distances[distances.triu(1) > 0]
        min_bandwidth = _compute_quantile(positive_distances, 0.05) / 2
        max_bandwidth = _compute_quantile(positive_distances, 0.95) * 2
        distance_powers = distances**p
        for bandwidth in torch.linspace(min_bandwidth, max_bandwidth, _BANDWIDTH_COUNT).tolist():
            gram = _exponentiate_off_diagonal(distance_powers * (-1 / (p * bandwidth**p)))
            # With samples of equal size, U = (sᵀKs (2n − 1) + 1ᵀK1) / (2n²(n − 1)).
            unbiased_mmds = (_compute_quadratic_forms(gram, signs) * (2 * n - 1) + gram.sum()) / (2 * n**2 * (n - 1))
            statistics.append(unbiased_mmds * n * (n - 1) / gram.norm())  # λ = √(n(n − 1))
    return _is_significant(torch.stack(statistics).logsumexp(0))


def _select_agg_bandwidths(cross_distances: Tensor) -> list[float]:
    distances = cross_distances[:_AGG_MAX_ROWS, :_AGG_MAX_ROWS].flatten()
    lower_distance = float(distances.min())
    if lower_distance < _AGG_MIN_LOWER_DISTANCE:
        fifth_percentile = float(distances.kthvalue(len(distances) // 20 + 1).values)
        lower_distance = max(fifth_percentile, _AGG_MIN_LOWER_DISTANCE)
    upper_distance = max(float(distances.max()), _AGG_MIN_UPPER_DISTANCE)
    return torch.logspace(math.log10(lower_distance / 2), math.log10(2 * upper_distance), _BANDWIDTH_COUNT).tolist()


def run_mmd_agg(x: Tensor, y: Tensor, permutations: int) -> bool:
    """MMDAgg (Schrab et al., arXiv 2110.15073), with the wild bootstrap that it uses for samples of equal size.

    One set of draws gives each kernel's quantiles, and a second set corrects their level.
    """
    n = len(x)
    pooled = torch.cat([x, y])
    draw_count = max(permutations, _AGG_MIN_DRAWS)
    signs = torch.randint(2, (n, 1 + 2 * draw_count)) * 2.0 - 1
    signs[:, 0] = 1
    statistics = []
    for p in _NORM_ORDERS:
        distances = torch.cdist(pooled, pooled, p=p)
        distance_powers = distances**p
        for bandwidth in _select_agg_bandwidths(distances[:n, n:]):
            gram = _exponentiate_off_diagonal(distance_powers * (-1 / bandwidth**p))
            paired_gram = gram[:n, :n] + gram[n:, n:] - gram[:n, n:] - gram[n:, :n]
            statistics.append(_compute_quadratic_forms(paired_gram.fill_diagonal_(0), signs))

    quantile_draws, correction_draws = torch.stack(statistics).split([1 + draw_count, draw_count], dim=1)
    tested_statistics = torch.cat([quantile_draws[:, :1], correction_draws], dim=1)
    ranks = torch.searchsorted(quantile_draws.sort(1).values, tested_statistics)
    # The highest rank over the kernels corresponds to the smallest p-value.
    max_ranks = ranks.amax(0)
    corrected_p_value = float((max_ranks[1:] >= max_ranks[0]).double().mean())
    return corrected_p_value <= SIGNIFICANCE_LEVEL


def _evaluate_empirical_cdf(rows: Tensor, points: Tensor) -> Tensor:
    sorted_columns = rows.T.contiguous().sort().values
    return torch.searchsorted(sorted_columns, points, right=True) / len(rows)


def run_columnwise_ks_test(x: Tensor, y: Tensor, permutations: int) -> bool:
    """The Kolmogorov-Smirnov test of each column, by its asymptotic tail and the Bonferroni correction."""
    points = torch.cat([x, y]).T.contiguous()
    statistic = (_evaluate_empirical_cdf(x, points) - _evaluate_empirical_cdf(y, points)).abs().max()
    effective_size = len(x) * len(y) / (len(x) + len(y))
    p_value = 2 * (-2 * effective_size * statistic**2).exp()
    return bool(p_value * x.shape[1] <= SIGNIFICANCE_LEVEL)
