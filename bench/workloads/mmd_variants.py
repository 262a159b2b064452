"""The jobs of mmd_variants.py. Each generates its cases, with the smallest first and the largest last."""

import runpy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measure import TimedCall
from peers.mmd import MMDCase, build_dense_loss
from peers.two_sample import run_dense_test, run_mmd_agg, run_mmd_fuse
from torch import Tensor

from bsdegen_fast import fused_mmd, mmd_test, mmd_witness
from bsdegen_fast.testing import dense_mmd
from bsdegen_fast.testing.dense_mmd import FIVE_SCALES
from bsdegen_fast.testing.two_sample import TwoSampleTest

_RECIPES = runpy.run_path(str(Path(__file__).parents[2] / "examples/mmd_recipes.py"))
_PERMUTATIONS = 1000  # the default of mmd_test
# (n, d, class count)
_CLASSWISE_SIZES = [(32, 256, 31), (32, 2048, 65), (128, 256, 31), (128, 2048, 65), (2000, 256, 31)]


class VariantCase(NamedTuple):
    size: str
    ours: TimedCall
    baseline: TimedCall


def _draw_samples(n: int, d: int, requires_grad: bool = False) -> tuple[Tensor, Tensor]:
    x = torch.randn(n, d)
    y = torch.randn(n, d) + 0.1
    return x.requires_grad_(requires_grad), y.requires_grad_(requires_grad)


def _add_backward(compute_loss: Callable[[], Tensor], leaves: Sequence[Tensor]) -> TimedCall:
    return lambda: torch.autograd.grad(compute_loss().sum(), leaves)


def _build_gradient_case(
    size: str, ours: Callable[..., Tensor], baseline: Callable[..., Tensor], arguments: tuple, leaves: Sequence[Tensor]
) -> VariantCase:
    """Returns a case that calls each loss with `arguments`, and differentiates it in `leaves`."""
    return VariantCase(
        size,
        ours=_add_backward(partial(ours, *arguments), leaves),
        baseline=_add_backward(partial(baseline, *arguments), leaves),
    )


def _generate_single_kernel_test_cases() -> Iterator[VariantCase]:
    for n, d in [(50, 7), (200, 7), (500, 7), (2000, 7), (2000, 64), (2000, 784), (5000, 64)]:
        x, y = _draw_samples(n, d)
        ours = partial(mmd_test, x, y, "rbf", bandwidths=d**0.5)
        yield VariantCase(f"{n:,}×{d:,}", ours, partial(run_dense_test, x, y, _PERMUTATIONS, d**0.5))


def _generate_adaptive_test_cases() -> Iterator[VariantCase]:
    for n, d in [(50, 7), (200, 7), (2000, 7), (2000, 64), (2000, 784), (5000, 64)]:
        x, y = _draw_samples(n, d)
        yield VariantCase(f"{n:,}×{d:,}", partial(mmd_test, x, y), partial(run_dense_test, x, y, _PERMUTATIONS, d**0.5))


def _generate_peer_test_cases(peer: TwoSampleTest) -> Iterator[VariantCase]:
    for n, d in [(2000, 2), (2000, 784)]:
        x, y = _draw_samples(n, d)
        yield VariantCase(f"{n:,}×{d:,}", partial(mmd_test, x, y), partial(peer, x, y, _PERMUTATIONS))


def _generate_float64_cases() -> Iterator[VariantCase]:
    """The baseline is the same call in float32."""
    cases: list[tuple[int, int, str, Any]] = [
        (100, 7, "rbf", 3),
        *((2000, 7, kernel, None) for kernel in ("multiscale", "rbf", "laplace", "imq", "energy", "polynomial")),
        (2000, 7, "rbf", "median"),
        (512, 784, "rbf", 28),
    ]
    for n, d, kernel, bandwidths in cases:
        x, y = _draw_samples(n, d)
        mmd = partial(fused_mmd, kernel=kernel, bandwidths=bandwidths)
        size = f"{n:,}×{d:,}, {kernel}, {bandwidths or 'default'}"
        yield VariantCase(size, partial(mmd, x.double(), y.double()), partial(mmd, x, y))


