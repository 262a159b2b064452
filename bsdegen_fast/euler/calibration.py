"""Selects the precision of the |Z| matmuls by measuring its errors against "full" on a sample of the paths."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..backends.eligibility import materialize_tensor
from ..backends.first_use import compute_relative_error, draw_seeded_normal
from ..torch_internals import get_buffer_slots, has_gradient_hooks
from .closed_form import compute_final_y
from .equations import LinearGenerator, LinearProcess, Process
from .grid import TimeGrid
from .head import compute_head_sums
from .matmul import check_layer, select_matmul
from .network import Layer, is_rowwise, list_layers
from .precision import ERROR_BOUNDS, Precision, RelativeErrors
from .trunk import build_network_inputs, run_trunk
from .x_path import compute_x_path

# The constants below are heuristics. docs/precision.md describes the policy that they implement.

# A sample's errors may reach these fractions of the bounds. The margin covers sampling noise and later weight updates.
_VALUE_FRACTION = 0.8
_GRADIENT_FRACTION = 0.7

_MIN_SAMPLE_PATHS = 4
_MIN_SAMPLE_ENTRIES = 2**22  # of Z, so a smaller head gets more paths

# A small sample's error varies more with ∂L/∂Y_N, so it gets more random directions.
_DIRECTION_ENTRIES = 2**25  # of Z, summed over the directions
_MAX_DIRECTIONS = 8

_MAX_REUSE_COUNT = 100  # calls that share one measurement
_SUMMARY_ROWS = 32
_SUMMARY_TOLERANCE = 0.2  # a larger relative change in any statistic invalidates a measurement
_ROUNDING_STEP = 2**-8  # of an 8-bit weight, relative to the largest weight of the same output


@dataclass(frozen=True)
class ClosedFormProblem:
    """The arguments of a call of `fused_euler` that takes a closed-form route."""

    x0: Tensor
    y0: Tensor
    dw: Tensor
    context: Tensor | None
    trunk: Sequence[Layer]
    head: nn.Linear
    process: LinearProcess | Process
    generator: LinearGenerator
    grid: TimeGrid
    backend: Backend

    def list_trunk_parameters(self) -> list[nn.Parameter]:
        modules = nn.ModuleList(layer for layer in self.trunk if isinstance(layer, nn.Module))
        return list(modules.parameters())


@contextmanager
def fork_rng(device: torch.device) -> Iterator[None]:
    """Seeds torch's generator of `device` with 0 inside the block, and restores its state afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        state = torch.Generator(device).manual_seed(0).get_state()
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
        yield


@contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[None]:
    """Replaces the buffers with copies inside the block, so that statistics such as BatchNorm's stay unchanged."""
    original_buffers = {module: dict(module.named_buffers(recurse=False)) for module in model.modules()}
    try:
        for module, buffers in original_buffers.items():
            copies = {name: buffer.clone() for name, buffer in buffers.items()}
            get_buffer_slots(module).update(copies)
        yield
    finally:
        for module, buffers in original_buffers.items():
            get_buffer_slots(module).update(buffers)


