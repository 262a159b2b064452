import os
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from data.helpers import get_load_error, load_dataset
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from bsdegen_fast.data import image_arrays, memory

FLOAT32_TOLERANCE = 2**-22  # a few roundings of values up to 1
ROW_INDICES = np.arange(50)

ENCODINGS = {
    "uint8": lambda x: x,
    "int64": lambda x: x.astype(np.int64),
    "big-endian int32": lambda x: x.astype(">i4"),
    "uint16": lambda x: x.astype(np.uint16) * 257,
    "big-endian uint16": lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
    "0 to 255": lambda x: x.astype(np.float16),
    "0 to 1": lambda x: x / 255,
    "big-endian 0 to 1": lambda x: (x / 255).astype(">f4"),
    "long double": lambda x: x / np.longdouble(255),
    "-1 to 1": lambda x: (x / 127.5 - 1).astype(np.float32),
}


def get_unit_range_values(dataset):
    values = dataset.values.numpy()
    assert values.dtype in (np.uint8, np.float32)
    assert values.flags.c_contiguous
    assert values.flags.writeable
    return values / 255 if values.dtype == np.uint8 else values


@pytest.fixture
def save_npy(tmp_path):
    def write_file(array):
        np.save(tmp_path / "a.npy", array)
        return tmp_path / "a.npy"

    return write_file


@pytest.fixture
def save_npz(tmp_path):
    def write_file(*unnamed, **named):
        np.savez(tmp_path / "a.npz", *unnamed, **named)
        return tmp_path / "a.npz"

    return write_file


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(
    shape=st.tuples(st.integers(1, 5), st.sampled_from([1, 3]), st.integers(5, 9), st.integers(5, 9)),
    channels_last=st.booleans(),
    order=st.sampled_from("CF"),
    zipped=st.booleans(),
)
def test_image_array_loads_from_any_dtype_and_layout(encoding, shape, channels_last, order, zipped):
    images = np.random.default_rng(shape).integers(0, 256, shape, np.uint8)
    images.flat[:2] = [0, 255]
    arranged = np.moveaxis(images, 1, -1) if channels_last else images
    stored = np.array(ENCODINGS[encoding](arranged), order=order)
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "a.npz" if zipped else "a.npy")
        write_array = np.savez_compressed if zipped else np.save
        write_array(file, stored)
        actual = get_unit_range_values(load_dataset(file))
    assert_allclose(actual, images / 255, rtol=0, atol=FLOAT32_TOLERANCE)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_binary_images_map_one_to_white(save_npy, gray, dtype):
    assert_array_equal(get_unit_range_values(load_dataset(save_npy((gray > 127).astype(dtype)))), gray[:, None] > 127)


@pytest.mark.parametrize(("black", "white"), [(0, 16), (-0.5, 0.5), (-0.05, 1), (-2.1, 2.6), (0, 4095)])
def test_ambiguous_value_range_requires_flag(save_npy, gray, black, white):
    file = save_npy(gray / 255 * (white - black) + black)
    assert f"from {black:g} to {white:g}" in get_load_error(file)
    assert "--value-range" in get_load_error(file)
    assert_allclose(
        get_unit_range_values(load_dataset(file, value_range=(black, white))),
        gray[:, None] / 255,
        rtol=0,
        atol=FLOAT32_TOLERANCE,
    )


def test_value_range_clips_values(save_npy, gray):
    assert_array_equal(load_dataset(save_npy(gray), value_range=(0, 51)).values[:, 0], gray.clip(max=51) * 5)


def test_ambiguous_layout_requires_flag(save_npy, rgb):
    stored = rgb[..., :3]  # (6, 3, 8, 3)
    file = save_npy(stored)
    assert "--layout channels-first or --layout channels-last" in get_load_error(file)
    assert_array_equal(load_dataset(file, layout="channels-first").values, stored)
    assert_array_equal(load_dataset(file, layout="channels-last").values, np.moveaxis(stored, -1, 1))


def test_vectors_keep_their_units(save_npy):
    points = np.asfortranarray(np.arange(-12, 12).reshape(4, 2, 3) * 100.0, ">f8")
    assert_array_equal(load_dataset(save_npy(points[:, 0])).values, points[:, 0].astype(np.float32), strict=True)
    assert_array_equal(load_dataset(save_npy(points[:, 0, 0])).values, points[:, 0, :1])
    assert_array_equal(load_dataset(save_npy(points), layout="vectors").values, points.reshape(4, 6))


