"""A `pickle_module` for `torch.load` that builds only dicts of tensors. `weights_only` refuses torch's old format."""

import pickle
from typing import IO, Any

_ALLOWED_GLOBALS = (
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_tensor_v2"),
)


class Unpickler(pickle.Unpickler):
    """torch subclasses it, and resolves the storage types itself."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not part of a state dict")
        return super().find_class(module, name)


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
