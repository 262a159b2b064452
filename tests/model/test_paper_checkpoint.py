"""Loading the .pt checkpoints of the paper's author."""

import math

import pytest
import torch
from torch import nn

from bsdegen_fast import BSDEGen, ModelConfig, load
from bsdegen_fast.backends.first_use import compute_relative_error

PAPER_TIME_STEPS = 200


@pytest.fixture
def checkpoint_file(tmp_path):
    return tmp_path / "model.pt"


def build_paper_mlp(widths):
    return nn.Sequential(
        nn.Linear(widths[0], widths[1]),
        nn.GELU(),
        nn.Linear(widths[1], widths[2]),
        nn.Dropout(0.2),
        nn.GELU(),
        nn.Linear(widths[2], widths[3]),
        nn.Dropout(0.2),
        nn.GELU(),
        nn.Linear(widths[3], widths[4]),
    )


def build_paper_networks(d_x, d_w, d_y):
    y0_nn = build_paper_mlp([d_x, 9, 5, 7, d_y])
    z_nn = build_paper_mlp([d_x + 1, 6, 4, 10, d_y * d_w])
    return nn.ModuleDict({"y0_nn": y0_nn, "z_nn": z_nn})


def run_paper_scheme(networks, x, dw):
    h = 1 / PAPER_TIME_STEPS
    y = networks.y0_nn(x)
    for step in range(PAPER_TIME_STEPS):
        time_column = torch.full_like(x[:, :1], step * h)
        z = networks.z_nn(torch.cat([x, time_column], dim=1)).view(*y.shape, -1)
        f = z.abs().sum(2) - y
        y = y - f * h + (z @ dw[:, step, :, None])[..., 0]
        x = x - x * h + math.sqrt(2) * dw[:, step]
    return y


@pytest.mark.parametrize(
    ("d_y", "shape", "prefix"),
    [(16, (1, 4, 4), ""), (12, (3, 2, 2), "module."), (7, (7,), "_orig_mod.module.")],
)
def test_loaded_checkpoint_matches_paper_scheme(checkpoint_file, d_y, shape, prefix):
    networks = build_paper_networks(4, 4, d_y).eval()
    torch.save(networks.state_dict(prefix=prefix), checkpoint_file)
    model = load(checkpoint_file)
    x0 = torch.randn(3, 4)
    dw = torch.randn(3, PAPER_TIME_STEPS, 4) / math.sqrt(PAPER_TIME_STEPS)
    _, actual = model(x0, dw)
    expected = run_paper_scheme(networks.double(), x0.double(), dw.double())
    assert compute_relative_error(actual, expected) < 1e-5
    assert model.sample(2).shape == (2, *shape)


def test_changes_set_fields_that_checkpoint_lacks(checkpoint_file):
    torch.save(build_paper_networks(3, 5, 4).state_dict(), checkpoint_file)
    model = load(checkpoint_file, "half", "torch", changes={"time_steps": 7})
    assert (model.config.d_x, model.config.d_w) == (3, 5)
    assert (model.precision, model.backend) == ("half", "torch")
    _, y = model(torch.zeros(1, 3), torch.zeros(1, 7, 5))
    assert y.shape == (1, 4)


@pytest.mark.parametrize("shape", [(16,), (1, 3, 5)])
def test_changes_override_inferred_shape(checkpoint_file, shape):
    torch.save(build_paper_networks(3, 3, math.prod(shape)).state_dict(), checkpoint_file)
    assert load(checkpoint_file, changes={"shape": shape}).sample(2).shape == (2, *shape)


def test_load_runs_no_pickled_code(checkpoint_file, tmp_path):
    marker_file = tmp_path / "marker"

    class FileCreator:
        def __reduce__(self):
            return open, (str(marker_file), "w")

    torch.save({"y0_nn.0.weight": FileCreator()}, checkpoint_file)
    with pytest.raises(ValueError, match="more than a state dict"):
        load(checkpoint_file)
    assert not marker_file.exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([1, 2], "no state dict"),
        (nn.Linear(2, 2).state_dict(), "lacks the y0_nn or z_nn"),
        (BSDEGen(ModelConfig(shape=(2,), time_steps=8, z_widths=(3, 3, 3))).state_dict(), "bare state dict"),
        (
            build_paper_networks(3, 3, 4).state_dict() | {"z_nn.8.bias": torch.zeros(5)},
            "size mismatch for z_net.8.bias",
        ),
    ],
)
def test_other_contents_raise(checkpoint_file, contents, message):
    torch.save(contents, checkpoint_file)
    with pytest.raises(ValueError, match=message):
        load(checkpoint_file)


def test_truncated_file_raises(checkpoint_file):
    torch.save(build_paper_networks(3, 3, 4).state_dict(), checkpoint_file)
    checkpoint_file.write_bytes(checkpoint_file.read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"model\.pt is damaged"):
        load(checkpoint_file)


def test_missing_file_raises(checkpoint_file):
    with pytest.raises(FileNotFoundError, match=r"model\.pt"):
        load(checkpoint_file)
