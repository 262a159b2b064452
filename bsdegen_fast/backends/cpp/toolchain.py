"""Detects the C++ compiler, and the flags for this processor."""

import os
import shlex
import subprocess
import sys
from functools import cache
from typing import NamedTuple

import torch

COMMON_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-ffp-contract=fast", "-fno-math-errno", "-w"]
# The instruction set follows torch's, so that ATEN_CPU_CAPABILITY restricts both.
_INSTRUCTION_FLAGS = {"AVX512": ["-march=native"], "AVX2": ["-mavx2", "-mfma"]}


class Toolchain(NamedTuple):
    command: list[str]
    macros: str  # the predefined macros, which identify compiler and processor. Empty if the command does not work


def query_toolchain(*extra_flags: str, header: str = "cstdint") -> Toolchain:
    """Preprocesses `header` with `extra_flags`, to check that the compiler supports both and to list its macros."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    instruction_flags = _INSTRUCTION_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    command = [*compiler, *COMMON_FLAGS, *instruction_flags, *extra_flags]
    try:
        result = subprocess.run(
            [*command, "-dM", "-E", "-x", "c++", "-"],
            input=f"#include <{header}>",
            capture_output=True,
            errors="replace",
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        return Toolchain(command, macros="")
    return Toolchain(command, result.stdout)


def _can_use_avx_vnni() -> bool:
    """Whether processor and compiler support AVX-VNNI without AVX-512, as on recent Intel laptops."""
    if torch.backends.cpu.get_cpu_capability() != "AVX2" or "ATEN_CPU_CAPABILITY" in os.environ:
        return False
    command, macros = query_toolchain("-march=native")
    if "__AVXVNNI__" not in macros:
        return False
    # The assembler may be older than the compiler.
    source = b'asm("{vex} vpdpbusd %ymm0, %ymm0, %ymm0");'
    result = subprocess.run([*command, "-c", "-x", "c++", "-", "-o", os.devnull], input=source, capture_output=True)
    return result.returncode == 0


@cache
def detect_toolchain() -> Toolchain:
    """Uses OpenMP only with GCC on Linux, where its runtime is torch's. A second runtime may abort the process."""
    vnni_flags = ["-mavxvnni"] if _can_use_avx_vnni() else []
    if sys.platform == "linux":
        toolchain = query_toolchain(*vnni_flags, "-fopenmp", header="omp.h")
        if toolchain.macros and "__clang__" not in toolchain.macros:
            return toolchain
    return query_toolchain(*vnni_flags, "-pthread")
