"""Divides the entry points of csrc/ into units, each of which is compiled to one shared object at its first use."""

from typing import NamedTuple

FLOAT64_SUFFIX = "_float64"
_FLOAT32_SUFFIX = "_float32"

# Parsing a library takes as long as compiling a small kernel. So entry points that are used together, or that share
# most of their code, form one unit. One that is not listed is a unit of its own. The MMD's lack their dtype's suffix.
ENTRY_POINT_GROUPS = (
    ("x_path", "matmul", "activate_gelu", "activate_relu", "activate_silu", "activate_tanh"),
    ("head_forward_full", "head_backward_full"),
    ("head_forward_half", "head_backward_half"),
    ("head_forward_int8", "head_backward_int8"),
    ("step_forward", "step_backward", "step_inputs"),
    ("dense_mlp_forward", "dense_mlp_backward"),
    ("dense_scheme_forward", "dense_scheme_backward"),
    ("mmd_workspace_bytes", "mmd_rms_bandwidths", "mmd_signed_weights"),
    ("mmd_pair_sums", "mmd_estimate"),
    ("mmd_kernel_matrix", "mmd_gram", "mmd_quadratic_forms", "mmd_bin_sums", "mmd_distance_histogram"),
    ("mmd_gram_backward", "mmd_quadratic_forms_backward"),
    ("mmd_median_distance", "mmd_median_estimate"),
    ("texture_forward", "texture_backward"),
    ("residual", "residual_weight_gradient"),
    ("frozen_winograd", "frozen_direct", "stem_forward", "stem_backward"),
)
# For each library, an entry point that is quick to compile and that most callers need.
_BASE_ENTRY_POINTS = {"euler": "x_path", "mmd": "mmd_workspace_bytes_float32", "image": "texture_forward"}


class Unit(NamedTuple):
    """The compiler parses all of `library`, and generates code only for `entry_points`."""

    library: str
    entry_points: tuple[str, ...]


def find_unit(library: str, entry_point: str) -> Unit:
    stem = entry_point.removesuffix(_FLOAT32_SUFFIX).removesuffix(FLOAT64_SUFFIX)
    suffix = entry_point.removeprefix(stem)
    for group in ENTRY_POINT_GROUPS:
        if stem in group:
            return Unit(library, tuple(name + suffix for name in group))
    return Unit(library, (entry_point,))


def find_base_unit(library: str) -> Unit:
    """Returns the unit that is built first. It shows that the compiler accepts every source file of `library`."""
    return find_unit(library, _BASE_ENTRY_POINTS[library])
