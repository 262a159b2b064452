"""Helpers for the code that torch.compile traces on the closed-form routes."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor

from ..backends import Backend, resolve_backend
from ..backends.eligibility import materialize_tensor
from ..torch_internals import mark_constant_result

_CACHE_SIZE = 4096  # results of each function


def is_compiling_graph() -> bool:
    """Whether torch.compile traces this call. Its graph may call the registered operators, unlike an exported one."""
    return torch.compiler.is_compiling() and not torch.compiler.is_exporting()


def materialize_operand(tensor: Tensor) -> Tensor:
    """`materialize_tensor`, except in a graph, where the dispatcher does the same for each operator's arguments."""
    return tensor if torch.compiler.is_compiling() else materialize_tensor(tensor)


def specialize_number[N: (int, float)](number: N) -> N:
    """Returns `number` as a constant of the graph. With `dynamic=True`, torch.compile would make it a symbol."""
    if not torch.compiler.is_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # imports SymPy, which is slow

    constant: Any = guard_scalar(number)
    return constant


def cache_constants[R](function: Callable[..., R]) -> Callable[..., R]:
    """Caches a function of hashable arguments that creates tensors. A compiled graph creates its own instead."""

    @lru_cache(maxsize=_CACHE_SIZE)
    def get_cached_result(*arguments: Any) -> R:
        with torch.inference_mode(False):  # a later call may save the tensors for a backward pass
            return function(*arguments)

    @wraps(function)
    def get_result(*arguments: Any) -> R:
        if torch.compiler.is_compiling():
            return function(*arguments)
        return get_cached_result(*arguments)

    return get_result


@mark_constant_result
def resolve_constant_backend(
    backend: Backend, device: torch.device, dtype: torch.dtype, entry_points: tuple[str, ...] = ()
) -> Backend:
    """`resolve_backend`, which torch.compile calls at compile time instead of tracing it."""
    return resolve_backend(backend, device, dtype, entry_points=entry_points)
