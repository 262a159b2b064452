"""Loads training data: named data sets, image directories, tables, NumPy arrays and IDX files."""

from .dataset import Dataset
from .errors import DataError, NoTestSplitError
from .loading import load_data
from .settings import DataSettings

__all__ = ["DataError", "DataSettings", "Dataset", "NoTestSplitError", "load_data"]
