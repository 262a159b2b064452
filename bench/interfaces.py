"""Times the commands and the public functions, on small and large inputs."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro
from measure import CPU, Row, TimedCall, measure_median_seconds, measure_seconds, write_results
from PIL import Image

import bsdegen_fast
from bsdegen_fast.data import DataSettings, load_data
from bsdegen_fast.training import PRESETS, TrainingStep
from bsdegen_fast.training.run_directory import RunDirectory

Job = tuple[str, TimedCall]

_RUN_NAME = "run"
_JPEG_COUNT = 20_000
_MIN_SECONDS = 0.2
_FIRST_CALLS = {
    "fused_mmd": """
import torch
from bsdegen_fast import fused_mmd
fused_mmd(torch.randn(100, 20, requires_grad=True), torch.randn(90, 20)).backward()
""",
    "fused_euler": """
import torch
from bsdegen_fast import MLP, fused_euler
_, y = fused_euler(torch.randn(100, 4), torch.randn(100, 20), MLP([5, 64, 80]), torch.randn(100, 10, 4))
y.sum().backward()
""",
}


def _run_python(*arguments: object, **environment: str) -> None:
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)


def _generate_command_jobs(directory: Path, full: bool) -> Iterator[Job]:
    """Each job starts a process. The training job writes the run that later jobs read."""
    run_directory = directory / _RUN_NAME
    train = partial(_run_python, "-m", "bsdegen_fast.train")
    sample = partial(_run_python, "-m", "bsdegen_fast.sample")
    evaluate = partial(_run_python, "-m", "bsdegen_fast.evaluate")
    train_one_step = partial(train, "--data", "sample", "--steps", 1, "--device", "cpu")
    sample_run = partial(sample, run_directory, "--count")

    yield "train --help", partial(train, "--help")
    # The empty cache directory forces a build.
    yield (
        "train --steps 1, with the C++ build",
        partial(train_one_step, "--out", directory / "cold", XDG_CACHE_HOME=str(directory)),
    )
    yield "train --steps 1", partial(train_one_step, "--out", run_directory)
    yield "sample --count 10000", partial(sample_run, 10_000, "--out", directory / "a.npy")
    yield "evaluate --no-inception", partial(evaluate, run_directory, "--no-inception")
    if not full:
        return
    for name, program in _FIRST_CALLS.items():
        cache_directory = directory / name
        yield (
            f"first {name}, with the C++ build",
            partial(_run_python, "-c", program, XDG_CACHE_HOME=str(cache_directory)),
        )
    yield "import torch", partial(_run_python, "-c", "import torch")
    yield "import bsdegen_fast", partial(_run_python, "-c", "import bsdegen_fast")
    yield "sample --help", partial(sample, "--help")
    yield "evaluate --help", partial(evaluate, "--help")
    yield "sample --count 64, to a grid", partial(sample_run, 64, "--out", directory / "a.png")
    yield "sample --count 10000, to image files", partial(sample_run, 10_000, "--out", directory / "images")


def _generate_function_jobs(directory: Path) -> Iterator[Job]:
    run_directory = directory / _RUN_NAME
    yield "load", partial(bsdegen_fast.load, run_directory)
    yield "model.sample(1)", partial(bsdegen_fast.load(run_directory).sample, 1)
    x, y = torch.randn(2, 7000, 300)
    yield "mmd_test, 7,000×300", partial(bsdegen_fast.mmd_test, x, y)
    yield "median_distance, 7,000×300", partial(bsdegen_fast.median_distance, x, y)


def _generate_file_jobs(directory: Path) -> Iterator[Job]:
    images = load_data(DataSettings("sample")).values
    for preset in ("quick", "paper"):
        settings = PRESETS[preset]
        state = TrainingStep(replace(settings, batch_size=2), images, CPU).state_dict()
        yield f"checkpoint of {preset}", partial(RunDirectory(directory / preset).write_checkpoint, state, settings, "")

    jpeg_directory = directory / "jpeg"
    jpeg_directory.mkdir()
    photographs = np.random.default_rng(0).integers(256, size=(_JPEG_COUNT, 36, 44, 3), dtype=np.uint8)
    for index, pixels in enumerate(photographs):
        Image.fromarray(pixels).save(jpeg_directory / f"{index}.jpg")
    yield f"load_data, {_JPEG_COUNT:,} JPEG files of 36×44", partial(load_data, DataSettings(str(jpeg_directory)))


def _generate_mmd_jobs() -> Iterator[Job]:
    for n, d in ((50, 3), (7000, 300)):
        x, y = torch.randn(2, n, d)
        yield f"fused_mmd, {n:,}×{d}", partial(bsdegen_fast.fused_mmd, x, y)
        yield f"rms_distance, {n:,}×{d}", partial(bsdegen_fast.rms_distance, x, y)
        yield f"MMDLoss with a reference, {n:,}×{d}", partial(bsdegen_fast.MMDLoss(reference=y), x)
    x, y = torch.randn(2, 50, 3)
    yield "mmd_test, 50×3", partial(bsdegen_fast.mmd_test, x, y)
    yield "median_distance, 50×3", partial(bsdegen_fast.median_distance, x, y)


def _generate_euler_jobs() -> Iterator[Job]:
    d_w = 6
    for batch, steps, d_y in ((5, 7, 3), (300, 90, 500)):
        x = torch.randn(batch, d_w)
        y = torch.randn(batch, d_y)
        z = torch.randn(batch, d_y, d_w)
        dw = torch.randn(batch, steps, d_w)
        z_net = bsdegen_fast.MLP([d_w + 1, 96, d_y * d_w])
        sizes = f"batch {batch}, d_Y {d_y}"
        yield f"fused_euler, {sizes}, N {steps}", partial(bsdegen_fast.fused_euler, x, y, z_net, dw)
        yield f"fused_euler_step, {sizes}", partial(bsdegen_fast.fused_euler_step, x, y, z, dw[:, 0], 0.1)


def _generate_additional_function_jobs(directory: Path) -> Iterator[Job]:
    yield "model.sample(10000)", partial(bsdegen_fast.load(directory / _RUN_NAME).sample, 10_000)
    yield from _generate_file_jobs(directory)
    yield from _generate_mmd_jobs()
    yield from _generate_euler_jobs()


def _measure_function(name: str, function: TimedCall) -> Row:
    first_seconds = measure_seconds(function, CPU)
    seconds = measure_median_seconds(function, CPU, _MIN_SECONDS)
    return {"name": name, "seconds": seconds, "first_seconds": first_seconds}


def _measure_jobs(directory: Path, full: bool) -> Iterator[Row]:
    _run_python("-c", "import bsdegen_fast")  # fills the page cache, which would otherwise slow the first job
    for name, command in _generate_command_jobs(directory, full):
        yield {"name": name, "seconds": measure_seconds(command, CPU)}
    for job in _generate_function_jobs(directory):
        yield _measure_function(*job)
    if full:
        for job in _generate_additional_function_jobs(directory):
            yield _measure_function(*job)


def main(out: Path = Path("interfaces.json"), full: bool = False) -> None:
    """Times the main commands and functions on the CPU, in about a minute.

    Args:
        out: The results file.
        full: Time every command and public function.
    """
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for row in _measure_jobs(Path(directory), full):
            first_call = f"  (first call {row['first_seconds']:.5f} s)" if "first_seconds" in row else ""
            print(f"{row['name']:<48}{row['seconds']:10.5f} s{first_call}", flush=True)
            rows.append(row)
    write_results(out, CPU, rows)


if __name__ == "__main__":
    tyro.cli(main)
