"""MMD² as one autograd node, with all that follows from the plan resolved in advance. Only a reference has weights.

The node takes the samples in the caller's shapes, since a view would be another node. In C++ it is one kernel call,
which also takes the bandwidths from the data. Like pair_sum.py, it computes the gradients together with the value.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.mmd import MMD_ESTIMATE
from ..interfaces.mmd import (
    ALL_BLOCKS,
    NO_GRADIENTS,
    WITHOUT_YY,
    Estimate,
    EstimateKernel,
    EstimateSpec,
    FixedY,
    FlatShape,
    Pairs,
    RequiredGradients,
    finish_estimate,
)
from ..torch_internals import has_storage, is_graph_retained
from .bandwidths import get_bandwidth_rule, get_constant_parameters, resolve_parameters, validate_bandwidth_tensor
from .block_sums import compute_block_factors, compute_uniform_factors
from .distances import contains_nan
from .hessian import PairSumInputs, make_gradients_differentiable
from .inputs import PooledRows, check_row_count
from .modes import is_eager, needs_operator
from .pair_sum import scale_gradient
from .probe import is_cpp_selected, select_primitives
from .settings import Plan, Settings


class PreparedCall(NamedTuple):
    settings: Settings
    spec: EstimateSpec
    parameters: Tensor | None  # None if they may differ between calls
    kernel: EstimateKernel | None  # None if the backend has only the separate primitives
    eager: bool


def prepare_call(plan: Plan, x_shape: FlatShape, y_shape: FlatShape, device: torch.device, eager: bool) -> PreparedCall:
    """With a reference, the call leaves out the yy block, whose term comes with the parameters from the reference."""
    settings = plan.settings
    n = x_shape[1]
    m = y_shape[1]
    check_row_count("x", n, settings.unbiased)
    check_row_count(settings.y_name, m, settings.unbiased)

    dtype = plan.output.dtype
    parameters = None
    rule = None
    if not settings.has_reference:
        parameters = get_constant_parameters(settings.kernel, settings.bandwidths, dtype, device, eager)
        rule = get_bandwidth_rule(settings.kernel, settings.bandwidths, dtype)
    diagonal = not settings.unbiased
    blocks = WITHOUT_YY if settings.has_reference else ALL_BLOCKS
    options = (str(settings.kernel), diagonal, blocks, settings.precision)
    spec = EstimateSpec(x_shape, y_shape, options, compute_uniform_factors(n, m, diagonal), rule, plan.output)
    kernel = None
    uses_median = rule is not None and rule.distance == "median"
    if is_cpp_selected(settings.backend, device, dtype, "median_estimate" if uses_median else "estimate"):
        kernel = MMD_ESTIMATE.get_module("cpp").prepare_estimate(spec)
    return PreparedCall(settings, spec, parameters, kernel, eager)


def run_prepared_call(
    call: PreparedCall, x: Tensor, y: Tensor, parameters: Tensor | None, fixed_y: FixedY | None
) -> Tensor:
    """Returns the finished MMD². If `parameters` is None, they are resolved from the settings and the samples.

    `fixed_y` may have weights only if `call` has a kernel.
    """
    needs_gradient = x.requires_grad or y.requires_grad
    if parameters is None and isinstance(call.settings.bandwidths, Tensor):
        parameters = validate_bandwidth_tensor(call.settings.bandwidths, x, call.spec.x_shape[0])
        needs_gradient = needs_gradient or parameters.requires_grad
    if needs_gradient and torch.is_grad_enabled():
        return _EstimateFunction.apply(x, y, parameters, (call, fixed_y))
    return _launch_estimate(call, x, y, parameters, fixed_y, NO_GRADIENTS).value


def _launch_estimate(
    call: PreparedCall,
    x: Tensor,
    y: Tensor,
    parameters: Tensor | None,
    fixed_y: FixedY | None,
    needs: RequiredGradients,
) -> Estimate:
    settings, spec, _, kernel, eager = call
    if parameters is None:
        if kernel is not None and spec.rule is not None:
            estimate = kernel.compute_estimate(x, y, None, fixed_y, needs)
            if not contains_nan(estimate.parameters):  # `resolve_parameters` handles a distance that is out of range
                return estimate
            kernel = None  # only the entry point of its rule is known to build
        pooled = PooledRows(x.view(spec.x_shape), y.view(spec.y_shape), None, None, eager)
        parameters = resolve_parameters(settings.kernel, settings.bandwidths, pooled, settings.backend)
    if kernel is not None and not needs.bandwidths:
        return kernel.compute_estimate(x, y, parameters, fixed_y, needs)

    pairs = _create_pairs(spec, x, y, parameters)
    factors = compute_block_factors(pairs, eager)
    primitives = select_primitives("compute_pair_sums", pairs, settings.backend, needs)
    sums = primitives.compute_pair_sums(pairs, factors, needs)
    if sums.estimate is not None and fixed_y is None:
        value = sums.estimate.view(spec.output.shape).detach()  # autograd forbids modifying a returned view
    else:
        total = torch.linalg.vecdot(sums.blocks, factors)
        value = finish_estimate(total if fixed_y is None else total + fixed_y.term, spec.output)
    return Estimate(value, parameters, _view_like(sums.x, x), _view_like(sums.y, y), sums.bandwidths)


def _create_pairs(spec: EstimateSpec, x: Tensor, y: Tensor, parameters: Tensor) -> Pairs:
    return Pairs(x.view(spec.x_shape), y.view(spec.y_shape), None, None, parameters, *spec.options)


def _view_like(gradient: Tensor | None, sample: Tensor) -> Tensor | None:
    return None if gradient is None else gradient.view(sample.shape)


class _EstimateFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, parameters: Tensor | None, constants: tuple[PreparedCall, FixedY | None]
    ) -> Tensor:
        call, fixed_y = constants
        needs_x, needs_y, needs_parameters, _ = ctx.needs_input_grad
        needs = RequiredGradients(needs_x, needs_y, False, needs_parameters)
        value, parameters, grad_x, grad_y, grad_parameters = _launch_estimate(call, x, y, parameters, fixed_y, needs)
        ctx.constants = constants
        ctx.owns_gradients = call.kernel is not None
        ctx.save_for_backward(x, y, parameters, grad_x, grad_y, grad_parameters)
        return value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, y, parameters, *gradients = ctx.saved_tensors
        in_place = False
        if torch.is_grad_enabled():
            call, fixed_y = ctx.constants
            gradients = _make_differentiable(call, fixed_y, x, y, parameters, gradients)
            ctx.owns_gradients = False  # the new graph may save aliases of them, and may outlive this node's last pass
        elif ctx.owns_gradients and _can_consume_saved_gradients(grad_output):
            if _is_all_ones(grad_output):
                return *gradients, None
            in_place = True  # the page faults of a large copy take longer than the kernel
        results = []
        for gradient in gradients:
            results.append(None if gradient is None else scale_gradient(gradient, grad_output, in_place))
        return *results, None


def _is_all_ones(grad_output: Tensor) -> bool:
    if grad_output.dim() == 0:
        return grad_output.item() == 1
    return set(grad_output.tolist()) == {1}


def _can_consume_saved_gradients(grad_output: Tensor) -> bool:
    """Whether this backward pass is the node's last, and is neither traced nor batched."""
    return not needs_operator(grad_output) and has_storage(grad_output) and not is_graph_retained()


def _make_differentiable(
    call: PreparedCall, fixed_y: FixedY | None, x: Tensor, y: Tensor, parameters: Tensor, gradients: list[Tensor | None]
) -> list[Tensor | None]:
    """Returns the `gradients` in x, y and the parameters as functions of these."""
    grad_x, grad_y, grad_parameters = gradients
    pairs = _create_pairs(call.spec, x, y, parameters)
    if fixed_y is not None and fixed_y.weights is not None:
        pairs = pairs._replace(x_weights=x.new_ones(pairs.x.shape[:2]), y_weights=fixed_y.weights)
    inputs = (*pairs.tensors, compute_block_factors(pairs, is_eager(x)))
    flat = (_view_like(grad_x, pairs.x), _view_like(grad_y, pairs.y), None, None, grad_parameters, None)
    results = PairSumInputs(*make_gradients_differentiable((*inputs, *flat), call.spec.options))
    return [_view_like(results.x, x), _view_like(results.y, y), results.parameters]
