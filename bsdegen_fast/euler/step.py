"""The Euler step of Y from a stored Z, for any generator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.eligibility import has_readable_storage, materialize_tensor
from ..backends.euler import STEP, STEP_ENTRY_POINTS
from ..backends.first_use import draw_seeded_normal
from ..interfaces.euler import StepPrimitives
from .autograd import materialize_gradients
from .equations import Generator, LinearGenerator, get_result_shape, is_linear_generator

CHUNK_ELEMENTS = 2**24  # of Z in one chunk of time steps: 64 MiB in float32. A chunk has at least one step

# Heuristics for backend="auto" on a CPU, where torch's own operations are faster than a kernel call on a small Z.
_MAX_UNFUSED_ELEMENTS = 2**15  # a kernel runs only on a Z with more elements
_MIN_KERNEL_D_W = 4


@dataclass(frozen=True)
class StepProbe:
    d_y: int
    d_w: int
    rows: int = 5
    tolerance = 1e-5

    def run(self, primitives: StepPrimitives, device: torch.device) -> Sequence[Tensor]:
        z_shape = (self.rows, self.d_y, self.d_w)
        dw_shape = (self.rows, self.d_w)
        y_shape = (self.rows, self.d_y)
        z, dw, grad_noise, grad_magnitude = draw_seeded_normal(device, z_shape, dw_shape, y_shape, y_shape)
        # float16 values are exact in TF32, which the user may have enabled for PyTorch.
        z = z.half().float()
        dw = dw.half().float()
        noise, magnitude = primitives.forward(z, dw)
        grad_z = primitives.backward(z, dw, grad_noise, grad_magnitude)
        return noise, magnitude, grad_z


class _StepFunction(torch.autograd.Function):
    """Z ΔW and |Z| in one pass over Z, which has shape (rows, d_Y, d_W)."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, dw: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
        _, d_y, d_w = z.shape
        ctx.kernels = STEP.primitives(backend, z, StepProbe(d_y, d_w), STEP_ENTRY_POINTS)
        ctx.save_for_backward(z, dw)
        return ctx.kernels.forward(z, dw)

    @staticmethod
    @materialize_gradients
    def backward(ctx: Any, grad_noise: Tensor, grad_magnitude: Tensor) -> tuple[Tensor | None, ...]:
        z, dw = ctx.saved_tensors
        needs_z, needs_dw, _ = ctx.needs_input_grad
        grad_z = None
        if needs_z:
            # Only PyTorch's backward pass is differentiable.
            kernels = STEP.get_module("torch") if torch.is_grad_enabled() else ctx.kernels
            grad_z = kernels.backward(z, dw, grad_noise.contiguous(), grad_magnitude.contiguous())
        grad_dw = None
        if needs_dw:
            grad_dw = torch.bmm(grad_noise[:, None], z)[:, 0]
        return grad_z, grad_dw, None


def count_chunk_steps(batch: int, d_y: int, d_w: int) -> int:
    return max(1, CHUNK_ELEMENTS // (batch * d_y * d_w))


def reshape_z(output: object, y: Tensor, dw: Tensor) -> Tensor:
    """Checks the output of `z_net` for the rows of `dw`, and returns it as (rows, d_Y, d_W) in the dtype of `y`."""
    row_count, d_w = dw.shape
    d_y = y.shape[1]
    if not isinstance(output, Tensor):
        raise ValueError(f"z_net must return {d_y} × {d_w} values for each row, not a {type(output).__name__}")
    if output.shape not in ((row_count, d_y * d_w), (row_count, d_y, d_w)):
        raise ValueError(f"z_net must return {d_y} × {d_w} values for each row, not shape {tuple(output.shape)}")
    if output.dtype != y.dtype:
        output = output.to(y.dtype)
    return output.reshape(row_count, d_y, d_w)


def contract_z(z: Tensor, dw: Tensor, needs_magnitude: bool, backend: Backend | None) -> tuple[Tensor, Tensor | None]:
    """Returns Z ΔW and, if `needs_magnitude`, |Z|. With `backend=None`, only torch's own operations run."""
    is_small = backend == "auto" and z.is_cpu and (z.numel() <= _MAX_UNFUSED_ELEMENTS or z.shape[2] < _MIN_KERNEL_D_W)
    if backend is None or is_small or not has_readable_storage(z):
        noise = (z * dw.unsqueeze(1)).sum(2)
        return noise, z.abs().sum(2) if needs_magnitude else None
    noise, magnitude = _StepFunction.apply(materialize_tensor(z).contiguous(), dw.contiguous(), backend)
    return noise, magnitude if needs_magnitude else None


def call_generator(generator: Generator, t: float, x: Tensor, y: Tensor, z: Tensor) -> Tensor | float:
    f = generator(t, x, y, z)
    if isinstance(f, Tensor) and f.shape == y.shape:
        return f
    shape = get_result_shape(f, "the generator")
    if shape != ():
        raise ValueError(f"the generator must return a number or the shape of y, {tuple(y.shape)}, not {shape}")
    return f


def advance_y(
    y: Tensor,
    x: Tensor,
    z: Tensor,
    dw: Tensor,
    t: float,
    h: float,
    generator: Generator,
    is_linear: bool,
    backend: Backend | None,
) -> Tensor:
    """Returns Y − f h + Z ΔW. `is_linear` is `is_linear_generator(generator)`, which a loop can evaluate once."""
    noise, magnitude = contract_z(z, dw, is_linear, backend)
    if magnitude is None:
        f = call_generator(generator, t, x, y, z)
    else:
        f = cast(LinearGenerator, generator).evaluate_from_magnitude(x, y, magnitude)
    return torch.add(y + noise, f, alpha=-h)


def advance_y_over_steps(
    y: Tensor,
    x: Tensor,
    z: Tensor,
    dw: Tensor,
    times: Sequence[float],
    lengths: Sequence[float],
    generator: Generator,
    backend: Backend,
) -> list[Tensor]:
    """Returns Y after each of several steps, with one pass over their Z.

    `x` (rows, d_X), `z` (rows, d_Y, d_W) and `dw` (rows, d_W) concatenate one batch for each entry of `times`.
    """
    is_linear = is_linear_generator(generator)
    if len(times) == 1:  # skips `split`, whose backward pass is a copy
        return [advance_y(y, x, z, dw, times[0], lengths[0], generator, is_linear, backend)]
    batch = len(y)
    noise, magnitude = contract_z(z, dw, is_linear, backend)
    z_or_magnitude = z if magnitude is None else magnitude
    tensors_by_step = [rows.split(batch) for rows in (x, z_or_magnitude, noise)]
    y_steps = []
    for t, h, x_n, z_or_magnitude_n, noise_n in zip(times, lengths, *tensors_by_step, strict=True):
        f: Tensor | float
        if is_linear:
            f = cast(LinearGenerator, generator).evaluate_from_magnitude(x_n, y, z_or_magnitude_n)
        else:
            f = call_generator(generator, t, x_n, y, z_or_magnitude_n)
        y = torch.add(y + noise_n, f, alpha=-h)
        y_steps.append(y)
    return y_steps
