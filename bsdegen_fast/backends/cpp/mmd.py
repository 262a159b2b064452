"""All primitives of interfaces/mmd.py in C++, for float32 and float64."""

import struct
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from ...interfaces.mmd import (
    KERNELS,
    ONLY_XY,
    Blocks,
    Estimate,
    EstimateSpec,
    FixedY,
    MMDPrecision,
    Pairs,
    RequiredGradients,
    Sums,
    allocate_sums,
    encode_flags,
    get_row_stride,
)
from . import buffers
from .binding import c_function

_PANEL_ROWS = 64  # as in csrc/mmd_panels.h
_BLOCK_COUNT = 3
_HALF_PRECISION_FLAG = 16  # as in csrc/mmd_panels.h. A kernel ignores it where it has no faster format
# The leading arguments of each entry point that `_launch` calls. R is the samples' dtype; see `c_function`.
_PAIRS_SIGNATURE = "B RRRRR iiii iiii i"
_ESTIMATE_SIGNATURE = "BB RRRR ii D RRRR"
_ESTIMATE_SPEC_LAYOUT = struct.Struct("7q5d")  # EstimateSpec in csrc/mmd_whole_call.cpp
# Up to this size, a workspace is reused, since its allocation and page faults would slow a small call. Set by hand.
_REUSED_WORKSPACE_BYTES = 2**23
_MIN_POOLED_ELEMENTS = 2**21  # of a gradient that comes from buffers.py, which pools no smaller one

_idle_workspaces: list[Tensor] = []  # at most one for each call that has run concurrently


@cache
def _specialize_signature(name: str, signature: str, dtype: torch.dtype) -> tuple[str, str]:
    if dtype == torch.float64:
        return f"{name}_float64", signature.replace("R", "D")
    return f"{name}_float32", signature.replace("R", "F")


def _get_entry_point(name: str, signature: str, dtype: torch.dtype) -> Callable[..., None]:
    return c_function("mmd", *_specialize_signature(name, signature, dtype))


@lru_cache(maxsize=256)
def _get_workspace_bytes(thread_count: int, dtype: torch.dtype, *sizes: int) -> int:
    """`thread_count` is only part of the cache key: the binding passes torch's thread count itself."""
    byte_count = torch.zeros(1, dtype=torch.int64, device="cpu")
    _get_entry_point("mmd_workspace_bytes", "iiiii L", dtype)(*sizes, byte_count)
    return int(byte_count)


def _encode_kernel_flags(blocks: Blocks, diagonal: bool, precision: MMDPrecision) -> int:
    flags = encode_flags(blocks, diagonal)
    return flags | _HALF_PRECISION_FLAG if precision == "half" else flags


def _acquire_workspace(byte_count: int) -> Tensor:
    if byte_count <= _REUSED_WORKSPACE_BYTES:
        try:
            return _idle_workspaces.pop()
        except IndexError:
            byte_count = _REUSED_WORKSPACE_BYTES
    # NumPy requests huge pages for a large array, which avoids most page faults and TLB misses.
    return torch.from_numpy(np.empty(byte_count, np.uint8))


def _release_workspace(workspace: Tensor, byte_count: int) -> None:
    if byte_count <= _REUSED_WORKSPACE_BYTES:
        _idle_workspaces.append(workspace)


def _launch(name: str, pairs: Pairs, accumulator_count: int, signature: str, *arguments: Tensor | int | None) -> None:
    """Calls an entry point whose tasks each keep `accumulator_count` running sums."""
    x = pairs.x
    batch_size, n, d = x.shape
    sizes = (batch_size, n, pairs.y.shape[1], d)
    byte_count = _get_workspace_bytes(torch.get_num_threads(), x.dtype, *sizes, accumulator_count)
    workspace = _acquire_workspace(byte_count)
    entry_point = _get_entry_point(name, _PAIRS_SIGNATURE + signature, x.dtype)
    entry_point(
        workspace,
        *pairs.tensors,
        *sizes,
        pairs.parameters.shape[1],
        get_row_stride(pairs.parameters),
        KERNELS.index(pairs.kernel),
        _encode_kernel_flags(pairs.blocks, pairs.diagonal, pairs.precision),
        accumulator_count,
        *arguments,
    )
    _release_workspace(workspace, byte_count)


