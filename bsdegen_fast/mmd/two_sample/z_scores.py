"""The single tests that the adaptive test combines, as approximately normal scores under every permutation."""

import math

import torch
from torch import Tensor

_COSINE_COUNT = 4  # basis functions of a column's ranks
_PERMUTATIONS_PER_CHUNK = 1024
_MIN_HALF_SKEWNESS = 0.05  # Wilson and Hilferty's transform divides by it
_MIN_STD = 1e-6
_MIN_Z_SCORE = -4  # which a constant column gets
_ROUNDING_ULPS = 16
_POISSON_POWER = 2 / 3  # makes a Poisson count nearly normal
_MIN_EXCESS = 1e-6  # of a count over its mean, relative to that mean. At this value the power has no effect


class BinStatistics:
    """Each method returns z-scores, (tests, 1 + permutations), of a statistic of the labels of S bins."""

    def __init__(self, labels: Tensor) -> None:
        bin_count = labels.shape[1]
        x_bin_count = int(labels[0].sum())
        y_bin_count = bin_count - x_bin_count
        self._bin_count = bin_count
        # Scaled so that the product of a centered unit vector with the labels has the variance 1.
        variance = x_bin_count * y_bin_count / (bin_count * (bin_count - 1))
        self._labels = (labels.T.float() - x_bin_count / bin_count) / math.sqrt(variance)
        self._label_skewness = (y_bin_count - x_bin_count) / math.sqrt(x_bin_count * y_bin_count)

    def score_mmd(self, sums: Tensor) -> Tensor:
        """Scores sᵀHs, which increases with the unbiased MMD². H is `sums` with zero diagonal and zero row sums."""
        off_diagonal = 1 - torch.eye(self._bin_count, dtype=sums.dtype, device=sums.device)
        sums = sums * off_diagonal
        row_means = sums.sum(2, keepdim=True) / max(self._bin_count - 2, 1)
        grand_mean = row_means.sum(1, keepdim=True) / (self._bin_count - 1)
        centered = (sums - row_means - row_means.mT + grand_mean) * off_diagonal
        matrices = _normalize_centered(centered, sums, dim=(1, 2)) / math.sqrt(2)

        squares = 8 * (matrices @ matrices) + 4 * self._label_skewness**2 * matrices.square()
        skewness = (squares * matrices).sum((1, 2))[:, None]
        label_chunks = self._labels.split(_PERMUTATIONS_PER_CHUNK, dim=1)
        forms = [((matrices @ labels) * labels).sum(1) for labels in label_chunks]
        return _transform_gamma_to_normal(torch.cat(forms, dim=1), skewness)

    def score_density(self, sums: Tensor) -> Tensor:
        """Scores the pooled density at the rows of x minus that at the rows of y, which detects a change of spread."""
        densities = sums.sum(2)
        centered = densities - densities.mean(1, keepdim=True)
        return self._project_labels(_normalize_centered(centered, densities, dim=1))

    def score_ranks(self, ranks: Tensor) -> Tensor:
        """Scores Σ (mean of cos kπu in x − that in y)² / k for each column of the ranks u, (N, d)."""
        orders = torch.arange(1, _COSINE_COUNT + 1, device=ranks.device)[:, None, None]
        cosines = (orders * math.pi * ranks).cos_()
        return self._score_mean_differences(self._sum_by_bin(cosines).mul_(orders**-0.5))

    def score_outliers(self, outlier_scores: Tensor) -> Tensor:
        """Scores the means of the low and the high outlier scores. A few sentinels hardly change the ranks."""
        tails = torch.stack([outlier_scores.clamp_max(0), outlier_scores.clamp_min(0)])
        return self._score_mean_differences(self._sum_by_bin(tails))

    def _sum_by_bin(self, values: Tensor) -> Tensor:
        return values.unflatten(1, (self._bin_count, -1)).sum(2)

    def _score_mean_differences(self, bin_sums: Tensor) -> Tensor:
        """`bin_sums` is (functions, S, d): the sum over each bin of several functions of each column."""
        bin_sums = bin_sums.permute(2, 0, 1)
        vectors = _normalize_centered(bin_sums - bin_sums.mean(2, keepdim=True), bin_sums, dim=(1, 2))
        covariance = vectors @ vectors.mT
        std = (2 * covariance.square().sum((1, 2))).sqrt().clamp_min(_MIN_STD)[:, None]
        skewness = 8 * ((covariance @ covariance) * covariance).sum((1, 2))[:, None] / std**3
        standardized = (self._project_labels(vectors).square_().sum(1) - 1) / std
        return _transform_gamma_to_normal(standardized, skewness).clamp_min_(_MIN_Z_SCORE)

    def _project_labels(self, vectors: Tensor) -> Tensor:
        """Returns `vectors` @ labels, for centered vectors (..., S), with a tail no heavier than a normal variable's.

        With unequal samples, a rare value's count in the smaller one is a Poisson variable. Without the power
        transform, some permutations would get a statistic that hides any true difference.
        """
        projections = vectors @ self._labels
        if self._label_skewness == 0:
            return projections
        variances = vectors.square().sum(-1, keepdim=True)
        third_moments = self._label_skewness * vectors.pow(3).sum(-1, keepdim=True)
        relative_scale = (third_moments / variances.square()).nan_to_num(0, 0, 0)
        excess = (projections * relative_scale).clamp_min_(_MIN_EXCESS)
        return projections * (excess.log1p() * _POISSON_POWER).expm1_() / (_POISSON_POWER * excess)


def _transform_gamma_to_normal(standardized: Tensor, skewness: Tensor) -> Tensor:
    """Wilson and Hilferty's cube root makes a gamma variable of this skewness nearly normal."""
    half_skewness = (skewness / 2).clamp_min(_MIN_HALF_SKEWNESS)
    cube_root = (1 + half_skewness * standardized).clamp_min(0) ** (1 / 3)
    return 3 / half_skewness * (cube_root - 1) + half_skewness / 3


def _normalize_centered(centered: Tensor, original: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Returns `centered` in float32 with unit norm, or 0 if it is no larger than the rounding of `original`."""
    norm = torch.linalg.vector_norm(centered, dim=dim, keepdim=True)
    original_norm = torch.linalg.vector_norm(original, dim=dim, keepdim=True)
    is_rounding = norm <= _ROUNDING_ULPS * torch.finfo(torch.float32).eps * original_norm
    return (centered / norm.masked_fill(is_rounding, torch.inf)).float()
