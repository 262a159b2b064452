"""MMD² as the quadratic form wᵀKw in signed weights w, for several weightings and for kernels with no primitive.

With a process group, every rank sums all pairs.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backends.eligibility import can_launch_kernel
from ..backends.mmd import MMD_GRAM
from ..interfaces.mmd import finish_estimate, get_accumulator_dtype
from ..torch_internals import is_forward_ad_active
from .block_sums import compute_row_pair_weights
from .gram import Gram
from .inputs import FlatSample, Layers, Sample, expand_batch
from .modes import make_readable
from .probe import resolve_mmd_backend
from .settings import Plan
from .tiled import compute_quadratic_forms


def reduce_weightings(x: Sample, y: Sample, signed_weights: Tensor | None, parameters: Tensor, plan: Plan) -> Tensor:
    """Returns the finished MMD². `signed_weights` is the result of `sign_weightings_in_cpp`, if there is one."""
    settings = plan.settings
    x_rows = x.layers[0]
    if signed_weights is None:
        if can_launch_kernel(*x.layers):
            resolve_mmd_backend(settings.backend, x_rows)  # raises if it cannot run, even if the kernel needs none
        signed_weights = _sign_weightings(_get_weightings(x, x_rows, plan), _get_weightings(y, x_rows, plan))
    y_layers = [expand_batch(layer, x_rows) for layer in y.layers]
    gram = Gram(settings.kernel, parameters, settings.backend)
    if settings.unbiased:
        return finish_estimate(_estimate_unbiased(gram, x.layers, y_layers, signed_weights), plan.output)
    return compute_quadratic_forms(gram, x.layers, y_layers, signed_weights, diagonal=True, output=plan.output)


def _get_weightings(sample: Sample, x_rows: Tensor, plan: Plan) -> Tensor:
    """Returns (B, C, rows), in the accumulator dtype."""
    batch_size = x_rows.shape[0]
    if sample.weightings is not None:
        return sample.weightings.expand(batch_size, -1, -1)
    ones = x_rows.new_ones(batch_size, 1, sample.layers[0].shape[1], dtype=get_accumulator_dtype(x_rows))
    return ones.expand(-1, plan.weighting_count or 1, -1)


def _sign_weightings(x_weights: Tensor, y_weights: Tensor) -> Tensor:
    """Returns (B, C, n + m): `x_weights` and −`y_weights`, each normalized, or all 0 if either side is."""
    x_total = x_weights.sum(2, keepdim=True)
    y_total = y_weights.sum(2, keepdim=True)
    is_empty = torch.minimum(x_total, y_total) == 0
    x_signed = x_weights / x_total.masked_fill(is_empty, torch.inf)
    y_signed = y_weights / -y_total.masked_fill(is_empty, torch.inf)
    return torch.cat([x_signed, y_signed], dim=2)


def sign_weightings_in_cpp(x: FlatSample, y: FlatSample, plan: Plan) -> Tensor | None:
    """Does `validate_sample` and `_sign_weightings`, which take as long as a small problem, in one C++ call.

    Returns None unless the weightings of both samples are constant, valid, and leave no row unused.
    """
    settings = plan.settings
    x_weights = x.weights
    y_weights = y.weights
    if x_weights is None or y_weights is None or not plan.weighting_count or settings.group is not None:
        return None
    if x_weights.requires_grad or y_weights.requires_grad or is_forward_ad_active():
        return None
    x_rows = x.layers[0]
    y_rows = y.layers[0]
    if not can_launch_kernel(x_rows, y_rows, x_weights, y_weights):
        return None
    if resolve_mmd_backend(settings.backend, x_rows) != "cpp":
        return None
    n = x_rows.shape[1]
    m = y_rows.shape[1]
    if x_weights.shape != (*plan.output.shape, n) or y_weights.shape != (*plan.output.shape, m) or min(n, m) < 2:
        return None
    if x_weights.dtype != torch.float32 or y_weights.dtype != torch.float32:
        dtype = torch.float64 if torch.float64 in (x_weights.dtype, y_weights.dtype) else torch.float32
        x_weights = x_weights.to(dtype)
        y_weights = y_weights.to(dtype)
    if resolve_mmd_backend(settings.backend, x_weights, "compute_signed_weights") != "cpp":
        return None
    return MMD_GRAM.get_module("cpp").compute_signed_weights(make_readable(x_weights), make_readable(y_weights))


def _estimate_unbiased(gram: Gram, x: Layers, y: Layers, signed_weights: Tensor) -> Tensor:
    """Returns U, (B, C). A weighting that leaves a sample no pair of distinct rows gives 0."""
    n = x[0].shape[1]
    m = y[0].shape[1]
    x_weights = signed_weights[:, :, :n]
    y_weights = -signed_weights[:, :, n:]
    weights = torch.cat([signed_weights, pad(x_weights, (0, m)), pad(y_weights, (n, 0))], dim=1)
    total, xx, yy = compute_quadratic_forms(gram, x, y, weights, diagonal=False).chunk(3, dim=1)

    xx_weight = compute_row_pair_weights(x_weights, diagonal=False).sum(2)
    yy_weight = compute_row_pair_weights(y_weights, diagonal=False).sum(2)
    is_empty = torch.minimum(xx_weight, yy_weight) == 0
    within_means = xx / xx_weight.masked_fill(is_empty, 1) + yy / yy_weight.masked_fill(is_empty, 1)
    return (total - xx - yy + within_means) * ~is_empty  # unlike `where`, a product propagates NaN
