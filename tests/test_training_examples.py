"""The examples of training loops and of paths give the results that they claim."""

import runpy
from pathlib import Path

import pytest
import torch
from training.helpers import make_tiny_settings, wait_for_exit_codes
from training.rank_jobs import run_example

from bsdegen_fast import BSDEGen, fused_mmd, load
from bsdegen_fast.data import DataSettings, load_data

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
IMAGE_SIZE = 8


def load_example(file_name):
    return runpy.run_path(str(EXAMPLES_DIRECTORY / file_name))


def load_sample_images():
    return load_data(DataSettings("sample", image_size=IMAGE_SIZE)).values / 255


def compute_distance_to_data(model):
    return fused_mmd(model.sample(1000, seed=0), load_sample_images(), "energy")


def assert_closer_than_untrained(model):
    assert compute_distance_to_data(model) < compute_distance_to_data(BSDEGen(model.config)) / 5


def test_ddp_example_learns_on_two_ranks(tmp_path):
    script = EXAMPLES_DIRECTORY / "train_ddp.py"
    model_file = tmp_path / "model.safetensors"
    epochs = 6
    assert wait_for_exit_codes(2, tmp_path, run_example, script, model_file, epochs, IMAGE_SIZE) == [0, 0]
    assert_closer_than_untrained(load(model_file))


def test_latent_example_learns():
    train_model = load_example("train_latent.py")["train_model"]
    model, loss_terms = train_model(load_sample_images(), epochs=2, path_count=128)
    assert loss_terms.keys() == {"reconstruction", "texture", "mmd", "scale"}
    assert_closer_than_untrained(model)


def test_sketch_example_outlines_garments_and_lays_out_rows():
    example = load_example("sketch_to_clothes.py")
    images = torch.zeros(2, 1, 12, 12, dtype=torch.uint8)
    images[..., 2:10, 2:10] = 255
    expected_sketch = torch.zeros(6, 6)
    expected_sketch[1:5, 1:5] = 1
    expected_sketch[2:4, 2:4] = 0
    assert torch.equal(example["draw_sketches"](images)[0, 0], expected_sketch)
    model = BSDEGen(make_tiny_settings(shape=(1, 12, 12), context_size=36).model)
    assert example["render_rows"](model, images).shape == (2, 12, 1, 12, 12)


def test_path_frames_end_at_samples():
    model = BSDEGen(make_tiny_settings(code_size=4).model).eval()
    frames = load_example("draw_paths.py")["render_frames"](model, 3)
    assert frames.shape == (3, 5, 1, 6, 6)
    torch.testing.assert_close(frames[:, -1], model.sample(3, seed=0))


@pytest.mark.parametrize("code_size", [0, 4])
def test_interpolation_starts_and_ends_at_samples(code_size):
    model = BSDEGen(make_tiny_settings(code_size=code_size).model).eval()
    frames = load_example("interpolate.py")["interpolate_samples"](model, seed=1)
    torch.testing.assert_close(frames[[0, -1]], model.sample(2, seed=1))
