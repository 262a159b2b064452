"""Speeds up a frozen convolutional network, whose weights can be transformed once and need no gradient."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..backends import Backend
from ..backends.eligibility import can_run_frozen_kernel, materialize_tensor
from ..backends.image import IMAGE
from ..euler.modules import is_unmodified_module
from ..interfaces.image import PANEL_COLUMNS, FrozenKernel, StemKernel, Window


def _convert_to_channels_last(images: Tensor) -> Tensor:
    return materialize_tensor(images).movedim(1, 3).contiguous()


def _convert_output(output: Tensor) -> Tensor:
    return output.movedim(3, 1).detach()  # autograd would not allow an in-place activation on a view


class _FrozenConvolutionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: FrozenKernel) -> Tensor:
        ctx.kernel = kernel
        ctx.input_size = x.shape[2:]
        return _convert_output(kernel.apply(_convert_to_channels_last(x)))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad_x = ctx.kernel.apply_adjoint(_convert_to_channels_last(grad), ctx.input_size)
        return grad_x.movedim(3, 1), None


class _FrozenStemFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: StemKernel) -> Tensor:
        ctx.kernel = kernel
        ctx.input_size = x.shape[2:]
        output, positions = kernel.apply(_convert_to_channels_last(x))
        ctx.save_for_backward(positions)
        return _convert_output(output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad_x = ctx.kernel.apply_adjoint(_convert_to_channels_last(grad), *ctx.saved_tensors, ctx.input_size)
        return grad_x.movedim(3, 1), None


class FrozenConvolution(nn.Module):
    """Runs `layer` by a C++ kernel where that is faster. The layer's weights must not change afterwards."""

    def __init__(self, layer: nn.Conv2d, window: Window, backend: Backend) -> None:
        super().__init__()
        self.layer = layer
        self.window = window
        self.backend = backend

    @cached_property
    def _kernel(self) -> FrozenKernel:
        return IMAGE.get_module("cpp").freeze_convolution(self.layer.weight, self.layer.bias, self.window)

    def forward(self, x: Tensor) -> Tensor:
        if not can_run_frozen_kernel(self.backend, x, self.layer.weight):
            return self.layer(x)
        return _FrozenConvolutionFunction.apply(x, self._kernel)


class FrozenStem(nn.Module):
    """As `FrozenConvolution`, for a layer with few input channels that a ReLU and a max pooling follow."""

    def __init__(self, layer: nn.Conv2d, window: Window, pool: Window, backend: Backend) -> None:
        super().__init__()
        self.layer = layer
        self.window = window
        self.pool = pool
        self.backend = backend

    @cached_property
    def _kernel(self) -> StemKernel:
        return IMAGE.get_module("cpp").freeze_stem(self.layer.weight, self.layer.bias, self.window, self.pool)

    def forward(self, x: Tensor) -> Tensor:
        if not can_run_frozen_kernel(self.backend, x, self.layer.weight):
            return nn.functional.max_pool2d(self.layer(x), *self.pool).relu()
        return _FrozenStemFunction.apply(x, self._kernel)


def _get_window(layer: Any) -> Window | None:
    """Returns None unless the window of a convolution or a pooling is square and has no dilation."""
    lengths = []
    for value in (layer.kernel_size, layer.stride, layer.padding, layer.dilation):
        vertical, horizontal = (value, value) if isinstance(value, int) else (value[0], value[-1])
        if vertical != horizontal:
            return None
        lengths.append(vertical)
    *window, dilation = lengths
    return Window(*window) if dilation == 1 else None


def _get_convolution_window(layer: Any) -> Window | None:
    """Returns None unless the kernels support `layer`, whatever its input channels."""
    if not is_unmodified_module(layer, nn.Conv2d) or layer.out_channels % PANEL_COLUMNS:
        return None
    if layer.groups != 1 or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return None
    return _get_window(layer)


def _get_pool_window(layer: Any) -> Window | None:
    if not is_unmodified_module(layer, nn.MaxPool2d) or layer.ceil_mode or layer.return_indices:
        return None
    return _get_window(layer)


def _fuse_stems(network: fx.GraphModule, backend: Backend) -> None:
    for first_node in network.graph.find_nodes(op="call_module"):
        nodes = [first_node]  # a chain of modules whose intermediate results have no other use
        for _ in range(2):
            users = list(nodes[-1].users)
            if len(users) == 1 and users[0].op == "call_module":
                nodes.append(users[0])
        if len(nodes) < 3:
            continue
        modules: list[Any] = [network.get_submodule(node.target) for node in nodes]
        layer, activation, pooling = modules
        window = _get_convolution_window(layer)
        pool = _get_pool_window(pooling)
        if window and pool and is_unmodified_module(activation, nn.ReLU) and layer.in_channels < PANEL_COLUMNS:
            first_node.target = f"{first_node.name}_stem"
            network.add_submodule(first_node.target, FrozenStem(layer, window, pool, backend))
            nodes[2].replace_all_uses_with(first_node)
            network.graph.erase_node(nodes[2])
            network.graph.erase_node(nodes[1])
    network.recompile()


def _replace_convolutions(network: nn.Module, backend: Backend) -> None:
    for parent in list(network.modules()):
        children: list[tuple[str, Any]] = list(parent.named_children())
        for name, layer in children:
            window = _get_convolution_window(layer)
            if window and layer.in_channels % PANEL_COLUMNS == 0:
                setattr(parent, name, FrozenConvolution(layer, window, backend))


def optimize_frozen_network(network: nn.Module, backend: Backend) -> nn.Module:
    """Returns a frozen equivalent of `network`, which it may modify, with its batch norms folded and its layers fused.

    If torch.fx cannot trace the network, only its convolutions are replaced.
    """
    from torch.fx.experimental.optimization import fuse

    with suppress(fx.proxy.TraceError, TypeError, RuntimeError):
        network = fuse(network.eval())
    nn.utils.convert_conv2d_weight_memory_format(network, torch.channels_last)
    if isinstance(network, fx.GraphModule):
        _fuse_stems(network, backend)
    _replace_convolutions(network, backend)
    return network.requires_grad_(False).eval()
