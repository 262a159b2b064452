"""Σₙ wₙ |W hₙ + bias| and its gradients in tiles of rows, in the inputs' dtype or, on a GPU, in float16."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .matmul import matmul

_TILE_ELEMENTS = 2**25  # of Z, which limits a float32 tile to 128 MiB
_MAX_SUM_LENGTH = 2**15  # so many terms in [−1, 1] cannot overflow float16, whose maximum is 65,504
_ALIGNMENT = 8  # cuBLAS's tensor-core kernels work best on sizes that are multiples of 8
_MIN_TENSOR_CORE_CAPABILITY = (7, 0)  # Volta
_MIN_SCALE = 1e-30  # prevents 0 / 0 for an operand that is all zeros


class _HalfOperands(NamedTuple):
    """Z = weight_scales · (hidden @ weightᵀ), for float16 operands in [−1, 1]. The bias is one more feature."""

    hidden: Tensor  # (rows, padded width): the input divided by hidden_scale, followed by ones
    weight: Tensor  # (d_Y · d_W, padded width): the weight, the bias, and zeros
    hidden_scale: Tensor  # ()
    weight_scales: Tensor  # (d_Y,)


def native_formats(device: torch.device) -> dict[str, torch.dtype]:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= _MIN_TENSOR_CORE_CAPABILITY:
        return {"full": torch.float32, "half": torch.float16}
    return {"full": torch.float32}


def get_sign_shape(row_count: int, d_y: int, d_w: int) -> tuple[int, ...]:
    return (0,)  # see `forward`


def _uses_half(precision: str, device: torch.device) -> bool:
    return precision != "full" and "half" in native_formats(device)


def _iterate_row_tiles(row_count: int, column_count: int) -> Iterator[slice]:
    tile_rows = min(max(1, _TILE_ELEMENTS // column_count), _MAX_SUM_LENGTH)
    if tile_rows > _ALIGNMENT:
        tile_rows -= tile_rows % _ALIGNMENT
    for start in range(0, row_count, tile_rows):
        yield slice(start, start + tile_rows)


def _compute_scale(x: Tensor, dim: tuple[int, ...] | None = None) -> Tensor:
    """Returns the largest absolute value along `dim`, and at least _MIN_SCALE."""
    max_abs = torch.linalg.vector_norm(x, torch.inf, dim, keepdim=dim is not None)
    return max_abs.clamp_(min=_MIN_SCALE)


def _convert_to_half(hidden: Tensor, weight: Tensor, bias: Tensor) -> _HalfOperands:
    batch, steps, width = hidden.shape
    padded_width = (width // _ALIGNMENT + 1) * _ALIGNMENT  # with at least one column for the bias

    hidden_scale = _compute_scale(hidden)
    half_hidden = hidden.new_ones(batch * steps, padded_width, dtype=torch.float16)
    torch.div(hidden.flatten(0, 1), hidden_scale, out=half_hidden[:, :width])

    augmented_weight = torch.cat([weight * hidden_scale, bias[:, :, None]], dim=2)
    augmented_weight = pad(augmented_weight, (0, padded_width - width - 1))
    weight_scales = _compute_scale(augmented_weight, (1, 2))
    half_weight = augmented_weight.div_(weight_scales).half().flatten(0, 1)
    return _HalfOperands(half_hidden, half_weight, hidden_scale, weight_scales.flatten())


def _sum_over_steps(magnitudes: Tensor, row_weights: Tensor) -> Tensor:
    """Reduces `magnitudes`, of shape (batch · N, d_Y), to (batch, d_Y), and overwrites it."""
    return magnitudes.view(*row_weights.shape, -1).mul_(row_weights[:, :, None]).sum(1)


def _forward_full(hidden: Tensor, row_weights: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    d_y, d_w = bias.shape
    hidden_rows = hidden.flatten(0, 1)
    magnitudes = hidden.new_empty(len(hidden_rows), d_y)
    for tile in _iterate_row_tiles(len(hidden_rows), d_y * d_w):
        z = torch.addmm(bias.flatten(), hidden_rows[tile], weight.flatten(0, 1).T)
        torch.sum(z.abs_().view(-1, d_y, d_w), dim=2, out=magnitudes[tile])
    return _sum_over_steps(magnitudes, row_weights)


def _forward_half(hidden: Tensor, row_weights: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    d_y, d_w = bias.shape
    half = _convert_to_half(hidden, weight, bias)
    magnitudes = hidden.new_empty(len(half.hidden), d_y)
    for tile in _iterate_row_tiles(len(half.hidden), d_y * d_w):
        z = matmul(half.hidden[tile], half.weight.T).view(-1, d_y, d_w)
        torch.linalg.vector_norm(z, 1, dim=2, dtype=magnitudes.dtype, out=magnitudes[tile])
    return _sum_over_steps(magnitudes, row_weights).mul_(half.weight_scales)


def forward(
    hidden: Tensor, row_weights: Tensor, weight: Tensor, bias: Tensor, precision: str, keep_signs: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns no signs: in plain PyTorch, packing the bits costs about as much as recomputing Z."""
    if _uses_half(precision, hidden.device):
        return _forward_half(hidden, row_weights, weight, bias), None
    return _forward_full(hidden, row_weights, weight, bias), None


