"""The MMD's Triton kernels compile for real GPUs, fit their shared memory and use their tensor cores."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import pytest
import torch

from bsdegen_fast.interfaces.mmd import KERNELS, Pairs, RequiredGradients

pytest.importorskip("triton")

from bsdegen_fast.kernels import mmd
from gpu_compiler import GPUS, TEST_ALL_GPUS, compile_launches, uses_nvidia_tensor_cores

X_GRADIENT = RequiredGradients(x=True)
ALL_GRADIENTS = RequiredGradients(x=True, y=True, weights=True, bandwidths=True)
DISTANCE_LIMITS = (1e-9, 1e9)
TRITON_KERNEL_COUNT = 9
MAX_SPILL_FRACTION = 1 / 8  # of the instructions in a matmul loop


def build_pairs(kernel, d, is_weighted=False, n=150, m=70, batch=2):
    allocate = partial(torch.empty, device="meta")
    x_weights = allocate(batch, n) if is_weighted else None
    y_weights = allocate(batch, m) if is_weighted else None
    parameter_count = {"polynomial": d, "multiscale": 4}.get(kernel, 1)
    parameters = allocate(batch, parameter_count)
    return Pairs(allocate(batch, n, d), allocate(batch, m, d), x_weights, y_weights, parameters, kernel)


def launch_pair_sums(pairs, needs):
    if pairs.kernel in ("energy", "polynomial"):
        needs = needs._replace(bandwidths=False)
    factors = pairs.x.new_empty(1, 3, dtype=torch.float64)
    mmd.compute_pair_sums(pairs, factors, needs)


def launch_each_tile_shape():
    """Covers every Triton kernel and tile shape, with the MMD kernels and the optional outputs spread over them."""
    launch_pair_sums(build_pairs("imq", 1), X_GRADIENT)
    launch_pair_sums(build_pairs("laplace", 16, is_weighted=True), ALL_GRADIENTS)
    launch_pair_sums(build_pairs("rbf", 64), RequiredGradients(y=True))
    launch_pair_sums(build_pairs("energy", 128), X_GRADIENT)
    launch_pair_sums(build_pairs("multiscale", 784), X_GRADIENT)
    launch_pair_sums(build_pairs("polynomial", 32)._replace(precision="half"), X_GRADIENT)
    mmd.compute_kernel_matrix(build_pairs("rbf", 784))
    prefix = torch.empty(2, dtype=torch.int64, device="meta")
    mmd.compute_distance_histogram(build_pairs("energy", 16), prefix, shift=24, bits=8)
    mmd.compute_rms_bandwidths(build_pairs("rbf", 16), DISTANCE_LIMITS)
    mmd.compute_rms_bandwidths(build_pairs("rbf", 784, is_weighted=True), DISTANCE_LIMITS)


def launch_each_combination():
    launch_each_tile_shape()
    for kernel, d in product(KERNELS, (2, 16, 64, 784)):
        mmd.compute_kernel_matrix(build_pairs(kernel, d))
        for needs in (RequiredGradients(), X_GRADIENT, ALL_GRADIENTS):
            launch_pair_sums(build_pairs(kernel, d, is_weighted=needs.weights), needs)


def launch_several_sizes():
    for n, m, batch, wide_d in [(150, 70, 2, 160), (1, 16, 1, 784), (6400, 1, 16, 3072)]:
        launch_pair_sums(build_pairs("imq", 1, n=n, m=m, batch=batch), X_GRADIENT)
        launch_pair_sums(build_pairs("multiscale", wide_d, n=n, m=m, batch=batch), X_GRADIENT)


def test_kernels_compile_with_bounded_spills():
    function_name = "launch_each_combination" if TEST_ALL_GPUS else "launch_each_tile_shape"
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(partial(compile_launches, __file__, function_name), GPUS))
    for gpu_name, kernels in zip(GPUS, results, strict=True):
        assert len({kernel["name"] for kernel in kernels}) == TRITON_KERNEL_COUNT
        if not uses_nvidia_tensor_cores(gpu_name):
            continue
        for kernel in kernels:
            assert kernel["pipelined_loop_spill_fraction"] <= MAX_SPILL_FRACTION, kernel


def test_kernels_are_not_specialized_on_sizes():
    """The first-use probe checks one size, so every other size must run the same compiled kernels."""
    kernels = compile_launches(__file__, "launch_several_sizes", "H100")
    assert Counter(kernel["name"] for kernel in kernels) == {
        "_mmd_pool_kernel": 2,
        "mmd_stream_kernel": 1,
        "_mmd_slopes_kernel": 1,
        "_mmd_gradient_kernel": 1,
        "_mmd_reduce_kernel": 2,
    }
