"""JSON files that list a table's files: a format's own, and ours, which has the scans too and is a stored format."""

import base64
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from batchline._errors import FormatError
from batchline._formats.table_format import ListedFile, Span, TableScan
from batchline._formats.table_registry import FORMATS, LIST_KIND
from batchline._io.exchange import RequestRefused
from batchline._io.locations import is_remote, local_path, redact
from batchline._io.reading import open_stream
from batchline._io.shard_list import join_url, read_whole_list
from batchline._io.storage_options import Options
from batchline._types import Sample

_VERSION = 1


class FileList(NamedTuple):
    format: str
    files: list[ListedFile]
    partitions: list[dict[str, str | None]]


def pack_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.remove_metadata().serialize()).decode()


def unpack_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def list_document(listed: FileList, folder: str) -> dict[str, object]:
    """Our list, for a file in `folder`. Local files are named from there, so that the two can move together."""
    schemas: dict[str, int] = {}
    entries = []
    for (url, scan, size), partition in zip(listed.files, listed.partitions, strict=True):
        assert scan is not None
        path = redact(url) if is_remote(url) else os.path.relpath(url, folder)
        entry = {
            "url": path if is_remote(url) or ":" not in path else f"./{path}",
            "size": size,
            "rows": sum(span.rows for span in scan.spans),
            "schema": schemas.setdefault(pack_schema(scan.schema), len(schemas)),
            "chunks": [list(span) for span in scan.spans],
        }
        rare = {
            "empty": [name for name, size in scan.column_bytes.items() if not size],
            "mappable": scan.mappable,
            "partition": partition,
        }
        entries.append(entry | {name: value for name, value in rare.items() if value})
    return {
        "__kind__": LIST_KIND,
        "version": _VERSION,
        "format": listed.format,
        "schemas": [*schemas],
        "files": entries,
    }


def folder_list(folder: str, options: Options, formats: Sequence[str]) -> FileList | None:
    """The list that one of these formats keeps in a folder."""
    for name in formats:
        if list_name := FORMATS[name].list_name:
            base, mark, query = folder.partition("?") if is_remote(folder) else (folder, "", "")
            try:
                found = read_list(f"{base.rstrip('/')}/{list_name}{mark}{query}", options, ours=False)
            except (FileNotFoundError, PermissionError, RequestRefused):  # the name was only a guess
                continue
            if found:
                return found
    return None


def read_list(url: str, options: Options, ours: bool = True) -> FileList | None:
    """`None` if this JSON file is no list, and so may be data."""
    name = redact(url)
    owner = next((key for key, entry in FORMATS.items() if entry.list_name == os.path.basename(name)), None)
    with open_stream(url, options) as reader:
        start = reader.read(256)
        is_ours = f'"{LIST_KIND}"'.encode() in start
        if not (ours if is_ours else owner):
            return None
        text = read_whole_list(reader, url, start)
    try:
        document = json.loads(text)
        if is_ours:
            found = _from_ours(document, name)
        elif owner and isinstance(document, dict) and (files := FORMATS[owner].load().list_files(document, name)):
            found = FileList(owner, files, [{}] * len(files))
        else:
            return None
        beside = url if is_remote(url) else os.path.abspath(local_path(url))
        return found._replace(files=[file._replace(name=join_url(beside, file.name, url)) for file in found.files])
    except FormatError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OSError, pa.ArrowException) as error:
        raise FormatError(f"{name} is damaged: it does not list the data files ({error!r})") from None


def _from_ours(document: Sample, name: str) -> FileList:
    if document["version"] != _VERSION or document["format"] not in FORMATS:
        raise FormatError(f"{name} was written by a later version of batchline; upgrade, or write the list again")
    schemas, files = list(map(unpack_schema, document["schemas"])), []
    for entry in document["files"]:
        spans = [Span(*chunk) for chunk in entry["chunks"]]
        if not all(type(number) is int and -1 <= number < 2**48 for span in spans for number in span):
            raise ValueError(f"the chunks of {entry['url']} are not whole numbers in range")
        if sum(max(span.rows, 0) for span in spans) != entry["rows"] or any(min(span[:2]) < 0 for span in spans):
            raise ValueError(f"the chunks of {entry['url']} do not add up to its rows")
        empty = dict.fromkeys(entry.get("empty", ()), 0)
        scan = TableScan(schemas[entry["schema"]], spans, b"", empty, bool(entry.get("mappable")))
        files.append(ListedFile(entry["url"], scan, int(entry["size"])))
    if not files:
        raise ValueError("it is empty")
    return FileList(document["format"], files, [dict(entry.get("partition", {})) for entry in document["files"]])
