"""Builds the modules of the equations from a configuration: the networks, the process and the generator."""

import math

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..euler import MLP, LinearGenerator, LinearProcess
from ..image.convolution import ConvolutionBase
from ..image.residual import Residual
from .config import ModelConfig, Network
from .convolutional import ImageDecoder, UNet
from .orthants import OrthantLinear

# The default volatilities, from the paper's two examples. With √2 and reversion 1, N(0, I) is stationary.
_OU_VOLATILITY = math.sqrt(2)
_BROWNIAN_VOLATILITY = 1.0


def build_process(config: ModelConfig) -> LinearProcess:
    is_ou = config.process == "ou"
    reversion = config.reversion if is_ou else 0.0
    volatility = config.volatility
    if volatility is None:
        volatility = _OU_VOLATILITY if is_ou else _BROWNIAN_VOLATILITY
    with torch.device("cpu"):  # the constructor reads the coefficients, even for a model on the meta device
        return LinearProcess(reversion, volatility)


def build_generator(config: ModelConfig) -> LinearGenerator:
    with torch.device("cpu"):  # as in `build_process`
        return LinearGenerator(config.generator_a, config.generator_b, config.kappa)


def build_y0_net(config: ModelConfig) -> nn.Module:
    if config.y0_network == "mlp":
        mlp = _build_mlp(config, config.y0_layers)
        if config.orthant_bit_count > 0:
            mlp[0] = OrthantLinear(mlp[0], config.orthant_bit_count)
        return mlp
    return _build_image_net(config, config.y0_network, config.y0_layers[0], config.y_shape[0], config.y0_channels)


def build_z_net(config: ModelConfig) -> nn.Module:
    if config.z_network == "mlp":
        mlp = _build_mlp(config, config.z_layers)
        _scale_parameters(mlp[-1], config.head_scale)
        return mlp
    out_channels = config.y_shape[0] * config.d_w
    image_net = _build_image_net(config, config.z_network, config.z_layers[0], out_channels, config.z_channels)
    _scale_parameters(image_net.head, config.head_scale)
    return _PixelMajorZNet(image_net, config.d_w)


def build_zero_z_net(config: ModelConfig, like: Tensor) -> nn.Module:
    """Builds a network for Z that returns 0, with the device and dtype of `like`. It draws no random numbers."""
    head = nn.utils.skip_init(nn.Linear, config.z_layers[0], config.z_layers[-1]).to(like)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(head)


def build_encoder(config: ModelConfig) -> nn.Module | None:
    """Builds the map from a noised sample, (batch, d_y), to the noise of X₀, (batch, d_x). With alpha 0, None."""
    if config.alpha == 0:
        return None
    if config.encoder_layers:
        mlp = MLP(config.encoder_layers, config.activation, config.dropout)
        # N(0, I) concentrates at unit RMS, so decoding outputs of that RMS also trains the model to sample.
        return nn.Sequential(mlp, nn.RMSNorm(config.d_x, elementwise_affine=False))
    if config.d_x == config.d_y:
        return nn.Identity()
    return _RandomProjection(config.d_y, config.d_x)


def set_backend(net: nn.Module, backend: Backend) -> None:
    """Sets the backend of every submodule of `net` that has fused kernels."""
    for module in net.modules():
        if isinstance(module, MLP | Residual | ConvolutionBase):
            module.backend = backend


def _build_mlp(config: ModelConfig, layers: tuple[int, ...]) -> MLP:
    mlp = MLP(layers, config.activation, config.dropout)
    if config.context_size > 0:
        # The default initialisation assumes inputs of unit variance, but a context of any size has the total d_X.
        mlp[0].weight.detach().mul_(math.sqrt(layers[0] / (2 * config.d_x)))
    return mlp


def _build_image_net(
    config: ModelConfig, architecture: Network, in_features: int, out_channels: int, channels: int
) -> ImageDecoder | UNet:
    if architecture == "conv":
        return ImageDecoder(in_features, (out_channels, *config.y_shape[1:]), channels)
    return UNet(in_features, config.y_shape, out_channels, channels, starts_with_image=config.d_x == config.d_y)


def _scale_parameters(module: nn.Module, factor: float) -> None:
    for parameter in module.parameters():
        parameter.detach().mul_(factor)


class _PixelMajorZNet(nn.Module):
    """Flattens images with d_W channels for each channel of Y to rows of Z, with entry (i, j) at index i·d_W + j."""

    rowwise = True

    def __init__(self, net: nn.Module, d_w: int) -> None:
        super().__init__()
        self.net = net
        self.d_w = d_w

    def forward(self, rows: Tensor) -> Tensor:
        images = self.net(rows).unflatten(1, (-1, self.d_w))  # (rows, C, d_W, H, W)
        return images.permute(0, 1, 3, 4, 2).flatten(1)


class _RandomProjection(nn.Module):
    """A fixed orthonormal projection. If it lowers the dimension, it maps N(0, I) to N(0, I)."""

    def __init__(self, d_y: int, d_x: int) -> None:
        super().__init__()
        self.matrix = nn.Buffer(nn.init.orthogonal_(torch.empty(d_y, d_x)))

    def forward(self, noised: Tensor) -> Tensor:
        return noised @ self.matrix
