"""The registry of the Euler scheme's operations."""

from typing import TYPE_CHECKING

from ..interfaces.euler import (
    ActivationPrimitives,
    DenseMLPPrimitives,
    HeadPrimitives,
    LayerPrimitives,
    LinearStepPrimitives,
    MatmulPrimitives,
    NarrowMLPPrimitives,
    StepInputPrimitives,
    StepPrimitives,
    XPathPrimitives,
)
from . import Operation

# In every backend.
ACTIVATION = Operation[ActivationPrimitives]("activation")
HEAD = Operation[HeadPrimitives]("head")
STEP = Operation[StepPrimitives]("step")
X_PATH = Operation[XPathPrimitives]("x_path")

# In Triton and PyTorch only: their purpose is to reduce the number of GPU kernel launches.
LAYER = Operation[LayerPrimitives]("layer")
LINEAR_STEP = Operation[LinearStepPrimitives]("linear_step")

# In C++ and PyTorch only: a GPU uses cuBLAS through PyTorch.
MATMUL = Operation[MatmulPrimitives]("matmul")

# In C++ only: the other backends run these layers one at a time.
DENSE_MLP = Operation[DenseMLPPrimitives]("dense_mlp")
NARROW_MLP = Operation[NarrowMLPPrimitives]("narrow_mlp")

# In C++ only: the other backends run X_PATH and then copy the path.
STEP_INPUTS = Operation[StepInputPrimitives]("step_inputs")

# The C++ entry points that `resolve_backend` must build. One name stands for its unit; see cpp/units.py.
DENSE_MLP_ENTRY_POINTS = ("dense_mlp_forward",)
DENSE_SCHEME_ENTRY_POINTS = ("dense_scheme_forward",)
NARROW_MLP_ENTRY_POINTS = ("narrow_mlp",)
STEP_ENTRY_POINTS = ("step_forward",)
STEP_INPUT_ENTRY_POINTS = ("step_inputs",)


def list_head_entry_points(precision: str) -> tuple[str, ...]:
    return (f"head_forward_{precision}",)


# mypy checks each module against its protocol here. At run time, a module is imported at its first use.
if TYPE_CHECKING:
    from ..kernels import activation as triton_activation
    from ..kernels import head as triton_head
    from ..kernels import layer as triton_layer
    from ..kernels import linear_step as triton_linear_step
    from ..kernels import step as triton_step
    from ..kernels import x_path as triton_x_path
    from .cpp import activation as cpp_activation
    from .cpp import dense_mlp as cpp_dense_mlp
    from .cpp import head as cpp_head
    from .cpp import matmul as cpp_matmul
    from .cpp import narrow_mlp as cpp_narrow_mlp
    from .cpp import step as cpp_step
    from .cpp import step_inputs as cpp_step_inputs
    from .cpp import x_path as cpp_x_path
    from .pytorch import activation, head, layer, linear_step, matmul, step, x_path

    _activation_modules: list[ActivationPrimitives] = [activation, cpp_activation, triton_activation]
    _head_modules: list[HeadPrimitives] = [head, cpp_head, triton_head]
    _step_modules: list[StepPrimitives] = [step, cpp_step, triton_step]
    _x_path_modules: list[XPathPrimitives] = [x_path, cpp_x_path, triton_x_path]
    _layer_modules: list[LayerPrimitives] = [layer, triton_layer]
    _linear_step_modules: list[LinearStepPrimitives] = [linear_step, triton_linear_step]
    _matmul_modules: list[MatmulPrimitives] = [matmul, cpp_matmul]
    _dense_mlp_modules: list[DenseMLPPrimitives] = [cpp_dense_mlp]
    _narrow_mlp_modules: list[NarrowMLPPrimitives] = [cpp_narrow_mlp]
    _step_input_modules: list[StepInputPrimitives] = [cpp_step_inputs]
