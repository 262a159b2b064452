"""Reads a directory of images, with optional subdirectories for splits and classes."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from .dataset import DatasetContents
from .errors import AmbiguousRangeError, NoTestSplitError
from .image_files import IMAGE_SUFFIXES, DecodedImage, decode_image, get_oriented_size, open_image
from .labels import renumber_labels
from .listing import RelativePath, normalize_unicode
from .memory import require_memory
from .settings import SPLIT_WORDS, DataSettings, Split
from .value_range import MAX_8_BIT, MIN_16_BIT_PEAK

_SIZE_SAMPLE_COUNT = 200  # files whose sizes decide the default image size
_MAX_MAJORITY_SIDE = 64  # up to this side, the size of most files is the default even if others differ
_FALLBACK_SIZE = (32, 32)
_MIN_THREADED_PIXELS = 96 * 96  # smaller images spend their time in Python, where threads contend for the GIL
_MAX_THREADS = 8  # each thread holds a decoded image at full resolution
_MIN_RELATIVE_PEAK = (MIN_16_BIT_PEAK >> 8) / MAX_8_BIT

type SizeCounts = Counter[tuple[int, int]]  # the number of sampled files of each size (H, W)


def is_image_file(file: RelativePath) -> bool:
    return file[-1].lower().endswith(IMAGE_SUFFIXES)


def read_image_directory(
    directory: Path, files: list[RelativePath], settings: DataSettings, split: Split
) -> DatasetContents:
    """Decodes the images of `split` among `files` to uint8 (count, C, H, W)."""
    image_files = [file for file in files if is_image_file(file)]
    files_by_split = _group_by_split(image_files)
    if split not in files_by_split:
        raise NoTestSplitError(f"{directory}: has no test split, which would be in test/ beside train/")
    train_files = files_by_split["train"]
    train_paths = _join_paths(directory, train_files)
    paths = train_paths if split == "train" else _join_paths(directory, files_by_split[split])

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # about metadata and very large images, not about pixels
        # The training split decides the size and the channel count of both splits.
        size_counts = _count_sizes(train_paths, settings)
        size = settings.height_width or _select_size(size_counts)
        if split == "test" and settings.color == "auto":
            has_color = any(len(decode_image(path, size, settings).pixels) == 3 for path in train_paths)
            settings = replace(settings, color="rgb" if has_color else "gray")
        pixels, resized_count = _decode_images(directory, paths, size, size_counts, settings)

    notes = []
    if len(train_files) < len(image_files):
        notes.append(f"from {os.path.relpath(os.path.commonpath(paths), directory)}")
    if settings.image_size is None and resized_count:
        notes.append(f"cropped and resized {resized_count:,} as their sizes differ (--image-size sets the size)")
    skipped_files = [file for file in files if not is_image_file(file)]
    if skipped_files:
        example = os.path.join(*skipped_files[0])
        notes.append(f"files skipped for their suffix: {len(skipped_files):,}, such as {example}")

    class_depth = _count_common_directories(train_files)
    contents = DatasetContents(pixels, notes=tuple(notes))
    contents = _attach_directory_labels(contents, files_by_split[split], class_depth)
    train_class_names = _sort_class_names(_get_directory_names(train_files, class_depth))
    return renumber_labels(contents, train_class_names)


def _join_paths(directory: Path, files: list[RelativePath]) -> list[str]:
    return [os.path.join(directory, *file) for file in files]


def _count_common_directories(files: list[RelativePath]) -> int:
    """Returns the number of leading directories that all paths have in common."""
    parents = {file[:-1] for file in files}
    depth = 0
    for names in zip(*parents, strict=False):
        if len(set(names)) > 1:
            break
        depth += 1
    return depth


def _get_directory_names(files: list[RelativePath], depth: int) -> list[str | None]:
    """Returns the name of each file's directory at `depth`, or None if its path is too short."""
    return [normalize_unicode(file[depth]) if len(file) > depth + 1 else None for file in files]


