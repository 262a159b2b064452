"""The backends' primitives, called directly."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from probing import assert_agrees

from bsdegen_fast.backends.cpp import matmul as cpp_matmul
from bsdegen_fast.backends.euler import HEAD
from bsdegen_fast.backends.first_use import compute_relative_error, draw_seeded_normal
from bsdegen_fast.backends.pytorch import head as pytorch_head
from bsdegen_fast.euler.activation import ActivationProbe
from bsdegen_fast.euler.head import HeadProbe
from bsdegen_fast.euler.layer import LayerProbe
from bsdegen_fast.euler.linear_step import LinearStepProbe
from bsdegen_fast.euler.step import StepProbe
from bsdegen_fast.euler.x_path import XPathProbe
from bsdegen_fast.testing.bounds import EULER_BOUNDS, HEAD_TOLERANCES

CPU = torch.device("cpu")
FLOAT32_ROUNDOFF = 2**-24

cpp_and_triton = pytest.mark.parametrize("target", ["cpp", "triton"], indirect=True)
triton_only = pytest.mark.parametrize("target", ["triton"], indirect=True)


@cpp_and_triton
@pytest.mark.parametrize(
    ("operation", "probe"),
    [
        ("x_path", XPathProbe(33)),
        ("step", StepProbe(50, 7)),
        ("activation", ActivationProbe(150, "gelu", 0.3)),
        ("activation", ActivationProbe(150, "relu", 0.3)),
        ("activation", ActivationProbe(150, "silu", 0.3)),
        ("activation", ActivationProbe(150, "tanh", 0.3)),
    ],
    ids=str,
)
def test_primitive_matches_pytorch(operation, probe, target):
    assert_agrees(operation, probe, *target)


@triton_only
@pytest.mark.parametrize(
    ("operation", "probe"),
    [
        ("layer", LayerProbe(33, 70, "gelu", 0.3, rows=600)),
        ("layer", LayerProbe(1, 1, "relu", 0.0, rows=1)),
        ("linear_step", LinearStepProbe(3, 70, 130, has_a=False, batch=2)),
        ("linear_step", LinearStepProbe(9, 9, 2, has_a=True, batch=35)),
    ],
    ids=str,
)
def test_triton_only_primitive_matches_pytorch(operation, probe, target):
    assert_agrees(operation, probe, *target)


@cpp_and_triton
@pytest.mark.parametrize(
    ("d_y", "d_w", "width", "batch", "steps"),
    [(1, 1, 1, 1, 1), (13, 11, 37, 131, 3), (3, 33, 130, 2, 9), (70, 8, 8, 29, 4)],
)
def test_head_matches_pytorch_at_every_native_precision(d_y, d_w, width, batch, steps, target):
    for precision in HEAD.get_module(target.backend).native_formats(torch.device(target.device)):
        assert_agrees("head", HeadProbe(d_y, d_w, width, precision, batch, steps), *target)


@triton_only
@pytest.mark.parametrize(("gpu_name", "precision"), [("T4", "full"), ("A100", "int8"), ("RTX 4090", "half")])
def test_head_matches_pytorch_with_other_gpu_tiles_and_several_chunks(gpu_name, precision, target, monkeypatch):
    from bsdegen_fast.kernels import head, launch

    if target.device == "cuda":
        pytest.skip("another GPU's tiles may not fit this GPU")
    gpu = launch.KNOWN_GPUS[gpu_name]._replace(processors=1)
    monkeypatch.setattr(launch, "_describe", lambda device: gpu)
    monkeypatch.setattr(head, "SCRATCH_BYTES", 1)
    assert_agrees("head", HeadProbe(20, 9, 20, precision, batch=50), *target)


def run_head(backend, precision, hidden, weight, bias, grad):
    """Returns the total, and the gradients of `hidden`, `weight` and `bias`."""
    kernels = HEAD.get_module(backend)
    row_weights = hidden.new_ones(hidden.shape[:2])
    arguments = (hidden, row_weights, weight, bias, precision)
    total, signs = kernels.forward(*arguments, True)
    gradients = [torch.zeros_like(tensor) for tensor in (hidden, weight, bias)]
    kernels.backward(*arguments, signs, grad, *gradients)
    return total, *gradients


@cpp_and_triton
def test_int8_head_is_accurate_for_log_normal_sample_gradients(target):
    device = torch.device(target.device)
    if "int8" not in HEAD.get_module(target.backend).native_formats(device):
        pytest.skip("this hardware has no int8 instructions")
    tensors = draw_seeded_normal(CPU, (48, 32, 16), (4, 8), (48, 4), (48, 1))
    hidden, bias, grad, log_scales = (tensor.to(device) for tensor in tensors)
    weight = hidden.new_zeros(4, 8, 16)  # Z equals the bias, so rounding cannot flip a sign
    grad = grad * (1.5 * log_scales).exp()
    _, _, actual, _ = run_head(target.backend, "int8", hidden, weight, bias, grad)
    _, _, expected, _ = run_head("torch", "full", hidden, weight, bias, grad)
    _, gradient_bound = EULER_BOUNDS["int8"]
    assert compute_relative_error(actual, expected) < gradient_bound


@pytest.mark.parametrize(("hidden_scale", "weight_scale", "grad_scale"), [(1, 1, 1), (1e-9, 1e9, 1e-12), (1e6, 1, 1e9)])
def test_pytorch_float16_head_is_accurate_at_any_scale(hidden_scale, weight_scale, grad_scale, monkeypatch):
    """A GPU without Triton runs this code. Its arithmetic is the same on a CPU."""
    monkeypatch.setattr(pytorch_head, "native_formats", lambda device: {"full": torch.float32, "half": torch.float16})
    monkeypatch.setattr(pytorch_head, "_TILE_ELEMENTS", 4000)
    hidden, weight, bias, grad = draw_seeded_normal(CPU, (9, 7, 37), (13, 11, 37), (13, 11), (9, 13))
    hidden = hidden_scale * hidden.round()
    weight = weight_scale * weight.round()
    bias = hidden_scale * weight_scale * (bias.round() + 0.5)
    grad = grad_scale * grad
    actual = run_head("torch", "half", hidden, weight, bias, grad)
    expected = run_head("torch", "full", hidden, weight, bias, grad)
    errors = list(map(compute_relative_error, actual, expected))
    assert all(1e-6 < error < HEAD_TOLERANCES["torch.float16"] for error in errors), errors


@triton_only
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy warns about the NaN in the interpreter
def test_int8_head_propagates_nan(target):
    hidden, weight, bias, grad = draw_seeded_normal(torch.device(target.device), (2, 3, 4), (2, 8, 4), (2, 8), (2, 2))
    hidden[0, 1, 2] = torch.nan
    grad[1, 0] = torch.nan
    total, grad_hidden, grad_weight, grad_bias = run_head("triton", "int8", hidden, weight, bias, grad)
    assert total.isnan().tolist() == [[True, True], [False, False]]
    assert grad_hidden[1].isnan().all()
    assert grad_weight[0].isnan().all()
    assert grad_bias[0].isnan().all()


def test_triton_matmul_splits_small_output_across_all_processors(monkeypatch):
    pytest.importorskip("triton")
    from bsdegen_fast.kernels import launch, matmul

    grids = []
    monkeypatch.setattr(matmul, "launch", lambda kernel, grid, *_, **__: grids.append(grid))
    output = torch.empty(160, 32, device="meta")
    scales = torch.empty(160, device="meta")
    a = torch.empty(256, 1, 2**15, dtype=torch.float16, device="meta")
    b = torch.empty(32, 1, 2**15, dtype=torch.float16, device="meta")
    matmul.add_matmul(output, a, scales, b, scales)
    ((tile_count, split_count),) = grids
    occupancy = tile_count * split_count / launch.get_gpu(output).processors
    assert 0.9 < occupancy <= 1


def assert_cpp_matmul_is_accurate(a, b):
    depth = a.shape[-1]
    error_bound = depth * FLOAT32_ROUNDOFF * (a.abs() @ b.abs())
    errors = (cpp_matmul.matmul(a, b) - a.double() @ b.double()).abs()
    assert (errors <= 1.01 * error_bound).all()


MATMUL_SIZES = st.sampled_from([1, 5, 16, 33, 49, 300, 600])


@given(
    batch=st.integers(1, 3),
    row_count=MATMUL_SIZES,
    depth=MATMUL_SIZES,
    column_count=MATMUL_SIZES,
    transposes_a=st.booleans(),
    transposes_b=st.booleans(),
)
def test_cpp_matmul_is_accurate_for_any_strides(batch, row_count, depth, column_count, transposes_a, transposes_b):
    if transposes_a:  # noqa: SIM108
        a = torch.randn(batch, depth, row_count).mT
    else:
        a = torch.randn(batch, row_count, 2 * depth)[:, :, ::2]
    if transposes_b:
        b = torch.randn(batch, column_count, depth).mT
    else:
        b = torch.randn(1, depth, column_count).expand(batch, -1, -1)
    assert_cpp_matmul_is_accurate(a, b)
    assert_cpp_matmul_is_accurate(a[0].contiguous(), b[0])


INSTRUCTION_SET_PROGRAM = """
import sys

from bsdegen_fast import LinearGenerator
from bsdegen_fast.euler import fastest_precision
from bsdegen_fast.testing.euler import Problem, compute_euler_errors

assert fastest_precision("cpu", "cpp") == sys.argv[1]
for problem in (Problem(70, 35, 70, 33, 67), Problem(3, 2, 5, 1, 8)):
    for generator in (None, LinearGenerator(b=[0.5] * problem.d_y)):
        value_error, gradient_error = compute_euler_errors(problem, "cpp", "cpu", "int8", generator=generator)
        assert value_error < 1e-5
        assert gradient_error < 1e-3
"""


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests cover this build")
@pytest.mark.parametrize(("capability", "expected_precision"), [("avx2", "int8"), ("default", "full")])
def test_cpp_matches_reference_without_avx512(capability, expected_precision):
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability, "OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", INSTRUCTION_SET_PROGRAM, expected_precision], env=environment, check=True)
