"""One stored, differentiable tile of a kernel matrix, for the sums that `compute_pair_sums` cannot compute."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.eligibility import can_launch_kernel
from ..backends.mmd import MMD_GRAM
from ..interfaces.mmd import ALL_BLOCKS, ONLY_XY, Pairs, RequiredGradients, get_accumulator_dtype
from ..interfaces.mmd_formulas import compute_radial_kernel, compute_squared_distances, expand_squared_distances
from ..interfaces.mmd_tiles import zero_diagonal
from ..torch_internals import is_forward_ad_active
from .custom_kernel import evaluate_custom_kernel, mask_infinite_gradient
from .inputs import Layers
from .modes import get_constant_row, is_eager, make_readable
from .operators import make_independent_input
from .probe import resolve_mmd_backend, select_primitives
from .settings import Kernel

DOT_PRODUCT_KERNELS = ("linear", "polynomial")


class Gram(NamedTuple):
    """A kernel with its settings."""

    kernel: Kernel
    parameters: Tensor  # as in `Pairs`
    backend: Backend

    def compute_tile(self, x: Layers, y: Layers, is_pooled: bool = False) -> Tensor:
        """Returns the kernel's values in the accumulator dtype.

        They are (B, n, m), of x against y, or if `is_pooled` (B, n + m, n + m), of the rows of both against themselves.
        """
        if not isinstance(self.kernel, str):
            squared_by_layer = []
            for x_layer, y_layer in zip(x, y, strict=True):
                squared = self._compute_squared_distances(x_layer, y_layer, is_pooled)
                squared_by_layer.append(_cast_squared_distances(squared, x_layer.dtype))
            return evaluate_custom_kernel(self.kernel, squared_by_layer)

        if self.kernel in DOT_PRODUCT_KERNELS:
            a, b = _get_tile_points(x[0], y[0], is_pooled)
            products = a @ b.mT
            return products if self.kernel == "linear" else (products / a.shape[2] + 1) ** 3
        if self.can_evaluate_in_cpp(x[0], y[0]):
            return _apply_cpp_gram(x[0], y[0], self.kernel, self.parameters.detach(), is_pooled, of_values=True)
        squared = self._compute_squared_distances(x[0], y[0], is_pooled)
        return compute_radial_kernel(self.kernel, squared.to(get_accumulator_dtype(squared)), self.parameters)

    def can_evaluate_in_cpp(self, x: Tensor, y: Tensor) -> bool:
        """Whether C++ can evaluate the kernel itself, and not only the distances."""
        is_radial = isinstance(self.kernel, str) and self.kernel not in DOT_PRODUCT_KERNELS
        return is_radial and not self.parameters.requires_grad and self._select_backend(x, y) == "cpp"

    def _select_backend(self, x: Tensor, y: Tensor) -> Backend:
        if not can_launch_kernel(x, y, self.parameters) or is_forward_ad_active():
            return "torch"
        # The quadratic forms and their backward pass are in the same two C++ units.
        if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
            return resolve_mmd_backend(self.backend, x, "compute_gram", "compute_gram_backward")
        return resolve_mmd_backend(self.backend, x, "compute_gram")

    def _compute_squared_distances(self, x: Tensor, y: Tensor, is_pooled: bool) -> Tensor:
        backend = self._select_backend(x, y)
        if backend == "cpp":
            bandwidths = get_constant_row((1.0,), x.dtype, x.device, eager=True)
            return _apply_cpp_gram(x, y, "energy", bandwidths, is_pooled, of_values=False)
        needs_gradient = torch.is_grad_enabled() and (x.requires_grad or y.requires_grad)
        if backend == "torch" or needs_gradient:
            return _compute_differentiable_distances(x, y, is_pooled)
        if is_pooled:
            pooled = torch.cat([x, y], dim=1)
            return launch_squared_distances(pooled, pooled, self.backend)
        return launch_squared_distances(make_readable(x), make_readable(y), self.backend)


def launch_kernel_matrix(pairs: Pairs, backend: Backend) -> Tensor:
    """Returns the backend's `compute_kernel_matrix` in the accumulator dtype, with no gradient."""
    matrix = select_primitives("compute_kernel_matrix", pairs, backend).compute_kernel_matrix(pairs)
    return matrix.to(get_accumulator_dtype(matrix))


