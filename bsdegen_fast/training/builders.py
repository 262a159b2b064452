"""Builds a run's column transform, model and loss from its settings and data."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..data import Dataset
from ..model import BSDEGen, CustomModules
from ..model.config import require
from ..model.convolutional import Pyramid
from ..model.custom_modules import require_registered_weights
from ..model.frozen_autoencoder import fit_config_to_autoencoder
from ..model.serialization import StoredModel, load_weights, read_stored_model
from ..model.units import encode_frozen_latents
from ..tabular.transform import MAX_TRANSFORMED_COLUMNS, TabularTransform, fit_transform, read_transform
from .batches import BatchSampler
from .config import TrainSettings, resolve_precision
from .distributed import DistributedContext
from .feature_extractor import freeze_extractor, load_extractor
from .feature_loss import FeatureLoss
from .latent_loss import LatentLoss
from .objective import CustomObjective
from .paper_loss import PATHS_PER_CONTEXT, BSDELoss, PaperLoss

_MIN_REFERENCE_IMAGES = 2  # the unbiased MMD needs a pair
_MIN_CONTEXT_BATCH_SIZE = 2 * PATHS_PER_CONTEXT  # the unbiased MMD needs two contexts


def fit_settings(
    settings: TrainSettings, dataset: Dataset, context: Tensor | None, custom_modules: CustomModules
) -> TrainSettings:
    """`TrainSettings.fitted_to`, with the fields that follow from the context and the autoencoder."""
    context_size = 0
    if context is not None:
        row_count, context_size = context.shape
        require(
            row_count == dataset.row_count,
            f"context must have one row for each of the data's {dataset.row_count:,} rows, not {row_count:,}",
        )
        require(
            settings.batch_size >= _MIN_CONTEXT_BATCH_SIZE,
            f"a context needs a batch_size of at least {_MIN_CONTEXT_BATCH_SIZE}, not {settings.batch_size}",
        )
    config = replace(settings.model, shape=tuple(dataset.values.shape[1:]), latent_shape=(), autoencoder_checksum=None)
    if "autoencoder" in custom_modules:
        config = fit_config_to_autoencoder(config, custom_modules["autoencoder"])
    settings = settings.changed(
        is_field=dataset.is_field,
        context_size=context_size,
        latent_shape=config.latent_shape,
        autoencoder_checksum=config.autoencoder_checksum,
    )
    return settings.fitted_to(dataset.values, dataset.labels)


def build_transform(settings: TrainSettings, dataset: Dataset, objective: CustomObjective) -> TabularTransform | None:
    """The column transform fitted to a table or to vectors, unless they are very wide."""
    config = settings.model
    if len(config.shape) == 3 or config.d_data > MAX_TRANSFORMED_COLUMNS:
        return None
    if objective.loss is not None or config.has_frozen_autoencoder:
        require(
            not dataset.schema,
            "loss and autoencoder need an array with no NaN, since the column transform of a table has no gradient",
        )
        return None
    # The transform is too slow to run in each step, and it blurs a small data set, whose rows then fit their contexts
    # less well.
    if dataset.row_source is not None or (config.context_size > 0 and not dataset.schema):
        return None
    label_column = settings.data.label_column if config.conditional else None
    return fit_transform(dataset.values.flatten(1), dataset.schema, label_column)


def build_batches(
    settings: TrainSettings,
    dataset: Dataset,
    context: Tensor | None,
    distributed: DistributedContext,
    transform: TabularTransform | None,
) -> BatchSampler:
    return BatchSampler(
        settings, dataset.values, dataset.labels, distributed, transform, context=context, row_source=dataset.row_source
    )


def read_initial_model(settings: TrainSettings) -> StoredModel | None:
    if settings.init_from is None:
        return None
    return read_stored_model(Path(settings.init_from))


def build_model(
    settings: TrainSettings,
    batches: BatchSampler,
    backend: Backend,
    custom_modules: CustomModules,
    initial_model: StoredModel | None,
) -> BSDEGen:
    """The model in training mode on the data's device, with the weights of `initial_model` if there is one.

    For data in memory, it also caches the latents of a frozen autoencoder in `batches`.
    """
    precision = resolve_precision(settings.precision)
    model = BSDEGen(settings.model, precision=precision, backend=backend, **custom_modules)
    if initial_model is not None:
        _require_compatible(initial_model, settings, batches.transform)
        _match_class_embeddings(initial_model, model)
        load_weights(model, initial_model, settings.init_from)
    if batches.transform is not None:
        model.columns = batches.transform
        model.data_offset[:] = 0
        model.data_scale[:] = 1

    model.to(batches.values.device)
    _set_training_mode(model)
    if custom_modules:
        require_registered_weights(model)
    model.fit_units(batches.values, batches.context)
    if model.frozen_autoencoder is not None and batches.row_source is None:
        batches.latents = encode_frozen_latents(model, batches.values)
    if model.classes is not None and batches.labels is not None:
        model.classes.fit_probabilities(batches.labels)
    for module in model.modules():
        if isinstance(module, Pyramid):
            module.trains_in_bfloat16 = settings.precision != "full"
    return model


def _require_compatible(
    initial_model: StoredModel, settings: TrainSettings, transform: TabularTransform | None
) -> None:
    source = settings.init_from
    initial_config = initial_model.config
    config = settings.model
    initial_transform = read_transform(initial_model.weights, "")
    if _list_columns(initial_transform) != _list_columns(transform):
        raise ValueError(f"the data needs the columns of {source}, in order, and empty cells in the same ones")
    if initial_config.shape != config.shape:
        raise ValueError(f"{source} generates the shape {initial_config.shape}, and the data has {config.shape}")
    if initial_transform is not None and transform is None:
        raise ValueError(f"{source} has a column transform, so it takes no loss, autoencoder, context or torch Dataset")
    if initial_config.is_field != config.is_field:
        raise ValueError(f"{source} has is_field={initial_config.is_field}, so the data needs the same --layout")
    if initial_config.context_size != config.context_size:
        raise ValueError(f"{source} takes a context of {initial_config.context_size} values, not {config.context_size}")
    # Different decoders can have weights of the same shapes, so loading alone would not detect this.
    if config.has_latent and initial_config.decoder != config.decoder:
        raise ValueError(f"{source} needs --decoder {initial_config.decoder}")


def _list_columns(transform: TabularTransform | None) -> list[tuple[str, bool]]:
    if transform is None:
        return []
    return [(column.name, column.has_empty_cells) for column in transform.schema]


def _match_class_embeddings(initial_model: StoredModel, model: BSDEGen) -> None:
    """Reorders the stored embeddings by class name. A new class keeps the embedding that `model` initialised."""
    if model.classes is None or not initial_model.config.conditional:
        return
    weights = initial_model.weights
    stored_embeddings = dict(zip(initial_model.config.class_names, weights["classes.weight"], strict=True))
    new_embeddings = zip(model.config.class_names, model.classes.weight, strict=True)
    embeddings = [stored_embeddings.get(name, embedding) for name, embedding in new_embeddings]
    weights["classes.weight"] = torch.stack(embeddings)
    weights["classes.shares"] = model.classes.shares


def _set_training_mode(model: nn.Module) -> None:
    """A frozen module in eval mode stays in it, so that a frozen BatchNorm keeps its running statistics."""
    frozen_modules = []
    for module in model.modules():
        tensors = [*module.parameters(), *module.buffers()]
        if not module.training and tensors and not any(tensor.requires_grad for tensor in tensors):
            frozen_modules.append(module)
    model.train()
    for module in frozen_modules:
        module.eval()


def build_loss(
    settings: TrainSettings,
    model: BSDEGen,
    batches: BatchSampler,
    distributed: DistributedContext,
    objective: CustomObjective,
) -> BSDELoss:
    group = torch.distributed.group.WORLD if distributed.size > 1 else None
    if not model.config.has_latent:
        return PaperLoss(
            model,
            batches.values,
            settings.loss,
            drift_samples=settings.drift_samples,
            group=group,
            takes_y=batches.transform is not None,
            objective=objective,
        )

    min_queue_length = batches.class_count * batches.rows_per_group * distributed.size  # one step's latents
    loss = LatentLoss(
        model,
        batches.values,
        replace(settings.loss, kept_codes=max(settings.loss.kept_codes, min_queue_length)),
        paths=batches.paths_per_group,
        drift_samples=settings.drift_samples,
        group=group,
        objective=objective,
    )
    if settings.init_from is not None and model.config.has_condition:
        loss.fill_queue(*batches.read_examples(rows_per_class=loss.queue.shape[1]))
    return loss


def build_feature_loss(
    settings: TrainSettings, base_loss: BSDELoss, batches: BatchSampler, objective: CustomObjective
) -> FeatureLoss | None:
    name = settings.loss.feature_extractor
    if name is None:
        return None
    model = base_loss.model
    require(model.config.is_image, "a feature extractor needs images, and the data is vectors, a table or fields")
    require(len(batches.values) >= _MIN_REFERENCE_IMAGES, "a feature extractor needs at least 2 images")
    extractor = objective.feature_extractor
    if extractor is None:
        extractor = load_extractor(name, model.backend, allows_bfloat16=settings.precision != "full")
    freeze_extractor(extractor, batches.values.device)
    return FeatureLoss(base_loss, extractor, settings, batches)
