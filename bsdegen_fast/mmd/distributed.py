"""Distributes one MMD over a process group: every rank gathers all rows, and sums its partition of the pairs."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ..interfaces.mmd import ONLY_XY, XX, XY, YY, Pairs, is_capturing

Group = Any  # a torch.distributed.ProcessGroup; not every build of torch has the class

# For each group: this rank's sizes, and those of all ranks in the latest call that had them.
_latest_sizes: WeakKeyDictionary[Group, dict[tuple[int, ...], list[list[int]]]] = WeakKeyDictionary()


class Partition(NamedTuple):
    pairs: Pairs
    block: int | None  # the block of the whole problem that its xy block belongs to, or None if the blocks correspond


class _Chunk(NamedTuple):
    rows: Tensor
    weights: Tensor | None


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on every rank's term, so the backward pass sums too. DDP's mean undoes that factor."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad_output, ctx.group), None


def sum_over_ranks(tensor: Tensor, group: Group | None) -> Tensor:
    return tensor if group is None else _SumOverRanks.apply(tensor, group)


def exchange_shard_sizes(
    x: Tensor, y: Tensor, has_weights: tuple[bool, bool], group: Group
) -> tuple[list[int], list[int]]:
    """Returns the row counts of x and of y on each rank. `has_weights` says which have weights on this rank."""
    local_sizes = (x.shape[1], y.shape[1], x.shape[0], x.shape[2], *has_weights)
    latest_sizes = _latest_sizes.setdefault(group, {})
    if not is_capturing(x):
        table = torch.zeros(dist.get_world_size(group), len(local_sizes), dtype=torch.int64)
        table[dist.get_rank(group)] = torch.tensor(local_sizes)
        latest_sizes[local_sizes] = sum_over_ranks(table.to(x.device), group).tolist()
    elif local_sizes not in latest_sizes:  # a graph's shapes are fixed on every rank, so it uses those of its warm-up
        raise RuntimeError("With group=, call the MMD once on these shapes before capturing it in a CUDA graph")

    all_sizes = latest_sizes[local_sizes]
    common_sizes = [sizes[2:] for sizes in all_sizes]
    if any(sizes != common_sizes[0] for sizes in common_sizes):
        raise ValueError(
            "all ranks of group must agree on (problems, features, has x_weights, has y_weights), "
            f"but they have {common_sizes}"
        )
    return [sizes[0] for sizes in all_sizes], [sizes[1] for sizes in all_sizes]


def gather_rows(shard: Tensor, shard_sizes: list[int], group: Group) -> Tensor:
    """Concatenates the ranks' shards along dimension 1. Summing zero-padded shards allows any sizes."""
    rank = dist.get_rank(group)
    padding = (0, 0) * (shard.dim() - 2) + (sum(shard_sizes[:rank]), sum(shard_sizes[rank + 1 :]))
    return sum_over_ranks(torch.nn.functional.pad(shard, padding), group)


def partition_pairs(pairs: Pairs, group: Group | None) -> list[Partition]:
    """Returns this rank's pairs.

    x and y are split into one equal chunk for each rank, arranged in a ring. A rank pairs its chunk of each sample with
    itself and with the next half of that sample's ring, and its chunk of x with all of y.
    """
    if group is None:
        return [Partition(pairs, None)]
    rank = dist.get_rank(group)
    world_size = dist.get_world_size(group)

    def select_chunks(rows: Tensor, weights: Tensor | None, start: int, count: int) -> _Chunk:
        indices = [(start + offset) % world_size for offset in range(count)]
        selected_rows = _concatenate_chunks(rows, world_size, indices)
        return _Chunk(selected_rows, None if weights is None else _concatenate_chunks(weights, world_size, indices))

    xx_chunk_count = (world_size - 1) // 2
    yy_chunk_count = xx_chunk_count
    if world_size % 2 == 0:  # of two opposite ranks, the lower takes their xx pairs and the upper their yy pairs
        if rank < world_size // 2:
            xx_chunk_count += 1
        else:
            yy_chunk_count += 1

    local_x = select_chunks(pairs.x, pairs.x_weights, rank, 1)
    local_y = select_chunks(pairs.y, pairs.y_weights, rank, 1)
    partitions = [Partition(_replace_samples(pairs, local_x, local_y), None)]
    for block, local, remote in [
        (XX, local_x, select_chunks(pairs.x, pairs.x_weights, rank + 1, xx_chunk_count)),
        (YY, local_y, select_chunks(pairs.y, pairs.y_weights, rank + 1, yy_chunk_count)),
        (XY, local_x, select_chunks(pairs.y, pairs.y_weights, rank + 1, world_size - 1)),
    ]:
        if pairs.blocks[block] and local.rows.shape[1] and remote.rows.shape[1]:
            partitions.append(Partition(_replace_samples(pairs, local, remote)._replace(blocks=ONLY_XY), block))
    return partitions


def _concatenate_chunks(tensor: Tensor, chunk_count: int, indices: list[int]) -> Tensor:
    chunks = tensor.tensor_split(chunk_count, dim=1)
    selected = [chunks[index] for index in indices]
    return torch.cat([tensor[:, :0], *selected], dim=1)


def _replace_samples(pairs: Pairs, x: _Chunk, y: _Chunk) -> Pairs:
    return pairs._replace(x=x.rows, x_weights=x.weights, y=y.rows, y_weights=y.weights)
