import os
import struct
import sys

import numpy as np
import pytest
import torch
from data.helpers import get_load_error, load_dataset
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from bsdegen_fast.data import image_directory, memory


def convert_to_image(pixels):
    """Converts pixels of shape (H, W) or (C, H, W)."""
    return Image.fromarray(pixels if pixels.ndim == 2 else np.moveaxis(pixels, 0, -1))


@pytest.fixture
def write_image(tmp_path):
    def write_file(name, image, **options):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(image, np.ndarray):
            image = convert_to_image(image)
        image.save(file, **options)
        return file

    return write_file


@pytest.fixture
def write_indexed_images(write_image):
    """Writes constant images whose value is their index in `names`, so that `get_first_pixels` identifies them."""

    def write_files(*names):
        for index, name in enumerate(names):
            write_image(name, Image.new("L", (5, 5), index))

    return write_files


def get_first_pixels(dataset):
    return dataset.values[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    "name",
    ["L.PNG", "P.png", "LA.png", "RGB.png", "RGBA.png", "P.gif", "L.bmp", "L.pgm", "CMYK.tif", "RGB.webp"],
)
def test_gray_image_loads_identically_from_any_mode(write_image, gray, tmp_path, name):
    write_image(name, convert_to_image(gray[0]).convert(name.split(".")[0]), lossless=True)
    assert_array_equal(load_dataset(tmp_path).values, gray[:1, None], strict=True)


@pytest.mark.parametrize(
    ("suffix", "dtype", "scale"),
    [("png", "<u2", 257), ("tif", ">u2", 257), ("pgm", "<u2", 257), ("tif", "<i4", 257), ("tif", "<f4", 1 / 255)],
)
def test_high_depth_gray_is_scaled_not_clipped(write_image, gray, tmp_path, suffix, dtype, scale):
    write_image(f"a.{suffix}", (gray[0] * float(scale)).astype(dtype))
    assert_array_equal(load_dataset(tmp_path).values, gray[:1, None])


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint16, 1), (np.uint16, 16), (np.float32, 2)])
def test_high_depth_gray_in_other_range_requires_flag(write_image, gray, tmp_path, dtype, scale):
    write_image("a.tif", gray[0].astype(dtype) * scale)
    assert "--value-range" in get_load_error(tmp_path)
    assert_array_equal(load_dataset(tmp_path, value_range=(0, 255 * scale)).values, gray[:1, None])


def test_one_color_image_makes_dataset_rgb(write_image, gray, rgb, tmp_path):
    write_image("a.png", gray[0])
    write_image("b.tif", convert_to_image(rgb[1]).convert("CMYK"))
    write_image("c.png", gray[2])
    assert_array_equal(load_dataset(tmp_path).values, [[gray[0]] * 3, rgb[1], [gray[2]] * 3])


