"""Fixtures and settings that all tests share."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Two test processes share the cores. OpenMP reads these when torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    with suppress(ImportError):
        from triton_interpreter import speed_up_interpreter

        speed_up_interpreter()

# torch.compile's cache is not invalidated by a change to a custom backward pass.
_inductor_cache = tempfile.TemporaryDirectory()
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _inductor_cache.name
# Inductor would start a process that imports torch for its worker pool, and one to test each instruction set.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")

# The tests of the kernels run in parallel. For the others, a second thread would only add CPU time.
KERNEL_TEST_PATHS = [Path(__file__).parent / name for name in ("euler", "mmd", "model/test_image_kernels.py")]
KERNEL_TEST_THREADS = 2


class Target(NamedTuple):
    backend: str
    device: str


@pytest.fixture(params=["torch", "cpp", "triton"], scope="session")
def target(request):
    """Each backend with the device for its tensors: Triton runs on the GPU if there is one, else interpreted."""
    if request.param == "triton":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            return Target("triton", "cuda")
    return Target(request.param, "cpu")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _select_thread_count(request):
    default_thread_count = torch.get_num_threads()
    if any(map(request.path.is_relative_to, KERNEL_TEST_PATHS)):
        torch.set_num_threads(KERNEL_TEST_THREADS)
    yield
    torch.set_num_threads(default_thread_count)


@pytest.fixture
def refusal(capsys):
    """A function that runs a command, asserts that it exits with status 1, and returns its one line of stderr."""

    def run_command(main, arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        assert exit_info.value.code == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run_command


@pytest.fixture
def no_cpp(monkeypatch):
    """Makes any call of a C++ kernel fail."""

    def fail_kernel_call(*_):
        raise AssertionError("a C++ kernel ran")

    monkeypatch.setattr("bsdegen_fast.backends.cpp.binding._get_data_pointer", fail_kernel_call)


@pytest.fixture
def kernels_at_any_size(monkeypatch):
    """Removes the size thresholds below which backend="auto" uses torch's operations."""
    monkeypatch.setattr("bsdegen_fast.euler.mlp._MAX_UNFUSED_ELEMENTS", -1)
    monkeypatch.setattr("bsdegen_fast.euler.step._MAX_UNFUSED_ELEMENTS", -1)


@pytest.fixture
def lower_precision_at_any_size(monkeypatch):
    """Removes the size of Z below which "half" and "int8" do not run. Triton's interpreter is slow at that size."""
    monkeypatch.setattr("bsdegen_fast.euler.precision._MIN_Z_ENTRIES", 0)


@pytest.fixture
def no_plots(monkeypatch):
    """Skips the rendering of loss curves, which takes most of a small run's time."""
    monkeypatch.setattr("bsdegen_fast.training.progress.render_curves", lambda *_: b"")
