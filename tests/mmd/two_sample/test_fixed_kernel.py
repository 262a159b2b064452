"""`mmd_test` with one kernel, and what it shares with the adaptive test: the permutations and the result."""

import math
import pickle

import numpy as np
import pytest
import torch
from mmd.helpers import BANDWIDTH_KERNELS, assert_close

from bsdegen_fast import fused_mmd, mmd_test
from bsdegen_fast.interfaces.mmd import KERNELS
from bsdegen_fast.mmd import tiled
from bsdegen_fast.mmd.two_sample import permutations
from bsdegen_fast.reference.mmd import reference_mmd
from bsdegen_fast.testing.bounds import MMD_TOLERANCE


def assert_matches_explicit_permutations(pooled, n, kernel, backend, **options):
    x = pooled[:n]
    y = pooled[n:]
    result = mmd_test(x, y, kernel, permutations=12, seed=5, backend=backend, **options)
    drawn = permutations.draw_permutations(n, len(y), 12, permutations.create_generator(5, x, y), pooled.device)
    is_in_x = (torch.arange(len(pooled), device=pooled.device) < n).repeat(13, 1)
    is_in_x[:, drawn.order[: drawn.binned_row_count]] = drawn.labels.repeat_interleave(drawn.bin_size, 1)
    assert (is_in_x.sum(1) == n).all()
    assert is_in_x[0, :n].all()

    expected = torch.stack([reference_mmd(pooled[mask], pooled[~mask], kernel, **options) for mask in is_in_x]).cpu()
    assert result.statistic == pytest.approx(float(expected[0]), rel=MMD_TOLERANCE)
    assert_close(result.null_statistics, expected[1:])
    assert result.p_value == int((expected >= expected[0]).sum()) / 13


@pytest.mark.parametrize(
    ("kernel", "d", "unbiased", "n"),
    [
        *((kernel, 2, False, 14) for kernel in [*KERNELS, "linear"]),
        *((kernel, 20, True, 9) for kernel in ("imq", "polynomial", lambda squared: 1 / (9 + squared))),
    ],
)
def test_statistics_match_explicit_permutations(target, few_bins, monkeypatch, kernel, d, unbiased, n):
    monkeypatch.setattr(tiled, "CPU_TILE_ROWS", 15)
    options = {"bandwidths": d**0.5 if kernel in BANDWIDTH_KERNELS else None, "unbiased": unbiased}
    assert_matches_explicit_permutations(torch.randn(23, d, device=target.device), n, kernel, target.backend, **options)


