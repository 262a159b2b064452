import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ChainDataset, DataLoader, TensorDataset

from bsdegen_fast.data import DataError, DataSettings, torch_rows
from bsdegen_fast.data.loading import load_array, load_torch_dataset

SUBSET_ROWS = 8


class FunctionDataset(torch.utils.data.Dataset):
    def __init__(self, get_item, length=40):
        self.get_item = get_item
        self.length = length
        self.read_count = 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read_count += 1
        return self.get_item(index)


@pytest.fixture(autouse=True)
def _small_subset(monkeypatch):
    monkeypatch.setattr(torch_rows, "_MAX_SUBSET_ROWS", SUBSET_ROWS)


def load(data, labels=None, needs_labels=False, **settings):
    return load_torch_dataset(data, labels, DataSettings(**settings), needs_labels)


def read_all_rows(dataset, seed=0):
    return dataset.row_source.read_rows(torch.arange(dataset.row_count), seed)


def find_index_outside_subset():
    subset_indices = load(TensorDataset(torch.zeros(40, 2))).row_source.subset_indices
    return next(index for index in range(1, 40) if index not in subset_indices)


@pytest.mark.parametrize(
    ("shape", "dtype", "value_range", "settings"),
    [
        ((3, 6, 7), torch.uint8, (0, 255), {}),
        ((6, 7, 3), torch.float32, (-1, 1), {"image_size": 5, "color": "gray"}),
        ((6, 7), torch.float64, (0, 1), {}),
        ((), torch.float32, (-9, 9), {}),
        ((5,), torch.int64, (-9, 9), {}),
        ((5, 2), torch.bfloat16, (-9, 9), {"layout": "series"}),
        ((5, 6, 7), torch.float16, (-9, 9), {"layout": "fields"}),
    ],
)
def test_rows_equal_those_of_the_array(shape, dtype, value_range, settings):
    values = torch.empty(40, *shape).uniform_(*value_range, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = load_array(values, None, DataSettings(**settings))
    dataset = load(TensorDataset(values), **settings)
    source = dataset.row_source

    assert dataset.description == expected.description
    assert dataset.is_field == expected.is_field
    assert source.row_shape == expected.values.shape[1:]
    torch.testing.assert_close(dataset.values, expected.values[source.subset_indices], rtol=0, atol=0)
    indices = torch.tensor([39, 0, 7, 7])
    torch.testing.assert_close(source.read_rows(indices, 0), expected.values[indices], rtol=0, atol=0)


def test_loading_reads_only_the_subset():
    data = FunctionDataset(lambda index: (np.full(3, index), index % 2), length=100_000)
    dataset = load(data)
    assert data.read_count == SUBSET_ROWS + 1
    assert dataset.row_count == 100_000
    assert dataset.values.max() > 10_000  # the subset is not the first rows


def test_value_range_is_fixed_for_every_batch():
    images = torch.linspace(-1, 1, 25).view(1, 1, 5, 5).repeat(40, 1, 1, 1)
    index = find_index_outside_subset()
    images[index] = 0.5  # alone, it would imply the range [0, 1]
    rows = load(TensorDataset(images)).row_source.read_rows(torch.tensor([index]), 0)
    assert (rows == 0.75).all()


def test_pil_images_of_mixed_modes_and_sizes_load():
    def draw_image(index):
        if index % 2:
            return Image.new("RGB", (8 + index, 9), (index, 1, 0))
        return Image.new("L", (9, 8 + index), 1)

    rows = read_all_rows(load(FunctionDataset(draw_image), image_size=(4, 3)))
    assert rows.shape == (40, 3, 4, 3)
    assert rows[:4, :, 0, 0].tolist() == [[1, 1, 1], [1, 1, 0], [1, 1, 1], [3, 1, 0]]


def test_labels_cover_all_rows():
    rare_index = find_index_outside_subset()
    data = FunctionDataset(lambda index: (torch.ones(2), "rare" if index == rare_index else "common"))
    dataset = load(data, needs_labels=True)
    assert dataset.class_names == ("common", "rare")
    assert dataset.row_source.labels.nonzero().item() == rare_index
    assert dataset.labels.tolist() == [0] * SUBSET_ROWS
    assert load(data, labels=3 * dataset.row_source.labels).class_names == ("0", "1", "2", "3")
    with pytest.raises(DataError, match="40 items"):
        load(data, labels=np.arange(39))
    with pytest.raises(DataError, match=r"data\[0\] has no label"):
        load(TensorDataset(torch.ones(9, 2)), needs_labels=True)


def test_random_transforms_depend_only_on_the_seed():
    def draw_item(_):
        return np.array([random.random(), np.random.rand(), torch.rand(()).item()])

    def seed_generators():
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)

    seed_generators()
    expected_next_item = draw_item(0)
    seed_generators()
    dataset = load(FunctionDataset(draw_item))
    rows = read_all_rows(dataset, 2**63 + 1)
    assert (draw_item(0) == expected_next_item).all()
    assert torch.equal(read_all_rows(dataset, 2**63 + 1), rows)
    assert (read_all_rows(dataset, 5) != rows).all()
    assert load(FunctionDataset(draw_item)).fingerprint() == dataset.fingerprint()


def test_fingerprint_covers_length_values_and_labels():
    ones = torch.ones(40, 2)
    labels = torch.zeros(40, dtype=torch.long)
    other_labels = labels.index_fill(0, torch.tensor(find_index_outside_subset()), 1)
    cases = [(ones, None), (ones[:39], None), (2 * ones, None), (ones, labels), (ones, other_labels)]
    fingerprints = {load(TensorDataset(values), case_labels).fingerprint() for values, case_labels in cases}
    assert len(fingerprints) == len(cases)


@pytest.mark.parametrize(
    ("invalid_item", "message"),
    [
        (torch.zeros(1, 5, 6), r"has the shape \(1, 5, 6\)"),
        (torch.full((1, 5, 5), torch.nan), "holds NaN"),
        (torch.full((1, 5, 5), 200.0), "runs from 200"),
        (torch.ones(1, 5, 5, dtype=torch.uint8), "has the dtype uint8"),
        ({"image": None}, "must be a tensor.*not dict"),
    ],
)
def test_invalid_item_outside_the_subset_is_named(invalid_item, message):
    invalid_index = find_index_outside_subset()
    dataset = load(FunctionDataset(lambda index: invalid_item if index == invalid_index else torch.ones(1, 5, 5)))
    with pytest.raises(DataError, match=rf"data\[{invalid_index}\] {message}"):
        read_all_rows(dataset)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ChainDataset([]), "IterableDataset"),
        (DataLoader(TensorDataset(torch.ones(4, 2))), r"pass its \.dataset"),
        (TensorDataset(torch.ones(0, 2)), "empty"),
        (FunctionDataset(lambda index: torch.ones(index + 1)), "has the shape"),
        (FunctionDataset(lambda index: 1 / 0), r"data\[0\]: cannot be read: division by zero"),
    ],
)
def test_invalid_dataset_raises_at_loading(data, message):
    with pytest.raises(DataError, match=message):
        load(data)
