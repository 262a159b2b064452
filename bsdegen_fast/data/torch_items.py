"""Reads the items of a map-style torch `Dataset` as NumPy arrays, without interpreting their values."""

import random
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data as torch_data

from .arrays import convert_to_numpy
from .errors import DataError, wrap_read_errors
from .high_bit_depth import is_high_depth_gray
from .image_files import convert_mode, resize_image
from .settings import DataSettings

_NUMPY_SEED_RANGE = 2**32


def count_items(dataset: object) -> int:
    """Returns the length of `dataset`. Raises DataError unless it is a map-style data set with items."""
    if isinstance(dataset, torch_data.DataLoader):
        raise DataError("data is a DataLoader, and training draws its own batches: pass its .dataset")
    if isinstance(dataset, torch_data.IterableDataset) or not isinstance(dataset, Sized):
        raise DataError(
            "data is an IterableDataset or has no __len__, and exact resuming reads rows by index: "
            "pass a Dataset with __len__ and __getitem__"
        )
    if not len(dataset):
        raise DataError("data is an empty Dataset")
    return len(dataset)


@contextmanager
def fork_global_rngs(seed: int) -> Iterator[None]:
    """Seeds the generators that a random transform in `__getitem__` may use, and restores them afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % _NUMPY_SEED_RANGE)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def read_item(dataset: torch_data.Dataset, index: int) -> tuple[Any, Any]:
    """Returns the item's values and its label, which is None if it has none."""
    with wrap_read_errors(f"data[{index}]"):
        item = dataset[index]
    if not isinstance(item, tuple | list) or not item:
        return item, None
    label = item[1] if len(item) > 1 else None
    return item[0], label


def read_labels(dataset: torch_data.Dataset) -> np.ndarray:
    """Reads every item for its label."""
    labels: list[np.ndarray] = []
    for index in range(count_items(dataset)):
        _, label = read_item(dataset, index)
        if label is None:
            raise DataError(f"data[{index}] has no label: return (values, label) from __getitem__, or pass labels")
        labels.append(np.array(convert_to_numpy(label) if torch.is_tensor(label) else label))
        if labels[-1].shape != labels[0].shape:
            raise DataError(f"data[{index}] has a label of shape {labels[-1].shape}, and data[0] of {labels[0].shape}")
    return np.stack(labels)


def convert_item(values: object, index: int, settings: DataSettings) -> np.ndarray:
    """Returns a finite array of real numbers. A PIL image becomes (C, H, W)."""
    if isinstance(values, Image.Image):
        with wrap_read_errors(f"data[{index}]"):  # Pillow decodes at the first use
            values = _convert_pil_image(values, settings)
    if not isinstance(values, torch.Tensor | np.ndarray | np.generic):
        raise DataError(
            f"data[{index}] must be a tensor, an array or a PIL image, alone or in a tuple with its label, "
            f"not {type(values).__name__}"
        )
    array = np.array(convert_to_numpy(values))  # a copy, since a data set may reuse its buffer
    if array.dtype.kind not in "biuf":
        raise DataError(f"data[{index}] holds values of type {array.dtype}, not real numbers")
    if not np.isfinite(array).all():
        raise DataError(f"data[{index}] holds NaN or an infinity")
    return array


def require_same_format(arrays: Sequence[np.ndarray], indices: Sequence[int], expected: np.ndarray) -> None:
    """Raises DataError for an item that is ragged, or whose dtype implies other units than that of `expected`."""
    for index, array in zip(indices, arrays, strict=True):
        if array.shape != expected.shape:
            raise DataError(
                f"data[{index}] has the shape {array.shape}, and other items have {expected.shape}: "
                "give all items one shape, or for PIL images set image_size and color in settings.data"
            )
        are_floats = array.dtype.kind == expected.dtype.kind == "f"
        if array.dtype != expected.dtype and not are_floats:
            raise DataError(f"data[{index}] has the dtype {array.dtype}, and other items have {expected.dtype}")


def _convert_pil_image(image: Image.Image, settings: DataSettings) -> np.ndarray:
    if is_high_depth_gray(image):  # these follow the rules for arrays
        return np.asarray(image)[None]
    image = convert_mode(image, settings)
    if settings.height_width is not None:
        image = resize_image(image, settings.height_width)
    if settings.color == "rgb":
        image = image.convert("RGB")
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
