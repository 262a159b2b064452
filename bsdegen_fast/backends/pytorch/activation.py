"""Bias, dropout and activation."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...interfaces.euler import HASH_BITS, compute_drop_threshold

# The hash's temporaries are computed in tiles of this many elements. Both sizes are heuristics.
_CPU_TILE_ELEMENTS = 2**18
_ACCELERATOR_TILE_ELEMENTS = 2**24

# Unsigned 32-bit constants, as the int32 values with the same bits.
_MURMUR_MULTIPLIER_1 = 0x85EBCA6B - 2**32  # of MurmurHash3's fmix32
_MURMUR_MULTIPLIER_2 = 0xC2B2AE35 - 2**32
_COLUMN_MULTIPLIER = 0x9E3779B9 - 2**32  # 2³² divided by the golden ratio
_HASH_MASK = 2**HASH_BITS - 1

_aten = torch.ops.aten
_FORWARD_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": _aten.gelu,
    "relu": _aten.relu,
    "silu": _aten.silu,
    "tanh": _aten.tanh,
}
_BACKWARD_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gelu": _aten.gelu_backward,
    "relu": lambda grad, x: _aten.threshold_backward(grad, x, 0),
    "silu": _aten.silu_backward,
    "tanh": lambda grad, x: _aten.tanh_backward(grad, x.tanh()),
}


def _mix_bits(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer, fmix32. The masks turn int32's arithmetic shifts into logical ones."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * _MURMUR_MULTIPLIER_1
    x = (x ^ ((x >> 13) & 0x7FFFF)) * _MURMUR_MULTIPLIER_2
    return x ^ ((x >> 16) & 0xFFFF)


def _activate_with_dropout(
    pre: Tensor, bias: Tensor, seed: Tensor, dropout: float, activation: str, grad: Tensor | None
) -> Tensor:
    row_count, width = pre.shape
    row_indices = torch.arange(row_count, dtype=torch.int32, device=pre.device)
    column_indices = torch.arange(width, dtype=torch.int32, device=pre.device)
    row_keys = _mix_bits(_mix_bits(row_indices + seed[0]) ^ seed[1])
    column_keys = column_indices * _COLUMN_MULTIPLIER
    drop_threshold = compute_drop_threshold(dropout)

    output = torch.empty_like(pre)
    tile_elements = _CPU_TILE_ELEMENTS if pre.is_cpu else _ACCELERATOR_TILE_ELEMENTS
    tile_rows = max(1, tile_elements // width)
    for start in range(0, row_count, tile_rows):
        tile = slice(start, start + tile_rows)
        keep_mask = (_mix_bits(row_keys[tile, None] + column_keys) & _HASH_MASK) >= drop_threshold
        dropout_scales = keep_mask.to(pre.dtype) / (1 - dropout)
        x = (pre[tile] + bias) * dropout_scales
        if grad is None:
            output[tile] = _FORWARD_FUNCTIONS[activation](x)
        else:
            output[tile] = _BACKWARD_FUNCTIONS[activation](grad[tile], x) * dropout_scales
    return output


def activate(
    pre: Tensor, bias: Tensor, seed: Tensor, dropout: float, activation: str, grad: Tensor | None = None
) -> Tensor:
    if dropout:
        return _activate_with_dropout(pre, bias, seed, dropout, activation, grad)
    if grad is None:
        return _FORWARD_FUNCTIONS[activation](pre + bias)
    return _BACKWARD_FUNCTIONS[activation](grad, pre + bias)
