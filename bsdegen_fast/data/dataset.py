"""A data set in memory, and the intermediate form that readers return."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ..tabular.schema import Schema

_FINGERPRINT_LENGTH = 16  # hexadecimal digits, as stored in a run's settings.json


class DatasetContents(NamedTuple):
    """The NumPy arrays and the metadata that a reader returns."""

    values: np.ndarray
    labels: np.ndarray | None = None
    class_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()  # the automatic choices, which `Dataset.description` lists
    schema: Schema = ()
    is_field: bool = False


class RowSource(Protocol):
    """Rows that are read on demand, of which `Dataset.values` holds a seeded subset."""

    row_shape: tuple[int, ...]
    labels: Tensor | None  # of all rows
    subset_indices: Tensor  # of the rows in `Dataset.values`

    def __len__(self) -> int: ...

    def read_rows(self, indices: Tensor, seed: int) -> Tensor:
        """Returns the rows at the 1-D `indices`, in the format of `Dataset.values`. `seed` fixes random transforms."""
        ...


@dataclass(frozen=True)
class Dataset:
    """A data set held in memory, or with a `row_source` a subset of one."""

    source: str
    """The resolved name or absolute path. Passing it as `data` loads the same data set again."""
    description: str
    """One line to print: the source, the count and shape of its items, and each automatic choice."""
    values: Tensor
    """Images (count, C, H, W), uint8 or float32 in [0, 1]; vectors (count, d), series (count, T, d) or fields
    (count, C, H, W), float32 in their original units; or a table's rows in float64."""
    labels: Tensor | None = None
    """int64 (count,), from 0."""
    class_names: tuple[str, ...] | None = None
    """The name of each label, where known."""
    schema: Schema = ()
    """A table's columns."""
    is_field: bool = False
    """Whether values of shape (count, C, H, W) are fields or latents instead of images."""
    row_source: RowSource | None = None
    """All rows of a torch `Dataset`. `values` and `labels` are then a subset, for statistics."""

    @property
    def is_image(self) -> bool:
        return self.values.dim() == 4 and not self.is_field

    @property
    def row_count(self) -> int:
        return len(self.values if self.row_source is None else self.row_source)

    def fingerprint(self) -> str:
        """Returns a hash of the values and labels, in order. It does not depend on the path or the file format."""
        digest = hashlib.sha256()
        if self.schema:
            columns = [(column.name, column.levels) for column in self.schema]
            digest.update(repr(columns).encode())
        if self.is_field:
            digest.update(b"fields")
        labels = self.labels
        if self.row_source is not None:
            digest.update(f"{self.row_count} rows".encode())
            labels = self.row_source.labels
        for tensor in (self.values, labels):
            if tensor is not None:
                digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
                digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:_FINGERPRINT_LENGTH]
