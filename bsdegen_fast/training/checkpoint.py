"""Everything that training steps change, and its conversion to and from a checkpoint's tensors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..model.custom_modules import get_optional_tensors
from ..torch_internals import get_buffer_slots, get_non_persistent_buffer_names
from .latent_loss import LatentLoss
from .optimizers import EMA
from .paper_loss import BSDELoss
from .precision_monitor import CHECKPOINT_KEY, UNKNOWN_FORMAT, PrecisionMonitor

# docs/run-format.md specifies the keys.
MODEL_PREFIX = "model."
_EMA_PREFIX = "ema."
_OPTIMIZER_PREFIX = "optimizer."
_STEP_KEY = "progress.step"
_SAMPLES_SEEN_KEY = "progress.samples_seen"
_QUEUE_KEY = "objective.codes"
_MAX_REPORTED_KEYS = 3

Checkpoint = dict[str, Tensor]


class TrainingState:
    """The state of a loss and its model, of any torch optimiser and of an EMA, and the position in the run.

    Attributes:
        global_step: the number of completed steps.
        samples_seen: the number of rows that all ranks drew in them.
        is_graphed: whether a CUDA graph holds the addresses of the tensors, which must then be restored in place.
    """

    def __init__(
        self, loss: BSDELoss, optimizer: torch.optim.Optimizer, ema: EMA, precision_monitor: PrecisionMonitor
    ) -> None:
        self.global_step = 0
        self.samples_seen = 0
        self.is_graphed = False
        self._model = loss.model
        self._loss = loss
        self._optimizer = optimizer
        self._ema = ema
        self._precision_monitor = precision_monitor
        self._buffer_owners = [module for module in loss.modules() if _get_persistent_buffers(module)]

    def state_dict(self) -> Checkpoint:
        """The contents of a checkpoint. The tensors are not copied."""
        tensors = {_STEP_KEY: torch.tensor(self.global_step), _SAMPLES_SEEN_KEY: torch.tensor(self.samples_seen)}
        tensors |= self._precision_monitor.state_dict()
        tensors |= self._model.state_dict(prefix=MODEL_PREFIX)
        if self._ema.decay:
            tensors |= self._ema.model.state_dict(prefix=_EMA_PREFIX)
        if isinstance(self._loss, LatentLoss):
            tensors[_QUEUE_KEY] = self._loss.queue
        for name, parameter in self._model.named_parameters():
            for key, value in self._optimizer.state.get(parameter, {}).items():
                if torch.is_tensor(value):
                    tensors[f"{_OPTIMIZER_PREFIX}{name}.{key}"] = value
        return tensors

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        current = self.state_dict()
        checkpoint = _adapt_checkpoint(checkpoint, current)
        _require_matching_tensors(checkpoint, current)
        self._copy_from(checkpoint)
        self._precision_monitor.load_state_dict(checkpoint)

    @contextmanager
    def restore_on_exit(self) -> Iterator[None]:
        """Undoes the steps taken inside the block, however it ends."""
        snapshot = {name: tensor.to("cpu", copy=True) for name, tensor in self.state_dict().items()}
        try:
            yield
        finally:
            self._optimizer.zero_grad()
            self._ema.share_buffers()
            self._copy_from(snapshot)

    @contextmanager
    def rollback_on_interrupt(self) -> Iterator[None]:
        """Undoes an interrupted forward and backward pass: its gradients, and its changes to buffers."""
        backups = []
        if not self.is_graphed:
            for module in self._buffer_owners:
                for name, buffer in _get_persistent_buffers(module).items():
                    backups.append((module, name, buffer, buffer.clone()))
        try:
            yield
        except KeyboardInterrupt:
            for module, name, buffer, backup in backups:
                get_buffer_slots(module)[name] = buffer.copy_(backup)
            self._optimizer.zero_grad()
            raise

    def _copy_from(self, checkpoint: Checkpoint) -> None:
        for name, tensor in self.state_dict().items():
            if name in checkpoint:
                tensor.copy_(checkpoint[name])
            else:
                tensor.zero_()
        if not self.is_graphed:
            self._replace_optimizer_state(checkpoint)
        self.global_step = int(checkpoint[_STEP_KEY])
        self.samples_seen = int(checkpoint[_SAMPLES_SEEN_KEY])

    def _replace_optimizer_state(self, checkpoint: Checkpoint) -> None:
        """Copying in place is not enough for an optimiser that creates its state in its first step."""
        parameters = []
        for group in self._optimizer.param_groups:
            parameters += group["params"]
        indices_by_parameter = {parameter: index for index, parameter in enumerate(parameters)}
        indices_by_prefix = {
            _OPTIMIZER_PREFIX + name: indices_by_parameter[parameter]
            for name, parameter in self._model.named_parameters()
            if parameter in indices_by_parameter
        }

        optimizer_state: dict[int, dict[str, Tensor]] = {}
        for name, tensor in checkpoint.items():
            prefix, _, key = name.rpartition(".")
            if prefix in indices_by_prefix:
                optimizer_state.setdefault(indices_by_prefix[prefix], {})[key] = tensor.clone()
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": optimizer_state})


def _get_persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    excluded_names = get_non_persistent_buffer_names(module)
    return {name: buffer for name, buffer in module.named_buffers(recurse=False) if name not in excluded_names}


def _adapt_checkpoint(checkpoint: Checkpoint, current: Checkpoint) -> Checkpoint:
    """Adds the entries that older checkpoints lack, and resizes the queue, whose length depends on the rank count."""
    checkpoint = {CHECKPOINT_KEY: UNKNOWN_FORMAT} | checkpoint
    for prefix in (MODEL_PREFIX, _EMA_PREFIX, _OPTIMIZER_PREFIX):
        checkpoint = get_optional_tensors(current, prefix) | checkpoint
    if _QUEUE_KEY in checkpoint and _QUEUE_KEY in current:
        stored_queue = checkpoint[_QUEUE_KEY]
        indices = torch.arange(current[_QUEUE_KEY].shape[1]) % stored_queue.shape[1]
        checkpoint[_QUEUE_KEY] = stored_queue[:, indices]
    return checkpoint


def _require_matching_tensors(checkpoint: Checkpoint, current: Checkpoint) -> None:
    mismatched_names = []
    for name, tensor in current.items():
        if name not in checkpoint or checkpoint[name].shape != tensor.shape:
            mismatched_names.append(name)
    for name in checkpoint:
        if name not in current and not name.startswith(_OPTIMIZER_PREFIX):
            mismatched_names.append(name)
    if mismatched_names:
        examples = ", ".join(mismatched_names[:_MAX_REPORTED_KEYS])
        raise ValueError(f"the checkpoint does not fit this model: they differ in {examples}")
