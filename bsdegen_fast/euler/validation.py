"""The argument checks that `fused_euler` and `fused_euler_step` share."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..backends.eligibility import can_launch_kernel, has_plain_storage, is_tracing, materialize_tensor
from ..torch_internals import get_buffer_slots, get_parameter_slots, is_functorch_active
from .compilation import is_compiling_graph
from .equations import Generator, LinearGenerator, LinearProcess, Process

_PAPER_PROCESS = LinearProcess()
_PAPER_GENERATOR = LinearGenerator()


def _check_tensor(name: str, tensor: Tensor, labels: tuple[str, ...], sizes: dict[str, int]) -> None:
    """`labels` names the dimensions of `tensor`. `sizes` maps each label seen so far to its size, and is updated."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor")
    if tensor.ndim != len(labels) or 0 in tensor.shape:
        raise ValueError(f"{name} must have the non-empty shape ({', '.join(labels)}), not {tuple(tensor.shape)}")
    for label, size in zip(labels, tensor.shape, strict=True):
        expected_size = sizes.setdefault(label, size)
        if size != expected_size:
            raise ValueError(f"{name} has {label} = {size}, but the arguments before it have {expected_size}")


def validate_tensors(tensors: dict[str, Tensor], dimensions: dict[str, tuple[str, ...]]) -> dict[str, Tensor]:
    """Checks the shapes and devices of `tensors`, and converts them to their common dtype, which is at least float32.

    Args:
        tensors: the arguments by name.
        dimensions: the labels of each argument's dimensions. Equal labels require equal sizes.
    """
    sizes: dict[str, int] = {}
    dtype = torch.float32
    device = None
    for name, tensor in tensors.items():
        _check_tensor(name, tensor, dimensions[name], sizes)
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the arguments before it are on {device}")
        dtype = torch.promote_types(dtype, tensor.dtype)
    if is_tracing():
        return {name: tensor.to(dtype) for name, tensor in tensors.items()}
    return {name: materialize_tensor(tensor).to(dtype) for name, tensor in tensors.items()}


def resolve_equations(
    process: LinearProcess | Process | None, generator: Generator | None
) -> tuple[LinearProcess | Process, Generator]:
    """Replaces None with the paper's equation."""
    if process is None:
        process = _PAPER_PROCESS
    if generator is None:
        generator = _PAPER_GENERATOR
    return process, generator


def validate_equations(
    process: LinearProcess | Process | None, generator: Generator | None, x: Tensor, y: Tensor, dw: Tensor
) -> tuple[LinearProcess | Process, Generator]:
    """As `resolve_equations`, and checks the shapes of the coefficients."""
    process, generator = resolve_equations(process, generator)
    if isinstance(process, LinearProcess):
        process.check_shapes(x.shape[1], dw.shape[-1])
    if isinstance(generator, LinearGenerator):
        generator.check_shapes(x.shape[1], y.shape[1])
    return process, generator


def require_constant(name: str, value: object) -> None:
    """Rejects a time that requires a gradient, which the conversion to a Python float would silently drop."""
    if not torch.is_grad_enabled():
        return
    entries = value if isinstance(value, list | tuple) else [value]
    for entry in entries:
        if isinstance(entry, Tensor) and entry.requires_grad:
            raise ValueError(f"{name} must not require a gradient, since the scheme treats time as a constant")


def can_use_kernels(tensors: Iterable[Tensor], *equations: object) -> bool:
    """Whether kernels may read `tensors` and the coefficients of `equations`.

    If not, only torch's own operations may run, which tracers, torch.func transforms and tensor subclasses support.
    """
    operands = list(tensors)
    for equation in equations:
        if isinstance(equation, LinearProcess | LinearGenerator):
            operands += get_parameter_slots(equation).values()
            operands += get_buffer_slots(equation).values()
    if is_compiling_graph():  # the kernels then run as registered operators
        # Dynamo reports the type of an `nn.Buffer` as that class, unless it is detached.
        detached_operands = [tensor.detach() for tensor in operands if tensor is not None]
        return has_plain_storage(*detached_operands) and not is_functorch_active()
    return can_launch_kernel(*operands)