def _generate_pytorch_backend_cases(dtype: torch.dtype) -> Iterator[VariantCase]:
    cases = [
        MMDCase(100, 50, "rbf"),
        MMDCase(100, 784, "multiscale"),
        MMDCase(500, 16, "rbf"),
        MMDCase(512, 784, "multiscale"),
        MMDCase(2000, 16, "rbf"),
    ]
    for case in cases:
        x, y = _draw_samples(case.n, case.d)
        x = x.to(dtype).requires_grad_()
        y = y.to(dtype)
        ours = partial(fused_mmd, kernel=case.kernel, bandwidths=case.bandwidths, backend="torch")
        yield _build_gradient_case(f"{case.n:,}×{case.d:,}", ours, build_dense_loss(case), (x, y), [x])


def _compute_fused_weighted_mmd(x: Tensor, y: Tensor, x_weights: Tensor, y_weights: Tensor) -> Tensor:
    bandwidths = [x.shape[1] ** 0.5 * scale for scale in FIVE_SCALES]
    return fused_mmd(x, y, "rbf", bandwidths=bandwidths, x_weights=x_weights, y_weights=y_weights)


def _compute_dense_weighted_mmd(x: Tensor, y: Tensor, x_weights: Tensor, y_weights: Tensor) -> Tensor:
    gram = dense_mmd.compute_gaussian_gram(x, y, FIVE_SCALES, x.shape[1] ** 0.5)
    return dense_mmd.compute_weighted_mmd(gram, x_weights, y_weights)


def _generate_weighting_cases() -> Iterator[VariantCase]:
    for n, d, class_count in _CLASSWISE_SIZES:
        x, y = _draw_samples(n, d, requires_grad=True)
        labels = torch.randint(class_count, (n,))
        x_weights = (labels == torch.arange(class_count)[:, None]).float()
        y_weights = torch.rand(class_count, n)
        arguments = (x, y, x_weights, y_weights)
        size = f"{n:,}×{d:,}, {class_count} classes"
        yield _build_gradient_case(size, _compute_fused_weighted_mmd, _compute_dense_weighted_mmd, arguments, [x, y])


def _generate_lmmd_cases() -> Iterator[VariantCase]:
    for n, d, class_count in _CLASSWISE_SIZES:
        x, y = _draw_samples(n, d, requires_grad=True)
        labels = torch.randint(class_count, (n,))
        probabilities = torch.randn(n, class_count).softmax(1)
        arguments = (x, y, labels, probabilities)
        size = f"{n:,}×{d:,}, {class_count} classes"
        yield _build_gradient_case(size, _RECIPES["lmmd"], dense_mmd.compute_lmmd, arguments, [x, y])


def _generate_jmmd_cases(recipe_name: str, scales: list[float]) -> Iterator[VariantCase]:
    baseline = partial(dense_mmd.compute_jmmd, first_scales=scales)
    for n, d, class_count in _CLASSWISE_SIZES:
        source_features, target_features = _draw_samples(n, d, requires_grad=True)
        source_logits, target_logits = _draw_samples(n, class_count, requires_grad=True)
        source = (source_features, source_logits)
        target = (target_features, target_logits)
        size = f"{n:,}×({d:,}+{class_count})"
        yield _build_gradient_case(size, _RECIPES[recipe_name], baseline, (source, target), [*source, *target])


def _apply_matern_kernel(squared_distances: Tensor) -> Tensor:
    scaled_distances = (squared_distances / 20 + 1e-12).sqrt()
    return (1 + scaled_distances) * (-scaled_distances).exp()


def _generate_custom_kernel_cases() -> Iterator[VariantCase]:
    for n in (100, 2000):
        x, y = _draw_samples(n, 64, requires_grad=True)
        arguments = (x, y, _apply_matern_kernel)
        yield _build_gradient_case(f"{n:,}×64", fused_mmd, dense_mmd.compute_custom_kernel_mmd, arguments, [x])


def _compute_dense_linear_mmd(x: Tensor, y: Tensor) -> Tensor:
    pooled = torch.cat([x, y])
    return dense_mmd.compute_mmd_from_gram(pooled @ pooled.T, len(x))


