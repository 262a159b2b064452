"""The head's primitives: Σₙ wₙ |W hₙ + bias| (see head_forward.py), and its gradients from the saved sign bits.

The backward pass expands the sign bits of a chunk of rows into ∂L/∂Z, and then uses plain matmuls.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .head_forward import GROUP_SIZE, forward, get_nonzero_columns, get_sign_shape, pad_to_groups
from .launch import ceil_div, get_gpu, launch
from .matmul import add_matmul, select_tile_config
from .quantise import (
    OPERAND_FORMATS,
    PADDING,
    OperandFormat,
    compute_scale,
    pad_size,
    quantize_columns,
    store_quantized,
)

__all__ = ["backward", "forward", "get_sign_shape", "native_formats"]

SCRATCH_BYTES = 900_000_000  # heuristic: the memory limit for one chunk of ∂L/∂Z
_MAX_CHUNK_ROWS = 2**15  # heuristic: it limits the rows that share one quantization scale
_ABSMAX_BLOCK_B = 512  # heuristic
_EXPAND_BLOCK_G = 8  # heuristic
_GROUP_SIZE = tl.constexpr(GROUP_SIZE)


def native_formats(device: torch.device) -> dict[str, torch.dtype]:
    gpu = get_gpu(torch.empty(0, device=device))
    if not gpu.has_tensor_cores:  # a lower precision would be no faster
        return {"full": torch.float32}
    return {"full": torch.float32, "half": torch.float16, "int8": torch.int8}


@triton.jit(do_not_specialize=["row_count", "step_count", "chunk_rows"])
def _row_scales_kernel(
    row_scales_ptr,  # (row_count,)
    hidden_factors_ptr,  # (row_count,), written only with `dz_factors_ptr`
    dz_factors_ptr,  # (row_count,), or None
    grad_absmax_ptr,  # (batch,)
    row_weights_ptr,  # (row_count,)
    row_count, step_count, chunk_rows,
    MAX_VALUE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_B: tl.constexpr,
):  # fmt: skip
    """∂L/∂Z = row_scales · ±MAX_VALUE · grad / grad_absmax, with one absmax for each sample.

    The weight's gradient sums over the samples, so its operands must include their scales. In int8 each operand takes
    the square root, and hidden_factors · dz_factors = row_scales. If one operand took the whole scale, a few large
    samples would leave the others no significant bits.
    """
    start_m = tl.program_id(0).to(tl.int64) * BLOCK_M
    offs_m = start_m + tl.arange(0, BLOCK_M)
    mask_m = offs_m < row_count
    grad_absmax = tl.load(grad_absmax_ptr + offs_m // step_count, mask=mask_m, other=0)
    grad_scales = compute_scale(grad_absmax, MAX_VALUE)
    row_scales = grad_scales * tl.load(row_weights_ptr + offs_m, mask=mask_m, other=0.0)
    tl.store(row_scales_ptr + offs_m, row_scales, mask=mask_m)

    if dz_factors_ptr is not None:
        chunk_start = start_m // chunk_rows * chunk_rows
        chunk_end = tl.minimum(chunk_start + chunk_rows, row_count)
        last_sample = (chunk_end - 1) // step_count
        first_sample = chunk_start // step_count
        chunk_absmax = tl.zeros((BLOCK_B,), tl.int32)
        for start_b in range(first_sample, last_sample + 1, BLOCK_B):
            offs_b = tl.minimum(start_b + tl.arange(0, BLOCK_B), last_sample)
            chunk_absmax = tl.maximum(chunk_absmax, tl.load(grad_absmax_ptr + offs_b))
        dz_factors = tl.sqrt(grad_scales)
        dz_factors /= tl.sqrt(compute_scale(tl.max(chunk_absmax), MAX_VALUE))
        tl.store(dz_factors_ptr + offs_m, dz_factors, mask=mask_m)
        tl.store(hidden_factors_ptr + offs_m, row_scales / dz_factors, mask=mask_m)


def _compute_row_scales(
    grad_absmax: Tensor, row_weights: Tensor, max_value: float, chunk_rows: int, splits_scales: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns row_scales, hidden_factors and dz_factors. Without `splits_scales`, hidden takes the whole scale."""
    batch, step_count = row_weights.shape
    row_count = batch * step_count
    row_scales = row_weights.new_empty(row_count)
    hidden_factors = row_weights.new_empty(row_count) if splits_scales else row_scales
    dz_factors = row_weights.new_empty(row_count) if splits_scales else None
    launch(
        _row_scales_kernel, (ceil_div(row_count, PADDING),),
        row_scales, hidden_factors, dz_factors, grad_absmax, row_weights, row_count, step_count, chunk_rows,
        MAX_VALUE=max_value, BLOCK_M=PADDING, BLOCK_B=_ABSMAX_BLOCK_B,
    )  # fmt: skip
    return row_scales, hidden_factors, dz_factors


