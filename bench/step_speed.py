"""Times the training step and sampling against their baselines: python bench/step_speed.py [PART ...]"""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal

import torch
import tyro
from measure import Row, describe_machine, get_default_device, write_results
from workloads import small_solvers, training_step

from bsdegen_fast.testing.euler import Problem

Part = Literal["paper", "errors", "sampling", "scaling", "shapes", "stepwise", "small"]

_CASE_BUILDERS = {
    "paper": training_step.build_paper_cases,
    "sampling": training_step.build_sampling_cases,
    "scaling": training_step.build_scaling_cases,
    "shapes": training_step.build_shape_cases,
    "stepwise": training_step.build_stepwise_cases,
}


def _measure_in_subprocesses(cases: list[training_step.StepCase], device: torch.device) -> Iterator[Row]:
    """Runs each case in a new process, so that no earlier case raises its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in cases:
            try:
                yield pool.submit(training_step.measure_case, case, device).result()
            except torch.OutOfMemoryError:
                yield {**case.to_row(), "error": "out of memory"}


def measure_part(part: Part, problem: Problem, device: torch.device) -> Iterator[Row]:
    if part == "errors":
        return training_step.measure_errors(problem, device)
    if part == "small":
        return small_solvers.measure_cases(device)
    return _measure_in_subprocesses(_CASE_BUILDERS[part](problem, device), device)


def _format_result(row: Row) -> str:
    if "error" in row:
        return row["error"]
    if "gradient_error" in row:
        return f"values {row['value_error']:.1e}  gradients {row['gradient_error']:.1e}"
    if "baseline_seconds" in row:
        speedup = min(row["baseline_seconds"].values()) / row["seconds"]
        return f"{1e3 * row['seconds']:7.2f} ms, {speedup:.2f} times as fast as plain PyTorch"
    return f"{row['seconds']:9.4f} s {row['peak_gb']:6.2f} GB"


def format_row(row: Row) -> str:
    sizes = "batch {batch:<4} N {steps:<3} d_Y {d_y:<4} d_W {d_w:<3} width {width:<4}".format(**row)
    return f"{row['case']:<36} {sizes} {_format_result(row)}"


def main(parts: tuple[Part, ...] = ("paper", "errors"), /, batch_size: int = 512, out: Path | None = None) -> None:
    """Times the training step.

    Args:
        parts: What to measure.
        batch_size: The literal loop needs about 23 MB for each sample.
        out: The directory for the results, step_PART.json.
    """
    device = get_default_device()
    print(describe_machine(device))
    for part in parts:
        print(f"\n{part}")
        rows = []
        for row in measure_part(part, Problem(batch=batch_size), device):
            print(format_row(row), flush=True)
            rows.append(row)
        if out is not None:
            write_results(out / f"step_{part}.json", device, rows)


if __name__ == "__main__":
    tyro.cli(main)
