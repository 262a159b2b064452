"""One Euler step of X and Y, for diagonal coefficients."""

from torch import Tensor
from torch.nn.functional import pad

from ...interfaces.euler import Diagonals, StepGradients, StepOperands
from . import step


def _resize_rows(rows: Tensor, width: int) -> Tensor:
    """Multiplies each row by the rectangular identity, which truncates it or pads it with zeros."""
    return pad(rows, (0, width - rows.shape[1]))


def forward(operands: StepOperands, diagonals: Diagonals, h: float) -> tuple[Tensor, Tensor]:
    x, y, z, dw = operands
    noise, magnitude = step.forward(z, dw)
    f = diagonals.b * y + diagonals.kappa * magnitude
    if diagonals.a is not None:
        f = f + diagonals.a * x
    shock = diagonals.volatility * _resize_rows(dw, x.shape[1])
    x_next = x - h * diagonals.reversion * x + shock
    y_next = y + noise - h * f
    return x_next, y_next


def backward(
    z: Tensor, dw: Tensor, diagonals: Diagonals, h: float, grad_x: Tensor, grad_y: Tensor, needs_dw: bool
) -> StepGradients:
    grad_previous_x = grad_x - h * diagonals.reversion * grad_x
    if diagonals.a is not None:
        grad_previous_x = grad_previous_x - h * diagonals.a * grad_y
    grad_previous_y = grad_y - h * diagonals.b * grad_y

    grad_magnitude = -h * diagonals.kappa * grad_y
    grad_z = step.backward(z, dw, grad_y, grad_magnitude)

    grad_dw = None
    if needs_dw:
        grad_through_y = (grad_y[:, :, None] * z).sum(1)
        grad_through_x = _resize_rows(diagonals.volatility * grad_x, dw.shape[1])
        grad_dw = grad_through_y + grad_through_x
    return StepGradients(grad_previous_x, grad_previous_y, grad_z, grad_dw)
