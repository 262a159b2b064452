"""Metrics and plots of samples. `evaluate` and `compare_samples` are the Python forms of the command.

A constant marked "heuristic" was chosen by hand.
"""

from .comparison import compare_samples
from .report import Report
from .scoring import evaluate

__all__ = ["Report", "compare_samples", "evaluate"]
