"""A weight decay that stops a decoder from drawing stripes, which a strided feature extractor hardly penalises.

An upsampling layer has separate weights for each pixel of a 2 × 2 block. A constant input gives a constant output only
if their sums are equal for all four pixels.
"""

import torch
from torch import Tensor

from ..image.convolution import Upsample
from ..model.convolutional import PIXELS_PER_BLOCK, ImageDecoder


def _equalize_pixel_sums(
    weight: Tensor, pixel_axes: tuple[int, ...], tap_axes: tuple[int, ...], fraction: float
) -> None:
    pixel_means = weight.mean(tap_axes, keepdim=True)
    weight -= fraction * (pixel_means - pixel_means.mean(pixel_axes, keepdim=True))


@torch.no_grad()
def decay_periodic_weights(decoder: ImageDecoder, fraction: float) -> None:
    """Removes `fraction` of the part of each weight that turns a constant input into a periodic output."""
    for layer in decoder.modules():
        if isinstance(layer, Upsample):
            # (in channels, out channels, tap y, pixel y, tap x, pixel x)
            weight = layer.weight.unflatten(3, (2, 2)).unflatten(2, (2, 2))
            _equalize_pixel_sums(weight, pixel_axes=(3, 5), tap_axes=(2, 4), fraction=fraction)

    head = decoder.head  # its output channels are (image channels, pixels)
    assert head.bias is not None
    head_weight = head.weight.unflatten(0, (-1, PIXELS_PER_BLOCK))
    _equalize_pixel_sums(head_weight, pixel_axes=(1,), tap_axes=(3, 4), fraction=fraction)
    _equalize_pixel_sums(head.bias.view(-1, PIXELS_PER_BLOCK, 1), pixel_axes=(1,), tap_axes=(2,), fraction=fraction)
