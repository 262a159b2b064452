"""Two-sample tests and witness functions."""

from .test import MMDTestResult, mmd_test
from .witness import mmd_witness

__all__ = ["MMDTestResult", "mmd_test", "mmd_witness"]
