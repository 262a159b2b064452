"""A signal that ends a process while it writes a file leaves the old file, and no partial one."""

import signal

import pytest

from bsdegen_fast.files import write_atomically


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_termination_signal_removes_temporary_file(tmp_path, signal_number):
    path = tmp_path / "rows.csv"
    path.write_text("old")
    previous_handler = signal.signal(signal_number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit) as caught, write_atomically(path):
            assert signal.getsignal(signal_number) is not signal.SIG_DFL  # or the signal would end the test run
            signal.raise_signal(signal_number)
        assert signal.getsignal(signal_number) is signal.SIG_DFL
    finally:
        signal.signal(signal_number, previous_handler)
    assert caught.value.code == 128 + signal_number
    assert {file: file.read_text() for file in tmp_path.iterdir()} == {path: "old"}
