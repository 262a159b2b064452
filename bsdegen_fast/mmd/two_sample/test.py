"""`mmd_test`: a permutation test that evaluates each pair of rows once, for all permutations."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...backends import Backend
from ..arrays import Array, get_column_names
from ..inputs import check_row_count, flatten_samples
from ..settings import Bandwidths, Kernel, parse_bandwidths
from .adaptive import TIE_TOLERANCE, combine_column_scores, combine_p_values, is_adaptive
from .features import encode_features
from .fixed_kernel import compute_permuted_mmd
from .permutations import create_generator, draw_permutations


class _StatisticAndPValue(NamedTuple):
    statistic: float
    p_value: float


class MMDTestResult(_StatisticAndPValue):
    """The result of `mmd_test`. It unpacks and compares as the pair (statistic, p_value).

    Args:
        statistic: MMD², or the combined statistic of the adaptive test. It is larger the more the samples differ.
        p_value: the fraction of the permutations, including the observed labels, whose statistic is at least that.
        null_statistics: (permutations,): the statistic of each random permutation.
        feature_scores: (d,): how much each flat feature differs on its own, as a z-score. None unless adaptive.
        feature_names: the column names, if x was a data frame.
        tie: the tolerance within which two statistics count as equal.

    Returns:
        A pair with these attributes, and the methods `threshold` and `top_features`.

    Example:
        >>> x = torch.randn(100, 4)
        >>> result = mmd_test(x, torch.randn(100, 4) * torch.tensor([1, 1, 50, 1]))
        >>> result.statistic > result.threshold(0.01), result.top_features(1), len(result.null_statistics)
        (True, [2], 1000)
    """

    null_statistics: Tensor = torch.empty(0, dtype=torch.float64)
    feature_scores: Tensor | None = None
    feature_names: Sequence[Any] | None = None
    tie: float = 0.0

    def __new__(cls, statistic: float, p_value: float, **details: Any) -> "MMDTestResult":
        result = super().__new__(cls, statistic, p_value)
        vars(result).update(details)
        return result

    def threshold(self, level: float = 0.05) -> float:
        """Returns what the statistic must exceed for p ≤ `level`: infinity if there are too few permutations."""
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, not {level!r}")
        descending = self.null_statistics.sort(descending=True).values
        attainable_p_values = np.arange(1, len(descending) + 1) / (len(descending) + 1)
        rank = int((attainable_p_values <= level).sum())
        if rank == 0:
            return math.inf
        return float(descending[rank - 1]) + self.tie

    def top_features(self, count: int = 5) -> list[Any]:
        """Returns the features with the highest scores, in descending order: column names, or flat indices."""
        if self.feature_scores is None:
            raise ValueError("only the adaptive test scores the features: call mmd_test with no kernel or bandwidths")
        if not hasattr(count, "__index__") or count < 0:
            raise ValueError(f"count must be an integer that is not negative, not {count!r}")
        indices = self.feature_scores.argsort(descending=True, stable=True)[:count].tolist()
        if self.feature_names is None:
            return indices
        return [self.feature_names[index] for index in indices]


@torch.no_grad()
def mmd_test(
    x: Array,
    y: Array,
    kernel: Kernel | None = None,
    *,
    bandwidths: Bandwidths = None,
    unbiased: bool = False,
    permutations: int = 1000,
    seed: int = 0,
    backend: Backend = "auto",
) -> MMDTestResult:
    """Tests whether x and y come from one distribution, at an exact level and in memory linear in their rows.

    With no bandwidths it is adaptive: it accepts categories, dates and missing cells, ignores each column's units, and
    combines several kernels and bandwidths. With bandwidths, or a kernel that has none, the statistic is that one
    MMD², and the data must be finite numbers.

    Args:
        x: (n, *features): a tensor, a NumPy array or a data frame.
        y: (m, *features).
        kernel: as for `fused_mmd`. None is "laplace" and "rbf" in the adaptive test, and "multiscale" with bandwidths.
        bandwidths: as for `fused_mmd`, or None for the adaptive test.
        unbiased: whether a single MMD² excludes the pairs of a row with itself. The adaptive test always does.
        permutations: the number of random permutations. The smallest p-value is 1 / (1 + permutations).
        seed: with the data, it determines the permutations on every device. torch's generator is not used.
        backend: "auto", "triton", "cpp" or "torch".

    Returns:
        An `MMDTestResult`.

    Example:
        >>> statistic, p_value = mmd_test(torch.randn(100, 3), torch.randn(80, 3) + 1)
        >>> p_value < 0.01
        True
    """
    column_names = get_column_names(x)
    features = encode_features(x, y) if is_adaptive(kernel, bandwidths) else None
    if features is None:
        x, y = flatten_samples(x, y, batched=False)
        _check_finite("x", x[0], column_names)
        _check_finite("y", y[0], column_names)
    else:
        x = features.x[None]
        y = features.y[None]
    check_row_count("x", x.shape[1], unbiased)
    check_row_count("y", y.shape[1], unbiased)
    if not hasattr(seed, "__index__"):
        raise ValueError(f"seed must be an integer, not {seed!r}")

    generator = create_generator(operator.index(seed), x[0], y[0])
    drawn = draw_permutations(x.shape[1], y.shape[1], permutations, generator, x.device)
    pooled = torch.cat([x, y], dim=1).index_select(1, drawn.order)
    with torch.autocast(x.device.type, enabled=False):
        if features is None:
            kernel = kernel or "multiscale"
            parsed = parse_bandwidths(kernel, bandwidths)
            statistics, offset, tolerance = compute_permuted_mmd(x, y, pooled, drawn, kernel, parsed, unbiased, backend)
            feature_scores = None
        else:
            kernel_name = None if kernel is None else str(kernel)
            statistics, column_scores = combine_p_values(
                pooled[0], features.column_weights, drawn, kernel_name, generator, backend
            )
            offset = 0.0
            tolerance = TIE_TOLERANCE
            feature_scores = combine_column_scores(column_scores.cpu(), features.indices)

    statistics = statistics.cpu().double()
    is_as_extreme = statistics >= statistics[0] - tolerance  # includes ties, and the observed labels
    p_value = float(is_as_extreme.sum()) / len(statistics)
    statistics = statistics + offset
    if not (statistics.isfinite().all() and math.isfinite(tolerance)):  # the p-value would be meaningless
        raise ValueError(f"the kernel's values on this data are not finite in {x.dtype}: rescale it, or pass float64")
    if features is None and not unbiased and not callable(kernel):
        statistics.clamp_min_(0)  # only rounding makes V negative
    return MMDTestResult(
        float(statistics[0]),
        p_value,
        null_statistics=statistics[1:],
        feature_scores=feature_scores,
        feature_names=column_names,
        tie=tolerance,
    )


def _check_finite(name: str, rows: Tensor, column_names: Sequence[Any] | None) -> None:
    if len(rows) == 0 or all(extreme.isfinite() for extreme in rows.aminmax()):
        return
    index = int((~rows.isfinite()).any(0).nonzero()[0])
    column = index if column_names is None else column_names[index]
    raise ValueError(
        f"column {column!r} of {name} holds NaN or an infinity: call mmd_test with no kernel or bandwidths"
    )