@triton.jit
def _apply_signs(values, signs):
    """(rows, groups) -> (rows, 8 · groups): each group's value, negated in the columns whose sign bit is set."""
    SIGN_MASK: tl.constexpr = -(2**31)  # of a float32, as an int32
    shifted_signs = signs.to(tl.int32)[:, :, None] << (31 - tl.arange(0, _GROUP_SIZE))[None, None, :]
    sign_bits = shifted_signs & SIGN_MASK
    signed_bits = values.to(tl.int32, bitcast=True)[:, :, None] ^ sign_bits
    signed_values = signed_bits.to(tl.float32, bitcast=True)
    return tl.reshape(signed_values, (values.shape[0], _GROUP_SIZE * values.shape[1]))


@triton.jit(do_not_specialize=["chunk_start", "row_count", "step_count"])
def _expand_signs_kernel(
    dz_ptr,  # (padded_row_count, PLANE_COUNT, 8 · GROUP_COUNT)
    dz_transposed_ptr,  # (8 · GROUP_COUNT, padded_row_count), or None
    bias_partials_ptr,  # (padded_row_count / BLOCK_M, 8 · GROUP_COUNT), or None
    signs_ptr,  # (row_count, GROUP_COUNT)
    grad_ptr,  # (batch, D_Y)
    grad_absmax_ptr,  # (batch,)
    row_scales_ptr,  # (batch · step_count,)
    dz_factors_ptr,  # (batch · step_count,), or None
    chunk_start, row_count, padded_row_count, step_count,
    D_Y: tl.constexpr, GROUPS_PER_OUTPUT: tl.constexpr, GROUP_COUNT: tl.constexpr,
    PLANE_COUNT: tl.constexpr, MAX_VALUE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_G: tl.constexpr,
):  # fmt: skip
    """Writes the quantized ∂L/∂Z of the `row_count` rows from `chunk_start`."""
    NUM_PID_G: tl.constexpr = GROUP_COUNT // BLOCK_G
    COLUMN_COUNT: tl.constexpr = _GROUP_SIZE * GROUP_COUNT
    pid_g = tl.program_id(0) % NUM_PID_G
    pid_m = tl.program_id(0) // NUM_PID_G
    offs_g = pid_g * BLOCK_G + tl.arange(0, BLOCK_G)
    offs_n = pid_g.to(tl.int64) * _GROUP_SIZE * BLOCK_G + tl.arange(0, _GROUP_SIZE * BLOCK_G)
    offs_output = offs_g // GROUPS_PER_OUTPUT
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    mask_m = offs_m < row_count
    offs_row = chunk_start.to(tl.int64) + offs_m
    # offs_row // step_count, with the vector division in 32 bits
    first_sample = chunk_start.to(tl.int64) // step_count
    first_step = (chunk_start % step_count).to(tl.int32)
    offs_sample = first_sample + (first_step + offs_m) // step_count

    signs_ptrs = signs_ptr + offs_m.to(tl.int64)[:, None] * GROUP_COUNT + offs_g[None, :]
    signs = tl.load(signs_ptrs, mask=mask_m[:, None], other=0)
    grad_ptrs = grad_ptr + offs_sample[:, None] * D_Y + offs_output[None, :]
    grad = tl.load(grad_ptrs, mask=mask_m[:, None] & (offs_output < D_Y), other=0.0)
    grad_absmax = tl.load(grad_absmax_ptr + offs_sample, mask=mask_m, other=0)
    grad *= (1 / compute_scale(grad_absmax, MAX_VALUE))[:, None]

    dz_ptrs = dz_ptr + offs_m.to(tl.int64)[:, None] * (PLANE_COUNT * COLUMN_COUNT) + offs_n[None, :]
    store_quantized(dz_ptrs, _apply_signs(grad, signs), COLUMN_COUNT, None, PLANE_COUNT)
    if dz_transposed_ptr is not None:
        dz_factors = tl.load(dz_factors_ptr + offs_row, mask=mask_m, other=0.0)
        weighted_dz = _apply_signs(grad * dz_factors[:, None], signs)
        dz_transposed_ptrs = dz_transposed_ptr + offs_n[None, :] * padded_row_count + offs_m[:, None]
        store_quantized(dz_transposed_ptrs, weighted_dz, stride_plane=0, mask=None, PLANE_COUNT=1)
    if bias_partials_ptr is not None:
        row_scales = tl.load(row_scales_ptr + offs_row, mask=mask_m, other=0.0)
        grad_bias = tl.sum(_apply_signs(grad * row_scales[:, None], signs), axis=0)
        tl.store(bias_partials_ptr + pid_m.to(tl.int64) * _GROUP_SIZE * GROUP_COUNT + offs_n, grad_bias)


