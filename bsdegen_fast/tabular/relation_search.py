"""Finds the relations that hold in every row of a table. Each `columns` is (d, rows)."""

from graphlib import CycleError, TopologicalSorter
from itertools import permutations

import numpy as np

from .predictors import compute_association, select_predictors, take_complete_rows
from .relations import Hierarchy, Order, Relation, Sum
from .schema import MIN_GROUP_SIZE, Schema, get_category_indices, get_flag_columns

MAX_RELATED_COLUMNS = 256
MAX_DISCRETE_VALUES = 16  # of a number that is modelled like a category
_MIN_SUPPORT = 20  # rows in which a relation can be checked: with fewer it may hold by chance
_PROBE_ROWS = 4096  # candidates come from these, and are then checked on all rows
_MAX_SUM_PARTS = 48
_ROWS_PER_SUM_PART = 2
_MAX_SUM_RESIDUAL = 1e-5  # of a candidate's regression, relative to the total's deviation
_MAX_COEFFICIENT = 1000
_ROUNDING_ULPS = 8
# Levels of a hierarchy's child that may have several parents: the empty cell, the pooled rare levels, and those whose
# parent was too rare to keep.
_MAX_AMBIGUOUS_LEVELS = 2 + (MIN_GROUP_SIZE - 1)
_MIN_UNIQUE_PER_AMBIGUOUS = 4  # levels with one parent, for each level with several
_MAX_DECIMALS = 16  # float64's precision


def find_relations(rows: np.ndarray, schema: Schema = ()) -> list[Relation]:
    """Searches `rows`, (count, d), in their own dtype. More than MAX_RELATED_COLUMNS columns are not searched."""
    column_count = rows.shape[1] - len(get_flag_columns(schema))
    if column_count > MAX_RELATED_COLUMNS or len(rows) < _MIN_SUPPORT:
        return []
    columns = rows.T[:column_count]
    probe_indices = np.random.RandomState(0).permutation(len(rows))[:_PROBE_ROWS]
    probe = columns[:, probe_indices].astype(np.float64)
    level_counts = [len(np.unique(column[~np.isnan(column)])) for column in probe]
    categories = get_category_indices(schema)
    varying = [index for index in range(column_count) if level_counts[index] > 1]
    numbers = [index for index in varying if index not in categories]
    discrete = [index for index in varying if index in categories or level_counts[index] <= MAX_DISCRETE_VALUES]
    numbers.sort(key=lambda index: -np.nanstd(probe[index]))
    return [
        *_find_sums(columns, probe, numbers),
        *_find_orders(columns, probe, numbers),
        *_find_hierarchies(columns, probe, discrete, schema),
    ]


def _get_tolerance(columns: np.ndarray) -> float:
    return _ROUNDING_ULPS * float(np.finfo(columns.dtype).eps)


def _holds_in_all_rows(relation: Relation, columns: np.ndarray) -> bool:
    support = take_complete_rows(columns, relation.indices).shape[1]
    return support >= _MIN_SUPPORT and not relation.find_violations(columns).any()


def _find_orders(columns: np.ndarray, probe: np.ndarray, numbers: list[int]) -> list[Order]:
    """Leaves out the orders that follow from the columns' ranges."""
    lows = {index: np.nanmin(columns[index]) for index in numbers}
    highs = {index: np.nanmax(columns[index]) for index in numbers}
    orders = []
    for lower, upper in permutations(numbers, 2):
        order = Order(lower, upper, is_strict=False)
        if highs[lower] < lows[upper] or order.find_violations(probe).any():
            continue
        if (probe[lower] < probe[upper]).any() and _holds_in_all_rows(order, columns):  # equal columns are a sum
            orders.append(Order(lower, upper, is_strict=not (columns[lower] == columns[upper]).any()))
    return orders


def _find_sums(columns: np.ndarray, probe: np.ndarray, numbers: list[int]) -> list[Sum]:
    """Returns sums with distinct totals, none of which depends on itself through the others."""
    association = compute_association(probe)
    candidates = []
    for total in numbers:
        others = sorted(set(numbers) - {total}, key=lambda index: -association[total, index])
        parts = select_predictors(probe, total, others, _MAX_SUM_PARTS, _ROWS_PER_SUM_PART)
        candidate = _fit_sum(probe, total, parts, _get_tolerance(columns))
        if candidate is not None and _holds_in_all_rows(candidate, columns):
            candidates.append(candidate)
    sums: list[Sum] = []
    # Each member of a sum finds it. A difference can leave its column's range, so the true total is preferred, and
    # else the widest column, which `numbers` lists first.
    for candidate in sorted(candidates, key=lambda relation: min(relation.coefficients) < 0):
        try:
            TopologicalSorter({relation.total: relation.parts for relation in [*sums, candidate]}).prepare()
        except CycleError:
            continue
        sums.append(candidate)
    return sums


