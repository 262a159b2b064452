"""Rules that a table's rows obey: orders, sums and hierarchies. Each `columns` is (d, rows).

An empty cell breaks no rule.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# The strengths of an order. A chain of orders is as strong as its strongest member.
_NON_STRICT = 1
_STRICT = 2


@dataclass
class Order:
    """One column never exceeds another or, if `is_strict`, is always below it."""

    lower: int
    upper: int
    is_strict: bool

    @property
    def indices(self) -> list[int]:
        return [self.lower, self.upper]

    def find_violations(self, columns: np.ndarray) -> np.ndarray:
        exceeds = np.greater_equal if self.is_strict else np.greater
        return exceeds(columns[self.lower], columns[self.upper])

    def format_rule(self, names: Sequence[str]) -> str:
        return f"{names[self.lower]} {'<' if self.is_strict else '<='} {names[self.upper]}"


@dataclass
class Sum:
    """`total` is `offset` plus the columns `parts`, each times its whole coefficient."""

    total: int
    parts: list[int]
    coefficients: list[int]
    offset: float
    tolerance: float  # the rounding error, relative to the sum of the terms' magnitudes

    @property
    def indices(self) -> list[int]:
        return [self.total, *self.parts]

    def find_violations(self, columns: np.ndarray) -> np.ndarray:
        terms = np.array([-1, *self.coefficients])[:, None] * columns[self.indices]
        return np.abs(terms.sum(0) + self.offset) > self.tolerance * np.abs(terms).sum(0)

    def format_rule(self, names: Sequence[str]) -> str:
        terms = []
        for part, coefficient in zip(self.parts, self.coefficients, strict=True):
            factor = "" if abs(coefficient) == 1 else f"{abs(coefficient)} "
            terms.append(f"{'+' if coefficient > 0 else '-'} {factor}{names[part]}")
        if self.offset:
            terms.append(f"{'+' if self.offset > 0 else '-'} {abs(self.offset):g}")
        return f"{names[self.total]} = {' '.join(terms).removeprefix('+ ')}"


@dataclass
class Hierarchy:
    """Each of the sorted `child_levels` occurs with one level of `parent`, as a city does with its country."""

    child: int
    parent: int
    child_levels: list[float]
    parent_levels: list[float]
    empty_parent_level: int | None  # the code of a category's empty cell
    tolerance: float  # relative, since float32 rounds a level such as 0.1

    @property
    def indices(self) -> list[int]:
        return [self.child, self.parent]

    def find_violations(self, columns: np.ndarray) -> np.ndarray:
        children = columns[self.child]
        parents = columns[self.parent]
        levels = np.array(self.child_levels)
        nearest = np.searchsorted((levels[:-1] + levels[1:]) / 2, children)
        is_listed = np.isclose(children, levels[nearest], rtol=self.tolerance, atol=0)
        is_expected = np.isclose(parents, np.take(self.parent_levels, nearest), rtol=self.tolerance, atol=0)
        is_empty = np.isnan(parents) | (parents == self.empty_parent_level)
        return is_listed & ~is_expected & ~is_empty

    def format_rule(self, names: Sequence[str]) -> str:
        return f"{names[self.child]} determines {names[self.parent]}"


Relation = Order | Sum | Hierarchy


def find_invalid_rows(relations: Sequence[Relation], columns: np.ndarray) -> np.ndarray:
    is_invalid = np.zeros(columns.shape[1], bool)
    for relation in relations:
        is_invalid |= relation.find_violations(columns)
    return is_invalid


def remove_implied_orders(
    relations: Sequence[Relation], sequence: list[int], is_never_empty: np.ndarray
) -> list[Relation]:
    """Leaves out each order that two others imply, through a column that is known when it is checked.

    `sequence` lists all columns in the order in which they become known.
    """
    positions = np.argsort(sequence)
    strengths = np.zeros((len(sequence), len(sequence)), np.int8)  # 0 where there is no order
    for relation in relations:
        if isinstance(relation, Order):
            strengths[relation.lower, relation.upper] = _STRICT if relation.is_strict else _NON_STRICT

    def is_implied(order: Order) -> bool:
        above = strengths[order.lower]
        below = strengths[:, order.upper]
        is_known = is_never_empty & (positions < positions[order.indices].max())
        is_between = (above > 0) & (below > 0) & is_known
        implied_strength = np.maximum(above, below)[is_between].max(initial=0)
        return bool(implied_strength >= strengths[order.lower, order.upper])

    return [relation for relation in relations if not (isinstance(relation, Order) and is_implied(relation))]
