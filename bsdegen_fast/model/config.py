"""`ModelConfig`: everything that defines a model, as plain values that fit in JSON."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch

from ..euler import Activation
from ..euler.step import count_chunk_steps
from .constraints import Fraction, NonNegativeInt, PositiveFloat, PositiveInt, validate_fields

Coefficient = float | tuple[float, ...] | tuple[tuple[float, ...], ...]
Network = Literal["mlp", "conv", "unet"]

CLASS_EMBEDDING_SIZE = 16  # fixed by the weights of stored conditional models
# The fields that training takes from its data and its arguments. They have no flag.
DERIVED_FIELDS = ("shape", "class_names", "is_field", "context_size", "latent_shape", "autoencoder_checksum")

# Limits that stop a mistyped flag or a corrupt file from starting an enormous allocation. docs/model.md lists them.
_MAX_TIME_STEPS = 10**6
_MAX_LAYER_COUNT = 1000
_MAX_LAYER_WIDTH = 2**28
_MAX_ORTHANT_BITS = 16

# Rough counts for `ModelConfig.estimate_path_bytes`.
_TENSORS_PER_Z_LAYER = 3
_TENSORS_PER_Y0_LAYER = 4
_TENSORS_PER_INCREMENT = 4
_TENSORS_PER_DECODED_SAMPLE = 3
_BYTES_PER_CONVOLUTION_VALUE = 16


def require(condition: bool, message: str) -> None:
    """Raises `ValueError(message)` unless `condition` is true."""
    if not condition:
        raise ValueError(message)


@dataclass(frozen=True)
class ModelConfig:
    """The model. The defaults in Python are the paper's: `ModelConfig(time_steps=50)` changes N alone."""

    shape: tuple[PositiveInt, ...] = (1, 28, 28)
    """The shape of one sample: (channels, height, width) for images, (T, d) for series, (d,) for vectors."""
    d_x: PositiveInt = 32
    """The dimension of the forward process X."""
    d_w: PositiveInt = 32
    """The dimension of the Brownian motion W."""
    time_steps: PositiveInt = 200
    """N, the number of Euler steps."""
    horizon: PositiveFloat = 1.0
    """T, the final time."""
    times: tuple[float, ...] | None = None
    """A non-uniform grid of N + 1 increasing times from 0. It overrides N and T."""
    process: Literal["ou", "brownian"] = "ou"
    """Ornstein-Uhlenbeck, dX = -ΛX dt + Σ dW, from its stationary distribution; or dX = Σ dW from N(0, I)."""
    reversion: Coefficient = 1.0
    """Λ: a number, a diagonal or a matrix."""
    volatility: Coefficient | None = None
    """Σ: a number, a diagonal or a (d_x, d_w) matrix. None is √2 for ou and 1 for brownian."""
    generator_a: Coefficient = 0.0
    """A in f = Ax + By + κ|z|: 0 or a (d_y, d_x) matrix; any number where d_x = d_y."""
    generator_b: Coefficient = -1.0
    """B: a number, a diagonal or a matrix."""
    kappa: Coefficient = 1.0
    """κ: a number, or one for each component of Y."""
    y0_widths: tuple[PositiveInt, ...] = (64, 32, 64)
    """The hidden widths of the network for Y₀."""
    y0_orthant_bits: NonNegativeInt = 0
    """The signs of this many components of X₀ select a bias in that network, so that Y₀ can jump between modes."""
    z_widths: tuple[PositiveInt, ...] = (64, 32, 512)
    """The hidden widths of the network for Z."""
    activation: Activation = "gelu"
    """The activation function of the networks."""
    dropout: Fraction = 0.2
    """The dropout rate of the networks in training."""
    head_scale: PositiveFloat = 1.0
    """Scales the initial weights of the Z network's last layer. A small value starts from samples with little noise."""
    alpha: Fraction = 0.0
    """Above 0, trains as an encoder-decoder on the input α·data + (1 - α)·noise."""
    encoder_widths: tuple[PositiveInt, ...] | None = None
    """The hidden widths of a learned encoder. With None, the input is used directly or through a fixed projection."""
    y0_network: Network = "mlp"
    """The architecture of the network for Y₀. conv and unet output pixels, so they need images and code_size 0."""
    z_network: Network = "mlp"
    """The architecture of the network for Z. Only an mlp takes the fastest route."""
    y0_channels: PositiveInt = 32
    """The width of a conv or unet network for Y₀."""
    z_channels: PositiveInt = 16
    """The width of a conv or unet network for Z."""
    code_size: int = 0
    """Above 0, Y is an image's latent code of this length, in an autoencoder that is trained jointly.
    Unless it is given, a preset lowers it for plain images."""
    code_channels: PositiveInt = 32
    """The width of the autoencoder."""
    code_depth: PositiveInt = 1
    """The number of residual blocks at each level of the decoder."""
    decoder: Literal["additive", "modulated", "denoising"] = "additive"
    """How the decoder turns noise into detail: it adds it to its activations, scales them by it, or denoises it in
    several passes. Unless it is given, a preset selects denoising for photographs."""
    conditional: bool = False
    """Conditions the model on the class of labelled data, so that samples can be drawn by label."""
    class_names: tuple[str, ...] = ()
    """The name of each class of a conditional model. Training takes them from the data."""
    is_field: bool = False
    """Samples of shape (channels, height, width) are values in any units, and not pixels."""
    context_size: NonNegativeInt = 0
    """Above 0, the length of the continuous vector on which each sample is conditioned."""
    latent_shape: tuple[PositiveInt, ...] = ()
    """The shape of a custom autoencoder's latent, which is then Y. code_size has no effect."""
    autoencoder_checksum: int | None = None
    """The CRC-32 of that autoencoder's weights."""

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3 and not self.is_field

    @property
    def has_frozen_autoencoder(self) -> bool:
        return bool(self.latent_shape)

    @property
    def is_y_pixels(self) -> bool:
        return self.is_image and not self.has_latent and not self.has_frozen_autoencoder

    @property
    def has_latent(self) -> bool:
        """Whether Y is the latent of the built-in autoencoder."""
        return self.code_size > 0 and self.is_image and not self.has_frozen_autoencoder

    @property
    def has_denoising_decoder(self) -> bool:
        return self.has_latent and self.decoder == "denoising"

    @property
    def d_data(self) -> int:
        """The number of values in one sample."""
        return math.prod(self.shape)

    @property
    def y_shape(self) -> tuple[int, ...]:
        """The shape of Y before it is flattened."""
        if self.has_latent:
            return (self.code_size,)
        return self.latent_shape or self.shape

    @property
    def d_y(self) -> int:
        return math.prod(self.y_shape)

    @property
    def n_steps(self) -> int:
        """N, from `times` if it is given and else from `time_steps`."""
        return self.time_steps if self.times is None else len(self.times) - 1

    @property
    def y0_layers(self) -> tuple[int, ...]:
        """The widths of an MLP for Y₀, from its input to its output."""
        condition_size = CLASS_EMBEDDING_SIZE if self.conditional else self.context_size
        return (self.d_x + condition_size, *self.y0_widths, self.d_y)

    @property
    def has_condition(self) -> bool:
        return self.conditional or self.context_size > 0

    @property
    def supports_orthants(self) -> bool:
        """They need a hidden layer. An encoder needs a Y₀ that is continuous in X₀."""
        return self.y0_network == "mlp" and bool(self.y0_widths) and self.alpha == 0

    @property
    def orthant_bit_count(self) -> int:
        """The value of `y0_orthant_bits` that applies."""
        return min(self.y0_orthant_bits, self.d_x) if self.supports_orthants else 0

    @property
    def z_layers(self) -> tuple[int, ...]:
        """The widths of an MLP for Z. Its input is that of the network for Y₀, followed by the time."""
        return (self.y0_layers[0] + 1, *self.z_widths, self.d_y * self.d_w)

    @property
    def encoder_layers(self) -> tuple[int, ...]:
        """The widths of the learned encoder, or () if there is none."""
        if self.encoder_widths is None:
            return ()
        return (self.d_y, *self.encoder_widths, self.d_x)

    def estimate_path_bytes(self, path_count: int, training: bool = True) -> int:
        """Returns a rough upper bound on the working memory of `path_count` paths, excluding the weights."""
        values_per_step = _TENSORS_PER_Z_LAYER * sum(self.z_layers[:-1]) + _TENSORS_PER_INCREMENT * self.d_w
        head_values = 2 * self.d_w * self.z_layers[-2]
        y0_values = _TENSORS_PER_Y0_LAYER * sum(self.y0_layers)
        dense_bytes = torch.float32.itemsize * (self.n_steps * values_per_step + head_values + y0_values)
        if not training:
            dense_bytes //= 2
        if self.has_frozen_autoencoder and not training:
            dense_bytes += _TENSORS_PER_DECODED_SAMPLE * torch.float32.itemsize * self.d_data
        grid_shape = self.latent_shape or self.shape
        convolution_values = self._count_convolution_channels(path_count, training) * math.prod(grid_shape[1:])
        return path_count * (dense_bytes + _BYTES_PER_CONVOLUTION_VALUE * convolution_values)

    def _count_convolution_channels(self, path_count: int, training: bool) -> int:
        channel_count = 0
        if self.y0_network != "mlp":
            channel_count += self.y0_channels
        if self.z_network != "mlp":
            chunk_steps = min(self.n_steps, count_chunk_steps(path_count, self.d_y, self.d_w))
            channel_count += self.z_channels * chunk_steps
        if self.has_latent and not training:
            channel_count += 2 * self.code_channels if self.has_denoising_decoder else self.code_channels
        return channel_count

    def validate(self) -> None:
        """Raises a ValueError that names the first field that is out of range or conflicts with another."""
        validate_fields(self)
        _validate_sizes(self)
        _validate_combinations(self)
        _validate_times(self.times)
        _validate_coefficients(self)


