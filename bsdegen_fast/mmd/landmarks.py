"""Summarizes a reference y as weighted landmarks L, whose kernel mean embedding approximates that of y.

1. A first pass over y draws a random sample of its rows, and resolves the bandwidths.
2. The landmarks start at well-separated rows of that sample, and descend the MMD between themselves and the sample.
3. A second pass computes b = mean K_LY, and the exact gradient at validation rows, which are not landmarks.
4. The weights a minimize aᵀK_LL a − 2aᵀb. That is the Nyström system K_LL a = b, constrained to a ≥ 0 and Σa = 1.

With those constraints the summary is an ordinary weighted sample. The primitives require non-negative weights, and
the energy kernel is positive definite only between samples of equal total weight.
"""

import math
from collections.abc import Iterator
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from ..backends import Backend
from ..interfaces.mmd import KERNELS, ONLY_XY, Blocks, Pairs, RequiredGradients, Sums, get_accumulator_dtype
from ..interfaces.mmd_formulas import compute_kernel
from .arrays import Array, convert_to_tensor
from .bandwidths import resolve_parameters
from .chunks import BlockReader, Chunks
from .distances import compute_rms_multiples
from .distributed import Group
from .gram import launch_squared_distances
from .inputs import pool_rows
from .probe import select_primitives
from .settings import Settings, has_bandwidths

_SEED = 0
_VALIDATION_ROWS = 512  # the size of the x at which the error is measured
_VALIDATION_DRAWS = 16  # of x. The norm of the gradient varies by tens of percent between draws
_BANDWIDTH_SAMPLE_ROWS = 8192  # the rows whose median distance represents that of the reference
_MIN_WEIGHT = 1e-9  # of a landmark. The unbiased estimator needs two positive weights

# These were tuned on FashionMNIST with the default bandwidths, and on Gaussian, log-normal and uniform samples.
_SAMPLE_ROWS_PER_LANDMARK = 32
_BATCH_ROWS_PER_LANDMARK = 4
_SEEDING_ROUNDS = 32
_DESCENT_STEPS = 64
_CUSP_DESCENT_STEPS = 128  # for "laplace" and "energy", which converge more slowly
_POSITION_STEP_SIZE = 0.18  # as a fraction of the distance to the nearest other landmark
_LOG_WEIGHT_STEP_SIZE = 0.15
_MOMENTUM = 0.87
_PRECONDITIONER_DECAY_RATE = 4
_PRECONDITIONER_RIDGE = 0.3
_SOLVER_ITERATIONS = 500


class Summary(NamedTuple):
    """What `MMDLoss` keeps of a reference."""

    rows: Tensor  # ([B,] landmarks, *features)
    weights: Tensor | None  # ([B,] landmarks)
    columns: list[Any] | None
    bandwidths: Tensor | None  # (B or 1, count), if they were computed from the reference
    error: float
    is_exact: bool  # `rows` is the whole reference


class _WeightedRows(NamedTuple):
    rows: Tensor  # (count, d)
    weights: Tensor  # (count,), positive, in float64 on the CPU

    def select_rows(self, indices: Tensor) -> "_WeightedRows":
        return _WeightedRows(self.rows[indices], self.weights[indices])

    def normalize_weights(self) -> "_WeightedRows":
        return _WeightedRows(self.rows, self.weights / self.weights.sum())


def check_landmark_settings(landmark_count: int, settings: Settings) -> None:
    if not isinstance(landmark_count, Integral):
        raise TypeError(f"landmark_count must be an integer, not {landmark_count!r}")
    if landmark_count < 2:
        raise ValueError(f"landmark_count must be at least 2, not {landmark_count}")
    if settings.kernel == "linear":
        raise ValueError("the linear kernel takes no landmark_count: the reference's mean row is its exact summary")
    if settings.kernel not in KERNELS:
        raise ValueError(
            f"landmark_count needs a fixed, positive definite kernel, one of {KERNELS}, not a function of r²"
        )
    if isinstance(settings.bandwidths, Tensor) and settings.bandwidths.requires_grad:
        raise ValueError("landmark_count needs fixed bandwidths, but these require a gradient: detach them")


