"""Chooses the columns from which to predict another. Each `columns` is (d, rows), with NaN for an empty cell."""

from collections.abc import Sequence

import numpy as np


def compute_association(columns: np.ndarray) -> np.ndarray:
    """Returns the absolute rank correlations, (d, d). An empty cell counts as the median."""
    ranks = np.zeros(columns.shape)
    for column, rank in zip(columns, ranks, strict=True):
        is_present = ~np.isnan(column)
        present = column[is_present]
        ordered = np.sort(present)
        doubled_ranks = np.searchsorted(ordered, present, "left") + np.searchsorted(ordered, present, "right")
        rank[is_present] = doubled_ranks - len(present)
    ranks /= np.linalg.norm(ranks, axis=1, keepdims=True).clip(min=1)
    return np.abs(ranks @ ranks.T)


def select_predictors(
    columns: np.ndarray, target: int, candidates: Sequence[int], max_count: int, rows_per_predictor: int
) -> list[int]:
    """Takes `candidates` in order, and skips each whose empty cells would leave too few complete rows."""
    is_complete = ~np.isnan(columns[target])
    selected: list[int] = []
    for candidate in candidates:
        if len(selected) == max_count:
            break
        remains_complete = is_complete & ~np.isnan(columns[candidate])
        if remains_complete.sum() >= rows_per_predictor * (len(selected) + 1):
            selected.append(candidate)
            is_complete = remains_complete
    return selected


def take_complete_rows(columns: np.ndarray, indices: Sequence[int]) -> np.ndarray:
    """Returns the columns at `indices`, without the rows in which one of them is empty."""
    selected = columns[list(indices)]
    return selected[:, ~np.isnan(selected).any(0)]
