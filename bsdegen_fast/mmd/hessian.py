"""The second derivatives of the pair sum: Hessian-vector products by autograd, one tile at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..interfaces.mmd import PairOptions, Pairs
from ..interfaces.mmd_formulas import compute_kernel
from ..interfaces.mmd_tiles import Tile, iterate_tiles, slice_operands, zero_diagonal
from .operators import fold_vmap_dim, unfold_vmap_dim


class PairSumInputs(NamedTuple):
    """One value for each differentiable input of the pair sum: the input itself, or a tensor of its shape, or None."""

    x: Any
    y: Any
    x_weights: Any
    y_weights: Any
    parameters: Any
    factors: Any

    def create_pairs(self, options: PairOptions) -> Pairs:
        return Pairs(self.x, self.y, self.x_weights, self.y_weights, self.parameters, *options)


INPUT_COUNT = len(PairSumInputs._fields)


def make_gradients_differentiable(saved_tensors: Sequence[Tensor | None], options: PairOptions) -> Sequence[Any]:
    """Takes the pair sum's inputs followed by their gradients, and returns the gradients as functions of the inputs."""
    return _GradientFunction.apply(*saved_tensors, options)


def _detach_all(tensors: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor.detach() for tensor in tensors)


class _GradientFunction(torch.autograd.Function):
    """Returns the precomputed gradients. Its backward pass is a Hessian-vector product."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor | None, ...]:
        return _detach_all(arguments[INPUT_COUNT:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.options = inputs[-1]
        ctx.save_for_backward(*inputs[:INPUT_COUNT])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        guard = _ThirdDerivativeGuard.apply(*inputs)
        return _apply_hessian(ctx, directions, _detach_all(inputs), guard)


def _apply_hessian(
    ctx: Any, directions: Sequence[Tensor | None], inputs: Sequence[Tensor | None], guard: Tensor
) -> tuple[Tensor | None, ...]:
    """The backward pass of a node whose leading arguments have the shapes of `inputs`. The others get no gradient."""
    is_needed = tuple(ctx.needs_input_grad[:INPUT_COUNT])
    products = _HessianProductFunction.apply(*directions, *inputs, guard, (ctx.options, is_needed))
    other_gradients = [None] * (len(ctx.needs_input_grad) - INPUT_COUNT)
    return *products, *other_gradients


class _ThirdDerivativeGuard(torch.autograd.Function):
    """The only path from a Hessian product to the inputs, so autograd reaches it only for a third derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return inputs[0].new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> None:
        raise NotImplementedError("The MMD has no third derivatives")


class _HessianProductFunction(torch.autograd.Function):
    """The Hessian times the directions. The Hessian is symmetric, so this function is its own backward pass."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor | None, ...]:
        *tensors, _, (options, is_needed) = arguments
        directions = PairSumInputs(*tensors[:INPUT_COUNT])
        inputs = PairSumInputs(*tensors[INPUT_COUNT:])
        # The gradients in the parameters and in the factors have a row for each problem.
        batch_size = len(inputs.x)
        factors = inputs.factors.expand(batch_size, -1)
        inputs = inputs._replace(parameters=inputs.parameters.expand(batch_size, -1), factors=factors)
        products = PairSumInputs._make(
            factors.new_zeros(tensor.shape) if needed else None
            for tensor, needed in zip(inputs, is_needed, strict=True)
        )
        pairs = inputs.create_pairs(options)
        with torch.autocast(factors.device.type, enabled=False):
            for tile in iterate_tiles(pairs):
                _accumulate_tile(products, directions, pairs, factors, tile)
        return tuple(products)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        *tensors, guard, (options, _) = inputs
        ctx.options = options
        ctx.save_for_backward(*tensors[INPUT_COUNT:], guard)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, guard = ctx.saved_tensors
        return _apply_hessian(ctx, directions, inputs, guard)

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        *tensors, guard, constants = arguments
        folded = fold_vmap_dim(info.batch_size, tensors, dims)
        return unfold_vmap_dim(info.batch_size, _HessianProductFunction.apply(*folded, guard, constants))


def _slice_inputs(tensors: PairSumInputs, tile: Tile) -> list[Tensor | None]:
    """Returns the views of `tensors` that correspond to the tile's `TileOperands`, and then to its factors."""
    row_side, column_side = tile.sides
    samples = (tensors.x, tensors.y)
    weights = (tensors.x_weights, tensors.y_weights)
    sources = [
        (samples[row_side], tile.rows),
        (samples[column_side], tile.columns),
        (weights[row_side], tile.rows),
        (weights[column_side], tile.columns),
        (tensors.parameters, tile.problems),
        (tensors.factors, tile.problems),
    ]
    return [None if tensor is None else tensor[index] for tensor, index in sources]


def _evaluate_tile(pairs: Pairs, tile: Tile, leaves: Sequence[Tensor]) -> Tensor:
    rows, columns, row_weights, column_weights, parameters, factors = leaves
    weights = row_weights[:, :, None] * column_weights[:, None, :]
    if tile.is_on_diagonal and not pairs.diagonal:
        weights = zero_diagonal(weights)
    sums = (weights * compute_kernel(pairs.kernel, rows, columns, parameters)).sum((1, 2))
    return tile.multiplicity * (sums * factors[:, tile.block]).sum()


def _accumulate_tile(
    products: PairSumInputs, directions: PairSumInputs, pairs: Pairs, factors: Tensor, tile: Tile
) -> None:
    with torch.enable_grad():
        operands = (*slice_operands(pairs, tile), factors[tile.problems])
        leaves = [operand.detach().requires_grad_() for operand in operands]
        gradients = torch.autograd.grad(_evaluate_tile(pairs, tile, leaves), leaves, create_graph=True)
        dot_products = []
        for gradient, direction in zip(gradients, _slice_inputs(directions, tile), strict=True):
            if direction is not None:
                dot_products.append((gradient * direction).sum())
        if not dot_products:
            return
        tile_products = torch.autograd.grad(dot_products, leaves, materialize_grads=True)
    for total, tile_product in zip(_slice_inputs(products, tile), tile_products, strict=True):
        if total is not None:
            total.add_(tile_product)
