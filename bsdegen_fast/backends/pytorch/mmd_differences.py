"""A tile's distances from float32 differences. That needs no search for close pairs, and so no host sync."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...interfaces.mmd import Pairs, is_capturing
from .matmul import is_tf32_allowed, matmul

_MAX_CHUNK_ELEMENTS = 2**26  # differences in memory at once: 256 MiB
# Above both limits, matmuls are expected to save more time than the host sync for each tile's close pairs costs.
_MAX_DIFFERENCES = 2**30
_MAX_FEATURES = 16


def should_use_differences(pairs: Pairs) -> bool:
    """Whether `DifferenceDistances` should compute the distances of `pairs`."""
    if not pairs.x.is_cuda or pairs.x.dtype != torch.float32:
        return False
    batch_size, n, d = pairs.x.shape
    difference_count = batch_size * (n + pairs.y.shape[1]) ** 2 * d
    return d <= _MAX_FEATURES or difference_count <= _MAX_DIFFERENCES or is_capturing(pairs.x)


class DifferenceDistances:
    """r² between the rows of a, (B, rows, d), and of b, in float64 and with 1 on the diagonal at `diagonal_offset`."""

    def __init__(self, a: Tensor, b: Tensor, diagonal_offset: int) -> None:
        self._a = a
        self._b = b
        chunks = [torch.linalg.vector_norm(differences, dim=3) for _, differences in self._iterate_differences()]
        # An overflow becomes NaN, since a kernel would turn infinity into a plausible 0.
        distances = torch.cat(chunks, dim=1).nan_to_num_(nan=torch.nan, posinf=torch.nan)
        self.squared = distances.double().square_()
        self.squared.diagonal(diagonal_offset, 1, 2).fill_(1)

    def _iterate_differences(self) -> Iterator[tuple[slice, Tensor]]:
        chunk_rows = max(_MAX_CHUNK_ELEMENTS // self._b.numel(), 1)
        for start in range(0, self._a.shape[1], chunk_rows):
            rows = slice(start, start + chunk_rows)
            yield rows, self._a[:, rows, None] - self._b[:, None]

    def compute_row_gradient(self, derivatives: Tensor) -> Tensor:
        """Returns Σⱼ derivativesᵢⱼ (aᵢ − bⱼ)."""
        derivatives = derivatives.float()[:, :, None]
        chunks = []
        for rows, differences in self._iterate_differences():
            if is_tf32_allowed():  # a matmul would round its operands
                chunks.append(differences.mul_(derivatives[:, rows].mT).sum(2))
            else:
                chunks.append(matmul(derivatives[:, rows], differences)[:, :, 0])
        return torch.cat(chunks, dim=1)
