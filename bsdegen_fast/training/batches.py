"""Selects each step's batch from the run's seed and position alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.dataset import RowSource
from ..tabular.transform import TabularTransform, encode_training_rows
from .config import TrainSettings
from .distributed import DistributedContext
from .seeding import RandomStream, create_generator, fork_seeded_rng

_MIN_PATHS_PER_GROUP = 16  # with fewer, a class's MMD is mostly noise
_MIN_ROWS_PER_GROUP = 2  # the unbiased MMD needs a pair
_DRAW_RANGE = 2**62  # so large that a draw modulo a class's size has no measurable bias
_MAX_PREVIEW_CONTEXTS = 4096  # the most samples that a preview or a quick metric draws


class Batch(NamedTuple):
    """The inputs of a step's loss."""

    values: Tensor  # (groups, rows, *shape)
    labels: Tensor | None = None  # (groups,)
    context: Tensor | None = None  # (groups, rows, context_size)
    latents: Tensor | None = None  # (groups, rows, d_y): those of a frozen autoencoder, if they are cached

    def get_optional_arguments(self) -> dict[str, Tensor]:
        """The keyword arguments of the loss's `forward`. Those that are None are left out."""
        arguments = {"context": self.context, "latents": self.latents}
        return {name: tensor for name, tensor in arguments.items() if tensor is not None}


