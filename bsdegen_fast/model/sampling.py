"""Draws samples from a model in chunks of bounded memory. A seeded sample depends only on its seed and its index."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..tabular.decoding import to_frame
from ..tabular.schema import is_table
from .config import ModelConfig, require
from .context import Context, convert_context_rows, resolve_context
from .eval_mode import use_eval_mode
from .labels import Labels, resolve_labels
from .protocol import Model
from .rng import create_rng
from .units import MAX_PIXEL_VALUE, move_to_float64_device

# Noise is drawn in whole blocks, so the random stream does not depend on the sample count. Changing either of these
# values changes seeded samples.
_NOISE_BLOCK_SIZE = 64
_MAX_NOISE_BLOCK_BYTES = 128 << 20  # a model whose block would be larger draws the noise of one sample at a time

# The limits of one chunk, which bound the working memory of sampling.
_MAX_CHUNK_BYTES = 256 << 20
_MAX_CHUNK_SIZE = 4096


class Noise(NamedTuple):
    """Every input of a batch of samples."""

    x0: Tensor  # (batch, d_x)
    dw: Tensor  # (batch, N, d_w)
    decoder: Tensor | None = None  # for a latent model
    labels: Tensor | None = None  # class indices, for a conditional model
    dropout: Tensor | None = None  # (batch,), the keys of the dropout masks. With None there is no dropout
    context: Tensor | None = None  # (batch, context_size), in its own units


def draw_samples(
    model: Model, n: int | None, seed: int | None, labels: Labels | None, context: Context | None, noise: Noise | None
) -> Any:
    """Implements `BSDEGen.sample`."""
    if n is None and noise is None and context is not None:
        n = len(convert_context_rows(model.context_scaler, context))
    if noise is None and n is not None:
        require(n >= 0, f"cannot draw {n} samples")
        samples = _gather_chunks(model, model.sample_chunks(n, seed, labels, context=context), n)
    elif noise is not None and n is None and not seed and labels is None and context is None:
        samples = _gather_chunks(model, _generate_chunks(model, noise), len(noise.x0))
    else:
        raise ValueError("sample takes either n, with an optional seed and labels or context, or noise")

    schema = model.schema
    if not schema:
        return samples
    if is_table(schema):
        _require_finite(samples, allow_nan=True)
        return to_frame(samples.cpu().numpy(), schema)
    return samples[:, : len(schema)].to(model.root_h)  # drops the indicator columns of missing values


def _gather_chunks(model: Model, chunks: Iterator[Tensor], count: int) -> Tensor:
    """Copies each chunk into one tensor, which needs half the memory of `torch.cat`."""
    shape = (count, *model.config.shape)
    if model.schema:
        samples = move_to_float64_device(model.root_h).new_empty(shape, dtype=torch.float64)
    else:
        samples = model.root_h.new_empty(shape)
    start = 0
    for chunk in chunks:
        stop = start + len(chunk)
        samples[start:stop] = chunk
        start = stop
    return samples


def iterate_sample_chunks(
    model: Model, count: int, seed: int | None, labels: Labels | None, context: Context | None
) -> Iterator[Tensor]:
    """Implements `BSDEGen.sample_chunks`."""
    noise_chunk_size = max(compute_chunk_size(model.config), _compute_noise_block_size(model))
    for noise in _iterate_noise_chunks(model, count, seed, labels, context, noise_chunk_size):
        yield from _generate_chunks(model, noise)


def iterate_export_chunks(
    model: Model, count: int, seed: int, labels: Labels | None, context: Context | None
) -> Iterator[Tensor]:
    """Yields chunks of finite samples on the CPU: uint8 images, float32 vectors or float64 rows of a table."""
    for chunk in model.sample_chunks(count, seed, labels, context=context):
        _require_finite(chunk, allow_nan=bool(model.schema))
        if model.config.is_image:
            yield chunk.mul(MAX_PIXEL_VALUE).round_().byte().cpu()
        elif model.schema:
            yield chunk.cpu()
        else:
            yield chunk.cpu().float()


def _require_finite(samples: Tensor, allow_nan: bool) -> None:
    """`allow_nan` is for tables, in which NaN is an empty cell."""
    is_invalid = samples.isinf() if allow_nan else ~samples.isfinite()
    if is_invalid.any():
        raise FloatingPointError("the model's samples are not finite")


def compute_chunk_size(config: ModelConfig) -> int:
    """Returns the number of samples to compute at once: whole noise blocks, or part of one if samples are large."""
    block_bytes = config.estimate_path_bytes(_NOISE_BLOCK_SIZE, training=False)
    max_count = _MAX_CHUNK_BYTES * _NOISE_BLOCK_SIZE // block_bytes
    if max_count < _NOISE_BLOCK_SIZE:
        return max(max_count, 1)
    block_count = max_count // _NOISE_BLOCK_SIZE
    return min(block_count * _NOISE_BLOCK_SIZE, _MAX_CHUNK_SIZE)


@torch.no_grad()
def _generate_chunks(model: Model, noise: Noise) -> Iterator[Tensor]:
    chunk_size = compute_chunk_size(model.config)
    for start in range(0, len(noise.x0), chunk_size):
        yield _generate_chunk(model, _slice_noise(noise, start, start + chunk_size))


def _generate_chunk(model: Model, noise: Noise) -> Tensor:
    labels = noise.labels
    if labels is None and model.classes is not None:
        labels = model.classes.draw_labels(len(noise.x0))
    with use_eval_mode(cast(nn.Module, model)):
        _, y = model(noise.x0, noise.dw, labels=labels, dropout_keys=noise.dropout, context=noise.context)
        return model.to_data(y, noise.decoder, labels=labels)


def draw_noise(model: Model, count: int, seed: int | None, labels: Labels | None, context: Context | None) -> Noise:
    """Implements `BSDEGen.draw_noise`."""
    require(count > 0, f"cannot draw the noise of {count} samples")
    return next(_iterate_noise_chunks(model, count, seed, labels, context, chunk_size=count))


def _iterate_noise_chunks(
    model: Model, count: int, seed: int | None, labels: Labels | None, context: Context | None, chunk_size: int
) -> Iterator[Noise]:
    class_indices = resolve_labels(model.classes, labels, count)
    context_rows = resolve_context(model.context_scaler, context, count)
    rng = None if seed is None else create_rng(model.root_h.device, seed)
    block_size = _compute_noise_block_size(model)
    for start in range(0, count, chunk_size):
        stop = min(start + chunk_size, count)
        noise = _concatenate_noise([_draw_noise_block(model, block_size, rng) for _ in range(start, stop, block_size)])
        noise = _slice_noise(noise, 0, stop - start)
        if class_indices is not None:
            noise = noise._replace(labels=class_indices[start:stop])
        if context_rows is not None:
            noise = noise._replace(context=context_rows[start:stop].to(model.root_h))
        yield noise


def _compute_noise_block_size(model: Model) -> int:
    values_per_sample = model.config.n_steps * model.config.d_w
    if model.autoencoder is not None:
        values_per_sample += model.autoencoder.synthesis.noise_size
    block_bytes = _NOISE_BLOCK_SIZE * values_per_sample * torch.float32.itemsize
    return _NOISE_BLOCK_SIZE if block_bytes <= _MAX_NOISE_BLOCK_BYTES else 1


def _draw_noise_block(model: Model, count: int, rng: torch.Generator | None) -> Noise:
    """Seeded samples depend on the order of these draws."""
    x0 = model.draw_x0(count, rng)
    dw = model.draw_increments(count, rng)
    decoder_noise = None if model.autoencoder is None else model.autoencoder.draw_noise(count, rng)
    labels = None if model.classes is None else model.classes.draw_labels(count, rng)
    dropout_keys = model.draw_dropout_keys(count, rng)
    return Noise(x0, dw, decoder_noise, labels, dropout_keys)


def _concatenate_noise(blocks: list[Noise]) -> Noise:
    fields = zip(*blocks, strict=True)
    return Noise._make(None if tensors[0] is None else torch.cat(tensors) for tensors in fields)


def _slice_noise(noise: Noise, start: int, stop: int) -> Noise:
    return Noise._make(None if tensor is None else tensor[start:stop] for tensor in noise)
