"""The paper's network, and the fused execution of a sequence of layers."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..backends import Backend, resolve_backend
from ..backends.eligibility import can_launch_kernel, has_plain_storage, has_readable_storage
from ..backends.euler import NARROW_MLP_ENTRY_POINTS
from .activation import activate_in_compiled_graph
from .compilation import is_compiling_graph, specialize_number
from .layer import run_hidden_layer
from .matmul import check_layer, run_linear
from .modules import is_unmodified_module
from .narrow import MAX_NARROW_WIDTH, run_narrow_mlp

Activation = Literal["gelu", "relu", "silu", "tanh"]

_ACTIVATION_TYPES = {"gelu": nn.GELU, "relu": nn.ReLU, "silu": nn.SiLU, "tanh": nn.Tanh}
_ACTIVATION_NAMES = {module_type: name for name, module_type in _ACTIVATION_TYPES.items()}

# A heuristic for backend="auto" on a CPU: up to this many input or output elements, torch runs a layer without
# dropout in less time than a kernel call takes.
_MAX_UNFUSED_ELEMENTS = 2**15


class _Block(NamedTuple):
    """An `nn.Linear`, with the dropout and activation layers that a kernel can fuse with it."""

    layer_count: int
    dropout: float
    activation: str | None


_LINEAR_ONLY = _Block(layer_count=1, dropout=0.0, activation=None)


def _get_activation_name(layer: Any) -> str | None:
    """Returns the name of `layer` if the kernels implement it, else None."""
    name = _ACTIVATION_NAMES.get(type(layer))
    if name is None or not is_unmodified_module(layer, type(layer)):
        return None
    if name == "gelu" and layer.approximate != "none":
        return None
    return name


def match_block(layers: Sequence[Any]) -> _Block:
    """Returns the longest block at the start of `layers`, whose first entry is an unmodified `nn.Linear`."""
    if len(layers) == 1 or layers[0].bias is None:
        return _LINEAR_ONLY
    layer_count = 2
    dropout = 0.0
    if len(layers) > 2 and is_unmodified_module(layers[1], nn.Dropout):
        layer_count = 3
        dropout = layers[1].p if layers[1].training else 0.0
    activation = _get_activation_name(layers[layer_count - 1])
    if activation is None or dropout >= 1:
        return _LINEAR_ONLY
    return _Block(layer_count, dropout, activation)


def _fits_narrow_kernel(weight: Tensor, bias: Tensor | None, in_features: int) -> bool:
    if bias is None or bias.ndim != 1:
        return False
    out_features = bias.shape[0]
    if weight.shape != (out_features, in_features) or not 0 < out_features <= MAX_NARROW_WIDTH:
        return False
    return weight.dtype == bias.dtype == torch.float32 and weight.is_cpu and bias.is_cpu


def _run_narrow_blocks(layers: Sequence[Any], x: Tensor, backend: Backend) -> tuple[Tensor, int]:
    """Runs the leading narrow blocks without dropout in one kernel. Returns the output and the number of layers run."""
    layer_count = 0
    in_features = x.shape[1]
    parameters: list[Tensor] = []
    specs = []
    while layer_count < len(layers) and is_unmodified_module(layers[layer_count], nn.Linear):
        block = match_block(layers[layer_count:])
        if block.dropout:
            break
        weight = layers[layer_count].weight
        bias = layers[layer_count].bias
        if not _fits_narrow_kernel(weight, bias, in_features):
            break
        out_features = bias.shape[0]
        parameters += [weight, bias]
        specs.append((in_features, out_features, block.activation))
        layer_count += block.layer_count
        in_features = out_features
    if not specs or resolve_backend(backend, x.device, entry_points=NARROW_MLP_ENTRY_POINTS) != "cpp":
        return x, 0
    return run_narrow_mlp(x, parameters, tuple(specs)), layer_count


def _trace_leading_layers(layers: Sequence[Any], x: Tensor, backend: Backend) -> tuple[Tensor, int]:
    """`_run_leading_layers` for torch.compile, which fuses a block without dropout by itself."""
    first_layer = layers[0]
    is_plain_matrix = isinstance(x, Tensor) and x.ndim == 2 and has_plain_storage(x)
    if not is_plain_matrix or not is_unmodified_module(first_layer, nn.Linear):
        return first_layer(x), 1
    check_layer(x, first_layer)
    block = match_block(layers)
    dropout = specialize_number(block.dropout)
    if not dropout or block.activation is None:
        return first_layer(x), 1
    pre = x @ first_layer.weight.T
    return activate_in_compiled_graph(pre, first_layer.bias, dropout, block.activation, backend), block.layer_count


def _run_leading_layers(layers: Sequence[Any], x: Tensor, backend: Backend, in_solver: bool) -> tuple[Tensor, int]:
    """Runs as many leading layers as one kernel covers. Returns the output and the number of layers run."""
    if is_compiling_graph():
        return _trace_leading_layers(layers, x, backend)
    first_layer = layers[0]
    is_readable_matrix = isinstance(x, Tensor) and x.ndim == 2 and has_readable_storage(x)
    if not is_readable_matrix or not is_unmodified_module(first_layer, nn.Linear):
        return first_layer(x), 1

    row_count, in_features = x.shape
    is_narrow = x.is_cpu and x.dtype == torch.float32 and row_count > 0 and in_features <= MAX_NARROW_WIDTH
    is_small = backend == "auto" and x.is_cpu and row_count * max(first_layer.weight.shape) <= _MAX_UNFUSED_ELEMENTS
    if is_narrow and (in_solver or not is_small) and resolve_backend(backend, x.device) == "cpp":
        output, layer_count = _run_narrow_blocks(layers, x, backend)
        if layer_count > 0:
            return output, layer_count

    block = match_block(layers)
    if is_small and not block.dropout:
        check_layer(x, first_layer)
        return first_layer(x), 1
    if block.activation is None:
        return run_linear(x, first_layer, backend), 1
    return run_hidden_layer(x, first_layer, block.dropout, block.activation, backend), block.layer_count


def run_layers(
    layers: Sequence[Callable[[Tensor], Tensor]], x: Tensor, backend: Backend, in_solver: bool = True
) -> Tensor:
    """Applies `layers` in order. Linear, dropout and activation layers are fused, and any other is called directly.

    With `in_solver=False`, torch's own operations also run the narrow layers of a small input.
    """
    while layers:
        x, layer_count = _run_leading_layers(layers, x, backend, in_solver)
        layers = layers[layer_count:]
    return x


class MLP(nn.Sequential):
    """The paper's network: linear layers with dropout and an activation between them.

    Args:
        widths: the sizes of the input, the hidden layers and the output.
        activation: "gelu", "relu", "silu" or "tanh".
        dropout: the rate in training. As in the paper, the first layer has none.
        backend: "auto", "triton", "cpp" or "torch".

    Example:
        >>> MLP([3, 64, 64, 2])(torch.randn(8, 3)).shape
        torch.Size([8, 2])
    """

    def __init__(
        self, widths: Sequence[int], activation: Activation = "gelu", dropout: float = 0.2, backend: Backend = "auto"
    ) -> None:
        if len(widths) < 2 or min(widths) < 1:
            raise ValueError(f"widths must be at least two positive numbers, not {tuple(widths)}")
        if activation not in _ACTIVATION_TYPES:
            raise ValueError(f"activation must be one of {tuple(_ACTIVATION_TYPES)}, not {activation!r}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}")
        layers: list[nn.Module] = []
        for index, (in_features, out_features) in enumerate(pairwise(widths[:-1])):
            layers.append(nn.Linear(in_features, out_features))
            if index > 0:
                layers.append(nn.Dropout(dropout))
            layers.append(_ACTIVATION_TYPES[activation]())
        layers.append(nn.Linear(widths[-2], widths[-1]))
        super().__init__(*layers)
        self.backend = backend

    def __getitem__(self, index: Any) -> Any:
        """A slice returns a plain `nn.Sequential`, which fuses nothing."""
        if isinstance(index, slice):
            return nn.Sequential(*self)[index]
        return super().__getitem__(index)

    def forward(self, x: Tensor) -> Tensor:
        if not can_launch_kernel(x) or torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        rows = x.reshape(-1, x.shape[-1])
        output = run_layers(list(self), rows, self.backend, in_solver=False)
        return output.view(*x.shape[:-1], output.shape[-1])
