"""The implementations of the biased MMD² that the benchmarks compare."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import psutil
import torch
from torch import Tensor

from bsdegen_fast import fused_mmd
from bsdegen_fast.backends.cpp.toolchain import detect_toolchain
from bsdegen_fast.interfaces.mmd import MMDPrecision
from bsdegen_fast.mmd.settings import DEFAULT_BANDWIDTH_FACTORS, Bandwidths
from bsdegen_fast.testing.mmd import PAPER_BANDWIDTHS

Loss = Callable[[Tensor, Tensor], Tensor]
BandwidthRule = Literal["fixed", "default", "median"]  # numbers, or a rule of `fused_mmd` that reads the data

_MIN_SQUARED_DISTANCE = 1e-8  # keeps the gradient of the square root finite
_MIN_BFLOAT16_FEATURES = 256  # as in csrc/mmd_half_checks.h
_GEOMLOSS_KERNELS = {"rbf": "gaussian", "laplace": "laplacian", "energy": "energy"}
# These limits keep a call of KeOps under about ten seconds. Its cost is estimated as n² (d + 8).
_KEOPS_MAX_FEATURES = 64
_KEOPS_MAX_CPU_COST = 5e9
_KEOPS_MAX_GPU_COST = 1e13


class MMDCase(NamedTuple):
    n: int  # the rows of x
    d: int
    kernel: str
    batch: int | None = None  # the number of independent problems
    m: int | None = None  # the rows of y, if they are not n
    rule: BandwidthRule = "fixed"

    @property
    def y_row_count(self) -> int:
        return self.m or self.n

    @property
    def bandwidths(self) -> tuple[float, ...]:
        """The fixed ones: the paper's four for its kernel, or one, as GeomLoss requires, for standard normal data."""
        if self.kernel == "multiscale":
            return PAPER_BANDWIDTHS["multiscale"]
        if self.kernel in ("energy", "polynomial"):
            return ()
        return (self.d**0.5,)


def _apply_radial_kernel(case: MMDCase, r2: Any, bandwidths: Sequence[Any], sqrt: Callable[[Any], Any]) -> Any:
    """Applies the kernel to the squared distances `r2`, which are a tensor or a KeOps LazyTensor."""
    if case.kernel == "energy":
        return -sqrt(r2)
    formulas = {
        "multiscale": lambda sigma: sigma**2 / (sigma**2 + r2),
        "rbf": lambda sigma: (r2 * (-0.5 / sigma**2)).exp(),
        "laplace": lambda sigma: (sqrt(r2) * (-1 / sigma)).exp(),
        "imq": lambda sigma: (1 + r2 * sigma**-2).rsqrt(),
    }
    first_term, *other_terms = map(formulas[case.kernel], bandwidths)
    return sum(other_terms, first_term)


def _compute_safe_sqrt(r2: Tensor) -> Tensor:
    return r2.clamp_min(_MIN_SQUARED_DISTANCE).sqrt()


def _compute_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return a.square().sum(1)[:, None] + b.square().sum(1) - 2 * (a @ b.T)


@torch.no_grad()
def _compute_default_bandwidths(kernel: str, x: Tensor, y: Tensor) -> list[Tensor]:
    pooled = torch.cat([x, y])
    rms_distance = ((pooled - pooled.mean(0)).square().sum() * (2 / (len(pooled) - 1))).sqrt()
    return [factor * rms_distance for factor in DEFAULT_BANDWIDTH_FACTORS[kernel]]


@torch.no_grad()
def _compute_median_distance(xx: Tensor, yy: Tensor, xy: Tensor) -> Tensor:
    """Reuses the loss's squared distances. It assumes that no two rows are equal, as in the benchmark's samples."""
    distinct_pairs = [xy.flatten()]
    for r2 in (xx, yy):
        rows, columns = torch.triu_indices(len(r2), len(r2), offset=1, device=r2.device)
        distinct_pairs.append(r2[rows, columns])
    return torch.cat(distinct_pairs).median().sqrt()


def build_dense_loss(case: MMDCase) -> Loss:
    def compute_kernel_mean(a: Tensor, b: Tensor, bandwidths: Sequence[Any]) -> Tensor:
        if case.kernel == "polynomial":
            return ((a @ b.T / case.d + 1) ** 3).mean()
        return _apply_radial_kernel(case, _compute_squared_distances(a, b), bandwidths, _compute_safe_sqrt).mean()

    def compute_loss(x: Tensor, y: Tensor) -> Tensor:
        block_operands = [(x, x), (y, y), (x, y)]
        if case.rule == "median":
            blocks = [_compute_squared_distances(a, b) for a, b in block_operands]
            median = _compute_median_distance(*blocks)
            xx, yy, xy = [_apply_radial_kernel(case, r2, [median], _compute_safe_sqrt).mean() for r2 in blocks]
        else:
            bandwidths = case.bandwidths if case.rule == "fixed" else _compute_default_bandwidths(case.kernel, x, y)
            xx, yy, xy = [compute_kernel_mean(a, b, bandwidths) for a, b in block_operands]
        return xx + yy - 2 * xy

    return torch.vmap(compute_loss) if case.batch else compute_loss


