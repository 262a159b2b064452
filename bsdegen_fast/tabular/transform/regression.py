"""Linear predictions of a column that others nearly determine. The transform then models the residual."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..predictors import select_predictors, take_complete_rows

_MAX_PREDICTORS = 8
_ROWS_PER_PREDICTOR = 20
_MAX_RESIDUAL_SPREAD = 0.3  # as a fraction of the column's own spread
_SPREAD_QUANTILE = 0.9  # of the absolute deviations from the median
_MAX_INITIAL_DEVIATION = 10  # in spreads: the first fit ignores rows beyond it
_REFITS = 4
_MIN_CONTRIBUTION = 0.1  # of a predictor, as a fraction of the residual's spread
_ROUNDING_ALLOWANCE = 1.05  # whole slopes may widen the residual by this factor
_LINEAR_RANGE = 1 / 20  # asinh is linear below about this fraction of a column's typical magnitude


@dataclass
class LinearPredictor:
    """Predicts a value from other columns or, with `units`, asinh(value / unit) from the same function of them."""

    indices: np.ndarray
    slopes: np.ndarray
    units: np.ndarray | None = None  # the predicted column's, and then one for each of `indices`
    residual_decimals: int | None = None  # rounding restores the ties that floating-point subtraction breaks

    def __post_init__(self) -> None:
        self.indices = np.asarray(self.indices, np.int64)
        self.slopes = np.asarray(self.slopes, np.float64)
        self.units = None if self.units is None else np.asarray(self.units, np.float64)

    def find_usable_rows(self, columns: np.ndarray) -> np.ndarray:
        return ~np.isnan(columns[self.indices]).any(0)

    def compute_residuals(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        scaled = values if self.units is None else np.arcsinh(values / self.units[0])
        residuals = scaled - self._predict_values(columns)
        return residuals if self.residual_decimals is None else residuals.round(self.residual_decimals)

    def restore_values(self, residuals: np.ndarray, columns: np.ndarray) -> np.ndarray:
        scaled = residuals + self._predict_values(columns)
        return scaled if self.units is None else self.units[0] * np.sinh(scaled)

    def _predict_values(self, columns: np.ndarray) -> np.ndarray:
        sources = columns[self.indices]
        if self.units is not None:
            sources = np.arcsinh(sources / self.units[1:, None])
        return (self.slopes[:, None] * sources).sum(0)  # a matmul's rounding would depend on the number of rows


def fit_predictor(columns: np.ndarray, target: int, candidates: Sequence[int]) -> LinearPredictor | None:
    """Fits `target` as it is and in logarithms. Returns the closer fit, if it leaves little of the spread."""
    indices = np.array(select_predictors(columns, target, candidates, _MAX_PREDICTORS, _ROWS_PER_PREDICTOR))
    if not len(indices):
        return None
    related = take_complete_rows(columns, [target, *indices])
    magnitudes = np.median(np.abs(related), axis=1)
    units = np.exp2(np.log2(np.where(magnitudes > 0, magnitudes * _LINEAR_RANGE, 1)).round())  # no row's value
    slopes, spread = _fit_sparse_slopes(related)
    log_slopes, log_spread = _fit_sparse_slopes(np.arcsinh(related / units[:, None]))
    if min(spread, log_spread) >= _MAX_RESIDUAL_SPREAD:
        return None
    if log_spread * _ROUNDING_ALLOWANCE < spread:
        is_used = log_slopes != 0
        return LinearPredictor(indices[is_used], log_slopes[is_used], units[np.append(True, is_used)])
    whole_slopes = slopes.round()
    whole_spread = _measure_spread(related[0] - whole_slopes @ related[1:]) / _measure_spread(related[0])
    if whole_spread <= spread * _ROUNDING_ALLOWANCE:  # as when an end is its start plus a duration
        slopes = whole_slopes
    return LinearPredictor(indices[slopes != 0], slopes[slopes != 0])


def _measure_spread(values: np.ndarray) -> float:
    deviations = np.abs(values - np.median(values))
    return float(np.quantile(deviations, _SPREAD_QUANTILE) or deviations.max() or np.finfo(np.float64).tiny)


def _fit_sparse_slopes(related: np.ndarray) -> tuple[np.ndarray, float]:
    """Regresses row 0 on the others. Returns the slopes, 0 where negligible, and the residual's relative spread."""
    spreads = np.array([_measure_spread(row) for row in related])
    standardised = (related - np.median(related, axis=1, keepdims=True)) / spreads[:, None]
    slopes, spread = _fit_trimmed_slopes(standardised)
    is_used = np.abs(slopes) > _MIN_CONTRIBUTION * spread
    if spread < _MAX_RESIDUAL_SPREAD and not is_used.all():
        slopes[is_used], spread = _fit_trimmed_slopes(standardised[np.append(True, is_used)])
    return np.where(is_used, slopes * spreads[0] / spreads[1:], 0), spread


def _fit_trimmed_slopes(standardised: np.ndarray) -> tuple[np.ndarray, float]:
    """Least squares without the outliers, which each refit finds anew."""
    target = standardised[0]
    design = np.vstack([standardised[1:], np.ones_like(target)]).T
    is_inlier = np.abs(standardised).max(0) < _MAX_INITIAL_DEVIATION
    for _ in range(_REFITS):
        inliers = design[is_inlier]
        coefficients = np.linalg.lstsq(inliers.T @ inliers, inliers.T @ target[is_inlier], rcond=1e-12)[0]
        errors = np.abs(target - design @ coefficients)
        spread = float(np.quantile(errors, _SPREAD_QUANTILE))
        is_inlier = errors <= 2 * spread
    return coefficients[:-1], spread
