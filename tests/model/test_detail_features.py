"""The patches and texture features that the detail terms of the loss compare."""

import torch

from bsdegen_fast.image.texture import TextureFeatures, sample_patches


def make_numbered_images():
    """Returns (2, 3, 5, 7) images whose values are all distinct."""
    return torch.arange(2 * 3 * 5 * 7.0).view(2, 3, 5, 7)


def test_patches_share_positions_across_inputs_and_do_not_overlap():
    images = make_numbered_images()
    patches, negated_patches = sample_patches(2, 500, images, -images)
    assert torch.equal(patches, -negated_patches)
    offsets_from_corner = patches - patches[:, :1]
    assert (offsets_from_corner == images[0, :, :2, :2].flatten()).all()
    assert patches.unique().numel() == patches.numel()


def test_patches_cover_every_position():
    images = make_numbered_images()
    corners = set()
    for _ in range(300):
        (patches,) = sample_patches(2, 5, images)
        corners.update(patches[:, 0].tolist())
    assert len(corners) == 2 * 4 * 6


def test_regional_features_depend_on_texture_more_than_position():
    noise, other_noise = torch.randn(2, 8, 1, 28, 28) / 3
    reference, same_texture, blank = TextureFeatures(noise)(noise, other_noise, torch.zeros_like(noise))
    same_texture_distance = (reference.regional - same_texture.regional).abs().mean()
    blank_distance = (reference.regional - blank.regional).abs().mean()
    assert same_texture_distance < blank_distance / 3
