"""Estimates a run's memory from its settings, so that one that cannot fit is refused before any allocation."""

import torch
from torch import Tensor

from ..data.memory import get_available_bytes
from ..model import BSDEGen
from ..model.loading import build_meta_model
from .config import TrainSettings

# These are rough bounds.
_GPU_WEIGHT_COPIES = 5  # the weights, their gradient, two moments and the EMA
_CPU_WEIGHT_COPIES = 10  # and a serialised checkpoint, which is then in the same memory
_AUTOENCODER_BYTES_PER_VALUE = 48  # for each channel of each image value
_RESIDUAL_BYTES_PER_VALUE = 12  # a residual block saves two float32 tensors, and frees a third between them
_DENOISING_DETAIL_MULTIPLIER = 4  # the gradient of the patch and feature terms goes through every denoising pass
_QUEUE_BYTES_PER_VALUE = 12
_SCRATCH_BYTES_PER_SIGN_BYTE = 32  # the backward kernel expands the sign bits of Z
_MAX_SCRATCH_BYTES = 900_000_000  # the limit in kernels/head.py


def require_memory(settings: TrainSettings, values: Tensor, device: torch.device) -> None:
    """Raises a MemoryError that names the flags to lower, if the estimate exceeds the free memory of `device`."""
    estimates = _estimate_bytes(settings, values, on_gpu=device.type == "cuda")
    required_bytes = sum(estimates.values())
    free_bytes = _get_free_bytes(device)
    if required_bytes > free_bytes:
        largest_use = max(estimates, key=estimates.__getitem__)
        raise MemoryError(
            f"these settings need about {required_bytes / 1e9:,.1f} GB on {device}, "
            f"and {free_bytes / 1e9:,.1f} GB is free; most is for {largest_use}"
        )


def _estimate_bytes(settings: TrainSettings, values: Tensor, on_gpu: bool) -> dict[str, int]:
    """The bytes for each use. A key names the use, and the flags that reduce it."""
    config = settings.model
    meta_model = build_meta_model(config)
    weight_copies = _GPU_WEIGHT_COPIES if on_gpu else _CPU_WEIGHT_COPIES
    weight_bytes = weight_copies * sum(parameter.nbytes for parameter in meta_model.parameters())
    drift_step_count = min(settings.drift_samples or config.n_steps, config.n_steps)
    sign_bytes = settings.batch_size * (drift_step_count * config.d_y * config.d_w // 8)
    autoencoder_bytes = _estimate_autoencoder_bytes(settings, meta_model)
    queue_bytes = _QUEUE_BYTES_PER_VALUE * settings.loss.kept_codes * config.code_size

    estimates = {
        "the weights: lower --z-widths, --y0-widths, --d-w or --image-size": weight_bytes,
        "a batch: lower --batch-size or --time-steps": config.estimate_path_bytes(settings.batch_size) + sign_bytes,
        "the autoencoder: lower --image-size, --image-batch or --code-depth": autoencoder_bytes,
        "the queue of latents: lower --kept-codes": queue_bytes,
    }
    if on_gpu:
        scratch_bytes = min(_SCRATCH_BYTES_PER_SIGN_BYTE * sign_bytes, _MAX_SCRATCH_BYTES)
        estimates["the kernels' scratch: lower --batch-size"] = scratch_bytes
        estimates["the data: lower --image-size"] = values.nbytes
    return estimates


def _estimate_autoencoder_bytes(settings: TrainSettings, meta_model: BSDEGen) -> int:
    if meta_model.autoencoder is None:
        return 0
    config = settings.model
    image_bytes = _AUTOENCODER_BYTES_PER_VALUE * config.code_channels * config.d_data
    block_bytes = _RESIDUAL_BYTES_PER_VALUE * meta_model.autoencoder.synthesis.count_level_values()
    decodings_per_image = 1 if config.has_denoising_decoder else 2
    total_bytes = settings.image_batch * (image_bytes + decodings_per_image * config.code_depth * block_bytes)
    if config.has_denoising_decoder and settings.loss.has_detail_terms:
        return _DENOISING_DETAIL_MULTIPLIER * total_bytes
    return total_bytes


def _get_free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return get_available_bytes()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_bytes + cached_bytes
