"""The functions that the ranks of the distributed tests run."""

import os
import runpy
import weakref

import torch
from training import custom_runs
from training.helpers import TINY_LATENT, make_images, make_tiny_settings

from bsdegen_fast.training import RunOptions, TrainingStep, progress
from bsdegen_fast.training.distributed import init_distributed

OPTIONS = RunOptions(device="cpu", rank_timeout=60)


def compute_loss_and_gradient(rows, device, global_mmd):
    """The MMD and the gradient that the optimiser would get for a slice of a fixed batch of 16, on fixed noise."""
    settings = make_tiny_settings(dropout=0.0, precision="full", global_mmd=global_mmd)
    step = TrainingStep(settings, make_images(), device)
    generator = torch.Generator().manual_seed(1)
    x0 = torch.randn(16, 3, generator=generator)
    dw = torch.randn(16, 4, 3, generator=generator) / 2
    step.model.draw_x0 = lambda count: x0[rows]
    step.model.register_forward_pre_hook(lambda _, arguments: (*arguments, dw[rows]))

    loss = step.ddp_loss(make_images()[:16][rows])["mmd"]
    loss.backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in step.model.parameters()])
    return loss.detach(), gradient


def compute_local_mmd_directions(rows, device):
    """The direction of each path's gradient under a global local MMD, for a slice of 16 fixed paths."""
    local = {"local_mmd": True, "kernel": "laplace", "bandwidths": (1.0,), "repulsion": 0.5}
    loss = TrainingStep(make_tiny_settings(**TINY_LATENT, **local, global_mmd=True), make_images(), device).loss
    paths, latents = torch.randn(2, 1, 16, 4, generator=torch.Generator().manual_seed(1))[:, :, rows]
    paths.requires_grad_()
    (gradient,) = torch.autograd.grad(loss.compute_mmd_terms(paths, latents)["mmd"], paths)
    return torch.nn.functional.normalize(gradient[0], dim=1)


def record_training(output_directory):
    """Saves this rank's gradients, and the rows, noise and final state of four steps, as RANK.pt."""
    with init_distributed(OPTIONS) as distributed:
        rows = slice(8 * distributed.rank, 8 * distributed.rank + 8)
        global_loss, global_gradient = compute_loss_and_gradient(rows, distributed, global_mmd=True)
        _, per_rank_gradient = compute_loss_and_gradient(rows, distributed, global_mmd=False)

        row_numbers = torch.arange(32, dtype=torch.uint8).view(32, 1, 1, 1)
        step = TrainingStep(make_tiny_settings(batch_size=8), row_numbers, distributed)
        batches = []
        x0_draws = []
        step.loss.register_forward_pre_hook(lambda _, arguments: batches.append(arguments[0].flatten()))
        step.model.register_forward_pre_hook(lambda _, arguments: x0_draws.append(arguments[0]))
        for _ in range(4):
            step()

        record = {
            "global_loss": global_loss,
            "local_mmd_directions": compute_local_mmd_directions(rows, distributed),
            "global_gradient": global_gradient,
            "per_rank_gradient": per_rank_gradient,
            "batches": torch.stack(batches),
            "x0": torch.cat(x0_draws),
            "state": step.state_dict(),
        }
        torch.save(record, output_directory / f"{distributed.rank}.pt")


def train_custom_cases(output_directory):
    """Saves the final weights of each case on this rank as RANK.pt."""
    progress.ProgressMonitor.write_preview = lambda *_: None
    with init_distributed(OPTIONS) as distributed:
        weights = {}
        for name in custom_runs.TWO_RANK_CASE_NAMES:
            weights[name] = custom_runs.train_resumed_and_uninterrupted(name, output_directory).state_dict()
        torch.save(weights, output_directory / f"{distributed.rank}.pt")


def check_teardown_order():
    freed_objects = []
    with init_distributed(OPTIONS) as distributed:
        ddp_module = distributed.wrap_ddp(torch.nn.Linear(2, 2))
        weakref.finalize(ddp_module.reducer, freed_objects.append, "reducer")
        weakref.finalize(ddp_module.process_group, freed_objects.append, "group")
    del ddp_module
    assert freed_objects[0] == "reducer"


def run_example(path, *arguments):
    os.environ["LOCAL_RANK"] = "0"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # two ranks cannot share one GPU
    runpy.run_path(str(path))["main"](*arguments)
