"""What HDF5 and Zarr share: which rows make a chunk, AnnData's sparse groups, and a chunk's form in the cache."""

import abc
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from batchline._errors import FormatError
from batchline._formats.array_reader import ArrayReader, check_sparse
from batchline._formats.protocol import ChunkPlace, ChunkReader, Format, Scan, Span
from batchline._io.cache import EntryWriter
from batchline._io.file import File
from batchline._types import Indices, Sample

SMALL_CHUNK = 2**19
_LARGE_CHUNK = 2**28  # more rows than this are cut apart, though each part then unpacks the same stored chunks
_MOST_BYTES = 2**32
_MOST_LISTED = 50
_OPEN_BYTES, _FEWEST_LANES, _MOST_LANES = 2**29, 16, 64  # of the shuffle in `_order.chunks`


class Member(NamedTuple):
    """An array as it is stored."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] | None


class ArrayFormat(Format):
    """A span's `start` and `stop` count rows. A subclass calls `set_up` before anything else is used."""

    suffix, settings = "data", "1"

    def __init__(self, label: str) -> None:
        self.label = label  # for messages

    @abc.abstractmethod
    def read(self, place: ChunkPlace, member: str, start: int, stop: int) -> np.ndarray:
        """These rows of the array itself, which is the member "", or of a member of its sparse group."""

    def set_up(
        self, node: Sample, is_group: Callable[[Sample], bool], describe: Callable[[str, Sample], Member]
    ) -> None:
        """`node` is the library's array or group. Both libraries give theirs the same few members."""
        if not is_group(node):
            self.members = {"": describe("", node)}
            self.shape, dtype, _ = self.members[""]
        elif (kind := sparse_kind(node)) == "csr":
            self.members = {name: describe(name, node[name]) for name in ("indptr", "indices", "data")}
            self.shape = tuple(map(int, node.attrs.get("shape", node.attrs.get("h5sparse_shape"))))
            check_sparse(self.label, self.shape, dtype := self.members["data"].dtype)
            starts, columns, values = self.members.values()
            whole = starts.dtype.kind in "iu" and columns.dtype.kind in "iu" and len(values.shape) == 1
            if not whole or starts.shape != (self.shape[0] + 1,) or columns.shape != values.shape:
                raise FormatError(f"{self.label} is damaged: its indptr, indices and data do not suit {self.shape}")
        elif kind:
            raise FormatError(
                f"{self.label} is stored by column (CSC), so each row would take a pass over all of it. Save it again "
                "as CSR, as after adata.X = adata.X.tocsr()"
            )
        else:
            raise FormatError(f"{self.label} is not one array, so add a name to the path; {listing(node, is_group)}")
        self.is_sparse = "" not in self.members
        self.dtype = dtype if dtype.hasobject else dtype.newbyteorder("=")
        if not self.shape:
            raise FormatError(f"{self.label} is a single value, and has no rows")
        if dtype.hasobject and (len(self.shape) > 1 or dtype.kind not in "OT"):
            raise FormatError(f"{self.label} has values of varying size, and of those only a list of strings is read")
        sizes = [dtype.itemsize * math.prod(chunks or ()) for _, dtype, chunks in self.members.values()]
        if max(*sizes, self.dtype.itemsize * math.prod(self.shape[1:])) > _MOST_BYTES:
            raise FormatError(f"{self.label} has a row or a chunk past the limit of {_MOST_BYTES >> 30} GiB")
        self._stored_bytes = sum(sizes)

    @property
    def row_bytes(self) -> int:
        if self.is_sparse:
            return 8 + self.members["data"].shape[0] * (4 + self.dtype.itemsize) // max(self.shape[0], 1)
        return 32 if self.dtype.hasobject else max(self.dtype.itemsize * math.prod(self.shape[1:]), 1)

    def chunk_rows(self, least: int = 1) -> int:
        """How many rows are decoded together. The order of a shuffle depends on it.

        Small stored chunks are joined, as each of ours costs a file, but 128 are kept so that a shuffle mixes well.
        A sparse matrix that can be open all at once has a chunk for each lane, which is as good as a full shuffle.
        """
        total, step = self.shape[0] * self.row_bytes, 1
        size = min(total // 128, max(SMALL_CHUNK, total // 2**14), 2**24)
        if self.is_sparse and total <= _OPEN_BYTES:
            return max(-(-self.shape[0] // _FEWEST_LANES), least)
        if self.is_sparse:  # its stored chunks do not end with rows, so those at the edges are unpacked twice
            size = max(size, min(4 * self._stored_bytes, _OPEN_BYTES // _MOST_LANES), min(self._stored_bytes, 2**26))
        elif chunks := self.members[""].chunks:
            step = max(min(chunks[0], _LARGE_CHUNK // self.row_bytes), 1)
        else:
            size = max(size, SMALL_CHUNK)
        return max(max(size // self.row_bytes, least) // step, 1) * step

    def may_read_in_place(self, url: str) -> bool:
        return False

    def scan(self, file: File) -> Scan:
        """Only ties the array to this version of the file; its chunks follow from its shape."""
        return Scan([Span(self.shape[0], size=1)])

    def unpack(self, place: ChunkPlace, out: EntryWriter) -> tuple[int, bytes]:
        start, stop = place.span.start, place.span.stop
        if self.is_sparse:
            arrays = self._sparse_rows(place, start, stop)
        elif self.dtype.hasobject:
            texts = [each.encode() if isinstance(each, str) else each for each in self.read(place, "", start, stop)]
            arrays = [np.cumsum([0, *map(len, texts)], dtype=np.int64), np.frombuffer(b"".join(texts), np.uint8)]
        else:
            arrays = [_in_type(self.read(place, "", start, stop), self.dtype)]
        out.expect(sum(array.nbytes for array in arrays) + 1)
        out.write(*(array.reshape(-1).view(np.uint8).data for array in arrays), b"\0")  # an empty file cannot be mapped
        return stop - start, json.dumps([array.nbytes for array in arrays]).encode()

    def _sparse_rows(self, place: ChunkPlace, start: int, stop: int) -> list[np.ndarray]:
        starts = self.read(place, "indptr", start, stop + 1).astype(np.int64)
        first, last = int(starts[0]), int(starts[-1])
        if (np.diff(starts, prepend=0) < 0).any() or last > self.members["data"].shape[0]:
            raise FormatError("it is damaged: its indptr is out of order or out of range")
        if (last - first) * (4 + self.dtype.itemsize) > _MOST_BYTES:
            raise FormatError(f"they hold more than the limit of {_MOST_BYTES >> 30} GiB")
        columns, values = (self.read(place, name, first, last) for name in ("indices", "data"))
        if len(columns) and not 0 <= columns.min() <= columns.max() < self.shape[1]:
            raise FormatError(f"it is damaged: one of its indices is outside the {self.shape[1]} columns")
        return [starts - first, _in_type(columns, np.dtype(np.int32)), _in_type(values, self.dtype)]

    def reader(self, starts: Indices) -> ChunkReader:
        return ArrayReader(starts, self.label, self.shape[1:], self.dtype, self.is_sparse)


def _in_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if not dtype.names:
        return np.ascontiguousarray(values, dtype)
    result = np.zeros(values.shape, dtype)  # so that the gaps between its fields are always the same
    for name in dtype.names:
        result[name] = values[name]
    return result


def sparse_kind(group: Sample) -> str | None:
    """ "csr" or "csc" for a group that AnnData wrote for such a matrix."""
    attributes: Mapping[str, object] = group.attrs
    kind = str(attributes.get("encoding-type", attributes.get("h5sparse_format")))
    return next((each for each in ("csr", "csc") if each in kind), None)


def listing(group: Sample, is_group: Callable[[Sample], bool]) -> str:
    """The arrays in a group, in words."""

    def walk(group: Sample, prefix: str) -> Iterator[str]:
        for name in sorted(group.keys()):
            if (node := group.get(name)) is None:  # a link that leads nowhere
                continue
            if not is_group(node):
                yield from [f"{prefix}{name} {node.shape}"] if getattr(node, "shape", None) else []
            elif sparse_kind(node):
                yield f"{prefix}{name} (sparse)"
            elif prefix.count("/") < 6:  # links may form a loop
                yield from walk(node, f"{prefix}{name}/")

    found = list(itertools.islice(walk(group, ""), _MOST_LISTED + 1))
    more = ", …" * (len(found) > _MOST_LISTED)
    return f"its arrays are {', '.join(found[:_MOST_LISTED])}{more}" if found else "no array can be listed in it"
