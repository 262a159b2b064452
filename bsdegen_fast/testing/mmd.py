"""Data on which the usual MMD formula cancels, and the errors of `fused_mmd` against the float64 reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.first_use import compute_relative_error
from ..mmd import fused_mmd
from ..reference.mmd import reference_mmd

# They do not grow with an outlier or a far cluster, so they expose any error in the distances of close pairs.
PAPER_BANDWIDTHS = {"multiscale": (0.2, 0.5, 0.9, 1.3), "rbf": (10**0.5, 15**0.5, 20**0.5, 50**0.5)}

Samples = tuple[Tensor, Tensor]


def _make_near_copies(x: Tensor, y: Tensor) -> Samples:
    return x, x.flip(0)[: len(y)] + 0.005 * y


def _repeat_rows(x: Tensor, y: Tensor) -> Samples:
    return x[torch.arange(len(x)) // 3], torch.cat([x[:5], y[5:]])


def _make_clusters(x: Tensor, y: Tensor) -> Samples:
    x = x.clone()
    y = y.clone()
    x[::2] += 1000
    y[::3] += 1000
    return x, y


def _add_outlier(x: Tensor, y: Tensor) -> Samples:
    return torch.cat([1e4 * x[:1], x[1:]]), y


def _scale_features(x: Tensor, y: Tensor) -> Samples:
    scales = torch.logspace(0, -6, x.shape[1])
    return x * scales, y * scales


# Each transforms two standard normal samples, of which x has at least as many rows as y.
HARD_DATA: dict[str, Callable[[Tensor, Tensor], Samples]] = {
    "one distribution": lambda x, y: (x, y),
    "near copies": _make_near_copies,
    "repeated rows": _repeat_rows,
    "collapsed": lambda x, y: (x[:1] + 1e-4 * x, y),
    "large offset": lambda x, y: (x + 10_000, 1.1 * y + 10_000),
    "far clusters": _make_clusters,
    "outlier": _add_outlier,
    "uneven features": _scale_features,
}


def draw_hard_samples(kind: str, n: int, m: int, d: int, device: torch.device | str) -> Samples:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(n, d, generator=generator)
    y = torch.randn(m, d, generator=generator)
    x, y = HARD_DATA[kind](x, y)
    return x.to(device), y.to(device)


def compute_value_and_gradients(mmd: Callable[..., Tensor], **arguments: Any) -> dict[str, Tensor]:
    """Returns the value, and by name the gradient of its sum in each tensor among `arguments`."""
    leaves = {name: value.detach().requires_grad_() for name, value in arguments.items() if isinstance(value, Tensor)}
    result = mmd(**arguments | leaves)
    gradients = torch.autograd.grad(result.sum(), list(leaves.values()))
    return {"value": result.detach(), **dict(zip(leaves, gradients, strict=True))}


def compute_relative_errors(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    return {name: compute_relative_error(actual[name], expected[name]) for name in expected}


def compute_mmd_errors(backend: str, **arguments: Any) -> dict[str, float]:
    actual = compute_value_and_gradients(fused_mmd, backend=backend, **arguments)
    expected = compute_value_and_gradients(reference_mmd, **arguments)
    return compute_relative_errors(actual, expected)