def count_sample_paths(batch: int, steps: int, head: nn.Linear) -> int:
    entries_per_path = steps * head.out_features
    path_count = max(_MIN_SAMPLE_PATHS, _MIN_SAMPLE_ENTRIES // entries_per_path)
    return min(batch, path_count)


class _PathSample:
    """Evenly spaced paths of a problem, in a separate autograd graph that all precisions share up to the head.

    Args:
        x: X₀ … X_N₋₁ of the whole batch, if the process must not be called again.
        hidden: the head's input for the whole batch, if the trunk must not be called again.
    """

    def __init__(self, problem: ClosedFormProblem, x: Tensor | None, hidden: Tensor | None) -> None:
        batch, steps, _ = problem.dw.shape
        head = problem.head
        path_count = count_sample_paths(batch, steps, head)
        self._problem = problem
        self._path_indices = torch.arange(path_count, device=problem.dw.device) * batch // path_count
        self._leaves: list[Tensor] = []

        self._y0 = problem.y0.detach()[self._path_indices]
        self._dw = self._select_paths(problem.dw)
        self._x = self._compute_x() if x is None else self._select_intermediate(x)
        self._hidden = self._run_trunk() if hidden is None else self._select_intermediate(hidden)
        check_layer(self._hidden[:, 0], head)
        self._weight = self._make_leaf(head.weight)
        self._bias = None if head.bias is None else self._make_leaf(head.bias)
        self._directions = self._draw_directions(path_count * steps * head.out_features)

    def _make_leaf(self, tensor: Tensor) -> Tensor:
        leaf = tensor.detach()
        if tensor.requires_grad and torch.is_grad_enabled():
            self._leaves.append(leaf.requires_grad_())
        return leaf

    def _select_paths(self, tensor: Tensor) -> Tensor:
        return self._make_leaf(tensor[self._path_indices])

    def _select_intermediate(self, tensor: Tensor) -> Tensor:
        """Upstream code sums the gradient of `tensor` over the steps. A zero offset's gradient is that sum."""
        paths = self._select_paths(tensor)
        offset = torch.zeros_like(paths[:, :1], requires_grad=paths.requires_grad)
        return paths + self._make_leaf(offset)

    def _compute_x(self) -> Tensor:
        problem = self._problem
        x0 = self._select_paths(problem.x0)
        return compute_x_path(x0, self._dw, problem.process, problem.grid, problem.backend)[:, :-1]

    def _run_trunk(self) -> Tensor:
        problem = self._problem
        context = None if problem.context is None else self._select_paths(problem.context)
        inputs = build_network_inputs(self._x, context, problem.grid)
        for parameter in problem.list_trunk_parameters():
            # A gradient hook would receive the sample's gradient, so such a parameter is not measured.
            if parameter.requires_grad and torch.is_grad_enabled() and not has_gradient_hooks(parameter):
                self._leaves.append(parameter)
        hidden = run_trunk(problem.trunk, inputs, problem.backend)
        return materialize_tensor(hidden).to(inputs)

    def _draw_directions(self, z_entry_count: int) -> list[Tensor]:
        """Draws random values of ∂L/∂Y_N, or none if no gradient is required."""
        if not self._leaves:
            return []
        direction_count = min(max(1, _DIRECTION_ENTRIES // z_entry_count), _MAX_DIRECTIONS)
        shapes = [self._y0.shape] * direction_count
        return draw_seeded_normal(self._y0.device, *shapes)

    def compute_results(self, precision: Precision) -> list[Tensor]:
        """Returns Y_N, followed by the gradients for each random direction."""
        problem = self._problem
        compute_sums = partial(
            compute_head_sums, self._hidden, self._weight, self._bias, precision, None, problem.backend
        )
        y = compute_final_y(self._y0, self._x, self._dw, compute_sums, problem.generator, problem.grid)
        results = [y]
        for direction in self._directions:
            gradients = torch.autograd.grad(y, self._leaves, direction, retain_graph=True, allow_unused=True)
            results += [gradient for gradient in gradients if gradient is not None]
        return results


def _compute_errors(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> RelativeErrors:
    value_error, *gradient_errors = map(compute_relative_error, actual, expected)
    max_gradient_error = torch.tensor([0.0, *gradient_errors]).max()  # unlike Python's max, it propagates NaN
    return RelativeErrors(value_error, float(max_gradient_error))


def _is_within_bounds(errors: RelativeErrors, precision: Precision) -> bool:
    bounds = ERROR_BOUNDS[precision]
    return errors.value <= _VALUE_FRACTION * bounds.value and errors.gradient <= _GRADIENT_FRACTION * bounds.gradient


def measure_precision(
    problem: ClosedFormProblem, candidates: Sequence[Precision], x: Tensor | None = None, hidden: Tensor | None = None
) -> Precision:
    """Returns the first of `candidates` whose errors on a sample of the paths are in bounds, else "full".

    `_PathSample` describes `x` and `hidden`.
    """
    device = problem.dw.device
    # These hooks replace the caller's, so that activation checkpointing does not count the sample's saved tensors.
    identity_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with fork_rng(device), identity_hooks, torch.autocast(device.type, enabled=False):
        sample = _PathSample(problem, x, hidden)
        expected = sample.compute_results("full")
        for precision in candidates:
            errors = _compute_errors(sample.compute_results(precision), expected)
            if _is_within_bounds(errors, precision):
                return precision
    return "full"


@torch.no_grad()
def _summarize_operands(problem: ClosedFormProblem, hidden: Tensor) -> Tensor:
    """Returns cheap predictors of the errors: the fraction of Z within rounding of 0, and the RMS of Z, Y₀ and ΔW."""
    batch, steps, _ = hidden.shape
    indices = torch.arange(_SUMMARY_ROWS, device=hidden.device)
    path_indices = indices * batch // _SUMMARY_ROWS
    step_indices = indices * steps // _SUMMARY_ROWS
    rows = hidden[path_indices, step_indices]

    weight = materialize_tensor(problem.head.weight)
    matmul = select_matmul(problem.backend, rows)
    z = matmul(weight, rows.T)
    if problem.head.bias is not None:
        z += problem.head.bias[:, None]

    max_abs_weights = torch.maximum(weight.amax(1), -weight.amin(1))
    rounding_errors = torch.outer(_ROUNDING_STEP * max_abs_weights, rows.norm(dim=1))
    near_zero_fraction = (rounding_errors / (rounding_errors + z.abs())).nanmean()
    rms_values = [tensor.norm() / tensor.numel() ** 0.5 for tensor in (z, problem.y0, problem.dw)]
    return torch.stack([near_zero_fraction, *rms_values])


def _build_settings_key(problem: ClosedFormProblem, candidates: Sequence[Precision]) -> tuple[object, ...]:
    """Returns the values that must be equal for two calls to share a measurement."""
    generator = problem.generator
    coefficients = [generator.a, generator.b, generator.kappa]
    if isinstance(problem.process, LinearProcess):
        coefficients += [problem.process.reversion, problem.process.volatility]
    norms = tuple(float(value.detach().norm()) if isinstance(value, Tensor) else value for value in coefficients)

    tensors = [problem.x0, problem.dw, problem.context, *problem.list_trunk_parameters(), *problem.head.parameters()]
    requires_grad = tuple(tensor is not None and tensor.requires_grad for tensor in tensors)
    layer_modes = tuple((type(layer), getattr(layer, "training", None)) for layer in problem.trunk)
    return tuple(candidates), problem.backend, problem.grid.times, layer_modes, norms, requires_grad


@dataclass
class _Measurement:
    precision: Precision
    settings_key: tuple[object, ...]
    summary: Tensor
    use_count: int = 0

    def is_valid_for(self, settings_key: tuple[object, ...], summary: Tensor) -> bool:
        if self.use_count >= _MAX_REUSE_COUNT or settings_key != self.settings_key:
            return False
        return torch.allclose(summary, self.summary, rtol=_SUMMARY_TOLERANCE, atol=0, equal_nan=True)


# The last measurement for each head, keyed by `torch.is_grad_enabled()`.
_measurements = WeakKeyDictionary[nn.Linear, dict[bool, _Measurement]]()
_assumed_layers = ContextVar[tuple[Layer, ...]]("assumed_layers", default=())


@contextmanager
def assume_precision(z_net: Layer) -> Iterator[None]:
    """In the block, `fused_euler` runs `z_net` in the requested `precision` without measuring its errors.

    It then never synchronizes with the GPU, so a CUDA graph can capture it. The caller is responsible for the error
    bounds: `train` checks them by calling `BSDEGen.running_precision` between steps.

    Example:
        >>> model = BSDEGen(ModelConfig(shape=(2,), time_steps=20), precision="int8")
        >>> model.precision = model.running_precision(8)
        >>> with assume_precision(model.z_net):
        ...     x_final, y_final = model(model.draw_x0(8))
    """
    token = _assumed_layers.set((*_assumed_layers.get(), *list_layers(z_net)))
    try:
        yield
    finally:
        _assumed_layers.reset(token)


def is_precision_assumed(head: nn.Linear) -> bool:
    """Whether this call is inside `assume_precision` for the network that ends in `head`."""
    return any(layer is head for layer in _assumed_layers.get())


def select_precision(
    problem: ClosedFormProblem, candidates: Sequence[Precision], x: Tensor, hidden: Tensor
) -> Precision:
    """Returns one of `candidates` or "full". It reuses the head's last measurement while the operands stay similar."""
    if is_precision_assumed(problem.head):
        return candidates[0]
    if hidden.is_cuda and torch.cuda.is_current_stream_capturing():
        return "full"  # a graph replay cannot measure, and the weights may change between replays
    settings_key = _build_settings_key(problem, candidates)
    summary = _summarize_operands(problem, hidden).cpu()
    head_measurements = _measurements.setdefault(problem.head, {})
    measurement = head_measurements.get(torch.is_grad_enabled())
    if measurement is None or not measurement.is_valid_for(settings_key, summary):
        # User code must not run twice, so the sample reuses its results.
        precomputed_x = None if type(problem.process) is LinearProcess else x
        precomputed_hidden = None if all(map(is_rowwise, problem.trunk)) else hidden
        precision = measure_precision(problem, candidates, precomputed_x, precomputed_hidden)
        measurement = _Measurement(precision, settings_key, summary)
        head_measurements[torch.is_grad_enabled()] = measurement
    measurement.use_count += 1
    return measurement.precision
