"""Resizes and pools images by matmuls. Unlike torch's functions, these have deterministic gradients on a GPU."""

import torch
from torch import Tensor, nn


def _build_interpolation_matrix(length: int, new_length: int, like: Tensor) -> Tensor:
    """Returns (length, new_length)."""
    identity = torch.eye(length, dtype=like.dtype, device=like.device)
    return nn.functional.interpolate(identity[None], new_length, mode="linear")[0]


def resize_images(images: Tensor, height: int, width: int) -> Tensor:
    """Bilinear interpolation of (batch, C, H, W), with no antialiasing."""
    if images.shape[2:] == (height, width):
        return images
    vertical = _build_interpolation_matrix(images.shape[2], height, images)
    horizontal = _build_interpolation_matrix(images.shape[3], width, images)
    return vertical.T @ (images @ horizontal)


def pool_to_grid(images: Tensor, side: int) -> Tensor:
    """Adaptive average pooling of (batch, C, H, W). Returns (batch, side², C)."""
    matrices = []
    for length in images.shape[2:]:
        identity = torch.eye(length, dtype=images.dtype, device=images.device)
        matrices.append(nn.functional.adaptive_avg_pool1d(identity, side))
    pooling = torch.kron(*matrices)
    if images.stride(1) == 1 and images.shape[1] > 1:  # each order avoids a copy in its memory format
        return pooling.T @ images.flatten(2).mT
    return (images.flatten(2) @ pooling).mT
