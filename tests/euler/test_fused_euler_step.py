"""Compares `fused_euler_step` with the literal float64 step."""

from functools import partial

import pytest
import torch

from bsdegen_fast import LinearGenerator, LinearProcess, fused_euler_step
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.reference.euler import reference_step

TOLERANCE = 1e-5
STEP_LENGTH = 0.05


def draw_operands(batch, d_x, d_y, d_w):
    """Returns x, y, z and dw."""
    shapes = [(batch, d_x), (batch, d_y), (batch, d_y, d_w), (batch, d_w)]
    return [torch.randn(shape) for shape in shapes]


def make_leaves(tensors, device, dtype):
    return [tensor.to(device, dtype).detach().requires_grad_() for tensor in tensors]


def test_step_passes_gradcheck():
    leaves = make_leaves(draw_operands(batch=2, d_x=3, d_y=4, d_w=3), "cpu", torch.float64)
    assert torch.autograd.gradcheck(partial(fused_euler_step, h=0.1), leaves)


@pytest.mark.parametrize(("batch", "d_y", "d_w"), [(1, 1, 1), (3, 70, 5), (9, 33, 32), (2, 5, 33), (2, 3, 150)])
def test_step_matches_reference(batch, d_y, d_w, target):
    x, y, _, dw = draw_operands(batch, d_w, d_y, d_w)
    nonzero_mask = torch.rand(batch, d_y, d_w) > 0.1
    z = torch.randn(batch, d_w, d_y).mT * nonzero_mask  # not contiguous, and with exact zeros

    def compute_results(step, device, dtype):
        leaves = make_leaves([x, y, z, dw], device, dtype)
        x_next, y_next = step(*leaves, STEP_LENGTH)
        loss = x_next.square().sum() + y_next.square().sum()
        return [x_next, y_next, *torch.autograd.grad(loss, leaves)]

    actual = compute_results(partial(fused_euler_step, backend=target.backend), target.device, torch.float32)
    expected = compute_results(reference_step, "cpu", torch.float64)
    assert max(map(compute_relative_error, actual, expected)) < TOLERANCE


DIAGONAL_EQUATIONS = {
    "numbers": {
        "process": LinearProcess(0.5, 2),
        "generator": LinearGenerator(0.3, 0.7, -2),
    },
    "diagonals": {
        "process": LinearProcess([1, 2, 3], [0.5, 1, 2]),
        "generator": LinearGenerator([1, 0, -1], [3, 2, 1], [0.5, 0, 2]),
    },
}


@pytest.mark.parametrize("target", ["triton"], indirect=True)
@pytest.mark.parametrize(("name", "d_w"), [("numbers", 2), ("numbers", 5), ("diagonals", 3)])
def test_diagonal_step_launches_one_kernel_per_pass(name, d_w, target, monkeypatch):
    from bsdegen_fast.kernels import linear_step

    operands = draw_operands(batch=4, d_x=3, d_y=3, d_w=d_w)
    output_gradients = torch.randn(2, 4, 3)

    def compute_results(step, device, dtype):
        leaves = make_leaves(operands, device, dtype)
        outputs = step(*leaves, STEP_LENGTH, **DIAGONAL_EQUATIONS[name])
        gradients = torch.autograd.grad(outputs, leaves, list(output_gradients.to(device, dtype)))
        return [*outputs, *gradients]

    triton_step = partial(fused_euler_step, backend="triton")
    actual = compute_results(triton_step, target.device, torch.float32)
    expected = compute_results(reference_step, "cpu", torch.float64)
    assert max(map(compute_relative_error, actual, expected)) < TOLERANCE

    kernel_names = []
    monkeypatch.setattr(linear_step, "launch", lambda kernel, *_, **__: kernel_names.append(kernel.fn.__name__))
    compute_results(triton_step, target.device, torch.float32)
    assert kernel_names == ["_linear_step_forward_kernel", "_linear_step_backward_kernel"]
