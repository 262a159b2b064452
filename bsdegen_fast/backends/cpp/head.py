"""Σₙ wₙ |W hₙ + bias| and its gradients; see csrc/euler_head.cpp and csrc/euler_head_backward.cpp."""

import math

import torch
from torch import Tensor

from .binding import c_function
from .buffers import empty
from .build import has_function, load_unit
from .units import find_base_unit

_FORMATS = {"full": torch.float32, "half": torch.bfloat16, "int8": torch.int8}
_SIGNS_PER_BYTE = 8
_SIGN_PADDING = 64  # bytes after each row of signs, because the kernels read and write whole vectors
_MAX_SCALED_GRADIENT = 255  # the backward kernels require `grad` in [−255, 255]
_MIN_SAMPLE_SCALE = 1e-37  # a normal float32, which prevents 0 / 0 for a sample whose gradient is zero


def native_formats(device: torch.device) -> dict[str, torch.dtype]:
    formats = {name: dtype for name, dtype in _FORMATS.items() if has_function("euler", f"head_forward_{name}")}
    # Without VNNI, a sum of two byte products saturates in int16, so the weights lose up to one bit.
    if "int8" in formats and load_unit(find_base_unit("euler")).byte_pairs_saturate():
        formats["int8"] = torch.int7  # type: ignore[attr-defined]
    return formats


def get_sign_shape(row_count: int, d_y: int, d_w: int) -> tuple[int, ...]:
    return d_y, (d_w + _SIGNS_PER_BYTE - 1) // _SIGNS_PER_BYTE, row_count + _SIGN_PADDING


def forward(
    hidden: Tensor, row_weights: Tensor, weight: Tensor, bias: Tensor, precision: str, keep_signs: bool
) -> tuple[Tensor, Tensor | None]:
    batch, steps, width = hidden.shape
    d_y, d_w = bias.shape
    total = hidden.new_zeros(d_y, batch)

    sign_shape = get_sign_shape(batch * steps, d_y, d_w)
    sign_stride = sign_shape[-1]
    signs = None
    if keep_signs:
        signs = empty(*sign_shape, dtype=torch.uint8)

    quantized_weight = None
    if precision != "full":
        quantized_weight = empty(d_y * d_w, math.ceil(width / 2))  # scratch for up to 2 bytes per weight

    operands = (hidden, row_weights, weight, bias)
    sizes = (batch, steps, width, d_y, d_w)
    kernel = c_function("euler", f"head_forward_{precision}", "FB FFFF i iiiii F")
    kernel(total, signs, *operands, sign_stride, *sizes, quantized_weight)
    return total.T.contiguous(), signs


def backward(
    hidden: Tensor,
    row_weights: Tensor,
    weight: Tensor,
    bias: Tensor,
    precision: str,
    signs: Tensor,
    grad: Tensor,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    max_gradients = grad.abs().amax(1, keepdim=True)
    sample_scales = max_gradients.div_(_MAX_SCALED_GRADIENT).clamp_(min=_MIN_SAMPLE_SCALE)
    scaled_grad = grad / sample_scales
    scaled_row_weights = row_weights * sample_scales

    operands = (signs, scaled_grad, hidden, scaled_row_weights, weight, bias)
    sizes = (*hidden.shape, *weight.shape[:2])  # batch, steps, width, d_y, d_w
    kernel = c_function("euler", f"head_backward_{precision}", "FFF BFFFFF i iiiii")
    kernel(grad_hidden, grad_weight, grad_bias, *operands, signs.stride(1), *sizes)
