"""Traces a generator that is a formula: a pure function of operations that treat each row alone.

The operations that do not depend on Y run at once, on the rows of all steps. The others must be elementwise, and are
recorded as a `Recurrence`.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from .equations import Generator
from .grid import get_constant_vector
from .purity import freeze_pure_function

_ARITHMETIC_OPERATORS = ("add", "sub", "mul", "truediv", "pow")
_OTHER_OPERATORS = ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")
_ELEMENTWISE_NAMES = frozenset(
    {
        "abs", "atan", "clamp", "clamp_max", "clamp_min", "cos", "cosh", "erf", "exp", "expm1", "log", "log1p",
        "maximum", "minimum", "pow", "relu", "sigmoid", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh", "where",
    }
)  # fmt: skip
_AXIS_NAMES = frozenset({"amax", "amin", "logsumexp", "mean", "norm", "prod", "squeeze", "sum", "unsqueeze"})
_ATTRIBUTES = _ELEMENTWISE_NAMES | _AXIS_NAMES | {"e", "pi"}
_INDEX_TYPES = (int, slice, type(None))
Y_REGISTER = 0


class UntraceableError(TypeError):
    """The generator has an operation that is not known to treat each row alone."""


class _Instruction(NamedTuple):
    function: Callable[..., Tensor]
    operand_registers: list[int]
    result_register: int


class Recurrence:
    """f as an elementwise function of Y and of *terms*, which have Y's shape at each step and do not depend on it."""

    def __init__(self) -> None:
        self.term_registers: list[int] = []
        self.result_register = Y_REGISTER
        self._initial_registers: list[Any] = [None]
        self._instructions: list[_Instruction] = []

    def add_register(self, constant: object = None) -> int:
        self._initial_registers.append(constant)
        return len(self._initial_registers) - 1

    def add_instruction(self, function: Callable[..., Tensor], operand_registers: list[int]) -> int:
        result_register = self.add_register()
        self._instructions.append(_Instruction(function, operand_registers, result_register))
        return result_register

    def evaluate(self, y: Tensor, terms: Sequence[Tensor]) -> Tensor:
        registers = self._initial_registers.copy()
        registers[Y_REGISTER] = y
        for register, term in zip(self.term_registers, terms, strict=True):
            registers[register] = term
        for function, operand_registers, result_register in self._instructions:
            registers[result_register] = function(*map(registers.__getitem__, operand_registers))
        return registers[self.result_register]


class _Symbol:
    """An argument of the generator, or an intermediate result, at all steps. The loops below add its methods."""

    def __init__(self, trace: "_Trace", value: Any) -> None:
        self.trace = trace
        self.value = value

    def __bool__(self) -> NoReturn:
        raise UntraceableError("control flow depends on an argument")

    def __getitem__(self, index: Any) -> "_Symbol":
        if type(self) is not _Rows or not _keeps_row_axis(index, self.value.ndim):
            raise UntraceableError(f"the index {index} may select rows")
        return _Rows(self.trace, self.value[index])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> "_Symbol":
        return _apply_torch_function(function, *args, **(kwargs or {}))


class _Time(_Symbol):
    """A function of t alone. Its value is a list with one Python number for each step."""


class _Rows(_Symbol):
    """Independent of Y. Its value is a tensor whose axis 0 has the rows of all steps."""


class _State(_Symbol):
    """Depends on Y. Its value is a register of the recurrence."""


class _Trace:
    def __init__(self, y: Tensor, step_count: int) -> None:
        self.y = y
        self.step_count = step_count
        self.recurrence = Recurrence()
        self.terms: list[Tensor] = []

    def apply_elementwise(self, function: Callable[..., Any], operands: Sequence[Any]) -> _Symbol:
        operand_types = set(map(type, operands))
        if _State in operand_types:
            registers = [self.allocate_register(operand) for operand in operands]
            return _State(self, self.recurrence.add_instruction(function, registers))
        if _Rows in operand_types:
            ranks = {operand.value.ndim for operand in operands if type(operand) is _Rows}
            if len(ranks) > 1:
                raise UntraceableError(f"broadcasting between the ranks {ranks} moves the row axis")
            (rank,) = ranks
            return _Rows(self, function(*[self._convert_operand(operand, rank) for operand in operands]))
        columns = [operand.value if type(operand) is _Time else [operand] * self.step_count for operand in operands]
        return _Time(self, list(map(function, *columns)))

    def allocate_register(self, operand: Any) -> int:
        if type(operand) is _State:
            return operand.value
        if not isinstance(operand, _Symbol):
            return self.recurrence.add_register(operand)
        term = self._convert_operand(operand, rank=2)
        if term.ndim != 2:
            raise UntraceableError(f"y is combined with a tensor of rank {term.ndim}")
        d_y = self.y.shape[1]
        self.terms.append(term if term.shape[1] == d_y else term.expand(-1, d_y))
        register = self.recurrence.add_register()
        self.recurrence.term_registers.append(register)
        return register

    def _convert_operand(self, operand: Any, rank: int) -> Any:
        if type(operand) is _Rows:
            return operand.value
        if type(operand) is not _Time:
            return operand
        if any(type(value) is not float for value in operand.value):
            raise UntraceableError("a function of t is not a float")
        step_values = get_constant_vector(tuple(operand.value), self.y)
        row_values = step_values[:, None].expand(-1, len(self.y))
        return row_values.reshape(-1, *[1] * (rank - 1))


