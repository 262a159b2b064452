"""A classifier, trained on the training data alone, that checks whether samples show the requested class."""

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..euler import MLP
from ..model.convolutional import ImageEncoder
from ..model.networks import set_backend
from .rows import PointTransform

# Heuristic hyperparameters.
_BATCH_SIZE = 128
_EPOCH_COUNT = 4
_MIN_STEPS = 100
_MAX_STEPS = 2000
_MAX_LEARNING_RATE = 5e-3
_WARMUP_FRACTION = 0.15
_WEIGHT_DECAY = 0.05
_MLP_HIDDEN_WIDTHS = (256, 256)
_ENCODER_CHANNELS = 32


class Classifier:
    """The constructor trains it from a fixed seed, and leaves the global generator's state unchanged."""

    def __init__(self, values: Tensor, labels: Tensor, to_points: PointTransform, backend: Backend = "auto") -> None:
        self._to_points = to_points
        is_image = values.dim() == 4
        self._input_shape = tuple(values.shape[1:]) if is_image else (values[0].numel(),)
        self._device = to_points(values[:1]).device
        self._output_labels, targets = labels.unique(return_inverse=True)  # one output for each label that occurs
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            self._network = _build_network(self._input_shape, len(self._output_labels), backend).to(self._device)
            self._train(values, targets)
        self._network.eval()

    @torch.no_grad()
    def compute_accuracy(self, values: Tensor, labels: Tensor) -> float:
        predictions = [self._compute_logits(batch).argmax(1) for batch in values.split(_BATCH_SIZE)]
        predicted_labels = self._output_labels[torch.cat(predictions).cpu()]
        return float((predicted_labels == labels).float().mean())

    def _train(self, values: Tensor, targets: Tensor) -> None:
        step_count = _EPOCH_COUNT * len(values) // _BATCH_SIZE
        step_count = min(max(step_count, _MIN_STEPS), _MAX_STEPS)
        optimizer = torch.optim.AdamW(self._network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, _MAX_LEARNING_RATE, total_steps=step_count, pct_start=_WARMUP_FRACTION
        )
        for indices in torch.randint(len(values), (step_count, _BATCH_SIZE)):
            logits = self._compute_logits(values[indices])
            loss = nn.functional.cross_entropy(logits, targets[indices].to(self._device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    def _compute_logits(self, values: Tensor) -> Tensor:
        inputs = self._to_points(values).unflatten(1, self._input_shape)
        return self._network(inputs)


def _build_network(input_shape: tuple[int, ...], class_count: int, backend: Backend) -> nn.Module:
    if len(input_shape) == 1:
        return MLP((input_shape[0], *_MLP_HIDDEN_WIDTHS, class_count), dropout=0.0, backend=backend)
    network = ImageEncoder(input_shape, class_count, channels=_ENCODER_CHANNELS)
    network.trains_in_bfloat16 = True
    set_backend(network, backend)
    return network
