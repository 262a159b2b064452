"""The selection of a backend, the build of the C++ backend, and the first-use check of the Triton backend."""

import math
import os
import re
import subprocess
import sys
import types
import warnings

import pytest
import torch

from bsdegen_fast.backends import eligibility, import_backend_module, resolve_backend
from bsdegen_fast.backends.cpp import build, units
from bsdegen_fast.backends.first_use import check_triton_kernel, compute_relative_error
from bsdegen_fast.backends.pytorch import mmd_differences
from bsdegen_fast.backends.pytorch import x_path as torch_x_path
from bsdegen_fast.euler.x_path import XPathProbe
from bsdegen_fast.interfaces.mmd import Pairs, RequiredGradients
from bsdegen_fast.testing.bounds import MMD_TOLERANCE

CPU = torch.device("cpu")
CUDA = torch.device("cuda")
PRINT_BACKEND_PROGRAM = """
import torch, bsdegen_fast
from bsdegen_fast.backends import resolve_backend
for _ in range(2):
    bsdegen_fast.MLP([2, 3, 4])(torch.ones(10_000, 2))
print(resolve_backend("auto", torch.device("cpu")))
"""
BUILD_BASE_UNIT_PROGRAM = """
import torch
from bsdegen_fast.backends import resolve_backend
print(resolve_backend("auto", torch.device("cpu"), library="image"))
"""

resolve_uncached = resolve_backend.__wrapped__


