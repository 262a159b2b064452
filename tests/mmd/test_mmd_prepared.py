"""The prepared route: its one autograd node, its caches, and the gradients that its backward pass consumes."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from mmd.helpers import assert_close, assert_functions_match
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from bsdegen_fast import MMDLoss, fused_mmd
from bsdegen_fast.backends.cpp import binding
from bsdegen_fast.interfaces.mmd import KERNELS
from bsdegen_fast.mmd import loss
from bsdegen_fast.mmd.settings import has_bandwidths
from bsdegen_fast.reference.mmd import reference_mmd

RULES = [2.0, None, "mean", "median"]


def draw_samples(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True), torch.randn(shape, dtype=dtype) + 1


@pytest.mark.parametrize("bandwidths", RULES)
@pytest.mark.parametrize(("has_reference", "weights"), [(False, None), (True, None), (True, torch.arange(9.0))])
def test_call_is_one_node_and_one_kernel(monkeypatch, bandwidths, has_reference, weights):
    x, y = draw_samples(9, 2, 3)
    mmd = MMDLoss(bandwidths=bandwidths, reference=y if has_reference else None, reference_weights=weights)
    call = partial(mmd, x) if has_reference else partial(mmd, x, y)
    call()
    addressed_tensors = []
    get_data_pointer = binding._get_data_pointer

    def record_tensor(tensor, type_code):
        addressed_tensors.append(tensor)
        return get_data_pointer(tensor, type_code)

    monkeypatch.setattr(binding, "_get_data_pointer", record_tensor)
    value = call()
    assert value.grad_fn.next_functions[0][0].variable is x
    assert sum(tensor.data_ptr() == x.data_ptr() for tensor in addressed_tensors) == 1


@pytest.mark.parametrize("bandwidths", RULES)
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_images_match_reference(backend, batched, bandwidths):
    x = torch.randn(3, 7, 2, 5)
    y = torch.randn(3, 7, 2, 5) + 1
    compute_problem = partial(reference_mmd, bandwidths=bandwidths)

    def compute_expected(x, y):
        return torch.stack(list(map(compute_problem, x, y))) if batched else compute_problem(x, y)

    mmd = partial(fused_mmd, bandwidths=bandwidths, batched=batched, backend=backend)
    assert_functions_match(mmd, compute_expected, x=x, y=y)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("unbiased", [False, True])
def test_batch_of_weighted_references_matches_reference(kernel, unbiased):
    y = torch.randn(3, 70, 20) + 1
    weights = torch.rand(3, 70) * torch.tensor([[1e-3], [1], [1e3]])
    weights[1, ::2] = 0
    bandwidths = torch.tensor([[3.0, 50], [5, 6], [40, 80]]) if has_bandwidths(kernel) else None
    padded_y = y.masked_fill(weights[:, :, None] == 0, torch.nan)
    options = {"kernel": kernel, "unbiased": unbiased}
    mmd = MMDLoss(bandwidths=bandwidths, reference=padded_y, reference_weights=weights, batched=True, **options)

    def compute_expected(x):
        values = []
        for index, rows in enumerate(x):
            problem = {
                "y_weights": weights[index].to(x),
                "bandwidths": None if bandwidths is None else bandwidths[index],
            }
            values.append(reference_mmd(rows, y[index].to(x), **problem, **options))
        return torch.stack(values)

    assert_functions_match(mmd, compute_expected, x=torch.randn(3, 9, 20))


def test_tensors_of_bandwidths_share_a_plan_but_not_their_values():
    x, y = draw_samples(6, 4)
    loss._plan_call_with_cache.cache_clear()
    for bandwidths in ([1.0], [2.0, 3.0]):
        assert_close(fused_mmd(x, y, bandwidths=torch.tensor(bandwidths)), reference_mmd(x, y, bandwidths=bandwidths))
    assert loss._plan_call_with_cache.cache_info().hits == 1


def test_batch_scales_its_gradients_unless_all_factors_are_one():
    x, y = draw_samples(3, 6, 4)
    factors = torch.tensor([1.0, 2.0, 1.0])
    (gradient,) = torch.autograd.grad(fused_mmd(x, y, batched=True).sum(), x)
    (scaled_gradient,) = torch.autograd.grad(fused_mmd(x, y, batched=True), x, factors)
    assert gradient.all()
    assert torch.equal(scaled_gradient, gradient * factors[:, None, None])


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("scale", [1.0, -3.0])
def test_last_backward_pass_equals_retained_ones(batched, scale):
    x, y = draw_samples(3, 6, 4)
    value = fused_mmd(x, y, batched=batched)
    grad_output = torch.full_like(value, scale)
    (expected,) = torch.autograd.grad(value, x, grad_output, retain_graph=True)
    torch.autograd.grad(value, x, grad_output, retain_graph=True)[0].zero_()
    (actual,) = torch.autograd.grad(value, x, grad_output)
    assert expected.any()
    assert torch.equal(actual, expected)


def test_last_backward_pass_preserves_the_graph_of_an_earlier_gradient():
    x, y = draw_samples(6, 4)
    scale = torch.tensor(2.0, requires_grad=True)
    value = scale * fused_mmd(x, y)
    (gradient,) = torch.autograd.grad(value, x, create_graph=True)
    value.backward()
    (grad_scale,) = torch.autograd.grad(gradient.square().sum(), scale)
    assert_close(grad_scale, (2 * gradient.square().sum() / scale).detach())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_gradient_is_scaled_once(use_reentrant):
    x, y = draw_samples(6, 4)
    (gradient,) = torch.autograd.grad(fused_mmd(x, y), x)
    (2 * checkpoint(fused_mmd, x, y, use_reentrant=use_reentrant)).backward()
    assert torch.equal(x.grad, 2 * gradient)


def test_batched_and_traced_backward_passes_read_no_value():
    x, y = draw_samples(6, 4)
    (gradient,) = torch.autograd.grad(fused_mmd(x, y), x)
    (gradients,) = torch.autograd.grad(fused_mmd(x, y), x, torch.tensor([1.0, 2.0]), is_grads_batched=True)
    assert torch.equal(gradients, torch.stack([gradient, 2 * gradient]))

    value = fused_mmd(x, y)
    graph = make_fx(lambda grad_output: torch.autograd.grad(value, x, grad_output)[0])(torch.tensor(1.0))
    assert torch.equal(graph(torch.tensor(2.0)), 2 * gradient)


def test_second_derivatives_of_images_match_finite_differences():
    x, y = draw_samples(2, 3, 2, 2, dtype=torch.float64)
    mmd = partial(fused_mmd, kernel="rbf", bandwidths=2.0, batched=True)
    assert torch.autograd.gradgradcheck(mmd, (x, y.requires_grad_()), fast_mode=True)


def test_plan_cache_is_bounded_and_retains_no_argument():
    x, y = draw_samples(3, 2)
    for index in range(loss._MAX_CACHED_PLANS + 1):
        fused_mmd(x, y, bandwidths=1.0 + index)
    assert loss._plan_call_with_cache.cache_info().currsize == loss._MAX_CACHED_PLANS

    bandwidths = torch.ones(2)
    fused_mmd(x, y, bandwidths=bandwidths)
    references = [weakref.ref(tensor) for tensor in (x, y, bandwidths)]
    del x, y, bandwidths
    assert all(reference() is None for reference in references)


def test_threads_share_a_plan_but_no_buffer():
    samples = [draw_samples(150, 40) for _ in range(4)]

    def compute_gradient(sample):
        return torch.autograd.grad(fused_mmd(*sample), sample[0])[0]

    expected_gradients = [compute_gradient(sample) for sample in samples]
    with ThreadPoolExecutor(4) as executor:
        actual_gradients = list(executor.map(compute_gradient, samples * 10))
    for actual, expected in zip(actual_gradients, expected_gradients * 10, strict=True):
        assert_close(actual, expected)


def test_pooled_gradient_outlives_later_calls():
    x, y = draw_samples(256, 4, 2048)
    fused_mmd(x, y, batched=True).mean().backward()
    fused_mmd(y.requires_grad_(), x.detach(), batched=True).mean().backward()
    (expected,) = torch.autograd.grad(reference_mmd(x[-1], y[-1]) / len(x), x)
    assert_close(x.grad[-1], expected[-1])
