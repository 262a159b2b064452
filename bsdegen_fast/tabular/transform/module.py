"""Maps vectors or a table's rows to Y, whose every component is N(0, 1), and back. See docs/tables.md.

Each column becomes the normal score of its quantile given the earlier columns: a Rosenblatt transform. The arithmetic
is NumPy's, in float64, whatever the tensors' device.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ..schema import Schema
from .decoder import decode_scores
from .serialization import TransformState, parse_state, serialize_state

STATE_KEY = "columns._extra_state"
_MIN_PROBABILITY = 1e-7


class TabularTransform(nn.Module):
    """Holds no buffers, which `.float()` would round. A state dict has it as JSON."""

    def __init__(self, state: TransformState, serialized: Tensor | None = None) -> None:
        super().__init__()
        self.state = state
        self._serialized = serialized

    @property
    def schema(self) -> Schema:
        return self.state.schema

    def encode(self, values: Tensor) -> Tensor:
        """Maps (rows, d) in the data's units to float64 normal scores. Ties and empty cells are spread at random."""
        columns = values.detach().cpu().T.double().contiguous().numpy()
        intervals = np.full((2, *columns.shape), 0.5)
        for model in self.state.models:
            if not model.is_determined:
                intervals[:, model.index] = model.compute_interval(columns)
        lower, upper = torch.from_numpy(intervals)
        probabilities = lower.lerp(upper, torch.rand_like(lower))
        return torch.special.ndtri(probabilities.clamp(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)).T.to(values.device)

    def decode(self, y: Tensor, labels: Tensor | None = None) -> Tensor:
        """Maps normal scores, (rows, d), to float64 rows. A table's class column takes `labels`, or 0.

        A row that breaks a relation is redrawn. The result depends on that row of `y` alone.
        """
        scores = y.detach().cpu().T.double().nan_to_num().contiguous().numpy()
        classes = np.zeros(len(y)) if labels is None else labels.cpu().numpy()
        columns = decode_scores(self.state, scores, classes)
        decoded = torch.from_numpy(columns).T.to(y.device)
        return decoded.where(y.isfinite(), torch.inf)  # an overflow must not look like a row

    def describe_contents(self) -> str:
        """Says what a model file with this transform discloses about the training rows."""
        group_size = self.state.min_group_size
        if group_size == 1:
            return "The model file holds exact values of single training rows: train a new run before you share it"
        names = "the columns' names and levels, " if self.schema else ""
        return (
            f"The model file holds the weights, {names}values that {group_size} or more rows share, and means, "
            f"histograms and regressions over groups of {group_size} or more rows. This is not differential privacy"
        )

    def get_extra_state(self) -> Tensor:
        """A loaded transform keeps its bytes, so that a resumed run's checkpoint matches the stored one."""
        if self._serialized is None:
            self._serialized = torch.frombuffer(bytearray(serialize_state(self.state)), dtype=torch.uint8)
        return self._serialized

    def set_extra_state(self, state: Tensor) -> None:
        serialized = state.to("cpu", copy=True)
        if self._serialized is None or not torch.equal(serialized, self._serialized):
            self.state = parse_state(serialized.numpy().tobytes())
            self._serialized = serialized


def read_transform(state_dict: dict[str, Tensor], prefix: str) -> TabularTransform | None:
    """Returns the transform in a model's state dict, if it has one."""
    if prefix + STATE_KEY not in state_dict:
        return None
    serialized = state_dict[prefix + STATE_KEY].to("cpu", copy=True)
    return TabularTransform(parse_state(serialized.numpy().tobytes()), serialized)
