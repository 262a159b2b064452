"""The values that a column may take: its bounds, its decimals and its step."""

import math
from dataclasses import dataclass

import numpy as np

_MAX_DECIMALS = 9
_PROBE_ROWS = 1000
# A step divides this product of a week in seconds and a power of 10. Any other could be one row's value.
_ROUND_STEPS = 604_800 * 10**9


@dataclass
class Grid:
    low: float
    high: float
    decimals: int | None = None
    step: float = 0.0  # above 0, each value is `low` plus a multiple of it

    def snap_values(self, values: np.ndarray) -> np.ndarray:
        if self.step and self.decimals is not None:
            steps = ((values - self.low) / self.step).round()
            values = (self.low + self.step * steps).round(self.decimals)
        return values.clip(self.low, self.high)


def fit_grid(values: np.ndarray, low: float, high: float) -> Grid:
    """Finds the grid of `values`, which hold no NaN, and moves the bounds `low` and `high` onto it."""
    wide = values.astype(np.float64)
    decimals = _count_decimals(values)
    if decimals is None:
        return Grid(low, high)
    scale = 10**decimals
    integers = (wide * scale).round().astype(np.int64)
    step = math.gcd(int(np.gcd.reduce(integers - integers[0])), _ROUND_STEPS)
    origin = int(integers[0])
    bounds = [(origin + step * round((bound * scale - origin) / step)) / scale for bound in (low, high)]
    return Grid(bounds[0], bounds[1], decimals, step / scale)


def _count_decimals(values: np.ndarray) -> int | None:
    """Returns the fewest decimals that write every value exactly in its dtype."""

    def is_exact(rows: np.ndarray, decimals: int) -> bool:
        return np.array_equal(rows.astype(np.float64).round(decimals).astype(rows.dtype), rows)

    magnitude = float(np.abs(values).max())
    for decimals in range(_MAX_DECIMALS + 1):
        if magnitude * 10**decimals < 2**53 and is_exact(values[:_PROBE_ROWS], decimals) and is_exact(values, decimals):
            return decimals
    return None
