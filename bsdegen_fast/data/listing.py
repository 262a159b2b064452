"""Lists the data files below a directory, in the same order on any machine."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from .errors import wrap_read_errors

type RelativePath = tuple[str, ...]  # the components of a path below the listed directory

# Created by archivers, file managers and network drives. Some hold thumbnails, which would be read as images.
_IGNORED_NAMES = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "thumbs.db",
    "desktop.ini",
}
_RUN_DIRECTORY_FILES = {"settings.json", "metrics.jsonl", "checkpoint.safetensors"}


def normalize_unicode(name: str) -> str:
    """Returns the NFC form: macOS stores é as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def list_visible_files(directory: Path) -> list[RelativePath]:
    """Lists the files recursively, without hidden files and run directories. Follows symbolic links."""
    return list(_walk_directory(directory, prefix=(), ancestors=frozenset()))


def _walk_directory(directory: Path, prefix: RelativePath, ancestors: frozenset[Path]) -> Iterator[RelativePath]:
    with wrap_read_errors(directory):
        resolved = directory.resolve()
        is_link_cycle = any(ancestor.is_relative_to(resolved) for ancestor in ancestors)
        if is_link_cycle:
            return

        entries = sorted(os.scandir(directory), key=lambda entry: (normalize_unicode(entry.name), entry.name))
        is_run_directory = _RUN_DIRECTORY_FILES.issubset(entry.name for entry in entries)
        if prefix and is_run_directory:  # its images are samples and plots
            return

        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _IGNORED_NAMES:
                continue
            relative_path = (*prefix, entry.name)
            if entry.is_dir():
                yield from _walk_directory(directory / entry.name, relative_path, ancestors | {resolved})
            else:
                yield relative_path
