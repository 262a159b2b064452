"""Custom modules, and the weights that custom equations use: each weight is either trained and saved, or rejected."""

import copy
import inspect
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import TypedDict, cast

import torch
from torch import Tensor, nn

from ..euler import LinearProcess, Process
from ..euler.equations import Generator
from .protocol import Model

_PROBE_ROW_COUNT = 2
_MAX_REPORTED_SHAPES = 4
# Earlier releases did not store these tensors. Where they are absent, the values of the passed modules apply.
_OPTIONAL_PREFIXES = ("equation_modules.", "process.stationary_root")


class CustomModules(TypedDict, total=False):
    """Custom modules, each of which replaces the one that the configuration describes."""

    y0_net: nn.Module  # (batch, d_x) → (batch, d_y)
    z_net: nn.Module  # (rows, d_x + 1), time last → (rows, d_y·d_w)
    encoder: nn.Module  # (batch, d_y) → (batch, d_x)
    process: LinearProcess | Process
    generator: Generator  # f(t, x, y, z)
    autoencoder: nn.Module  # frozen. encode: (batch, *shape) in the data's units → (batch, ...), and decode inverts it


CUSTOM_MODULE_NAMES = CustomModules.__optional_keys__
STORED_MODULE_NAMES = CUSTOM_MODULE_NAMES - {"autoencoder"}  # each is an attribute of the model, and in its state dict


def require_known_names(names: Iterable[str]) -> None:
    unknown_names = set(names) - CUSTOM_MODULE_NAMES
    if unknown_names:
        raise TypeError(
            f"unknown custom modules {sorted(unknown_names)}; expected any of {sorted(CUSTOM_MODULE_NAMES)}"
        )


def collect_equation_modules(process: object, generator: object) -> nn.ModuleDict | None:
    """Returns the modules inside a `Process`, or inside a generator that is not a module, by the function's name."""
    functions: dict[str, object] = {}
    if isinstance(process, Process):
        functions["drift"] = process.drift
        functions["diffusion"] = process.diffusion
    if not isinstance(generator, nn.Module):
        functions["generator"] = generator

    modules = nn.ModuleDict()
    for name, function in functions.items():
        for index, module in enumerate(_iterate_bound_modules(function)):
            key = name if index == 0 else f"{name}_{index}"
            modules[key] = module
    return modules if len(modules) > 0 else None


def _iterate_bound_modules(value: object) -> Iterator[nn.Module]:
    """Follows only what `copy.deepcopy` rebinds, since the EMA and `load` work on copies. A closure is not rebound."""
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, nn.Parameter):
        yield nn.ParameterList([value])
    elif inspect.ismethod(value):
        yield from _iterate_bound_modules(value.__self__)
    elif isinstance(value, partial):
        for argument in (value.func, *value.args, *value.keywords.values()):
            yield from _iterate_bound_modules(argument)


def get_optional_tensors(state_dict: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    """Returns the entries of `state_dict`, under `prefix`, that a stored model may lack."""
    prefixes = tuple(prefix + name for name in _OPTIONAL_PREFIXES)
    return {name: tensor for name, tensor in state_dict.items() if name.startswith(prefixes)}


def require_registered_weights(model: Model, among: Collection[Tensor] | None = None) -> None:
    """Rejects a model whose output depends on a trainable tensor that a copy of the model would not own.

    Args:
        model: it is left unchanged, since a copy runs.
        among: the only tensors to reject. With None, any tensor is rejected.
    """
    unregistered = _find_unregistered_weights(model)
    if among is not None:
        rejected_ids = _get_ids(among)
        unregistered = [weight for weight in unregistered if id(weight) in rejected_ids]
    if not unregistered:
        return
    shapes = ", ".join(str(tuple(weight.shape)) for weight in unregistered[:_MAX_REPORTED_SHAPES])
    raise ValueError(
        f"a custom module or function uses trainable tensors (of shape {shapes}) through a closure, a global or a "
        "plain list, so they would not be trained, saved or loaded. Make their network an attribute of an "
        "nn.Module, or an argument of functools.partial; to keep it constant, call requires_grad_(False) on it"
    )


@torch.inference_mode(False)
@torch.enable_grad()
def _find_unregistered_weights(model: Model) -> list[Tensor]:
    """Returns the leaves of the autograd graph of a copy of `model` whose own parameters are frozen."""
    probe = _copy_with_frozen_parameters(model)
    device = probe.root_h.device
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        leaves = _collect_leaves(probe)
        if not leaves:
            return []
        # A leaf that only one call has is local to a function, such as the x at which it takes a derivative.
        persistent_ids = _get_ids(_collect_leaves(probe))
    unregistered_ids = persistent_ids - _get_ids(probe.parameters())
    return [leaf for leaf in leaves if id(leaf) in unregistered_ids]


def _copy_with_frozen_parameters(model: Model) -> Model:
    """Returns a copy in eval mode at full precision. Its parameters share their storage with those of `model`."""
    deepcopy_memo: dict[int, object] = {}
    for parameter in model.parameters():
        if not nn.parameter.is_lazy(parameter):
            deepcopy_memo[id(parameter)] = nn.Parameter(parameter.detach(), requires_grad=False)
    frozen_model = copy.deepcopy(model, deepcopy_memo)
    cast(nn.Module, frozen_model).eval()
    frozen_model.precision = "full"
    return frozen_model


def _collect_leaves(model: Model) -> list[Tensor]:
    scaler = model.context_scaler
    context = None if scaler is None else scaler.offset.expand(_PROBE_ROW_COUNT, -1)
    x, y = model(model.draw_x0(_PROBE_ROW_COUNT), context=context)
    outputs = [x, y]
    if model.encoder is not None:
        outputs.append(model.encode(y))
    return list(_iterate_leaves(outputs))


def _iterate_leaves(outputs: list[Tensor]) -> Iterator[Tensor]:
    pending_nodes = [output.grad_fn for output in outputs]
    visited_nodes = set()
    while pending_nodes:
        node = pending_nodes.pop()
        if node is None or node in visited_nodes:
            continue
        visited_nodes.add(node)
        pending_nodes.extend(input_node for input_node, _ in node.next_functions)
        if hasattr(node, "variable"):  # an AccumulateGrad node
            yield node.variable


def _get_ids(tensors: Iterable[Tensor]) -> set[int]:
    return {id(tensor) for tensor in tensors}
