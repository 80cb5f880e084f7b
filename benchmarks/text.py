"""Text: packed rows, their plan, the tokenizing pass, and a corpus of 10⁹ documents.

Arguments choose among `PARTS`.

TEXT names a folder of reStructuredText, such as a checkout of python/peps. A document is one of its sections, in
GPT-2's tokens, and larger corpora are drawn from those at random. Rows have 4,096 tokens, and batches have 32 rows.

Megatron's GPTDataset makes no attention mask, and reads the files that `Documents.save` wrote. It runs with positions
that restart at each document, as ours do, and without. TRL packs `input_ids` of one byte each, so that it has the least
to move.

The 10⁹ documents have one token each. Preparing them takes a minute or two and 11 GB, which stay in TEXT_WORK if that
names a folder.
"""

import os
import re
import subprocess
import sys
import tempfile
import tracemalloc
import types
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
from harness import drain, figure, medians, row, seconds

import batchline as bl
from batchline import text

LENGTH, BATCH, EOS = 4096, 32, 50256


def sections():
    if not (files := sorted(Path(os.environ["TEXT"]).rglob("*.rst")) if "TEXT" in os.environ else []):
        sys.exit("set TEXT to a folder of .rst files, such as a checkout of python/peps")
    return [part for file in files for part in re.split(r"\n\n(?=.+\n[=-]{4,}\n)", file.read_text())]


def tokenizer():
    return tokenizers.Tokenizer.from_pretrained("openai-community/gpt2")


def real_documents(folder):
    return text.Documents(sections(), tokenizer=tokenizer(), eos=EOS, cache_dir=folder)


def corpus(folder, count):
    """The prefix of token files with that many real documents."""
    if not (folder / f"{count}.idx").exists():
        documents = [tokens.astype(np.uint16) for tokens in real_documents(folder)]
        drawn = np.random.default_rng(0).integers(len(documents), size=count)
        text.Documents([documents[number] for number in drawn], dtype="uint16").save(folder / str(count))
    return folder / str(count)


def tokens_per_second(loader, steps):
    def run():
        batches = iter(loader)
        next(batches)
        return steps * BATCH * LENGTH / seconds(lambda: drain(next(batches) for _ in range(steps)))

    return run


def megatron_rows(prefix, restart):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
        from megatron.core.datasets.indexed_dataset import IndexedDataset
        from megatron.core.datasets.utils import Split

    theirs, ours = IndexedDataset(str(prefix)), text.Documents(prefix)
    assert len(theirs) == len(ours) and all(np.array_equal(theirs[n], ours[n]) for n in range(0, len(ours), 97))
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        tokenizer=types.SimpleNamespace(eod=EOS, vocab_size=EOS + 1, unique_identifiers={}),
        reset_position_ids=restart,
        reset_attention_mask=False,
        eod_mask_loss=restart,
        create_attention_mask=False,
    )
    return GPTDataset(theirs, str(prefix), np.arange(len(theirs), dtype=np.int32), None, Split.train, config)


def rows(folder):
    from torch.utils.data import DataLoader

    prefix = corpus(folder, 300_000)
    ours = {"packed": text.Sequences(text.Documents(prefix), LENGTH), "windows": bl.Tokens(f"{prefix}.bin", LENGTH)}
    theirs = {"Megatron": megatron_rows(prefix, True), "plain Megatron": megatron_rows(prefix, False)}
    runs = {}
    for workers in (0, 2):
        for name, dataset in ours.items():
            loader = bl.DataLoader(dataset, BATCH, True, seed=0, num_workers=workers, output="torch")
            runs[name, workers] = tokens_per_second(loader, 600)
        for name, dataset in theirs.items():
            runs[name, workers] = tokens_per_second(DataLoader(dataset, BATCH, num_workers=workers), 20)
    # A loop holds one batch while the next is written.
    arrays = np.empty((2, 3, BATCH, LENGTH), np.int64)
    runs["fill", 0] = lambda: 600 * BATCH * LENGTH / seconds(lambda: drain(arrays[n % 2].fill(n) for n in range(600)))
    found = medians(runs)
    print({key: figure(value) for key, value in found.items()}, file=sys.stderr)
    best = {name: max(found[name, 0], found[name, 2]) for name in ours | theirs}
    for work, mine, peer, rate in [
        ("shuffled packed rows, tokens/s", best["packed"], "Megatron's `GPTDataset`", best["Megatron"]),
        ("the same", best["packed"], "`GPTDataset` with positions that do not restart", best["plain Megatron"]),
        ("the same", best["packed"], "`Tokens`, which writes one array", best["windows"]),
        ("the same", best["packed"], "one core filling three arrays with a constant", found["fill", 0]),
        ("the same, with no workers", found["packed", 0], "that same filling", found["fill", 0]),
    ]:
        row(work, figure(mine), f"{peer}: {figure(rate)}", mine / rate)


