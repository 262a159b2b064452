"""A custom autoencoder that is never trained. Its weights stay out of the model's state dict, and so out of files."""

import copy
import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from .config import ModelConfig, require
from .labels import describe_labels

_PROBE_ROW_COUNT = 2
_PROBE_VALUE = 0.5  # a valid pixel
_SLICE_VALUES = 2**20  # of the data in one call of the module, which bounds its activations: 5 RGB images of 256 × 256


class _FrozenCopy:
    """A copy of a module, in eval mode and with no trainable weights. Copies of a model, such as its EMA, share it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = copy.deepcopy(module).eval().requires_grad_(False)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def call_method(self, name: str, inputs: Tensor) -> Tensor:
        """Calls the module on the device of `inputs`, and in its own dtype."""
        weight = _find_float_tensor(self.module)
        if weight is not None and weight.device != inputs.device:
            with torch.inference_mode(False):  # so that a later backward pass can use the weights
                self.module.to(inputs.device)
        dtype = inputs.dtype if weight is None else weight.dtype
        outputs = getattr(self.module, name)(inputs.to(dtype))
        is_valid = torch.is_tensor(outputs) and outputs.is_floating_point() and outputs.dim() > 1
        if not is_valid or len(outputs) != len(inputs):
            raise ValueError(
                f"autoencoder.{name} must return a float tensor of shape ({len(inputs)}, ...), "
                f"not {describe_labels(outputs)}"
            )
        return outputs.to(inputs.dtype)


def _find_float_tensor(module: nn.Module) -> Tensor | None:
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


class FrozenAutoencoder(nn.Module):
    """Converts between data in its own units, (batch, *shape), and flat latents, (batch, d_y).

    Y is a standardised latent. Its components share one scale, so that distances keep their proportions.

    Args:
        config: the result of `fit_config_to_autoencoder`.
        module: has `encode` and `decode`. None gives a placeholder that has only the buffers.
    """

    def __init__(self, config: ModelConfig, module: nn.Module | None) -> None:
        super().__init__()
        self._latent_shape = config.latent_shape
        self.slice_size = max(_SLICE_VALUES // config.d_data, 1)
        self._copy = None if module is None else _FrozenCopy(module)
        self.offset = nn.Buffer(torch.zeros(config.d_y))
        self.scale = nn.Buffer(torch.ones(()))

    def encode(self, values: Tensor) -> Tensor:
        return self._call_in_slices("encode", values).flatten(1)

    def decode(self, latents: Tensor) -> Tensor:
        return self._call_in_slices("decode", latents.unflatten(1, self._latent_shape))

    def _call_in_slices(self, name: str, inputs: Tensor) -> Tensor:
        if self._copy is None:
            raise ValueError("this model's Y is the latent of a custom autoencoder: pass it as autoencoder=")
        return torch.cat([self._copy.call_method(name, rows) for rows in inputs.split(self.slice_size)])

    def fit_units(self, latents: Tensor) -> None:
        variance, mean = torch.var_mean(latents, dim=0, correction=0)
        scale = variance.mean().sqrt()
        require(bool(scale.isfinite()), "autoencoder.encode returns latents that are not finite")
        self.offset.copy_(mean)
        self.scale.copy_(scale.where(scale > 0, 1))

    def standardize(self, latents: Tensor) -> Tensor:
        return (latents - self.offset) / self.scale

    def unstandardize(self, y: Tensor) -> Tensor:
        return torch.addcmul(self.offset, self.scale, y)


def fit_config_to_autoencoder(config: ModelConfig, module: nn.Module) -> ModelConfig:
    """Returns `config` with the latent shape and the checksum of `module`, whose shapes it checks."""
    has_methods = callable(getattr(module, "encode", None)) and callable(getattr(module, "decode", None))
    if not (isinstance(module, nn.Module) and has_methods):
        raise ValueError(f"autoencoder must be an nn.Module with encode and decode, not {type(module).__name__}")
    latent_shape = _probe_latent_shape(module, config.shape)
    return replace(config, latent_shape=latent_shape, autoencoder_checksum=_compute_checksum(module))


def resolve_autoencoder_config(config: ModelConfig, module: nn.Module) -> ModelConfig:
    """Like `fit_config_to_autoencoder`, but `module` must be the autoencoder that `config` describes, if any."""
    fitted = fit_config_to_autoencoder(config, module)
    require(
        tuple(config.latent_shape) in ((), fitted.latent_shape),
        f"autoencoder.encode must return latents of shape {config.latent_shape}, not {fitted.latent_shape}",
    )
    require(
        config.autoencoder_checksum in (None, fitted.autoencoder_checksum),
        "autoencoder has other weights than the one that this model was trained with. "
        'If it has the same latent space, load the model with changes={"autoencoder_checksum": None}',
    )
    return fitted


@torch.no_grad()
def _probe_latent_shape(module: nn.Module, shape: tuple[int, ...]) -> tuple[int, ...]:
    weight = _find_float_tensor(module)
    device = torch.device("cpu") if weight is None else weight.device
    values = torch.full((_PROBE_ROW_COUNT, *shape), _PROBE_VALUE, device=device)
    call_method = _FrozenCopy(module).call_method
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        latents = _run_probe(call_method, "encode", values)
        decoded = _run_probe(call_method, "decode", latents)
    require(
        decoded.shape == values.shape,
        f"autoencoder.decode must return the data's shape {tuple(shape)}, not {tuple(decoded.shape[1:])}",
    )
    require(math.prod(latents.shape) > 0, f"autoencoder.encode returns empty latents of shape {tuple(latents.shape)}")
    return tuple(latents.shape[1:])


def _run_probe(call_method: Callable[[str, Tensor], Tensor], name: str, inputs: Tensor) -> Tensor:
    try:
        return call_method(name, inputs)
    except RuntimeError as error:  # torch's type for mismatched shapes
        cause = " ".join(str(error).split())
        raise ValueError(f"autoencoder.{name} fails on a tensor of shape {tuple(inputs.shape)}: {cause}") from error


def _compute_checksum(module: nn.Module) -> int:
    """The CRC-32 of the state dict's values in float32."""
    checksum = 0
    for tensor in module.state_dict().values():
        if torch.is_tensor(tensor):
            checksum = zlib.crc32(tensor.float().cpu().flatten().numpy().tobytes(), checksum)
    return checksum
