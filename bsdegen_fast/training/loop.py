"""A whole run, from loading the data to the last checkpoint. The step itself is in trainer.py."""

import copy
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Unpack

from torch import Tensor

from ..data import Dataset
from ..model import BSDEGen, CustomModules, file_format
from ..model.context import Context
from ..tabular.transform import read_transform
from .builders import build_batches, build_transform, fit_settings, read_initial_model
from .checkpoint import MODEL_PREFIX
from .config import RunOptions, TrainSettings
from .datasets import (
    Labels,
    PassedData,
    compute_context_fingerprint,
    convert_data,
    load_context,
    load_dataset,
    reload_table,
)
from .distributed import DistributedContext, init_distributed
from .feature_extractor import FeatureExtractor
from .memory import require_memory
from .objective import CustomObjective, KernelFunction, LossFunction, resolve_objective
from .recorder import Launch, RunRecorder
from .run_directory import Run, RunDirectory
from .signals import SignalInterrupt, StopSignals
from .summary import VANISHING_GRADIENT_MESSAGE, describe_launch, has_vanishing_gradient, list_launch_notes
from .trainer import Trainer


def train(
    settings: TrainSettings,
    out: str | os.PathLike[str],
    options: RunOptions | None = None,
    *,
    data: PassedData | None = None,
    labels: Labels | None = None,
    context: Context | None = None,
    loss: LossFunction | None = None,
    kernel: KernelFunction | None = None,
    feature_extractor: FeatureExtractor | str | None = None,
    explicit_names: Collection[str] = (),
    **custom_modules: Unpack[CustomModules],
) -> BSDEGen:
    """Trains a run, or resumes it. Under torchrun, every rank makes this call.

    Args:
        settings: what the run computes.
        out: the run directory.
        options: the device, the backend and the other options of this launch.
        data: a `Dataset`, a tensor, an array or a pandas data frame, which overrides `settings.data.data`.
            It is read as its file would be. A torch `Dataset` is read one batch at a time.
        labels: for a tensor, an array or a torch `Dataset`, one integer or string for each row.
        context: (count, k), one continuous condition for each row, which overrides `settings.context`.
        loss: `loss(samples, batch)` returns a dict of scalar tensors, which are added to the other terms. Both
            arguments are (rows, *shape) in the data's units, and rows at one index share their class or context.
        kernel: an elementwise function of r² in the units of Y, which replaces the MMD's kernel.
        feature_extractor: a frozen module from images in [0, 1] to a list of feature maps, or the name of a timm
            model. It overrides `settings.loss.feature_extractor`.
        explicit_names: the settings that the user set. A note is printed for each that has no effect.
        custom_modules: as for `BSDEGen`. They are trained in place, except `autoencoder`, which is frozen.

    Returns:
        The model to sample from, in eval mode.

    Example:
        >>> settings = PRESETS["quick"].changed(steps=2)
        >>> model = train(settings, "runs/mine", RunOptions(quiet=True), data=torch.randn(99, 2))
    """
    options = options or RunOptions()
    settings, objective = resolve_objective(settings, loss, kernel, feature_extractor)
    settings, context_rows = load_context(settings, context)
    passed_dataset = convert_data(data, labels, settings)
    with init_distributed(options) as distributed, RunDirectory(Path(out)) as run_directory:
        log = partial(_print_lines, distributed.rank == 0 and not options.quiet)

        # Read the stored run, if any, and the data.
        stored_run = distributed.run_on_rank_0(run_directory.acquire)
        checkpoint = distributed.run_on_rank_0(run_directory.read_checkpoint)
        if stored_run and checkpoint:
            context_names = () if context_rows is None else ("context",)
            run_directory.require_arguments(stored_run, {*custom_modules, *objective.names, *context_names})
            if settings.loss.feature_start is None:  # its default would change with `steps`
                settings = settings.changed(feature_start=stored_run.settings.loss.feature_start)
        transform = read_transform(checkpoint or {}, MODEL_PREFIX)
        dataset = reload_table(settings.data, data, transform) or passed_dataset
        dataset = dataset or load_dataset(settings.data, stored_run, distributed)
        log(dataset.description)

        # Resolve the settings, and check that the run can start.
        run = _resolve_run(settings, dataset, context_rows, custom_modules, objective, distributed, run_directory.path)
        settings = run.settings
        require_memory(settings, dataset.values, distributed.device)
        if stored_run and checkpoint:
            run_directory.require_resumable(stored_run, run)

        # Build the trainer, in its initial state or in that of the checkpoint.
        initial_model = None
        if not checkpoint:
            initial_model = distributed.run_on_rank_0(partial(read_initial_model, settings))
            transform = distributed.run_on_rank_0(partial(build_transform, settings, dataset, objective))
        signals = StopSignals(can_abort_step=distributed.size == 1)  # other ranks would wait for an aborted step
        trainer = Trainer(
            settings,
            build_batches(settings, dataset, context_rows, distributed, transform),
            distributed,
            backend=options.backend,
            custom_modules=custom_modules,
            objective=objective,
            initial_model=initial_model,
            allow_interrupt=signals.allow_interrupt,
        )
        if not checkpoint and has_vanishing_gradient(trainer):
            raise ValueError(VANISHING_GRADIENT_MESSAGE)
        trainer.warm_up_step(options.cuda_graphs)
        if checkpoint:
            trainer.load_state_dict(checkpoint)
        del checkpoint, initial_model  # frees their tensors

        _update_stored_run(run_directory, stored_run, run, trainer, log)
        launch_description = describe_launch(trainer)
        log(launch_description, *list_launch_notes(trainer, explicit_names, run_directory.path))

        # Train.
        with signals, RunRecorder(Launch(run_directory, trainer, options, launch_description, signals)) as recorder:
            with suppress(SignalInterrupt):
                while trainer.state.global_step < settings.steps and not recorder.stop_signal:
                    terms = trainer.train_step()
                    recorder.record_step(terms)
            recorder.finish_run()

    model = trainer.sampler
    model.is_trained = True
    if custom_modules:  # the caller may train them again, which must not change the returned model
        model = copy.deepcopy(model)
    return model.eval()


