"""`MMDLoss` with `landmark_count`: the summary's accuracy, its sources of rows, and its execution modes."""

import copy
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from mmd.helpers import assert_all_close, assert_close, record_pair_sums
from torch.utils.data import DataLoader, TensorDataset

from bsdegen_fast import MMDLoss, median_distance, rms_distance
from bsdegen_fast.interfaces.mmd import KERNELS, Blocks
from bsdegen_fast.mmd import chunks
from bsdegen_fast.reference.mmd import reference_mmd
from bsdegen_fast.testing.mmd import compute_value_and_gradients


def compute_gradient(loss, x):
    return compute_value_and_gradients(loss, x=x)["x"]


def compute_gradient_error(loss, exact_loss, x):
    expected = compute_gradient(exact_loss, x)
    return float((compute_gradient(loss, x) - expected).norm() / expected.norm())


def compute_landmark_formula(loss, x, x_weights=None):
    """The documented value for an rbf kernel of bandwidth 2. The yy term always includes its diagonal."""

    def compute_gram(a, b):
        return ((a[:, None] - b).square().sum(2) / -8).exp()

    landmarks = loss.reference.to(x)
    a = loss.reference_weights.to(x) / loss.reference_weights.to(x).sum()
    w = x.new_ones(len(x)) if x_weights is None else x_weights
    pair_weights = torch.outer(w, w)
    if loss.unbiased:
        pair_weights = pair_weights - pair_weights.diag().diag()
    xx = (pair_weights * compute_gram(x, x)).sum() / pair_weights.sum()
    return xx - 2 * w @ compute_gram(x, landmarks) @ a / w.sum() + a @ compute_gram(landmarks, landmarks) @ a


def create_rbf_loss(d=3, **options):
    return MMDLoss("rbf", bandwidths=2.0, reference=torch.randn(300, d), landmark_count=12, **options)


def assert_same_summary(actual, expected):
    assert torch.equal(actual.reference, expected.reference)
    assert torch.equal(actual.reference_weights, expected.reference_weights)
    assert actual.bandwidths == expected.bandwidths
    assert actual.approximation_error == expected.approximation_error


@pytest.mark.parametrize("kernel", KERNELS)
def test_landmarks_beat_subsample_and_predict_their_error(kernel):
    x, y = (torch.randn(3512, 4) + 1).split([512, 3000])
    loss = MMDLoss(kernel, reference=y, landmark_count=128)
    exact_loss = MMDLoss(kernel, reference=y)
    subsample_loss = MMDLoss(kernel, bandwidths=loss.bandwidths, reference=y[:128])
    error = compute_gradient_error(loss, exact_loss, x)
    assert error < compute_gradient_error(subsample_loss, exact_loss, x) / 3
    assert loss.approximation_error / 3 < error < 3 * loss.approximation_error
    assert compute_gradient_error(loss, exact_loss, x + 1) < 0.02
    assert loss(x + 1).item() == pytest.approx(exact_loss(x + 1).item(), rel=0.02)


@pytest.mark.parametrize("unbiased", [False, True])
def test_landmark_loss_matches_formula(target, unbiased):
    loss = create_rbf_loss(d=20, unbiased=unbiased, backend=target.backend).to(target.device)
    tensors = {"x": torch.randn(9, 20, device=target.device), "x_weights": torch.rand(9, device=target.device)}
    expected = compute_value_and_gradients(partial(compute_landmark_formula, loss), **tensors)
    assert_all_close(compute_value_and_gradients(loss, **tensors), expected)


def test_step_pairs_x_only_with_itself_and_landmarks(monkeypatch):
    loss = create_rbf_loss()
    x = torch.randn(9, 3)
    loss(x)
    calls = record_pair_sums(monkeypatch)
    loss(x)
    assert [(pairs.y.shape[1], pairs.blocks) for pairs, _ in calls] == [(12, Blocks(yy=False))]
    assert sum(buffer.untyped_storage().nbytes() for buffer in loss.buffers()) == 12 * (3 + 1) * 4