def test_image_size_unflattens_rows(save_npy, gray, rgb):
    assert_array_equal(load_dataset(save_npy(gray.reshape(6, -1)), image_size=(8, 10)).values, gray[:, None])
    file = save_npy(np.moveaxis(rgb, 1, -1).reshape(6, -1))
    assert_array_equal(load_dataset(file, image_size=(8, 10), layout="channels-last").values, rgb)
    assert "--layout" in get_load_error(file, image_size=(8, 10))
    assert "not flattened 7x7 images" in get_load_error(file, image_size=7)


def test_chunked_conversion_covers_every_image(save_npy, gray, monkeypatch):
    monkeypatch.setattr(image_arrays, "_CHUNK_VALUES", 4 * 3 * gray[0].size)
    assert_array_equal(load_dataset(save_npy(gray), color="rgb").values, np.stack([gray] * 3, axis=1))


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (np.stack([np.zeros((5, 5)), np.full((5, 5), np.nan)]), "item 1 holds NaN"),
        (np.array([[np.nan, 1], [2, np.inf]]), "item 1 holds an infinity"),
        (np.stack([np.zeros((5, 5)), np.zeros((5, 5)), np.full((5, 5), -np.inf)]), "item 2 holds an infinity"),
        (np.array([[1e300]]), "too large for float32"),
        (np.zeros((0, 5, 5)), "holds no data"),
        (np.float64(1), "holds no data"),
        (np.zeros((2, 2), complex), "not real numbers"),
        (np.array(["a"]), "not real numbers"),
        (np.zeros((9, 9, 3)), "may be one image"),
        (np.zeros((2, 5, 6, 7)), "not images of 1, 3 or 4 channels"),
        (np.zeros((2, 3, 6, 7, 8)), "not images of 1, 3 or 4 channels"),
    ],
)
def test_invalid_array_raises_with_path_and_cause(save_npy, stored, cause):
    file = save_npy(stored)
    assert get_load_error(file).startswith(str(file))
    assert cause in get_load_error(file)


def test_truncated_file_raises_with_path(save_npy, save_npz, gray):
    for file in (save_npy(gray), save_npz(gray)):
        file.write_bytes(file.read_bytes()[:-30])
        assert get_load_error(file).startswith(f"{file}: the file is truncated")


def test_object_arrays_are_not_unpickled(save_npy, save_npz, gray, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    objects = np.array([CreatesDirectory()] * 6)
    assert "pickled" in get_load_error(save_npy(objects))
    assert "pickled" in get_load_error(save_npz(objects))
    assert "no labels" in load_dataset(save_npz(x=gray, y=objects)).description
    assert not (tmp_path / "ran").exists()


def test_memory_is_checked_before_reading(save_npy, save_npz, gray, monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: gray.size - 1)
    monkeypatch.setattr(np.lib.format, "read_array", lambda *_, **__: pytest.fail("read the array"))
    assert "GB of memory" in get_load_error(save_npz(gray))
    assert "GB of memory" in get_load_error(save_npy(gray), layout="vectors")
    assert "--image-size" in get_load_error(save_npy(gray))
    assert load_dataset(save_npy(gray), image_size=5).values.shape == (6, 1, 5, 5)


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels val_images val_labels",
        "trainX trainY testX testY",
        "Xtrain Ytrain Xtest Ytest",
    ],
)
def test_npz_loads_both_splits_with_labels(save_npz, gray, keys):
    file = save_npz(**dict(zip(keys.split(), [gray, np.arange(6)[:, None], gray[4:], [4, 5]], strict=True)))
    for split, start in (("train", 0), ("test", 4)):
        assert_array_equal(load_dataset(file, split).values, gray[start:, None])
        assert_array_equal(load_dataset(file, split).labels, np.arange(start, 6), strict=True)


def test_npz_key_selects_array(save_npz, gray, rgb):
    file = save_npz(photos=rgb, masks=gray)
    assert "--npz-key with one of photos (6, 3, 8, 10), masks (6, 8, 10)" in get_load_error(file)
    assert "no array 'x'" in get_load_error(file, npz_key="x")
    assert_array_equal(load_dataset(file, npz_key="photos").values, rgb)
    assert "no test split" in get_load_error(file, "test", npz_key="photos")