def launch_squared_distances(a: Tensor, b: Tensor, backend: Backend) -> Tensor:
    """Returns r² as the square of the energy kernel, −r."""
    pairs = Pairs(a, b, None, None, get_constant_row((1.0,), a.dtype, a.device, is_eager(a)), "energy")
    return launch_kernel_matrix(pairs, backend).square_()


def _cast_squared_distances(squared: Tensor, dtype: torch.dtype) -> Tensor:
    """An overflow becomes NaN, as in the fused kernels, since a custom kernel would turn infinity into 0."""
    if squared.dtype == dtype:
        return squared
    squared = squared.to(dtype)
    return squared.where(squared != torch.inf, torch.nan)


def _get_tile_points(x: Tensor, y: Tensor, is_pooled: bool) -> tuple[Tensor, Tensor]:
    """Returns the points of a tile's rows and of its columns, in the accumulator dtype."""
    dtype = get_accumulator_dtype(x)
    if is_pooled:
        pooled = torch.cat([x, y], dim=1).to(dtype)
        return pooled, pooled
    return x.to(dtype), y.to(dtype)


def _compute_differentiable_distances(x: Tensor, y: Tensor, is_pooled: bool) -> Tensor:
    a, b = _get_tile_points(x, y, is_pooled)
    squared = compute_squared_distances(a, b, is_traced=not is_eager(a))
    is_equal = squared == 0
    if not (torch.is_grad_enabled() and squared.requires_grad):
        return squared.masked_fill(is_equal, 0)
    # Between equal rows r² and its gradient are 0, but its Hessian is not. The r² of a − a.detach() has all three.
    zeros, _ = expand_squared_distances(a - a.detach(), b - b.detach())
    zeros = mask_infinite_gradient(zeros)
    if is_pooled:
        zeros = zero_diagonal(zeros)
    return torch.where(is_equal, zeros, squared)


def _apply_cpp_gram(x: Tensor, y: Tensor, kernel: str, parameters: Tensor, is_pooled: bool, of_values: bool) -> Tensor:
    """Returns a radial kernel's values if `of_values`, and otherwise r²."""
    x = x.contiguous()
    y = y.contiguous()
    pairs = Pairs(x, y, None, None, parameters, kernel, True, ALL_BLOCKS if is_pooled else ONLY_XY)
    return _CppGramFunction.apply(x, y, pairs, of_values)


class _CppGramFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, pairs: Pairs, of_values: bool) -> Any:
        with_squared = not of_values or any(ctx.needs_input_grad)
        squared, values = MMD_GRAM.get_module("cpp").compute_gram(pairs, with_squared, of_values)
        ctx.options = (pairs.kernel, pairs.blocks, of_values)
        ctx.save_for_backward(x, y, pairs.parameters, squared)
        if of_values:
            return values
        assert squared is not None
        return squared.clone()  # a custom kernel may overwrite its argument

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, y, parameters, squared = ctx.saved_tensors
        kernel, blocks, of_values = ctx.options
        create_graph = torch.is_grad_enabled()
        if not create_graph and can_launch_kernel(grad_output):
            pairs = Pairs(x, y, None, None, parameters, kernel, True, blocks)
            needs = RequiredGradients(*ctx.needs_input_grad[:2])
            grad_output = make_readable(grad_output)
            grad_x, grad_y = MMD_GRAM.get_module("cpp").compute_gram_backward(
                pairs, squared, grad_output, of_values, needs
            )
            return grad_x, grad_y, None, None

        with torch.enable_grad():  # higher derivatives come from PyTorch's operations
            x = make_independent_input(x)
            y = make_independent_input(y)
            matrix = _compute_differentiable_distances(x, y, is_pooled=blocks.xx)
            if of_values:
                matrix = compute_radial_kernel(kernel, matrix, parameters)
        grad_x, grad_y = torch.autograd.grad(matrix, (x, y), grad_output.to(matrix.dtype), create_graph=create_graph)
        return grad_x, grad_y, None, None
