"""The convolutions of a frozen network, and resampling by matmuls, against torch's."""

import copy
import random

import pytest
import torch
from torch import nn

from bsdegen_fast.backends.eligibility import can_run_frozen_kernel
from bsdegen_fast.image.frozen import FrozenConvolution, FrozenStem, optimize_frozen_network
from bsdegen_fast.image.resampling import pool_to_grid, resize_images

WINOGRAD_TOLERANCE = 1e-5  # of the relative error. F(4 × 4, 3 × 3) loses about one digit of float32


def compute_output_and_gradient(network, x):
    x = x.detach().requires_grad_()
    output = network(x)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output.detach(), torch.autograd.grad(output, x, upstream.to(output))[0]


def assert_close_to_float64(frozen, network, x):
    actual = compute_output_and_gradient(frozen, x)
    expected = compute_output_and_gradient(copy.deepcopy(network).double(), x.double())
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.shape == expected_tensor.shape
        assert (actual_tensor - expected_tensor).norm() < WINOGRAD_TOLERANCE * expected_tensor.norm()


def skip_without_kernel(x):
    if not can_run_frozen_kernel("auto", x, x):
        pytest.skip("the kernel needs a compiler, and AVX2 without AVX-512")


def find_module_names(network, module_type):
    return [name for name, module in network.named_modules() if isinstance(module, module_type)]


@pytest.mark.parametrize("seed", range(40))
def test_frozen_convolution_matches_torch(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    in_channels = rng.choice([16, 48])
    if seed % 2:
        layer = nn.Conv2d(in_channels, in_channels, 3, padding=1)
    else:
        side = rng.randint(1, 5)
        geometry = {"stride": rng.randint(1, 3), "padding": rng.randint(side // 2, side), "bias": rng.random() < 0.5}
        layer = nn.Conv2d(in_channels, rng.choice([16, 32]), side, **geometry)
    x = torch.randn(rng.randint(6, 14), in_channels, rng.randint(1, 10), rng.randint(1, 10))
    skip_without_kernel(x)
    frozen = optimize_frozen_network(nn.Sequential(layer), "auto")
    assert find_module_names(frozen, FrozenConvolution) == ["0"]
    assert_close_to_float64(frozen, layer, x)


@pytest.mark.parametrize("seed", range(30))
def test_frozen_stem_matches_torch(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    side = rng.randint(1, 7)
    pool_side = rng.randint(1, 3)
    geometry = {"stride": rng.randint(1, 3), "padding": rng.randint(0, side), "bias": rng.random() < 0.5}
    layer = nn.Conv2d(rng.randint(1, 4), rng.choice([16, 48]), side, **geometry)
    pooling = nn.MaxPool2d(pool_side, rng.randint(1, 3), rng.randint(0, pool_side // 2))
    network = nn.Sequential(layer, nn.ReLU(), pooling)
    x = torch.randn(rng.choice([1, 6, 7]), layer.in_channels, rng.randint(13, 20), rng.randint(13, 20))
    skip_without_kernel(x.repeat(6, 1, 1, 1))
    frozen = optimize_frozen_network(network, "auto")
    assert len(find_module_names(frozen, FrozenStem)) == 1
    assert_close_to_float64(frozen, network, x)


def test_frozen_stem_propagates_nan():
    network = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2))
    x = torch.randn(6, 3, 12, 12)
    x[2, 1, 5, 5] = torch.nan
    skip_without_kernel(x)
    assert torch.equal(optimize_frozen_network(network, "auto")(x).isnan(), network(x).isnan())


class StemWithSkipConnection(nn.Sequential):
    def forward(self, x):
        activated = self[1](self[0](x))
        return self[2](activated) + activated


@pytest.mark.parametrize(
    "network",
    [
        StemWithSkipConnection(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(3, 1, 1)),
        nn.Sequential(nn.Conv2d(3, 16, 3), nn.SiLU(), nn.MaxPool2d(2)),
        nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)),
        nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2, dilation=2)),
        nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d((2, 3))),
        nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AvgPool2d(2)),
    ],
)
def test_unsupported_stem_is_not_fused(network):
    assert find_module_names(optimize_frozen_network(network, "auto"), FrozenStem) == []


@pytest.mark.parametrize("batch_size", [1, 7])
def test_only_supported_convolutions_are_replaced(batch_size):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.SiLU(inplace=True)),
        nn.Conv2d(16, 16, 3, padding=1, groups=2),
        nn.Conv2d(16, 16, 3, padding=2, dilation=2),
        nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(16, 16, 3, padding="same"),
        nn.Conv2d(16, 16, (1, 3)),
    ).requires_grad_(False)
    frozen = optimize_frozen_network(copy.deepcopy(network), "auto")
    assert find_module_names(frozen, FrozenConvolution) == ["1.0"]
    assert_close_to_float64(frozen, network, torch.randn(batch_size, 3, 8, 9))


@pytest.mark.parametrize("seed", range(10))
def test_resampling_matches_torch(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    images = torch.randn(2, 3, rng.randint(1, 12), rng.randint(1, 12), dtype=torch.float64)
    if seed % 2:
        images = images.contiguous(memory_format=torch.channels_last)
    size = (rng.randint(1, 30), rng.randint(1, 30))
    torch.testing.assert_close(resize_images(images, *size), nn.functional.interpolate(images, size, mode="bilinear"))
    side = rng.randint(1, 8)
    expected = nn.functional.adaptive_avg_pool2d(images, side).flatten(2).mT
    torch.testing.assert_close(pool_to_grid(images, side), expected)
