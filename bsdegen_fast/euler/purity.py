"""Recognizes from its bytecode a function that has no side effect, and so may be called in any order or only once."""

import builtins
import dis
import math
from collections.abc import Callable
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

_CACHE_SIZE = 256  # functions
_NUMBER_TYPES = (int, float, bool)
_PURE_OBJECTS = (abs, math, torch)  # the modules' attributes are checked by name
_CELL_WRITES = ("STORE_DEREF", "DELETE_DEREF")


@lru_cache(maxsize=_CACHE_SIZE)
def _list_global_names(code: CodeType, attributes: frozenset[str]) -> tuple[str, ...] | None:
    """Returns the globals that `code` reads, or None if it may modify an object or use any other attribute."""
    if code.co_exceptiontable or any(isinstance(constant, CodeType) for constant in code.co_consts):
        return None
    names = []
    for instruction in dis.get_instructions(code):
        is_augmented_assignment = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
        is_allowed_attribute = instruction.opname == "LOAD_ATTR" and instruction.argval in attributes
        if is_augmented_assignment or instruction.opname in _CELL_WRITES:
            return None
        if instruction.opname == "LOAD_GLOBAL":
            names.append(instruction.argval)
        elif instruction.opcode in dis.hasname and not is_allowed_attribute:
            return None
    return tuple(names)


def _is_immutable(value: object) -> bool:
    return type(value) in _NUMBER_TYPES or any(value is pure_object for pure_object in _PURE_OBJECTS)


@lru_cache(maxsize=_CACHE_SIZE, typed=True)
def _bind_values(code: CodeType, global_names: tuple[str, ...], *values: Any) -> FunctionType:
    """`values` has those of `global_names`, then the closure's, and then the default arguments."""
    closure_start = len(global_names)
    closure_end = closure_start + len(code.co_freevars)
    global_values = dict(zip(global_names, values[:closure_start], strict=True))
    closure = tuple(map(CellType, values[closure_start:closure_end]))
    return FunctionType(code, global_values, argdefs=values[closure_end:], closure=closure)


def freeze_pure_function(function: Any, attributes: frozenset[str]) -> Callable[..., Any] | None:
    """Returns a copy of `function` that is bound to the current values of its variables, or None if it may be impure.

    It is pure if it reads only its arguments, numbers, `abs`, `math` and `torch`, and of these only `attributes`.
    Calls that find the same values return the same copy.
    """
    if type(function) is not FunctionType or function.__kwdefaults__:
        return None
    global_names = _list_global_names(function.__code__, attributes)
    if global_names is None:
        return None
    namespace = function.__globals__
    values = [namespace.get(name, getattr(builtins, name, None)) for name in global_names]
    try:
        values += [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable is unbound
        return None
    values += function.__defaults__ or ()
    if not all(map(_is_immutable, values)):
        return None
    return _bind_values(function.__code__, global_names, *values)