@pytest.mark.parametrize(("n", "m", "max_bins"), [(131, 170, 1024), (7, 300, 20), (300, 1, 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cpp_bins_can_span_several_panels(few_bins, monkeypatch, n, m, max_bins, dtype):
    monkeypatch.setattr(permutations, "_MAX_BINS", max_bins)
    assert_matches_explicit_permutations(torch.randn(n + m, 3, dtype=dtype), n, "rbf", "cpp", bandwidths=[1, 2, 30])


def test_narrow_kernel_is_not_absorbed_by_its_diagonal():
    x, y = torch.randn(2, 40, 200)
    assert mmd_test(0.8 * x, y, "rbf", bandwidths=1.6, permutations=99).p_value == 0.01


@pytest.mark.parametrize(("kernel", "trial_count"), [("energy", 500), (None, 250)])
def test_level_holds_for_sorted_rows_with_ties_and_outliers(few_bins, kernel, trial_count):
    def draw_sample(row_count):
        values = torch.randn(row_count, 3)
        values[:, 1] = values[:, 1].sign()
        values[:, 2] = 1 / values[:, 2]
        return values[values[:, 0].argsort()]

    results = [
        mmd_test(draw_sample(23), draw_sample(41), kernel, permutations=39, seed=seed) for seed in range(trial_count)
    ]
    p_values = np.array([result.p_value for result in results])
    for level in (0.05, 0.5):
        assert abs((p_values <= level).mean() - level) < 3 * math.sqrt(level * (1 - level) / trial_count)
        assert all((result.statistic > result.threshold(level)) == (result.p_value <= level) for result in results)


def test_result_is_picklable_pair_with_attributes():
    x, y = torch.randn(2, 20, 2)
    result = pickle.loads(pickle.dumps(mmd_test(x, y, bandwidths=1, permutations=30)))
    statistic, p_value = result
    assert result == (statistic, p_value)
    assert statistic == pytest.approx(float(fused_mmd(x, y, bandwidths=1)))
    assert p_value == result.p_value
    assert len(result.null_statistics) == 30
    assert result.threshold(0.01) == math.inf
    with pytest.raises(ValueError, match="only the adaptive test"):
        result.top_features()
    with pytest.raises(ValueError, match="level must be"):
        result.threshold(5)


@pytest.mark.parametrize("d", [1, 40])
def test_ties_count_against_significance(d):
    rows = torch.randn(2, d)
    for bandwidths in (None, 3):
        assert mmd_test(rows[[0] * 9], rows[[0] * 12], "rbf", bandwidths=bandwidths, permutations=50).p_value == 1
        assert (
            mmd_test(rows[[0, 1] * 30], rows[[0, 1] * 40], "rbf", bandwidths=bandwidths, permutations=200).p_value == 1
        )
    assert mmd_test(rows[[0, 1] * 300], rows[[0, 1] * 400], "rbf", bandwidths=3, permutations=200).p_value == 1


def test_seed_determines_result_without_global_generator():
    x, y = torch.randn(2, 20, 2)
    state = torch.get_rng_state()
    results = [mmd_test(x, y, seed=seed) for seed in (1, np.int64(1), 2)]
    assert results[0] == results[1] != results[2]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("kernel", "bandwidths"), [("rbf", 1), ("energy", None), ("polynomial", None)])
@pytest.mark.parametrize("invalid", [torch.nan, torch.inf])
def test_non_finite_input_raises(kernel, bandwidths, invalid):
    with pytest.raises(ValueError, match="column 1 of y holds NaN or an infinity"):
        mmd_test(torch.ones(3, 2), torch.tensor([[0, 2], [1, invalid]]), kernel, bandwidths=bandwidths)


def test_overflowing_kernel_raises():
    with pytest.raises(ValueError, match="not finite"):
        mmd_test(*torch.randn(2, 9, 2), lambda squared: (1000 * squared).exp())


def test_default_seed_shuffles_sorted_samples_differently():
    """One shuffle for all of them would make some bins always hold the same levels, and raise the test's level."""
    orders = set()
    for _ in range(30):
        x = torch.randint(4, (300, 1)).sort(0).values.float()
        y = torch.randint(4, (411, 1)).sort(0).values.float()
        generator = permutations.create_generator(0, x, y)
        drawn = permutations.draw_permutations(300, 411, 1, generator, x.device)
        orders.add(tuple(drawn.order.tolist()))
    assert len(orders) == 30


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e-7, 1e-4])
@pytest.mark.parametrize(("kernel", "curvature"), [("rbf", 0.5), ("multiscale", 1), ("imq", 0.5)])
@pytest.mark.parametrize("d", [5, 20])
def test_statistic_is_accurate_far_below_bandwidth(kernel, curvature, scale, d):
    """There k = 1 − c r²/σ², up to r⁴/σ⁴, and so MMD² = 2c ‖mean x − mean y‖²/σ²."""
    x = scale * torch.randn(40, d)
    y = scale * (torch.randn(50, d) + 1)
    result = mmd_test(x, y, kernel, bandwidths=[1, 3], permutations=99)
    expected = 2 * curvature * (1 + 1 / 9) * (x.double().mean(0) - y.double().mean(0)).square().sum()
    assert result.statistic == pytest.approx(float(expected), rel=1e-4, abs=0)
    assert result.p_value == 0.01


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e12, 1e30])
def test_energy_test_is_scale_equivariant(scale):
    x, y = torch.randn(2, 30, 3)
    unscaled = mmd_test(x, y, "energy")
    scaled = mmd_test(scale * x, scale * y, "energy")
    assert scaled == pytest.approx((scale * unscaled.statistic, unscaled.p_value), rel=1e-4, abs=0)


def test_mixed_wide_and_narrow_bandwidths_match_reference(target):
    x, y = torch.randn(2, 12, 3, device=target.device)
    result = mmd_test(x, y + 1, "laplace", bandwidths=[0.5, 50], backend=target.backend)
    assert result.statistic == pytest.approx(float(reference_mmd(x, y + 1, "laplace", bandwidths=[0.5, 50])), rel=1e-4)
