"""Selects the rows of a dataset, and converts them to points."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..tabular.schema import Schema, get_category_indices

PointTransform = Callable[[Tensor], Tensor]
"""Maps rows in the dataset's storage format to float32 points of shape (rows, d)."""

_MAX_ONE_HOT_WIDTH = 64  # heuristic. A category with more levels wraps around


def build_fixed_permutation(row_count: int) -> Tensor:
    """A random order of the indices that is the same in every call, so that a subset's cached features stay valid."""
    return torch.from_numpy(np.random.RandomState(0).permutation(row_count))


def scale_pixels(images: Tensor) -> Tensor:
    """Maps images that are uint8 or in [0, 1] to [−1, 1]."""
    half_range = 127.5 if images.dtype == torch.uint8 else 0.5
    return images / half_range - 1


def build_standardizer(reference: Tensor, schema: Schema = ()) -> PointTransform:
    """The transform gives numbers as z-scores of `reference`, an empty cell as 0, and categories one-hot."""
    reference_rows = reference.flatten(1)
    mean = reference_rows.nanmean(0)
    std = (reference_rows - mean).square().nanmean(0).sqrt()
    std = std.where(std > 0, 1)
    category_indices = get_category_indices(schema)
    std[category_indices] = torch.inf  # the z-score of a category's code becomes 0

    def standardize(values: Tensor) -> Tensor:
        rows = values.flatten(1).to(reference_rows.device)
        encodings = [((rows - mean) / std).nan_to_num()]
        for index in category_indices:
            width = min(len(schema[index].levels) + 1, _MAX_ONE_HOT_WIDTH)
            encodings.append(torch.nn.functional.one_hot(rows[:, index].long() % width, width))
        return torch.cat(encodings, dim=1).float()

    return standardize
