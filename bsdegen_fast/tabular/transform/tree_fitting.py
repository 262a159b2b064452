"""Grows the tree that predicts one column's bins from earlier columns.

The tree sees bin numbers and whole scores only. So no threshold is a row's value, or depends on the column's unit.
"""

import warnings
from dataclasses import dataclass

import numpy as np

from ..dependencies import require_table_libraries
from ..schema import MIN_GROUP_SIZE
from .trees import Binning, LeafHistograms, ScoreTerm, Tree, build_single_leaf, compute_scores

# These constants are tuned by the AUC of bench/table_quality.py, on splits other than the reported one.
MIN_LEAF_ROWS = 20
_MAX_LEAVES = 4096
_MAX_PREDICTORS = 24
_COSINE_COUNT = 8  # a number's targets: they respond to its location, spread and shape
_MAX_TARGETS = 32  # more levels than this are projected at random
_RARE_LEVEL_DAMPING = 0.02  # added to a level's frequency, by whose root its indicator is divided
_ADDITIVE_SCORES = 16
_MAX_ADDITIVE_BINS = 64  # of one predictor: its most frequent
_RIDGE_PENALTY = 20  # in rows
_SCORE_DEVIATION = 32  # in points


@dataclass(frozen=True)
class Predictor:
    """An earlier column: `fine` has the thresholds for splits, and `coarse` those for scores."""

    fine: Binning
    coarse: Binning
    is_category: bool


def fit_histograms(
    bins: np.ndarray,
    edges: np.ndarray,
    columns: np.ndarray,
    predictors: list[Predictor],
    is_discrete: bool,
    max_rows: int,
) -> LeafHistograms:
    """Grows a tree on the first `max_rows` rows, and counts `bins` in its leaves."""
    if not is_discrete:  # its many bins would make the file large, while a rare level needs every row
        bins = bins[:max_rows]
        columns = columns[:, :max_rows]
    tree = build_single_leaf()
    if predictors and len(bins) >= 2 * MIN_LEAF_ROWS and len(edges) > 2:
        tree = _grow_tree(bins[:max_rows], edges, columns[:, :max_rows], predictors, is_discrete)
    cells, counts = np.unique(tree.find_leaves(columns) * (len(edges) - 1) + bins, return_counts=True)
    return LeafHistograms(tree, edges, cells, counts)


def _grow_tree(
    bins: np.ndarray, edges: np.ndarray, columns: np.ndarray, predictors: list[Predictor], is_discrete: bool
) -> Tree:
    require_table_libraries()
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    targets = _embed_bins(bins, edges, is_discrete)
    predictors = _select_informative(predictors, targets, columns)
    numbers = [predictor.fine for predictor in predictors if not predictor.is_category]
    categories = [predictor.coarse for predictor in predictors if predictor.is_category]
    terms = [_rank_levels(binning, score, targets, columns) for score, binning in enumerate(categories)]
    if len(predictors) > 1:
        terms += _fit_additive_scores([predictor.coarse for predictor in predictors], len(terms), targets, columns)
    features = np.vstack([*(binning.find_bins(columns) for binning in numbers), compute_scores(terms, columns)]).T

    limits = {"min_samples_leaf": MIN_LEAF_ROWS, "max_leaf_nodes": _MAX_LEAVES, "random_state": 0}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about a target with many classes
        if is_discrete:
            grown = DecisionTreeClassifier(criterion="entropy", **limits).fit(features, bins).tree_
        else:
            grown = DecisionTreeRegressor(**limits).fit(features, targets).tree_

    is_leaf = grown.children_left < 0
    children = np.stack([grown.children_left, grown.children_right], axis=1)
    children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
    node_features = np.where(is_leaf, 0, grown.feature - len(numbers) + len(columns))
    thresholds = np.where(is_leaf, 0, grown.threshold)
    for feature, binning in enumerate(numbers):
        nodes = grown.feature == feature
        upper_bounds = np.append(np.finfo(np.float64).min, binning.thresholds)  # of each bin but the last
        node_features[nodes] = binning.index
        thresholds[nodes] = upper_bounds[grown.threshold[nodes].astype(np.int64)]
    return Tree(node_features, thresholds, children, terms)


