"""The guarantees of `fused_euler` besides accuracy: memory use, determinism, and support for torch's modes."""

import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from bsdegen_fast import LinearGenerator, LinearProcess, Process, fused_euler, fused_euler_step
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.backends.pytorch import head as pytorch_head
from bsdegen_fast.euler import step
from bsdegen_fast.reference.euler import reference_euler
from bsdegen_fast.testing.bounds import EULER_BOUNDS
from bsdegen_fast.testing.euler import Problem, compute_euler_errors, solve_without_measuring

pytestmark = pytest.mark.usefixtures("kernels_at_any_size", "lower_precision_at_any_size")
TOLERANCE = 1e-5
SMALL_PROBLEM = Problem(batch=4, steps=33, d_y=5, d_w=3, width=8)
LOW_PRECISION_PROBLEM = Problem(batch=3, steps=65, d_y=9, d_w=8, width=32)  # with enough steps for "half" and "int8"


def build_arguments(problem=SMALL_PROBLEM, device="cpu"):
    x0, y0, dw = (tensor.to(device) for tensor in problem.draw_inputs())
    z_net = problem.build_network().to(device).eval()
    return {"x0": x0, "y0": y0, "z_net": z_net, "dw": dw}


def compute_parameter_gradients(loss, net):
    return torch.autograd.grad(loss, list(net.parameters()))


@pytest.mark.parametrize("precision", EULER_BOUNDS)
@torch.no_grad()
def test_nan_affects_only_its_sample(precision, target):
    arguments = build_arguments(LOW_PRECISION_PROBLEM, target.device)
    arguments["x0"][1, 0] = math.nan
    _, y = solve_without_measuring(*arguments.values(), precision=precision, backend=target.backend)
    assert y.isnan().all(1).tolist() == [False, True, False]
    assert y.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("precision", EULER_BOUNDS)
def test_zero_head_is_accurate_at_any_precision(precision, target):
    net = LOW_PRECISION_PROBLEM.build_network()
    for parameter in net[-1].parameters():
        nn.init.zeros_(parameter)
    errors = compute_euler_errors(LOW_PRECISION_PROBLEM, *target, precision, net, solver=solve_without_measuring)
    assert max(errors) < TOLERANCE


@pytest.mark.parametrize("precision", EULER_BOUNDS)
def test_results_are_bitwise_reproducible(precision):
    arguments = build_arguments(Problem(batch=70, steps=70, d_y=150, d_w=32, width=64))
    net = arguments["z_net"].train()

    def compute_results():
        torch.manual_seed(5)
        _, y = fused_euler(**arguments, precision=precision)
        return [y, *compute_parameter_gradients(y.square().sum(), net)]

    assert all(map(torch.equal, compute_results(), compute_results()))


