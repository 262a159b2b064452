"""`mmd_witness` on tensors."""

from functools import partial

import pytest
import torch
from mmd.helpers import assert_close, assert_functions_match, compute_matern, get_bandwidths

from bsdegen_fast import mmd_witness
from bsdegen_fast.reference.mmd import compute_kernel_matrix


@pytest.mark.parametrize("kernel", ["rbf", "energy", "polynomial", "linear", compute_matern])
def test_witness_matches_reference(target, small_tiles, kernel):
    tensors = {"x": torch.randn(12, 20), "y": torch.randn(7, 20) + 0.5, "points": torch.randn(18, 20)}
    tensors = {name: tensor.to(target.device) for name, tensor in tensors.items()}
    bandwidths = get_bandwidths(kernel, 20)

    def compute_expected(x, y, points):
        sigma = x.new_tensor(bandwidths or []).double()
        x_mean = compute_kernel_matrix(points.double(), x.double(), kernel, sigma).mean(1)
        y_mean = compute_kernel_matrix(points.double(), y.double(), kernel, sigma).mean(1)
        return x_mean - y_mean

    witness = partial(mmd_witness, kernel=kernel, bandwidths=bandwidths, backend=target.backend)
    assert_functions_match(witness, compute_expected, **tensors)
    assert_close(witness(**tensors), compute_expected(**tensors))


def test_adaptive_witness_finds_changed_rows_in_any_units():
    x, y = torch.randn(2, 300, 4)
    y[:30, 2] += 6
    units = torch.tensor([2.0**20, 1, 2.0**-20, 1])
    witness = mmd_witness(x * units, y * units, y * units)
    assert torch.equal(witness, mmd_witness(x, y, y))
    assert (witness.argsort()[:10] < 30).all()
    assert mmd_witness(x, y, y[:0]).shape == (0,)
