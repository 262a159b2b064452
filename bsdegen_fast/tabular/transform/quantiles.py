"""A column's distribution, summarised by groups of at least MIN_GROUP_SIZE rows."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..schema import MIN_GROUP_SIZE

# An extreme value is clipped to the 5th most extreme, plus this multiple of the gap from there to the 10th.
_OUTLIER_FENCE = 4
_MIN_GAP_FRACTION = 0.8  # of the range that the groups on both sides of a gap span
_MAX_GAPS = 8
_TAIL_GROWTH = 1.3  # the ratio of the sizes of neighbouring groups in a tail


@dataclass
class QuantileFunction:
    """A polyline from probabilities to values. A value that many rows share is a flat segment."""

    values: np.ndarray
    probabilities: np.ndarray

    def __post_init__(self) -> None:
        self.values = np.asarray(self.values, np.float64)
        self.probabilities = np.asarray(self.probabilities, np.float64)
        if self.values.ndim != 1 or len(self.values) < 2 or self.values.shape != self.probabilities.shape:
            raise ValueError("a quantile function needs at least 2 values, and one probability for each")

    def compute_values(self, probabilities: np.ndarray) -> np.ndarray:
        return _interpolate(probabilities, self.probabilities, self.values, take_upper=False)

    def compute_interval(self, values: np.ndarray) -> np.ndarray:
        """Returns P(X < value) and P(X <= value), as (2, count)."""
        lower = _interpolate(values, self.values, self.probabilities, take_upper=False)
        upper = _interpolate(values, self.values, self.probabilities, take_upper=True)
        return widen_extremes(lower, upper, self.probabilities[1] / 2, (1 - self.probabilities[-2]) / 2)

    def choose_bin_edges(self, max_bins: int) -> np.ndarray:
        """Returns probabilities that bound about `max_bins` bins. A frequent value gets a bin of its own."""
        is_flat = np.diff(self.values) == 0
        is_tie_end = np.append(is_flat, False) | np.append(False, is_flat)
        # From a tie to the centre of the next group there are fewer than MIN_GROUP_SIZE rows.
        borders_tie = np.append(is_tie_end[1:], False) | np.append(False, is_tie_end[:-1])
        candidates = np.union1d(self.probabilities[is_tie_end | ~borders_tie], [0.0, 1.0])
        if len(candidates) <= max_bins + 1:
            return candidates
        is_frequent = is_flat & (np.diff(self.probabilities) >= 1 / max_bins)
        even_edges = candidates[np.searchsorted(candidates, np.linspace(0, 1, max_bins + 1))]
        frequent_starts = self.probabilities[:-1][is_frequent]
        frequent_ends = self.probabilities[1:][is_frequent]
        return np.unique(np.concatenate([even_edges, frequent_starts, frequent_ends]))

    def choose_thresholds(self, max_bins: int) -> np.ndarray:
        """Returns values that divide the column into about `max_bins` bins. Each lies between two knots."""
        knots = np.unique(self.values)
        midpoints = knots[:-1] / 2 + knots[1:] / 2
        if len(midpoints) < max_bins:
            return midpoints
        edge_values = self.compute_values(self.choose_bin_edges(max_bins)[1:-1])
        return np.unique(midpoints[np.searchsorted(midpoints, edge_values).clip(max=len(midpoints) - 1)])


def widen_extremes(
    lower: np.ndarray, upper: np.ndarray, low_tail: float | np.ndarray, high_tail: float | np.ndarray
) -> np.ndarray:
    """Stacks the ends of intervals. One at exactly 0 or 1 is widened, since its normal score would be infinite."""
    return np.stack([np.where(lower >= 1, 1 - high_tail, lower), np.where(upper <= 0, low_tail, upper)])


def _interpolate(x: np.ndarray, known_x: np.ndarray, known_y: np.ndarray, take_upper: bool) -> np.ndarray:
    """Evaluates a polyline. On a vertical segment, the result is its lower end unless `take_upper`."""
    segment = np.searchsorted(known_x, x, "right" if take_upper else "left").clip(1, len(known_x) - 1) - 1
    start = known_x[segment]
    width = known_x[segment + 1] - start
    is_past_start = x >= start if take_upper else x > start
    weight = np.where(width > 0, (x - start).clip(0, width) / np.where(width > 0, width, 1), is_past_start)
    lower = known_y[segment]
    upper = known_y[segment + 1]
    return np.where(weight < 1, lower + weight * (upper - lower), upper)


def build_step_function(levels: np.ndarray) -> QuantileFunction:
    """Gives each of the sorted `levels` the same probability, and no other value any."""
    edges = np.linspace(0, 1, len(levels) + 1)
    return QuantileFunction(np.repeat(levels, 2), edges.repeat(2)[1:-1])


def fit_quantiles(values: np.ndarray, max_groups: int) -> QuantileFunction:
    """Keeps each value that enough rows share, and replaces the others by the means of consecutive groups.

    Fewer than MIN_GROUP_SIZE rows between two shared values count toward those. Fewer in all give the constant 0.
    """
    row_count = len(values)
    if row_count < MIN_GROUP_SIZE:
        return build_step_function(np.zeros(1))
    ordered = np.sort(values)
    group_size = max(MIN_GROUP_SIZE, row_count // max_groups)
    min_tie_size = group_size if np.count_nonzero(np.diff(ordered)) >= max_groups else MIN_GROUP_SIZE
    knot_values: list[float] = []
    knot_ranks: list[float] = []
    for start, end in pairwise([0, *_find_gaps(ordered), row_count]):
        cluster_values, cluster_ranks = _summarise_cluster(ordered[start:end], group_size, min_tie_size)
        knot_values.extend(cluster_values)
        knot_ranks.extend(start + rank for rank in cluster_ranks)
    return QuantileFunction(np.maximum.accumulate(knot_values), np.array(knot_ranks) / row_count)


def _find_gaps(ordered: np.ndarray) -> np.ndarray:
    """Returns the ranks at which a wide empty range ends, such as that between a code like -999 and real values."""
    ranks = np.arange(MIN_GROUP_SIZE, len(ordered) - MIN_GROUP_SIZE + 1)
    widths = ordered[ranks] - ordered[ranks - 1]
    spans = ordered[ranks + MIN_GROUP_SIZE - 1] - ordered[ranks - MIN_GROUP_SIZE]
    is_gap = widths > _MIN_GAP_FRACTION * spans
    return np.sort(ranks[is_gap][np.argsort(-widths[is_gap], stable=True)[:_MAX_GAPS]])


def _summarise_cluster(ordered: np.ndarray, group_size: int, min_tie_size: int) -> tuple[list[float], list[float]]:
    """Returns the values of the knots, and their ranks from 0 to the number of rows."""
    row_count = len(ordered)
    _, starts, counts = np.unique(ordered, return_index=True, return_counts=True)
    is_tie = counts >= min_tie_size
    tie_starts = starts[is_tie]
    tie_ends = tie_starts + counts[is_tie]

    clipped = _clip_outliers(ordered)
    boundaries = _choose_group_boundaries(row_count, group_size)
    knot_values: list[float] = []
    knot_ranks: list[float] = []
    # A run holds the rows between one tie and the next.
    for run, (start, end) in enumerate(zip([0, *tie_ends], [*tie_starts, row_count], strict=True)):
        if end - start >= MIN_GROUP_SIZE:
            inner = boundaries[(boundaries >= start + MIN_GROUP_SIZE) & (boundaries <= end - MIN_GROUP_SIZE)]
            edges = np.concatenate([[start], inner, [end]])
            sums = np.add.reduceat(clipped[start:end], edges[:-1] - start)
            knot_values.extend(sums / np.diff(edges))
            knot_ranks.extend((edges[:-1] + edges[1:]) / 2)
        elif 0 < run < len(tie_starts):
            end = knot_ranks[-1] = (start + end) / 2
        if run < len(tie_starts):
            knot_values.extend([ordered[tie_starts[run]]] * 2)
            knot_ranks.extend([end, float(tie_ends[run])])
    if len(knot_values) == 1:
        knot_values *= 2
    return knot_values, [0, *knot_ranks[1:-1], row_count]


def _clip_outliers(ordered: np.ndarray) -> np.ndarray:
    """An outlier would dominate the mean of its group, from which it could then be read."""
    inner = min(2 * MIN_GROUP_SIZE, len(ordered)) - 1
    outer = min(MIN_GROUP_SIZE - 1, inner + 1 - MIN_GROUP_SIZE)
    low = ordered[outer] - _OUTLIER_FENCE * (ordered[inner] - ordered[outer])
    high = ordered[-1 - outer] + _OUTLIER_FENCE * (ordered[-1 - outer] - ordered[-1 - inner])
    return ordered.clip(low, high)


def _choose_group_boundaries(row_count: int, group_size: int) -> np.ndarray:
    """Returns ranks at least MIN_GROUP_SIZE apart. Groups shrink toward the tails, whose values lie further apart."""
    lower_half = [0]
    size = float(MIN_GROUP_SIZE)
    while 2 * (lower_half[-1] + int(size)) + MIN_GROUP_SIZE <= row_count:
        lower_half.append(lower_half[-1] + int(size))
        size = min(size * _TAIL_GROWTH, group_size)
    has_two_central_groups = row_count - 2 * lower_half[-1] >= 2 * MIN_GROUP_SIZE
    centre = [row_count // 2] if has_two_central_groups else []
    return np.array([*lower_half, *centre, *(row_count - rank for rank in reversed(lower_half))])
