"""The *quick* features, which need no download: those of a small network with fixed random weights."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from .rows import build_standardizer, scale_pixels

# The network is heuristic. A change to it makes the quick metrics incomparable with those of stored runs.
_IMAGE_SIZE = (32, 32)
_CONVOLUTION_CHANNELS = (32, 64, 64)
_KERNEL_SIZE = (3, 3)
_VECTOR_FEATURE_COUNT = 256
_BIAS_STD = 0.25
_MAX_Z_SCORE = 5
_MEAN_STD_DIVISOR = 10  # each feature's scale includes the mean standard deviation, divided by this
_MIN_SCALE = 1e-6

# Heuristic limits on one batch.
_MAX_BATCH_ROWS = 128
_MAX_BATCH_ELEMENTS = 2**23


class QuickFeatures:
    """Extracts features of images or vectors on the device of `reference`, scaled by their spread over `reference`.

    With `is_field`, rows of shape (C, H, W) are read as vectors instead of pixels.
    """

    def __init__(self, reference: Tensor, is_field: bool = False) -> None:
        self._is_image = reference.dim() == 4 and not is_field
        self._device = reference.device
        rng = np.random.RandomState(0)  # NumPy guarantees this generator's stream in every version
        self._layers: list[tuple[Tensor, Tensor]] = []
        if self._is_image:
            in_channels = reference.shape[1]
            for out_channels in _CONVOLUTION_CHANNELS:
                self._layers.append(self._draw_layer(rng, (out_channels, in_channels, *_KERNEL_SIZE)))
                in_channels = out_channels
        else:
            self._layers.append(self._draw_layer(rng, (_VECTOR_FEATURE_COUNT, reference[0].numel())))
            self._standardize = build_standardizer(reference)

        unscaled_features = self._extract_unscaled(reference)
        std = unscaled_features.std(0)
        # The added terms keep a feature that is nearly always 0 from dominating.
        self._scale = std + std.mean() / _MEAN_STD_DIVISOR + _MIN_SCALE
        self.reference_features = unscaled_features / self._scale

    def __call__(self, values: Tensor) -> Tensor:
        return self._extract_unscaled(values) / self._scale

    def _draw_layer(self, rng: np.random.RandomState, weight_shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Returns a weight with He's initialization, and a bias."""
        fan_in = math.prod(weight_shape[1:])
        weight = torch.from_numpy(rng.standard_normal(weight_shape) * math.sqrt(2 / fan_in))
        bias = torch.from_numpy(rng.standard_normal(weight_shape[0]) * _BIAS_STD)
        return weight.float().to(self._device), bias.float().to(self._device)

    def _extract_unscaled(self, values: Tensor) -> Tensor:
        extract = self._extract_from_images if self._is_image else self._extract_from_vectors
        batch_size = min(_MAX_BATCH_ROWS, _MAX_BATCH_ELEMENTS // values[0].numel())
        batches = values.split(max(batch_size, 1))
        return torch.cat([extract(batch.to(self._device)) for batch in batches])

    def _extract_from_vectors(self, vectors: Tensor) -> Tensor:
        # Without the clamp, one outlier in a column that is nearly constant in the reference would dominate.
        z_scores = self._standardize(vectors).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        weight, bias = self._layers[0]
        return nn.functional.linear(z_scores, weight, bias).relu()

    def _extract_from_images(self, images: Tensor) -> Tensor:
        """Each channel's mean: over the image in the early layers, for texture, and by quadrant in the last."""
        hidden = nn.functional.interpolate(scale_pixels(images), _IMAGE_SIZE, mode="bilinear", antialias=True)
        hidden = hidden.to(memory_format=torch.channels_last)
        features = []
        for index, (weight, bias) in enumerate(self._layers):
            stride = 1 if index == 0 else 2
            pooled_size = 2 if index == len(self._layers) - 1 else 1
            hidden = nn.functional.conv2d(hidden, weight, bias, stride=stride, padding=1).relu_()
            features.append(nn.functional.adaptive_avg_pool2d(hidden, pooled_size).flatten(1))
        return torch.cat(features, dim=1)
