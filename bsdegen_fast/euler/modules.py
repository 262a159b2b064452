"""Decides whether a fused kernel may replace a call of a module."""

from types import MethodType
from typing import TypeGuard

from torch import nn

from ..backends.eligibility import has_plain_storage
from ..torch_internals import get_child_slots, get_parameter_slots, has_hooks, is_weight_norm


def _has_only_weight_norm(parametrizations: nn.ModuleDict) -> bool:
    """Any other parametrization may update state, as spectral norm does, or draw random numbers at each access."""
    return all(all(map(is_weight_norm, chain.children())) for chain in parametrizations.values())


def is_unmodified_module[M: nn.Module](module: object, module_type: type[M]) -> TypeGuard[M]:
    """Whether calling `module` runs `module_type.forward` and nothing else, on parameters that kernels can read."""
    if not isinstance(module, module_type) or type(module).__call__ is not nn.Module.__call__:
        return False
    forward = module.forward
    if not isinstance(forward, MethodType) or forward.__func__ is not module_type.forward or has_hooks(module):
        return False
    parametrizations = get_child_slots(module).get("parametrizations")
    if parametrizations and not _has_only_weight_norm(parametrizations):
        return False
    if isinstance(module, nn.Linear):
        return has_plain_storage(*get_parameter_slots(module).values()) and module.in_features > 0
    return True
