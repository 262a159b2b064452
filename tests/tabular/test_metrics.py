"""The table metrics are near their optimum for equal distributions, and detect different ones."""

import numpy as np
import pytest

from bsdegen_fast.tabular.metrics import compute_classifier_auc, compute_column_distance, compute_correlation_error

NO_CATEGORIES = [False, False]


def draw_correlated_rows(rng):
    first_column = rng.normal(size=1000)
    second_column = first_column + rng.normal(size=1000) / 10
    return np.c_[first_column, second_column]


@pytest.fixture
def row_sets():
    """Two draws from one distribution, and the second draw with independent columns."""
    rng = np.random.default_rng(0)
    samples = draw_correlated_rows(rng)
    reference = draw_correlated_rows(rng)
    shuffled = np.c_[reference[:, 0], rng.permutation(reference[:, 1])]
    return samples, reference, shuffled


def test_classifier_auc_detects_shuffled_column(row_sets):
    samples, reference, shuffled = row_sets
    assert compute_classifier_auc(samples, reference, NO_CATEGORIES) == pytest.approx(0.5, abs=4 / 6000**0.5)
    assert compute_classifier_auc(samples, shuffled, NO_CATEGORIES) > 0.9


def test_classifier_auc_detects_shift_in_few_rows(row_sets):
    samples = row_sets[0][:20]
    assert compute_classifier_auc(samples, samples + 9, NO_CATEGORIES) == 1


def test_classifier_auc_subsamples_sorted_reference_randomly(row_sets):
    samples, reference, _ = row_sets
    sorted_reference = reference[np.argsort(reference[:, 0])]
    auc = compute_classifier_auc(samples[:200], sorted_reference, NO_CATEGORIES)
    assert auc == pytest.approx(0.5, abs=4 / 1200**0.5)


def test_correlation_error_detects_shuffled_column(row_sets):
    samples, reference, shuffled = row_sets
    assert compute_correlation_error(samples, reference, NO_CATEGORIES) < 0.01
    assert compute_correlation_error(samples, shuffled, NO_CATEGORIES) > 0.9


@pytest.mark.parametrize(("is_category", "expected"), [(True, 0.5), (False, 0.25)])
def test_column_distance_counts_empty_cells(is_category, expected):
    samples = np.array([0, 1, 2, np.nan])
    reference = np.array([0.0, 0, 2, 2])
    assert compute_column_distance(samples, reference, is_category) == expected
