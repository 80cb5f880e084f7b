"""Tables for the tests, and the formats' writers."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard


def plain_rows(count, first=0):
    """Columns that every format holds."""
    ids = range(first, first + count)
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "score": [n / 4 if n % 5 else None for n in ids],
            "text": [f"row {n} é\n" * (n % 4) if n % 7 else None for n in ids],
            "flag": [n % 3 == 0 for n in ids],
            "pair": [[n, -n] for n in ids],
            "words": [["a", str(n)][: n % 3] for n in ids],
            "meta": [{"lang": "en" if n % 2 else "de", "votes": n} for n in ids],
        }
    )


def write_parquet(table, path, rows=10, **options):
    pq.write_table(table, path, row_group_size=rows, **options)


def write_arrow(table, path, rows=10, stream=False, **options):
    new = pa.ipc.new_stream if stream else pa.ipc.new_file
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)


def write_jsonl(table, path, pack=bytes):
    path.write_bytes(pack("".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode()))


WRITERS = {
    "parquet": write_parquet,
    "arrow": write_arrow,
    "arrows": lambda table, path: write_arrow(table, path, stream=True),
    "feather": lambda table, path: write_arrow(table, path, compression="lz4"),
    "jsonl": write_jsonl,
    "jsonl.gz": lambda table, path: write_jsonl(table, path, gzip.compress),
    "jsonl.zst": lambda table, path: write_jsonl(table, path, zstandard.compress),
    "json": lambda table, path: path.write_text(json.dumps(table.to_pylist(), indent=2)),
}


def write_parts(folder, suffix, sizes=(25, 0, 35)):
    """Gives the whole table."""
    folder.mkdir(exist_ok=True)
    whole = plain_rows(sum(sizes))
    for part, (start, size) in enumerate(zip(np.cumsum([0, *sizes]), sizes, strict=False)):
        WRITERS[suffix](whole.slice(start, size), folder / f"part-{part}.{suffix}")
    return whole


def rows_of(table):
    return table.__getitems__(list(range(len(table))))
