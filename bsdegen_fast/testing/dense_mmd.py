"""The MMD's variants and the recipes of examples/mmd_recipes.py, computed from a stored Gram matrix."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# The bandwidth multiples of the recipes `lmmd` and `multi_kernel_jmmd`.
FIVE_SCALES = [2 ** (power / 2) for power in range(-3, 2)]
_MIN_WEIGHT_SUM = 1e-30  # avoids 0 / 0 for an empty class


def compute_squared_distances(x: Tensor, y: Tensor | None = None) -> Tensor:
    """Returns the squared distances from the rows of `x` to those of `y`, which is `x` by default."""
    x_norms = x.square().sum(1)
    if y is None:
        return torch.addmm(x_norms[:, None] + x_norms, x, x.T, alpha=-2)
    y_norms = y.square().sum(1)
    return torch.addmm(x_norms[:, None] + y_norms, x, y.T, alpha=-2)


def compute_gaussian_gram(x: Tensor, y: Tensor, scales: Sequence[float], bandwidth: float | None = None) -> Tensor:
    """Returns the pooled rows' Gram matrix. `scales` multiply `bandwidth`, which is the RMS distance by default."""
    squared_distances = compute_squared_distances(torch.cat([x, y]))
    pair_count = len(squared_distances) * (len(squared_distances) - 1)
    variance = squared_distances.detach().sum() / pair_count if bandwidth is None else bandwidth**2
    terms = ((squared_distances * (-0.5 / scale**2 / variance)).exp() for scale in scales)
    first_term = next(terms)
    return sum(terms, first_term)


def compute_mmd_from_gram(gram: Tensor, n: int, unbiased: bool = False) -> Tensor:
    """Returns MMD² from the pooled rows' Gram matrix, whose first `n` rows are those of x."""
    m = len(gram) - n
    xx = gram[:n, :n]
    yy = gram[n:, n:]
    xy = gram[:n, n:]
    if not unbiased:
        return xx.mean() + yy.mean() - 2 * xy.mean()
    xx_mean = (xx.sum() - xx.trace()) / (n * (n - 1))
    yy_mean = (yy.sum() - yy.trace()) / (m * (m - 1))
    return xx_mean + yy_mean - 2 * xy.mean()


def compute_weighted_mmd(gram: Tensor, x_weights: Tensor, y_weights: Tensor) -> Tensor:
    """Returns the biased MMD² for each row of the weights, or 0 where either side's weights are all 0."""
    x_sums = x_weights.sum(1, keepdim=True)
    y_sums = y_weights.sum(1, keepdim=True)
    x_normalized = x_weights / x_sums.clamp_min(_MIN_WEIGHT_SUM)
    y_normalized = y_weights / y_sums.clamp_min(_MIN_WEIGHT_SUM)
    is_nonempty = x_sums * y_sums > 0
    signed_weights = torch.cat([x_normalized, -y_normalized], dim=1) * is_nonempty
    return ((signed_weights @ gram) * signed_weights).sum(1)


def compute_custom_kernel_mmd(x: Tensor, y: Tensor, kernel: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns the biased MMD² for a `kernel` that is a function of the squared distance."""
    squared_distances = compute_squared_distances(torch.cat([x, y])).clamp_min(0)
    return compute_mmd_from_gram(kernel(squared_distances), len(x))


def compute_lmmd(source: Tensor, target: Tensor, labels: Tensor, target_probabilities: Tensor) -> Tensor:
    probabilities = target_probabilities.detach()
    classes = torch.arange(probabilities.shape[1])[:, None]
    is_source_member = labels == classes
    is_target_member = probabilities.argmax(1) == classes
    is_shared_class = is_source_member.any(1) & is_target_member.any(1)
    source_weights = (is_source_member & is_shared_class[:, None]).to(source.dtype)
    gram = compute_gaussian_gram(source, target, FIVE_SCALES)
    class_mmds = compute_weighted_mmd(gram, source_weights, probabilities.T)
    return class_mmds.sum() / is_shared_class.sum().clamp_min(1)


def compute_jmmd(source: Sequence[Tensor], target: Sequence[Tensor], first_scales: Sequence[float] = (1,)) -> Tensor:
    """Returns the joint MMD² over layers. `first_scales` are the first layer's bandwidth multiples."""
    gram = compute_gaussian_gram(source[0], target[0], first_scales)
    for x, y in zip(source[1:], target[1:], strict=True):
        gram = gram * compute_gaussian_gram(x, y, [1])
    return compute_mmd_from_gram(gram, len(source[0]))


def _compute_polynomial_gram(x: Tensor, y: Tensor) -> Tensor:
    return (x @ y.T / x.shape[1] + 1) ** 3


def compute_kid(real: Tensor, fake: Tensor, subsets: int, subset_size: int) -> tuple[Tensor, Tensor]:
    """Returns the mean and the standard deviation of the KID over random subsets."""
    values = []
    for _ in range(subsets):
        x = real[torch.randperm(len(real))[:subset_size]]
        y = fake[torch.randperm(len(fake))[:subset_size]]
        xx = _compute_polynomial_gram(x, x)
        yy = _compute_polynomial_gram(y, y)
        xy = _compute_polynomial_gram(x, y)
        within_sum = xx.sum() - xx.trace() + yy.sum() - yy.trace()
        values.append(within_sum / (subset_size * (subset_size - 1)) - 2 * xy.mean())
    std, mean = torch.std_mean(torch.stack(values), correction=0)
    return mean, std


def compute_mmd_metric(batches: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Returns the unbiased MMD² of all the (x, y) batches together."""
    x_batches, y_batches = zip(*batches, strict=True)
    x = torch.cat(x_batches)
    y = torch.cat(y_batches)
    return compute_mmd_from_gram(compute_gaussian_gram(x, y, [1]), len(x), unbiased=True)


def compute_witness(x: Tensor, y: Tensor, points: Tensor, bandwidth: float) -> Tensor:
    def compute_mean_embedding(rows: Tensor) -> Tensor:
        return compute_squared_distances(points, rows).mul_(-0.5 / bandwidth**2).exp_().mean(1)

    return compute_mean_embedding(x) - compute_mean_embedding(y)
