"""The code paths of the Triton MMD: streamed and exact tiles, anchors, groups of tiles, scratch and launches."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from bsdegen_fast import MMDLoss, fused_mmd, median_distance, mmd_witness
from bsdegen_fast.backends import import_backend_module
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.interfaces.mmd import KERNELS, ONLY_XY, Pairs, RequiredGradients
from bsdegen_fast.mmd.distances import median_operator
from bsdegen_fast.reference.mmd import reference_mmd
from bsdegen_fast.testing.bounds import MMD_HALF_TOLERANCE, MMD_TOLERANCE
from bsdegen_fast.testing.mmd import (
    HARD_DATA,
    compute_mmd_errors,
    compute_relative_errors,
    compute_value_and_gradients,
    draw_hard_samples,
)

pytest.importorskip("triton")
import triton.language as tl
from bsdegen_fast.kernels import launch, mmd, mmd_rows, mmd_stream, mmd_tile, mmd_wide

# The interpreter reports the overflows in rows that the streaming loop discards.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_interpreter = pytest.mark.skipif(DEVICE.type == "cuda", reason="it observes the calls of a device function")


def select_bandwidth(kernel, sigma):
    return None if kernel in ("energy", "polynomial") else sigma


def assert_accurate(**arguments):
    errors = compute_mmd_errors("triton", **arguments)
    assert all(error <= MMD_TOLERANCE for error in errors.values()), errors


def draw_clusters(row_count, d, cluster_count):
    centers = 1000 * torch.randn(cluster_count, d)
    cluster_indices = torch.arange(row_count) % cluster_count
    x, y = torch.randn(2, row_count, d) + centers[cluster_indices]
    return x.to(DEVICE), (y + 0.3).to(DEVICE)


def record_calls(monkeypatch, module, name):
    calls = []
    function = getattr(module, name)

    def record_and_call(*arguments):
        calls.append(arguments)
        return function(*arguments)

    monkeypatch.setattr(module, name, record_and_call)
    return calls


def replace_launch(monkeypatch, replacement):
    for module in (mmd, mmd_rows, mmd_wide):
        monkeypatch.setattr(module, "launch", replacement)


@settings(max_examples=15)
@given(
    n=st.sampled_from([2, 64, 65, 128]),
    m=st.sampled_from([3, 63, 64]),
    d=st.sampled_from([1, 6, 7, 16, 33, 128, 129]),
    kernel=st.sampled_from(KERNELS),
    unbiased=st.booleans(),
    differentiated=st.sets(st.sampled_from(["x", "y", "y_weights"]), min_size=1),
)
def test_mmd_matches_reference_for_any_size_and_gradient_set(n, m, d, kernel, unbiased, differentiated):
    torch.manual_seed(0)
    tensors = {"x": torch.randn(n, d), "y": 1.5 * torch.randn(m, d) + 0.5, "y_weights": torch.rand(m) + 0.1}
    leaves = {name: tensors[name].to(DEVICE) for name in differentiated}
    constants = {name: tensors[name].to(DEVICE) for name in ("x", "y") if name not in differentiated}
    options = {"kernel": kernel, "bandwidths": select_bandwidth(kernel, d**0.5), "unbiased": unbiased, **constants}
    actual = compute_value_and_gradients(partial(fused_mmd, backend="triton", **options), **leaves)
    expected = compute_value_and_gradients(partial(reference_mmd, **options), **leaves)
    errors = compute_relative_errors(actual, expected)
    assert all(error <= MMD_TOLERANCE for error in errors.values()), errors


@pytest.mark.parametrize("kind", HARD_DATA)
@pytest.mark.parametrize(("kernel", "n", "d"), [("multiscale", 70, 20), ("laplace", 130, 130)])
def test_ill_conditioned_data_is_accurate_across_tiles(kind, kernel, n, d):
    x, y = draw_hard_samples(kind, n, 20, d, DEVICE)
    assert_accurate(x=x, y=y, kernel=kernel, bandwidths=d**0.5, unbiased=True)


@pytest.mark.parametrize("d", [2, 8])
def test_tight_cluster_near_center_has_accurate_gradient(d):
    """Every norm is small relative to σ², but the cluster's own pairs dominate since the other rows are far."""
    x, y = 1e-4 * torch.randn(2, 64, d, device=DEVICE)
    x[::16, 0] += torch.tensor([7.0, 7.0, -7.0, 7.0], device=DEVICE)
    y[:, 0] += 20
    assert_accurate(x=x, y=y, kernel="rbf", bandwidths=1.4)


