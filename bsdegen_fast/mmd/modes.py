"""Checks and constants that work in each execution mode: eager, traced, in a CUDA graph, or under torch.func."""

from functools import lru_cache

import torch
from torch import Tensor

from ..backends.eligibility import can_launch_kernel, is_tracing, materialize_tensor
from ..interfaces.mmd import is_capturing
from ..torch_internals import is_forward_ad_active, is_functorch_active


def is_eager(tensor: Tensor, *others: Tensor | None) -> bool:
    """Whether the host can read these tensors, and can cache a tensor created now, which no graph or transform owns."""
    return can_launch_kernel(tensor, *others) and not is_capturing(tensor)


def needs_operator(*tensors: Tensor | None) -> bool:
    """Whether a tracer, a tensor subclass, torch.func or forward-mode AD has to see each operation on `tensors`."""
    return not can_launch_kernel(*tensors) or is_forward_ad_active()


def is_symbolic(tensor: Tensor) -> bool:
    """Whether `tensor` has no values yet: it is a meta tensor, or a traced graph or a CUDA graph is being recorded."""
    return is_tracing() or tensor.is_meta or is_capturing(tensor)


def make_readable(tensor: Tensor) -> Tensor:
    """Returns `tensor` as a kernel can read it. In a traced graph, the operator's dispatch resolves lazy tensors."""
    if is_tracing():
        return tensor.contiguous()
    return materialize_tensor(tensor).contiguous()


def may_require_grad(tensor: Tensor) -> bool:
    """Whether autograd or any enclosing torch.func transform may request the gradient in `tensor`."""
    while not tensor.requires_grad and not is_tracing():
        unwrapped = torch.func.debug_unwrap(tensor, recurse=False)
        if unwrapped is tensor:
            break
        tensor = unwrapped
    return tensor.requires_grad


def is_known_true(condition: Tensor) -> bool:
    """Whether the host can see that all of `condition` is true, and under vmap in every problem."""
    if is_symbolic(condition):
        return False
    if is_functorch_active():
        condition = torch.func.debug_unwrap(condition)
    return bool(condition.all())


def require_all(condition: Tensor, values: Tensor, message: str) -> Tensor:
    """Returns `values` if all of `condition` is true. Otherwise raises `ValueError`, or in a graph returns NaN."""
    if is_symbolic(values):
        return torch.where(condition.all(), values, torch.nan)
    if not is_known_true(condition):
        raise ValueError(message)
    return values


def get_constant_row(values: tuple[float, ...], dtype: torch.dtype, device: torch.device, eager: bool) -> Tensor:
    """Returns `values` as a (1, count) tensor with no copy from the host. `eager` is the result of `is_eager`."""
    if eager:
        return _get_cached_row(values, dtype, device)
    return _create_row(values, dtype, device)  # a graph needs its own, which the cache cannot evict


@lru_cache(maxsize=256)
def _get_cached_row(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later call may save it for a backward pass
        return _create_row(values, dtype, device)


def _create_row(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    one = torch.ones(1, dtype=dtype, device=device)  # torch.full would compile a graph for each value
    return torch.stack([one * value for value in values], dim=1)
