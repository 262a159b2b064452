import struct

import numpy as np
import pytest
from data.helpers import get_load_error, load_dataset, write_idx
from numpy.testing import assert_array_equal
from PIL import Image


@pytest.mark.parametrize(
    "name",
    [
        "{}-{}-idx{}-ubyte",
        "{}-{}-idx{}-ubyte.gz",
        "{}-{}.idx{}-ubyte",
        "emnist-letters-{}-{}-idx{}-ubyte.gz",
        "{}_{}.idx",
        "MNIST/raw/{}-{}-idx{}-ubyte",
        "{0}-{1}-idx{2}-ubyte/{0}-{1}-idx{2}-ubyte",
    ],
)
def test_idx_directory_loads_both_splits_with_labels(write_mnist, gray, tmp_path, name):
    write_mnist(tmp_path, name)
    train = load_dataset(tmp_path)
    test = load_dataset(tmp_path, "test")
    assert_array_equal(train.values, gray[:, None], strict=True)
    assert_array_equal(train.labels, np.arange(6), strict=True)
    assert_array_equal(test.values, gray[4:, None])
    assert test.labels.tolist() == [4, 5]


def test_idx_directory_ignores_duplicates_and_preview_image(write_mnist, gray, tmp_path):
    for name in ("{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte", "{0}-{1}-idx{2}-ubyte/{0}-{1}-idx{2}-ubyte"):
        write_mnist(tmp_path, name)
    Image.new("L", (5, 5)).save(tmp_path / "preview.png")
    assert_array_equal(load_dataset(tmp_path).values, gray[:, None])


def test_idx_directory_with_two_datasets_requires_file_path(gray, tmp_path):
    for name, label in (("digits", 1), ("letters", 2)):
        write_idx(tmp_path / f"{name}-train-images-idx3-ubyte", gray)
        write_idx(tmp_path / f"{name}-train-labels-idx1-ubyte", np.full(6, label, np.uint8))
    assert "digits-train-images-idx3-ubyte, letters-train-images-idx3-ubyte" in get_load_error(tmp_path)
    assert load_dataset(tmp_path / "letters-train-images-idx3-ubyte").labels.tolist() == [2] * 6
    assert "holds labels" in get_load_error(tmp_path / "letters-train-labels-idx1-ubyte")
    assert "no test split" in get_load_error(tmp_path / "letters-train-images-idx3-ubyte", "test")


@pytest.mark.parametrize(("written", "renamed"), [("a", "a.gz"), ("a.gz", "a")])
def test_gzip_is_detected_by_content(gray, tmp_path, written, renamed):
    file = write_idx(tmp_path / written, gray).rename(tmp_path / renamed)
    assert_array_equal(load_dataset(file).values, gray[:, None])


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "float32", "float64"])
def test_idx_file_loads_each_dtype(tmp_path, dtype):
    vectors = np.array([[-3, 100], [7, 0]], dtype)
    assert load_dataset(write_idx(tmp_path / "points.idx", vectors)).values.tolist() == vectors.tolist()


@pytest.mark.parametrize(
    ("suffix", "corrupt", "cause"),
    [
        ("", lambda content: content[:-1], "truncated: it has 479 of the 480 bytes"),
        ("", lambda content: content[:10], "truncated"),
        (".gz", lambda content: content[:200], "truncated"),
        (".gz", lambda content: content[:200] + bytes([content[200] ^ 1]) + content[201:], "CRC check failed"),
        ("", lambda content: content + b"\0", "longer than"),
        (".gz", lambda content: b"<html>Not Found</html>", "not an IDX file"),
        ("", lambda content: content[:4] + struct.pack(">3I", *[2**20] * 3), "GB of memory"),
    ],
)
def test_corrupt_idx_file_raises_with_path_and_cause(gray, tmp_path, suffix, corrupt, cause):
    file = write_idx(tmp_path / f"train-images-idx3-ubyte{suffix}", gray)
    file.write_bytes(corrupt(file.read_bytes()))
    message = get_load_error(tmp_path)
    assert message.startswith(str(file))
    assert cause in message


def test_label_count_mismatch_raises(write_mnist, tmp_path):
    labels = write_idx(write_mnist(tmp_path) / "train-labels-idx1-ubyte.gz", np.zeros(5, np.uint8))
    assert get_load_error(tmp_path).startswith(f"{labels}: labels of shape (5,) do not match")
