"""Requests that 1,024 ranks make of the Hugging Face Hub for 10,000 Parquet files of 4 row groups, simulated.

The Hub is the tests' server on loopback. The 8 ranks of one machine run as processes that share an empty cache, and
their requests are multiplied by 128 machines. The glob matches a fiftieth of the files, in pages of a fiftieth of the
Hub's, and its requests for files are multiplied by 50. The list names all 10,000.
"""

import io
import json
import multiprocessing
import os
import sys
import tempfile
from multiprocessing.synchronize import Barrier
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from harness import row

import batchline as bl
from batchline._sources.table_open import table_list

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from hub_server import Hub, serving_hub

FILES, SCALE, MACHINES, RANKS_EACH = 10_000, 50, 128, 8
PATTERN = "hf://datasets/me/data/some/*.parquet"


def run_rank(barrier: Barrier, rank: int, source: str, cache: str, read: bool) -> None:
    os.environ["BATCHLINE_CACHE"] = cache
    barrier.wait()
    table = bl.Table(source)
    if read:
        next(iter(bl.DataLoader(table, 64, shuffle=True, seed=0, rank=rank, world_size=MACHINES * RANKS_EACH)))


def report(title: str, hub: Hub, source: str, cache: str, read: bool = False) -> None:
    hub.counts.clear()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "pandas", "batchline._sources.table_open"])
    barrier = context.Barrier(RANKS_EACH)
    ranks = [context.Process(target=run_rank, args=(barrier, rank, source, cache, read)) for rank in range(RANKS_EACH)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0
    api, files = MACHINES * hub.counts["api"], MACHINES * hub.counts["resolvers"] * (SCALE if source == PATTERN else 1)
    row(f"10,000 files on 1,024 ranks: {title}", f"{api:,} requests to the API, {files:,} for files")


if __name__ == "__main__":
    pq.write_table(pa.table({"x": [0] * 4096}), file := io.BytesIO(), 1024)
    with tempfile.TemporaryDirectory() as folder, serving_hub() as hub:
        os.environ.update(HF_ENDPOINT=hub.url, HF_TOKEN="none", NO_PROXY="127.0.0.1", BATCHLINE_CACHE=folder)
        hub.page_size //= SCALE
        names = [f"{'some' if number % SCALE == 0 else 'others'}/{number}.parquet" for number in range(FILES)]
        commit = hub.commit("me/data", dict.fromkeys(names, file.getvalue()))
        report("opening a glob for the first time", hub, PATTERN, folder)
        report("opening it again", hub, PATTERN, folder)
        listed = table_list(PATTERN, None, folder)
        listed["files"] = [listed["files"][0] | {"url": f"hf://datasets/me/data@{commit}/{name}"} for name in names]
        (index := Path(folder, "data-index.json")).write_text(json.dumps(listed))
        report("opening the list of `batchline index`", hub, str(index), f"{folder}/other")
        report("from there to the first batch", hub, str(index), f"{folder}/other", read=True)
