"""Times the default run and the paper's step on a GPU, checks every Triton kernel, and prints a report.

python bench/gpu_check.py            on any CUDA GPU; needs no data and no network. Run it again to resume
python bench/gpu_check.py --small    the same code at small sizes, in Triton's interpreter if there is no GPU
"""

import hashlib
import io
import os
import re
import sys
import tempfile
import time
from contextlib import closing, redirect_stdout
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
import tyro
from checks import distributed, euler, mmd, training
from checks.runner import NOT_RUN, WORKER_STARTUP, Outcome, Tasks, run_tasks
from measure import Row, describe_machine, get_default_device, read_json, write_json
from peers.mmd import MMDCase
from report.gpu_summary import DEFAULT_RUN_TASK, MMD_SPEED_TASK, STEP_TASK_PREFIX, format_summary
from workloads import mmd as mmd_workload
from workloads import training_step

from bsdegen_fast.testing.euler import Problem
from bsdegen_fast.training import PRESETS, train

_SUITES = {"euler": euler, "training": training, "distributed": distributed, "mmd": mmd}
_SMALL_PROBLEM = Problem(batch=4, steps=3, d_y=5, d_w=2, width=8)
_STEP_ORDER = ("ours", "plain PyTorch", "matmuls only", "literal loop")
_DIGEST_LENGTH = 12


def measure_default_run(small: bool) -> Row:
    """Times the default preset on the bundled images, including compilation and the last checkpoint."""
    settings = PRESETS["quick"].changed(data="sample")
    if small:
        settings = settings.changed(steps=2)
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()) as output:
        start = time.perf_counter()
        model = train(settings, Path(directory, "run"))
        seconds = time.perf_counter() - start
    assert model.sample(16).isfinite().all(), "the samples are not finite"
    launch_line = next(line for line in output.getvalue().splitlines() if line.startswith("device "))
    return {"seconds": seconds, "steps": settings.steps, "launch": launch_line}


def _build_step_tasks(device: torch.device, small: bool) -> Tasks:
    problem = _SMALL_PROBLEM if small else Problem()
    min_seconds = 0 if small else 1
    cases = training_step.build_paper_cases(problem, device)
    cases.sort(key=lambda case: _STEP_ORDER.index(case.implementation))
    tasks: Tasks = {}
    for case in cases:
        if small and case.implementation == "plain PyTorch":
            continue  # torch.compile would take most of the time
        tasks[STEP_TASK_PREFIX + case.label] = partial(training_step.measure_case, case, device, min_seconds)
    return tasks


def _measure_mmd_speed(device: torch.device, small: bool) -> list[Row]:
    if small:
        return mmd_workload.measure_cases([MMDCase(32, 16, "rbf")], device, ["fused_mmd", "dense"], min_seconds=0)
    return mmd_workload.measure_cases(mmd_workload.GPU_CASES, device)


def build_tasks(small: bool) -> Tasks:
    """Returns the tasks by name, the most important first, since the time limit may cut off the last."""
    device = get_default_device()
    tasks: Tasks = {DEFAULT_RUN_TASK: partial(measure_default_run, small)}
    tasks |= _build_step_tasks(device, small)
    for suite_name, suite in _SUITES.items():
        for check_name, check in suite.build_checks(device, small).items():
            tasks[f"{suite_name}: {check_name}"] = check
    tasks[MMD_SPEED_TASK] = partial(_measure_mmd_speed, device, small)
    return tasks


def compute_source_digest() -> str:
    directories = [files("bsdegen_fast"), files("bsdegen_fast.kernels"), Path(__file__).parent]
    digest = hashlib.sha256()
    for directory in directories:
        for path in sorted(Path(str(directory)).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def read_finished_outcomes(path: Path, environment: dict[str, Any]) -> dict[str, Outcome]:
    """Returns the finished tasks in the results file at `path`, if it was written in the same `environment`."""
    try:
        results = read_json(path)
        if any(results[key] != value for key, value in environment.items()):
            return {}
        outcomes = results["tasks"]
        outcomes.pop(WORKER_STARTUP, None)
        return {name: outcome for name, outcome in outcomes.items() if outcome["status"] != "not run"}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # missing, or not a results file
        return {}


def _describe_environment(device: torch.device, small: bool) -> dict[str, Any]:
    return {
        **describe_machine(device),
        "cuda": torch.version.cuda,
        "device": device.type,
        "small": small,
        "code": compute_source_digest(),
    }


def main(small: bool = False, out: Path | None = None, minutes: float = 7.5) -> None:
    """Checks and times the kernels on a GPU.

    Args:
        small: Use small sizes, and Triton's interpreter if there is no GPU. The times are then meaningless.
        out: The results file; by default gpu_check_GPU.json in the current directory. Delete it to start again.
        minutes: The time limit. The same command then resumes with the remaining tasks.
    """
    device = get_default_device()
    if device.type != "cuda":
        if not small:
            sys.exit("No CUDA GPU was found. With --small, the checks run in Triton's interpreter.")
        os.environ["TRITON_INTERPRET"] = "1"  # the workers inherit it

    environment = _describe_environment(device, small)
    hardware_slug = re.sub(r"[^a-z0-9]+", "_", environment["hardware"].lower())
    path = out or Path(f"gpu_check_{hardware_slug}.json")
    outcomes = read_finished_outcomes(path, environment)
    if outcomes:
        print(f"Resuming {path}, which has {len(outcomes)} finished tasks", flush=True)

    with closing(run_tasks(partial(build_tasks, small), 60 * minutes, list(outcomes))) as new_outcomes:
        for name, outcome in new_outcomes:
            outcomes[name] = outcome
            if outcome != NOT_RUN:
                print(f"{outcome['status']:<8}{name}  {outcome.get('reason', '')}", flush=True)
            write_json(path, {**environment, "tasks": outcomes})

    print(f"\n{format_summary(environment, outcomes)}\n\nThe details are in {path}.")
    statuses = {outcome["status"] for outcome in outcomes.values()}
    if "not run" in statuses:
        print("The time limit was reached. Run the same command again to resume.")
    if "failed" in statuses or "not run" in statuses:
        sys.exit(1)


if __name__ == "__main__":
    tyro.cli(main)
