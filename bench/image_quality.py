"""Trains a GAN and a flow-matching model for as long as a BSDE-Gen run's steps took, and scores all three.

    python -m bsdegen_fast.train --data DATA --seed 1 --out RUN && python bench/image_quality.py RUN

Give both commands the same device and number of threads. On a GPU, train with --no-cuda-graphs, as the baselines do.
It needs the extra `pretrained`.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
import tyro
from measure import Row, describe_machine, get_default_device, measure_seconds, read_json_lines, write_json
from peers.images import GAN, FlowMatching, FlowSettings, GANSettings
from torch import Tensor
from torchvision.utils import save_image

from bsdegen_fast import BSDEGen, load
from bsdegen_fast.backends.allocator import keep_freed_memory
from bsdegen_fast.data import Dataset, DataSettings, load_data
from bsdegen_fast.evaluation import compare_samples
from bsdegen_fast.evaluation.rows import scale_pixels
from bsdegen_fast.files import write_atomically
from bsdegen_fast.training import EMA, TrainSettings, read_settings

Baseline = GAN | FlowMatching

_BASELINE_BUILDERS: dict[str, Callable[[tuple[int, ...]], Baseline]] = {
    "GAN": partial(GAN, settings=GANSettings()),
    "flow matching": partial(FlowMatching, settings=FlowSettings()),
}
_MIN_KEPT_SAMPLE_COUNT = 10_000  # the default count of `evaluate`
_EMA_DECAY = 0.99
_SAMPLING_CHUNK_SIZE = 100
_TIMED_SAMPLE_COUNT = 1000
_GRID_COLUMNS = 16
_GRID_ROWS_PER_MODEL = 2


class TrainedModel(NamedTuple):
    draw_images: Callable[[int], Tensor]  # from a count to uint8 images
    step_count: int


class SampleSet(NamedTuple):
    images: Tensor  # uint8
    step_count: int
    sampling_seconds: float  # for _TIMED_SAMPLE_COUNT samples


def _draw_bsdegen_images(model: BSDEGen, count: int) -> Tensor:
    return torch.cat(list(model.export_chunks(count)))


def _draw_baseline_images(model: Baseline, count: int) -> Tensor:
    chunks = [model.sample(_SAMPLING_CHUNK_SIZE) for _ in range(0, count, _SAMPLING_CHUNK_SIZE)]
    pixels = torch.cat(chunks)[:count]
    return pixels.clamp(-1, 1).add(1).mul(127.5).round().byte()


def train_baseline(model: Baseline, images: Tensor, seconds: float) -> TrainedModel:
    """Trains for `seconds`, with learning rates that decay linearly to 0 over the second half."""
    batch_size = model.settings.batch_size
    model.accumulate_gradients(scale_pixels(images[:batch_size]))  # an untimed warm-up, as in `train`
    model.zero_grad()
    optimizers = model.build_optimizers()
    initial_rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
    ema = EMA(cast(BSDEGen, model), _EMA_DECAY)

    step_count = 0
    progress = 0.0
    start = time.perf_counter()
    while progress < 1:
        indices = torch.randint(len(images), (batch_size,), device=images.device)
        model.accumulate_gradients(scale_pixels(images[indices]))
        for optimizer, initial_rate in zip(optimizers, initial_rates, strict=True):
            optimizer.param_groups[0]["lr"] = initial_rate * min(2 * (1 - progress), 1)
            optimizer.step()
            optimizer.zero_grad()
        step_count += 1
        ema.update(step_count)
        progress = (time.perf_counter() - start) / seconds

    averaged_model = cast(Baseline, ema.model)
    averaged_model.train(isinstance(model, GAN))  # the GAN's batch norm samples with batch statistics
    return TrainedModel(partial(_draw_baseline_images, averaged_model), step_count)


def _collect_samples(model: TrainedModel, count: int, device: torch.device) -> SampleSet:
    with torch.no_grad():
        images = model.draw_images(count).cpu()
        sampling_seconds = measure_seconds(partial(model.draw_images, _TIMED_SAMPLE_COUNT), device)
    return SampleSet(images, model.step_count, sampling_seconds)


def _read_samples(path: Path, count: int) -> SampleSet | None:
    """Returns None unless `path` has `count` samples."""
    if not path.exists():
        return None
    with np.load(path) as file:
        images = torch.from_numpy(file["images"])
        samples = SampleSet(images, int(file["step_count"]), float(file["sampling_seconds"]))
    return samples if len(images) >= count else None


def _load_baseline_samples(
    name: str, train: Dataset, seconds: float, seed: int, count: int, directory: Path
) -> SampleSet:
    """Trains the baseline, unless `directory` has its samples for the same data, time, seed and processor count."""
    device = get_default_device()
    processors = f"{torch.get_num_threads()}threads" if device.type == "cpu" else device.type
    path = directory / f"{name.replace(' ', '_')}-{train.fingerprint()}-{seconds:.0f}s-{processors}-seed{seed}.npz"
    samples = _read_samples(path, count)
    if samples is not None:
        return samples

    directory.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    baseline = _BASELINE_BUILDERS[name](tuple(train.values.shape[1:])).to(device)
    model = train_baseline(baseline, train.values.to(device), seconds)
    samples = _collect_samples(model, max(count, _MIN_KEPT_SAMPLE_COUNT), device)
    with write_atomically(path) as file:
        np.savez(
            file,
            images=samples.images.numpy(),
            step_count=samples.step_count,
            sampling_seconds=samples.sampling_seconds,
        )
    return samples


def _score_samples(samples: SampleSet, count: int, train: Dataset, test: Dataset, settings: TrainSettings) -> Row:
    report = compare_samples(
        samples.images[:count],
        test,
        train=train,
        settings=DataSettings(layout="channels-first"),
        dinov2=True,
        feature_extractor=settings.loss.feature_extractor,
        device=get_default_device(),
    )
    scores: Row = {"steps": samples.step_count}
    for metric, columns in report.figures.items():
        scores[metric] = columns["samples"]
    scores[f"seconds for {_TIMED_SAMPLE_COUNT:,} samples"] = samples.sampling_seconds
    return scores


def main(
    run: Path,
    /,
    count: int = 2000,
    out: Path | None = None,
    seconds: float | None = None,
    samples_directory: Path | None = None,
) -> None:
    """Compares a run with the two baselines.

    Args:
        run: A finished run on images that have a test split.
        count: The number of samples from each model. FID decreases with it, and KID does not.
        out: The results file, in the run by default. A PNG of the same name has two rows from each model.
        seconds: The training time of each baseline, by default that of the run's steps.
        samples_directory: Keeps the baselines' samples, so that each is trained once. By default, RUN/baselines.
    """
    device = get_default_device()
    settings = read_settings(run)
    results_path = out or run / "baselines.json"
    train = load_data(settings.data)
    test = load_data(settings.data, "test")
    training_log = read_json_lines(run / "metrics.jsonl")
    training_seconds = sum(entry["seconds"] for entry in training_log)
    baseline_seconds = seconds or training_seconds

    keep_freed_memory()
    model = TrainedModel(partial(_draw_bsdegen_images, load(run).to(device)), len(training_log))
    sample_sets = {"BSDE-Gen": _collect_samples(model, count, device)}
    directory = samples_directory or run / "baselines"
    for name in _BASELINE_BUILDERS:
        sample_sets[name] = _load_baseline_samples(name, train, baseline_seconds, settings.seed, count, directory)

    scores = {}
    for name, samples in sample_sets.items():
        scores[name] = _score_samples(samples, count, train, test, settings)
        print(f"{name:14}", ", ".join(f"{metric} {value:.4g}" for metric, value in scores[name].items()), flush=True)

    results = {
        "machine": describe_machine(device),
        "training seconds": training_seconds,
        "baseline training seconds": baseline_seconds,
        "samples": count,
        "models": scores,
    }
    write_json(results_path, results)
    grid_images = [samples.images[: _GRID_COLUMNS * _GRID_ROWS_PER_MODEL] for samples in sample_sets.values()]
    save_image(torch.cat(grid_images) / 255, results_path.with_suffix(".png"), nrow=_GRID_COLUMNS)


if __name__ == "__main__":
    tyro.cli(main)
