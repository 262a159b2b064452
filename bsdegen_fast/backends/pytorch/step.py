"""Z ΔW and |Z| from a stored Z."""

import torch
from torch import Tensor

from .matmul import matmul


def forward(z: Tensor, dw: Tensor) -> tuple[Tensor, Tensor]:
    noise = matmul(z, dw[:, :, None])[:, :, 0]
    magnitude = torch.linalg.vector_norm(z, 1, dim=2)
    return noise, magnitude


def backward(z: Tensor, dw: Tensor, grad_noise: Tensor, grad_magnitude: Tensor) -> Tensor:
    grad_z = z.sign().mul_(grad_magnitude[:, :, None])
    return grad_z.addcmul_(grad_noise[:, :, None], dw[:, None])
