"""The whole closed form in one C++ kernel for each pass: X, a `DenseNetwork`, and the sum over the steps."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..backends.euler import DENSE_MLP, DENSE_SCHEME_ENTRY_POINTS
from ..interfaces.euler import DenseScheme, LayerSpecs
from ..torch_internals import flatten_tensors
from .autograd import differentiate_with_graph, materialize_gradients
from .closed_form import compute_checked_discounts
from .coefficients import is_zero
from .compilation import cache_constants, is_compiling_graph, specialize_number
from .dense import DenseNetwork
from .equations import LinearGenerator
from .grid import TimeGrid
from .narrow import recompute_layers, split_gradient
from .problem import EulerProblem

# A scalar Z fills one lane of these kernels' vectors. Beyond this many rows, the narrow kernel was faster on a Zen 3.
_MAX_SCALAR_Z_ROWS = 2**14


def fits_dense_scheme(problem: EulerProblem) -> bool:
    """Whether the kernels suit a problem that has a closed form. They differentiate Y₀ and the network alone."""
    generator = cast(LinearGenerator, problem.generator)
    if not is_zero(generator.a) or not isinstance(generator.kappa, float):
        return False
    network = problem.dense_network
    if network is None or not problem.has_constant_inputs:
        return False
    _, z_size, _ = network.specs[-1]
    if z_size == 1 and network.is_narrow and not is_compiling_graph():  # a graph must not depend on the batch size
        batch, steps, _ = problem.dw.shape
        if batch * steps > _MAX_SCALAR_Z_ROWS:
            return False
    return problem.can_run_cpp(DENSE_SCHEME_ENTRY_POINTS)


@cache_constants
def _build_scheme(grid: TimeGrid, reversion: float, volatility: float, b: float, kappa: float) -> DenseScheme:
    y0_discount, step_discounts = compute_checked_discounts(grid, b, torch.float32)
    rows = []
    for t, h, discount in zip(grid.start_times, grid.lengths, step_discounts, strict=True):
        rows.append((t, 1 - reversion * h, discount, -kappa * h * discount))
    return DenseScheme(torch.tensor(rows, dtype=torch.float32, device="cpu"), volatility, y0_discount)


def _differentiate_with_graph(
    saved: Tensor, parameters: Sequence[Tensor], specs: LayerSpecs, grad_y: Tensor, steps: int
) -> list[Tensor | None]:
    """Returns the gradients of `parameters` under `create_graph=True`. ∂Y_N/∂Z is piecewise constant."""
    batch, d_y = grad_y.shape
    inputs, slopes = DENSE_MLP.get_module("cpp").unpack_saved(saved, batch * steps, specs)
    grad_z = grad_y[:, None, :, None] * slopes.reshape(batch, steps, d_y, -1)

    def recompute_z(*parameters: Tensor) -> list[Tensor]:
        return recompute_layers(specs, inputs, *parameters)

    return differentiate_with_graph(recompute_z, parameters, [grad_z.reshape(slopes.shape)])


class _DenseSchemeFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y0: Tensor, constants: tuple[Tensor, Tensor, LayerSpecs, DenseScheme, bool], *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        x0, dw, specs, scheme, saves = constants
        flat_parameters = flatten_tensors(parameters)
        kernels = DENSE_MLP.get_module("cpp")
        x_final, y, saved = kernels.forward_scheme(x0, y0.contiguous(), dw, flat_parameters, specs, scheme, saves)
        ctx.specs = specs
        ctx.steps = dw.shape[1]
        ctx.y0_discount = scheme.y0_discount
        ctx.save_for_backward(saved, flat_parameters, *parameters)
        ctx.mark_non_differentiable(x_final)
        ctx.set_materialize_grads(False)
        return x_final, y

    @staticmethod
    @materialize_gradients
    def backward(ctx: Any, _: None, grad_y: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, flat_parameters, *parameters = ctx.saved_tensors
        grad_y0 = None
        if grad_y is not None and ctx.needs_input_grad[0]:
            grad_y0 = grad_y * ctx.y0_discount
        if grad_y is None or saved is None:
            return grad_y0, None, *[None] * len(parameters)
        if torch.is_grad_enabled():
            return grad_y0, None, *_differentiate_with_graph(saved, parameters, ctx.specs, grad_y, ctx.steps)
        kernels = DENSE_MLP.get_module("cpp")
        grad_flat = kernels.backward_scheme(saved, flat_parameters, ctx.specs, grad_y.contiguous(), ctx.steps)
        return grad_y0, None, *split_gradient(grad_flat, parameters)


# The same kernels as registered operators, for torch.compile. A schema has no nested tuples, so the specs are two
# arguments: the widths, and the activations' names, separated by commas.


def _encode_specs(specs: LayerSpecs) -> tuple[list[int], str]:
    widths = [specs[0][0], *[out_features for _, out_features, _ in specs]]
    return widths, ",".join([activation or "" for _, _, activation in specs])


def _decode_specs(widths: Sequence[int], activations: str) -> LayerSpecs:
    names = [name or None for name in activations.split(",")]
    return tuple(zip(map(int, widths[:-1]), map(int, widths[1:]), names, strict=True))


@torch.library.custom_op("bsdegen_fast::euler_dense_scheme", mutates_args=())
def _scheme_operator(
    y0: Tensor,
    parameters: Tensor,
    x0: Tensor,
    dw: Tensor,
    coefficients: Tensor,
    volatility: float,
    y0_discount: float,
    widths: list[int],
    activations: str,
    saves: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    specs = _decode_specs(widths, activations)
    scheme = DenseScheme(coefficients, volatility, y0_discount)
    x0, y0, dw, parameters = map(Tensor.contiguous, (x0, y0, dw, parameters))
    x_final, y, saved = DENSE_MLP.get_module("cpp").forward_scheme(x0, y0, dw, parameters, specs, scheme, saves)
    return x_final, y, y.new_empty(0) if saved is None else saved


@_scheme_operator.register_fake
def _allocate_outputs(y0: Tensor, parameters: Tensor, x0: Tensor, dw: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    widths, activations, saves = arguments[-3:]
    batch, steps, _ = dw.shape
    saved_shape = DENSE_MLP.get_module("cpp").get_saved_shape(batch * steps, _decode_specs(widths, activations))
    return x0.new_empty(x0.shape), y0.new_empty(y0.shape), y0.new_empty(saved_shape if saves else (0,))


@torch.library.custom_op("bsdegen_fast::euler_dense_scheme_backward", mutates_args=())
def _backward_operator(
    saved: Tensor, parameters: Tensor, grad_y: Tensor, widths: list[int], activations: str, steps: int
) -> Tensor:
    specs = _decode_specs(widths, activations)
    return DENSE_MLP.get_module("cpp").backward_scheme(saved, parameters, specs, grad_y.contiguous(), steps)


@_backward_operator.register_fake
def _allocate_gradient(saved: Tensor, parameters: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(parameters)


def _setup_operator_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, parameters, _, dw, _, _, y0_discount, widths, activations, _ = inputs
    x_final, _, saved = output
    ctx.y0_discount = y0_discount
    ctx.options = (widths, activations, dw.shape[1])
    ctx.save_for_backward(saved, parameters)
    ctx.mark_non_differentiable(x_final, saved)


def _run_operator_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    _, grad_y, _ = grads
    saved, parameters = ctx.saved_tensors
    grad_parameters = None
    if ctx.needs_input_grad[1]:
        grad_parameters = _backward_operator(saved, parameters, grad_y, *ctx.options)
    return grad_y * ctx.y0_discount, grad_parameters, *[None] * 8


_scheme_operator.register_autograd(_run_operator_backward, setup_context=_setup_operator_context)


def solve_dense_scheme(problem: EulerProblem) -> tuple[Tensor, Tensor]:
    """Returns X_N and Y_N for a problem that `fits_dense_scheme`."""
    specs, parameters = cast(DenseNetwork, problem.dense_network)
    process: Any = problem.process
    generator: Any = problem.generator
    coefficients = (process.reversion, process.volatility, generator.b, generator.kappa)
    scheme = _build_scheme(problem.grid, *map(specialize_number, coefficients))
    saves = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in parameters)
    if is_compiling_graph():
        flat_parameters = torch.cat([parameter.flatten() for parameter in parameters])
        operands = (problem.y0, flat_parameters, problem.x0, problem.dw)
        x_final, y, _ = _scheme_operator(*operands, *scheme, *_encode_specs(specs), saves)
        return x_final, y
    constants = (problem.x0.contiguous(), problem.dw.contiguous(), specs, scheme, saves)
    return _DenseSchemeFunction.apply(problem.y0, constants, *parameters)
