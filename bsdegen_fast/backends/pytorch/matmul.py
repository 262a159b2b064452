"""Matrix multiplication."""

import torch
from torch import Tensor


def matmul(a: Tensor, b: Tensor) -> Tensor:
    output = a.new_empty(*a.shape[:-1], b.shape[-1])
    return torch.matmul(a, b, out=output)  # autocast does not apply to a call with `out`


def is_tf32_allowed() -> bool:
    """Whether the user's settings let cuBLAS round float32 operands to TF32's 10 mantissa bits."""
    return torch.backends.cuda.matmul.fp32_precision not in ("none", "ieee")
