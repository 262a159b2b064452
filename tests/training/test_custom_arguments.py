"""`train` and `TrainingStep` with a custom loss, kernel or autoencoder, a torch Dataset, or fields."""

import copy
import math

import numpy as np
import pytest
import torch
from training import rank_jobs
from training.custom_runs import (
    CASE_NAMES,
    LATENT_SHAPE,
    TWO_RANK_CASE_NAMES,
    ConvolutionalAutoencoder,
    FlippedImages,
    build_case,
    compute_mean_error,
    evaluate_cauchy_kernel,
    make_context,
    make_fields,
    train_case,
    train_resumed_and_uninterrupted,
)
from training.helpers import (
    QUIET,
    TINY,
    TINY_LATENT,
    assert_identical,
    assert_same_run,
    make_images,
    make_tiny_settings,
    read_checkpoint,
    read_directory,
    read_metrics,
    train_on_images,
    wait_for_exit_codes,
)

from bsdegen_fast import load, sample
from bsdegen_fast.training import PRESETS, RunError, TrainingStep, read_settings, train

pytestmark = pytest.mark.usefixtures("no_previews")


@pytest.mark.parametrize("name", CASE_NAMES)
def test_custom_run_resumes_exactly_and_loads(tmp_path, name):
    model = train_resumed_and_uninterrupted(name, tmp_path)
    assert_same_run(tmp_path / name / "resumed", tmp_path / name / "uninterrupted")

    _, arguments = build_case(name)
    modules = {"autoencoder": arguments["autoencoder"]} if "autoencoder" in arguments else {}
    context = arguments["context"][:3] if "context" in arguments else None
    model.precision = "full"
    model.save(tmp_path / "saved.safetensors")
    expected = model.sample(3, seed=0, context=context)
    for path in (tmp_path / name / "resumed", tmp_path / "saved.safetensors"):
        assert_identical(load(path, **modules).sample(3, seed=0, context=context), expected)


def test_custom_runs_resume_exactly_on_two_ranks(tmp_path):
    exit_codes = wait_for_exit_codes(2, tmp_path, rank_jobs.train_custom_cases, tmp_path)
    assert exit_codes == [0, 0], (tmp_path / "0.log").read_text()
    assert_identical(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"))
    for name in TWO_RANK_CASE_NAMES:
        assert_same_run(tmp_path / name / "resumed", tmp_path / name / "uninterrupted")


def test_training_step_gives_losses_of_train(tmp_path):
    train_case("combined", tmp_path)
    changes, arguments = build_case("combined")
    step = TrainingStep(make_tiny_settings(**changes), arguments.pop("data"), "cpu", **arguments)
    for entry in read_metrics(tmp_path):
        step()
        assert step.terms.keys() == {"mmd", "context", "mean_error"}
        assert all(term.item() == entry[name] for name, term in step.terms.items())


@pytest.mark.parametrize("name", ["loss", "kernel", "autoencoder", "context"])
def test_resume_without_argument_raises_and_changes_nothing(tmp_path, name):
    train_case("combined", tmp_path, steps=1)
    contents = read_directory(tmp_path)
    _, arguments = build_case("combined")
    del arguments[name]
    with pytest.raises(RunError, match=rf"resume it with train\(\.\.\., {name}=\.\.\.\)"):
        train(TINY, tmp_path, QUIET, **arguments)
    assert read_directory(tmp_path) == contents


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"autoencoder": ConvolutionalAutoencoder(seed=1)}, "autoencoder"),
        ({"context": make_context(seed=1)}, "context"),
    ],
)
def test_resume_with_other_argument_raises(tmp_path, changes, message):
    train_case("combined", tmp_path, steps=1)
    _, arguments = build_case("combined")
    with pytest.raises(RunError, match=f"other settings .*{message}"):
        train(TINY, tmp_path, QUIET, **(arguments | changes))


