"""Checks of the MMD's Triton kernels against the PyTorch backend in float64."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor

from bsdegen_fast import fused_mmd, median_distance, mmd_test, mmd_witness
from bsdegen_fast.backends import Backend
from bsdegen_fast.backends.first_use import draw_seeded_normal
from bsdegen_fast.testing.bounds import MMD_HALF_TOLERANCE, MMD_TOLERANCE
from bsdegen_fast.testing.mmd import (
    HARD_DATA,
    PAPER_BANDWIDTHS,
    compute_relative_errors,
    compute_value_and_gradients,
    draw_hard_samples,
)

from .common import Check, CheckResult, assert_bit_identical, run_twice

_KERNELS_WITHOUT_BANDWIDTH = ("energy", "polynomial")
# Two values of d for each kernel. Together they cover each range of d that is compiled separately.
_FEATURE_COUNTS = {
    "multiscale": (2, 784),
    "rbf": (3, 64),
    "laplace": (4, 17),
    "imq": (8, 128),
    "energy": (16, 3072),
    "polynomial": (5, 2048),
}


def _assert_close(actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> CheckResult:
    """Returns the relative error of each tensor in `expected`, or raises if one exceeds `tolerance`."""
    errors = compute_relative_errors(actual, expected)
    if not all(error <= tolerance for error in errors.values()):
        raise AssertionError(f"an error exceeds the tolerance {tolerance}: {errors}")
    return errors


def _compute_in_float64(**arguments: Any) -> dict[str, Tensor]:
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            arguments[name] = value.double()
    return compute_value_and_gradients(fused_mmd, backend="torch", **arguments)


def _compare_unbiased_mmd(**arguments: Any) -> CheckResult:
    actual = run_twice(partial(compute_value_and_gradients, fused_mmd, backend="triton", unbiased=True, **arguments))
    expected = _compute_in_float64(unbiased=True, **arguments)
    return _assert_close(actual, expected, MMD_TOLERANCE)


def _draw_samples(device: torch.device, n: int, m: int, d: int, *batch_shape: int) -> tuple[Tensor, Tensor]:
    x, y = draw_seeded_normal(device, (*batch_shape, n, d), (*batch_shape, m, d))
    return x, y.mul_(1.3).add_(0.2)


def _check_kernel(device: torch.device, kernel: str, n: int, m: int, d: int) -> CheckResult:
    x, y = _draw_samples(device, n, m, d)
    bandwidths = None if kernel in _KERNELS_WITHOUT_BANDWIDTH else d**0.5
    return _compare_unbiased_mmd(x=x, y=y, kernel=kernel, bandwidths=bandwidths)


def _check_default_bandwidths(device: torch.device, n: int, d: int) -> CheckResult:
    x, y = _draw_samples(device, n, n + 1, d)
    return _compare_unbiased_mmd(x=100 * x, y=100 * y)


def _check_all_gradients(device: torch.device, batch: int, n: int, m: int, d: int) -> CheckResult:
    x, y = _draw_samples(device, n, m, d, batch)
    return _compare_unbiased_mmd(
        x=x,
        y=y,
        kernel="rbf",
        bandwidths=x.new_tensor([0.5, 1]) * d**0.5,
        batched=True,
        x_weights=x[..., 0].abs() + 0.1,
        y_weights=y[..., 0].abs() + 0.1,
    )


def _check_hard_data(device: torch.device, kinds: Sequence[str], n: int, d: int) -> CheckResult:
    max_errors = {}
    for kind in kinds:
        x, y = draw_hard_samples(kind, n, n - 3, d, device)
        errors = _compare_unbiased_mmd(x=x, y=y, bandwidths=PAPER_BANDWIDTHS["multiscale"])
        max_errors[kind] = max(errors.values())
    return max_errors


def _check_half_precision(device: torch.device, n: int, d: int) -> CheckResult:
    x, y = _draw_samples(device, n, n + 1, d)
    arguments: dict[str, Any] = {"x": x, "y": y, "kernel": "rbf", "bandwidths": d**0.5}
    actual = run_twice(partial(compute_value_and_gradients, fused_mmd, backend="triton", precision="half", **arguments))
    return _assert_close(actual, _compute_in_float64(**arguments), MMD_HALF_TOLERANCE)


def _check_median(device: torch.device, n: int, d: int) -> CheckResult:
    x, y = _draw_samples(device, n, n + 1, d)
    actual = run_twice(partial(median_distance, x, y, backend="triton"))
    expected = median_distance(x, y, backend="torch")
    return _assert_close({"median": actual}, {"median": expected}, MMD_TOLERANCE)


def _check_permutation_test(device: torch.device, kernel: str | None, n: int, d: int) -> CheckResult:
    """With `kernel=None`, this checks the adaptive test."""
    bandwidths = d**0.5 if kernel == "rbf" else None

    def run_test(x: Tensor, y: Tensor, backend: Backend) -> dict[str, Tensor]:
        result = mmd_test(x, y, kernel, bandwidths=bandwidths, unbiased=True, permutations=200, backend=backend)
        return {"statistic": torch.tensor(result.statistic), "p_value": torch.tensor(result.p_value)}

    x, y = _draw_samples(device, n, n + 1, d)
    actual = run_twice(partial(run_test, x, y, "triton"))
    expected = run_test(x.double(), y.double(), "torch")
    return _assert_close(actual, expected, MMD_TOLERANCE)


def _compute_variants(x: Tensor, y: Tensor, backend: Backend) -> dict[str, Tensor]:
    d = x.shape[1]
    rbf_mmd = partial(fused_mmd, kernel="rbf", bandwidths=d**0.5, backend=backend)
    return {
        "weightings": rbf_mmd(x, y, x_weights=x.T[:3].abs(), y_weights=y.T[:3].abs()),
        "custom kernel": fused_mmd(x, y, lambda squared_distances: (-squared_distances / d).exp(), backend=backend),
        "witness": mmd_witness(x, y, y, "rbf", bandwidths=d**0.5, backend=backend),
        "shared y": rbf_mmd(x.unflatten(0, (2, -1)), y, batched=True),
        "torch.func": torch.func.grad(rbf_mmd)(x, y),
    }


def _check_variants(device: torch.device, n: int, d: int) -> CheckResult:
    x, y = _draw_samples(device, n, n + 1, d)
    actual = run_twice(partial(_compute_variants, x, y, "triton"))
    expected = _compute_variants(x.double(), y.double(), "torch")
    return _assert_close(actual, expected, MMD_TOLERANCE)


def _check_int64_offsets(device: torch.device, batch: int, n: int, m: int, d: int, required_gb: int) -> CheckResult:
    """Runs a batch whose offsets exceed 2³¹, and compares its first and last problems."""
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if free_bytes < required_gb * 1e9:
        raise SkipTest(f"needs {required_gb} GB of free GPU memory")
    x, y = _draw_samples(device, n, m, d, batch)
    options: dict[str, Any] = {"kernel": "rbf", "bandwidths": d**0.5, "batched": True}
    indices = [0, 1, batch - 2, batch - 1]

    def compute_selected_results() -> dict[str, Tensor]:
        results = compute_value_and_gradients(partial(fused_mmd, x), y=y, backend="triton", **options)
        return {name: tensor[indices] for name, tensor in results.items()}

    expected = _compute_in_float64(x=x[indices], y=y[indices], **options)
    del expected["x"]
    return _assert_close(run_twice(compute_selected_results), expected, MMD_TOLERANCE)


def _check_cuda_graph(device: torch.device, n: int, d: int, bandwidths: str | None) -> CheckResult:
    """A replay on new data must equal an eager call, bit for bit."""
    x, y = _draw_samples(device, n, n, d)
    arguments: dict[str, Any] = {"x": x, "y": y, "bandwidths": bandwidths, "unbiased": True}
    compute_results = partial(compute_value_and_gradients, fused_mmd, backend="triton", **arguments)
    compute_results()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph):
        replayed_results = compute_results()
    x.mul_(0.5)
    graph.replay()
    assert_bit_identical(compute_results(), replayed_results)
    return _assert_close(replayed_results, _compute_in_float64(**arguments), MMD_TOLERANCE)


_UnboundChecks = dict[str, Callable[[torch.device], CheckResult]]

_SMALL_CHECKS: _UnboundChecks = {
    "few features": partial(_check_kernel, kernel="multiscale", n=130, m=7, d=16),
    "many features": partial(_check_kernel, kernel="polynomial", n=8, m=7, d=130),
    "all gradients": partial(_check_all_gradients, batch=2, n=8, m=7, d=40),
    "close pairs": partial(_check_hard_data, kinds=["near copies", "far clusters"], n=12, d=130),
    "half precision": partial(_check_half_precision, n=8, d=40),
    "median": partial(_check_median, n=8, d=40),
    "permutation test": partial(_check_permutation_test, kernel="rbf", n=8, d=3),
    "variants": partial(_check_variants, n=8, d=3),
}

_CUDA_CHECKS: _UnboundChecks = {
    "2.2e9 input elements": partial(_check_int64_offsets, batch=11_000, n=256, m=16, d=784, required_gb=60),
    "4.5e9 elements of planes": partial(_check_int64_offsets, batch=550_000, n=64, m=64, d=16, required_gb=48),
    "CUDA graph, d = 784": partial(_check_cuda_graph, n=512, d=784, bandwidths=None),
    "CUDA graph with the median, d = 3": partial(_check_cuda_graph, n=512, d=3, bandwidths="median"),
}


def _build_full_size_checks() -> _UnboundChecks:
    checks: _UnboundChecks = {}
    for n, d in ((64, 256), (2000, 100)):
        checks[f"default bandwidths, {n} rows"] = partial(_check_default_bandwidths, n=n, d=d)
    for kernel, feature_counts in _FEATURE_COUNTS.items():
        for d in feature_counts:
            checks[f"{kernel}, d = {d}"] = partial(_check_kernel, kernel=kernel, n=3750, m=2001, d=d)
    for d in (3, 40, 200):
        checks[f"all gradients, d = {d}"] = partial(_check_all_gradients, batch=2, n=3750, m=2001, d=d)
        checks[f"median, d = {d}"] = partial(_check_median, n=5000, d=d)
    for d in (3, 40):
        checks[f"permutation test, d = {d}"] = partial(_check_permutation_test, kernel="rbf", n=5000, d=d)
        checks[f"adaptive test, d = {d}"] = partial(_check_permutation_test, kernel=None, n=5000, d=d)
        checks[f"variants, d = {d}"] = partial(_check_variants, n=5000, d=d)
    checks["permutation test, polynomial"] = partial(_check_permutation_test, kernel="polynomial", n=2000, d=64)
    for d in (64, 784):
        checks[f"half precision, d = {d}"] = partial(_check_half_precision, n=3750, d=d)
    for d in (3, 60, 784):
        checks[f"hard data, d = {d}"] = partial(_check_hard_data, kinds=list(HARD_DATA), n=1000, d=d)
    checks["several scratch chunks"] = partial(_check_kernel, kernel="rbf", n=20_000, m=9000, d=200)
    for d in (3, 40):
        checks[f"5,000 small problems, d = {d}"] = partial(_check_all_gradients, batch=5000, n=16, m=12, d=d)
    for d in (2, 64):
        checks[f"5e9 pairs, d = {d}"] = partial(_check_kernel, kernel="rbf", n=50_000, m=50_000, d=d)
    checks["median of 2.2e9 pairs"] = partial(_check_median, n=33_000, d=40)
    return checks


def build_checks(device: torch.device, small: bool) -> dict[str, Check]:
    """Returns the checks by name. With `small`, their sizes suit Triton's interpreter."""
    checks = _SMALL_CHECKS if small else _build_full_size_checks()
    if device.type == "cuda" and not small:
        checks = checks | _CUDA_CHECKS
    return {name: partial(check, device) for name, check in checks.items()}
