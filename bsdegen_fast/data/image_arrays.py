"""Converts an array of images, in any layout and value range, to (count, C, H, W) in uint8 or float32."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from .errors import DataError
from .memory import require_memory
from .settings import DataSettings
from .value_range import MAX_8_BIT, compute_finite_range, infer_value_range

_CHANNEL_COUNTS = (1, 3, 4)  # gray, RGB and RGBA
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow
_CHUNK_VALUES = 1 << 20  # converted at a time, so that temporaries are small beside the result
_MIN_ALPHA_EXTREME_FRACTION = 0.5  # of the pixels, which must be fully opaque or fully transparent
_AMBIGUOUS_LAYOUT = "is ambiguous; pass --layout channels-first or --layout channels-last"


def convert_image_array(array: np.ndarray, settings: DataSettings, source: object) -> tuple[np.ndarray, list[str]]:
    """Returns the converted images, and a note for each automatic choice."""
    images = _view_channels_first(array, settings, source)
    output = _allocate_output(images, settings, source)
    low, high = compute_finite_range(array, source)
    black, white = settings.value_range or infer_value_range(array.dtype, low, high, source)

    notes = []
    if (black, white) != (0, MAX_8_BIT):
        notes.append(f"{black:g} is read as black and {white:g} as white")
    if images.shape[1] == 4:
        if settings.color == "auto":
            _require_alpha_channel(images[:, 3], black, white, source)
        notes.append(f"the fourth channel is read as alpha, over {settings.background}")

    _convert_pixels(images, output, black, white, settings)
    return output, notes


def compute_center_crop(size: tuple[int, int], target_size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Returns (left, top, right, bottom) of the largest centered box with the aspect ratio of `target_size`.

    Both sizes are (H, W).
    """
    height, width = size
    target_height, target_width = target_size
    scale = min(height / target_height, width / target_width)
    crop_height = max(1, round(target_height * scale))
    crop_width = max(1, round(target_width * scale))
    top = (height - crop_height) // 2
    left = (width - crop_width) // 2
    return left, top, left + crop_width, top + crop_height


def _view_channels_first(array: np.ndarray, settings: DataSettings, source: object) -> np.ndarray:
    """Returns `array` in the shape (count, C, H, W)."""
    subject = f"{source}: an array of shape {array.shape}"
    if array.ndim <= 2:
        return _unflatten_images(array, settings, subject)
    if array.ndim == 3:
        if settings.layout == "auto" and min(array.shape[1:]) <= max(_CHANNEL_COUNTS):
            raise DataError(
                f"{subject} may be one image, or series; pass --layout series, --layout vectors to flatten each item, "
                "or --layout channels-first for narrow gray images"
            )
        return array[:, None]

    views = {"channels-first": array, "channels-last": np.moveaxis(array, -1, 1)}
    candidates = []
    for layout, view in views.items():
        if settings.layout in ("auto", layout) and view.ndim == 4 and view.shape[1] in _CHANNEL_COUNTS:
            candidates.append(view)
    if not candidates:
        in_layout = "" if settings.layout == "auto" else f" in the layout {settings.layout}"
        raise DataError(
            f"{subject} is not images of 1, 3 or 4 channels{in_layout}; --layout vectors flattens each item, "
            "and --layout fields keeps (count, C, H, W) in its units"
        )
    if len(candidates) > 1:
        raise DataError(f"{subject} {_AMBIGUOUS_LAYOUT}")
    return candidates[0]


def _unflatten_images(rows: np.ndarray, settings: DataSettings, subject: str) -> np.ndarray:
    assert settings.height_width is not None
    height, width = settings.height_width
    channel_count, remainder = divmod(rows[0].size, height * width)
    if remainder or channel_count not in _CHANNEL_COUNTS:
        raise DataError(f"{subject} is not flattened {height}x{width} images; drop --image-size to load vectors")
    if channel_count > 1 and settings.layout == "auto":
        raise DataError(f"{subject} {_AMBIGUOUS_LAYOUT}")
    if settings.layout == "channels-last":
        return rows.reshape(-1, height, width, channel_count).transpose(0, 3, 1, 2)
    return rows.reshape(-1, channel_count, height, width)


