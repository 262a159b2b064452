"""The 2,048 pooled features of Inception v3, on which FID and KID are computed."""

import hashlib
import io
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models.inception import BasicConv2d, Inception3

from ..backends import Backend
from ..model.convolutional import has_bfloat16
from . import tensor_pickle
from .fast_convolution import FastConvolution, build_fourier_algorithm, build_winograd_algorithm
from .feature_network import FeatureNetwork, download_weights
from .rows import scale_pixels

HUB_WEIGHTS = "timm/inception_v3.tv_in1k"
_DOWNLOAD_ADVICE = "pass a file with --weights, or skip FID and KID with --no-inception"
_INPUT_SIZE = (299, 299)
_CLASSIFIER_PREFIXES = ("AuxLogits.", "fc.")  # of the state-dict keys that the features do not need
_STANDARD_CLASS_COUNT = 1008  # identifies TensorFlow's weights of 2015, which define the standard FID
# Of pytorch-fid's pt_inception-2015-12-05-6726825d.pth, which torch-fidelity distributes too.
_STANDARD_WEIGHTS_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"

# The largest activation of 4 images is below 32 MB, above which glibc maps fresh pages for each allocation.
_MIN_CPU_BATCH_SIZE = 4
_BFLOAT16_BATCH_SIZE = 16  # heuristic

# From timings of each layer with AVX2.
_MIN_WINOGRAD_CHANNELS = 80  # with fewer input channels, the transforms cost more than a 3 × 3 kernel saves
_WINOGRAD_TILE_SIZE = 4
_LONG_KERNEL_SIZE = 7
_LONG_KERNEL_GRID_SIZE = 17  # the side of every feature map that has 1 × 7 and 7 × 1 kernels


class Inception(FeatureNetwork):
    """Inception v3, with the weights in the file `weights` or else HUB_WEIGHTS.

    Attributes:
        is_standard: whether these are the standard FID weights, with which it computes what pytorch-fid does.
    """

    def __init__(
        self, weights: Path | None, device: torch.device, quiet: bool = False, backend: Backend = "auto"
    ) -> None:
        weights_path = weights or download_weights(HUB_WEIGHTS, _DOWNLOAD_ADVICE)
        network, self.is_standard = _load_network(weights_path)

        dtype = torch.float32
        batch_size = max(_MIN_CPU_BATCH_SIZE, torch.get_num_threads())
        if device.type == "cpu" and has_bfloat16(device) and not self.is_standard:  # a GPU is fast enough without
            dtype = torch.bfloat16
            batch_size = _BFLOAT16_BATCH_SIZE
        elif device.type == "cpu":
            _use_fast_convolutions(network, backend)

        if self.is_standard:
            network = _use_tensorflow_pooling(network)
        name = str(weights or HUB_WEIGHTS)
        super().__init__(
            network, name, weights_path, device=device, dtype=dtype, cpu_batch_size=batch_size, quiet=quiet
        )

    def _preprocess(self, images: Tensor) -> Tensor:
        # pytorch-fid does not antialias, which matters only for images larger than the input.
        pixels = scale_pixels(images)
        resized = nn.functional.interpolate(pixels, _INPUT_SIZE, mode="bilinear", antialias=not self.is_standard)
        rgb = resized.to(self._dtype).expand(-1, 3, -1, -1)
        return rgb.contiguous(memory_format=torch.channels_last)


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    """Of the files that predate torch's zip format, only the published standard weights are read."""
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() == _STANDARD_WEIGHTS_SHA256:
        return torch.load(io.BytesIO(content), "cpu", pickle_module=tensor_pickle, weights_only=False)
    return torch.load(io.BytesIO(content), "cpu", weights_only=True)


def _load_network(path: Path) -> tuple[nn.Module, bool]:
    """Returns the network up to its pooled features, with batch norms folded, and whether its weights are standard."""
    with torch.device("meta"):
        network = Inception3(aux_logits=False, init_weights=False)
    network.fc = nn.Identity()
    try:
        state = _read_state_dict(path)
        feature_state = {key: tensor for key, tensor in state.items() if not key.startswith(_CLASSIFIER_PREFIXES)}
        network.load_state_dict(feature_state, assign=True)
    except OSError:
        raise
    except Exception as error:  # a corrupt file raises many unrelated types
        message = f"{path} is damaged, or does not hold torchvision's or pytorch-fid's Inception v3"
        if path.suffix != ".safetensors" and not zipfile.is_zipfile(path):
            message += "; a file from before torch 1.6 could run code, and is read only if it is pytorch-fid's own"
        raise ValueError(message) from error

    network.eval()
    for module in network.modules():
        if isinstance(module, BasicConv2d):
            module.conv = fuse_conv_bn_eval(module.conv, module.bn).to(memory_format=torch.channels_last)
            module.bn = nn.Identity()
    class_count = len(state.get("fc.weight", ()))
    return network, class_count == _STANDARD_CLASS_COUNT


def _use_fast_convolutions(network: nn.Module, backend: Backend) -> None:
    pointwise = build_winograd_algorithm(1, 1)
    long_line = build_fourier_algorithm(_LONG_KERNEL_GRID_SIZE, _LONG_KERNEL_SIZE)
    winograd_3 = build_winograd_algorithm(_WINOGRAD_TILE_SIZE, 3)
    winograd_5 = build_winograd_algorithm(_WINOGRAD_TILE_SIZE, 5)
    algorithms_by_kernel_size = {
        (1, _LONG_KERNEL_SIZE): (pointwise, long_line),
        (_LONG_KERNEL_SIZE, 1): (long_line, pointwise),
        (3, 3): (winograd_3, winograd_3),
        (5, 5): (winograd_5, winograd_5),
    }
    for module in network.modules():
        if not isinstance(module, BasicConv2d):
            continue
        convolution = module.conv
        algorithms = algorithms_by_kernel_size.get(convolution.kernel_size)
        is_narrow = convolution.kernel_size == (3, 3) and convolution.in_channels < _MIN_WINOGRAD_CHANNELS
        if algorithms is not None and convolution.stride == (1, 1) and not is_narrow:
            module.conv = FastConvolution(convolution, *algorithms, backend)


class _BlockTracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, qualified_name: str) -> bool:
        return isinstance(module, BasicConv2d) or super().is_leaf_module(module, qualified_name)


def _use_tensorflow_pooling(network: nn.Module) -> nn.Module:
    """In TensorFlow's graph, an average leaves out the padding, and the last block takes a maximum instead."""
    graph = _BlockTracer().trace(network)
    *average_nodes, last_node = graph.find_nodes(op="call_function", target=nn.functional.avg_pool2d)
    for node in average_nodes:
        node.update_kwarg("count_include_pad", False)
    last_node.target = nn.functional.max_pool2d
    return fx.GraphModule(network, graph)
