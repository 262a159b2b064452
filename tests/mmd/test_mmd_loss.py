"""`MMDLoss`, and the cached term of its reference."""

import copy
from functools import partial

import pytest
import torch
from mmd.helpers import assert_all_close, assert_close, compute_reference_weightings, record_pair_sums

from bsdegen_fast import (
    MMDLoss,
    fused_mmd,
    median_distance,
    rms_distance,
)
from bsdegen_fast.interfaces.mmd import ONLY_XX, Blocks
from bsdegen_fast.reference.mmd import reference_mmd
from bsdegen_fast.testing.bounds import MMD_TOLERANCE
from bsdegen_fast.testing.mmd import (
    PAPER_BANDWIDTHS,
    compute_value_and_gradients,
)


def test_loss_without_reference_equals_fused_mmd():
    x = torch.randn(7, 3)
    y = torch.randn(5, 3)
    weights = torch.rand(5)
    options = {"kernel": "imq", "bandwidths": [1, 2], "unbiased": True}
    assert MMDLoss(**options)(x, y, y_weights=weights) == fused_mmd(x, y, y_weights=weights, **options)


@pytest.mark.parametrize(("kernel", "d"), [("rbf", 3), ("multiscale", 20), ("polynomial", 3)])
@pytest.mark.parametrize("weighted_sample", ["", "x", "y"])
def test_loss_with_reference_matches_formula(target, kernel, d, weighted_sample):
    x = torch.randn(9, d, device=target.device)
    y = torch.randn(12, d, device=target.device) + 1
    x_weights = x[:, 0].abs() if weighted_sample == "x" else None
    y_weights = y[:, 0].abs() if weighted_sample == "y" else None
    options = {"kernel": kernel, "bandwidths": PAPER_BANDWIDTHS.get(kernel), "unbiased": True}
    loss = MMDLoss(reference=y, reference_weights=y_weights, backend=target.backend, **options)
    reference = partial(reference_mmd, y=y, y_weights=y_weights, **options)
    actual = compute_value_and_gradients(loss, x=x, x_weights=x_weights)
    expected = compute_value_and_gradients(reference, x=x, x_weights=x_weights)
    assert_all_close(actual, expected)


def test_reference_term_is_computed_once(monkeypatch):
    y = torch.randn(50_000, 2)
    loss = MMDLoss("energy", reference=y)
    calls = record_pair_sums(monkeypatch)
    values = [float(loss(y[:100] + shift)) for shift in (0, 1, 2)]
    launches = [(pairs.x.shape[1], pairs.blocks) for pairs, _ in calls]
    assert launches == [(50_000, ONLY_XX)] + [(100, Blocks(yy=False))] * 3
    assert 0 < values[0] < 0.1 < values[1] < values[2]


def test_median_bandwidth_depends_only_on_reference():
    x = 10 * torch.randn(8, 3)
    y = torch.randn(9, 3)
    expected = fused_mmd(x, y, "laplace", bandwidths=median_distance(y))
    torch.testing.assert_close(MMDLoss("laplace", bandwidths="median", reference=y)(x), expected)


def test_default_bandwidths_depend_only_on_reference():
    x = 10 * torch.randn(8, 3)
    y = torch.randn(9, 3)
    expected = fused_mmd(x, y, bandwidths=rms_distance(y) * torch.tensor([0.25, 0.5, 1, 2]))
    loss = MMDLoss(reference=y)
    torch.testing.assert_close(loss(x), expected)
    torch.testing.assert_close(loss(x, x_weights=torch.ones(1, 8)), expected[None])


def test_weightings_bandwidth_depends_only_on_reference():
    (x, y) = torch.randn(2, 7, 3)
    (a, b) = torch.rand(2, 2, 7)
    actual = MMDLoss("imq", bandwidths="median", reference=y, reference_weights=b)(5 * x, x_weights=a)
    assert_close(actual, compute_reference_weightings(5 * x, y, a, b, kernel="imq", bandwidths=median_distance(y)))


