"""The stage of the estimator that reads no tensor's values: it checks the settings, and plans a call from shapes."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ..backends import Backend
from ..interfaces.mmd import KERNELS, FlatShape, MMDPrecision, OutputSpec
from .distributed import Group

Kernel = str | Callable[..., Tensor]  # a name, or a function of r²
Bandwidths = float | Sequence[float] | Tensor | Literal["median", "mean"] | None
ParsedBandwidths = tuple[float, ...] | Tensor | str | None

# The default bandwidths, as multiples of the RMS distance. With narrower ones, gradient descent ejects single rows.
DEFAULT_BANDWIDTH_FACTORS = {
    "multiscale": (0.25, 0.5, 1.0, 2.0),
    "rbf": (0.25, 0.5, 1.0, 2.0),
    "laplace": (1.0,),
    "imq": (1.0,),
}
_KERNEL_NAMES = (*KERNELS, "linear")
_PRECISIONS = get_args(MMDPrecision)
_BANDWIDTH_TYPE_MESSAGE = "bandwidths must be numbers, a tensor, 'median' or 'mean'"


class Settings(NamedTuple):
    """The checked arguments of `fused_mmd`, other than the samples and their weights."""

    kernel: Kernel
    bandwidths: ParsedBandwidths
    unbiased: bool
    batched: bool
    group: Group | None
    precision: MMDPrecision
    backend: Backend
    has_reference: bool  # y is the reference of `MMDLoss`: no rank shards it, and it alone determines the bandwidths
    subsamples_yy: bool  # the yy term is estimated from the first n rows of an unweighted y that needs no gradient
    xx_gradient_weight: float = 1.0  # with `subsamples_yy`, scales the gradient of the xx term, and not its value

    @property
    def y_name(self) -> str:
        return "reference" if self.has_reference else "y"


class Route(Enum):
    """How the kernel's values are reduced to MMD²."""

    PREPARED = auto()  # prepared.py: one autograd node, which also finishes the value
    BLOCK_SUMS = auto()  # block_sums.py: with weights, several ranks, a shared or subsampled y, a tracer or torch.func
    TILED = auto()  # weightings.py: stored tiles, for several weightings and for the linear kernel or a custom one


class Plan(NamedTuple):
    """What follows from the settings, shapes and dtype of a call."""

    settings: Settings
    route: Route
    weighting_count: int | None  # None if the result has no dimension for weightings
    output: OutputSpec
    checks_underflow: bool


def check_settings(
    kernel: Kernel,
    bandwidths: Bandwidths,
    unbiased: bool,
    batched: bool,
    group: Group | None,
    precision: MMDPrecision,
    backend: Backend,
    *,
    has_reference: bool = False,
    subsamples_yy: bool = False,
) -> Settings:
    check_kernel(kernel)
    if precision not in _PRECISIONS:
        raise ValueError(f"precision must be one of {_PRECISIONS}, not {precision!r}")
    parsed = parse_bandwidths(kernel, bandwidths)
    return Settings(kernel, parsed, unbiased, batched, group, precision, backend, has_reference, subsamples_yy)


def check_kernel(kernel: Kernel) -> None:
    if kernel not in _KERNEL_NAMES and not callable(kernel):
        raise ValueError(f"kernel must be one of {_KERNEL_NAMES} or a function of r², not {kernel!r}")


def has_bandwidths(kernel: Kernel) -> bool:
    return isinstance(kernel, str) and kernel in DEFAULT_BANDWIDTH_FACTORS


def parse_bandwidths(kernel: Kernel, bandwidths: Bandwidths) -> ParsedBandwidths:
    """Returns numbers as a tuple of floats, and any other valid value unchanged. The range depends on the dtype."""
    if bandwidths is None:
        return None
    if not has_bandwidths(kernel):
        description = f"the {kernel} kernel" if isinstance(kernel, str) else "a kernel that is a function of r²"
        raise ValueError(f"{description} takes no bandwidths")
    if isinstance(bandwidths, (float, int)):  # before `getattr`, which torch.compile rejects on a symbolic number
        return (float(bandwidths),)
    if isinstance(bandwidths, str):
        if bandwidths not in ("median", "mean"):
            raise ValueError(f"{_BANDWIDTH_TYPE_MESSAGE}, not {bandwidths!r}")
        return bandwidths
    if isinstance(bandwidths, Tensor):
        return bandwidths
    return _parse_numbers(bandwidths)


def _parse_numbers(bandwidths: Any) -> tuple[float, ...]:
    is_sequence = isinstance(bandwidths, (list, tuple, range)) or getattr(bandwidths, "ndim", 0) == 1
    numbers = []
    for value in bandwidths if is_sequence else [bandwidths]:
        if type(value) is not float and isinstance(value, Tensor) and value.requires_grad:
            raise TypeError("bandwidths that require a gradient must be one tensor: combine them with torch.stack")
        try:
            numbers.append(float(value))
        except (TypeError, ValueError):
            raise TypeError(f"{_BANDWIDTH_TYPE_MESSAGE}, not {bandwidths!r}") from None
    return tuple(numbers)


def needs_underflow_check(kernel: Kernel, bandwidths: ParsedBandwidths) -> bool:
    """Whether the kernel may be steep at r = 0, and no bandwidth from the data has checked the range of r²."""
    if kernel == "laplace":
        return bandwidths is not None and not isinstance(bandwidths, str)
    return kernel == "energy" or not isinstance(kernel, str)


def create_plan(
    settings: Settings,
    x_shape: FlatShape,
    y_shape: FlatShape,
    x_weights_shape: torch.Size | None,
    y_weights_shape: torch.Size | None,
    dtype: torch.dtype,
    is_intercepted: bool,
) -> Plan:
    """`is_intercepted` is the result of `needs_operator` in modes.py."""
    kernel = settings.kernel
    is_named = isinstance(kernel, str)
    weighting_count = _count_weightings((x_weights_shape, y_weights_shape), settings.batched)
    has_variable_weights = x_weights_shape is not None or (y_weights_shape is not None and not settings.has_reference)
    has_separate_yy = settings.subsamples_yy or x_shape[0] != y_shape[0]
    if weighting_count is not None or not is_named or kernel == "linear":
        route = Route.TILED
    elif has_variable_weights or has_separate_yy or settings.group is not None or is_intercepted:
        route = Route.BLOCK_SUMS
    else:
        route = Route.PREPARED

    output_shape: tuple[int, ...] = (x_shape[0],) if settings.batched else ()
    if weighting_count is not None:
        output_shape = (*output_shape, weighting_count)
    # V can be negative for a custom kernel, which need not be positive definite, and with a subsampled yy term.
    is_nonnegative = is_named and not settings.unbiased and not settings.subsamples_yy
    # Only the latent loss subsamples yy. Its rows have unit RMS, and its small values would trigger every check.
    checks_underflow = not settings.subsamples_yy and needs_underflow_check(kernel, settings.bandwidths)
    return Plan(settings, route, weighting_count, OutputSpec(output_shape, dtype, is_nonnegative), checks_underflow)


def has_weighting_dim(weights_shape: torch.Size, batched: bool) -> bool:
    return len(weights_shape) > (2 if batched else 1)


def _count_weightings(weight_shapes: Sequence[torch.Size | None], batched: bool) -> int | None:
    for shape in weight_shapes:
        if shape is not None and has_weighting_dim(shape, batched):
            return shape[-2]
    return None
