"""Converts between data and Y, which is in standard units.

For images, fields and plain vectors, data = offset + scale·Y. A table goes through the model's column transform
instead, and a latent model also encodes and decodes its images. A frozen autoencoder works in the data's own units.
"""

import math

import torch
from torch import Tensor, nn

from ..backends.eligibility import can_launch_kernel
from .autoencoder import normalize_rms
from .config import ModelConfig
from .convolutional import clamp_pixels
from .protocol import Model
from .rng import create_rng

MAX_PIXEL_VALUE = 255  # of a uint8 image

# These map the paper's pixel range, [−1, 1], to [0, 1].
_IMAGE_OFFSET = 0.5
_IMAGE_SCALE = 0.5
# The allowed excess over [0, 1]. Augmentations overshoot by less, and other pixel conventions by more.
_PIXEL_RANGE_TOLERANCE = 0.5
_MAX_FITTED_LATENTS = 1024  # their mean then has an error of 3% of the standard deviation


def create_unit_buffers(config: ModelConfig) -> tuple[Tensor, Tensor]:
    """Returns the offset and the scale. Those of images are fixed. Those of vectors are fitted, and so are saved."""
    if config.is_image:
        offset = nn.Buffer(torch.full((1,), _IMAGE_OFFSET), persistent=False)
        scale = nn.Buffer(torch.full((1,), _IMAGE_SCALE), persistent=False)
        return offset, scale
    return nn.Buffer(torch.zeros(config.d_data)), nn.Buffer(torch.ones(config.d_data))


def fit_units(model: Model, values: Tensor) -> None:
    """Sets the offset and the scale to the mean and the standard deviation of each component, or a field's channel."""
    if model.frozen_autoencoder is not None:
        stride = math.ceil(len(values) / _MAX_FITTED_LATENTS)
        model.frozen_autoencoder.fit_units(encode_frozen_latents(model, values[::stride]))
    if model.config.is_image or model.columns is not None:
        return
    if model.config.is_field:
        std, mean = torch.std_mean(values, dim=(0, 2, 3), correction=0)
    else:
        std, mean = torch.std_mean(values.flatten(1), dim=0, correction=0)
    model.data_offset.view(len(mean), -1).copy_(mean[:, None])
    model.data_scale.view(len(std), -1).copy_(std[:, None])


def convert_to_float(model: Model, values: Tensor) -> Tensor:
    """Returns data in the units and the dtype of samples. Images lie in [0, 1]."""
    if model.config.is_image and values.dtype == torch.uint8:
        values = values / MAX_PIXEL_VALUE
    elif model.config.is_image:
        _require_pixel_range(model, values)
    return values.to(model.data_scale.dtype)


@torch.no_grad()
def encode_frozen_latents(model: Model, values: Tensor) -> Tensor:
    """Returns the flat latents of the frozen autoencoder, not standardised. It converts one slice at a time."""
    autoencoder = model.frozen_autoencoder
    assert autoencoder is not None
    slices = values.split(autoencoder.slice_size)
    return torch.cat([autoencoder.encode(convert_to_float(model, rows)) for rows in slices])


def standardize_data(model: Model, values: Tensor) -> Tensor:
    """Converts data, (batch, *shape), to flat rows in standard units."""
    rows = values.flatten(1)
    if model.columns is not None:
        scores = model.columns.encode(move_to_float64_device(rows))
        return scores.to(values.device, model.data_scale.dtype)
    if model.config.is_image:
        if values.dtype == torch.uint8:
            rows = rows / MAX_PIXEL_VALUE
        else:
            _require_pixel_range(model, values)
    scale = model.data_scale
    nonzero_scale = scale.where(scale > 0, 1)  # a constant column has the scale 0
    return (rows - model.data_offset) / nonzero_scale


def convert_to_y(model: Model, values: Tensor) -> Tensor:
    """Implements `BSDEGen.to_standard`."""
    if model.frozen_autoencoder is not None:
        return model.frozen_autoencoder.standardize(encode_frozen_latents(model, values))
    rows = standardize_data(model, values)
    if model.autoencoder is None:
        return rows
    return model.autoencoder.encode(rows.unflatten(1, model.config.shape))


def convert_to_data(
    model: Model, y: Tensor, decoder_noise: Tensor | None, seed: int | None, labels: Tensor | None
) -> Tensor:
    """Implements `BSDEGen.to_data`."""
    shape = model.config.shape
    if model.autoencoder is not None:
        if decoder_noise is None and seed is not None:
            decoder_noise = model.autoencoder.draw_noise(len(y), create_rng(y.device, seed))
        y = model.autoencoder.decode(normalize_rms(y), decoder_noise).flatten(1)
    if model.columns is not None:
        rows = model.columns.decode(move_to_float64_device(y), labels).unflatten(1, shape)
        return rows.double() if model.schema else rows.to(y.dtype).to(y.device)
    if model.frozen_autoencoder is None:
        values = torch.addcmul(model.data_offset, model.data_scale, y).unflatten(1, shape)
    else:
        values = model.frozen_autoencoder.decode(model.frozen_autoencoder.unstandardize(y))
    return clamp_pixels(values, 0, 1) if model.config.is_image else values


def move_to_float64_device(tensor: Tensor) -> Tensor:
    """MPS and some XPUs lack float64 and `ndtri`, so their column transforms run on the CPU."""
    return tensor.cpu() if tensor.device.type in ("mps", "xpu") else tensor


def _require_pixel_range(model: Model, images: Tensor) -> None:
    """Reading a value synchronises with an accelerator, so there only the first batch is checked."""
    if not can_launch_kernel(images) or not images.numel():
        return
    if model.has_checked_pixel_range and not images.is_cpu:
        return
    minimum, maximum = map(float, images.detach().aminmax())
    if minimum < -_PIXEL_RANGE_TOLERANCE or maximum > 1 + _PIXEL_RANGE_TOLERANCE:
        raise ValueError(
            f"images must be uint8 or lie in [0, 1], not [{minimum:.3g}, {maximum:.3g}]: "
            "remove the normalisation, or pass (images + 1) / 2 for images in [-1, 1]. Other values need is_field=True"
        )
    if not images.is_cpu:
        model.has_checked_pixel_range = True
