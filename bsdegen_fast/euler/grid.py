"""The time grid, and cached tensors of the constants derived from it."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .compilation import cache_constants, specialize_number


class TimeGrid:
    """The times t₀ < … < t_N and the step lengths hₙ, as Python floats. `times=None` gives a uniform grid."""

    def __init__(self, steps: int, horizon: float, times: Sequence[float] | None) -> None:
        if times is None:
            self.times = tuple([horizon * n / steps for n in range(steps + 1)])
        else:
            self.times = tuple(map(float, times))
        self.start_times = self.times[:-1]
        self.lengths = tuple(end - start for start, end in pairwise(self.times))
        if len(self.lengths) != steps:
            raise ValueError(f"times must have {steps + 1} entries, one more than dw has steps, not {len(self.times)}")
        if all(0 < h < math.inf for h in self.lengths):
            return
        if times is None:
            raise ValueError(f"horizon must be positive and finite, not {horizon}")
        raise ValueError("times must be finite and strictly increasing")

    def compute_discounts(self, b: float) -> tuple[float, tuple[float, ...]]:
        """Returns the factor of Y₀ in Y_N, and that of each step's increment: Π (1 − B h) over the later steps."""
        discount = 1.0
        step_discounts = []
        for h in reversed(self.lengths):
            step_discounts.append(discount)
            discount *= 1 - b * h
        return discount, tuple(reversed(step_discounts))


@cache_constants
def _create_time_grid(steps: int, horizon: float, times: tuple[float, ...] | None) -> TimeGrid:
    return TimeGrid(steps, horizon, times)


def get_time_grid(steps: int, horizon: float, times: Sequence[float] | None) -> TimeGrid:
    """Returns one shared `TimeGrid` for equal arguments, so that it can be the key of other caches."""
    steps = specialize_number(steps)
    if times is not None:
        return _create_time_grid(steps, math.nan, tuple([specialize_number(float(t)) for t in times]))
    if isinstance(horizon, float | int):
        return _create_time_grid(steps, specialize_number(horizon), None)
    return TimeGrid(steps, horizon, None)  # a tensor, for example, is not a valid key


@cache_constants
def _create_constant_vector(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


@cache_constants
def _create_filled_vector(value: float, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _create_constant_vector((value,) * size, dtype, device)


def get_constant_vector(values: tuple[float, ...], like: Tensor) -> Tensor:
    """Returns `values` with the dtype and device of `like`.

    The tensor is cached, because a copy from the host synchronizes and cannot be captured in a CUDA graph.
    """
    return _create_constant_vector(values, like.dtype, like.device)


def get_filled_vector(value: float, like: Tensor) -> Tensor:
    """Returns a cached vector that repeats `value` for each column of `like`."""
    return _create_filled_vector(value, like.shape[-1], like.dtype, like.device)
