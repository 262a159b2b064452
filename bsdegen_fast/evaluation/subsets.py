"""Selects the real rows that samples are compared with.

The *reference* is the set of rows that everything is compared with. The *baseline* is a set of training rows of the
samples' size, whose scores are the real-data baseline.
"""

from typing import NamedTuple

from torch import Tensor

from ..data import Dataset
from ..tabular.schema import Schema
from .rows import build_fixed_permutation

MIN_ROW_COUNT = 8  # heuristic
_MAX_SAMPLE_COUNT = 100_000  # heuristic: the time of the neighbor search is quadratic in the count
_REFERENCE_ROW_COUNT = 10_000  # the size of the test split of MNIST and CIFAR-10


class Subset(NamedTuple):
    dataset: Dataset
    indices: Tensor
    values: Tensor

    def list_classes(self) -> list[str] | None:
        """Returns each row's class name, since two datasets may number their classes differently."""
        if self.dataset.labels is None:
            return None
        return [get_class_name(self.dataset, label) for label in self.dataset.labels[self.indices].tolist()]


def get_class_name(dataset: Dataset, label: int) -> str:
    return dataset.class_names[label] if dataset.class_names else str(label)


def require_sample_count(count: int) -> None:
    if not MIN_ROW_COUNT <= count <= _MAX_SAMPLE_COUNT:
        raise ValueError(f"count must be from {MIN_ROW_COUNT} to {_MAX_SAMPLE_COUNT:,}, not {count:,}")


def has_columns(dataset: Dataset, schema: Schema) -> bool:
    """Returns whether `dataset` has the column names and the category codes of `schema`."""
    actual = [(column.name, column.levels) for column in dataset.schema]
    return actual == [(column.name, column.levels) for column in schema]


def select_subsets(train: Dataset, test: Dataset | None, count: int) -> tuple[Subset, Subset]:
    """Returns the reference and the baseline, which have no row in common."""
    max_reference_rows = max(count, _REFERENCE_ROW_COUNT)
    baseline_indices = build_fixed_permutation(len(train.values))
    if test is None:
        baseline_indices, reference_indices = baseline_indices.tensor_split(2)
        reference = _take_rows(train, reference_indices[:max_reference_rows])
    else:
        reference_indices = build_fixed_permutation(len(test.values))[:max_reference_rows]
        reference = _take_rows(test, reference_indices.sort().values)

    row_count = min(len(baseline_indices), len(reference.values))
    if row_count < MIN_ROW_COUNT:
        raise ValueError(
            f"too little data to evaluate: the training and the reference set need {MIN_ROW_COUNT} rows each, "
            f"and one has {row_count}"
        )
    return reference, _take_rows(train, baseline_indices[:count])


def _take_rows(dataset: Dataset, indices: Tensor) -> Subset:
    return Subset(dataset, indices, dataset.values[indices])