def _validate_sizes(config: ModelConfig) -> None:
    shape = config.shape
    require(1 <= len(shape) <= 3, f"shape must be (channels, height, width), (T, d) or (d,), not {shape}")

    step_count = config.n_steps
    require(step_count <= _MAX_TIME_STEPS, f"time_steps must be at most {_MAX_TIME_STEPS:,}, not {step_count:,}")

    layer_counts = {
        "y0_widths": len(config.y0_widths),
        "z_widths": len(config.z_widths),
        "encoder_widths": len(config.encoder_widths or ()),
        "code_depth": config.code_depth,
    }
    for name, count in layer_counts.items():
        require(count <= _MAX_LAYER_COUNT, f"{name} may give at most {_MAX_LAYER_COUNT:,} layers, not {count:,}")

    max_width = max(*config.y0_layers, *config.z_layers, *config.encoder_layers)
    require(
        max_width <= _MAX_LAYER_WIDTH,
        f"a layer may be at most {_MAX_LAYER_WIDTH:,} wide, not {max_width:,}: lower the widths, d_x or d_w",
    )

    bit_count = config.y0_orthant_bits
    require(bit_count <= _MAX_ORTHANT_BITS, f"y0_orthant_bits must be at most {_MAX_ORTHANT_BITS}, not {bit_count}")

    code_size = config.code_size
    require(code_size == 0 or code_size > 1, f"code_size must be 0 or at least 2, not {code_size}")


