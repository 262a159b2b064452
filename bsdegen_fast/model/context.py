"""Contexts: one continuous vector for each sample, on which a model is conditioned."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..data.numpy_files import read_npy
from .config import ModelConfig, require
from .labels import describe_labels
from .rng import draw_normal

Context = Tensor | np.ndarray | Sequence[float] | Sequence[Sequence[float]]

_NO_CONTEXT_MESSAGE = "this model takes no context: train one with --context"


class ContextScaler(nn.Module):
    """Maps contexts in their own units, (batch, context_size), to the values that both networks receive after X.

    These are standardised, and then scaled to the total variance of X₀, so that neither input dominates the other.

    Attributes:
        default_rows: the contexts that sampling cycles through if it is given none. They are never stored.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.size = config.context_size
        self._target_std = math.sqrt(config.d_x / self.size)
        self.offset = nn.Buffer(torch.zeros(self.size))
        self.factor = nn.Buffer(torch.full((self.size,), self._target_std))
        self.default_rows: Tensor | None = None

    def fit_units(self, rows: Tensor) -> None:
        """Fits the training contexts. A constant component gets the factor 0, since no weight learns to use it."""
        std, mean = torch.std_mean(rows, dim=0, correction=0)
        is_varying = rows.amax(0) > rows.amin(0)
        self.offset.copy_(mean)
        self.factor.copy_(torch.where(is_varying, self._target_std / std, 0))

    def draw_scaled_rows(self, count: int) -> Tensor:
        """Draws normal values with the variance of this module's outputs."""
        return self._target_std * draw_normal((count, self.size), self.offset, None)

    def forward(self, context: Tensor) -> Tensor:
        return (context - self.offset) * self.factor


def scale_context(scaler: ContextScaler | None, context: Tensor | None, count: int) -> Tensor | None:
    """Returns the networks' input for `count` contexts, or None for a model that takes none."""
    if scaler is None:
        require(context is None, _NO_CONTEXT_MESSAGE)
        return None
    if not torch.is_tensor(context) or context.shape != (count, scaler.size):
        raise ValueError(f"context must be a tensor of shape ({count}, {scaler.size}), not {describe_labels(context)}")
    return scaler(context)


def read_context(path: str | os.PathLike[str]) -> np.ndarray:
    return read_npy(Path(path).expanduser(), "train").values


def convert_context(context: Context) -> Tensor:
    """Returns a float32 copy on the CPU, and raises a ValueError unless all values are finite real numbers."""
    if isinstance(context, Tensor):
        is_real = not context.is_complex()
        context = context.detach().cpu().float().numpy() if is_real else context.numpy(force=True)
    try:
        array = np.asarray(context)
    except ValueError as error:
        raise ValueError(f"context must be an array whose rows have one length: {error}") from error
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise ValueError(f"context must be an array of real numbers, not {describe_labels(array)}")
    with np.errstate(over="ignore"):
        values = torch.from_numpy(np.array(array, np.float32, order="C"))
    is_row_finite = values.isfinite().view(len(values), -1).all(1)
    if not is_row_finite.all():
        index = int(is_row_finite.byte().argmin())
        raise ValueError(f"context must be finite in float32, but context[{index}] holds NaN or an infinity")
    return values


def resolve_context(scaler: ContextScaler | None, context: Context | None, count: int) -> Tensor | None:
    """Converts one context for all samples, or one for each, to (count, context_size) on the CPU."""
    if scaler is None:
        require(context is None, _NO_CONTEXT_MESSAGE)
        return None
    if context is not None:
        rows = convert_context_rows(scaler, context)
        require(len(rows) in (1, count), f"{count:,} samples need one context or {count:,}, not {len(rows):,}")
        return rows.expand(count, -1)
    if scaler.default_rows is None:
        raise ValueError(f"this model needs a context of {scaler.size} values: pass context=, or --context FILE.npy")
    return scaler.default_rows[torch.arange(count) % len(scaler.default_rows)]


def convert_context_rows(scaler: ContextScaler | None, context: Context) -> Tensor:
    """Returns (rows, context_size). As in training, a row may have any shape with that many values."""
    if scaler is None:
        raise ValueError(_NO_CONTEXT_MESSAGE)
    values = convert_context(context)
    is_one_context = values.numel() == scaler.size
    if not is_one_context and values[0].numel() != scaler.size:
        expected = f"({scaler.size},) or (n, {scaler.size})"
        raise ValueError(f"context must have the shape {expected}, not {tuple(values.shape)}")
    return values.view(-1, scaler.size)


@contextmanager
def use_default_context(scaler: ContextScaler | None, rows: Tensor | None) -> Iterator[None]:
    """Inside the block, sample i of a call with no context takes `rows[i % len(rows)]`, on the CPU."""
    if scaler is None:
        yield
        return
    previous_rows = scaler.default_rows
    try:
        scaler.default_rows = rows
        yield
    finally:
        scaler.default_rows = previous_rows
