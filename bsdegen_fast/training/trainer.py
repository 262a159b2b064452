"""The training step. `train`, `TrainingStep` and so the benchmarks all run `Trainer.train_step`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Unpack

import torch
from torch import Tensor

from ..backends import Backend, cuda_graph
from ..backends.allocator import keep_freed_memory
from ..data import Dataset
from ..data.loading import ARRAY_SOURCE
from ..euler import assume_precision
from ..model import BSDEGen, CustomModules
from ..model.context import Context
from ..model.serialization import StoredModel
from .batches import BatchSampler
from .builders import (
    build_batches,
    build_feature_loss,
    build_loss,
    build_model,
    build_transform,
    fit_settings,
    read_initial_model,
)
from .checkpoint import Checkpoint, TrainingState
from .config import TrainSettings
from .datasets import convert_passed_data, load_context
from .distributed import DistributedContext
from .feature_extractor import FeatureExtractor
from .objective import CustomObjective, KernelFunction, LossFunction, LossTerms, require_finite_step, resolve_objective
from .optimizers import EMA, build_optimizer, compute_lr_factor
from .paper_loss import sum_loss_terms
from .precision_monitor import PrecisionMonitor, is_measurement_due
from .seeding import RandomStream, fork_seeded_rng

_WARM_UP_ROW_COUNT = 2  # in each group: the smallest batch that the loss accepts


class Trainer:
    """Builds the model, the loss, the optimiser and the EMA, and trains them. Call `warm_up_step` first.

    Args:
        settings: the result of `fit_settings`.
        batches: the data.
        distributed: the device and the ranks.
        backend: as in `RunOptions`.
        custom_modules: as for `BSDEGen`.
        objective: the user's functions in the loss.
        initial_model: the weights to start from, for fine-tuning.
        allow_interrupt: returns a context in which a signal may abort the step.
    """

    def __init__(
        self,
        settings: TrainSettings,
        batches: BatchSampler,
        distributed: DistributedContext,
        *,
        backend: Backend,
        custom_modules: CustomModules,
        objective: CustomObjective,
        initial_model: StoredModel | None,
        allow_interrupt: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.settings = settings
        self.batches = batches
        self.distributed = distributed
        self.objective = objective
        self._allow_interrupt = allow_interrupt

        with fork_seeded_rng(distributed.device, settings.seed, RandomStream.WEIGHTS):
            self.model = build_model(settings, batches, backend, custom_modules, initial_model)
            self.loss = build_loss(settings, self.model, batches, distributed, objective)
            self._feature_loss = build_feature_loss(settings, self.loss, batches, objective)
        self.ddp_loss = distributed.wrap_ddp(self._feature_loss or self.loss)
        self.optimizer = build_optimizer(self.model, settings)  # any torch optimiser works here
        self.ema = EMA(self.model, settings.ema_decay)

        keep_freed_memory()
        self._base_learning_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self._precision_monitor = PrecisionMonitor(self.model, self.ema.model, self._count_paths())
        self.state = TrainingState(self.loss, self.optimizer, self.ema, self._precision_monitor)
        self._replay_graph: Callable[[Tensor], LossTerms] | None = None
        self._graph_precision = self.model.precision

    def train_step(self) -> LossTerms:
        """Trains on the next batch, and returns the terms of its loss."""
        state = self.state
        distributed = self.distributed

        lr_factor = compute_lr_factor(self.settings, state.global_step)
        self._scale_learning_rate(lr_factor)
        if is_measurement_due(state.global_step):
            self._precision_monitor.update_precision()
        if state.is_graphed and self._graph_precision != self.model.precision:
            self.warm_up_step(cuda_graphs=True)

        noise_position = (distributed.rank, state.global_step)
        with fork_seeded_rng(distributed.device, self.settings.seed, RandomStream.NOISE, *noise_position):
            indices = self.batches.draw_indices(state.samples_seen)
            if self._feature_loss is not None:
                self._feature_loss.select_phase(state.global_step)
                indices = self._feature_loss.select_rows(indices)
            update_weights = self._replay_graph or self._update_weights
            with assume_precision(self.model.z_net):
                terms = update_weights(indices)
        if self._feature_loss is not None:
            self._feature_loss.decay_weights(lr_factor)

        state.global_step += 1
        state.samples_seen += distributed.size * indices.numel()
        self.ema.update(state.global_step)
        return terms

    def _update_weights(self, indices: Tensor) -> LossTerms:
        """The forward pass, the backward pass and the optimiser step. This is what a CUDA graph captures."""
        with self.state.rollback_on_interrupt(), self._allow_interrupt():
            batch = self.batches.get_batch(indices)
            terms = self.ddp_loss(batch.values, batch.labels, **batch.get_optional_arguments())
            sum_loss_terms(terms).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {name: term.detach() for name, term in terms.items()}

    def _scale_learning_rate(self, factor: float) -> None:
        for group, base_rate in zip(self.optimizer.param_groups, self._base_learning_rates, strict=True):
            if torch.is_tensor(group["lr"]):
                group["lr"].fill_(factor * base_rate)
            else:
                group["lr"] = factor * base_rate

    def warm_up_step(self, cuda_graphs: bool) -> None:
        """Runs trial updates and undoes them. Captures the update as a CUDA graph if that is allowed and possible.

        A faulty module then fails before any file is written. DDP also finalises its buckets, and so the order of its
        sums, which would otherwise differ between the first step after resuming and that step of an uninterrupted run.
        """
        state = self.state
        self._replay_graph = None  # frees the memory of an earlier graph
        self._graph_precision = self.model.precision
        state.is_graphed = cuda_graphs and self._can_capture_graph()
        with (
            state.restore_on_exit(),
            fork_seeded_rng(self.distributed.device, self.settings.seed, RandomStream.WEIGHTS),
            assume_precision(self.model.z_net),
        ):
            indices = self.batches.draw_indices(0)
            if state.is_graphed:
                self._replay_graph = cuda_graph.capture_graph(self._update_weights, indices, self.optimizer)
                state.is_graphed = self._replay_graph is not None
            elif self.objective.names:  # a custom function may need a whole batch
                require_finite_step(self._update_weights(indices), self.model)
            elif self.batches.context is not None:  # two rows do not give two contexts and a target
                self._update_weights(indices)
            else:
                self._update_weights(indices[:, :_WARM_UP_ROW_COUNT])

    def _can_capture_graph(self) -> bool:
        # A graph would freeze custom Python code, and hide a failed rank from NCCL's watchdog.
        has_custom_code = self.model.own_parts or self.objective.names or self.batches.row_source is not None
        if has_custom_code or self.distributed.size > 1:
            return False
        if self._feature_loss is not None:  # its terms change during the run
            return False
        # It would also freeze a learning rate that is not on the GPU.
        return all(torch.is_tensor(group["lr"]) and group["lr"].is_cuda for group in self.optimizer.param_groups)

    def _count_paths(self) -> int:
        """The paths in one step. An encoder-decoder also solves one for each data row."""
        paths_per_group = self.batches.paths_per_group
        if self.settings.model.alpha > 0:
            paths_per_group += self.batches.rows_per_group
        return self.batches.group_count * paths_per_group

    @property
    def sampler(self) -> BSDEGen:
        """The model to sample from, which has the EMA weights."""
        return self.ema.model

    @property
    def is_graphed(self) -> bool:
        return self.state.is_graphed

    def state_dict(self) -> Checkpoint:
        """The contents of a checkpoint. The tensors are not copied."""
        return self.state.state_dict()

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self.state.load_state_dict(checkpoint)


class TrainingStep(Trainer):
    """The step of `train`, with no run directory. Each call trains on the next batch.

    It waits for the device only to measure the errors of `precision`, once in up to 128 steps.

    Args:
        settings: as for `train`.
        values: the data, (count, C, H, W) or (count, d), or a torch `Dataset`.
        device: the device to train on.
        labels: for a conditional model, (count,) non-negative integers.
        context, loss, kernel, feature_extractor: as for `train`.
        backend, cuda_graphs: as in `RunOptions`.
        custom_modules: as for `BSDEGen`.

    Returns:
        From a call, the loss. `terms` then has its terms, and `sampler` is the model to sample from.

    Example:
        >>> step = TrainingStep(PRESETS["quick"], torch.randn(500, 2), "cpu")
        >>> losses = [step() for _ in range(3)]
    """

    def __init__(
        self,
        settings: TrainSettings,
        values: Tensor | torch.utils.data.Dataset,
        device: torch.device | str | DistributedContext,
        *,
        labels: Tensor | None = None,
        context: Context | None = None,
        loss: LossFunction | None = None,
        kernel: KernelFunction | None = None,
        feature_extractor: FeatureExtractor | str | None = None,
        backend: Backend = "auto",
        cuda_graphs: bool = True,
        **custom_modules: Unpack[CustomModules],
    ) -> None:
        settings, objective = resolve_objective(settings, loss, kernel, feature_extractor)
        settings, context_rows = load_context(settings, context)
        if isinstance(values, Tensor):
            dataset = Dataset(ARRAY_SOURCE, "", values, labels, is_field=settings.describes_fields)
        else:
            dataset = convert_passed_data(values, labels, settings)
            settings = settings.changed(class_names=dataset.class_names or ())
        settings = fit_settings(settings, dataset, context_rows, custom_modules)

        transform = build_transform(settings, dataset, objective)
        distributed = device if isinstance(device, DistributedContext) else DistributedContext(torch.device(device))
        super().__init__(
            settings,
            build_batches(settings, dataset, context_rows, distributed, transform),
            distributed,
            backend=backend,
            custom_modules=custom_modules,
            objective=objective,
            initial_model=read_initial_model(settings),
        )
        self.warm_up_step(cuda_graphs)

    def __call__(self) -> Tensor:
        self.terms = self.train_step()
        return sum_loss_terms(self.terms)
