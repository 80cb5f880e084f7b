"""Whether something fits in this machine's memory."""

import math
import os
import re
from pathlib import Path

from batchline._io.cgroups import CGROUPS, MEMBERSHIP, cgroup_folders, read_or_empty

_ALWAYS_FITS = 2**26


def check_fits(size: int, name: str, advice: str, held: int = 0) -> None:
    """Refuse to read `size` bytes into memory if they cannot fit beside the `held` ones that were read already."""
    if held + size > _ALWAYS_FITS and size > (free := min(_unused(), cgroup_limit() - held)):
        raise MemoryError(
            f"the table that starts with {name} needs at least {(held + size) / 2**30:.2f} GiB of memory, but only "
            f"{(held + free) / 2**30:.2f} GiB can be had; {advice}"
        )


def _unused() -> float:
    sizes = re.findall(r"(?m)^(?:MemAvailable|SwapFree): +(\d+) kB", read_or_empty(Path("/proc/meminfo")))
    return 1024 * sum(map(int, sizes)) or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cgroup_limit(root: Path = CGROUPS, membership: Path = MEMBERSHIP) -> float:
    """The tightest limit on this process's cgroups and their ancestors, in bytes."""
    folders, names = cgroup_folders("memory", root, membership), ("memory.max", "memory.limit_in_bytes")
    limits = (read_or_empty(folder / name).strip() for folder in folders for name in names)
    return min((int(limit) for limit in limits if limit.isdecimal()), default=math.inf)
