"""Seeds, dropout, eval mode and memory in sampling."""

import math
import sys
import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter
from training.helpers import TINY_MODEL

from bsdegen_fast import BSDEGen, load, sample
from bsdegen_fast.model import autoencoder, sampling

VECTORS = replace(TINY_MODEL, shape=(4,))
LATENT = replace(TINY_MODEL, code_size=3)
CONDITIONAL = {"conditional": True, "class_names": ("a", "b")}


def count_distinct_rows(tensors):
    return len(torch.cat(tensors).unique(dim=0))


def test_seeded_sample_is_reproducible_and_has_no_side_effects():
    model = BSDEGen(TINY_MODEL)
    model.y0_net.eval()
    rng_state = torch.get_rng_state()
    samples = model.sample(9, seed=1)

    assert samples.shape == (9, *TINY_MODEL.shape)
    assert not samples.requires_grad
    assert 0 <= samples.min() < samples.max() <= 1
    assert model.training
    assert not model.y0_net.training
    assert torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.equal(samples, model.eval().sample(9, seed=1))
    assert not torch.equal(samples, model.sample(9, seed=2))


@given(count=st.integers(0, 5000))
def test_sample_does_not_depend_on_count(count):
    model = BSDEGen(VECTORS)
    samples = model.sample(5000, seed=0)
    assert count_distinct_rows([samples]) == 5000
    torch.testing.assert_close(model.sample(count, seed=0), samples[:count])


def test_unseeded_sample_uses_global_generator():
    model = BSDEGen(VECTORS)
    torch.manual_seed(3)
    expected = model.sample(5)
    assert not torch.equal(model.sample(5), expected)
    torch.manual_seed(3)
    assert torch.equal(model.sample(5, seed=None), expected)


def test_seeds_with_equal_low_bits_give_different_samples():
    model = BSDEGen(LATENT).eval()
    seeds = [1, 2**32 + 1, 2**63 + 1, 2**32 - 1, -1]
    y = torch.randn(1, 3)
    assert count_distinct_rows([model.sample(1, seed) for seed in seeds]) == len(seeds)
    assert count_distinct_rows([model.to_data(y, seed=seed) for seed in seeds]) == len(seeds)


@pytest.mark.parametrize("config", [TINY_MODEL, replace(LATENT, **CONDITIONAL)], ids=["pixels", "conditional latent"])
def test_sample_equals_end_of_path_of_its_noise(config):
    model = BSDEGen(config).eval()
    noise = model.draw_noise(70, seed=4)
    samples = model.sample(70, seed=4)
    assert torch.equal(model.sample(noise=noise), samples)

    paths = model.paths(noise.x0, noise.dw, noise.labels, noise.dropout)
    assert paths.x.shape == (70, config.n_steps + 1, config.d_x)
    assert paths.z.shape == (70, config.n_steps, config.d_y, config.d_w)
    torch.testing.assert_close(model.to_data(paths.y[:, -1], noise.decoder), samples)
    (gradient,) = torch.autograd.grad(paths.y[:, 2].sum(), model.z_net[0].weight)
    assert gradient.any()


def test_sample_rejects_both_count_and_noise():
    model = BSDEGen(VECTORS)
    with pytest.raises(ValueError, match="either n"):
        model.sample(3, noise=model.draw_noise(3))


def assert_same_moments(actual, expected):
    std = expected.std(0)
    mean_error = (actual.mean(0) - expected.mean(0)).abs()
    assert (mean_error < 5 * std * math.sqrt(2 / len(expected))).all()
    torch.testing.assert_close(actual.std(0), std, rtol=0.1, atol=0)


@pytest.mark.parametrize("changes", [{}, CONDITIONAL], ids=["unconditional", "conditional"])
def test_sampling_dropout_has_distribution_of_training_dropout(changes):
    """With the other noise fixed, masks that repeated over time steps would raise the variance."""
    count = 8000
    model = BSDEGen(replace(VECTORS, dropout=0.5, z_widths=(8, 8, 8), **changes)).requires_grad_(False)
    for parameter in model.parameters():
        parameter.mul_(2)
    noise = model.draw_noise(count, seed=0)
    x0 = noise.x0[:1].expand(count, -1)
    dw = torch.zeros_like(noise.dw)
    labels = torch.ones(count, dtype=torch.long) if changes else None

    expected = model.train().paths(x0, dw, labels)
    actual = model.eval().paths(x0, dw, labels, noise.dropout)
    assert_same_moments(actual.y[:, 0], expected.y[:, 0])
    assert_same_moments(actual.y[:, -1], expected.y[:, -1])
    assert_same_moments(actual.z.mean(1).flatten(1), expected.z.mean(1).flatten(1))


