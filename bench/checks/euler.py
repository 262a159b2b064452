"""Checks of the Euler scheme's Triton kernels against float64 and the PyTorch backend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import SkipTest

import torch

from bsdegen_fast import LinearGenerator
from bsdegen_fast.backends import Backend, import_backend_module, resolve_backend
from bsdegen_fast.backends.first_use import Probe, compute_relative_error
from bsdegen_fast.euler import Precision
from bsdegen_fast.euler.activation import ActivationProbe
from bsdegen_fast.euler.head import HeadProbe
from bsdegen_fast.euler.layer import LayerProbe
from bsdegen_fast.euler.linear_step import LinearStepProbe
from bsdegen_fast.euler.step import StepProbe
from bsdegen_fast.euler.x_path import XPathProbe
from bsdegen_fast.testing.bounds import EULER_BOUNDS
from bsdegen_fast.testing.euler import (
    Problem,
    compute_max_errors,
    compute_reference_results,
    compute_values_and_gradients,
    disable_dropout,
    solve_without_measuring,
)

from .common import Check, CheckResult, run_twice

# The paper's sizes.
_D_Y = 784
_D_W = 32
_HIDDEN_WIDTH = 512
_DROPOUT = 0.2
_SIGN_BYTES_PER_ROW = _D_Y * _D_W // 8

# The head's overflow check has few steps and a narrow input, so that the sign bits take most of its memory.
_OVERFLOW_STEPS = 7
_OVERFLOW_HEAD_WIDTH = 16


@dataclass(frozen=True)
class _Sizes:
    regular_problem: Problem
    unaligned_problem: Problem  # no size is a multiple of a tile
    x_path: XPathProbe
    step: StepProbe
    head: Problem
    layer_rows: int
    overflow_elements: int  # more than an int32 offset can address


def _build_sizes(small: bool) -> _Sizes:
    if small:
        return _Sizes(
            regular_problem=Problem(batch=16, steps=32, d_y=16, d_w=8, width=32),
            unaligned_problem=Problem(batch=3, steps=2, d_y=5, d_w=33, width=10),
            x_path=XPathProbe(_D_W),
            step=StepProbe(20, _D_W),
            head=Problem(batch=9, steps=3, d_y=5, d_w=_D_W, width=40),
            layer_rows=20,
            overflow_elements=2**15,
        )
    paper = Problem()
    return _Sizes(
        regular_problem=replace(paper, batch=16),
        unaligned_problem=Problem(batch=131, steps=33, d_y=101, d_w=33, width=100),
        x_path=XPathProbe(_D_W, batch=paper.batch, steps=paper.steps),
        step=StepProbe(_D_Y, _D_W, rows=paper.batch),
        head=paper,  # Z has 2.6e9 elements
        layer_rows=paper.batch * paper.steps,
        overflow_elements=2**31 + 2**24,
    )


def _require_triton(device: torch.device) -> None:
    if device.type == "cuda" and resolve_backend("auto", device) != "triton":
        raise SkipTest('backend="auto" does not select Triton on this GPU')


def _check_primitive(operation: str, probe: Probe, device: torch.device) -> CheckResult:
    """Compares one operation's Triton primitives with the PyTorch ones."""
    _require_triton(device)
    actual = run_twice(partial(probe.run, import_backend_module("triton", operation), device))
    reference_probe = replace(probe, precision="full") if isinstance(probe, HeadProbe) else probe
    expected = reference_probe.run(import_backend_module("torch", operation), device)
    errors = [compute_relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    max_error = float(torch.tensor(errors).max())  # unlike max(), this propagates NaN
    if not max_error <= probe.tolerance:
        raise AssertionError(f"the error {max_error:.1e} exceeds the tolerance {probe.tolerance}")
    return {"error": max_error}


def _check_solver(
    device: torch.device,
    problem: Problem,
    precisions: Sequence[Precision],
    backend: Backend = "triton",
    **equations: Any,
) -> CheckResult:
    """Compares `fused_euler` with the literal loop in float64."""
    if backend == "triton":
        _require_triton(device)
    z_net = disable_dropout(problem.build_network()).to(device)
    inputs = [tensor.to(device) for tensor in problem.draw_inputs()]
    expected = compute_reference_results(problem, z_net, device, **equations)
    errors: CheckResult = {}
    failed_precisions = []
    for precision in precisions:
        solver = partial(solve_without_measuring, precision=precision, backend=backend, **equations)
        actual = run_twice(partial(compute_values_and_gradients, solver, z_net, inputs))
        value_error, gradient_error = compute_max_errors(actual, expected)
        value_bound, gradient_bound = EULER_BOUNDS[precision]
        errors[precision] = {"values": value_error, "gradients": gradient_error}
        if not (value_error < value_bound and gradient_error < gradient_bound):
            failed_precisions.append(precision)
    if failed_precisions:
        raise AssertionError(f"the errors of {failed_precisions} exceed their bounds: {errors}")
    return errors


def _build_solver_checks(device: torch.device, sizes: _Sizes) -> dict[str, Check]:
    check = partial(_check_solver, device)
    precisions: list[Precision] = ["full", "half", "int8"]
    diagonal_generator = LinearGenerator(b=[-1.0] * sizes.unaligned_problem.d_y)
    return {
        "solver": partial(check, sizes.regular_problem, precisions),
        "solver, PyTorch backend": partial(check, sizes.regular_problem, ["full", "half"], backend="torch"),
        "solver, unaligned sizes": partial(check, sizes.unaligned_problem, precisions),
        "solver, stepwise route": partial(check, sizes.unaligned_problem, ["full"], generator=diagonal_generator),
    }


def _build_primitive_checks(device: torch.device, sizes: _Sizes) -> dict[str, Check]:
    checks: dict[str, Check] = {}

    def add_check(operation: str, description: str, probe: Probe) -> None:
        name = f"{operation}, {description}" if description else operation
        checks[name] = partial(_check_primitive, operation, probe, device)

    x_path = sizes.x_path
    step = sizes.step
    head = sizes.head
    linear_step = LinearStepProbe(step.d_w, step.d_y, step.d_w, False, step.rows)
    head_precisions = list(import_backend_module("triton", "head").native_formats(device))

    add_check("x_path", "", x_path)
    add_check("step", "", step)
    add_check("linear_step", "", linear_step)
    add_check("layer", "", LayerProbe(32, _HIDDEN_WIDTH, "gelu", _DROPOUT, sizes.layer_rows))
    add_check("layer", "33 inputs", LayerProbe(33, 64, "gelu", 0.0, sizes.layer_rows))
    for activation in ("gelu", "relu", "silu", "tanh"):
        add_check("activation", activation, ActivationProbe(_HIDDEN_WIDTH, activation, _DROPOUT, sizes.layer_rows))
    for precision in head_precisions:
        add_check("head", precision, HeadProbe(head.d_y, head.d_w, head.width, precision, head.batch, head.steps))

    overflow = "offsets above 2^31"
    path_count = sizes.overflow_elements // (x_path.steps * x_path.width)
    z_rows = sizes.overflow_elements // (step.d_y * step.d_w)
    hidden_rows = sizes.overflow_elements // _HIDDEN_WIDTH
    head_batch = sizes.overflow_elements // (_SIGN_BYTES_PER_ROW * _OVERFLOW_STEPS)
    head_probe = HeadProbe(step.d_y, _D_W, _OVERFLOW_HEAD_WIDTH, head_precisions[-1], head_batch, _OVERFLOW_STEPS)
    add_check("x_path", overflow, replace(x_path, batch=path_count))
    add_check("step", overflow, replace(step, rows=z_rows))
    add_check("linear_step", overflow, replace(linear_step, batch=z_rows))
    add_check("layer", overflow, LayerProbe(32, _HIDDEN_WIDTH, "gelu", _DROPOUT, hidden_rows))
    add_check("activation", overflow, ActivationProbe(_HIDDEN_WIDTH, "gelu", _DROPOUT, hidden_rows))
    add_check("head", overflow, head_probe)
    return checks


def build_checks(device: torch.device, small: bool) -> dict[str, Check]:
    """Returns the checks by name. They need up to 55 GB, or with `small` suit Triton's interpreter."""
    sizes = _build_sizes(small)
    return _build_solver_checks(device, sizes) | _build_primitive_checks(device, sizes)
