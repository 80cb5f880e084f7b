"""Shuffled rows of text from local files that are not held in memory, beside other loaders; mixing; peak memory.

    python benchmarks/tables.py [parquet] [jsonl] [mds] [mixing] [memory]

TEXT names a folder of reStructuredText, such as a checkout of python/peps. A row is an id and one of its paragraphs,
which are repeated in new orders to a million rows, in ten files. Parquet has Snappy and row groups of 10,000. Batches
are of 256. batchline and pyarrow are timed over a whole epoch from its start, batchline with no chunk in its cache. The
other loaders are timed for two seconds after their first batch, with no workers or with two, whichever was faster in
the first round. TABLE_DATA may name a folder that keeps the files from run to run.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from harness import drain, figure, installed, medians, row, seconds

import batchline as bl

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}
ROWS, FILES, GROUP, BATCH, ROUNDS = 1_000_000, 10, 10_000, 256, int(os.environ.get("BENCH_ROUNDS", "3"))
PATIENCE = 60  # seconds
GROUP_COUNTS = (20, 200)


def paragraphs(count):
    if not (files := sorted(Path(os.environ["TEXT"]).rglob("*.rst")) if "TEXT" in os.environ else []):
        sys.exit("set TEXT to a folder of .rst files, such as a checkout of python/peps")
    found = pa.array([text for file in files for text in file.read_text().split("\n\n") if len(text) > 80])
    rng = np.random.default_rng(0)
    return found.take(np.concatenate([rng.permutation(len(found)) for _ in range(count // len(found) + 1)])[:count])


def files(root, kind):
    """The folder that has the rows in one format."""
    if (folder := root / kind).exists():
        return folder
    table, draft = pa.table({"id": np.arange(ROWS), "text": paragraphs(ROWS)}), root / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    parts = table.to_batches(ROWS // FILES)
    rows = (each for part in parts for each in part.to_pylist())
    if kind == "parquet":
        for number, part in enumerate(parts):
            pq.write_table(pa.table(part), draft / f"{number}.parquet", row_group_size=GROUP)
    elif kind == "jsonl":
        for number in range(FILES):
            lines = (json.dumps(each) + "\n" for each in itertools.islice(rows, ROWS // FILES))
            (draft / f"{number}.jsonl").write_text("".join(lines))
    elif kind == "mds":
        from streaming import MDSWriter

        with MDSWriter(out=str(draft), columns={"id": "int", "text": "str"}) as writer:
            for each in rows:
                writer.write(each)
    else:
        from litdata.streaming import Cache

        cache = Cache(str(draft), chunk_bytes="64MB")
        for number, each in enumerate(rows):
            cache[number] = each
        cache.done()
        cache.merge()
    return draft.rename(folder)


def ours(folder, workers=0):
    def run():
        with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
            table = bl.Table(folder, in_memory=False, cache_dir=cache)
            with bl.DataLoader(table, BATCH, shuffle=True, num_workers=workers) as loader:
                return ROWS / seconds(lambda: drain(loader))

    return run


def scan(folder):
    def work():
        for file in sorted(folder.glob("*.parquet")):
            for batch in pq.ParquetFile(file).iter_batches():
                batch["id"].to_numpy(), batch["text"].to_pylist()

    return lambda: ROWS / seconds(work)


def peer(make):
    """`make(workers)` gives batches. Each run has a process of its own, since a pass that is left keeps its threads."""

    def measure(workers, out):
        os.setpgid(0, 0)
        os.dup2(2, 1)
        next(batches := iter(make(workers)))
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < 2 and next(batches, None):
            count += BATCH
        out.send(count / (time.perf_counter() - start))
        time.sleep(60)

    def rate(workers):
        found, out = multiprocessing.Pipe(False)
        (child := multiprocessing.get_context("fork").Process(target=measure, args=(workers, out))).start()
        out.close()
        try:
            if not found.poll(PATIENCE):
                raise TimeoutError(f"the peer gave no figure with {workers} workers")
            return found.recv()
        finally:
            os.killpg(child.pid, signal.SIGKILL)
            child.join()

    def best():
        rates = {workers: rate(workers) for workers in choices}
        choices[:] = [max(rates, key=rates.get)]
        return max(rates.values())

    choices = [0, 2]
    return best


def hugging_face(folder, kind, pattern):
    import datasets

    rows = datasets.load_dataset(kind, data_files=str(folder / pattern), split="train", streaming=True)
    return rows.shuffle(seed=0, buffer_size=10_000)


def in_torch(dataset):
    from torch.utils.data import DataLoader

    return lambda workers: DataLoader(dataset, BATCH, num_workers=workers)


def compare(work, folder, peers):
    rates = medians({"ours": ours(folder), **peers}, ROUNDS, warm_up=False)
    for name in peers:
        row(work, f"{figure(rates['ours'])} rows/s", f"{name} {figure(rates[name])}", rates["ours"] / rates[name])


def parquet(root):
    folder = files(root, "parquet")
    streaming = peer(in_torch(hugging_face(folder, "parquet", "*.parquet")))
    peers = {"`datasets` streaming": streaming, "pyarrow's unshuffled scan": scan(folder)}
    compare("Parquet", folder, peers | (litdata(root) if installed("litdata") else {}))


def jsonl(root):
    folder = files(root, "jsonl")
    compare("JSON Lines", folder, {"`datasets` streaming": peer(in_torch(hugging_face(folder, "json", "*.jsonl")))})
    with tempfile.TemporaryDirectory() as cache:
        first, again = (seconds(lambda: bl.Table(folder, cache_dir=cache)) for _ in range(2))
    size = sum(file.stat().st_size for file in folder.iterdir())
    row("counting the rows of JSON Lines", f"{figure(size / first / 1e6)} MB/s; {figure(again * 1e3)} ms once cached")


def mds(root):
    if not installed("streaming"):  # mosaicml-streaming needs an older NumPy than the other peers
        return
    from streaming import StreamingDataset

    def make(workers):
        # Its shared memory goes by the folder's name, and outlives a process that is killed.
        own = shutil.copytree(folder, Path(tempfile.mkdtemp(dir=links), "mds"), copy_function=os.link)
        return in_torch(StreamingDataset(local=str(own), shuffle=True, batch_size=BATCH))(workers)

    folder = files(root, "mds")
    with tempfile.TemporaryDirectory(dir=root) as links:
        compare("MDS", folder, {"`mosaicml-streaming`": peer(make)})


def litdata(root):
    import litdata as lit
    from litdata.streaming.item_loader import ParquetLoader

    folder, own = files(root, "parquet"), files(root, "litdata")
    if not (indexed := root / "litdata-parquet").exists():
        shutil.copytree(folder, indexed, copy_function=os.link)
        with contextlib.redirect_stdout(sys.stderr):
            lit.index_parquet_dataset(str(indexed))

    def loader(path, **options):
        def make(workers):
            dataset = lit.StreamingDataset(str(path), shuffle=True, **{name: make() for name, make in options.items()})
            start = "spawn" if workers and options else None  # Polars does not survive a fork
            return lit.StreamingDataLoader(
                dataset, batch_size=BATCH, num_workers=workers, multiprocessing_context=start
            )

        return peer(make)

    on_parquet = loader(indexed, item_loader=lambda: ParquetLoader(low_memory=False))
    return {"litdata on Parquet": on_parquet, "litdata in its own format": loader(own)}


def mixing(root):
    """As if the rows were sorted by a label with 100 values."""
    folder = files(root, "parquet")

    def labels(batches):
        return np.mean([len(set(np.asarray(batch["id"]) * 100 // ROWS)) for batch in itertools.islice(batches, 400)])

    with tempfile.TemporaryDirectory() as cache:
        table = bl.Table(folder, "id", in_memory=False, cache_dir=cache)
        found = labels(bl.DataLoader(table, BATCH, shuffle=True, seed=0))
        wide = labels(bl.DataLoader(table, BATCH, sampler=bl.ShardSampler(table.counts, 100), seed=0))
    theirs = labels(hugging_face(folder, "parquet", "*.parquet").iter(BATCH))
    full = labels({"id": ids} for ids in np.random.default_rng(0).permutation(ROWS)[: 400 * BATCH].reshape(-1, BATCH))
    work = f"labels in a batch, of 100 that the rows are sorted by; a full shuffle gives {figure(full)}"
    row(
        work,
        f"{figure(found)}; {figure(wide)} with 100 lanes",
        f"`datasets`, buffer of 10,000: {figure(theirs)}",
        found / theirs,
    )


EPOCH = """
import sys, batchline as bl
table = bl.Table(sys.argv[1], in_memory=False, cache_dir=sys.argv[2])
loader = bl.DataLoader(table, 256, shuffle=True, num_workers=4, backend="processes")
assert sum(len(batch["text"]) for batch in loader) == len(table)
"""


def memory(root):
    """Each file is a hard link to one row group of 100 MB, not compressed, whose rows are 16 paragraphs."""
    if not (group := root / "plain-group.parquet").exists():
        text = paragraphs(500_000).to_pylist()
        rows = ["\n\n".join(text[start : start + 16]) for start in range(0, len(text), 16)]
        count = np.cumsum([len(each.encode()) for each in rows]).searchsorted(1e8)
        pq.write_table(pa.table({"text": rows[:count]}), group, compression="none")
    for groups in GROUP_COUNTS:
        with tempfile.TemporaryDirectory(dir=root) as folder:
            for number in range(groups):
                os.link(group, f"{folder}/{number}.parquet")
            child = psutil.Popen([sys.executable, "-c", EPOCH, folder, f"{folder}/_cache"])
            peak = private = cached = 0
            while child.poll() is None:
                with contextlib.suppress(psutil.Error, OSError):
                    sizes = [_sizes(process.pid) for process in (child, *child.children(recursive=True))]
                    peak = max(peak, sum(size["Pss"] for size in sizes))
                    private = max(private, sum(size["Pss_Anon"] for size in sizes))
                    cached = max(cached, sum(file.stat().st_size for file in Path(folder, "_cache/decoded").iterdir()))
                time.sleep(0.2)
            if child.returncode:
                raise subprocess.CalledProcessError(child.returncode, "the epoch")
        found = f"{figure(peak / 1e9)} GB, of which {figure(private / 1e9)} GB is not the page cache"
        found += f"; {figure(cached / 1e9)} GB on disk"
        row(f"peak memory of all processes: {groups} row groups of 100 MB, 4 workers", found)


def _sizes(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    return {"Pss": 0, "Pss_Anon": 0} | {line.partition(":")[0]: int(line.split()[1]) * 1024 for line in lines}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (parquet, jsonl, mds, mixing, memory)}
    with tempfile.TemporaryDirectory() as temporary:
        for name in sys.argv[1:] or parts:
            parts[name](Path(os.environ.get("TABLE_DATA", temporary)))