def _allocate_output(images: np.ndarray, settings: DataSettings, source: object) -> np.ndarray:
    channel_counts = {"gray": 1, "rgb": 3, "auto": min(images.shape[1], 3)}
    size = settings.height_width or images.shape[2:]
    shape = (len(images), channel_counts[settings.color], *size)
    may_exceed_8_bits = images.dtype.kind == "f" or images.dtype.name == "uint16" or settings.value_range is not None
    dtype = np.dtype(np.float32 if may_exceed_8_bits and images.dtype.itemsize > 1 else np.uint8)
    require_memory(math.prod(shape) * dtype.itemsize, source, "pass a smaller --image-size")
    return np.empty(shape, dtype)


def _require_alpha_channel(channel: np.ndarray, black: float, white: float, source: object) -> None:
    """Raises DataError unless most values are opaque or transparent. A latent's fourth channel is data, not alpha."""
    extreme_count = 0
    for chunk in _iterate_chunks(len(channel), channel[0].size):
        values = channel[chunk]
        extreme_count += int(np.count_nonzero((values == black) | (values == white)))
    if extreme_count < _MIN_ALPHA_EXTREME_FRACTION * channel.size:
        raise DataError(
            f"{source}: its fourth channel does not look like alpha, and images have at most three; "
            "pass --layout fields or --layout vectors to keep all four, or --color rgb to read it as RGBA"
        )


def _iterate_chunks(item_count: int, values_per_item: int) -> Iterator[slice]:
    chunk_size = max(1, _CHUNK_VALUES // values_per_item)
    for start in range(0, item_count, chunk_size):
        yield slice(start, start + chunk_size)


def _convert_pixels(images: np.ndarray, output: np.ndarray, black: float, white: float, settings: DataSettings) -> None:
    """Rescales, recolors and resizes `images` into `output`."""
    is_uint8 = images.dtype == output.dtype == np.uint8
    if is_uint8 and images.shape == output.shape and (black, white) == (0, MAX_8_BIT):
        output[:] = images
        return

    compute_dtype = np.float32 if images.dtype.itemsize <= 2 else np.float64
    output_size = (output.shape[2], output.shape[3])
    for chunk in _iterate_chunks(len(images), max(images[0].size, output[0].size)):
        shifted = np.subtract(images[chunk], black, dtype=compute_dtype, order="C")
        pixels = torch.from_numpy(shifted).div_(white - black).clamp_(0, 1).float()
        pixels = _convert_channels(pixels, settings)
        pixels = _resize_images(pixels, output_size)
        if output.dtype == np.uint8:
            pixels.mul_(MAX_8_BIT).round_()
        output[chunk] = pixels.numpy()  # gray broadcasts to RGB


def _convert_channels(images: Tensor, settings: DataSettings) -> Tensor:
    """Composites RGBA over the background, and converts RGB to gray if the settings ask for it."""
    if images.shape[1] == 4:
        alpha = images[:, 3:]
        background = 1.0 if settings.background == "white" else 0.0
        images = images[:, :3] * alpha + (1 - alpha) * background
    if images.shape[1] == 3 and settings.color == "gray":
        weights = images.new_tensor(_LUMA_WEIGHTS)[:, None, None]
        images = (images * weights).sum(1, keepdim=True)
    return images


def _resize_images(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.shape[2:] != size:
        left, top, right, bottom = compute_center_crop((images.shape[2], images.shape[3]), size)
        cropped = images[:, :, top:bottom, left:right]
        images = interpolate(cropped, size, mode="bicubic", antialias=True)
    return images.clamp_(0, 1)
