"""Selects the module that supplies an operation's primitives."""

from dataclasses import dataclass

import torch

from .eligibility import resolve_backend
from .first_use import Probe, check_triton_kernel
from .registry import Backend, import_backend_module

_fallback_operations: set[str] = set()  # those that run in PyTorch because Triton failed a probe


@dataclass(frozen=True)
class Operation[P]:
    """The modules called `name` in all backends. P is the protocol that they implement."""

    name: str

    def get_module(self, backend: Backend) -> P:
        """Returns the module of `backend`, which must not be "auto"."""
        return import_backend_module(backend, self.name)

    def primitives(
        self, backend: Backend, like: torch.Tensor, probe: Probe[P], entry_points: tuple[str, ...] = ()
    ) -> P:
        """Returns the module for tensors such as `like`.

        On a GPU, Triton must first match PyTorch on `probe`. On a CPU, the C++ `entry_points` must build.
        """
        resolved_backend = resolve_backend(backend, like.device, like.dtype, entry_points=entry_points)
        module = self.get_module(resolved_backend)
        if resolved_backend != "triton" or not like.is_cuda:
            return module
        reference = self.get_module("torch")
        if check_triton_kernel(probe, module, reference, like.device, required=backend == "triton"):
            return module
        _fallback_operations.add(self.name)
        return reference


def describe_backend(backend: Backend, device: torch.device) -> str:
    """Names the backend that runs, and the operations that have fallen back to PyTorch so far."""
    resolved_backend = resolve_backend(backend, device)
    if resolved_backend != "triton" or not _fallback_operations:
        return resolved_backend
    notes = []
    for name in sorted(_fallback_operations):
        notes.append("head, which has float16 for int8" if name == "head" else name)
    return f"{resolved_backend} (torch for {'; '.join(notes)})"
