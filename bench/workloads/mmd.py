"""Measures the time, memory and error of the biased MMD² and its gradient in x."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from itertools import product

import torch
from measure import Row, TimedCall, measure_seconds
from peers.mmd import IMPLEMENTATIONS, BandwidthRule, MMDCase, can_run
from torch import Tensor

from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.mmd.settings import DEFAULT_BANDWIDTH_FACTORS
from bsdegen_fast.reference.mmd import compute_kernel_matrix
from bsdegen_fast.testing.memory import measure_added_bytes

CPU_CASES = [
    MMDCase(32, 16, "rbf"),
    MMDCase(32, 256, "rbf"),
    MMDCase(64, 64, "rbf"),
    MMDCase(128, 8, "rbf"),
    MMDCase(128, 256, "rbf"),
    MMDCase(64, 2048, "rbf"),
    MMDCase(500, 16, "rbf"),
    MMDCase(4096, 16, "rbf"),
    MMDCase(512, 784, "multiscale"),
    MMDCase(2500, 300, "rbf", m=1700),
    MMDCase(32, 64, "rbf", batch=256),
    MMDCase(4, 3072, "rbf", batch=1024),
]
_DATA_RULES: tuple[BandwidthRule, ...] = ("default", "median")
RULE_CASES = [case._replace(rule=rule) for case, rule in product(CPU_CASES, _DATA_RULES)]
GPU_CASES = [
    MMDCase(2000, 16, "rbf"),
    MMDCase(20_000, 16, "rbf"),
    MMDCase(20_000, 64, "rbf"),
    MMDCase(100_000, 64, "rbf"),
    MMDCase(512, 784, "multiscale"),
    MMDCase(3750, 784, "multiscale"),
]
SWEEP_CASES = [
    *(MMDCase(n, 2, "rbf") for n in (32, 500, 2000, 20_000, 100_000)),
    *(MMDCase(n, 16, "rbf") for n in (32, 128, 500, 2000, 8000, 20_000, 100_000)),
    *(MMDCase(n, 64, "rbf") for n in (32, 500, 2000, 50_000)),
    *(MMDCase(n, 784, "multiscale") for n in (32, 128, 512, 3750)),
    *(MMDCase(n, 3072, "rbf") for n in (32, 500, 2000)),
    *(MMDCase(500, 16, kernel) for kernel in ("multiscale", "laplace", "imq", "energy", "polynomial")),
    *(MMDCase(500, 256, kernel) for kernel in ("multiscale", "rbf", "laplace", "imq", "energy", "polynomial")),
    MMDCase(16, 8, "multiscale", batch=5000),
]

_CHECKED_ROW_COUNT = 16
_MAX_REPEATED_SECONDS = 2  # a slower call is timed once
_MIN_ROUND_COUNT = 3
_BURST_SECONDS = 0.03  # long enough that most calls of a small case find the processor's caches warm


def _draw_samples(case: MMDCase, device: torch.device) -> tuple[Tensor, Tensor]:
    batch_shape = (case.batch,) if case.batch else ()
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(*batch_shape, case.n, case.d, generator=generator).to(device)
    y = torch.randn(*batch_shape, case.y_row_count, case.d, generator=generator).to(device)
    return x.requires_grad_(), 1.1 * y + 0.1


def _select_first_problem(case: MMDCase, tensor: Tensor) -> Tensor:
    return tensor[0] if case.batch else tensor


def _compute_expected_bandwidths(case: MMDCase, x: Tensor, y: Tensor) -> Tensor:
    if case.rule == "fixed":
        return x.new_tensor(case.bandwidths)
    distances = torch.pdist(torch.cat([x, y]))
    if case.rule == "median":
        return distances.median()[None]
    return distances.square().mean().sqrt() * x.new_tensor(DEFAULT_BANDWIDTH_FACTORS[case.kernel])


def _compute_expected_gradient(case: MMDCase, x: Tensor, y: Tensor) -> Tensor:
    """Returns the first rows of the first problem's gradient, in float64 from explicit differences."""
    x = _select_first_problem(case, x).detach().double()
    y = _select_first_problem(case, y).double()
    bandwidths = _compute_expected_bandwidths(case, x, y)
    gradients = []
    for row in x[:_CHECKED_ROW_COUNT].split(1):
        row = row.clone().requires_grad_()
        x_mean = compute_kernel_matrix(row, x, case.kernel, bandwidths).mean()
        y_mean = compute_kernel_matrix(row, y, case.kernel, bandwidths).mean()
        gradients += torch.autograd.grad(2 * (x_mean - y_mean) / len(x), row)
    return torch.cat(gradients)


def _build_gradient_call(name: str, case: MMDCase, x: Tensor, y: Tensor) -> Callable[[], Tensor]:
    compute_loss = IMPLEMENTATIONS[name](case)
    grad_output = x.new_ones(case.batch) if case.batch else None
    return lambda: torch.autograd.grad(compute_loss(x, y), x, grad_output)[0]


def _measure_burst(function: TimedCall, device: torch.device, burst_seconds: float) -> list[float]:
    """Returns the durations of consecutive calls: at least one, and as many as start within `burst_seconds`."""
    deadline = time.perf_counter() + burst_seconds
    durations = [measure_seconds(function, device)]
    while time.perf_counter() < deadline:
        durations.append(measure_seconds(function, device))
    return durations


def _measure_interleaved_seconds(
    functions: Sequence[TimedCall], device: torch.device, min_seconds: float
) -> list[float]:
    """Returns each function's median time. They run in alternating bursts, so a change of load affects all alike."""
    durations: list[list[float]] = [[] for _ in functions]
    burst_seconds = min(_BURST_SECONDS, min_seconds)
    deadline = time.perf_counter() + min_seconds * len(functions)
    round_count = 0
    while round_count < _MIN_ROUND_COUNT or time.perf_counter() < deadline:
        for function, function_durations in zip(functions, durations, strict=True):
            if not function_durations or function_durations[0] < _MAX_REPEATED_SECONDS:
                function_durations += _measure_burst(function, device, burst_seconds)
        round_count += 1
    return [statistics.median(function_durations) for function_durations in durations]


def _measure_case(case: MMDCase, device: torch.device, names: Sequence[str], min_seconds: float) -> list[Row]:
    x, y = _draw_samples(case, device)
    expected_gradient = _compute_expected_gradient(case, x, y)
    rows = []
    calls = []
    for name in names:
        compute_gradient = _build_gradient_call(name, case, x, y)
        # This call is also the warm-up.
        actual_gradient = _select_first_problem(case, compute_gradient())[:_CHECKED_ROW_COUNT]
        error = compute_relative_error(actual_gradient, expected_gradient)
        added_bytes = measure_added_bytes(compute_gradient, device)
        rows.append({**case._asdict(), "name": name, "bytes": added_bytes, "gradient_error": error})
        calls.append(compute_gradient)
    for row, seconds in zip(rows, _measure_interleaved_seconds(calls, device, min_seconds), strict=True):
        row["seconds"] = seconds
    return rows


def measure_cases(
    cases: Iterable[MMDCase],
    device: torch.device,
    names: Sequence[str] = tuple(IMPLEMENTATIONS),
    min_seconds: float = 0.5,
) -> list[Row]:
    """Returns a row for each case and each implementation in `names` that can run it."""
    rows = []
    for case in cases:
        runnable_names = [name for name in names if can_run(name, case, device)]
        with redirect_stdout(sys.stderr):  # KeOps prints each compilation
            rows += _measure_case(case, device, runnable_names, min_seconds)
    return rows
