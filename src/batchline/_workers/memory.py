"""How much memory is left for more workers."""

import math
import multiprocessing
from pathlib import Path

from batchline._io.cgroups import CGROUPS, MEMBERSHIP, cgroup_folders, read_or_empty

# By version: the limit, the use, and the line of memory.stat with the part of the use that is only cached files.
_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def spare_bytes(root: Path = CGROUPS, membership: Path = MEMBERSHIP, meminfo: Path = Path("/proc/meminfo")) -> float:
    """What the machine and this process's cgroups have free, less a tenth of each one's size."""
    machine = _numbers(meminfo)
    spare = 1024 * (machine.get("MemAvailable:", math.inf) - machine.get("MemTotal:", 0) / 10)
    for folder in cgroup_folders("memory", root, membership):
        for limit_file, use_file, cached in _FILES:
            limit, use = (read_or_empty(folder / name).strip() for name in (limit_file, use_file))
            if limit.isdecimal() and use.isdecimal():
                spare = min(spare, 0.9 * int(limit) - int(use) + _numbers(folder / "memory.stat").get(cached, 0))
    return spare


def worker_bytes() -> int:
    """The memory that one worker process has to itself, or 0 if there is none."""
    child = next((child for child in multiprocessing.active_children() if child.name.startswith("batchline-")), None)
    return 0 if child is None else 1024 * _numbers(Path(f"/proc/{child.pid}/smaps_rollup")).get("Private_Dirty:", 0)


def _numbers(path: Path) -> dict[str, int]:
    rows = map(str.split, read_or_empty(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