def summarize_reference(reference: Chunks, weights: Array | None, landmark_count: int, settings: Settings) -> Summary:
    """With a process group, all ranks must call this, and all get the summary of the first."""
    with torch.inference_mode(False), torch.no_grad(), BlockReader(reference, settings.batched) as reader:
        row_weights = None if weights is None else _validate_weights(weights, settings)
        summary = _summarize_blocks(reader, row_weights, landmark_count, settings)
    return summary if settings.group is None else _broadcast_summary(summary, settings.group)


def _validate_weights(weights: Array, settings: Settings) -> Tensor:
    """Returns ([B,] rows), in float64 on the CPU, with a maximum of 1 in each problem."""
    tensor = convert_to_tensor("reference_weights", weights).detach().cpu().double()
    if tensor.dim() not in ((1, 2) if settings.batched else (1,)) or tensor.numel() == 0:
        expected = "(rows,) or (batch, rows)" if settings.batched else "(rows,)"
        raise ValueError(
            f"with landmark_count, reference_weights must have shape {expected}, not {tuple(tensor.shape)}"
        )
    min_rows = 2 if settings.unbiased else 1
    is_in_range = (tensor >= 0) & (tensor < math.inf)
    if not is_in_range.all() or (tensor > 0).sum(-1).min() < min_rows:
        raise ValueError(f"reference_weights must be finite and not negative, and at least {min_rows} must be positive")
    return tensor / tensor.amax(-1, keepdim=True)


def _summarize_blocks(reader: BlockReader, weights: Tensor | None, landmark_count: int, settings: Settings) -> Summary:
    problems: list[_ProblemSummarizer] = []
    for index, block in _iterate_problem_blocks(reader, weights):
        if index == len(problems):
            problems.append(_ProblemSummarizer(landmark_count, settings))
        problems[index].sample_block(block)

    layout = reader.layout
    assert reader.row_count is not None
    if reader.row_count <= landmark_count:
        rows = torch.cat(list(reader), dim=1).view(*layout.batch_shape, -1, *layout.feature_shape)
        weights = None if weights is None else weights.to(layout.device, get_accumulator_dtype(rows))
        return Summary(rows, weights, layout.columns, None, error=0.0, is_exact=True)

    parameters = _resolve_problem_parameters(problems, settings)
    for problem, problem_parameters in zip(problems, parameters.split(1), strict=True):
        problem.fit_landmarks(problem_parameters)
    for index, block in _iterate_problem_blocks(reader, weights):
        problems[index].accumulate_block(block)
    for problem in problems:
        problem.fit_weights()

    rows = pad_sequence([problem.landmarks.rows for problem in problems], batch_first=True)
    landmark_weights = pad_sequence([problem.landmarks.weights for problem in problems], batch_first=True)
    batch_shape = layout.batch_shape if len(problems) == 1 else (len(problems),)
    return Summary(
        rows.view(*batch_shape, -1, *layout.feature_shape),
        landmark_weights.squeeze(0).to(rows),
        layout.columns,
        parameters if _has_data_bandwidths(settings) else None,
        error=max(problem.measure_error() for problem in problems),
        is_exact=False,
    )


def _iterate_problem_blocks(reader: BlockReader, weights: Tensor | None) -> Iterator[tuple[int, _WeightedRows]]:
    """Makes one pass. For each block, yields each problem's index and its rows of positive weight."""
    start = 0
    for block in reader:
        stop = start + block.shape[1]
        if weights is None:
            block_weights = torch.ones(1, stop - start, dtype=torch.float64, device="cpu")
        elif stop > weights.shape[-1]:
            raise ValueError(f"reference has more rows than the {weights.shape[-1]} of reference_weights")
        else:
            block_weights = torch.atleast_2d(weights)[:, start:stop]
        if len(block) != len(block_weights) and min(len(block), len(block_weights)) > 1:
            raise ValueError(f"reference holds {len(block)} problems, but reference_weights holds {len(block_weights)}")

        problem_count = max(len(block), len(block_weights))
        block = block.expand(problem_count, -1, -1)
        block_weights = block_weights.expand(problem_count, -1)
        for index in range(problem_count):
            problem_block = _WeightedRows(block[index], block_weights[index])
            yield index, problem_block.select_rows(problem_block.weights > 0)
        start = stop
    if weights is not None and start != weights.shape[-1]:
        raise ValueError(f"reference has {start} rows, but reference_weights has {weights.shape[-1]}")