def test_sample_without_dropout_equals_eval_forward_on_seeded_noise():
    model = BSDEGen(VECTORS).eval()
    model.sampling_dropout = False
    rng = torch.Generator().manual_seed(7)
    blocks = []
    for _ in range(2):
        x0 = model.draw_x0(64, rng)
        dw = torch.randn(64, 4, 3, generator=rng) / 2
        _, y = model(x0, dw)
        blocks.append(y)
    torch.testing.assert_close(model.sample(128, seed=7), torch.cat(blocks))


def test_overlapping_threads_sample_in_eval_mode():
    model = BSDEGen(TINY_MODEL)
    expected = model.sample(8, seed=0)
    worker = threading.Thread(target=model.sample, args=(8,))
    worker_entered = threading.Event()
    main_entered = threading.Event()

    def let_worker_finish_first(*_):
        if threading.current_thread() is worker:
            worker_entered.set()
            main_entered.wait()
        else:
            main_entered.set()
            worker.join()

    model.register_forward_pre_hook(let_worker_finish_first)
    worker.start()
    worker_entered.wait()
    assert torch.equal(model.sample(8, seed=0), expected)
    assert all(module.training for module in model.modules())


def test_small_chunks_give_same_samples(monkeypatch):
    model = BSDEGen(replace(LATENT, **CONDITIONAL))
    expected = model.sample(70, seed=0)
    monkeypatch.setattr(sampling, "_MAX_CHUNK_BYTES", model.config.estimate_path_bytes(5, training=False))
    chunks = list(model.sample_chunks(70, seed=0))
    assert max(len(chunk) for chunk in chunks) == 5
    torch.testing.assert_close(torch.cat(chunks), expected)


def test_large_noise_is_drawn_only_for_requested_samples(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_NOISE_BLOCK_BYTES", 100)
    model = BSDEGen(VECTORS)
    expected = model.sample(5, seed=0)
    row_counts = set()
    original_randn = torch.randn

    def record_randn(shape, **options):
        row_counts.add(shape[0])
        return original_randn(shape, **options)

    monkeypatch.setattr(torch, "randn", record_randn)
    torch.testing.assert_close(model.sample(1, seed=0), expected[:1])
    assert row_counts == {1}


@pytest.mark.parametrize("changes", [{}, CONDITIONAL], ids=["unconditional", "conditional"])
def test_forward_with_drawn_noise_compiles_once_for_any_batch(changes):
    torch.compiler.reset()
    counter = CompileCounter()
    compiled_model = torch.compile(BSDEGen(replace(VECTORS, **changes)), backend=counter, dynamic=True)
    frame_counts = set()
    for batch in (7, 9, 20):
        _, y = compiled_model(torch.randn(batch, 3))
        assert y.shape == (batch, 4)
        frame_counts.add(counter.frame_count)
    assert len(frame_counts) == 1


def test_image_model_loads_and_samples_without_table_libraries(tmp_path, monkeypatch):
    for name in ("pandas", "pyarrow", "scipy", "sklearn"):
        monkeypatch.setitem(sys.modules, name, None)  # importing it then raises
    BSDEGen(LATENT).save(tmp_path / "model.safetensors")
    model = load(tmp_path / "model.safetensors")
    assert model.sample(2).shape == (2, *LATENT.shape)
    for name in ("grid.png", "array.npy", "images"):
        sample.export_samples(model, 2, tmp_path / name)
    with pytest.raises(ValueError, match="pip install"):
        sample.export_samples(BSDEGen(VECTORS), 2, tmp_path / "rows.csv")


@pytest.mark.parametrize("decoder", ["modulated", "denoising"])
def test_decoding_in_slices_matches_one_batch(decoder, monkeypatch):
    monkeypatch.setattr(autoencoder, "_SLICE_VALUES_PER_THREAD", 1)
    module = autoencoder.Autoencoder(replace(LATENT, decoder=decoder)).eval()
    latents = torch.randn(37, LATENT.code_size)
    noise = module.draw_noise(37)
    batch_sizes = []
    module.synthesis.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    expected = module.decode(latents, noise)
    with torch.no_grad():
        actual = module.decode(latents, noise)
    assert batch_sizes == [37, 16, 16, 5]
    torch.testing.assert_close(actual, expected)
