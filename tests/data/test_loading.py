import json
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
import tyro
from data.helpers import get_load_error, load_dataset

from bsdegen_fast.data import Dataset, DataSettings, memory


def test_settings_round_trip_through_json():
    settings = tyro.cli(DataSettings, args=["--data", "a.npy", "--image-size", "8", "10", "--value-range", "-1", "1"])
    assert settings == DataSettings("a.npy", image_size=(8, 10), value_range=(-1, 1))
    assert DataSettings(**json.loads(json.dumps(asdict(settings)))) == settings


@pytest.mark.parametrize(
    ("flag", "value"),
    [("image_size", 0), ("image_size", (5, -1)), ("value_range", (1, 1)), ("color", "grey"), ("layout", "NHWC")],
)
def test_invalid_setting_raises_with_flag_name(flag, value):
    assert f"--{flag.replace('_', '-')}" in get_load_error("sample", **{flag: value})


def test_source_is_independent_of_working_directory(gray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", gray)
    first = load_dataset("a.npy")
    monkeypatch.chdir("..")
    assert first.description == f"{tmp_path / 'a.npy'}: 6 gray images of 8x10"
    assert load_dataset(first.source).fingerprint() == first.fingerprint()


def test_dataset_name_that_shadows_directory_adds_note(write_mnist, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mnist(tmp_path / "sample")
    assert "--data ./sample" in load_dataset("sample").description
    assert len(load_dataset("./sample").values) == 6


def test_unsupported_source_raises(tmp_path):
    assert "no such file, directory or data set; --data takes fashion-mnist" in get_load_error("cifar10")
    assert "no such file" in get_load_error("")
    assert get_load_error(tmp_path).startswith(f"{tmp_path}: the directory is empty")
    file = tmp_path / "a.csv"
    file.touch()
    assert get_load_error(file) == f"{file}: the file is empty"
    other = tmp_path / "b.doc"
    other.write_text("1,2\n")
    assert "not a table, NumPy or IDX file" in get_load_error(other)
    assert "only files such as a.csv" in get_load_error(tmp_path)


def test_fingerprint_depends_on_values_shape_and_labels(gray):
    values = torch.from_numpy(gray)[:, None]
    changed = values.clone()
    changed[3, 0, 4, 5] += 1
    dataset = Dataset("a", "", values, torch.arange(6))
    others = [replace(dataset, values=other) for other in (changed, values.flip(0), values.reshape(6, 1, 10, 8))]
    others += [replace(dataset, labels=other) for other in (None, torch.arange(6).flip(0))]
    assert len({variant.fingerprint() for variant in (dataset, *others)}) == 6
    assert replace(dataset, source="moved").fingerprint() == dataset.fingerprint()


@pytest.mark.parametrize(
    ("membership", "limit_path"),
    [
        ("0::/", "memory.max"),
        ("0::/slurm/job/step/task", "slurm/job/memory.max"),
        ("5:cpu:/other\n4:memory:/slurm/job/step", "memory/slurm/job/memory.limit_in_bytes"),
        ("4:memory:/docker/unmounted", "memory/memory.limit_in_bytes"),
    ],
)
def test_ranks_share_the_cgroup_memory_limit(tmp_path, monkeypatch, membership, limit_path):
    limit = tmp_path / limit_path
    limit.parent.mkdir(parents=True, exist_ok=True)
    limit.write_text(f"{2 * 10**9}\n")
    (tmp_path / "cgroup").write_text(membership)
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "100")
    assert memory.get_available_bytes() < 2 * 10**7
    limit.write_text("max\n")
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    assert memory.get_available_bytes() > 2 * 10**7


def test_data_on_disk_needs_no_torchvision(write_mnist, tmp_path):
    write_mnist(tmp_path / "MNIST" / "raw")
    script = (
        "import sys; sys.modules['torchvision'] = None; from bsdegen_fast.data import *;"
        "print(len(load_data(DataSettings('mnist', download_dir=sys.argv[1])).values))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "6\n"
