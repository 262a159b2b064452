"""The elementwise linear recurrence."""

from itertools import pairwise

import torch
from torch import Tensor


def forward(start: Tensor, shocks: Tensor, decay: Tensor) -> Tensor:
    path = torch.cat([start[:, None], shocks], dim=1)
    for (x, x_next), step_decay in zip(pairwise(path.unbind(1)), decay, strict=True):
        x_next.addcmul_(x, step_decay)
    return path
