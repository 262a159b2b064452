"""The public operations, `fused_euler` and `fused_euler_step`."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, Literal, get_args, overload

import torch
from torch import Tensor

from ..backends import Backend, resolve_backend
from ..interfaces.euler import StepOperands
from .compilation import is_compiling_graph
from .equations import Generator, LinearProcess, Process, is_linear_generator
from .linear_step import extract_diagonals, run_linear_step
from .network import Layer
from .precision import Precision
from .problem import build_problem
from .routes import is_stepwise, select_route
from .solvers import SOLVERS, Paths
from .step import advance_y
from .validation import can_use_kernels, require_constant, resolve_equations, validate_equations, validate_tensors

_BACKEND_NAMES = get_args(Backend)
_STEP_DIMENSIONS = {
    "x": ("batch", "d_X"),
    "y": ("batch", "d_Y"),
    "z": ("batch", "d_Y", "d_W"),
    "dw": ("batch", "d_W"),
}


def _can_compile_scheme(x0: Tensor, y0: Tensor, z_net: Layer, dw: Tensor, **options: Any) -> bool:
    """Whether these arguments of `fused_euler` take a closed-form route. It specializes the graph on no number."""
    context = options.get("context")
    tensors = [x0, y0, dw] if context is None else [x0, y0, dw, context]
    if options.get("return_paths") or not all(isinstance(tensor, Tensor) for tensor in tensors):
        return False
    if options.get("backend", "auto") not in _BACKEND_NAMES:
        return False  # eager mode raises the error
    process, generator = resolve_equations(options.get("process"), options.get("generator"))
    if y0.ndim != 2 or dw.ndim != 3 or not can_use_kernels(tensors, process, generator):
        return False
    if not x0.is_meta and torch.is_autocast_enabled(x0.device.type):
        return False  # the compiler would trace the backward pass under autocast, and round its matmuls to 16 bits
    return not is_stepwise(z_net, y0.shape[1] * dw.shape[2], process, generator)


def _break_graph[**P, R](function: Callable[P, R], unless: Callable[..., bool] | None = None) -> Callable[P, R]:
    """Applies `torch.compiler.disable` only during compilation, because importing the compiler takes a second.

    The compiler does trace `function` if `unless` returns true for its arguments.
    """

    @wraps(function)
    def call_function(*arguments: P.args, **options: P.kwargs) -> R:
        if not is_compiling_graph() or (unless is not None and unless(*arguments, **options)):
            return function(*arguments, **options)
        return torch.compiler.disable(function)(*arguments, **options)

    return call_function


def _break_graph_on_other_routes[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    return _break_graph(function, unless=_can_compile_scheme)


def _disable_autocast(like: Tensor) -> AbstractContextManager[object]:
    device_type = like.device.type
    if like.is_meta or not torch.is_autocast_enabled(device_type):
        return nullcontext()
    return torch.autocast(device_type, enabled=False)


@overload
def fused_euler(
    x0: Tensor,
    y0: Tensor,
    z_net: Callable[[Tensor], Tensor],
    dw: Tensor,
    *,
    context: Tensor | None = ...,
    process: LinearProcess | Process | None = ...,
    generator: Generator | None = ...,
    horizon: float = ...,
    times: Sequence[float] | None = ...,
    precision: Precision = ...,
    drift_samples: int | None = ...,
    return_paths: Literal[False] = ...,
    backend: Backend = ...,
) -> tuple[Tensor, Tensor]: ...


@overload
def fused_euler(
    x0: Tensor,
    y0: Tensor,
    z_net: Callable[[Tensor], Tensor],
    dw: Tensor,
    *,
    context: Tensor | None = ...,
    process: LinearProcess | Process | None = ...,
    generator: Generator | None = ...,
    horizon: float = ...,
    times: Sequence[float] | None = ...,
    precision: Precision = ...,
    drift_samples: int | None = ...,
    return_paths: Literal[True],
    backend: Backend = ...,
) -> Paths: ...


@_break_graph_on_other_routes
def fused_euler(
    x0: Tensor,
    y0: Tensor,
    z_net: Callable[[Tensor], Tensor],
    dw: Tensor,
    *,
    context: Tensor | None = None,
    process: LinearProcess | Process | None = None,
    generator: Generator | None = None,
    horizon: float = 1.0,
    times: Sequence[float] | None = None,
    precision: Precision = "full",
    drift_samples: int | None = None,
    return_paths: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor] | Paths:
    """Runs Xₙ₊₁ = Xₙ + b hₙ + σ ΔWₙ and Yₙ₊₁ = Yₙ − f hₙ + Zₙ ΔWₙ, with Zₙ = z_net(Xₙ, tₙ).

    The system is decoupled: b and σ depend on t and X alone.

    Args:
        x0: (batch, d_X).
        y0: (batch, d_Y).
        z_net: maps rows (x, t) to d_Y × d_W values each. If it is an `nn.Sequential` that ends in an `nn.Linear`, and
            the generator is a `LinearGenerator` whose B is a number, Z is never stored. Code other than torch's common
            layers is called once for each time step, unless it has the attribute `rowwise = True`.
        dw: the Brownian increments, (batch, N, d_W), with variance hₙ.
        context: (batch, d_C), values that stay fixed along a path, such as a class. Rows are then (x, context, t).
        process: the forward process; the paper's by default.
        generator: a `LinearGenerator` (the paper's by default) or any f(t, x, y, z).
        horizon: T, for a uniform grid.
        times: the N + 1 times of a non-uniform grid.
        precision: the lowest precision allowed for the |Z| matmuls. It is used if its measured errors are in bounds.
        drift_samples: estimate the |Z| term from this many random steps per sample. Unbiased but noisy: for training.
        return_paths: return every time step. Z is then stored, in full precision and with every drift step.
        backend: "auto", "triton", "cpp" or "torch".

    Returns:
        (X_N, Y_N) or, with `return_paths`, `Paths` with the fields x, y and z. All are differentiable.

    Example:
        >>> x0, y0, dw = torch.randn(8, 3), torch.zeros(8, 2), torch.randn(8, 20, 3) / 20**0.5
        >>> x, y = fused_euler(x0, y0, MLP([3 + 1, 32, 2 * 3]), dw)
        >>> fused_euler(x0, y0, MLP([3 + 1, 32, 2 * 3]), dw, return_paths=True).y.shape
        torch.Size([8, 21, 2])
    """
    problem = build_problem(
        x0,
        y0,
        z_net,
        dw,
        context=context,
        process=process,
        generator=generator,
        horizon=horizon,
        times=times,
        precision=precision,
        drift_samples=drift_samples,
        return_paths=return_paths,
        backend=backend,
    )
    route = select_route(problem)
    with _disable_autocast(problem.x0):
        return SOLVERS[route](problem)


@_break_graph
def fused_euler_step(
    x: Tensor,
    y: Tensor,
    z: Tensor,
    dw: Tensor,
    h: float,
    *,
    t: float = 0.0,
    process: LinearProcess | Process | None = None,
    generator: Generator | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Takes one step of length h from time t: (X + b h + σ ΔW, Y − f h + Z ΔW). Each pass reads Z once.

    With Triton, and coefficients that are fixed numbers or diagonals, each pass is one kernel.

    Args:
        x: (batch, d_X).
        y: (batch, d_Y).
        z: (batch, d_Y, d_W).
        dw: the Brownian increment, (batch, d_W), with variance h.
        h: the step's length.
        t: the time at its start.
        process, generator, backend: as for `fused_euler`.

    Returns:
        X and Y at the time t + h.

    Example:
        >>> x, y, z = torch.randn(8, 3), torch.zeros(8, 2), torch.randn(8, 2, 3)
        >>> x, y = fused_euler_step(x, y, z, 0.1 * torch.randn(8, 3), h=0.01)
    """
    tensors = validate_tensors({"x": x, "y": y, "z": z, "dw": dw}, _STEP_DIMENSIONS)
    x, y, z, dw = tensors.values()
    process, generator = validate_equations(process, generator, x, y, dw)
    require_constant("h", h)
    require_constant("t", t)
    if not 0 < h < math.inf:
        raise ValueError(f"h must be positive and finite, not {h}")

    uses_kernels = can_use_kernels([z, dw])
    uses_triton = uses_kernels and resolve_backend(backend, x.device, x.dtype) == "triton"
    with _disable_autocast(x):
        if uses_triton and can_use_kernels([x, y], process, generator):
            diagonals = extract_diagonals(process, generator, x, y)
            if diagonals is not None:
                return run_linear_step(StepOperands(x, y, z, dw), diagonals, h, backend)
        kernel_backend = backend if uses_kernels else None
        x_next = process.step(t, x, dw, h)
        y_next = advance_y(y, x, z, dw, t, h, generator, is_linear_generator(generator), kernel_backend)
        return x_next, y_next
