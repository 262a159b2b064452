"""File writes that a crash, a full disk or a concurrent writer cannot leave incomplete."""

import json
import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SIGNAL_EXIT_BASE = 128  # a shell reports death by signal N as the exit status 128 + N
_MAX_TEMPORARY_STEM_LENGTH = 48  # at 4 bytes per character, a temporary name stays within the limit of 255 bytes


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Adds `path` to the message of any OSError in the block, since write errors do not name the file."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP raise SystemExit where they would kill the process, so that `finally` clauses run."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread may set a handler
        yield
        return
    unhandled_signals = [number for number in _TERMINATION_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    for number in unhandled_signals:
        signal.signal(number, lambda received, _frame: sys.exit(_SIGNAL_EXIT_BASE + received))
    try:
        yield
    finally:
        for number in unhandled_signals:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which replaces `path` once it is synced to disk. On an error, `path` is unchanged."""
    writer_id = secrets.token_hex(6)
    temporary_path = path.with_name(f".{path.name[:_MAX_TEMPORARY_STEM_LENGTH]}.{writer_id}.partial")
    with add_path_to_errors(path), _exit_on_termination():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def append_json_lines(path: Path, entries: Iterable[object]) -> None:
    """Appends one JSON line for each entry in a single write, after a newline if the file does not end in one."""
    lines = "".join(json.dumps(entry, default=str) + "\n" for entry in entries).encode()
    with add_path_to_errors(path), path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        last_byte = file.read(1)
        if last_byte not in (b"", b"\n"):
            lines = b"\n" + lines
        file.write(lines)
