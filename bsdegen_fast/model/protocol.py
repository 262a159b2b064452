"""The type of the model in the modules that `BSDEGen` delegates to, which therefore need not import it."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..euler import LinearProcess, Precision, Process
from ..euler.equations import Generator
from ..euler.grid import TimeGrid
from ..tabular.schema import Schema
from ..tabular.transform import TabularTransform
from .autoencoder import Autoencoder
from .config import ModelConfig
from .context import Context, ContextScaler
from .frozen_autoencoder import FrozenAutoencoder
from .labels import ClassEmbedding, Labels


class Model(Protocol):
    """An `nn.Module` with these members of `BSDEGen`, which documents them."""

    config: ModelConfig
    precision: Precision
    own_parts: list[str]
    training: bool
    has_checked_pixel_range: bool

    z_net: nn.Module
    process: LinearProcess | Process
    generator: Generator
    encoder: nn.Module | None
    autoencoder: Autoencoder | None
    frozen_autoencoder: FrozenAutoencoder | None
    context_scaler: ContextScaler | None
    classes: ClassEmbedding | None
    columns: TabularTransform | None

    data_offset: Tensor
    data_scale: Tensor
    root_h: Tensor

    @property
    def backend(self) -> Backend: ...
    @property
    def schema(self) -> Schema: ...
    @property
    def time_grid(self) -> TimeGrid: ...
    @property
    def is_stepwise(self) -> bool: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...
    def encode(self, y: Tensor) -> Tensor: ...
    def compute_y0(self, x0: Tensor, context: Tensor | None, dropout_keys: Tensor | None) -> Tensor: ...
    def draw_x0(self, count: int, rng: torch.Generator | None = None) -> Tensor: ...
    def draw_increments(self, count: int, rng: torch.Generator | None = None) -> Tensor: ...
    def draw_dropout_keys(self, count: int, rng: torch.Generator | None = None) -> Tensor | None: ...
    def to_data(self, y: Tensor, noise: Tensor | None = None, *, labels: Tensor | None = None) -> Tensor: ...
    def sample_chunks(
        self, n: int, seed: int | None = None, labels: Labels | None = None, *, context: Context | None = None
    ) -> Iterator[Tensor]: ...
