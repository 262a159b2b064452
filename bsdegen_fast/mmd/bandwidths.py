"""Resolves the kernel's parameters: bandwidths that are given or taken from the data, or the polynomial's center."""

import torch
from torch import Tensor

from ..backends import Backend
from ..interfaces.mmd import BandwidthRule
from .arrays import convert_to_tensor
from .distances import compute_mean_row, compute_median, compute_rms_multiples, raise_if_out_of_range
from .distributed import Group
from .inputs import PooledRows
from .modes import get_constant_row, is_eager, make_readable, require_all
from .settings import DEFAULT_BANDWIDTH_FACTORS, Kernel, ParsedBandwidths, has_bandwidths

# The gradients contain r²/σ² and 1/(σ² n²), which must neither overflow nor underflow.
_RANGES = {torch.float32: (1e-9, 1e9), torch.float64: (1e-18, 1e18)}
# Formatted at import, since torch.compile(dynamic=True) makes a float a symbol, which cannot be formatted.
_RANGE_MESSAGES = {
    dtype: f"bandwidths must be positive and finite, from {lower:g} to {upper:g} in {dtype}"
    for dtype, (lower, upper) in _RANGES.items()
}
_DATA_RANGE_MESSAGES = {
    dtype: f"{message}, and those from this data's distances are not: rescale the data"
    for dtype, message in _RANGE_MESSAGES.items()
}


def resolve_parameters(
    kernel: Kernel, bandwidths: ParsedBandwidths, pooled: PooledRows, backend: Backend, group: Group | None = None
) -> Tensor:
    """Returns `Pairs.parameters`. Rows of weight 0 have no effect on them."""
    x = pooled.x
    if kernel == "polynomial":
        return compute_mean_row(pooled.y, pooled.y_weights).detach()
    if isinstance(bandwidths, Tensor):
        return validate_bandwidth_tensor(bandwidths, x, x.shape[0])
    rule = get_bandwidth_rule(kernel, bandwidths, x.dtype)
    if rule is not None:
        return _estimate_bandwidths(rule, pooled, backend, group)
    parameters = get_constant_parameters(kernel, bandwidths, x.dtype, x.device, pooled.eager)
    assert parameters is not None
    return parameters


def get_constant_parameters(
    kernel: Kernel, bandwidths: ParsedBandwidths, dtype: torch.dtype, device: torch.device, eager: bool
) -> Tensor | None:
    """Returns `Pairs.parameters`, or None if they depend on a tensor."""
    if isinstance(bandwidths, tuple):
        check_bandwidth_range(bandwidths, dtype)
        return get_constant_row(bandwidths, dtype, device, eager)
    if kernel == "polynomial" or has_bandwidths(kernel):
        return None
    return get_constant_row((1.0,), dtype, device, eager)


def get_bandwidth_rule(kernel: Kernel, bandwidths: ParsedBandwidths, dtype: torch.dtype) -> BandwidthRule | None:
    """Returns the rule for "median", "mean" or the kernel's default, and None if no bandwidth comes from the data."""
    if not has_bandwidths(kernel) or isinstance(bandwidths, (tuple, Tensor)):
        return None
    factors = DEFAULT_BANDWIDTH_FACTORS[str(kernel)] if bandwidths is None else (1.0,)
    lower, upper = _RANGES[dtype]
    limits = (lower / factors[0], upper / factors[-1])
    return BandwidthRule("median" if bandwidths == "median" else "rms", factors, limits)


def check_bandwidth_range(bandwidths: tuple[float, ...], dtype: torch.dtype) -> None:
    if not bandwidths:
        raise ValueError("bandwidths must not be empty")
    lower, upper = _RANGES[dtype]
    for bandwidth in bandwidths:
        if not lower <= bandwidth <= upper:
            raise ValueError(f"{_RANGE_MESSAGES[dtype]}, not {bandwidths}")


def validate_bandwidth_tensor(bandwidths: Tensor, x: Tensor, batch_size: int) -> Tensor:
    """Returns (B or 1, count), in the dtype of x."""
    bandwidths = convert_to_tensor("bandwidths", bandwidths, x)
    shape = tuple(bandwidths.shape)
    if bandwidths.numel() == 0 or len(shape) > 2 or (len(shape) == 2 and shape[0] not in (1, batch_size)):
        raise ValueError(f"bandwidths must have shape (), (count,) or ({batch_size}, count), not {shape}")
    bandwidths = torch.atleast_2d(bandwidths.to(x.dtype))
    lower, upper = _RANGES[x.dtype]
    if is_eager(bandwidths) and _are_in_range(bandwidths.tolist(), lower, upper):
        return make_readable(bandwidths)
    is_outside = (bandwidths < lower) | (bandwidths > upper)  # NaN passes: it is the distance of data that holds NaN
    return make_readable(require_all(~is_outside, bandwidths, _RANGE_MESSAGES[x.dtype]))


def _are_in_range(rows: list[list[float]], lower: float, upper: float) -> bool:
    for row in rows:
        for value in row:
            if not lower <= value <= upper:
                return False
    return True


def _estimate_bandwidths(rule: BandwidthRule, pooled: PooledRows, backend: Backend, group: Group | None) -> Tensor:
    """Returns (B, count). It needs no host sync."""
    if rule.distance == "median":
        lower, upper = rule.limits
        median = compute_median(pooled, backend, group)
        bandwidths = median.where((median >= lower) & (median <= upper), torch.nan)
    else:
        bandwidths = compute_rms_multiples(pooled, rule.factors, rule.limits, backend)
    raise_if_out_of_range(bandwidths, pooled, _DATA_RANGE_MESSAGES[pooled.x.dtype])
    return bandwidths
