"""Fused kernels for BSDE-Gen and for the maximum mean discrepancy."""

# ruff: noqa: E402
import os
import signal
import sys
from typing import TYPE_CHECKING

# While `python -m` looks for its module, argv[0] is "-m" and the rest are that module's arguments.
_main_module = sys.orig_argv[-len(sys.argv)].removeprefix("-m") if sys.argv[:1] == ["-m"] else ""
if _main_module.startswith("bsdegen_fast."):
    # Ctrl-C while a command imports torch has nothing to clean up or to trace.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # GNU OpenMP reads this when torch loads it. Its default of 300,000 doubles a step's time beside a busy process,
    # and is no faster on an idle machine (bench/default_step.py).
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")

from .euler import MLP, LinearGenerator, LinearProcess, Paths, Process, fused_euler, fused_euler_step
from .mmd import MMDLoss, fused_mmd, median_distance, rms_distance
from .mmd.two_sample import MMDTestResult, mmd_test, mmd_witness

if TYPE_CHECKING:
    from .model import BSDEGen, ModelConfig, Noise, load

__all__ = [
    "MLP",
    "BSDEGen",
    "LinearGenerator",
    "LinearProcess",
    "MMDLoss",
    "MMDTestResult",
    "ModelConfig",
    "Noise",
    "Paths",
    "Process",
    "fused_euler",
    "fused_euler_step",
    "fused_mmd",
    "load",
    "median_distance",
    "mmd_test",
    "mmd_witness",
    "rms_distance",
]


def __getattr__(name: str) -> object:
    """The model needs libraries for files and data, which a user of the operations should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import model

    return getattr(model, name)
