"""Loads test data, and writes IDX files."""

import gzip
import struct

import pytest

from bsdegen_fast.data import DataError, DataSettings, load_data

IDX_TYPE_CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}


def load_dataset(source, split="train", **settings):
    data = None if source is None else str(source)
    return load_data(DataSettings(data, **settings), split)


def get_load_error(source, split="train", **settings):
    """Asserts that loading raises a DataError of one printable line, and returns that line."""
    with pytest.raises(DataError) as caught:
        load_dataset(source, split, **settings)
    message = str(caught.value)
    assert message.isprintable()
    return message


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, IDX_TYPE_CODES[array.dtype.name], array.ndim, *array.shape)
    content = header + array.astype(array.dtype.newbyteorder(">")).tobytes()
    if path.suffix == ".gz":
        content = gzip.compress(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path
