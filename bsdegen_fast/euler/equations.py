"""The forward process dX = b dt + σ dW and the generator f of the backward equation dY = −f dt + Z dW."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ..torch_internals import get_parameter_slots
from .coefficients import (
    Coefficient,
    CoefficientLike,
    apply_coefficient,
    check_coefficient_shape,
    compute_stationary_root,
    format_scalar_coefficients,
    is_zero,
    register_coefficient,
)
from .modules import is_unmodified_module

Generator = Callable[[float, Tensor, Tensor, Tensor], Tensor | float]  # f(t, x, y, z)
ProcessFunction = Callable[[float, Tensor], Tensor | float]  # b(t, x) or σ(t, x)

_AMBIGUITY_REMEDIES = {
    "drift": "return shape (1, d_X) for the first, or (batch, 1) for the second",
    "diffusion": (
        "return matrices of shape (1, d_X, d_W) for the first, such as sigma[None], or of shape "
        "(batch, d_X, d_W) for the second, such as torch.diag_embed(sigma)"
    ),
}


def get_result_shape(result: object, function_name: str) -> tuple[int, ...]:
    """Returns the shape of a user function's result, which is () for a number."""
    if isinstance(result, Tensor):
        return tuple(result.shape)
    if isinstance(result, Real):
        return ()
    raise TypeError(f"{function_name} must return a tensor or a number, not {type(result).__name__}")


def _resize_rows(rows: Tensor, width: int) -> Tensor:
    """Multiplies each row by the rectangular identity, which truncates it or pads it with zeros."""
    if rows.shape[-1] == width:
        return rows
    return nn.functional.pad(rows, (0, width - rows.shape[-1]))


class LinearProcess(nn.Module):
    """dX = −ΛX dt + Σ dW: Ornstein-Uhlenbeck, or Brownian motion with `reversion=0, volatility=1`.

    Args:
        reversion: Λ, as a number, a diagonal or a matrix.
        volatility: Σ, likewise. Where d_X ≠ d_W, a (d_X, d_W) matrix, or a number that scales the rectangular identity.

    Example:
        >>> brownian = LinearProcess(reversion=0, volatility=1)
    """

    reversion: Coefficient
    volatility: Coefficient
    stationary_root: Coefficient

    def __init__(self, reversion: CoefficientLike = 1.0, volatility: CoefficientLike = 2**0.5) -> None:
        super().__init__()
        register_coefficient(self, "reversion", reversion)
        register_coefficient(self, "volatility", volatility)
        root = compute_stationary_root(self.reversion, self.volatility)
        if get_parameter_slots(self):
            # Training changes the coefficients, so the state dict must hold the initial distribution.
            self.stationary_root = nn.Buffer(torch.as_tensor(root, dtype=torch.get_default_dtype()))
        else:
            root_values = root.tolist() if isinstance(root, Tensor) else root
            register_coefficient(self, "stationary_root", root_values)

    def extra_repr(self) -> str:
        return format_scalar_coefficients(self)

    def check_shapes(self, d_x: int, d_w: int) -> None:
        check_coefficient_shape("reversion", self.reversion, d_x, d_x)
        if isinstance(self.volatility, Tensor) and self.volatility.ndim > 0:
            check_coefficient_shape("volatility", self.volatility, d_x, d_w)

    def start(self, noise: Tensor) -> Tensor:
        """Maps N(0, I) noise to X₀: a stationary sample if the process has a stationary distribution, else `noise`."""
        return apply_coefficient(self.stationary_root, noise)

    def compute_shocks(self, dw: Tensor, d_x: int) -> Tensor:
        """Returns Σ ΔW."""
        is_identity = isinstance(self.volatility, float) and self.volatility == 1
        shocks = dw if is_identity else apply_coefficient(self.volatility, dw)
        return _resize_rows(shocks, d_x)

    def step(self, t: float, x: Tensor, dw: Tensor, h: float) -> Tensor:
        """Returns X − h Λ X + Σ ΔW."""
        x_after_drift = torch.sub(x, apply_coefficient(self.reversion, x), alpha=h)
        return x_after_drift + self.compute_shocks(dw, x.shape[1])


def _build_ambiguity_error(function_name: str, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"{function_name} returned shape {shape}, which is ambiguous since batch = d_X: all rows of x may share it, "
        f"or it may have an entry for each row; {_AMBIGUITY_REMEDIES[function_name]}"
    )


