"""Fits a `TabularTransform`: chooses the order of the columns, and a model of each given the earlier ones."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..predictors import compute_association
from ..relation_search import MAX_DISCRETE_VALUES, MAX_RELATED_COLUMNS, find_relations
from ..relations import Sum, remove_implied_orders
from ..schema import MIN_GROUP_SIZE, Schema, get_category_indices, get_flag_columns, is_table
from .column_model import ColumnModel, Conditional
from .grid import Grid, fit_grid
from .module import TabularTransform
from .quantiles import QuantileFunction, build_step_function, fit_quantiles
from .regression import LinearPredictor, fit_predictor
from .serialization import TransformState
from .tree_fitting import MIN_LEAF_ROWS, Predictor, fit_histograms
from .trees import Binning, locate_bins

MAX_TRANSFORMED_COLUMNS = 4096
_MAX_FITTED_VALUES = 1 << 23
_MAX_TREE_VALUES = 1 << 20  # rows times columns, from which the trees are grown
_REGRESSION_ROWS = 8192
_MAX_GROUPS = 1024  # of one column's quantile function
_MAX_TOTAL_GROUPS = 1 << 17
_MAX_HISTOGRAM_BINS = 128
_ROWS_PER_HISTOGRAM_BIN = 40  # finer bins would reproduce the rows of a small table
_SPLIT_BINS = 256
_SCORE_BINS = 12
_MAX_REGRESSIONS = 3  # of one column, for different patterns of empty cells
_MAX_TIE_FREQUENCY = 0.05  # of a column that is modelled by its residual, which loses the ties
_ROWS_PER_DISCRETE_VALUE = 10


def fit_transform(values: Tensor, schema: Schema = (), label_column: str | None = None) -> TabularTransform:
    """Fits vectors or a table's rows, (count, d). The column named `label_column` is given, and not generated."""
    if len(values) < MIN_GROUP_SIZE:
        raise ValueError(
            f"the data has {len(values)} rows and needs at least {MIN_GROUP_SIZE}, "
            f"since a model stores only summaries of {MIN_GROUP_SIZE} or more rows"
        )
    rows = values.detach().cpu().to(torch.promote_types(values.dtype, torch.float32)).numpy()
    label_index = next((index for index, column in enumerate(schema) if column.name == label_column), None)
    relations = find_relations(rows, schema)
    sums = {relation.total: relation for relation in relations if isinstance(relation, Sum)}
    fitter = _Fitter(rows, schema, sums)
    earlier = [] if label_index is None else [label_index]
    models = []
    for index in fitter.order_columns():
        if index != label_index:
            models.append(fitter.fit_column(index, earlier))
            earlier.append(index)
    relations = remove_implied_orders(relations, earlier, ~np.isnan(rows).any(0))
    return TabularTransform(TransformState(rows.shape[1], models, relations, schema, label_index, MIN_GROUP_SIZE))


