"""The default bandwidths, the median distance and the RMS distance follow the data's scale."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmd.helpers import BANDWIDTH_KERNELS, assert_matches_reference

from bsdegen_fast import BSDEGen, ModelConfig, fused_mmd, median_distance, rms_distance
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.backends.mmd import MMD
from bsdegen_fast.interfaces.mmd import Pairs
from bsdegen_fast.reference.mmd import compute_heuristic_bandwidth, reference_mmd
from bsdegen_fast.testing.bounds import MMD_TOLERANCE
from bsdegen_fast.testing.mmd import compute_value_and_gradients
from bsdegen_fast.training import LossSettings, PaperLoss

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")


@pytest.mark.parametrize("kernel", BANDWIDTH_KERNELS)
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_default_loss_is_scale_invariant(kernel, scale):
    x, y = torch.randn(2, 256, 512)
    assert fused_mmd(scale * x, scale * y, kernel) == pytest.approx(float(fused_mmd(x, y, kernel)), rel=1e-4)
    assert fused_mmd(scale * x, scale * (y + 1), kernel) > 10 * fused_mmd(scale * x, scale * y, kernel)


@pytest.mark.parametrize("scale", [0.01, 100])
def test_default_loss_recovers_shift(scale):
    x, y = scale * torch.randn(2, 64, 32)
    shift = torch.full((32,), 5.0, requires_grad=True)
    optimizer = torch.optim.SGD([shift], lr=5)
    for _ in range(60):
        optimizer.zero_grad()
        fused_mmd(x + scale * shift, y).backward()
        optimizer.step()
    assert shift.abs().max() < 0.7


@given(
    kernel=st.sampled_from(BANDWIDTH_KERNELS),
    backend=st.sampled_from(["cpp", "torch"]),
    d=st.sampled_from([1, 7, 40]),
    exponent=st.integers(-6, 6),
    seed=st.integers(0, 100),
)
def test_default_loss_matches_reference_on_duplicate_rows(kernel, backend, d, exponent, seed):
    torch.manual_seed(seed)
    rows = 10.0**exponent * torch.randn(12, d)
    x = rows[torch.randint(8, (20,))]
    y = rows[torch.randint(4, 12, (15,))]
    weights = torch.rand(20) * (torch.arange(20) % 4 > 0)
    assert_matches_reference(backend, x=x, y=y, kernel=kernel, x_weights=weights)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("n", "m", "d"), [(70, 3, 5), (0, 9, 70), (200, 101, 520)])
def test_rms_bandwidths_match_pairwise_distances(target, n, m, d, is_weighted):
    """The problems have a large offset, coinciding rows, and a distance above the limit."""
    pooled = torch.randn(3, n + m, d)
    pooled[0] += 1e4
    pooled[1] = pooled[1, 0].clone()
    pooled[2] *= 1e6
    is_counted = torch.arange(n + m) % 3 > 0 if is_weighted else torch.ones(n + m, dtype=torch.bool)
    rms = torch.pdist(pooled[0, is_counted].double()).square().mean().sqrt()
    pooled[:, ~is_counted] = 1e15
    x, y = pooled.to(target.device).split([n, m], dim=1)
    pairs = Pairs(x.contiguous(), y.contiguous(), None, None, x.new_tensor([[0.5, 2]]), "rbf")
    if is_weighted:
        weights = is_counted.to(x)
        pairs = pairs._replace(x_weights=weights[:n].repeat(3, 1), y_weights=weights[n:].repeat(3, 1))
    bandwidths = MMD.get_module(target.backend).compute_rms_bandwidths(pairs, (1e-3, 1e3)).cpu()
    expected = torch.tensor([rms, 1, math.nan])[:, None].float() * torch.tensor([0.5, 2])
    torch.testing.assert_close(bandwidths, expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(("d", "distinct_count"), [(2, 1), (2, 70), (40, 1), (40, 2), (40, 12)])
def test_heuristic_bandwidths_match_reference(target, d, distinct_count):
    row_count = max(distinct_count, 9)
    pooled = (
        torch.randn(row_count, d, device=target.device)[torch.arange(row_count).clamp_max(distinct_count - 1)] + 100
    )
    x = pooled[:5]
    y = pooled[5:]
    median = median_distance(x, y, backend=target.backend)
    assert compute_relative_error(median, compute_heuristic_bandwidth(pooled.double(), "median")) <= 1e-6
    assert compute_relative_error(rms_distance(x, y), compute_heuristic_bandwidth(pooled.double(), "mean")) <= 1e-5
    for heuristic in ("median", "mean") if distinct_count <= 2 else ("mean",):
        actual = compute_value_and_gradients(
            fused_mmd, x=x[:2], y=y[:4], kernel="imq", bandwidths=heuristic, backend=target.backend
        )
        expected = compute_value_and_gradients(reference_mmd, x=x[:2], y=y[:4], kernel="imq", bandwidths=heuristic)
        torch.testing.assert_close(actual, expected, rtol=MMD_TOLERANCE, atol=1e-7, check_dtype=False)


@pytest.mark.parametrize(("backend", "dtype"), [("cpp", torch.float32), ("torch", torch.float64)])
def test_median_distance_is_exact_for_large_batched_problems(backend, dtype):
    x = torch.randn(2, 500, 17, dtype=dtype) * torch.tensor([1e-3, 50.0])[:, None, None]
    expected = torch.stack([torch.pdist(problem.double()).median() for problem in x])[:, None]
    torch.testing.assert_close(median_distance(x, batched=True, backend=backend), expected.to(dtype), atol=0, rtol=1e-6)


@pytest.mark.parametrize(("heuristic", "distance"), [("median", median_distance), ("mean", rms_distance)])
def test_batched_distances_are_valid_bandwidths(heuristic, distance):
    x, y = torch.randn(2, 4, 6, 3)
    mmd = partial(fused_mmd, x, y, "rbf", batched=True)
    assert torch.equal(mmd(bandwidths=distance(x, y, batched=True)), mmd(bandwidths=heuristic))


@pytest.mark.parametrize(
    ("kernel", "bandwidths"),
    [
        ("multiscale", (0.2, 0.5, 0.9, 1.3)),
        ("rbf", (10**0.5, 15**0.5, 20**0.5, 50**0.5)),
        ("laplace", "median"),
        ("imq", "median"),
    ],
)
def test_paper_loss_keeps_bandwidths_of_stored_runs(kernel, bandwidths):
    x, y = torch.randn(2, 1, 16, 2)
    loss = PaperLoss(BSDEGen(ModelConfig(shape=(2,), time_steps=2)), y[0], LossSettings(kernel=kernel))
    assert loss.compute_mmd_terms(x, y)["mmd"] == fused_mmd(x[0], y[0], kernel, bandwidths=bandwidths, unbiased=True)
