"""`MMDLoss`: the estimator as a module, which can hold a fixed reference sample."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..interfaces.mmd import MMDPrecision
from ..torch_internals import get_version, is_forward_ad_active
from .arrays import Array, align_columns, convert_to_tensor, get_column_names
from .bandwidths import check_bandwidth_range
from .chunks import Chunks
from .distributed import Group
from .inputs import FlatSample
from .landmarks import Summary, check_landmark_settings, summarize_reference
from .loss import ReferenceTerm, compute_reference_term, estimate_mmd
from .modes import is_eager, is_symbolic
from .settings import Bandwidths, Kernel, Plan, Route, check_settings

_SUMMARY_INPUTS = ("kernel", "bandwidths", "reference", "reference_weights", "landmark_count", "batched", "group")


class _CacheEntry(NamedTuple):
    """A reference term, and what it was computed from."""

    term: ReferenceTerm
    key: tuple[Any, ...]
    buffers: list[Tensor]
    versions: list[int]
    checksum: Tensor


class MMDLoss(nn.Module):
    """MMD² with fixed settings, which are those of `fused_mmd`. Bandwidths passed as an `nn.Parameter` are learned.

    Args:
        kernel: as for `fused_mmd`. A kernel that is a module is learned.
        bandwidths: as for `fused_mmd`. With a reference, the default, "median" and "mean" depend on it alone.
        unbiased: as for `fused_mmd`.
        reference: a fixed y; then call the loss on x alone. The module keeps a copy, which follows `.to()` and is not
            in the state dict, and computes its yy term once.
        reference_weights: one for each row of the reference.
        landmark_count: keep only this many weighted points, fitted to the reference, so that a call's cost does not
            depend on its size. The loss is then MMD² between x and those points; `unbiased` affects only the xx term.
            A reference with no more rows is kept whole. The reference may be a memory map, or an iterable of chunks,
            such as a DataLoader; of a tuple, only the first element is read. An iterator is buffered in a temporary
            file. With `batched`, an array or chunk with more than two dimensions is (batch, rows, *features).
        batched: as for `fused_mmd`.
        group: as for `fused_mmd`. With a reference, every rank passes all of it, and its shard of x.
        precision: as for `fused_mmd`.
        backend: as for `fused_mmd`.

    Attributes:
        approximation_error: the relative error that the landmarks cause in the gradient, when x is 512 random rows of
            the reference that are not landmarks. It is the largest among a batch of references, and 0 if the loss is
            exact. It grows as √len(x), and falls as x moves away from the reference.

    Returns:
        A module. `loss(x, y, x_weights=..., y_weights=...)` returns what `fused_mmd` does.

    Example:
        >>> loss = MMDLoss("energy", reference=torch.tensor([[2.0], [3.0]]))
        >>> loss(torch.tensor([[0.0], [1.0]]))
        tensor(3.)
        >>> chunks = torch.linspace(0, 1, 10_000).split(1000)
        >>> loss = MMDLoss("rbf", reference=chunks, landmark_count=32)
        >>> loss.reference.shape, loss.approximation_error < 0.05
        (torch.Size([32]), True)
    """

    landmark_count: int | None = None
    approximation_error: float = 0.0
    _has_landmarks: bool = False  # the stored reference is a summary
    _reference: Tensor | None
    _reference_weights: Tensor | None

    def __init__(
        self,
        kernel: Kernel = "multiscale",
        *,
        bandwidths: Bandwidths = None,
        unbiased: bool = False,
        reference: Chunks | None = None,
        reference_weights: Array | None = None,
        landmark_count: int | None = None,
        batched: bool = False,
        group: Group | None = None,
        precision: MMDPrecision = "full",
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        settings = check_settings(kernel, bandwidths, unbiased, batched, group, precision, backend)
        parsed: Any = settings.bandwidths
        if isinstance(parsed, tuple):
            check_bandwidth_range(parsed, torch.float64)  # each call checks the range of its own dtype
        if reference is None and reference_weights is not None:
            raise ValueError("reference_weights were given without a reference")
        if reference is None and landmark_count is not None:
            raise ValueError("landmark_count was given without a reference")

        self.kernel = kernel
        self.bandwidths = nn.Buffer(parsed) if type(parsed) is Tensor and not parsed.requires_grad else parsed
        self.unbiased = unbiased
        self.batched = batched
        self.group = group
        self.precision = precision
        self.backend = backend
        self._cache: _CacheEntry | None = None
        if landmark_count is None:
            self._store_copy("reference", reference)
            self._store_copy("reference_weights", reference_weights)
        else:
            _check_not_trainable("reference", reference)
            _check_not_trainable("reference_weights", reference_weights)
            check_landmark_settings(landmark_count, settings)
            self._store_summary(summarize_reference(reference, reference_weights, landmark_count, settings))
            object.__setattr__(self, "landmark_count", landmark_count)

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning `reference` or `reference_weights` replaces the module's copy."""
        if name == "landmark_count" or (name in _SUMMARY_INPUTS and self.landmark_count is not None):
            raise AttributeError(f"{name} cannot be assigned, since landmarks are fitted once: create a new MMDLoss")
        if name in ("reference", "reference_weights"):
            self._store_copy(name, value)
        else:
            super().__setattr__(name, value)

    def _store_copy(self, name: str, value: Array | None) -> None:
        _check_not_trainable(name, value)
        if name == "reference":
            self._reference_columns = get_column_names(value)
        tensor = None if value is None else convert_to_tensor(name, value)
        with torch.inference_mode(False):  # so that a backward pass can use the copy
            copy = None if tensor is None else tensor.detach().clone()
            self.register_buffer(f"_{name}", copy, persistent=False)

    def _store_summary(self, summary: Summary) -> None:
        self._store_copy("reference", summary.rows)
        self._store_copy("reference_weights", summary.weights)
        self._reference_columns = summary.columns
        self._has_landmarks = not summary.is_exact
        self.approximation_error = summary.error
        if summary.bandwidths is None:
            return
        if len(summary.bandwidths) == 1:
            self.bandwidths = tuple(summary.bandwidths[0].tolist())
        else:
            del self.bandwidths
            self.register_buffer("bandwidths", summary.bandwidths, persistent=False)

    @property
    def reference(self) -> Tensor | None:
        return self._reference

    @property
    def reference_weights(self) -> Tensor | None:
        return self._reference_weights

    def extra_repr(self) -> str:
        description = f"{self.kernel!r}, unbiased={self.unbiased}"
        if self.landmark_count is None:
            return description
        return f"{description}, landmark_count={self.landmark_count}"

    def forward(
        self, x: Array, y: Array | None = None, *, x_weights: Array | None = None, y_weights: Array | None = None
    ) -> Tensor:
        reference = self._reference
        settings = check_settings(
            self.kernel,
            self.bandwidths,
            self.unbiased,
            self.batched,
            self.group,
            self.precision,
            self.backend,
            has_reference=reference is not None,
        )
        if reference is None:
            if y is None:
                raise ValueError("y is required, because this MMDLoss has no reference")
            return estimate_mmd(x, y, x_weights, y_weights, settings)
        if y is not None or y_weights is not None:
            raise ValueError("y and y_weights must be None, because this MMDLoss has a reference")
        x = align_columns("x", x, self._reference_columns, "reference")
        return estimate_mmd(x, reference, x_weights, self._reference_weights, settings, self._get_reference_term)

    def _get_reference_term(self, y: FlatSample, plan: Plan) -> ReferenceTerm | None:
        """Returns None if this call must sum all blocks itself."""
        if not (self._has_landmarks and plan.settings.unbiased):
            return self._get_cached_term(y, plan)
        if plan.route is Route.TILED:
            raise ValueError("with landmark_count and unbiased=True, x_weights must be a single weighting")
        # Landmarks are not independent draws, so their yy term keeps its diagonal.
        plan = plan._replace(settings=plan.settings._replace(unbiased=False))
        term = self._get_cached_term(y, plan)
        return compute_reference_term(y, plan) if term is None else term

    def _get_cached_term(self, y: FlatSample, plan: Plan) -> ReferenceTerm | None:
        """Returns the cached term, or computes and caches it. Returns None if it cannot be cached."""
        if plan.route is Route.TILED:
            return None
        settings = plan.settings
        rows = y.layers[0]
        bandwidths: Any = settings.bandwidths
        if isinstance(bandwidths, Tensor):
            # In one pass, the blocks' gradients in the bandwidths cancel before they are rounded to float32.
            is_differentiated = (bandwidths.requires_grad and torch.is_grad_enabled()) or is_forward_ad_active()
            if is_differentiated or not is_eager(rows):
                return None
            bandwidths = bandwidths.tolist()

        key = (settings.kernel, bandwidths, settings.unbiased, settings.batched, rows.dtype, rows.shape[0])
        buffers = [buffer for buffer in (self._reference, y.weights) if buffer is not None]
        term = _read_cache(self._cache, key, buffers)
        if term is None and is_eager(rows):
            with torch.inference_mode(False), torch.no_grad():  # so that a call in any mode can use it
                term = compute_reference_term(y, plan)
                self._cache = _CacheEntry(term, key, buffers, _get_versions(buffers), _compute_checksum(buffers))
        return term


