"""The class embedding of a conditional model, and the validation of labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .config import CLASS_EMBEDDING_SIZE, require

Labels = int | str | Sequence[int | str] | np.ndarray | Tensor

_UNCONDITIONAL_MESSAGE = "this model takes no labels: train one with --conditional"


class ClassEmbedding(nn.Embedding):
    """Maps class indices, (batch,), to the vectors that both networks receive after X."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__(len(names), CLASS_EMBEDDING_SIZE)
        self.names = names
        # The probability of each class in the training data. The name is a key of stored state dicts.
        self.shares = nn.Buffer(torch.full((len(names),), 1 / len(names)))

    def fit_probabilities(self, labels: Tensor) -> None:
        """Sets the class probabilities to the frequencies in `labels`."""
        self.shares.copy_(labels.bincount(minlength=len(self.names)) / len(labels))

    def draw_labels(self, count: int, rng: torch.Generator | None = None) -> Tensor:
        return torch.multinomial(self.shares, count, replacement=True, generator=rng)

    def get_trained_classes(self) -> dict[str, int]:
        """Returns the index of each class that occurs in the training data, by name."""
        indices = self.shares.nonzero()[:, 0].tolist()
        return {self.names[index]: index for index in indices}

    def look_up_indices(self, labels: list[str]) -> Tensor:
        """Returns the class index of each label: a class name, or an index unless any class is named by a number."""
        trained_classes = self.get_trained_classes()
        accepts_indices = not any(name.lstrip("-").isdecimal() for name in trained_classes)
        index_by_label = dict(trained_classes)
        if accepts_indices:
            index_by_label |= {str(index): index for index in trained_classes.values()}

        for label in labels:
            if label not in index_by_label:
                entries = [f"{index} {name}" if accepts_indices else name for name, index in trained_classes.items()]
                listing = ", ".join(entries)
                raise ValueError(f"the model was trained on no class {label!r}; its classes are {listing:.400}")
        indices = [index_by_label[label] for label in labels]
        return torch.tensor(indices, dtype=torch.long, device=self.shares.device)


def resolve_labels(classes: ClassEmbedding | None, labels: Labels | None, count: int) -> Tensor | None:
    """Converts one label for all samples, or one label for each, to class indices of shape (count,)."""
    if labels is None:
        return None
    if classes is None:
        raise ValueError(_UNCONDITIONAL_MESSAGE)
    values: Any = labels
    if isinstance(labels, Tensor | np.ndarray):
        if labels.ndim > 1 or "float" in str(labels.dtype):
            raise ValueError(f"labels must be class names or indices in one dimension, not {describe_labels(labels)}")
        values = labels.tolist()
    if isinstance(values, str) or not isinstance(values, Sequence):
        return classes.look_up_indices([str(values)]).expand(count)
    indices = classes.look_up_indices([str(value) for value in values])
    require(len(indices) == count, f"{count} samples need one label or {count}, not {len(indices)}")
    return indices


def embed_labels(classes: ClassEmbedding | None, labels: Tensor | None, count: int) -> Tensor | None:
    """Returns the embedding of `count` class indices, which are drawn if `labels` is None. Without classes, None."""
    if classes is None:
        if labels is not None:
            raise ValueError(_UNCONDITIONAL_MESSAGE)
        return None
    if labels is None:
        labels = classes.draw_labels(count)
    if not torch.is_tensor(labels) or labels.shape != (count,) or labels.is_floating_point():
        raise ValueError(f"labels must be an integer tensor of shape ({count},), not {describe_labels(labels)}")
    return classes(labels)


def describe_labels(labels: object) -> str:
    """Returns the dtype and shape of an array, or the type of anything else, for an error message."""
    if isinstance(labels, Tensor | np.ndarray):
        dtype_name = str(labels.dtype).removeprefix("torch.")
        return f"{dtype_name} of shape {tuple(labels.shape)}"
    return type(labels).__name__
