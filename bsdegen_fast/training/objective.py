"""The user's functions in a run's loss. Only training needs them, so no model holds them and no file stores them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.config import require
from ..model.labels import describe_labels
from .config import TrainSettings
from .feature_extractor import FeatureExtractor, resolve_extractor_name

LossTerms = dict[str, Tensor]
LossFunction = Callable[[Tensor, Tensor], Mapping[str, Tensor]]  # of the samples and the batch
KernelFunction = Callable[[Tensor], Tensor]  # of squared distances in the units of Y

FEATURE_MMD_TERM = "feature_mmd"
CUSTOM_KERNEL = "custom"  # the value of `LossSettings.kernel` that stands for a function
CUSTOM_EXTRACTOR = "custom"  # likewise for `LossSettings.feature_extractor`
# These have other meanings in a log.
_LOG_KEYS = ("step", "loss", "learning_rate", "seconds", "samples", FEATURE_MMD_TERM)


@dataclass(frozen=True)
class CustomObjective:
    """The arguments of `train` that change the loss. It is not a module, so nothing in it is trained or saved."""

    loss: LossFunction | None = None
    kernel: KernelFunction | None = None
    feature_extractor: FeatureExtractor | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The arguments that were given. A run records them, and resumes only with the same ones."""
        return tuple(sorted(name for name, value in vars(self).items() if value is not None))


def resolve_objective(
    settings: TrainSettings,
    loss: LossFunction | None,
    kernel: KernelFunction | None,
    feature_extractor: FeatureExtractor | str | None,
) -> tuple[TrainSettings, CustomObjective]:
    """Checks the arguments. A function in `settings.loss.kernel` moves to the objective, so the settings are JSON."""
    if kernel is None and callable(settings.loss.kernel):
        kernel = settings.loss.kernel
    if not (loss is None or callable(loss)):
        raise ValueError(f"loss must be a function of (samples, batch), not {type(loss).__name__}")
    if kernel is None:
        require(
            settings.loss.kernel != CUSTOM_KERNEL, "these settings have a custom kernel: pass it as kernel=function"
        )
    else:
        require(callable(kernel), f"kernel must be a function of r², not {kernel!r:.40}: a name goes in the settings")
        settings = settings.changed(kernel=CUSTOM_KERNEL)

    if feature_extractor is None:
        feature_extractor = settings.loss.feature_extractor
    if feature_extractor is None:
        return settings, CustomObjective(loss, kernel)
    if callable(feature_extractor):
        return settings.changed(feature_extractor=CUSTOM_EXTRACTOR), CustomObjective(loss, kernel, feature_extractor)
    require(
        isinstance(feature_extractor, str),
        f"feature_extractor must be a module or a name, not {type(feature_extractor).__name__}",
    )
    require(
        feature_extractor != CUSTOM_EXTRACTOR,
        "these settings have a custom feature extractor: pass it as feature_extractor=module",
    )
    return settings.changed(feature_extractor=resolve_extractor_name(feature_extractor)), CustomObjective(loss, kernel)


class CheckedLoss:
    """Calls a custom loss, and checks its result without waiting for the device."""

    def __init__(self, function: LossFunction) -> None:
        self._function = function
        self._names: list[str] | None = None

    def compute_terms(self, samples: Tensor, batch: Tensor, builtin_names: Collection[str]) -> LossTerms:
        terms = self._function(samples, batch)
        if not isinstance(terms, Mapping):
            raise ValueError(
                f'loss must return a dict of named terms, as {{"name": value}}, not {type(terms).__name__}'
            )
        for name, term in terms.items():
            _require_valid_term(name, term, builtin_names)

        if self._names is None:
            self._names = list(terms)
        if terms.keys() != set(self._names):
            raise ValueError(f"loss must return the same names in every step: first {self._names}, now {list(terms)}")
        return {name: terms[name].to(samples) for name in self._names}


def _require_valid_term(name: object, term: object, builtin_names: Collection[str]) -> None:
    require(isinstance(name, str), f"the names of loss's terms must be strings, not {name!r:.40}")
    if name in builtin_names or name in _LOG_KEYS:
        raise ValueError(f"loss returns a term named {name!r}, which the run already logs: choose another name")
    if not (torch.is_tensor(term) and term.dim() == 0 and term.is_floating_point()):
        raise ValueError(f"loss's term {name!r} must be a float tensor of shape (), not {describe_labels(term)}")


def require_finite_step(terms: LossTerms, model: torch.nn.Module) -> None:
    """Checks the result of a trial step, whose update a gradient that is not finite has reached."""
    for name, term in terms.items():
        require(bool(term.isfinite()), f"the loss is not finite in the first step: its term {name!r} is {float(term)}")
    is_finite = all(parameter.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
    require(is_finite, "the gradient of the loss is not finite in the first step, as that of a square root at 0 is")
