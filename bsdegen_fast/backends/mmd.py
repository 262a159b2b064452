"""The operations of the MMD that backends implement."""

from functools import cache
from typing import TYPE_CHECKING

import torch

from ..interfaces.mmd import EstimatePrimitives, GramPrimitives, MMDPrimitives
from . import Operation

MMD = Operation[MMDPrimitives]("mmd")
MMD_ESTIMATE = Operation[EstimatePrimitives]("mmd")  # "cpp" only
MMD_GRAM = Operation[GramPrimitives]("mmd")  # "cpp" only


@cache
def list_entry_points(dtype: torch.dtype, *primitives: str) -> tuple[str, ...]:
    """Returns the C++ entry points that `resolve_backend` must build to run `primitives` in `dtype`."""
    suffix = "_float64" if dtype == torch.float64 else "_float32"
    stems = [primitive.removeprefix("compute_") for primitive in primitives]
    return tuple(f"mmd_{stem}{suffix}" for stem in ["workspace_bytes", *stems])


if TYPE_CHECKING:  # mypy checks each module against its protocol. At run time, only those in use are imported
    from ..kernels import mmd as triton_mmd
    from .cpp import mmd as cpp_mmd
    from .pytorch import mmd as torch_mmd

    _mmd: list[MMDPrimitives] = [torch_mmd, cpp_mmd, triton_mmd]
    _mmd_estimate: list[EstimatePrimitives] = [cpp_mmd]
    _mmd_gram: list[GramPrimitives] = [cpp_mmd]
