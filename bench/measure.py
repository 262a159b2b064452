"""Timing, the description of the machine, and result files, shared by the benchmarks."""

import json
import platform
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

CPU = torch.device("cpu")

Row = dict[str, Any]
TimedCall = Callable[[], object]


def get_default_device() -> torch.device:
    return torch.device("cuda") if torch.cuda.is_available() else CPU


def measure_seconds(function: TimedCall, device: torch.device) -> float:
    """Returns the wall time of one call, including its asynchronous work on `device`."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def measure_median_seconds(
    function: TimedCall, device: torch.device, min_seconds: float = 1.0, min_calls: int = 3
) -> float:
    """Returns the median time of repeated calls. The caller must warm `function` up."""
    durations: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while len(durations) < min_calls or time.perf_counter() < deadline:
        durations.append(measure_seconds(function, device))
    return statistics.median(durations)


def _read_cpu_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        for line in cpuinfo_path.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(": ")[2]
    return platform.machine()


def _describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    instruction_set = torch.backends.cpu.get_cpu_capability()
    return f"{_read_cpu_name()}, {instruction_set}, {torch.get_num_threads()} threads"


def describe_machine(device: torch.device) -> dict[str, str]:
    machine = {
        "hardware": _describe_hardware(device),
        "python": platform.python_version(),
        "torch": version("torch"),
    }
    if platform.system() == "Linux":
        machine["triton"] = version("triton")
    return machine


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def read_json_lines(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def write_results(path: Path, device: torch.device, rows: list[Row]) -> None:
    """Writes `rows` and the description of the machine, in the layout that render_docs.py reads."""
    write_json(path, {"machine": describe_machine(device), "rows": rows})
