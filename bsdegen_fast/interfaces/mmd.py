"""The primitives of the MMD, and the types that they take and return."""

from enum import IntFlag
from functools import cache
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

KERNELS = ("multiscale", "rbf", "laplace", "imq", "energy", "polynomial")  # in the order of the C++ enum

# ‖a‖² + ‖b‖² − 2a·b loses log₂((‖a‖² + ‖b‖²)/r²) bits. A pair that would lose more than 4 in float32 is "close", and
# is recomputed from differences.
CLOSE_RATIO = 1 / 16

MMDPrecision = Literal["full", "half"]
FlatShape = tuple[int, int, int]  # (B, rows, d)

# The indices of the blocks of pairs. XX and YY are also the indices of the samples x and y.
XX = 0
YY = 1
XY = 2


class Blocks(NamedTuple):
    """Which blocks are summed. The sum of any other block is 0."""

    xx: bool = True
    yy: bool = True
    xy: bool = True


ALL_BLOCKS = Blocks()
WITHOUT_YY = Blocks(yy=False)
ONLY_XX = Blocks(yy=False, xy=False)
ONLY_YY = Blocks(xx=False, xy=False)
ONLY_XY = Blocks(xx=False, yy=False)


class BlockFlags(IntFlag):
    """`Blocks` and `Pairs.diagonal` as one argument of a native kernel."""

    SUMS_XX = 1 << XX
    SUMS_YY = 1 << YY
    SUMS_XY = 1 << XY
    DIAGONAL = 8


class Pairs(NamedTuple):
    """B problems, each with three blocks of pairs: xx, yy and xy. Tensors are contiguous and of one dtype.

    A radial kernel is Σ φ(r²/σ²) over the bandwidths σ in `parameters`. For the polynomial kernel k, `parameters` is a
    center c, and the value is k(a, b) − k(a, c) − k(c, b) + k(c, c), which drops the large terms that MMD cancels.
    """

    x: Tensor  # (B, n, d)
    y: Tensor  # (B, m, d)
    x_weights: Tensor | None  # (B, n), non-negative. Both weights are None, which means ones, or neither is
    y_weights: Tensor | None  # (B, m)
    parameters: Tensor  # (B or 1, bandwidth count), or (B, d)
    kernel: str
    diagonal: bool = False  # whether xx and yy pair a row with itself
    blocks: Blocks = ALL_BLOCKS
    precision: MMDPrecision = "full"  # the lowest precision allowed for the matmuls

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor]:
        return self.x, self.y, self.x_weights, self.y_weights, self.parameters


PairOptions = tuple[str, bool, Blocks, MMDPrecision]  # the fields of `Pairs` after its tensors


class RequiredGradients(NamedTuple):
    """Which gradients to compute."""

    x: bool = False
    y: bool = False
    weights: bool = False
    bandwidths: bool = False


NO_GRADIENTS = RequiredGradients()


class Sums(NamedTuple):
    """The weighted sum of each block, and the gradients of Σ factors · blocks, where factors is (B or 1, 3)."""

    blocks: Tensor  # (B, 3), in the accumulator dtype, like factors
    x: Tensor | None
    y: Tensor | None
    x_weights: Tensor | None  # in the accumulator dtype
    y_weights: Tensor | None  # in the accumulator dtype
    bandwidths: Tensor | None  # (B, bandwidth count), in the accumulator dtype
    estimate: Tensor | None = None  # (B,): Σ factors · blocks after `finish_estimate`, if the backend computes it


