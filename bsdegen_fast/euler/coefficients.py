"""The coefficients of linear equations: numbers, diagonals or matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

Coefficient = float | Tensor  # a number or a vector represents a diagonal matrix
CoefficientLike = Coefficient | Sequence[float] | Sequence[Sequence[float]]

_MAX_FLOAT32 = torch.finfo(torch.float32).max
_ZERO_EIGENVALUE_TOLERANCE = 1e-7  # relative to the largest eigenvalue; about float32's rounding error
_SQUARING_COUNT = 50  # sums 2⁵⁰ terms of the covariance's series


def is_matrix(coefficient: Coefficient) -> bool:
    return isinstance(coefficient, Tensor) and coefficient.ndim == 2


def is_zero(coefficient: Coefficient) -> bool:
    """Whether `coefficient` is the number 0. A tensor's values are not read, which avoids a device sync."""
    return isinstance(coefficient, float) and coefficient == 0


def apply_coefficient(coefficient: Coefficient, vectors: Tensor) -> Tensor:
    """Multiplies each vector along the last dimension of `vectors` by `coefficient`, as a matrix."""
    if isinstance(coefficient, Tensor):
        coefficient = coefficient.to(vectors)
        if coefficient.ndim == 2:
            return vectors @ coefficient.T
    return vectors * coefficient


def register_coefficient(module: nn.Module, name: str, value: CoefficientLike, max_ndim: int = 2) -> None:
    """Stores a number as a float, so that route selection needs no device sync. A tensor follows `module.to`."""
    if isinstance(value, float | int) and abs(value) <= _MAX_FLOAT32:
        setattr(module, name, float(value))
        return
    tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.get_default_dtype())
    if tensor.ndim > max_ndim or not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite and have at most {max_ndim} dimensions")
    if isinstance(value, nn.Parameter):
        module.register_parameter(name, value)
    elif tensor.ndim == 0 and not tensor.requires_grad:
        setattr(module, name, float(value))  # type: ignore[arg-type]
    else:
        module.register_buffer(name, tensor, persistent=False)


def format_scalar_coefficients(module: nn.Module) -> str:
    return ", ".join(f"{name}={value}" for name, value in vars(module).items() if isinstance(value, float))


def check_coefficient_shape(name: str, coefficient: Coefficient, row_count: int, column_count: int) -> None:
    """Checks that `coefficient` represents a matrix of this size. A number or a vector must represent a square one."""
    shape = tuple(coefficient.shape) if isinstance(coefficient, Tensor) else ()
    is_square = row_count == column_count
    if shape == (row_count, column_count) or (is_square and shape in ((), (row_count,))):
        return
    diagonal_forms = f"a number, a vector of {row_count} or " if is_square else ""
    raise ValueError(f"{name} must be {diagonal_forms}a {row_count} × {column_count} matrix, but has shape {shape}")


def _expand_to_matrix(coefficient: Tensor, size: int) -> Tensor:
    if coefficient.ndim == 2:
        return coefficient
    return coefficient * torch.eye(size, dtype=coefficient.dtype)


def _solve_lyapunov(reversion: Tensor, volatility: Tensor, shift: Tensor) -> Tensor:
    """Returns the C that solves ΛC + CΛᵀ = ΣΣᵀ, for any positive `shift`.

    A Cayley transform turns the equation into C = D C Dᵀ + Q, whose series is summed by repeated squaring.
    """
    shifted_identity = shift * torch.eye(len(reversion), dtype=reversion.dtype)
    inverse = torch.linalg.inv(shifted_identity + reversion)
    decay = inverse @ (shifted_identity - reversion)
    covariance = 2 * shift * inverse @ volatility @ volatility.T @ inverse.T
    for _ in range(_SQUARING_COUNT):
        covariance = covariance + decay @ covariance @ decay.T
        decay = decay @ decay
    return covariance


def compute_stationary_root(reversion: Coefficient, volatility: Coefficient) -> Coefficient:
    """Returns the square root of the stationary covariance of dX = −ΛX dt + Σ dW, or 1 if there is none."""
    reversion = torch.as_tensor(reversion, dtype=torch.float64, device="cpu").detach()
    volatility = torch.as_tensor(volatility, dtype=torch.float64, device="cpu").detach()
    d_x = max(len(tensor) if tensor.ndim else 1 for tensor in (reversion, volatility))
    d_w = volatility.shape[1] if volatility.ndim == 2 else d_x
    check_coefficient_shape("reversion", reversion, d_x, d_x)
    check_coefficient_shape("volatility", volatility, d_x, d_w)

    if reversion.ndim < 2 and volatility.ndim < 2:
        is_stationary = (reversion > 0).all()
        return volatility.abs() / (2 * reversion).sqrt() if is_stationary else 1.0

    reversion = _expand_to_matrix(reversion, d_x)
    volatility = _expand_to_matrix(volatility, d_x)
    eigenvalues = torch.linalg.eigvals(reversion)
    if eigenvalues.real.min() <= _ZERO_EIGENVALUE_TOLERANCE * eigenvalues.abs().max():
        return 1.0
    covariance = _solve_lyapunov(reversion, volatility, shift=eigenvalues.abs().mean())
    variances, eigenvectors = torch.linalg.eigh(covariance)
    return eigenvectors * variances.clamp(min=0).sqrt() @ eigenvectors.T
