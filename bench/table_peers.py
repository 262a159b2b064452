"""Other generators of tables. Each takes numeric rows, with categories as codes, and returns a sampler."""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtr, ndtri
from scipy.stats import rankdata
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import QuantileTransformer
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

Sampler = Callable[[int], np.ndarray]
CART_MIN_LEAF_ROWS = 5  # synthpop's default


def fit_sequential_cart(rows: np.ndarray, is_category: np.ndarray) -> Sampler:
    """As in synthpop: a tree predicts each column from those before it, and a cell is copied from a row in its leaf.

    Unlike synthpop's trees, these split a category by the order of its codes.
    """
    rng = np.random.default_rng(0)
    ranks = rankdata(np.nan_to_num(rows, nan=-np.inf), "min", axis=0)  # float32 features would merge close dates
    features = np.hstack([np.zeros((len(rows), 1)), ranks])  # the first column's tree is a single leaf
    targets = np.where(np.isnan(rows), np.nanmin(rows, axis=0) - np.nanstd(rows, axis=0), rows)
    trees = []
    for index, target in enumerate(targets.T):
        tree_type = DecisionTreeClassifier if is_category[index] else DecisionTreeRegressor
        tree = tree_type(min_samples_leaf=CART_MIN_LEAF_ROWS, random_state=0)
        trees.append(tree.fit(features[:, : index + 1], target - target.min()))

    def sample(count: int) -> np.ndarray:
        samples = np.empty((count, rows.shape[1]))
        sample_features = np.zeros((count, features.shape[1]))
        for index, tree in enumerate(trees):
            row_leaves = tree.apply(features[:, : index + 1])
            by_leaf = row_leaves.argsort()
            leaves = tree.apply(sample_features[:, : index + 1])
            starts = np.searchsorted(row_leaves[by_leaf], leaves, "left")
            stops = np.searchsorted(row_leaves[by_leaf], leaves, "right")
            donors = by_leaf[rng.integers(starts, stops)]
            samples[:, index] = rows[donors, index]
            sample_features[:, index + 1] = ranks[donors, index]
        return samples

    return sample


def fit_copula(rows: np.ndarray, is_category: np.ndarray) -> Sampler:
    rng = np.random.default_rng(0)
    ranks = []
    for column in rows.T:
        order = rng.permutation(len(rows))  # breaks ties at random
        ranks.append(rankdata(column[order], "ordinal")[order.argsort()])
    normal_scores = ndtri((np.array(ranks) - 0.5) / len(rows))
    correlation = np.corrcoef(normal_scores)
    sorted_rows = np.sort(rows, axis=0)

    def sample(count: int) -> np.ndarray:
        probabilities = ndtr(rng.multivariate_normal(np.zeros(len(correlation)), correlation, count))
        indices = (probabilities * len(rows)).astype(int).clip(max=len(rows) - 1)
        return np.take_along_axis(sorted_rows, indices, axis=0)

    return sample


def fit_mixture(rows: np.ndarray, is_category: np.ndarray) -> Sampler:
    """A Gaussian mixture with the number of components that BIC chooses, up to 30."""
    mean = rows.mean(0)
    deviation = rows.std(0) + 1e-9
    standardized = (rows - mean) / deviation
    rng = np.random.RandomState(0)
    mixtures = [GaussianMixture(count, random_state=rng).fit(standardized) for count in (1, 3, 10, 30)]
    best = min(mixtures, key=lambda mixture: mixture.bic(standardized))
    return lambda count: mean + deviation * rng.permutation(best.sample(count)[0])


def fit_mixture_of_scores(rows: np.ndarray, is_category: np.ndarray) -> Sampler:
    """The same, on the normal scores of each column's ranks."""
    transformer = QuantileTransformer(output_distribution="normal", random_state=0)
    sample = fit_mixture(transformer.fit_transform(rows), is_category)
    return lambda count: transformer.inverse_transform(sample(count))


def _build_ctgan_fitter(name: str) -> Callable[[np.ndarray, np.ndarray], Sampler]:
    def fit(rows: np.ndarray, is_category: np.ndarray) -> Sampler:
        import ctgan  # pip install ctgan

        torch.manual_seed(0)
        np.random.seed(0)
        frame = pd.DataFrame(rows).rename(columns=str)
        model = getattr(ctgan, name)()
        model.fit(frame, list(frame.columns[is_category]))
        return lambda count: model.sample(count).to_numpy(float)

    return fit


PEERS = {
    "Gaussian copula": fit_copula,
    "Gaussian mixture": fit_mixture,
    "mixture of normal scores": fit_mixture_of_scores,
    "TVAE": _build_ctgan_fitter("TVAE"),
    "CTGAN": _build_ctgan_fitter("CTGAN"),
}


def fit_peer(name: str, rows: np.ndarray, is_category: np.ndarray) -> Sampler:
    """Every peer gets the usual help: a flag column for empty cells, and samples put on each column's grid."""
    empty = np.isnan(rows)
    flagged = np.flatnonzero(empty.any(0))
    filled = np.hstack([np.where(empty, np.nanmedian(rows, axis=0).round(), rows), empty[:, flagged]])
    with warnings.catch_warnings(action="ignore"):
        sampler = PEERS[name](filled, np.concatenate([is_category, np.ones(len(flagged), bool)]))

    def sample(count: int) -> np.ndarray:
        samples, flags = np.split(sampler(count), [rows.shape[1]], axis=1)
        for index, column in enumerate(rows.T):
            levels = np.unique(column[np.isfinite(column)])
            samples[:, index] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, samples[:, index])]
        samples[:, flagged] = np.where(flags > 0.5, np.nan, samples[:, flagged])
        return samples

    return sample
