"""The values of the C++ kernels when built by clang without OpenMP, for AVX-VNNI, and for ARM under qemu.

The clang build also emulates the bfloat16 dot product, to check the MMD's half precision.
"""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import psutil
import pytest
import torch
from mmd.test_mmd_half import HALF_PRECISION_CHECKS

from bsdegen_fast import MLP
from bsdegen_fast.backends import import_backend_module, resolve_backend
from bsdegen_fast.backends.cpp import binding, build, units
from bsdegen_fast.backends.cpp import head as cpp_head
from bsdegen_fast.backends.cpp import mmd as cpp_mmd
from bsdegen_fast.backends.cpp import step as cpp_step
from bsdegen_fast.backends.cpp.matmul import matmul
from bsdegen_fast.backends.cpp.toolchain import COMMON_FLAGS, detect_toolchain, query_toolchain
from bsdegen_fast.backends.first_use import compute_relative_error, find_fault
from bsdegen_fast.euler.activation import ActivationProbe
from bsdegen_fast.euler.head import HeadProbe
from bsdegen_fast.euler.step import StepProbe
from bsdegen_fast.euler.x_path import XPathProbe
from bsdegen_fast.image.texture import compute_pooled_features
from bsdegen_fast.interfaces.mmd import KERNELS, RequiredGradients
from bsdegen_fast.mmd.probe import MMDProbe

ARM_COMPILER = "aarch64-linux-gnu-g++"
ARM_EMULATOR = "qemu-aarch64"
ARM_SYSROOT = "/usr/aarch64-linux-gnu"
BUFFER_ALIGNMENT = 64
CPU = torch.device("cpu")
TOLERANCE = 1e-5
# Few units, with only the entry points that these checks call, compile faster than the package's own.
MERGED_GROUPS = (
    (
        *("x_path", "matmul", "activate_gelu", "activate_relu", "activate_silu", "activate_tanh", "narrow_mlp"),
        *("head_forward_full", "head_backward_full", "head_forward_int8", "head_backward_int8"),
    ),
    (
        *("mmd_workspace_bytes", "mmd_rms_bandwidths", "mmd_pair_sums", "mmd_estimate"),
        *("mmd_kernel_matrix", "mmd_distance_histogram"),
    ),
)


def merge_units(monkeypatch):
    monkeypatch.setattr(units, "ENTRY_POINT_GROUPS", MERGED_GROUPS + units.ENTRY_POINT_GROUPS)


def check_probe(operation, probe):
    candidate = import_backend_module("cpp", operation)
    reference = import_backend_module("torch", operation)
    assert find_fault.__wrapped__(probe, candidate, reference, CPU) is None


def check_euler_kernels():
    check_probe("x_path", XPathProbe(33))
    check_probe("step", StepProbe(50, 7))
    for activation in ("gelu", "relu", "silu", "tanh"):
        check_probe("activation", ActivationProbe(50, activation, 0.3))
    check_probe("head", HeadProbe(13, 11, 37, "full", 31, 9))


def check_mmd_kernels():
    for kernel in KERNELS:
        for feature_count in (3, 21):
            check_probe(
                "mmd", MMDProbe("compute_pair_sums", kernel, feature_count, True, RequiredGradients(True, True, True))
            )
    check_probe("mmd", MMDProbe("compute_pair_sums", "imq", 21, False, RequiredGradients(bandwidths=True)))
    check_probe("mmd", MMDProbe("compute_kernel_matrix", "rbf", 21, False, RequiredGradients()))
    check_probe("mmd", MMDProbe("compute_distance_histogram", "energy", 2, False, RequiredGradients()))


def check_matmul():
    a = torch.randn(70, 300)
    b = torch.randn(90, 300).T
    assert compute_relative_error(matmul(a, b), a.double() @ b.double()) < TOLERANCE


def check_texture_features():
    images = torch.randn(3, 3, 7, 9, requires_grad=True)
    filters = torch.randn(16, 3, 3, 3)
    bias = torch.randn(16)
    actual = compute_pooled_features(images, filters, bias, "cpp").local
    expected = compute_pooled_features(images, filters, bias, "torch").local
    assert compute_relative_error(actual, expected) < TOLERANCE

    (actual_grad,) = torch.autograd.grad(actual.sum(), images)
    (expected_grad,) = torch.autograd.grad(expected.sum(), images)
    assert compute_relative_error(actual_grad, expected_grad) < TOLERANCE


def check_narrow_mlp():
    mlp = MLP([3, 11, 32, 2], dropout=0, backend="cpp")
    x = torch.randn(99, 3, requires_grad=True)
    actual = mlp(x)
    expected = torch.nn.Sequential(*mlp)(x)
    assert compute_relative_error(actual, expected) < TOLERANCE

    inputs = [x, *mlp.parameters()]
    actual_grads = torch.autograd.grad(actual.square().sum(), inputs)
    expected_grads = torch.autograd.grad(expected.square().sum(), inputs)
    for actual_grad, expected_grad in zip(actual_grads, expected_grads, strict=True):
        assert compute_relative_error(actual_grad, expected_grad) < TOLERANCE


