"""precision="half" in the C++ backend. test_other_machines.py also runs these checks, on an emulated instruction."""

from functools import partial

import pytest
import torch

from bsdegen_fast import MMDLoss, fused_mmd
from bsdegen_fast.backends.cpp.toolchain import detect_toolchain
from bsdegen_fast.testing.bounds import MMD_HALF_TOLERANCE
from bsdegen_fast.testing.mmd import (
    HARD_DATA,
    compute_relative_errors,
    compute_value_and_gradients,
    draw_hard_samples,
)

FEATURE_COUNT = 259  # odd, and above the minimum in csrc/mmd_half_checks.h
DISTANCE = (2 * FEATURE_COUNT) ** 0.5  # between two standard normal rows
MIN_ROUNDING_ERROR = 1e-3  # a smaller error in a gradient shows that float32 ran


def compute_half_errors(**arguments):
    """Returns the errors against precision="full", which other tests compare with the reference."""
    actual = compute_value_and_gradients(fused_mmd, precision="half", backend="cpp", **arguments)
    expected = compute_value_and_gradients(fused_mmd, backend="cpp", **arguments)
    return compute_relative_errors(actual, expected)


def assert_rounded_within_tolerance(**arguments):
    errors = compute_half_errors(**arguments)
    assert errors["x"] > MIN_ROUNDING_ERROR
    assert all(error <= MMD_HALF_TOLERANCE for error in errors.values()), errors


def check_kernels_and_shapes():
    for kernel in ("multiscale", "rbf", "laplace", "imq", "energy"):
        bandwidths = None if kernel == "energy" else torch.tensor([0.5, 1]) * DISTANCE
        for n, m in ((2, 3), (17, 64), (131, 70)):
            x, y = torch.randn(n + m, FEATURE_COUNT).split([n, m])
            weights = {"x_weights": torch.rand(n) + 0.1, "y_weights": torch.rand(m) + 0.1}
            assert_rounded_within_tolerance(x=x, y=y + 0.1, kernel=kernel, bandwidths=bandwidths, **weights)
    x, y = torch.randn(2, 9, 20, FEATURE_COUNT)
    assert_rounded_within_tolerance(x=x, y=y, kernel="rbf", batched=True)


def check_hard_data():
    for kind in HARD_DATA:
        x, y = draw_hard_samples(kind, 71, 66, FEATURE_COUNT, "cpu")
        for bandwidth in (DISTANCE / 10, DISTANCE / 4, DISTANCE, 30 * DISTANCE):
            errors = compute_half_errors(x=x, y=y, kernel="rbf", bandwidths=bandwidth)
            assert all(error <= MMD_HALF_TOLERANCE for error in errors.values()), (kind, bandwidth, errors)


def check_rounding_errors_do_not_accumulate():
    """With a wide kernel the coefficients are equal, and so are many entries of binary rows."""
    x, y = (torch.rand(2, 1500, FEATURE_COUNT) < 0.3).float()
    assert_rounded_within_tolerance(x=x + 0.02 * torch.randn_like(x), y=y, kernel="rbf", bandwidths=30 * DISTANCE)


def check_dominant_feature_runs_in_float32():
    x, y = torch.randn(2, 70, FEATURE_COUNT)
    x[:, 0] *= 1000
    y[:, 0] *= 1000
    assert not any(compute_half_errors(x=x, y=y, kernel="energy").values())


def check_cancelling_gradient_runs_in_float32():
    x, y = torch.randn(2, 70, FEATURE_COUNT)
    offset = 30 * torch.randn(FEATURE_COUNT)
    x[::2] += offset
    y[::2] += offset
    options = {"kernel": "rbf", "bandwidths": 30 * DISTANCE}
    assert not any(compute_half_errors(x=x, y=y, **options).values())

    create_loss = partial(MMDLoss, reference=y, **options)
    assert create_loss(precision="half")(x) == create_loss()(x)


def check_nan_propagates():
    x, y = torch.randn(2, 20, FEATURE_COUNT)
    x[3, 5] = torch.nan
    assert fused_mmd(x, y, "rbf", bandwidths=DISTANCE, precision="half").isnan()


HALF_PRECISION_CHECKS = (
    check_kernels_and_shapes,
    check_hard_data,
    check_rounding_errors_do_not_accumulate,
    check_dominant_feature_runs_in_float32,
    check_cancelling_gradient_runs_in_float32,
    check_nan_propagates,
)


def has_bfloat16_product():
    macros = detect_toolchain().macros
    return "__AVX512BF16__" in macros or "EMULATE_BFLOAT16" in macros


@pytest.mark.skipif(not has_bfloat16_product(), reason="needs AVX-512 BF16")
@pytest.mark.parametrize("check", HALF_PRECISION_CHECKS)
def test_half_precision_is_within_tolerance(check):
    check()


@pytest.mark.skipif(has_bfloat16_product(), reason="needs a processor without AVX-512 BF16")
def test_half_precision_is_full_without_bfloat16():
    x, y = torch.randn(2, 20, FEATURE_COUNT)
    assert not any(compute_half_errors(x=x, y=y, kernel="rbf").values())