@pytest.mark.parametrize(("kernel", "d"), [("rbf", 8), ("multiscale", 2), ("multiscale", 8), ("imq", 8)])
@pytest.mark.parametrize("side", [0, 1])
def test_rows_in_tile_with_huge_outlier_are_accurate(kernel, d, side):
    samples = torch.randn(2, 20, d, device=DEVICE)
    samples[side, 1] = 1e12
    assert_accurate(x=samples[0], y=samples[1] + 0.5, kernel=kernel, bandwidths=1.0)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("invalid", [torch.inf, torch.nan, 1e19])
def test_invalid_point_leaves_other_witness_values_unchanged(invalid):
    x, y, points = torch.randn(3, 9, 20, device=DEVICE)
    witness = partial(mmd_witness, x, y + 0.5, kernel="rbf", bandwidths=4.0, backend="triton")
    expected = witness(points=points)
    points[3, 0] = invalid
    assert compute_relative_error(witness(points=points)[4:], expected[4:]) <= MMD_TOLERANCE


def test_large_bandwidth_with_outlier_is_accurate():
    x, y = torch.randn(2, 256, 8, device=DEVICE)
    y = 1.2 * y + 0.2
    y[-1] = 100
    arguments = {"x": x, "y": y, "kernel": "rbf", "bandwidths": 100.0, "unbiased": True}
    actual = fused_mmd(backend="triton", **arguments)
    assert compute_relative_error(actual, reference_mmd(**arguments)) <= MMD_TOLERANCE


def test_distances_near_float32_limits_are_accurate():
    x, y = torch.randn(2, 9, 20, device=DEVICE)
    tiny_median = median_operator(1e-19 * x[None], 1e-19 * y[None], None, "triton")
    expected_median = 1e-19 * median_distance(x, y, backend="triton")
    assert compute_relative_error(tiny_median, expected_median) <= MMD_TOLERANCE

    x = x[:, :1].clone()
    y = y[:, :1].clone()
    x[5] = -8e18
    y[5] = 8e18
    actual = fused_mmd(x, y, "energy", backend="triton")
    assert compute_relative_error(actual, reference_mmd(x, y, "energy")) <= MMD_TOLERANCE


@pytest.mark.parametrize("kernel", ["laplace", "energy"])
def test_distances_whose_squares_underflow_give_finite_results(kernel):
    x, y = torch.randn(2, 64, 8, device=DEVICE)
    results = compute_value_and_gradients(fused_mmd, x=1e-21 * x, y=y, kernel=kernel, backend="triton")
    assert all(result.isfinite().all() for result in results.values())
    assert compute_relative_error(results["value"], reference_mmd(1e-21 * x, y, kernel)) <= MMD_TOLERANCE


