"""Finds the settings that have no effect, given the values of the others."""

from collections.abc import Iterator

from ..model import ModelConfig
from .config import TrainSettings
from .objective import CUSTOM_KERNEL

_LATENT_SETTINGS = (
    "image_batch",
    "code_channels",
    "code_depth",
    "decoder",
    "texture_weight",
    "grain_spread",
    "code_noise",
    "local_mmd",
    "kept_codes",
)
_PIXEL_SETTINGS = ("code_size", "clip_pixels", "patch_sizes", "patch_weight", "feature_weight")
_IMAGE_SETTINGS = (*_PIXEL_SETTINGS, "color", "background", "value_range")

_UnusedGroup = tuple[tuple[str, ...], str]  # the names of settings, and the reason why they have no effect


def find_unused_settings(settings: TrainSettings) -> dict[str, str]:
    """Maps the name of each setting that has no effect to the reason."""
    reasons: dict[str, str] = {}
    for names, reason in (*_find_unused_by_data(settings.model), *_find_unused_by_options(settings)):
        reasons |= dict.fromkeys(names, reason)
    return reasons


def _find_unused_by_data(config: ModelConfig) -> Iterator[_UnusedGroup]:
    """The settings that do not apply to this kind of Y: a latent, pixels or vectors."""
    if config.has_latent:
        yield ("clip_pixels",), "Y is a latent"
    else:
        yield _LATENT_SETTINGS, "the model has no latent"
    if config.has_frozen_autoencoder:
        yield _PIXEL_SETTINGS, "Y is the latent of a custom autoencoder"
    if not config.is_image:
        yield _IMAGE_SETTINGS, "the data is fields" if config.is_field else "the data is vectors"


def _find_unused_by_options(settings: TrainSettings) -> Iterator[_UnusedGroup]:
    config = settings.model
    loss = settings.loss

    if config.has_denoising_decoder:
        yield ("texture_weight", "grain_spread"), "the decoder denoises"
    if loss.bandwidths is not None:
        yield ("relative_bandwidths",), "--bandwidths takes precedence"
    if loss.kernel in ("energy", "polynomial"):
        yield ("relative_bandwidths",), "this kernel has no bandwidth"
    if loss.kernel == CUSTOM_KERNEL:
        yield ("bandwidths", "relative_bandwidths"), "the kernel is a function"
    if not loss.uses_repulsion(config):
        yield ("repulsion",), "it needs a latent model with --local-mmd, the laplace kernel and no condition"
    if loss.feature_extractor is None:
        yield ("feature_start", "feature_batch"), "there is no --feature-extractor"
    if not loss.patch_sizes:
        yield ("patch_weight",), "there are no --patch-sizes"
    if not config.conditional:
        yield ("class_contrast", "label_column"), "the model is not --conditional"
    if config.alpha == 0:
        yield ("beta",), "--alpha is 0"
    if not config.supports_orthants:
        yield ("y0_orthant_bits",), "it needs an mlp with a hidden layer for Y₀, and an --alpha of 0"

    yield ("y0_channels" if config.y0_network == "mlp" else "y0_widths",), f"--y0-network is {config.y0_network}"
    yield ("z_channels" if config.z_network == "mlp" else "z_widths",), f"--z-network is {config.z_network}"
    if "mlp" not in (config.y0_network, config.z_network) and not config.encoder_layers:
        yield ("activation", "dropout"), "no network is an mlp"
    if settings.init_from is not None:
        yield ("head_scale",), "the weights come from --init-from"

    if config.times is not None:
        yield ("time_steps", "horizon"), "--times takes precedence"
    if config.kappa == 0:
        yield ("drift_samples",), "--kappa is 0"
    if (settings.drift_samples or 0) >= config.n_steps:
        yield ("drift_samples",), "it covers every time step"
