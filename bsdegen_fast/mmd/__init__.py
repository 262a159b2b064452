"""The maximum mean discrepancy, in memory linear in the rows. loss.py has the estimator and describes its stages."""

from .distances import median_distance, rms_distance
from .loss import fused_mmd
from .module import MMDLoss

__all__ = ["MMDLoss", "fused_mmd", "median_distance", "rms_distance"]