class AllocationTracker(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storage_bytes = {}

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            storage = result.untyped_storage()
            self.storage_bytes[StorageWeakRef(storage)] = storage.nbytes()
        return result


def measure_retained_bytes(arguments):
    """Returns the memory that `fused_euler` allocates and that its result keeps alive."""
    with AllocationTracker() as tracker:
        _, y = fused_euler(**arguments)
    assert y.requires_grad
    return sum(size for storage, size in tracker.storage_bytes.items() if not storage.expired())


@pytest.fixture
def large_z_problem(monkeypatch):
    """Returns the arguments and the size of Z in bytes. Each step is one chunk."""
    monkeypatch.setattr(step, "CHUNK_ELEMENTS", 1)
    problem = Problem(batch=8, steps=50, d_y=200, d_w=32, width=16)
    z_bytes = torch.float32.itemsize * problem.batch * problem.steps * problem.d_y * problem.d_w
    return build_arguments(problem), z_bytes


@pytest.mark.parametrize("generator", [None, LinearGenerator(b=torch.ones(200)), lambda t, x, y, z: z.square().sum(2)])
def test_z_is_not_retained_with_linear_head(generator, large_z_problem):
    arguments, z_bytes = large_z_problem
    assert measure_retained_bytes(arguments | {"generator": generator}) < z_bytes / 4


def test_z_is_not_retained_with_rowwise_network(large_z_problem):
    arguments, z_bytes = large_z_problem
    arguments["generator"] = LinearGenerator(b=torch.ones(200))
    net = nn.Sequential(arguments["z_net"], nn.Tanh())
    assert measure_retained_bytes(arguments | {"z_net": net}) < z_bytes / 4
    assert measure_retained_bytes(arguments | {"z_net": lambda rows: net(rows)}) > z_bytes


@pytest.fixture
def head_forward(monkeypatch):
    """Records the calls of the PyTorch head's `forward`."""
    spy = Mock(wraps=pytorch_head.forward)
    monkeypatch.setattr(pytorch_head, "forward", spy)
    return spy


def test_zero_kappa_skips_head_kernel(head_forward):
    fused_euler(**build_arguments(), generator=LinearGenerator(kappa=0), backend="torch")
    head_forward.assert_not_called()
    fused_euler(**build_arguments(), backend="torch")
    head_forward.assert_called_once()


def test_head_keeps_signs_only_with_grad_enabled(head_forward):
    for grad_mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with grad_mode():
            _, y = fused_euler(**build_arguments(), horizon=0.77, backend="torch")
    y.sum().backward()  # uses the constants that were cached in inference mode
    keep_signs = [call.args[-1] for call in head_forward.call_args_list]
    assert keep_signs == [False, False, True]


@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_autocast_does_not_change_results(backend):
    arguments = build_arguments()

    def compute_results(autocast):
        with torch.autocast("cpu", enabled=autocast):
            _, y = fused_euler(**arguments, backend=backend)
            return [y, *compute_parameter_gradients(y.sum(), arguments["z_net"])]

    assert all(map(torch.equal, compute_results(autocast=False), compute_results(autocast=True)))


def compute_loss_with_zero_tensor_gradient(y):
    return y.sgn().sum()


def compute_loss_with_negative_view_gradient(y):
    conjugate = torch.complex(0 * y.detach(), y).conj()
    return (conjugate * (1 + 2j)).real.sum()


@pytest.mark.parametrize("generator", [None, LinearGenerator(b=[1] * 5)])
@pytest.mark.parametrize(
    "compute_loss", [compute_loss_with_zero_tensor_gradient, compute_loss_with_negative_view_gradient]
)
def test_backward_accepts_unmaterialized_gradients(compute_loss, generator):
    arguments = build_arguments()
    x0 = arguments["x0"]
    arguments["x0"] = torch.complex(x0, x0).conj().imag  # a view with the negative bit set

    def compute_gradients(backend):
        _, y = fused_euler(**arguments, generator=generator, backend=backend)
        return compute_parameter_gradients(compute_loss(y), arguments["z_net"])

    assert max(map(compute_relative_error, compute_gradients("auto"), compute_gradients("torch"))) < TOLERANCE


def test_global_forward_hook_is_called():
    def double_linear_output(module, inputs, output):
        return 2 * output if type(module) is nn.Linear else None

    arguments = build_arguments()
    unfused_arguments = arguments | {"z_net": arguments["z_net"][:]}
    with nn.modules.module.register_module_forward_hook(double_linear_output):
        _, actual = fused_euler(**arguments)
        _, expected = reference_euler(**unfused_arguments)
    assert compute_relative_error(actual, expected) < TOLERANCE


@pytest.mark.parametrize("operation", ["fused_euler", "return_paths", "fused_euler_step", "MLP"])
def test_compiled_operation_accepts_any_batch_without_recompiling(operation):
    net = SMALL_PROBLEM.build_network().eval()
    process = Process(lambda t, x: -x.sin(), lambda t, x: x.cos())
    functions = {
        "fused_euler": lambda x, y, dw: 2 * fused_euler(2 * x, y, net, dw)[1],
        "return_paths": lambda x, y, dw: 2 * fused_euler(2 * x, y, net, dw, process=process, return_paths=True).y,
        "fused_euler_step": lambda x, y, dw: 2 * fused_euler_step(x, y, y[:, :, None] * x[:, None], dw[:, 0], 0.1)[1],
        "MLP": lambda x, y, dw: net(y[:, :4]),
    }
    function = functions[operation]
    torch.compiler.reset()
    compiled = torch.compile(function, backend="eager", dynamic=True)
    for stance, batch in (("default", 7), ("fail_on_recompile", 3), ("fail_on_recompile", 40)):
        inputs = replace(SMALL_PROBLEM, batch=batch).draw_inputs()
        with torch.compiler.set_stance(stance):
            actual = compiled(*inputs)
        torch.testing.assert_close(actual, function(*inputs))


def expand_to_matrix(coefficient):
    tensor = torch.tensor(coefficient, dtype=torch.float32)
    return tensor if tensor.ndim == 2 else tensor * torch.eye(2)


@pytest.mark.parametrize(
    ("reversion", "volatility"),
    [(2.0, 3.0), ([1, 4], [2, 1]), ([[1, 5], [0, 1]], 1.0), ([[0.1, -3], [3, 0.1]], [[1, 2, 0], [0, 1, 1]])],
)
def test_start_has_stationary_covariance(reversion, volatility):
    root = LinearProcess(reversion, volatility).start(torch.eye(2))
    covariance = root.T @ root
    reversion = expand_to_matrix(reversion)
    volatility = expand_to_matrix(volatility)
    lyapunov_sum = reversion @ covariance + covariance @ reversion.T
    assert compute_relative_error(lyapunov_sum, volatility @ volatility.T) < TOLERANCE


@pytest.mark.parametrize("process", [LinearProcess(), LinearProcess(0, 1), LinearProcess([[1, 1], [1, 1]], 3)])
def test_start_returns_noise_for_default_and_nonstationary_processes(process):
    noise = torch.randn(5, 2)
    assert torch.equal(process.start(noise), noise)


@pytest.mark.parametrize("number", [0.0, 2, torch.tensor(-1.5)])
def test_generator_may_return_number(number):
    arguments = build_arguments()
    _, y_without_generator = fused_euler(**arguments, generator=LinearGenerator(b=0, kappa=0))
    _, actual = fused_euler(**arguments, generator=lambda t, x, y, z: number)
    assert compute_relative_error(actual, y_without_generator - number) < TOLERANCE
