"""Measures the MMD's time and memory on large samples, and its time and error with landmarks or hard data."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import tyro
from measure import (
    Row,
    TimedCall,
    describe_machine,
    get_default_device,
    measure_median_seconds,
    measure_seconds,
    write_json,
)
from torch import Tensor

from bsdegen_fast import MMDLoss, fused_mmd, mmd_test, mmd_witness
from bsdegen_fast.data import DataSettings, load_data
from bsdegen_fast.testing.memory import measure_added_bytes
from bsdegen_fast.testing.mmd import (
    HARD_DATA,
    PAPER_BANDWIDTHS,
    compute_relative_errors,
    compute_value_and_gradients,
    draw_hard_samples,
)

_BATCH_SIZE = 512
_WEIGHTING_COUNT = 10
_WARM_UP_ROWS = 600
_LANDMARK_COUNT = 1024
_CHUNK_ROWS = 10_000
_CHUNK_FEATURES = 128


def _apply_cauchy_kernel(squared_distances: Tensor) -> Tensor:
    return 1 / (1 + squared_distances)


def _warm_up(device: torch.device) -> None:
    """Loads the kernels, and the modules that torch imports for a custom kernel's checkpointing."""
    x, y = torch.randn(2, _WARM_UP_ROWS, 64, device=device)
    compute_value_and_gradients(fused_mmd, x=x, y=y, kernel="laplace")
    compute_value_and_gradients(fused_mmd, x=x, y=y, kernel=_apply_cauchy_kernel)
    MMDLoss(reference=y, landmark_count=8)(x)


def _generate_large_jobs(device: torch.device, n: int, variant_n: int) -> Iterator[tuple[str, TimedCall]]:
    x, y = torch.randn(2, n, 64, device=device)
    yield (
        f"laplace with the median, both gradients, {n:,}×64",
        partial(compute_value_and_gradients, fused_mmd, x=x, y=y, kernel="laplace"),
    )

    reference_step = partial(compute_value_and_gradients, MMDLoss("rbf", reference=y), x=x[:_BATCH_SIZE])
    yield f"`MMDLoss`, {_BATCH_SIZE} rows against {n:,}×64, first step", reference_step
    yield "`MMDLoss`, next step", reference_step

    size = f"{variant_n:,}×16"
    x, y = torch.randn(2, variant_n, 16, device=device)
    x_weights, y_weights = torch.rand(2, _WEIGHTING_COUNT, variant_n, device=device)
    weighted_mmd = partial(fused_mmd, kernel="rbf", x_weights=x_weights, y_weights=y_weights)
    yield f"`mmd_test`, {size}", partial(mmd_test, x, y)
    yield f"`mmd_witness`, {size}", partial(mmd_witness, x, y, y)
    yield f"{_WEIGHTING_COUNT} weightings, {size}", partial(compute_value_and_gradients, weighted_mmd, x=x, y=y)
    yield (
        f"custom kernel, {size}",
        partial(compute_value_and_gradients, fused_mmd, x=x, y=y, kernel=_apply_cauchy_kernel),
    )


def _summarize_chunks(row_count: int, device: torch.device) -> None:
    starts = range(0, row_count, _CHUNK_ROWS)
    chunks = (torch.randn(min(_CHUNK_ROWS, row_count - start), _CHUNK_FEATURES, device=device) for start in starts)
    MMDLoss(reference=chunks, landmark_count=_LANDMARK_COUNT)


def _load_image_rows(split: Literal["train", "test"], device: torch.device) -> Tensor:
    """Returns FashionMNIST, pooled to 196 values in [−1, 1]."""
    images = load_data(DataSettings("fashion-mnist"), split).values.to(device)
    return torch.nn.functional.avg_pool2d(images / 127.5 - 1, 2).flatten(1)


def _measure_landmarks(device: torch.device) -> Row:
    """Uses the default kernel and bandwidths. x is test images, where the exact gradient is near its smallest."""
    x = _load_image_rows("test", device)[:_BATCH_SIZE]
    y = _load_image_rows("train", device)
    losses = []
    summary_seconds = measure_seconds(
        lambda: losses.append(MMDLoss(reference=y, landmark_count=_LANDMARK_COUNT)), device
    )
    step = partial(compute_value_and_gradients, losses[0], x=x)
    exact_step = partial(compute_value_and_gradients, MMDLoss(reference=y), x=x)
    expected = exact_step()["x"]
    error = (step()["x"] - expected).norm() / expected.norm()
    return {
        "name": f"{_BATCH_SIZE} rows, {_LANDMARK_COUNT:,} landmarks for FashionMNIST at {len(y):,}×{y.shape[1]}",
        "summary_seconds": summary_seconds,
        "exact_seconds": measure_median_seconds(exact_step, device),
        "seconds": measure_median_seconds(step, device),
        "gradient_error": float(error),
        "approximation_error": losses[0].approximation_error,
    }


def _measure_once(name: str, job: TimedCall, device: torch.device) -> Row:
    row: Row = {"name": name}

    def time_job() -> None:
        row["seconds"] = measure_seconds(job, device)

    row["added_bytes"] = measure_added_bytes(time_job, device)
    return row


def _measure_hard_data(kind: str, device: torch.device) -> Row:
    """Compares the unbiased estimate, with the paper's kernel and sizes, with the same call in float64."""
    x, y = draw_hard_samples(kind, _BATCH_SIZE, _BATCH_SIZE, 784, device)
    loss = partial(fused_mmd, y=y, bandwidths=PAPER_BANDWIDTHS["multiscale"], unbiased=True)
    compute_results = partial(compute_value_and_gradients, loss, x=x)
    errors = compute_relative_errors(compute_results(), compute_value_and_gradients(loss, x=x.double()))
    return {
        "name": kind,
        "seconds": measure_median_seconds(compute_results, device, min_seconds=0.5),
        "value_error": errors["value"],
        "gradient_error": errors["x"],
    }


def main(
    out: Path = Path("runs/mmd_scale.json"), n: int = 20_000, variant_n: int = 10_000, streamed_n: int = 1_000_000
) -> None:
    """Prints the results and saves them.

    Args:
        out: The results file.
        n: The rows of each sample.
        variant_n: The same for the test, the witness, weightings and a custom kernel.
        streamed_n: The rows of a reference that is summarized from a generator of chunks.
    """
    torch.manual_seed(0)
    device = get_default_device()
    _warm_up(device)
    rows = [_measure_once(name, job, device) for name, job in _generate_large_jobs(device, n, variant_n)]
    streamed_name = f"{_LANDMARK_COUNT:,} landmarks for {streamed_n:,}×{_CHUNK_FEATURES}, from a generator"
    rows.append(_measure_once(streamed_name, partial(_summarize_chunks, streamed_n, device), device))
    rows.append(_measure_landmarks(device))
    hard_data_rows = [_measure_hard_data(kind, device) for kind in HARD_DATA]
    write_json(out, {"machine": describe_machine(device), "rows": rows, "hard_data": hard_data_rows})
    print(*rows, *hard_data_rows, sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
