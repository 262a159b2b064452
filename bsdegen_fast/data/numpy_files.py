"""Reads .npy and .npz files, without unpickling anything."""

import math
import re
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy_format

from .dataset import DatasetContents
from .errors import DataError, NoTestSplitError, wrap_read_errors
from .labels import attach_labels, note_invalid_labels, renumber_labels
from .memory import require_memory
from .settings import SPLIT_WORDS, Split

_DATA_WORDS = {"x", "data", "image", "images", "imgs", "features"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_TRAIN_WORDS = set(SPLIT_WORDS["train"])
_TEST_WORDS = set(SPLIT_WORDS["test"])
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?i:(?<=^[xy])(?=train|test|val))")  # in trainX and in Xtrain
_PICKLE_MESSAGE = "holds pickled objects, which could run code; save one array of numbers instead"


class _ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


type _Headers = dict[str, _ArrayHeader]  # by the key of each array in a .npz file


def read_npy(path: Path, split: Split) -> DatasetContents:
    """Memory-maps the file, so that only the converted array has to fit in memory."""
    if split == "test":
        raise NoTestSplitError(f"{path}: one array has no test split; a .npz file can hold x_train and x_test")
    with wrap_read_errors(path), path.open("rb") as stream:
        header = _read_header(stream)
        if header.dtype.hasobject:
            raise DataError(f"{path}: {_PICKLE_MESSAGE}")
        body_bytes = path.stat().st_size - stream.tell()
        if body_bytes < header.byte_count:
            raise DataError(f"{path}: the file is truncated: it is too short for an array of shape {header.shape}")
        return DatasetContents(np.asarray(npy_format.open_memmap(path, mode="r")))


def read_npz(path: Path, split: Split, requested_key: str | None) -> DatasetContents:
    """Reads the array of `split` and its labels. `requested_key` names the training array, or None infers it."""
    with wrap_read_errors(path), _open_archive(path) as archive:
        headers = _read_headers(archive)
        train_key = _select_train_key(path, headers, requested_key)
        key = train_key if split == "train" else _select_test_key(path, headers, train_key)
        contents = DatasetContents(_read_member(archive, key, headers[key]))
        contents = _attach_member_labels(contents, archive, headers, key)
        if contents.class_names and key != train_key:
            contents = renumber_labels(contents, _read_class_names(archive, headers, train_key))
    if len(headers) == 1:
        return contents
    return contents._replace(notes=(f"from its array {key}", *contents.notes))


def _open_archive(path: Path) -> ZipFile:
    try:
        return ZipFile(path)
    except BadZipFile as error:
        raise DataError(f"{path}: the file is truncated or corrupt") from error


def _read_header(stream: IO[bytes]) -> _ArrayHeader:
    if npy_format.read_magic(stream) == (1, 0):
        shape, _, dtype = npy_format.read_array_header_1_0(stream)
    else:
        shape, _, dtype = npy_format.read_array_header_2_0(stream)
    return _ArrayHeader(shape, dtype)


def _read_headers(archive: ZipFile) -> _Headers:
    headers = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            with archive.open(name) as stream:
                headers[name.removesuffix(".npy")] = _read_header(stream)
    return headers


def _read_member(archive: ZipFile, key: str, header: _ArrayHeader) -> np.ndarray:
    if header.dtype.hasobject:
        raise DataError(f"{archive.filename}[{key}]: {_PICKLE_MESSAGE}")
    require_memory(header.byte_count, archive.filename)
    with archive.open(f"{key}.npy") as stream:
        return npy_format.read_array(stream, allow_pickle=False)


def _attach_member_labels(
    contents: DatasetContents, archive: ZipFile, headers: _Headers, data_key: str
) -> DatasetContents:
    label_key = _find_label_key(headers, data_key)
    if label_key is None:
        return contents
    source = f"{archive.filename}[{label_key}]"
    if headers[label_key].dtype.hasobject:
        return note_invalid_labels(contents, source)
    return attach_labels(contents, _read_member(archive, label_key, headers[label_key]), source)


def _read_class_names(archive: ZipFile, headers: _Headers, data_key: str) -> tuple[str, ...] | None:
    """Reads the class names of the array `data_key`, without reading the array itself."""
    empty_rows = np.empty((*headers[data_key].shape[:1], 0))
    return _attach_member_labels(DatasetContents(empty_rows), archive, headers, data_key).class_names


def _split_key(key: str) -> set[str]:
    """Returns the words of `key`: x_train, trainX and Xtrain all give {"x", "train"}."""
    return set(re.findall(r"[a-z0-9]+", _WORD_BOUNDARY.sub(" ", key).lower()))


def _select_train_key(path: Path, headers: _Headers, requested_key: str | None) -> str:
    if not headers:
        raise DataError(f"{path}: holds no NumPy arrays; unpack an archive of images, and save a tensor as .npy")
    choices = ", ".join(f"{key} {header.shape}" for key, header in headers.items())
    if requested_key is not None and requested_key not in headers:
        raise DataError(f"{path}: has no array {requested_key!r}; pass --npz-key with one of {choices}")
    key = requested_key or _infer_train_key(headers)
    if key is None:
        raise DataError(f"{path}: the array to train on is ambiguous; pass --npz-key with one of {choices}")
    return key


def _infer_train_key(headers: _Headers) -> str | None:
    """Returns None unless exactly one array can be the training data."""
    if len(headers) == 1:
        return next(iter(headers))
    excluded_words = _LABEL_WORDS | _TEST_WORDS
    keys = [key for key, header in headers.items() if len(header.shape) >= 2 and not _split_key(key) & excluded_words]
    if len(keys) > 1:
        keys = [key for key in keys if _split_key(key) <= _DATA_WORDS | _TRAIN_WORDS]
    return keys[0] if len(keys) == 1 else None


def _select_test_key(path: Path, headers: _Headers, train_key: str) -> str:
    data_words = _split_key(train_key) - _TRAIN_WORDS
    for test_word in SPLIT_WORDS["test"]:  # in order of preference
        for key in headers:
            if _split_key(key) == data_words | {test_word}:
                return key
    raise NoTestSplitError(f"{path}: has no test split to go with {train_key}, as x_test goes with x_train")


def _find_label_key(headers: _Headers, data_key: str) -> str | None:
    is_unnamed_pair = data_key == "arr_0" and "arr_1" in headers  # from np.savez(file, x, y)
    if is_unnamed_pair and headers["arr_1"].shape == headers[data_key].shape[:1]:
        return "arr_1"
    split_words = _split_key(data_key) & (_TRAIN_WORDS | _TEST_WORDS)
    for key in headers:
        words = _split_key(key)
        if key != data_key and words & _LABEL_WORDS and words - _LABEL_WORDS == split_words:
            return key
    return None
