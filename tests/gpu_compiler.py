"""Compiles the kernels that the launchers launch for real GPUs, with no GPU present.

A test calls `compile_launches(__file__, "function_name", gpu_name)`. That function runs in a new process, without the
interpreter, and calls launchers on meta or CPU tensors. Each launch is specialized and compiled, but not run.
"""

import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from types import SimpleNamespace

from bsdegen_fast.kernels import launch

TEST_ALL_GPUS = bool(os.environ.get("BSDEGEN_TEST_ALL_GPUS"))
GPUS = list(launch.KNOWN_GPUS) if TEST_ALL_GPUS else ["A100", "RTX 4090", "H100"]


def uses_nvidia_tensor_cores(gpu_name):
    """Only then is the machine code checked. On a T4 "auto" selects PyTorch, and AMD's code is not parsed."""
    gpu = launch.KNOWN_GPUS[gpu_name]
    return gpu.is_nvidia and gpu.has_tensor_cores


def compile_launches(file, function_name, gpu_name):
    """Returns one record for each compiled kernel, and asserts that each fits the GPU and uses its tensor cores."""
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path))
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, __file__, file, function_name, gpu_name]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = json.loads(result.stdout.splitlines()[-1])
    assert kernels

    for kernel in kernels:
        assert kernel["shared_bytes"] <= launch.KNOWN_GPUS[gpu_name].shared_bytes, kernel
        if not uses_nvidia_tensor_cores(gpu_name):
            continue
        if kernel["has_matmul"]:
            assert kernel["uses_tensor_cores"], kernel
        assert not kernel["has_serialized_matmuls"], kernel
    return kernels


def find_loops(sass):
    """Maps the range of lines of each loop, which ends in a backward branch, to its instructions."""
    lines = sass.splitlines()
    label_indices = {}
    loops = {}
    for index, line in enumerate(lines):
        label = re.fullmatch(r"(\.L_x_\d+):", line)
        if label:
            label_indices[label[1]] = index
        branch = re.search(r"\bBRA\b.*(\.L_x_\d+)", line)
        if branch and branch[1] in label_indices:
            start = label_indices[branch[1]]
            loops[range(start, index)] = "\n".join(lines[start:index])
    return loops


def compute_spill_fraction(loops):
    """The largest fraction of instructions that load or store spilled registers, over the innermost loops."""
    fractions = [0.0]
    for loop, instructions in loops.items():
        has_inner_loop = any(other != loop and other.stop in loop for other in loops)
        if has_inner_loop:
            continue
        spill_count = len(re.findall(r"\b(LDL|STL)\b", instructions))
        instruction_count = max(instructions.count(";"), 1)
        fractions.append(spill_count / instruction_count)
    return max(fractions)


def has_serialized_matmuls(ptx, sass):
    """Whether ptxas waits after every wgmma, although Triton commits several at a time."""
    is_grouped = ptx.count("wgmma.mma_async") > ptx.count("wgmma.commit_group")
    return is_grouped and all("gsb0" in instruction for instruction in re.findall("GMMA.*", sass))


def _inspect_cubin(cubin, ptx):
    import triton

    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        spilled_bytes = int(re.search(r"STACK:(\d+)", usage)[1])
        sass = ""
        if spilled_bytes > 0 or "wgmma" in ptx:
            sass = subprocess.check_output([tools.nvdisasm.path, "-c", file.name], text=True)
    loops = find_loops(sass)
    pipelined_loops = {loop: text for loop, text in loops.items() if "MMA" in text and "LDGSTS" in text}
    return {
        "spilled_bytes": spilled_bytes,
        "inner_loop_spill_fraction": compute_spill_fraction(loops),
        "pipelined_loop_spill_fraction": compute_spill_fraction(pipelined_loops),
        "has_serialized_matmuls": has_serialized_matmuls(ptx, sass),
        "uses_tensor_cores": bool(re.search(r"\bmma\.sync|\bwgmma\.|\btcgen05\.mma", ptx)),
    }


def _inspect_kernel(compiled):
    record = {
        "name": compiled.name,
        "shared_bytes": compiled.metadata.shared,
        "has_matmul": "tt.dot" in compiled.asm["ttir"],
    }
    if "cubin" in compiled.asm:
        record |= _inspect_cubin(compiled.asm["cubin"], compiled.asm["ptx"])
    return record


def _install_fake_driver(gpu):
    import triton
    from triton.backends.compiler import GPUTarget

    if gpu.is_nvidia:
        target = GPUTarget("cuda", gpu.capability, warp_size=32)
    else:
        target = GPUTarget("hip", "gfx90a", warp_size=64)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)


def _main(file, function_name, gpu_name):
    gpu = launch.KNOWN_GPUS[gpu_name]
    _install_fake_driver(gpu)
    kernels_by_hash = {}

    def compile_kernel(kernel, grid, *arguments, **options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options, **launch.COMPILER_OPTIONS)
        kernels_by_hash[compiled.hash] = compiled

    launch._describe = lambda device: gpu
    launch.launch = compile_kernel  # before the kernel modules are imported, since they bind the name
    runpy.run_path(file)[function_name]()
    print(json.dumps([_inspect_kernel(compiled) for compiled in kernels_by_hash.values()]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
