"""Runs every Triton kernel under NVIDIA's compute-sanitizer: python bench/gpu_sanitize.py"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Literal

import torch
import tyro
from checks import euler, mmd
from measure import Row, describe_machine, write_json

SuiteName = Literal["euler", "mmd"]

SUITES = {"euler": euler, "mmd": mmd}
TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
TRITON_KERNEL_NAMES = "regex=^_?[a-z].*_kernel$"  # the mangled names of C++ kernels start with _Z
LOG_TAIL_LENGTH = 3000


def run_checks(suite: SuiteName) -> None:
    """Runs the small checks of `suite` in this process."""
    checks = SUITES[suite].build_checks(torch.device("cuda"), small=True)
    for name, check in checks.items():
        check()
        print(f"passed {name}", flush=True)


def run_sanitizer(tool: str, suite: str) -> Row:
    """Runs the checks of `suite` in a child process under `tool`."""
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "5"]
    if tool != "initcheck":  # initcheck must also see the writes of PyTorch's kernels
        command += ["--kernel-name", TRITON_KERNEL_NAMES]
    command += [sys.executable, __file__, "--suite", suite]
    # The caching allocator would hide an out-of-bounds access inside one of its blocks.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    result = {
        "tool": tool,
        "suite": suite,
        "exit_code": process.returncode,
        "passed_checks": len(re.findall("^passed ", process.stdout, re.MULTILINE)),
        "summary": "; ".join(re.findall(r"\w+ SUMMARY: .*", process.stdout)),
    }
    if process.returncode:
        result["log"] = process.stdout[-LOG_TAIL_LENGTH:]
    print(result, flush=True)
    return result


def main(out: Path = Path("gpu_sanitize.json"), suite: SuiteName | None = None) -> None:
    """Detects invalid accesses, races, uninitialized reads and invalid barriers.

    Args:
        out: The results file.
        suite: Run only these checks, with no sanitizer. This is the command that each sanitizer runs.
    """
    if not torch.cuda.is_available():
        sys.exit("No CUDA GPU was found.")
    if suite is not None:
        run_checks(suite)
        return
    jobs = list(product(TOOLS, SUITES))
    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(lambda job: run_sanitizer(*job), jobs))
    write_json(out, {**describe_machine(torch.device("cuda")), "results": results})
    if any(result["exit_code"] for result in results):
        sys.exit(1)


if __name__ == "__main__":
    tyro.cli(main)
