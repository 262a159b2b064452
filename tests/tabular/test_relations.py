"""Orders, sums and hierarchies that hold in every training row hold in the samples."""

import numpy as np
import pandas as pd
import pytest
import torch

from bsdegen_fast.data import DataSettings
from bsdegen_fast.data.loading import load_array
from bsdegen_fast.tabular.decoding import to_frame
from bsdegen_fast.tabular.relation_search import find_relations
from bsdegen_fast.tabular.relations import Hierarchy, find_invalid_rows
from bsdegen_fast.tabular.transform import fit_transform

ROW_COUNT = 1500
MAX_VIOLATION_RATE = 0.01


def build_order_table(empty_rate=0.0):
    rng = np.random.default_rng(0)
    country = rng.choice(["US", "DE", "JP", "BR"], ROW_COUNT, p=[0.5, 0.3, 0.17, 0.03])
    frame = pd.DataFrame({"country": country, "city": rng.choice(list("ABCDE"), ROW_COUNT) + " " + country})
    frame["start"] = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(0, 1000, ROW_COUNT), unit="D")
    frame["end"] = frame.start + pd.to_timedelta(rng.integers(1, 10, ROW_COUNT), unit="D")
    frame["items"] = rng.integers(1, 6, ROW_COUNT)
    frame["returned"] = rng.binomial(frame["items"], 0.4)
    frame["subtotal"] = rng.lognormal(4.5, 0.8, ROW_COUNT).round(2)
    frame["shipping"] = rng.choice([0, 4.99, 9.99, 24.99], ROW_COUNT)
    frame["total"] = (frame.subtotal + frame.shipping).round(2)
    frame["paid"] = (frame.total * rng.random(ROW_COUNT).clip(max=0.7) / 0.7).round(2)
    is_empty = rng.random(frame.shape) < empty_rate
    is_empty[:, 0] = False
    return frame.mask(is_empty)


@pytest.mark.parametrize(("empty_rate", "label_column"), [(0, None), (0.001, "country"), (0.2, "country")])
def test_relations_hold_for_independent_y(empty_rate, label_column):
    frame = build_order_table(empty_rate)
    table = load_array(frame, None, DataSettings(label_column=label_column))
    transform = fit_transform(table.values, table.schema, label_column)
    samples = transform.decode(torch.randn(table.values.shape), table.labels)
    rows = to_frame(samples.numpy(), table.schema)
    violations = {
        "strict order": rows.end <= rows.start,
        "discrete order": rows.returned > rows["items"],
        "wide order": rows.paid > rows.total,
        "order beside a sum": rows.total < rows.subtotal,
        "sum": (rows.total - rows.subtotal - rows.shipping).abs() > 1e-6,
        "hierarchy": rows.city.notna() & (rows.city.str[-2:] != rows.country),
    }
    assert {name: mask.mean() for name, mask in violations.items() if mask.mean() >= MAX_VIOLATION_RATE} == {}
    assert (rows.end - rows.start).dt.days.quantile(0.99) < 11
    assert rows.isna().mean().to_numpy() == pytest.approx(
        frame.isna().mean().to_numpy(), abs=4 * (0.16 / ROW_COUNT) ** 0.5
    )


def test_search_finds_only_relations_that_hold_in_every_row():
    frame = build_order_table(0.1)[["country", "city", "start", "end", "subtotal", "shipping", "total"]]

    def find_rules():
        table = load_array(frame, None, DataSettings())
        return {rule.format_rule(frame.columns) for rule in find_relations(table.values.numpy(), table.schema)}

    expected = {"start < end", "total = subtotal + shipping", "subtotal <= total", "city determines country"}
    assert expected <= find_rules()
    row = frame.dropna().index[-1]
    frame.loc[row, "end"] = frame.start[row] - pd.Timedelta(days=1)
    frame.loc[row, "total"] = 0.01
    assert expected & find_rules() == {"city determines country"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_vectors_stay_sorted_and_sum_to_one(dtype):
    values = torch.tensor(np.sort(np.random.default_rng(0).dirichlet(np.ones(5), ROW_COUNT)), dtype=dtype)
    samples = fit_transform(values).decode(torch.randn(values.shape))
    is_valid = (samples.diff() > 0).all(1) & ((samples.sum(1) - 1).abs() < 1e-5)
    assert is_valid.float().mean() > 1 - MAX_VIOLATION_RATE


def test_long_increasing_series_stays_increasing():
    values = torch.tensor(np.random.default_rng(0).exponential(size=(400, 40)).cumsum(1))
    samples = fit_transform(values).decode(torch.randn(values.shape))
    assert (samples.diff() > 0).all(1).float().mean() > 1 - MAX_VIOLATION_RATE


def test_float32_levels_do_not_break_a_hierarchy():
    child = torch.arange(600) % 6
    transform = fit_transform(torch.stack([child, child // 2 / 10 + 0.1], dim=1))
    samples = transform.decode(torch.randn(600, 2))
    assert [type(relation) for relation in transform.state.relations] == [Hierarchy]
    assert not find_invalid_rows(transform.state.relations, samples.T.numpy()).any()


def test_total_with_two_decompositions_holds_in_both():
    rng = np.random.default_rng(0)
    adults, children = rng.integers(1, 5, (2, ROW_COUNT))
    women = rng.binomial(adults + children, 0.5)
    values = torch.tensor(np.c_[adults + children, adults, children, women, adults + children - women]).double()
    samples = fit_transform(values).decode(torch.randn(values.shape))
    is_valid = (samples[:, 0] == samples[:, 1:3].sum(1)) & (samples[:, 0] == samples[:, 3:].sum(1))
    assert is_valid.float().mean() > 1 - MAX_VIOLATION_RATE