class PreparedEstimate:
    """An `EstimateKernel`. It packs the constant arguments once, since ctypes converts each argument separately."""

    def __init__(self, spec: EstimateSpec) -> None:
        batch_size, n, d = spec.x_shape
        kernel, diagonal, blocks, precision = spec.options
        dtype = spec.output.dtype
        self.spec = spec
        self._sizes = (batch_size, n, spec.y_shape[1], d)
        self._entry_point = _specialize_signature("mmd_estimate", _ESTIMATE_SIGNATURE, dtype)
        self._rule_entry_point = self._entry_point
        if spec.rule is not None and spec.rule.distance == "median":
            self._rule_entry_point = _specialize_signature("mmd_median_estimate", _ESTIMATE_SIGNATURE, dtype)
        self._rule_factors = torch.tensor([spec.rule.factors if spec.rule else ()], dtype=dtype, device="cpu")
        # `empty_like` is faster than `new_empty`, which parses a shape. The templates are expanded, to stay small.
        self._value_template = torch.empty((), dtype=dtype, device="cpu").expand(spec.output.shape)
        self._bandwidth_template = self._rule_factors.expand(batch_size, -1)
        is_pooled = dtype == torch.float32 and batch_size * max(n, spec.y_shape[1]) * d >= _MIN_POOLED_ELEMENTS
        self._allocate_gradient: Callable[[Tensor], Tensor] = _allocate_pooled if is_pooled else torch.empty_like
        packed_spec = _ESTIMATE_SPEC_LAYOUT.pack(
            *self._sizes,
            KERNELS.index(kernel),
            _encode_kernel_flags(blocks, diagonal, precision),
            spec.output.is_nonnegative,
            *spec.factors,
            *(spec.rule.limits if spec.rule else (0, 0)),
        )
        self._packed_spec = torch.frombuffer(bytearray(packed_spec), dtype=torch.uint8)

    def compute_estimate(
        self, x: Tensor, y: Tensor, parameters: Tensor | None, fixed_y: FixedY | None, needs: RequiredGradients
    ) -> Estimate:
        value = torch.empty_like(self._value_template)
        grad_x = self._allocate_gradient(x) if needs.x else None
        grad_y = self._allocate_gradient(y) if needs.y else None
        yy_term, y_weights = fixed_y or (None, None)
        entry_point = self._entry_point
        bandwidths = None
        if parameters is None:
            entry_point = self._rule_entry_point
            parameters = self._rule_factors
            bandwidths = torch.empty_like(self._bandwidth_template)

        byte_count = _get_workspace_bytes(torch.get_num_threads(), x.dtype, *self._sizes, _BLOCK_COUNT)
        workspace = _acquire_workspace(byte_count)
        c_function("mmd", *entry_point)(
            workspace,
            self._packed_spec,
            x,
            y,
            y_weights,
            parameters,
            parameters.shape[1],
            get_row_stride(parameters),
            yy_term,
            value,
            grad_x,
            grad_y,
            bandwidths,
        )
        _release_workspace(workspace, byte_count)
        return Estimate(value, parameters if bandwidths is None else bandwidths, grad_x, grad_y)


def _allocate_pooled(rows: Tensor) -> Tensor:
    return buffers.empty(*rows.shape)


@lru_cache(maxsize=256)
def prepare_estimate(spec: EstimateSpec) -> PreparedEstimate:
    return PreparedEstimate(spec)


def compute_pair_sums(pairs: Pairs, factors: Tensor, needs: RequiredGradients) -> Sums:
    sums = allocate_sums(pairs, needs)
    accumulator_count = _BLOCK_COUNT
    if needs.bandwidths:
        accumulator_count += pairs.parameters.shape[1]
    outputs = (sums.blocks, sums.x, sums.y, sums.x_weights, sums.y_weights, sums.bandwidths)
    _launch("mmd_pair_sums", pairs, accumulator_count, "Di DRRDDD", factors, get_row_stride(factors), *outputs)
    return sums


def compute_kernel_matrix(pairs: Pairs) -> Tensor:
    matrix = pairs.x.new_empty(*pairs.x.shape[:2], pairs.y.shape[1])
    _launch("mmd_kernel_matrix", pairs._replace(blocks=ONLY_XY), 0, "R", matrix)
    return matrix


def compute_distance_histogram(pairs: Pairs, prefix: Tensor, shift: int, bits: int) -> Tensor:
    bin_count = 2**bits
    counts = prefix.new_empty(len(prefix), bin_count)
    _launch("mmd_distance_histogram", pairs, bin_count, "LiL", prefix, shift, counts)
    return counts


