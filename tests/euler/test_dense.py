"""The C++ kernels that run a whole small network, alone or with the closed form, match the literal loop."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad

from bsdegen_fast import MLP, LinearGenerator, LinearProcess, fused_euler
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.reference.euler import reference_euler
from bsdegen_fast.testing.euler import Problem

TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4


def evaluate_nonlinear_generator(t, x, y, z):
    return y.sin() - z.square().sum(-1) / 2


def compute_results(solver, net, inputs, needs_x0=False, **options):
    """Returns X_N, Y_N plus 2, whose relative error is well defined, and the gradients as one vector."""
    x0, y0, dw = (tensor.clone() for tensor in inputs)
    leaves = [y0.requires_grad_(), *net.parameters()]
    if needs_x0:
        leaves.append(x0.requires_grad_())
    x, y = solver(x0, y0, net, dw, **options)
    gradients = torch.autograd.grad((y + 2).square().sum(), leaves)
    return x, y + 2, torch.cat([gradient.flatten() for gradient in gradients])


@given(
    batch=st.sampled_from([1, 5, 37]),
    steps=st.sampled_from([1, 7, 20, 101]),
    d_x=st.sampled_from([1, 3, 8, 17]),
    d_w=st.sampled_from([1, 3, 8, 17]),
    d_y=st.integers(1, 2),
    widths=st.lists(st.sampled_from([40, 1, 13, 32, 70]), min_size=1, max_size=3),
    activation=st.sampled_from(["gelu", "relu", "silu", "tanh"]),
    variant=st.sampled_from(["one kernel", "one kernel", "x0 gradient", "nonlinear"]),
)
def test_dense_kernels_match_literal_loop(batch, steps, d_x, d_w, d_y, widths, activation, variant):
    torch.manual_seed(0)
    net = MLP([d_x + 1, *widths, d_y * d_w], activation, dropout=0)
    inputs = Problem(batch=batch, steps=steps, d_y=d_y, d_w=d_w, d_x=d_x).draw_inputs()
    options = {
        "needs_x0": variant == "x0 gradient",
        "process": LinearProcess(0.5, 0.7),
        "generator": evaluate_nonlinear_generator if variant == "nonlinear" else LinearGenerator(b=0.3, kappa=-0.2),
        "times": [(n / steps) ** 1.5 for n in range(steps + 1)],
    }
    actual = compute_results(fused_euler, net, inputs, **options)
    reference_net = copy.deepcopy(net)[:].double()
    expected = compute_results(reference_euler, reference_net, [tensor.double() for tensor in inputs], **options)
    x_error, y_error, gradient_error = map(compute_relative_error, actual, expected)
    assert x_error < TOLERANCE
    assert y_error < TOLERANCE
    assert gradient_error < GRADIENT_TOLERANCE

    del options["needs_x0"]
    x0, y0, dw = inputs
    with torch.no_grad():
        _, y = fused_euler(x0, y0, net, dw, **options)
    assert compute_relative_error(y + 2, expected[1]) < TOLERANCE


@pytest.mark.parametrize("generator", [LinearGenerator(), evaluate_nonlinear_generator], ids=["linear", "nonlinear"])
def test_dense_kernels_have_second_derivatives(generator):
    net = nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 40), nn.Tanh(), nn.Linear(40, 6))
    x0, y0, dw = Problem(batch=5, steps=3, d_y=2, d_w=3).draw_inputs()
    leaves = [y0.requires_grad_(), *net.parameters()]

    def compute_second_derivatives(solver):
        _, y = solver(x0, y0, net, dw, generator=generator)
        gradients = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), leaves)

    actual = compute_second_derivatives(fused_euler)
    expected = compute_second_derivatives(reference_euler)
    assert max(map(compute_relative_error, actual, expected)) < GRADIENT_TOLERANCE


def test_one_kernel_route_differentiates_y0_of_frozen_network():
    net = MLP([4, 9, 3]).requires_grad_(False)
    x0, y0, dw = Problem(batch=5, steps=4, d_y=1, d_w=3).draw_inputs()
    x, y = fused_euler(x0, y0.requires_grad_(), net, dw)
    (grad_y0,) = torch.autograd.grad(y.sum(), y0)
    assert not x.requires_grad
    torch.testing.assert_close(grad_y0, torch.full_like(y0, 1.25**4))


def test_one_kernel_route_confines_nan_to_its_sample():
    x0, y0, dw = Problem(batch=9, steps=5, d_y=2, d_w=3).draw_inputs()
    dw[4, 1, 2] = torch.nan
    x, y = fused_euler(x0, y0, MLP([4, 9, 6], "relu"), dw)
    assert x.isnan().nonzero().tolist() == [[4, 2]]
    assert y.isnan().nonzero().tolist() == [[4, 0], [4, 1]]


def test_one_kernel_route_creates_graph_from_transposed_gradient():
    net = MLP([4, 9, 6], dropout=0)
    x0, y0, dw = Problem(batch=5, steps=1, d_y=2, d_w=3).draw_inputs()
    grad_y = torch.randn(2, 5).T

    def compute_gradient(solver):
        _, y = solver(x0, y0, net, dw)
        return torch.autograd.grad(y, net[0].weight, grad_y, create_graph=True)[0]

    assert compute_relative_error(compute_gradient(fused_euler), compute_gradient(reference_euler)) < GRADIENT_TOLERANCE


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # torch calls it to load its forward-mode formulas
@pytest.mark.parametrize("dual_name", ["x0", "dw"])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_forward_mode_raises_instead_of_dropping_the_tangent(dual_name, is_opaque):
    net = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 3))
    x0, y0, dw = Problem(batch=5, steps=4, d_y=1, d_w=3).draw_inputs()
    tensors = {"x0": x0, "y0": y0, "dw": dw}
    with forward_ad.dual_level():
        tensors[dual_name] = forward_ad.make_dual(tensors[dual_name], torch.ones_like(tensors[dual_name]))
        with pytest.raises(NotImplementedError, match="forward mode"):
            fused_euler(z_net=(lambda rows: net(rows)) if is_opaque else net, **tensors)
