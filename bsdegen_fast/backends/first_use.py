"""Checks each Triton configuration once on the current GPU, because compilers have miscompiled such kernels."""

import warnings
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**22  # limits each float64 copy to 32 MB


class Probe[P](Hashable, Protocol):
    """A small problem that launches the same compiled kernels as the real one. Equal probes share one check."""

    @property
    def tolerance(self) -> float:
        """The largest relative error that rounding can cause."""

    def run(self, primitives: P, device: torch.device) -> Sequence[Tensor]:
        """Returns every output of `primitives`, on inputs drawn from a private, seeded generator."""


def draw_seeded_normal(device: torch.device, *shapes: Sequence[int]) -> list[Tensor]:
    """Draws a probe's inputs, without changing the global random state."""
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, device=device, dtype=torch.float32) for shape in shapes]


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns ‖actual − expected‖ / ‖expected‖ in float64, or 0 if the two are equal."""
    actual, expected = torch.broadcast_tensors(actual.detach(), expected.detach())
    squared_error = torch.zeros((), dtype=torch.float64, device=actual.device)
    squared_norm = torch.zeros_like(squared_error)
    actual_chunks = actual.flatten().split(_CHUNK_ELEMENTS)
    expected_chunks = expected.flatten().split(_CHUNK_ELEMENTS)
    for actual_chunk, expected_chunk in zip(actual_chunks, expected_chunks, strict=True):
        expected_chunk = expected_chunk.to(actual.device, torch.float64)
        squared_error += (actual_chunk.double() - expected_chunk).square().sum()
        squared_norm += expected_chunk.square().sum()
    if squared_error == 0:
        return 0.0
    return float(squared_error / squared_norm) ** 0.5


@cache
def find_fault(probe: Probe, candidate: Hashable, reference: Hashable, device: torch.device) -> str | None:
    """Runs `probe` on two backend modules, and describes how `candidate` fails, or returns None."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        expected_outputs = probe.run(reference, device)
        try:
            actual_outputs = probe.run(candidate, device)
            output_pairs = zip(actual_outputs, expected_outputs, strict=True)
            relative_errors = [compute_relative_error(actual, expected) for actual, expected in output_pairs]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers raise many unrelated types
            return f"{probe} failed to compile or run on {device}: {error}"
    for relative_error in relative_errors:
        if not relative_error <= probe.tolerance:  # also true for NaN
            return f"{probe} differs from PyTorch by {relative_error:.1e} on {device}"
    return None


@cache
def check_triton_kernel(
    probe: Probe, candidate: Hashable, reference: Hashable, device: torch.device, required: bool
) -> bool:
    """Returns whether `candidate` passes `probe`. On a failure it raises if `required`, and otherwise warns once."""
    fault = find_fault(probe, candidate, reference, device)
    if fault is None:
        return True
    if required:
        raise RuntimeError(f"backend='triton' cannot run: {fault}")
    warnings.warn(f"Using the PyTorch backend, because Triton's {fault}", RuntimeWarning, stacklevel=2)
    return False
