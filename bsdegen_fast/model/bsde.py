"""BSDE-Gen (Xu, arXiv 2304.04049): a sample is the final value Y_T of an Euler scheme driven by two networks."""

import copy
import math
import os
from collections.abc import Iterator
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..euler import LinearProcess, Paths, Precision, Process, fused_euler
from ..euler.equations import Generator, mark_batch_independent
from ..euler.grid import TimeGrid
from ..euler.routes import is_stepwise
from ..tabular.schema import Schema
from ..tabular.transform import TabularTransform, read_transform
from . import dropout, networks, sampling, serialization, units
from .autoencoder import Autoencoder
from .config import ModelConfig, require
from .context import Context, ContextScaler, scale_context
from .custom_modules import CustomModules, collect_equation_modules, require_known_names
from .frozen_autoencoder import FrozenAutoencoder, resolve_autoencoder_config
from .labels import ClassEmbedding, Labels, embed_labels, resolve_labels
from .precision import measure_model_precision
from .rng import draw_normal
from .sampling import Noise


class BSDEGen(nn.Module):
    """The generative model. Y is in standard units: pixels in [−1, 1], standardised vectors, or an image's latent.

    Args:
        config: the paper's by default.
        precision, backend: as for `fused_euler`.
        parts: custom modules: `y0_net`, `z_net`, `encoder`, `process`, `generator` or a frozen `autoencoder`.

    Example:
        >>> model = BSDEGen(ModelConfig(shape=(2,), time_steps=20))
        >>> x_final, y_final = model(model.draw_x0(8))
    """

    sampling_dropout = True  # whether sampling applies the dropout that the networks were trained with
    is_trained = False  # whether the weights were loaded, or come from `train`
    has_checked_pixel_range = False  # whether images on an accelerator have been checked

    process: LinearProcess | Process
    generator: Generator
    data_offset: Tensor
    data_scale: Tensor
    root_h: Tensor  # (N, 1): the square root of each step's length. It also gives the model's device and dtype

    def __init__(
        self,
        config: ModelConfig | None = None,
        *,
        precision: Precision = "full",
        backend: Backend = "auto",
        **parts: Unpack[CustomModules],
    ) -> None:
        super().__init__()
        config = config or ModelConfig()
        if "autoencoder" in parts:
            config = resolve_autoencoder_config(config, parts["autoencoder"])
        with torch.device("cpu"):  # validation reads the coefficients, even for a model on the meta device
            config.validate()
        require_known_names(parts)
        require(config.alpha > 0 or "encoder" not in parts, "a custom encoder needs an alpha above 0")
        self.config = config
        self.precision = precision
        self._backend = backend
        self.own_parts = sorted(parts)

        self.y0_net = parts["y0_net"] if "y0_net" in parts else networks.build_y0_net(config)
        self.z_net = parts["z_net"] if "z_net" in parts else networks.build_z_net(config)
        self.process = parts["process"] if "process" in parts else networks.build_process(config)
        self.generator = parts["generator"] if "generator" in parts else networks.build_generator(config)
        self.encoder = parts["encoder"] if "encoder" in parts else networks.build_encoder(config)
        self.autoencoder = Autoencoder(config) if config.has_latent else None
        self.classes = ClassEmbedding(config.class_names) if config.conditional else None
        self.context_scaler = ContextScaler(config) if config.context_size > 0 else None
        self.frozen_autoencoder = None
        if config.has_frozen_autoencoder:
            self.frozen_autoencoder = FrozenAutoencoder(config, parts.get("autoencoder"))

        self.columns: TabularTransform | None = None  # `train` fits it to vectors. It overrides the offset and scale
        self.data_offset, self.data_scale = units.create_unit_buffers(config)
        root_lengths = torch.tensor([math.sqrt(length) for length in self.time_grid.lengths], dtype=torch.float32)
        self.root_h = nn.Buffer(root_lengths.view(-1, 1), persistent=False)
        self.register_load_state_dict_pre_hook(_prepare_for_state_dict)
        if backend != "auto":
            self.backend = backend

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("process", "generator"):  # modules inside them are trained, moved and saved with the others
            process = getattr(self, "process", None)
            generator = getattr(self, "generator", None)
            self.equation_modules = collect_equation_modules(process, generator)

    @property
    def backend(self) -> Backend:
        return self._backend

    @backend.setter
    def backend(self, backend: Backend) -> None:
        self._backend = backend
        networks.set_backend(self, backend)

    @property
    def time_grid(self) -> TimeGrid:
        return TimeGrid(self.config.n_steps, self.config.horizon, self.config.times)

    @property
    def is_stepwise(self) -> bool:
        """Whether Y takes the stepwise route, on which `precision` and `drift_samples` have no effect."""
        return is_stepwise(self.z_net, self.config.d_y * self.config.d_w, self.process, self.generator)

    # The equations

    def forward(
        self,
        x0: Tensor,
        dw: Tensor | None = None,
        drift_samples: int | None = None,
        labels: Tensor | None = None,
        dropout_keys: Tensor | None = None,
        context: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Runs the Euler scheme.

        Args:
            x0: (batch, d_x), as from `draw_x0`.
            dw: the Brownian increments, (batch, N, d_w). They are drawn when not given.
            drift_samples: as for `fused_euler`. It applies in training mode only.
            labels: a conditional model's class indices, (batch,). They are drawn when not given.
            dropout_keys: `Noise.dropout`, which fixes the dropout masks in either mode.
            context: (batch, context_size) in its own units, for a model that takes one.

        Returns:
            X_T, (batch, d_x), and Y_T, (batch, d_y).
        """
        drift_samples = drift_samples if self.training else None
        return self._solve(x0, dw, labels, dropout_keys, context, drift_samples=drift_samples)

    def paths(
        self,
        x0: Tensor,
        dw: Tensor | None = None,
        labels: Tensor | None = None,
        dropout_keys: Tensor | None = None,
        context: Tensor | None = None,
    ) -> Paths:
        """Returns X, Y and Z at every time, with gradients. The arguments are those of `forward`."""
        return self._solve(x0, dw, labels, dropout_keys, context, return_paths=True)

    def _solve(
        self,
        x0: Tensor,
        dw: Tensor | None,
        labels: Tensor | None,
        dropout_keys: Tensor | None,
        context: Tensor | None,
        **options: Any,
    ) -> Any:
        config = self.config
        batch = x0.shape[0]  # unlike len(), a shape stays symbolic under tracing
        if x0.shape[1:] != (config.d_x,):
            raise ValueError(f"x0 must be (batch, {config.d_x}), not {tuple(x0.shape)}")
        if dw is None:
            dw = self.draw_increments(batch)
        expected_dw_shape = (batch, config.n_steps, config.d_w)
        if dw.shape != expected_dw_shape:
            raise ValueError(f"dw must be {expected_dw_shape}, not {tuple(dw.shape)}")
        if dropout_keys is not None and dropout_keys.shape != (batch,):
            raise ValueError(f"dropout_keys must be ({batch},), not {tuple(dropout_keys.shape)}")

        embedding = embed_labels(self.classes, labels, batch)
        scaled_context = scale_context(self.context_scaler, context, batch)
        condition = scaled_context if embedding is None else embedding
        y0 = self.compute_y0(x0, condition, dropout_keys)
        z_net, condition = dropout.bind_keys(self.z_net, condition, dropout_keys)
        return fused_euler(
            x0,
            y0,
            z_net,
            dw,
            context=condition,
            process=mark_batch_independent(self.process),
            generator=self.generator,
            horizon=config.horizon,
            times=config.times,
            precision=self.precision,
            backend=self._backend,
            **options,
        )

    def compute_y0(self, x0: Tensor, context: Tensor | None, dropout_keys: Tensor | None) -> Tensor:
        """Returns Y₀, (batch, d_y). `context` is the class embedding or the scaled context, if there is one."""
        inputs = x0 if context is None else torch.cat([x0, context], dim=1)
        y0 = dropout.run_y0_net(self.y0_net, inputs, dropout_keys).flatten(1)
        if y0.shape[1] != self.config.d_y:
            raise ValueError(f"y0_net must return {self.config.d_y} values per row, not {y0.shape[1]}")
        return y0

    def draw_x0(self, count: int, rng: torch.Generator | None = None) -> Tensor:
        """Draws X₀, (count, d_x), from the initial distribution of the process."""
        return self.process.start(draw_normal((count, self.config.d_x), self.root_h, rng))

    def draw_increments(self, count: int, rng: torch.Generator | None = None) -> Tensor:
        """Draws the Brownian increments ΔW, (count, N, d_w)."""
        shape = (count, self.config.n_steps, self.config.d_w)
        return draw_normal(shape, self.root_h, rng).mul_(self.root_h)

    def draw_dropout_keys(self, count: int, rng: torch.Generator | None = None) -> Tensor | None:
        """Draws the keys of the dropout masks, (count,). Returns None if the model samples without dropout."""
        if self.sampling_dropout and (dropout.has_dropout(self.y0_net) or dropout.has_dropout(self.z_net)):
            return draw_normal((count,), self.root_h, rng)
        return None

    def encode(self, y: Tensor) -> Tensor:
        """Returns X₀ from the noised input αy + (1 − α)ε, for y of shape (batch, d_y) in standard units."""
        if self.encoder is None:
            raise ValueError("this model has no encoder: its alpha is 0")
        noised = torch.lerp(torch.randn_like(y), y, self.config.alpha)
        return self.process.start(self.encoder(noised))

    def without_z(self) -> "BSDEGen":
        """Returns a copy whose Z is 0, which shows the effect of the network for Y₀ alone."""
        ablated = copy.deepcopy(self)
        ablated.z_net = networks.build_zero_z_net(self.config, like=self.root_h)
        return ablated

    # Conversion between data and Y: see units.py

    @property
    def schema(self) -> Schema:
        """The columns of the table that the model was trained on, or () for other data."""
        return () if self.columns is None else self.columns.schema

    def fit_units(self, values: Tensor, context: Tensor | None = None) -> None:
        """Fits the standard units of vectors, fields, frozen latents and contexts to training data, (count, ...)."""
        units.fit_units(self, values)
        if self.context_scaler is not None and context is not None:
            self.context_scaler.fit_units(context)

    def standardize(self, values: Tensor) -> Tensor:
        """Converts data, (batch, *shape), to flat rows in standard units. Images are uint8 or lie in [0, 1]."""
        return units.standardize_data(self, values)

    def to_standard(self, values: Tensor) -> Tensor:
        """Converts data, (batch, *shape), to Y: standardises it, and encodes it if the model has a latent."""
        return units.convert_to_y(self, values)

    def to_data(
        self, y: Tensor, noise: Tensor | None = None, *, seed: int | None = None, labels: Tensor | None = None
    ) -> Tensor:
        """Converts Y to data, (batch, *shape): images in [0, 1], vectors in their original units.

        A latent is decoded with the decoder noise `noise`, or with noise from `seed` or else from torch's generator.
        A table is returned as numbers, for the classes `labels` or else class 0. `sample` returns a data frame.
        """
        return units.convert_to_data(self, y, noise, seed, labels)

    # Sampling: see sampling.py

    def sample(
        self,
        n: int | None = None,
        seed: int | None = None,
        labels: Labels | None = None,
        *,
        context: Context | None = None,
        noise: Noise | None = None,
    ) -> Any:
        """Draws samples, without autograd.

        Args:
            n: the number of samples. With None, one for each context.
            seed: fixes the noise. With None, the noise comes from torch's generator.
            labels: one class for all samples or one for each. With None, classes are as frequent as in the data.
            context: one context for all samples, (k,), or one for each, (n, k).
            noise: replaces the other arguments. See `draw_noise`.

        Returns:
            (n, *shape) on the model's device: images in [0, 1], or vectors in the data's units. For a model that
            was trained on a table, a pandas data frame.
        """
        return sampling.draw_samples(self, n, seed, labels, context, noise)

    def sample_chunks(
        self, n: int, seed: int | None = None, labels: Labels | None = None, *, context: Context | None = None
    ) -> Iterator[Tensor]:
        """Yields the samples of `sample` in chunks, in memory that does not grow with n."""
        return sampling.iterate_sample_chunks(self, n, seed, labels, context)

    def export_chunks(
        self, n: int, seed: int = 0, labels: Labels | None = None, *, context: Context | None = None
    ) -> Iterator[Tensor]:
        """Yields the same chunks on the CPU, in a file's dtype: uint8 images, float32 vectors or float64 rows."""
        return sampling.iterate_export_chunks(self, n, seed, labels, context)

    def draw_noise(
        self, n: int, seed: int | None = None, labels: Labels | None = None, *, context: Context | None = None
    ) -> Noise:
        """Draws the noise of `sample(n, seed, labels, context=context)`."""
        return sampling.draw_noise(self, n, seed, labels, context)

    def checked_labels(self, labels: Labels | None, count: int) -> Tensor | None:
        """Converts the labels of `sample` to those of `forward`: (count,) class indices on the model's device."""
        return resolve_labels(self.classes, labels, count)

    @property
    def chunk_size(self) -> int:
        """The number of samples that are computed at once."""
        return sampling.compute_chunk_size(self.config)

    # See precision.py and serialization.py

    def running_precision(self, batch: int) -> Precision:
        """Returns the format of the |Z| matmuls for `batch` paths. It may be finer than `precision`.

        It is measured on the current weights and fixed noise: with gradients in training mode, else as in `sample`.
        """
        return measure_model_precision(self, batch)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights and the configuration to one safetensors file. `load` needs the custom modules again."""
        serialization.save_model(self, path, model_class=BSDEGen)


def _prepare_for_state_dict(model: BSDEGen, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Runs before `load_state_dict`. The column transform must exist before its state can be loaded."""
    model.is_trained = True
    model.columns = read_transform(state_dict, prefix)
