"""Training from Python: `train(settings, out)` does what the command does."""

from .config import LossSettings, RunOptions, TrainSettings, read_settings
from .errors import Interrupted, RunError
from .latent_loss import LatentLoss
from .loop import train
from .optimizers import EMA, Muon
from .paper_loss import PaperLoss
from .presets import PRESETS
from .trainer import TrainingStep

__all__ = [
    "EMA",
    "PRESETS",
    "Interrupted",
    "LatentLoss",
    "LossSettings",
    "Muon",
    "PaperLoss",
    "RunError",
    "RunOptions",
    "TrainSettings",
    "TrainingStep",
    "read_settings",
    "train",
]
