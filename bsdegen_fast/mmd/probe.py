"""Selects a backend's primitives. On a GPU, Triton must first match PyTorch on a small problem, the probe."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..backends import Backend, resolve_backend
from ..backends.first_use import draw_seeded_normal
from ..backends.mmd import MMD, list_entry_points
from ..interfaces.mmd import (
    NO_GRADIENTS,
    MMDPrecision,
    MMDPrimitives,
    OutputSpec,
    Pairs,
    RequiredGradients,
    finish_estimate,
)

Primitive = Literal[
    "compute_pair_sums", "compute_kernel_matrix", "compute_distance_histogram", "compute_rms_bandwidths"
]

_TOLERANCES = {"full": 1e-4, "half": 1e-2}  # the documented error bounds
# Rows with more features run the same compiled kernels as those with this many, plus d modulo the alignment.
_MAX_PROBED_FEATURES = 160
_FEATURE_ALIGNMENT = 16
# Triton pads the samples to 256 rows, so "auto" gives very few rows of very many features to PyTorch.
_MIN_TRITON_ROWS = 16
_MAX_PADDED_FEATURES = 2**16


class MMDProbe(NamedTuple):
    """Everything that the Triton kernels are specialized on."""

    primitive: Primitive
    kernel: str
    features: int
    weighted: bool
    needs: RequiredGradients
    bandwidth_count: int = 2
    precision: MMDPrecision = "full"

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.precision]

    def run(self, primitives: MMDPrimitives, device: torch.device) -> list[Tensor]:
        pairs = self._create_pairs(device)
        match self.primitive:
            case "compute_distance_histogram":
                return _probe_histogram(primitives, pairs)
            case "compute_rms_bandwidths":
                return _probe_rms_bandwidths(primitives, pairs)
            case "compute_kernel_matrix":
                return [primitives.compute_kernel_matrix(pairs)]
            case _:
                return _probe_pair_sums(primitives, pairs, self.needs)

    def _create_pairs(self, device: torch.device) -> Pairs:
        x, y = draw_seeded_normal(device, (2, 270, self.features), (2, 70, self.features))
        y[:, :9] = x[:, 60:69] + 0.01 * y[:, :9]  # close pairs
        x[1, ::2] += 10  # clusters
        x_weights = x[..., 0].abs() if self.weighted else None
        y_weights = y[..., 0].abs() if self.weighted else None
        if self.kernel == "polynomial":
            parameters = x.mean(1)
        else:
            factors = torch.linspace(0.5, 1, self.bandwidth_count, dtype=x.dtype, device=device)
            parameters = factors[None] * self.features**0.5
        return Pairs(x, y, x_weights, y_weights, parameters, self.kernel, precision=self.precision)


def _probe_histogram(primitives: MMDPrimitives, pairs: Pairs) -> list[Tensor]:
    pairs = Pairs(pairs.x, pairs.y, None, None, pairs.x.new_ones(1, 1), pairs.kernel)
    prefix = pairs.x.new_zeros(len(pairs.x), dtype=torch.int64)
    counts = primitives.compute_distance_histogram(pairs, prefix, 24, 8)  # the top byte of float32
    return [counts.cumsum(1)]  # rounding may move a pair to the next bin


def _probe_rms_bandwidths(primitives: MMDPrimitives, pairs: Pairs) -> list[Tensor]:
    """Triton makes one launch for `pairs`, and two for four times as many rows."""
    larger_pairs = Pairs(
        pairs.x.repeat(1, 4, 1),
        pairs.y.repeat(1, 4, 1),
        None if pairs.x_weights is None else pairs.x_weights.repeat(1, 4),
        None if pairs.y_weights is None else pairs.y_weights.repeat(1, 4),
        pairs.parameters.repeat(1, 4),
        pairs.kernel,
    )
    limits = (1e-9, 1e9)
    return [primitives.compute_rms_bandwidths(pairs, limits), primitives.compute_rms_bandwidths(larger_pairs, limits)]


def _probe_pair_sums(primitives: MMDPrimitives, pairs: Pairs, needs: RequiredGradients) -> list[Tensor]:
    factors = pairs.x.new_tensor([[1, 2, 3]], dtype=torch.float64)
    sums = primitives.compute_pair_sums(pairs, factors, needs)
    if sums.estimate is None:
        output = OutputSpec((len(pairs.x),), pairs.x.dtype, is_nonnegative=pairs.diagonal)
        sums = sums._replace(estimate=finish_estimate(torch.linalg.vecdot(sums.blocks, factors), output))
    return [tensor for tensor in sums if tensor is not None]


def resolve_mmd_backend(backend: Backend, like: Tensor, *primitives: str) -> Backend:
    """As `resolve_backend`, except that the MMD's C++ kernels also support float64. `primitives` must build."""
    supports_float64 = like.is_cpu and backend != "triton"
    dtype = torch.float32 if supports_float64 else like.dtype
    return resolve_backend(backend, like.device, dtype, "mmd", list_entry_points(like.dtype, *primitives))


def is_cpp_selected(backend: Backend, device: torch.device, dtype: torch.dtype, primitive: str) -> bool:
    if device.type != "cpu" or backend == "triton":
        return False
    return resolve_backend(backend, device, library="mmd", entry_points=list_entry_points(dtype, primitive)) == "cpp"


def select_primitives(
    primitive: Primitive, pairs: Pairs, backend: Backend, needs: RequiredGradients = NO_GRADIENTS
) -> MMDPrimitives:
    x = pairs.x
    if x.is_cpu and backend != "triton":
        return MMD.get_module(resolve_mmd_backend(backend, x, primitive))
    _, n, d = x.shape
    if backend == "auto" and x.is_cuda and n + pairs.y.shape[1] < _MIN_TRITON_ROWS and d > _MAX_PADDED_FEATURES:
        backend = "torch"
    features = min(d, _MAX_PROBED_FEATURES + d % _FEATURE_ALIGNMENT)
    bandwidth_count = 1 if pairs.kernel == "polynomial" else pairs.parameters.shape[1]
    is_weighted = pairs.x_weights is not None
    probe = MMDProbe(primitive, pairs.kernel, features, is_weighted, needs, bandwidth_count, pairs.precision)
    return MMD.primitives(backend, x, probe)
