"""The train command from start to end, and what it prints."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from training.helpers import build_flags, make_images, read_metrics

from bsdegen_fast import BSDEGen, fused_mmd, load, sample
from bsdegen_fast.data import DataSettings, load_data
from bsdegen_fast.model.autoencoder import normalize_rms
from bsdegen_fast.train import main

pytestmark = pytest.mark.usefixtures("no_plots")


def compute_latent_mmd(model, real_latents):
    _, y = model(model.draw_x0(2000))
    return fused_mmd(normalize_rms(y), real_latents, "energy")


def test_default_preset_learns_bundled_sample(tmp_path, capsys):
    main(["--data", "sample", "--image-size", 12, "--steps", 240, "--batch-size", 128, "--out", tmp_path])
    output = capsys.readouterr()
    for word in ("2,000", "device", "backend", "precision"):
        assert word in output.out
    assert "240/240" in output.err
    metrics = read_metrics(tmp_path)
    assert metrics[-1]["reconstruction"] < metrics[0]["reconstruction"] / 2

    model = load(tmp_path)
    untrained_model = BSDEGen(model.config)
    images = load_data(DataSettings("sample", image_size=12)).values
    real_latents = model.to_standard(images).detach()
    assert compute_latent_mmd(model, real_latents) < compute_latent_mmd(untrained_model, real_latents) / 10


@pytest.mark.parametrize(("shape", "dtype"), [((3, 5, 7), np.uint8), ((1,), np.float32), ((4,), np.float32)])
def test_color_images_and_vectors_train_and_sample(tmp_path, shape, dtype):
    np.save(tmp_path / "data.npy", np.random.default_rng(0).random((30, *shape)))
    main(build_flags(tmp_path / "data.npy", tmp_path / "run", "--steps", 2))
    sample.main([str(tmp_path / "run"), "--out", str(tmp_path / "samples.npy"), "--count", "3", "--device", "cpu"])
    samples = np.load(tmp_path / "samples.npy")
    assert samples.shape == (3, *shape)
    assert samples.dtype == dtype
    assert Image.open(tmp_path / "run/samples.png").mode in ("RGB", "RGBA")


def test_stepwise_route_reports_full_precision(tmp_path, data_file, capsys):
    flags = ("--steps", 1, "--time-steps", 32, "--drift-samples", 2, "--generator-b", json.dumps([-1] * 16))
    main(build_flags(data_file, tmp_path / "run", *flags))
    sample.main([str(tmp_path / "run"), "--out", str(tmp_path / "samples.npy")])
    stdout = capsys.readouterr().out
    assert stdout.count("precision full") == 2
    assert "drift samples" not in stdout


def test_unused_flags_are_reported_in_order(tmp_path, data_file, capsys):
    flags = "--steps 1 --beta 2 --no-clip-pixels --global-mmd --patch-weight=0.5 --kept-codes 40"
    main(build_flags(data_file, tmp_path, *flags.split()))
    lines = capsys.readouterr().out.splitlines()
    reported_flags = [line.split()[1] for line in lines if "has no effect" in line]
    assert reported_flags == ["--beta", "--clip-pixels", "--global-mmd", "--patch-weight"]


def test_kernel_with_vanishing_gradient_is_refused(tmp_path, data_file, capsys, refusal):
    main(build_flags(data_file, tmp_path / "laplace", "--steps", 1, "--kernel", "laplace"))
    assert "laplace kernel at 0.51" in capsys.readouterr().out
    arguments = build_flags(data_file, tmp_path / "rbf", "--steps", 1, "--kernel", "rbf")
    assert "--relative-bandwidths 2" in refusal(main, arguments)
    main([*arguments, "--relative-bandwidths", 2])
    assert len(read_metrics(tmp_path / "rbf")) == 1


def test_run_inside_data_directory_ignores_its_own_images(tmp_path, capsys):
    for index, image in enumerate(make_images(10)):
        Image.fromarray(image[0].numpy()).save(tmp_path / f"{index}.png")
    for steps in (1, 2):
        main(build_flags(tmp_path, tmp_path / "runs/quick", "--steps", steps))
    assert capsys.readouterr().out.count(": 10 gray images") == 2


def test_sigint_during_imports_prints_no_traceback():
    def restore_sigint():  # a shell may have started the tests with SIGINT ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [sys.executable, "-X", "importtime", "-m", "bsdegen_fast.train", "--help"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint) as process:
        next(line for line in process.stderr if " torch." in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == -signal.SIGINT
