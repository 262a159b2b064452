"""What happens between steps: it schedules the logs, checkpoints and previews, and propagates stop signals."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from tqdm import tqdm

from .config import RunOptions
from .errors import Interrupted, RunError
from .logging import MetricLog, StepBuffer, StepMetrics, open_tensorboard
from .objective import LossTerms
from .optimizers import compute_lr_factor
from .progress import ProgressMonitor, describe_regression
from .run_directory import RunDirectory
from .signals import StopSignals
from .trainer import Trainer

_MAX_BUFFERED_GPU_STEPS = 16  # the host runs this far ahead of the GPU before it reads the losses

_QUICK_MMDS_PER_RUN = 8
_MIN_QUICK_MMD_INTERVAL = 200  # steps

# The default of `RunOptions.checkpoint_every`.
_MIN_CHECKPOINT_INTERVAL_SECONDS = 30.0
_MAX_CHECKPOINT_TIME_FRACTION = 0.02

_MAX_PREVIEW_TIME_FRACTION = 0.04  # of the run's step time, for all previews
_INITIAL_PREVIEW_BUDGET_FRACTION = 0.2  # of that time. The rest accrues as the run advances
_INITIAL_PREVIEW_SECONDS = 2.0  # an estimate, until one has been timed
_MIN_PREVIEW_STEP_RATIO = 1.1  # between consecutive previews, so that a long run writes few images


class Launch(NamedTuple):
    """One call of `train`, once it is ready for its first step."""

    run_directory: RunDirectory
    trainer: Trainer
    options: RunOptions
    description: str  # is stored in each checkpoint
    signals: StopSignals


class RunRecorder(ExitStack):
    """Collects the steps' metrics on every rank. Rank 0 writes them.

    Attributes:
        stop_signal: the number of a signal that any rank has received, or 0. All ranks have the same value.
    """

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        trainer = launch.trainer
        self.stop_signal = 0
        self._trainer = trainer
        self._signals = launch.signals
        self._checkpoint_interval = launch.options.checkpoint_every
        self._quick_mmd_interval = max(trainer.settings.steps // _QUICK_MMDS_PER_RUN, _MIN_QUICK_MMD_INTERVAL)

        distributed = trainer.distributed
        self._writer = None
        if distributed.rank == 0:
            self._writer = self.enter_context(_RunWriter(launch))
        self._max_buffered_steps = _MAX_BUFFERED_GPU_STEPS if distributed.device.type == "cuda" else 1
        self._buffer = StepBuffer(distributed)
        self._buffer.restart_timer()

    def record_step(self, terms: LossTerms) -> None:
        """Logs a step. It also saves a checkpoint and measures the samples when these are due."""
        self._buffer.append(terms)
        step = self._trainer.state.global_step
        is_checkpoint_step = self._checkpoint_interval is not None and step % self._checkpoint_interval == 0
        is_quick_mmd_step = step % self._quick_mmd_interval == 0
        is_phase_end = step == self._trainer.settings.phase_steps[0].stop  # the buffer's steps must have equal terms
        is_buffer_full = len(self._buffer) >= self._max_buffered_steps
        if not (is_checkpoint_step or is_quick_mmd_step or is_phase_end or is_buffer_full):
            return

        self._flush_steps()
        writer = self._writer
        if writer is not None:
            is_checkpoint_time = self._checkpoint_interval is None and time.monotonic() >= writer.next_checkpoint_time
            if is_checkpoint_step or is_checkpoint_time:
                writer.save_checkpoint()
                writer.write_preview_if_due()
            if is_quick_mmd_step:
                writer.log_quick_mmd()
        self._buffer.restart_timer()

    def finish_run(self) -> None:
        """Saves the last checkpoint, and raises `Interrupted` on every rank if a signal ended the run."""
        if len(self._buffer) > 0:
            self._flush_steps()
        stop_signal = self._trainer.distributed.run_on_rank_0(self._write_final_files)
        if stop_signal:
            raise Interrupted(stop_signal, self._trainer.state.global_step)

    def _flush_steps(self) -> None:
        metrics, self.stop_signal = self._buffer.flush(self._signals.received_signal)
        if self._writer is not None:
            self._writer.log_steps(metrics)

    def _write_final_files(self) -> int:
        """Returns the stop signal, which may arrive during this call."""
        assert self._writer is not None
        is_complete = not (self.stop_signal or self._signals.received_signal)
        self._writer.save_checkpoint()
        if is_complete:
            self._writer.log_quick_mmd()
            self._writer.write_preview()
            self._writer.warn_of_regression()
        return self.stop_signal or self._signals.received_signal


class _RunWriter(ExitStack):
    """The output of rank 0: the files in the run directory, TensorBoard and the progress bar."""

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        run_directory = launch.run_directory
        trainer = launch.trainer
        options = launch.options
        self._run_directory = run_directory
        self._trainer = trainer
        self._launch_description = launch.description
        self._signals = launch.signals

        step = trainer.state.global_step
        self._first_step = step
        self._total_step_seconds = 0.0
        self._checkpoint_step = step
        self.next_checkpoint_time = time.monotonic() + _MIN_CHECKPOINT_INTERVAL_SECONDS
        self._preview_step = step
        self._last_preview_seconds = _INITIAL_PREVIEW_SECONDS
        self._total_preview_seconds = 0.0

        tensorboard = None
        if options.tensorboard:
            tensorboard = self.enter_context(open_tensorboard(run_directory.path / "tensorboard", step))
        self._loss_log = MetricLog(run_directory.path / "metrics.jsonl", "loss", step, tensorboard)
        self._monitor = ProgressMonitor(run_directory.path, trainer, self._loss_log, tensorboard)
        if step > 0:  # the model file may be missing, or older than the checkpoint after a crash
            run_directory.write_model(trainer.sampler, trainer.settings, step)

        total = max(trainer.settings.steps, step)
        progress_bar = tqdm(total=total, initial=step, unit="step", mininterval=1, smoothing=0.1, disable=options.quiet)
        self._progress_bar = self.enter_context(progress_bar)
        if step == 0:
            self.log_quick_mmd()

    def log_steps(self, metrics: list[StepMetrics]) -> None:
        """Logs the latest steps, and raises at the first whose loss is not finite."""
        settings = self._trainer.settings
        first_step = self._trainer.state.global_step - len(metrics) + 1
        entries: list[dict[str, Any]] = []
        with self._wrap_run_errors():
            for step, (loss, terms, seconds) in enumerate(metrics, first_step):
                if not math.isfinite(loss):
                    self._loss_log.append(entries)
                    raise FloatingPointError(f"the loss of step {step} is {loss}")
                self._total_step_seconds += seconds
                learning_rate = settings.learning_rate * compute_lr_factor(settings, step - 1)
                entries.append(
                    {"step": step, "loss": loss, **terms, "learning_rate": learning_rate, "seconds": round(seconds, 6)}
                )
            self._loss_log.append(entries)

        postfix = {"loss": entries[-1]["loss"], "mmd": entries[-1]["mmd"]}
        quick_mmd = self._monitor.get_latest_mmd()
        if quick_mmd is not None:
            postfix["quick_mmd"] = quick_mmd
        self._progress_bar.set_postfix(postfix, refresh=False)
        self._progress_bar.update(len(entries))

    def save_checkpoint(self) -> None:
        """Writes the checkpoint and the model file, unless this step is already saved."""
        trainer = self._trainer
        step = trainer.state.global_step
        if step <= self._checkpoint_step:
            return
        start_time = time.monotonic()
        with self._wrap_run_errors():
            self._loss_log.sync_to_disk()  # so that after a power failure the log has each step of the checkpoint
            self._run_directory.write_checkpoint(trainer.state_dict(), trainer.settings, self._launch_description)
            self._checkpoint_step = step
            self._run_directory.write_model(trainer.sampler, trainer.settings, step)
        save_seconds = time.monotonic() - start_time
        interval = max(_MIN_CHECKPOINT_INTERVAL_SECONDS, save_seconds / _MAX_CHECKPOINT_TIME_FRACTION)
        self.next_checkpoint_time = start_time + interval

    def log_quick_mmd(self) -> None:
        with self._wrap_run_errors():
            self._signals.run_until_signal(self._monitor.log_quick_mmd)

    def write_preview_if_due(self) -> None:
        step = self._trainer.state.global_step
        completed_fraction = step / self._trainer.settings.steps
        if completed_fraction >= 1 or step < _MIN_PREVIEW_STEP_RATIO * self._preview_step:
            return
        accrued_fraction = (1 - _INITIAL_PREVIEW_BUDGET_FRACTION) * completed_fraction
        total_budget_seconds = _MAX_PREVIEW_TIME_FRACTION * self._estimate_run_seconds()
        budget_seconds = total_budget_seconds * (_INITIAL_PREVIEW_BUDGET_FRACTION + accrued_fraction)
        required_seconds = 2 * self._last_preview_seconds  # for this preview and the final one
        if self._total_preview_seconds + required_seconds <= budget_seconds:
            self.write_preview()

    def write_preview(self) -> None:
        start_time = time.monotonic()
        with self._wrap_run_errors():
            self._signals.run_until_signal(lambda: self._monitor.write_preview(self._estimate_run_seconds()))
        self._progress_bar.set_description_str(self._monitor.distance_summary, refresh=False)
        self._preview_step = self._trainer.state.global_step
        self._last_preview_seconds = time.monotonic() - start_time
        self._total_preview_seconds += self._last_preview_seconds

    def warn_of_regression(self) -> None:
        message = describe_regression(self._run_directory.path)
        if message is not None:
            self._progress_bar.close()
            print(f"warning: {message}", file=sys.stderr)

    def _estimate_run_seconds(self) -> float:
        """The time of all of the run's steps, extrapolated from those of this launch."""
        timed_step_count = max(self._trainer.state.global_step - self._first_step, 1)
        return self._total_step_seconds / timed_step_count * self._trainer.settings.steps

    @contextmanager
    def _wrap_run_errors(self) -> Iterator[None]:
        """Converts a write error or a divergence to a `RunError` that gives the state of the checkpoint."""
        try:
            yield
        except OSError as error:
            advice = "fix the cause, and the same command resumes"
            raise RunError(f"{error}; {self._describe_checkpoint()}; {advice}") from error
        except FloatingPointError as error:
            advice = "resume with a lower --learning-rate"
            raise RunError(f"training diverged: {error}; {self._describe_checkpoint()}; {advice}") from error

    def _describe_checkpoint(self) -> str:
        if self._checkpoint_step == 0:
            return "no checkpoint was saved"
        return f"the checkpoint of step {self._checkpoint_step} is intact"
