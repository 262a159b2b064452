"""Loads the files that the command compares: held-out data, and samples from any source."""

from dataclasses import replace

from ..data import Dataset, DataSettings, NoTestSplitError, load_data
from ..data.errors import AmbiguousRangeError
from ..tabular.schema import Schema
from .rows import build_fixed_permutation
from .subsets import require_sample_count


def load_test_split(settings: DataSettings, like: Schema) -> Dataset | None:
    try:
        return load_data(settings, "test", like)
    except NoTestSplitError:
        return None


def load_held_out_file(settings: DataSettings, like: Schema) -> Dataset:
    """Returns the test split of the data that `settings` names, or all of it if it has none."""
    return load_test_split(settings, like) or load_data(settings, like=like)


def load_real_data(
    settings: DataSettings, test_data: str | None, fallback_range: tuple[float, float] | None
) -> tuple[Dataset | None, Dataset]:
    """Returns the training data and the held-out data, or if none is held out, None and all the data.

    `fallback_range` applies only if black and white are ambiguous, since it may describe the samples alone.
    """
    try:
        data = load_data(settings)
    except AmbiguousRangeError:
        if fallback_range is None:
            raise
        settings = replace(settings, value_range=fallback_range)
        data = load_data(settings)

    if test_data is not None:
        return data, load_held_out_file(replace(settings, data=test_data), data.schema)
    test = load_test_split(settings, data.schema)
    return (None, data) if test is None else (data, test)


def load_samples(settings: DataSettings, like: Schema, count: int | None) -> Dataset:
    """With `count`, returns a fixed random subset, since a file may be sorted by class."""
    samples = load_data(settings, like=like)
    if count is None:
        return samples
    require_sample_count(count)
    indices = build_fixed_permutation(len(samples.values))[:count].sort().values
    return replace(samples, values=samples.values[indices], labels=None)