def _has_data_bandwidths(settings: Settings) -> bool:
    return has_bandwidths(settings.kernel) and (settings.bandwidths is None or isinstance(settings.bandwidths, str))


def _resolve_problem_parameters(problems: list["_ProblemSummarizer"], settings: Settings) -> Tensor:
    """Returns `Pairs.parameters` with a row for each problem. As in the estimator, all used rows count equally."""
    samples = [problem.uniform_reservoir.get_sample().rows for problem in problems]
    rows = pad_sequence(samples, batch_first=True)
    mask = pad_sequence([sample.new_ones(len(sample)) for sample in samples], batch_first=True)
    pooled = pool_rows(rows[:, :0], rows, mask[:, :0], mask)
    backend = _select_backend(settings)
    bandwidths = settings.bandwidths
    if isinstance(bandwidths, Tensor):
        bandwidths = bandwidths.to(rows.device)
    parameters = resolve_parameters(settings.kernel, bandwidths, pooled, backend)
    if _has_data_bandwidths(settings) and bandwidths != "median":  # multiples of the RMS distance, which is known
        sample_rms = compute_rms_multiples(pooled, (1.0,), (0, math.inf), backend)
        reference_rms = rows.new_tensor([problem.moments.compute_rms_distance() for problem in problems])
        parameters = parameters * (reference_rms[:, None] / sample_rms)
    return parameters.expand(len(problems), -1).contiguous()


def _select_backend(settings: Settings) -> Backend:
    """A named native backend may suit only the device that the module is moved to later."""
    return "torch" if settings.backend == "torch" else "auto"


def _broadcast_summary(summary: Summary, group: Group) -> Summary:
    """The ranks partition the landmarks, which would differ if they read the rows in different orders."""
    objects = [_move_summary(summary, torch.device("cpu"))]
    dist.broadcast_object_list(objects, group=group, group_src=0)
    return _move_summary(objects[0], summary.rows.device)


def _move_summary(summary: Summary, device: torch.device) -> Summary:
    return Summary._make(field.to(device) if isinstance(field, Tensor) else field for field in summary)


class _Reservoir:
    """A weighted sample without replacement from a stream, by priority sampling (Duffield, Lund and Thorup, 2007)."""

    _sample: _WeightedRows  # in order of decreasing priority
    _priorities: Tensor

    def __init__(self, capacity: int, generator: torch.Generator) -> None:
        self._capacity = capacity
        self._generator = generator
        self._threshold = 0.0  # the highest priority of a discarded row

    def add_block(self, block: _WeightedRows) -> None:
        uniform = torch.rand(len(block.rows), generator=self._generator, dtype=torch.float64, device="cpu")
        priorities = block.weights / (1 - uniform)
        if hasattr(self, "_sample"):
            priorities = torch.cat([self._priorities, priorities])
            block = _WeightedRows._make(map(torch.cat, zip(self._sample, block, strict=True)))
        priorities, indices = priorities.sort(descending=True, stable=True)
        if len(priorities) > self._capacity:
            self._threshold = max(self._threshold, float(priorities[self._capacity]))
        self._priorities = priorities[: self._capacity]
        self._sample = block.select_rows(indices[: self._capacity])

    def get_sample(self) -> _WeightedRows:
        """Returns the rows with weights that make their sums unbiased for those of the stream."""
        return _WeightedRows(self._sample.rows, self._sample.weights.clamp_min(self._threshold))


