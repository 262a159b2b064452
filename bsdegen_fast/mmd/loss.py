"""The estimator of MMD², which `fused_mmd`, `MMDLoss` and the training losses all call.

`estimate_mmd` runs its stages in this order. The first reads no tensor's values.

1. Convert the samples (inputs.py), and plan the call from the settings, shapes and dtype (settings.py). It is cached.
2. Validate the samples and their weights, and gather them from all ranks (inputs.py).
3. Resolve the bandwidths (bandwidths.py).
4. Reduce the kernel's values on the plan's `Route` (prepared.py, block_sums.py or weightings.py).
5. Finish the value, which is the last step of each route, and check it for underflow.

The prepared route has no ranks, and only a reference has weights, which `MMDLoss` validates once. So its plan includes
stage 2, and stages 3 to 5 are one autograd node.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import Backend
from ..interfaces.mmd import (
    ALL_BLOCKS,
    ONLY_XX,
    ONLY_YY,
    WITHOUT_YY,
    Blocks,
    FixedY,
    FlatShape,
    MMDPrecision,
    Pairs,
    finish_estimate,
    is_capturing,
)
from .arrays import Array
from .bandwidths import resolve_parameters
from .block_sums import sum_blocks
from .distances import can_skip_underflow_check, check_underflow
from .distributed import Group, exchange_shard_sizes
from .inputs import (
    FlatSample,
    InputSample,
    PooledRows,
    Sample,
    convert_inputs,
    flatten_input,
    pool_samples,
    validate_sample,
)
from .modes import needs_operator
from .prepared import PreparedCall, prepare_call, run_prepared_call
from .settings import Bandwidths, Kernel, Plan, Route, Settings, check_settings, create_plan
from .weightings import reduce_weightings, sign_weightings_in_cpp

_MAX_CACHED_PLANS = 1024  # each takes about 2 kB
_PLACEHOLDER_BANDWIDTHS = torch.empty(0, device="meta")  # replaces a tensor of bandwidths in a cached plan


class ReferenceTerm(NamedTuple):
    """The results of the estimator's stages that depend on a reference y alone, which `MMDLoss` caches."""

    weighted_sample: Sample | None  # None if y has no weights, so that validation leaves it unchanged
    parameters: Tensor
    value: Tensor  # the yy term, (B or 1,)


def fused_mmd(
    x: Array,
    y: Array,
    kernel: Kernel = "multiscale",
    *,
    bandwidths: Bandwidths = None,
    unbiased: bool = False,
    x_weights: Array | None = None,
    y_weights: Array | None = None,
    batched: bool = False,
    group: Group | None = None,
    precision: MMDPrecision = "full",
    backend: Backend = "auto",
) -> Tensor:
    """The squared maximum mean discrepancy between two samples, in memory linear in their rows.

    Args:
        x: (n, *features): a tensor, a NumPy array or a data frame.
        y: (m, *features).
        kernel: "multiscale", "rbf", "laplace", "imq", "energy", "polynomial", "linear", or an elementwise function of
            a tensor of squared distances. With a function, x and y may be tuples of layers; it then gets each one's r².
        bandwidths: the length scales that the kernel is summed over: a number, a sequence, a tensor (which may require
            a gradient), "median" or "mean". None selects multiples of the RMS distance among the rows of x and y.
        unbiased: exclude the pairs of a row with itself. The result may then be negative.
        x_weights: (n,), non-negative; they are normalized to sum to 1. A row of weight 0 is ignored. (C, n) gives a
            value for each of C weightings, and 0 for one that is all zero on either side.
        y_weights: (m,) or (C, m), likewise.
        batched: x has a leading dimension of independent problems, and the result has one value for each. y has that
            dimension too, or is one sample that all problems share.
        group: a process group whose ranks each pass a shard of x and y. All get the MMD² of the whole samples, and
            DDP's mean of their gradients is its gradient.
        precision: the lowest precision allowed. "half" lets a GPU, or a CPU with AVX-512 BF16, multiply the rows in
            16 bits, with errors of up to 1e-2 instead of 1e-4. Elsewhere it is the same as "full".
        backend: "auto", "triton", "cpp" or "torch".

    Returns:
        MMD² as a tensor, in float64 if x or y is, and otherwise in float32.

    Example:
        >>> x = torch.tensor([[0.0], [1.0]], requires_grad=True)
        >>> y = torch.tensor([[2.0], [3.0]])
        >>> loss = fused_mmd(x, y, "rbf", bandwidths=1.0)
        >>> loss.backward()
        >>> round(loss.item(), 4), x.grad.shape
        (1.1624, torch.Size([2, 1]))
        >>> fused_mmd(x.detach(), y, "energy", x_weights=torch.eye(2), y_weights=torch.eye(2))
        tensor([4., 4.])
    """
    settings = check_settings(kernel, bandwidths, unbiased, batched, group, precision, backend)
    return estimate_mmd(x, y, x_weights, y_weights, settings)


