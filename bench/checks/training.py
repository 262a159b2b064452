"""Checks of the training step on a device: CUDA graphs, host syncs and resuming."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import SkipTest

import torch
from measure import read_json_lines
from torch import Tensor

from bsdegen_fast import ModelConfig, load
from bsdegen_fast.backends import Backend
from bsdegen_fast.backends.cuda_graph import forbid_host_sync
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.training import PRESETS, RunOptions, TrainingStep, TrainSettings, train

from .common import Check, CheckResult

SMALL_MODEL = ModelConfig(d_x=4, d_w=4, time_steps=4, y0_widths=(16, 16), z_widths=(16, 16))

_SMALL_BATCH_SIZE = 8
_CLASS_COUNT = 3
_STEP_COUNT = 5
_INTERRUPTED_STEP = 3
_FINAL_STEP = 20
# A graph runs the same kernels on the same values. A stale batch or frozen noise would give errors near 1.
_MAX_GRAPH_LOSS_ERROR = 1e-4
_MAX_GRAPH_UPDATE_ERROR = 1e-3


def draw_images(count: int, side: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, 1, side, side), dtype=torch.uint8, generator=generator)


def flatten_parameters(module: torch.nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def _build_labels(images: Tensor) -> Tensor:
    return torch.arange(len(images)) % _CLASS_COUNT


def _require_cuda(device: torch.device) -> None:
    if device.type != "cuda":
        raise SkipTest("needs a CUDA GPU")


def _run_steps(
    settings: TrainSettings, images: Tensor, device: torch.device, cuda_graphs: bool
) -> tuple[Tensor, Tensor]:
    """Returns the losses of a few steps, and the change in the weights."""
    step = TrainingStep(settings, images, device, labels=_build_labels(images), cuda_graphs=cuda_graphs)
    assert step.is_graphed == cuda_graphs, "the step has a host sync, so it was not captured"
    initial_weights = flatten_parameters(step.sampler)
    losses = [step() for _ in range(_STEP_COUNT)]
    step.model.precision = "full"  # calibration can make this change, which requires a new capture
    losses.append(step())
    return torch.stack(losses), flatten_parameters(step.sampler) - initial_weights


def _check_cuda_graph(settings: TrainSettings, images: Tensor, device: torch.device) -> CheckResult:
    _require_cuda(device)
    eager_losses, eager_update = _run_steps(settings, images, device, cuda_graphs=False)
    graph_losses, graph_update = _run_steps(settings, images, device, cuda_graphs=True)
    loss_error = compute_relative_error(graph_losses, eager_losses)
    update_error = compute_relative_error(graph_update, eager_update)
    assert loss_error < _MAX_GRAPH_LOSS_ERROR, f"the losses differ by {loss_error}"
    assert update_error < _MAX_GRAPH_UPDATE_ERROR, f"the weight updates differ by {update_error}"
    return {"loss error": loss_error, "update error": update_error}


def _check_no_host_sync(
    settings: TrainSettings, images: Tensor, device: torch.device, backend: Backend = "auto"
) -> CheckResult:
    _require_cuda(device)
    labels = _build_labels(images)
    step_counts = {}
    for cuda_graphs in (False, True):
        step = TrainingStep(settings, images, device, labels=labels, backend=backend, cuda_graphs=cuda_graphs)
        step()
        with forbid_host_sync():
            losses = torch.stack([step() for _ in range(_STEP_COUNT)])
        assert losses.isfinite().all(), f"a loss is not finite: {losses.tolist()}"
        mode = "graphed" if step.is_graphed else "eager"
        step_counts[f"{mode} steps"] = _STEP_COUNT
    return step_counts


def _check_resume(settings: TrainSettings, images: Tensor, device: torch.device) -> CheckResult:
    options = RunOptions(device=str(device), quiet=True)

    def train_until(final_step: int, run_directory: Path) -> None:
        run_settings = replace(settings, steps=final_step, lr_schedule="constant")
        train(run_settings, run_directory, options, data=images, labels=_build_labels(images))

    def draw_samples(run_directory: Path) -> Tensor:
        return load(run_directory).to(device).sample(4, seed=0)

    with tempfile.TemporaryDirectory() as directory:
        resumed_run = Path(directory, "resumed")
        uninterrupted_run = Path(directory, "uninterrupted")
        train_until(_INTERRUPTED_STEP, resumed_run)
        train_until(_FINAL_STEP, resumed_run)
        train_until(_FINAL_STEP, uninterrupted_run)

        resumed_log = read_json_lines(resumed_run / "metrics.jsonl")
        uninterrupted_log = read_json_lines(uninterrupted_run / "metrics.jsonl")
        actual_losses = [entry["loss"] for entry in resumed_log]
        expected_losses = [entry["loss"] for entry in uninterrupted_log]
        assert actual_losses == expected_losses, f"the losses are {actual_losses}, expected {expected_losses}"
        assert torch.equal(draw_samples(resumed_run), draw_samples(uninterrupted_run)), "the samples differ"
    return {
        "steps": len(actual_losses),
        "last loss": actual_losses[-1],
        "last step's seconds": resumed_log[-1]["seconds"],
    }


def _build_variants(small: bool, image_side: int) -> dict[str, TrainSettings]:
    paper = replace(PRESETS["paper"], ema_decay=0.9)
    quick = PRESETS["quick"]
    unet = PRESETS["unet"]
    if small:
        paper = replace(paper, model=SMALL_MODEL, batch_size=_SMALL_BATCH_SIZE)
        quick = replace(quick, batch_size=_SMALL_BATCH_SIZE)
        unet = replace(unet, batch_size=_SMALL_BATCH_SIZE)
    # The decoder is explicit, because the automatic choice would classify random pixels as photographs.
    modulated = quick.changed(decoder="modulated")
    return {
        "paper": paper,
        "drift samples": replace(paper, drift_samples=2 if small else 8),
        "stepwise": replace(paper, model=replace(SMALL_MODEL, generator_b=(-1.0,) * image_side**2)),
        "encoder-decoder": replace(paper, model=replace(SMALL_MODEL, alpha=0.5, encoder_widths=(16,))),
        "quick": modulated,
        "unet": unet,
        "photographs": quick.changed(decoder="denoising"),
        "conditional": modulated.changed(conditional=True),
    }


def build_checks(device: torch.device, small: bool) -> dict[str, Check]:
    """Returns the checks by name."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    image_side = 5 if small else 28
    variants = _build_variants(small, image_side)
    # 2.5 batches, so that a few steps cross the end of an epoch.
    images = draw_images(variants["paper"].batch_size * 5 // 2, image_side)
    checks: dict[str, Check] = {}

    def add_checks(title: str, check: Callable[..., CheckResult], variant_names: Iterable[str]) -> None:
        for name in variant_names:
            checks[f"{title}, {name}"] = partial(check, variants[name], images, device)

    check_pytorch_backend = partial(_check_no_host_sync, backend="torch")
    add_checks("graphed steps equal eager steps", _check_cuda_graph, variants)
    add_checks("no host sync", _check_no_host_sync, variants)
    add_checks("no host sync on the PyTorch backend", check_pytorch_backend, ["drift samples", "quick"])
    add_checks("resumed run equals uninterrupted run", _check_resume, ["drift samples", "conditional", "unet"])
    return checks
