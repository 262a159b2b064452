"""Times a training step of the default preset: on each CPU backend, and while another process uses a core."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import tyro
from measure import CPU, Row, describe_machine, measure_median_seconds, write_results

from bsdegen_fast.backends import Backend
from bsdegen_fast.data import DataSettings, load_data
from bsdegen_fast.training import PRESETS, TrainingStep

_WARM_UP_STEPS = 3


@contextmanager
def _run_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _measure_step(name: str, thread_count: int, min_seconds: float, backend: Backend = "auto") -> Row:
    torch.set_num_threads(thread_count)
    images = load_data(DataSettings("sample")).values
    step = TrainingStep(PRESETS["quick"], images, CPU, backend=backend)
    for _ in range(_WARM_UP_STEPS):
        step()
    seconds = measure_median_seconds(step, CPU, min_seconds)
    print(f"{name:<28} {thread_count} threads {1e3 * seconds:6.1f} ms", flush=True)
    return {"name": name, "threads": thread_count, "seconds": seconds}


def main(out: Path | None = None, seconds: float = 3.0) -> None:
    """Times a step of the `quick` preset on the bundled images.

    Args:
        out: The results file.
        seconds: The duration of each measurement.
    """
    print(describe_machine(CPU))
    max_threads = torch.get_num_threads()
    thread_counts = sorted({1, max_threads})
    rows = [_measure_step("C++", count, seconds) for count in thread_counts]
    with _run_busy_process():
        rows += [_measure_step("C++, with one busy process", count, seconds) for count in thread_counts]
    rows.append(_measure_step("PyTorch backend", max_threads, seconds, backend="torch"))
    if out is not None:
        write_results(out, CPU, rows)


if __name__ == "__main__":
    tyro.cli(main)
