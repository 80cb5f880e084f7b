"""Parquet from an HTTP server on loopback that runs in a process of its own. Every cache starts empty.

Text: pieces of 600 characters from the source of Python's standard library, in 16 files of 8 row groups of 4,000 rows,
shuffled into batches of 256 by two workers. The consumer waits 2 ms for each batch, as for a GPU's step. The server
waits 50 ms before each answer. The same files on the local disk are read chunk by chunk too.
Wide: 4 files of 8 row groups of 5,000 rows, with 50 columns of floats and a label.
"""

import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import drain, figure, medians, row
from web_server import serving, take_log

import batchline as bl

FILES, GROUPS, ROWS = 16, 8, 4000
TEXT = f"text-{{0..{FILES - 1}}}.parquet"


def write(folder: Path) -> None:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text(errors="replace") for path in sources)
    pieces = pa.array([text[start : start + 600] for start in range(0, len(text), 600)])
    rng = np.random.default_rng(0)
    for number in range(FILES):
        chosen = np.concatenate([rng.permutation(len(pieces))[:ROWS] for _ in range(GROUPS)])
        pq.write_table(pa.table({"text": pieces.take(chosen)}), folder / f"text-{number}.parquet", ROWS)
    for number in range(4):
        columns = {f"x{at}": rng.random(40_000, np.float32) for at in range(50)}
        pq.write_table(
            pa.table(columns | {"label": rng.integers(0, 10, 40_000)}), folder / f"wide-{number}.parquet", 5000
        )


def fetched(folder: Path, url: str, columns: list[str], world_size: int) -> float:
    """What an epoch fetches, opening included, as a share of the files' size."""
    for rank in range(world_size):
        with tempfile.TemporaryDirectory() as cache:
            table = bl.Table(url, columns, cache_dir=cache)
            drain(bl.DataLoader(table, 1024, shuffle=True, seed=0, rank=rank, world_size=world_size))
    log = take_log(folder)
    return sum(size for _, size in log) / sum((folder / name).stat().st_size for name in dict(log))


def rates(folder: Path, url: str) -> None:
    starts: dict[object, list[float]] = {folder: [], url: []}

    def run(place: object) -> float:
        with tempfile.TemporaryDirectory() as cache:
            started = time.perf_counter()
            table = bl.Table(f"{place}/{TEXT}", in_memory=False, cache_dir=cache)
            next(batches := iter(bl.DataLoader(table, 256, shuffle=True, seed=0, num_workers=2)))
            starts[place].append((first := time.perf_counter()) - started)
            for _ in batches:
                time.sleep(0.002)
            return (len(table) - 256) / (time.perf_counter() - first)

    local, remote = medians({"local": lambda: run(folder), "remote": lambda: run(url)}, 3, False).values()
    work = "shuffled text from Parquet at 50 ms a request"
    row(f"{work}, after the first batch", f"{figure(remote)} rows/s", f"local files {figure(local)}", remote / local)
    local, remote = (float(np.median(times)) for times in starts.values())
    row(f"{work}, to open it and get the first batch", f"{figure(remote)} s", f"local files {figure(local)} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write(root := Path(temporary))
        with serving(root) as address:
            share = fetched(root, f"{address}/wide-{{0..3}}.parquet", ["label"], 1)
            row("bytes fetched for one small column of 51", f"{figure(100 * share)} % of the files")
            share = fetched(root, f"{address}/{TEXT}", ["text"], 4)
            row(
                "bytes fetched in an epoch of 128 row groups, 4 ranks with separate caches",
                f"{figure(share)} × the files",
            )
        with serving(root, 0.05) as address:
            rates(root, address)
