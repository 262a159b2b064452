"""Bandwidths far above the data's spread, where every kernel value is nearly 1."""

import pytest
import torch

from bsdegen_fast.testing.bounds import MMD_TOLERANCE
from bsdegen_fast.testing.mmd import compute_mmd_errors

X_ROW_COUNT = 70
Y_ROW_COUNT = 20


@pytest.mark.parametrize("kernel", ["multiscale", "rbf", "laplace", "imq"])
@pytest.mark.parametrize(("d", "spread", "unbiased"), [(3, 1e-4, True), (40, 1e-2, True), (40, 0.15, False)])
def test_large_bandwidths_are_accurate(target, kernel, d, spread, unbiased):
    x = 5 + spread * torch.randn(X_ROW_COUNT, d, device=target.device)
    y = 5 + spread * torch.randn(Y_ROW_COUNT, d, device=target.device)
    errors = compute_mmd_errors(target.backend, x=x, y=y, kernel=kernel, bandwidths=[2, 10], unbiased=unbiased)
    assert max(errors.values()) <= MMD_TOLERANCE, errors


@pytest.mark.parametrize("d", [3, 40])
@pytest.mark.parametrize("unbiased", [False, True])
def test_bandwidth_that_is_large_in_some_tiles_is_accurate(target, d, unbiased):
    x = torch.randn(X_ROW_COUNT, d, device=target.device) / d**0.5
    y = torch.randn(Y_ROW_COUNT, d, device=target.device) / d**0.5
    x[64:] += 10  # only the tiles with these rows have distances above the larger bandwidth
    errors = compute_mmd_errors(
        target.backend,
        x=x,
        y=y,
        bandwidths=x.new_tensor([0.5, 10]),
        unbiased=unbiased,
        x_weights=torch.rand(X_ROW_COUNT).to(x),
        y_weights=torch.rand(Y_ROW_COUNT).to(x),
    )
    assert max(errors.values()) <= MMD_TOLERANCE, errors