def estimate_mmd(
    x: Array,
    y: Array,
    x_weights: Array | None,
    y_weights: Array | None,
    settings: Settings,
    get_reference_term: Callable[[FlatSample, Plan], ReferenceTerm | None] | None = None,
) -> Tensor:
    """Runs the stages. `get_reference_term` may return a cached result of `compute_reference_term`."""
    x_input, y_input = convert_inputs(x, y, x_weights, y_weights, settings)
    plan, call = _get_plan(x_input, y_input, settings)
    reference = None if get_reference_term is None else get_reference_term(flatten_input(y_input), plan)
    if call is not None and not settings.has_reference:
        return _reduce_prepared(x_input, y_input, plan, call, call.parameters, None)
    if call is not None and reference is not None:
        sample = reference.weighted_sample
        if sample is None:
            return _reduce_prepared(x_input, y_input, plan, call, reference.parameters, FixedY(reference.value, None))
        if call.kernel is not None:
            y_input = y_input._replace(layers=sample.layers)  # in which the rows of weight 0 are replaced
            fixed_y = FixedY(reference.value, sample.weights)
            return _reduce_prepared(x_input, y_input, plan, call, reference.parameters, fixed_y)
    return _reduce_in_stages(flatten_input(x_input), flatten_input(y_input), plan, reference)


def _reduce_prepared(
    x: InputSample, y: InputSample, plan: Plan, call: PreparedCall, parameters: Tensor | None, fixed_y: FixedY | None
) -> Tensor:
    settings = plan.settings
    value = run_prepared_call(call, x.layers[0], y.layers[0], parameters, fixed_y)
    if not plan.checks_underflow or can_skip_underflow_check(value, settings.kernel, call.eager):
        return value
    pooled = PooledRows(flatten_input(x).layers[0], flatten_input(y).layers[0], None, None, call.eager)
    return check_underflow(value, pooled, settings.kernel, settings.backend)


def _reduce_in_stages(x: FlatSample, y: FlatSample, plan: Plan, reference: ReferenceTerm | None) -> Tensor:
    settings = plan.settings
    x_sample, y_sample, signed_weights = _validate_samples(x, y, plan, reference)
    pooled = pool_samples(x_sample, y_sample)
    parameters = _resolve_parameters(pooled, y_sample, settings) if reference is None else reference.parameters
    if plan.route is Route.TILED:
        value = reduce_weightings(x_sample, y_sample, signed_weights, parameters, plan)
    else:
        value = finish_estimate(_reduce_blocks(pooled, parameters, settings, reference), plan.output)

    if plan.checks_underflow:
        value = check_underflow(value, pooled, settings.kernel, settings.backend)
        for index in range(1, len(x_sample.layers)):
            value = check_underflow(value, pool_samples(x_sample, y_sample, index), settings.kernel, settings.backend)
    return value


def compute_reference_term(y: FlatSample, plan: Plan) -> ReferenceTerm:
    settings = plan.settings
    sample = validate_sample(settings.y_name, y, plan)
    pooled = pool_samples(sample, sample)
    parameters = _resolve_parameters(pooled, sample, settings)
    value = sum_blocks(_create_pairs(pooled, parameters, settings, ONLY_XX, "full"), settings, pooled.eager)
    return ReferenceTerm(None if sample.weights is None else sample, parameters, value)


