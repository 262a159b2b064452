"""The backends that supply the operations' primitives, and the choice between them."""

from .eligibility import resolve_backend
from .operation import Operation, describe_backend
from .registry import Backend, import_backend_module

__all__ = ["Backend", "Operation", "describe_backend", "import_backend_module", "resolve_backend"]
