"""Each column keeps its distribution on the way to Y and back, and its dependence on the others."""

import json
from itertools import chain

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bsdegen_fast.data import DataSettings
from bsdegen_fast.data.loading import load_array
from bsdegen_fast.tabular.metrics import compute_classifier_auc, compute_column_distance
from bsdegen_fast.tabular.transform import encode_training_rows, fit_transform, read_transform

ROWS = 5000
KS_BOUND = 1.95 / ROWS**0.5  # a Kolmogorov-Smirnov distance that chance passes once in 1,000
KINDS = {
    "heavy tails": lambda rng, n: rng.standard_cauchy(n),
    "many zeros": lambda rng, n: rng.lognormal(size=n).round(2) * (rng.random(n) < 0.3),
    "multiples": lambda rng, n: 25.0 * rng.integers(100, 250, n),
    "levels": lambda rng, n: rng.choice([0.0, 0.1, 7.0], n),
    "one sentinel": lambda rng, n: np.append(rng.normal(50, 10, n - 1), 999_999),
    "constant": lambda rng, n: np.full(n, -3.3),
    "tiny": lambda rng, n: 1e-20 * rng.random(n),
}


def fit_frame(columns):
    table = load_array(pd.DataFrame(columns), None, DataSettings())
    return table.values, fit_transform(table.values, table.schema)


def load_document(document):
    serialized = torch.frombuffer(bytearray(json.dumps(document).encode()), dtype=torch.uint8)
    return read_transform({"columns._extra_state": serialized}, "")


def dump_document(transform):
    return json.loads(transform.get_extra_state().numpy().tobytes())


def collect_numbers(document):
    if isinstance(document, dict):
        document = list(document.values())
    if isinstance(document, list):
        return list(chain.from_iterable(map(collect_numbers, document)))
    return [document] if isinstance(document, float | int) else []


@pytest.mark.parametrize("kind", KINDS)
def test_normal_noise_decodes_to_the_columns_distribution(kind):
    values = torch.tensor(KINDS[kind](np.random.default_rng(0), ROWS))[:, None]
    transform = fit_transform(values)
    samples = transform.decode(torch.randn(ROWS, 1))
    scores = transform.encode(values)
    assert compute_column_distance(samples[:, 0].numpy(), values[:, 0].numpy(), False) < KS_BOUND
    assert values.min() <= samples.min() and samples.max() <= values.max()
    if kind == "constant":
        assert not scores.any()
    else:
        assert compute_column_distance(scores[:, 0].numpy(), torch.randn(100 * ROWS).numpy(), False) < KS_BOUND
    if kind in ("multiples", "levels", "constant"):
        assert np.isin(samples, values).all()
    if kind == "many zeros":
        assert torch.equal(samples, samples.round(decimals=2))
    if kind == "one sentinel":
        assert samples.max() < 100


@given(
    row_count=st.integers(5, 300),
    kind=st.sampled_from(list(KINDS)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_round_trip_keeps_shared_values_and_moves_others_by_one_group_at_most(row_count, kind, dtype):
    values = torch.tensor(np.sort(KINDS[kind](np.random.default_rng(row_count), row_count)), dtype=dtype)[:, None]
    transform = fit_transform(values)
    restored = transform.decode(transform.encode(values)).to(dtype)
    is_shared = (values == values.T).sum(1) >= 5
    assert torch.equal(restored[is_shared], values[is_shared])
    ranks = torch.arange(row_count)
    assert (values[(ranks - 9).clamp(min=0)] <= restored).all()
    assert (restored <= values[(ranks + 9).clamp(max=row_count - 1)]).all()


def test_table_transform_inverts_and_survives_serialization():
    rng = np.random.default_rng(0)
    kind = rng.integers(3, size=900)
    size = kind + rng.integers(25, size=900) / 2
    weight = np.where(rng.random(900) < 0.2, np.nan, 3 * kind + rng.integers(20, size=900))
    values, transform = fit_frame({"kind": np.array(list("abc"))[kind], "size": size, "weight": weight})
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(transform.decode(transform.encode(values)), values, **exact)
    y = torch.randn(300, 4)
    samples = transform.decode(y)
    torch.testing.assert_close(load_document(dump_document(transform)).decode(y), samples, **exact)
    torch.testing.assert_close(torch.cat([transform.decode(chunk) for chunk in y.split(100)]), samples, **exact)


@pytest.mark.parametrize("is_table", [True, False])
def test_extreme_and_rare_values_have_ordinary_scores(is_table):
    rng = np.random.default_rng(0)
    values = torch.tensor(np.c_[rng.normal(size=(400, 4)), rng.integers(80, size=(400, 4))])
    transform = fit_frame(values.numpy())[1] if is_table else fit_transform(values)
    assert (transform.encode(values).abs() > 4).sum() <= 2  # 0.2 are expected


def test_no_sample_falls_between_a_code_and_the_real_values():
    rng = np.random.default_rng(0)
    age = np.append(rng.uniform(18, 80, 450), [-999] * 50)
    samples = fit_transform(torch.tensor(age)[:, None]).decode(torch.randn(ROWS, 1))
    assert ((samples == -999) | (samples >= 18)).all()
    assert (samples == -999).double().mean() == pytest.approx(0.1, abs=KS_BOUND)


def test_table_transform_learns_nonlinear_dependence():
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, 3000)
    ring = {"x": np.cos(angle) + rng.normal(0, 0.05, 3000), "y": np.sin(angle) + rng.normal(0, 0.05, 3000)}
    values, transform = fit_frame(ring | {"side": np.where(np.sin(2 * angle) > 0, "odd", "even")})
    samples = transform.decode(torch.randn(1000, 3))
    assert compute_classifier_auc(samples.numpy(), values.numpy(), [False, False, True]) < 0.5 + 4 / 6000**0.5


def test_products_and_empty_cells_hold_for_independent_y():
    rng = np.random.default_rng(0)
    width, height = rng.lognormal(size=(2, ROWS)).round(2) + 1
    first, second = np.where(rng.random(ROWS) < 0.1, np.nan, rng.normal(size=(2, ROWS)))
    values, transform = fit_frame({"width": width, "height": height, "area": width * height, "a": first, "b": second})
    samples = transform.decode(torch.randn(values.shape)).numpy()
    assert np.median(np.abs(samples[:, 2] / (samples[:, 0] * samples[:, 1]) - 1)) < 0.01
    assert (np.isnan(samples[:, 3]) == np.isnan(samples[:, 4])).all()
    assert np.isnan(samples[:, 3]).mean() == pytest.approx(np.isnan(first).mean(), abs=KS_BOUND)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e30])
