"""`fused_mmd` in PyTorch's modes: compilation, torch.func, no_grad, inference_mode and the operator checks."""

from functools import partial

import pytest
import torch
from mmd.helpers import assert_close, assert_functions_match, compute_matern, record_pair_sums
from torch.autograd import forward_ad

from bsdegen_fast import MMDLoss, fused_mmd, rms_distance
from bsdegen_fast.interfaces.mmd import Blocks, RequiredGradients
from bsdegen_fast.mmd.distances import median_operator
from bsdegen_fast.mmd.pair_sum import pair_sum_operator
from bsdegen_fast.reference.mmd import reference_mmd
from bsdegen_fast.testing.mmd import compute_value_and_gradients


def test_inductor_compiles_one_graph_for_any_sizes():
    compiled = torch.compile(partial(fused_mmd, kernel="rbf", unbiased=True), fullgraph=True)
    for n in (300, 201, 333):  # the second makes n symbolic. U is small, so factors in float32 would show
        x = torch.randn(3, n).T
        y = torch.randn(310, 3)
        eager = compute_value_and_gradients(fused_mmd, x=x, y=y, kernel="rbf", unbiased=True)
        with torch.compiler.set_stance("fail_on_recompile" if n == 333 else "default"):
            torch.testing.assert_close(compute_value_and_gradients(compiled, x=x, y=y), eager, rtol=1e-6, atol=0)


@pytest.mark.parametrize("options", [{"kernel": "laplace"}, {"bandwidths": "mean"}, {"kernel": "polynomial"}, {}])
def test_options_trace_as_one_graph(options):
    torch.compiler.reset()
    tensors = {"x": torch.randn(2, 6, 3), "y": torch.randn(2, 5, 3), "x_weights": torch.rand(6)}
    if not options:
        tensors["bandwidths"] = torch.tensor([1.0, 2.0])
    mmd = partial(fused_mmd, batched=True, unbiased=bool(options), **options)
    compiled = torch.compile(mmd, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compute_value_and_gradients(compiled, **tensors), compute_value_and_gradients(mmd, **tensors)
    )
    assert compiled(**tensors | {"x_weights": -torch.ones(6).requires_grad_()}).isnan().all()


def test_tiled_route_traces_as_one_graph():
    def sum_variants(x, y, a):
        return (
            fused_mmd(x, y, "rbf", bandwidths=2, x_weights=a)
            + fused_mmd(x, y, compute_matern)
            + fused_mmd(x, y, "linear")
        )

    tensors = {"x": torch.randn(6, 3), "y": torch.randn(5, 3), "a": torch.rand(2, 6)}
    assert_functions_match(torch.compile(sum_variants, fullgraph=True, backend="aot_eager"), sum_variants, **tensors)