def _embed_bins(bins: np.ndarray, edges: np.ndarray, is_discrete: bool) -> np.ndarray:
    """Returns centred vectors, (rows, targets), whose means over two sets of rows differ if their histograms do."""
    bin_count = len(edges) - 1
    if is_discrete:
        embedding = np.eye(bin_count)
        if bin_count > _MAX_TARGETS:
            embedding = np.random.RandomState(0).standard_normal((bin_count, _MAX_TARGETS))
        frequencies = np.bincount(bins, minlength=bin_count) / len(bins)
        embedding /= np.sqrt(frequencies + _RARE_LEVEL_DAMPING)[:, None]
    else:
        orders = np.arange(1, _COSINE_COUNT + 1)
        centres = (edges[:-1] + edges[1:]) / 2
        embedding = np.cos(np.pi * np.outer(centres, orders)) / orders
    targets = embedding[bins]
    return targets - targets.mean(0)


def _average_targets(binning: Binning, targets: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each bin's mean target and its rows. A bin with fewer than MIN_GROUP_SIZE rows gets the mean 0."""
    bins = binning.find_bins(columns)
    counts = np.bincount(bins, minlength=binning.bin_count)[:, None]
    sums = np.stack([np.bincount(bins, target, binning.bin_count) for target in targets.T], axis=1)
    return np.where(counts >= MIN_GROUP_SIZE, sums / counts.clip(min=1), 0), counts


def _select_informative(predictors: list[Predictor], targets: np.ndarray, columns: np.ndarray) -> list[Predictor]:
    if len(predictors) <= _MAX_PREDICTORS:
        return predictors
    variance = targets.var(0).sum()

    def compute_excess_variance(predictor: Predictor) -> float:
        means, counts = _average_targets(predictor.coarse, targets, columns)
        return float((counts * means**2).sum() - variance * means.any(1).sum())  # chance explains one row a bin

    return sorted(predictors, key=compute_excess_variance, reverse=True)[:_MAX_PREDICTORS]


def _rank_levels(binning: Binning, score: int, targets: np.ndarray, columns: np.ndarray) -> ScoreTerm:
    """Orders a category's levels so that those with similar targets are neighbours, which one split can then group."""
    means, counts = _average_targets(binning, targets, columns)
    direction = np.linalg.eigh(means.T @ (counts * means)).eigenvectors[:, -1]
    ranks = np.argsort(np.argsort(means @ direction, stable=True))
    return ScoreTerm(binning, np.array([score]), ranks)


def _fit_additive_scores(
    binnings: list[Binning], first_score: int, targets: np.ndarray, columns: np.ndarray
) -> list[ScoreTerm]:
    """A reduced-rank ridge regression on the bins. It sums weak effects, for which a tree has too few splits."""
    from scipy import sparse

    row_count = len(targets)
    indicators = []
    used_bins = []
    for binning in binnings:
        bins = binning.find_bins(columns)
        counts = np.bincount(bins, minlength=binning.bin_count)
        frequent = np.argsort(-counts, stable=True)[:_MAX_ADDITIVE_BINS]
        used_bins.append(frequent[counts[frequent] >= MIN_GROUP_SIZE])
        one_hot = sparse.csc_array((np.ones(row_count), (np.arange(row_count), bins)), (row_count, binning.bin_count))
        indicators.append(one_hot[:, used_bins[-1]])
    design = sparse.hstack(indicators, format="csr")
    gram = (design.T @ design).toarray()
    weights = np.linalg.solve(gram + _RIDGE_PENALTY * np.eye(len(gram)), design.T @ targets)
    variances, directions = np.linalg.eigh(weights.T @ gram @ weights / row_count)
    leading = np.flatnonzero(variances > 1e-9)[-_ADDITIVE_SCORES:]
    if not len(leading):
        return []
    all_points = (weights @ directions[:, leading] * _SCORE_DEVIATION / np.sqrt(variances[leading])).round()

    terms = []
    offsets = np.cumsum([len(bins) for bins in used_bins])
    for binning, bins, bin_points in zip(binnings, used_bins, np.split(all_points, offsets[:-1]), strict=True):
        points = np.zeros((len(leading), binning.bin_count))
        points[:, bins] = bin_points.T
        terms.append(ScoreTerm(binning, first_score + np.arange(len(leading)), points))
    return terms
