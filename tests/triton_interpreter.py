"""Removes repeated work from Triton's interpreter, which takes much of the tests' time. No result changes."""

from dataclasses import replace

from triton.language import core
from triton.runtime import interpreter


def _patch_language_once():
    """The interpreter patches the language again at each call of a device function."""
    patched_modules = set()

    def call_device_function(function, *args, **kwargs):
        if function.fn.__module__ not in patched_modules:
            patched_modules.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_device_function


def _skip_unused_overflow_conditions():
    """Each int32 operation is repeated in int64 for an assertion, which runs only with the option `debug`."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _cache_numpy_dtypes():
    get_numpy_dtype = interpreter._get_np_dtype
    numpy_dtypes = {}

    def get_cached_numpy_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = get_numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    interpreter._get_np_dtype = get_cached_numpy_dtype


def _cache_shapes():
    """Each operation builds and validates the shapes of several block types and tensors."""
    initialize_block_type = core.block_type.__init__
    initialize_tensor = core.tensor.__init__
    block_attributes = {}
    tensor_attributes = {}

    def initialize_cached_block_type(block_type, element_ty, shape):
        key = (element_ty.name, *map(core._unwrap_if_constexpr, shape))
        if key not in block_attributes:
            initialize_block_type(block_type, element_ty, shape)
            block_attributes[key] = vars(block_type).copy()
        vars(block_type).update(block_attributes[key], element_ty=element_ty)

    def initialize_cached_tensor(tensor, handle, dtype):
        if dtype.name not in tensor_attributes:
            initialize_tensor(tensor, handle, dtype)
            tensor_attributes[dtype.name] = vars(tensor) | {"handle": None}
        vars(tensor).update(tensor_attributes[dtype.name], handle=handle, type=dtype, dtype=dtype.scalar)

    core.block_type.__init__ = initialize_cached_block_type
    core.tensor.__init__ = initialize_cached_tensor


def speed_up_interpreter():
    _patch_language_once()
    _skip_unused_overflow_conditions()
    _cache_numpy_dtypes()
    _cache_shapes()
