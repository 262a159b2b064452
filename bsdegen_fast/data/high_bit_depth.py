"""Scales images of more than 8 bits per sample to 8. Pillow would clip gray, and drop the low byte of color."""

import re
import sys
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from .errors import DataError
from .value_range import MAX_8_BIT, MAX_16_BIT

_WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation
_SEPARATE_PLANES = 2  # a value of TIFF's PlanarConfiguration
# The last letter of a Pillow raw mode is its byte order: little-endian, big-endian or native.
_OPPOSITE_BYTE_ORDER = {"L": "B", "B": "L", "N": "B" if sys.byteorder == "little" else "L"}


def is_high_depth_gray(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def is_high_depth_color(image: ImageFile.ImageFile) -> bool:
    """Returns whether the file has 16-bit channels. Must be called before the image is loaded."""
    if is_high_depth_gray(image) or not image.tile:
        return False
    arguments = _get_decoder_arguments(image.tile[0])
    if re.search(r";16[LBN]", str(arguments[0])):
        return True
    return image.format == "PPM" and arguments[-1] == MAX_16_BIT


def scale_gray_image(
    image: Image.Image, value_range: tuple[float, float] | None, path: str
) -> tuple[Image.Image, float]:
    """Returns the image in 8 bits, and its largest stored value as a fraction of the range."""
    is_inverted = _get_tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    samples = np.asarray(image, np.float32)
    if not np.isfinite(samples).all():
        raise DataError(f"{path}: holds NaN or an infinity")

    default_range = (0, 1) if image.mode == "F" else (0, MAX_16_BIT)
    black, white = value_range or default_range
    if value_range is None and not black <= samples.min() <= samples.max() <= white:
        raise DataError(
            f"{path}: values run from {samples.min():g} to {samples.max():g}; pass --value-range BLACK WHITE"
        )

    pixels = _scale_samples(samples, black, white)
    relative_peak = int(pixels.max()) / MAX_8_BIT
    if is_inverted:
        pixels = MAX_8_BIT - pixels
    return Image.fromarray(pixels), relative_peak


def scale_color_image(
    image: ImageFile.ImageFile, reopened_image: ImageFile.ImageFile, value_range: tuple[float, float]
) -> Image.Image:
    """Returns the image in 8 bits.

    Pillow decodes only the high bytes. `reopened_image`, the same file, gives the low bytes when it is decoded in the
    opposite byte order.
    """
    _swap_byte_order(reopened_image)
    samples = 256 * np.asarray(image, np.float32) + np.asarray(reopened_image)
    black, white = value_range
    pixels = _scale_samples(samples, black, white)
    pixels[..., 3:] = _scale_samples(samples[..., 3:], 0, min(white, MAX_16_BIT))  # alpha has no black level
    return Image.fromarray(pixels)


def _swap_byte_order(image: ImageFile.ImageFile) -> None:
    """Makes Pillow decode `image`, which is not loaded yet, in the opposite byte order."""
    has_planes = _get_tiff_tag(image, ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    tiles = []
    for tile in image.tile:
        raw_mode, *other_arguments = _get_decoder_arguments(tile)
        if has_planes or not re.fullmatch(r"RGB[AX]?;16[LBN]", str(raw_mode)):
            raise ValueError("--value-range needs 16-bit color as an RGB or RGBA PNG, or a TIFF with no planes")
        swapped_mode = raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]]
        arguments = (swapped_mode, *other_arguments) if other_arguments else swapped_mode
        tiles.append(tile._replace(args=arguments))
    image.tile = tiles


def _scale_samples(samples: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = (samples - black) * (MAX_8_BIT / (white - black))
    return scaled.clip(0, MAX_8_BIT).round().astype(np.uint8)


def _get_decoder_arguments(tile: ImageFile._Tile) -> tuple[Any, ...]:
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _get_tiff_tag(image: Image.Image, tag: int) -> object:
    return getattr(image, "tag_v2", {}).get(tag)
