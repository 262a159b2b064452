"""Checks that data fits in memory before it is loaded."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from .errors import DataError

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def require_memory(byte_count: int, source: object, advice: str = "use less data") -> None:
    """Raises DataError, which names `source` and gives `advice`, unless `byte_count` bytes are available."""
    available_bytes = get_available_bytes()
    if byte_count > available_bytes:
        raise DataError(
            f"{source}: needs {byte_count / 1e9:,.1f} GB of memory, "
            f"and {available_bytes / 1e9:,.1f} GB are available to this process; {advice}"
        )


def get_available_bytes() -> int:
    """Returns how much this process can still allocate, given that each rank on the machine holds the data."""
    memory = psutil.virtual_memory()
    total_bytes = min([memory.total, *_read_cgroup_limits()])
    rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    used_bytes = psutil.Process().memory_info().rss
    return max(0, min(memory.available, total_bytes // rank_count - used_bytes))


def _read_cgroup_limits() -> list[int]:
    """Returns the memory limits of this process's cgroup and its ancestors. SLURM limits the job, above the task."""
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return []
    limits = []
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        if not controllers:  # cgroup v2
            limits += _read_group_limits(CGROUP_ROOT, group_name, "memory.max")
        elif "memory" in controllers.split(","):
            limits += _read_group_limits(CGROUP_ROOT / "memory", group_name, "memory.limit_in_bytes")
    return limits


def _read_group_limits(mount_point: Path, group_name: str, file_name: str) -> list[int]:
    group = Path(group_name.lstrip("/"))
    limits = []
    for directory in (group, *group.parents):
        with suppress(OSError, ValueError):  # a container mounts only its own group, and "max" means no limit
            limits.append(int((mount_point / directory / file_name).read_text()))
    return limits
