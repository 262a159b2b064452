"""Measures a run's progress: the quick MMD, the quick distance, sample images and loss curves."""

import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..evaluation.plots import render_curves, render_preview
from ..evaluation.quick import QuickDistance, QuickMMD
from ..files import write_atomically
from ..model.context import use_default_context
from .logging import MetricLog
from .trainer import Trainer

_QUICK_MMD_FILE = "quick_mmd.jsonl"
_MIN_ROW_COUNT = 4  # of data that can be measured
_MIN_RUN_STEPS = 20  # a shorter run would spend most of its time on the quick MMD
_DISTANCE_TIME_FRACTION = 0.003  # of the run's step time, for one quick distance

# A run has regressed if its last quick MMD exceeds the ratio times its best, plus the margin. Real data scores 0, with
# a standard deviation of up to 0.005.
_REGRESSION_RATIO = 2.0
_REGRESSION_MARGIN = 0.03
_CLASS_MARGIN = 0.3  # likewise for the worst class against the median class. Untrained models score 0.5 to 0.7


class ProgressMonitor:
    """Samples from the EMA model, and writes the metrics and images to `directory`."""

    def __init__(self, directory: Path, trainer: Trainer, loss_log: MetricLog, tensorboard: Any) -> None:
        self._directory = directory
        self._trainer = trainer
        self._loss_log = loss_log
        self._tensorboard = tensorboard
        step = trainer.state.global_step
        self._distance_log = MetricLog(directory / "distances.jsonl", "quick_distance", step, tensorboard)
        self._mmd_log = MetricLog(directory / _QUICK_MMD_FILE, "quick_mmd", step, tensorboard)
        self._has_enough_rows = len(trainer.batches.raw_values) >= _MIN_ROW_COUNT
        self._context = trainer.batches.draw_preview_context()
        self._quick_mmd: QuickMMD | None = None
        self._quick_distance: QuickDistance | None = None
        self.distance_summary = ""

    def get_latest_mmd(self) -> float | None:
        values = self._mmd_log.series["quick_mmd"]
        return values[max(values)] if values else None

    def log_quick_mmd(self) -> None:
        trainer = self._trainer
        step = trainer.state.global_step
        if trainer.settings.steps < _MIN_RUN_STEPS or not self._has_enough_rows:
            return
        if step in self._mmd_log.series["quick_mmd"]:
            return
        if self._quick_mmd is None:
            self._quick_mmd = QuickMMD(trainer.sampler, trainer.batches.raw_values, trainer.batches.raw_labels)

        with use_default_context(trainer.sampler.context_scaler, self._context):
            class_mmds = self._quick_mmd.measure()
        _require_finite(*class_mmds)
        entry = {"step": step, "quick_mmd": statistics.fmean(class_mmds)}
        if len(class_mmds) > 1:
            entry["worst_class"] = max(class_mmds)
            entry["median_class"] = statistics.median_low(class_mmds)
        self._mmd_log.append([entry])

    def write_preview(self, run_seconds: float) -> None:
        """Writes sample images, the quick distance and the curves. `run_seconds` estimates the time of all steps."""
        with use_default_context(self._trainer.sampler.context_scaler, self._context):
            self._write_samples()
            self._log_quick_distance(_DISTANCE_TIME_FRACTION * run_seconds)
        curves = render_curves(self._loss_log.series, self._distance_log.series | self._mmd_log.series)
        _write_file(self._directory / "loss.png", curves)

    def _write_samples(self) -> None:
        step = self._trainer.state.global_step
        image = render_preview(self._trainer.sampler, self._trainer.batches.raw_values)
        image_path = self._directory / "samples" / f"step-{step:07}.png"
        _write_file(image_path, image)
        _write_file(self._directory / "samples.png", image)
        if self._tensorboard is not None:
            pixels = np.array(Image.open(image_path).convert("RGB"))
            self._tensorboard.add_image("samples", pixels, step, dataformats="HWC")

    def _log_quick_distance(self, budget_seconds: float) -> None:
        trainer = self._trainer
        step = trainer.state.global_step
        if not self._has_enough_rows or step in self._distance_log.series["quick_distance"]:
            return
        if self._quick_distance is None:
            self._quick_distance = QuickDistance(trainer.sampler, trainer.batches.raw_values, budget_seconds)

        distance = self._quick_distance.measure()
        _require_finite(distance)
        baseline = self._quick_distance.baseline
        entry = {"step": step, "quick_distance": distance, "floor": baseline, "samples": self._quick_distance.count}
        self._distance_log.append([entry])
        self.distance_summary = f"quick distance {distance:.1f} (real data {baseline:.1f})"


def _require_finite(*metrics: float) -> None:
    if not all(math.isfinite(metric) for metric in metrics):
        raise FloatingPointError("the samples are too large to measure")


def _write_file(path: Path, contents: bytes) -> None:
    with write_atomically(path) as file:
        file.write(contents)


def describe_regression(run_directory: Path) -> str | None:
    """A message if the run's last quick MMD is far above its best, or one class's is far above the median class's."""
    series = MetricLog(run_directory / _QUICK_MMD_FILE, "quick_mmd").series
    mmds = series["quick_mmd"]
    if not mmds:
        return None
    last_step = max(mmds)
    best_step = min(mmds, key=mmds.__getitem__)
    worst_class_mmd = series["worst_class"].get(last_step, 0)
    median_class_mmd = series["median_class"].get(last_step, 0)
    if mmds[last_step] > _REGRESSION_RATIO * max(mmds[best_step], 0) + _REGRESSION_MARGIN:
        cause = f"rose from {mmds[best_step]:.3f} at step {best_step} to {mmds[last_step]:.3f} at step {last_step}"
    elif worst_class_mmd > _REGRESSION_RATIO * max(median_class_mmd, 0) + _CLASS_MARGIN:
        cause = f"is {worst_class_mmd:.3f} for one class, and {median_class_mmd:.3f} for the median class"
    else:
        return None
    return f"training diverged: the quick MMD from the data {cause}; train a new run with a lower --learning-rate"