def test_tree_does_not_depend_on_a_predictors_unit(unit):
    wavelength = np.random.default_rng(0).uniform(400, 700, 1000)
    transform = fit_transform(torch.tensor(np.c_[wavelength * unit, np.digitize(wavelength, [500, 600])]))
    samples = transform.decode(torch.randn(1000, 2)).numpy()
    assert (np.digitize(samples[:, 0] / unit, [500, 600]) == samples[:, 1]).mean() > 0.98


@pytest.mark.parametrize("is_table", [True, False])
@pytest.mark.parametrize("row_count", [10, 800])
def test_stored_transform_and_samples_hold_no_rare_value(row_count, is_table):
    rng = np.random.default_rng(row_count)
    salary = rng.lognormal(11, 0.4, row_count)
    columns = {
        "salary": salary,
        "bonus": salary * rng.normal(0.1, 0.005, row_count),
        "grade": np.where(salary > np.median(salary), 1.5, 2.5),
        "award": np.where(np.arange(row_count) < 4, 73_519.0, 0),
    }
    values = torch.tensor(np.stack(list(columns.values()), axis=1))
    transform = fit_frame(columns)[1] if is_table else fit_transform(values)
    levels, counts = np.unique(values, return_counts=True)
    rare_values = levels[counts < 5]
    disclosed = np.append(collect_numbers(dump_document(transform)), transform.decode(torch.randn(2000, 4)))
    assert not np.isin(rare_values, disclosed).any()


def test_leaves_and_residuals_summarise_at_least_five_rows():
    rng = np.random.default_rng(0)
    salary = rng.lognormal(11, 0.4, 800)
    bonus = salary * rng.normal(0.1, 0.005, 800)
    values, transform = fit_frame({"salary": salary, "bonus": bonus, "team": rng.choice(list("abcd"), 800)})
    conditionals = {model.index: model.conditionals[0] for model in transform.state.models}
    residuals = conditionals[1].predictor.compute_residuals(bonus, values.T.numpy())
    assert not np.isin(residuals, conditionals[1].quantiles.values).any()
    for conditional in conditionals.values():
        histograms = conditional.histograms
        leaf_rows = np.bincount(histograms.cells // histograms.bin_count, histograms.counts)
        assert leaf_rows[leaf_rows > 0].min() >= 5
        assert np.diff(histograms.edges).min() * 800 >= 5 - 1e-9


def test_fewer_than_five_rows_are_refused():
    with pytest.raises(ValueError, match="has 4 rows and needs at least 5"):
        fit_transform(torch.randn(4, 2))


def test_cyclic_tree_is_refused():
    document = dump_document(fit_transform(torch.randint(2, (100, 1)).float()))
    tree = {"features": [0, 0], "thresholds": [0, 0], "children": [[1, 1], [0, 0]], "terms": []}
    document["models"][0]["conditionals"][0]["histograms"]["tree"] = tree
    with pytest.raises(ValueError, match=r"damaged.*later nodes"):
        load_document(document)


def test_few_rows_are_blurred_past_their_neighbours_and_keep_their_classes():
    labels = torch.arange(300) % 2
    values = torch.randn(300, 4) + 3 * labels[:, None]
    transform = fit_transform(values)
    plain = transform.encode(values.repeat(100, 1)).float()  # extreme values are spread at random
    blurred, repeated_labels = encode_training_rows(transform, values, labels)
    gaps = torch.cdist(plain[:300], plain[:300]).fill_diagonal_(torch.inf).amin(1)
    assert (blurred[:300] - plain[:300]).norm(dim=1).median() > gaps.median() / 2
    for label in (0, 1):
        actual = blurred[repeated_labels == label]
        expected = plain[labels.repeat(100) == label].T.cov(correction=0)
        torch.testing.assert_close(actual.T.cov(), expected, rtol=0, atol=4 / len(actual) ** 0.5)
