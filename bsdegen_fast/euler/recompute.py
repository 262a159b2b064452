"""Two ways to recompute Z in the backward pass instead of storing it. Neither calls user code twice."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..backends import Backend
from ..backends.cuda_graph import refuse_capture
from ..backends.eligibility import has_readable_storage, materialize_tensor
from ..torch_internals import (
    get_buffer_slots,
    get_parameter_slots,
    get_version,
    is_zero_tensor,
    list_saved_tensor_attributes,
)
from .matmul import select_matmul


class _ModuleState(NamedTuple):
    training: bool
    parameters: dict[str, Any]
    buffers: dict[str, Any]


def _capture_state(module: nn.Module) -> _ModuleState:
    parameters = dict(get_parameter_slots(module).items())
    buffers = dict(get_buffer_slots(module).items())
    return _ModuleState(module.training, parameters, buffers)


def _restore_states(states: dict[nn.Module, _ModuleState]) -> None:
    for module, state in states.items():
        module.training = state.training
        for name, parameter in state.parameters.items():
            get_parameter_slots(module)[name] = parameter
        for name, buffer in state.buffers.items():
            get_buffer_slots(module)[name] = buffer


class _ModuleSnapshot:
    """A reusable context in which `modules` have the mode and the tensors that they had at its creation.

    `eval()` or the end of a `functional_call` may change them before the backward pass.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._saved_states = {module: _capture_state(module) for module in modules}
        self._tensor_versions: list[tuple[Tensor, int]] = []
        for state in self._saved_states.values():
            for tensor in (*state.parameters.values(), *state.buffers.values()):
                if tensor is not None and not tensor.is_inference():
                    self._tensor_versions.append((tensor, get_version(tensor)))

    def __enter__(self) -> None:
        if any(get_version(tensor) != version for tensor, version in self._tensor_versions):
            raise RuntimeError("a tensor of z_net or of the generator was changed in place before the backward pass")
        self._outer_states = {module: _capture_state(module) for module in self._saved_states}
        _restore_states(self._saved_states)

    def __exit__(self, *exception_info: object) -> None:
        _restore_states(self._outer_states)


def run_with_checkpoint(function: Callable[..., Tensor], callees: Sequence[object], *arguments: object) -> Tensor:
    """Returns `function(*arguments)`, and saves only `arguments` for the backward pass.

    `callees` lists the layers and functions that `function` calls. They must have no side effects.
    """
    refuse_capture()  # `checkpoint` saves the RNG state, which a CUDA graph capture forbids
    modules: list[nn.Module] = []
    for callee in callees:
        if isinstance(callee, nn.Module):
            modules += callee.modules()
    snapshot = _ModuleSnapshot(modules)
    return checkpoint(function, *arguments, use_reentrant=False, context_fn=lambda: (nullcontext(), snapshot))


def build_head_recomputation(hidden: Tensor, head: nn.Linear, backend: Backend) -> Callable[[], Tensor]:
    """Returns a function that recomputes `head(hidden)` with the current parameters, without a graph."""
    hidden = materialize_tensor(hidden.detach())
    weight = materialize_tensor(head.weight.detach())
    bias = 0.0 if head.bias is None else head.bias.detach().clone()
    hidden_version = get_version(hidden)
    weight_version = get_version(weight)

    def recompute_z() -> Tensor:
        if get_version(hidden) != hidden_version or get_version(weight) != weight_version:
            raise RuntimeError("a tensor of z_net was changed in place before the backward pass")
        matmul = select_matmul(backend, hidden)
        return matmul(hidden, weight.T).add_(bias)

    return recompute_z


def _iterate_saved_tensors(root_node: Any, visited_nodes: set[Any]) -> Iterator[Any]:
    """Yields each `SavedTensor` in the autograd graph of `root_node`. It skips and extends `visited_nodes`."""
    stack = [root_node]
    while stack:
        node = stack.pop()
        if node is None or node in visited_nodes:
            continue
        visited_nodes.add(node)
        stack += [input_node for input_node, _ in node.next_functions]
        for name in list_saved_tensor_attributes(node.__class__):
            saved = getattr(node, name)
            if isinstance(saved, tuple):
                yield from saved
            else:
                yield saved


def _is_view_of(tensor: Tensor | None, base: Tensor) -> bool:
    """Whether `base.as_strided` can reproduce `tensor`."""
    if tensor is None or not has_readable_storage(tensor) or is_zero_tensor(tensor):
        return False
    return tensor.dtype == base.dtype and tensor.untyped_storage() is base.untyped_storage() and not tensor.is_neg()


def release_saved_z(z: Tensor, recompute_z: Callable[[], Tensor], output: Tensor, visited_nodes: set[Any]) -> None:
    """Replaces `z`, and each view of it, that the graph of `output` has saved with a call of `recompute_z`.

    The code that computed `output` does not run again. The search skips and extends `visited_nodes`.
    """
    get_z = cache(recompute_z)

    def pack_view(view: Tensor) -> tuple[Any, ...]:
        return view.shape, view.stride(), view.storage_offset()

    def unpack_view(layout: tuple[Any, ...]) -> Tensor:
        return get_z().as_strided(*layout)

    if z.requires_grad:
        # Every consumer of z has run once its gradient is ready, even if the graph is retained.
        z.register_hook(lambda _: get_z.cache_clear())
    for saved in _iterate_saved_tensors(output.grad_fn, visited_nodes):
        if saved.unpack_hook is None and _is_view_of(saved.data, z):
            saved.register_hooks(pack_view, unpack_view)
