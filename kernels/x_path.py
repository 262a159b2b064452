"""The path of X, an elementwise linear recurrence. Each thread takes one component of one sample through all steps."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, launch

_BLOCK_SIZE = 128  # one element for each thread of 4 warps
_PIPELINE_STAGES = tl.constexpr(8)  # heuristic. The loads do not depend on x, so they can be issued steps ahead


@triton.jit(do_not_specialize=["element_count", "step_count"])
def _x_path_kernel(
    path_ptr,  # (batch, step_count + 1, WIDTH)
    start_ptr,  # (batch, WIDTH)
    shocks_ptr,  # (batch, step_count, WIDTH)
    decay_ptr,  # (step_count, WIDTH)
    element_count,  # batch · WIDTH
    step_count,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    offs = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offs < element_count
    offs_sample = offs // WIDTH
    offs_k = offs % WIDTH
    path_ptrs = path_ptr + offs_sample * (step_count + 1) * WIDTH + offs_k
    shock_ptrs = shocks_ptr + offs_sample * step_count * WIDTH + offs_k

    x = tl.load(start_ptr + offs, mask=mask)
    tl.store(path_ptrs, x, mask=mask)
    for step in tl.range(step_count, num_stages=_PIPELINE_STAGES):
        decay = tl.load(decay_ptr + step * WIDTH + offs_k)
        x = decay * x + tl.load(shock_ptrs + step * WIDTH, mask=mask)
        tl.store(path_ptrs + (step + 1) * WIDTH, x, mask=mask)


def forward(start: Tensor, shocks: Tensor, decay: Tensor) -> Tensor:
    batch, step_count, width = shocks.shape
    element_count = start.numel()
    path = start.new_empty(batch, step_count + 1, width)
    grid = (ceil_div(element_count, _BLOCK_SIZE),)
    launch(
        _x_path_kernel, grid,
        path, start, shocks, decay, element_count, step_count, WIDTH=width, BLOCK_SIZE=_BLOCK_SIZE,
    )  # fmt: skip
    return path