def test_summary_depends_on_neither_source_nor_global_generator(monkeypatch, tmp_path):
    monkeypatch.setattr(chunks, "_BLOCK_ROWS", 64)
    y = torch.randn(200, 2)
    np.save(tmp_path / "y.npy", y.numpy())
    frame = pd.DataFrame(y.numpy(), columns=["a", "b"])
    buffer = torch.empty(10, 2)
    state = torch.get_rng_state()
    expected = MMDLoss(reference=y, landmark_count=8)
    assert torch.equal(torch.get_rng_state(), state)
    for source in (
        y.split([0, 150, 1, 49]),
        (buffer.copy_(chunk) for chunk in y.split(10)),
        DataLoader(TensorDataset(y, torch.arange(200)), batch_size=48),
        np.load(tmp_path / "y.npy", mmap_mode="r"),
        [frame[:70], frame[70:][["b", "a"]]],
    ):
        assert_same_summary(MMDLoss(reference=source, landmark_count=8), expected)


def test_summary_is_the_same_under_autocast():
    y = torch.randn(200, 2)
    with torch.autocast("cpu"):
        actual = MMDLoss(reference=y, landmark_count=8)
    assert_same_summary(actual, MMDLoss(reference=y, landmark_count=8))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_summary_is_as_accurate_in_any_units(scale):
    y = torch.randn(1000, 4)
    expected = MMDLoss(reference=y, landmark_count=32).approximation_error
    assert MMDLoss(reference=scale * y, landmark_count=32).approximation_error == pytest.approx(expected, rel=0.2)


def test_memory_map_is_not_copied_whole(tmp_path):
    np.save(tmp_path / "y.npy", torch.randn(200_000, 2).numpy())
    y = np.load(tmp_path / "y.npy", mmap_mode="r")
    MMDLoss("energy", reference=y[:9], landmark_count=2)  # the first call imports modules
    tracemalloc.start()  # it traces NumPy's allocations
    try:
        MMDLoss("energy", reference=y, landmark_count=2)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < y.nbytes / 2


def test_sorted_chunks_give_unbiased_summary():
    y = torch.randn(30_000).exp().sort().values
    loss = MMDLoss("imq", reference=iter(y.split(500)), landmark_count=32)
    assert loss.bandwidths == pytest.approx((rms_distance(y).item(),), rel=1e-5)
    assert (loss.reference @ loss.reference_weights).item() == pytest.approx(y.mean().item(), rel=0.02)


def test_median_bandwidth_of_sorted_chunks_is_unbiased(monkeypatch):
    monkeypatch.setattr("bsdegen_fast.mmd.landmarks._BANDWIDTH_SAMPLE_ROWS", 1000)
    monkeypatch.setattr(chunks, "_BLOCK_ROWS", 500)
    y = torch.randn(4000).sort().values
    loss = MMDLoss("rbf", bandwidths="median", reference=y.split(500), landmark_count=8)
    assert loss.bandwidths == pytest.approx((median_distance(y).item(),), rel=0.1)


def test_weighted_reference_ignores_rows_of_weight_zero():
    x = torch.randn(64, 2)
    y = torch.randn(2000, 2)
    weights = (1.5 * y[:, 0]).exp()
    weights[:500] = 0
    y[:500] = torch.nan
    loss = MMDLoss(reference=y.split(300), reference_weights=weights, landmark_count=64)
    assert compute_gradient_error(loss, MMDLoss(reference=y, reference_weights=weights), x) < 0.02


def test_dominant_row_keeps_its_landmark():
    x = torch.randn(64, 2)
    y = torch.randn(600, 2)
    weights = torch.ones(600)
    weights[0] = 1e6
    loss = MMDLoss(reference=y, reference_weights=weights, landmark_count=16)
    assert compute_gradient_error(loss, MMDLoss(reference=y, reference_weights=weights), x) < 0.02


@pytest.mark.parametrize("is_shared", [False, True])
def test_batched_references_have_separate_summaries(is_shared):
    x = torch.randn(2, 32, 2) + 2
    y = torch.randn(400, 2) if is_shared else torch.randn(2, 400, 2) * torch.tensor([1, 3]).view(2, 1, 1)
    weights = torch.rand(2, 400)
    weights[1, 5:] = 0  # fewer rows than landmarks
    options = {"reference_weights": weights, "batched": True}
    loss = MMDLoss(reference=y.split(150, dim=-2), landmark_count=48, **options)
    exact_loss = MMDLoss(reference=y, **options)
    torch.testing.assert_close(loss(x), exact_loss(x), rtol=0.02, atol=0)
    assert_close(loss(x)[1], exact_loss(x)[1])
    assert not loss.state_dict()


