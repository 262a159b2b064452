"""The names of the backends, and the packages that implement them."""

import importlib
from functools import cache
from typing import Any, Literal

Backend = Literal["auto", "triton", "cpp", "torch"]

_PACKAGES = {
    "triton": "bsdegen_fast.kernels",
    "cpp": "bsdegen_fast.backends.cpp",
    "torch": "bsdegen_fast.backends.pytorch",
}


@cache
def import_backend_module(backend: str, operation: str) -> Any:
    """Imports the module that implements `operation`. It has the same name in every backend."""
    return importlib.import_module(f"{_PACKAGES[backend]}.{operation}")
