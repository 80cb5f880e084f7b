"""Eviction for the parts of the cache whose entries are folders, each of which took a whole pass to make."""

import contextlib
import os
import re
import shutil
import time

from batchline._io import locks

# Another machine's locks may not show, and what one job has prepared is often meant for the next.
_SPARED_SECONDS = 24 * 3600


def mark_used(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder)


def evict_unused(parent: str) -> None:
    """Delete the least recently used entries while they hold over half of the space that they could have.

    An entry stays if it was used lately, or if any of its files is locked.
    """
    entries = []
    with contextlib.suppress(OSError), os.scandir(parent) as found:
        for entry in found:
            if re.fullmatch("[0-9a-f]{24}", entry.name) and entry.is_dir(follow_symlinks=False):
                with contextlib.suppress(OSError):  # another process has evicted it just now
                    sizes = {file.path: file.stat().st_size for file in list(os.scandir(entry.path))}
                    entries.append((entry.stat().st_mtime, entry.path, sizes))
    if not entries:
        return
    used = sum(sum(sizes.values()) for _, _, sizes in entries)
    limit = (used + shutil.disk_usage(parent).free) // 2
    for _, folder, sizes in sorted(entries):
        if used > limit and _evict(folder, list(sizes)):
            used -= sum(sizes.values())


def _evict(folder: str, paths: list[str]) -> bool:
    with contextlib.suppress(OSError), contextlib.ExitStack() as held:
        for path in paths:
            if (lock := locks.try_lock(path)) is None:
                return False
            held.enter_context(lock)
        if os.stat(folder).st_mtime < time.time() - _SPARED_SECONDS:
            shutil.rmtree(folder)
            return True
    return False
