"""Compares a backend's primitives with PyTorch's, on a probe."""

import torch

from bsdegen_fast.backends import import_backend_module
from bsdegen_fast.backends.euler import HEAD
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.testing.bounds import HEAD_TOLERANCES, PRIMITIVE_TOLERANCES


def get_tolerance(operation, probe, backend, device):
    if operation != "head":
        return PRIMITIVE_TOLERANCES[operation]
    dtype = HEAD.get_module(backend).native_formats(device)[probe.precision]
    return HEAD_TOLERANCES[str(dtype) if dtype.is_floating_point else "int"]


@torch.no_grad()
def assert_agrees(operation, probe, backend, device="cpu"):
    device = torch.device(device)
    tolerance = get_tolerance(operation, probe, backend, device)
    actual = probe.run(import_backend_module(backend, operation), device)
    expected = probe.run(import_backend_module("torch", operation), device)
    errors = [compute_relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error <= tolerance for error in errors), (probe, errors)
