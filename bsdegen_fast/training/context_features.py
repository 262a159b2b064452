"""The few values of a context that the MMD appends to Y, to compare joint distributions."""

import math

import torch
from torch import Tensor, nn

from ..model import ModelConfig

_MAX_FEATURE_COUNT = 16  # a projection to this many keeps a distance to about 18%, and adds little to the MMD's cost
_PROJECTION_SEED = 0  # checkpoints do not store the projection, so runs rely on this value
_RELATIVE_DISTANCE = 1.0  # the features' RMS distance over that of Y. Tuned on a bimodal problem with a known answer


class ContextFeatures(nn.Module):
    """A fixed orthogonal projection of scaled contexts, (rows, context_size), to features with the spread of Y."""

    def __init__(self, config: ModelConfig, y_rms_distance: float) -> None:
        super().__init__()
        context_size = config.context_size
        feature_count = min(context_size, _MAX_FEATURE_COUNT)
        generator = torch.Generator().manual_seed(_PROJECTION_SEED)
        projection = nn.init.orthogonal_(torch.empty(context_size, feature_count), generator=generator)
        # A scaled context has the total variance d_X, of which each direction has an equal share in expectation.
        projected_rms_distance = math.sqrt(2 * config.d_x * feature_count / context_size)
        factor = _RELATIVE_DISTANCE * y_rms_distance / projected_rms_distance
        self.projection = nn.Buffer(factor * projection, persistent=False)

    def forward(self, scaled_context: Tensor) -> Tensor:
        return scaled_context @ self.projection
