"""Calls the C functions of csrc/ with tensors. Every kernel call goes through here, and every pointer is validated."""

import ctypes
import threading
from collections.abc import Callable, Generator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .build import load_entry_point

# The type codes of a signature; see `c_function`.
_SCALAR_TYPES: dict[str, Any] = {"i": ctypes.c_int64, "r": ctypes.c_double}
_STRIDED_CODE = "S"
_TENSOR_DTYPES = {
    "F": torch.float32,
    _STRIDED_CODE: torch.float32,
    "H": torch.bfloat16,
    "D": torch.float64,
    "I": torch.int32,
    "L": torch.int64,
    "B": torch.uint8,
}
_DEFAULT_DISPATCH = Tensor.__torch_dispatch__
_PollCallback = ctypes.CFUNCTYPE(ctypes.c_int)
_NULL_CALLBACK = _PollCallback()


class _SignalPoller:
    """A callback with which a kernel runs Python's signal handlers. It stores the exception that a handler raises."""

    def __init__(self) -> None:
        self.exception: BaseException | None = None
        # ctypes discards an exception that escapes a callback, and a handler may run before a function's first line.
        # A generator is inside its `try` block from the moment that it resumes.
        self.generator: Any = self._poll_signals()
        next(self.generator)
        self.callback = _PollCallback(self.generator.__next__)

    def _poll_signals(self) -> Generator[bool, None, None]:
        """Yields whether a handler has raised."""
        try:
            yield False
            while True:
                ctypes.pythonapi.PyErr_CheckSignals()
                yield False
        except GeneratorExit:
            raise
        except BaseException as error:
            self.exception = error
        while True:  # an entry point with several stages polls again
            yield True


_signal_poller = _SignalPoller()


def _get_data_pointer(tensor: Tensor, type_code: str) -> int:
    """Returns the address of `tensor`, or raises TypeError if its memory is not what `type_code` declares."""
    dtype = _TENSOR_DTYPES[type_code]
    is_plain = type(tensor).__torch_dispatch__ is _DEFAULT_DISPATCH and tensor.is_cpu and not tensor.is_neg()
    if is_plain and tensor.dtype is dtype and (type_code == _STRIDED_CODE or tensor.is_contiguous()):
        address = tensor.data_ptr()
        if address or tensor.numel() == 0:
            return address
    raise TypeError(
        f"a C++ kernel needs a plain {dtype} tensor in the CPU's memory, and was given a "
        f"{type(tensor).__name__} of {tensor.dtype} on {tensor.device} with strides {tensor.stride()}; "
        "backend='torch' accepts more kinds of tensor"
    )


def require_shape(operand: Tensor, shape: tuple[int, ...]) -> None:
    """Validates an operand that may be a user's parameter, whose `.data` can change between forward and backward."""
    if operand.shape != shape:
        raise ValueError(f"a C++ kernel needs an operand of shape {tuple(shape)}, not {tuple(operand.shape)}")


@cache
def c_function(library: str, name: str, signature: str) -> Callable[..., None]:
    """Binds `void name(TEAM_PARAMETERS, ...)`; see csrc/team.h. The kernel uses torch's thread count.

    Args:
        library: "euler", "mmd" or "image".
        name: the exported symbol.
        signature: a type code for each argument after TEAM_PARAMETERS. Spaces are ignored.
            i is int64_t, and r is double.
            F (float32), H (bfloat16), D (float64), I (int32), L (int64) and B (uint8) are contiguous tensors or None.
            S is a float32 tensor with any strides.
    """
    type_codes = signature.replace(" ", "")
    argument_types = [_SCALAR_TYPES.get(type_code, ctypes.c_void_p) for type_code in type_codes]
    tensor_slots = [(index, type_code) for index, type_code in enumerate(type_codes) if type_code in _TENSOR_DTYPES]
    function = load_entry_point(library, name)
    function.argtypes = [ctypes.c_int64, _PollCallback, *argument_types]
    function.restype = None

    def call_kernel(*arguments: Any) -> None:
        global _signal_poller
        c_arguments = list(arguments)
        for index, type_code in tensor_slots:
            tensor = arguments[index]
            if tensor is not None:
                c_arguments[index] = _get_data_pointer(tensor, type_code)

        # Only the main thread receives signals. If a handler calls a kernel, the generator must not be reentered.
        is_main_thread = threading.get_ident() == threading.main_thread().ident
        polls_signals = is_main_thread and not _signal_poller.generator.gi_running
        if polls_signals and _signal_poller.exception is not None:
            _signal_poller = _SignalPoller()
        poller = _signal_poller
        try:
            function(torch.get_num_threads(), poller.callback if polls_signals else _NULL_CALLBACK, *c_arguments)
        finally:
            if polls_signals and poller.exception is not None:
                exception = poller.exception
                # This marks the poller as exhausted until the next call, without keeping the traceback's frames alive.
                poller.exception = KeyboardInterrupt()
                raise exception

    return call_kernel
