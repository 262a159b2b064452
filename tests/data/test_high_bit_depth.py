"""Images of more than 8 bits per sample, in encodings that Pillow cannot write."""

import struct
import zlib

import numpy as np
import pytest
from data.helpers import get_load_error, load_dataset
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image


def encode_png(samples):
    """Encodes uint16 samples of shape (H, W, C)."""
    height, width, channel_count = samples.shape
    color_type = {2: 4, 3: 2, 4: 6}[channel_count]
    header = struct.pack(">2I5B", width, height, 16, color_type, 0, 0, 0)
    row_bytes = samples.astype(">u2", order="C").view(np.uint8).reshape(height, -1)
    scanlines = np.pad(row_bytes, ((0, 0), (1, 0)))  # each starts with the filter type 0
    content = b"\x89PNG\r\n\x1a\n"
    for name, body in ((b"IHDR", header), (b"IDAT", zlib.compress(scanlines.tobytes())), (b"IEND", b"")):
        content += struct.pack(">I4s", len(body), name) + body + struct.pack(">I", zlib.crc32(name + body))
    return content


def encode_tiff(samples, byte_order="<", photometric=2, deflate=False):
    height, width, channel_count = samples.shape
    strip = samples.astype(f"{byte_order}u2").tobytes()
    strip = zlib.compress(strip) if deflate else strip
    strip_offset = 128
    tags = {
        ExifTags.Base.ImageWidth: width,
        ExifTags.Base.ImageLength: height,
        ExifTags.Base.BitsPerSample: 16,
        ExifTags.Base.Compression: 8 if deflate else 1,
        ExifTags.Base.PhotometricInterpretation: photometric,
        ExifTags.Base.StripOffsets: strip_offset,
        ExifTags.Base.SamplesPerPixel: channel_count,
        ExifTags.Base.RowsPerStrip: height,
        ExifTags.Base.StripByteCounts: len(strip),
    }
    content = struct.pack(f"{byte_order}2sHIH", b"II" if byte_order == "<" else b"MM", 42, 8, len(tags))
    for tag, value in tags.items():
        content += struct.pack(f"{byte_order}2HIH2x", tag, 3, 1, value)
    return content.ljust(strip_offset, b"\0") + strip


ENCODERS = {
    "rgb.png": encode_png,
    "rgba.png": lambda samples: encode_png(np.pad(samples, ((0, 0), (0, 0), (0, 1)), constant_values=65535)),
    "little-endian.tif": encode_tiff,
    "big-endian.tif": lambda samples: encode_tiff(samples, ">"),
    "deflate.tif": lambda samples: encode_tiff(samples, ">", deflate=True),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_16_bit_color_is_scaled_by_value_range(rgb, tmp_path, name):
    samples = np.moveaxis(rgb[0], 0, -1).astype(np.uint16)
    (tmp_path / name).write_bytes(ENCODERS[name](samples * 257))
    assert_array_equal(load_dataset(tmp_path).values, rgb[:1])
    (tmp_path / name).write_bytes(ENCODERS[name](samples * 16))
    assert "--value-range" in get_load_error(tmp_path)
    assert_array_equal(load_dataset(tmp_path, value_range=(0, 255 * 16)).values, rgb[:1])


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.ppm", b"P6 1 1 65535\n" + b"\x0f\xff" * 3), ("a.png", encode_png(np.full((1, 1, 2), 4095)))],
    ids=["PPM", "gray with alpha"],
)
def test_16_bit_color_with_unreadable_low_bytes_raises(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert "dark end" in get_load_error(tmp_path)
    assert "needs 16-bit color as an RGB" in get_load_error(tmp_path, value_range=(0, 4095))


def test_dark_16_bit_image_raises_beside_8_bit_image(gray, tmp_path):
    Image.fromarray(gray[0]).save(tmp_path / "a.png")
    Image.fromarray(gray[1].astype(np.uint16) * 16).save(tmp_path / "b.png")
    assert "dark end" in get_load_error(tmp_path)


@pytest.mark.parametrize("byte_order", "<>")
def test_white_is_zero_tiff_is_inverted(gray, tmp_path, byte_order):
    samples = 255 - gray[0, :, :, None].astype(np.uint16)
    (tmp_path / "a.tif").write_bytes(encode_tiff(samples * 257, byte_order, photometric=0))
    assert_array_equal(load_dataset(tmp_path).values, gray[:1, None])
    (tmp_path / "a.tif").write_bytes(encode_tiff(samples * 16, byte_order, photometric=0))
    assert "--value-range" in get_load_error(tmp_path)
    assert_array_equal(load_dataset(tmp_path, value_range=(0, 255 * 16)).values, gray[:1, None])
