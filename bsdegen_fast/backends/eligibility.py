"""Decides whether a kernel may run: on these tensors, under the active tracers, and on this machine.

A kernel reads raw memory. Some kinds of tensor do not hold their values there, and a tracer cannot record a kernel.
"""

import importlib.util
import os
from functools import cache
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from ..interfaces.image import MIN_FROZEN_BATCH
from ..torch_internals import is_dispatch_tracing, is_functorch_active, is_zero_tensor
from .cpp import build
from .registry import Backend, import_backend_module

Library = Literal["euler", "mmd", "image"]  # the C++ libraries, each of which is built at its first use

_MIN_TRITON_CAPABILITY = (8, 0)  # on older GPUs Triton does not use the tensor cores, and cuBLAS does
_MAX_CAUSE_LENGTH = 200  # characters of Triton's error that a message quotes
_RESIDUAL_CHANNEL_MULTIPLE = 16  # two AVX2 vectors, the width of the register tile in csrc/image_residual.cpp

_reported_backends: set[Backend] = set()  # those whose replacement by PyTorch has been reported


def materialize_tensor(tensor: Tensor) -> Tensor:
    """Returns `tensor` with its values in its storage.

    Autograd creates zero tensors that have no storage, and views whose negation is deferred.
    """
    if is_zero_tensor(tensor):
        return tensor.clone()
    return tensor.resolve_neg() if tensor.is_neg() else tensor  # the test is faster than the dispatch


def is_tracing() -> bool:
    """Whether torch.compile, torch.export, torch.jit.trace, make_fx or fake tensors are recording this call."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_dispatch_tracing()


def has_readable_storage(*tensors: Tensor | None) -> bool:
    """Whether a kernel may read `tensors` directly, because no tracer or subclass has to intercept the operation."""
    return not is_tracing() and has_plain_storage(*tensors)


def has_plain_storage(*tensors: Tensor | None) -> bool:
    """Whether no tensor is a subclass, sparse or on the meta device. torch.compile can trace this check."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.layout is not torch.strided:
            return False
    return True


def can_launch_kernel(*tensors: Tensor | None) -> bool:
    """As `has_readable_storage`, and also outside any torch.func transform, whose tensors are wrappers."""
    return has_readable_storage(*tensors) and not is_functorch_active()


@cache
def _get_triton_launch_failure(device: torch.device) -> str | None:
    """Launches a trivial kernel, and returns why that failed, or None.

    At first use Triton builds its launcher with the system's C compiler, and needs a ptxas that supports the GPU.
    """
    start = torch.empty(1, 1, dtype=torch.float32, device=device)
    try:
        import_backend_module("triton", "x_path").forward(start, start[None], start)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers raise many unrelated types
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line[:_MAX_CAUSE_LENGTH]
        return f"Triton cannot launch a kernel, for which it needs a C compiler and Python.h ({cause})"
    return None


def _get_unavailable_reason(
    backend: Backend, device: torch.device, dtype: torch.dtype, library: Library, entry_points: tuple[str, ...]
) -> str | None:
    """Returns why `backend` cannot run on tensors of `device` and `dtype`, or None if it can."""
    if backend == "torch":
        return None
    if dtype != torch.float32:
        return f"it computes in float32, and the input is {dtype}"
    if backend == "cpp":
        if device.type != "cpu":
            return f"it needs CPU tensors, and the input is on {device}"
        return build.get_unavailable_reason(library, entry_points)
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda":
        return _get_triton_launch_failure(device)
    if os.environ.get("TRITON_INTERPRET") != "1":
        return f"it needs CUDA tensors (or TRITON_INTERPRET=1), and the input is on {device}"
    return None