def _backward_full(
    hidden: Tensor,
    row_weights: Tensor,
    weight: Tensor,
    bias: Tensor,
    grad: Tensor,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    batch, steps, _ = hidden.shape
    d_y, d_w = bias.shape
    hidden_rows = hidden.flatten(0, 1)
    weight_matrix = weight.flatten(0, 1)
    sample_indices = torch.arange(batch * steps, device=hidden.device) // steps
    for tile in _iterate_row_tiles(batch * steps, d_y * d_w):
        hidden_tile = hidden_rows[tile]
        z = hidden.new_empty(len(hidden_tile), d_y * d_w)
        torch.addmm(bias.flatten(), hidden_tile, weight_matrix.T, out=z)
        grad_magnitudes = grad[sample_indices[tile]] * row_weights.flatten()[tile, None]
        signs = z.sign_().view(-1, d_y, d_w)
        grad_z = signs.mul_(grad_magnitudes[:, :, None]).flatten(1)
        if grad_hidden is not None:
            grad_hidden.flatten(0, 1)[tile].addmm_(grad_z, weight_matrix)
        if grad_weight is not None and grad_bias is not None:
            grad_weight.flatten(0, 1).addmm_(grad_z.T, hidden_tile)
            grad_bias += grad_z.sum(0).view_as(bias)


def _backward_half(
    hidden: Tensor,
    row_weights: Tensor,
    weight: Tensor,
    bias: Tensor,
    grad: Tensor,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    """∂L/∂Z = row_scales · sign(Z) · half_grad, of which only the last two factors are in float16."""
    batch, steps, width = hidden.shape
    d_y, d_w = bias.shape
    half = _convert_to_half(hidden, weight, bias)
    sample_indices = torch.arange(batch * steps, device=grad.device) // steps

    sample_scales = _compute_scale(grad, (1,))
    half_grad = (grad / sample_scales).half()
    row_scales = (row_weights * sample_scales).view(-1, 1)
    max_row_scale = _compute_scale(row_scales)

    weight_scale = _compute_scale(weight) * max(1, d_y * d_w / _MAX_SUM_LENGTH)
    half_weight = (weight / weight_scale).half().flatten(0, 1)

    grad_augmented_weight = torch.zeros_like(half.weight, dtype=weight.dtype)
    for tile in _iterate_row_tiles(batch * steps, d_y * d_w):
        z = matmul(half.hidden[tile], half.weight.T).view(-1, d_y, d_w)
        grad_z = z.sign_().mul_(half_grad[sample_indices[tile], :, None]).flatten(1)
        if grad_hidden is not None:
            grad_hidden_tile = grad_hidden.flatten(0, 1)[tile]
            grad_hidden_tile.addcmul_(matmul(grad_z, half_weight), row_scales[tile] * weight_scale)
        if grad_weight is not None:
            relative_scales = row_scales[tile] / max_row_scale
            scaled_hidden = (half.hidden[tile] * relative_scales).half()
            grad_augmented_weight += matmul(grad_z.T, scaled_hidden)
    if grad_weight is not None and grad_bias is not None:
        grad_weight.flatten(0, 1).addcmul_(grad_augmented_weight[:, :width], max_row_scale * half.hidden_scale)
        grad_bias.addcmul_(grad_augmented_weight[:, width].view_as(bias), max_row_scale)


def backward(
    hidden: Tensor,
    row_weights: Tensor,
    weight: Tensor,
    bias: Tensor,
    precision: str,
    signs: Tensor | None,
    grad: Tensor,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    accumulate_gradients = _backward_half if _uses_half(precision, hidden.device) else _backward_full
    accumulate_gradients(hidden, row_weights, weight, bias, grad, grad_hidden, grad_weight, grad_bias)