@pytest.mark.parametrize(
    ("stored", "labels", "names"),
    [
        (np.array([2.0, 1, 2]), [2, 1, 2], None),
        (np.eye(3, dtype=np.float32)[[2, 0, 1]], [2, 0, 1], None),
        (np.array([True, False, True]), [1, 0, 1], None),
        (np.array([1, -1, 1]), [1, 0, 1], ("-1", "1")),
        (np.array([10**9, 5, 5]), [1, 0, 0], ("5", "1000000000")),
        (np.array(["dog", "cat", "dog"]), [1, 0, 1], ("cat", "dog")),
        (np.array(["é".encode(), b"a", b"a"]), [1, 0, 0], ("a", "é")),
        (np.array([0.5, 1, 2]), None, None),
        (np.array([np.inf, 1, 2]), None, None),
        (np.array([[1, 1], [0, 1], [1, 0]]), None, None),
    ],
)
def test_labels_load_from_integers_strings_and_one_hot_rows(save_npz, gray, stored, labels, names):
    dataset = load_dataset(save_npz(images=gray[:3], labels=stored))
    actual_labels = None if dataset.labels is None else dataset.labels.tolist()
    assert actual_labels == labels
    assert dataset.class_names == names


def test_unnamed_arrays_are_data_then_labels(save_npz, gray):
    assert load_dataset(save_npz(gray, np.arange(6))).labels.tolist() == list(range(6))


def test_labels_of_test_split_match_training_split(save_npz, gray):
    file = save_npz(x_train=gray[:2], y_train=["ant", "bee"], x_test=gray[:1], y_test=["bee"])
    test = load_dataset(file, "test")
    assert test.labels.tolist() == [1]
    assert test.class_names == ("ant", "bee")


def test_fourth_channel_is_alpha_only_if_it_looks_like_alpha(save_npy, rgb, gray):
    four_channels = np.concatenate([rgb, gray[:, None]], axis=1)
    assert "--layout vectors to keep all four" in get_load_error(save_npy(four_channels))
    assert "--layout vectors to keep all four" in get_load_error(save_npy(four_channels / 50 - 2), value_range=(-5, 5))
    assert load_dataset(save_npy(four_channels), color="rgb").values.shape == rgb.shape
    four_channels[:, 3] = 255
    four_channels[0, 3] = 0
    images = load_dataset(save_npy(four_channels), background="black")
    assert_array_equal(images.values, [0 * rgb[0], *rgb[1:]])
    assert "read as alpha, over black" in images.description


@pytest.mark.parametrize("column", [1_700_000_000 + ROW_INDICES, 48.85 + 1e-7 * ROW_INDICES])
def test_column_below_float32_resolution_raises(save_npy, column):
    file = save_npy(np.stack([ROW_INDICES.astype(column.dtype), column], axis=1))
    assert re.search(r"a\.npy: column 1 .* subtract its mean", get_load_error(file))


@pytest.mark.parametrize("column", [10**7 + ROW_INDICES, 0.1 + 1e-17 * ROW_INDICES, 1.7e9 + 1e4 * ROW_INDICES])
def test_exact_constant_and_wide_columns_load(save_npy, column):
    file = save_npy(np.stack([ROW_INDICES.astype(column.dtype), column], axis=1))
    assert_array_equal(load_dataset(file).values[:, 1], column.astype(np.float32))


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4, 8])
def test_fields_keep_their_shape_and_units(save_npy, channel_count):
    fields = np.random.default_rng(0).normal(5, 30, (6, channel_count, 7, 9)).astype(np.float32)
    file = save_npy(fields)
    assert "fields" in get_load_error(file)
    dataset = load_dataset(file, layout="fields")
    assert dataset.is_field
    assert not dataset.is_image
    assert_array_equal(dataset.values, fields)
    assert_array_equal(load_dataset(save_npy(fields[:, 0]), layout="fields").values, fields[:, :1])


def test_field_layout_refuses_other_data_and_image_settings(save_npy):
    assert "(count, C, H, W)" in get_load_error(save_npy(np.ones((6, 7))), layout="fields")
    assert "needs an array" in get_load_error("sample", layout="fields")
    assert "drop --image-size" in get_load_error(save_npy(np.ones((6, 7, 7))), layout="fields", image_size=4)
