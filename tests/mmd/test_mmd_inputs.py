"""Batches, strides, dtypes, NumPy arrays and data frames."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from mmd.helpers import (
    BANDWIDTH_KERNELS,
    assert_all_close,
    assert_close,
    assert_functions_match,
    assert_matches_reference,
    compute_matern,
    draw_inputs,
)

from bsdegen_fast import MMDLoss, fused_mmd, mmd_test, mmd_witness
from bsdegen_fast.reference.mmd import reference_mmd
from bsdegen_fast.testing.mmd import compute_value_and_gradients


@pytest.mark.parametrize(("kernel", "d"), [("rbf", 2), ("imq", 20), ("polynomial", 3)])
def test_batched_problems_are_independent(target, kernel, d):
    problems = [draw_inputs(kernel, 7, 5, d, target.device) for _ in range(3)]
    if kernel in BANDWIDTH_KERNELS:
        problems[1]["bandwidths"] *= 2
    stacked = {}
    for name in problems[0]:
        stacked[name] = torch.stack([problem[name] for problem in problems])
    factors = torch.tensor([1.0, -2.0, 3.0], device=target.device)

    def compute_scaled_mmd(**tensors):
        return factors * fused_mmd(kernel=kernel, unbiased=True, batched=True, backend=target.backend, **tensors)

    actual = compute_value_and_gradients(compute_scaled_mmd, **stacked)
    for index, problem in enumerate(problems):
        for name, expected in compute_value_and_gradients(
            reference_mmd, kernel=kernel, unbiased=True, **problem
        ).items():
            assert_close(actual[name][index], factors[index] * expected)


def test_many_small_problems_share_bandwidths_and_weights():
    x = torch.randn(3000, 6, 2)
    y = torch.randn(3000, 5, 2) + 1
    tensors = {"x": x, "y": y, "bandwidths": torch.tensor([0.5, 2.0]), "x_weights": torch.rand(6)}
    actual = compute_value_and_gradients(fused_mmd, batched=True, backend="cpp", **tensors)
    expected = compute_value_and_gradients(fused_mmd, batched=True, backend="torch", **tensors)
    assert_all_close(actual, expected)
    assert_close(actual["value"][-1], reference_mmd(**tensors | {"x": x[-1], "y": y[-1]}))


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "rbf", "unbiased": True},
        {"kernel": "imq", "bandwidths": "mean", "y_weights": torch.tensor([1.0, 0, 2, 3, 1, 1])},
        {"kernel": "polynomial", "unbiased": True, "x_weights": torch.arange(1.0, 6)},
        {"kernel": compute_matern},
    ],
)
def test_batch_shares_one_y(target, options):
    options = {name: value.to(target.device) if torch.is_tensor(value) else value for name, value in options.items()}
    x = torch.randn(3, 5, 2, device=target.device)
    y = torch.randn(6, 2, device=target.device)
    mmd = partial(fused_mmd, batched=True, backend=target.backend, **options)
    assert_functions_match(
        mmd, lambda x, y: torch.stack([reference_mmd(problem, y, **options) for problem in x]), x=x, y=y
    )
    if target.backend == "cpp":
        assert torch.equal(mmd(x, y[None]), mmd(x, y))
        torch.testing.assert_close(
            MMDLoss(options["kernel"], reference=y, batched=True)(x)[0],
            MMDLoss(options["kernel"], reference=y)(x[0]),
        )


def test_images_and_strided_views_match_reference(target):
    x = torch.randn(18, 4, 5, 3, device=target.device).permute(0, 3, 1, 2)[::2]
    y = torch.randn(60, 8, device=target.device).T[1:]
    weights = torch.rand(18, device=target.device)[1::2]
    assert_matches_reference(target.backend, x=x, y=y, x_weights=weights, kernel="rbf", unbiased=True)
    assert_matches_reference(target.backend, x=x[:1].expand(9, -1, -1, -1), y=y, kernel="rbf", unbiased=True)


def test_lazy_negation_and_zero_tensors_are_materialized(target):
    x, y = torch.randn(2, 5, 3, device=target.device)
    sigma = x.new_tensor([2.0])
    mmd = partial(fused_mmd, kernel="laplace", backend=target.backend)
    assert mmd(torch._neg_view(-x), y, bandwidths=torch._neg_view(-sigma)) == mmd(x, y, bandwidths=sigma)
    zeros = torch._efficientzerotensor(y.shape, device=y.device)
    assert mmd(x, zeros, bandwidths=2) == mmd(x, torch.zeros_like(y), bandwidths=2)
    mmd(x.requires_grad_(), y, bandwidths=2).sgn().backward()
    assert not x.grad.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8])
def test_narrow_dtypes_are_computed_in_float32(target, dtype):
    x, y = (10 + torch.randint(2, (2, 3, 784), device=target.device)).to(dtype)
    x.requires_grad_(dtype.is_floating_point)
    value = fused_mmd(x, y, "rbf", unbiased=True, backend=target.backend)
    assert value.dtype == torch.float32
    assert_close(value, reference_mmd(x, y, "rbf", unbiased=True))
    if dtype.is_floating_point:
        assert torch.autograd.grad(value, x)[0].dtype == dtype


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (lambda array: array, torch.float64),
        (lambda array: array.astype(">f4"), torch.float32),
        (lambda array: array.astype(np.uint8), torch.float32),
        (lambda array: array.astype(np.int64) + 2**40, torch.float64),
        (lambda array: array[::-1, ::-1], torch.float64),
        (lambda array: np.broadcast_to(array, array.shape), torch.float64),
    ],
)
@pytest.mark.filterwarnings("error")
def test_numpy_arrays_keep_their_precision(convert, dtype):
    x, y = torch.randint(9, (2, 7, 3)).double()
    value = fused_mmd(convert(x.numpy()), convert(y.numpy()), "imq", x_weights=np.ones(7))
    assert value.dtype == dtype
    assert_close(value, reference_mmd(x, y, "imq"))


def test_data_frame_columns_are_matched_by_name():
    x, y = torch.randint(9, (2, 40, 3)).double()
    y[:, 1] += 20
    x_frame = pd.DataFrame(x.numpy(), columns=list("abc"))
    y_frame = pd.DataFrame(y.numpy(), columns=list("abc"))
    y_frame = y_frame[list("cab")].astype({"a": "Int64"})
    assert fused_mmd(x_frame, y_frame, "energy") == fused_mmd(x, y, "energy")
    assert fused_mmd(x_frame["a"], y_frame["a"], "energy") == fused_mmd(x[:, 0], y[:, 0], "energy")
    assert MMDLoss("energy", reference=y_frame)(x_frame) == pytest.approx(float(fused_mmd(x, y, "energy")))
    assert torch.equal(mmd_witness(x_frame, y_frame, y_frame), mmd_witness(x, y, y))
    assert mmd_test(x_frame, y_frame).top_features(1) == ["b"]
    for invalid in ("text", pd.Categorical([1] * 40), pd.Timestamp(0)):
        with pytest.raises(TypeError, match="column 'c' of y must hold real numbers"):
            mmd_test(x_frame, y_frame.assign(c=invalid), bandwidths=1)
    with pytest.raises(ValueError, match=r"x has the columns .* but y has"):
        fused_mmd(x_frame, y_frame.rename(columns={"c": "d"}))
    y_frame.loc[3, "a"] = pd.NA
    assert mmd_test(x_frame, y_frame).top_features(1) == ["b"]
    assert fused_mmd(x_frame, y_frame).isnan()
