"""The rows of a map-style torch `Dataset`, which are read on demand and need not fit in memory."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from .arrays import convert_array
from .dataset import DatasetContents
from .errors import DataError
from .high_bit_depth import is_high_depth_gray
from .labels import attach_labels
from .settings import DataSettings
from .torch_items import convert_item, count_items, fork_global_rngs, read_item, read_labels, require_same_format
from .value_range import MAX_8_BIT, infer_value_range, is_within_range

# Heuristic bounds on the subset. A change to them changes the fingerprints of stored runs.
_MIN_SUBSET_ROWS = 64
_MAX_SUBSET_ROWS = 8192
_MAX_SUBSET_VALUES = 2**25
_SUBSET_SEED = 0


class TorchRowSource:
    """Implements `RowSource`. A seeded subset of the items determines how all of them are converted.

    Args:
        dataset: its items are tensors, arrays or PIL images, alone or in a tuple with a label.
        labels: one for each item, which overrides those of the items.
        settings: how to read the items, as for an array of them.
        needs_labels: without `labels`, reads every item once for its label.

    Attributes:
        subset: the converted subset, with its labels and the class names of all rows.
    """

    def __init__(
        self, dataset: torch_data.Dataset, labels: np.ndarray | None, settings: DataSettings, needs_labels: bool
    ) -> None:
        self._dataset = dataset
        self._row_count = count_items(dataset)
        self._settings = settings
        self._inferred_range: tuple[float, float] | None = None

        with fork_global_rngs(_SUBSET_SEED):
            self._read_first_item()
            self.subset_indices = self._select_subset()
            subset = self._read_subset()
            if labels is None and needs_labels:
                labels = read_labels(dataset)
        self.row_shape = subset.values.shape[1:]

        self.labels: Tensor | None = None
        if labels is not None:
            subset = self._attach_labels(subset, labels)
        self.subset = subset

    def __len__(self) -> int:
        return self._row_count

    def read_rows(self, indices: Tensor, seed: int) -> Tensor:
        """Implements `RowSource.read_rows`."""
        index_list = indices.tolist()
        with fork_global_rngs(seed):
            arrays = self._read_arrays(index_list)
        return torch.from_numpy(self._convert_rows(self._stack_arrays(arrays, index_list), index_list))

    def _read_first_item(self) -> None:
        values, _ = read_item(self._dataset, 0)
        self._has_pil_images = isinstance(values, Image.Image)
        if self._has_pil_images and self._settings.layout in ("auto", "channels-last"):
            self._settings = replace(self._settings, layout="channels-first")
        if self._has_pil_images and not is_high_depth_gray(values):
            self._settings = replace(self._settings, value_range=(0, MAX_8_BIT))
        self._example_array = convert_item(values, 0, self._settings)

    def _select_subset(self) -> Tensor:
        row_count = _MAX_SUBSET_VALUES // max(self._example_array.size, 1)
        row_count = min(max(row_count, _MIN_SUBSET_ROWS), _MAX_SUBSET_ROWS)
        order = np.random.RandomState(_SUBSET_SEED).permutation(self._row_count)
        return torch.from_numpy(np.sort(order[:row_count]))

    def _read_subset(self) -> DatasetContents:
        """Also fixes the choices that depend on the values, so that they are the same for every batch."""
        indices = self.subset_indices.tolist()
        arrays = self._read_arrays(indices)
        if self._has_pil_images:  # as in a directory, all images have three channels if any has
            self._example_array = max([self._example_array, *arrays], key=len)
        array = self._stack_arrays(arrays, indices)
        contents = convert_array(DatasetContents(array), self._settings, "data")
        self._is_image = contents.values.ndim == 4 and not contents.is_field
        if not self._is_image:
            return contents

        if self._settings.value_range is None:
            self._inferred_range = infer_value_range(array.dtype, float(array.min()), float(array.max()), "data")
        self._image_settings = replace(
            self._settings,
            value_range=self._settings.value_range or self._inferred_range,
            color="gray" if contents.values.shape[1] == 1 else "rgb",
        )
        return contents._replace(values=self._convert_rows(array, indices))

    def _attach_labels(self, subset: DatasetContents, labels: np.ndarray) -> DatasetContents:
        if labels.shape[:1] != (self._row_count,):
            raise DataError(f"labels of shape {labels.shape} do not match a Dataset of {self._row_count:,} items")
        labelled = attach_labels(DatasetContents(np.empty((self._row_count, 0))), labels, "labels")
        if labelled.labels is None:
            return subset._replace(notes=(*subset.notes, *labelled.notes))
        self.labels = torch.from_numpy(labelled.labels).long()
        class_names = labelled.class_names or tuple(map(str, range(labelled.labels.max() + 1)))
        return subset._replace(labels=self.labels[self.subset_indices].numpy(), class_names=class_names)

    def _read_arrays(self, indices: list[int]) -> list[np.ndarray]:
        arrays = []
        for index in indices:
            values, _ = read_item(self._dataset, index)
            arrays.append(convert_item(values, index, self._settings))
        return arrays

    def _stack_arrays(self, arrays: list[np.ndarray], indices: list[int]) -> np.ndarray:
        if self._has_pil_images:
            channel_count = len(self._example_array)
            arrays = [array.repeat(channel_count, 0) if len(array) == 1 else array for array in arrays]
        require_same_format(arrays, indices, self._example_array)
        return np.stack(arrays)

    def _convert_rows(self, array: np.ndarray, indices: list[int]) -> np.ndarray:
        if self._is_image:
            self._require_inferred_range(array, indices)
            return convert_array(DatasetContents(array), self._image_settings, "data").values
        with np.errstate(over="ignore"):
            rows = array.astype(np.float32, order="C").reshape(len(array), *self.row_shape)
        for index, row in zip(indices, rows, strict=True):
            if np.isinf(row).any():
                raise DataError(f"data[{index}] holds values too large for float32")
        return rows

    def _require_inferred_range(self, images: np.ndarray, indices: list[int]) -> None:
        """Values are clipped only to a range that the user gave."""
        if self._inferred_range is None:
            return
        black, white = self._inferred_range
        for index, image in zip(indices, images, strict=True):
            low = float(image.min())
            high = float(image.max())
            if not is_within_range(low, high, black, white):
                raise DataError(
                    f"data[{index}] runs from {low:g} to {high:g}, and other items imply {black:g} for black and "
                    f"{white:g} for white: set value_range in settings.data, or layout='fields' if these are not images"
                )