class _Moments:
    """The mean and the sum of squared deviations of a stream of rows (Chan, Golub and LeVeque, 1979)."""

    def __init__(self) -> None:
        self._row_count = 0
        self._mean: Tensor | float = 0.0
        self._squared_deviations = 0.0

    def add_rows(self, rows: Tensor) -> None:
        if len(rows) == 0:
            return
        rows = rows.to(get_accumulator_dtype(rows))
        mean = rows.mean(0)
        shift = mean - self._mean
        fraction = len(rows) / (self._row_count + len(rows))
        self._squared_deviations += float((rows - mean).square_().sum())
        self._squared_deviations += float(shift.square().sum()) * self._row_count * fraction
        self._mean = self._mean + fraction * shift
        self._row_count += len(rows)

    def compute_rms_distance(self) -> float:
        """As `rms_distance`, it is 1 if all rows coincide."""
        if self._squared_deviations == 0:
            return 1.0
        return math.sqrt(2 * self._squared_deviations / (self._row_count - 1))


class _ProblemSummarizer:
    """The steps of this module's docstring for one problem, as methods in the order in which they are called."""

    landmarks: _WeightedRows

    def __init__(self, landmark_count: int, settings: Settings) -> None:
        self._landmark_count = landmark_count
        self._kernel = str(settings.kernel)
        self._backend = _select_backend(settings)
        self._generator = torch.Generator().manual_seed(_SEED)
        self._reservoir = _Reservoir(_SAMPLE_ROWS_PER_LANDMARK * landmark_count, self._generator)
        self.uniform_reservoir = _Reservoir(_BANDWIDTH_SAMPLE_ROWS, self._generator)
        self.moments = _Moments()
        self._total_weight = 0.0
        self._kernel_means: Tensor | float = 0.0
        self._exact_gradient: Tensor | float = 0.0

    def sample_block(self, block: _WeightedRows) -> None:
        if not block.rows.isfinite().all():
            raise ValueError("with landmark_count, reference must be finite, except in rows of weight 0")
        self._reservoir.add_block(block)
        self.uniform_reservoir.add_block(block._replace(weights=torch.ones_like(block.weights)))
        self.moments.add_rows(block.rows)
        self._total_weight += float(block.weights.sum())

    def fit_landmarks(self, parameters: Tensor) -> None:
        self._parameters = parameters
        sample = self._reservoir.get_sample()
        self._is_exact = len(sample.rows) <= self._landmark_count  # the other rows have weight 0
        if self._is_exact:
            self.landmarks = sample
            return
        seed_indices, seed_weights, covers_sample = self._select_seeds(sample)
        self.landmarks = _WeightedRows(sample.rows[seed_indices], seed_weights).normalize_weights()
        self._validation_sample = self._draw_rows(
            sample._replace(weights=sample.weights.index_fill(0, seed_indices, 0))
        )
        if not covers_sample:
            self._descend_mmd(self._split_batches(sample))

    def _draw_rows(self, sample: _WeightedRows) -> _WeightedRows:
        """Returns independent draws from `sample`, with equal weights."""
        indices = sample.weights.multinomial(_VALIDATION_ROWS, replacement=True, generator=self._generator)
        return _WeightedRows(sample.rows[indices], sample.weights.new_ones(_VALIDATION_ROWS)).normalize_weights()

    def _select_seeds(self, sample: _WeightedRows) -> tuple[Tensor, Tensor, bool]:
        """k-means++ seeding, several rows at a time.

        Returns the seeds' indices, the total weight of the rows nearest to each, and whether every row equals a seed.
        """
        seed_indices = torch.empty(0, dtype=torch.int64, device="cpu")
        nearest_seeds = torch.zeros_like(sample.weights, dtype=torch.int64)
        nearest_squared = torch.full_like(sample.weights, math.inf)
        scores = sample.weights
        while len(seed_indices) < self._landmark_count:
            count = min(math.ceil(self._landmark_count / _SEEDING_ROUNDS), self._landmark_count - len(seed_indices))
            priorities = scores / torch.empty_like(scores).exponential_(generator=self._generator)
            new_indices = priorities.topk(count).indices
            distances = launch_squared_distances(sample.rows[None], sample.rows[new_indices][None], self._backend)
            squared, offsets = distances[0].cpu().min(1)
            nearest_seeds = torch.where(squared < nearest_squared, len(seed_indices) + offsets, nearest_seeds)
            nearest_squared = nearest_squared.minimum(squared)
            scores = sample.weights * nearest_squared
            seed_indices = torch.cat([seed_indices, new_indices])
        seed_weights = nearest_seeds.bincount(sample.weights, minlength=self._landmark_count)
        return seed_indices, seed_weights, not nearest_squared.any()

    def _split_batches(self, sample: _WeightedRows) -> list[_WeightedRows]:
        """Returns a random partition. A row's weight is divided among copies, so that no row dominates its batch."""
        copy_counts = (sample.weights / sample.weights.mean()).long().clamp_min(1)
        sample = sample._replace(weights=sample.weights / copy_counts)
        indices = torch.repeat_interleave(copy_counts)
        indices = indices[torch.randperm(len(indices), generator=self._generator, device="cpu")]
        batch_count = math.ceil(len(indices) / (_BATCH_ROWS_PER_LANDMARK * self._landmark_count))
        return [sample.select_rows(batch).normalize_weights() for batch in indices.tensor_split(batch_count)]

    def _descend_mmd(self, batches: list[_WeightedRows]) -> None:
        """Normalized, preconditioned stochastic descent with Nesterov momentum, in the positions and log weights."""
        rows, weights = self.landmarks  # updated in place
        squared = launch_squared_distances(rows[None], rows[None], self._backend)[0].fill_diagonal_(math.inf)
        step_sizes = _POSITION_STEP_SIZE * squared.amin(1, keepdim=True).sqrt()
        preconditioner = _compute_preconditioner(self._compute_gram())
        position_preconditioner = preconditioner.to(rows)
        position_momentum = torch.zeros_like(rows, dtype=step_sizes.dtype)
        weight_momentum = torch.zeros_like(weights)
        needs = RequiredGradients(x=True, weights=True)
        step_count = _CUSP_DESCENT_STEPS if self._kernel in ("laplace", "energy") else _DESCENT_STEPS
        for step in range(step_count):
            sums = self._sum_pairs(self.landmarks, batches[step % len(batches)], needs, Blocks(yy=False))
            assert sums.x is not None and sums.x_weights is not None
            decay = (1 - step / step_count) ** 2
            witness_gradient = sums.x[0] / weights.to(rows).clamp_min(torch.finfo(rows.dtype).tiny)[:, None]
            position_gradient = torch.mm(position_preconditioner, witness_gradient, out=sums.x[0])  # escapes autocast
            directions = _update_momentum(position_momentum, position_gradient)
            normalize(directions, eps=torch.finfo(directions.dtype).tiny, out=directions)
            rows.addcmul_(directions, step_sizes, value=-decay)

            witness = sums.x_weights[0].to(weights)
            weight_gradient = preconditioner @ (witness - witness @ weights)
            weight_directions = _update_momentum(weight_momentum, weight_gradient - weight_gradient @ weights).sign()
            weights.mul_(torch.exp(-decay * _LOG_WEIGHT_STEP_SIZE * weight_directions))
            weights.div_(weights.sum())

    def accumulate_block(self, block: _WeightedRows) -> None:
        if self._is_exact or len(block.rows) == 0:
            return
        block = block._replace(weights=block.weights / self._total_weight)
        sums = self._sum_pairs(self.landmarks, block, RequiredGradients(weights=True), ONLY_XY)
        assert sums.x_weights is not None
        self._kernel_means = self._kernel_means + sums.x_weights[0].cpu().double() / -2
        self._exact_gradient = self._exact_gradient + self._compute_validation_gradient(block)

    def fit_weights(self) -> None:
        rows, weights = self.landmarks
        if not self._is_exact:
            weights = _solve_on_simplex(self._compute_gram(), torch.as_tensor(self._kernel_means), weights)
        if not weights.isfinite().all():
            raise ValueError(f"the {self._kernel} kernel overflows {rows.dtype} on this reference: rescale the data")
        self.landmarks = _WeightedRows(rows, (weights / weights.sum()).clamp_min(_MIN_WEIGHT))

    def _compute_gram(self) -> Tensor:
        """Returns K_LL, in float64 on the CPU."""
        points = self.landmarks.rows.cpu().double()[None]
        return compute_kernel(self._kernel, points, points, self._parameters.cpu().double())[0]

    def measure_error(self) -> float:
        """Returns the norm of the gradient's error at the validation rows, over the RMS norm of the exact gradient."""
        if self._is_exact:
            return 0.0
        error = self._compute_validation_gradient(self.landmarks) - self._exact_gradient
        sample = self._reservoir.get_sample()
        norms = []
        for _ in range(_VALIDATION_DRAWS):
            repulsion = -self._compute_validation_gradient(self._draw_rows(sample))  # the xx term's gradient
            norms.append((self._exact_gradient + repulsion).norm())
        rms_norm = torch.stack(norms).square().mean().sqrt()
        return float(error.norm() / rms_norm) if error.any() else 0.0

    def _compute_validation_gradient(self, y: _WeightedRows) -> Tensor:
        """Returns the gradient of the xy term in the validation rows."""
        sums = self._sum_pairs(self._validation_sample, y, RequiredGradients(x=True), ONLY_XY)
        assert sums.x is not None
        return sums.x[0].cpu().double()

    def _sum_pairs(self, x: _WeightedRows, y: _WeightedRows, needs: RequiredGradients, blocks: Blocks) -> Sums:
        """Returns the gradients of xx − 2 xy, or of those of its terms that are in `blocks`."""
        x_weights = x.weights.to(x.rows)[None]
        y_weights = y.weights.to(y.rows)[None]
        pairs = Pairs(x.rows[None], y.rows[None], x_weights, y_weights, self._parameters, self._kernel, True, blocks)
        factors = x.rows.new_tensor([[1, 0, -2]], dtype=get_accumulator_dtype(x.rows))
        primitives = select_primitives("compute_pair_sums", pairs, self._backend, needs)
        return primitives.compute_pair_sums(pairs, factors, needs)