def test_reference_term_follows_changed_settings():
    x = torch.randn(8, 3)
    y = torch.randn(9, 3)
    original = y.clone()
    loss = MMDLoss("rbf", bandwidths=torch.tensor([1.0]), reference=y)
    y.zero_()
    torch.testing.assert_close(loss(x), fused_mmd(x, original, "rbf", bandwidths=1))
    loss.bandwidths.data *= 2
    torch.testing.assert_close(loss(x), fused_mmd(x, original, "rbf", bandwidths=2))
    loss.load_state_dict({"bandwidths": torch.tensor([3.0])})
    loss.unbiased = True
    torch.testing.assert_close(copy.deepcopy(loss)(x), fused_mmd(x, original, "rbf", bandwidths=3, unbiased=True))
    loss(x)
    torch.testing.assert_close(loss.double()(x), reference_mmd(x, original, "rbf", bandwidths=3, unbiased=True))


def test_reference_term_follows_in_place_changes():
    x = torch.randn(8, 3)
    y = torch.randn(9, 3)
    weights = torch.ones(9)
    loss = MMDLoss("rbf", reference=y, reference_weights=weights)
    loss.bandwidths = [1.0]
    loss(x)
    loss.bandwidths[0] = 3.0
    torch.testing.assert_close(loss(x), fused_mmd(x, y, "rbf", bandwidths=3))
    for buffer, original in zip(loss.buffers(), (y, weights), strict=True):
        buffer[0] = original[0] = 5
        torch.testing.assert_close(loss(x), fused_mmd(x, y, "rbf", bandwidths=3, y_weights=weights))


@pytest.mark.parametrize("kernel", ["laplace", "polynomial"])
def test_padded_reference_matches_unpadded(kernel):
    x, y = torch.randn(2, 8, 3) + 1000
    padded = MMDLoss(kernel, reference=torch.cat([0 * y, y]), reference_weights=torch.arange(16) >= 8)
    torch.testing.assert_close(padded(x), MMDLoss(kernel, reference=y)(x), rtol=MMD_TOLERANCE, atol=0)


def test_shared_reference_accepts_weights_for_each_problem():
    x = torch.randn(3, 8, 2)
    y = torch.randn(9, 2)
    weights = torch.rand(3, 9)
    loss = MMDLoss("rbf", bandwidths=1.0, reference=y, reference_weights=weights, batched=True)
    for value, problem, y_weights in zip(loss(x), x, weights, strict=True):
        assert_close(value, reference_mmd(problem, y, "rbf", bandwidths=1.0, y_weights=y_weights))


def test_bandwidth_gradient_cancels_before_rounding():
    x, y = torch.randn(2, 1000, 4)
    loss = MMDLoss("rbf", bandwidths=torch.nn.Parameter(torch.tensor([3.0])), reference=y, unbiased=True)
    loss(x).backward()
    expected = compute_value_and_gradients(partial(fused_mmd, x, y, "rbf", unbiased=True), bandwidths=loss.bandwidths)
    torch.testing.assert_close(loss.bandwidths.grad, expected["bandwidths"], rtol=1e-6, atol=0)


def test_bandwidth_gradient_includes_reference_term():
    x = torch.randn(8, 3)
    y = torch.randn(9, 3)
    loss = MMDLoss("rbf", bandwidths=torch.nn.Parameter(torch.tensor([1.0, 2.0])), reference=y)
    optimizer = torch.optim.SGD(loss.parameters(), lr=1)
    for _ in range(2):
        with torch.no_grad():
            loss(x)
        optimizer.zero_grad()
        loss(x).backward()
        expected = compute_value_and_gradients(reference_mmd, x=x, y=y, kernel="rbf", bandwidths=loss.bandwidths)
        torch.testing.assert_close(loss.bandwidths.grad, expected["bandwidths"])
        optimizer.step()


def test_assigned_reference_replaces_copy_and_median():
    x, first, second = torch.randn(3, 9, 4)
    loss = MMDLoss("rbf", bandwidths="median", reference=first)
    loss(x)
    loss.reference = 2 * second
    assert loss(x) == MMDLoss("rbf", bandwidths="median", reference=2 * second)(x)
    weights = torch.rand(9)
    loss.reference_weights = weights
    assert loss(x) == MMDLoss("rbf", bandwidths="median", reference=2 * second, reference_weights=weights)(x)


def test_trainable_reference_raises():
    with pytest.raises(ValueError, match="gets no gradient"):
        MMDLoss(reference=torch.nn.Parameter(torch.randn(3, 2)))
