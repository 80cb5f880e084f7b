"""The file formats of `Table`, by the names that `format=` takes. This needs no Arrow until one is loaded."""

import importlib
import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from batchline._formats.table_format import TableFormat

PACKINGS = ("", ".gz", ".bz2", ".xz", ".zst", ".zstd")


class FormatEntry(NamedTuple):
    module: str
    class_name: str
    suffixes: tuple[str, ...]
    list_name: str = ""  # of the JSON file that lists a folder's files

    def load(self, allow_pickle: bool = False) -> "TableFormat":
        return getattr(importlib.import_module(self.module), self.class_name)(allow_pickle)


def _packed(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + packing for suffix in suffixes for packing in PACKINGS)


FORMATS = {
    "parquet": FormatEntry("batchline._formats.parquet", "Parquet", (".parquet", ".pq")),
    "arrow": FormatEntry("batchline._formats.arrow", "Arrow", (".arrow", ".feather", ".ipc", ".arrows"), "state.json"),
    "jsonl": FormatEntry("batchline._formats.json_lines", "JsonLines", _packed(".jsonl", ".ndjson", ".json")),
    "mds": FormatEntry("batchline._formats.mds", "Mds", (*_packed(".mds"), ".mds.br", ".mds.snappy"), "index.json"),
    "tfrecord": FormatEntry("batchline._formats.tfrecord", "TFRecord", _packed(".tfrecord", ".tfrecords", ".tfrec")),
}
CSV_SUFFIXES = _packed(".csv", ".tsv")  # CSV has no chunks, and so no `TableFormat`
SUFFIXES = CSV_SUFFIXES + tuple(suffix for entry in FORMATS.values() for suffix in entry.suffixes)
LIST_KIND = "batchline-table-list"  # the "__kind__" of what `batchline index` writes for a table


def format_by_name(path: str) -> str | None:
    if (path := re.sub(r"-\d+-of-\d+$", "", path.lower())).endswith(CSV_SUFFIXES):
        return "csv"
    return next((name for name, entry in FORMATS.items() if path.endswith(entry.suffixes)), None)
