"""The primitives of the Euler scheme. Tensors are contiguous and share one floating dtype, unless stated otherwise."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

HASH_BITS = 24  # the low bits of an element's hash that decide whether dropout keeps it


def compute_drop_threshold(dropout: float) -> int:
    """Dropout zeroes an element if the low HASH_BITS of its hash are below this threshold."""
    return round(dropout * 2**HASH_BITS)


class XPathPrimitives(Protocol):
    def forward(self, start: Tensor, shocks: Tensor, decay: Tensor) -> Tensor:
        """Returns x₀ = start and xₙ₊₁ = decay[n] xₙ + shocks[:, n], with shape (batch, N + 1, width)."""


class StepInputPrimitives(Protocol):
    def forward(self, x0: Tensor, dw: Tensor, times: Tensor, decay: Tensor, volatility: float) -> tuple[Tensor, Tensor]:
        """Returns xₙ₊₁ = decay[n] xₙ + volatility dw[:, n], and the rows (xₙ, times[n]). Both have n on axis 0."""


class ActivationPrimitives(Protocol):
    def activate(
        self, pre: Tensor, bias: Tensor, seed: Tensor, dropout: float, activation: str, grad: Tensor | None = None
    ) -> Tensor:
        """Returns activation(dropout(pre + bias)) or, given the output's gradient `grad`, the gradient of `pre`.

        Every backend computes the same mask, by hashing the two int32 values of `seed`, the row and the column.
        """


class Layer(NamedTuple):
    """x -> activation(dropout(x @ weightᵀ + bias)), with the mask that `activate` derives from `seed`."""

    weight: Tensor
    bias: Tensor
    seed: Tensor
    dropout: float
    activation: str


class LayerGradients(NamedTuple):
    x: Tensor | None
    weight: Tensor
    bias: Tensor


class LayerPrimitives(Protocol):
    def forward(self, x: Tensor, layer: Layer) -> Tensor:
        """Returns the layer's output for `x` of shape (rows, in_features)."""

    def backward(self, x: Tensor, layer: Layer, grad: Tensor, needs_x: bool) -> LayerGradients:
        """Returns the gradients, given the output's gradient `grad`. It recomputes the pre-activations."""


# For each layer: (in_features, out_features, the activation's name or None).
LayerSpecs = tuple[tuple[int, int, str | None], ...]