def _select_default_backend(
    device: torch.device, dtype: torch.dtype, library: Library, entry_points: tuple[str, ...]
) -> Backend:
    """Resolves "auto". The first fallback to PyTorch is reported if kernels exist for this device type and `dtype`."""
    is_cuda = device.type == "cuda"
    preferred: Backend = "triton" if is_cuda else "cpp"
    reason: str | None
    if is_cuda and torch.cuda.get_device_capability(device) < _MIN_TRITON_CAPABILITY:
        reason = "Triton supports no GPU before sm_80"
    else:
        reason = _get_unavailable_reason(preferred, device, dtype, library, entry_points)
    if reason is None:
        return preferred
    if dtype == torch.float32 and device.type in ("cpu", "cuda") and preferred not in _reported_backends:
        _reported_backends.add(preferred)
        build.print_notice(f"using the slower PyTorch backend: {reason}")
    return "torch"


@cache
def resolve_backend(
    backend: Backend,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    library: Library = "euler",
    entry_points: tuple[str, ...] = (),
) -> Backend:
    """Returns the backend that runs an operation of the C++ `library` on tensors of `device` and `dtype`.

    "cpp" can run only if the units of `entry_points` build. They must cover the operation's backward pass too,
    because that cannot change its backend. Those in the library's base unit may be omitted.

    Raises:
        ValueError: if `backend` is unknown, or names a backend that cannot run.
    """
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, not {backend!r}")
    if backend == "auto":
        return _select_default_backend(device, dtype, library, entry_points)
    reason = _get_unavailable_reason(backend, device, dtype, library, entry_points)
    if reason is not None:
        raise ValueError(f"backend={backend!r} cannot run: {reason}")
    return backend


def can_run_image_kernel(backend: Backend, *tensors: Tensor) -> bool:
    """Whether a float32 image kernel may run on `tensors`. Only the C++ backend has image kernels."""
    if not can_launch_kernel(*tensors) or torch.is_autocast_enabled("cpu"):
        return False
    for tensor in tensors:
        if not tensor.is_cpu or tensor.dtype != torch.float32 or tensor.numel() == 0:
            return False
    return resolve_backend(backend, tensors[0].device, library="image") == "cpp"


def _can_run_winograd_kernel(backend: Backend, x: Tensor, weight: Tensor, entry_point: str) -> bool:
    """These kernels are limited to AVX2, because with AVX-512 they have not been timed against torch's convolution."""
    if not can_run_image_kernel(backend, x, weight) or torch.backends.cpu.get_cpu_capability() != "AVX2":
        return False
    if resolve_backend(backend, x.device, library="euler") != "cpp":  # its matmul transforms the weight
        return False
    return resolve_backend(backend, x.device, library="image", entry_points=(entry_point,)) == "cpp"


def can_run_residual_kernel(backend: Backend, x: Tensor, weight: Tensor) -> bool:
    """Whether the fused residual block may run on x, of shape (batch, C, H, W)."""
    has_supported_shape = x.shape[1] % _RESIDUAL_CHANNEL_MULTIPLE == 0
    return has_supported_shape and _can_run_winograd_kernel(backend, x, weight, "residual")


def can_run_frozen_kernel(backend: Backend, x: Tensor, weight: Tensor) -> bool:
    """Whether the kernels of a frozen convolution may run on x, of shape (batch, C, H, W)."""
    has_supported_shape = x.dim() == 4 and len(x) >= MIN_FROZEN_BATCH
    return has_supported_shape and _can_run_winograd_kernel(backend, x, weight, "frozen_winograd")


def can_run_convolution_kernel(backend: Backend, x: Tensor, weight: Tensor) -> bool:
    """Whether the kernel for a convolution's weight gradient in bfloat16 may run. It needs AVX-512 BF16."""
    if not can_launch_kernel(x, weight):
        return False
    if not x.is_cpu or x.dim() != 4 or x.numel() == 0 or weight.dtype != torch.float32:
        return False
    if resolve_backend(backend, x.device, library="image") != "cpp":
        return False
    entry_point = "convolution_weight_gradient"
    if not build.has_function("image", entry_point):
        return False
    return resolve_backend(backend, x.device, library="image", entry_points=(entry_point,)) == "cpp"
