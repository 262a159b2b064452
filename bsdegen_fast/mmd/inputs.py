"""Brings the samples to the shape (B, rows, d), and validates them and their weights."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.eligibility import materialize_tensor
from ..interfaces.mmd import FlatShape, get_accumulator_dtype
from .arrays import Array, align_columns, convert_to_tensor, get_column_names
from .distributed import gather_rows
from .modes import is_eager, is_known_true, may_require_grad, require_all
from .settings import Kernel, Plan, Route, Settings, has_weighting_dim

Layers = Sequence[Tensor]  # one (B, rows, features) tensor for each argument of the kernel

_OVERFLOW_MARGIN = 8  # by which a row's norm stays below the one at which the kernel overflows


class InputSample(NamedTuple):
    """A sample as contiguous tensors of the computation's dtype. A single layer may still have the caller's shape."""

    layers: Layers
    weights: Tensor | None
    flat_shape: FlatShape  # of the first layer


class FlatSample(NamedTuple):
    """A sample before its values are validated. y may have B = 1 for a batch of x."""

    layers: Layers  # only a custom kernel takes more than one
    weights: Tensor | None  # in the shape that the caller passed


class Sample(NamedTuple):
    """A validated sample with the rows of all ranks. Its rows of weight 0 hold copies of other rows."""

    layers: Layers
    # (B, rows), or None for equal weights. On the tiled route it only marks the rows that no weighting uses, with 0.
    weights: Tensor | None = None
    weightings: Tensor | None = None  # on the tiled route: (B, C, rows), in the accumulator dtype


class PooledRows(NamedTuple):
    """One layer of x and of y, as in `Pairs`. `pool_rows` creates it."""

    x: Tensor
    y: Tensor
    x_weights: Tensor | None
    y_weights: Tensor | None
    eager: bool  # `is_eager` of these tensors, evaluated once for all later stages


def convert_inputs(
    x: Array, y: Array, x_weights: Array | None, y_weights: Array | None, settings: Settings
) -> tuple[InputSample, InputSample]:
    """Checks the samples' types and shapes. For contiguous tensors of one dtype, it adds no autograd node."""
    if isinstance(x, tuple) and not isinstance(settings.kernel, str):
        x_layers, y_layers = _flatten_layers(x, y, settings.batched)
        x_shape, y_shape = _get_flat_shapes(x_layers[0], y_layers[0], True, "y")
    else:
        y_name = settings.y_name
        x_rows, y_rows = _convert_samples(x, y, y_name)
        x_shape, y_shape = _get_flat_shapes(x_rows, y_rows, settings.batched, y_name)
        x_layers = [x_rows]
        y_layers = [y_rows]
    if x_weights is not None:
        x_weights = convert_to_tensor("x_weights", x_weights, x_layers[0])
    if y_weights is not None:
        y_weights = convert_to_tensor(f"{settings.y_name}_weights", y_weights, x_layers[0])
        if y_weights.dim() > 1 and y_shape[0] != x_shape[0]:  # each problem may pad other rows
            y_rows = y_layers[0].reshape(y_shape)
            y_shape = (x_shape[0], y_shape[1], y_shape[2])
            y_layers = [y_rows.expand(y_shape).contiguous()]
    return InputSample(x_layers, x_weights, x_shape), InputSample(y_layers, y_weights, y_shape)


def flatten_input(sample: InputSample) -> FlatSample:
    first_layer, *other_layers = sample.layers
    return FlatSample([first_layer.reshape(sample.flat_shape), *other_layers], sample.weights)


def _flatten_layers(x: tuple[Any, ...], y: Any, batched: bool) -> tuple[list[Tensor], list[Tensor]]:
    if not x or not isinstance(y, tuple) or len(x) != len(y):
        raise ValueError(f"x is a tuple of {len(x)} layers, so y must be a tuple of the same, non-zero length")
    x_layers = []
    y_layers = []
    for x_layer, y_layer in zip(x, y, strict=True):
        flat_x, flat_y = flatten_samples(x_layer, y_layer, batched)
        x_layers.append(flat_x)
        y_layers.append(expand_batch(flat_y, flat_x))
    for name, layers in (("x", x_layers), ("y", y_layers)):
        if any(layer.shape[:2] != layers[0].shape[:2] for layer in layers):
            raise ValueError(f"the layers of {name} must all have the same rows")
    return x_layers, y_layers


def flatten_samples(x: Array, y: Array, batched: bool, y_name: str = "y") -> tuple[Tensor, Tensor]:
    """Returns x and y as contiguous (B, n, d) and (B or 1, m, d), in float64 if either is, and otherwise in float32."""
    x, y = _convert_samples(x, y, y_name)
    x_shape, y_shape = _get_flat_shapes(x, y, batched, y_name)
    return x.reshape(x_shape), y.reshape(y_shape)


def _convert_samples(x: Array, y: Array, y_name: str) -> tuple[Tensor, Tensor]:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and _are_float32_on_one_device(x, y)):
        x, y = _convert_to_common_dtype(x, y, y_name)
    if not torch.compiler.is_compiling():  # in a compiled graph, the operator's dispatch resolves lazy tensors
        x = materialize_tensor(x)
        y = materialize_tensor(y)
    return x.contiguous(), y.contiguous()


