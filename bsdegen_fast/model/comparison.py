"""Compares a model with the one that its configuration builds, to find what a model file cannot restore."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_internals import (
    get_buffer_slots,
    get_child_slots,
    get_non_persistent_buffer_names,
    get_parameter_slots,
    has_forward_hooks,
    unwrap_compiled,
)
from .custom_modules import STORED_MODULE_NAMES


def list_differences(model: nn.Module, expected: nn.Module) -> list[str]:
    """Returns the sorted names of the submodules that differ, followed by any differences of the model itself.

    The values of the tensors in the state dict are not compared.
    """
    names = {*STORED_MODULE_NAMES, *get_child_slots(model), *get_child_slots(expected)}
    names.discard("equation_modules")  # these belong to the process and the generator
    differences = []
    for name in sorted(names):
        if not _is_same_module(getattr(model, name, None), getattr(expected, name, None)):
            differences.append(name)
    if not _has_same_tensors(model, expected):
        differences.append("parameters or buffers")
    if not _has_original_methods(model, type(expected)):
        differences.append("methods or hooks")
    return differences


def _is_same_module(module: Any, expected: nn.Module | None) -> bool:
    module = unwrap_compiled(module)
    if module is None or expected is None:
        return module is expected
    if type(module) is not type(expected) or not _has_original_methods(module, type(expected)):
        return False
    if module.extra_repr() != expected.extra_repr() or not _has_same_tensors(module, expected):
        return False
    children = get_child_slots(module)
    expected_children = get_child_slots(expected)
    if list(children) != list(expected_children):
        return False
    return all(_is_same_module(children[name], expected_children[name]) for name in children)


def _has_original_methods(module: nn.Module, module_class: type) -> bool:
    """Returns whether no hook, subclass or instance attribute changes what the methods of `module_class` compute."""
    if has_forward_hooks(module):
        return False
    for name, function in vars(module_class).items():
        if not inspect.isfunction(function) or name == "__init__":
            continue
        method = getattr(module, name)
        if name == "forward":  # Accelerate's autocast wrapper keeps the original, and changes only the precision
            method = vars(module).get("_original_forward", method)
        if getattr(method, "__func__", None) is not function or method.__self__ is not module:
            return False
    return True


def _has_same_tensors(module: nn.Module, expected: nn.Module) -> bool:
    """Compares the shapes of their own tensors, and also the values of the buffers that are not saved."""
    tensors = _get_own_tensors(module)
    expected_tensors = _get_own_tensors(expected)
    if tensors.keys() != expected_tensors.keys():
        return False
    unsaved_names = get_non_persistent_buffer_names(expected)
    for name, tensor in tensors.items():
        if not _is_same_tensor(tensor, expected_tensors[name], compare_values=name in unsaved_names):
            return False
    return True


def _get_own_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    return {**get_parameter_slots(module), **get_buffer_slots(module)}


def _is_same_tensor(tensor: Tensor | None, expected: Tensor | None, compare_values: bool) -> bool:
    if tensor is None or expected is None:
        return tensor is expected
    if tensor.shape != expected.shape:
        return False
    return not compare_values or torch.equal(tensor.cpu(), expected.to(tensor.dtype))