def _validate_combinations(config: ModelConfig) -> None:
    if config.y0_network != "mlp" or config.z_network != "mlp":
        require(not config.has_latent, "conv and unet networks output pixels: use --preset unet, or --code-size 0")
        y_shape = config.y_shape
        require(len(y_shape) == 3, f"conv and unet networks need images or fields, not vectors of shape {y_shape}")
    if config.is_field:
        require(len(config.shape) == 3, f"is_field needs the shape (channels, height, width), not {config.shape}")
    if config.context_size > 0:
        require(not config.conditional, "--context excludes --conditional: append one-hot classes to the context")
        require(config.alpha == 0, f"--context needs an alpha of 0, not {config.alpha}")
    require(
        config.conditional == bool(config.class_names),
        "class_names must be given if and only if conditional is True",
    )
    if config.encoder_widths is not None:
        require(config.alpha > 0, "encoder_widths needs an alpha above 0")
    if config.process != "ou":
        require(config.reversion == 1.0, f"reversion applies only to process='ou', not {config.process!r}")


def _validate_times(times: tuple[float, ...] | None) -> None:
    if times is None:
        return
    is_increasing = all(earlier < later < math.inf for earlier, later in pairwise(times))
    require(len(times) > 1 and times[0] == 0 and is_increasing, f"times must rise from 0, not {times}")


def _validate_coefficients(config: ModelConfig) -> None:
    d_x = config.d_x
    d_y = config.d_y
    _validate_coefficient("reversion", config.reversion, [(d_x,), (d_x, d_x)])
    if config.volatility is not None:
        _validate_coefficient("volatility", config.volatility, [(d_x,), (d_x, config.d_w)])
    _validate_coefficient("generator_a", config.generator_a, [(d_y, d_x)])
    _validate_coefficient("generator_b", config.generator_b, [(d_y,), (d_y, d_y)])
    _validate_coefficient("kappa", config.kappa, [(d_y,)])


def _validate_coefficient(name: str, value: Coefficient, allowed_shapes: list[tuple[int, ...]]) -> None:
    requirement = f"{name} must be a number or have the shape {' or '.join(map(str, allowed_shapes))}"
    try:
        tensor = torch.as_tensor(value, dtype=torch.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{requirement}: {error}") from error
    require(tensor.dim() == 0 or tensor.shape in allowed_shapes, f"{requirement}, not {tuple(tensor.shape)}")
    require(bool(tensor.isfinite().all()), f"{name} must be finite")