def _are_float32_on_one_device(x: Tensor, y: Tensor) -> bool:
    return x.dtype == torch.float32 and y.dtype == torch.float32 and x.device == y.device


def _convert_to_common_dtype(x: Array, y: Array, y_name: str) -> tuple[Tensor, Tensor]:
    if not isinstance(x, Tensor):
        columns = get_column_names(x)
        x = convert_to_tensor("x", x, y)
        y = align_columns(y_name, y, columns, "x")
    x = convert_to_tensor("x", x)
    y = convert_to_tensor(y_name, y, x)
    dtype = torch.float64 if torch.float64 in (x.dtype, y.dtype) else torch.float32
    return x.to(dtype), y.to(dtype)


def _get_flat_shapes(x: Tensor, y: Tensor, batched: bool, y_name: str) -> tuple[FlatShape, FlatShape]:
    x_shape = tuple(x.shape)
    y_shape = tuple(y.shape)
    are_matrices = not batched and len(x_shape) == 2 and len(y_shape) == 2
    if are_matrices and x_shape[1] == y_shape[1] and x_shape[1] > 0:  # the usual call needs no further check
        return (1, x_shape[0], x_shape[1]), (1, y_shape[0], y_shape[1])

    if batched and _is_shared_sample(x_shape, y_shape):
        y_shape = (1, *y_shape)
    row_dim = 1 if batched else 0
    for name, shape in (("x", x_shape), (y_name, y_shape)):
        if len(shape) <= row_dim:
            expected = "(batch, rows, *features)" if batched else "(rows, *features)"
            raise ValueError(f"{name} must have shape {expected}, not {shape}")

    x_batch_size = x_shape[0] if batched else 1
    y_batch_size = y_shape[0] if batched else 1
    if x_batch_size != y_batch_size and y_batch_size != 1:
        raise ValueError(f"x holds {x_batch_size} problems, but {y_name} holds {y_batch_size}")

    x_features = x_shape[row_dim + 1 :]
    y_features = y_shape[row_dim + 1 :]
    d = math.prod(x_features)
    if x_features != y_features:
        # Flat rows may be compared with images. Images of two shapes, such as CHW and HWC, are a mistake.
        are_both_images = len(x_features) > 1 and len(y_features) > 1
        if are_both_images or d != math.prod(y_features):
            raise ValueError(f"x has features of shape {x_features}, but {y_name} has {y_features}")
    if x_batch_size == 0 or d == 0:
        raise ValueError(f"x is empty: its shape is {x_shape}")
    return (x_batch_size, x_shape[row_dim], d), (y_batch_size, y_shape[row_dim], d)


def _is_shared_sample(x_shape: tuple[int, ...], y_shape: tuple[int, ...]) -> bool:
    """Whether y has rows like those of the batch x, and cannot be read as a batch itself."""
    if len(y_shape) != len(x_shape) - 1 or not y_shape or y_shape[1:] != x_shape[2:]:
        return False
    is_batch_of_single_rows = len(y_shape) > 1 and y_shape[0] == x_shape[0] and y_shape[1] == 1
    return not is_batch_of_single_rows


def expand_batch(tensor: Tensor, x: Tensor) -> Tensor:
    """Returns `tensor`, whose first dimension may be 1, with a copy for each problem of x."""
    if tensor.shape[0] == x.shape[0]:
        return tensor
    return tensor.expand(x.shape[0], *tensor.shape[1:]).contiguous()


def check_row_count(name: str, row_count: int, unbiased: bool) -> None:
    if row_count == 0:
        raise ValueError(f"{name} is empty: it has no rows")
    if row_count == 1 and unbiased:
        raise ValueError(f"{name} has 1 row, but the unbiased estimator averages over pairs of distinct rows")


def validate_sample(name: str, sample: FlatSample, plan: Plan, shard_sizes: list[int] | None = None) -> Sample:
    """Gathers the ranks' shards if there are `shard_sizes`, checks the weights, and replaces the rows of weight 0."""
    settings = plan.settings
    layers, weights = sample
    if weights is not None:
        weights = _broadcast_weights(f"{name}_weights", weights, layers[0], plan)
    if shard_sizes is not None:
        layers = [gather_rows(layer, shard_sizes, settings.group) for layer in layers]
        if weights is not None:
            weights = gather_rows(weights.movedim(-1, 1), shard_sizes, settings.group).movedim(1, -1)
    check_row_count(name, layers[0].shape[1], settings.unbiased)
    if weights is None:
        return Sample(layers)
    if plan.route is Route.TILED:
        return _validate_weightings(f"{name}_weights", layers, weights, plan)

    weights = _normalize_weights(f"{name}_weights", weights, layers[0].dtype, settings.unbiased)
    if is_known_true(weights > 0):
        return Sample(layers, weights)
    rows, weights = _replace_padding(layers[0], weights, settings.kernel)
    return Sample([rows], weights)


