"""MMDs between generated images and the data, in statistics of a frozen network's feature maps.

Each statistic is one problem of a batched `MMDLoss`. A *summary* has a row for each image, and *tokens* have a row for
each of a few random positions of each image.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..image.resampling import pool_to_grid
from ..mmd import MMDLoss
from .feature_extractor import FeatureExtractor, extract_maps

# These were chosen from runs of 200 steps with ResNet-18, on CIFAR-10 and FashionMNIST.
_SUMMARY_SIZE = 256  # principal components
_TOKEN_SIZE = 128
_TOKENS_PER_IMAGE = 4
_MAP_GRID_SIDE = 2
_PIXEL_GRID_SIDE = 8
_BANDWIDTHS = (0.5, 1.4)  # of the RBF kernel, for rows whose RMS norm is 1
_LANDMARK_COUNT = 512
_WHITENING_POWER = 0.25  # a component is divided by this power of its variance. 0.5 would whiten it
_VARIANCE_FLOOR = 0.05  # is added to that variance, as a fraction of the mean variance
_STD_FLOOR = 0.1  # is added to each value's standard deviation, as a fraction of their mean
_HAAR_WEIGHT = 0.1  # the pixels' gradient is far larger for this statistic than for the others

_HAAR_SIDE = 4  # a period that the decoder's two upsamplings can repeat
_VARIANCE_EPSILON = 1e-6
_MAX_FITTED_ROWS = 4096  # for the principal components
_REFERENCE_BATCH_PIXELS = 2**16


class Statistics(NamedTuple):
    """Each tensor is (rows, values)."""

    summaries: list[Tensor]  # the last is that of the Haar coefficients
    tokens: list[Tensor]


def _compute_moments(tokens: Tensor) -> Tensor:
    """Returns the mean and the standard deviation of each channel of (batch, positions, channels)."""
    mean = tokens.mean(1)
    variance = (tokens - mean[:, None]).square().mean(1)
    return torch.cat([mean, (variance + _VARIANCE_EPSILON).sqrt()], dim=1)


def _compute_haar_coefficients(images: Tensor) -> Tensor:
    """Returns (batch, blocks, 16·C). Their means reveal the periodic patterns that a strided network overlooks."""
    height, width = images.shape[2:]
    padded = nn.functional.pad(images, (0, -width % _HAAR_SIDE, 0, -height % _HAAR_SIDE))
    blocks = nn.functional.pixel_unshuffle(padded, _HAAR_SIDE).unflatten(1, (-1, _HAAR_SIDE**2)).flatten(3)
    pair_basis = images.new_tensor([[1, 1], [1, -1]])
    row_basis = torch.kron(pair_basis, pair_basis)
    basis = torch.kron(row_basis, row_basis) / _HAAR_SIDE
    return (basis @ blocks).flatten(1, 2).mT


def _sample_tokens(tokens: Tensor) -> Tensor:
    """Draws distinct positions of each image of (batch, positions, channels)."""
    order = torch.rand(tokens.shape[:2], device=tokens.device).argsort(1)
    indices = order[:, :_TOKENS_PER_IMAGE, None].expand(-1, -1, tokens.shape[2])
    return tokens.gather(1, indices).flatten(0, 1)


def compute_statistics(extractor: FeatureExtractor, images: Tensor) -> Statistics:
    maps = extract_maps(extractor, images)
    map_tokens = [feature_map.flatten(2).mT for feature_map in maps]
    summaries = [_compute_moments(tokens) for tokens in map_tokens]
    summaries += [pool_to_grid(feature_map, _MAP_GRID_SIDE).flatten(1) for feature_map in maps[1:-1]]
    summaries.append(pool_to_grid(images, _PIXEL_GRID_SIDE).flatten(1))
    summaries.append(_compute_moments(_compute_haar_coefficients(images)))
    sampled_tokens = [_sample_tokens(tokens) for tokens in map_tokens if tokens.shape[1] >= _TOKENS_PER_IMAGE]
    return Statistics(summaries, sampled_tokens)


class _Projection:
    """Maps a statistic to `size` partly whitened principal components, whose RMS norm over `rows` is 1."""

    def __init__(self, rows: Tensor, size: int) -> None:
        rows = rows[:_MAX_FITTED_ROWS]
        std, self._mean = torch.std_mean(rows, dim=0, correction=0)
        scale = (std + _STD_FLOOR * std.mean()).clamp(min=_VARIANCE_EPSILON)
        standardized = (rows - self._mean) / scale
        _, singular_values, directions = torch.svd_lowrank(standardized, min(size, *rows.shape))
        variances = singular_values.square() / len(rows)
        floor = _VARIANCE_FLOOR * standardized.square().mean() + _VARIANCE_EPSILON
        weights = (variances + floor) ** -_WHITENING_POWER
        rms_norm = (variances * weights.square()).sum().sqrt()
        # A statistic that is constant in the data gets the matrix 0, and so is ignored.
        matrix = torch.where(rms_norm > 0, directions * weights / (scale[:, None] * rms_norm), 0)
        self._matrix = nn.functional.pad(matrix, (0, size - len(weights)))

    def project_rows(self, rows: Tensor) -> Tensor:
        return (rows - self._mean) @ self._matrix


class _ProblemBatch:
    """The MMDs of statistics that have equally many rows. Each row may be followed by features of its condition."""

    def __init__(self, references: list[Tensor], conditions: Tensor | None, size: int, backend: Backend) -> None:
        self._projections = [_Projection(rows, size) for rows in references]
        self._loss = MMDLoss(
            "rbf",
            bandwidths=_BANDWIDTHS,
            unbiased=True,
            reference=self._stack_problems(references, conditions),
            landmark_count=_LANDMARK_COUNT,
            batched=True,
            backend=backend,
        )

    def _stack_problems(self, statistics: list[Tensor], conditions: Tensor | None) -> Tensor:
        pairs = zip(self._projections, statistics, strict=True)
        problems = torch.stack([projection.project_rows(rows) for projection, rows in pairs])
        if conditions is None:
            return problems
        return torch.cat([problems, conditions.expand(len(problems), -1, -1)], dim=2)

    def compute_mmds(self, statistics: list[Tensor], conditions: Tensor | None) -> Tensor:
        """Returns each MMD². Its gradient in the projected rows is scaled to the RMS norm 1 / rows.

        The MMDs differ by orders of magnitude, and fall at different rates. This gives each the same influence.
        """
        problems = self._stack_problems(statistics, conditions)
        leaf = problems.detach().requires_grad_()
        mmds = self._loss(leaf)
        (gradient,) = torch.autograd.grad(mmds.sum(), leaf)
        row_count = problems.shape[1]
        directions = nn.functional.normalize(gradient.flatten(1), dim=1) / row_count**0.5
        surrogates = (problems.flatten(1) * directions).sum(1)
        return mmds.detach() + (surrogates - surrogates.detach())


class FeatureMMD:
    """Summarises the statistics of reference images once, and then compares batches with them.

    Args:
        extractor: the frozen network.
        images: (count, C, H, W) in [0, 1], in random order.
        conditions: (count, k), for a conditional model. The summaries' MMDs then compare joint distributions.
    """

    @torch.no_grad()
    def __init__(
        self, extractor: FeatureExtractor, images: Tensor, conditions: Tensor | None, backend: Backend
    ) -> None:
        self._extractor = extractor
        batch_size = max(_REFERENCE_BATCH_PIXELS // images[0, 0].numel(), 1)
        batches = [compute_statistics(extractor, batch) for batch in images.split(batch_size)]
        summaries = [torch.cat(parts) for parts in zip(*(batch.summaries for batch in batches), strict=True)]
        tokens = [torch.cat(parts) for parts in zip(*(batch.tokens for batch in batches), strict=True)]
        self._summary_problems = _ProblemBatch(summaries, conditions, _SUMMARY_SIZE, backend)
        self._token_problems = _ProblemBatch(tokens, None, _TOKEN_SIZE, backend) if tokens else None

    def compute_loss(self, images: Tensor, conditions: Tensor | None) -> Tensor:
        """Returns the weighted sum of the MMDs."""
        statistics = compute_statistics(self._extractor, images)
        mmds = self._summary_problems.compute_mmds(statistics.summaries, conditions)
        loss = mmds[:-1].sum() + _HAAR_WEIGHT * mmds[-1]
        if self._token_problems is not None:
            loss = loss + self._token_problems.compute_mmds(statistics.tokens, None).sum()
        return loss
