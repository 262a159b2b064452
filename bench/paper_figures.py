"""Reproduces the paper's figures with the `paper` preset: python bench/paper_figures.py

Each run has a directory under --out, so the same command resumes where it stopped.
"""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import tyro
from matplotlib.figure import Figure
from measure import get_default_device, read_json_lines

from bsdegen_fast.training import PRESETS, RunOptions, TrainSettings, train

Part = Literal["losses", "samples", "parity"]

_BASE_SETTINGS = {
    "gpu": PRESETS["paper"],
    "cpu": PRESETS["paper"].changed(batch_size=64, drift_samples=8, steps=26_000),
}
# (precision, drift_samples)
_PARITY_VARIANTS = {
    "full": ("full", None),
    "int8": ("int8", None),
    "int8, 8 drift samples": ("int8", 8),
}
_MAX_PRINTED_INTERVALS = 6


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


def _read_curve(path: Path, key: str, max_length: int | None = None) -> Curve:
    entries = read_json_lines(path)[:max_length]
    steps = np.array([entry["step"] for entry in entries])
    values = np.array([entry[key] for entry in entries])
    return Curve(steps, values)


def _train_and_read_losses(settings: TrainSettings, run_directory: Path) -> Curve:
    model = train(settings, run_directory, RunOptions(quiet=True))
    if settings.precision not in ("auto", model.precision):
        raise SystemExit(f"this device does not support precision={settings.precision!r}")
    return _read_curve(run_directory / "metrics.jsonl", "loss", settings.steps)


def _plot_panels(panels: dict[str, dict[str, Curve]], y_label: str, path: Path) -> None:
    figure = Figure(figsize=(5 * len(panels), 3.5), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        for label, curve in curves.items():
            axes.plot(curve.steps, curve.values, label=label, linewidth=0.8)
        axes.set(title=title, xlabel="step", ylabel=y_label)
        axes.legend()
    figure.savefig(path)
    print(f"Wrote {path}", flush=True)


def plot_losses(datasets: dict[str, TrainSettings], steps: int, seed_count: int, output_directory: Path) -> None:
    panels = {}
    for name, settings in datasets.items():
        curves = {}
        for seed in range(seed_count):
            run_settings = settings.changed(steps=steps, seed=seed)
            curves[f"seed {seed}"] = _train_and_read_losses(run_settings, output_directory / f"{name}-seed-{seed}")
        panels[name] = curves
    _plot_panels(panels, "MMD²", output_directory / "losses.png")


def plot_parity(datasets: dict[str, TrainSettings], steps: int, output_directory: Path) -> None:
    panels = {}
    for name, settings in datasets.items():
        curves = {}
        for label, (precision, drift_samples) in _PARITY_VARIANTS.items():
            run_settings = settings.changed(steps=steps, precision=precision, drift_samples=drift_samples)
            run_directory = output_directory / f"{name}-{precision}-{drift_samples or 'all'}"
            curves[label] = _train_and_read_losses(run_settings, run_directory)
            intervals = np.array_split(curves[label].values, min(steps, _MAX_PRINTED_INTERVALS))
            mean_losses = [f"{losses.mean():.3e}" for losses in intervals]
            print(f"{name}, {label}: mean loss of each interval", *mean_losses, flush=True)
        panels[name] = curves
    _plot_panels(panels, "MMD²", output_directory / "parity.png")


def plot_samples(datasets: dict[str, TrainSettings], steps: int | None, output_directory: Path) -> None:
    panels = {}
    for name, settings in datasets.items():
        run_directory = output_directory / f"{name}-seed-0"  # resumes the first run of plot_losses
        train(settings.changed(steps=steps or settings.steps), run_directory)
        print(f"Wrote {run_directory / 'samples.png'}")
        panels[name] = {"samples": _read_curve(run_directory / "distances.jsonl", "quick_distance")}
    _plot_panels(panels, "quick distance", output_directory / "distances.png")


def main(
    parts: tuple[Part, ...] = ("losses", "samples"),
    /,
    size: Literal["cpu", "gpu"] | None = None,
    data: tuple[str, ...] = ("mnist", "fashion-mnist"),
    seeds: int = 4,
    first_steps: int = 1000,
    steps: int | None = None,
    batch_size: int | None = None,
    out: Path = Path("runs/paper-figures"),
) -> None:
    """Reproduces the paper's figures.

    Args:
        parts: losses plots the first steps of several seeds. samples draws a grid after a long run, and plots its quick
            distance. parity plots the first steps of one seed in full precision, in int8 and with sampled drift.
        size: gpu is the paper's run on one rank. cpu has batch 64, 8 drift samples and 26,000 steps. The default
            depends on whether there is a GPU.
        data: The datasets.
        seeds: The number of seeds for losses.
        first_steps: The number of steps for losses and parity.
        steps: The number of steps for samples. The default depends on --size.
        batch_size: The batch size. The default depends on --size.
        out: The directory for the runs and the figures.
    """
    if size is None:
        size = "gpu" if get_default_device().type == "cuda" else "cpu"
    settings = _BASE_SETTINGS[size]
    if batch_size:
        settings = settings.changed(batch_size=batch_size)
    output_directory = out / f"{size}-{settings.batch_size}"
    datasets = {Path(source).name: settings.changed(data=source) for source in data}
    if "losses" in parts:
        plot_losses(datasets, first_steps, seeds, output_directory)
    if "parity" in parts:
        plot_parity(datasets, first_steps, output_directory)
    if "samples" in parts:
        plot_samples(datasets, steps, output_directory)


if __name__ == "__main__":
    tyro.cli(main)
