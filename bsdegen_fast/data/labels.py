"""Converts arrays of integers, strings or one-hot rows to class labels."""

import numpy as np

from .dataset import DatasetContents
from .errors import DataError

_MAX_LABEL = 100_000  # larger labels are renumbered, since an embedding has a row for each label up to the largest


def attach_labels(contents: DatasetContents, array: np.ndarray, source: object) -> DatasetContents:
    """Adds the labels in `array`. If it holds other targets, adds a note instead."""
    if array.shape[:1] != contents.values.shape[:1]:
        raise DataError(f"{source}: labels of shape {array.shape} do not match data of shape {contents.values.shape}")
    if not array.size:
        return contents

    labels = _extract_labels(array.reshape(len(array), -1))
    if labels is None:
        return note_invalid_labels(contents, source)
    if labels.dtype.kind == "i" and labels.min() >= 0 and labels.max() <= _MAX_LABEL:
        return contents._replace(labels=labels)
    class_names, indices = np.unique(labels, return_inverse=True)
    return contents._replace(labels=indices, class_names=tuple(map(str, class_names)))


def renumber_labels(contents: DatasetContents, train_class_names: tuple[str, ...] | None) -> DatasetContents:
    """Gives a test split's classes the labels that they have in the training split. New classes come last."""
    if contents.labels is None or contents.class_names is None or train_class_names is None:
        return contents
    class_names = tuple(dict.fromkeys([*train_class_names, *contents.class_names]))
    labels_by_name = {name: label for label, name in enumerate(class_names)}
    new_labels = np.array([labels_by_name[name] for name in contents.class_names])
    return contents._replace(labels=new_labels[contents.labels], class_names=class_names)


def note_invalid_labels(contents: DatasetContents, source: object) -> DatasetContents:
    return contents._replace(notes=(f"no labels, as {source} is not one whole number or string per item",))


def _extract_labels(rows: np.ndarray) -> np.ndarray | None:
    """Returns one integer or string for each row, or None if the rows are not labels."""
    is_single_column = rows.shape[1] == 1
    if is_single_column and rows.dtype.kind == "U":
        return rows[:, 0]
    if is_single_column and rows.dtype.kind == "S":
        return np.strings.decode(rows[:, 0], "utf-8", "replace")
    if not _is_integer_valued(rows):
        return None
    if is_single_column:
        return rows[:, 0].astype(np.int64)
    is_one_hot = rows.min() == 0 and (rows.sum(axis=1) == 1).all()
    return rows.argmax(axis=1) if is_one_hot else None


def _is_integer_valued(array: np.ndarray) -> bool:
    if array.dtype.kind == "f":
        return bool((np.isfinite(array) & (array == array.round())).all())
    return array.dtype.kind in "biu"
