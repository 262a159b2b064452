"""Dropout for sampling. A mask is a function of the sample's key, the time and the layer, and never of the batch."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Backend
from ..euler import MLP
from ..euler.mlp import run_layers
from ..euler.modules import is_unmodified_module
from ..euler.network import is_rowwise
from ..torch_internals import unwrap_compiled

# A mask is a window into one fixed random sequence, so a row needs a single hash. The hash is linear congruential,
# with a distinct multiplier for each input. Seeded samples depend on these values.
_WINDOW_COUNT = 1 << 20
_HASH_MODULUS = (1 << 31) - 1  # a prime whose square fits in int64
_KEY_MULTIPLIER = 1_103_515_245
_TIME_MULTIPLIER = 742_938_285
_LAYER_MULTIPLIER = 950_706_376
_Y0_TIME = -1.0  # separates the masks of y0_net from those of z_net at t = 0


def has_dropout(net: nn.Module) -> bool:
    """Returns whether `net` is an `MLP` with dropout. Any other module samples in eval mode."""
    mlp = unwrap_compiled(net)
    return is_unmodified_module(mlp, MLP) and any(_is_active_dropout(layer) for layer in mlp)


def run_y0_net(y0_net: nn.Module, inputs: Tensor, keys: Tensor | None) -> Tensor:
    """Returns `y0_net(inputs)`, with the masks of `keys`, (batch,), if they are given."""
    if keys is None or not has_dropout(y0_net):
        return y0_net(inputs)
    mlp = unwrap_compiled(y0_net)
    times = torch.full_like(keys, _Y0_TIME)
    with torch.autocast(inputs.device.type, enabled=False):  # as in fused_euler: the fused layers take one dtype
        return _run_with_masks(list(mlp), inputs, keys, times, mlp.backend)


def bind_keys(z_net: nn.Module, context: Tensor | None, keys: Tensor | None) -> tuple[nn.Module, Tensor | None]:
    """Returns the `z_net` and `context` with which `fused_euler` applies the masks of `keys`, if they are given.

    The new network shares the layers of `z_net`. Its head stays a separate last layer, as the fused route requires.
    """
    if keys is None or not has_dropout(z_net):
        return z_net, context
    key_column = keys[:, None]
    keyed_context = key_column if context is None else torch.cat([context, key_column], dim=1)
    mlp = unwrap_compiled(z_net)
    *trunk_layers, head = mlp
    return nn.Sequential(_KeyedTrunk(trunk_layers, mlp.backend), head), keyed_context


class _KeyedTrunk(nn.Module):
    """Runs `layers` on rows (inputs, t), given rows (inputs, key, t)."""

    def __init__(self, layers: Sequence[nn.Module], backend: Backend) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.backend = backend
        self.rowwise = all(is_rowwise(layer) for layer in layers)

    def forward(self, rows: Tensor) -> Tensor:
        inputs = torch.cat([rows[:, :-2], rows[:, -1:]], dim=1)
        keys = rows[:, -2]
        times = rows[:, -1]
        return _run_with_masks(list(self.layers), inputs, keys, times, self.backend)


def _run_with_masks(layers: list[nn.Module], hidden: Tensor, keys: Tensor, times: Tensor, backend: Backend) -> Tensor:
    row_hashes = (_get_float_bits(keys) * _KEY_MULTIPLIER + _get_float_bits(times) * _TIME_MULTIPLIER) % _HASH_MODULUS
    start = 0
    for index, layer in enumerate(layers):
        if not (isinstance(layer, nn.Dropout) and _is_active_dropout(layer)):
            continue
        hidden = run_layers(layers[start:index], hidden, backend)
        layer_hashes = (row_hashes + index * _LAYER_MULTIPLIER) % _HASH_MODULUS
        window_indices = layer_hashes.square() % _HASH_MODULUS % _WINDOW_COUNT
        windows = _create_mask_windows(layer.p, hidden.shape[1], hidden.dtype, hidden.device)
        hidden = hidden * windows[window_indices]
        start = index + 1
    return run_layers(layers[start:], hidden, backend)


def _get_float_bits(values: Tensor) -> Tensor:
    """Returns the bit pattern of each value in float32, as int64."""
    return values.detach().float().contiguous().view(torch.int32).long()


@lru_cache(maxsize=8)
def _create_mask_windows(rate: float, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns (_WINDOW_COUNT, width): overlapping views of one sequence whose values are 0 or 1 / (1 − rate)."""
    uniform = np.random.RandomState(0).random_sample(_WINDOW_COUNT + width - 1)  # the same in every NumPy version
    factors = np.where(uniform >= rate, 1 / (1 - rate), 0.0)
    with torch.inference_mode(False):  # the cached tensor may later be used with autograd
        return torch.from_numpy(factors).to(dtype).to(device).unfold(0, width, 1)


def _is_active_dropout(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Dropout) and 0 < layer.p < 1
