"""The loss of a run with a feature extractor. Its last phase trains the BSDE and the decoder together."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..model.convolutional import ImageDecoder
from ..model.units import convert_to_float
from .batches import BatchSampler
from .config import TrainSettings
from .context_features import ContextFeatures
from .feature_extractor import FeatureExtractor, check_extractor
from .feature_mmd import FeatureMMD
from .latent_loss import LatentLoss
from .objective import FEATURE_MMD_TERM, LossTerms
from .paper_loss import BSDELoss
from .seeding import RandomStream, fork_seeded_rng
from .stripes import decay_periodic_weights

_MAX_REFERENCE_IMAGES = 8192  # more would take a noticeable part of a run on a CPU
_CONDITION_RMS_DISTANCE = 1.0  # of the labels' or contexts' features, beside summaries whose RMS distance is √2
_LABEL_FEATURE_COUNT = 16
_CHECKED_IMAGE_COUNT = 2

# In the last phase, the latent model's own terms only keep the encoder and the queue consistent with the decoder.
_LATENT_BATCH_DIVISOR = 4
_MIN_LATENT_ROWS = 2  # in each group
_MIN_LATENT_PATHS = 16
_FEATURE_WEIGHT = 0.1  # of the feature MMD beside those terms. On CIFAR-10 they then cost no quality
_PERIODIC_WEIGHT_DECAY = 0.1  # in a step at the run's full learning rate. Set by hand, to act within about 100 steps


class FeatureLoss(nn.Module):
    """The terms of `base_loss`, and the feature MMD in the last phase."""

    def __init__(
        self, base_loss: BSDELoss, extractor: FeatureExtractor, settings: TrainSettings, batches: BatchSampler
    ) -> None:
        super().__init__()
        self.base_loss = base_loss
        self.is_active = False
        self._settings = settings
        self._batches = batches
        self._extractors = (extractor,)  # a tuple does not register a submodule, which DDP would synchronise
        model = base_loss.model
        check_extractor(extractor, convert_to_float(model, batches.values[:_CHECKED_IMAGE_COUNT]))

        device = batches.values.device
        if model.context_scaler is not None:
            self.context_features = ContextFeatures(model.config, _CONDITION_RMS_DISTANCE).to(device)
        if model.classes is not None:
            directions = nn.init.orthogonal_(torch.empty(len(model.classes.names), _LABEL_FEATURE_COUNT))
            label_features = nn.functional.normalize(directions, dim=1) * _CONDITION_RMS_DISTANCE / 2**0.5
            self.label_features = nn.Buffer(label_features.to(device), persistent=False)

    @cached_property
    def _feature_mmd(self) -> FeatureMMD:
        """It depends on the run's seed alone, so a checkpoint need not store it, and all ranks have the same."""
        model = self.base_loss.model
        with fork_seeded_rng(self._batches.values.device, self._settings.seed, RandomStream.REFERENCE):
            values, labels, context = self._batches.draw_examples(_MAX_REFERENCE_IMAGES)
            images = convert_to_float(model, values)
            return FeatureMMD(self._extractors[0], images, self._embed_condition(labels, context), model.backend)

    def _embed_condition(self, labels: Tensor | None, context: Tensor | None) -> Tensor | None:
        scaler = self.base_loss.model.context_scaler
        if scaler is not None:
            return self.context_features(scaler(context))
        return None if labels is None else self.label_features[labels]

    def select_phase(self, completed_steps: int) -> None:
        """Call it before each step."""
        self.is_active = completed_steps >= self._settings.phase_steps[1].start

    def decay_weights(self, lr_factor: float) -> None:
        """Call it after each optimiser step, with the schedule's multiplier of the learning rate."""
        autoencoder = self.base_loss.model.autoencoder
        if self.is_active and autoencoder is not None and isinstance(autoencoder.synthesis, ImageDecoder):
            decay_periodic_weights(autoencoder.synthesis, _PERIODIC_WEIGHT_DECAY * lr_factor)

    def _shrink_count(self, count: int, minimum: int) -> int:
        if not (self.is_active and isinstance(self.base_loss, LatentLoss)):
            return count
        return min(max(count // _LATENT_BATCH_DIVISOR, minimum), count)

    def select_rows(self, indices: Tensor) -> Tensor:
        """Returns the part of a step's (groups, rows) that the loss reads."""
        return indices[:, : self._shrink_count(indices.shape[1], _MIN_LATENT_ROWS)]

    def forward(self, batch: Tensor, labels: Tensor | None = None, **optional_arguments: Any) -> LossTerms:
        if isinstance(self.base_loss, LatentLoss):
            optional_arguments["paths"] = self._shrink_count(self.base_loss.paths, _MIN_LATENT_PATHS)
        terms = self.base_loss(batch, labels, **optional_arguments)
        if self.is_active:
            terms[FEATURE_MMD_TERM] = _FEATURE_WEIGHT * self._compute_feature_mmd()
        return terms

    def _compute_feature_mmd(self) -> Tensor:
        model = self.base_loss.model
        count = self._settings.loss.feature_batch
        labels, context = self._batches.draw_conditions(count)
        _, y = model(model.draw_x0(count), drift_samples=self._settings.drift_samples, labels=labels, context=context)
        return self._feature_mmd.compute_loss(model.to_data(y), self._embed_condition(labels, context))
