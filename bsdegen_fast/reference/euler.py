"""The Euler scheme of BSDE-Gen as a plain loop over time steps."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..euler import LinearGenerator, LinearProcess, Process
from ..euler.coefficients import Coefficient
from ..euler.equations import Generator


def _apply_coefficient(coefficient: Coefficient, vectors: Tensor, output_size: int) -> Tensor:
    """Multiplies each row of `vectors` by `coefficient`. A number or a vector represents a diagonal matrix."""
    input_size = vectors.shape[1]
    if isinstance(coefficient, float) and output_size == input_size:
        return coefficient * vectors
    matrix = torch.as_tensor(coefficient, dtype=vectors.dtype, device=vectors.device)
    if matrix.ndim != 2:
        matrix = matrix * torch.eye(output_size, input_size, dtype=vectors.dtype, device=vectors.device)
    return vectors @ matrix.T


def _advance_x(process: LinearProcess | Process, t: float, x: Tensor, dw: Tensor, h: float) -> Tensor:
    if type(process) is not LinearProcess:
        return process.step(t, x, dw, h)
    d_x = x.shape[1]
    x_after_drift = x - _apply_coefficient(process.reversion, x, d_x) * h
    return x_after_drift + _apply_coefficient(process.volatility, dw, d_x)


def _evaluate_generator(generator: Generator, t: float, x: Tensor, y: Tensor, z: Tensor) -> Tensor | float:
    if type(generator) is not LinearGenerator:
        return generator(t, x, y, z)
    d_y = y.shape[1]
    linear_terms = _apply_coefficient(generator.a, x, d_y) + _apply_coefficient(generator.b, y, d_y)
    magnitude = z.abs().sum(2)
    return linear_terms + _apply_coefficient(generator.kappa, magnitude, d_y)


def reference_step(
    x: Tensor,
    y: Tensor,
    z: Tensor,
    dw: Tensor,
    h: float,
    *,
    t: float = 0.0,
    process: LinearProcess | Process | None = None,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns X + b h + σ ΔW and Y − f h + Z ΔW."""
    process = process or LinearProcess()
    generator = generator or LinearGenerator()
    x_next = _advance_x(process, t, x, dw, h)
    f = _evaluate_generator(generator, t, x, y, z)
    y_next = y - f * h + (z @ dw[:, :, None])[:, :, 0]
    return x_next, y_next


def reference_euler(
    x0: Tensor,
    y0: Tensor,
    z_net: Callable[[Tensor], Tensor],
    dw: Tensor,
    *,
    process: LinearProcess | Process | None = None,
    generator: Generator | None = None,
    horizon: float = 1.0,
    times: Sequence[float] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (X_T, Y_T). For an `MLP`, pass `torch.nn.Sequential(*mlp)`, which has the same layers, unfused."""
    batch, steps, d_w = dw.shape
    if times is None:
        times = [horizon * n / steps for n in range(steps + 1)]
    x = x0
    y = y0
    for n, (t, t_next) in enumerate(pairwise(map(float, times))):
        inputs = torch.cat([x, x.new_full((batch, 1), t)], dim=1)
        z = z_net(inputs).reshape(batch, -1, d_w)
        x, y = reference_step(x, y, z, dw[:, n], t_next - t, t=t, process=process, generator=generator)
    return x, y
