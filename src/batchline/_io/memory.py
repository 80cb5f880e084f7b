"""Whether something fits in this machine's memory."""

import contextlib
import math
import os
import re
from pathlib import Path

_ALWAYS_FITS = 2**26


def check_fits(size: int, name: str, advice: str, held: int = 0) -> None:
    """Refuse to read `size` bytes into memory if they cannot fit beside the `held` ones that were read already."""
    if held + size > _ALWAYS_FITS and size > (free := min(_unused(), cgroup_limit() - held)):
        raise MemoryError(
            f"the table that starts with {name} needs at least {(held + size) / 2**30:.2f} GiB of memory, but only "
            f"{(held + free) / 2**30:.2f} GiB can be had; {advice}"
        )


def _unused() -> float:
    try:
        sizes = re.findall(r"(?m)^(?:MemAvailable|SwapFree): +(\d+) kB", Path("/proc/meminfo").read_text())
    except OSError:
        sizes = []
    return 1024 * sum(map(int, sizes)) or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cgroup_limit(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest limit on this process's cgroups and their ancestors, in bytes."""
    least = math.inf
    with contextlib.suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in membership.read_text().splitlines()):
            if controllers in ("", "memory"):
                group = Path(path.lstrip("/"))
                for ancestor in (group, *group.parents):
                    name = "memory.limit_in_bytes" if controllers else "memory.max"
                    with contextlib.suppress(OSError, ValueError):
                        least = min(least, int((root / controllers / ancestor / name).read_text()))
    return least
