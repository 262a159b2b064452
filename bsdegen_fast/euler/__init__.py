"""The fused Euler scheme for a forward-backward SDE."""

from .calibration import assume_precision
from .equations import LinearGenerator, LinearProcess, Process
from .mlp import MLP, Activation
from .precision import Precision, fastest_precision
from .solve import fused_euler, fused_euler_step
from .solvers import Paths

__all__ = [
    "MLP",
    "Activation",
    "LinearGenerator",
    "LinearProcess",
    "Paths",
    "Precision",
    "Process",
    "assume_precision",
    "fastest_precision",
    "fused_euler",
    "fused_euler_step",
]