def _generate_linear_kernel_cases() -> Iterator[VariantCase]:
    ours = partial(fused_mmd, kernel="linear")
    for n in (100, 2000):
        x, y = _draw_samples(n, 64, requires_grad=True)
        yield _build_gradient_case(f"{n:,}×64", ours, _compute_dense_linear_mmd, (x, y), [x])


def _generate_shared_y_cases(use_vmap: bool) -> Iterator[VariantCase]:
    """Gradients for a batch of x against one y. The baseline is vmap(grad) of the dense formula."""
    bandwidth = 4
    fused_rbf_mmd = partial(fused_mmd, kernel="rbf", bandwidths=bandwidth)

    def compute_dense_rbf_mmd(x: Tensor, y: Tensor) -> Tensor:
        return dense_mmd.compute_mmd_from_gram(dense_mmd.compute_gaussian_gram(x, y, [1], bandwidth), len(x))

    def map_gradient(mmd: Callable[..., Tensor], x: Tensor, y: Tensor) -> TimedCall:
        return partial(torch.vmap(torch.func.grad(mmd), (0, None)), x, y)

    for batch, n, m in [(8, 32, 32), (32, 100, 1000)]:
        x = torch.randn(batch, n, 16)
        y = torch.randn(m, 16)
        if use_vmap:
            ours = map_gradient(fused_rbf_mmd, x, y)
        else:
            leaf = x.clone().requires_grad_()
            ours = _add_backward(partial(fused_rbf_mmd, leaf, y, batched=True), [leaf])
        yield VariantCase(f"{batch}×{n}×16 against {m:,}", ours, map_gradient(compute_dense_rbf_mmd, x, y))


def _generate_witness_cases() -> Iterator[VariantCase]:
    bandwidth = 8
    for n in (100, 5000):
        x, y = _draw_samples(n, 64)
        ours = partial(mmd_witness, x, y, y, "rbf", bandwidths=bandwidth)
        yield VariantCase(f"{n:,}×64", ours, partial(dense_mmd.compute_witness, x, y, y, bandwidth))


def _generate_kid_cases() -> Iterator[VariantCase]:
    for n, subsets, subset_size in [(500, 20, 100), (5000, 3, 1000)]:
        real, fake = _draw_samples(n, 2048)
        ours = partial(_RECIPES["kid"], real, fake, subsets, subset_size)
        baseline = partial(dense_mmd.compute_kid, real, fake, subsets, subset_size)
        yield VariantCase(f"{subsets} subsets of {subset_size:,}×2,048", ours, baseline)


def _generate_metric_cases() -> Iterator[VariantCase]:
    for batch_count in (4, 64):
        batches = [_draw_samples(32, 256) for _ in range(batch_count)]
        metric = _RECIPES["MMDMetric"]()
        for x, y in batches:
            metric.update(x, y)
        baseline = partial(dense_mmd.compute_mmd_metric, batches)
        yield VariantCase(f"{batch_count} batches of 32×256", metric.compute, baseline)


# The keys are the values of --jobs.
JOBS: dict[str, Callable[[], Iterator[VariantCase]]] = {
    "test-one-kernel": _generate_single_kernel_test_cases,
    "test-adaptive": _generate_adaptive_test_cases,
    "test-against-agg": partial(_generate_peer_test_cases, run_mmd_agg),
    "test-against-fuse": partial(_generate_peer_test_cases, run_mmd_fuse),
    "float64": _generate_float64_cases,
    "pytorch-float32": partial(_generate_pytorch_backend_cases, torch.float32),
    "pytorch-float64": partial(_generate_pytorch_backend_cases, torch.float64),
    "weightings": _generate_weighting_cases,
    "lmmd": _generate_lmmd_cases,
    "jmmd": partial(_generate_jmmd_cases, "jmmd", [1]),
    "multi-kernel-jmmd": partial(_generate_jmmd_cases, "multi_kernel_jmmd", FIVE_SCALES),
    "kid": _generate_kid_cases,
    "metric": _generate_metric_cases,
    "own-kernel": _generate_custom_kernel_cases,
    "linear": _generate_linear_kernel_cases,
    "one-y": partial(_generate_shared_y_cases, use_vmap=False),
    "vmap-grad": partial(_generate_shared_y_cases, use_vmap=True),
    "witness": _generate_witness_cases,
}