def _group_by_split(files: list[RelativePath]) -> dict[Split, list[RelativePath]]:
    """Directories are splits only if both splits exist: "train" alone may be a class of vehicles."""
    directory_names = _get_directory_names(files, _count_common_directories(files))
    lowercase_names = [name and name.lower() for name in directory_names]
    files_by_split = {}
    for split, words in SPLIT_WORDS.items():
        split_name = next((word for word in words if word in lowercase_names), None)
        if split_name is None:
            return {"train": files}
        files_by_split[split] = [file for file, name in zip(files, lowercase_names, strict=True) if name == split_name]
    return files_by_split


def _attach_directory_labels(contents: DatasetContents, files: list[RelativePath], class_depth: int) -> DatasetContents:
    """Adds labels if every image is in a class directory."""
    directory_names = _get_directory_names(files, class_depth)
    if not any(directory_names):
        return contents
    if None in directory_names:
        unlabeled_file = files[directory_names.index(None)]
        note = f"no labels, as {os.path.join(*unlabeled_file)} is in no class directory"
        return contents._replace(notes=(*contents.notes, note))
    class_names = _sort_class_names(directory_names)
    labels_by_name: dict[str | None, int] = {name: label for label, name in enumerate(class_names)}
    labels = np.array([labels_by_name[name] for name in directory_names])
    return contents._replace(labels=labels, class_names=class_names)


def _sort_class_names(directory_names: list[str | None]) -> tuple[str, ...]:
    names = sorted({name for name in directory_names if name})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    return tuple(names)


def _count_sizes(paths: list[str], settings: DataSettings) -> SizeCounts:
    """Counts the sizes of an evenly spaced sample of `paths`."""
    size_counts: SizeCounts = Counter()
    stride = math.ceil(len(paths) / _SIZE_SAMPLE_COUNT)
    for path in paths[::stride]:
        with open_image(path) as image:
            # Reading a PNG's orientation decodes it, and with --image-size only the area matters.
            size = (image.height, image.width) if settings.image_size else get_oriented_size(image)
        size_counts[size] += 1
    return size_counts


def _select_size(size_counts: SizeCounts) -> tuple[int, int]:
    if len(size_counts) == 1:
        return next(iter(size_counts))
    [(size, count)] = size_counts.most_common(1)
    is_majority = count > size_counts.total() / 2
    return size if is_majority and max(size) <= _MAX_MAJORITY_SIDE else _FALLBACK_SIZE


def _decode_images(
    directory: Path, paths: list[str], size: tuple[int, int], size_counts: SizeCounts, settings: DataSettings
) -> tuple[np.ndarray, int]:
    """Returns the images, and the number of them that were resized."""

    def allocate_pixels(channel_count: int) -> np.ndarray:
        shape = (len(paths), channel_count, *size)
        require_memory(math.prod(shape), directory, "pass a smaller --image-size")
        return np.empty(shape, np.uint8)

    pixels = allocate_pixels(3 if settings.color == "rgb" else 1)
    resized_count = 0
    relative_peaks = []
    decode_path = partial(decode_image, size=size, settings=settings)
    uses_threads = max(map(math.prod, size_counts)) >= _MIN_THREADED_PIXELS
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS))
    try:
        images: Iterable[DecodedImage] = pool.map(decode_path, paths) if uses_threads else map(decode_path, paths)
        with tqdm(images, "Reading images", len(paths), leave=False, disable=None, delay=1) as progress:
            for index, image in enumerate(progress):
                if len(image.pixels) > pixels.shape[1]:  # the first image with color
                    gray_pixels = pixels
                    pixels = allocate_pixels(3)
                    pixels[:index] = gray_pixels[:index]
                    del gray_pixels
                pixels[index] = image.pixels
                if image.is_resized:
                    resized_count += 1
                if image.relative_peak is not None:
                    relative_peaks.append(image.relative_peak)
    finally:
        pool.shutdown(cancel_futures=True)

    if settings.value_range is None and relative_peaks and max(relative_peaks) <= _MIN_RELATIVE_PEAK:
        raise AmbiguousRangeError(
            f"{directory}: its images use only the dark end of their bit depth; pass --value-range BLACK WHITE"
        )
    return pixels, resized_count
