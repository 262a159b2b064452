"""Decodes one image file to 8-bit gray or RGB, with its EXIF orientation applied and no transparency."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from .errors import DataError, wrap_read_errors
from .high_bit_depth import is_high_depth_color, is_high_depth_gray, scale_color_image, scale_gray_image
from .image_arrays import compute_center_crop
from .settings import DataSettings
from .value_range import MAX_8_BIT

_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
_NETPBM_SUFFIXES = (".ppm", ".pgm", ".pbm", ".pnm")
IMAGE_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", *_JPEG_SUFFIXES, *_NETPBM_SUFFIXES)

# Pillow detects the format from the content. Without this list it would pass a PostScript program to Ghostscript.
_ALLOWED_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
# The transpose for each EXIF orientation. ImageOps.exif_transpose also rewrites other tags, and fails on invalid ones.
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DEFAULT_ORIENTATION = 1
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_MIN_OVERSAMPLING = 4  # a JPEG is decoded at a reduced size, which is at least this many times the target size


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # uint8 (C, H, W). C is 3 only if the image has color and the settings allow it
    is_resized: bool
    relative_peak: float | None  # for more than 8 bits per sample: the largest value, as a fraction of the range


@contextmanager
def open_image(path: str) -> Iterator[ImageFile.ImageFile]:
    with wrap_read_errors(path):
        try:
            # Given a path, Pillow memory-maps the file, and then corrupts an uncompressed TIFF that EXIF rotates.
            with open(path, "rb") as stream, Image.open(stream, formats=_ALLOWED_FORMATS) as image:
                yield image
        except UnidentifiedImageError as error:
            formats = f"{', '.join(_ALLOWED_FORMATS[:-1])} or {_ALLOWED_FORMATS[-1]}"
            raise DataError(f"{path}: corrupt, or not a {formats} image") from error


def get_oriented_size(image: Image.Image) -> tuple[int, int]:
    """Returns (H, W) after the EXIF rotation."""
    if _get_orientation(image) in _AXIS_SWAPPING_ORIENTATIONS:
        return image.width, image.height
    return image.height, image.width


def decode_image(path: str, size: tuple[int, int], settings: DataSettings) -> DecodedImage:
    """Decodes the file, and crops and resizes it to `size`, (H, W)."""
    height, width = size
    with open_image(path) as original:
        draft_side = _MIN_OVERSAMPLING * max(size)
        original.draft(None, (draft_side, draft_side))
        image, relative_peak = _convert_to_8_bits(original, path, settings)
        transpose = _ORIENTATION_TRANSPOSES.get(_get_orientation(original))
        if transpose is not None:
            image = image.transpose(transpose)
        image = convert_mode(image, settings)
        is_resized = image.size != (width, height)
        if is_resized:
            image = resize_image(image, size)
        pixels = np.asarray(image).reshape(height, width, -1).transpose(2, 0, 1)
    is_gray = len(pixels) == 1 or (pixels == pixels[0]).all()
    return DecodedImage(pixels[:1] if is_gray else pixels, is_resized, relative_peak)


def resize_image(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Crops about the center, and resizes to `size`, (H, W)."""
    height, width = size
    cropped = image.crop(compute_center_crop((image.height, image.width), size))
    return cropped.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=_MIN_OVERSAMPLING)


def _get_orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself
        return _DEFAULT_ORIENTATION
    return image.getexif().get(ExifTags.Base.Orientation, _DEFAULT_ORIENTATION)


def convert_mode(image: Image.Image, settings: DataSettings) -> Image.Image:
    """Converts to the mode L or RGB, and composites transparent pixels over the background."""
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, settings.background)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    if settings.color == "gray":
        image = image.convert("L")
    return image


def _convert_to_8_bits(
    image: ImageFile.ImageFile, path: str, settings: DataSettings
) -> tuple[Image.Image, float | None]:
    """Returns the converted image, and the value for `DecodedImage.relative_peak`."""
    if is_high_depth_gray(image):
        return scale_gray_image(image, settings.value_range, path)
    if not is_high_depth_color(image):
        return image, None
    converted: Image.Image = image
    if settings.value_range is not None:
        with open_image(path) as reopened_image:
            converted = scale_color_image(image, reopened_image, settings.value_range)
    peak = int(np.asarray(converted.convert("RGB")).max())
    return converted, peak / MAX_8_BIT