class BatchSampler:
    """Holds the data on the device. A batch has equal groups of rows: one for each class drawn, or else one in all.

    With a `row_source`, batches are read from it, and the arguments `values` and `labels` are only its subset.

    Attributes:
        raw_values, raw_labels: the data as given.
        values: the same on the device. With a `transform`, it is already in the space of Y.
        labels, context: those of all rows that batches come from, on the device.
        latents: may be set to the frozen autoencoder's latents of `values`, so that no step encodes them again.
    """

    def __init__(
        self,
        settings: TrainSettings,
        values: Tensor,
        labels: Tensor | None,
        distributed: DistributedContext,
        transform: TabularTransform | None = None,
        *,
        context: Tensor | None = None,
        row_source: RowSource | None = None,
    ) -> None:
        self._seed = settings.seed
        self._distributed = distributed
        self.transform = transform
        self.row_source = row_source
        self.raw_values = values
        self.raw_labels = labels if settings.model.conditional else None

        values, labels = self._encode_rows()
        self.values = values.to(distributed.device)
        self._row_count = len(values if row_source is None else row_source)
        if row_source is not None and labels is not None:
            labels = row_source.labels
        self.labels = None if labels is None else labels.to(distributed.device, torch.long)
        if context is not None and len(context) < self._row_count:  # the transform has repeated a small table
            context = context.repeat(self._row_count // len(context), 1)
        self.context = None if context is None else context.to(distributed.device)
        self.latents: Tensor | None = None

        self._epoch = -1
        self._epoch_order = torch.empty(0)
        self.class_count = 1
        if self.labels is not None:
            sorted_labels, self._rows_by_class = self.labels.cpu().sort(stable=True)
            _, self._class_sizes = sorted_labels.unique_consecutive(return_counts=True)
            self._class_starts = self._class_sizes.cumsum(0) - self._class_sizes
            self.class_count = len(self._class_sizes)

        path_count = settings.batch_size
        row_count = min(settings.image_batch, path_count) if settings.model.has_latent else path_count
        max_group_count = min(path_count // _MIN_PATHS_PER_GROUP, row_count // _MIN_ROWS_PER_GROUP)
        self.group_count = max(min(self.class_count, max_group_count), 1)
        self.rows_per_group = row_count // self.group_count
        self.paths_per_group = path_count // self.group_count

    def _encode_rows(self) -> tuple[Tensor, Tensor | None]:
        """Applies the column transform once, since it is too slow to apply in each step."""
        if self.transform is None:
            return self.raw_values, self.raw_labels
        rows = self.raw_values.cpu().flatten(1)
        labels = None if self.raw_labels is None else self.raw_labels.cpu()
        with fork_seeded_rng(torch.device("cpu"), self._seed, RandomStream.ORDER):
            rows, labels = encode_training_rows(self.transform, rows, labels)
        return rows.unflatten(1, self.raw_values.shape[1:]), labels

    def get_batch(self, indices: Tensor) -> Batch:
        """The rows at `indices`, (groups, rows)."""
        values = self._read_rows(indices.flatten()).unflatten(0, indices.shape)
        labels = None if self.labels is None else self.labels.index_select(0, indices[:, 0])
        return Batch(values, labels, _select_rows(self.context, indices), _select_rows(self.latents, indices))

    def _read_rows(self, indices: Tensor) -> Tensor:
        """The seed of a row source's random transforms comes from torch's generator, which each step seeds."""
        if self.row_source is None:
            return self.values.index_select(0, indices)
        seed = int(torch.randint(_DRAW_RANGE, (), device="cpu"))
        return self._copy_to_device(self.row_source.read_rows(indices.cpu(), seed))

    def read_examples(self, rows_per_class: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Values of every class, with the label and the context of each. For data in memory, all rows."""
        if self.row_source is None:
            return self.values, self.labels, self.context
        if self.labels is None:
            context = None if self.context is None else self.context[self.row_source.subset_indices]
            return self.values, None, context
        class_rows = self._rows_by_class.split(self._class_sizes.tolist())
        indices = torch.cat([rows[:rows_per_class] for rows in class_rows])
        return self._read_rows(indices), self.labels[indices], None

    def draw_examples(self, max_count: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Distinct random rows, with the label and the context of each. It uses torch's generator."""
        indices = self._copy_to_device(torch.randperm(self._row_count, device="cpu")[:max_count])
        return self._read_rows(indices), _select_rows(self.labels, indices), _select_rows(self.context, indices)

    def draw_conditions(self, count: int) -> tuple[Tensor | None, Tensor | None]:
        """The labels and the contexts of random rows. It uses torch's generator."""
        indices = torch.randint(self._row_count, (count,), device=self._distributed.device)
        return _select_rows(self.labels, indices), _select_rows(self.context, indices)

    def draw_preview_context(self) -> Tensor | None:
        """A fixed random sample of the contexts, on the CPU."""
        if self.context is None:
            return None
        generator = create_generator("cpu", self._seed, RandomStream.ORDER)
        indices = torch.randperm(self._row_count, generator=generator)[:_MAX_PREVIEW_CONTEXTS]
        return self.context[indices].cpu()

    def draw_indices(self, samples_seen: int) -> Tensor:
        """This rank's row indices, (groups, rows). `samples_seen` counts the rows that all ranks drew before."""
        if self.labels is not None:
            return self._draw_by_class(samples_seen)
        start = samples_seen + self._distributed.rank * self.rows_per_group
        return self._slice_epoch_orders(start, self.rows_per_group)[None]

    def _draw_by_class(self, samples_seen: int) -> Tensor:
        """All ranks draw the same classes, which a global MMD needs, and each draws its own rows of them."""
        rank = self._distributed.rank
        generator = create_generator("cpu", self._seed, RandomStream.CLASSES, samples_seen)
        classes = torch.randperm(self.class_count, generator=generator)[: self.group_count, None]
        draws = torch.randint(_DRAW_RANGE, (rank + 1, self.group_count, self.rows_per_group), generator=generator)
        offsets = draws[rank] % self._class_sizes[classes]
        return self._copy_to_device(self._rows_by_class[self._class_starts[classes] + offsets])

    def _slice_epoch_orders(self, start: int, length: int) -> Tensor:
        """A slice of the infinite concatenation of each epoch's permutation of the rows."""
        slices = []
        end = start + length
        while start < end:
            epoch, offset = divmod(start, self._row_count)
            slices.append(self._get_epoch_order(epoch)[offset : offset + end - start])
            start += len(slices[-1])
        return torch.cat(slices)

    def _get_epoch_order(self, epoch: int) -> Tensor:
        if epoch != self._epoch:
            generator = create_generator("cpu", self._seed, RandomStream.ORDER, epoch)
            self._epoch_order = self._copy_to_device(torch.randperm(self._row_count, generator=generator))
            self._epoch = epoch
        return self._epoch_order

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        device = self._distributed.device
        if device.type == "cuda":  # the host does not wait for a copy from pinned memory
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)


def _select_rows(rows: Tensor | None, indices: Tensor) -> Tensor | None:
    if rows is None:
        return None
    return rows.index_select(0, indices.flatten()).unflatten(0, indices.shape)
