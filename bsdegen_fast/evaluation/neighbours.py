"""Metrics based on nearest neighbors. Distances are computed in blocks, so the full matrix is never stored."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import Backend
from ..euler.matmul import select_matmul
from .rows import PointTransform

# Heuristic limits on one block of queries or keys.
_MAX_BLOCK_ELEMENTS = 2**22
_MIN_BLOCK_ROWS = 64
_MAX_BLOCK_ROWS = 2048

_MANIFOLD_NEIGHBOR_COUNT = 3  # k in Kynkäänniemi et al., 2019
_COPY_NEIGHBOR_COUNT = 10  # heuristic: the nearest training row is compared with the next nine
_MAX_COPY_RATIO = 1 / 3  # heuristic
_MIN_MEAN_DISTANCE = 1e-20  # avoids 0 / 0 among duplicate rows


def _iterate_distance_blocks(
    queries: Tensor, keys: Tensor, to_points: PointTransform, backend: Backend
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields a slice of `queries`, a slice of `keys`, and their squared distances."""
    block_rows = _MAX_BLOCK_ELEMENTS // queries[0].numel()
    block_rows = min(max(block_rows, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
    center = to_points(keys[:block_rows]).mean(0)  # centering reduces the cancellation in ‖x‖² + ‖y‖² − 2 x·y
    matmul = select_matmul(backend, center)
    for key_start in range(0, len(keys), block_rows):
        key_slice = slice(key_start, key_start + block_rows)
        y = to_points(keys[key_slice]) - center
        y_squared_norms = y.square().sum(1)
        for query_start in range(0, len(queries), block_rows):
            query_slice = slice(query_start, query_start + block_rows)
            x = to_points(queries[query_slice]) - center
            squared_distances = matmul(-2 * x, y.T)
            squared_distances += y_squared_norms
            squared_distances += x.square().sum(1, keepdim=True)
            yield query_slice, key_slice, squared_distances


def find_nearest(
    queries: Tensor, keys: Tensor, k: int, to_points: PointTransform = Tensor.float, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Returns the ascending distances to each query's k nearest keys, and their indices. Both are (queries, k)."""
    k = min(k, len(keys))
    squared_distances = to_points(queries[:1]).new_full((len(queries), k), torch.inf)
    indices = torch.zeros_like(squared_distances, dtype=torch.long)
    for query_slice, key_slice, block in _iterate_distance_blocks(queries, keys, to_points, backend):
        block_nearest = block.topk(min(k, block.shape[1]), largest=False)
        candidate_distances = torch.cat([squared_distances[query_slice], block_nearest.values], 1)
        candidate_indices = torch.cat([indices[query_slice], block_nearest.indices + key_slice.start], 1)
        nearest = candidate_distances.topk(k, largest=False)
        squared_distances[query_slice] = nearest.values
        indices[query_slice] = candidate_indices.gather(1, nearest.indices)
    return squared_distances.clamp(min=0).sqrt(), indices


class FeatureManifold:
    """The region that a set of features covers: a ball around each point, out to its third nearest neighbor."""

    def __init__(self, centers: Tensor, backend: Backend = "auto") -> None:
        self.centers = centers
        self.backend = backend
        # Each point's nearest match is itself.
        distances, _ = find_nearest(centers, centers, _MANIFOLD_NEIGHBOR_COUNT + 1, backend=backend)
        self.squared_radii = distances[:, -1].square()


def compute_precision_recall(samples: FeatureManifold, real: FeatureManifold) -> tuple[float, float]:
    """The fractions of samples in the real manifold, and of real points in the samples' (Kynkäänniemi et al., 2019)."""
    is_realistic = torch.zeros_like(samples.squared_radii, dtype=torch.bool)
    is_covered = torch.zeros_like(real.squared_radii, dtype=torch.bool)
    blocks = _iterate_distance_blocks(samples.centers, real.centers, Tensor.float, real.backend)
    for sample_slice, real_slice, squared_distances in blocks:
        is_realistic[sample_slice] |= (squared_distances - real.squared_radii[real_slice]).amin(1) <= 0
        is_covered[real_slice] |= (squared_distances - samples.squared_radii[sample_slice, None]).amin(0) <= 0
    precision = float(is_realistic.float().mean())
    recall = float(is_covered.float().mean())
    return precision, recall


class NearestTrainingRows(NamedTuple):
    """The nearest training row of each query. Each tensor is (queries,)."""

    distances: Tensor
    indices: Tensor
    distance_ratios: Tensor  # the distance, divided by the mean distance to the next nearest rows

    @property
    def copy_fraction(self) -> float:
        """The fraction of queries that are three times nearer to one training row than to the next ones."""
        return float((self.distance_ratios < _MAX_COPY_RATIO).float().mean())


def find_nearest_training_rows(
    queries: Tensor,
    training_rows: Tensor,
    to_points: PointTransform,
    exclude_self: bool = False,
    backend: Backend = "auto",
) -> NearestTrainingRows:
    """Set `exclude_self` if the queries are among `training_rows`, to skip each query's match with itself."""
    skipped_count = 1 if exclude_self else 0
    distances, indices = find_nearest(queries, training_rows, _COPY_NEIGHBOR_COUNT + skipped_count, to_points, backend)
    nearest_distances = distances[:, skipped_count]
    next_distances = distances[:, skipped_count + 1 :]
    distance_ratios = nearest_distances / next_distances.mean(1).clamp(min=_MIN_MEAN_DISTANCE)
    return NearestTrainingRows(nearest_distances, indices[:, skipped_count], distance_ratios)
