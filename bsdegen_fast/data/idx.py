"""Reads IDX, the format of MNIST: plain or gzipped, as one file or a directory of files."""

import gzip
import io
import math
import re
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from .dataset import DatasetContents
from .errors import DataError, NoTestSplitError, wrap_read_errors
from .labels import attach_labels
from .memory import require_memory
from .settings import SPLIT_WORDS, Split

GZIP_MAGIC = b"\x1f\x8b"
IDX_NAME_PATTERN = re.compile(r"[-._](idx\d?([-._][a-z]+)?|ubyte)(?<!\.zip)(\.gz)?$", re.IGNORECASE)

# A file starts with two zero bytes, one of these type codes and the number of axes.
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_READ_BYTES = 1 << 20
_LABEL_WORDS = {"labels", "label", "idx1"}
_CONTENT_TYPE_WORD = re.compile(r"images?|labels?|idx\d?|ubyte")


def read_idx_file(path: Path, split: Split) -> DatasetContents:
    """Reads one file of images, with the matching labels from the same directory."""
    if split == "test" and _infer_split(path) != "test":
        raise NoTestSplitError(f"{path}: one file has no test split; give its directory")
    siblings = (other for other in path.parent.iterdir() if other.is_file())
    return _read_with_labels(path, siblings)


def read_idx_directory(directory: Path, paths: list[Path], split: Split) -> DatasetContents:
    """Reads the images and the labels of `split` from `paths`, the IDX files below `directory`."""
    image_paths = _select_image_files(paths, split)
    if not image_paths and split == "test":
        raise NoTestSplitError(f"{directory}: has no test split, such as t10k-images-idx3-ubyte")
    if not image_paths:
        raise DataError(f"{directory}: has no training images, such as train-images-idx3-ubyte; give --data one file")
    if len(image_paths) > 1:
        names = ", ".join(str(path.relative_to(directory)) for path in image_paths)
        raise DataError(f"{directory}: holds several data sets ({names}); give --data one of them")
    return _read_with_labels(image_paths[0], paths)


def read_idx_array(path: Path) -> np.ndarray:
    with wrap_read_errors(path), path.open("rb") as file:
        # Browsers decompress a .gz file and keep its name, so the content decides.
        is_gzipped = file.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC)
        stream = gzip.GzipFile(fileobj=file) if is_gzipped else file
        try:
            shape, dtype = _read_header(stream, path)
            content = _read_body(stream, math.prod(shape) * dtype.itemsize, path)
        except (EOFError, struct.error) as error:
            raise DataError(f"{path}: the file is truncated") from error
    return content.view(dtype).reshape(shape)


def _read_header(stream: io.BufferedIOBase, path: Path) -> tuple[tuple[int, ...], np.dtype]:
    padding, type_code, axis_count = struct.unpack(">HBB", stream.read(4))
    if padding or type_code not in _DTYPES or not axis_count:
        raise DataError(f"{path}: not an IDX file: its header is missing")
    shape = struct.unpack(f">{axis_count}I", stream.read(4 * axis_count))
    return shape, np.dtype(_DTYPES[type_code])


def _read_body(stream: io.BufferedIOBase, expected_bytes: int, path: Path) -> np.ndarray:
    require_memory(expected_bytes, path)
    content = np.empty(expected_bytes, np.uint8)
    actual_bytes = 0
    for offset in range(0, expected_bytes, _READ_BYTES):
        actual_bytes += stream.readinto(content[offset : offset + _READ_BYTES].data)
    trailing_byte = stream.read(1)  # at the end of the stream, gzip also verifies its checksum
    if actual_bytes < expected_bytes:
        raise DataError(
            f"{path}: the file is truncated: it has {actual_bytes:,} of the {expected_bytes:,} bytes in its header"
        )
    if trailing_byte:
        raise DataError(f"{path}: the file is longer than the {expected_bytes:,} bytes in its header")
    return content


def _read_with_labels(path: Path, candidates: Iterable[Path]) -> DatasetContents:
    if _is_label_file(path):
        raise DataError(f"{path}: holds labels; give the file of images, or its directory")
    contents = DatasetContents(read_idx_array(path))
    for candidate in _sort_uncompressed_first(candidates):
        if _is_label_file(candidate) and _get_dataset_key(candidate) == _get_dataset_key(path):
            return attach_labels(contents, read_idx_array(candidate), candidate)
    return contents


def _select_image_files(paths: Iterable[Path], split: Split) -> list[Path]:
    """Returns the image files of `split`, without duplicates."""
    paths_by_key: dict[object, Path] = {}
    for path in _sort_uncompressed_first(paths):
        if not _is_label_file(path) and _infer_split(path) == split:
            paths_by_key.setdefault(_get_dataset_key(path), path)
    return sorted(paths_by_key.values())


def _get_dataset_key(path: Path) -> tuple[Path, frozenset[str]]:
    """Returns a key that is equal for copies of one file, and for images and their labels."""
    words = _split_file_name(path)
    directory = path.parent
    if _split_file_name(directory) == words:  # an archiver extracted the file into a directory of the same name
        directory = directory.parent
    return directory, frozenset(word for word in words if not _CONTENT_TYPE_WORD.fullmatch(word))


def _split_file_name(path: Path) -> list[str]:
    return re.split(r"[-._ ]", path.name.lower().removesuffix(".gz"))


def _is_label_file(path: Path) -> bool:
    return not _LABEL_WORDS.isdisjoint(_split_file_name(path))


def _infer_split(path: Path) -> Split:
    is_test = any(word in SPLIT_WORDS["test"] for word in _split_file_name(path))
    return "test" if is_test else "train"


def _sort_uncompressed_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (path.suffix.lower() == ".gz", path))