class _Fitter:
    """A shuffled sample of the rows, and each column's marginal distribution."""

    def __init__(self, rows: np.ndarray, schema: Schema, sums: dict[int, Sum]) -> None:
        row_count, width = rows.shape
        sample = np.random.RandomState(0).permutation(row_count)[: max(_MAX_FITTED_VALUES // width, _REGRESSION_ROWS)]
        self.columns = np.ascontiguousarray(rows[sample].T, np.float64)
        self.sums = sums
        self.flags = get_flag_columns(schema)
        self.categories = {*get_category_indices(schema), *self.flags}
        self.is_related = width - len(self.flags) <= MAX_RELATED_COLUMNS
        # Among vectors, the dependence between numbers is smooth, and is left to the BSDE.
        self.has_trees_for_numbers = self.is_related and is_table(schema)
        self.max_groups = min(_MAX_GROUPS, _MAX_TOTAL_GROUPS // width)
        self.max_tree_rows = _MAX_TREE_VALUES // width
        self.association = compute_association(self.columns[:, :_REGRESSION_ROWS]) if self.is_related else np.empty(0)

        self.level_counts: list[np.ndarray] = []
        self.marginals: list[QuantileFunction] = []
        self.grids: list[Grid] = []
        self.predictors: list[Predictor] = []
        for index in range(width):
            self._fit_marginal(index, rows[:, index])

    def _fit_marginal(self, index: int, all_values: np.ndarray) -> None:
        is_category = index in self.categories
        present = self.columns[index][~np.isnan(self.columns[index])]
        levels, counts = np.unique(present, return_counts=True)
        if is_category:
            shared_levels = levels[counts >= MIN_GROUP_SIZE]
            marginal = build_step_function(shared_levels if len(shared_levels) else np.zeros(1))
        else:
            marginal = fit_quantiles(present, self.max_groups)
        low = float(marginal.values[0])
        high = float(marginal.values[-1])
        has_grid = not is_category and len(present) >= MIN_GROUP_SIZE
        self.grids.append(fit_grid(all_values[~np.isnan(all_values)], low, high) if has_grid else Grid(low, high))
        self.level_counts.append(counts)
        self.marginals.append(marginal)
        if self.is_related:
            fine = Binning(index, marginal.choose_thresholds(len(levels) + 1 if is_category else _SPLIT_BINS))
            coarse = fine if is_category else Binning(index, marginal.choose_thresholds(_SCORE_BINS))
            self.predictors.append(Predictor(fine, coarse, is_category))

    def _is_discrete(self, index: int) -> bool:
        max_levels = min(MAX_DISCRETE_VALUES, self.columns.shape[1] // _ROWS_PER_DISCRETE_VALUE)
        return index in self.categories or len(self.level_counts[index]) <= max_levels

    def order_columns(self) -> list[int]:
        """Flags of empty cells come first, coarse columns before fine ones, and a total after its parts."""

        def get_priority(index: int) -> tuple[bool, bool, int]:
            needs_numbers_first = not self.has_trees_for_numbers and self._is_discrete(index)
            return index not in self.flags, needs_numbers_first, len(self.level_counts[index])

        ordered: dict[int, None] = {}

        def add_column(index: int) -> None:
            if index not in ordered:
                for part in self.sums[index].parts if index in self.sums else ():
                    add_column(part)
                ordered[index] = None

        for index in sorted(range(len(self.columns)), key=get_priority):
            add_column(index)
        return list(ordered)

    def fit_column(self, index: int, earlier: list[int]) -> ColumnModel:
        is_present = ~np.isnan(self.columns[index])
        if index in self.categories:  # rare levels are never generated
            is_present = np.isin(self.columns[index], self.marginals[index].values)
        is_pending = is_present
        conditionals: list[Conditional] = []
        while True:
            predictor = self._choose_predictor(index, earlier, is_pending, len(conditionals))
            is_usable = np.ones_like(is_present) if predictor is None else predictor.find_usable_rows(self.columns)
            rows = is_usable & is_pending
            if rows.sum() < MIN_LEAF_ROWS:
                rows = is_usable & is_present
            conditionals.append(self._fit_conditional(index, earlier, predictor, rows))
            if is_usable.all():
                break
            is_pending = is_pending & ~is_usable
        is_determined = all(map(_is_deterministic, conditionals))
        return ColumnModel(index, self.grids[index], conditionals, self._is_discrete(index), is_determined)

    def _choose_predictor(
        self, index: int, earlier: list[int], is_pending: np.ndarray, attempt: int
    ) -> LinearPredictor | None:
        if index in self.sums and attempt == 0:
            return LinearPredictor(np.array(self.sums[index].parts), np.array(self.sums[index].coefficients))
        if not self.is_related or self._is_discrete(index) or attempt >= _MAX_REGRESSIONS:
            return None
        if self.level_counts[index].max() >= _MAX_TIE_FREQUENCY * self.level_counts[index].sum():
            return None
        numbers = [other for other in earlier if other not in self.categories and len(self.level_counts[other]) > 1]
        numbers.sort(key=lambda other: -self.association[index, other])
        predictor = fit_predictor(self.columns[:, np.flatnonzero(is_pending)[:_REGRESSION_ROWS]], index, numbers)
        if predictor is None or predictor.units is not None or (predictor.slopes % 1).any():
            return predictor
        decimals = [self.grids[other].decimals for other in (index, *predictor.indices)]
        return (
            predictor
            if None in decimals
            else replace(predictor, residual_decimals=max(filter(None, decimals), default=0))
        )

    def _fit_conditional(
        self, index: int, earlier: list[int], predictor: LinearPredictor | None, rows: np.ndarray
    ) -> Conditional:
        if index in self.sums and predictor is not None and predictor.indices.tolist() == self.sums[index].parts:
            return Conditional(predictor, build_step_function(np.array([self.sums[index].offset])), None)
        is_discrete = self._is_discrete(index)
        if predictor is None and not (is_discrete or self.has_trees_for_numbers) and rows.all():
            return Conditional(None, self.marginals[index], None)
        columns = self.columns if rows.all() else self.columns[:, rows]
        values = columns[index] if predictor is None else predictor.compute_residuals(columns[index], columns)
        if index in self.categories:
            quantiles = self.marginals[index]
            edges = np.unique(quantiles.probabilities)
        else:
            quantiles = fit_quantiles(values, self.max_groups)
            max_bins = min(max(len(values) // _ROWS_PER_HISTOGRAM_BIN, 2), _MAX_HISTOGRAM_BINS)
            edges = quantiles.choose_bin_edges(MAX_DISCRETE_VALUES if is_discrete else max_bins)
        if len(edges) == 2 or not (is_discrete or self.has_trees_for_numbers):
            return Conditional(predictor, quantiles, None)
        bins = locate_bins(edges, quantiles.compute_interval(values).mean(0))
        predictors = [self.predictors[other] for other in earlier] if self.is_related else []
        histograms = fit_histograms(bins, edges, columns, predictors, is_discrete, self.max_tree_rows)
        return Conditional(predictor, quantiles, histograms)


def _is_deterministic(conditional: Conditional) -> bool:
    """Whether the earlier columns leave a single value."""
    histograms = conditional.histograms
    level_count = len(np.unique(conditional.quantiles.values))
    if histograms is None:
        return level_count == 1
    return histograms.has_one_bin_per_leaf and level_count == histograms.bin_count
