"""The precisions of the |Z| matmuls, their error bounds, and the candidates among them for a problem."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from ..backends import Backend, resolve_backend
from ..backends.euler import HEAD
from ..torch_internals import mark_constant_result
from .coefficients import is_zero
from .equations import LinearGenerator, LinearProcess, Process

Precision = Literal["full", "half", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)  # from the highest to the lowest


class RelativeErrors(NamedTuple):
    value: float  # of Y_T
    gradient: float  # the largest among all gradients


# The bounds that docs/precision.md guarantees.
ERROR_BOUNDS: dict[Precision, RelativeErrors] = {
    "half": RelativeErrors(value=1e-3, gradient=1e-2),
    "int8": RelativeErrors(value=3e-3, gradient=2e-2),
}

# Rounding flips the signs of the entries of Z nearest to 0, and the gradient's error falls as 1/√N. With fewer steps
# than these, even an untrained network exceeds the bound, so the precision is not measured.
_MIN_STEPS = {
    torch.float32: 0,
    torch.float16: 4,
    torch.bfloat16: 32,
    torch.int8: 32,
    torch.int7: 64,  # type: ignore[attr-defined]
}
_MIN_Z_ENTRIES = 2**16  # in a smaller Z a single flipped sign matters, and the matmul time is negligible
_MAX_HEAD_WIDTH = 2**16  # a longer sum of byte products could overflow int32


def list_allowed_precisions(allowed: Precision) -> tuple[Precision, ...]:
    """Returns the precisions from `allowed` up to "full"."""
    count = PRECISIONS.index(allowed) + 1
    return tuple(reversed(PRECISIONS[:count]))


@mark_constant_result
def _list_native_precisions(
    device: torch.device, backend: Backend, steps: float, allowed: Precision
) -> tuple[Precision, ...]:
    """Returns the allowed precisions that `device` has instructions for and that suit `steps`, from the lowest."""
    formats = HEAD.get_module(resolve_backend(backend, device)).native_formats(device)
    precisions = list_allowed_precisions(allowed)
    return tuple(name for name in precisions if name in formats and steps >= _MIN_STEPS[formats[name]])


def fastest_precision(
    device: torch.device | str, backend: Backend = "auto", steps: float = 200, allowed: Precision = "int8"
) -> Precision:
    """Returns the lowest precision, down to `allowed`, that `device` has instructions for and that suits `steps`."""
    return _list_native_precisions(torch.device(device), backend, steps, allowed)[0]


def _has_learned_coefficient(process: LinearProcess | Process, generator: LinearGenerator) -> bool:
    """Whether κ, Λ or Σ requires a gradient."""
    coefficients = [generator.kappa]
    if isinstance(process, LinearProcess):
        coefficients += [process.reversion, process.volatility]
    return any(isinstance(coefficient, Tensor) and coefficient.requires_grad for coefficient in coefficients)


def list_candidate_precisions(
    allowed: Precision,
    backend: Backend,
    head: nn.Linear,
    process: LinearProcess | Process,
    generator: LinearGenerator,
    batch: int,
    steps: int,
) -> tuple[Precision, ...]:
    """Returns the precisions below "full" that may run if their measured errors are in bounds, from the lowest."""
    if allowed == "full" or head.weight.dtype != torch.float32 or is_zero(generator.kappa):
        return ()
    z_entry_count = batch * steps * head.out_features
    if z_entry_count < _MIN_Z_ENTRIES or head.in_features > _MAX_HEAD_WIDTH:
        return ()
    if _has_learned_coefficient(process, generator):
        return ()  # its gradient is a sum that may cancel, so one measurement does not predict the next
    native_precisions = _list_native_precisions(head.weight.device, backend, steps, allowed)
    return native_precisions[:-1]  # without "full"
