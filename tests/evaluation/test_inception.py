import hashlib
import os
import pickle

import pytest
import safetensors.torch
import torch
from training.helpers import make_images

from bsdegen_fast.evaluation import feature_network, inception, tensor_pickle
from bsdegen_fast.evaluation.fast_convolution import FastConvolution, build_fourier_algorithm, build_winograd_algorithm
from bsdegen_fast.evaluation.inception import Inception

CPU = torch.device("cpu")


def test_features_match_torchvision(inception_network, tmp_path, monkeypatch):
    monkeypatch.setattr(inception, "has_bfloat16", lambda _: False)
    weights_path = tmp_path / "inception.safetensors"
    safetensors.torch.save_file(inception_network.state_dict(), weights_path)
    images = make_images(2)

    pooled_outputs = []
    hook = inception_network.avgpool.register_forward_hook(lambda _, __, output: pooled_outputs.append(output))
    resized = torch.nn.functional.interpolate(images / 127.5 - 1, (299, 299), mode="bilinear")
    with hook, torch.no_grad():
        inception_network(resized.expand(-1, 3, -1, -1))
    expected = pooled_outputs[0].flatten(1)

    actual = Inception(weights_path, CPU)(images)
    distance_between_images = (expected[0] - expected[1]).norm()
    assert (actual - expected).norm() < 1e-3 * distance_between_images


class PixelFeatures(feature_network.FeatureNetwork):
    def _preprocess(self, images):
        return images.float()


@pytest.fixture
def extractor(tmp_path):
    weights_path = tmp_path / "weights"
    weights_path.touch()
    network = torch.nn.Flatten()
    return PixelFeatures(network, "", weights_path, device=CPU, dtype=torch.float32, cpu_batch_size=2, quiet=True)


def test_feature_cache_is_keyed_by_pixels_and_survives_corruption(extractor, tmp_path):
    forward_calls = []
    extractor._network.register_forward_hook(lambda *_: forward_calls.append(1))
    expected = extractor.extract_cached(make_images(1), "")
    assert torch.equal(extractor.extract_cached(make_images(1), ""), expected)
    assert len(forward_calls) == 1

    (cache_path,) = (tmp_path / "cache/features").iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:200])
    assert torch.equal(extractor.extract_cached(make_images(1), ""), expected)
    assert not torch.equal(extractor.extract_cached(make_images(1, seed=1), ""), expected)


def test_disable_tf32_leaves_convolution_precision_inherited():
    convolution_flags = torch.backends.cudnn.conv
    with feature_network._disable_tf32():
        assert convolution_flags.fp32_precision == "ieee"
    for precision in ("ieee", "tf32"):
        with torch.backends.flags(fp32_precision=precision):
            assert convolution_flags.fp32_precision == precision


def test_cached_blocks_are_shared_between_sets(extractor, monkeypatch):
    monkeypatch.setattr(feature_network, "_CACHE_BLOCK_ROWS", 1)
    images = make_images(3)
    expected = extractor(images)
    extractor.extract_cached(images[:2], "")
    forward_calls = []
    extractor._network.register_forward_hook(lambda *_: forward_calls.append(1))
    assert torch.equal(extractor.extract_cached(images, ""), expected)
    assert len(forward_calls) == 1


def test_other_legacy_file_is_not_unpickled(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save(CreatesDirectory(), tmp_path / "legacy.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="could run code"):
        Inception(tmp_path / "legacy.pth", CPU)
    assert not (tmp_path / "created").exists()


def test_standard_weights_give_the_features_of_pytorch_fid(inception_network, tmp_path, monkeypatch):
    pytorch_fid = pytest.importorskip("pytorch_fid.inception")
    state = {"fc.weight": torch.zeros(1008, 2048), "fc.bias": torch.zeros(1008)}
    for key, tensor in inception_network.state_dict().items():
        if not key.startswith(("AuxLogits.", "fc.")) and not key.endswith("num_batches_tracked"):
            state[key] = tensor
    weights_path = tmp_path / "fid.pth"
    torch.save(state, weights_path, _use_new_zipfile_serialization=False)  # the format of the published file
    monkeypatch.setattr(inception, "_STANDARD_WEIGHTS_SHA256", hashlib.sha256(weights_path.read_bytes()).hexdigest())
    monkeypatch.setattr(pytorch_fid, "load_state_dict_from_url", lambda *_, **__: state)
    # One side is enlarged, and the other is reduced, where antialiasing would matter.
    images = torch.randint(256, (2, 3, 20, 400), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    (expected,) = pytorch_fid.InceptionV3().eval()(images / 255)
    expected = expected.flatten(1)

    actual = Inception(weights_path, CPU)(images)
    distance_between_images = (expected[0] - expected[1]).norm()
    assert (actual - expected).norm() < 1e-3 * distance_between_images


@pytest.mark.parametrize(
    ("kernel_size", "padding", "vertical", "horizontal"),
    [
        (3, 0, build_winograd_algorithm(4, 3), build_winograd_algorithm(4, 3)),
        (5, 2, build_winograd_algorithm(4, 5), build_winograd_algorithm(4, 5)),
        ((7, 1), (3, 0), build_fourier_algorithm(17, 7), build_winograd_algorithm(1, 1)),
        ((1, 7), (0, 3), build_winograd_algorithm(1, 1), build_fourier_algorithm(10, 7)),
    ],
)
@torch.no_grad()
def test_fast_convolution_matches_float64(kernel_size, padding, vertical, horizontal):
    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(5, 6, kernel_size, padding=padding)
    images = torch.randn(3, 5, 17, 10)
    actual = FastConvolution(convolution, vertical, horizontal, "auto")(images)
    expected = convolution.double()(images.double())
    assert actual.shape == expected.shape
    assert (actual - expected).norm() < 1e-5 * expected.norm()


def test_old_format_reader_refuses_code(tmp_path):
    path = tmp_path / "weights.pth"
    torch.save({"weight": print}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(pickle.UnpicklingError, match="print is not part of a state dict"):
        torch.load(path, pickle_module=tensor_pickle, weights_only=False)
