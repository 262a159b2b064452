"""Checks of the collectives of the MMD and of training: over NCCL on GPUs, and otherwise over gloo."""

import tempfile
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from measure import CPU

from bsdegen_fast import fused_mmd
from bsdegen_fast.backends.first_use import compute_relative_error, draw_seeded_normal
from bsdegen_fast.testing.bounds import MMD_TOLERANCE
from bsdegen_fast.training import PRESETS, TrainingStep
from bsdegen_fast.training.distributed import DistributedContext

from .common import Check, CheckResult
from .training import SMALL_MODEL, draw_images, flatten_parameters

_MAX_WORLD_SIZE = 2
_COLLECTIVE_TIMEOUT = timedelta(minutes=3)


def _check_sharded_mmd(device: torch.device, rank: int, world_size: int) -> None:
    x, y = draw_seeded_normal(CPU, (301, 40), (200, 40))
    x = x.to(device).requires_grad_()
    y = y.to(device) + 0.3
    x_shard = x.tensor_split(world_size)[rank]
    y_shard = y.tensor_split(world_size)[rank]

    rbf_mmd = partial(fused_mmd, kernel="rbf", bandwidths=6.0)
    actual_value = rbf_mmd(x_shard, y_shard, group=dist.group.WORLD)
    expected_value = rbf_mmd(x, y)
    (gradient_sum,) = torch.autograd.grad(actual_value, x)
    (expected_gradient,) = torch.autograd.grad(expected_value, x)
    dist.all_reduce(gradient_sum)

    value_error = compute_relative_error(actual_value, expected_value)
    gradient_error = compute_relative_error(gradient_sum / world_size, expected_gradient)
    assert value_error < MMD_TOLERANCE, f"the value differs by {value_error}"
    assert gradient_error < MMD_TOLERANCE, f"the gradient differs by {gradient_error}"


def _check_ranks_have_equal_weights(context: DistributedContext) -> None:
    settings = replace(PRESETS["paper"], model=SMALL_MODEL, batch_size=8)
    step = TrainingStep(settings, draw_images(count=40, side=5), context)
    initial_weights = flatten_parameters(step.model)
    for _ in range(3):
        step()
    weights = flatten_parameters(step.model)
    rank_zero_weights = weights.clone()
    dist.broadcast(rank_zero_weights, 0)
    assert not torch.equal(weights, initial_weights), "the weights did not change"
    assert torch.equal(weights, rank_zero_weights), "the weights differ from those of rank 0"


def _run_rank(rank: int, world_size: int, backend: str, store_path: Path) -> None:
    device = CPU
    if backend == "nccl":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    dist.init_process_group(backend, store_path.as_uri(), _COLLECTIVE_TIMEOUT, world_size, rank)
    _check_sharded_mmd(device, rank, world_size)
    _check_ranks_have_equal_weights(DistributedContext(device, rank, world_size))
    dist.destroy_process_group()


def _spawn_ranks(world_size: int, backend: str) -> CheckResult:
    with tempfile.TemporaryDirectory() as directory:
        store_path = Path(directory, "store")
        torch.multiprocessing.spawn(_run_rank, (world_size, backend, store_path), world_size)
    return {"ranks": world_size}


def build_checks(device: torch.device, small: bool) -> dict[str, Check]:
    """Returns the check by name. NCCL needs a GPU for each rank, so one GPU shows only that the calls succeed."""
    backend = "gloo"
    world_size = _MAX_WORLD_SIZE
    if device.type == "cuda" and dist.is_nccl_available():
        backend = "nccl"
        world_size = min(torch.cuda.device_count(), _MAX_WORLD_SIZE)
    return {f"{backend}, world size {world_size}": partial(_spawn_ranks, world_size, backend)}