def build_compiled_loss(case: MMDCase) -> Loss:
    torch.compiler.reset()  # each shape is compiled separately
    return torch.compile(build_dense_loss(case), dynamic=False, fullgraph=True)


def build_keops_loss(case: MMDCase) -> Loss:
    from pykeops.torch import LazyTensor

    def compute_kernel_mean(a: Tensor, b: Tensor) -> Tensor:
        lazy_a = LazyTensor(a[:, None, :])
        lazy_b = LazyTensor(b[None, :, :])
        if case.kernel == "polynomial":
            values = ((lazy_a | lazy_b) * (1 / case.d) + 1) ** 3
        else:
            values = _apply_radial_kernel(case, lazy_a.sqdist(lazy_b), case.bandwidths, LazyTensor.sqrt)
        return values.sum(1).mean() / len(b)

    def compute_loss(x: Tensor, y: Tensor) -> Tensor:
        # By symmetry, each argument of k(x, x) has half of the gradient, which saves KeOps a pass.
        xx_mean = compute_kernel_mean(x, x.detach())
        return 2 * xx_mean - xx_mean.detach() + compute_kernel_mean(y, y) - 2 * compute_kernel_mean(x, y)

    return compute_loss


def build_geomloss_loss(case: MMDCase) -> Loss:
    from geomloss import SamplesLoss

    half_mmd = SamplesLoss(_GEOMLOSS_KERNELS[case.kernel], blur=case.d**0.5, backend="tensorized")
    return lambda x, y: 2 * half_mmd(x, y)


def build_fused_loss(case: MMDCase, precision: MMDPrecision = "full") -> Loss:
    rules: dict[BandwidthRule, Bandwidths] = {"fixed": case.bandwidths or None, "default": None, "median": "median"}
    bandwidths = rules[case.rule]
    batched = case.batch is not None
    return partial(fused_mmd, kernel=case.kernel, bandwidths=bandwidths, precision=precision, batched=batched)


IMPLEMENTATIONS: dict[str, Callable[[MMDCase], Loss]] = {
    "fused_mmd": build_fused_loss,
    "fused_mmd, half": partial(build_fused_loss, precision="half"),
    "dense": build_dense_loss,
    "torch.compile": build_compiled_loss,
    "GeomLoss": build_geomloss_loss,
    "KeOps": build_keops_loss,
}


def _can_run_keops(case: MMDCase, device: torch.device) -> bool:
    if find_spec("pykeops") is None or case.batch or case.d > _KEOPS_MAX_FEATURES:
        return False
    max_cost = _KEOPS_MAX_GPU_COST if device.type == "cuda" else _KEOPS_MAX_CPU_COST
    return case.n * case.y_row_count * (case.d + 8) <= max_cost


def _can_store_gram_matrices(case: MMDCase, device: torch.device) -> bool:
    """Returns whether an estimate of the dense formula's memory is under half of the device's."""
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
    else:
        total_bytes = psutil.virtual_memory().total
    matrix_count = (case.batch or 1) * (8 + 4 * len(case.bandwidths))
    matrix_bytes = max(case.n, case.y_row_count) ** 2 * torch.float32.itemsize
    return matrix_count * matrix_bytes < total_bytes / 2


def _has_half_precision(case: MMDCase, device: torch.device) -> bool:
    """Returns False if precision="half" would run in full precision."""
    if device.type == "cuda":
        return True
    return case.d >= _MIN_BFLOAT16_FEATURES and "__AVX512BF16__" in detect_toolchain().macros


def can_run(name: str, case: MMDCase, device: torch.device) -> bool:
    """Returns whether an implementation is installed, has the kernel, and is within the memory and time limits."""
    if name == "fused_mmd":
        return True
    if name == "fused_mmd, half":
        return _has_half_precision(case, device)
    if name in ("KeOps", "GeomLoss") and case.rule != "fixed":
        return False
    if name == "KeOps":
        return _can_run_keops(case, device)
    if name == "GeomLoss" and (find_spec("geomloss") is None or case.kernel not in _GEOMLOSS_KERNELS):
        return False
    return _can_store_gram_matrices(case, device)
