"""The two metrics that training logs, both on the quick features: the quick distance and the quick MMD."""

import math
import time

import torch
from torch import Tensor

from ..mmd import fused_mmd
from ..model import BSDEGen
from .distances import compute_frechet_distance
from .random_features import QuickFeatures
from .rows import build_fixed_permutation

# Heuristic sizes for the quick distance.
_MIN_SAMPLE_COUNT = 64
_MAX_SAMPLE_COUNT = 4096
_MAX_SAMPLE_ELEMENTS = 2**26
_REFERENCE_ROWS_PER_SAMPLE = 2
_MIN_CALIBRATION_SECONDS = 0.05  # a smaller time budget does not cover a timing run

# Heuristic sizes for the quick MMD.
_MMD_SAMPLE_COUNT = 128
_MMD_REFERENCE_COUNT = 1024
_MMD_MAX_CLASSES = 16
_MMD_MIN_CLASS_ROWS = 16


class QuickDistance:
    """The Fréchet distance between a model's samples and its training data, with as many samples as fit in `seconds`.

    It never reaches 0. `baseline` is the distance for `count` real rows, and decreases as `count` increases.
    """

    def __init__(self, model: BSDEGen, values: Tensor, seconds: float) -> None:
        self._model = model
        order = build_fixed_permutation(len(values))
        self.count = _select_sample_count(model, values, order, seconds)
        baseline_indices = order[: self.count]
        reference_indices = order[self.count : (1 + _REFERENCE_ROWS_PER_SAMPLE) * self.count]
        self._extractor = _build_extractor(model, values[reference_indices])
        baseline_features = self._extractor(values[baseline_indices])
        self.baseline = compute_frechet_distance(baseline_features, self._extractor.reference_features)

    def measure(self) -> float:
        features = _extract_sample_features(self._model, self._extractor, self.count)
        return compute_frechet_distance(features, self._extractor.reference_features)


def _build_extractor(model: BSDEGen, reference: Tensor) -> QuickFeatures:
    return QuickFeatures(reference, is_field=not model.config.is_image)


def _extract_sample_features(model: BSDEGen, extractor: QuickFeatures, sample_count: int) -> Tensor:
    return torch.cat([extractor(chunk) for chunk in model.export_chunks(sample_count)])


def _select_sample_count(model: BSDEGen, values: Tensor, order: Tensor, seconds: float) -> int:
    """Times the smallest sample count, and returns the largest power of two that fits `seconds` and the limits."""
    min_count = min(_MIN_SAMPLE_COUNT, len(values) // 2)
    if seconds <= _MIN_CALIBRATION_SECONDS:
        return min_count

    extractor = _build_extractor(model, values[order[:2]])
    start_time = time.perf_counter()
    _extract_sample_features(model, extractor, min_count).cpu()  # the copy waits for the device
    elapsed_seconds = time.perf_counter() - start_time

    affordable_count = max(min_count * seconds / elapsed_seconds, 1)
    rounded_count = 2 ** int(math.log2(affordable_count))
    max_count = min(_MAX_SAMPLE_COUNT, len(values) // 2, _MAX_SAMPLE_ELEMENTS // values[0].numel())
    return max(min(rounded_count, max_count), min_count)


class QuickMMD:
    """The unbiased energy MMD² between a model's samples and its training data, over the RMS distance of real rows.

    The sample count does not bias it, so it shows progress even if few samples leave the quick distance near its
    real-data baseline. With `labels`, each of the largest classes is measured separately.
    """

    def __init__(self, model: BSDEGen, values: Tensor, labels: Tensor | None = None) -> None:
        self._model = model
        groups = _group_indices_by_class(build_fixed_permutation(len(values)), labels, model.config.class_names)
        self._sample_count = max(_MMD_SAMPLE_COUNT // len(groups), _MMD_MIN_CLASS_ROWS)

        rows_per_group = _MMD_REFERENCE_COUNT // len(groups)
        reference_indices = [indices[:rows_per_group] for indices in groups.values()]
        self._extractor = _build_extractor(model, values[torch.cat(reference_indices)])
        reference_features = self._extractor.reference_features
        group_sizes = [len(indices) for indices in reference_indices]
        self._features_by_class = dict(zip(groups, reference_features.split(group_sizes), strict=True))

        rms_distance = float(2 * reference_features.var(0).sum()) ** 0.5
        self._scale = max(rms_distance, 1.0)  # the distance is 0 for constant data

    def measure(self) -> list[float]:
        """Returns one value for each class, or one for all the data."""
        values = []
        for seed, (class_name, reference) in enumerate(self._features_by_class.items()):
            chunks = self._model.export_chunks(self._sample_count, seed, class_name)
            samples = torch.cat([self._extractor(chunk) for chunk in chunks])
            mmd = fused_mmd(samples, reference, "energy", unbiased=True, backend="torch")
            values.append(float(mmd) / self._scale)
        return values


def _group_indices_by_class(
    indices: Tensor, labels: Tensor | None, class_names: tuple[str, ...]
) -> dict[str | None, Tensor]:
    """Returns the `indices` of each of the largest classes, or all of them under None if no class is large enough."""
    if labels is None:
        return {None: indices}
    row_labels = labels.cpu()[indices]
    row_counts = row_labels.bincount()
    largest_labels = row_counts.argsort(descending=True, stable=True)[:_MMD_MAX_CLASSES]
    groups: dict[str | None, Tensor] = {}
    for label in largest_labels.tolist():
        if row_counts[label] >= _MMD_MIN_CLASS_ROWS:
            groups[class_names[label]] = indices[row_labels == label]
    return groups or {None: indices}
