"""The paths that the C++ kernels choose from the data and the thread count."""

from functools import partial

import pytest
import torch
from mmd.helpers import assert_all_close, assert_matches_reference, draw_inputs

from bsdegen_fast import MMDLoss, fused_mmd, median_distance
from bsdegen_fast.interfaces.mmd import KERNELS
from bsdegen_fast.testing.mmd import HARD_DATA, compute_value_and_gradients, draw_hard_samples


@pytest.fixture
def set_thread_count():
    thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(thread_count)


@pytest.fixture
def two_threads(set_thread_count):
    set_thread_count(2)


def compute_expected_median(rows):
    distances = torch.pdist(rows.double())
    return distances[distances > 0].median().item()


@pytest.mark.parametrize("kind", HARD_DATA)
@pytest.mark.parametrize(("d", "kernel"), [(9, "laplace"), (16, "rbf")])
def test_tiles_from_matmuls_and_from_differences_are_accurate(kind, d, kernel):
    x, y = draw_hard_samples(kind, 150, 70, d, "cpu")
    assert_matches_reference("cpp", x=x, y=y, kernel=kernel, bandwidths=[2.0], unbiased=True)


def test_cluster_in_later_panels_is_accurate():
    tensors = draw_inputs("rbf", 150, 90, 12)
    tensors["x"][100:] = 4 + 0.01 * tensors["x"][100:]
    tensors["y"][70:] = 4 + 0.01 * tensors["y"][70:]
    tensors["bandwidths"] = torch.tensor([0.05, 3.0])
    assert_matches_reference("cpp", kernel="rbf", **tensors)


@pytest.mark.parametrize("bandwidths", [[1, 2, 4, 8], [0.5, 1, 2], [2, 4, 4, 8, 3], [8, 4, 2], [5, 10, 20, 40]])
def test_rbf_bandwidths_in_ratio_two_are_accurate(bandwidths):
    tensors = draw_inputs("rbf", 70, 30, 12)
    tensors["bandwidths"] = torch.tensor(bandwidths, dtype=torch.float32)
    assert_matches_reference("cpp", kernel="rbf", **tensors)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(("n", "m", "d"), [(64, 64, 150), (50, 21, 500), (20, 17, 1500)])
def test_panels_that_shrink_for_threads_are_accurate_and_deterministic(n, m, d):
    tensors = draw_inputs("multiscale", n, m, d)
    assert_matches_reference("cpp", unbiased=True, **tensors)
    first = compute_value_and_gradients(fused_mmd, backend="cpp", **tensors)
    second = compute_value_and_gradients(fused_mmd, backend="cpp", **tensors)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("kind", HARD_DATA)
@pytest.mark.parametrize(("n", "m", "d"), [(9, 6, 40), (300, 101, 12)])
def test_median_is_accurate_on_hard_data(kind, n, m, d):
    x, y = draw_hard_samples(kind, n, m, d, "cpu")
    expected = compute_expected_median(torch.cat([x, y]))
    assert median_distance(x, y, backend="cpp").item() == pytest.approx(expected, rel=2e-6)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("kind", HARD_DATA)
@pytest.mark.parametrize(("n", "m", "d"), [(9, 6, 40), (50, 21, 500), (300, 101, 12), (500, 400, 2)])
def test_distances_saved_by_the_median_equal_recomputed_ones(kind, n, m, d):
    """At 2 features, only some tiles are saved."""
    x, y = draw_hard_samples(kind, n, m, d, "cpu")
    mmd = partial(fused_mmd, kernel="laplace", backend="cpp")
    median = median_distance(x, y, backend="cpp").item()
    actual = compute_value_and_gradients(mmd, x=x, y=y, bandwidths="median")
    expected = compute_value_and_gradients(mmd, x=x, y=y, bandwidths=median)
    assert_all_close(actual, expected)


def test_median_is_exact_whatever_the_sample_of_pairs():
    """Among this many problems, some samples give a bracket that misses the median. Integers make r² exact."""
    rows = torch.randint(2000, (1500, 130, 2)).float()
    expected = torch.tensor([compute_expected_median(problem) for problem in rows])
    actual = median_distance(rows, batched=True, backend="cpp")[:, 0]
    torch.testing.assert_close(actual, expected, rtol=torch.finfo(torch.float32).eps, atol=0)


def test_median_is_exact_with_more_ties_than_fit_in_memory():
    rows = torch.tensor([0.0, 3.0, 6.0]).repeat(1500)  # 4.5 million pairs at 3, and half as many at 6
    assert median_distance(rows, backend="cpp") == 3


def assert_shards_match_one_thread(set_thread_count, mmd, x):
    """Only x has a gradient, so each thread takes a shard."""
    set_thread_count(1)
    expected = compute_value_and_gradients(mmd, x=x)
    for thread_count in (2, 3):
        set_thread_count(thread_count)
        actual = compute_value_and_gradients(mmd, x=x)
        repeated = compute_value_and_gradients(mmd, x=x)
        assert_all_close(actual, expected)
        assert all(torch.equal(actual[name], repeated[name]) for name in actual)
        assert torch.equal(mmd(x), actual["value"])


@pytest.mark.parametrize("kind", HARD_DATA)
@pytest.mark.parametrize(("n", "m", "d"), [(50, 21, 700), (200, 140, 33), (401, 70, 3)])
def test_shards_are_accurate_on_hard_data(set_thread_count, kind, n, m, d):
    x, y = draw_hard_samples(kind, n, m, d, "cpu")
    assert_shards_match_one_thread(set_thread_count, partial(fused_mmd, y=y, backend="cpp"), x)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("unbiased", [False, True])
def test_shards_of_a_batch_with_weighted_references_are_accurate(set_thread_count, kernel, unbiased):
    x, y = torch.randn(2, 3, 131, 40)
    options = {"unbiased": unbiased, "batched": True, "backend": "cpp"}
    mmd = MMDLoss(kernel, reference=y + 1, reference_weights=torch.rand(3, 131), **options)
    assert_shards_match_one_thread(set_thread_count, mmd, x)
