"""Second and third derivatives."""

from functools import partial

import pytest
import torch
from mmd.helpers import assert_all_close, assert_close, compute_matern, draw_inputs, is_interpreted

from bsdegen_fast import fused_mmd
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.interfaces.mmd import KERNELS
from bsdegen_fast.reference.mmd import reference_mmd
from bsdegen_fast.testing.mmd import compute_value_and_gradients


@pytest.mark.parametrize("kernel", KERNELS)
def test_fused_kernels_pass_gradcheck_and_gradgradcheck(kernel):
    tensors = {
        name: tensor.requires_grad_() for name, tensor in draw_inputs(kernel, 4, 3, 2, dtype=torch.float64).items()
    }

    def compute_mmd(*inputs):
        return fused_mmd(kernel=kernel, unbiased=True, **dict(zip(tensors, inputs, strict=True)))

    assert torch.autograd.gradcheck(compute_mmd, list(tensors.values()), fast_mode=True)
    assert torch.autograd.gradgradcheck(compute_mmd, list(tensors.values()), fast_mode=True)


@pytest.mark.parametrize("kernel", ["rbf", "energy", "polynomial"])
def test_hessian_vector_product_matches_reference(kernel):
    tensors = draw_inputs(kernel, 6, 5, 3)
    directions = tuple(torch.randn_like(tensor) for tensor in tensors.values())

    def compute_product(mmd):
        def compute_square(*inputs):
            return mmd(kernel=kernel, unbiased=True, **dict(zip(tensors, inputs, strict=True))).square()

        return torch.autograd.functional.hvp(compute_square, tuple(tensors.values()), directions)[1]

    for actual, expected in zip(compute_product(fused_mmd), compute_product(reference_mmd), strict=True):
        assert_close(actual, expected)


def test_third_derivative_raises():
    x = torch.randn(6, 3, requires_grad=True)
    (first,) = torch.autograd.grad(fused_mmd(x, torch.randn(5, 3)), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="third derivatives"):
        torch.autograd.grad((second + x).square().sum(), x)


@pytest.mark.parametrize(("kernel", "n", "d"), [*((kernel, 9, 20) for kernel in KERNELS), ("rbf", 400, 2)])
def test_gradient_penalty_matches_reference(target, kernel, n, d):
    if is_interpreted(target):
        n = min(n, 20)

    def compute_penalty(mmd, **tensors):
        (gradient,) = torch.autograd.grad(mmd(kernel=kernel, **tensors).sqrt(), tensors["x"], create_graph=True)
        return gradient.square().sum()

    tensors = draw_inputs(kernel, n, 7, d, target.device)
    tensors["x"][1] = tensors["x"][0]
    actual = compute_value_and_gradients(
        partial(compute_penalty, partial(fused_mmd, backend=target.backend)), **tensors
    )
    expected = compute_value_and_gradients(partial(compute_penalty, reference_mmd), **tensors)
    assert_all_close(actual, expected)


@pytest.mark.parametrize("kernel", ["rbf", lambda squared: 1 / (1 + squared)])
def test_weightings_pass_gradgradcheck(small_tiles, kernel):
    x = torch.randn(10, 2, dtype=torch.float64, requires_grad=True)
    weights = {"x_weights": torch.rand(2, 10), "y_weights": torch.rand(2, 10)}
    mmd = partial(fused_mmd, kernel=kernel, bandwidths=3.0 if kernel == "rbf" else None, **weights)
    assert torch.autograd.gradgradcheck(lambda x: mmd(x, 2 * x + 1), x, fast_mode=True)


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("route", ["weightings", "function"])
@pytest.mark.parametrize("row_count", [4, 12])
def test_second_derivatives_include_pairs_of_equal_rows(small_tiles, backend, route, row_count):
    x, y, direction = torch.randn(3, row_count, 3, dtype=torch.float64)
    x[-1] = x[0]
    y[1] = x[1]
    weights = torch.ones(1, row_count)
    options = {
        "weightings": {"kernel": "rbf", "bandwidths": 1.0, "x_weights": weights, "y_weights": weights},
        "function": {"kernel": lambda squared: (-squared / 2).exp()},
    }[route]

    def compute_mean_kernel(a, b):
        return (-(a[:, None] - b).square().sum(2) / 2).exp().mean()

    def compute_dense_mmd(x):
        return compute_mean_kernel(x, x) + compute_mean_kernel(y, y) - 2 * compute_mean_kernel(x, y)

    actual = torch.autograd.functional.vhp(lambda x: fused_mmd(x, y, backend=backend, **options).sum(), x, direction)[1]
    expected = torch.autograd.functional.vhp(compute_dense_mmd, x, direction)[1]
    assert compute_relative_error(actual, expected) <= 1e-10


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("row_count", [4, 12])
def test_square_root_has_second_derivative_only_without_equal_rows(small_tiles, backend, row_count):
    x, y, direction = torch.randn(3, row_count, 3, dtype=torch.float64)

    def compute_product(kernel):
        return torch.autograd.functional.vhp(lambda x: fused_mmd(x, y, kernel, backend=backend), x, direction)[1]

    def compute_smooth_matern(squared):
        return compute_matern(squared + 1e-12)

    assert compute_relative_error(compute_product(compute_matern), compute_product(compute_smooth_matern)) <= 1e-8
    x[-1] = x[0]
    assert torch.func.grad(fused_mmd)(x, y, compute_matern).isfinite().all()
    assert compute_product(compute_smooth_matern).isfinite().all()
    with pytest.raises(ValueError, match="two rows are equal"):
        compute_product(compute_matern)
