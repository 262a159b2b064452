"""Downloads a file atomically, and once for all processes."""

import logging
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..files import write_atomically
from ..locks import hold_lock
from .errors import DataError, get_error_message

TIMEOUT_SECONDS = 15.0  # to connect, and between two reads
RETRY_DELAY_SECONDS = (1.0, 4.0)
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


class DownloadError(DataError):
    """A named data set is not on disk, and its download failed."""


@contextmanager
def lock_download_directory(directory: Path) -> Iterator[None]:
    """Creates `directory` and locks it against other processes. The lock is released if this process dies."""

    def print_wait_message() -> None:
        print(f"Waiting for another process's download to {directory}", file=sys.stderr)

    try:
        directory.mkdir(parents=True, exist_ok=True)
        with hold_lock(directory / ".lock", on_wait=print_wait_message):
            yield
    except OSError as error:
        message = get_error_message(error)
        raise DownloadError(f"{directory}: {message}; choose another directory with --download-dir") from error


def download_file(urls: Sequence[str], md5: str, target: Path) -> None:
    """Downloads `target` from the first of `urls` that works, unless it exists with that checksum.

    The caller must hold `lock_download_directory`.
    """
    failures = []
    for url in urls:
        try:
            _download_with_retries(url, md5, target)
            return
        except (OSError, ValueError) as error:  # pooch raises ValueError for a wrong checksum
            message = " ".join(get_error_message(error).split())
            failures.append(f"{url} ({message:.200})")
    raise DownloadError(f"{target}: could not download {' or '.join(failures)}")


def _download_with_retries(url: str, md5: str, target: Path) -> None:
    import pooch  # torchvision's downloader has no timeout, and is not atomic

    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT_SECONDS)
    for delay in (*RETRY_DELAY_SECONDS, None):
        try:
            pooch.retrieve(url, f"md5:{md5}", target.name, target.parent, _reset_file_mode, downloader)
            return
        except OSError as error:
            if delay is None or not _is_transient(error):
                raise
            time.sleep(delay)


def _is_transient(error: Exception) -> bool:
    """Returns whether the server was busy or the transfer broke.

    A connection error is not transient, so that an offline run starts without delay.
    """
    from requests.exceptions import ChunkedEncodingError, HTTPError

    if isinstance(error, HTTPError) and error.response is not None:
        return error.response.status_code in _TRANSIENT_STATUS_CODES
    return isinstance(error, ChunkedEncodingError)


def _reset_file_mode(path: str, action: str, _pooch: object) -> str:
    """Replaces a download, which has the private mode of pooch's temporary file, by a copy that follows the umask."""
    if action != "fetch":  # pooch's action for a file that already existed
        with write_atomically(Path(path)) as copy, open(path, "rb") as original:
            shutil.copyfileobj(original, copy)
    return path