def _print_lines(is_enabled: bool, *lines: str) -> None:
    if is_enabled:
        print(*lines, sep="\n", flush=True)


def _resolve_run(
    settings: TrainSettings,
    dataset: Dataset,
    context: Tensor | None,
    custom_modules: CustomModules,
    objective: CustomObjective,
    distributed: DistributedContext,
    run_path: Path,
) -> Run:
    """The run's final settings and its record."""
    settings = settings.changed(data=dataset.source, class_names=dataset.class_names or ())
    settings = fit_settings(settings, dataset, context, custom_modules)
    # A resumed run reads settings.json, so a new one must use the stored types too: tuples, not lists or tensors.
    settings = file_format.parse_settings(TrainSettings, file_format.serialize_settings(settings), run_path)

    record = file_format.RunRecord(
        dataset.fingerprint(), tuple(sorted(custom_modules)), objective.names, compute_context_fingerprint(context)
    )
    if distributed.run_on_rank_0(lambda: record) != record:
        raise ValueError("this rank's data differs from that of rank 0, or its context or custom modules do")
    return Run(settings, record)


def _update_stored_run(
    run_directory: RunDirectory, stored_run: Run | None, run: Run, trainer: Trainer, log: Callable[[str], None]
) -> None:
    """Writes the settings of `run`. If it extends a finished run, that run's model is kept first."""
    step = trainer.state.global_step
    if stored_run is not None and stored_run.settings.steps <= step < run.settings.steps:
        write_model = partial(run_directory.write_finished_model, trainer.sampler, stored_run.settings, step)
        model_path = trainer.distributed.run_on_rank_0(write_model)
        log(f"The finished model of step {step} is kept as {model_path}")
    if step <= run.settings.steps:
        trainer.distributed.run_on_rank_0(partial(run_directory.write_settings, run))