def _broadcast_weights(name: str, weights: Tensor, rows: Tensor, plan: Plan) -> Tensor:
    """Returns (B, rows), or (B, C, rows) for several weightings.

    They are in the accumulator dtype, since only their ratios need to fit the dtype of `rows`.
    """
    batch_size, row_count, _ = rows.shape
    batched = plan.settings.batched
    weighting_count = plan.weighting_count
    actual = tuple(weights.shape)
    weights = weights.to(get_accumulator_dtype(rows))
    if has_weighting_dim(weights.shape, batched):
        expected = (batch_size, weighting_count, row_count) if batched else (weighting_count, row_count)
        if actual != expected or weighting_count == 0:
            raise ValueError(
                f"{name} must have shape {expected}, not {actual}: a row of weights for each weighting, "
                "with the same, non-zero number of weightings for x and y"
            )
        return weights if batched else weights[None]
    if actual != (row_count,) and not (batched and actual == (batch_size, row_count)):
        allowed = f"({batch_size}, {row_count}) or ({row_count},)" if batched else f"({row_count},)"
        raise ValueError(f"{name} must have shape {allowed}, one weight for each row, not {actual}")
    weights = weights.expand(batch_size, row_count)
    return weights if weighting_count is None else weights[:, None].expand(batch_size, weighting_count, row_count)


def _normalize_weights(name: str, weights: Tensor, dtype: torch.dtype, unbiased: bool) -> Tensor:
    """Scales the largest weight to 1, so that their products stay in range. The estimator divides by their sum."""
    scaled = (weights / weights.detach().amax(1, keepdim=True)).to(dtype).contiguous()
    is_in_range = ((weights >= 0) & (weights < math.inf)).all(1)
    has_enough_rows = (scaled > 0).sum(1) >= (2 if unbiased else 1)
    min_rows = "two rows, which the unbiased estimator needs" if unbiased else "one row"
    message = f"{name} must be finite and not negative, and positive for at least {min_rows}"
    return require_all(is_in_range & has_enough_rows, scaled, message)


def _validate_weightings(name: str, layers: Layers, weightings: Tensor, plan: Plan) -> Sample:
    if plan.weighting_count is None:
        weightings = _normalize_weights(name, weightings, weightings.dtype, plan.settings.unbiased)[:, None]
    else:  # one of several weightings may be all 0
        is_in_range = (weightings >= 0) & (weightings < math.inf)
        weightings = require_all(is_in_range, weightings, f"{name} must be finite and not negative")
    max_weights = weightings.amax(1)
    if is_known_true(max_weights > 0):
        return Sample(layers, None, weightings)
    layers = [_replace_padding(layer, max_weights, plan.settings.kernel)[0] for layer in layers]
    return Sample(layers, max_weights.detach(), weightings)


def _replace_padding(rows: Tensor, weights: Tensor, kernel: Kernel) -> tuple[Tensor, Tensor]:
    """Replaces each row of weight 0 by a row of positive weight, so that its values have no effect.

    The gradient of a weight needs its row. So if the weights require a gradient, only a row that would overflow is
    replaced, and its weight gets the gradient 0.
    """
    is_used = weights > 0
    is_kept = is_used
    detached = rows.detach()
    if may_require_grad(weights):
        degree = 6 if kernel == "polynomial" else 2
        max_norm = torch.finfo(rows.dtype).max ** (1 / degree) / _OVERFLOW_MARGIN
        is_kept = is_used | (torch.linalg.vector_norm(detached, dim=2) < max_norm)
        weights = weights.where(is_kept, 0)

    # The replacements cycle through the used rows, since pairs of equal rows are slow.
    used_count = is_used.sum(1, keepdim=True).clamp_min(1)
    cycle = torch.arange(is_used.shape[1], device=is_used.device) % used_count
    source_indices = is_used.byte().argsort(dim=1, descending=True, stable=True).gather(1, cycle)
    replacements = detached.gather(1, source_indices[:, :, None].expand_as(detached))
    replacements = replacements.where(is_used.any(1)[:, None, None], 0)  # several weightings may use no row at all
    return rows.where(is_kept[:, :, None], replacements), weights


def pool_rows(x: Tensor, y: Tensor, x_weights: Tensor | None = None, y_weights: Tensor | None = None) -> PooledRows:
    return PooledRows(x, y, x_weights, y_weights, is_eager(x, y, x_weights, y_weights))


def pool_samples(x: Sample, y: Sample, layer_index: int = 0) -> PooledRows:
    """Returns one layer of both samples. If only one has weights, the other gets ones."""
    x_rows = x.layers[layer_index]
    y_rows = y.layers[layer_index]
    if x.weights is None and y.weights is None:
        return pool_rows(x_rows, y_rows)
    x_weights = x_rows.new_ones(x_rows.shape[:2]) if x.weights is None else x.weights
    y_weights = y_rows.new_ones(y_rows.shape[:2]) if y.weights is None else y.weights
    return pool_rows(x_rows, y_rows, x_weights, y_weights)
