"""Arrays that take a pass to make. They are made in blocks on all cores, once on a machine, and then mapped.

In the cache they are files in one folder, which only grow. `progress.json` says how many blocks, and how many bytes of
each file, are safely on the disk, so a pass that was interrupted goes on from there.
"""

import contextlib
import fcntl
import json
import os
import time
import zlib
from collections.abc import Mapping
from typing import TypeAlias, TypedDict

import numpy as np

from batchline._errors import FormatError
from batchline._io import locks
from batchline._io.atomic import new_file
from batchline._io.unused_folders import evict_unused, mark_used
from batchline._native.columns import map_file
from batchline._workers.block_pass import BlockPass

Block: TypeAlias = dict[str, np.ndarray]

_CHECKPOINT_SECONDS = 0.5


class Prepared(dict[str, np.ndarray]):
    """Those in the cache are pickled as their folder."""

    folder: str | None = None

    def __reduce__(self) -> tuple[object, ...]:
        if self.folder is None:
            return Prepared, (dict(self),)
        return _reopen, (self.folder, {name: array.dtype for name, array in self.items()})


class _PassProgress(TypedDict):
    blocks: int
    sizes: dict[str, int]
    times: dict[str, int] | None  # of the finished files, which tell whether anything has written to them since


def prepare(folder: str | None, types: Mapping[str, np.dtype], work: BlockPass[Block]) -> Prepared:
    """Each named array, joined over the blocks; in memory if there is no `folder`.

    A block's "offsets" count from its own "tokens", if it has those.
    """
    if folder is None:
        parts = {name: [np.empty(0, dtype)] for name, dtype in types.items()}
        sizes = dict.fromkeys(types, 0)
        with contextlib.closing(work.results()) as blocks:
            for block in blocks:
                for name, array in _placed(block, types, sizes).items():
                    parts[name].append(array)
                    sizes[name] += array.nbytes
        return Prepared({name: np.concatenate(arrays) for name, arrays in parts.items()})
    mark_used(folder)
    if _progress(folder, types)["times"] is None:
        with _locked(folder):  # the machine's other ranks wait here, and then find it done
            if (progress := _progress(folder, types))["times"] is None:
                evict_unused(os.path.dirname(folder))
                _run(folder, types, work, progress)
    return _reopen(folder, types)


def _placed(block: Block, types: Mapping[str, np.dtype], sizes: Mapping[str, int]) -> Block:
    if "tokens" in block:
        block = block | {"offsets": block["offsets"] + sizes["tokens"] // types["tokens"].itemsize}
    return {name: np.ascontiguousarray(block[name], dtype).reshape(-1) for name, dtype in types.items()}


def _locked(folder: str) -> locks.Lock:
    try:
        os.makedirs(folder, exist_ok=True)
        return locks.own(os.path.join(folder, "lock"))
    except OSError as error:
        advice = "give a cache_dir that can be written and locked"
        raise OSError(error.errno, f"cannot use the cache {folder} ({error.strerror}); {advice}") from None


def _progress(folder: str, types: Mapping[str, np.dtype]) -> _PassProgress:
    """What can be relied on: nothing, if any of it is damaged."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(f"{folder}/progress.json", "rb") as file:
        check, progress = json.load(file)
        found = {name: os.stat(os.path.join(folder, name)) for name in types}
        if check == _checksum(progress) and all(
            status.st_size >= progress["sizes"][name]
            if progress["times"] is None
            else (status.st_size, status.st_mtime_ns) == (progress["sizes"][name], progress["times"][name])
            for name, status in found.items()
        ):
            return progress
    return _PassProgress(blocks=0, sizes=dict.fromkeys(types, 0), times=None)


def _checksum(progress: _PassProgress) -> int:
    return zlib.crc32(json.dumps(progress).encode())


def _run(folder: str, types: Mapping[str, np.dtype], work: BlockPass[Block], progress: _PassProgress) -> None:
    paths = {name: os.path.join(folder, name) for name in types}

    def checkpoint(reached: _PassProgress) -> None:
        for file in files.values():
            os.fsync(file.fileno())
        with new_file(f"{folder}/progress.json") as note:
            note.write(json.dumps([_checksum(reached), reached]).encode())

    with contextlib.ExitStack() as cleanup:
        for path in [f"{folder}/progress.json", *paths.values()] if not progress["blocks"] else ():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)  # and not cut it short, since another process may have it mapped
        files = {name: cleanup.enter_context(open(path, "ab")) for name, path in paths.items()}
        for name, file in files.items():
            file.truncate(progress["sizes"][name])
        due = time.monotonic() + _CHECKPOINT_SECONDS
        try:
            for block in cleanup.enter_context(contextlib.closing(work.results(progress["blocks"]))):
                sizes = dict(progress["sizes"])
                for name, array in _placed(block, types, sizes).items():
                    sizes[name] += files[name].write(array.data)
                    files[name].flush()
                progress = _PassProgress(blocks=progress["blocks"] + 1, sizes=sizes, times=None)
                if (started := time.monotonic()) > due:
                    checkpoint(progress)
                    # The workers run dry while a slow disk syncs, so it is asked less often.
                    due = started + min(max(_CHECKPOINT_SECONDS, 50 * (time.monotonic() - started)), 30)
        except BaseException as error:
            error.add_note(f"{progress['blocks']} of {work.blocks} blocks are done, and are kept in {folder}")
            with contextlib.suppress(OSError):
                checkpoint(progress)
            raise
        earlier = time.time_ns() - 2 * 10**9  # so that even a write within this tick of the clock shows
        for path in paths.values():
            os.utime(path, ns=(earlier, earlier))
        checkpoint({**progress, "times": {name: os.stat(path).st_mtime_ns for name, path in paths.items()}})


def _reopen(folder: str, types: Mapping[str, np.dtype]) -> Prepared:
    if _progress(folder, types)["times"] is None:
        raise FormatError(
            f"what was prepared in {folder} is gone or has changed: open the documents anew. Workers on other machines "
            "need a cache_dir that they share"
        )
    prepared = Prepared({name: _mapped(os.path.join(folder, name), dtype) for name, dtype in types.items()})
    prepared.folder = folder
    return prepared


def _mapped(path: str, dtype: np.dtype) -> np.ndarray:
    with open(path, "rb", buffering=0) as file:
        with contextlib.suppress(OSError):  # the lock prevents eviction. It lasts with the mapping, not the descriptor
            fcntl.flock(file, fcntl.LOCK_SH)
        size = os.fstat(file.fileno()).st_size
        return map_file(file.fileno(), size).view(dtype) if size else np.empty(0, dtype)
