"""How many cores this rank may use."""

import math
import os
from pathlib import Path

from batchline._context.ranks import ranks_on_this_machine
from batchline._io.parallel import cores


def share_of_cores() -> int:
    """This rank's share of the cores that affinity and the cgroup allow."""
    machine, allowed = os.cpu_count() or 1, cores()
    ranks = ranks_on_this_machine()
    # Slurm and MPI bind each rank to cores of its own; torchrun's ranks all inherit one set.
    bound = allowed * ranks <= machine and "LOCAL_WORLD_SIZE" not in os.environ
    return max(1, int(min(allowed if bound else allowed / ranks, cgroup_quota() / ranks)))


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota on this process's cgroups and their ancestors, in cores."""
    least = math.inf
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / controllers / ancestor
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_read(folder / name) for name in names).split()
            if len(words) == 2 and words[0].isdecimal():
                least = min(least, int(words[0]) / int(words[1]))
    return least


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
