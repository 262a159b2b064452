"""The examples give the results that they claim."""

import math
import runpy
from pathlib import Path

import pytest
import torch

from bsdegen_fast import fused_mmd, mmd_test
from bsdegen_fast.data import DataSettings, load_data

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def load_example(file_name):
    return runpy.run_path(str(EXAMPLES_DIRECTORY / file_name))


@pytest.fixture(scope="module")
def sample_images():
    return load_data(DataSettings("sample")).values / 255


def test_bsde_solution_converges_to_exact_value():
    example = load_example("solve_bsde.py")
    solve_y0 = example["solve_y0"]
    coarse_error = abs(solve_y0(4, iterations=500) - example["EXACT_Y0"])
    fine_error = abs(solve_y0(32, iterations=500) - example["EXACT_Y0"])
    assert fine_error < coarse_error / 8**0.5  # the scheme's order is at least 1/2
    assert abs(solve_y0(4, iterations=300, kappa=0) - 1) < 0.03


def compute_binomial_put_price(example, date_count, steps_per_date=100):
    """Prices the example's put on a Cox-Ross-Rubinstein tree, with exercise at `date_count` dates."""
    step_count = date_count * steps_per_date
    log_up = example["VOLATILITY"] / step_count**0.5
    growth = math.exp(example["RATE"] / step_count)
    up_probability = (growth - math.exp(-log_up)) / (2 * math.sinh(log_up))
    values = torch.zeros(step_count + 1, dtype=torch.float64)
    for step in range(step_count, 0, -1):
        if step % steps_per_date == 0:
            prices = example["SPOT"] * (log_up * torch.arange(-step, step + 1, 2)).exp()
            values = torch.maximum(values, example["STRIKE"] - prices)
        values = torch.lerp(values[:-1], values[1:], up_probability) / growth
    return values.item()


def test_american_put_matches_binomial_tree():
    example = load_example("american_put_and_coupled_system.py")
    price = example["price_american_put"](date_count=5, iterations=100, path_count=20_000)
    assert price == pytest.approx(compute_binomial_put_price(example, date_count=5), rel=0.01)
    assert compute_binomial_put_price(example, 50, steps_per_date=20) == pytest.approx(example["PUT_PRICE"], abs=0.002)


def test_coupled_system_matches_closed_form():
    example = load_example("american_put_and_coupled_system.py")
    y0 = example["solve_coupled_system"](time_steps=8, iterations=80)
    assert y0 == pytest.approx(example["COUPLED_Y0"], rel=0.02)


def test_autoencoder_penalty_matches_latents_to_prior(sample_images):
    train_autoencoder = load_example("wasserstein_autoencoder.py")["train_autoencoder"]
    images = sample_images[..., ::2, ::2].flatten(1)
    penalized_encoder, _ = train_autoencoder(images, penalty_weight=10.0, steps=200)
    unpenalized_encoder, _ = train_autoencoder(images, penalty_weight=0.0, steps=200)
    penalized_latents = penalized_encoder(images).detach()
    unpenalized_latents = unpenalized_encoder(images).detach()
    prior = torch.randn_like(unpenalized_latents)
    assert fused_mmd(penalized_latents, prior, "energy") < fused_mmd(unpenalized_latents, prior, "energy") / 10


def test_drift_example_flags_only_changed_batches(sample_images):
    example = load_example("detect_drift.py")
    reference, batches = example["build_batches"](sample_images[:600])
    p_values = {name: mmd_test(reference, batch, permutations=199).p_value for name, batch in batches.items()}
    drifted_names = [name for name, p_value in p_values.items() if p_value < 0.01]
    assert drifted_names == ["15% darker", "shifted by a pixel", "some inverted"]
    drifted_rows = example["find_drifted_rows"](reference, batches["some inverted"])
    assert all(row % example["INVERSION_STRIDE"] == 0 for row in drifted_rows)


def compute_red_excess(images):
    return (images[:, 0] - images[:, 2]).mean((1, 2))


def test_color_example_learns_color_of_each_class(tmp_path):
    example = load_example("colour_folder.py")
    example["write_dataset"](tmp_path / "data", 200)
    samples = example["train_and_sample"](tmp_path / "data", tmp_path / "run", image_size=12, steps=150)
    assert samples["discs"].shape == (32, 3, 12, 12)
    assert (compute_red_excess(samples["discs"]) > 0).float().mean() > 0.9
    assert (compute_red_excess(samples["squares"]) < 0).float().mean() > 0.9
