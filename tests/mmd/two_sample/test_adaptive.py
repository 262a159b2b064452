"""`mmd_test` with no bandwidths, on tensors."""

import math

import numpy as np
import pytest
import torch
from mmd.helpers import assert_close

from bsdegen_fast import mmd_test, mmd_witness
from bsdegen_fast.mmd.two_sample.columns import SortedColumns
from bsdegen_fast.testing import two_sample
from bsdegen_fast.testing.memory import measure_added_bytes


def draw_table(row_count):
    """Columns in very different units, of which the first two are correlated and the last has extreme outliers."""
    size, noise, depth, denominator = torch.randn(4, row_count)
    return torch.stack([(0.5 * size).exp(), 4000 * (size + 0.3 * noise).exp(), 60 + depth, denominator**-3], dim=1)


def test_distant_samples_get_smallest_p_value():
    assert mmd_test(torch.randn(30, 2), torch.randn(40, 2) + 10, permutations=99).p_value == 0.01


@pytest.mark.parametrize(
    ("column", "change", "is_marginal"),
    [
        (0, lambda values: 5 * values, True),
        (2, lambda values: values + 1, True),
        (0, lambda values: values.flip(0), False),
    ],
)
def test_change_in_any_column_is_detected(column, change, is_marginal):
    x = draw_table(100)
    y = draw_table(100)
    y[:, column] = change(y[:, column])
    result = mmd_test(x, y, permutations=199)
    assert result.p_value <= 0.01
    if is_marginal:
        assert result.top_features(1) == [column]
    else:
        assert result.feature_scores.max() < 3


def test_change_far_below_median_distance_is_detected():
    tests = {"adaptive": two_sample.run_adaptive_test, "median": two_sample.run_median_rbf_test}
    power = two_sample.estimate_power(
        lambda: two_sample.draw_gaussian_mixture(150, 4), tests, trials=4, permutations=99
    )
    assert power["adaptive"] == 1
    assert power["median"] <= 0.5


def test_result_is_independent_of_units_and_backend(target, few_bins):
    x = draw_table(23)
    y = draw_table(31)
    units = torch.tensor([1e-30, 1e25, 7, 1]).double()
    unscaled = mmd_test(x.to(target.device), y.to(target.device), permutations=50, backend=target.backend)
    scaled = mmd_test(x * units, y * units, permutations=50)
    assert unscaled.p_value == scaled.p_value
    assert_close(unscaled.null_statistics, scaled.null_statistics)


def test_equal_values_share_middle_rank():
    ranks = SortedColumns(torch.tensor([[5.0, 1], [0, 2], [5, 3], [5, 0], [9, 4]])).compute_ranks()
    torch.testing.assert_close(6 * ranks.T, torch.tensor([[3.0, 1, 3, 3, 5], [2, 3, 4, 1, 5]]))


@pytest.mark.parametrize(("n", "m"), [(1, 1), (1, 2), (2, 2), (1, 40)])
def test_tiny_samples_get_valid_p_value(n, m):
    assert mmd_test(torch.randn(n, 3), torch.randn(m, 3) + 9).p_value >= 0.5 / math.comb(n + m, n)


def test_memory_is_linear_in_rows():
    x, y = torch.randn(2, 8000, 2)
    mmd_test(x[:300], y[:300])
    assert measure_added_bytes(lambda: mmd_test(x, y), x.device) < 4 * 16_000**2 / 20


def test_one_percent_of_sentinels_is_detected_and_located():
    x, y = torch.randn(2, 3000, 3)
    y[:30, 1] = -999
    result = mmd_test(x, y, permutations=199)
    assert result.p_value <= 0.01
    assert result.top_features(1) == [1]
    assert (mmd_witness(x, y, y).argsort()[:30] < 30).sum() >= 27


@pytest.mark.parametrize("is_swapped", [False, True])
def test_outlier_does_not_hide_shift_in_small_sample(is_swapped):
    generator = np.random.default_rng(0)
    large = generator.normal(size=(300, 3))
    large[0, 0] = 50
    small = generator.normal(size=(12, 3)) + 1
    samples = (small, large) if is_swapped else (large, small)
    assert mmd_test(*samples, permutations=499).p_value <= 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrower_dtype_is_not_detected(dtype):
    rows = torch.tensor([4.99, 9.99, 19.99], dtype=torch.float64)[torch.randint(3, (100, 2))]
    assert mmd_test(rows.to(dtype), rows, permutations=99).p_value > 0.9


def test_all_nan_sample_differs_from_numbers():
    x = torch.randn(30, 2)
    assert mmd_test(x, x * torch.nan, permutations=99).p_value == 0.01
