"""Adds the metrics of vectors and tables to a report. `row_sets` maps each column of the report to its rows."""

import numpy as np
from torch import Tensor

from ..data.errors import escape_unprintable
from ..tabular.metrics import compute_classifier_auc, compute_column_distance, compute_correlation_error
from ..tabular.relation_search import find_relations
from ..tabular.relations import find_invalid_rows
from ..tabular.schema import Schema
from .report import SAMPLES_COLUMN, Report

_MAX_SCORED_COLUMNS = 100  # heuristic
_MAX_LISTED_RELATIONS = 10  # heuristic


def add_column_metrics(report: Report, row_sets: dict[str, Tensor], reference: Tensor, schema: Schema) -> None:
    """Adds the classifier AUC, the correlation error and each data column's distance from `reference`."""
    names = _list_column_names(schema, reference)
    positions = np.linspace(0, len(names) - 1, _MAX_SCORED_COLUMNS)
    indices = np.unique(positions.round()).astype(int)
    if len(indices) < len(names):
        report.notes.append(f"The metrics of columns are on {len(indices)} of the {len(names):,}, evenly spaced")
    is_category = [bool(schema) and schema[index].kind == "category" for index in indices]
    reference_rows = _select_columns(reference, indices)

    for report_column, values in row_sets.items():
        rows = _select_columns(values, indices)
        report.add("classifier AUC", report_column, compute_classifier_auc(rows, reference_rows, is_category))
        report.add("correlation error", report_column, compute_correlation_error(rows, reference_rows, is_category))
        distances = list(map(compute_column_distance, rows.T, reference_rows.T, is_category))
        report.add("mean column distance", report_column, float(np.mean(distances)))
        for index, distance in zip(indices, distances, strict=True):
            report.add(f"column {names[index]}", report_column, distance)


def add_relation_metrics(report: Report, row_sets: dict[str, Tensor], training_rows: Tensor, schema: Schema) -> None:
    """Adds the percentage of rows that violate a relation of `training_rows`, and lists those that samples violate."""
    relations = find_relations(training_rows.flatten(1).numpy(), schema)
    if not relations:
        return
    transposed_sets = {name: values.flatten(1).T.contiguous().numpy() for name, values in row_sets.items()}
    for report_column, data_columns in transposed_sets.items():
        invalid_fraction = float(find_invalid_rows(relations, data_columns).mean())
        report.add("broken relations, %", report_column, 100 * invalid_fraction)

    sample_columns = transposed_sets[SAMPLES_COLUMN]
    violation_rates = np.array([relation.find_violations(sample_columns).mean() for relation in relations])
    violated_count = np.count_nonzero(violation_rates)
    report.notes.append(f"Relations that the training rows obey: {len(relations):,}. Samples break {violated_count:,}")

    names = _list_column_names(schema, training_rows)
    listed_count = min(int(violated_count), _MAX_LISTED_RELATIONS)
    for index in np.argsort(-violation_rates, stable=True)[:listed_count]:
        rule = escape_unprintable(relations[index].format_rule(names))
        report.notes.append(f"  {violation_rates[index]:.2%} of samples break: {rule}")


def _list_column_names(schema: Schema, values: Tensor) -> list[str]:
    if schema:
        return [column.name for column in schema]
    return [str(index) for index in range(values[0].numel())]


def _select_columns(values: Tensor, indices: np.ndarray) -> np.ndarray:
    return values.flatten(1).numpy()[:, indices].astype(float)
