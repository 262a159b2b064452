"""Each loss against its definition, written literally in float64 on the values that the model drew."""

import math
from functools import partial

import pytest
import torch
from training.helpers import make_images, make_tiny_settings

from bsdegen_fast import BSDEGen
from bsdegen_fast.reference.mmd import reference_mmd
from bsdegen_fast.testing.bounds import MMD_TOLERANCE
from bsdegen_fast.training import LatentLoss, PaperLoss

PIXELS = make_images(8).double() / 127.5 - 1

compute_unbiased_mmd = partial(reference_mmd, unbiased=True)


def record_call(module):
    """Returns a dict that receives the "inputs" and the "output" of the module's only call."""
    call = {}

    def store_call(_, inputs, output):
        assert not call
        call.update(inputs=inputs, output=output)

    module.register_forward_hook(store_call)
    return call


def assert_terms_match(actual, expected, leaves):
    assert actual.keys() == expected.keys()
    for name, term in actual.items():
        assert term.item() == pytest.approx(expected[name].item(), rel=MMD_TOLERANCE), name
    actual_gradients = torch.autograd.grad(sum(actual.values()), leaves, retain_graph=True)
    expected_gradients = torch.autograd.grad(sum(expected.values()), leaves, retain_graph=True)
    for actual_gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
        assert (actual_gradient - expected_gradient).norm() <= MMD_TOLERANCE * expected_gradient.norm()


def normalize_rows(rows):
    rows = rows.double()
    return rows / rows.square().mean(1, keepdim=True).sqrt()


def compute_energy_score(error_input, spread_input, real):
    first, second = error_input.double().chunk(2)
    error = ((first - real).abs().mean() + (second - real).abs().mean()) / 2
    first, second = spread_input.double().chunk(2)
    return error - 0.6 * (first - second).abs().mean() / 2


@pytest.mark.parametrize(("beta", "clip_pixels"), [(None, False), (3.0, True)])
def test_paper_loss_matches_definition(beta, clip_pixels):
    settings = make_tiny_settings(alpha=0.7, beta=beta, clip_pixels=clip_pixels, relative_bandwidths=(0.5, 2.0))
    model = BSDEGen(settings.model)
    model_call = record_call(model)
    terms = PaperLoss(model, make_images(), settings.loss)(make_images(8))

    _, raw_y = model_call["output"]
    y = raw_y.double().clamp(-1, 1) if clip_pixels else raw_y.double()
    data = PIXELS.flatten(1)
    rms = float(torch.pdist(make_images().flatten(1) / 127.5).square().mean().sqrt())
    expected = {
        "mmd": compute_unbiased_mmd(y[:8], data, bandwidths=(rms / 2, 2 * rms)),
        "mse": (beta or 1) * (y[8:] - data).square().mean(),
    }
    assert_terms_match(terms, expected, [raw_y])


def test_class_contrast_subtracts_mmd_to_mixed_classes():
    settings = make_tiny_settings(conditional=True, class_names=("a", "b"), class_contrast=0.5, bandwidths=(5.0,))
    model = BSDEGen(settings.model)
    loss = PaperLoss(model, make_images(), settings.loss)
    model_call = record_call(model)
    terms = loss(make_images(8).unflatten(0, (2, 4)), torch.tensor([0, 1]))

    _, raw_y = model_call["output"]
    y = raw_y.double().unflatten(0, (2, 4))
    data = PIXELS.view(2, 4, -1)
    mixed_data = data[:, :2].flatten(0, 1)
    class_mmd = sum(compute_unbiased_mmd(y[label], data[label], bandwidths=5.0) for label in (0, 1)) / 2
    mixed_mmd = sum(compute_unbiased_mmd(y[label], mixed_data, bandwidths=5.0) for label in (0, 1)) / 2
    assert_terms_match(terms, {"mmd": class_mmd, "class_contrast": 0.5 * (class_mmd - mixed_mmd)}, [raw_y])
    with pytest.raises(ValueError, match="labels of shape"):
        loss(make_images(8), torch.zeros(8, dtype=torch.long))


@pytest.mark.parametrize(("kernel", "beta"), [("laplace", None), ("rbf", 1.0)])
def test_latent_loss_matches_definition(kernel, beta):
    settings = make_tiny_settings(
        code_size=4, kept_codes=12, alpha=0.5, kernel=kernel, beta=beta, relative_bandwidths=(2.0,)
    )
    model = BSDEGen(settings.model)
    loss = LatentLoss(model, make_images(), settings.loss, paths=10)
    model.autoencoder.synthesis.head.weight.detach().mul_(10)  # so that some pixels are clamped
    model_call = record_call(model)
    encoder_call = record_call(model.autoencoder.analysis)
    decoder_call = record_call(model.autoencoder.synthesis)
    texture_call = record_call(loss.texture)
    old_latents = loss.queue[0, :4].clone()
    terms = loss(make_images(8))

    _, y = model_call["output"]
    encoded = encoder_call["output"]
    latents = normalize_rows(encoded).detach()
    noisy_latents, _ = decoder_call["inputs"]
    assert torch.equal(*noisy_latents.chunk(2))
    assert (noisy_latents[:8] - latents).std().item() == pytest.approx(0.15, rel=4 / math.sqrt(2 * 32))
    decoded = decoder_call["output"]
    clamped = decoded.clamp(-1, 1)
    assert (clamped != decoded).any()
    assert torch.equal(texture_call["inputs"][0], clamped)

    feature_pairs = zip(*texture_call["output"], strict=True)
    target = torch.cat([latents, old_latents])
    expected = {
        "reconstruction": compute_energy_score(decoded + (clamped - decoded).detach(), clamped, PIXELS),
        "texture": 5 * sum(compute_energy_score(generated, generated, real) for generated, real in feature_pairs),
        "mmd": compute_unbiased_mmd(normalize_rows(y[:10]), target, kernel, bandwidths=2 * math.sqrt(2 * 4) / 3.5),
        "mse": (beta or 0.003) * (normalize_rows(y[10:]) - latents).square().mean(),
    }
    assert_terms_match(terms, expected, [y, decoded, encoded])


