"""The distances and kernels that the MMD's primitives compute, as differentiable formulas on one tile of pairs.

The PyTorch backend evaluates them, and the MMD takes its higher derivatives from them on every backend.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .mmd import CLOSE_RATIO, get_accumulator_dtype, is_capturing

PairIndices = tuple[Tensor, ...]  # problems, rows, columns

_FLOAT64_CLOSE_RATIO = 2**-12  # r² may lose 12 of float64's 53 bits
_FLOAT64_EQUAL_RATIO = 2**-46  # an r² below this fraction of ‖a‖² + ‖b‖² keeps at most 7 bits
_MAX_DIFFERENCE_ELEMENTS = 2**22  # of close pairs, in memory at once
_CENTER_SAMPLE_ROWS = 16  # their median is a tile's center


def get_close_ratio(dtype: torch.dtype) -> float:
    return CLOSE_RATIO if dtype == torch.float32 else _FLOAT64_CLOSE_RATIO


def find_close_pairs(is_close: Tensor) -> PairIndices:
    if is_capturing(is_close):  # the host cannot read their count, so all pairs are treated as close
        # torch.unravel_index copies from the host, which a capture forbids.
        ranges = [torch.arange(size, device=is_close.device) for size in is_close.shape]
        return tuple(indices.flatten() for indices in torch.meshgrid(ranges, indexing="ij"))
    return is_close.nonzero(as_tuple=True)


def iterate_differences(pair_indices: PairIndices, a: Tensor, b: Tensor) -> Iterator[tuple[PairIndices, Tensor]]:
    """Yields chunks of `pair_indices`, each with the differences of its rows in the accumulator dtype."""
    chunk_size = max(_MAX_DIFFERENCE_ELEMENTS // a.shape[2], 1)
    chunks = [indices.split(chunk_size) for indices in pair_indices]
    for problems, rows, columns in zip(*chunks, strict=True):
        differences = a[problems, rows].to(get_accumulator_dtype(a)).sub_(b[problems, columns])
        yield (problems, rows, columns), differences


def expand_squared_distances(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Returns ‖a‖² + ‖b‖² − 2a·b, which cancels for close pairs, and ‖a‖² + ‖b‖². Each is (B, n, m)."""
    norms = a.square().sum(2)[:, :, None] + b.square().sum(2)[:, None, :]
    return torch.baddbmm(norms, a, b.mT, alpha=-2), norms


def compute_squared_distances(a: Tensor, b: Tensor, is_traced: bool = False) -> Tensor:
    """Returns r² for rows in the accumulator dtype: from a matmul, and from differences for the close pairs.

    A tracer cannot follow the search for close pairs. If `is_traced`, only the float64 matmul is used, and rows that
    are closer than 1e-7 of their distance from the center count as equal.
    """
    stride = a.shape[1] // _CENTER_SAMPLE_ROWS + 1
    center = a.detach()[:, ::stride].median(1, keepdim=True).values
    approximate, norms = expand_squared_distances(a - center, b - center)
    if is_traced and a.dtype == torch.float64:
        is_equal = approximate < _FLOAT64_EQUAL_RATIO * norms + torch.finfo(a.dtype).tiny
        return approximate.masked_fill(is_equal, 0)

    close_pairs = find_close_pairs(approximate < get_close_ratio(a.dtype) * norms)
    if a.dtype != torch.float64:
        return _recompute_pairs(approximate, close_pairs, a, b)
    # The derivatives of a float64 matmul are accurate enough, so no differences are saved for them.
    squared = _recompute_pairs(approximate.detach(), close_pairs, a.detach(), b.detach())
    return squared + (approximate - approximate.detach())


def _recompute_pairs(approximate: Tensor, pair_indices: PairIndices, a: Tensor, b: Tensor) -> Tensor:
    squared = approximate.clone()
    for indices, differences in iterate_differences(pair_indices, a, b):
        squared[indices] = torch.linalg.vecdot(differences, differences)
    return squared


def _compute_sqrt(u: Tensor) -> Tensor:
    """Returns √u, with the subgradient 0 at u = 0."""
    if not u.requires_grad:
        return u.sqrt()
    is_zero = u == 0
    return u.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def compute_profile(kernel: str, u: Tensor) -> Tensor:
    """Returns φ(u), where u = r²/σ²."""
    match kernel:
        case "multiscale":
            return (1 + u).reciprocal()
        case "rbf":
            return (-0.5 * u).exp()
        case "laplace":
            return (-_compute_sqrt(u)).exp()
        case "imq":
            return (1 + u).rsqrt()
        case _:  # energy
            return -_compute_sqrt(u)


def compute_profile_minus_one(kernel: str, u: Tensor) -> Tensor:
    """Returns φ(u) − 1 for a kernel with a bandwidth, without cancellation near u = 0."""
    match kernel:
        case "multiscale":
            return -u / (1 + u)
        case "rbf":
            return (-0.5 * u).expm1()
        case "laplace":
            return (-u.sqrt()).expm1()
        case _:  # imq
            return (-0.5 * u.log1p()).expm1()


def compute_radial_kernel(kernel: str, squared: Tensor, bandwidths: Tensor) -> Tensor:
    """Returns Σ φ(r²/σ²) over `bandwidths`, (B or 1, count)."""
    inverse_variances = bandwidths.to(squared.dtype) ** -2
    first_scale, *other_scales = inverse_variances[:, :, None, None].unbind(1)
    values = compute_profile(kernel, squared * first_scale)
    for scale in other_scales:
        values = values + compute_profile(kernel, squared * scale)
    return values


class CenteredPolynomial:
    """The polynomial kernel as `Pairs` defines it. With a′ = a − c and b′ = b − c, a·b/d + 1 = s + u + v + t."""

    def __init__(self, a: Tensor, b: Tensor, center: Tensor) -> None:
        d = a.shape[2]
        self.center = center[:, None, :]
        self.a = a - self.center
        self.b = b - self.center
        self.s = self.center @ self.center.mT / d + 1
        self.u = self.a @ self.center.mT / d
        self.v = self.center @ self.b.mT / d
        self.t = self.a @ self.b.mT / d

    def compute_values(self) -> Tensor:
        q = self.s + self.u + self.v
        return self.t * (3 * q * (q + self.t) + self.t**2) + 3 * self.u * self.v * (self.s + q)

    def compute_row_gradient(self, weights: Tensor) -> Tensor:
        """Returns the gradient of Σ weights · values in a."""
        row_terms = self.s + self.u
        pair_terms = self.v + self.t
        center_coefficients = (weights * pair_terms * (2 * row_terms + pair_terms)).sum(2, keepdim=True)
        column_coefficients = weights * (row_terms + pair_terms) ** 2
        return (column_coefficients @ self.b + center_coefficients * self.center) * (3 / self.b.shape[2])


def compute_kernel(kernel: str, a: Tensor, b: Tensor, parameters: Tensor) -> Tensor:
    """Returns the (B, n, m) values of any kernel in `KERNELS`. `parameters` is as in `Pairs`."""
    if kernel == "polynomial":
        return CenteredPolynomial(a, b, parameters).compute_values()
    return compute_radial_kernel(kernel, compute_squared_distances(a, b), parameters)