def compute_median_distance(pairs: Pairs) -> Tensor:
    medians = pairs.x.new_empty(len(pairs.x))
    _launch("mmd_median_distance", pairs, 0, "R", medians)
    return medians


def compute_rms_bandwidths(pairs: Pairs, limits: tuple[float, float]) -> Tensor:
    batch_size, n, d = pairs.x.shape
    bandwidth_count = pairs.parameters.shape[1]
    bandwidths = pairs.x.new_empty(batch_size, bandwidth_count)
    entry_point = _get_entry_point("mmd_rms_bandwidths", "RRRRR iiii i rr R", pairs.x.dtype)
    entry_point(*pairs.tensors, batch_size, n, pairs.y.shape[1], d, bandwidth_count, *limits, bandwidths)
    return bandwidths


def _allocate_gradients(pairs: Pairs, needs: RequiredGradients) -> tuple[Tensor | None, Tensor | None]:
    grad_x = torch.empty_like(pairs.x) if needs.x else None
    grad_y = torch.empty_like(pairs.y) if needs.y else None
    return grad_x, grad_y


def compute_gram(pairs: Pairs, with_squared: bool, with_values: bool) -> tuple[Tensor | None, Tensor | None]:
    batch_size, n, _ = pairs.x.shape
    m = pairs.y.shape[1]
    shape = (batch_size, n + m, n + m) if pairs.blocks.xx else (batch_size, n, m)
    squared = pairs.x.new_empty(shape) if with_squared else None
    values = pairs.x.new_empty(shape, dtype=torch.float64) if with_values else None
    _launch("mmd_gram", pairs, 0, "RD", squared, values)
    return squared, values


def compute_gram_backward(
    pairs: Pairs, squared: Tensor, grad_output: Tensor, of_values: bool, needs: RequiredGradients
) -> tuple[Tensor | None, Tensor | None]:
    gradients = _allocate_gradients(pairs, needs)
    grad_values = grad_output if of_values else None
    grad_squared = None if of_values else grad_output
    _launch("mmd_gram_backward", pairs, 0, "R DR RR", squared, grad_values, grad_squared, *gradients)
    return gradients


def compute_signed_weights(x_weights: Tensor, y_weights: Tensor) -> Tensor | None:
    batch_size = len(x_weights) if x_weights.dim() == 3 else 1
    weighting_count, n = x_weights.shape[-2:]
    m = y_weights.shape[-1]
    signed_weights = x_weights.new_empty(batch_size, weighting_count, n + m, dtype=torch.float64)
    is_valid = x_weights.new_empty(1, dtype=torch.int64)
    entry_point = _get_entry_point("mmd_signed_weights", "RR iiii DL", x_weights.dtype)
    entry_point(x_weights, y_weights, batch_size, weighting_count, n, m, signed_weights, is_valid)
    return signed_weights if is_valid.item() else None


def compute_quadratic_forms(pairs: Pairs, weights: Tensor, with_squared: bool) -> tuple[Tensor, Tensor | None]:
    batch_size, weighting_count, row_count = weights.shape
    forms = weights.new_empty(batch_size, weighting_count)
    squared = pairs.x.new_empty(batch_size, row_count, row_count) if with_squared else None
    _launch("mmd_quadratic_forms", pairs, weighting_count, "DRD", weights, squared, forms)
    return forms, squared


def compute_quadratic_forms_backward(
    pairs: Pairs, weights: Tensor, squared: Tensor | None, grad_output: Tensor, needs: RequiredGradients
) -> tuple[Tensor | None, Tensor | None]:
    gradients = _allocate_gradients(pairs, needs)
    arguments = (weights, weights.shape[1], squared, grad_output, *gradients)
    _launch("mmd_quadratic_forms_backward", pairs, 0, "Di RD RR", *arguments)
    return gradients


def compute_bin_sums(rows: Tensor, kernel: str, bandwidths: Tensor, constants: Tensor, bins: Tensor) -> Tensor:
    kernel_count = len(bandwidths)
    bin_count = int(bins[-1]) + 1
    panel_count = len(bins) // _PANEL_ROWS + 1
    sums = constants.new_zeros(kernel_count, bin_count, bin_count)
    panel_sums = constants.new_zeros(panel_count, kernel_count, bin_count)  # for the bins that span two panels
    pairs = Pairs(rows, rows[:, :0], None, None, bandwidths.view(1, -1), kernel)
    _launch("mmd_bin_sums", pairs, 0, "Lii DDD", bins, bin_count, kernel_count, constants, sums, panel_sums)
    return sums