class NarrowMLPPrimitives(Protocol):
    """Consecutive narrow layers in one kernel. `parameters` concatenates each layer's flat weight and its bias."""

    def forward(self, x: Tensor, parameters: Tensor, specs: LayerSpecs) -> Tensor:
        """Returns the last layer's output for `x` of shape (rows, in_features)."""

    def backward(
        self, x: Tensor, parameters: Tensor, specs: LayerSpecs, grad: Tensor, needs_x: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Returns the gradients of `x` (None unless `needs_x`) and of `parameters`. It recomputes the activations."""


class DenseScheme(NamedTuple):
    """Xₙ₊₁ = decayₙ Xₙ + volatility ΔWₙ, and Y_N = y0_discount Y₀ + Σₙ (noise weightₙ Zₙ ΔWₙ + |Z| weightₙ |Zₙ|)."""

    coefficients: Tensor  # (N, 4): the time, the decay, the noise weight and the |Z| weight
    volatility: float
    y0_discount: float


class DenseMLPPrimitives(Protocol):
    """A whole network in one kernel, with `parameters` as for the narrow one. Its last layer has no activation.

    If `saves`, a forward pass also returns the matrix of activations that its backward pass needs.
    """

    def forward(self, x: Tensor, parameters: Tensor, specs: LayerSpecs, saves: bool) -> tuple[Tensor, Tensor | None]:
        """Returns the last layer's output for `x` of shape (rows, in_features), and the saved matrix."""

    def backward(
        self, saved: Tensor, parameters: Tensor, specs: LayerSpecs, grad: Tensor, needs_x: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Returns the gradients of `x` (None unless `needs_x`) and of `parameters`."""

    def forward_scheme(
        self,
        x0: Tensor,
        y0: Tensor,
        dw: Tensor,
        parameters: Tensor,
        specs: LayerSpecs,
        scheme: DenseScheme,
        saves: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns X_N, Y_N and the saved matrix, where Zₙ is the network's output for the row (Xₙ, tₙ)."""

    def backward_scheme(
        self, saved: Tensor, parameters: Tensor, specs: LayerSpecs, grad_y: Tensor, steps: int
    ) -> Tensor:
        """Returns the gradient of `parameters`, given that of Y_N."""

    def get_saved_shape(self, row_count: int, specs: LayerSpecs) -> tuple[int, int]:
        """Returns the shape of the saved matrix."""

    def unpack_saved(self, saved: Tensor, row_count: int, specs: LayerSpecs) -> tuple[Tensor, Tensor]:
        """Returns the network's input rows and ∂Y_N/∂Z, from the matrix that `forward_scheme` saved."""


class StepOperands(NamedTuple):
    x: Tensor  # (batch, d_X)
    y: Tensor  # (batch, d_Y)
    z: Tensor  # (batch, d_Y, d_W)
    dw: Tensor  # (batch, d_W)


class StepGradients(NamedTuple):
    x: Tensor
    y: Tensor
    z: Tensor
    dw: Tensor | None


class Diagonals(NamedTuple):
    reversion: Tensor  # (d_X,)
    volatility: Tensor  # (d_X,); scales the rectangular identity
    a: Tensor | None  # (d_Y,), which requires d_Y = d_X; None if A = 0
    b: Tensor  # (d_Y,)
    kappa: Tensor  # (d_Y,)


class LinearStepPrimitives(Protocol):
    def forward(self, operands: StepOperands, diagonals: Diagonals, h: float) -> tuple[Tensor, Tensor]:
        """Returns X − h Λ X + Σ ΔW and Y + Z ΔW − h (A X + B Y + κ |Z|)."""

    def backward(
        self, z: Tensor, dw: Tensor, diagonals: Diagonals, h: float, grad_x: Tensor, grad_y: Tensor, needs_dw: bool
    ) -> StepGradients:
        """Returns the gradients of the operands, given those of the next X and Y."""


class StepPrimitives(Protocol):
    def forward(self, z: Tensor, dw: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the noise Σⱼ z[r, i, j] dw[r, j] and the magnitude Σⱼ |z[r, i, j]|."""

    def backward(self, z: Tensor, dw: Tensor, grad_noise: Tensor, grad_magnitude: Tensor) -> Tensor:
        """Returns the gradient of `z`."""


class HeadPrimitives(Protocol):
    def native_formats(self, device: torch.device) -> dict[str, torch.dtype]:
        """Maps each precision for which `device` has instructions to the dtype of its operands."""

    def get_sign_shape(self, row_count: int, d_y: int, d_w: int) -> tuple[int, ...]:
        """Returns the shape of the uint8 signs that `forward` keeps for `row_count` = batch · N rows."""

    def forward(
        self, hidden: Tensor, row_weights: Tensor, weight: Tensor, bias: Tensor, precision: str, keep_signs: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns total[b, i] = Σₙ row_weights[b, n] Σⱼ |weight[i, j] · hidden[b, n] + bias[i, j]|, and Z's signs."""

    def backward(
        self,
        hidden: Tensor,
        row_weights: Tensor,
        weight: Tensor,
        bias: Tensor,
        precision: str,
        signs: Any,  # as returned by this backend's `forward`
        grad: Tensor,
        grad_hidden: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        """Accumulates into each gradient that is not None. `grad_weight` and `grad_bias` are both None or neither."""


class MatmulPrimitives(Protocol):
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns a contiguous a @ b, for two matrices or two batches of matrices with any strides."""

    def is_tf32_allowed(self) -> bool:
        """Whether `matmul` may round float32 operands to TF32's 10 mantissa bits."""
