"""Distances between two sets of features, each (count, d)."""

import torch
from torch import Tensor

from ..backends import Backend
from ..mmd import fused_mmd


def compute_frechet_distance(x: Tensor, y: Tensor) -> float:
    """‖μx − μy‖² + tr(Cx + Cy − 2 (Cx Cy)^½), in float64. On Inception's features this is FID."""
    x_mean, x_factor = _fit_gaussian(x)
    y_mean, y_factor = _fit_gaussian(y)
    mean_term = (x_mean - y_mean).square().sum()
    x_trace = x_factor.square().sum()
    y_trace = y_factor.square().sum()
    # The singular values of Rx Ryᵀ are the square roots of the eigenvalues of Cx Cy, even if that is singular.
    cross_trace = torch.linalg.svdvals(x_factor @ y_factor.T).sum()
    distance = mean_term + x_trace + y_trace - 2 * cross_trace
    return max(float(distance), 0.0)


def _fit_gaussian(features: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean μ, and a factor R of the covariance: RᵀR = C."""
    features = features.cpu().double()
    mean = features.mean(0)
    factor = torch.linalg.qr(features - mean, mode="r").R
    return mean, factor / (len(features) - 1) ** 0.5


def compute_kernel_distance(x: Tensor, y: Tensor, backend: Backend = "auto") -> float:
    """The unbiased MMD² with the kernel (x·y/d + 1)³, over all pairs. On Inception's features this is KID."""
    return float(fused_mmd(x, y, "polynomial", unbiased=True, backend=backend))
