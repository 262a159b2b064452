"""The frozen network of the feature MMD: loading one by name, and checking what any of them returns."""

import math
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..image.frozen import optimize_frozen_network
from ..image.resampling import resize_images
from ..model.config import require
from ..model.convolutional import has_bfloat16

FeatureExtractor = Callable[[Tensor], Sequence[Tensor]]  # from images in [0, 1] to maps, each (batch, C, H, W)

_MIN_INPUT_SIDE = 64  # the last map of a network with stride 32 then has 2 × 2 positions
_MAX_MAP_COUNT = 4  # the last ones, which in a ResNet are its stages without the stem
_RGB_CHANNELS = 3
_CONFIG_FILE = "config.json"


class _LastMaps(nn.Module):
    """Omits a network's first maps, so that a traced graph need not keep them."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> list[Tensor]:
        return self.network(inputs)[-_MAX_MAP_COUNT:]


class TimmExtractor(nn.Module):
    """A timm network behind its own preprocessing. Small images are enlarged, and gray ones are read as RGB."""

    def __init__(self, network: Any, backend: Backend, allows_bfloat16: bool) -> None:
        super().__init__()
        config = network.pretrained_cfg
        self._fixed_size = config["input_size"][1:] if config.get("fixed_input_size") else None
        self._allows_bfloat16 = allows_bfloat16
        self.mean = nn.Buffer(torch.tensor(config["mean"])[:, None, None])
        self.std = nn.Buffer(torch.tensor(config["std"])[:, None, None])
        self._channel_axis = 3 if getattr(network, "output_fmt", None) == "NHWC" else 1
        self.network = optimize_frozen_network(_LastMaps(network), backend)
        self.eval()

    def forward(self, images: Tensor) -> list[Tensor]:
        channels, height, width = images.shape[1:]
        require(
            channels in (1, _RGB_CHANNELS), f"this feature extractor needs gray or RGB images, not {channels} channels"
        )
        factor = max(_MIN_INPUT_SIDE / min(height, width), 1)
        size = self._fixed_size or (math.ceil(factor * height), math.ceil(factor * width))
        inputs = resize_images((images - self.mean) / self.std, *size)
        uses_bfloat16 = self._allows_bfloat16 and has_bfloat16(images.device)
        with torch.autocast(images.device.type, torch.bfloat16, uses_bfloat16):
            maps = self.network(inputs.contiguous(memory_format=torch.channels_last))
        return [feature_map.movedim(self._channel_axis, 1) for feature_map in maps]


def resolve_extractor_name(name: str) -> str:
    """A local directory becomes an absolute path, so that a run resumes from any working directory."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.is_dir() else name


def load_extractor(name: str, backend: Backend, allows_bfloat16: bool) -> TimmExtractor:
    """`name` is a timm model: a repository of the Hugging Face hub, or a directory with the same files."""
    require(find_spec("timm") is not None, '--feature-extractor needs timm: pip install -e ".[pretrained]"')
    import timm

    path = Path(name)
    is_local = path.is_absolute() or path.exists() or name.startswith((".", "~"))
    if is_local:
        require(
            (path / _CONFIG_FILE).is_file(), f"--feature-extractor {name} must be a directory with a {_CONFIG_FILE}"
        )
    else:
        require("/" in name, f"--feature-extractor must be a directory or OWNER/NAME, such as timm/{name}, not {name}")
    source = "local-dir" if is_local else "hf-hub"
    try:
        with torch.random.fork_rng([]):  # timm initialises the weights before it loads them
            network = timm.create_model(f"{source}:{name}", pretrained=True, features_only=True)
    except Exception as error:  # the errors of timm and of the hub's client share no base class
        cause = " ".join(str(error).split())
        raise ValueError(
            f"cannot load --feature-extractor {name}, which must be a timm model on the Hugging Face hub or in a "
            f"directory. The cause: {type(error).__name__}: {cause:.300}"
        ) from error
    return TimmExtractor(network, backend, allows_bfloat16)


def freeze_extractor(extractor: FeatureExtractor, device: torch.device) -> None:
    if isinstance(extractor, nn.Module):
        extractor.requires_grad_(False).eval().to(device)


def extract_maps(extractor: FeatureExtractor, images: Tensor) -> list[Tensor]:
    """Calls `extractor`, and checks the shapes of its maps. They are returned in the dtype of `images`."""
    maps = extractor(images)
    expected = f"feature_extractor must return a list of float tensors of shape ({len(images)}, C, H, W)"
    require(isinstance(maps, list | tuple) and len(maps) > 0, f"{expected}, not {_describe_value(maps)}")
    for index, feature_map in enumerate(maps):
        is_map = torch.is_tensor(feature_map) and feature_map.dim() == 4 and feature_map.is_floating_point()
        is_valid = is_map and len(feature_map) == len(images) and feature_map.numel() > 0
        require(is_valid, f"{expected}, but item {index} is {_describe_value(feature_map)}")
    return [feature_map.to(images.dtype) for feature_map in maps]


def _describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return "an empty list" if isinstance(value, list | tuple) and not value else f"a {type(value).__name__}"


def check_extractor(extractor: FeatureExtractor, images: Tensor) -> None:
    """Raises a ValueError unless each map of `images` is finite and has a finite gradient."""
    images = images.detach().requires_grad_()
    maps = extract_maps(extractor, images)
    for index, feature_map in enumerate(maps):
        require(bool(feature_map.isfinite().all()), f"feature_extractor's map {index} is not finite")
        require(feature_map.requires_grad, f"feature_extractor's map {index} has no gradient: remove no_grad or detach")
    (gradient,) = torch.autograd.grad([feature_map.mean() for feature_map in maps], images, allow_unused=True)
    require(gradient is not None and bool(gradient.isfinite().all()), "feature_extractor's gradient is not finite")
