"""The calls that docs/mmd.md gives for reproducing other packages' values."""

import pytest
import torch

from bsdegen_fast import fused_mmd, rms_distance


@pytest.fixture
def samples():
    return torch.randn(40, 6), torch.randn(40, 6) + 0.7


@pytest.mark.parametrize(
    ("geomloss_kernel", "kernel"), [("gaussian", "rbf"), ("laplacian", "laplace"), ("energy", "energy")]
)
def test_value_matches_geomloss(samples, geomloss_kernel, kernel):
    geomloss = pytest.importorskip("geomloss")
    (x, y) = samples
    (a, b) = torch.rand(2, 40).softmax(1)
    expected = geomloss.SamplesLoss(geomloss_kernel, blur=2.0)(a.double(), x.double(), b.double(), y.double())
    actual = fused_mmd(x, y, kernel, bandwidths=None if kernel == "energy" else 2.0, x_weights=a, y_weights=b) / 2
    assert float(actual) == pytest.approx(float(expected), rel=1e-4)  # its r is 1e-4 on the diagonal, not 0


def test_value_matches_torchmetrics_kid(samples):
    kid = pytest.importorskip("torchmetrics.image.kid")
    x, y = samples
    assert float(fused_mmd(x, y, "polynomial", unbiased=True)) == pytest.approx(float(kid.poly_mmd(x, y)), rel=1e-5)


def test_value_matches_ignite(samples):
    metric = pytest.importorskip("ignite.metrics").MaximumMeanDiscrepancy(var=3.0)
    metric.update(samples)
    actual = fused_mmd(*samples, "rbf", bandwidths=3.0**0.5, unbiased=True).clamp_min(0).sqrt()
    assert float(actual) == pytest.approx(metric.compute(), rel=1e-5)


def test_value_matches_domain_adaptation_loss(samples):
    pooled = torch.cat(samples).double()
    r2 = torch.cdist(pooled, pooled) ** 2
    kernel = sum(torch.exp(-r2 / (2**i * r2.sum() / (80 * 79))) for i in range(-2, 3))
    expected = kernel[:40, :40].mean() + kernel[40:, 40:].mean() - 2 * kernel[:40, 40:].mean()
    factors = 2 ** (torch.arange(-3, 2) / 2)
    actual = fused_mmd(*samples, "rbf", bandwidths=rms_distance(*samples) * factors)
    assert float(actual) == pytest.approx(float(expected), rel=1e-5)
