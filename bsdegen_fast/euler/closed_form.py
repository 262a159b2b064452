"""Y_N without a loop over steps, for a linear head and a `LinearGenerator` whose B is a number."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..backends import Backend
from .coefficients import apply_coefficient, is_zero
from .compilation import specialize_number
from .equations import LinearGenerator
from .grid import TimeGrid, get_constant_vector
from .step import contract_z, reshape_z

# (cₙ ΔWₙ, wₙ or None) -> (Σₙ cₙ Zₙ ΔWₙ, Σₙ wₙ |Zₙ| or None)
HeadSums = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]]


def compute_stored_sums(
    y: Tensor,
    inputs: Tensor,
    compute_z: Callable[[Tensor], Tensor],
    backend: Backend,
    increments: Tensor,
    step_weights: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the same sums as `compute_head_sums`, from a stored Z = compute_z(rows). `y` gives d_Y and dtype."""
    batch, steps, _ = increments.shape
    increment_rows = increments.flatten(0, 1)
    z = reshape_z(compute_z(inputs.flatten(0, 1)), y, increment_rows)
    noise, magnitude = contract_z(z, increment_rows, step_weights is not None, backend)
    magnitude_sum = None
    if magnitude is not None and step_weights is not None:
        magnitude_sum = (magnitude.view(batch, steps, -1) * step_weights[:, None]).sum(1)
    noise_sum = noise.view(batch, steps, -1).sum(1)
    return noise_sum, magnitude_sum


def compute_checked_discounts(grid: TimeGrid, b: float, dtype: torch.dtype) -> tuple[float, tuple[float, ...]]:
    """Returns `grid.compute_discounts(b)`, or raises ValueError if one of them overflows `dtype`."""
    y0_discount, step_discounts = grid.compute_discounts(b)
    max_value = torch.finfo(dtype).max
    if not all(abs(discount) < max_value for discount in (y0_discount, *step_discounts)):
        raise ValueError(f"Y overflows {dtype}: with B = {b:g} it grows too much over this horizon")
    return y0_discount, step_discounts


def compute_final_y(
    y0: Tensor, x: Tensor, dw: Tensor, compute_sums: HeadSums, generator: LinearGenerator, grid: TimeGrid
) -> Tensor:
    """Returns Y_N = c₋₁ Y₀ + Σₙ cₙ (Zₙ ΔWₙ − hₙ A Xₙ − κ hₙ |Zₙ|), with discounts cₙ = Π (1 − B hₘ) over m > n."""
    y0_discount, step_discounts = compute_checked_discounts(grid, specialize_number(float(generator.b)), y0.dtype)
    discounted_lengths = tuple(discount * h for discount, h in zip(step_discounts, grid.lengths, strict=True))
    step_weights = get_constant_vector(discounted_lengths, y0)
    discounts = get_constant_vector(step_discounts, y0)

    magnitude_weights = None if is_zero(generator.kappa) else step_weights
    noise_sum, magnitude_sum = compute_sums(dw * discounts[:, None], magnitude_weights)

    y = torch.add(noise_sum, y0, alpha=y0_discount)
    if magnitude_sum is not None:
        if isinstance(generator.kappa, float):
            y = torch.add(y, magnitude_sum, alpha=-specialize_number(generator.kappa))
        else:
            y = y - apply_coefficient(generator.kappa, magnitude_sum)
    if not is_zero(generator.a):
        x_sum = (x * step_weights[:, None]).sum(1)
        y = y - apply_coefficient(generator.a, x_sum)
    return y