def _get_plan(x: InputSample, y: InputSample, settings: Settings) -> tuple[Plan, PreparedCall | None]:
    """Returns the plan, and on `Route.PREPARED` its call."""
    x_rows = x.layers[0]
    bandwidth_tensor = settings.bandwidths if isinstance(settings.bandwidths, Tensor) else None
    is_intercepted = needs_operator(x_rows, y.layers[0], bandwidth_tensor)
    eager = not is_intercepted and not is_capturing(x_rows)
    x_weights_shape = None if x.weights is None else x.weights.shape
    y_weights_shape = None if y.weights is None else y.weights.shape
    shapes = (x.flat_shape, y.flat_shape, x_weights_shape, y_weights_shape)
    arguments = (*shapes, x_rows.dtype, x_rows.device, is_intercepted, eager)
    # The cache must not keep the caller's function, process group or tensor alive.
    if not eager or not isinstance(settings.kernel, str) or settings.group is not None:
        return _plan_call(settings, *arguments)
    if bandwidth_tensor is None:
        return _plan_call_with_cache(settings, *arguments)
    plan, call = _plan_call_with_cache(settings._replace(bandwidths=_PLACEHOLDER_BANDWIDTHS), *arguments)
    return plan._replace(settings=settings), None if call is None else call._replace(settings=settings)


def _plan_call(
    settings: Settings,
    x_shape: FlatShape,
    y_shape: FlatShape,
    x_weights_shape: torch.Size | None,
    y_weights_shape: torch.Size | None,
    dtype: torch.dtype,
    device: torch.device,
    is_intercepted: bool,
    eager: bool,
) -> tuple[Plan, PreparedCall | None]:
    plan = create_plan(settings, x_shape, y_shape, x_weights_shape, y_weights_shape, dtype, is_intercepted)
    if plan.route is not Route.PREPARED:
        return plan, None
    return plan, prepare_call(plan, x_shape, y_shape, device, eager)


_plan_call_with_cache = lru_cache(maxsize=_MAX_CACHED_PLANS)(_plan_call)


def _validate_samples(
    x: FlatSample, y: FlatSample, plan: Plan, reference: ReferenceTerm | None
) -> tuple[Sample, Sample, Tensor | None]:
    """Returns both samples, and their signed weightings if C++ has computed them while validating."""
    settings = plan.settings
    if plan.weighting_count is not None:
        signed_weights = sign_weightings_in_cpp(x, y, plan)
        if signed_weights is not None:
            return Sample(x.layers), Sample(y.layers), signed_weights

    x_shard_sizes = None
    y_shard_sizes = None
    if settings.group is not None:
        has_weights = (x.weights is not None, y.weights is not None)
        x_shard_sizes, y_shard_sizes = exchange_shard_sizes(x.layers[0], y.layers[0], has_weights, settings.group)
    x_sample = validate_sample("x", x, plan, x_shard_sizes)
    if reference is not None and reference.weighted_sample is not None:
        return x_sample, reference.weighted_sample, None
    y_sample = validate_sample(settings.y_name, y, plan, None if settings.has_reference else y_shard_sizes)
    return x_sample, y_sample, None


def _resolve_parameters(pooled: PooledRows, y: Sample, settings: Settings) -> Tensor:
    if settings.has_reference:
        pooled = pool_samples(Sample([pooled.y[:, :0]]), y)
    return resolve_parameters(settings.kernel, settings.bandwidths, pooled, settings.backend, settings.group)


def _create_pairs(
    pooled: PooledRows, parameters: Tensor, settings: Settings, blocks: Blocks, precision: MMDPrecision
) -> Pairs:
    x, y, x_weights, y_weights, _ = pooled
    return Pairs(x, y, x_weights, y_weights, parameters, str(settings.kernel), not settings.unbiased, blocks, precision)


def _reduce_blocks(
    pooled: PooledRows, parameters: Tensor, settings: Settings, reference: ReferenceTerm | None
) -> Tensor:
    """Returns MMD², (B,), in the accumulator dtype."""
    if reference is None and not settings.subsamples_yy:
        pairs = _create_pairs(pooled, parameters, settings, ALL_BLOCKS, settings.precision)
        return sum_blocks(pairs, settings, pooled.eager)
    pairs = _create_pairs(pooled, parameters, settings, WITHOUT_YY, settings.precision)
    value = sum_blocks(pairs, settings, pooled.eager)
    if reference is not None:
        return value + reference.value
    if settings.xx_gradient_weight != 1:
        xx_term = sum_blocks(pairs._replace(blocks=ONLY_XX), settings, pooled.eager)
        value = value + (settings.xx_gradient_weight - 1) * (xx_term - xx_term.detach())
    y_subsample = pooled.y[:, : pooled.x.shape[1]].contiguous()
    return value + sum_blocks(pairs._replace(x=y_subsample, y=y_subsample, blocks=ONLY_YY), settings, pooled.eager)
