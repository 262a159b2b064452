"""Computes the range of an array's values, and infers which values mean black and white."""

import math

import numpy as np

from .errors import AmbiguousRangeError, DataError

MAX_8_BIT = 255
MAX_16_BIT = 65535
MIN_16_BIT_PEAK = 1 << 14  # with a lower maximum, the data may be a camera's 10 to 14 bits, stored in 16
_ROUNDING_TOLERANCE = 1e-3  # by which values may exceed [0, 1] or [-1, 1]


def compute_finite_range(array: np.ndarray, source: object) -> tuple[float, float]:
    """Returns the minimum and the maximum. Raises DataError if `array` holds NaN or an infinity."""
    low = float(array.min())  # NaN propagates to both
    high = float(array.max())
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    index = next(index for index, item in enumerate(array) if not np.isfinite(item).all())
    invalid_value = "NaN" if np.isnan(array[index]).any() else "an infinity"
    raise DataError(f"{source}: item {index} holds {invalid_value}")


def is_within_range(low: float, high: float, black: float, white: float) -> bool:
    return low >= black - _ROUNDING_TOLERANCE and high <= white + _ROUNDING_TOLERANCE


def infer_value_range(dtype: np.dtype, low: float, high: float, source: object) -> tuple[float, float]:
    """Returns the values of black and white. A range is chosen only if `low` to `high` covers much of it."""
    if is_within_range(low, high, 0, 1):
        return 0, 1
    if is_within_range(low, high, -1, 1) and low < -0.5:
        return -1, 1
    if dtype == np.uint8 or (low >= 0 and MAX_8_BIT // 2 < high <= MAX_8_BIT):
        return 0, MAX_8_BIT
    if dtype.name == "uint16" and high >= MIN_16_BIT_PEAK:
        return 0, MAX_16_BIT
    raise AmbiguousRangeError(
        f"{source}: values run from {low:g} to {high:g}, so black and white are ambiguous; "
        "pass --value-range BLACK WHITE, or --layout vectors, series or fields if these are not images"
    )