def _select_chunk_rows(hidden: Tensor, row_bytes: int, operand_format: OperandFormat) -> int:
    """All rows if they fit SCRATCH_BYTES. Otherwise whole waves of the matmul for `grad_hidden`, if one fits."""
    batch, step_count, width = hidden.shape
    row_count = batch * step_count
    scratch_rows = max(SCRATCH_BYTES // (row_bytes * PADDING), 1) * PADDING
    max_rows = min(scratch_rows, _MAX_CHUNK_ROWS)
    if row_count <= max_rows:
        return pad_size(row_count)

    gpu = get_gpu(hidden)
    tile = select_tile_config(gpu, operand_format.dtype, operand_format.plane_count, width)
    row_tiles_per_wave = max(gpu.processors // ceil_div(width, tile.block_n), 1)
    wave_rows = pad_size(row_tiles_per_wave * tile.block_m)
    if max_rows < wave_rows:
        return max_rows
    return max_rows // wave_rows * wave_rows


def backward(
    hidden: Tensor,
    row_weights: Tensor,
    weight: Tensor,
    bias: Tensor,
    precision: str,
    signs: Tensor,
    grad: Tensor,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    batch, step_count, width = hidden.shape
    d_y, d_w = bias.shape
    operand_format = OPERAND_FORMATS[precision]
    dtype, plane_count, max_value = operand_format
    total_rows = batch * step_count
    group_count = signs.shape[1]
    column_count = GROUP_SIZE * group_count
    groups_per_output = ceil_div(d_w, GROUP_SIZE)
    unpadded_column_count = GROUP_SIZE * d_y * groups_per_output
    has_partial_groups = d_w % GROUP_SIZE != 0
    nonzero_columns = get_nonzero_columns(signs)[:unpadded_column_count]

    # Tensor cores transpose only 16-bit operands, so in int8 the weight's gradient needs a transposed copy of ∂L/∂Z.
    needs_transposed_dz = grad_weight is not None and dtype == torch.int8
    dz_copy_count = 2 if needs_transposed_dz else 1
    row_elements = plane_count * column_count
    chunk_rows = _select_chunk_rows(hidden, dz_copy_count * row_elements * dtype.itemsize, operand_format)
    scratch = hidden.new_empty(dz_copy_count, chunk_rows * row_elements, dtype=dtype)

    grad_absmax = torch.linalg.vector_norm(grad, torch.inf, dim=1).view(torch.int32)
    row_scales, hidden_factors, dz_factors = _compute_row_scales(
        grad_absmax, row_weights, max_value, chunk_rows, splits_scales=needs_transposed_dz
    )
    if grad_hidden is not None:
        quantized_weight = quantize_columns(
            pad_to_groups(weight), None, operand_format, depth=column_count, span_length=column_count
        )
    if grad_weight is not None:
        quantized_hidden = quantize_columns(
            hidden.flatten(0, 1), hidden_factors, operand_format, depth=pad_size(total_rows), span_length=chunk_rows
        )
        weight_sums = (
            hidden.new_zeros(unpadded_column_count, width) if has_partial_groups else grad_weight.flatten(0, 1)
        )
        bias_partials = hidden.new_empty(ceil_div(total_rows, PADDING), column_count)

    for chunk_index, start in enumerate(range(0, total_rows, chunk_rows)):
        row_count = min(chunk_rows, total_rows - start)
        padded_row_count = pad_size(row_count)
        end = start + row_count
        padded_end = start + padded_row_count
        element_count = padded_row_count * row_elements
        dz = scratch[0, :element_count].view(padded_row_count, plane_count, column_count)
        dz_transposed = None
        if needs_transposed_dz:
            dz_transposed = scratch[1, :element_count].view(column_count, 1, padded_row_count)
        chunk_bias_partials = None
        if grad_weight is not None:
            chunk_bias_partials = bias_partials[start // PADDING : padded_end // PADDING]
        launch(
            _expand_signs_kernel, (padded_row_count // PADDING * group_count // _EXPAND_BLOCK_G,),
            dz, dz_transposed, chunk_bias_partials, signs[start:end], grad, grad_absmax, row_scales, dz_factors,
            start, row_count, padded_row_count, step_count,
            D_Y=d_y, GROUPS_PER_OUTPUT=groups_per_output, GROUP_COUNT=group_count,
            PLANE_COUNT=plane_count, MAX_VALUE=max_value, BLOCK_M=PADDING, BLOCK_G=_EXPAND_BLOCK_G, num_warps=8,
        )  # fmt: skip
        if grad_hidden is not None:
            add_matmul(grad_hidden.flatten(0, 1)[start:end], dz, row_scales[start:end], *quantized_weight)
        if grad_weight is not None:
            dz_by_column = dz.permute(2, 1, 0) if dz_transposed is None else dz_transposed
            chunk_hidden = quantized_hidden.values[:, :, start:padded_end]
            add_matmul(weight_sums, dz_by_column, nonzero_columns, chunk_hidden, quantized_hidden.scales[chunk_index])

    if grad_weight is None or grad_bias is None:
        return
    bias_sums = bias_partials.sum(0)[:unpadded_column_count]
    grad_bias.addcmul_(bias_sums.view(d_y, -1)[:, :d_w], nonzero_columns.view(d_y, -1)[:, :d_w])
    if has_partial_groups:
        grad_weight += weight_sums.view(d_y, -1, width)[:, :d_w]