def growth(folder):
    loaders, peaks = {}, {}
    for count in (30_000, 300_000):
        loaders[count] = bl.DataLoader(
            text.Sequences(text.Documents(corpus(folder, count)), LENGTH), BATCH, True, seed=0
        )
    rates = medians({count: tokens_per_second(loader, 60) for count, loader in loaders.items()}, 25)
    for count, loader in loaders.items():
        tracemalloc.start()
        loader.batch(7)
        peaks[count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    found = [f"{figure(1e6 * BATCH * LENGTH / rates[n])} µs, {figure(peaks[n] / 1e6)} MB" for n in loaders]
    row("a batch, from 30,000 documents; from 300,000", "; ".join(found))


def planning(folder):
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    real = real_documents(folder)
    lengths = np.random.default_rng(0).choice(real.lengths, 10**6)
    offsets = np.append(0, np.cumsum(lengths))
    tokens = np.ones(offsets[-1], np.uint8)
    tokens[offsets[1:] - 1] = 0
    tokens.tofile(folder / "million.bin")
    documents = text.Documents(folder / "million.bin", eos=0, dtype="uint8", cache_dir=folder)
    column = pa.ListArray.from_arrays(offsets.astype(np.int32), tokens)
    table, made = datasets.Dataset(pa.table({"input_ids": column}), fingerprint="0"), {}

    def ours():
        made["ours"] = text.Sequences(documents, LENGTH, seed=int.from_bytes(os.urandom(8)))  # never cached

    def trl():
        made["TRL"] = pack_dataset(table, LENGTH, "bfd_split")

    mine, theirs = medians({"ours": partial(seconds, ours)})["ours"], seconds(trl)
    row(
        "planning rows for 10⁶ documents, s",
        figure(mine),
        f"TRL's `pack_dataset`, once: {figure(theirs)}",
        theirs / mine,
    )
    full = {name: f"{100 * offsets[-1] / (len(rows) * LENGTH):.2f}" for name, rows in made.items()}
    row("how full those rows are, %", full["ours"], f"TRL: {full['TRL']}")


def fullness(folder):
    whole = [file.read_text() for file in sorted(Path(os.environ["TEXT"]).rglob("*.rst"))]
    files = text.Documents(whole, tokenizer=tokenizer(), eos=EOS, cache_dir=folder)
    for name, documents in [("the sections themselves", real_documents(folder)), ("whole files", files)]:
        packed = {length: text.Sequences(documents, length) for length in (512, 4096, 32768)}
        full = [f"{100 - 100 * rows.padding_tokens / (len(rows) * length):.2f}" for length, rows in packed.items()]
        row(f"how full rows of 512, 4,096 and 32,768 are of {name}, %", "; ".join(full))


def tokenizing(folder):
    texts = sections()
    pq.write_table(pa.table({"text": texts}), folder / "text.parquet")
    table, count = bl.Table(folder / "text.parquet"), int(real_documents(folder).lengths.sum())

    # A tokenizer remembers words, so each round has a new one. Ours includes starting the workers and the cache.
    def ours():
        encoder = tokenizer()
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            return count / seconds(lambda: text.Documents(table, tokenizer=encoder, eos=EOS, cache_dir=cache))

    def theirs():
        encoder = tokenizer()
        parts = (encoder.encode_batch_fast(texts[n : n + 1000]) for n in range(0, len(texts), 1000))
        return count / seconds(lambda: drain(encoding.ids for part in parts for encoding in part))

    mine, peer = medians({"ours": ours, "theirs": theirs}, warm_up=False).values()
    row("tokenizing into the cache, tokens/s", figure(mine), f"`encode_batch_fast`: {figure(peer)}", mine / peer)


RESUME = """
import re, sys, time
start = time.perf_counter()
import batchline as bl
from batchline import text
documents = text.Documents(sys.argv[1] + "/billion.bin", eos=0, dtype="uint8", cache_dir=sys.argv[1])
rows = text.Sequences(documents, 64)
loader = bl.DataLoader(rows, 32, True, seed=0, rank=3, world_size=8)
loader.load_state_dict(loader.state_dict() | {"position": len(rows) * 9 // 10})
assert next(iter(loader))["input_ids"].shape == (32, 64) and len(documents) == 10**9
print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def billion(folder):
    if not (folder / "billion.bin").exists():
        with open(folder / "billion.bin", "wb") as file:
            file.truncate(10**9)
    command = [sys.executable, "-c", RESUME, folder]
    found = [list(map(float, subprocess.check_output(command).split())) for _ in range(6)]
    time, kilobytes = np.median(found[1:], 0)
    work = "a new process opens 10⁹ prepared documents, and resumes at 90 %"
    row(work, f"{figure(time)} s, {figure(kilobytes * 1024 / 1e6)} MB at its peak")


PARTS = {part.__name__: part for part in (rows, growth, planning, fullness, tokenizing, billion)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for name in sys.argv[1:] or PARTS:
            PARTS[name](Path(os.environ.get("TEXT_WORK", temporary)))
