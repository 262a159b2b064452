"""A hidden layer with few inputs in one kernel: matmul, bias, dropout and activation.

The backward kernel recomputes the pre-activations, which costs less than storing and loading them.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..interfaces.euler import Layer, LayerGradients, compute_drop_threshold
from .activation import apply_chain_rule, compute_dropout_scale, evaluate_activation
from .launch import ceil_div, get_gpu, launch, round_up_to_power_of_2, sum_partials
from .matmul import multiply_split_operands

# Heuristic tile sizes: M indexes rows, N outputs and K inputs. The interpreter's time is proportional to the blocks.
BLOCK_M = tl.constexpr(256 if triton.knobs.runtime.interpret else 16)
BLOCK_K = tl.constexpr(32)
_MIN_BLOCK_N = 32
_MAX_BLOCK_N = 64
_BACKWARD_PROGRAMS_PER_SM = 4  # heuristic
_MIN_SPAN_BLOCKS = 2  # row blocks in a backward program, so that the first-use probe runs its loop twice
_TF32_ULP = tl.constexpr(2**13)  # TF32 lacks the last 13 bits of float32's mantissa


@triton.jit
def _split_tf32(x):
    """Returns x rounded to TF32, and the remainder."""
    high_bits = (x.to(tl.int32, bitcast=True) + _TF32_ULP // 2) & -_TF32_ULP
    high = high_bits.to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def _multiply_tf32x3(a, b):
    """a @ b to 21 bits, with no scaling. Triton's "tf32x3" takes twice the instructions, to handle infinities."""
    a_high, a_low = _split_tf32(a)
    b_high, b_low = _split_tf32(b)
    return multiply_split_operands(a_high, a_low, b_high, b_low)


@triton.jit
def _load_tile(matrix_ptr, offs_row, offs_column, row_count, COLUMN_COUNT: tl.constexpr):
    """Loads from a row-major matrix. The shapes of the two offsets determine whether the tile is transposed."""
    ptrs = matrix_ptr + offs_row * COLUMN_COUNT + offs_column
    mask = (offs_row < row_count) & (offs_column < COLUMN_COUNT)
    return tl.load(ptrs, mask=mask, other=0.0)


@triton.jit
def _compute_output_tile(
    x_ptr, weight_ptr, bias_ptr, seed_ptr, offs_m, offs_n, row_count, drop_threshold, keep_scale,
    D_IN: tl.constexpr, D_OUT: tl.constexpr, ACTIVATION: tl.constexpr, HAS_DROPOUT: tl.constexpr,
):  # fmt: skip
    """Returns the outputs and their derivatives with respect to the pre-activations, each (BLOCK_M, BLOCK_N)."""
    preactivation = tl.zeros((BLOCK_M, offs_n.shape[0]), tl.float32)
    for start_k in tl.range(0, D_IN, BLOCK_K, num_stages=1):
        offs_k = start_k + tl.arange(0, BLOCK_K)
        x = _load_tile(x_ptr, offs_m[:, None], offs_k[None, :], row_count, D_IN)
        weight_transposed = _load_tile(weight_ptr, offs_n[None, :], offs_k[:, None], D_OUT, D_IN)
        preactivation += _multiply_tf32x3(x, weight_transposed)
    dropout_scale = compute_dropout_scale(seed_ptr, offs_m, offs_n, drop_threshold, keep_scale) if HAS_DROPOUT else 1.0
    preactivation += tl.load(bias_ptr + offs_n, mask=offs_n < D_OUT, other=0.0)[None, :]
    value, derivative = evaluate_activation(preactivation * dropout_scale, ACTIVATION)
    return value, derivative * dropout_scale


def _build_layer_arguments(x: Tensor, layer: Layer) -> tuple[object, ...]:
    """The arguments of both kernels from `x_ptr` to `HAS_DROPOUT`."""
    d_out, d_in = layer.weight.shape
    drop_threshold = compute_drop_threshold(layer.dropout)
    keep_scale = 1 / (1 - layer.dropout)
    has_dropout = layer.dropout > 0
    return (
        x, layer.weight, layer.bias, layer.seed, len(x), drop_threshold, keep_scale,
        d_in, d_out, layer.activation, has_dropout,
    )  # fmt: skip


def _select_block_n(d_out: int) -> int:
    return min(max(round_up_to_power_of_2(d_out), _MIN_BLOCK_N), _MAX_BLOCK_N)


@triton.jit(do_not_specialize=["row_count", "drop_threshold"])
def _layer_forward_kernel(
    out_ptr,  # (row_count, D_OUT)
    x_ptr,  # (row_count, D_IN)
    weight_ptr,  # (D_OUT, D_IN)
    bias_ptr, seed_ptr, row_count, drop_threshold, keep_scale,
    D_IN: tl.constexpr, D_OUT: tl.constexpr, ACTIVATION: tl.constexpr, HAS_DROPOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
):  # fmt: skip
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    out, _ = _compute_output_tile(
        x_ptr, weight_ptr, bias_ptr, seed_ptr, offs_m, offs_n, row_count, drop_threshold, keep_scale,
        D_IN, D_OUT, ACTIVATION, HAS_DROPOUT,
    )  # fmt: skip
    mask = (offs_m < row_count)[:, None] & (offs_n < D_OUT)[None, :]
    tl.store(out_ptr + offs_m[:, None] * D_OUT + offs_n[None, :], out, mask=mask)


