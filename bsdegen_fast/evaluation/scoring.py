"""Scores a model's samples against held-out data, beside the same metrics for real data."""

from pathlib import Path

import torch
from torch import Tensor

from ..data import Dataset
from ..model import BSDEGen
from ..model.context import Context, convert_context
from ..tabular.schema import is_table
from .metrics import Scorer
from .pretrained_metrics import PretrainedMetrics
from .report import REAL_COLUMN, SAMPLES_COLUMN, ZERO_Z_COLUMN, Report
from .subsets import Subset, has_columns, require_sample_count, select_subsets

DEFAULT_SAMPLE_COUNT = 10_000


@torch.no_grad()
def evaluate(
    model: BSDEGen,
    train: Dataset,
    test: Dataset | None = None,
    *,
    count: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
    context: Context | None = None,
    inception: bool = True,
    dinov2: bool | None = None,
    weights: Path | None = None,
    feature_extractor: str | None = None,
    zero_z: bool = False,
    quiet: bool = False,
) -> Report:
    """Compares `count` samples, and as many training rows, with `test`, on the model's device.

    Args:
        model: the model to score.
        train: its training data.
        test: held-out data. With None, half of `train` is used instead.
        count, seed: the number of samples, and the seed of their noise.
        context: for a model that takes one, the context of each row of `train`.
        inception: adds FID and KID for images.
        dinov2: adds the DINOv2 distance for images. None adds it with `inception`, if the network can be loaded.
        weights: a file of Inception's weights, torchvision's or pytorch-fid's, to use instead of the download.
        feature_extractor: the name of the network that the model was trained on. Its metrics are omitted.
        zero_z: also scores the model with Z set to 0.
        quiet: hides the progress bars.

    Returns:
        The metrics. Print the report for a table.

    Example:
        >>> points = Dataset("points", "", torch.randn(200, 2))
        >>> report = evaluate(BSDEGen(ModelConfig(shape=(2,), time_steps=4)), points)
        >>> distance = report.figures["quick distance"]["samples"]
    """
    require_sample_count(count)
    _check_dataset(train, model)
    if test is not None:
        _check_dataset(test, model)
    reference, baseline = select_subsets(train, test, count)
    sample_context = None if context is None else _select_context(context, baseline)
    sample_classes = baseline.list_classes() if model.config.conditional else None
    report = Report(notes=_describe_subsets(reference, baseline, is_held_out=test is not None))

    device = model.data_offset.device
    is_image = model.config.is_image
    pretrained_metrics = PretrainedMetrics(  # before sampling, so that invalid weights raise at once
        report,
        is_image=is_image,
        inception=inception,
        dinov2=dinov2,
        weights=weights,
        feature_extractor=feature_extractor,
        device=device,
        backend=model.backend,
        quiet=quiet,
    )

    samplers = {SAMPLES_COLUMN: model}
    if zero_z:
        samplers[ZERO_Z_COLUMN] = model.without_z()
    sample_sets = {}
    for column, sampler in samplers.items():
        chunks = sampler.export_chunks(len(baseline.values), seed, sample_classes, context=sample_context)
        sample_sets[column] = torch.cat(list(chunks))

    scorer = Scorer(report, reference.values, train, is_image, device, model.backend)
    scorer.add_distances(sample_sets, baseline.values, pretrained_metrics)
    if sample_classes is not None and not is_table(model.schema):  # a table's rows contain their class
        labelled_sets = {column: (values, sample_classes) for column, values in sample_sets.items()}
        reference_classes = reference.list_classes()
        if test is not None and reference_classes is not None:
            labelled_sets[REAL_COLUMN] = (reference.values, reference_classes)
        scorer.add_class_agreement(labelled_sets)
    closest = scorer.add_copy_metrics(sample_sets[SAMPLES_COLUMN], is_reference_held_out=test is not None)
    report.closest = closest if is_image else _standardize_pairs(model, closest)
    return report


def _check_dataset(dataset: Dataset, model: BSDEGen) -> None:
    if not has_columns(dataset, model.schema):
        raise ValueError(f"{dataset.source} has other columns or levels than the model: load it with like=model.schema")
    shape = tuple(dataset.values.shape[1:])
    if shape != model.config.shape:
        raise ValueError(f"the model draws the shape {model.config.shape}, and {dataset.source} has {shape}")
    if dataset.is_field and model.config.is_image:
        raise ValueError(f"the model draws images, and {dataset.source} was read with --layout fields")


def _select_context(context: Context, baseline: Subset) -> Tensor:
    """The samples take the contexts of the baseline's rows, as they take their classes."""
    rows = convert_context(context)
    train = baseline.dataset
    if len(rows) != train.row_count:
        raise ValueError(f"context must have one row for each of {train.row_count:,} training rows, not {len(rows):,}")
    if train.row_source is not None:
        rows = rows[train.row_source.subset_indices]
    return rows[baseline.indices]


def _describe_subsets(reference: Subset, baseline: Subset, is_held_out: bool) -> list[str]:
    reference_name = "held-out" if is_held_out else "other training"
    notes = [
        f"{len(baseline.values):,} samples, and as many real training rows, "
        f"against {len(reference.values):,} {reference_name} rows"
    ]
    if not is_held_out:
        notes.append("No data was held out, so a model that copies would score well: read the last rows too")
    return notes


def _standardize_pairs(model: BSDEGen, pairs: Tensor) -> Tensor:
    rows = pairs.flatten(0, 1).to(model.data_offset.device)
    return model.standardize(rows).reshape(pairs.shape).cpu()
