"""The recipes of examples/mmd_recipes.py equal their dense forms in float64."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from mmd.helpers import assert_all_close, assert_close

from bsdegen_fast.testing import dense_mmd
from bsdegen_fast.testing.mmd import compute_value_and_gradients


@pytest.fixture(scope="module")
def recipes():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/mmd_recipes.py"))


def assert_matches_dense_form(recipe, dense_form, **tensors):
    float64_tensors = {name: tensor.double() for name, tensor in tensors.items()}
    assert_all_close(
        compute_value_and_gradients(recipe, **tensors), compute_value_and_gradients(dense_form, **float64_tensors)
    )


def test_lmmd_matches_dense_form_with_absent_classes(recipes):
    labels = torch.randint(9, (12,))
    probabilities = torch.randn(10, 9).softmax(1)
    recipe = partial(recipes["lmmd"], labels=labels, target_probabilities=probabilities)
    dense_form = partial(dense_mmd.compute_lmmd, labels=labels, target_probabilities=probabilities.double())
    assert_matches_dense_form(recipe, dense_form, source=torch.randn(12, 30), target=torch.randn(10, 30) + 1)


@pytest.mark.parametrize(("name", "scales"), [("jmmd", [1]), ("multi_kernel_jmmd", dense_mmd.FIVE_SCALES)])
def test_jmmd_matches_dense_form(recipes, name, scales):
    def apply_to_layers(jmmd, x, y):
        return jmmd((x, x[:, :4].softmax(1)), (y, y[:, :4].softmax(1)))

    recipe = partial(apply_to_layers, recipes[name])
    dense_form = partial(apply_to_layers, partial(dense_mmd.compute_jmmd, first_scales=scales))
    assert_matches_dense_form(recipe, dense_form, x=torch.randn(12, 30), y=2 * torch.randn(10, 30))


def test_kid_mean_and_std_match_dense_form(recipes):
    real = torch.rand(40, 30)
    fake = 2 * torch.rand(50, 30)
    torch.manual_seed(1)
    mean, std = recipes["kid"](real, fake, subsets=5, subset_size=20)
    torch.manual_seed(1)
    expected_mean, expected_std = dense_mmd.compute_kid(real.double(), fake.double(), subsets=5, subset_size=20)
    assert_close(mean, expected_mean)
    assert_close(std, expected_std)


def test_metric_pairs_rows_of_different_batches(recipes):
    metric = recipes["MMDMetric"]()
    batches = [(torch.randn(row_count, 5), torch.randn(4, 5) + 1) for row_count in (3, 8, 1)]
    for batch in batches:
        metric.update(*batch)
    expected = dense_mmd.compute_mmd_metric([(x.double(), y.double()) for x, y in batches])
    assert_close(metric.compute(), expected)
