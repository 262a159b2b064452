"""Loads a run's data: from an argument of `train` or from the settings, and for a resumed run as it was read before."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..data import DataError, Dataset, DataSettings, load_data
from ..data.loading import ARRAY_SOURCE, is_torch_dataset, load_array, load_torch_dataset
from ..model.context import Context, convert_context, read_context
from ..model.labels import describe_labels
from ..tabular.dependencies import require_table_libraries
from ..tabular.schema import is_table
from ..tabular.suffixes import is_table_file
from ..tabular.transform import TabularTransform
from .config import TrainSettings
from .distributed import DistributedContext
from .run_directory import Run


class DataFrameLike(Protocol):
    """A pandas data frame. pandas is optional, so the annotations cannot import it."""

    @property
    def columns(self) -> Any: ...


PassedData = Dataset | Tensor | np.ndarray | DataFrameLike | torch.utils.data.Dataset
Labels = Tensor | np.ndarray


def convert_data(data: PassedData | None, labels: Labels | None, settings: TrainSettings) -> Dataset | None:
    """Checks the `data` and `labels` arguments of `train`, and returns them as a data set if there are any."""
    if data is None:
        if labels is not None:
            raise ValueError("labels requires the data argument")
        if is_table_file(settings.data.data or ""):
            require_table_libraries()  # before the run directory is created
        return None
    return convert_passed_data(data, labels, settings)


def convert_passed_data(data: PassedData, labels: Labels | None, settings: TrainSettings) -> Dataset:
    if is_torch_dataset(data):
        dataset = load_torch_dataset(data, labels, settings.data, needs_labels=settings.model.conditional)
    else:
        dataset = load_array(data, labels, settings.data)
    if settings.model.conditional and labels is not None and dataset.labels is None:
        raise ValueError(f"labels must be one integer or string for each row, not {describe_labels(labels)}")
    return dataset


def load_context(settings: TrainSettings, context: Context | None) -> tuple[TrainSettings, Tensor | None]:
    """The `context` argument of `train`, or else the file that `settings` names, as (count, context_size).

    The returned settings record its source.
    """
    if context is not None:
        source = ARRAY_SOURCE
    elif settings.context is None:
        return settings, None
    elif settings.context == ARRAY_SOURCE:
        raise ValueError("this run's context was passed in Python: pass it again, or as a file with --context")
    else:
        source = os.path.abspath(os.path.expanduser(settings.context))
        context = read_context(source)
    values = convert_context(context)
    return settings.changed(context=source), values.view(len(values), -1)


def compute_context_fingerprint(context: Tensor | None) -> str:
    return "" if context is None else hashlib.sha256(context.numpy().data).hexdigest()


def reload_table(
    settings: DataSettings, data: PassedData | None, stored_transform: TabularTransform | None
) -> Dataset | None:
    """A resumed run's table, read with its stored schema, since the rules that infer a schema may change.

    Returns None if the run has no table, or if the data does not fit the schema and so is not the run's data.
    """
    if stored_transform is None or not is_table(stored_transform.schema):
        return None
    with suppress(DataError):
        if data is not None:
            return load_array(data, None, settings, stored_transform.schema)
        if is_table_file(settings.data or ""):
            return load_data(settings, like=stored_transform.schema)
    return None


def load_dataset(settings: DataSettings, stored_run: Run | None, distributed: DistributedContext) -> Dataset:
    """The data that `settings` names.

    The default data depends on what can be downloaded, so a run keeps its first choice, and rank 0 chooses for all.
    """
    if not settings.data and stored_run is not None:
        settings = replace(settings, data=stored_run.settings.data.data)
    if settings.data == ARRAY_SOURCE:
        raise ValueError("this run's data was passed in Python: pass it again, or as a file with --data")
    if settings.data is None:
        return distributed.run_on_rank_0(lambda: load_data(settings))
    return load_data(settings)
