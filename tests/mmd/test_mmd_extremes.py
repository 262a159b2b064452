"""NaN, overflow, extreme scales and extreme shapes give the correct value, NaN or an error."""

import math
from functools import partial
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmd.helpers import BANDWIDTH_KERNELS, assert_close, assert_matches_reference, is_interpreted

from bsdegen_fast import fused_mmd, median_distance, mmd_witness, rms_distance
from bsdegen_fast.interfaces.mmd import KERNELS
from bsdegen_fast.reference.mmd import compute_kernel_matrix, reference_mmd
from bsdegen_fast.testing.bounds import MMD_TOLERANCE
from bsdegen_fast.testing.memory import measure_added_bytes
from bsdegen_fast.testing.mmd import compute_value_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN", "ignore:overflow")


def get_bandwidth(kernel, sigma):
    return None if kernel in ("energy", "polynomial") else sigma


@pytest.mark.parametrize("d", [4, 20])
@pytest.mark.parametrize("kernel", ["multiscale", "rbf", "energy", "polynomial"])
def test_infinite_input_gives_no_finite_loss(target, kernel, d):
    x, y = torch.randn(2, 2, 5, d, device=target.device)
    x[0, 3, 1] = torch.inf
    y[1, 0, 0] = -torch.inf
    options = {"bandwidths": get_bandwidth(kernel, 1), "batched": True, "backend": target.backend}
    for unbiased in (False, True):
        assert not fused_mmd(x, y, kernel, unbiased=unbiased, **options).isfinite().any()


@pytest.mark.parametrize(("kernel", "d"), [*((kernel, 2) for kernel in KERNELS), ("rbf", 20), ("energy", 20)])
def test_nan_input_affects_only_its_problem(target, kernel, d):
    x, y = torch.randn(2, 3, 5, d, device=target.device)
    x[0, 3, 1] = y[1, 4, 0] = torch.nan
    bandwidths = "mean" if kernel in ("laplace", "imq") else None
    actual = compute_value_and_gradients(
        fused_mmd, x=x, y=y, kernel=kernel, bandwidths=bandwidths, batched=True, backend=target.backend
    )
    for tensor in actual.values():
        assert tensor.reshape(3, -1).isnan().any(1).tolist() == [True, True, False]
    if kernel == "laplace":
        assert median_distance(x, y, batched=True, backend=target.backend).isnan().tolist() == [[True], [True], [False]]


@pytest.mark.parametrize("invalid", [torch.nan, torch.inf])
@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("kernel", ["rbf", "linear", lambda squared: (-squared).exp()])
def test_non_finite_input_gives_no_finite_weightings_or_witness(kernel, backend, invalid):
    x, y = torch.randn(2, 5, 3)
    x[2, 1] = invalid
    weights = torch.ones(2, 5)
    assert not fused_mmd(x, y, kernel, x_weights=weights, y_weights=weights, backend=backend).isfinite().any()
    bandwidths = 1.0 if kernel == "rbf" else None
    assert not mmd_witness(x, y, y, kernel, bandwidths=bandwidths, backend=backend).isfinite().any()


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@settings(max_examples=150)
@given(
    kernel=st.sampled_from(KERNELS),
    d=st.sampled_from([1, 3, 17]),
    unbiased=st.booleans(),
    scale_exponent=st.integers(-8, 37),
    outlier_exponent=st.integers(0, 30),
    bandwidth_exponent=st.integers(-3, 3),
)
def test_finite_result_is_correct_at_any_scale(
    backend, kernel, d, unbiased, scale_exponent, outlier_exponent, bandwidth_exponent
):
    torch.manual_seed(0)
    x = 10.0**scale_exponent * torch.randn(9, d)
    y = 10.0**scale_exponent * (torch.randn(7, d) + 1)
    x[2] *= 10.0**outlier_exponent
    sigma = min(max(10.0 ** (scale_exponent + bandwidth_exponent), 1e-9), 1e9)
    options = {"bandwidths": get_bandwidth(kernel, sigma), "unbiased": unbiased}
    actual = fused_mmd(x, y, kernel, backend=backend, **options)
    expected = reference_mmd(x, y, kernel, **options)
    pooled = torch.cat([x, y]).double()
    max_kernel_value = compute_kernel_matrix(pooled, pooled, kernel, pooled.new_tensor([sigma])).abs().max()
    rounding = 16 * torch.finfo(torch.float32).eps * max_kernel_value / len(y)
    assert not actual.isfinite() or abs(actual - expected) <= MMD_TOLERANCE * abs(expected) + rounding
    assert actual.isfinite() or pooled.abs().max() > (1e5 if kernel == "polynomial" else 1e18)


@pytest.mark.parametrize(
    ("distance", "invalid"),
    [*product([median_distance, rms_distance], [torch.nan, torch.inf]), (median_distance, 1e25)],
)
@pytest.mark.parametrize("d", [3, 20])
def test_non_finite_distance_gives_nan_bandwidth_and_loss(distance, invalid, d):
    x, y = torch.randn(2, 8, d)
    x[3, 1] = invalid
    assert distance(x, y).isnan()
    assert fused_mmd(x, y, "rbf", bandwidths=distance(x, y) * torch.tensor([1, 2])).isnan()


@pytest.mark.parametrize("heuristic", ["median", "mean"])
def test_underflowing_distances_raise(heuristic):
    with pytest.raises(ValueError, match="rescale the data"):
        fused_mmd(*1e-30 * torch.randn(2, 8, 3), "rbf", bandwidths=heuristic)


