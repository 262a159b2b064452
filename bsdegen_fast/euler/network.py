"""Analyzes the structure of `z_net`: its layers, its linear head, and whether it processes rows independently."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..torch_internals import has_hooks
from .dense import match_dense_network
from .mlp import MLP
from .modules import is_unmodified_module

Layer = Callable[[Tensor], Tensor]

_ROWWISE_TYPES = frozenset(
    {
        nn.AlphaDropout,
        nn.CELU,
        nn.Dropout,
        nn.ELU,
        nn.GELU,
        nn.Hardshrink,
        nn.Hardsigmoid,
        nn.Hardswish,
        nn.Hardtanh,
        nn.Identity,
        nn.LeakyReLU,
        nn.Linear,
        nn.LogSigmoid,
        nn.Mish,
        nn.PReLU,
        nn.ReLU,
        nn.SELU,
        nn.Sigmoid,
        nn.SiLU,
        nn.Softplus,
        nn.Softshrink,
        nn.Softsign,
        nn.Tanh,
        nn.Tanhshrink,
        nn.Threshold,
    }
)


def _normalizes_last_axis(layer: nn.LayerNorm | nn.RMSNorm) -> bool:
    return len(layer.normalized_shape) == 1


def _acts_on_feature_axis(layer: nn.Softmax | nn.LogSoftmax | nn.GLU | nn.Unflatten) -> bool:
    return layer.dim in (-1, 1, 2, 3)


def _keeps_row_axis(layer: nn.Flatten) -> bool:
    return layer.start_dim > 0


def _uses_running_statistics(layer: nn.BatchNorm1d) -> bool:
    return not layer.training and layer.running_mean is not None


# These types are rowwise if their condition holds. They all keep the rows on axis 0, with at least one more axis.
_ROWWISE_CONDITIONS: dict[type[nn.Module], Callable[[Any], bool]] = {
    nn.BatchNorm1d: _uses_running_statistics,
    nn.Flatten: _keeps_row_axis,
    nn.GLU: _acts_on_feature_axis,
    nn.LayerNorm: _normalizes_last_axis,
    nn.LogSoftmax: _acts_on_feature_axis,
    nn.RMSNorm: _normalizes_last_axis,
    nn.Softmax: _acts_on_feature_axis,
    nn.Unflatten: _acts_on_feature_axis,
}


def list_layers(z_net: Layer) -> list[Layer]:
    """Flattens nested `nn.Sequential` modules into the layers that they call. Any other callable is one layer."""
    if not (is_unmodified_module(z_net, nn.Sequential) or is_unmodified_module(z_net, MLP)):
        return [z_net]
    layers = []
    for child in z_net:
        layers += list_layers(child)
    return layers


def split_head(z_net: Layer, z_size: int) -> tuple[list[Layer], nn.Linear | None]:
    """Returns (trunk, head). The head is the last layer if that is an `nn.Linear` with `z_size` outputs, else None."""
    layers = list_layers(z_net)
    last_layer = layers[-1] if layers else None
    if is_unmodified_module(last_layer, nn.Linear) and last_layer.out_features == z_size:
        return layers[:-1], last_layer
    return layers, None


def is_rowwise(layer: Layer) -> bool:
    """Whether `layer` processes rows independently with no side effect, so that one call may cover many time steps."""
    if getattr(layer, "rowwise", False) is True:
        return not isinstance(layer, nn.Module) or not any(map(has_hooks, layer.modules()))
    for base_type in type(layer).__mro__:
        if base_type in _ROWWISE_TYPES:
            return is_unmodified_module(layer, base_type)
        if base_type in _ROWWISE_CONDITIONS:
            return is_unmodified_module(layer, base_type) and _ROWWISE_CONDITIONS[base_type](layer)
    return False


class Network:
    """`z_net`, split into its trunk and its linear head. With no head, the trunk holds every layer."""

    def __init__(self, z_net: Layer, z_size: int) -> None:
        self.trunk, self.head = split_head(z_net, z_size)
        self.layers: list[Layer] = self.trunk if self.head is None else [*self.trunk, self.head]
        self.dense = None if self.head is None else match_dense_network(self.layers)
        self.is_rowwise = self.dense is not None or all(map(is_rowwise, self.trunk))  # a head is always rowwise
