"""What a run computes (`TrainSettings`, stored with the run), and the options of one launch (`RunOptions`)."""

import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field
from torch import Tensor

from ..backends import Backend
from ..data import DataSettings
from ..euler import Precision
from ..model import ModelConfig, file_format
from ..model.config import require
from ..model.constraints import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    validate_fields,
)
from ..model.labels import describe_labels

PrecisionChoice = Literal["auto", "full", "half", "int8"]
BatchSize = Annotated[int, Field(ge=2)]  # the unbiased MMD needs a pair
SECTION_NAMES = ("data", "model", "loss")
_FEATURE_START_FRACTION = 0.6  # about a fifth of the time, since a step with the feature MMD is slower


@dataclass(frozen=True)
class LossSettings:
    """The loss: MMD² between samples and data, and its auxiliary terms."""

    kernel: Literal["multiscale", "rbf", "laplace", "imq", "energy", "polynomial", "custom"] = "multiscale"
    """The MMD's kernel. custom stands for a function, which is passed in Python."""
    bandwidths: tuple[PositiveFloat, ...] | None = None
    """The kernel's bandwidths, in the units of Y. With None, the relative bandwidths apply."""
    relative_bandwidths: tuple[PositiveFloat, ...] | None = None
    """Bandwidths as multiples of the RMS distance between data points. With None, the kernel's defaults apply."""
    estimator: Literal["unbiased", "biased"] = "unbiased"
    """The unbiased MMD excludes each point's pair with itself, and can be negative."""
    clip_pixels: bool = False
    """Clamps generated pixels to their range before the loss, as sampling does, which gives uniform backgrounds."""
    global_mmd: bool = False
    """One MMD over the batches of all ranks, instead of the mean of the per-rank MMDs."""
    beta: NonNegativeFloat | None = None
    """The weight of the MSE when alpha is above 0. With None it is 1, or 0.003 for a latent, whose MMD is small."""
    class_contrast: NonNegativeFloat = 0.0
    """Conditional model: the weight of a term that separates each class from the others, at some cost in diversity."""
    patch_sizes: tuple[PositiveInt, ...] = ()
    """For images, adds an MMD between square patches for each of these side lengths."""
    patch_weight: NonNegativeFloat = 1.0
    """The weight of each patch MMD."""
    feature_weight: NonNegativeFloat = 0.0
    """For images, the weight of an MMD between their texture features."""
    texture_weight: NonNegativeFloat = 5.0
    """Latent model: the weight of the reconstruction loss on texture features, relative to that on pixels."""
    grain_spread: Fraction = 0.6
    """Latent model: the diversity weight, which rewards decodings that differ. 0 gives smooth images, near 1 rough."""
    code_noise: NonNegativeFloat = 0.15
    """Latent model: the noise added to a latent while the decoder trains, so that nearby latents decode well too."""
    local_mmd: bool = False
    """Latent model: narrows the kernel to each path's nearest latents, and normalises each path's gradient."""
    repulsion: PositiveFloat = 1.0
    """With the local MMD, the weight of the paths' repulsion. Below 1, fewer samples are shapeless, but a small data
    set is copied."""
    kept_codes: PositiveInt = 2048
    """Latent model: the MMD compares samples with a queue of this many latents, from the latest images."""
    feature_extractor: str | None = None
    """For images, a timm model on the Hugging Face hub or in a directory, such as timm/resnet18.a1_in1k. The run then
    ends by training the BSDE and the decoder on an MMD in its features. Needs the extra pretrained."""
    feature_start: NonNegativeInt | None = None
    """The step at which that phase begins. With None, 0 for --init-from, and otherwise 60% of the steps."""
    feature_batch: BatchSize = 96
    """The samples in a step of that phase, on each rank."""

    @property
    def has_detail_terms(self) -> bool:
        return bool(self.patch_sizes or self.feature_weight)

    def uses_repulsion(self, config: ModelConfig) -> bool:
        """A `repulsion` below 1 would narrow a conditional distribution, and any distribution under a wide kernel."""
        return config.has_latent and self.local_mmd and self.kernel == "laplace" and not config.has_condition

    def validate(self) -> None:
        """Raises a ValueError that names the first setting out of range."""
        validate_fields(self)


