"""Metrics that compare generated rows with reference rows.

Each set of rows is (count, d) in the data's units, with NaN for an empty cell.
"""

import warnings
from collections.abc import Sequence

import numpy as np

from .dependencies import require_table_libraries

_FOLD_COUNT = 5
_MAX_CORRELATED_LEVELS = 5  # of a category: each of the most frequent levels gives one indicator feature
_MAX_CLASSIFIER_LEVELS = 255  # scikit-learn's limit for a categorical feature. A column with more is read as numbers
_DEFAULT_LEAF_SIZE = 20  # scikit-learn's default, with which a training fold of fewer than 40 rows cannot be split


def compute_column_distance(samples: np.ndarray, reference: np.ndarray, is_category: bool) -> float:
    """Returns the Kolmogorov-Smirnov distance of two columns, or for a category their total variation distance.

    An empty cell counts as a value above all others.
    """
    levels, codes = np.unique(np.concatenate([samples, reference]), return_inverse=True)
    sample_frequencies = np.bincount(codes[: len(samples)], minlength=len(levels)) / len(samples)
    reference_frequencies = np.bincount(codes[len(samples) :], minlength=len(levels)) / len(reference)
    differences = sample_frequencies - reference_frequencies
    if is_category:
        return float(np.abs(differences).sum() / 2)
    return float(np.abs(np.cumsum(differences)).max())


def compute_correlation_error(samples: np.ndarray, reference: np.ndarray, is_category: Sequence[bool]) -> float:
    """Returns the mean absolute error of the rank correlations between different columns."""
    require_table_libraries()
    sample_count = len(samples)
    features = []
    column_indices = []  # of each feature
    for index, column in enumerate(np.concatenate([samples, reference]).T):
        if is_category[index]:
            column_features = _build_level_indicators(column, reference_column=column[sample_count:])
        else:
            column_features = [_compute_ranks(column)]
        features += column_features
        column_indices += [index] * len(column_features)

    is_cross_column = np.not_equal.outer(column_indices, column_indices)
    if not is_cross_column.any():
        return 0.0
    feature_matrix = np.array(features)
    sample_correlations = _compute_correlations(feature_matrix[:, :sample_count])
    reference_correlations = _compute_correlations(feature_matrix[:, sample_count:])
    return float(np.abs(sample_correlations - reference_correlations)[is_cross_column].mean())


def compute_classifier_auc(samples: np.ndarray, reference: np.ndarray, is_category: Sequence[bool]) -> float:
    """Returns the cross-validated ROC AUC of gradient boosting that separates the two sets. 0.5 is chance."""
    require_table_libraries()
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.model_selection import StratifiedKFold, cross_val_score

    row_count = min(len(samples), len(reference))
    rng = np.random.default_rng(0)
    rows = np.concatenate([_subsample_rows(samples, row_count, rng), _subsample_rows(reference, row_count, rng)])
    is_sample = np.arange(2 * row_count) < row_count
    is_almost_empty = np.isfinite(rows).sum(0) < 2 * _FOLD_COUNT
    rows[:, is_almost_empty] = 0  # each fold needs values to bin

    is_categorical_feature = [
        is_category[index] and len(np.unique(column)) <= _MAX_CLASSIFIER_LEVELS for index, column in enumerate(rows.T)
    ]
    classifier = HistGradientBoostingClassifier(
        min_samples_leaf=min(_DEFAULT_LEAF_SIZE, row_count // 3),
        categorical_features=is_categorical_feature,
        early_stopping=False,
        random_state=0,
    )
    folds = StratifiedKFold(_FOLD_COUNT, shuffle=True, random_state=0)
    return float(cross_val_score(classifier, rows, is_sample, scoring="roc_auc", cv=folds).mean())


def _build_level_indicators(column: np.ndarray, reference_column: np.ndarray) -> list[np.ndarray]:
    levels, counts = np.unique(reference_column, return_counts=True)
    frequent_levels = levels[np.argsort(-counts)[:_MAX_CORRELATED_LEVELS]]
    return [column == level for level in frequent_levels]


def _compute_ranks(column: np.ndarray) -> np.ndarray:
    """Returns the rank of each cell. An empty cell gets the mean rank."""
    from scipy.stats import rankdata

    ranks = rankdata(column, nan_policy="omit")
    mean_rank = (np.isfinite(ranks).sum() + 1) / 2
    return np.where(np.isnan(ranks), mean_rank, ranks)


def _compute_correlations(features: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # a constant feature's correlation is NaN, which counts as 0
        return np.nan_to_num(np.corrcoef(features))


def _subsample_rows(rows: np.ndarray, row_count: int, rng: np.random.Generator) -> np.ndarray:
    return rows if len(rows) == row_count else rng.permutation(rows)[:row_count]
