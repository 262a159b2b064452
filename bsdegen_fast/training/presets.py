"""The presets. Their values are tuned by hand, except those of `paper`. docs/quality.md has their scores."""

from .auto_settings import Auto, AutoTrainSettings
from .config import TrainSettings

# The defaults. The 300,000 steps are 20,000 epochs of 60,000 images on 8 ranks, at 15 steps an epoch.
_PAPER = TrainSettings()

# What all other presets start from.
_BASE = TrainSettings().changed(
    d_x=12,
    d_w=4,
    time_steps=8,
    y0_widths=(192, 192, 192),
    z_widths=(32, 32),
    activation="silu",
    dropout=0.0,
    head_scale=0.05,
    code_size=20,
    code_depth=2,
    kernel="laplace",
    relative_bandwidths=(0.3,),
    clip_pixels=True,
    optimizer="muon",
    lr_schedule="linear",
    ema_decay=0.99,
)

_QUICK = AutoTrainSettings(**vars(_BASE)).changed(
    d_x=10,
    d_w=8,
    time_steps=4,
    horizon=0.04,  # X stays near X₀, so the input of Z identifies the image that Y₀ began
    # With the weaker repulsion, this removes most shapeless samples. Both cost recall.
    y0_orthant_bits=Auto(0, for_large_data=8),
    z_widths=(96, 48),
    head_scale=1.0,
    code_size=Auto(64, is_latent_size=True),
    decoder=Auto("modulated", for_photographs="denoising", with_extractor="modulated"),
    local_mmd=True,
    repulsion=Auto(1.0, for_large_data=0.85),
    kept_codes=3072,
    steps=Auto(3_600, with_extractor=4_000),
    batch_size=320,
    image_batch=30,
    learning_rate=3.5e-3,
)

_QUALITY = _QUICK.changed(
    d_x=14,
    d_w=12,
    y0_widths=(320, 320, 320, 320),
    y0_orthant_bits=0,
    repulsion=1.0,
    z_widths=(128, 64),
    code_size=Auto(96, is_latent_size=True),
    code_noise=0.2,
    grain_spread=0.65,
    kept_codes=4096,
    steps=Auto(22_000, with_extractor=10_000),
    batch_size=448,
    image_batch=32,
    learning_rate=2.5e-3,
    ema_decay=0.998,
)

_TABLE = _BASE.changed(
    d_x=32,
    steps=3_800,
    batch_size=896,
    learning_rate=5e-3,
)

_UNET = _BASE.changed(
    d_w=2,
    time_steps=2,
    horizon=0.04,
    head_scale=0.5,
    y0_network="unet",
    y0_channels=16,
    z_network="unet",
    z_channels=8,
    code_size=0,
    patch_sizes=(3, 7),
    patch_weight=0.2,
    feature_weight=0.3,
    steps=4_000,
    batch_size=160,
    learning_rate=5e-3,
)

PRESETS: dict[str, TrainSettings] = {
    "quick": _QUICK,
    "table": _TABLE,
    "quality": _QUALITY,
    "unet": _UNET,
    "paper": _PAPER,
}
