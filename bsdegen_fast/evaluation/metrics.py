"""Scores sets of samples against real rows. A model's samples and any others go through this same code."""

import torch
from torch import Tensor

from ..backends import Backend
from ..data import Dataset
from .classifier import Classifier
from .columns import add_column_metrics, add_relation_metrics
from .distances import compute_frechet_distance
from .neighbours import FeatureManifold, NearestTrainingRows, compute_precision_recall, find_nearest_training_rows
from .pretrained_metrics import PretrainedMetrics
from .random_features import QuickFeatures
from .report import REAL_COLUMN, SAMPLES_COLUMN, Report
from .rows import PointTransform, build_standardizer, scale_pixels
from .subsets import get_class_name

_CLOSEST_PAIR_COUNT = 16  # heuristic
_UNKNOWN_LABEL = -1


class Scorer:
    """Adds metrics to `report`. Each `sample_sets` maps a column of the report to rows in the data's storage format.

    Args:
        report: receives the figures and the notes.
        reference: the rows that everything is compared with.
        data: the training data, or without any the data set of `reference`. It determines the units and the relations.
        is_image: whether the rows are pixels.
        device, backend: where the metrics run.
    """

    def __init__(
        self, report: Report, reference: Tensor, data: Dataset, is_image: bool, device: torch.device, backend: Backend
    ) -> None:
        self._report = report
        self._reference = reference
        self._data = data
        self._is_image = is_image
        self._device = device
        self._backend = backend
        self._to_points: PointTransform = self._convert_pixels
        if not is_image:
            self._to_points = build_standardizer(data.values.to(device), data.schema)

    def add_distances(
        self, sample_sets: dict[str, Tensor], baseline: Tensor | None, pretrained_metrics: PretrainedMetrics
    ) -> None:
        """Adds the metrics that compare a set's distribution with that of the reference."""
        scored_sets = sample_sets if baseline is None else sample_sets | {REAL_COLUMN: baseline}
        pretrained_metrics.add_metrics(scored_sets, self._reference)
        self._add_quick_metrics(scored_sets)
        if self._is_image:
            return
        schema = self._data.schema
        add_column_metrics(self._report, scored_sets, self._reference, schema)
        # The baseline's rows satisfy the relations by construction, so the reference takes its column.
        checked_sets = sample_sets if baseline is None else sample_sets | {REAL_COLUMN: self._reference}
        add_relation_metrics(self._report, checked_sets, self._data.values, schema)

    def add_class_agreement(self, labelled_sets: dict[str, tuple[Tensor, list[str]]]) -> None:
        """Each set is its rows and their expected class names."""
        train = self._data
        if train.labels is None:
            return
        classifier = Classifier(train.values, train.labels, self._to_points, self._backend)
        labels_by_name = {get_class_name(train, label): label for label in train.labels.unique().tolist()}
        for column, (values, classes) in labelled_sets.items():
            expected_labels = torch.tensor([labels_by_name.get(name, _UNKNOWN_LABEL) for name in classes])
            self._report.add("class agreement", column, classifier.compute_accuracy(values, expected_labels))

    def add_copy_metrics(self, samples: Tensor, is_reference_held_out: bool) -> Tensor:
        """Returns the samples most like copies, then the training row nearest to each: (2, pairs, *shape)."""
        neighbors = self._add_neighbor_metrics(SAMPLES_COLUMN, samples, exclude_self=False)
        # Here the real-data baseline is the reference, whose rows are near training rows only by chance.
        self._add_neighbor_metrics(REAL_COLUMN, self._reference, exclude_self=not is_reference_held_out)
        sample_indices = neighbors.distance_ratios.argsort()[:_CLOSEST_PAIR_COUNT].cpu()
        training_indices = neighbors.indices.cpu()[sample_indices]
        closest_sets = [samples[sample_indices], self._data.values[training_indices]]
        if self._is_image:
            closest_sets = [scale_pixels(images) for images in closest_sets]
        return torch.stack(closest_sets)

    def _convert_pixels(self, images: Tensor) -> Tensor:
        return scale_pixels(images.to(self._device)).flatten(1)

    def _add_quick_metrics(self, row_sets: dict[str, Tensor]) -> None:
        report = self._report
        extractor = QuickFeatures(self._reference.to(self._device), is_field=not self._is_image)
        reference_manifold = FeatureManifold(extractor.reference_features, self._backend)
        for column, values in row_sets.items():
            features = extractor(values)
            report.add("quick distance", column, compute_frechet_distance(features, extractor.reference_features))
            precision, recall = compute_precision_recall(FeatureManifold(features, self._backend), reference_manifold)
            report.add("quick precision", column, precision)
            report.add("quick recall", column, recall)

    def _add_neighbor_metrics(self, column: str, rows: Tensor, exclude_self: bool) -> NearestTrainingRows:
        neighbors = find_nearest_training_rows(rows, self._data.values, self._to_points, exclude_self, self._backend)
        self._report.add("nearest training row", column, float(neighbors.distances.median()))
        self._report.add("copies, %", column, 100 * neighbors.copy_fraction)
        return neighbors
