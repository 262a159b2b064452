"""Weights, rows of weight 0, and several weightings."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmd.helpers import (
    assert_close,
    assert_functions_match,
    compute_matern,
    compute_reference_weightings,
    get_bandwidths,
)

from bsdegen_fast import MMDLoss, fused_mmd
from bsdegen_fast.interfaces.mmd import KERNELS
from bsdegen_fast.mmd import tiled
from bsdegen_fast.reference.mmd import reference_mmd
from bsdegen_fast.testing.mmd import HARD_DATA, compute_value_and_gradients, draw_hard_samples


def test_dominant_weight_is_accurate(target):
    x, y = torch.randn(2, 6, 3, device=target.device)
    weights = torch.tensor([1, 1e-18, 2e-18, 0, 1e-18, 1e-18], device=target.device)
    value = fused_mmd(x, y, "rbf", unbiased=True, x_weights=weights, backend=target.backend)
    assert_close(value, reference_mmd(x, y, "rbf", unbiased=True, x_weights=weights))


def test_weights_below_float32_range_are_accurate():
    x = torch.randn(8, 3)
    y = torch.randn(9, 3)
    weights = torch.randn(8).double().exp()
    expected = reference_mmd(x, y, x_weights=weights)
    assert_close(fused_mmd(x, y, x_weights=weights * math.exp(-200)), expected)


@pytest.mark.parametrize("d", [3, 20])
@pytest.mark.parametrize(("kernel", "bandwidths"), [("imq", "median"), ("imq", "mean"), ("polynomial", None)])
def test_zero_weight_rows_pad_batched_problems(target, kernel, bandwidths, d):
    x, y = torch.randn(2, 3, 8, d, device=target.device) + 1e4
    x_weights, y_weights = torch.rand(2, 3, 8, device=target.device) + 0.1
    x_weights[0, :5] = 0
    y_weights[0, 6:] = 0
    y_weights[1, ::2] = 0
    x[x_weights == 0] = 0
    y[y_weights == 0] = 0
    options = {"kernel": kernel, "bandwidths": bandwidths, "unbiased": True}
    values = fused_mmd(x, y, x_weights=x_weights, y_weights=y_weights, batched=True, backend=target.backend, **options)
    for value, x_rows, y_rows, a, b in zip(values, x, y, x_weights, y_weights, strict=True):
        expected = reference_mmd(x_rows[a > 0], y_rows[b > 0], x_weights=a[a > 0], y_weights=b[b > 0], **options)
        assert_close(value, expected)
        assert_close(reference_mmd(x_rows, y_rows, x_weights=a, y_weights=b, **options), expected)


@pytest.mark.parametrize("bandwidths", ["median", "mean"])
def test_padding_is_ignored_when_other_rows_coincide(bandwidths):
    x = torch.tensor([5.0, 0.1, 0.1, 0.1])
    weights = torch.tensor([0.0, 1, 1, 1]).requires_grad_()
    actual = compute_value_and_gradients(
        fused_mmd, x=x, y=x[1:], x_weights=weights, kernel="rbf", bandwidths=bandwidths
    )
    expected = compute_value_and_gradients(
        reference_mmd, x=x, y=x[1:], x_weights=weights, kernel="rbf", bandwidths=bandwidths
    )
    torch.testing.assert_close(actual, expected, check_dtype=False)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN", "ignore:overflow")
@pytest.mark.parametrize("padding_value", [-9999, 1e9, 1e30, torch.nan])
@pytest.mark.parametrize(("kernel", "d"), [("polynomial", 3), ("laplace", 20), ("energy", 3)])
@pytest.mark.parametrize("is_learned", [False, True])
def test_padding_values_have_no_effect(kernel, d, padding_value, is_learned):
    x = torch.randn(12, d)
    y = torch.randn(12, d) + 1
    weights = torch.rand(12) * (torch.arange(12) % 3 > 0)
    is_used = weights > 0
    options = {"kernel": kernel, "x_weights": weights[is_used], "y_weights": weights[is_used]}
    expected = compute_value_and_gradients(partial(reference_mmd, **options), x=x[is_used], y=y[is_used])
    x[~is_used] = padding_value
    y[~is_used] = padding_value
    weights.requires_grad_(is_learned)
    actual = compute_value_and_gradients(
        partial(fused_mmd, kernel=kernel, x_weights=weights, y_weights=weights), x=x, y=y
    )
    assert_close(actual["value"], expected["value"])
    for name in ("x", "y"):
        assert_close(actual[name][is_used], expected[name])
    assert not actual["x"][~is_used].any()
    if kernel != "laplace":  # whose bandwidth would depend on the reference alone
        loss = MMDLoss(kernel, reference=y, reference_weights=weights)
        assert_close(loss(x, x_weights=weights), expected["value"])


@pytest.mark.parametrize(
    ("kernel", "d", "unbiased"),
    [
        *((kernel, 3, False) for kernel in (*KERNELS, "linear", compute_matern)),
        *((kernel, 20, True) for kernel in ("rbf", "polynomial", "linear", compute_matern)),
    ],
)
def test_weightings_match_reference_in_several_tiles(target, small_tiles, kernel, d, unbiased):
    tensors = {
        "x": torch.randn(19, d),
        "y": torch.randn(9, d) + 1,
        "x_weights": torch.rand(3, 19),
        "y_weights": torch.rand(3, 9),
    }
    tensors["y"][0] = tensors["x"][-1] + 0.01
    if kernel in ("rbf", "imq"):
        tensors["bandwidths"] = torch.tensor(get_bandwidths(kernel, d))
    options = {"kernel": kernel, "unbiased": unbiased}
    tensors = {name: tensor.to(target.device) for name, tensor in tensors.items()}
    assert_functions_match(
        partial(fused_mmd, backend=target.backend, **options),
        partial(compute_reference_weightings, **options),
        **tensors,
    )


@given(
    n=st.integers(2, 150),
    m=st.integers(2, 150),
    d=st.sampled_from([1, 5, 17, 70]),
    weighting_count=st.sampled_from([1, 5, 66]),
    kernel=st.sampled_from([*KERNELS[:5], compute_matern]),
    unbiased=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    differentiated=st.sampled_from(["x", "y", "xy"]),
    tile_rows=st.sampled_from([100, 1024]),
)
def test_constant_weightings_match_reference_at_any_size(
    n, m, d, weighting_count, kernel, unbiased, dtype, differentiated, tile_rows
):
    torch.manual_seed(0)
    tensors = {"x": torch.randn(n, d, dtype=dtype), "y": 1.5 * torch.randn(m, d, dtype=dtype) + 1}
    options = {name: tensors.pop(name) for name in "xy" if name not in differentiated}
    options |= {"kernel": kernel, "bandwidths": get_bandwidths(kernel, d), "unbiased": unbiased}
    options |= {"x_weights": torch.rand(weighting_count, n), "y_weights": torch.rand(m, weighting_count).T}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled, "CPU_TILE_ROWS", tile_rows)
        # The float64 reference is too slow for many weightings.
        reference = compute_reference_weightings if weighting_count < 66 else partial(fused_mmd, backend="torch")
        assert_functions_match(partial(fused_mmd, **options), partial(reference, **options), **tensors)


@pytest.mark.parametrize("kind", HARD_DATA)
@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_weightings_match_reference_on_hard_data_under_autocast(backend, kind):
    x, y = draw_hard_samples(kind, 70, 40, 30, "cpu")
    weights = {"x_weights": torch.rand(2, 70), "y_weights": torch.rand(2, 40), "unbiased": True}
    for kernel in ("multiscale", "polynomial", "linear", lambda squared: 1 / (1 + squared)):
        with torch.autocast("cpu", torch.bfloat16):
            mmd = partial(fused_mmd, kernel=kernel, backend=backend, **weights)
            assert_functions_match(mmd, partial(compute_reference_weightings, kernel=kernel, **weights), x=x, y=y)


@pytest.mark.parametrize("is_learned", [False, True])
@pytest.mark.parametrize("unbiased", [False, True])
def test_empty_weighting_gives_zero_and_padding_has_no_effect(target, unbiased, is_learned):
    x, y = torch.randn(2, 6, 3, device=target.device)
    x_weights, y_weights = torch.rand(2, 4, 6, device=target.device)
    x_weights[1] = 0
    y_weights[2] = 0
    x_weights[3, 1:] = 0  # the last weighting has one row, and so no pair for U
    options = {"kernel": "rbf", "bandwidths": "mean", "unbiased": unbiased, "backend": target.backend}
    unpadded = compute_value_and_gradients(
        partial(fused_mmd, x_weights=x_weights, y_weights=y_weights.requires_grad_(is_learned), **options), x=x, y=y
    )
    assert (unpadded["value"] != 0).tolist() == [True, False, False, not unbiased]
    padding = {"x": torch.cat([x, x[:1] * torch.nan]), "x_weights": torch.nn.functional.pad(x_weights, (0, 1))}
    padded = compute_value_and_gradients(fused_mmd, y=y, y_weights=y_weights, **padding, **options)
    assert all(tensor.isfinite().all() for tensor in padded.values())
    for name, expected in unpadded.items():
        assert_close(padded[name][:6], expected)
    assert not fused_mmd(x, y, x_weights=0 * x_weights, y_weights=y_weights, **options).any()


@pytest.mark.parametrize("kernel", ["rbf", "linear", compute_matern])
def test_dominant_weight_in_weighting_is_accurate(kernel):
    x, y = torch.randn(2, 4, 3)
    weights = {"x_weights": torch.tensor([[1e-18, 1, 2e-18, 1e-18]]), "y_weights": torch.ones(1, 4), "unbiased": True}
    assert_functions_match(
        partial(fused_mmd, kernel=kernel, **weights),
        partial(compute_reference_weightings, kernel=kernel, **weights),
        x=x,
        y=y,
    )


@pytest.mark.parametrize("kernel", ["rbf", compute_matern])
def test_batched_weightings_match_reference(kernel):
    x = torch.randn(3, 5, 2)
    y = torch.randn(3, 4, 2)
    x_weights = torch.rand(3, 2, 5)
    y_weights = torch.rand(3, 2, 4)

    def compute_expected(x, y):
        return torch.stack(
            [
                compute_reference_weightings(*problem, kernel=kernel)
                for problem in zip(x, y, x_weights, y_weights, strict=True)
            ]
        )

    assert_functions_match(
        partial(fused_mmd, kernel=kernel, x_weights=x_weights, y_weights=y_weights, batched=True),
        compute_expected,
        x=x,
        y=y,
    )
