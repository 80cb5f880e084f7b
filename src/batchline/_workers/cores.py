"""How many cores this rank may use."""

import itertools
import math
import os
from pathlib import Path

from batchline._context.ranks import may_have_own_cores, ranks_on_this_machine
from batchline._io.parallel import cores


def share_of_cores() -> int:
    """This rank's share of the cores that affinity and the cgroup allow."""
    machine, allowed = os.cpu_count() or 1, cores()
    ranks = ranks_on_this_machine()
    bound = allowed * ranks <= machine and may_have_own_cores()
    return max(1, int(min(allowed if bound else allowed / ranks, cgroup_quota() / ranks)))


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota on this process's cgroups and their ancestors, in cores."""
    least = math.inf
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        # Version 1's mount may list its controllers in another order than the membership does, or only one of them.
        mounts = [mount for mount in root.glob("*") if "cpu" in mount.name.split(",")] if controllers else [root]
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for mount, ancestor in itertools.product(mounts, (group, *group.parents)):
            words = " ".join(_read(mount / ancestor / name) for name in names).split()
            if len(words) == 2 and words[0].isdecimal():
                least = min(least, int(words[0]) / int(words[1]))
    return least


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
