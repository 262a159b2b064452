"""The optimisers, the learning rate schedules, and the EMA of the weights."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..model import BSDEGen
from ..model.convolutional import has_bfloat16
from ..torch_internals import disable_fused_grad_scaling, get_buffer_slots, lerp_tensors_
from .config import TrainSettings

_BETA_1 = 0.9  # torch's default for Adam
_BETA_2 = 0.99  # torch's default for RMSprop's smoothing constant
_RMSPROP_INITIAL_STEP = 1e6  # from this step count, Adam's bias corrections are exactly 1

# Each Newton-Schulz iteration maps a singular value σ to aσ + bσ³ + cσ⁵. The coefficients are Keller Jordan's.
_COEFFICIENT_A = 3.4445
_COEFFICIENT_B = -4.775
_COEFFICIENT_C = 2.0315
_NEWTON_SCHULZ_ITERATIONS = 4
_MIN_NORM = 1e-20  # these two keep a zero matrix from being divided by 0 in float32
_MIN_SQUARED_NORM = 1e-36

_MIN_MUON_SIDE = 32  # a matrix with a shorter side uses Adam
_MUON_LR_MULTIPLIER = 5

# The phase with the feature MMD starts from trained weights. Chosen from short runs on CIFAR-10 and FashionMNIST.
_FEATURE_LR_FACTOR = 0.3
_FEATURE_WARM_UP_STEPS = 20

_EMA_WARMUP_STEPS = 9  # the decay after n steps is at most n / (n + this), so the initial weights fade quickly


class _FusedAdam(torch.optim.Adam):
    """Adam whose state is allocated at construction, so that a checkpoint can be copied into it."""

    def __init__(
        self, parameters: Iterable[Any], lr: float | Tensor, beta_1: float = _BETA_1, initial_step: float = 0
    ) -> None:
        super().__init__(parameters, lr, (beta_1, _BETA_2), fused=True)
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad:
                    self.state[parameter] = _create_adam_state(parameter, initial_step)


def _create_adam_state(parameter: Tensor, step: float = 0) -> dict[str, Tensor]:
    return {
        "step": torch.full((), step, dtype=torch.float32, device=parameter.device),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


class Muon(_FusedAdam):
    """Updates each large matrix along its orthogonalised momentum, and the other parameters by Adam.

    The method is Keller Jordan's. `torch.optim.Muon` accepts no convolutions, and is slow without bfloat16 hardware.

    Args:
        parameters: all parameters of the model.
        lr: Adam's learning rate. Matrices use 5 times that.
        bfloat16: orthogonalises in bfloat16 if the device has instructions for it.

    Example:
        >>> optimizer = Muon(MLP([64, 64, 2]).parameters(), lr=3e-3)
    """

    def __init__(self, parameters: Iterable[Any], lr: float | Tensor = 3e-3, bfloat16: bool = False) -> None:
        super().__init__(parameters, lr)
        self.defaults["bfloat16"] = bfloat16  # a copy of an optimiser keeps its defaults, and no other attribute
        # GradScaler would delegate unscaling and skipping to fused Adam, which never receives the matrices.
        disable_fused_grad_scaling(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            matrices = [parameter for parameter in group["params"] if _has_matrix_gradient(parameter)]
            if matrices:
                self._update_matrices(matrices, group["lr"], momentum=group["betas"][0])
        super().step()
        return loss

    def _update_matrices(self, matrices: list[Any], lr: float | Tensor, momentum: float) -> None:
        for matrix in matrices:
            if not self.state[matrix]:  # it was added or unfrozen after construction
                self.state[matrix] = _create_adam_state(matrix)
        gradients = [matrix.grad for matrix in matrices]
        momenta = [self.state[matrix]["exp_avg"] for matrix in matrices]
        lerp_tensors_(momenta, gradients, 1 - momentum)
        lerp_tensors_(gradients, momenta, momentum)  # Nesterov momentum

        in_bfloat16 = self.defaults["bfloat16"] and has_bfloat16(matrices[0].device)
        directions = orthogonalize([gradient.flatten(1) for gradient in gradients], in_bfloat16)
        for matrix, direction in zip(matrices, directions, strict=True):
            row_count, column_count = direction.shape
            aspect_scale = max(row_count / column_count, 1) ** 0.5
            update = direction.reshape_as(matrix)
            if isinstance(lr, Tensor):
                matrix.detach().addcmul_(update, lr, value=-_MUON_LR_MULTIPLIER * aspect_scale)
            else:
                matrix.detach().sub_(update, alpha=_MUON_LR_MULTIPLIER * lr * aspect_scale)
            matrix.grad = None  # so that Adam skips it


def _has_matrix_gradient(parameter: Tensor) -> bool:
    if parameter.grad is None or parameter.dim() < 2:
        return False
    return min(parameter.flatten(1).shape) >= _MIN_MUON_SIDE


def _is_tall(matrix: Tensor) -> bool:
    return matrix.shape[0] > matrix.shape[1]


def orthogonalize(matrices: Sequence[Tensor], in_bfloat16: bool) -> list[Tensor]:
    """Maps each matrix's singular values to about 1 by Newton-Schulz iterations, and keeps its singular vectors."""
    if in_bfloat16:
        return [_orthogonalize_in_bfloat16(matrix) for matrix in matrices]

    # The iterations need only the Gram matrix of the short side, so matrices with equal short sides share a batch.
    indices_by_side: dict[int, list[int]] = {}
    for index, matrix in enumerate(matrices):
        indices_by_side.setdefault(min(matrix.shape), []).append(index)
    results = list(matrices)
    for indices in indices_by_side.values():
        grams = torch.stack([_compute_gram(matrices[index]) for index in indices])
        for index, inverse_root in zip(indices, _compute_inverse_roots(grams), strict=True):
            matrix = matrices[index]
            results[index] = matrix @ inverse_root.T if _is_tall(matrix) else inverse_root @ matrix
    return results