def _has_batch_axis(function: ProcessFunction, function_name: str, t: float, x: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether axis 0 of a result of `shape` is the batch. If their sizes match, a call with one more row decides."""
    batch = x.shape[0]
    if shape[0] != batch or batch == 1:
        return False
    extended_shape = None
    with suppress(Exception), torch.no_grad():  # a function that requires this batch size may raise any exception
        extended_x = torch.cat([x, x[:1]])
        extended_shape = get_result_shape(function(t, extended_x), function_name)
    if extended_shape == shape:
        return False
    if extended_shape == (batch + 1, *shape[1:]):
        return True
    raise _build_ambiguity_error(function_name, shape)


@dataclass(frozen=True)
class Process:
    """dX = b(t, X) dt + σ(t, X) dW for any functions of a float t and a batch x.

    Args:
        drift: b, which returns a number, one vector (d_X,) or the shape of x.
        diffusion: σ, which returns a number, one diagonal (d_X,), one matrix (d_X, d_W), or for each row of x a
            diagonal (batch, d_X) or a matrix (batch, d_X, d_W). A number scales the rectangular identity.

    Example:
        >>> black_scholes = Process(lambda t, x: 0.05 * x, lambda t, x: torch.diag_embed(0.2 * x))
    """

    drift: ProcessFunction
    diffusion: ProcessFunction
    _is_batch_independent: bool = field(default=False, kw_only=True, repr=False)  # see `mark_batch_independent`

    def start(self, noise: Tensor) -> Tensor:
        """Maps N(0, I) noise to X₀, which is the noise itself."""
        return noise

    def step(self, t: float, x: Tensor, dw: Tensor, h: float) -> Tensor:
        """Returns X + b h + σ ΔW."""
        shock = self._compute_shock(t, x, dw)
        drift = self._compute_drift(t, x)
        return x + drift * h + shock

    def _compute_shock(self, t: float, x: Tensor, dw: Tensor) -> Tensor:
        """Returns σ ΔW."""
        sigma: Any = self.diffusion(t, x)
        shape = get_result_shape(sigma, "diffusion")
        batch, d_x = x.shape
        d_w = dw.shape[1]
        if shape == ():
            return _resize_rows(sigma * dw, d_x)
        if shape in ((batch, d_x, d_w), (1, d_x, d_w)):
            return (sigma * dw[:, None]).sum(2)

        may_be_shared = shape == (d_x, d_w) or (d_x == d_w and shape == (d_x,))
        may_be_row_diagonals = d_x == d_w and shape == (batch, d_x)
        if may_be_shared and not _has_batch_axis(self.diffusion, "diffusion", t, x, shape):
            if may_be_row_diagonals and d_x > 1 and not self._is_batch_independent:
                raise _build_ambiguity_error("diffusion", shape)
            return apply_coefficient(sigma, dw)
        if may_be_row_diagonals:
            return sigma * dw

        detail = ", whose axis 0 is the batch" if may_be_shared else ""
        raise ValueError(
            f"diffusion must return a number, a matrix {(d_x, d_w)}, one for each row of x or, if d_X = d_W, their "
            f"diagonals; it returned shape {shape}{detail}"
        )

    def _compute_drift(self, t: float, x: Tensor) -> Tensor | float:
        drift = self.drift(t, x)
        shape = get_result_shape(drift, "drift")
        batch, d_x = x.shape
        if shape == (d_x,) and _has_batch_axis(self.drift, "drift", t, x, shape):
            raise ValueError(f"drift must return shape ({batch}, 1) for one number for each row of x, not {shape}")
        if shape not in ((), (1,), (d_x,), (batch, d_x), (batch, 1), (1, d_x), (1, 1)):
            raise ValueError(f"drift must return a number or the shape of x, {tuple(x.shape)}, not {shape}")
        return drift


def mark_batch_independent(process: LinearProcess | Process) -> LinearProcess | Process:
    """Returns `process` for a caller that chooses its own batch sizes: a constant (d, d) diffusion is one matrix."""
    if isinstance(process, Process):
        return replace(process, _is_batch_independent=True)
    return process


class LinearGenerator(nn.Module):
    """f = A x + B y + κ|z| with |z|ᵢ = Σⱼ |zᵢⱼ|. The defaults are the paper's.

    Args:
        a: A, as a number, a diagonal or a (d_Y, d_X) matrix.
        b: B, as a number, a diagonal or a matrix. A number takes the fastest route.
        kappa: κ, as a number or one for each component of Y.

    Example:
        >>> discounting = LinearGenerator(b=-0.05, kappa=0)
    """

    a: Coefficient
    b: Coefficient
    kappa: Coefficient

    def __init__(self, a: CoefficientLike = 0.0, b: CoefficientLike = -1.0, kappa: CoefficientLike = 1.0) -> None:
        super().__init__()
        register_coefficient(self, "a", a)
        register_coefficient(self, "b", b)
        register_coefficient(self, "kappa", kappa, max_ndim=1)

    def extra_repr(self) -> str:
        return format_scalar_coefficients(self)

    def check_shapes(self, d_x: int, d_y: int) -> None:
        if not is_zero(self.a):
            check_coefficient_shape("a", self.a, d_y, d_x)
        check_coefficient_shape("b", self.b, d_y, d_y)
        check_coefficient_shape("kappa", self.kappa, d_y, d_y)

    def evaluate_from_magnitude(self, x: Tensor, y: Tensor, magnitude: Tensor) -> Tensor:
        """Returns f, given `magnitude` = |z|."""
        f = apply_coefficient(self.b, y) + apply_coefficient(self.kappa, magnitude)
        if is_zero(self.a):
            return f
        return f + apply_coefficient(self.a, x)

    def forward(self, t: float, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        return self.evaluate_from_magnitude(x, y, z.abs().sum(-1))


def is_linear_generator(generator: Generator) -> TypeGuard[LinearGenerator]:
    """Whether `generator` is exactly a `LinearGenerator`, without subclass or hooks."""
    return type(generator) is LinearGenerator and is_unmodified_module(generator, LinearGenerator)


def has_closed_form(generator: Generator) -> TypeGuard[LinearGenerator]:
    """Whether Y_N is a weighted sum over the steps, which requires a linear generator whose B is a number."""
    return is_linear_generator(generator) and isinstance(generator.b, float)
