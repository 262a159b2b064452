"""Z ΔW and |Z| from a stored Z; see csrc/euler_step.cpp."""

from torch import Tensor

from .binding import c_function
from .buffers import empty


def forward(z: Tensor, dw: Tensor) -> tuple[Tensor, Tensor]:
    row_count, d_y, d_w = z.shape
    noise = empty(row_count, d_y)
    magnitude = empty(row_count, d_y)
    kernel = c_function("euler", "step_forward", "FFFF iii")
    kernel(noise, magnitude, z, dw, row_count, d_y, d_w)
    return noise, magnitude


def backward(z: Tensor, dw: Tensor, grad_noise: Tensor, grad_magnitude: Tensor) -> Tensor:
    row_count, d_y, d_w = z.shape
    grad_z = empty(row_count, d_y, d_w)
    kernel = c_function("euler", "step_backward", "FFFFF iii")
    kernel(grad_z, z, dw, grad_noise, grad_magnitude, row_count, d_y, d_w)
    return grad_z