@pytest.mark.parametrize(("d", "tile", "group_length"), [(8, 64, 32), (130, 128, 2)])
def test_span_of_several_groups_matches_pytorch(monkeypatch, d, tile, group_length):
    monkeypatch.setattr(mmd, "_MIN_SPAN_LENGTH", 100)
    monkeypatch.setattr(mmd, "GROUP_LENGTH", tl.constexpr(group_length))  # the host groups the tiles of wide rows
    x = torch.randn(1, 3, d, device=DEVICE)
    y = torch.randn(1, group_length * tile + 9, d, device=DEVICE)
    y[0, [-10, -1]] = x[0, :2] + 0.01  # close pairs in a group's last tile and in the next group
    pairs = Pairs(x, y, None, None, x.new_tensor([[d**0.5]]), "laplace", blocks=ONLY_XY)
    factors = x.new_tensor([[1, 2, 3]], dtype=torch.float64)
    needs = RequiredGradients(x=True)
    actual = mmd.compute_pair_sums(pairs, factors, needs)
    expected = import_backend_module("torch", "mmd").compute_pair_sums(pairs, factors, needs)
    assert compute_relative_error(actual.blocks, expected.blocks) <= 1e-6
    assert compute_relative_error(actual.x, expected.x) <= 1e-5


@pytest.mark.parametrize("gpu", ["RTX 4090", "A100", "MI250"])
def test_wide_tiles_of_other_gpus_are_accurate(monkeypatch, gpu):
    monkeypatch.setattr(launch, "_describe", lambda device: launch.KNOWN_GPUS[gpu])
    x, y = draw_clusters(20, 130, 2)
    y[0] = x[0] + 0.001
    assert_accurate(x=x, y=y, kernel="imq", bandwidths=10.0)


@needs_interpreter
@pytest.mark.parametrize(("kernel", "d"), [("rbf", 2), ("laplace", 32)])
def test_gaussian_data_needs_no_exact_tile(monkeypatch, kernel, d):
    calls = record_calls(monkeypatch, mmd_stream, "evaluate_tile")
    x, y = torch.randn(2, 100, d)
    assert_accurate(x=x, y=y + 0.3, kernel=kernel, bandwidths=d**0.5)
    assert not calls


@needs_interpreter
@pytest.mark.parametrize("cluster_count", [2, 4])
def test_clusters_use_anchors_instead_of_differences(monkeypatch, cluster_count):
    calls = record_calls(monkeypatch, mmd_tile, "_subtract_partners")
    x, y = draw_clusters(64, 32, cluster_count)
    assert_accurate(x=x, y=y, kernel="rbf", bandwidths=5.0)
    assert not calls


@pytest.mark.parametrize("d", [2, 20, 130])
def test_median_distance_of_clusters_is_accurate(d):
    x, y = draw_clusters(20, d, 1 if d == 2 else 2)
    x[:, 0] += torch.arange(20, device=DEVICE) % 2
    expected = torch.pdist(torch.cat([x, y]).double()).median()
    assert compute_relative_error(median_distance(x, y, backend="triton"), expected) <= 1e-6


@pytest.mark.parametrize(
    ("kernel", "kind", "d"),
    [
        *((kernel, "one distribution", 12) for kernel in KERNELS),
        *(("rbf", kind, 40) for kind in HARD_DATA if kind not in ("one distribution", "near copies")),
        ("multiscale", "one distribution", 130),
    ],
)
def test_half_precision_is_within_tolerance(kernel, kind, d):
    x, y = draw_hard_samples(kind, 40, 30, d, DEVICE)
    arguments = {"x": x, "y": y, "kernel": kernel, "bandwidths": select_bandwidth(kernel, d**0.5)}
    actual = compute_value_and_gradients(fused_mmd, backend="triton", precision="half", unbiased=True, **arguments)
    expected = compute_value_and_gradients(reference_mmd, unbiased=True, **arguments)
    assert abs(actual["value"] - expected["value"]) <= MMD_HALF_TOLERANCE * reference_mmd(**arguments)
    assert all(compute_relative_error(actual[name], expected[name]) <= MMD_HALF_TOLERANCE for name in "xy")


