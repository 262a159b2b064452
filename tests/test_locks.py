"""The lock excludes a second live holder, and is released when its holder dies, with or without flock."""

import errno
import os
import shutil
import time

import pytest

from bsdegen_fast import locks
from bsdegen_fast.locks import LockHeldError, hold_lock, is_lock_lost


@pytest.fixture
def disable_flock(monkeypatch):
    def patch_flock(error_number):
        def raise_error(*_):
            raise OSError(error_number, os.strerror(error_number))

        monkeypatch.setattr("fcntl.flock", raise_error)
        monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)

    return patch_flock


@pytest.mark.parametrize("error_number", [None, errno.ENOSYS, errno.ENOLCK, 524])
def test_lock_excludes_a_second_holder_until_released(tmp_path, disable_flock, error_number):
    if error_number:
        disable_flock(error_number)
    with hold_lock(tmp_path / ".lock"), pytest.raises(LockHeldError, match=r"\.lock"):
        hold_lock(tmp_path / ".lock", blocking=False).__enter__()
    with hold_lock(tmp_path / ".lock", blocking=False) as lock:
        assert lock.is_locked


def test_lease_of_a_dead_process_on_another_host_expires(tmp_path, disable_flock, monkeypatch):
    disable_flock(errno.ENOSYS)
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "node-1")
        with hold_lock(tmp_path / "live"):
            shutil.copy(tmp_path / "live.lease", tmp_path / "dead.lease")
    waits = []
    with hold_lock(tmp_path / "dead", blocking=False, on_wait=lambda: waits.append(True)) as lock:
        assert lock.is_locked
    assert waits == [True]


def test_holder_detects_a_lost_lease(tmp_path, disable_flock):
    disable_flock(errno.ENOLCK)
    with hold_lock(tmp_path / ".lock") as lock:
        assert not is_lock_lost(lock)
        (tmp_path / ".lock.lease").unlink()
        deadline = time.monotonic() + 60
        while not is_lock_lost(lock):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_other_lock_errors_propagate(tmp_path, disable_flock):
    disable_flock(errno.EIO)
    with pytest.raises(OSError, match="Input/output error"), hold_lock(tmp_path / ".lock"):
        pass