def _compute_gram(matrix: Tensor) -> Tensor:
    return matrix.T @ matrix if _is_tall(matrix) else matrix @ matrix.T


def _orthogonalize_in_bfloat16(matrix: Tensor) -> Tensor:
    """X ← (a + bG + cG²) X. G = X Xᵀ is recomputed in each iteration, since bfloat16 is too coarse to update it."""
    is_tall = _is_tall(matrix)
    x = matrix.T if is_tall else matrix
    x = (x / x.norm().clamp(min=_MIN_NORM)).bfloat16()
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=_COEFFICIENT_B, alpha=_COEFFICIENT_C)
        x = torch.addmm(x, polynomial, x, beta=_COEFFICIENT_A)
    return x.T if is_tall else x


def _compute_inverse_roots(grams: Tensor) -> Tensor:
    """Approximates G^(−½) for a batch of G, as the product of the iterations' factors, which commute with G."""
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1).clamp(min=_MIN_SQUARED_NORM)[:, None, None]
    grams = grams / squared_norms
    factor = _compute_iteration_factor(grams)
    product = factor * squared_norms.rsqrt()
    for _ in range(_NEWTON_SCHULZ_ITERATIONS - 1):
        grams = factor @ grams @ factor
        factor = _compute_iteration_factor(grams)
        product = factor @ product
    return product


def _compute_iteration_factor(grams: Tensor) -> Tensor:
    """a + bG + cG²."""
    factor = torch.baddbmm(grams, grams, grams, beta=_COEFFICIENT_B, alpha=_COEFFICIENT_C)
    factor.diagonal(dim1=1, dim2=2).add_(_COEFFICIENT_A)
    return factor


def build_optimizer(model: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    lr: float | Tensor = settings.learning_rate
    if parameters[0].is_cuda:  # a CUDA graph follows a schedule only if the learning rate is on the device
        lr = parameters[0].new_tensor(settings.learning_rate)

    if settings.optimizer == "muon":
        return Muon(parameters, lr, bfloat16=settings.precision != "full")
    if settings.optimizer == "rmsprop":
        # Adam with β₁ = 0 and no bias correction is RMSprop. `torch.optim.RMSprop` has no fused kernel.
        return _FusedAdam(parameters, lr, beta_1=0.0, initial_step=_RMSPROP_INITIAL_STEP)
    return _FusedAdam(parameters, lr)


def compute_lr_factor(settings: TrainSettings, completed_steps: int) -> float:
    """The schedule's multiplier of the learning rate, for the step that follows `completed_steps`."""
    first_steps, feature_steps = settings.phase_steps
    if not feature_steps or completed_steps in first_steps:
        return _compute_decay(settings, completed_steps / len(first_steps))
    phase_step = completed_steps - feature_steps.start
    warm_up = min((phase_step + 1) / _FEATURE_WARM_UP_STEPS, 1)
    return _FEATURE_LR_FACTOR * warm_up * _compute_decay(settings, phase_step / len(feature_steps))


def _compute_decay(settings: TrainSettings, progress: float) -> float:
    progress = min(progress, 1)
    if settings.lr_schedule == "linear":
        return 1 - progress
    if settings.lr_schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1


class EMA:
    """An exponential moving average of a model's weights. Sample from its `model`, which shares the buffers.

    Args:
        model: the model that trains.
        decay: in [0, 1). With 0, the average is the model itself.

    Example:
        >>> ema = EMA(BSDEGen(ModelConfig(shape=(2,))), decay=0.997)
        >>> ema.update(1)  # after the first optimiser step
    """

    def __init__(self, model: BSDEGen, decay: float) -> None:
        self.decay = decay
        self.model = model
        if decay:
            shared_buffers = {id(buffer): buffer for buffer in model.buffers()}
            self.model = copy.deepcopy(model, memo=shared_buffers).eval()
        self._averages = [parameter.detach() for parameter in self.model.parameters()]
        self._weights = [parameter.detach() for parameter in model.parameters()]
        module_pairs = zip(self.model.modules(), model.modules(), strict=True)
        self._buffer_owners = [(averaged, trained) for averaged, trained in module_pairs if get_buffer_slots(trained)]

    def update(self, steps_done: int) -> None:
        """Call it after each optimiser step, with the number of steps so far."""
        if not self.decay:
            return
        decay = min(self.decay, steps_done / (steps_done + _EMA_WARMUP_STEPS))
        lerp_tensors_(self._averages, self._weights, 1 - decay)
        self.share_buffers()

    def share_buffers(self) -> None:
        """Rebinds the buffers, since a module that assigns to a buffer replaces the tensor that was shared."""
        for averaged, trained in self._buffer_owners:
            get_buffer_slots(averaged).update(get_buffer_slots(trained))