def test_local_mmd_gives_near_and_far_paths_equal_gradient_norms(target):
    settings = make_tiny_settings(code_size=64, local_mmd=True, kernel="laplace", relative_bandwidths=(0.3,))
    model = BSDEGen(settings.model, backend=target.backend).to(target.device)
    loss = LatentLoss(model, make_images(), settings.loss)
    latents = torch.randn(150, 64)
    y = torch.randn(20, 64)
    y[:10] = latents[:10] + 0.2 * y[:10]
    bandwidth = 0.3 * 1.7

    float64_y = y.double().requires_grad_()
    exact_mmd = compute_unbiased_mmd(float64_y, latents.double(), "laplace", bandwidths=bandwidth)
    (exact_gradient,) = torch.autograd.grad(exact_mmd, float64_y)
    norms = exact_gradient.norm(dim=1, keepdim=True)
    assert norms.max() > 1e6 * norms.min()

    leaf = y.to(target.device).requires_grad_()
    value = loss.compute_mmd_terms(leaf[None], latents[None].to(target.device))["mmd"]
    (gradient,) = torch.autograd.grad(8 * value, leaf)
    directions = gradient.cpu() / 8 * len(y) / 0.003
    tolerance = 25 * MMD_TOLERANCE  # the kernel amplifies a relative error in r by r/σ, about 25
    assert (directions - exact_gradient / norms).norm(dim=1).max() < tolerance

    def compute_yy_term(rows):
        return torch.pdist(rows.double()).div(-bandwidth).exp().mean()

    expected = exact_mmd - compute_yy_term(latents) + compute_yy_term(latents[: len(y)])
    assert value.item() == pytest.approx(expected.item(), rel=tolerance)


def test_queue_keeps_latest_latents_of_each_class():
    settings = make_tiny_settings(code_size=4, kept_codes=24, conditional=True, class_names=("a", "b", "c"))
    model = BSDEGen(settings.model)
    labels = torch.tensor([2, 0])
    model.classes.fit_probabilities(labels)
    loss = LatentLoss(model, make_images(), settings.loss, paths=4)
    initial_queue = loss.queue.clone()
    loss(make_images(8).unflatten(0, (2, 4)), labels)
    torch.testing.assert_close(loss.queue[[1, 0], :4].flatten(0, 1), model.to_standard(make_images(8)))
    assert torch.equal(loss.queue[:, 4:], initial_queue[:, :-4])
    assert initial_queue.shape == (2, 24 // 2, 4)
    loss.fill_queue(make_images(2), labels)
    torch.testing.assert_close(loss.queue, model.to_standard(make_images(2))[[1, 0], None].expand_as(initial_queue))


@pytest.mark.parametrize(
    ("loss_class", "code_size", "expected_name"), [(PaperLoss, 4, "LatentLoss"), (LatentLoss, 0, "PaperLoss")]
)
def test_mismatched_loss_error_names_correct_class(loss_class, code_size, expected_name):
    with pytest.raises(ValueError, match=expected_name):
        loss_class(BSDEGen(make_tiny_settings(code_size=code_size).model), make_images())


@pytest.mark.parametrize(
    ("changes", "expected_weight"),
    [({}, 0.6), ({"kernel": "imq"}, 1), ({"conditional": True, "class_names": ("a", "b")}, 1)],
)
def test_repulsion_scales_only_gradient_of_xx_term(changes, expected_weight):
    torch.manual_seed(0)
    local = {"code_size": 4, "local_mmd": True, "kernel": "laplace", "bandwidths": (1.0,), "repulsion": 0.6}
    settings = make_tiny_settings(**(local | changes))
    loss = LatentLoss(BSDEGen(settings.model), make_images(), settings.loss)
    latents = torch.randn(20, 4)
    y = torch.randn(20, 4, requires_grad=True)
    value = loss.compute_mmd_terms(y[None], latents[None])["mmd"]
    (gradient,) = torch.autograd.grad(value, y)

    compute_mmd = partial(compute_unbiased_mmd, kernel=settings.loss.kernel, bandwidths=1.0)
    expected_value = compute_mmd(y.double(), latents.double())
    xx_term = compute_mmd(y.double(), latents.double() + 1e9)  # plus a constant, since no xy pair has a gradient
    (expected_gradient,) = torch.autograd.grad(expected_value + (expected_weight - 1) * xx_term, y)
    assert float(value.detach()) == pytest.approx(float(expected_value.detach()), abs=1e-5)
    assert torch.cosine_similarity(gradient, expected_gradient).min() > 1 - 1e-5