class OutputSpec(NamedTuple):
    """The form in which the caller gets an estimate of MMD²."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_nonnegative: bool  # whether only rounding can make the estimate negative


class BandwidthRule(NamedTuple):
    """Bandwidths as `factors` times a distance among the pooled rows. They are NaN if it is outside `limits`."""

    distance: Literal["rms", "median"]
    factors: tuple[float, ...]
    limits: tuple[float, float]


class EstimateSpec(NamedTuple):
    """What is constant among the estimates with the same shapes and settings."""

    x_shape: FlatShape
    y_shape: FlatShape
    options: PairOptions
    factors: tuple[float, float, float]  # on the sums of the blocks, for weights with a mean of 1
    rule: BandwidthRule | None
    output: OutputSpec


class FixedY(NamedTuple):
    """What an estimate takes from a constant y, instead of summing block yy."""

    term: Tensor  # the yy term, (B,), in the accumulator dtype
    weights: Tensor | None  # (B, m), validated, in the dtype of y


class Estimate(NamedTuple):
    """A finished estimate, the parameters that it used, and its gradients. Those in x and y have their shapes."""

    value: Tensor
    parameters: Tensor
    grad_x: Tensor | None
    grad_y: Tensor | None
    grad_parameters: Tensor | None = None  # (B, bandwidth count), in the accumulator dtype


class MMDPrimitives(Protocol):
    """What every backend implements."""

    def compute_pair_sums(self, pairs: Pairs, factors: Tensor, needs: RequiredGradients) -> Sums:
        """Returns the sums of the blocks, and the gradients that `needs` selects."""

    def compute_kernel_matrix(self, pairs: Pairs) -> Tensor:
        """Returns the kernel values of the xy block, (B, n, m)."""

    def compute_distance_histogram(self, pairs: Pairs, prefix: Tensor, shift: int, bits: int) -> Tensor:
        """Returns int64 counts, (B, 2^bits). Each non-zero r² is read as the integer `key` with the same bits.

        Of the unordered pairs whose key >> shift >> bits equals prefix[b], it counts how many have each value of the
        last `bits` bits of key >> shift.
        """

    def compute_rms_bandwidths(self, pairs: Pairs, limits: tuple[float, float]) -> Tensor:
        """Returns (B, count): the factors in `parameters`, (1, count), times the RMS distance among the pooled rows.

        Rows of weight 0 are excluded. The distance is 1 if the others coincide, and NaN if it is outside `limits`.
        The result has no gradient, even if x or y requires one.
        """


class EstimateKernel(Protocol):
    def compute_estimate(
        self, x: Tensor, y: Tensor, parameters: Tensor | None, fixed_y: FixedY | None, needs: RequiredGradients
    ) -> Estimate:
        """Finishes Σ factors · blocks, plus the term of `fixed_y`. It computes no gradient in the parameters.

        x and y are contiguous, in any shapes of the spec's sizes. If `parameters` is None, the spec's rule gives them.
        """


class EstimatePrimitives(Protocol):
    """Optional primitives that each do the work of several calls of `MMDPrimitives`. Only C++ implements them."""

    def prepare_estimate(self, spec: EstimateSpec) -> EstimateKernel:
        """Returns a kernel that any thread may call, any number of times."""

    def compute_median_distance(self, pairs: Pairs) -> Tensor:
        """Returns (B,): the lower median of the non-zero distances among the pooled rows of positive weight.

        It is 0 if there is no such distance, and NaN if a row is not finite or r² may overflow.
        """


class GramPrimitives(Protocol):
    """Optional primitives for several weightings, custom kernels and permutation tests. Only C++ implements them."""

    def compute_gram(self, pairs: Pairs, with_squared: bool, with_values: bool) -> tuple[Tensor | None, Tensor | None]:
        """Returns r², and a radial kernel's values in float64.

        Each is (B, n, m), or (B, n + m, n + m) if all blocks are selected.
        """

    def compute_gram_backward(
        self, pairs: Pairs, squared: Tensor, grad_output: Tensor, of_values: bool, needs: RequiredGradients
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the gradients in x and y of Σ grad_output · matrix, for the values or the r² of `compute_gram`."""

    def compute_signed_weights(self, x_weights: Tensor, y_weights: Tensor) -> Tensor | None:
        """Concatenates `x_weights`, ([B,] C, n), and −`y_weights` to float64 (B, C, n + m), each side normalized.

        A weighting that is all 0 on either side becomes all 0. Returns None unless all weights are finite and
        non-negative, and every row has a positive weight in some weighting.
        """

    def compute_quadratic_forms(
        self, pairs: Pairs, weights: Tensor, with_squared: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns Σ wᵢ wⱼ k over the pooled rows, (B, C), and r². k is radial, and `weights` float64 (B, C, n + m)."""

    def compute_quadratic_forms_backward(
        self, pairs: Pairs, weights: Tensor, squared: Tensor | None, grad_output: Tensor, needs: RequiredGradients
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the gradients in x and y of Σ grad_output · forms. If `squared` is None, r² is recomputed."""

    def compute_bin_sums(
        self, rows: Tensor, kernel: str, bandwidths: Tensor, constants: Tensor, bins: Tensor
    ) -> Tensor:
        """Returns float64 (kernels, S, S): Σ (value − constant) over the pairs i < j, by the bins of i and of j.

        `rows` is (1, N, d), and `bins` is (N,) and increases from 0 to S − 1. Each row of `bandwidths` is one kernel.
        """


def get_accumulator_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the dtype of sums that later cancel. Apple's GPUs have no float64."""
    return torch.float32 if tensor.is_mps else torch.float64


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being captured, during which the host can neither read nor supply values."""
    return tensor.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def allocate_sums(pairs: Pairs, needs: RequiredGradients) -> Sums:
    x = pairs.x
    y = pairs.y
    dtype = get_accumulator_dtype(x)
    batch_size = x.shape[0]
    return Sums(
        x.new_empty(batch_size, 3, dtype=dtype),
        torch.empty_like(x) if needs.x else None,
        torch.empty_like(y) if needs.y else None,
        x.new_empty(x.shape[:2], dtype=dtype) if needs.weights else None,
        x.new_empty(y.shape[:2], dtype=dtype) if needs.weights else None,
        x.new_empty(batch_size, pairs.parameters.shape[1], dtype=dtype) if needs.bandwidths else None,
    )


def finish_estimate(value: Tensor, output: OutputSpec) -> Tensor:
    """Converts an estimate in the accumulator dtype to `output`. The derivative is 1, also where it is clamped at 0."""
    value = value.view(output.shape)
    if output.is_nonnegative:
        value = value - value.detach().clamp_max(0)  # −∞ gives NaN
    return value.to(dtype=output.dtype, copy=True)


def get_row_stride(table: Tensor) -> int:
    """Returns the stride between the problems' rows of a (B or 1, count) tensor."""
    row_count, column_count = table.shape
    return column_count if row_count > 1 else 0


def encode_block_flags(pairs: Pairs) -> int:
    return encode_flags(pairs.blocks, pairs.diagonal)


@cache
def encode_flags(blocks: Blocks, diagonal: bool) -> int:
    switches = (*blocks, diagonal)
    return int(sum(flag for flag, is_set in zip(BlockFlags, switches, strict=True) if is_set))
