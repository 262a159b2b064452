"""The rows in the units of Y on which the BSDE trains."""

import torch
from torch import Tensor

from .module import TabularTransform

_MAX_REPEATED_ROWS = 1 << 17
_MAX_REPEATED_VALUES = 1 << 22
_CHUNK_ROWS = 1 << 15
_MAX_BLURRED_ROWS = 2048  # a model can memorise so few
_BLUR_DISTANCE = 1.5  # as a multiple of the median distance between nearest neighbours
_COVARIANCE_ROWS = 8192


def encode_training_rows(
    transform: TabularTransform, values: Tensor, labels: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Returns Y in float32, and its labels. A small table is repeated, each time with its ties spread anew."""
    row_count, width = values.shape
    copies = max(min(_MAX_REPEATED_ROWS, _MAX_REPEATED_VALUES // width) // row_count, 1)
    repeated = values.repeat(copies, 1) if copies > 1 else values
    y = torch.empty(repeated.shape, dtype=torch.float32)
    for y_chunk, chunk in zip(y.split(_CHUNK_ROWS), repeated.split(_CHUNK_ROWS), strict=True):
        y_chunk.copy_(transform.encode(chunk))
    labels = None if labels is None else labels.repeat(copies)
    numbers = [model.index for model in transform.state.models if not (model.is_discrete or model.is_determined)]
    if 1 < row_count <= _MAX_BLURRED_ROWS and numbers:
        points = y[:row_count, numbers]
        gaps = torch.cdist(points, points).fill_diagonal_(torch.inf).amin(1)
        noise_level = min(_BLUR_DISTANCE * float(gaps.median()) / len(numbers) ** 0.5, 1)
        classes = [slice(None)] if labels is None else [labels == label for label in labels.unique()]
        for members in classes:
            y[members] = _blur_rows(y[members], noise_level)
    return y, labels


def _blur_rows(rows: Tensor, noise_level: float) -> Tensor:
    """Mixes in Gaussian noise, and keeps the mean and the covariance."""
    mean = rows.mean(0)
    centred = rows - mean
    root = torch.linalg.qr(centred[:_COVARIANCE_ROWS], mode="r").R / min(len(rows), _COVARIANCE_ROWS) ** 0.5
    return mean + (1 - noise_level**2) ** 0.5 * centred + noise_level * torch.randn(len(rows), len(root)) @ root
