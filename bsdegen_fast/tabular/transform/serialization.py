"""The stored form of a transform, as JSON. docs/run-format.md is the specification."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..relations import Hierarchy, Order, Relation, Sum
from ..schema import Column, Schema
from .column_model import ColumnModel, Conditional
from .grid import Grid
from .quantiles import QuantileFunction, build_step_function
from .regression import LinearPredictor
from .trees import Binning, LeafHistograms, ScoreTerm, Tree

_RELATION_TYPES = {relation_type.__name__: relation_type for relation_type in (Order, Sum, Hierarchy)}


@dataclass
class TransformState:
    width: int
    models: list[ColumnModel]  # in the order in which the columns are decoded
    relations: list[Relation]
    schema: Schema
    label_index: int | None  # the column that holds the class, which has no model
    min_group_size: int  # the fewest rows that a stored value summarises


def serialize_state(state: TransformState) -> bytes:
    def convert_object(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else vars(value)

    relations = [[type(relation).__name__, relation] for relation in state.relations]
    document = vars(state) | {"relations": relations}
    return json.dumps(document, default=convert_object, separators=(",", ":")).encode()


def parse_state(text: bytes) -> TransformState:
    try:
        document = json.loads(text)
        schema = tuple(Column(**column | {"levels": tuple(column["levels"])}) for column in document["schema"])
        if "codings" in document:
            return _migrate_version_3(document, schema)
        models = [_parse_model(model) for model in document["models"]]
        relations = [_RELATION_TYPES[name](**fields) for name, fields in document["relations"]]
        return TransformState(**document | {"models": models, "relations": relations, "schema": schema})
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the stored column transform is damaged: {error!r:.200}") from error


def _parse_model(fields: dict[str, Any]) -> ColumnModel:
    conditionals = []
    for conditional in fields["conditionals"]:
        predictor = conditional["predictor"] and LinearPredictor(**conditional["predictor"])
        histograms = conditional["histograms"] and _parse_histograms(conditional["histograms"])
        conditionals.append(Conditional(predictor, QuantileFunction(**conditional["quantiles"]), histograms))
    grid = Grid(**fields["grid"])
    return ColumnModel(fields["index"], grid, conditionals, fields["is_discrete"], fields["is_determined"])


def _parse_histograms(fields: dict[str, Any]) -> LeafHistograms:
    terms = [ScoreTerm(**term | {"binning": Binning(**term["binning"])}) for term in fields["tree"]["terms"]]
    tree = Tree(**fields["tree"] | {"terms": terms})
    return LeafHistograms(tree, fields["edges"], fields["cells"], fields["counts"])


def _migrate_version_3(document: dict[str, Any], schema: Schema) -> TransformState:
    """Formats 2 and 3 have one conditional for each column, no relations, and the values of single rows."""
    codings = dict(document["codings"])
    models = []
    for index, coding in codings.items():
        if coding["levels"]:
            models.append(_migrate_discrete_column(index, coding))
        elif coding["knots"]:
            predictor = None
            if coding["predictors"]:
                units = np.array([codings[other]["unit"] for other in (index, *coding["predictors"])])
                units_if_any = units if coding["logarithmic"] else None
                predictor = LinearPredictor(coding["predictors"], coding["slopes"], units_if_any)
            conditional = Conditional(predictor, QuantileFunction(coding["knots"], coding["shares"]), None)
            grid = Grid(coding["low"], coding["high"], coding["decimals"], coding["step"])
            is_constant = len(set(coding["knots"])) == 1
            models.append(ColumnModel(index, grid, [conditional], is_discrete=is_constant, is_determined=False))
    return TransformState(len(codings), models, [], schema, document["given"], min_group_size=1)


def _migrate_discrete_column(index: int, coding: dict[str, Any]) -> ColumnModel:
    levels = coding["levels"]
    nodes = np.array(coding["nodes"], np.int64)  # the column to test, the two children, and a leaf's number
    tree = Tree(nodes[:, 0], coding["thresholds"], nodes[:, 1:3])
    leaf_nodes = np.flatnonzero(nodes[:, 1] == np.arange(len(nodes)))
    counts = np.array(coding["counts"], np.int64).reshape(len(leaf_nodes), len(levels))
    leaves, bins = counts.nonzero()
    quantiles = build_step_function(np.array(levels))
    cells = leaf_nodes[leaves] * len(levels) + bins
    histograms = LeafHistograms(tree, np.unique(quantiles.probabilities), cells, counts[leaves, bins])
    conditionals = [Conditional(None, quantiles, histograms)]
    return ColumnModel(index, Grid(levels[0], levels[-1]), conditionals, True, histograms.has_one_bin_per_leaf)
