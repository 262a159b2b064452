"""The paper's loss: MMD² between a batch of Y_T and a batch of data. docs/training.md defines each term."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..image.texture import TextureFeatures, sample_patches
from ..mmd import fused_mmd, rms_distance
from ..mmd.distributed import Group
from ..mmd.loss import estimate_mmd
from ..mmd.settings import Bandwidths, check_settings, has_bandwidths
from ..model import BSDEGen
from ..model.config import require
from ..model.convolutional import clamp_pixels
from ..model.labels import describe_labels
from ..model.units import convert_to_float
from .auto_settings import STATISTIC_VALUE_COUNT
from .config import LossSettings
from .context_features import ContextFeatures
from .objective import CheckedLoss, CustomObjective, LossTerms

# For settings that give none. Stored runs depend on these. The first two are the paper's, for pixels in [−1, 1].
_DEFAULT_BANDWIDTHS: dict[str, Bandwidths] = {
    "multiscale": (0.2, 0.5, 0.9, 1.3),
    "rbf": (10**0.5, 15**0.5, 20**0.5, 50**0.5),
    "laplace": "median",
    "imq": "median",
}
_MIN_SAMPLED_ROWS = 16  # of the data, for the relative bandwidths and the texture features
_PATCHES_PER_SIZE = 1024  # in a step
_DETAIL_BANDWIDTHS = (0.1, 0.22, 0.55)  # for patches and features, as multiples of the real ones' RMS distance
_MIN_DETAIL_DISTANCE = 1e-3  # constant images have the RMS distance 0

PATHS_PER_CONTEXT = 2  # the fewest that the kernel score needs
_CONTEXT_WEIGHT = 0.2  # of that score, over the data's RMS distance. Tuned on a bimodal problem with a known answer


class ContextRows(NamedTuple):
    """Data rows with their contexts."""

    context: Tensor  # (rows, context_size), in its own units
    y: Tensor  # (rows, d_y)


def sum_loss_terms(terms: LossTerms) -> Tensor:
    return torch.stack(list(terms.values())).sum()


class BSDELoss(nn.Module):
    """The terms that `PaperLoss` and `LatentLoss` share. A batch is (groups, rows, ...), with one class in a group."""

    default_beta = 1.0
    takes_y = False
    # See the MMD's `Settings`.
    subsamples_yy = False
    xx_gradient_weight = 1.0

    def __init__(
        self,
        model: BSDEGen,
        data: Tensor,
        settings: LossSettings,
        drift_samples: int | None,
        group: Group | None,
        objective: CustomObjective | None = None,
    ) -> None:
        super().__init__()
        settings.validate()
        self.model = model
        self.settings = settings
        self.drift_samples = drift_samples
        self.group = group
        self.objective = objective or CustomObjective()
        self._custom_loss = None if self.objective.loss is None else CheckedLoss(self.objective.loss)

        config = model.config
        sampled_row_count = max(STATISTIC_VALUE_COUNT // config.d_data, _MIN_SAMPLED_ROWS)
        stride = max(len(data) // sampled_row_count, 1)
        rows = self._standardize_rows(data[::stride].to(model.data_scale.device))
        if config.context_size > 0:
            y_rms_distance = self.compute_y_rms_distance(rows)
            self.context_weight = self.compute_context_weight(y_rms_distance)
            self.context_features = ContextFeatures(config, y_rms_distance).to(rows)
        self.bandwidths = settings.bandwidths if self.objective.kernel is None else None
        if self.bandwidths is None and settings.relative_bandwidths and has_bandwidths(settings.kernel):
            scale = self.compute_bandwidth_scale(rows)
            self.bandwidths = tuple(scale * multiple for multiple in settings.relative_bandwidths)
        has_one_pass_decoder = config.has_latent and not config.has_denoising_decoder
        if has_one_pass_decoder or (self.has_detail_terms and settings.feature_weight):
            self.texture = TextureFeatures(rows.unflatten(1, config.shape), model.backend)

    def _standardize_rows(self, values: Tensor) -> Tensor:
        if self.model.frozen_autoencoder is not None:
            return self.model.to_standard(values)
        return values.flatten(1) if self.takes_y else self.model.standardize(values)

    def compute_bandwidth_scale(self, rows: Tensor) -> float:
        """Returns the length that the relative bandwidths multiply."""
        return self.compute_y_rms_distance(rows)

    def compute_y_rms_distance(self, rows: Tensor) -> float:
        if (rows == rows[0]).all():
            return 1.0
        return float(rms_distance(rows))

    def compute_context_weight(self, y_rms_distance: float) -> float:
        return _CONTEXT_WEIGHT / y_rms_distance

    def project_y(self, y: Tensor) -> Tensor:
        """Maps Y_T to the set that contains the MMD's target."""
        if self.settings.clip_pixels and self.model.config.is_y_pixels:
            return clamp_pixels(y)
        return y

    def compute_scale_terms(self, y: Tensor) -> LossTerms:
        return {}

    def standardize_batch(self, batch: Tensor, labels: Tensor | None) -> Tensor:
        """Returns (groups, rows, d_data)."""
        shape = self.model.config.shape
        if self.model.config.conditional:
            if batch.shape[2:] != shape or labels is None or labels.shape != batch.shape[:1]:
                raise ValueError(f"a batch must have the shape (groups, rows, *{shape}) with labels of shape (groups,)")
        else:
            if batch.shape[1:] == shape:
                batch = batch[None]
            if batch.shape[2:] != shape:
                raise ValueError(f"a batch must have the shape (rows, *{shape})")
        return self._standardize_rows(batch.flatten(0, 1)).unflatten(0, batch.shape[:2])

    def compute_bsde_terms(
        self, batch: Tensor, target: Tensor, path_count: int, labels: Tensor | None
    ) -> tuple[Tensor, LossTerms]:
        """Returns Y_T for `path_count` paths in each group, and its terms. `batch` and `target` are in Y's units."""
        model = self.model
        group_count, row_count, _ = batch.shape
        sample_count = group_count * path_count
        x0 = model.draw_x0(sample_count)
        repeat_counts = [path_count]
        if model.encoder is not None:
            x0 = torch.cat([x0, model.encode(batch.flatten(0, 1))])
            repeat_counts.append(row_count)
        if labels is not None:
            labels = torch.cat([labels[:, None].expand(-1, count).flatten() for count in repeat_counts])
        _, raw_y = model(x0, drift_samples=self.drift_samples, labels=labels)
        y = self.project_y(raw_y)

        # The MMD gets only the paths that start from pure noise, since sampling draws only those.
        samples = y[:sample_count].unflatten(0, (group_count, path_count))
        terms = self.compute_mmd_terms(samples, target) | self.compute_scale_terms(raw_y)
        if model.encoder is not None:
            beta = self.default_beta if self.settings.beta is None else self.settings.beta
            terms["mse"] = beta * nn.functional.mse_loss(y[sample_count:], batch.flatten(0, 1))
        return samples, terms

    def convert_context(self, context: Tensor | None, row_count: int) -> Tensor | None:
        """Checks the contexts of a batch, and returns them as (1, rows, context_size)."""
        size = self.model.config.context_size
        if size == 0:
            require(context is None, "this model takes no context")
            return None
        if context is None or context.shape not in ((row_count, size), (1, row_count, size)):
            raise ValueError(f"context must have the shape ({row_count}, {size}), not {describe_labels(context)}")
        return context.reshape(1, row_count, size)

    def compute_context_terms(self, rows: ContextRows, target: ContextRows) -> tuple[Tensor, LossTerms]:
        """Returns Y_T of one path for each of `rows`, (1, rows, d_y), and the terms of a model that takes a context.

        The "context" term is the mean energy MMD² between the paths of a context and its one data row. In expectation
        that is the MMD² between the conditional distributions plus a constant, with no kernel on the contexts. The
        "mmd" term compares the joint distributions of Y and the context's features, so that a path also learns from
        the rows with similar contexts. To be unbiased it pairs no paths that share a context, and `target` must not
        include `rows`.
        """
        model = self.model
        assert model.context_scaler is not None
        context = rows.context.repeat(PATHS_PER_CONTEXT, 1)
        _, raw_y = model(model.draw_x0(len(context)), drift_samples=self.drift_samples, context=context)
        samples = self.project_y(raw_y).unflatten(0, (PATHS_PER_CONTEXT, -1))

        sample_features = self.context_features(model.context_scaler(rows.context))
        target_features = self.context_features(model.context_scaler(target.context))
        joint_target = torch.cat([target.y, target_features], dim=1).expand(PATHS_PER_CONTEXT, -1, -1)
        terms = self.compute_mmd_terms(samples, joint_target, sample_features.expand(PATHS_PER_CONTEXT, -1, -1))

        observed = rows.y[:, None].expand(-1, 2, -1)  # the unbiased estimator needs two rows
        scores = fused_mmd(
            samples.transpose(0, 1), observed, "energy", unbiased=True, batched=True, backend=model.backend
        )
        terms["context"] = self.context_weight * scores.mean()
        return samples[:1], terms | self.compute_scale_terms(raw_y)

    def compute_custom_terms(self, samples: Tensor, batch: Tensor, builtin_terms: LossTerms) -> LossTerms:
        """Returns the terms of the custom loss, if any. `samples` is Y_T, (groups, paths, d_y).

        The function gets equally many samples and rows of `batch`. Those at one index share their class or context.
        """
        if self._custom_loss is None:
            return {}
        grouped_batch = batch.reshape(len(samples), -1, *self.model.config.shape)
        row_count = min(samples.shape[1], grouped_batch.shape[1])
        generated = self.model.to_data(samples[:, :row_count].flatten(0, 1))
        real = convert_to_float(self.model, grouped_batch[:, :row_count].flatten(0, 1))
        return self._custom_loss.compute_terms(generated, real, builtin_terms)

    def compute_mmd_terms(self, samples: Tensor, target: Tensor, features: Tensor | None = None) -> LossTerms:
        """`features` are the context features of `samples`. Each row of `target` then ends with its own."""
        if features is not None:
            return {"mmd": self._compute_mean_mmd(torch.cat([samples, features], dim=2), target)}
        class_mmd = self._compute_mean_mmd(samples, target)
        if len(samples) == 1 or not self.settings.class_contrast:
            return {"mmd": class_mmd}
        # Up to a constant, the sum is the MMD² from (1 + γ)·class − γ·all, which has less mass between classes.
        mixed_target = target.transpose(0, 1).flatten(0, 1)[: target.shape[1]].expand_as(target)
        contrast = class_mmd - self._compute_mean_mmd(samples, mixed_target)
        return {"mmd": class_mmd, "class_contrast": self.settings.class_contrast * contrast}

    def _compute_mean_mmd(self, samples: Tensor, target: Tensor) -> Tensor:
        """Returns the mean over the groups, so that classes have equal weights whatever their frequencies."""
        settings = self.settings
        mmd_settings = check_settings(
            settings.kernel if self.objective.kernel is None else self.objective.kernel,
            _DEFAULT_BANDWIDTHS.get(settings.kernel) if self.bandwidths is None else self.bandwidths,
            unbiased=settings.estimator == "unbiased",
            batched=True,
            group=self.group if settings.global_mmd else None,
            precision="full",
            backend=self.model.backend,
            subsamples_yy=self.subsamples_yy,
        )
        mmd_settings = mmd_settings._replace(xx_gradient_weight=self.xx_gradient_weight)
        return estimate_mmd(samples, target, None, None, mmd_settings).mean()

    @property
    def has_detail_terms(self) -> bool:
        config = self.model.config
        return config.is_image and not config.has_frozen_autoencoder and self.settings.has_detail_terms

    def compute_detail_terms(self, samples: Tensor, images: Tensor) -> LossTerms:
        """Returns the MMDs between the patches, and between the texture features, of two batches of one shape."""
        terms: LossTerms = {}
        for size in self.settings.patch_sizes:
            generated, real = sample_patches(size, _PATCHES_PER_SIZE, samples, images)
            term = self.settings.patch_weight * self._compute_detail_mmd(generated, real)
            name = f"patches_{size}"
            terms[name] = terms.get(name, 0) + term
        if self.settings.feature_weight:
            generated_features, real_features = self.texture(samples, images)
            feature_mmd = self._compute_detail_mmd(generated_features.regional, real_features.regional)
            terms["features"] = self.settings.feature_weight * feature_mmd
        return terms

    def _compute_detail_mmd(self, generated: Tensor, real: Tensor) -> Tensor:
        rms = (2 * real.var(0).sum()).sqrt().clamp(min=_MIN_DETAIL_DISTANCE)  # the RMS distance, with no host sync
        backend = self.model.backend
        return fused_mmd(generated / rms, real / rms, bandwidths=_DETAIL_BANDWIDTHS, unbiased=True, backend=backend)


