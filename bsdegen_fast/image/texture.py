"""Random patches of images, and texture features. Images are (batch, C, H, W), with pixels in [−1, 1]."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..backends.eligibility import can_run_image_kernel
from ..backends.image import IMAGE
from ..euler.autograd import refuse_double_backward
from ..interfaces.image import TEXTURE_FILTER_COUNT

_FILTER_SIDE = 3
_BLACK = -1
_LOCAL_POOLING = 2  # the side, in pixels, over which a local feature is averaged

# These are set by hand.
_REGION_SIDE = 14  # the same for a regional feature, approximately
_MAX_STORED_PATCHES = 2**14
# Added to each variance, as a fraction of their mean. With less, the weakest directions dominate and speckles appear.
_WHITENING_REGULARIZATION = 0.2
_VARIANCE_EPSILON = 1e-6  # for constant images
_SQRT_EPSILON = 0.01  # bounds the derivative of the square root


def _draw_grid_indices(batch_size: int, length: int, side: int, device: torch.device) -> Tensor:
    """Returns (batch, tiles, side): each tile's indices along an axis of `length`, shifted at random for each image."""
    side = min(side, length)
    tile_count = max((length - side + 1) // side, 1)
    shifts = torch.randint(length - tile_count * side + 1, (batch_size, 1, 1), device=device)
    return shifts + torch.arange(tile_count * side, device=device).view(tile_count, side)


def sample_patches(side: int, max_count: int, *batches: Tensor) -> list[Tensor]:
    """Returns up to `max_count` flattened patches of each batch, from the same random positions.

    The batches must have equal shapes. The patches are tiles of a grid that is shifted at random for each image. They
    do not overlap, so the backward pass is deterministic.
    """
    batch_size, channels, height, width = batches[0].shape
    device = batches[0].device
    row_indices = _draw_grid_indices(batch_size, height, side, device)
    column_indices = _draw_grid_indices(batch_size, width, side, device)
    grid_height = row_indices.shape[1]
    grid_width = column_indices.shape[1]

    tiles = torch.rand(batch_size * grid_height * grid_width, device=device).argsort()[:max_count]
    tile_images = tiles // (grid_height * grid_width)
    tile_rows = tiles // grid_width % grid_height
    tile_columns = tiles % grid_width

    planes = torch.arange(batch_size * channels, device=device).view(batch_size, channels)
    rows = planes[tile_images][:, :, None] * height + row_indices[tile_images, tile_rows][:, None]  # (tiles, C, side)
    columns = column_indices[tile_images, tile_columns][:, None, None]  # (tiles, 1, 1, side)
    indices = (rows[..., None] * width + columns).flatten(1)
    return [images.flatten().gather(0, indices.flatten()).view_as(indices) for images in batches]


class PooledFeatures(NamedTuple):
    """Each field is (batch, features)."""

    local: Tensor  # averaged over 2 × 2 pixels
    regional: Tensor  # averaged over about _REGION_SIDE × _REGION_SIDE pixels


class _TextureFunction(torch.autograd.Function):
    """A convolution, a ReLU and a 2 × 2 average pooling in one pass. Only the images get a gradient."""

    @staticmethod
    def forward(ctx: Any, padded_images: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(padded_images, filters, bias)
        return IMAGE.get_module("cpp").texture_forward(padded_images, filters, bias)

    @staticmethod
    @refuse_double_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        padded_images, filters, bias = ctx.saved_tensors
        grad_images = IMAGE.get_module("cpp").texture_backward(padded_images, filters, bias, grad.contiguous())
        return grad_images, None, None


def _pad_images(images: Tensor) -> Tensor:
    """Pads with black, so that each pixel is the center of a patch."""
    return nn.functional.pad(images, [_FILTER_SIDE // 2] * 4, value=_BLACK)


def _choose_region_window(pooled_length: int) -> int:
    """Divides an axis of the local features into nearly equal regions, so that the last is not a narrow strip."""
    region_count = max(round(_LOCAL_POOLING * pooled_length / _REGION_SIDE), 1)
    return math.ceil(pooled_length / region_count)


def _flatten_and_compress(means: Tensor) -> Tensor:
    """The square root gives more weight to low-contrast textures."""
    flattened = means.permute(0, 2, 3, 1).flatten(1)
    return (flattened + _SQRT_EPSILON).sqrt()


def compute_pooled_features(images: Tensor, filters: Tensor, bias: Tensor, backend: Backend) -> PooledFeatures:
    """Averages the rectified responses of `filters`, of shape (16, C, 3, 3), at two scales."""
    padded_images = _pad_images(images)
    if can_run_image_kernel(backend, padded_images):
        filters_last = filters.movedim(0, 3).contiguous()
        local_means = _TextureFunction.apply(padded_images.contiguous(), filters_last, bias).movedim(3, 1)
    else:
        responses = nn.functional.conv2d(padded_images, filters, bias).relu_()
        local_means = nn.functional.avg_pool2d(responses, _LOCAL_POOLING, ceil_mode=True)
    window = [_choose_region_window(length) for length in local_means.shape[2:]]
    regional_means = nn.functional.avg_pool2d(local_means, window, ceil_mode=True)
    return PooledFeatures(_flatten_and_compress(local_means), _flatten_and_compress(regional_means))


class TextureFeatures(nn.Module):
    """Features of the distribution of 3 × 3 patches in each region of an image, regardless of their positions.

    A feature is a rectified random filter of whitened patches, averaged over the region: a random feature of a kernel
    mean embedding. Each call draws new filters, so that the generator cannot overfit them.
    """

    patches: Tensor
    whitening: Tensor
    mean: Tensor

    def __init__(self, images: Tensor, backend: Backend = "auto") -> None:
        super().__init__()
        self.backend = backend
        (patches,) = sample_patches(_FILTER_SIDE, _MAX_STORED_PATCHES, _pad_images(images))
        covariance = patches.cpu().double().T.cov(correction=0)
        variances, axes = torch.linalg.eigh(covariance)
        regularized_variances = variances + _WHITENING_REGULARIZATION * variances.mean() + _VARIANCE_EPSILON
        whitening = (axes * regularized_variances.rsqrt()) @ axes.T
        self.register_buffer("patches", patches, persistent=False)
        self.register_buffer("whitening", whitening.to(patches), persistent=False)
        self.register_buffer("mean", patches.mean(0), persistent=False)

    def forward(self, *batches: Tensor) -> list[PooledFeatures]:
        """Returns the features of each batch, under the same filters."""
        device = self.patches.device
        directions = nn.functional.normalize(torch.randn(TEXTURE_FILTER_COUNT, len(self.whitening), device=device))
        filters = directions @ self.whitening
        # Each filter's threshold lies halfway between the mean patch and a random patch of the data.
        patch_indices = torch.randint(len(self.patches), (TEXTURE_FILTER_COUNT,), device=device)
        random_patches = self.patches.index_select(0, patch_indices)
        bias = -(filters * (random_patches + self.mean)).sum(1) / 2
        filters = filters.view(TEXTURE_FILTER_COUNT, -1, _FILTER_SIDE, _FILTER_SIDE)
        return [compute_pooled_features(images, filters, bias, self.backend) for images in batches]
