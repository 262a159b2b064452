"""What is specific to a backend: threads, instruction sets, chunks, the first-use probe and memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import pytest
import torch
from mmd.helpers import assert_all_close, assert_matches_reference

from bsdegen_fast import fused_mmd, median_distance, mmd_test
from bsdegen_fast.backends.cpp import units
from bsdegen_fast.backends.first_use import compute_relative_error, find_fault
from bsdegen_fast.backends.mmd import MMD
from bsdegen_fast.backends.pytorch import mmd_products
from bsdegen_fast.interfaces import mmd_formulas
from bsdegen_fast.interfaces.mmd import ALL_BLOCKS, KERNELS, ONLY_XY, ONLY_YY, Pairs, RequiredGradients
from bsdegen_fast.mmd.probe import MMDProbe
from bsdegen_fast.reference.mmd import reference_mmd
from bsdegen_fast.testing.bounds import MMD_TOLERANCE
from bsdegen_fast.testing.memory import measure_added_bytes
from bsdegen_fast.testing.mmd import (
    PAPER_BANDWIDTHS,
    compute_relative_errors,
    compute_value_and_gradients,
    draw_hard_samples,
)

TRITON_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

NATIVE_TARGETS = pytest.mark.parametrize("target", ["cpp", "triton"], indirect=True)


def assert_accurate(backend, x, y, kernel="multiscale", **arguments):
    bandwidths = PAPER_BANDWIDTHS.get(kernel)
    assert_matches_reference(backend, x=x, y=y, kernel=kernel, bandwidths=bandwidths, unbiased=True, **arguments)


def assert_matches_torch_backend(backend, function, **arguments):
    actual = compute_value_and_gradients(function, backend=backend, **arguments)
    assert_all_close(actual, compute_value_and_gradients(function, backend="torch", **arguments))


@pytest.fixture
def restore_threads():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("thread_count", [1, 2, 3, 7])
@pytest.mark.parametrize("d", [3, 40])
def test_cpp_is_deterministic_for_any_thread_count(restore_threads, thread_count, d):
    x, y = draw_hard_samples("near copies", 1100, 1000, d, "cpu")
    arguments = {"x": x, "y": y, "x_weights": torch.rand(1100), "bandwidths": torch.tensor([1.0, 3.0])}
    expected = compute_value_and_gradients(fused_mmd, backend="torch", **arguments)
    torch.set_num_threads(thread_count)
    first, second = (compute_value_and_gradients(fused_mmd, backend="cpp", **arguments) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert_all_close(first, expected)


def merge_mmd_units():
    """One unit for each dtype compiles faster than five, which each parse the library and share much code."""
    entry_points = chain.from_iterable(units.ENTRY_POINT_GROUPS)
    units.ENTRY_POINT_GROUPS = (tuple(name for name in entry_points if name.startswith("mmd_")),)


def check_cpp_primitives():
    for n, m, d in [(70, 37, 3), (9, 5, 16), (70, 37, 70), (20, 2, 17)]:
        x, y = draw_hard_samples("near copies", n, m, d, "cpu")
        for kernel in KERNELS:
            assert_accurate("cpp", x, y, kernel, x_weights=x[:, 0].abs())
        assert compute_relative_error(median_distance(x, backend="cpp"), torch.pdist(x.double()).median()) <= 1e-6
        check_cpp_matches_torch(x, y)
        check_cpp_matches_torch(x.double(), y)


def check_cpp_matches_torch(x, y):
    run_test = partial(mmd_test, x, y, bandwidths=[1, 99], permutations=20)
    assert run_test(backend="cpp") == pytest.approx(run_test(backend="torch"), rel=MMD_TOLERANCE)
    weights = {"x_weights": torch.rand(5, len(x)), "y_weights": torch.rand(5, len(y))}
    for options in ({"kernel": "laplace"}, {"kernel": "rbf", **weights}, {"kernel": lambda r2: 1 / (1 + r2)}):
        assert_matches_torch_backend("cpp", partial(fused_mmd, unbiased=True, **options), x=x, y=y)


def test_cpp_is_accurate_with_narrower_vectors(tmp_path):
    compiler = tmp_path / "c++"  # at -O3, the portable vectors take over a minute to compile
    compiler.write_text(f'#!/bin/sh\nexec {os.environ.get("CXX", "c++")} "$@" -O1\n')
    compiler.chmod(0o755)

    def run_checks(capability):
        variables = {"ATEN_CPU_CAPABILITY": capability, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        variables |= {"CXX": str(compiler), "XDG_CACHE_HOME": str(tmp_path)}
        return subprocess.run([sys.executable, __file__], env=os.environ | variables).returncode

    capabilities = ["default", "avx2"] if torch.backends.cpu.get_cpu_capability() == "AVX512" else ["default"]
    with ThreadPoolExecutor() as pool:
        assert not any(pool.map(run_checks, capabilities))


def test_memory_is_linear_in_rows():
    x = torch.randn(7000, 79, requires_grad=True)
    y = torch.randn(23000, 79)
    fused_mmd(x[:9], y[:9]).backward()
    added_bytes = measure_added_bytes(lambda: fused_mmd(x, y, "laplace").backward(), x.device)
    assert added_bytes < 60e6
    assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    "patch",
    [(torch.Tensor, "is_mps", True), (mmd_products, "is_capturing", lambda tensor: True)],
    ids=["without float64", "without host sync"],
)
def test_torch_backend_is_accurate_on_restricted_devices(monkeypatch, patch):
    monkeypatch.setattr(*patch)
    for kind in ("near copies", "far clusters"):
        assert_accurate("torch", *draw_hard_samples(kind, 30, 20, 40, "cpu"))


@pytest.mark.parametrize(
    ("kernel", "n", "m", "batch_size"), [("rbf", 260, 70, 1), ("polynomial", 70, 130, 1), ("rbf", 9, 8, 3)]
)
def test_triton_is_accurate_in_several_chunks(monkeypatch, kernel, n, m, batch_size):
    pytest.importorskip("triton")
    monkeypatch.setattr("bsdegen_fast.kernels.mmd_wide.SCRATCH_TILES", 4)
    x = torch.randn(batch_size, n, 130, device=TRITON_DEVICE)
    y = torch.randn(batch_size, m, 130, device=TRITON_DEVICE)
    y[:, -1] = x[:, 0] + 0.01
    assert_matches_torch_backend(
        "triton", fused_mmd, x=x, y=1.01 * y, kernel=kernel, y_weights=y[..., 0].abs(), batched=True
    )


@NATIVE_TARGETS
@pytest.mark.parametrize("d", [2, 20])
@pytest.mark.parametrize(
    ("n", "m", "blocks"), [(66, 5, ONLY_XY), (5, 66, ONLY_YY), (0, 5, ALL_BLOCKS), (0, 0, ALL_BLOCKS)]
)
def test_primitives_accept_single_blocks_and_empty_samples(target, d, n, m, blocks):
    x = torch.randn(1, n, d, device=target.device)
    y = torch.randn(1, m, d, device=target.device)
    pairs = Pairs(x, y, None, None, x.new_ones(1, 1), "imq", blocks=blocks)

    def run_primitives(backend):
        primitives = MMD.get_module(backend)
        factors = x.new_tensor([[1, 2, 3]], dtype=torch.float64)
        sums = primitives.compute_pair_sums(pairs, factors, RequiredGradients(x=True, y=True))
        histogram = primitives.compute_distance_histogram(pairs, x.new_zeros(1, dtype=torch.int64), 24, 8)
        return {"blocks": sums.blocks, "x": sums.x, "y": sums.y, "histogram": histogram}

    assert_all_close(run_primitives(target.backend), run_primitives("torch"))


@NATIVE_TARGETS
@pytest.mark.parametrize(
    "probe",
    [
        MMDProbe("compute_pair_sums", "laplace", 20, True, RequiredGradients(True, True, True, True)),
        MMDProbe("compute_kernel_matrix", "polynomial", 2, False, RequiredGradients()),
        MMDProbe("compute_distance_histogram", "energy", 2, False, RequiredGradients()),
        MMDProbe("compute_rms_bandwidths", "energy", 2, True, RequiredGradients()),
    ],
    ids=lambda probe: probe.primitive,
)
def test_probe_accepts_correct_backend(target, probe):
    assert (
        find_fault(probe, MMD.get_module(target.backend), MMD.get_module("torch"), torch.device(target.device)) is None
    )


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("d", [3, 70])
def test_cpp_keeps_float64_precision(kernel, d):
    """The close pairs' threshold allows r² to lose 12 bits, and the sums lose a few more."""
    x, y = draw_hard_samples("near copies", 70, 37, d, "cpu")
    x = x.double()
    y = y.double()
    tensors = {"x": x, "y": 1.01 * y, "x_weights": x[:, 0].abs()}
    actual = compute_value_and_gradients(fused_mmd, backend="cpp", kernel=kernel, **tensors)
    expected = compute_value_and_gradients(reference_mmd, kernel=kernel, **tensors)
    assert max(compute_relative_errors(actual, expected).values()) <= 2**16 * torch.finfo(torch.float64).eps


if __name__ == "__main__":
    merge_mmd_units()
    check_cpp_primitives()


def test_captured_close_pairs_need_no_host_tensor(monkeypatch):
    is_close = torch.zeros(2, 3, 4, dtype=torch.bool)
    expected = (~is_close).nonzero(as_tuple=True)
    monkeypatch.setattr(mmd_formulas, "is_capturing", lambda tensor: True)
    monkeypatch.setattr(torch, "tensor", None)
    torch.testing.assert_close(mmd_formulas.find_close_pairs(is_close), expected)