def test_batch_shares_one_summary():
    loss = create_rbf_loss(batched=True, unbiased=True)
    x = torch.randn(2, 9, 3) + 1
    assert_close(loss(x), torch.stack([compute_landmark_formula(loss, problem.double()) for problem in x]))


@pytest.mark.parametrize("landmark_count", [20, 21])
def test_enough_landmarks_are_exact(landmark_count):
    x, y = torch.randn(2, 20, 2, 3)
    options = {"unbiased": True, "reference_weights": torch.rand(20)}
    loss = MMDLoss(reference=iter(y.split(7)), landmark_count=landmark_count, **options)
    assert_close(loss(x), MMDLoss(reference=y, **options)(x))
    assert loss.approximation_error == 0


@pytest.mark.parametrize("distinct_count", [1, 3])
def test_repeated_rows_are_summarized_accurately(distinct_count):
    x = torch.randn(9, 2)
    y = torch.randn(distinct_count, 2).repeat(100, 1)
    loss = MMDLoss("rbf", reference=y, landmark_count=24)
    assert_close(loss(x), MMDLoss("rbf", reference=y)(x))


def test_landmark_loss_supports_copies_transforms_and_second_derivatives():
    with torch.inference_mode():
        loss = create_rbf_loss(unbiased=True)
    x = torch.randn(5, 3) + 1
    formula = partial(compute_landmark_formula, loss)
    expected = compute_value_and_gradients(formula, x=x)
    compiled = torch.compile(copy.deepcopy(loss), fullgraph=True, backend="eager")
    assert_all_close(compute_value_and_gradients(compiled, x=x), expected)
    assert_close(torch.func.grad(loss)(x), expected["x"])
    assert_all_close(compute_value_and_gradients(copy.deepcopy(loss).double(), x=x.double()), expected)
    assert_close(torch.autograd.functional.hessian(loss, x), torch.autograd.functional.hessian(formula, x.double()))


def test_weightings_of_x_need_biased_estimator():
    loss = create_rbf_loss()
    x = torch.randn(9, 3)
    weightings = torch.rand(2, 9)
    options = {"y_weights": loss.reference_weights, "kernel": "rbf", "bandwidths": 2.0}
    assert_close(loss(x, x_weights=weightings)[1], reference_mmd(x, loss.reference, x_weights=weightings[1], **options))
    loss.unbiased = True
    with pytest.raises(ValueError, match="single weighting"):
        loss(x, x_weights=weightings)


class ExhaustibleChunks:
    def __init__(self):
        self.chunks = iter(torch.ones(3, 5, 2))

    def __iter__(self):
        return self.chunks


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kernel": torch.cos}, ValueError, "positive definite"),
        ({"kernel": "linear"}, ValueError, "mean row"),
        ({"bandwidths": torch.nn.Parameter(torch.ones(1))}, ValueError, "fixed bandwidths"),
        ({"landmark_count": 1}, ValueError, "at least 2"),
        ({"landmark_count": 4.0}, TypeError, "integer"),
        ({"reference": None}, ValueError, "without a reference"),
        ({"reference": []}, ValueError, "no rows"),
        ({"reference": "y.npy"}, TypeError, "not str"),
        ({"reference": [[1.0, 2.0]]}, TypeError, "each chunk"),
        ({"reference": [torch.ones(5, 2), torch.ones(5, 3)]}, ValueError, r"shape of the first, \(rows, 2\)"),
        ({"reference": torch.full((9, 2), torch.inf)}, ValueError, "finite"),
        ({"kernel": "polynomial", "reference": 1e12 * torch.arange(18.0).view(9, 2)}, ValueError, "overflows"),
        ({"reference": ExhaustibleChunks()}, ValueError, "15 rows on the first pass and 0 on the second"),
        ({"reference_weights": torch.ones(8)}, ValueError, "more rows than the 8"),
        ({"reference_weights": torch.ones(10)}, ValueError, "has 9 rows"),
        ({"reference_weights": -torch.ones(9)}, ValueError, "not negative"),
        ({"reference_weights": torch.ones(2, 9)}, ValueError, r"shape \(rows,\)"),
    ],
)
def test_invalid_landmark_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        MMDLoss(**({"reference": torch.randn(9, 2), "landmark_count": 4} | arguments))


def test_assigning_summary_input_raises():
    loss = create_rbf_loss()
    for name in ("kernel", "bandwidths", "reference", "landmark_count"):
        with pytest.raises(AttributeError, match="create a new MMDLoss"):
            setattr(loss, name, getattr(loss, name))
