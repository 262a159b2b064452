"""Synthetic two-sample problems from the MMD-FUSE paper (arXiv 2306.08777), and the power of tests on a problem."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from bsdegen_fast import mmd_test

# A problem draws (x, y) from torch's global generator.
Problem = Callable[[], tuple[Tensor, Tensor]]
# A test takes x, y and the number of permutations, and returns whether it rejects.
TwoSampleTest = Callable[[Tensor, Tensor, int], bool]

SIGNIFICANCE_LEVEL = 0.05
_MIXTURE_OFFSET = 20.0
_PROPOSALS_PER_ROW = 8  # rejection sampling accepts half of them


def draw_seed() -> int:
    return int(torch.randint(2**62, ()))


def draw_gaussian_mixture(n: int, std: float) -> tuple[Tensor, Tensor]:
    """Draws from four unit Gaussians at (±20, ±20). In y, one of them has the standard deviation `std`."""
    means = torch.randint(2, (2, n, 2)) * (2 * _MIXTURE_OFFSET) - _MIXTURE_OFFSET
    noise = torch.randn(2, n, 2)
    is_changed_component = (means[1] < 0).all(1)
    noise[1, is_changed_component] *= std
    x, y = means + noise
    return x, y


def draw_perturbed_uniform(n: int, d: int, amplitude: float) -> tuple[Tensor, Tensor]:
    """Draws x uniformly on the unit cube, and y from that density plus 2^d smooth waves of random sign."""
    proposal_count = _PROPOSALS_PER_ROW * n
    cell_signs = torch.randint(2, (2**d,)) * 2 - 1
    proposals = torch.rand(proposal_count, d)
    cell_indices = ((2 * proposals).long() * 2 ** torch.arange(d)).sum(1)
    quarters = (4 * proposals).long()
    offsets = 2 * (4 * proposals - quarters) - 1  # in [−1, 1) within a quarter
    bumps = (1 - 1 / (1 - offsets**2)).exp()
    quarter_signs = 1 - 2 * (quarters % 2)
    waves = (bumps * quarter_signs).prod(1) * cell_signs[cell_indices]
    x = torch.rand(n, d)
    is_accepted = 2 * torch.rand(proposal_count) < 1 + amplitude * waves
    return x, proposals[is_accepted][:n]


def run_adaptive_test(x: Tensor, y: Tensor, permutations: int) -> bool:
    result = mmd_test(x, y, permutations=permutations, seed=draw_seed())
    return result.p_value <= SIGNIFICANCE_LEVEL


def run_median_rbf_test(x: Tensor, y: Tensor, permutations: int) -> bool:
    result = mmd_test(x, y, "rbf", bandwidths="median", permutations=permutations, seed=draw_seed())
    return result.p_value <= SIGNIFICANCE_LEVEL


def estimate_power(
    problem: Problem, tests: Mapping[str, TwoSampleTest], trials: int, permutations: int
) -> dict[str, float]:
    """Returns the fraction of `trials` in which each test rejects. All tests get the same samples."""
    rejection_counts = dict.fromkeys(tests, 0)
    for trial in range(trials):
        torch.manual_seed(trial)
        x, y = problem()
        for name, test in tests.items():
            if test(x, y, permutations):
                rejection_counts[name] += 1
    return {name: count / trials for name, count in rejection_counts.items()}
