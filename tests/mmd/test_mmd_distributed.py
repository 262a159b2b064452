"""`group=` on gloo ranks: the value and DDP's mean gradient are those of one process with the whole samples."""

import os
import subprocess
import sys
from datetime import timedelta
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from mmd.helpers import assert_all_close, assert_close

from bsdegen_fast import MMDLoss, fused_mmd
from bsdegen_fast.interfaces.mmd import Pairs
from bsdegen_fast.mmd import distributed
from bsdegen_fast.reference.mmd import compute_heuristic_bandwidth, reference_mmd
from bsdegen_fast.testing.mmd import compute_value_and_gradients


def select_shard(name, tensor, group):
    """The shards are unequal, and the last of three ranks has no rows of x."""
    boundaries = [3, len(tensor) if name.startswith("x") else 5]
    return tensor.tensor_split(boundaries[: dist.get_world_size(group) - 1])[dist.get_rank(group)]


def assert_matches_one_process(mmd, reference, sharded, replicated, group):
    world_size = dist.get_world_size(group)
    shards = {name: select_shard(name, tensor, group) for name, tensor in sharded.items()}
    actual = compute_value_and_gradients(mmd, **shards, **replicated)
    expected = compute_value_and_gradients(reference, **sharded, **replicated)
    for name in sharded:
        expected[name] = world_size * select_shard(name, expected[name], group)
    for name in replicated:
        dist.all_reduce(actual[name], group=group)
        expected[name] = world_size * expected[name]
    assert_all_close(actual, expected)


def compute_gradient_penalty(mmd, x):
    (gradient,) = torch.autograd.grad(mmd(x=x), x, create_graph=True)
    return gradient.square().sum()


def check_fused_mmd(x, y, group):
    samples = {"x": x, "y": y}
    weights = {"x_weights": torch.rand(len(x)), "y_weights": torch.rand(len(y))}
    cases = [
        ({"kernel": "laplace"}, {}, {}),
        ({"kernel": "laplace", "bandwidths": "median"}, {"x_weights": (torch.arange(len(x)) % 3).float()}, {}),
        ({"kernel": "imq", "bandwidths": "mean", "unbiased": True}, {}, {}),
        ({"kernel": "rbf", "unbiased": True}, weights, {"bandwidths": torch.tensor([2.0, 5.0])}),
        ({"kernel": "polynomial", "unbiased": True}, weights, {}),
        ({"kernel": "linear"}, weights, {}),
    ]
    for (options, sharded, replicated), backend in product(cases, ("cpp", "torch")):
        mmd = partial(fused_mmd, group=group, backend=backend, **options)
        assert_matches_one_process(mmd, partial(reference_mmd, **options), samples | sharded, replicated, group)
    assert_matches_one_process(partial(fused_mmd, group=group), reference_mmd, {"x": x[:1], "y": y[:1]}, {}, group)

    feature_count = 1 + dist.get_rank(group)
    with pytest.raises(ValueError, match="all ranks of group must agree"):
        fused_mmd(x[:, :feature_count], y[:, :feature_count], group=group)
    x_weights = torch.ones(len(x)) if dist.get_rank(group) == 0 else None
    with pytest.raises(ValueError, match="all ranks of group must agree"):
        fused_mmd(x, y, x_weights=x_weights, group=group)


def check_loss_with_reference(x, y, group):
    loss = MMDLoss(torch.cos, reference=y, group=group)
    assert_matches_one_process(loss, partial(reference_mmd, y=y, kernel=torch.cos), {"x": x}, {}, group)

    loss = MMDLoss("rbf", reference=y, group=group)
    bandwidths = compute_heuristic_bandwidth(y, "mean") * torch.tensor([0.25, 0.5, 1, 2])
    reference = partial(reference_mmd, y=y, kernel="rbf", bandwidths=bandwidths.tolist())
    assert_matches_one_process(loss, reference, {"x": x}, {}, group)

    # Each rank's penalty is on its own rows' gradient, which is `world_size` times that of a single process.
    rank = dist.get_rank(group)
    world_size = dist.get_world_size(group)
    actual = compute_value_and_gradients(partial(compute_gradient_penalty, loss), x=x.tensor_split(world_size)[rank])[
        "x"
    ]
    expected = compute_value_and_gradients(partial(compute_gradient_penalty, reference), x=x)["x"]
    assert_close(actual, world_size**2 * expected.tensor_split(world_size)[rank])

    # Each rank reads the rows in another order, and must still get the first rank's landmarks.
    loss = MMDLoss("rbf", reference=y.roll(rank, 0), landmark_count=5, group=group)
    assert torch.equal(loss.reference, MMDLoss("rbf", reference=y, landmark_count=5).reference)
    options = {"y_weights": loss.reference_weights, "kernel": "rbf", "bandwidths": loss.bandwidths}
    assert_matches_one_process(loss, partial(reference_mmd, y=loss.reference, **options), {"x": x}, {}, group)


def check_group(group):
    torch.manual_seed(0)
    x = torch.randn(11, 20)
    y = torch.randn(8, 20) + 0.5
    check_fused_mmd(x, y, group)
    check_loss_with_reference(x, y, group)


def run_rank(rank, store_path):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store_path}", timedelta(seconds=120), world_size=3, rank=rank)
    subgroup = dist.new_group([1, 2])
    check_group(dist.group.WORLD)
    if rank > 0:
        check_group(subgroup)
        # The shards differ on each rank, but the whole samples are equal.
        x = torch.full((2,), 5.0 if rank == 2 else 0.0)
        y = torch.full((2,), 5.0 if rank == 1 else 0.0)
        assert fused_mmd(x, y, "rbf", bandwidths=1) == pytest.approx(2, abs=1e-4)
        assert fused_mmd(x, y, "rbf", bandwidths=1, group=subgroup) == pytest.approx(0, abs=1e-7)
    dist.barrier()
    dist.destroy_process_group()


def test_two_and_three_ranks_match_one_process(tmp_path):
    fused_mmd(torch.ones(1), torch.ones(1))  # builds the C++ once, not on each rank
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, __file__, str(rank), tmp_path / "store"] for rank in range(3)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    assert [process.wait() for process in processes] == [0, 0, 0]


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 5, 8])
def test_partitions_are_balanced_and_cover_each_pair_once(monkeypatch, world_size):
    rows = torch.arange(80.0).view(1, -1, 1)
    pairs = Pairs(rows[:, :40], rows[:, 40:], None, None, torch.ones(1, 1), "rbf")
    monkeypatch.setattr(dist, "get_rank", lambda group: group)  # the rank is passed as the group
    monkeypatch.setattr(dist, "get_world_size", lambda group: world_size)
    counts = torch.zeros(world_size, 80, 80)
    for rank in range(world_size):
        for partition, block in distributed.partition_pairs(pairs, rank):
            x_indices = partition.x.flatten().long()
            y_indices = partition.y.flatten().long()
            if block is None:
                indices = torch.cat([x_indices, y_indices])
                counts[rank, indices[:, None], indices] += 1
            else:
                counts[rank, x_indices[:, None], y_indices] += 1
                counts[rank, y_indices[:, None], x_indices] += 1
    assert (counts.sum(0) == 1).all()
    assert counts.sum((1, 2)).max() <= 1.06 * 80**2 / world_size


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
