"""Values and gradients against the float64 reference and against closed forms."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmd.helpers import assert_all_close, assert_close, assert_matches_reference, draw_inputs, is_interpreted

from bsdegen_fast import fused_mmd
from bsdegen_fast.interfaces.mmd import KERNELS
from bsdegen_fast.reference.mmd import compute_kernel_matrix, reference_mmd
from bsdegen_fast.testing.mmd import HARD_DATA, PAPER_BANDWIDTHS, compute_value_and_gradients, draw_hard_samples


@pytest.mark.parametrize(
    ("x", "y", "options", "expected"),
    [
        ([0, 1], [0, 1], {}, 0.0),
        ([0, 1], [0, 1], {"unbiased": True}, -0.393469),
        ([0, 1, 2], [0, 1], {}, 0.117933),
        ([0, 1, 2], [0, 1], {"unbiased": True}, -0.262313),
        ([0], [0, 1], {}, 0.196735),
        ([10_000, 10_001], [10_002, 10_003], {}, 1.162376),
        ([0, 1], [2, 3], {"x_weights": [1, 3]}, 1.062704),
        ([0, 1, 1, 1], [2, 3], {}, 1.062704),
        ([2, 3], [0, 1], {"y_weights": [1e-30, 3e-30]}, 1.062704),
    ],
)
def test_points_on_line_give_known_values(target, x, y, options, expected):
    create_tensor = partial(torch.tensor, dtype=torch.float32, device=target.device)
    options = {name: create_tensor(value) if isinstance(value, list) else value for name, value in options.items()}
    for mmd in (partial(fused_mmd, backend=target.backend), reference_mmd):
        value = mmd(create_tensor(x), create_tensor(y), "rbf", bandwidths=1, **options)
        assert value.shape == ()
        assert float(value) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("kernel", "bandwidths", "expected"),
    [
        ("multiscale", None, 8 - 2 * sum(sigma**2 / (sigma**2 + 25) for sigma in (1.25, 2.5, 5, 10))),
        ("rbf", None, 8 - 2 * sum(math.exp(-12.5 / sigma**2) for sigma in (1.25, 2.5, 5, 10))),
        ("laplace", None, 2 - 2 / math.e),
        ("imq", None, 2 - 2**0.5),
        ("imq", 10, 2 - 2 / 1.25**0.5),
        ("energy", None, 10),
        ("polynomial", None, 1.5**3 + 17**3 - 2 * 3**3),
    ],
)
def test_kernels_give_known_values_for_two_points(target, kernel, bandwidths, expected):
    x, y = torch.tensor([[[1.0, 0.0]], [[4.0, 4.0]]], device=target.device)
    for mmd in (partial(fused_mmd, backend=target.backend), reference_mmd):
        assert float(mmd(x, y, kernel, bandwidths=bandwidths)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("d", [3, 33])
@pytest.mark.parametrize("unbiased", [False, True])
def test_all_gradients_match_reference(target, kernel, d, unbiased):
    n = 67 if unbiased and kernel in ("rbf", "polynomial") else 7
    arguments = draw_inputs(kernel, n, 8, d, target.device)
    assert_matches_reference(target.backend, kernel=kernel, unbiased=unbiased, **arguments)


@pytest.mark.parametrize("kind", HARD_DATA)
@pytest.mark.parametrize("d", [3, 60])
def test_hard_data_matches_reference_under_autocast(target, kind, d):
    n = 12 if is_interpreted(target) else 130
    m = 8 if is_interpreted(target) else 100
    x, y = draw_hard_samples(kind, n, m, d, target.device)
    with torch.autocast(target.device, torch.bfloat16):
        for kernel in ("multiscale", "laplace", "polynomial") if is_interpreted(target) else KERNELS:
            if (kind, kernel) == ("outlier", "energy"):
                continue  # see test_small_unbiased_value_has_only_rounding_error
            bandwidths = d**0.5 if kernel in ("laplace", "imq") else PAPER_BANDWIDTHS.get(kernel)
            assert_matches_reference(target.backend, x=x, y=y, kernel=kernel, bandwidths=bandwidths, unbiased=True)


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("kernel", ["multiscale", "rbf", "imq", "energy"])
@pytest.mark.parametrize(("n", "d", "noise"), [(8, 3, 5e-3), (64, 100, 1e-4), (200, 20, 1e-4)])
def test_near_copies_meet_absolute_error_bound(backend, kernel, n, d, noise):
    x = torch.randn(n, d)
    y = x.flip(0) + noise * torch.randn(n, d)
    bandwidths = None if kernel == "energy" else (2 * d) ** 0.5
    typical_value = compute_kernel_matrix(x, y, kernel, x.new_tensor([bandwidths or 1])).square().mean().sqrt()
    value = fused_mmd(x, y, kernel, bandwidths=bandwidths, backend=backend)
    assert abs(value - reference_mmd(x, y, kernel, bandwidths=bandwidths)) <= 2e-6 * typical_value / n


@pytest.mark.parametrize(("kind", "kernel"), [("outlier", "energy"), ("repeated rows", "multiscale")])
def test_small_unbiased_value_has_only_rounding_error(target, kind, kernel):
    """The large values cancel: an outlier's distances always, and those of equal rows at these sizes.

    n² values that each err by k ulps change their mean by about k/n ulps.
    """
    x, y = draw_hard_samples(kind, 8, 8, 60, target.device)
    actual = compute_value_and_gradients(
        fused_mmd,
        backend=target.backend,
        x=x,
        y=y,
        kernel=kernel,
        bandwidths=PAPER_BANDWIDTHS.get(kernel),
        unbiased=True,
    )
    expected = compute_value_and_gradients(
        reference_mmd, x=x, y=y, kernel=kernel, bandwidths=PAPER_BANDWIDTHS.get(kernel), unbiased=True
    )
    typical_value = compute_kernel_matrix(x, y, kernel, x.new_tensor([0.2, 0.5, 0.9, 1.3])).square().mean().sqrt()
    assert abs(expected["value"]) < 1e-3 * typical_value
    assert abs(actual["value"] - expected["value"]) <= 16 * torch.finfo(torch.float32).eps * typical_value / len(y)
    for name in ("x", "y"):
        assert_close(actual[name], expected[name])


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@given(
    n=st.integers(2, 150),
    m=st.integers(2, 150),
    d=st.sampled_from([1, 2, 5, 15, 16, 17, 31, 64, 65, 131]),
    kernel=st.sampled_from(KERNELS),
    unbiased=st.booleans(),
    differentiated=st.sets(st.sampled_from(["x", "y", "x_weights", "y_weights"]), min_size=1),
)
def test_any_size_and_gradient_subset_matches_reference(backend, n, m, d, kernel, unbiased, differentiated):
    torch.manual_seed(0)
    constants = draw_inputs(kernel, n, m, d)
    tensors = {name: constants.pop(name) for name in differentiated}
    options = {"kernel": kernel, "unbiased": unbiased, **constants}
    actual = compute_value_and_gradients(partial(fused_mmd, backend=backend, **options), **tensors)
    expected = compute_value_and_gradients(partial(reference_mmd, **options), **tensors)
    for name, row_count in (("x_weights", n), ("y_weights", m)):
        if unbiased and row_count == 2:  # U does not depend on the weights, so a relative error is undefined
            expected.pop(name, None)
    assert_all_close(actual, expected)


@pytest.mark.parametrize("d", [3, 20])
@pytest.mark.parametrize("side", [0, 1])
def test_gradient_of_one_sample_matches_reference(target, d, side):
    samples = [tensor.to(target.device) for tensor in (torch.randn(70, d), torch.randn(66, d) + 1)]
    samples[side].requires_grad_()
    actual = fused_mmd(*samples, "energy", backend=target.backend)
    expected = reference_mmd(*samples, "energy")
    assert_close(actual, expected)
    (actual_gradient,) = torch.autograd.grad(actual, samples[side])
    (expected_gradient,) = torch.autograd.grad(expected, samples[side])
    assert_close(actual_gradient, expected_gradient)


@pytest.mark.parametrize("d", [2, 40])
def test_biased_value_of_equal_samples_is_not_negative(target, d):
    x = torch.randn(6, 10, d, device=target.device)
    values = fused_mmd(x, x.flip(1), "rbf", batched=True, backend=target.backend)
    assert ((values >= 0) & (values < 1e-6)).all()


@pytest.mark.parametrize("kernel", ["laplace", "energy"])
@pytest.mark.parametrize("d", [1, 40])
def test_equal_rows_have_zero_subgradient(target, kernel, d):
    x = torch.randn(3, d, device=target.device)[[0, 0, 1, 2]]
    assert_matches_reference(target.backend, x=x, y=x[:3], kernel=kernel, bandwidths=1 if kernel == "laplace" else None)
