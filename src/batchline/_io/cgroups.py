"""Where the limits of this process's control groups are written."""

import itertools
from collections.abc import Iterator
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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