def forward(x: Tensor, layer: Layer) -> Tensor:
    row_count = len(x)
    d_out = len(layer.bias)
    out = x.new_empty(row_count, d_out)
    block_n = _select_block_n(d_out)
    grid = (ceil_div(row_count, BLOCK_M.value), ceil_div(d_out, block_n))
    launch(_layer_forward_kernel, grid, out, *_build_layer_arguments(x, layer), BLOCK_N=block_n)
    return out


@triton.jit(do_not_specialize=["row_count", "drop_threshold"])
def _layer_backward_kernel(
    parameter_partials_ptr,  # (span_count, D_OUT · D_IN + D_OUT): the gradients of the weight, then of the bias
    x_partials_ptr,  # (output blocks, row_count, D_IN), or None
    grad_ptr,  # (row_count, D_OUT)
    x_ptr, weight_ptr, bias_ptr, seed_ptr, row_count, drop_threshold, keep_scale,
    D_IN: tl.constexpr, D_OUT: tl.constexpr, ACTIVATION: tl.constexpr, HAS_DROPOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program accumulates one block of the weight's gradient over a span: a strided subset of the row blocks."""
    pid_n = tl.program_id(1)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    pid_k = tl.program_id(2)
    offs_k = pid_k * BLOCK_K + tl.arange(0, BLOCK_K)
    grad_weight = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)  # transposed
    grad_bias = tl.zeros((BLOCK_N,), tl.float32)

    pid_span = tl.program_id(0)
    row_block_count = tl.cdiv(row_count, BLOCK_M)
    for row_block in tl.range(pid_span, row_block_count, tl.num_programs(0), num_stages=1, disable_licm=True):
        offs_m = tl.cast(row_block, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        _, derivative = _compute_output_tile(
            x_ptr, weight_ptr, bias_ptr, seed_ptr, offs_m, offs_n, row_count, drop_threshold, keep_scale,
            D_IN, D_OUT, ACTIVATION, HAS_DROPOUT,
        )  # fmt: skip
        grad = _load_tile(grad_ptr, offs_m[:, None], offs_n[None, :], row_count, D_OUT)
        grad_preactivation = apply_chain_rule(grad, derivative)
        grad_bias += tl.sum(grad_preactivation, axis=0)
        x_transposed = _load_tile(x_ptr, offs_m[None, :], offs_k[:, None], row_count, D_IN)
        grad_weight += _multiply_tf32x3(x_transposed, grad_preactivation)
        if x_partials_ptr is not None:
            weight = _load_tile(weight_ptr, offs_n[:, None], offs_k[None, :], D_OUT, D_IN)
            offs_x = (pid_n.to(tl.int64) * row_count + offs_m[:, None]) * D_IN + offs_k[None, :]
            mask_x = (offs_m < row_count)[:, None] & (offs_k < D_IN)[None, :]
            tl.store(x_partials_ptr + offs_x, _multiply_tf32x3(grad_preactivation, weight), mask=mask_x)

    parameter_partials_ptr += pid_span.to(tl.int64) * (D_OUT * D_IN + D_OUT)
    mask_weight = (offs_n < D_OUT)[None, :] & (offs_k < D_IN)[:, None]
    tl.store(parameter_partials_ptr + offs_n[None, :] * D_IN + offs_k[:, None], grad_weight, mask=mask_weight)
    if pid_k == 0:
        tl.store(parameter_partials_ptr + D_OUT * D_IN + offs_n, grad_bias, mask=offs_n < D_OUT)


def backward(x: Tensor, layer: Layer, grad: Tensor, needs_x: bool) -> LayerGradients:
    d_out, d_in = layer.weight.shape
    block_n = _select_block_n(d_out)
    output_block_count = ceil_div(d_out, block_n)
    input_block_count = ceil_div(d_in, BLOCK_K.value)
    target_program_count = _BACKWARD_PROGRAMS_PER_SM * get_gpu(x).processors
    max_span_count = ceil_div(len(x), _MIN_SPAN_BLOCKS * BLOCK_M.value)
    span_count = min(ceil_div(target_program_count, output_block_count * input_block_count), max_span_count)

    x_partials = x.new_empty(output_block_count, *x.shape) if needs_x else None
    parameter_partials = x.new_empty(span_count, d_out * d_in + d_out)
    launch(
        _layer_backward_kernel, (span_count, output_block_count, input_block_count),
        parameter_partials, x_partials, grad, *_build_layer_arguments(x, layer), BLOCK_N=block_n,
    )  # fmt: skip
    grad_weight, grad_bias = sum_partials(parameter_partials).split([d_out * d_in, d_out])
    grad_x = None if x_partials is None else sum_partials(x_partials)
    return LayerGradients(grad_x, grad_weight.view(d_out, d_in), grad_bias)
