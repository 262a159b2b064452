"""The validated arguments of one call of `fused_euler`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.eligibility import has_readable_storage
from ..backends.euler import DENSE_MLP_ENTRY_POINTS
from ..torch_internals import is_forward_ad_active
from .calibration import is_precision_assumed
from .compilation import is_compiling_graph, resolve_constant_backend
from .dense import DenseNetwork, run_dense_network
from .equations import Generator, LinearProcess, Process, has_closed_form
from .grid import TimeGrid, get_time_grid
from .mlp import run_layers
from .network import Layer, Network
from .precision import PRECISIONS, Precision, list_candidate_precisions
from .step import count_chunk_steps
from .validation import can_use_kernels, require_constant, validate_equations, validate_tensors

_DIMENSIONS = {
    "x0": ("batch", "d_X"),
    "y0": ("batch", "d_Y"),
    "dw": ("batch", "N", "d_W"),
    "context": ("batch", "d_C"),
}


@dataclass
class EulerProblem:
    """The input of `select_route` and of every solver. `fused_euler` documents the fields.

    The properties are lazy, so that a tracer, which takes the literal route, never inspects `z_net`.
    """

    x0: Tensor
    y0: Tensor
    z_net: Layer
    dw: Tensor
    context: Tensor | None
    process: LinearProcess | Process
    generator: Generator
    grid: TimeGrid
    precision: Precision
    drift_samples: int | None
    return_paths: bool
    backend: Backend
    can_use_kernels: bool

    @cached_property
    def network(self) -> Network:
        z_size = self.y0.shape[1] * self.dw.shape[2]
        return Network(self.z_net, z_size)

    @cached_property
    def candidate_precisions(self) -> tuple[Precision, ...]:
        """The precisions below "full" that the fused head may use, from the lowest."""
        head = self.network.head
        if self.precision == "full" or head is None or not has_closed_form(self.generator):
            return ()
        if is_compiling_graph() and not is_precision_assumed(head):
            return ()  # a compiled graph cannot measure errors, and the weights may change between its calls
        batch = self.dw.shape[0]
        steps = len(self.grid.lengths)
        return list_candidate_precisions(self.precision, self.backend, head, self.process, self.generator, batch, steps)

    def can_run_cpp(self, entry_points: tuple[str, ...] = ()) -> bool:
        """Whether the backend resolves to C++, and `entry_points` build."""
        return resolve_constant_backend(self.backend, self.x0.device, self.x0.dtype, entry_points) == "cpp"

    @property
    def has_constant_inputs(self) -> bool:
        """Whether the network's rows are (x, t) with no gradient, for a `LinearProcess` whose Λ and Σ are numbers."""
        process = self.process
        if type(process) is not LinearProcess or self.context is not None:
            return False
        if is_forward_ad_active():  # x0 or dw may have a tangent, which `requires_grad` does not report
            return False
        if torch.is_grad_enabled() and (self.x0.requires_grad or self.dw.requires_grad):
            return False
        return isinstance(process.reversion, float) and isinstance(process.volatility, float)

    @cached_property
    def dense_network(self) -> DenseNetwork | None:
        """The network as the arguments of the C++ kernels that run all of its layers, if they can."""
        network = self.network.dense
        if network is None or not self.can_run_cpp():
            return None
        in_features, _, _ = network.specs[0]
        d_c = 0 if self.context is None else self.context.shape[1]
        return network if in_features == self.x0.shape[1] + d_c + 1 else None

    def run_network(self, rows: Tensor) -> Tensor:
        """Applies all layers of `z_net` to `rows`, of shape (rows, features)."""
        network = self.dense_network
        is_readable = has_readable_storage(rows) and rows.dtype == torch.float32
        if network is not None and not network.is_narrow and is_readable and self.can_run_cpp(DENSE_MLP_ENTRY_POINTS):
            return run_dense_network(network, rows)
        return run_layers(self.network.layers, rows, self.backend)

    @property
    def chunk_steps(self) -> int:
        """The number of time steps whose Z a stepwise route may hold at once."""
        batch, _, d_w = self.dw.shape
        return count_chunk_steps(batch, self.y0.shape[1], d_w)

    @property
    def fits_one_chunk(self) -> bool:
        return self.dw.shape[1] <= self.chunk_steps


def build_problem(
    x0: Tensor,
    y0: Tensor,
    z_net: Layer,
    dw: Tensor,
    *,
    context: Tensor | None,
    process: LinearProcess | Process | None,
    generator: Generator | None,
    horizon: float,
    times: Sequence[float] | None,
    precision: Precision,
    drift_samples: int | None,
    return_paths: bool,
    backend: Backend,
) -> EulerProblem:
    """Validates the arguments of `fused_euler`, converts the tensors to one dtype and fills in the equations."""
    tensors = {"x0": x0, "y0": y0, "dw": dw}
    if context is not None:
        tensors["context"] = context
    tensors = validate_tensors(tensors, _DIMENSIONS)
    x0 = tensors["x0"]
    y0 = tensors["y0"]
    dw = tensors["dw"]
    process, generator = validate_equations(process, generator, x0, y0, dw)

    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
    if drift_samples is not None and (not isinstance(drift_samples, int) or drift_samples < 1):
        raise ValueError(f"drift_samples must be a positive integer or None, not {drift_samples!r}")
    require_constant("horizon", horizon)
    require_constant("times", times)
    grid = get_time_grid(int(dw.shape[1]), horizon, times)

    uses_kernels = can_use_kernels(tensors.values(), process, generator)
    if uses_kernels:
        resolve_constant_backend(backend, x0.device, x0.dtype)  # raises if `backend` cannot run, whatever the route

    return EulerProblem(
        x0=x0,
        y0=y0,
        z_net=z_net,
        dw=dw,
        context=tensors.get("context"),
        process=process,
        generator=generator,
        grid=grid,
        precision=precision,
        drift_samples=drift_samples,
        return_paths=return_paths,
        backend=backend,
        can_use_kernels=uses_kernels,
    )
