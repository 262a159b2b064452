"""MMD variants that are often written by hand: LMMD, JMMD, KID with its spread, and a metric over batches."""

from typing import Literal

import torch
from torch import Tensor

from bsdegen_fast import MMDLoss, fused_mmd, rms_distance

# The bandwidths of the usual domain-adaptation loss, as multiples of the RMS distance.
FIVE_SCALES = 2 ** (torch.arange(-3, 2) / 2)


def lmmd(source: Tensor, target: Tensor, labels: Tensor, target_probabilities: Tensor) -> Tensor:
    """Returns the class-wise MMD², averaged over the classes that occur in both batches (Zhu et al., 2020).

    `labels` is (n,), and `target_probabilities` is (m, classes).
    """
    probabilities = target_probabilities.detach()
    classes = torch.arange(probabilities.shape[1], device=labels.device)[:, None]
    source_masks = labels == classes  # (classes, n)
    target_masks = probabilities.argmax(1) == classes  # (classes, m)
    is_shared = source_masks.any(1) & target_masks.any(1)
    class_weights = is_shared / is_shared.sum().clamp_min(1)

    bandwidths = rms_distance(source, target) * FIVE_SCALES.to(source.device)
    mmds = fused_mmd(source, target, "rbf", bandwidths=bandwidths, x_weights=source_masks, y_weights=probabilities.T)
    return mmds @ class_weights.to(mmds.dtype)


def jmmd(source: tuple[Tensor, ...], target: tuple[Tensor, ...]) -> Tensor:
    """Returns the joint MMD² of several layers (Long et al., 2017), under a product of one Gaussian kernel for each.

    That product is a single Gaussian kernel on the concatenated layers, each divided by its bandwidth.
    """
    scaled_source = []
    scaled_target = []
    for source_layer, target_layer in zip(source, target, strict=True):
        bandwidth = rms_distance(source_layer, target_layer)
        scaled_source.append(source_layer.flatten(1) / bandwidth)
        scaled_target.append(target_layer.flatten(1) / bandwidth)
    return fused_mmd(torch.cat(scaled_source, dim=1), torch.cat(scaled_target, dim=1), "rbf", bandwidths=1)


def multi_kernel_jmmd(source: tuple[Tensor, Tensor], target: tuple[Tensor, Tensor]) -> Tensor:
    """Returns the JMMD of (features, predictions), with five Gaussians on the features and one on the predictions."""
    feature_distance = rms_distance(source[0], target[0])
    feature_bandwidths = feature_distance * FIVE_SCALES.to(feature_distance.device)
    feature_rates = -0.5 / feature_bandwidths**2
    prediction_rate = -0.5 / rms_distance(source[1], target[1]) ** 2

    def compute_kernel(feature_r2: Tensor, prediction_r2: Tensor) -> Tensor:
        feature_kernel = (feature_rates[:, None, None, None] * feature_r2).exp().sum(0)
        prediction_kernel = (prediction_rate * prediction_r2).exp()
        return feature_kernel * prediction_kernel

    return fused_mmd(source, target, compute_kernel)


def kid(real: Tensor, fake: Tensor, subsets: int = 100, subset_size: int = 1000) -> tuple[Tensor, Tensor]:
    """Returns the mean and standard deviation of the kernel Inception distance over random subsets of the features."""
    values = []
    for _ in range(subsets):
        real_subset = real[torch.randperm(len(real))[:subset_size]]
        fake_subset = fake[torch.randperm(len(fake))[:subset_size]]
        values.append(fused_mmd(real_subset, fake_subset, "polynomial", unbiased=True))
    std, mean = torch.std_mean(torch.stack(values), correction=0)
    return mean, std


class MMDMetric:
    """The unbiased MMD² of all batches so far. A mean over batches would omit the pairs between them."""

    def __init__(self, kernel: str = "rbf", bandwidths: float | Literal["median", "mean"] = "mean") -> None:
        self.mmd = MMDLoss(kernel, bandwidths=bandwidths, unbiased=True)
        self.x_batches: list[Tensor] = []
        self.y_batches: list[Tensor] = []

    def update(self, x: Tensor, y: Tensor) -> None:
        self.x_batches.append(x.detach())
        self.y_batches.append(y.detach())

    def compute(self) -> Tensor:
        return self.mmd(torch.cat(self.x_batches), torch.cat(self.y_batches))


def main() -> None:
    torch.manual_seed(0)
    source = torch.randn(64, 32)
    target = torch.randn(64, 32) + 0.5
    classifier_weight = torch.randn(32, 5)
    source_predictions = (source @ classifier_weight).softmax(1)
    target_predictions = (target @ classifier_weight).softmax(1)
    print(f"LMMD {lmmd(source, target, source_predictions.argmax(1), target_predictions):.4f}")

    source_layers = (source, source_predictions)
    target_layers = (target, target_predictions)
    print(f"JMMD {jmmd(source_layers, target_layers):.4f}")
    print(f"JMMD with five kernels on the features {multi_kernel_jmmd(source_layers, target_layers):.4f}")

    kid_mean, kid_std = kid(source, target, subset_size=32)
    print(f"KID {kid_mean:.4f} ± {kid_std:.4f}")

    metric = MMDMetric()
    for source_batch, target_batch in zip(source.split(16), target.split(16), strict=True):
        metric.update(source_batch, target_batch)
    print(f"MMD² of four batches {metric.compute():.4f}")


if __name__ == "__main__":
    main()
