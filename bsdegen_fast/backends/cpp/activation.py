"""Bias, dropout and activation; see csrc/euler_activation.cpp."""

from torch import Tensor

from ...interfaces.euler import compute_drop_threshold
from .binding import c_function, require_shape
from .buffers import empty


def activate(
    pre: Tensor, bias: Tensor, seed: Tensor, dropout: float, activation: str, grad: Tensor | None = None
) -> Tensor:
    row_count, width = pre.shape
    require_shape(bias, (width,))
    output = empty(row_count, width)
    drop_threshold = compute_drop_threshold(dropout)
    dropout_scale = 1 / (1 - dropout)
    kernel = c_function("euler", f"activate_{activation}", "FFFFI ir ii")
    kernel(output, pre, bias, grad, seed, drop_threshold, dropout_scale, row_count, width)
    return output
