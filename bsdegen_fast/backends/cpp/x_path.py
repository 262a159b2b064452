"""The elementwise linear recurrence; see csrc/euler_x_path.cpp."""

from torch import Tensor

from .binding import c_function
from .buffers import empty


def forward(start: Tensor, shocks: Tensor, decay: Tensor) -> Tensor:
    batch, steps, width = shocks.shape
    path = empty(batch, steps + 1, width)
    kernel = c_function("euler", "x_path", "FFFF iii")
    kernel(path, start, shocks, decay, batch, steps, width)
    return path
