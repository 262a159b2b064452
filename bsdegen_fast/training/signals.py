"""Stops a run on Ctrl-C, SIGTERM or SIGHUP, at a point from which it can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self


class SignalInterrupt(KeyboardInterrupt):
    """A signal aborted a block in which `StopSignals` allows that."""


def list_termination_signals() -> list[signal.Signals]:
    """SIGTERM, and SIGHUP if the system has it and nohup has not disabled it."""
    hangup = getattr(signal, "SIGHUP", None)
    if hangup is None or signal.getsignal(hangup) is signal.SIG_IGN:
        return [signal.SIGTERM]
    return [signal.SIGTERM, hangup]


class StopSignals(ExitStack):
    """Handles the stop signals inside its `with` block. By default a signal is only recorded.

    Args:
        can_abort_step: whether `allow_interrupt` lets a signal abort its block.

    Attributes:
        received_signal: the number of the last signal, or 0.
    """

    def __init__(self, can_abort_step: bool) -> None:
        super().__init__()
        self.received_signal = 0
        self._can_abort_step = can_abort_step
        self._raises_on_signal = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread receives signals
            for signal_number in (signal.SIGINT, *list_termination_signals()):
                previous_handler = signal.signal(signal_number, self._handle_signal)
                self.callback(signal.signal, signal_number, previous_handler)
        return self

    def _handle_signal(self, signal_number: int, _frame: object = None) -> None:
        self.received_signal = signal_number
        if self._raises_on_signal:
            self._raises_on_signal = False  # a second signal must not interrupt the cleanup
            raise SignalInterrupt

    @contextmanager
    def allow_interrupt(self, force: bool = False) -> Iterator[None]:
        """With `can_abort_step` or `force`, raises `SignalInterrupt` for a signal before or inside the block."""
        try:
            self._raises_on_signal = self._can_abort_step or force
            if self.received_signal:
                self._handle_signal(self.received_signal)
            yield
        finally:
            self._raises_on_signal = False

    def run_until_signal(self, function: Callable[[], None]) -> None:
        """Calls `function`, whose work is optional: a signal skips or aborts it, and no error is raised."""
        with suppress(SignalInterrupt), self.allow_interrupt(force=True):
            function()
