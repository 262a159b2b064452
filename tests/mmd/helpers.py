"""Inputs and assertions that the MMD's tests share."""

from functools import partial

import torch

from bsdegen_fast import fused_mmd
from bsdegen_fast.backends.cpp import mmd as cpp_primitives
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.interfaces.mmd import Pairs
from bsdegen_fast.reference.mmd import reference_mmd
from bsdegen_fast.testing.bounds import MMD_TOLERANCE
from bsdegen_fast.testing.mmd import compute_relative_errors, compute_value_and_gradients

BANDWIDTH_KERNELS = ("multiscale", "rbf", "laplace", "imq")


def is_interpreted(target):
    """Triton's interpreter is slow, so it gets smaller problems."""
    return target == ("triton", "cpu")


def compute_matern(squared):
    """A custom kernel whose square root has no derivative at 0."""
    return (1 + squared.sqrt() / 4) * (-squared.sqrt() / 4).exp()


def get_bandwidths(kernel, d):
    return [0.5 * d**0.5, d**0.5] if kernel in BANDWIDTH_KERNELS else None


def draw_inputs(kernel, n, m, d, device="cpu", dtype=torch.float32):
    """Returns every differentiable argument of `fused_mmd`, with one close pair."""
    x = torch.randn(n, d)
    y = 1.5 * torch.randn(m, d) + 0.5
    y[0] = x[-1] + 0.05 * y[0]
    tensors = {"x": x, "y": y, "x_weights": torch.rand(n) + 0.1, "y_weights": torch.rand(m) + 0.1}
    if kernel in BANDWIDTH_KERNELS:
        tensors["bandwidths"] = torch.tensor([0.4, 1.1]) * d**0.5
    return {name: tensor.to(device, dtype) for name, tensor in tensors.items()}


def compute_reference_weightings(x, y, x_weights, y_weights, **options):
    weightings = zip(x_weights, y_weights, strict=True)
    return torch.stack([reference_mmd(x, y, x_weights=a, y_weights=b, **options) for a, b in weightings])


def record_pair_sums(monkeypatch):
    """Returns a list that receives (pairs, needs) for each later call of a C++ primitive that sums the blocks."""
    calls = []
    compute_pair_sums = cpp_primitives.compute_pair_sums
    compute_estimate = cpp_primitives.PreparedEstimate.compute_estimate

    def record_sums(pairs, factors, needs):
        calls.append((pairs, needs))
        return compute_pair_sums(pairs, factors, needs)

    def record_estimate(kernel, x, y, parameters, fixed_y, needs):
        spec = kernel.spec
        calls.append((Pairs(x.view(spec.x_shape), y.view(spec.y_shape), None, None, parameters, *spec.options), needs))
        return compute_estimate(kernel, x, y, parameters, fixed_y, needs)

    monkeypatch.setattr(cpp_primitives, "compute_pair_sums", record_sums)
    monkeypatch.setattr(cpp_primitives.PreparedEstimate, "compute_estimate", record_estimate)
    return calls


def assert_close(actual, expected):
    error = compute_relative_error(actual, expected)
    assert error <= MMD_TOLERANCE, error


def assert_all_close(actual, expected):
    """Compares two results of `compute_value_and_gradients`."""
    errors = compute_relative_errors(actual, expected)
    assert all(error <= MMD_TOLERANCE for error in errors.values()), errors


def assert_matches_reference(backend, **arguments):
    actual = compute_value_and_gradients(fused_mmd, backend=backend, **arguments)
    assert_all_close(actual, compute_value_and_gradients(reference_mmd, **arguments))


def assert_functions_match(function, reference, **tensors):
    """Compares their values, and the gradients of a sum that gives each value a different weight."""
    actual = compute_value_and_gradients(partial(_scale_by_index, function), **tensors)
    expected = compute_value_and_gradients(partial(_scale_by_index, reference), **tensors)
    assert_all_close(actual, expected)


def _scale_by_index(function, **tensors):
    value = function(**tensors)
    return value * torch.arange(1, value.numel() + 1, device=value.device).view(value.shape)
