import json
from functools import partial

import pytest
import safetensors.torch
import torch
from training.helpers import make_images

from bsdegen_fast.evaluation import compare_samples, dinov2, pretrained_metrics
from bsdegen_fast.reference.mmd import reference_mmd

WIDTH = 12


def list_hub_shapes():
    """The keys of facebook/dinov2-small, for one narrow block."""
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.mask_token": (1, WIDTH),
        "embeddings.position_embeddings": (1, 1 + 37**2, WIDTH),
        "encoder.layer.0.layer_scale1.lambda1": (WIDTH,),
        "encoder.layer.0.layer_scale2.lambda1": (WIDTH,),
    }
    weight_shapes = {
        "embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14),
        "encoder.layer.0.norm1": (WIDTH,),
        "encoder.layer.0.attention.attention.query": (WIDTH, WIDTH),
        "encoder.layer.0.attention.attention.key": (WIDTH, WIDTH),
        "encoder.layer.0.attention.attention.value": (WIDTH, WIDTH),
        "encoder.layer.0.attention.output.dense": (WIDTH, WIDTH),
        "encoder.layer.0.norm2": (WIDTH,),
        "encoder.layer.0.mlp.fc1": (4 * WIDTH, WIDTH),
        "encoder.layer.0.mlp.fc2": (WIDTH, 4 * WIDTH),
        "layernorm": (WIDTH,),
    }
    for name, shape in weight_shapes.items():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[:1]
    return shapes


@pytest.fixture
def tiny_weights(tmp_path, monkeypatch, _no_pretrained_extra):
    """Replaces the download by random weights, and returns their directory."""
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    state = {key: torch.randn(shape) / 3 for key, shape in list_hub_shapes().items()}
    weights_path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(state, weights_path)
    monkeypatch.setattr(dinov2, "find_spec", lambda _: timm.__spec__)
    monkeypatch.setattr(dinov2, "download_weights", lambda *_: weights_path)
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, embed_dim=WIDTH, depth=1))
    return tmp_path


def test_distance_matches_transformers_pooled_output(tiny_weights):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=WIDTH, num_hidden_layers=1, num_attention_heads=6, image_size=518)
    network = transformers.Dinov2Model.from_pretrained(tiny_weights, config=config)

    def extract_features(images):
        resized = torch.nn.functional.interpolate(images / 255, 112, mode="bilinear")
        mean = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
        std = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
        return network((resized - mean) / std).pooler_output.detach()

    samples = make_images(20) // 2
    reference = make_images(9, seed=1)
    sample_features = extract_features(samples)
    torch.testing.assert_close(dinov2.DINOv2(torch.device("cpu"))(samples), sample_features, rtol=0, atol=1e-4)
    reference_features = extract_features(reference)
    expected = reference_mmd(sample_features.double(), reference_features.double(), "polynomial", unbiased=True)
    report = compare_samples(samples, reference, inception=False, dinov2=True)
    assert report.figures["DINOv2 distance"]["samples"] == pytest.approx(float(expected), rel=1e-3)


def test_requested_distance_raises_without_the_extra():
    with pytest.raises(ValueError, match=r"\[pretrained\]"):
        compare_samples(make_images(), make_images(), inception=False, dinov2=True)


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "timm/vit_small_patch14_dinov2.lvd142m"])
def test_dinov2_is_omitted_for_a_model_trained_on_it(name):
    report = compare_samples(make_images(), make_images(), inception=False, dinov2=True, feature_extractor=name)
    assert "DINOv2 distance" not in report.figures
    assert f"No DINOv2 metrics, since the model was trained on {name}" in str(report)


def test_only_the_training_network_is_omitted(tiny_weights, monkeypatch):
    monkeypatch.setattr(pretrained_metrics, "_MAX_DINOV2_IMAGES", 8)
    (tiny_weights / "config.json").write_text(json.dumps({"architecture": "inception_v3"}))
    report = compare_samples(make_images(), make_images(seed=1), feature_extractor=str(tiny_weights))
    assert "FID" not in report.figures
    assert "No Inception v3 metrics" in str(report)
    assert "DINOv2 distance" in report.figures
