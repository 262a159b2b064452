"""The sums over pairs and their gradients, in as few PyTorch operations as stay accurate.

Each tile pairs rows of one sample with pooled columns, and only its rows get a gradient. Kernel values are float64
wherever the device supports it.
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from ...interfaces.mmd import Pairs, RequiredGradients, Sums, allocate_sums
from ...interfaces.mmd_formulas import CenteredPolynomial
from . import mmd_differences
from .mmd_products import MIN_FLOAT32_FEATURES, MatmulDistances, PooledPoints, PooledTile

# (rows, columns). A CPU tile's float64 values take 1 or 2 MiB, and a GPU tile's 64 MiB.
_CPU_TILE_SHAPE = (128, 1024)
_CPU_FLOAT32_TILE_SHAPE = (256, 1024)
_GPU_TILE_SHAPE = (2048, 4096)


def compute_pair_sums(pairs: Pairs, factors: Tensor, needs: RequiredGradients) -> Sums:
    with torch.autocast(pairs.x.device.type, enabled=False):
        accumulator = _PairSumAccumulator(pairs, factors, needs)
        for tile in _iterate_tiles(pairs, needs):
            accumulator.add_tile(tile)
        return accumulator.finish_sums()


def _get_tile_shape(x: Tensor) -> tuple[int, int]:
    if not x.is_cpu:
        return _GPU_TILE_SHAPE
    return _CPU_TILE_SHAPE if x.shape[2] < MIN_FLOAT32_FEATURES else _CPU_FLOAT32_TILE_SHAPE


def _iterate_tiles(pairs: Pairs, needs: RequiredGradients) -> Iterator[PooledTile]:
    batch_size, n, _ = pairs.x.shape
    row_count = n + pairs.y.shape[1]
    height, width = _get_tile_shape(pairs.x)
    pairs_per_problem = min(row_count, height) * min(row_count, width)
    problems_per_tile = max(height * width // max(pairs_per_problem, 1), 1)
    sample_ranges = ((0, n), (n, row_count))

    for problem_start, side in product(range(0, batch_size, problems_per_tile), (0, 1)):
        problems = slice(problem_start, problem_start + problems_per_tile)
        sample_start, sample_stop = sample_ranges[side]
        for row_start in range(sample_start, sample_stop, height):
            rows = slice(row_start, min(row_start + height, sample_stop))
            for span_start, span_stop, multiplicity in _get_column_spans(pairs, needs, side, rows):
                for column_start in range(span_start, span_stop, width):
                    columns = slice(column_start, min(column_start + width, span_stop))
                    yield PooledTile(side, problems, rows, columns, multiplicity)


def _get_column_spans(pairs: Pairs, needs: RequiredGradients, side: int, rows: slice) -> list[tuple[int, int, int]]:
    """Returns (start, stop, multiplicity) for each range of pooled columns that `rows` are paired with."""
    n = pairs.x.shape[1]
    row_count = n + pairs.y.shape[1]
    blocks = pairs.blocks
    if side == 0:
        has_gradient = needs.x or needs.weights
        start = 0 if blocks.xx else n
        stop = row_count if blocks.xy else n
    else:
        has_gradient = needs.y or needs.weights
        start = 0 if blocks.xy and has_gradient else n  # the rows of x already give the value of xy
        stop = row_count if blocks.yy else n
    if blocks[side] and not has_gradient:  # the pairs on and above the diagonal are enough
        return [(rows.start, rows.stop, 1), (rows.stop, stop, 2)]
    return [(start, stop, 1)]


def _evaluate_profile(
    kernel: str, squared: Tensor, scale: Tensor, with_slope: bool, out: Tensor | None
) -> tuple[Tensor, Tensor | None, float]:
    """Returns φ(u) at u = scale · r², and φ′(u) as a tensor and its constant factor. `out` may be `squared`."""
    if kernel == "rbf":
        value = torch.mul(squared, -0.5 * scale, out=out).exp_()
        return value, value, -0.5
    u = torch.mul(squared, scale, out=out)
    if kernel == "multiscale":
        value = u.add_(1).reciprocal_()
        return value, value.square() if with_slope else None, -1
    if kernel == "imq":
        value = u.add_(1).rsqrt_()
        return value, value**3 if with_slope else None, -0.5
    root = u.sqrt_()
    value = root.neg().exp_() if kernel == "laplace" else root.neg()
    if not with_slope:
        return value, None, 0
    slope = torch.div(value, root, out=root) if kernel == "laplace" else root.reciprocal_()
    return value, slope.nan_to_num_(nan=torch.nan, posinf=0), -0.5  # the subgradient at r = 0 is 0


class _PairSumAccumulator:
    def __init__(self, pairs: Pairs, factors: Tensor, needs: RequiredGradients) -> None:
        self.pairs = pairs
        self.needs = needs
        self.points = PooledPoints(pairs)
        self.sums = allocate_sums(pairs, needs)
        for tensor in self.sums:
            if tensor is not None:
                tensor.zero_()
        batch_size, n, _ = pairs.x.shape
        row_count = self.points.rows.shape[1]

        # (B, 2, n + m): for each sample, the weights of its rows, and 0 for those of the other.
        self.weights = factors.new_zeros(batch_size, 2, row_count)
        self.weights[:, 0, :n] = 1 if pairs.x_weights is None else pairs.x_weights
        self.weights[:, 1, n:] = 1 if pairs.y_weights is None else pairs.y_weights
        # (B, 2, 2): the factor on a pair in its row's gradient, by the samples of the row and of the column.
        xx, yy, xy = factors.expand(batch_size, 3).unbind(1)
        self.gradient_factors = torch.stack([xx + xx, xy, xy, yy + yy], dim=1).view(batch_size, 2, 2)
        self.column_factors = self.gradient_factors @ self.weights
        self.row_sums = factors.new_zeros(batch_size, row_count, 2)  # each row's weighted sum over each sample
        self.parameters = pairs.parameters.to(self.points.accumulator_dtype).expand(batch_size, -1)
        self.inverse_variances = self.parameters.pow(-2)[:, :, None, None]

    def add_tile(self, tile: PooledTile) -> None:
        side, problems, rows, columns, multiplicity = tile
        gradient = self.sums.x if side == 0 else self.sums.y
        column_weights = self.weights[problems, :, columns].mT
        if multiplicity > 1:
            column_weights = column_weights.clone()
            column_weights[:, :, side] *= multiplicity
        column_factors = None if gradient is None else self.column_factors[problems, side, None, columns]

        if self.pairs.kernel == "polynomial":
            values, row_gradient = self._evaluate_polynomial(tile, column_factors)
        else:
            distances = self._compute_distances(tile)
            values, derivatives = self._evaluate_radial(tile, distances.squared, column_weights, column_factors)
            row_gradient = None if derivatives is None else distances.compute_row_gradient(derivatives)

        self.row_sums[problems, rows].baddbmm_(values, column_weights)
        if gradient is not None and row_gradient is not None:
            sample_start = 0 if side == 0 else self.pairs.x.shape[1]
            sample_rows = slice(rows.start - sample_start, rows.stop - sample_start)
            row_weights = self.weights[problems, side, rows, None].to(row_gradient.dtype)
            gradient[problems, sample_rows].addcmul_(row_gradient, row_weights)

    def _compute_distances(self, tile: PooledTile) -> MatmulDistances | mmd_differences.DifferenceDistances:
        if mmd_differences.should_use_differences(self.pairs):
            return mmd_differences.DifferenceDistances(*self.points.slice_tile(tile), tile.diagonal_offset)
        return MatmulDistances(self.points, tile)

    def _evaluate_polynomial(self, tile: PooledTile, column_factors: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the kernel's values and, if there are `column_factors`, the gradient of their weighted sum."""
        a, b = self.points.slice_tile(tile)
        dtype = self.weights.dtype
        polynomial = CenteredPolynomial(a.to(dtype), b.to(dtype), self.parameters[tile.problems])
        values = polynomial.compute_values()
        if not self.pairs.diagonal:
            tile.fill_diagonal(values, 0)
        if column_factors is None:
            return values, None
        pair_factors = column_factors.repeat(1, a.shape[1], 1)
        if not self.pairs.diagonal:
            tile.fill_diagonal(pair_factors, 0)
        return values, polynomial.compute_row_gradient(pair_factors)

    def _evaluate_radial(
        self, tile: PooledTile, squared: Tensor, column_weights: Tensor, column_factors: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the kernel's values and, if there are `column_factors`, their product with 2 ∂k/∂r²."""
        kernel = self.pairs.kernel
        scales = self.inverse_variances[tile.problems].unbind(1)
        with_slope = column_factors is not None or self.needs.bandwidths
        values: Tensor | None = None
        derivatives: Tensor | None = None
        for index, scale in enumerate(scales):
            can_overwrite = index == len(scales) - 1 and not self.needs.bandwidths
            out = squared if can_overwrite else None
            value, slope, slope_factor = _evaluate_profile(kernel, squared, scale, with_slope, out)
            if slope is not None and self.needs.bandwidths:
                self._add_bandwidth_gradient(tile, index, slope * squared * (slope_factor * scale), column_weights)
            if slope is not None and column_factors is not None:
                factors = column_factors * (2 * slope_factor * scale)
                derivatives = slope * factors if derivatives is None else derivatives.addcmul_(slope, factors)
            values = value if values is None else values.add_(value)

        assert values is not None
        diagonal_value = len(scales) if self.pairs.diagonal and kernel != "energy" else 0
        tile.fill_diagonal(values, diagonal_value)
        if derivatives is not None:
            tile.fill_diagonal(derivatives, 0)
        return values, derivatives

    def _add_bandwidth_gradient(self, tile: PooledTile, index: int, log_slopes: Tensor, column_weights: Tensor) -> None:
        """Adds to the gradient of bandwidth `index`. `log_slopes` is u φ′(u), and ∂u/∂σ = −2u/σ."""
        assert self.sums.bandwidths is not None
        tile.fill_diagonal(log_slopes, 0)
        row_weights = self.weights[tile.problems, tile.side, None, tile.rows]
        sums_by_sample = (row_weights @ log_slopes @ column_weights)[:, 0]
        factors = self.gradient_factors[tile.problems, tile.side]
        total = factors[:, tile.side] * sums_by_sample[:, tile.side]
        if tile.side == 0:  # the rows of y would count xy a second time
            total += 2 * factors[:, 1] * sums_by_sample[:, 1]
        self.sums.bandwidths[tile.problems, index] -= total / self.parameters[tile.problems, index]

    def finish_sums(self) -> Sums:
        sums = self.sums
        n = self.pairs.x.shape[1]
        # An infinite input gives NaN here. It could otherwise be lost where the diagonal is overwritten.
        zero_or_nan = self.points.rows.sum((1, 2))[:, None].mul_(0)
        xx, xy, _, yy = (self.weights @ self.row_sums).flatten(1).add_(zero_or_nan).unbind(1)
        torch.stack([xx, yy, xy], dim=1, out=sums.blocks)
        if sums.x_weights is not None and sums.y_weights is not None:
            sums.x_weights.copy_((self.row_sums[:, :n] @ self.gradient_factors[:, 0, :, None])[:, :, 0])
            sums.y_weights.copy_((self.row_sums[:, n:] @ self.gradient_factors[:, 1, :, None])[:, :, 0])
        return sums
