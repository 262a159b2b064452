"""Times `mmd_test`, float64, the MMD's variants and the recipes, each against its baseline in the same run."""

import statistics
import time
from pathlib import Path

import torch
import tyro
from measure import CPU, Row, TimedCall, read_json, write_results
from workloads.mmd_variants import JOBS, VariantCase

_MIN_SECONDS = 0.6
_MIN_ROUNDS = 3
_MAX_REPEATED_SECONDS = 1.5  # a slower round is timed once


def _time_call(function: TimedCall) -> float:
    """On one thread this is CPU time, which other processes hardly affect."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    function()
    return clock() - start


def measure_case(case: VariantCase) -> Row:
    """Returns the median times. The calls alternate, so that a change in the machine's load affects both."""
    case.ours()
    our_durations: list[float] = []
    baseline_durations: list[float] = []
    deadline = time.perf_counter() + _MIN_SECONDS
    while len(our_durations) < _MIN_ROUNDS or time.perf_counter() < deadline:
        our_durations.append(_time_call(case.ours))
        baseline_durations.append(_time_call(case.baseline))
        if our_durations[0] + baseline_durations[0] > _MAX_REPEATED_SECONDS:
            break
    return {
        "size": case.size,
        "seconds": statistics.median(our_durations),
        "baseline_seconds": statistics.median(baseline_durations),
    }


def _format_row(row: Row) -> str:
    our_ms = 1e3 * row["seconds"]
    baseline_ms = 1e3 * row["baseline_seconds"]
    timings = f"{our_ms:9.2f} ms   baseline {baseline_ms:9.2f} ms   speedup {baseline_ms / our_ms:.2f}"
    return f"{row['job']:<18}{row['size']:<34}{timings}"


def main(jobs: tuple[str, ...] = tuple(JOBS), out: Path = Path("runs/mmd_variants.json")) -> None:
    """Prints the times and saves them.

    Args:
        jobs: The jobs to run.
        out: The results file. Its results for other jobs are kept.
    """
    torch.manual_seed(0)
    previous_rows = read_json(out).get("rows", []) if out.exists() else []
    rows = [row for row in previous_rows if row["job"] not in jobs]
    for job in jobs:
        for case in JOBS[job]():
            row = {"job": job, **measure_case(case)}
            print(_format_row(row), flush=True)
            rows.append(row)
    write_results(out, CPU, rows)


if __name__ == "__main__":
    tyro.cli(main)
