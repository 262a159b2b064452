"""Every use of a private torch API. None has a public equivalent, so check them at each torch release."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils.parametrizations import _WeightNorm

COMPILED_MODULE_ATTRIBUTE = "_orig_mod"  # under which torch.compile's wrapper holds a module, also in state-dict keys

_MODE_KEYS = torch._C._TorchDispatchModeKey
_TRACING_MODES = (_MODE_KEYS.FAKE, _MODE_KEYS.PROXY, _MODE_KEYS.FUNCTIONAL)


def is_dispatch_tracing() -> bool:
    """Whether torch.export, make_fx or fake tensors record the operations of this call."""
    if torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch):
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def is_functorch_active() -> bool:
    """Whether this call is inside a torch.func transform."""
    return torch._C._are_functorch_transforms_active()


def is_forward_ad_active() -> bool:
    """Whether this call is inside `forward_ad.dual_level`."""
    return forward_ad._current_level >= 0


def is_graph_retained() -> bool:
    """Whether the running backward pass keeps its saved tensors, as with `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is one of autograd's zeros, which have no storage."""
    return tensor._is_zerotensor()


def has_storage(tensor: Tensor) -> bool:
    """False for a wrapper, such as the batch of gradients under `is_grads_batched=True`."""
    return torch._C._has_storage(tensor)


def get_version(tensor: Tensor) -> int:
    """The number of in-place writes to `tensor`, which must not be an inference tensor."""
    return tensor._version


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Whether a forward or backward hook applies to `module`, including the global ones."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    registry = nn.modules.module
    if registry._global_forward_hooks or registry._global_forward_pre_hooks:
        return True
    return bool(registry._global_backward_hooks or registry._global_backward_pre_hooks)


def get_parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own, mutable mapping of parameters. Unlike `named_parameters`, it keeps None and duplicates."""
    return module._parameters


def get_buffer_slots(module: nn.Module) -> dict[str, Any]:
    """As `get_parameter_slots`, for buffers."""
    return module._buffers


def get_child_slots(module: nn.Module) -> dict[str, Any]:
    """As `get_parameter_slots`, for submodules."""
    return module._modules


def get_non_persistent_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def is_weight_norm(parametrization: nn.Module) -> bool:
    return type(parametrization) is _WeightNorm


def flatten_tensors(tensors: tuple[Tensor, ...] | list[Tensor]) -> Tensor:
    """Concatenates the elements of `tensors` in one call."""
    return torch._utils._flatten_dense_tensors(tensors)


def lerp_tensors_(tensors: list[Tensor], ends: list[Tensor], weight: Any) -> None:
    """`Tensor.lerp_` for each pair, in one launch."""
    torch._foreach_lerp_(tensors, ends, weight)


def unwrap_compiled(module: Any) -> Any:
    """Returns the module that `torch.compile` wrapped, or `module` itself if it is not such a wrapper."""
    return getattr(module, COMPILED_MODULE_ATTRIBUTE, module)


@cache
def list_saved_tensor_attributes(node_type: type) -> list[str]:
    """The attributes through which an autograd node exposes a `SavedTensor`, or a tuple of them."""
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def disable_fused_grad_scaling(optimizer: Any) -> None:
    """Makes GradScaler unscale and skip steps itself, instead of delegating both to a fused optimiser."""
    optimizer._step_supports_amp_scaling = False


def mark_constant_result[F](function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing the compiler, which takes a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
