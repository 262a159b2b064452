"""A lock between processes that also works on cluster file systems without flock."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

LEASE_SECONDS = 30.0  # a lease that its holder has not renewed for this long has expired
_EXPIRY_MARGIN = 1.2  # times LEASE_SECONDS: how long a non-blocking call waits for a lease to expire
_LINUX_ENOTSUPP = 524  # a kernel-internal code, which Cray DVS and some NFS servers return
_FLOCK_UNSUPPORTED = frozenset({errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, _LINUX_ENOTSUPP})


class LockHeldError(Exception):
    """Another process holds the lock. The message is the lock file's path."""


@contextmanager
def hold_lock(
    path: Path, *, blocking: bool = True, on_wait: Callable[[], object] | None = None
) -> Iterator[filelock.BaseFileLock]:
    """Holds an exclusive lock for the block. It is released even if the holder is killed.

    Where the file system has no flock, the lock is a lease in `PATH.lease` that a thread renews.

    Args:
        path: the lock file.
        blocking: waits for a live holder. With False, such a holder raises `LockHeldError`.
        on_wait: called once before any waiting.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    expiry_timeout = 0.0
    try:
        is_acquired = _try_acquire(lock, timeout=0)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        lock = filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
        expiry_timeout = _EXPIRY_MARGIN * LEASE_SECONDS
        is_acquired = _try_acquire(lock, timeout=0)
    if not is_acquired and (blocking or expiry_timeout):
        if on_wait is not None:
            on_wait()
        is_acquired = _try_acquire(lock, timeout=-1 if blocking else expiry_timeout)
    if not is_acquired:
        raise LockHeldError(lock.lock_file)
    try:
        yield lock
    finally:
        lock.release()


def is_lock_lost(lock: filelock.BaseFileLock) -> bool:
    """Whether a lease expired and passed to another process, as it can while its holder is suspended."""
    return getattr(lock, "compromise", None) is not None


def _try_acquire(lock: filelock.BaseFileLock, timeout: float) -> bool:
    try:
        lock.acquire(timeout=timeout)
    except filelock.Timeout:
        return False
    return True
