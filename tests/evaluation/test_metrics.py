import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bsdegen_fast.data import DataSettings, load_data
from bsdegen_fast.evaluation import neighbours
from bsdegen_fast.evaluation.classifier import Classifier
from bsdegen_fast.evaluation.distances import compute_frechet_distance
from bsdegen_fast.evaluation.neighbours import (
    FeatureManifold,
    compute_precision_recall,
    find_nearest,
    find_nearest_training_rows,
)
from bsdegen_fast.evaluation.random_features import QuickFeatures


@pytest.fixture(scope="module")
def fashion_images():
    return load_data(DataSettings("sample"))


def compute_quick_distance(extractor, values):
    return compute_frechet_distance(extractor(values), extractor.reference_features)


def compute_covered_fraction(points, centers):
    center_distances = torch.cdist(centers.double(), centers.double())
    radii = center_distances.sort().values[:, 3]
    is_covered = (torch.cdist(points.double(), centers.double()) <= radii).any(1)
    return float(is_covered.float().mean())


@given(n=st.integers(2, 40), m=st.integers(2, 40), d=st.integers(1, 12))
def test_frechet_distance_matches_formula_with_singular_covariances(n, m, d):
    x = torch.randn(n, d).double() @ torch.randn(d, d).double()
    y = torch.randn(m, d).double() + 1
    x_covariance = x.T.cov().view(d, d)
    y_covariance = y.T.cov().view(d, d)
    eigenvalues = torch.linalg.eigvals(x_covariance @ y_covariance).real.clamp(min=0)
    trace = x_covariance.trace() + y_covariance.trace()
    expected = (x.mean(0) - y.mean(0)).square().sum() + trace - 2 * eigenvalues.sqrt().sum()
    # The formula's square root turns the rounding error of a zero eigenvalue, 1e-16 of the scale, into 1e-8.
    tolerance = d * 1e-7 * float(trace)
    assert compute_frechet_distance(x, y) == pytest.approx(float(expected), abs=tolerance)


@given(n=st.integers(1, 150), m=st.integers(1, 150), k=st.integers(1, 5))
def test_find_nearest_matches_sorted_distances(n, m, k):
    x = 1000 + torch.randn(n, 6)
    y = 1000 + torch.randn(m, 6)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(neighbours, "_MAX_BLOCK_ELEMENTS", 1)  # the smallest blocks
        distances, indices = find_nearest(x, y, k)
    all_distances = torch.cdist(x.double(), y.double())
    torch.testing.assert_close(distances.double(), all_distances.sort().values[:, :k], rtol=0, atol=1e-4)
    torch.testing.assert_close(distances.double(), all_distances.gather(1, indices), rtol=0, atol=1e-4)


def test_precision_and_recall_match_definition(monkeypatch):
    monkeypatch.setattr(neighbours, "_MAX_BLOCK_ELEMENTS", 1)
    samples = 0.5 * torch.randn(150, 4) + 0.7
    real = torch.randn(200, 4)
    precision, recall = compute_precision_recall(FeatureManifold(samples), FeatureManifold(real))
    assert precision == pytest.approx(compute_covered_fraction(samples, real))
    assert recall == pytest.approx(compute_covered_fraction(real, samples))
    assert recall < 0.5 < precision


def test_copy_fraction_counts_only_copies(fashion_images):
    training_rows, other_rows = (fashion_images.values.flatten(1) / 255).chunk(2)
    noisy_copies = training_rows[:30] + 0.02 * torch.randn(30, 784)
    queries = torch.cat([noisy_copies, other_rows[:70]])
    neighbors = find_nearest_training_rows(queries, training_rows, torch.Tensor.float)
    assert neighbors.copy_fraction == pytest.approx(0.3)
    assert neighbors.indices[:30].tolist() == list(range(30))

    neighbors = find_nearest_training_rows(training_rows[:100], training_rows, torch.Tensor.float, exclude_self=True)
    assert neighbors.copy_fraction == 0


def test_quick_distance_detects_noise_blur_and_missing_classes(fashion_images):
    reference = fashion_images.values[:1000]
    real = fashion_images.values[1000:] / 255
    extractor = QuickFeatures(reference)
    degraded_sets = {
        "noise": (real + 0.1 * torch.randn_like(real)).clamp(0, 1),
        "blur": torch.nn.functional.avg_pool2d(real, 3, stride=1, padding=1),
        "missing classes": real[fashion_images.labels[1000:] < 5],
    }
    baseline = compute_quick_distance(extractor, real)
    for name, images in degraded_sets.items():
        assert compute_quick_distance(extractor, images) >= 3 * baseline, name
    torch.testing.assert_close(extractor(reference / 255), extractor.reference_features, rtol=0, atol=1e-4)


def test_quick_distance_of_vectors_detects_higher_moments_at_any_scale():
    reference = torch.randn(4000, 2)
    gaussian = torch.randn(4000, 2)
    signs = torch.randn(4000, 2).sign()  # with the same mean and covariance
    extractor = QuickFeatures(reference)
    distance = compute_quick_distance(extractor, signs)
    assert distance > 5 * compute_quick_distance(extractor, gaussian)

    scales = torch.tensor([1e4, 1e-3])
    scaled_distance = compute_quick_distance(QuickFeatures(reference * scales), signs * scales)
    assert scaled_distance == pytest.approx(distance, rel=1e-4)


def test_quick_distance_tolerates_nearly_constant_columns(fashion_images):
    reference, real = fashion_images.values.flatten(1).float().chunk(2)
    extractor = QuickFeatures(reference)
    shifted = real.roll(1, dims=1)
    assert compute_quick_distance(extractor, real) < compute_quick_distance(extractor, shifted) / 2


def test_classifier_learns_and_preserves_rng_state(fashion_images):
    images = fashion_images.values[..., ::2, ::2]
    labels = fashion_images.labels
    rng_state = torch.get_rng_state()
    classifier = Classifier(images[:1500], labels[:1500], lambda batch: batch.flatten(1) / 127.5 - 1)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert classifier.compute_accuracy(images[1500:], labels[1500:]) > 0.6  # chance is 0.1
