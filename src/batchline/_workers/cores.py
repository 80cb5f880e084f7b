"""How many cores this rank may use."""

import math
import os
from pathlib import Path

from batchline._context.ranks import may_have_own_cores, ranks_on_this_machine
from batchline._io.cgroups import CGROUPS, MEMBERSHIP, cgroup_folders, read_or_empty
from batchline._io.parallel import cores


def share_of_cores() -> int:
    """This rank's share of the cores that affinity and the cgroup allow."""
    machine, allowed = os.cpu_count() or 1, cores()
    ranks = ranks_on_this_machine()
    bound = allowed * ranks <= machine and may_have_own_cores()
    return max(1, int(min(allowed if bound else allowed / ranks, cgroup_quota() / ranks)))


def cgroup_quota(root: Path = CGROUPS, membership: Path = MEMBERSHIP) -> float:
    """The tightest CPU quota on this process's cgroups and their ancestors, in cores."""
    least = math.inf
    for folder in cgroup_folders("cpu", root, membership):
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            words = " ".join(read_or_empty(folder / name) for name in names).split()
            if len(words) == 2 and words[0].isdecimal():
                least = min(least, int(words[0]) / int(words[1]))
    return least
