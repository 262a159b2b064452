"""Selects the fastest algorithm that is valid for a problem. Selection calls no layer and launches no kernel."""

from enum import StrEnum

from .dense_scheme import fits_dense_scheme
from .equations import Generator, LinearProcess, Process, has_closed_form
from .network import Layer, Network
from .problem import EulerProblem

_MAX_STORED_D_Y = 2  # up to this d_Y, Z is at most twice the size of ΔW, so the fused head saves little memory


class Route(StrEnum):
    """An algorithm for the Euler scheme. Each has one solver in solvers.py."""

    # X and Y advance together, and `z_net` is called once per step.
    LITERAL = "literal"
    # `z_net` runs once on all steps, and every X, Y and Z is returned.
    STORED_PATHS = "stored_paths"
    # Y_N is a weighted sum over the steps. The head is fused into that sum, and Z is never stored.
    CLOSED_FORM_FUSED_HEAD = "closed_form_fused_head"
    # Y_N is the same sum, computed from a stored Z.
    CLOSED_FORM_STORED_Z = "closed_form_stored_z"
    # Y_N is the same sum. One C++ kernel for each pass computes X, every layer of a small network, and the sum.
    CLOSED_FORM_ONE_KERNEL = "closed_form_one_kernel"
    # Y advances step by step. The head runs on chunks of steps, separately from the trunk.
    STEPWISE_HEAD = "stepwise_head"
    # Y advances step by step. All layers run on chunks of steps, or on single steps if they are not rowwise.
    STEPWISE_NETWORK = "stepwise_network"
    # Y advances step by step. `z_net` is one opaque callable, which is called once per step.
    STEPWISE_CALLABLE = "stepwise_callable"


def _may_share_state(network: Network, process: LinearProcess | Process) -> bool:
    """Whether both run user code. They may then share state or random numbers, so X cannot be computed first."""
    return type(process) is not LinearProcess and not network.is_rowwise


def _select_closed_form_route(problem: EulerProblem) -> Route:
    d_y = problem.y0.shape[1]
    # Only the fused head implements drift sampling and the lower precisions.
    if d_y > _MAX_STORED_D_Y or problem.drift_samples is not None or problem.candidate_precisions:
        return Route.CLOSED_FORM_FUSED_HEAD
    return Route.CLOSED_FORM_ONE_KERNEL if fits_dense_scheme(problem) else Route.CLOSED_FORM_STORED_Z


def _select_stepwise_route(problem: EulerProblem) -> Route:
    network = problem.network
    if network.head is None:
        is_opaque = len(network.layers) == 1 and not network.is_rowwise
        return Route.STEPWISE_CALLABLE if is_opaque else Route.STEPWISE_NETWORK
    if network.is_rowwise and problem.fits_one_chunk:
        return Route.STEPWISE_NETWORK  # Z is stored anyway, so a separate head would save no memory
    return Route.STEPWISE_HEAD


def select_route(problem: EulerProblem) -> Route:
    """Returns the fastest route that gives the values, gradients and side effects of the literal loop."""
    if not problem.can_use_kernels:
        return Route.LITERAL
    network = problem.network
    if problem.return_paths:
        return Route.STORED_PATHS if network.is_rowwise else Route.LITERAL
    if _may_share_state(network, problem.process):
        return Route.LITERAL
    if network.head is not None and has_closed_form(problem.generator):
        return _select_closed_form_route(problem)
    return _select_stepwise_route(problem)


def is_stepwise(z_net: Layer, z_size: int, process: LinearProcess | Process, generator: Generator) -> bool:
    """Whether these components rule out the closed-form routes for every input. `z_size` is d_Y · d_W."""
    network = Network(z_net, z_size)
    return network.head is None or not has_closed_form(generator) or _may_share_state(network, process)