def start_python(program, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", program],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_auto_backend_follows_device_and_dtype():
    assert resolve_backend("auto", CPU) == "cpp"
    assert resolve_backend("auto", CPU, torch.float64) == "torch"
    assert resolve_backend("auto", torch.device("mps")) == "torch"


def test_cpp_backend_rejects_cuda_tensors():
    with pytest.raises(ValueError, match="needs CPU tensors"):
        resolve_backend("cpp", CUDA)


@pytest.fixture
def mock_gpu(monkeypatch):
    """A function that simulates a GPU of some compute capability, on which Triton's launches raise `launch_error`."""
    pytest.importorskip("triton")
    get_launch_failure = eligibility._get_triton_launch_failure.__wrapped__

    def install_mock(capability, launch_error=None):
        def launch_kernel(*_args, **_kwargs):
            if launch_error is not None:
                raise launch_error

        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(import_backend_module("triton", "x_path"), "launch", launch_kernel)
        monkeypatch.setattr(eligibility, "_get_triton_launch_failure", lambda device: get_launch_failure(CPU))
        build.print_notice.cache_clear()
        monkeypatch.setattr(eligibility, "_reported_backends", set())

    return install_mock


def test_auto_backend_selects_triton_from_sm_80(mock_gpu):
    mock_gpu((8, 0))
    assert resolve_uncached("auto", CUDA) == "triton"


def test_auto_backend_avoids_triton_before_sm_80(mock_gpu, capsys):
    mock_gpu((7, 5))
    assert resolve_uncached("auto", CUDA) == "torch"
    assert resolve_uncached("triton", CUDA) == "triton"
    assert capsys.readouterr().err.count("no GPU before sm_80") == 1


def test_triton_backend_is_unavailable_without_c_compiler(mock_gpu, capsys):
    mock_gpu((9, 0), RuntimeError("Failed to find C compiler.\nPlease specify one"))
    assert resolve_uncached("auto", CUDA) == "torch"
    (notice,) = capsys.readouterr().err.splitlines()
    assert "Python.h (Failed to find C compiler.)" in notice
    with pytest.raises(ValueError, match="needs a C compiler"):
        resolve_uncached("triton", CUDA)


@pytest.mark.parametrize("kernel", ["rbf", "laplace"])
@pytest.mark.parametrize("allows_tf32", [False, True])
def test_gpu_fallback_mmd_is_accurate_without_host_sync(kernel, allows_tf32, monkeypatch):
    """The data has distant clusters and duplicate rows, whose distances a float32 matmul would lose."""
    x = torch.randn(140, 20)
    y = torch.randn(37, 20)
    x[::2] += 1000
    y[::2] += 1000
    x[5] = x[7]
    y[3] = x[9]
    pairs = Pairs(x[None], y[None], None, None, torch.tensor([[4.0]]), kernel)
    float64_pairs = pairs._replace(x=pairs.x.double(), y=pairs.y.double())
    factors = torch.tensor([[1, 2, -3]], dtype=torch.float64)
    required = RequiredGradients(x=True, y=True, bandwidths=True)
    torch_mmd = import_backend_module("torch", "mmd")
    expected_sums = torch_mmd.compute_pair_sums(float64_pairs, factors, required)

    monkeypatch.setattr(mmd_differences, "should_use_differences", lambda pairs: True)
    monkeypatch.setattr(mmd_differences, "is_tf32_allowed", lambda: allows_tf32)
    monkeypatch.setattr(mmd_differences, "_MAX_CHUNK_ELEMENTS", 100_000)
    with torch.profiler.profile() as profile:
        actual_sums = torch_mmd.compute_pair_sums(pairs, factors, required)

    operator_names = {event.name for event in profile.events()}
    assert operator_names.isdisjoint({"aten::item", "aten::nonzero"})
    for actual, expected in zip(actual_sums, expected_sums, strict=True):
        if expected is not None:
            assert compute_relative_error(actual, expected) < MMD_TOLERANCE


def test_missing_compiler_falls_back_with_one_notice():
    stdout, stderr = start_python(PRINT_BACKEND_PROGRAM, CXX="no-such-compiler").communicate()
    assert stdout == "torch\n"
    (notice,) = stderr.splitlines()
    assert "no C++ compiler" in notice


@pytest.mark.skipif(sys.platform != "linux", reason="needs XDG_CACHE_HOME")
def test_concurrent_builds_leave_one_file(tmp_path):
    cache_directory = tmp_path / "a $trange directory"
    processes = [start_python(BUILD_BASE_UNIT_PROGRAM, XDG_CACHE_HOME=str(cache_directory)) for _ in range(2)]
    for process in processes:
        stdout, _ = process.communicate()
        assert stdout == "cpp\n"
    cached_paths = (cache_directory / "bsdegen-fast/kernels").iterdir()
    assert [path.suffix for path in cached_paths] == [".so"]


def write_mock_compiler(directory, shell_commands):
    """Writes a compiler that runs `shell_commands` before it compiles or links. It compiles empty files, for speed."""
    path = directory / "compiler"
    lines = [
        "#!/bin/sh",
        'case " $* " in *" -E "*) exec c++ "$@";; esac',
        shell_commands,
        'case " $* " in *" -c "*) for output; do :; done; exec c++ -c -x c++ /dev/null -o "$output";; esac',
        'exec c++ "$@"',
    ]
    path.write_text("\n".join(lines) + "\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def build_with_mock_compiler(tmp_path, monkeypatch):
    """A function that builds the image library in an initially empty cache, and returns the resolved backend."""
    if sys.platform != "linux":
        pytest.skip("needs XDG_CACHE_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("detect_toolchain", "load_unit", "_get_build_failure", "print_notice"):
        monkeypatch.setattr(build, name, getattr(build, name).__wrapped__)
    monkeypatch.setattr(eligibility, "_reported_backends", set())

    def build_library(shell_commands="", backend="auto"):
        monkeypatch.setenv("CXX", str(write_mock_compiler(tmp_path, shell_commands)))
        return resolve_uncached(backend, CPU, library="image")

    return build_library


@pytest.mark.parametrize("cause", ["unsupported builtin", "No space left on device"])
def test_failed_build_falls_back_and_reports_cause(build_with_mock_compiler, capsys, cause):
    shell_commands = f'echo "In function f:"; echo "error: {cause}"; echo "note: here"; exit 1'
    assert build_with_mock_compiler(shell_commands) == "torch"
    build_notice, fallback_notice = capsys.readouterr().err.splitlines()
    assert "compiling" in build_notice
    assert "PyTorch backend" in fallback_notice
    assert fallback_notice.endswith(cause)
    with pytest.raises(ValueError, match=cause):
        build_with_mock_compiler(shell_commands, backend="cpp")


def test_failed_build_tolerates_non_utf8_output(build_with_mock_compiler):
    assert build_with_mock_compiler(r"printf 'error: \351chec'; exit 1") == "torch"


def test_truncated_library_is_rebuilt(build_with_mock_compiler, tmp_path):
    assert build_with_mock_compiler() == "cpp"
    (path,) = tmp_path.rglob("*.so")
    contents = path.read_bytes()
    path.unlink()  # this process has mapped the file, so it must not be truncated in place
    path.write_bytes(contents[: len(contents) // 2])

    assert build_with_mock_compiler() == "cpp"
    assert path.read_bytes() == contents
    assert build_with_mock_compiler("exit 1") == "cpp"  # from the cache


def test_unloadable_library_is_linked_statically(build_with_mock_compiler):
    break_dynamic_link = 'case " $* " in *-static-libstdc++*) ;; *" -shared "*) echo > library.so; exit;; esac'
    assert build_with_mock_compiler(break_dynamic_link) == "cpp"


LATER_FAILURES = {
    "No space left on device": 'echo "error: No space left on device"; exit 1',
    "exited with status -9": "kill -KILL $$",
    "No such file": None,  # the compiler is removed
}


@pytest.mark.parametrize("cause", LATER_FAILURES)
def test_failed_later_unit_falls_back_and_reports_cause(build_with_mock_compiler, tmp_path, monkeypatch, capsys, cause):
    assert build_with_mock_compiler() == "cpp"
    toolchain = build.detect_toolchain()
    monkeypatch.setattr(build, "detect_toolchain", lambda: toolchain)
    (tmp_path / "compiler").unlink()
    if LATER_FAILURES[cause] is not None:
        write_mock_compiler(tmp_path, LATER_FAILURES[cause])
    capsys.readouterr()

    assert resolve_uncached("auto", CPU, library="image", entry_points=("residual",)) == "torch"
    assert resolve_uncached("auto", CPU, library="image") == "cpp"  # from the cache
    (notice,) = capsys.readouterr().err.splitlines()
    assert "PyTorch backend" in notice
    assert cause in notice
    with pytest.raises(ValueError, match=f"backend='cpp' cannot run.*{cause}"):
        resolve_uncached("cpp", CPU, library="image", entry_points=("residual",))


def test_unit_exports_only_selected_entry_points():
    shared_object = build.load_unit(units.find_unit("mmd", "mmd_pair_sums_float32"))
    assert hasattr(shared_object, "mmd_pair_sums_float32")
    assert not hasattr(shared_object, "mmd_pair_sums_float64")
    assert not hasattr(shared_object, "mmd_gram_backward_float32")


def test_entry_point_groups_name_existing_functions():
    exported_names = set()
    for library in ("euler", "mmd", "image"):
        for contents in build._read_sources(library).values():
            exported_names.update(re.findall(r"^(?:EXPORT\w*|ENTRY_POINT)\((\w+)", contents.decode(), re.MULTILINE))
    for group in units.ENTRY_POINT_GROUPS:
        assert exported_names.issuperset(group)


def test_importing_operations_loads_no_optional_library():
    unexpected_modules = {"triton", "torchvision", "matplotlib", "tyro", "PIL", "pydantic", "safetensors"}
    unexpected_modules |= {"torch._dynamo", "pandas", "pyarrow", "sklearn", "bsdegen_fast.data"}
    program = f"""
import sys
from bsdegen_fast import fused_euler, fused_mmd
print(sys.modules.keys() & {unexpected_modules})
"""
    stdout, _ = start_python(program).communicate()
    assert stdout == "set()\n"


def raise_compile_error(*_operands):
    raise OSError("ptxas failed")


def compute_inaccurate_path(*operands):
    return torch_x_path.forward(*operands) * 1.001


def compute_nan_path(*operands):
    return torch_x_path.forward(*operands) * math.nan


@pytest.mark.parametrize("forward", [raise_compile_error, compute_inaccurate_path, compute_nan_path])
def test_faulty_kernel_warns_once_or_raises(forward):
    candidate = types.ModuleType("candidate")
    candidate.forward = forward
    arguments = (XPathProbe(3), candidate, torch_x_path, CPU)

    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        assert not check_triton_kernel(*arguments, required=False)
        assert not check_triton_kernel(*arguments, required=False)
    assert len(caught_warnings) == 1
    with pytest.raises(RuntimeError, match="backend='triton' cannot run: XPathProbe"):
        check_triton_kernel(*arguments, required=True)


def test_correct_kernel_passes_and_preserves_rng_state():
    rng_state = torch.get_rng_state()
    candidate = import_backend_module("cpp", "x_path")
    assert check_triton_kernel(XPathProbe(3), candidate, torch_x_path, CPU, required=True)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_build_on_full_cache_disk_uses_temporary_directory(build_with_mock_compiler, tmp_path):
    fail_in_cache = f'case "$PWD" in {tmp_path}/*) echo "error: No space left on device"; exit 1;; esac'
    assert build_with_mock_compiler(fail_in_cache) == "cpp"
    assert not list(tmp_path.rglob("*.so"))
