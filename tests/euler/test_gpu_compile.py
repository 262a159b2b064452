"""The Euler scheme's Triton kernels compile for real GPUs, fit their shared memory and use their tensor cores."""

import pytest
import torch

from bsdegen_fast.interfaces.euler import Diagonals, Layer, StepOperands

pytest.importorskip("triton")

from bsdegen_fast.kernels import activation, head, layer, linear_step, step, x_path
from gpu_compiler import GPUS, compile_launches, uses_nvidia_tensor_cores

# The sizes of the `paper` preset.
BATCH = 512
STEP_COUNT = 200
WIDTH = 512
D_Y = 784
D_W = 32

ROW_COUNT = 1000
# One thread's part of an accumulator takes at least this much. Only a few temporaries may spill.
ACCUMULATOR_BYTES_PER_THREAD = 256


def allocate_meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_head_kernels():
    hidden = allocate_meta(BATCH, STEP_COUNT, WIDTH)
    row_weights = allocate_meta(BATCH, STEP_COUNT)
    weight = allocate_meta(D_Y, D_W, WIDTH)
    bias = allocate_meta(D_Y, D_W)
    for precision in head.native_formats(hidden.device):
        operands = (hidden, row_weights, weight, bias, precision)
        total, signs = head.forward(*operands, keep_signs=True)
        head.backward(*operands, signs, total, grad_hidden=hidden, grad_weight=weight, grad_bias=bias)
    head.forward(*operands, keep_signs=False)
    head.backward(*operands, signs, total, grad_hidden=hidden, grad_weight=None, grad_bias=None)


def launch_layer_kernels():
    seed = allocate_meta(2, dtype=torch.int32)
    preactivation = allocate_meta(ROW_COUNT, WIDTH)
    bias = allocate_meta(WIDTH)
    activation.activate(preactivation, bias, seed, 0.0, "relu")
    activation.activate(preactivation, bias, seed, 0.2, "silu", grad=preactivation)
    activation.activate(preactivation, bias, seed, 0.0, "tanh", grad=preactivation)
    for d_in, d_out, dropout, needs_x in [(33, 64, 0.0, False), (32, WIDTH, 0.2, True)]:
        x = allocate_meta(ROW_COUNT, d_in)
        hidden_layer = Layer(allocate_meta(d_out, d_in), allocate_meta(d_out), seed, dropout, "gelu")
        output = layer.forward(x, hidden_layer)
        layer.backward(x, hidden_layer, output, needs_x)


def launch_step_kernels():
    x = allocate_meta(BATCH, D_W)
    y = allocate_meta(BATCH, D_Y)
    z = allocate_meta(BATCH, D_Y, D_W)
    dw = allocate_meta(BATCH, D_W)
    x_path.forward(x, allocate_meta(BATCH, STEP_COUNT, D_W), allocate_meta(STEP_COUNT, D_W))

    noise, magnitude = step.forward(z, dw)
    step.backward(z, dw, noise, magnitude)

    h = 0.1
    diagonals = Diagonals(allocate_meta(D_W), allocate_meta(D_W), None, allocate_meta(D_Y), allocate_meta(D_Y))
    x_next, y_next = linear_step.forward(StepOperands(x, y, z, dw), diagonals, h)
    linear_step.backward(z, dw, diagonals, h, x_next, y_next, needs_dw=True)


def launch_all_kernels():
    launch_head_kernels()
    launch_layer_kernels()
    launch_step_kernels()


@pytest.mark.parametrize("gpu_name", sorted({*GPUS, "MI250"}))
def test_kernels_compile_without_inner_loop_spills(gpu_name):
    kernels = compile_launches(__file__, "launch_all_kernels", gpu_name)
    assert {kernel["name"] for kernel in kernels if kernel["has_matmul"]} == {
        "_head_forward_kernel",
        "_add_matmul_kernel",
        "_layer_forward_kernel",
        "_layer_backward_kernel",
    }
    if not uses_nvidia_tensor_cores(gpu_name):
        return
    for kernel in kernels:
        assert kernel["inner_loop_spill_fraction"] == 0, kernel
        assert kernel["spilled_bytes"] < ACCUMULATOR_BYTES_PER_THREAD, kernel
