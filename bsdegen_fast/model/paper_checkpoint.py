"""Reads a .pt checkpoint of the paper's author: a plain state dict with the keys `y0_nn.*` and `z_nn.*`."""

import math
import re
from pathlib import Path

import torch
from torch import Tensor

from ..torch_internals import COMPILED_MODULE_ATTRIBUTE
from .config import ModelConfig, require

_WRAPPER_PREFIX = re.compile(rf"\b(module|{COMPILED_MODULE_ATTRIBUTE})\.")  # from DDP and torch.compile
_IMAGE_CHANNEL_COUNTS = (1, 3)  # grayscale, then RGB


def read_paper_checkpoint(path: Path) -> tuple[ModelConfig, dict[str, Tensor]]:
    """Returns the paper's configuration with the sizes of the stored tensors, and the weights under our keys."""
    weights = {}
    for wrapped_key, tensor in _read_state_dict(path).items():
        key = _WRAPPER_PREFIX.sub("", wrapped_key)
        if key.startswith(("y0_net.", "z_net.")):
            raise ValueError(f"{path} is a bare state dict, which records neither N nor the equations: use model.save")
        weights[key.replace("_nn.", "_net.", 1)] = tensor.float()

    y0_layers = _infer_layer_widths(weights, "y0_net")
    z_layers = _infer_layer_widths(weights, "z_net")
    require(bool(y0_layers and z_layers), f"{path} is not a BSDE-Gen checkpoint: it lacks the y0_nn or z_nn weights")
    d_y = y0_layers[-1]
    config = ModelConfig(
        shape=_infer_sample_shape(d_y),
        d_x=y0_layers[0],
        d_w=z_layers[-1] // d_y,
        y0_widths=y0_layers[1:-1],
        z_widths=z_layers[1:-1],
    )
    vector_units = {"data_offset": torch.zeros(d_y), "data_scale": torch.ones(d_y)}  # unused by a model of images
    return config, vector_units | weights


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        state_dict = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # a corrupt pickle raises many unrelated types
        raise ValueError(f"{path} is damaged, or holds more than a state dict of tensors") from error
    require(_is_state_dict(state_dict), f"{path} holds no state dict of tensors")
    for tensor in state_dict.values():
        fits_storage = tensor.nbytes <= tensor.untyped_storage().nbytes()
        require(fits_storage, f"{path} is damaged: a tensor has more elements than the file stores")
    return state_dict


def _is_state_dict(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return all(isinstance(key, str) and torch.is_tensor(tensor) for key, tensor in value.items())


def _infer_layer_widths(weights: dict[str, Tensor], net_name: str) -> tuple[int, ...]:
    """Returns the widths of an MLP from its input to its output, or () if it has no weight matrix."""
    keys = [key for key, tensor in weights.items() if key.startswith(f"{net_name}.") and tensor.dim() == 2]
    if not keys:
        return ()
    keys.sort(key=lambda key: (len(key), key))  # by the layer's index, so that 10 follows 8
    in_features = weights[keys[0]].shape[1]
    return (in_features, *(weights[key].shape[0] for key in keys))


def _infer_sample_shape(d_y: int) -> tuple[int, ...]:
    """Returns the shape of a square image with `d_y` values if there is one, and else that of a vector."""
    for channels in _IMAGE_CHANNEL_COUNTS:
        side = math.isqrt(d_y // channels)
        if channels * side * side == d_y:
            return (channels, side, side)
    return (d_y,)
