import pytest
import torch
from torchvision.models import inception_v3

from bsdegen_fast.evaluation import dinov2, feature_network


@pytest.fixture(autouse=True)
def _temporary_feature_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_network, "user_cache_path", lambda _: tmp_path / "cache")


@pytest.fixture(autouse=True)
def _no_pretrained_extra(monkeypatch):
    """No test downloads DINOv2."""
    monkeypatch.setattr(dinov2, "find_spec", lambda _: None)


@pytest.fixture(scope="session")
def inception_network():
    """torchvision's network with random weights, and batch statistics at which its activations do not vanish."""
    torch.manual_seed(0)
    network = inception_v3(init_weights=False)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_var.uniform_(0.15, 0.2)
            module.running_mean.normal_(0, 0.02)
    return network.eval()


@pytest.fixture(scope="session")
def inception_weights(inception_network, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "inception.pth"
    torch.save(inception_network.state_dict(), path)
    return path