def test_loss_with_reference_traces_as_one_graph():
    x, y = torch.randn(2, 6, 3)
    compiled = torch.compile(MMDLoss("imq", reference=y), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(
            compute_value_and_gradients(compiled, x=x), compute_value_and_gradients(MMDLoss("imq", reference=y), x=x)
        )


def test_float_bandwidth_can_change_between_compiled_calls():
    torch.compiler.reset()
    x, y = torch.randn(2, 6, 3)
    compiled = torch.compile(lambda sigma: fused_mmd(x, y, bandwidths=sigma), fullgraph=True, backend="aot_eager")
    for step in range(12):  # more than torch would compile graphs for
        torch.testing.assert_close(compiled(1 + step / 3), fused_mmd(x, y, bandwidths=1 + step / 3))


def test_compiled_loss_reads_reference_term_but_never_stores_it(monkeypatch):
    torch.compiler.reset()
    x, y = torch.randn(2, 6, 3)
    loss = MMDLoss("laplace", reference=y)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        inferred = compiled(x)
    torch.testing.assert_close(compute_value_and_gradients(loss, x=x)["value"], inferred)
    calls = record_pair_sums(monkeypatch)
    torch.testing.assert_close(compiled(x), inferred)
    assert [pairs.blocks for pairs, _ in calls] == [Blocks(yy=False)]
    next(loss.buffers()).mul_(3)
    assert compiled(x).isnan()
    torch.testing.assert_close(loss(x), MMDLoss("laplace", reference=3 * y)(x))
    torch.testing.assert_close(compiled(x), loss(x))


REFERENCE_LOSS = MMDLoss(reference=torch.linspace(-1, 1, 88).view(11, 8))

DOCUMENTED_CALLS = {
    "default": fused_mmd,
    "median": lambda x, y: fused_mmd(x, y, "rbf", bandwidths="median", unbiased=True),
    "weighted mean": lambda x, y: fused_mmd(x, y, "rbf", bandwidths="mean", x_weights=x[:, 0].relu()),
    "weighted median": lambda x, y: fused_mmd(x, y, "imq", bandwidths="median", x_weights=x[:, 0].relu()),
    "scaled distance": lambda x, y: fused_mmd(x, y, "laplace", bandwidths=rms_distance(x, y) * torch.ones(2)),
    "energy": lambda x, y: fused_mmd(x, y, "energy"),
    "polynomial": lambda x, y: fused_mmd(x, y, "polynomial", unbiased=True),
    "linear": lambda x, y: fused_mmd(x, y, "linear"),
    "one y": lambda x, y: fused_mmd(x.view(-1, 4, 2), y[:, :2], batched=True),
    "weightings": lambda x, y: fused_mmd(x, y, "rbf", x_weights=x.T[:3].abs(), y_weights=y.T[:3].abs()),
    "custom kernel": lambda x, y: fused_mmd(x, y, compute_matern),
    "reference": lambda x, y: REFERENCE_LOSS(x),
}


@pytest.mark.parametrize("name", DOCUMENTED_CALLS)
def test_documented_call_compiles_once_for_any_row_count(name):
    torch.compiler.reset()
    call = DOCUMENTED_CALLS[name]
    compiled = torch.compile(call, dynamic=True, fullgraph=True, backend="eager")
    for row_count in (20, 33, 1100):
        x = torch.randn(row_count, 8)
        y = torch.randn(row_count + 9, 8)
        expected = call(x, y)
        with torch.compiler.set_stance("default" if row_count == 20 else "fail_on_recompile"):
            torch.testing.assert_close(compiled(x, y), expected)


def vmap_over_x(function):
    return torch.vmap(function, (0, None, None))


def sum_vmapped_squares(function, *tensors):
    return vmap_over_x(function)(*tensors).square().sum()


# Each takes a function of (x, y, x_weights) and those tensors, with a batch of x. It returns a sequence of tensors.
TRANSFORMS = {
    "grad": lambda f, x, *others: torch.func.grad(f, (0, 1, 2))(x[0], *others),
    "vmap": lambda f, *tensors: [vmap_over_x(f)(*tensors)],
    "vmap of grad": lambda f, *tensors: vmap_over_x(torch.func.grad(f, (0, 1, 2)))(*tensors),
    "grad of vmap": lambda f, *tensors: torch.func.grad(partial(sum_vmapped_squares, f), (0, 1))(*tensors),
    "autograd of vmap": lambda f, x, *others: torch.autograd.grad(
        sum_vmapped_squares(f, x.requires_grad_(), *others), x
    ),
    "mixed second derivative": lambda f, x, *others: [torch.func.jacrev(torch.func.grad(f), 1)(x[0], *others)],
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_torch_func_transform_matches_reference(target, name):
    tensors = [tensor.to(target.device) for tensor in (torch.randn(3, 5, 2), torch.randn(4, 2) + 1, torch.rand(5))]
    kernels = ["rbf"]
    if target.backend != "triton":
        kernels += ["energy", "polynomial", "linear", lambda r2: 1 / (1 + r2)]

    def apply_transform(mmd, **options):
        return TRANSFORMS[name](lambda x, y, weights: mmd(x, y, x_weights=weights, **options), *tensors)

    for kernel in kernels:
        results = apply_transform(fused_mmd, kernel=kernel, backend=target.backend)
        for actual, expected in zip(results, apply_transform(reference_mmd, kernel=kernel), strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize("bandwidths", ["median", "mean"])
@pytest.mark.filterwarnings("error:There is x_weights performance drop")
def test_vmap_supports_heuristic_bandwidths_and_checks_weights(bandwidths):
    x = torch.randn(3, 5, 2)
    y = torch.randn(3, 4, 2)
    weights = torch.rand(3, 5) * (torch.arange(5) > 0)

    def compute_mmd(x, y, x_weights, batched=False):
        return fused_mmd(x, y, "rbf", bandwidths=bandwidths, x_weights=x_weights, batched=batched).sum()

    expected = compute_value_and_gradients(partial(compute_mmd, y=y, x_weights=weights, batched=True), x=x)["x"]
    assert_close(torch.vmap(torch.func.grad(compute_mmd))(x, y, weights), expected)
    with pytest.raises(ValueError, match="x_weights must be finite"):
        torch.vmap(compute_mmd)(x, y, -weights)


def test_transform_leaves_no_wrapped_tensor_in_caches():
    x, y = torch.randn(2, 13, 3)
    expected = reference_mmd(x, y, bandwidths=0.321).float()
    for mmd in (partial(fused_mmd, y=y, bandwidths=0.321), MMDLoss(bandwidths=0.321, reference=y)):
        torch.func.grad(mmd)(x)
        torch.testing.assert_close(mmd(x), expected)


@pytest.mark.parametrize("dual_name", ["x", "y", "x_weights", "bandwidths"])
def test_forward_mode_raises(dual_name):
    tensors = {"x": torch.randn(6, 3), "y": torch.randn(5, 3), "x_weights": torch.rand(6), "bandwidths": torch.ones(1)}
    expected = fused_mmd(**tensors)
    with forward_ad.dual_level():
        assert fused_mmd(**tensors) == expected
        tensors[dual_name] = forward_ad.make_dual(tensors[dual_name], torch.ones_like(tensors[dual_name]))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            fused_mmd(**tensors)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_operators_pass_opcheck(backend):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(2, 4, 3, device=device, requires_grad=True)
    y = torch.randn(2, 5, 3, device=device, requires_grad=True)
    weights = [torch.rand(2, rows, device=device, requires_grad=True) for rows in (4, 5)]
    bandwidths = torch.ones(1, 2, device=device, requires_grad=True)
    factors = torch.ones(1, 3, dtype=torch.float64, device=device, requires_grad=True)
    arguments = (x, y, *weights, bandwidths, factors, "rbf", False, [1] * 3, [1] * 4, backend)
    assert set(torch.library.opcheck(pair_sum_operator, arguments).values()) == {"SUCCESS"}
    assert set(torch.library.opcheck(median_operator, (x.detach(), y.detach(), None, backend)).values()) == {"SUCCESS"}


def test_inference_mode_call_does_not_break_training(target):
    x, y = torch.randn(2, 11, 3, device=target.device)
    with torch.inference_mode():
        loss = MMDLoss("rbf", bandwidths="mean", reference=y, backend=target.backend)
    for mmd in (loss, partial(fused_mmd, y=y, bandwidths=0.123, backend=target.backend)):
        with torch.inference_mode():
            inferred = mmd(x=x)
        assert compute_value_and_gradients(mmd, x=x)["value"] == inferred


def test_only_required_gradients_are_computed(monkeypatch):
    calls = record_pair_sums(monkeypatch)
    x = torch.randn(5, 2, requires_grad=True)
    y = torch.randn(5, 2)
    sigma = torch.ones(1, requires_grad=True)
    fused_mmd(x, y)
    fused_mmd(y, x)
    fused_mmd(y, y, bandwidths=sigma)
    with torch.no_grad():
        assert not fused_mmd(x, y).requires_grad
    assert [needs for _, needs in calls] == [
        RequiredGradients(x=True),
        RequiredGradients(y=True),
        RequiredGradients(bandwidths=True),
        RequiredGradients(),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_result_supports_in_place_operations_and_repeated_backward(dtype):
    x = torch.randn(5, 2, dtype=dtype, requires_grad=True)
    loss = fused_mmd(x, x.detach() + 1, unbiased=True)
    (gradient,) = torch.autograd.grad(loss, x, retain_graph=True)
    loss *= 2
    loss.backward(retain_graph=True)
    loss.backward()
    assert loss.dtype == dtype
    assert torch.equal(x.grad, 4 * gradient)
