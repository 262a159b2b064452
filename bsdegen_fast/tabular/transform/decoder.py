"""Turns normal scores into rows that obey the table's relations. Arrays are (d, rows).

A row that breaks any relation is redrawn. That alone would not converge on a long chain of orders, such as a rising
series, so each value is also confined to the range that the earlier columns allow.
"""

import numpy as np
import torch

from ..relations import Order, find_invalid_rows
from ..schema import get_flag_columns
from .column_model import ColumnModel
from .serialization import TransformState

_MAX_REDRAWS = 32
_BOUND_INSET = 1e-3  # as a fraction of the range between the bounds
_NOISE_GROWTH = 0.125  # for each redraw: the first ones stay near the BSDE's output, and later ones ignore it
_DIGIT_SHIFT = 1009
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MIN_PROBABILITY = 1e-9


def decode_scores(state: TransformState, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    columns = _decode_rows(state, scores, classes)
    rows = np.arange(len(classes))
    for attempt in range(1, _MAX_REDRAWS + 1):
        rows = rows[find_invalid_rows(state.relations, columns[:, rows])]
        if not len(rows):
            break
        columns[:, rows] = _decode_rows(state, _perturb_scores(scores[:, rows], attempt), classes[rows])
    return columns


def _decode_rows(state: TransformState, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    columns = np.zeros(scores.shape)
    if state.label_index is not None:
        columns[state.label_index] = classes
    positions = {model.index: position for position, model in enumerate(state.models)}
    orders: dict[int, list[Order]] = {index: [] for index in positions}  # by the later of their columns
    for relation in state.relations:
        if isinstance(relation, Order):
            orders[max(relation.indices, key=positions.__getitem__)].append(relation)
    flag_pairs = {}
    for flag, marked in get_flag_columns(state.schema).items():
        flag_pairs[flag] = (flag, marked)
        flag_pairs[marked] = (flag, marked)

    for model in state.models:
        probabilities = _compute_cdf(scores[model.index])
        columns[model.index] = model.compute_values(probabilities, columns)
        if model.index in flag_pairs:  # a column and its flag may come in either order
            flag, marked = flag_pairs[model.index]
            columns[marked, columns[flag] > 0] = np.nan
        rows = np.flatnonzero(find_invalid_rows(orders[model.index], columns))
        if len(rows):
            columns[model.index, rows] = _reflect_values(
                model, orders[model.index], probabilities[rows], columns[:, rows]
            )
    return columns


def _reflect_values(
    model: ColumnModel, orders: list[Order], probabilities: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Reflects each probability into the range whose values obey `orders`. Overwrites the model's column."""
    lows = np.full(len(probabilities), model.grid.low)
    highs = np.full(len(probabilities), model.grid.high)
    for order in orders:
        margin = model.grid.step if order.is_strict else 0
        if order.upper == model.index:
            lows = np.fmax(lows, columns[order.lower] + margin)
        else:
            highs = np.fmin(highs, columns[order.upper] - margin)
    columns[model.index] = lows
    start = model.compute_interval(columns)[0]
    columns[model.index] = highs
    width = (model.compute_interval(columns)[1] - start).clip(min=_MIN_PROBABILITY)
    reflected = start + width - np.abs((probabilities - start) % (2 * width) - width)
    values = model.compute_values(reflected, columns)
    if model.is_discrete:  # a bound need not be one of its levels
        return values
    inset = _BOUND_INSET * (highs - lows)  # keeps an order strict where the distribution has no mass in the range
    return model.grid.snap_values(values.clip(lows + inset * (values < lows), highs - inset * (values > highs)))


def _perturb_scores(scores: np.ndarray, attempt: int) -> np.ndarray:
    """Mixes in noise that is a function of the scores, so that a sample depends on its own Y alone."""
    # The later digits of a uniform number are uniform too, and nearly independent of the first.
    uniform = (_compute_cdf(scores) * attempt * _DIGIT_SHIFT + attempt * _GOLDEN_RATIO) % 1
    noise = torch.special.ndtri(torch.from_numpy(uniform.clip(min=_MIN_PROBABILITY))).numpy()
    noise_level = min(attempt * _NOISE_GROWTH, 1)
    return (1 - noise_level**2) ** 0.5 * scores + noise_level * noise


def _compute_cdf(scores: np.ndarray) -> np.ndarray:
    return torch.special.ndtr(torch.from_numpy(scores)).numpy()