def _keeps_row_axis(index: Any, rank: int) -> bool:
    first_entry, *other_entries = index if type(index) is tuple else (index,)
    if any(type(entry) not in _INDEX_TYPES for entry in other_entries):
        return False
    if first_entry is Ellipsis:
        return sum(entry is not None for entry in other_entries) < rank
    return type(first_entry) is slice and first_entry == slice(None)


def _apply_along_axis(function: Any, rows: Any, *arguments: Any, **options: Any) -> _Symbol:
    if type(rows) is not _Rows:
        raise UntraceableError(f"{function.__name__} is not elementwise, and its argument depends on y")
    has_positional_axis = bool(arguments) and function.__name__ != "norm"  # whose first argument is the order
    axis = arguments[0] if has_positional_axis else options.get("dim")
    rank = rows.value.ndim + 1 if function.__name__ == "unsqueeze" else rows.value.ndim
    if type(axis) is not int or axis in (0, -rank):
        raise UntraceableError(f"{function.__name__} along the axis {axis} may combine rows")
    return _Rows(rows.trace, function(rows.value, *arguments, **options))


def _apply_torch_function(function: Any, *arguments: Any, **options: Any) -> _Symbol:
    has_symbolic_option = any(isinstance(option, _Symbol) for option in options.values())
    if has_symbolic_option or _Time in map(type, arguments):
        raise UntraceableError(f"{function.__name__} has an argument that only operators accept")
    if function.__name__ in _AXIS_NAMES:
        return _apply_along_axis(function, *arguments, **options)
    if function.__name__ not in _ELEMENTWISE_NAMES:
        raise UntraceableError(f"{function.__name__} is not elementwise")
    symbol = next(argument for argument in arguments if isinstance(argument, _Symbol))
    return symbol.trace.apply_elementwise(partial(function, **options) if options else function, arguments)


def _define_operator(name: str) -> None:
    function = getattr(operator, name)

    def apply_operator(symbol: _Symbol, *others: Any) -> _Symbol:
        return symbol.trace.apply_elementwise(function, (symbol, *others))

    def apply_reflected_operator(symbol: _Symbol, other: Any) -> _Symbol:
        return symbol.trace.apply_elementwise(function, (other, symbol))

    setattr(_Symbol, f"__{name}__", apply_operator)
    if name in _ARITHMETIC_OPERATORS:
        setattr(_Symbol, f"__r{name}__", apply_reflected_operator)


def _define_method(name: str) -> None:
    function = getattr(Tensor, name)

    def apply_method(*arguments: Any, **options: Any) -> _Symbol:
        return _apply_torch_function(function, *arguments, **options)

    setattr(_Symbol, name, apply_method)


for _name in _ARITHMETIC_OPERATORS + _OTHER_OPERATORS:
    _define_operator(_name)
for _name in _ELEMENTWISE_NAMES | _AXIS_NAMES:
    _define_method(_name)
_Symbol.__hash__ = None  # type: ignore[assignment, method-assign]  # so that `t in {0.0}` raises


def freeze_formula(generator: Generator) -> Generator | None:
    """`freeze_pure_function`, for the operations that `trace_formula` knows."""
    return freeze_pure_function(generator, _ATTRIBUTES)


def trace_formula(
    formula: Generator, times: Sequence[float], x: Tensor, y: Tensor, z: Tensor
) -> tuple[Recurrence, list[Tensor]]:
    """Returns the recurrence, and its terms of shape (rows, d_Y). `x` and `z` have one batch for each of `times`.

    Raises:
        Exception: `UntraceableError`, or whatever `formula` raises for symbolic arguments.
    """
    trace = _Trace(y, len(times))
    arguments: Any = (_Time(trace, times), _Rows(trace, x), _State(trace, Y_REGISTER), _Rows(trace, z))
    result: Any = formula(*arguments)
    has_shape_of_y = type(result) is _State or (type(result) is _Rows and result.value.shape[1:] == y.shape[1:])
    if not has_shape_of_y:
        raise UntraceableError("the result does not have the shape of y")
    trace.recurrence.result_register = trace.allocate_register(result)
    return trace.recurrence, trace.terms
