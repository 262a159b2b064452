"""One column's distribution, given the columns that are decoded before it. Each `columns` is (d, rows)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .grid import Grid
from .quantiles import QuantileFunction
from .regression import LinearPredictor
from .trees import LeafHistograms


@dataclass
class Conditional:
    """Three monotone maps from a value to a probability: subtract a prediction, rank, and rank within a leaf."""

    predictor: LinearPredictor | None
    quantiles: QuantileFunction
    histograms: LeafHistograms | None

    def compute_interval(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if self.predictor is not None:
            values = self.predictor.compute_residuals(values, columns)
        interval = self.quantiles.compute_interval(values)
        return interval if self.histograms is None else self.histograms.apply_cdf(interval, columns)

    def compute_values(self, probabilities: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if self.histograms is not None:
            probabilities = self.histograms.invert_cdf(probabilities, columns)
        values = self.quantiles.compute_values(probabilities)
        return values if self.predictor is None else self.predictor.restore_values(values, columns)


@dataclass
class ColumnModel:
    index: int
    grid: Grid
    conditionals: list[Conditional]  # a row takes the first whose predictors it has
    is_discrete: bool
    is_determined: bool  # by earlier columns. Its Y is then 0, since noise would blunt the MMD

    def compute_interval(self, columns: np.ndarray) -> np.ndarray:
        """Returns the probabilities below each value and up to it, (2, rows). An empty cell spans 0 to 1."""
        values = columns[self.index]
        interval = np.repeat([[0.0], [1.0]], len(values), axis=1)
        for conditional, rows in self._assign_rows(columns, ~np.isnan(values)):
            interval[:, rows] = conditional.compute_interval(values[rows], columns[:, rows])
        return interval

    def compute_values(self, probabilities: np.ndarray, columns: np.ndarray) -> np.ndarray:
        values = np.zeros_like(probabilities)
        for conditional, rows in self._assign_rows(columns, np.ones(len(values), bool)):
            values[rows] = conditional.compute_values(probabilities[rows], columns[:, rows])
        return self.grid.snap_values(values)

    def _assign_rows(
        self, columns: np.ndarray, is_pending: np.ndarray
    ) -> Iterator[tuple[Conditional, np.ndarray | slice]]:
        for conditional in self.conditionals:
            is_assigned = is_pending
            if conditional.predictor is not None:
                is_assigned = is_pending & conditional.predictor.find_usable_rows(columns)
            yield conditional, slice(None) if is_assigned.all() else is_assigned  # a slice copies no column
            is_pending = is_pending & ~is_assigned
