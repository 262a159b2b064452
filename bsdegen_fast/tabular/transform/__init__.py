"""The column transform between a table's rows and Y."""

from .fitting import MAX_TRANSFORMED_COLUMNS, fit_transform
from .module import TabularTransform, read_transform
from .training_rows import encode_training_rows

__all__ = ["MAX_TRANSFORMED_COLUMNS", "TabularTransform", "encode_training_rows", "fit_transform", "read_transform"]