def test_precision_reaches_kernels_through_every_interface():
    x, y = torch.randn(2, 9, 8, device=DEVICE)
    options = {"kernel": "rbf", "bandwidths": 3.0, "backend": "triton"}
    calls = {
        "function": lambda precision: partial(fused_mmd, y=y, precision=precision, **options),
        "module": lambda precision: partial(MMDLoss(precision=precision, **options), y=y),
        "reference": lambda precision: MMDLoss(reference=y, precision=precision, **options),
    }
    full = compute_value_and_gradients(partial(fused_mmd, y=y, **options), x=x)["x"]
    half = compute_value_and_gradients(calls["function"]("half"), x=x)["x"]
    assert compute_relative_error(half, full) > 1e-5
    for build_call in calls.values():
        actual = compute_value_and_gradients(build_call("half"), x=x)["x"]
        assert compute_relative_error(actual, half) <= 1e-6
    assert compute_relative_error(torch.func.grad(calls["function"]("half"))(x), half) <= 1e-6
    compiled = torch.compile(calls["function"]("half"), fullgraph=True, backend="aot_eager")
    assert compute_relative_error(compute_value_and_gradients(compiled, x=x)["x"], half) <= 1e-6


@pytest.mark.parametrize(("backend", "d"), [("cpp", 40), ("torch", 40), ("triton", 6)])
def test_half_precision_falls_back_to_full_where_unsupported(backend, d):
    x, y = torch.randn(2, 9, d, device=DEVICE if backend == "triton" else "cpu")
    call = partial(fused_mmd, x, y, "energy", backend=backend)
    assert call(precision="half") == call()


@pytest.mark.parametrize("build", [partial(fused_mmd, torch.ones(2), torch.ones(2)), MMDLoss])
def test_unknown_precision_raises(build):
    with pytest.raises(ValueError, match="precision must be one of"):
        build(precision="int8")


def test_result_may_be_modified_in_place():
    x = torch.randn(9, 8, device=DEVICE, requires_grad=True)
    call = partial(fused_mmd, x, x.detach() + 1, "rbf", bandwidths=3.0, backend="triton")
    loss = call()
    loss *= 2
    assert torch.equal(torch.autograd.grad(loss, x)[0], 2 * torch.autograd.grad(call(), x)[0])


class OperationRecorder(TorchDispatchMode):
    """Records the PyTorch operations that launch a kernel or read a value, and the bytes that the others allocate."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.allocated_bytes = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        name = operation.overloadpacket.__name__
        if "empty" in name:
            self.allocated_bytes += result.nbytes
        elif not operation.is_view:
            self.names.append(name)
        return result


@needs_interpreter
@pytest.mark.parametrize("unbiased", [False, True])
def test_small_call_launches_six_kernels_and_reads_no_value(monkeypatch, unbiased):
    x = torch.randn(64, 256, requires_grad=True)
    y = torch.randn(64, 256)
    call = partial(fused_mmd, x, y, "rbf", bandwidths=16.0, unbiased=unbiased, backend="triton")
    launches = []
    replace_launch(monkeypatch, lambda kernel, *_, **__: launches.append(kernel))
    call()
    launches.clear()
    with OperationRecorder() as recorder:
        call().backward()
    assert len(launches) == 4
    assert recorder.names == ["ones_like", "mul"]


@pytest.mark.parametrize("n", [100_000, 1_000_000])
@pytest.mark.parametrize(("d", "scratch_bytes"), [(16, 0), (128, 0), (256, 256e6)])
def test_memory_is_linear_in_sample_size(monkeypatch, n, d, scratch_bytes):
    replace_launch(monkeypatch, lambda *_, **__: None)
    x = torch.empty(1, n, d, device="meta")
    pairs = Pairs(x, x, None, None, x.new_empty(1, 1), "rbf")
    with OperationRecorder() as recorder:
        mmd.compute_pair_sums(pairs, x.new_empty(1, 3, dtype=torch.float64), RequiredGradients(x=True))
    pooled_bytes = 2 * x.nbytes
    assert recorder.allocated_bytes - scratch_bytes <= 6.5 * pooled_bytes  # including the gradient
