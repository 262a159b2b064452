"""The processes of one job: a single process, or the ranks that torchrun started."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..model.constraints import validate_fields
from .config import RunOptions
from .errors import Interrupted, RunError

_INDEXED_DEVICE_TYPES = ("cuda", "xpu")  # each rank has its own device
_GLOO_ERROR_SUBSTRINGS = ("gloo/", "pair closure")  # gloo raises plain RuntimeErrors


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. `size` is the number of ranks."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def run_on_rank_0[T](self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0. Every rank returns its result, or raises its error.

        All file access goes through this, so that nodes need no shared disk.
        """
        if self.size == 1:
            return function()
        result_and_error: list[Any] = [None, None]
        if self.rank == 0:
            try:
                result_and_error = [function(), None]
            except (ValueError, OSError, RunError) as error:
                result_and_error = [None, error]
        dist.broadcast_object_list(result_and_error, src=0)
        result, rank_0_error = result_and_error
        if rank_0_error is not None:
            raise rank_0_error
        return result

    def all_reduce_metrics(self, metrics: Tensor, stop_signal: int) -> tuple[Tensor, int]:
        """The mean of `metrics` over the ranks, on the CPU, and the largest `stop_signal`. It waits for the device."""
        if self.size == 1:
            return metrics.cpu(), stop_signal
        local_row = torch.cat([metrics.flatten(), metrics.new_full((1,), stop_signal)])
        rows = [torch.empty_like(local_row) for _ in range(self.size)]
        dist.all_gather(rows, local_row)
        gathered = torch.stack(rows).cpu()
        mean_metrics = gathered[:, :-1].mean(0).view_as(metrics)
        return mean_metrics, int(gathered[:, -1].max())

    def wrap_ddp(self, module: nn.Module) -> nn.Module:
        """`module` under DDP, which averages its gradients over the ranks. With one rank, `module` itself."""
        if self.size == 1:
            return module
        ddp_module = DistributedDataParallel(module, gradient_as_bucket_view=True)
        # If DDP's reducer is the group's last owner, it joins gloo's threads while holding the GIL that they may need,
        # and the process hangs. Attributes are freed in order, so this reference outlives the reducer.
        vars(ddp_module)["last_group_owner"] = ddp_module.process_group
        return ddp_module


def resolve_device(name: str) -> torch.device:
    """The device called `name`. A GPU without an index is that of this rank."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        device_module = torch.get_device_module(device)
    except RuntimeError as error:
        raise ValueError(f"device must be cpu, cuda, cuda:1 or similar, not {name!r}") from error
    if not device_module.is_available():
        raise ValueError(f"the device {name} is not available on this machine")
    if device.type not in _INDEXED_DEVICE_TYPES:
        return device

    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= device_module.device_count():
        raise ValueError(f"there is no GPU {index}: this machine has {device_module.device_count()}")
    return torch.device(device.type, index)


@contextmanager
def init_distributed(options: RunOptions) -> Iterator[DistributedContext]:
    """Joins torchrun's job, if any. A process group that the caller has created is used, and is not destroyed."""
    validate_fields(options)
    device = resolve_device(options.device)
    if device.type in _INDEXED_DEVICE_TYPES:
        torch.get_device_module(device).set_device(device)

    if dist.is_available() and dist.is_initialized():
        with _wrap_communication_errors():
            yield DistributedContext(device, dist.get_rank(), dist.get_world_size())
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
        with _wrap_communication_errors(), _open_process_group(device, options.rank_timeout):
            yield DistributedContext(device, dist.get_rank(), dist.get_world_size())
    else:
        yield DistributedContext(device)


@contextmanager
def _open_process_group(device: torch.device, timeout_seconds: float) -> Iterator[None]:
    are_ranks_synchronized = False
    try:
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout_seconds))
        yield
        are_ranks_synchronized = True
    except Interrupted:  # every rank raises it after the same step
        are_ranks_synchronized = True
        raise
    finally:
        # Destroying an NCCL group waits for the other ranks, which after an error can block forever.
        can_destroy = are_ranks_synchronized or device.type not in _INDEXED_DEVICE_TYPES
        if can_destroy and dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def _wrap_communication_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        is_from_gloo = any(substring in str(error) for substring in _GLOO_ERROR_SUBSTRINGS)
        if not (is_from_gloo or isinstance(error, dist.DistError)):
            raise
        details = " ".join(str(error).split())
        raise RunError(
            "another rank exited or timed out, or the ranks could not connect; the same command resumes from the "
            f"checkpoint. PyTorch reported: {details}"
        ) from error
