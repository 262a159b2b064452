"""Compares training in half, in int8 and with sampled drift against full precision.

Each variant trains a small model on FashionMNIST from the same seeds. The score is the MMD² between the test set and
samples, which are always drawn in full precision. A variant passes if its mean score is at most the worst score of
`full`.
"""

import statistics
from dataclasses import asdict, replace
from pathlib import Path

import torch
import tyro
from matplotlib.figure import Figure
from measure import Row, describe_machine, get_default_device, write_json
from torch import Tensor

from bsdegen_fast import BSDEGen, ModelConfig, fused_mmd, rms_distance
from bsdegen_fast.data import DataSettings, load_data
from bsdegen_fast.training import LossSettings, TrainingStep, TrainSettings

_RELATIVE_BANDWIDTHS = (0.1, 0.22, 0.55)
# N = 32 is the shortest path on which lower precisions run. The head keeps its default scale, so that Z contributes
# much of Y_T, as in the paper's model. Dropout is off, because its absence at sampling would dominate the score.
_BASE_SETTINGS = TrainSettings(
    data=DataSettings("fashion-mnist", image_size=14),
    model=ModelConfig(d_x=16, d_w=16, time_steps=32, y0_widths=(64, 128, 128), z_widths=(32, 32, 32), dropout=0.0),
    loss=LossSettings(relative_bandwidths=_RELATIVE_BANDWIDTHS),
    steps=1000,
    batch_size=64,
    optimizer="adam",
    learning_rate=2e-3,
    ema_decay=0.98,
    precision="full",
)
_VARIANTS = {
    "full": _BASE_SETTINGS,
    "half": replace(_BASE_SETTINGS, precision="half"),
    "int8": replace(_BASE_SETTINGS, precision="int8"),
    "int8, 8 drift samples": replace(_BASE_SETTINGS, precision="int8", drift_samples=8),
    "int8, 1 drift sample": replace(_BASE_SETTINGS, precision="int8", drift_samples=1),
}
_TRAINING_SEEDS = (0, 1, 2)
_SAMPLING_SEED = 99
_TEST_IMAGE_COUNT = 4000
_CURVE_POINT_COUNT = 20
_DEFAULT_RESULTS_PATH = Path(__file__).parent / "results/training_parity.json"


def _score_model(model: BSDEGen, test_images: Tensor) -> float:
    scale = float(rms_distance(test_images))
    bandwidths = [scale * multiple for multiple in _RELATIVE_BANDWIDTHS]
    samples = model.sample(_TEST_IMAGE_COUNT, seed=_SAMPLING_SEED)
    return float(fused_mmd(samples, test_images, bandwidths=bandwidths, unbiased=True))


def train_and_score(settings: TrainSettings, images: Tensor, test_images: Tensor, device: torch.device) -> Row:
    step = TrainingStep(settings, images, device)
    losses = torch.stack([step() for _ in range(settings.steps)])
    training_precision = step.model.precision
    model = step.sampler
    model.precision = "full"
    return {
        "seed": settings.seed,
        "ran_in": training_precision,
        "held_out_mmd": _score_model(model, test_images),
        "loss_curve": [float(interval.mean()) for interval in losses.tensor_split(_CURVE_POINT_COUNT)],
        "held_out_mmd_without_z": _score_model(model.without_z(), test_images),
    }


def plot_loss_curves(results: dict[str, list[Row]], steps: int, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    interval_centers = (torch.arange(_CURVE_POINT_COUNT) + 0.5) * steps / _CURVE_POINT_COUNT
    for name, runs in results.items():
        curves = torch.tensor([run["loss_curve"] for run in runs])
        axes.plot(interval_centers, curves.mean(0), label=name)
        axes.fill_between(interval_centers, curves.amin(0), curves.amax(0), alpha=0.15)
    axes.set(xlabel="step", ylabel="training loss: mean and range of the seeds", yscale="log")
    axes.legend()
    figure.savefig(path)


def _print_verdict(name: str, runs: list[Row], full_precision_runs: list[Row]) -> None:
    scores = [run["held_out_mmd"] for run in runs]
    max_score = max(run["held_out_mmd"] for run in full_precision_runs)
    verdict = "passes" if statistics.mean(scores) <= max_score else "FAILS"
    formatted_scores = "  ".join(f"{score:.5f}" for score in scores)
    print(f"{name:24}{formatted_scores}  {verdict}", flush=True)


def main(out: Path = _DEFAULT_RESULTS_PATH, steps: int = _BASE_SETTINGS.steps) -> None:
    device = get_default_device()
    images = load_data(_BASE_SETTINGS.data).values
    test_images = load_data(_BASE_SETTINGS.data, "test").values[:_TEST_IMAGE_COUNT].to(device) / 255
    results: dict[str, list[Row]] = {}
    for name, settings in _VARIANTS.items():
        runs = []
        for seed in _TRAINING_SEEDS:
            runs.append(train_and_score(replace(settings, seed=seed, steps=steps), images, test_images, device))
        if runs[0]["ran_in"] != settings.precision:
            print(f"{name}: omitted, because this device does not support it")
            continue
        results[name] = runs
        _print_verdict(name, runs, results["full"])
    base_settings = asdict(replace(_BASE_SETTINGS, steps=steps))
    write_json(out, {"machine": describe_machine(device), "settings": base_settings, "runs": results})
    plot_loss_curves(results, steps, out.with_suffix(".png"))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