def _check_not_trainable(name: str, value: object) -> None:
    if isinstance(value, nn.Parameter) and value.requires_grad:
        raise ValueError(f"{name} is copied and gets no gradient: pass it to each call instead, or detach it")


def _read_cache(entry: _CacheEntry | None, key: tuple[Any, ...], buffers: list[Tensor]) -> ReferenceTerm | None:
    if entry is None or entry.key != key or len(buffers) != len(entry.buffers):
        return None
    for buffer, cached_buffer in zip(buffers, entry.buffers, strict=True):
        if buffer is not cached_buffer:
            return None
    if not torch.compiler.is_compiling() and _get_versions(buffers) != entry.versions:
        return None
    if not is_symbolic(buffers[0]):
        return entry.term
    # A graph is replayed without these checks, so it gives NaN once a buffer has been modified.
    value = entry.term.value.where(_compute_checksum(buffers) == entry.checksum, torch.nan)
    return ReferenceTerm(entry.term.weighted_sample, entry.term.parameters, value)


def _get_versions(buffers: list[Tensor]) -> list[int]:
    return [0 if buffer.is_inference() else get_version(buffer) for buffer in buffers]


def _compute_checksum(buffers: list[Tensor]) -> Tensor:
    """Returns a sum of integers, which does not depend on the order of summation."""
    return torch.stack([buffer.float().view(torch.int32).sum() for buffer in buffers]).sum()