class PaperLoss(BSDELoss):
    """The loss of a model whose Y is the data itself, or a frozen latent. Call it on a batch, (rows, *shape).

    Args:
        model: it becomes a submodule, so DDP can wrap the loss.
        data: the training data or a sample of it, (count, *shape), for the relative bandwidths and the textures.
        settings: the paper's by default.
        drift_samples: as for `fused_euler`.
        group: the process group, for `global_mmd`.
        takes_y: the data and the batches are already in the units of Y.
        objective: the `loss` and `kernel` arguments of `train`.

    Returns:
        A dict of weighted terms, whose sum is the loss: "mmd", and those that the settings add.

    Example:
        >>> points = torch.randn(100, 2)
        >>> loss = PaperLoss(BSDEGen(ModelConfig(shape=(2,), time_steps=8)), points)
        >>> sum(loss(points[:32]).values()).backward()
    """

    def __init__(
        self,
        model: BSDEGen,
        data: Tensor,
        settings: LossSettings | None = None,
        *,
        drift_samples: int | None = None,
        group: Group | None = None,
        takes_y: bool = False,
        objective: CustomObjective | None = None,
    ) -> None:
        if model.config.has_latent:
            raise ValueError("this model has a latent: train it with LatentLoss")
        self.takes_y = takes_y
        super().__init__(model, data, settings or LossSettings(), drift_samples, group, objective)

    def forward(
        self, batch: Tensor, labels: Tensor | None = None, context: Tensor | None = None, latents: Tensor | None = None
    ) -> LossTerms:
        """`latents`, (groups, rows, d_y), may give the frozen autoencoder's latents of `batch`, if they are known."""
        autoencoder = self.model.frozen_autoencoder
        if autoencoder is not None and latents is not None:
            data = autoencoder.standardize(latents)
        else:
            data = self.standardize_batch(batch, labels)
        row_count = data.shape[1]
        context = self.convert_context(context, row_count)
        if context is None:
            samples, terms = self.compute_bsde_terms(data, data, row_count, labels)
        else:
            context_count = row_count // PATHS_PER_CONTEXT
            rows = ContextRows(context[0, :context_count], data[0, :context_count])
            target = ContextRows(context[0, context_count:], data[0, context_count:])
            samples, terms = self.compute_context_terms(rows, target)

        if self.has_detail_terms:
            shape = self.model.config.shape
            images = data[:, -samples.shape[1] :]
            terms |= self.compute_detail_terms(samples.reshape(-1, *shape), images.reshape(-1, *shape))
        return terms | self.compute_custom_terms(samples, batch, terms)