@pytest.mark.parametrize("name", ["dataset", "latent_context", "autoencoder"])
def test_custom_run_can_be_fine_tuned(tmp_path, name):
    source = train_case(name, tmp_path / "source")
    _, arguments = build_case(name)
    settings = read_settings(tmp_path / "source").changed(init_from=str(tmp_path / "source"), learning_rate=1e-9)
    tuned = train(settings, tmp_path / "tuned", QUIET, **arguments)
    torch.testing.assert_close(tuned.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("changes", "modules"),
    [
        ({}, {}),
        (TINY_LATENT, {}),
        (TINY_LATENT | {"decoder": "denoising"}, {}),
        ({}, {"autoencoder": ConvolutionalAutoencoder()}),
    ],
)
def test_loss_gets_images_whose_gradient_reaches_both_networks(changes, modules):
    calls = []

    def record_arguments(samples, batch):
        calls.append((samples, batch))
        return {"brightness": samples.mean()}

    images = make_images()
    step = TrainingStep(make_tiny_settings(**changes), images, "cpu", loss=record_arguments, **modules)
    step.loss(images[:16])["brightness"].backward()
    samples, batch = calls[-1]
    assert_identical(batch, images[:16] / 255)
    assert samples.shape == batch.shape
    assert 0 <= samples.min() <= samples.max() <= 1
    for network in (step.model.y0_net, step.model.z_net):
        assert all(parameter.grad.any() for parameter in network.parameters())


def test_loss_moves_vectors_in_their_own_units():
    def compute_shift_error(samples, batch):
        return {"shift": (samples.mean() - batch.mean() - 20).square()}

    values = 100 + 10 * torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    step = TrainingStep(make_tiny_settings(batch_size=64, dropout=0.0), values, "cpu", loss=compute_shift_error)
    for _ in range(80):
        step()
    assert step.sampler.sample(1000, seed=0).mean() == pytest.approx(120, abs=3)


@pytest.mark.parametrize("changes", [{}, TINY_LATENT | {"local_mmd": False}])
def test_callable_kernel_equals_named_kernel(changes):
    settings = make_tiny_settings(kernel="multiscale", bandwidths=(math.sqrt(10),), precision="full", **changes)
    steps = [
        TrainingStep(settings, make_images(), "cpu"),
        TrainingStep(settings.changed(bandwidths=(1.0,)), make_images(), "cpu", kernel=evaluate_cauchy_kernel),
        TrainingStep(settings.changed(kernel=evaluate_cauchy_kernel), make_images(), "cpu"),
    ]
    for step in steps:
        step()
        step()
        torch.testing.assert_close(step.terms["mmd"], steps[0].terms["mmd"])


def test_autoencoder_is_frozen_and_stays_out_of_files(tmp_path):
    autoencoder = ConvolutionalAutoencoder()
    original = copy.deepcopy(autoencoder).eval()
    model = train_on_images(tmp_path, autoencoder=autoencoder, loss=compute_mean_error).train()
    assert model.config.latent_shape == LATENT_SHAPE
    assert_identical(autoencoder.state_dict(), original.state_dict())
    assert all(parameter.grad is None for parameter in autoencoder.parameters())
    assert not any("decoder" in key for key in read_checkpoint(tmp_path))

    images = make_images()
    y = model.to_standard(images)
    torch.testing.assert_close(model.to_data(y), original.decode(original.encode(images / 255)))
    torch.testing.assert_close(y.square().mean(), torch.tensor(1.0))


def test_load_needs_same_autoencoder(tmp_path):
    train_case("autoencoder", tmp_path)
    other = ConvolutionalAutoencoder(seed=1)
    with pytest.raises(ValueError, match=r"load\(path, autoencoder=\.\.\.\)"):
        load(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="other weights"):
        load(tmp_path, autoencoder=other)
    assert load(tmp_path, autoencoder=other, changes={"autoencoder_checksum": None}).sample(2).shape == (2, 1, 6, 6)


def test_unet_generates_latents_of_autoencoder():
    settings = PRESETS["unet"].changed(batch_size=8)
    step = TrainingStep(settings, make_images(), "cpu", autoencoder=ConvolutionalAutoencoder())
    assert step().isfinite()
    assert step.sampler.sample(2).shape == (2, 1, 6, 6)