def _fit_sum(probe: np.ndarray, total: int, parts: list[int], tolerance: float) -> Sum | None:
    """Regresses `total` on a minimal subset of `parts`, if they determine it, and rounds the coefficients."""
    if not parts:
        return None
    related = take_complete_rows(probe, [total, *parts])
    centered = related - related.mean(1, keepdims=True)
    norms = np.linalg.norm(centered, axis=1)
    if not norms[0]:
        return None
    norms[norms == 0] = 1
    triangle = np.linalg.qr((centered / norms[:, None]).T, mode="r")  # has the same regressions, and few rows

    def solve_exactly(positions: list[int]) -> np.ndarray | None:
        slopes = np.linalg.lstsq(triangle[:, positions], triangle[:, 0])[0]
        is_exact = np.linalg.norm(triangle[:, positions] @ slopes - triangle[:, 0]) < _MAX_SUM_RESIDUAL
        return slopes * norms[0] / norms[positions] if is_exact else None

    positions = list(range(1, len(related)))
    slopes = solve_exactly(positions)
    if slopes is None:
        return None
    for position in positions[::-1]:  # the least associated first, so that a subtotal is kept and its parts removed
        remaining = [other for other in positions if other != position]
        remaining_slopes = solve_exactly(remaining) if remaining else None
        if remaining_slopes is not None:
            positions = remaining
            slopes = remaining_slopes
    coefficients = slopes.round()
    if not coefficients.all() or np.abs(coefficients).max() > _MAX_COEFFICIENT:
        return None
    offsets = related[0] - coefficients @ related[positions]
    magnitudes = np.abs(related[0]) + np.abs(coefficients) @ np.abs(related[positions])
    offset = _round_within(float(offsets[magnitudes.argmin()]), tolerance * float(magnitudes.min()) / 2)
    used_parts = [parts[position - 1] for position in positions]
    return Sum(total, used_parts, coefficients.astype(int).tolist(), offset, tolerance)


def _round_within(value: float, error: float) -> float:
    """Returns `value` with the fewest decimals that stay within `error` of it."""
    roundings = (round(value, decimals) for decimals in range(_MAX_DECIMALS + 1))
    return next((rounded for rounded in roundings if abs(rounded - value) <= error), value)


def _find_hierarchies(columns: np.ndarray, probe: np.ndarray, discrete: list[int], schema: Schema) -> list[Hierarchy]:
    empty_levels = {index: column.levels.index(None) for index, column in enumerate(schema) if None in column.levels}
    hierarchies = []
    for child in discrete:
        parents = [index for index in discrete if index != child]
        for sample in (probe, columns):  # the probe rejects most pairs
            levels, lows, highs = _compute_parent_ranges(sample, child, parents, empty_levels)
            is_unique = lows == highs
            ambiguous_counts = (lows < highs).sum(1)
            max_counts = np.minimum(_MAX_AMBIGUOUS_LEVELS, is_unique.sum(1) // _MIN_UNIQUE_PER_AMBIGUOUS)
            is_candidate = ambiguous_counts <= max_counts
            parents = np.compress(is_candidate, parents).astype(int).tolist()
        for parent, parent_levels, is_listed in zip(parents, lows[is_candidate], is_unique[is_candidate], strict=True):
            if len(np.unique(parent_levels[is_listed])) > 1:
                hierarchy = Hierarchy(
                    child,
                    parent,
                    child_levels=levels[is_listed].tolist(),
                    parent_levels=parent_levels[is_listed].tolist(),
                    empty_parent_level=empty_levels.get(parent),
                    tolerance=_get_tolerance(columns),
                )
                hierarchies.append(hierarchy)
    return hierarchies


def _compute_parent_ranges(
    columns: np.ndarray, child: int, parents: list[int], empty_levels: dict[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the child's levels, and each parent's least and greatest value at each, (parents, levels).

    Those are NaN where fewer than MIN_GROUP_SIZE rows have both cells.
    """
    if not parents:
        return np.empty(0), np.empty((0, 0)), np.empty((0, 0))
    order = np.argsort(columns[child])
    levels, starts = np.unique(columns[child, order], return_index=True)
    values = columns[parents][:, order].astype(np.float64)
    empty_codes = np.array([empty_levels.get(parent, np.nan) for parent in parents])
    values[values == empty_codes[:, None]] = np.nan
    counts = np.add.reduceat(~np.isnan(values), starts, axis=1, dtype=np.int64)
    is_supported = (counts >= MIN_GROUP_SIZE) & ~np.isnan(levels)
    lows = np.where(is_supported, np.fmin.reduceat(values, starts, axis=1), np.nan)
    highs = np.where(is_supported, np.fmax.reduceat(values, starts, axis=1), np.nan)
    return levels, lows, highs
