"""Measures which format of the |Z| matmuls is accurate enough for a model's current weights."""

from typing import cast

import torch
from torch import nn

from ..euler import LinearGenerator, Precision
from ..euler.calibration import ClosedFormProblem, count_sample_paths, fork_rng, measure_precision, preserve_buffers
from ..euler.equations import mark_batch_independent
from ..euler.network import split_head
from ..euler.precision import list_candidate_precisions
from . import dropout
from .labels import embed_labels
from .protocol import Model


def measure_model_precision(model: Model, batch: int) -> Precision:
    """Implements `BSDEGen.running_precision`. It leaves the model's buffers and torch's generators unchanged."""
    config = model.config
    generator = model.generator
    _, head = split_head(model.z_net, config.d_y * config.d_w)
    if head is None or model.is_stepwise or not isinstance(generator, LinearGenerator):
        return "full"
    process = mark_batch_independent(model.process)
    backend = model.backend
    candidates = list_candidate_precisions(model.precision, backend, head, process, generator, batch, config.n_steps)
    if not candidates:
        return "full"

    path_count = count_sample_paths(batch, config.n_steps, head)
    with (
        fork_rng(model.root_h.device),
        preserve_buffers(cast(nn.Module, model)),
        torch.set_grad_enabled(model.training),
    ):
        x0 = model.draw_x0(path_count).requires_grad_(model.encoder is not None)
        dw = model.draw_increments(path_count)
        context = embed_labels(model.classes, None, path_count)
        if model.context_scaler is not None:
            context = model.context_scaler.draw_scaled_rows(path_count)
        dropout_keys = None if model.training else model.draw_dropout_keys(path_count)
        y0 = model.compute_y0(x0, context, dropout_keys)
        z_net, context = dropout.bind_keys(model.z_net, context, dropout_keys)
        trunk, _ = split_head(z_net, head.out_features)
        problem = ClosedFormProblem(x0, y0, dw, context, trunk, head, process, generator, model.time_grid, backend)
        return measure_precision(problem, candidates)