def test_step_reads_only_its_batch_of_large_dataset(monkeypatch):
    monkeypatch.setattr("bsdegen_fast.data.torch_rows._MAX_SUBSET_ROWS", 64)
    read_indices = []

    class IndexedRows(torch.utils.data.Dataset):
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            read_indices.append(index)
            return torch.tensor([index, -index], dtype=torch.float32)

    step = TrainingStep(TINY, IndexedRows(), "cpu", context=torch.arange(100_000))
    assert len(read_indices) < 100
    read_indices.clear()
    step()
    assert len(read_indices) == TINY.batch_size
    assert set(read_indices).isdisjoint(step.batches.raw_values[:, 0].tolist())
    batch = step.batches.get_batch(step.batches.draw_indices(0))
    assert_identical(batch.context[..., 0], batch.values[..., 0])


def test_fields_keep_units_of_each_channel(tmp_path):
    fields = make_fields()
    model = train(PRESETS["quick"].changed(layout="fields", steps=2, batch_size=8), tmp_path, QUIET, data=fields)
    assert model.autoencoder is None
    torch.testing.assert_close(model.to_data(model.to_standard(fields)), fields)

    sample.main([str(tmp_path), "--out", str(tmp_path / "samples.npy"), "--device", "cpu"])
    samples = np.load(tmp_path / "samples.npy")
    assert samples.dtype == np.float32
    assert samples.mean((0, 2, 3)) == pytest.approx([1000, -5], rel=0.05)


def replace_method(name, function):
    autoencoder = ConvolutionalAutoencoder()
    setattr(autoencoder, name, function)
    return autoencoder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": "mse"}, "loss must be a function"),
        ({"loss": lambda samples, _: samples.mean()}, "must return a dict .*, not Tensor"),
        ({"loss": lambda *_: {"extra": 1.0}}, "'extra' must be a float tensor .*, not float"),
        ({"loss": lambda samples, _: {"extra": samples}}, r"not float32 of shape \(16, 1, 6, 6\)"),
        ({"loss": lambda samples, _: {"mmd": samples.mean()}}, "'mmd', which the run already logs"),
        ({"loss": lambda samples, _: {"step": samples.mean()}}, "'step', which the run already logs"),
        ({"loss": lambda samples, _: {"extra": samples.mean() * math.nan}}, "not finite .* 'extra' is nan"),
        ({"loss": lambda samples, _: {"extra": (0 * samples).sum().sqrt()}}, "gradient of the loss is not finite"),
        ({"kernel": "rbf"}, "kernel must be a function"),
        ({"kernel": lambda squared: squared * math.inf}, "not finite .* 'mmd'"),
        ({"autoencoder": None}, "with encode and decode, not NoneType"),
        ({"autoencoder": torch.nn.Identity()}, "with encode and decode, not Identity"),
        ({"autoencoder": replace_method("decode", torch.sigmoid)}, r"shape \(1, 6, 6\), not \(2, 3, 3\)"),
        ({"autoencoder": replace_method("encode", lambda images: (images,))}, "encode must return .*, not tuple"),
        ({"autoencoder": replace_method("encode", torch.sigmoid)}, "decode fails on a tensor of shape"),
        ({"context": make_context()[:39]}, "each of the data's 40 rows, not 39"),
        ({"context": make_context().index_fill(0, torch.tensor(7), math.nan)}, r"context\[7\] holds NaN"),
        ({"context": np.array(["text"] * 40)}, "array of real numbers"),
        ({"context": make_context()[:39], "data": FlippedImages()}, "each of the data's 40 rows, not 39"),
        ({"loss": compute_mean_error, "data": torch.tensor([[0.0, 1.0], [math.nan, 2.0]]).repeat(9, 1)}, "no NaN"),
    ],
)
def test_invalid_argument_raises_before_any_file_is_written(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        train(TINY, tmp_path / "run", QUIET, **({"data": make_images()} | arguments))
    assert not (tmp_path / "run").exists()


def test_loss_with_changing_names_raises():
    names = iter("ab")
    step = TrainingStep(TINY, make_images(), "cpu", loss=lambda samples, _: {next(names): samples.mean()})
    with pytest.raises(ValueError, match="same names in every step"):
        step()
