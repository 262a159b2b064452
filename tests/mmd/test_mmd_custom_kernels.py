"""Kernels that are functions of r²."""

from functools import partial

import pytest
import torch
from mmd.helpers import assert_close, assert_functions_match

from bsdegen_fast import MMDLoss, fused_mmd
from bsdegen_fast.reference.mmd import reference_mmd
from bsdegen_fast.testing.memory import measure_added_bytes


class LearnedKernel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.tensor(0.3))

    def forward(self, squared):
        return (-self.rate * squared).exp()


def test_module_kernel_receives_gradients(small_tiles):
    x, y = torch.randn(2, 20, 3)
    loss = MMDLoss(LearnedKernel(), reference=y + 1)
    (actual,) = torch.autograd.grad(loss(x), loss.kernel.rate)
    (expected,) = torch.autograd.grad(reference_mmd(x, y + 1, loss.kernel), list(loss.parameters()))
    assert_close(actual, expected)


def test_product_of_gaussians_on_layers_equals_one_gaussian(target, small_tiles):
    def compute_joint_mmd(x, y):
        def compute_kernel(first, second):
            return (-first / 2).exp() * (-second / 2).exp()

        return fused_mmd(x.split([2, 3], 1), y.split([2, 3], 1), compute_kernel, backend=target.backend)

    x, y = torch.randn(2, 11, 5, device=target.device)
    assert_functions_match(compute_joint_mmd, partial(reference_mmd, kernel="rbf", bandwidths=1), x=x, y=y)


@pytest.mark.parametrize("statistic", [torch.mean, torch.median, torch.max, lambda r2: r2.mean(2, keepdim=True)])
@pytest.mark.parametrize("row_count", [5, 600])
def test_non_elementwise_kernel_raises(statistic, row_count):
    x, y = torch.randn(2, row_count, 64)
    with pytest.raises(ValueError, match="must be elementwise"):
        fused_mmd(x, y, lambda squared: (-squared / statistic(squared)).exp())


def test_custom_kernel_memory_is_linear_in_rows():
    x, y = torch.randn(2, 4000, 3).requires_grad_()
    fused_mmd(x[:600], y[:600], torch.cos).backward()
    matrix_bytes = 4 * 8000**2
    assert measure_added_bytes(lambda: fused_mmd(x, y, lambda r2: 1 / (1 + r2)).backward(), x.device) < matrix_bytes / 2