def test_cmyk_jpeg_is_not_inverted(write_image, tmp_path):
    write_image("a.JPG", Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK"), quality=100)
    assert_allclose(load_dataset(tmp_path).values[0, :, 0, 0], [200, 30, 90], atol=1)


@pytest.mark.parametrize(("background", "shade"), [("white", 255), ("black", 0)])
def test_transparency_shows_the_background(write_image, tmp_path, background, shade):
    write_image("a.png", Image.new("RGBA", (5, 5), (9, 99, 199, 0)))
    write_image("b.png", Image.new("LA", (5, 5), (100, 51)))
    write_image("c.png", Image.new("L", (5, 5), 77).convert("P"), transparency=77)
    write_image("d.png", Image.new("RGB", (5, 5), (1, 2, 3)), transparency=(1, 2, 3))
    assert get_first_pixels(load_dataset(tmp_path, background=background)) == [shade, 20 + 0.8 * shade, shade, shade]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize(
    ("orientation", "mirrored", "quarter_turns"),
    [(2, True, 0), (3, False, 2), (4, True, 2), (5, True, 1), (6, False, 1), (7, True, 3), (8, False, 3)],
)
def test_exif_rotation_is_applied(write_image, tmp_path, suffix, orientation, mirrored, quarter_turns):
    upright = np.kron(np.arange(0, 240, 40, np.uint8).reshape(2, 3), np.ones((8, 8), np.uint8))  # exact in a JPEG
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = np.rot90(np.fliplr(upright) if mirrored else upright, quarter_turns)
    write_image(f"a.{suffix}", stored, exif=exif, quality=100, lossless=True)
    assert_array_equal(load_dataset(tmp_path).values[0, 0], upright)


def test_exif_tag_of_wrong_type_is_ignored(write_image, gray, tmp_path):
    orientation_tag = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    text_resolution_tag = struct.pack("<HHII", ExifTags.Base.XResolution, 2, 2, ord("1"))  # must be a rational
    tags = struct.pack("<H", 2) + orientation_tag + text_resolution_tag + struct.pack("<I", 0)
    write_image("a.jpg", gray[0], exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert load_dataset(tmp_path).values.shape == (1, 1, 10, 8)


@pytest.mark.parametrize("flags", [{"image_size": (6, 4)}, {"image_size": 12}, {"color": "gray"}, {}])
def test_image_files_and_arrays_convert_identically(write_image, rgb, tmp_path, flags):
    rgba = np.concatenate([rgb // 2 + 64, 255 - rgb[:, :1] // 4], axis=1)  # mid tones, so that nothing clips
    for index, image in enumerate(rgba):
        write_image(f"images/{index}.png", image)
    np.save(tmp_path / "a.npy", rgba)
    flags = {"color": "rgb"} | flags  # so that the array's random fourth channel is read as alpha
    from_files = load_dataset(tmp_path / "images", **flags).values.int()
    from_array = load_dataset(tmp_path / "a.npy", **flags).values.int()
    torch.testing.assert_close(from_files, from_array, rtol=0, atol=2)  # Pillow rounds after each of three passes


def test_resizing_crops_center_and_keeps_order(write_image, tmp_path):
    for index in range(5):  # large enough for threads and for a JPEG's reduced decoding
        banner = np.full((128, 384), 255, np.uint8)
        banner[:, 128:256] = 40 * index
        write_image(f"{index}.jpg", banner.T if index % 2 else banner, quality=100)
    assert_array_equal(load_dataset(tmp_path, image_size=4).values.flatten(), np.repeat(40 * np.arange(5), 16))


@pytest.mark.parametrize(
    ("sizes", "expected_size", "resized_count"),
    [
        ([(70, 90)] * 2, (70, 90), 0),
        ([(8, 10), (8, 10), (50, 9)], (8, 10), 1),
        ([(8, 10), (50, 9)], (32, 32), 2),
        ([(70, 90), (70, 90), (90, 70)], (32, 32), 3),
    ],
)
def test_image_size_is_inferred_from_files(write_image, tmp_path, sizes, expected_size, resized_count):
    for index, size in enumerate(sizes):
        write_image(f"{index}.png", np.zeros(size, np.uint8))
    dataset = load_dataset(tmp_path)
    assert dataset.values.shape[2:] == expected_size
    assert (f"cropped and resized {resized_count} " in dataset.description) == bool(resized_count)


def test_resizing_of_unsampled_file_is_reported(write_image, write_indexed_images, tmp_path, monkeypatch):
    monkeypatch.setattr(image_directory, "_SIZE_SAMPLE_COUNT", 1)
    write_indexed_images("a.png", "b.png")
    write_image("c.png", Image.new("L", (9, 9)))
    assert "cropped and resized 1 " in load_dataset(tmp_path).description


def test_subdirectories_become_classes_and_system_files_are_ignored(write_indexed_images, tmp_path):
    write_indexed_images(
        "set/cafe\u0301/deeper/a.png",
        "set/train/ü.PNG",
        "set/猫/a.png",
        "set/猫/.ipynb_checkpoints/a-checkpoint.png",
        "set/猫/@eaDir/a.png/thumb.png",
        "__MACOSX/set/猫/a.png",
    )
    for name in ("猫/._a.png", "猫/Thumbs.db", ".DS_Store", "notes.txt"):
        (tmp_path / "set" / name).write_text("not an image")
    dataset = load_dataset(tmp_path)
    assert get_first_pixels(dataset) == [0, 1, 2]
    assert dataset.labels.tolist() == [0, 1, 2]
    assert dataset.class_names == ("caf\u00e9", "train", "猫")
    assert "skipped for their suffix: 1, such as set/notes.txt" in dataset.description


def test_numbered_classes_sort_as_numbers(write_indexed_images, tmp_path):
    write_indexed_images("10/a.png", "2/a.png")
    assert load_dataset(tmp_path).class_names == ("2", "10")


def test_image_outside_class_directories_disables_labels(write_indexed_images, tmp_path):
    write_indexed_images("a/a.png", "b/a.png", "cover.png")
    dataset = load_dataset(tmp_path)
    assert dataset.labels is None
    assert "cover.png is in no class directory" in dataset.description


def test_split_directories_load_as_splits(write_indexed_images, tmp_path):
    write_indexed_images("Train/a/1.png", "Train/b/1.png", "Train/c/1.png", "test/c/1.png", "val/a/1.png")
    train = load_dataset(tmp_path)
    test = load_dataset(tmp_path, "test")
    assert get_first_pixels(train) == [0, 1, 2]
    assert train.labels.tolist() == [0, 1, 2]
    assert get_first_pixels(test) == [3]
    assert test.labels.tolist() == [2]
    assert test.class_names == ("a", "b", "c")
    assert "no test split" in get_load_error(tmp_path / "Train", "test")


def test_shape_of_test_split_matches_training_split(write_image, rgb, tmp_path):
    write_image("train/a.png", rgb[0])
    write_image("test/a.png", Image.new("L", (30, 30)))
    assert load_dataset(tmp_path, "test").values.shape == (1, 3, 8, 10)


def test_symlinks_are_followed_without_cycles(write_indexed_images, tmp_path):
    write_indexed_images("store/a.png", "other.png")
    root = tmp_path / "set"
    root.mkdir()
    for name, target in {"a": "../store", "b.png": "../other.png", "self": ".", "up": ".."}.items():
        (root / name).symlink_to(target)
    assert get_first_pixels(load_dataset(root)) == [0, 1]
    (root / "gone.png").symlink_to("nowhere")
    assert get_load_error(root) == f"{root}/gone.png: cannot be read: No such file or directory"


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda content: content[: len(content) // 2], "truncated"),
        (lambda content: b"", "corrupt, or not a PNG"),
        (lambda content: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n", "corrupt, or not a PNG"),
    ],
)
@pytest.mark.parametrize("side", [40, 100], ids=["serial", "threads"])
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_corrupt_image_raises_with_path(write_image, tmp_path, suffix, side, corrupt, cause):
    noise = np.random.default_rng(0).integers(0, 256, (side, side), np.uint8)
    write_image(f"a.{suffix}", noise)
    file = write_image(f"b.{suffix}", noise)
    file.write_bytes(corrupt(file.read_bytes()))
    assert get_load_error(tmp_path).startswith(str(file))
    assert cause in get_load_error(tmp_path)


def test_nan_pixels_raise_with_path(write_image, tmp_path):
    file = write_image("a.tif", np.full((5, 5), np.nan, np.float32))
    assert get_load_error(tmp_path).startswith(f"{file}: holds NaN")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_unprintable_file_name_is_escaped(tmp_path):
    (tmp_path / os.fsdecode(b"a\nb\xe9.png")).touch()
    assert r"a\nb\udce9.png" in get_load_error(tmp_path)


def test_memory_is_checked_before_decoding(write_indexed_images, tmp_path, monkeypatch):
    write_indexed_images("a.png", "b.png")
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 49)
    monkeypatch.setattr(image_directory, "decode_image", lambda *_: pytest.fail("decoded an image"))
    assert "GB of memory" in get_load_error(tmp_path)
    assert "--image-size" in get_load_error(tmp_path)
