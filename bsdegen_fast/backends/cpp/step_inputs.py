"""The path of X and the network's inputs, in time-major order; see csrc/euler_step_inputs.cpp."""

from torch import Tensor

from .binding import c_function
from .buffers import empty


def forward(x0: Tensor, dw: Tensor, times: Tensor, decay: Tensor, volatility: float) -> tuple[Tensor, Tensor]:
    batch, steps, d_w = dw.shape
    d_x = x0.shape[1]
    path = empty(steps + 1, batch, d_x)
    inputs = empty(steps, batch, d_x + 1)
    kernel = c_function("euler", "step_inputs", "FF FFFF r iiii")
    kernel(path, inputs, x0, dw, times, decay, volatility, batch, steps, d_x, d_w)
    return path, inputs
