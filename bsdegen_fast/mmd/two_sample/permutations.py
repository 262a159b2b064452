"""The random permutations of a two-sample test, and the sums of kernel values that they need.

Each sample is shuffled and split into bins of equal size, and the permutations move whole bins. If all rows come from
one distribution, so do all bins, and the test stays exact (Domingo-Enrich, Dwivedi and Mackey, "Cheap Permutation
Testing"). One pass over the pairs then serves any number of permutations, each at the cost of a matrix of bins.
"""

import hashlib
from collections.abc import Callable
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...backends import Backend
from ...backends.mmd import MMD_GRAM
from ...interfaces.mmd_formulas import compute_profile, compute_profile_minus_one
from .. import tiled
from ..gram import launch_squared_distances
from ..probe import resolve_mmd_backend

# A permuted statistic retains about 1/bins of the samples' true MMD², which is all the power that binning loses.
_MIN_BINS = 128
_MIN_BINS_PER_SAMPLE = 16
_MAX_BINS = 1024
_MAX_LABEL_BYTES = 2**33  # bins × permutations
_PERMUTATIONS_PER_CHUNK = 1024


class Permutations(NamedTuple):
    order: Tensor  # (n + m,): the pooled rows in the bins of x, in those of y, then the unbinned ones of x and of y
    bin_size: int
    x_unbinned_count: int  # the rows of x that are in no bin, and so are never permuted
    labels: Tensor  # (1 + permutations, bins): which bins form x. Row 0 has the observed labels

    @property
    def binned_row_count(self) -> int:
        return self.labels.shape[1] * self.bin_size

    def compute_bins(self) -> Tensor:
        """Returns the bin of each row of `order`. The unbinned rows of x and of y get the next two indices."""
        bin_count = self.labels.shape[1]
        indices = torch.arange(len(self.order), device=self.order.device)
        bins = (indices // self.bin_size).clamp_max(bin_count)
        bins[self.binned_row_count + self.x_unbinned_count :] = bin_count + 1
        return bins


def create_generator(seed: int, x: Tensor, y: Tensor) -> np.random.Generator:
    """Seeds a generator with `seed` and a hash of x (n, d) and y (m, d) that depends on no column's units.

    A fixed shuffle would put the same ranks in the same bins whenever the rows are sorted, and exceed the level.
    """
    digest = hashlib.sha256()
    for pivot in (x[0], x[len(x) // 2]):
        for rows in (x, y):
            sign_sums = (rows - pivot).sign_().sum(0).long()
            digest.update(sign_sums.cpu().numpy().data)
    return np.random.default_rng([seed % 2**64, int.from_bytes(digest.digest()[:8])])


def draw_permutations(n: int, m: int, count: int, generator: np.random.Generator, device: torch.device) -> Permutations:
    bin_size = max(min((n + m) // _MIN_BINS, min(n, m) // _MIN_BINS_PER_SAMPLE), 1)
    max_sample_bins = _MAX_BINS - min(n, m) // bin_size
    x_bin_count = min(n // bin_size, max_sample_bins)
    y_bin_count = min(m // bin_size, max_sample_bins)
    bin_count = x_bin_count + y_bin_count
    max_count = _MAX_LABEL_BYTES // bin_count
    if not hasattr(count, "__index__") or not 1 <= count <= max_count:
        raise ValueError(f"permutations must be an integer from 1 to {max_count}, not {count!r}")

    x_binned, x_unbinned = np.split(generator.permutation(n), [x_bin_count * bin_size])
    y_binned, y_unbinned = np.split(n + generator.permutation(m), [y_bin_count * bin_size])
    order = np.concatenate([x_binned, y_binned, x_unbinned, y_unbinned])

    labels = np.empty((1 + count, bin_count), dtype=bool)
    labels[0] = np.arange(bin_count) < x_bin_count
    for start in range(1, len(labels), _PERMUTATIONS_PER_CHUNK):
        chunk = labels[start : start + _PERMUTATIONS_PER_CHUNK]
        keys = generator.random(chunk.shape)
        thresholds = np.partition(keys, x_bin_count - 1)[:, x_bin_count - 1, None]
        np.less_equal(keys, thresholds, out=chunk)
    return Permutations(
        torch.from_numpy(order).to(device), bin_size, len(x_unbinned), torch.from_numpy(labels).to(device)
    )


def compute_bin_sums(
    compute_tile: Callable[[Tensor, Tensor], Tensor], rows: Tensor, bins: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the kernel values of distinct rows summed by the bins of both, (kernels, S, S), and the diagonal.

    `rows` is (1, N, d), and `bins` increases from 0 to S − 1. `compute_tile` returns (kernels, rows, columns).
    """
    bin_count = int(bins[-1]) + 1
    tile_rows = tiled.CPU_TILE_ROWS if rows.is_cpu else tiled.GPU_TILE_ROWS // 2
    chunks = list(zip(rows.split(tile_rows, dim=1), bins.split(tile_rows), strict=True))
    upper_sums = None
    diagonals = []
    for (a, row_bins), (b, column_bins) in combinations_with_replacement(chunks, 2):
        values = compute_tile(a, b)
        if a is b:
            diagonals.append(values.diagonal(dim1=1, dim2=2).clone())
            values = values.triu(1)
        if upper_sums is None:
            upper_sums = values.new_zeros(len(values), bin_count, bin_count)
        # On a GPU, matmuls with one-hot matrices are deterministic, and index_add is not.
        row_indicators = one_hot(row_bins - row_bins[0]).to(values.dtype)
        column_indicators = one_hot(column_bins - column_bins[0]).to(values.dtype)
        first_row_bin, first_column_bin = torch.stack([row_bins[0], column_bins[0]]).tolist()
        row_range = slice(first_row_bin, first_row_bin + row_indicators.shape[1])
        column_range = slice(first_column_bin, first_column_bin + column_indicators.shape[1])
        upper_sums[:, row_range, column_range] += row_indicators.T @ values @ column_indicators
    assert upper_sums is not None
    return upper_sums + upper_sums.mT, torch.cat(diagonals, dim=1)


def compute_radial_bin_sums(
    kernel: str, bandwidths: Tensor, rows: Tensor, bins: Tensor, backend: Backend, minus_one: bool = False
) -> Tensor:
    """Returns (kernels, S, S), as `compute_bin_sums` does. Each row of `bandwidths`, (kernels, count), is one kernel.

    A bandwidth far wider than the data gives values near 1, whose differences rounding would lose. `minus_one`
    subtracts 1 from each value without cancellation, which changes no MMD.
    """
    kernel_count, bandwidth_count = bandwidths.shape
    if resolve_mmd_backend(backend, rows, "compute_bin_sums") == "cpp":
        constants = rows.new_full((kernel_count,), bandwidth_count if minus_one else 0, dtype=torch.float64)
        upper_sums = MMD_GRAM.get_module("cpp").compute_bin_sums(rows, kernel, bandwidths, constants, bins)
        return upper_sums + upper_sums.mT

    profile = compute_profile_minus_one if minus_one else compute_profile

    def compute_tile(a: Tensor, b: Tensor) -> Tensor:
        squared = launch_squared_distances(a, b, backend)[0]
        values = squared.new_zeros(kernel_count, *squared.shape)
        for kernel_values, kernel_bandwidths in zip(values, bandwidths.tolist(), strict=True):
            for bandwidth in kernel_bandwidths:
                kernel_values += profile(kernel, squared / bandwidth**2)
        return values

    sums, _ = compute_bin_sums(compute_tile, rows, bins)
    return sums
