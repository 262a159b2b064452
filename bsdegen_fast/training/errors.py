"""The exceptions that end a run."""

import signal


class RunError(RuntimeError):
    """A run cannot start or continue. The message gives the cause, and the state of the checkpoint."""


class Interrupted(KeyboardInterrupt):
    """A signal ended the run, after a checkpoint was saved."""

    def __init__(self, signal_number: int, step: int) -> None:
        self.signal_number = signal_number
        signal_name = signal.Signals(signal_number).name
        super().__init__(f"stopped by {signal_name} and saved at step {step}; the same command resumes")
