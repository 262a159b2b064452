"""Loads a table file or a data frame through `bsdegen_fast.tabular`, whose libraries are optional."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..tabular.dependencies import require_table_libraries
from ..tabular.errors import TableError
from ..tabular.schema import Schema
from .dataset import DatasetContents
from .errors import DataError, wrap_read_errors
from .memory import require_memory
from .settings import DataSettings


def is_data_frame(value: object) -> bool:
    """Returns whether `value` is a pandas DataFrame, without importing pandas."""
    frame_type = getattr(sys.modules.get("pandas"), "DataFrame", None)
    return frame_type is not None and isinstance(value, frame_type)


@contextmanager
def wrap_table_errors(source: object) -> Iterator[None]:
    """Converts a TableError in the block to a DataError that names `source`."""
    try:
        yield
    except TableError as error:
        raise DataError(f"{source}: {error}") from error


def read_table_file(path: Path, settings: DataSettings, like: Schema) -> DatasetContents:
    require_table_libraries()
    from ..tabular.reading import read_table

    expected_names = [column.name for column in like]
    with wrap_read_errors(path), wrap_table_errors(path):
        table = read_table(path, partial(require_memory, source=path), expected_names)
    contents = encode_frame(table.frame, settings, path, like, table.decimal_mark)
    return contents._replace(notes=table.notes + contents.notes)


def encode_frame(
    frame: Any, settings: DataSettings, source: object, like: Schema, decimal_mark: str | None = ""
) -> DatasetContents:
    require_table_libraries()
    from ..tabular.encoding import encode_table

    with wrap_table_errors(source):
        rows, schema, notes = encode_table(frame, settings.build_column_overrides(), like, decimal_mark)
    contents = DatasetContents(rows, notes=notes, schema=schema)
    if settings.label_column is None:
        return contents
    return _attach_column_labels(contents, settings.label_column, source)


def _attach_column_labels(contents: DatasetContents, column_name: str, source: object) -> DatasetContents:
    """Uses the codes of the category column `column_name` as labels."""
    schema = contents.schema
    index = next((index for index, column in enumerate(schema) if column.name == column_name), None)
    if index is None or schema[index].kind != "category":
        raise DataError(
            f"{source}: column {column_name!r} holds no classes: its values hardly repeat, or identify people; "
            "--keep-columns overrides this"
        )
    class_names = tuple("" if level is None else str(level) for level in schema[index].levels)
    labels = contents.values[:, index].astype(np.int64)
    if labels.max() >= len(class_names):
        raise DataError(f"{source}: column {column_name!r} has a class that the training data lacks")
    return contents._replace(labels=labels, class_names=class_names)
