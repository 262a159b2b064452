"""Auto settings: those of a preset that a new run chooses from statistics of its images."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .config import SECTION_NAMES, TrainSettings

STATISTIC_VALUE_COUNT = 1 << 22  # a statistic of the data reads about this many of its values
_GRAY_LEVEL_COUNT = 256

# Low-entropy images use little of a long latent, and samples in its unused part decode badly. The latent size is
# (entropy in bits / _ENTROPY_SCALE)², which is fitted to MNIST and FashionMNIST.
_ENTROPY_SCALE = 375
_LATENT_SIZE_MULTIPLE = 8
_MIN_LATENT_SIZE = 16
_MAX_PHOTOGRAPH_FLAT_FRACTION = 0.25  # of neighbouring pixels that are equal
_MIN_LARGE_IMAGE_COUNT = 50_000  # the values for large data copied none of 60,000 images, and many of 2,000


class ImageStatistics(NamedTuple):
    latent_size: float  # that suits the images' entropy
    are_photographs: bool
    image_count: int


def compute_image_statistics(values: Tensor) -> ImageStatistics:
    """For data other than images, the result makes every rule choose its default."""
    if values.dim() != 4 or values.numel() == 0:
        return ImageStatistics(math.inf, are_photographs=False, image_count=0)
    frequencies = _compute_difference_frequencies(values)
    entropy_bits = float(torch.special.entr(frequencies).sum()) / math.log(2) * values[0].numel()
    latent_size = _LATENT_SIZE_MULTIPLE * math.ceil((entropy_bits / _ENTROPY_SCALE) ** 2 / _LATENT_SIZE_MULTIPLE)
    has_color = values.shape[1] > 1
    are_photographs = has_color or float(frequencies[0]) < _MAX_PHOTOGRAPH_FLAT_FRACTION
    return ImageStatistics(max(latent_size, _MIN_LATENT_SIZE), are_photographs, len(values))


def _compute_difference_frequencies(images: Tensor) -> Tensor:
    """The relative frequency of each difference between neighbouring pixels, in gray levels modulo 256."""
    stride = max(images.numel() // STATISTIC_VALUE_COUNT, 1)
    pixels = images[::stride].cpu()
    if pixels.dtype != torch.uint8:
        pixels = (255 * pixels).round()
    levels = pixels.long().flatten()
    differences = (levels - levels.roll(1)) % _GRAY_LEVEL_COUNT
    return differences.bincount() / len(levels)


@dataclass(frozen=True)
class Auto:
    """The rule for one auto setting.

    Args:
        default: the value unless one of the cases below applies.
        for_photographs: the value for images in colour or with few flat areas.
        with_extractor: the value for a run with a feature extractor, whatever its images.
        for_large_data: the value for many images that are not photographs, with no extractor, classes or context.
        is_latent_size: lowers `default` to the latent size that suits the images' entropy.
    """

    default: Any
    for_photographs: Any = None
    with_extractor: Any = None
    for_large_data: Any = None
    is_latent_size: bool = False

    def choose_value(self, statistics: ImageStatistics, has_extractor: bool, has_condition: bool) -> Any:
        if has_extractor and self.with_extractor is not None:
            return self.with_extractor
        if self.is_latent_size:
            return int(min(self.default, statistics.latent_size))
        if statistics.are_photographs and self.for_photographs is not None:
            return self.for_photographs
        is_large = statistics.image_count >= _MIN_LARGE_IMAGE_COUNT and not statistics.are_photographs
        if is_large and not (has_extractor or has_condition) and self.for_large_data is not None:
            return self.for_large_data
        return self.default

    def __str__(self) -> str:
        if self.is_latent_size:
            return f"auto, at most {self.default}"
        large_data_case = f"from {_MIN_LARGE_IMAGE_COUNT:,} non-photographic images with no extractor or condition"
        cases = {
            "with a feature extractor": self.with_extractor,
            "for photographs": self.for_photographs,
            large_data_case: self.for_large_data,
        }
        descriptions = [f"{value} {case}" for case, value in cases.items() if value is not None]
        return f"auto, {', '.join(descriptions)} and otherwise {self.default}"


@dataclass(frozen=True)
class AutoTrainSettings(TrainSettings):
    """Settings with rules that `fitted_to` resolves. Until then, each auto setting holds its rule's default."""

    auto: Mapping[str, Auto] = field(default_factory=dict, compare=False)

    def changed(self, **values: Any) -> Self:
        """An `Auto` value adds a rule. Any other value, or a whole section, replaces the rules of what it sets."""
        assigned_names = set(values)
        for name in SECTION_NAMES:
            if isinstance(values.get(name), type(getattr(self, name))):
                assigned_names.update(vars(values[name]))
        rules = {name: rule for name, rule in self.auto.items() if name not in assigned_names}
        for name, value in values.items():
            if isinstance(value, Auto):
                rules[name] = value
                values[name] = value.default
        return super().changed(**values, auto=rules)

    def fitted_to(self, values: Tensor, labels: Tensor | None = None) -> TrainSettings:
        settings = TrainSettings(**{setting.name: getattr(self, setting.name) for setting in fields(TrainSettings)})
        rules = get_auto_rules(self)
        if rules and not self.describes_fields:
            statistics = compute_image_statistics(values)
            has_extractor = self.loss.feature_extractor is not None
            has_condition = self.model.has_condition
            choices = {
                name: rule.choose_value(statistics, has_extractor, has_condition) for name, rule in rules.items()
            }
            settings = settings.changed(**choices)
        return settings.fitted_to(values, labels)


def get_auto_rules(settings: TrainSettings) -> dict[str, Auto]:
    """The rules that apply. One does not if `dataclasses.replace` has given its setting another value."""
    if not isinstance(settings, AutoTrainSettings):
        return {}
    values = settings.flatten()
    return {name: rule for name, rule in settings.auto.items() if values[name] == rule.default}