@pytest.mark.parametrize("kernel", ["multiscale", "imq"])
def test_bandwidth_gradient_is_accurate_far_below_distances(target, kernel):
    x, y = 1e6 * torch.randn(2, 6, 3, device=target.device)
    options = {"kernel": kernel, "unbiased": True, "bandwidths": x.new_tensor([2e-8])}
    actual = compute_value_and_gradients(partial(fused_mmd, x, y + 2e6), backend=target.backend, **options)
    expected = compute_value_and_gradients(partial(reference_mmd, x, y + 2e6), **options)
    assert_close(actual["bandwidths"], expected["bandwidths"])


@pytest.mark.parametrize("kernel", BANDWIDTH_KERNELS)
@pytest.mark.parametrize("d", [3, 40])
def test_bandwidths_at_range_limits_are_accurate(target, kernel, d):
    x, y = torch.randn(2, 8 if is_interpreted(target) else 130, d, device=target.device) / d**0.5
    for scale, bandwidths in [(1e-9, [1e-9]), (1e9, [1e9]), (100, [1e-9, 100])]:
        tensors = {"x": scale * x, "y": scale * (y + 0.3), "bandwidths": x.new_tensor(bandwidths)}
        assert_matches_reference(target.backend, kernel=kernel, unbiased=True, **tensors)


@pytest.mark.parametrize(
    ("kernel", "row_counts", "dtype"),
    [
        *product(["rbf", "energy", "polynomial"], [(1, 1), (2, 3), (7, 9)], [torch.float32, torch.float64]),
        ("polynomial", (17, 33), torch.float32),
        ("rbf", (3, 66), torch.float32),
    ],
)
def test_few_rows_with_many_features_are_accurate(kernel, row_counts, dtype):
    x = torch.randn(row_counts[0], 8201, dtype=dtype)
    y = 1.5 * torch.randn(row_counts[1], 8201) + 0.5
    y[0] = x[-1] + 0.05 * y[0]
    tensors = {"x": x, "y": y}
    if len(x) > 1:
        tensors["x_weights"] = torch.rand(len(x)) + 0.1
    assert_matches_reference("cpp", kernel=kernel, bandwidths=get_bandwidth(kernel, 200.0), **tensors)


def test_memory_is_linear_in_features():
    x = torch.randn(2, 2**20, requires_grad=True)
    y = torch.randn(2, 2**20)
    fused_mmd(x[:, :9], y[:, :9], "energy")
    assert measure_added_bytes(lambda: fused_mmd(x, y, "energy"), x.device) < 4 * (x.nbytes + y.nbytes)


def test_energy_kernel_raises_if_squared_distances_underflow():
    x, y = torch.randn(2, 8, 3)
    assert_close(fused_mmd(1e-15 * x, 1e-15 * y, "energy"), 1e-15 * fused_mmd(x, y, "energy"))
    weights = torch.rand(8)
    variants = [{}, {"x_weights": weights}, {"x_weights": weights[None]}, {"batched": True}]
    for scale, options in product((1e-20, 1e-25), variants):
        fused_mmd(x, y, "energy", **options)  # a valid call must not disable the check of the next one
        with pytest.raises(ValueError, match="rescale"):
            fused_mmd(scale * x, scale * y, "energy", **options)


def test_energy_kernel_gives_nan_under_vmap_if_squared_distances_underflow():
    x, y = torch.randn(2, 8, 3)
    scales = torch.tensor([1, 1e-25, 0])[:, None, None]
    values = torch.vmap(partial(fused_mmd, kernel="energy"))(scales * x, scales * y)
    assert values.isnan().tolist() == [False, True, False]


def compute_custom_laplace(x, y, scale, backend):
    return fused_mmd(x, y, lambda squared: (-squared.sqrt() / scale).exp(), backend=backend)


def compute_two_layers(x, y, scale, backend):
    return fused_mmd((x / scale, x), (y / scale, y), lambda a, b: (-a - b.sqrt() / scale).exp(), backend=backend)


SCALE_FREE_CALLS = {
    "default": lambda x, y, scale, backend: fused_mmd(x, y, backend=backend),
    "median": lambda x, y, scale, backend: median_distance(x, y, backend=backend) / scale,
    "rms": lambda x, y, scale, backend: rms_distance(x, y) / scale,
    "energy": lambda x, y, scale, backend: fused_mmd(x, y, "energy", backend=backend) / scale,
    "witness": lambda x, y, scale, backend: mmd_witness(x, y, y[:1], "energy", backend=backend) / scale,
    "custom kernel": compute_custom_laplace,
    "second layer": compute_two_layers,
}


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("name", SCALE_FREE_CALLS)
def test_any_scale_gives_correct_value_nan_or_error(name, backend):
    x = torch.randn(20, 4)
    y = torch.randn(17, 4) + 1
    call = partial(SCALE_FREE_CALLS[name], backend=backend)
    expected = float(call(x, y, 1.0))
    for exponent in range(-32, 33):
        scale = 10.0**exponent
        try:
            value = float(call(scale * x, scale * y, scale))
        except ValueError as error:
            assert "rescale" in str(error)
            value = math.nan
        if math.isnan(value):
            assert abs(exponent) > 8
        else:
            assert value == pytest.approx(expected, rel=MMD_TOLERANCE), scale


def test_laplace_kernel_raises_if_gradient_underflows():
    x, y = 1e-22 * torch.randn(2, 8, 3)
    with pytest.raises(ValueError, match="rescale"):
        fused_mmd(x, y, "laplace", bandwidths=1.0)
