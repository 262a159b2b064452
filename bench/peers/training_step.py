"""The baselines of a training step: the literal loop, the best plain PyTorch, and the head's matmuls alone."""

from collections.abc import Callable
from functools import cache, partial
from typing import cast

import torch
from measure import TimedCall
from torch import Tensor, nn

from bsdegen_fast import BSDEGen
from bsdegen_fast.backends.cuda_graph import capture_graph
from bsdegen_fast.euler import fastest_precision
from bsdegen_fast.reference.euler import reference_euler
from bsdegen_fast.testing.euler import Problem
from bsdegen_fast.testing.mmd import PAPER_BANDWIDTHS
from bsdegen_fast.training import PRESETS
from bsdegen_fast.training.optimizers import build_optimizer

# From (x0, y0, z_net, dw) to (X_T, Y_T).
Solver = Callable[[Tensor, Tensor, nn.Sequential, Tensor], tuple[Tensor, Tensor]]

# The rows of one matmul: 10 time steps of the paper's batch of 512 on a CPU, and 50 on a GPU.
_MAX_CPU_CHUNK_ROWS = 5_120
_MAX_GPU_CHUNK_ROWS = 25_600
_BANDWIDTHS = PAPER_BANDWIDTHS["multiscale"]


def _select_head_dtype(device: torch.device) -> torch.dtype:
    """Returns bfloat16, or float32 on hardware that would emulate it."""
    has_half_precision = fastest_precision(device, allowed="half") == "half"
    return torch.bfloat16 if has_half_precision else torch.float32


def _get_max_chunk_rows(device: torch.device) -> int:
    return _MAX_GPU_CHUNK_ROWS if device.type == "cuda" else _MAX_CPU_CHUNK_ROWS


