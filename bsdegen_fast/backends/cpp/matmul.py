"""Matrix multiplication; see csrc/euler_matmul.cpp."""

from torch import Tensor

from .binding import c_function, require_shape
from .buffers import empty


def matmul(a: Tensor, b: Tensor) -> Tensor:
    *batch_shape, row_count, depth = a.shape
    column_count = b.shape[-1]
    require_shape(b, (*batch_shape, depth, column_count))
    output = empty(*batch_shape, row_count, column_count)

    a_strides = a.stride()
    b_strides = b.stride()
    if batch_shape:
        (batch,) = batch_shape
    else:
        batch = 1
        a_strides = (0, *a_strides)
        b_strides = (0, *b_strides)

    kernel = c_function("euler", "matmul", "F Siii Siii iiii")
    kernel(output, a, *a_strides, b, *b_strides, batch, row_count, depth, column_count)
    return output


def is_tf32_allowed() -> bool:
    return False
