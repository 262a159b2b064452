"""MMD² written literally, in float64 with explicit differences. It stores n·m·d numbers."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Kernel = str | Callable[[Tensor], Tensor]


def compute_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, None, :] - b[None, :, :]).square().sum(2)


def compute_kernel_matrix(a: Tensor, b: Tensor, kernel: Kernel, bandwidths: Tensor) -> Tensor:
    if kernel == "linear":
        return a @ b.T
    if kernel == "polynomial":
        return (a @ b.T / a.shape[1] + 1) ** 3

    # The masks give the subgradient 0 at r = 0.
    r2 = compute_squared_distances(a, b)
    if not isinstance(kernel, str):
        return kernel(r2.masked_fill(r2 == 0, 0))
    r = torch.where(r2 == 0, 0, torch.where(r2 == 0, 1, r2).sqrt())
    sigma = bandwidths[:, None, None]
    match kernel:
        case "multiscale":
            return (sigma**2 / (sigma**2 + r2)).sum(0)
        case "rbf":
            return torch.exp(-r2 / (2 * sigma**2)).sum(0)
        case "laplace":
            return torch.exp(-r / sigma).sum(0)
        case "imq":
            return ((1 + r2 / sigma**2) ** -0.5).sum(0)
        case "energy":
            return -r
    raise ValueError(f"unknown kernel {kernel!r}")


def compute_heuristic_bandwidth(pooled: Tensor, heuristic: str) -> Tensor:
    """Returns the "median" or the root "mean" square of the distances, or 1 if all rows coincide."""
    rows, columns = torch.triu_indices(len(pooled), len(pooled), 1, device=pooled.device)
    r2 = compute_squared_distances(pooled, pooled).detach()[rows, columns]
    typical_r2 = r2[r2 != 0].median() if heuristic == "median" else r2.mean()
    return typical_r2.sqrt().where(r2.any(), 1)


def reference_mmd(
    x: Tensor,
    y: Tensor,
    kernel: Kernel = "multiscale",
    *,
    bandwidths: float | Sequence[float] | Tensor | str | None = None,
    unbiased: bool = False,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
) -> Tensor:
    """What `fused_mmd` computes for one problem."""
    x = x.double().reshape(len(x), -1)
    y = y.double().reshape(len(y), -1)
    x_weights = x.new_ones(len(x)) if x_weights is None else x_weights.double()
    y_weights = y.new_ones(len(y)) if y_weights is None else y_weights.double()

    pooled = torch.cat([x[x_weights > 0], y[y_weights > 0]])
    if bandwidths is None:
        factors = [0.25, 0.5, 1, 2] if kernel in ("multiscale", "rbf") else [1]
        bandwidths = x.new_tensor(factors) * compute_heuristic_bandwidth(pooled, "mean")
    if isinstance(bandwidths, str):
        bandwidths = compute_heuristic_bandwidth(pooled, bandwidths)
    sigma = torch.as_tensor(bandwidths, dtype=torch.float64, device=x.device).reshape(-1)

    def compute_mean(a: Tensor, b: Tensor, weights: Tensor, skip_diagonal: bool) -> Tensor:
        if skip_diagonal:
            weights = weights - weights.diag().diag()
        return (weights * compute_kernel_matrix(a, b, kernel, sigma)).sum() / weights.sum()

    xx = compute_mean(x, x, x_weights.outer(x_weights), skip_diagonal=unbiased)
    yy = compute_mean(y, y, y_weights.outer(y_weights), skip_diagonal=unbiased)
    xy = compute_mean(x, y, x_weights.outer(y_weights), skip_diagonal=False)
    return xx + yy - 2 * xy
