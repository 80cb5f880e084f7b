"""How many cores this rank may use."""

import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from batchline._context.ranks import may_have_own_cores, ranks_on_this_machine
from batchline._io.parallel import cores

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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


def cgroup_folders(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """Those of this process's cgroups, and of their ancestors, that may limit a resource."""
    for line in read_or_empty(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        # Version 1's mount may list its controllers in another order than the membership does, or only one of them.
        mounts = [mount for mount in root.glob("*") if controller in mount.name.split(",")] if controllers else [root]
        yield from (mount / ancestor for mount, ancestor in itertools.product(mounts, (group, *group.parents)))


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