@dataclass(frozen=True)
class TrainSettings:
    """What a run computes."""

    # The defaults here and in the sections are the paper's. They must not change: stored runs rely on them.
    data: DataSettings = field(default_factory=DataSettings)
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossSettings = field(default_factory=LossSettings)
    steps: PositiveInt = 300_000
    """The step at which the run ends. Raising it extends a run."""
    batch_size: BatchSize = 512
    """Samples in a step, on each rank."""
    image_batch: BatchSize = 32
    """Latent model: the images in a step, on each rank, on which the autoencoder trains. At most the batch size."""
    seed: NonNegativeInt = 0
    """Determines the initial weights, the order of the data and all noise."""
    optimizer: Literal["rmsprop", "adam", "muon"] = "rmsprop"
    """RMSprop with torch's defaults, Adam with β = (0.9, 0.99), or Muon."""
    learning_rate: PositiveFloat = 1e-4
    """The learning rate at the start of the schedule. It may change when a run resumes."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays to 0 over the run's steps. It may change when a run resumes."""
    ema_decay: Fraction = 0.0
    """The decay of the EMA of the weights, which sampling uses. 0 disables the EMA."""
    precision: PrecisionChoice = "auto"
    """The lowest precision allowed for the |Z| matmuls. auto allows all, and so selects the device's fastest.
    Any value but full also lets convolutions and Muon use bfloat16."""
    drift_samples: PositiveInt | None = None
    """Estimates the |Z| term from this many of the N time steps, in training only."""
    init_from: str | None = None
    """A run directory or a model file whose weights a new run starts from, with a new EMA and optimiser."""
    context: str | None = None
    """A .npy file with one vector for each row of the data, such as an embedding. The model is conditioned on it."""

    @property
    def describes_fields(self) -> bool:
        return self.model.is_field or self.data.layout == "fields"

    def validate(self) -> None:
        """Raises a ValueError that names the first setting out of range."""
        self.model.validate()
        self.loss.validate()
        validate_fields(self)
        start = self.loss.feature_start
        if self.loss.feature_extractor is not None and start is not None:
            require(start < self.steps, f"feature_start must be below the {self.steps:,} steps, not {start:,}")

    @property
    def phase_steps(self) -> tuple[range, range]:
        """The steps before the feature MMD begins, and those with it. Each has its own learning rate schedule."""
        start = self.loss.feature_start
        if self.loss.feature_extractor is None or start is None:
            start = self.steps
        return range(start), range(start, self.steps)

    def flatten(self) -> dict[str, Any]:
        """The settings of all sections in one dict, under the names of their flags."""
        values = vars(self.data) | vars(self.model) | vars(self.loss)
        for setting in fields(TrainSettings):
            if setting.name not in SECTION_NAMES:
                values[setting.name] = getattr(self, setting.name)
        return values

    def changed(self, **values: Any) -> Self:
        """A copy with other values for settings of any section: `PRESETS["quick"].changed(steps=100, d_x=8)`."""
        sections = {}
        for name in SECTION_NAMES:
            section = getattr(self, name)
            if isinstance(values.get(name), type(section)):  # `data` is also the name of a setting in that section
                section = values.pop(name)
            section_values = {key: values.pop(key) for key in vars(section) if key in values}
            sections[name] = replace(section, **section_values)
        return replace(self, **sections, **values)

    def fitted_to(self, values: Tensor, labels: Tensor | None = None) -> "TrainSettings":
        """A validated copy with the data's shape and class names, and a value for each auto setting of a preset."""
        settings = self.changed(
            shape=tuple(values.shape[1:]),
            class_names=_resolve_class_names(self.model, len(values), labels),
            is_field=self.describes_fields,
            init_from=self.init_from and os.path.abspath(os.path.expanduser(self.init_from)),
        )
        if settings.loss.feature_extractor is not None and settings.loss.feature_start is None:
            start = 0 if settings.init_from else round(_FEATURE_START_FRACTION * settings.steps)
            settings = settings.changed(feature_start=start)
        settings.validate()
        return settings


def _resolve_class_names(config: ModelConfig, row_count: int, labels: Tensor | None) -> tuple[str, ...]:
    if not config.conditional:
        return ()
    if labels is None:
        raise ValueError("--conditional needs labelled data, such as class subdirectories or a --label-column")
    if labels.shape != (row_count,) or labels.is_floating_point() or int(labels.min()) < 0:
        raise ValueError(f"labels must be {row_count:,} non-negative integers, not {describe_labels(labels)}")
    class_count = int(labels.max()) + 1
    if len(config.class_names) >= class_count:
        return config.class_names
    return tuple(str(label) for label in range(class_count))


@dataclass(frozen=True)
class RunOptions:
    """The options of one launch. They are not stored, and may change when a run resumes."""

    device: str = "auto"
    """cpu, cuda, cuda:1 and so on. auto is a CUDA GPU if there is one."""
    backend: Backend = "auto"
    """The backend that runs the kernels."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints. With None, one every 30 seconds, or less often if saving would take over 2%."""
    tensorboard: bool = False
    """Also logs to RUN/tensorboard. Needs pip install tensorboard."""
    cuda_graphs: bool = True
    """On a single GPU, replays the step as one CUDA graph."""
    rank_timeout: PositiveFloat = 600.0
    """Seconds to wait for an unresponsive rank before the job ends."""
    quiet: bool = False
    """Prints errors only."""


def resolve_precision(choice: PrecisionChoice) -> Precision:
    """The lowest precision that `choice` allows."""
    return "int8" if choice == "auto" else choice


def read_settings(path: str | os.PathLike[str]) -> TrainSettings:
    """Reads stored settings.

    Args:
        path: a JSON file, or a run directory.

    Returns:
        The settings. Those that the file omits have the paper's values.

    Example:
        >>> longer = read_settings("runs/quick").changed(steps=30_000)  # doctest: +SKIP
    """
    settings_path = Path(path)
    if settings_path.is_dir():
        settings_path /= file_format.SETTINGS_FILE
    document, _ = file_format.read_settings_file(settings_path)
    return file_format.parse_settings(TrainSettings, document, settings_path)
