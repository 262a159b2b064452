"""Scores samples from any source, with no model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..backends import Backend
from ..data import Dataset, DataSettings
from ..data.loading import load_array
from ..data.value_range import MAX_8_BIT
from ..tabular.schema import Schema
from .metrics import Scorer
from .pretrained_metrics import PretrainedMetrics
from .report import SAMPLES_COLUMN, Report
from .subsets import MIN_ROW_COUNT, has_columns, select_subsets

_RGB_CHANNEL_COUNT = 3


@torch.no_grad()
def compare_samples(
    samples: Any,
    reference: Any,
    *,
    train: Any = None,
    settings: DataSettings | None = None,
    inception: bool = True,
    dinov2: bool | None = None,
    weights: Path | None = None,
    feature_extractor: str | None = None,
    device: torch.device | str = "cpu",
    backend: Backend = "auto",
    quiet: bool = False,
) -> Report:
    """Compares all of `samples` with `reference`, by the metrics of `evaluate`.

    Args:
        samples, reference: images or rows. Each is a `Dataset`, or a tensor, an array or a pandas data frame, which
            is read as its file would be.
        train: the samples' training data, if `reference` is held out. It adds the real-data baseline and the check
            for copies, and limits `reference` as `evaluate` does.
        settings: how to read those of the three that are not a `Dataset`, such as their layout or value range.
        inception, dinov2, weights, feature_extractor, quiet: as for `evaluate`.
        device, backend: where the metrics run.

    Returns:
        The metrics. Print the report for a table.

    Example:
        >>> report = compare_samples(torch.randn(100, 2), torch.randn(200, 2))
        >>> distance = report.figures["quick distance"]["samples"]
    """
    sources = {"train": train, "reference": reference, "samples": samples}
    if train is None:
        del sources["train"]
    datasets = _load_datasets(sources, settings or DataSettings())
    is_image = datasets["samples"].is_image
    sample_rows = _round_to_8_bits(datasets["samples"].values) if is_image else datasets["samples"].values

    data = datasets["reference"]
    reference_rows = data.values
    baseline_rows = None
    if train is None:
        report = Report([f"{len(sample_rows):,} samples against {len(reference_rows):,} reference rows"])
    else:
        data = datasets["train"]
        reference_subset, baseline = select_subsets(data, datasets["reference"], len(sample_rows))
        reference_rows = reference_subset.values
        baseline_rows = baseline.values
        counts = f"{len(sample_rows):,} samples, and {len(baseline_rows):,} real training rows"
        report = Report([f"{counts}, against {len(reference_rows):,} held-out rows"])

    device = torch.device(device)
    pretrained_metrics = PretrainedMetrics(
        report,
        is_image=is_image,
        inception=inception,
        dinov2=dinov2,
        weights=weights,
        feature_extractor=feature_extractor,
        device=device,
        backend=backend,
        quiet=quiet,
    )
    scorer = Scorer(report, reference_rows, data, is_image, device, backend)
    scorer.add_distances({SAMPLES_COLUMN: sample_rows}, baseline_rows, pretrained_metrics)
    if train is not None:
        closest = scorer.add_copy_metrics(sample_rows, is_reference_held_out=True)
        report.closest = closest if is_image else None  # other rows have standard units only in a model
    return report


def _load_datasets(sources: dict[str, Any], settings: DataSettings) -> dict[str, Dataset]:
    """Loads each source on the CPU with the columns of the first, and checks that all hold the same kind of row."""
    datasets: dict[str, Dataset] = {}
    schema: Schema = ()
    for name, source in sources.items():
        dataset = load_array(source, None, settings, schema, name)
        if len(dataset.values) < MIN_ROW_COUNT:
            raise ValueError(f"{name} needs at least {MIN_ROW_COUNT} rows, and has {len(dataset.values)}")
        if datasets and not has_columns(dataset, schema):
            raise ValueError(
                f"{name} has other columns, levels or empty cells than {next(iter(datasets))}: "
                "give all as tables or all as arrays, and load a Dataset with like= the schema of the first"
            )
        schema = dataset.schema
        datasets[name] = replace(dataset, values=dataset.values.cpu())

    if any(dataset.is_image and dataset.values.shape[1] == _RGB_CHANNEL_COUNT for dataset in datasets.values()):
        datasets = {name: _expand_gray_to_rgb(dataset) for name, dataset in datasets.items()}
    _require_same_kind(datasets)
    return datasets


def _expand_gray_to_rgb(dataset: Dataset) -> Dataset:
    if not dataset.is_image:
        return dataset
    return replace(dataset, values=dataset.values.expand(-1, _RGB_CHANNEL_COUNT, -1, -1))


def _require_same_kind(datasets: dict[str, Dataset]) -> None:
    expected = _describe_kind(datasets["samples"])
    for name, dataset in datasets.items():
        if _describe_kind(dataset) != expected:
            raise ValueError(
                f"samples has {expected}, and {name} has {_describe_kind(dataset)}: "
                "read both with one --image-size or --layout, which in Python are fields of settings"
            )


def _describe_kind(dataset: Dataset) -> str:
    noun = "images" if dataset.is_image else "rows"
    return f"{noun} of shape {tuple(dataset.values.shape[1:])}"


def _round_to_8_bits(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    return (images * MAX_8_BIT).round_().clamp_(0, MAX_8_BIT).to(torch.uint8)
