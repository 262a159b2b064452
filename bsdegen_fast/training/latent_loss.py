"""The loss of a latent model: the autoencoder's terms, and the paper's MMD in its latent space."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..mmd.distributed import Group
from ..model import BSDEGen
from ..model.autoencoder import LATENT_BANDWIDTH_DIVISOR, normalize_rms
from ..model.convolutional import clamp_pixels
from ..model.denoising import DenoisingDecoder
from .config import LossSettings
from .objective import CustomObjective, LossTerms
from .paper_loss import PATHS_PER_CONTEXT, BSDELoss, ContextRows, sum_loss_terms
from .presets import PRESETS

# With `local_mmd`, the relative bandwidths multiply this length, or the latents' RMS distance over the divisor if that
# is larger. See "In a latent space" in docs/training.md.
_LOCAL_BANDWIDTH_SCALE = 1.7
_LOCAL_BANDWIDTH_DIVISOR = 9
# As multiples of the latents' RMS distance. A typical pair then gives e⁻¹⁸, or nearly underflows.
_MIN_RELATIVE_BANDWIDTHS = {"rbf": 1 / 6, "laplace": 1 / 70}
_GRADIENT_NORM = 0.003  # of each path under `local_mmd`, times the number of paths
_SCALE_TERM_DIVISOR = 80  # at an RMS of e, the scale term's gradient is then a tenth of the MMD's
# Of the kernel score under `local_mmd`. On sketches of clothes, less narrowed the conditional distribution, and more
# moved samples away from the data.
_LOCAL_CONTEXT_WEIGHT = 2 * _GRADIENT_NORM
_MIN_QUEUE_LENGTH = 2  # the unbiased estimator needs two rows
_ENCODING_BATCH_SIZE = 32


class LatentLoss(BSDELoss):
    """The loss of a model whose Y is an image's latent. Call it on a batch of images, (rows, C, H, W).

    A step encodes few images and its MMD needs many, so each class keeps a queue of the latest latents.
    For a model that takes a context, each latent in the queue is followed by its context.

    Args:
        model, data, drift_samples, objective: as for `PaperLoss`.
        settings: those of the quick preset by default.
        paths: how many paths a call draws, for each class in the batch.
        group: the process group whose ranks share one queue.

    Returns:
        A dict of weighted terms, whose sum is the loss: "reconstruction", "mmd", and any others.

    Example:
        >>> images = torch.rand(16, 1, 8, 8)
        >>> loss = LatentLoss(BSDEGen(PRESETS["quick"].changed(shape=(1, 8, 8)).model), images, paths=64)
        >>> sorted(loss(images))
        ['mmd', 'reconstruction', 'scale', 'texture']
    """

    default_beta = 0.003  # the MMD under a narrow kernel is so small that an unscaled MSE would dominate it

    def __init__(
        self,
        model: BSDEGen,
        data: Tensor,
        settings: LossSettings | None = None,
        *,
        paths: int = 320,
        drift_samples: int | None = None,
        group: Group | None = None,
        objective: CustomObjective | None = None,
    ) -> None:
        if model.autoencoder is None:
            raise ValueError("this model has no latent: train it with PaperLoss")
        super().__init__(model, data, settings or PRESETS["quick"].loss, drift_samples, group, objective)
        self.subsamples_yy = self.settings.local_mmd  # the queue's yy term has no gradient, and would cost the most
        if self.settings.uses_repulsion(model.config):
            self.xx_gradient_weight = self.settings.repulsion
        self.autoencoder = model.autoencoder
        self.paths = paths

        device = model.data_scale.device
        has_data = torch.ones(1, device=device) > 0 if model.classes is None else model.classes.shares > 0
        class_count = int(has_data.sum())
        queue_length = max(self.settings.kept_codes // class_count, _MIN_QUEUE_LENGTH)
        scaler = model.context_scaler
        if scaler is not None:  # each rank takes contexts from the queue, and leaves as many latents for the target
            queue_length = max(queue_length, paths * self._rank_count)
        entries = normalize_rms(torch.randn(class_count, queue_length, model.config.code_size)).to(device)
        if scaler is not None:
            entries = torch.cat([entries, scaler.offset.expand(class_count, queue_length, -1)], dim=2)
        self.queue = nn.Buffer(entries)  # (classes with data, length, code_size + context_size), newest first
        self.queue_indices = nn.Buffer(has_data.cumsum(0) - 1, persistent=False)  # of each label
        self._needs_fill = model.is_trained  # a queue of noise would degrade a trained model
        self.register_load_state_dict_pre_hook(LatentLoss._mark_queue_loaded)
        if self._needs_fill and model.classes is None and scaler is None:
            self.fill_queue(data)

    def _mark_queue_loaded(self, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        if f"{prefix}queue" in state_dict:
            self._needs_fill = False

    @property
    def _rank_count(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def _latent_rms_distance(self) -> float:
        """That of independent points on the sphere of unit RMS."""
        return math.sqrt(2 * self.model.config.code_size)

    @property
    def has_vanishing_gradient(self) -> bool:
        max_relative_bandwidth = max(self.bandwidths or [math.inf]) / self._latent_rms_distance
        return max_relative_bandwidth < _MIN_RELATIVE_BANDWIDTHS.get(self.settings.kernel, 0)

    def compute_bandwidth_scale(self, rows: Tensor) -> float:
        """The latents change during training, so this uses the RMS distance on their sphere.

        That grows with `code_size`, but the gaps between the distances to a path's neighbors do not. So the local
        kernel has a constant width, up to the sizes at which it would underflow.
        """
        if self.settings.local_mmd:
            return max(_LOCAL_BANDWIDTH_SCALE, self._latent_rms_distance / _LOCAL_BANDWIDTH_DIVISOR)
        return self._latent_rms_distance / LATENT_BANDWIDTH_DIVISOR

    def compute_y_rms_distance(self, rows: Tensor) -> float:
        return self._latent_rms_distance

    def compute_context_weight(self, y_rms_distance: float) -> float:
        return _LOCAL_CONTEXT_WEIGHT if self.settings.local_mmd else super().compute_context_weight(y_rms_distance)

    def project_y(self, y: Tensor) -> Tensor:
        return normalize_rms(y)

    def compute_mmd_terms(self, samples: Tensor, target: Tensor, features: Tensor | None = None) -> LossTerms:
        """With `local_mmd`, each path's gradient is normalized.

        Under a narrow kernel it decays exponentially with the distance from the data, so the paths with the largest
        errors would learn the least.
        """
        if not (self.settings.local_mmd and samples.requires_grad):
            return super().compute_mmd_terms(samples, target, features)
        leaf = samples.detach().requires_grad_()
        terms = super().compute_mmd_terms(leaf, target, features)
        (gradient,) = torch.autograd.grad(sum_loss_terms(terms), leaf)
        max_magnitude = gradient.abs().amax(2, keepdim=True).clamp(min=torch.finfo(gradient.dtype).tiny)
        directions = nn.functional.normalize(gradient / max_magnitude, dim=2)  # unscaled, its squares would underflow
        surrogate = _GRADIENT_NORM * (samples * directions).sum(2).mean()
        terms = {name: term.detach() for name, term in terms.items()}
        terms["mmd"] = terms["mmd"] + (surrogate - surrogate.detach())
        return terms

    def compute_scale_terms(self, y: Tensor) -> LossTerms:
        """Penalizes the norm of Y, which `project_y` removes. Otherwise Y₀ grows until Z's contribution vanishes."""
        if not self.settings.local_mmd:
            return {}
        weight = _GRADIENT_NORM * math.sqrt(y.shape[1]) / _SCALE_TERM_DIVISOR
        return {"scale": weight * y.square().mean().log().square()}

    def forward(
        self, batch: Tensor, labels: Tensor | None = None, context: Tensor | None = None, paths: int | None = None
    ) -> LossTerms:
        """`paths` lowers the constructor's value for this call."""
        path_count = min(paths or self.paths, self.paths)
        if self._needs_fill:
            raise ValueError("this conditional model is trained: first call loss.fill_queue(images, labels, context)")
        data = self.standardize_batch(batch, labels)
        images = data.reshape(-1, *self.model.config.shape)
        latents = self.autoencoder.encode(images)
        noisy_latents = latents + self.settings.code_noise * torch.randn_like(latents)
        decoder = self.autoencoder.synthesis
        if isinstance(decoder, DenoisingDecoder):
            terms = decoder.compute_loss_terms(noisy_latents, images)
        else:
            terms = self._compute_decoder_terms(noisy_latents, images)

        latents = latents.detach().unflatten(0, data.shape[:2])
        context = self.convert_context(context, data.shape[1])
        if context is None:
            target = self._shard_target(self._enqueue_entries(latents, labels))
            samples, bsde_terms = self.compute_bsde_terms(latents, target, path_count, labels)
        else:
            samples, bsde_terms = self._compute_queued_context_terms(latents, context, path_count)
        terms |= bsde_terms
        if self.has_detail_terms:  # they train only the decoder
            sampled_latents = samples[:, : data.shape[1]].flatten(0, 1).detach()
            decoded = clamp_pixels(self.autoencoder.decode(sampled_latents))
            terms |= self.compute_detail_terms(decoded, images[: len(decoded)])
        return terms | self.compute_custom_terms(samples, batch, terms)

    def _compute_queued_context_terms(
        self, latents: Tensor, context: Tensor, path_count: int
    ) -> tuple[Tensor, LossTerms]:
        """The paths take the batch's contexts, and then this rank's share of the newest in the queue."""
        context_count = path_count // PATHS_PER_CONTEXT
        entries = torch.cat([latents, context], dim=2)
        rank = 0 if self.group is None else dist.get_rank(self.group)
        queued_count = max(context_count - entries.shape[1], 0) * self._rank_count
        queued_entries = self.queue[0, rank : queued_count : self._rank_count]
        paired_entries = torch.cat([entries[0, :context_count], queued_entries])
        target_entries = self._shard_target(self.queue[:, queued_count:])[0]
        result = self.compute_context_terms(self._split_entries(paired_entries), self._split_entries(target_entries))
        self._enqueue_entries(entries, None)
        return result

    def _split_entries(self, entries: Tensor) -> ContextRows:
        code_size = self.model.config.code_size
        return ContextRows(context=entries[:, code_size:], y=entries[:, :code_size])

    def _compute_decoder_terms(self, latents: Tensor, images: Tensor) -> LossTerms:
        """Returns the energy scores of a decoder that samples in one pass."""
        decoded = self.autoencoder.decode(torch.cat([latents, latents]))  # each copy gets its own decoder noise
        clamped = clamp_pixels(decoded)
        straight_through = clamped.detach() + (decoded - decoded.detach())  # a clamped pixel keeps its gradient
        terms = {"reconstruction": self._compute_energy_score(straight_through, clamped, images)}
        if self.settings.texture_weight:
            feature_pairs = zip(*self.texture(clamped, images), strict=True)
            scores = [self._compute_energy_score(generated, generated, real) for generated, real in feature_pairs]
            terms["texture"] = self.settings.texture_weight * torch.stack(scores).sum()
        return terms

    def _compute_energy_score(self, error_input: Tensor, spread_input: Tensor, real: Tensor) -> Tensor:
        """Returns E|a − real| − s·E|a − a′|/2, over two decodings. At s = 1 the true marginals minimize it."""
        error = (error_input.unflatten(0, (2, -1)) - real).abs().mean()
        first, second = spread_input.chunk(2)
        spread = (first - second).abs().mean() / 2
        return error - self.settings.grain_spread * spread

    def _enqueue_entries(self, entries: Tensor, labels: Tensor | None) -> Tensor:
        """Adds each rank's (groups, rows, values), and returns the updated queue of each group."""
        gathered = [entries]
        if self.group is not None:
            gathered = [torch.empty_like(entries) for _ in range(self._rank_count)]
            dist.all_gather(gathered, entries, self.group)
        indices = self.queue_indices if labels is None else self.queue_indices.index_select(0, labels)
        queue_length = self.queue.shape[1]
        updated = torch.cat([*gathered, self.queue.index_select(0, indices)], dim=1)[:, :queue_length]
        if self.training and torch.is_grad_enabled():  # a validation batch must not become a training target
            self.queue.index_copy_(0, indices, updated)
        return updated

    def _shard_target(self, target: Tensor) -> Tensor:
        """A global MMD gathers the ranks' shards again."""
        if self.group is not None and self.settings.global_mmd:
            return target[:, dist.get_rank(self.group) :: self._rank_count]
        return target

    @torch.no_grad()
    def fill_queue(self, images: Tensor, labels: Tensor | None = None, context: Tensor | None = None) -> None:
        """Fills the queue with the latents of `images`. A conditional model needs their `labels` or `context`."""
        if labels is None and len(self.queue) > 1:
            raise ValueError("a conditional model's queue needs the images' labels")
        context = self.convert_context(context, len(images))
        code_size = self.model.config.code_size
        self._needs_fill = False
        for queue_index, queue in enumerate(self.queue):
            if labels is None:
                candidates = torch.arange(len(images))
            else:
                candidates = (self.queue_indices[labels] == queue_index).nonzero()[:, 0].cpu()
            image_indices = candidates[torch.randint(len(candidates), (len(queue),))]
            batches = image_indices.split(_ENCODING_BATCH_SIZE)
            latents = [self.model.to_standard(images[indices].to(queue.device)) for indices in batches]
            queue[:, :code_size] = torch.cat(latents)
            if context is not None:
                queue[:, code_size:] = context[0, image_indices]
