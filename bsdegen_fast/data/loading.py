"""Selects the reader for a name, a path or an array, and builds the `Dataset`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

import numpy as np
import torch
from torch.utils import data as torch_data

from ..tabular.schema import Schema, get_category_indices, is_table
from ..tabular.suffixes import is_table_file
from .arrays import convert_array, convert_to_numpy
from .dataset import Dataset, DatasetContents, RowSource
from .download import DownloadError
from .errors import DataError, NoTestSplitError, escape_unprintable, wrap_read_errors
from .idx import GZIP_MAGIC, IDX_NAME_PATTERN, read_idx_directory, read_idx_file
from .image_directory import is_image_file, read_image_directory
from .labels import attach_labels
from .listing import list_visible_files
from .named import DATASET_TITLES, read_named_dataset
from .numpy_files import read_npy, read_npz
from .settings import SPLIT_WORDS, DataSettings, Split
from .tables import encode_frame, is_data_frame, read_table_file, wrap_table_errors
from .torch_rows import TorchRowSource

ARRAY_SOURCE = "<array>"  # the `Dataset.source` of data that was passed in Python
_DEFAULT_DATASET = "fashion-mnist"
_OFFLINE_DATASET = "sample"
_ZIP_MAGIC = b"PK"
_IDX_MAGIC = b"\0\0"
_SUPPORTED_SOURCES = (
    f"--data takes {', '.join(DATASET_TITLES)}, a directory of images, a table (CSV, Parquet, xlsx), "
    ".npy, .npz or IDX files"
)


def load_data(settings: DataSettings, split: Split = "train", like: Schema = ()) -> Dataset:
    """Loads a whole split into memory, or raises DataError. Any number of processes may call it concurrently.

    Args:
        settings: which data to load, and how to read it.
        split: "train" or "test".
        like: the schema of another table. The result gets its columns and category codes.

    Returns:
        The values, the labels and a one-line description.

    Example:
        >>> load_data(DataSettings("sample")).values.shape
        torch.Size([2000, 1, 28, 28])
    """
    if split not in SPLIT_WORDS:
        raise ValueError(f"split must be 'train' or 'test', not {split!r}")
    if not is_table_file(settings.data or ""):
        _require_no_column_overrides(settings)
    if settings.data is None:
        return _load_default_dataset(settings, split)
    if settings.data in DATASET_TITLES:
        notes: tuple[str, ...] = ()
        if os.path.exists(settings.data):
            notes = (f"for your own files of that name, pass --data ./{settings.data}",)
        return _load_named_dataset(settings.data, settings, split, notes)

    path = Path(os.path.abspath(os.path.expanduser(settings.data)))
    if not settings.data or not os.path.exists(path):
        raise DataError(f"{settings.data!r}: no such file, directory or data set; {_SUPPORTED_SOURCES}")
    if path.is_dir():
        contents = _read_directory(path, settings, split)
    elif is_table_file(path) and path.is_file():
        if split == "test":
            raise NoTestSplitError(f"{path}: one table has no test split")
        _require_no_field_layout(settings, path)
        contents = read_table_file(path, settings, like)
    else:
        contents = convert_array(_read_array_file(path, settings, split), settings, path, like)
    return _build_dataset(str(path), contents, split)


def load_array(
    data: object,
    labels: torch.Tensor | np.ndarray | None,
    settings: DataSettings,
    like: Schema = (),
    name: str = "data",
) -> Dataset:
    """Loads in-memory data: an array or a tensor like a .npy file, and a data frame like a .csv file.

    Error messages call it `name`.
    """
    if labels is not None and (is_data_frame(data) or isinstance(data, Dataset)):
        raise DataError("a Dataset has labels of its own, and those of a data frame are its settings.data.label_column")
    if isinstance(data, Dataset):
        with wrap_table_errors(name):
            settings.build_column_overrides().require_compatible(data.schema)
        return data
    if is_data_frame(data):
        _require_no_field_layout(settings, name)
        return _build_dataset(ARRAY_SOURCE, encode_frame(data, settings, name, like), "train")

    _require_no_column_overrides(settings)
    array_schema = () if is_table(like) else like
    contents = DatasetContents(_copy_to_numpy(data, name))
    if labels is not None:
        contents = attach_labels(contents, convert_to_numpy(labels), "labels")
    return _build_dataset(ARRAY_SOURCE, convert_array(contents, settings, name, array_schema), "train")


def is_torch_dataset(data: object) -> TypeGuard[torch_data.Dataset]:
    """Includes a DataLoader, for which `load_torch_dataset` has a message."""
    return isinstance(data, torch_data.Dataset | torch_data.DataLoader)


def load_torch_dataset(
    data: torch_data.Dataset, labels: torch.Tensor | np.ndarray | None, settings: DataSettings, needs_labels: bool
) -> Dataset:
    """Loads a subset of `data`, with a `row_source` for all rows. The arguments are those of `TorchRowSource`."""
    _require_no_column_overrides(settings)
    label_array = None if labels is None else convert_to_numpy(labels)
    row_source = TorchRowSource(data, label_array, settings, needs_labels)
    return _build_dataset(ARRAY_SOURCE, row_source.subset, "train", row_source)


def _copy_to_numpy(data: object, name: str) -> np.ndarray:
    if not isinstance(data, torch.Tensor | np.ndarray):
        raise DataError(
            f"{name} must be a tensor, an array, a pandas data frame or a bsdegen_fast.data.Dataset, "
            f"not {type(data).__name__}; a path goes in settings.data.data, or load_data reads it"
        )
    return convert_to_numpy(data).copy()


def _require_no_column_overrides(settings: DataSettings) -> None:
    if settings.has_column_overrides:
        raise DataError("--drop-columns, --keep-columns and --column-types need a table, and this data is not one")


def _require_no_field_layout(settings: DataSettings, source: object) -> None:
    if settings.layout == "fields":
        raise DataError(f"{source}: --layout fields needs an array, and this data is images or a table")


def _load_default_dataset(settings: DataSettings, split: Split) -> Dataset:
    try:
        return _load_named_dataset(_DEFAULT_DATASET, settings, split)
    except DownloadError as error:
        if split == "test":
            raise
        note = f"the full set could not be downloaded: {error}"
    return _load_named_dataset(_OFFLINE_DATASET, settings, split, (note,))


def _load_named_dataset(name: str, settings: DataSettings, split: Split, notes: tuple[str, ...] = ()) -> Dataset:
    _require_no_field_layout(settings, name)
    contents = read_named_dataset(name, settings, split)
    contents = contents._replace(notes=(*contents.notes, *notes))
    # The value range and the layout of a named data set are known.
    settings = replace(settings, value_range=None)
    if settings.layout != "vectors":
        settings = replace(settings, layout="channels-first")
    return _build_dataset(name, convert_array(contents, settings, name), split)


def _read_directory(directory: Path, settings: DataSettings, split: Split) -> DatasetContents:
    files = list_visible_files(directory)
    if not files:
        raise DataError(f"{directory}: the directory is empty, or has only hidden files")
    other_files = [file for file in files if not is_image_file(file)]
    image_count = len(files) - len(other_files)
    idx_paths = [directory.joinpath(*file) for file in other_files if IDX_NAME_PATTERN.search(file[-1])]
    if len(idx_paths) > image_count:  # a few images beside IDX files are previews
        return convert_array(read_idx_directory(directory, idx_paths, split), settings, directory)
    if image_count:
        _require_no_field_layout(settings, directory)
        return read_image_directory(directory, files, settings, split)
    example = os.path.join(*files[0])
    raise DataError(f"{directory}: holds no images or IDX files, only files such as {example}; {_SUPPORTED_SOURCES}")


def _read_array_file(path: Path, settings: DataSettings, split: Split) -> DatasetContents:
    """Selects the reader by the first bytes of the file."""
    with wrap_read_errors(path), path.open("rb") as stream:
        magic = stream.read(len(np.lib.format.MAGIC_PREFIX))
    if not magic:
        raise DataError(f"{path}: the file is empty")
    if magic == np.lib.format.MAGIC_PREFIX:
        return read_npy(path, split)
    if magic.startswith(_ZIP_MAGIC):
        return read_npz(path, split, settings.npz_key)
    if IDX_NAME_PATTERN.search(path.name) or magic.startswith((_IDX_MAGIC, GZIP_MAGIC)):
        return read_idx_file(path, split)
    raise DataError(f"{path}: not a table, NumPy or IDX file; {_SUPPORTED_SOURCES}")


def _build_dataset(
    source: str, contents: DatasetContents, split: Split, row_source: RowSource | None = None
) -> Dataset:
    values = torch.from_numpy(contents.values)
    labels = None if contents.labels is None else torch.from_numpy(contents.labels).long()
    row_count = len(values if row_source is None else row_source)
    all_labels = labels if row_source is None else row_source.labels

    split_suffix = " test" if split == "test" else ""
    title = DATASET_TITLES.get(source, source)
    summary = f"{title}: {row_count:,}{split_suffix} {_describe_items(contents)}"
    if all_labels is not None:
        summary += f" in {len(all_labels.unique()):,} classes"
    description = escape_unprintable("; ".join([summary, *contents.notes]))
    return Dataset(
        source, description, values, labels, contents.class_names, contents.schema, contents.is_field, row_source
    )


def _describe_items(contents: DatasetContents) -> str:
    if contents.schema:
        category_count = len(get_category_indices(contents.schema))
        return f"rows of {len(contents.schema)} columns, {category_count} of them categories"
    item_shape = contents.values.shape[1:]
    if len(item_shape) == 1:
        return f"vectors of length {item_shape[0]}"
    if len(item_shape) == 2:
        return f"series of {item_shape[0]} times and {item_shape[1]} values"
    channel_count, height, width = item_shape
    if contents.is_field:
        return f"fields of shape {channel_count}x{height}x{width}"
    color = "gray" if channel_count == 1 else "RGB"
    return f"{color} images of {height}x{width}"