def _select_chunk_steps(batch: int, steps: int, device: torch.device) -> int:
    """Returns the largest divisor of `steps` that fits in a chunk, so that all chunks have one shape."""
    max_steps = max(_get_max_chunk_rows(device) // batch, 1)
    return max(count for count in range(1, max_steps + 1) if steps % count == 0)


@cache
def _compile_once(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False)


def _sum_chunk_increments(
    trunk: nn.Module, weight: Tensor, bias: Tensor, inputs: Tensor, dw: Tensor, discounts: Tensor, h: float
) -> Tensor:
    hidden = trunk(inputs).to(weight.dtype)
    z = nn.functional.linear(hidden, weight).float() + bias
    z = z.unflatten(2, (-1, dw.shape[2]))  # (steps, batch, d_Y, d_W)
    increments = (z * dw[:, :, None] - h * z.abs()).sum(3)
    return (increments * discounts[:, None, None]).sum(0)


def solve_with_plain_pytorch(
    x0: Tensor, y0: Tensor, z_net: nn.Sequential, dw: Tensor, compiled: bool = True
) -> tuple[Tensor, Tensor]:
    """The paper's scheme with Y in closed form, many time steps in each matmul, and a 16-bit head."""
    batch, steps, _ = dw.shape
    h = 1 / steps
    step_indices = torch.arange(steps, device=dw.device)
    dw = dw.transpose(0, 1).contiguous()

    x_path = [x0]
    for diffusion in (2**0.5 * dw).unbind():
        x_path.append(torch.add(diffusion, x_path[-1], alpha=1 - h))
    times = (step_indices * h)[:, None, None].expand(-1, batch, 1)
    inputs = torch.cat([torch.stack(x_path[:-1]), times], dim=2)
    discounts = (1 + h) ** (steps - 1 - step_indices)

    trunk = z_net[:-1]
    head = cast(nn.Linear, z_net[-1])
    weight = head.weight.to(_select_head_dtype(dw.device))
    sum_increments = _compile_once(_sum_chunk_increments) if compiled else _sum_chunk_increments
    chunk_steps = _select_chunk_steps(batch, steps, dw.device)
    y = (1 + h) ** steps * y0
    for chunk in zip(inputs.split(chunk_steps), dw.split(chunk_steps), discounts.split(chunk_steps), strict=True):
        y = y + sum_increments(trunk, weight, head.bias, *chunk, h)
    return x_path[-1], y


def _sum_kernel(a: Tensor, b: Tensor) -> Tensor:
    r2 = a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T
    return torch.stack([sigma**2 / (sigma**2 + r2) for sigma in _BANDWIDTHS]).sum()


def _compute_dense_unbiased_mmd(x: Tensor, y: Tensor) -> Tensor:
    n = len(x)
    diagonal_sum = 2 * n * len(_BANDWIDTHS)
    within_sum = _sum_kernel(x, x) + _sum_kernel(y, y) - diagonal_sum
    return within_sum / (n * (n - 1)) - 2 * _sum_kernel(x, y) / n**2


def _draw_samples(model: BSDEGen, count: int, solver: Solver) -> Tensor:
    """Returns Y_T from the model's layers, with no fused kernel."""
    config = model.config
    x0 = model.draw_x0(count)
    dw = torch.randn(count, config.n_steps, config.d_w, device=x0.device) / config.n_steps**0.5
    y0_net = nn.Sequential(*model.y0_net.children())
    z_net = nn.Sequential(*model.z_net.children())
    _, y = solver(x0, y0_net(x0), z_net, dw)
    return y


def _build_update(
    model: BSDEGen, images: Tensor, solver: Solver, compute_loss: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Callable[..., dict[str, Tensor]], torch.optim.Optimizer]:
    """Returns a training step and its optimizer, which is the package's fused one."""
    optimizer = build_optimizer(model, PRESETS["paper"])
    targets = model.to_standard(images)

    def update(indices: Tensor | None = None) -> dict[str, Tensor]:  # capture_graph passes `indices`
        loss = compute_loss(_draw_samples(model, len(images), solver), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.detach()}

    return update, optimizer


def build_literal_step(model: BSDEGen, images: Tensor) -> TimedCall:
    solver = partial(reference_euler, generator=model.generator)
    update, _ = _build_update(model, images, solver, _compute_dense_unbiased_mmd)
    return update


def build_literal_sampler(model: BSDEGen, count: int) -> TimedCall:
    solver = partial(reference_euler, generator=model.generator)
    return torch.no_grad()(partial(_draw_samples, model.eval(), count, solver))


def build_plain_pytorch_step(model: BSDEGen, images: Tensor) -> TimedCall:
    """Returns a step that uses torch.compile and, on a GPU, a CUDA graph."""
    compute_loss = _compile_once(_compute_dense_unbiased_mmd)
    update, optimizer = _build_update(model, images, solve_with_plain_pytorch, compute_loss)
    if not images.is_cuda:
        return update
    indices = torch.arange(len(images), device=images.device)
    replay = capture_graph(update, indices, optimizer)
    if replay is None:
        raise RuntimeError("the compiled baseline has a host sync, so it cannot be captured in a CUDA graph")
    return partial(replay, indices.clone())


def build_head_matmuls(problem: Problem, device: torch.device) -> TimedCall:
    """Returns a function that runs only the head's forward matmul and two backward ones, into existing buffers."""
    row_count = problem.batch * problem.steps
    column_count = problem.d_y * problem.d_w
    chunk_rows = min(row_count, _get_max_chunk_rows(device))
    draw_matrix = partial(torch.randn, device=device, dtype=_select_head_dtype(device))
    hidden = draw_matrix(chunk_rows, problem.width)
    weight = draw_matrix(column_count, problem.width)
    z = draw_matrix(chunk_rows, column_count)
    grad_hidden = torch.zeros_like(hidden)
    grad_weight = torch.zeros_like(weight)

    def run_matmuls() -> None:
        for start in range(0, row_count, chunk_rows):
            rows = slice(min(chunk_rows, row_count - start))
            torch.mm(hidden[rows], weight.T, out=z[rows])
            torch.mm(z[rows], weight, out=grad_hidden[rows])
            torch.mm(z[rows].T, hidden[rows], out=grad_weight)

    return run_matmuls
