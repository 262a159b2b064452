"""The pooled output of DINOv2 ViT-S/14 at 112 pixels, in timm's architecture. It is trained without labels."""

from importlib.util import find_spec

import safetensors.torch
import torch
from torch import Tensor, nn

from .feature_network import FeatureNetwork, download_weights
from .rows import scale_pixels

HUB_WEIGHTS = "facebook/dinov2-small"
_DOWNLOAD_ADVICE = "the DINOv2 distance needs them once"
_TIMM_ARCHITECTURE = "vit_small_patch14_dinov2"
_INPUT_SIDE = 112
_PATCH_SIDE = 14
_CPU_BATCH_SIZE = 16  # heuristic
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)

# From parts of the keys in HUB_WEIGHTS, which are those of transformers, to timm's. They apply in this order.
_KEY_REPLACEMENTS = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.attention.query": "attn.qkv",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


class DINOv2(FeatureNetwork):
    """Raises ModuleNotFoundError without the extra `pretrained`, and OSError if the download fails."""

    def __init__(self, device: torch.device, quiet: bool = False) -> None:
        if find_spec("timm") is None:
            raise ModuleNotFoundError('timm is not installed: pip install -e ".[pretrained]"')
        weights_path = download_weights(HUB_WEIGHTS, _DOWNLOAD_ADVICE)
        super().__init__(
            _build_network(safetensors.torch.load_file(weights_path)),
            HUB_WEIGHTS,
            weights_path,
            device=device,
            dtype=torch.float32,
            cpu_batch_size=_CPU_BATCH_SIZE,
            quiet=quiet,
        )

    def _preprocess(self, images: Tensor) -> Tensor:
        pixels = (scale_pixels(images) + 1) / 2
        resized = nn.functional.interpolate(pixels, _INPUT_SIDE, mode="bilinear", antialias=True)
        mean = resized.new_tensor(_IMAGENET_MEAN)[:, None, None]
        std = resized.new_tensor(_IMAGENET_STD)[:, None, None]
        return (resized - mean) / std  # gray broadcasts to RGB


def _build_network(hub_state: dict[str, Tensor]) -> nn.Module:
    import timm

    with torch.device("meta"):
        network = timm.create_model(_TIMM_ARCHITECTURE, img_size=_INPUT_SIDE, num_classes=0)
    state = _convert_to_timm_keys(hub_state)
    # Unlike timm's default, transformers and DINOv2's own code do not antialias the position embedding.
    grid_side = _INPUT_SIDE // _PATCH_SIDE
    state["pos_embed"] = timm.layers.resample_abs_pos_embed(state["pos_embed"], [grid_side, grid_side], antialias=False)
    network.load_state_dict(state, assign=True)
    return network


def _convert_to_timm_keys(hub_state: dict[str, Tensor]) -> dict[str, Tensor]:
    state = {}
    for key, tensor in hub_state.items():
        if any(part in key for part in (".key.", ".value.", "mask_token")):
            continue
        if ".query." in key:
            tensor = torch.cat([hub_state[key.replace("query", name)] for name in ("query", "key", "value")])
        for old, new in _KEY_REPLACEMENTS.items():
            key = key.replace(old, new)
        state[key] = tensor
    return state