def _compute_preconditioner(gram: Tensor) -> Tensor:
    """Returns a matrix that damps the gradient's smooth modes, in which nearby landmarks move together.

    Those modes have the highest curvature. The matrix inverts a Gaussian of the distances in the kernel's feature
    space, which is positive semidefinite for every kernel (Schoenberg, 1938).
    """
    diagonal = gram.diagonal()
    squared = (diagonal[:, None] + diagonal - 2 * gram).clamp_min_(0)
    squared /= squared.mean().clamp_min(torch.finfo(gram.dtype).tiny)
    similarities = squared.mul_(-_PRECONDITIONER_DECAY_RATE).exp_()
    similarities.diagonal().add_(_PRECONDITIONER_RIDGE)
    return torch.linalg.inv_ex(similarities).inverse  # `fit_weights` reports the NaN of a kernel that overflows


def _update_momentum(momentum: Tensor, gradient: Tensor) -> Tensor:
    """Adds `gradient` to `momentum` in place, and returns Nesterov's direction."""
    torch.add(gradient, momentum, alpha=_MOMENTUM, out=momentum)
    return gradient.add(momentum, alpha=_MOMENTUM)


def _solve_on_simplex(gram: Tensor, kernel_means: Tensor, weights: Tensor) -> Tensor:
    """Minimizes aᵀ gram a − 2aᵀ kernel_means over a ≥ 0 with Σa = 1, by FISTA (Beck and Teboulle, 2009).

    `gram` may be singular. The constraints, and the fixed number of steps from `weights`, regularize the solution.
    """
    row_means = gram.mean(1, keepdim=True)
    centered = gram - row_means - row_means.T + row_means.mean()
    lipschitz_bound = float(centered.norm())  # of the gradient within Σa = 1
    if lipschitz_bound == 0:
        return weights
    extrapolated = weights
    for iteration in range(_SOLVER_ITERATIONS):
        previous = weights
        weights = _project_on_simplex(extrapolated - (gram @ extrapolated - kernel_means) / lipschitz_bound)
        extrapolated = torch.lerp(weights, previous, -iteration / (iteration + 3))
    return weights


def _project_on_simplex(values: Tensor) -> Tensor:
    excess_sums = values.sort(descending=True).values.cumsum(0) - 1
    counts = torch.arange(1, len(values) + 1, device=values.device)
    return (values - (excess_sums / counts).max()).clamp_min(0)