def check_portable_kernels():
    check_euler_kernels()
    check_mmd_kernels()
    check_matmul()
    check_texture_features()
    check_narrow_mlp()


def run_in_subprocess(check, **variables):
    """Runs the function `check` of this file in a new process, with extra environment variables."""
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, __file__, check.__name__], env=environment)
    assert result.returncode == 0


def check_clang_build():
    merge_units(pytest.MonkeyPatch())
    assert "_OPENMP" not in detect_toolchain().macros
    torch.set_num_threads(3)
    ones = torch.ones(300, 300)
    initial_thread_count = psutil.Process().num_threads()
    matmul(ones, ones)
    assert psutil.Process().num_threads() == initial_thread_count + 2
    cpp_step.forward(torch.ones(300, 300, 2), torch.ones(300, 2))  # another shared object uses the same pool
    assert psutil.Process().num_threads() == initial_thread_count + 2

    check_portable_kernels()
    if "int8" in cpp_head.native_formats(CPU):
        check_probe("head", HeadProbe(30, 8, 70, "int8", 29, 9))

    for check in HALF_PRECISION_CHECKS:
        check()

    with ThreadPoolExecutor(4) as executor:  # concurrent callers find the kernels' thread pool in use
        assert all(executor.map(lambda _: (matmul(ones, ones) == 300).all(), range(200)))


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
def test_clang_build_without_openmp_matches_pytorch():
    run_in_subprocess(check_clang_build, CXX="clang++ -DEMULATE_BFLOAT16")


def check_avx_vnni_build():
    assert "__AVXVNNI__" not in detect_toolchain.__wrapped__().macros  # ATEN_CPU_CAPABILITY restricts it to AVX2
    del os.environ["ATEN_CPU_CAPABILITY"]  # torch has already read it, so this simulates a processor without AVX-512
    assert "__AVXVNNI__" in detect_toolchain().macros
    assert "__AVX512F__" not in detect_toolchain().macros
    assert cpp_head.native_formats(CPU)["int8"] == torch.int8
    check_probe("head", HeadProbe(30, 8, 70, "int8", 29, 9))
    check_probe("head", HeadProbe(13, 11, 37, "int8", 31, 9))


@pytest.mark.skipif("__AVXVNNI__" not in query_toolchain("-march=native").macros, reason="needs AVX-VNNI")
def test_avx_vnni_build_matches_pytorch():
    run_in_subprocess(check_avx_vnni_build, ATEN_CPU_CAPABILITY="avx2")


@cache
def compile_for_arm(directory, unit):
    unit_directory = directory / unit.entry_points[0]
    unit_directory.mkdir()
    return build.compile_unit(unit, [ARM_COMPILER, *COMMON_FLAGS, "-pthread"], unit_directory)


class EmulatedFunction:
    """Replaces a ctypes function with a run of arm_driver.cpp under qemu. Tensors are passed through a file."""

    def __init__(self, directory, library, name):
        self.memory_path = directory / "memory"
        library_path = compile_for_arm(directory, units.find_unit(library, name))
        self.command = [ARM_EMULATOR, "-L", ARM_SYSROOT, directory / "driver", library_path, name, self.memory_path]

    def __call__(self, _thread_count, _poll_signals, *values):
        arguments = ["2", "0"]  # two threads, and no signal callback
        memory = bytearray()
        storages = []
        for value in values:
            if isinstance(value, torch.Tensor):
                storage = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
                storages.append((storage, len(memory)))
                arguments.append(f"@{len(memory) + value.storage_offset() * value.element_size()}")
                padding = BUFFER_ALIGNMENT + -len(storage) % BUFFER_ALIGNMENT
                memory += storage.tobytes() + bytes(padding)
            elif isinstance(value, float):
                arguments.append(f"r{value}")
            elif value is None:
                arguments.append("0")
            else:
                arguments.append(str(int(value)))
        self.memory_path.write_bytes(memory)
        subprocess.run([*self.command, *arguments], check=True)
        updated_memory = memoryview(self.memory_path.read_bytes())
        for storage, offset in storages:
            storage[:] = updated_memory[offset : offset + len(storage)]


def clear_binding_caches():
    binding.c_function.cache_clear()
    cpp_mmd._get_workspace_bytes.cache_clear()
    resolve_backend.cache_clear()


@pytest.mark.skipif(not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)), reason="needs ARM's g++ and qemu")
def test_arm_build_matches_pytorch(tmp_path, monkeypatch):
    driver_source = Path(__file__).with_name("arm_driver.cpp")
    subprocess.run([ARM_COMPILER, driver_source, "-o", tmp_path / "driver"], check=True)
    monkeypatch.setattr(binding, "load_entry_point", partial(EmulatedFunction, tmp_path))
    monkeypatch.setattr(binding, "_get_data_pointer", lambda tensor, type_code: tensor)
    monkeypatch.setattr(build, "get_unavailable_reason", lambda *_: None)  # it would build for this processor
    merge_units(monkeypatch)
    clear_binding_caches()
    try:
        check_portable_kernels()
    finally:
        clear_binding_caches()
    assert (tmp_path / "memory").exists()


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
