"""The pieces of work that `verify` gives to workers. Each reads its part of the data and says what it found."""

import contextlib
import functools
import io
import itertools
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from batchline._cli.fields import as_numbers, flatten, is_picture, picture_format
from batchline._cli.media import inspect_media, media_kind
from batchline._cli.output import explain
from batchline._cli.source import SourceSpec
from batchline._collate.fieldwise import Spec
from batchline._errors import FormatError, Skip
from batchline._formats.batch_file import ArrayLayout
from batchline._formats.codecs import PICKLES, Decoder, parse_fields, pick
from batchline._formats.images import pillow
from batchline._formats.tar.stream import read_samples
from batchline._io.locations import redact
from batchline._io.reading import open_stream
from batchline._io.shard_list import read_stats
from batchline._io.urls import Options
from batchline._sources.arrays import Arrays
from batchline._sources.dataset import Dataset, as_source
from batchline._sources.protocol import Source
from batchline._sources.shards import Shards
from batchline._transforms.crops import CenterCrop
from batchline._transforms.fieldwise import as_transform
from batchline._types import Sample

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 4096, 2**24


@dataclass(frozen=True)
class Problem:
    """With no `sample`, a whole file is bad. `sample` is a key in a shard, and otherwise an index."""

    file: str | None
    sample: str | int | None
    field: str | None
    error: str


@dataclass
class Findings:
    samples: int = 0
    problems: list[Problem] = field(default_factory=list)
    fields: Counter[str] = field(default_factory=Counter)
    unchecked: Counter[str] = field(default_factory=Counter)  # by field, the values that nothing decoded
    unopened_pickles: int = 0
    missing: set[str] = field(default_factory=set)  # why sound or video could not be decoded

    def add(self, other: "Findings") -> None:
        self.samples += other.samples
        self.problems += other.problems
        self.fields += other.fields
        self.unchecked += other.unchecked
        self.unopened_pickles += other.unopened_pickles
        self.missing |= other.missing


@dataclass(frozen=True)
class Rules:
    images: bool
    finite: bool
    media: bool

    def faults(
        self, values: dict[str, Sample], found: Findings, all_pictures: bool = False
    ) -> Iterator[tuple[str, str]]:
        """Each bad field of a decoded sample, with what is wrong. Bytes that stay undecoded are counted."""
        for name, value in values.items():
            if self.images and (is_picture(name, value) or (all_pictures and isinstance(value, bytes))):
                try:
                    _decode_picture(value)
                except (ValueError, OSError) as error:
                    yield name, explain(error)
            elif self.media and (kind := media_kind(name, value)):
                try:
                    inspect_media(kind, value, decode=True)
                except ImportError as error:
                    found.unchecked[name] += 1
                    found.missing.add(f"{kind} was not decoded: {error}")
                except ValueError as error:
                    yield name, explain(error)
            elif isinstance(value, bytes):
                found.unchecked[name] += 1
            elif isinstance(value, list) and not all(isinstance(part, int | float | str) for part in value):
                within = Findings(missing=found.missing)
                for place, part in enumerate(value):  # a list that is too long for flatten to open
                    yield from self.faults(flatten({f"{name}.{place}": part}), within)
                found.unchecked.update([name] if within.unchecked else [])
            elif self.finite and (array := as_numbers(value)) is not None and not np.isfinite(array).all():
                yield name, f"NaN or infinity in {np.count_nonzero(~np.isfinite(array)):,} of {array.size:,} values"


@functools.cache
def _whole_picture() -> CenterCrop:
    return CenterCrop(1, resize=(1, 1))


def _decode_picture(value: Sample) -> None:
    if not isinstance(value, bytes):
        value.load()
    elif picture_format(value) == "TIFF":  # may hold floats, which are whole although the crops refuse them
        pillow().open(io.BytesIO(value)).load()
    else:
        _whole_picture()(value)


class Check(Protocol):
    @property
    def size(self) -> int:
        """Its share of the progress bar."""

    def run(self) -> Findings: ...

    def after_crash(self, error: str) -> "Sequence[Check] | Problem":
        """If it kills its worker: smaller checks to find the cause with, or the problem to report."""


@contextlib.contextmanager
def _noting(found: Findings, file: str | None, sample: int | None = None) -> Iterator[None]:
    """A missing package says nothing about the data, so that ends the command."""
    try:
        yield
    except ImportError:
        raise
    except Skip:
        pass
    except Exception as error:
        found.problems.append(Problem(file, sample, None, explain(error)))


def raw_samples(url: str, options: Options) -> Iterator[dict[str, Sample] | None]:
    """A shard's samples, read from the shard itself and never from a cache. `None` says that they start over."""
    try:
        with open_stream(url, options) as reader:
            yield from read_samples(reader, url)
        return
    except FormatError as error:
        damage = error
    # A stream also refuses samples whose members lie apart, which Shards reads.
    with tempfile.TemporaryDirectory(prefix="batchline-") as cache:
        try:
            shard = Shards([url], decode=False, cache_dir=cache, storage_options=options)
            shard[0]
        except (ValueError, OSError):
            raise damage from None
        yield None
        yield from map(shard.__getitem__, range(len(shard)))


@dataclass(frozen=True)
class ShardCheck:
    """Reads a whole shard, and decodes one of `parts` shares of it. The first part answers for the file."""

    source: SourceSpec
    rules: Rules
    url: str
    expected: int | None
    part: int = 0
    parts: int = 1

    @property
    def size(self) -> int:
        return int(self.part == self.parts - 1)

    def run(self) -> Findings:
        found, whole, count, name = Findings(), Findings(), 0, redact(self.url)
        with _noting(whole, name):
            for sample in raw_samples(self.url, self.source.storage_options):
                if sample is None:
                    found, count = Findings(), 0
                    continue
                if count % self.parts == self.part:
                    self._check(sample, name, found)
                count += 1
            expected = read_stats(self.url, self.source.storage_options) if self.expected is None else self.expected
            if expected not in (None, count):
                told_by = "its _stats.json" if self.expected is None else "the shard list"
                raise FormatError(f"it has {count:,} samples, but {told_by} says {expected:,}")
        if not self.part:
            found.problems += whole.problems
        return found

    def _check(self, sample: dict[str, Sample], file: str, found: Findings) -> None:
        found.samples += 1
        key = sample.pop("__key__")
        names = [name for name in sample if name != "__url__"]
        found.fields.update(names)
        if self.source.fields:
            chosen = []
            for choice in parse_fields(self.source.fields):
                try:
                    chosen.append(pick({name: name for name in (*names, "__key__", "__url__")}, choice))
                except FormatError:
                    found.problems.append(Problem(file, key, ";".join(choice), "the sample has no such field"))
            found.unchecked.update(name for name in names if name not in chosen)
            names = [name for name in names if name in chosen]
        decoder = Decoder(None, self.source.allow_pickle)
        for name in names:
            if not decoder.allow_pickle and name.removesuffix(".gz").rpartition(".")[2] in (*PICKLES, "pth"):
                found.unopened_pickles += 1
                found.unchecked[name] += 1
                continue
            try:
                value = codec(sample[name]) if (codec := decoder.codec(name)) else sample[name]
                faults = list(self.rules.faults(flatten({name: value}), found))
            except ImportError:
                raise
            except Exception as error:
                faults = [(name, explain(error))]
            found.problems += [Problem(file, key, *fault) for fault in faults]

    def after_crash(self, error: str) -> Problem:
        return Problem(redact(self.url), None, None, error)


@dataclass(frozen=True)
class RangeCheck:
    """Some samples of an indexed dataset."""

    dataset: Dataset
    rules: Rules
    indices: range
    names: Sequence[str] | None = None
    file: str | None = None
    transform: Spec = None
    all_pictures: bool = False
    is_chunk: bool = False  # whether these samples are stored together, and so may be lost together

    @property
    def size(self) -> int:
        return len(self.indices)

    def run(self) -> Findings:
        source, transform = as_source(self.dataset), as_transform(self.transform)
        if self.is_chunk and len(self.indices) > 1 and (problem := self._lost_whole(source)):
            return Findings(0, [problem])
        found = Findings(len(self.indices))
        for start in range(0, len(self.indices), step := self._rows_at_once(source)):
            part = self.indices[start : start + step]
            for index in () if self._passes_at_once(source, part) else part:
                file = self._file(source, index)
                with _noting(found, file, index):
                    sample = source.read(index) if transform is None else transform(source.read(index))
                    faults = self.rules.faults(flatten(sample, self.names), found, self.all_pictures)
                    found.problems += [Problem(file, index, *fault) for fault in faults]
        return found

    def _rows_at_once(self, source: Source) -> int:
        with contextlib.suppress(Exception):  # which that row's own turn reports
            if not source.runs_user_code and isinstance(row := source.read(self.indices[0]), np.ndarray):
                return max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // row.nbytes))
        return _ROWS_AT_ONCE

    def _lost_whole(self, source: Source) -> Problem | None:
        """An error about one sample names it, so one that is the same at both ends is about the chunk."""
        ends = Findings()
        for index in (self.indices[0], self.indices[-1]):
            with _noting(ends, self.file):
                source.read(index)
        return ends.problems[0] if len(ends.problems) == 2 and len(set(ends.problems)) == 1 else None

    def _passes_at_once(self, source: Source, indices: range) -> bool:
        """Rows of plain numbers and text need not be looked at one by one."""
        if self.transform or source.runs_user_code or not (read := source.read_batch):
            return False
        try:
            columns = flatten(read(np.arange(indices.start, indices.stop)))
        except Exception:
            return False
        plain = all(
            isinstance(column, np.ndarray) or (isinstance(column, list) and all(type(v) is str for v in column))
            for column in columns.values()
        )
        return plain and not any(self.rules.faults(columns, Findings()))

    def _file(self, source: Source, index: int) -> str | None:
        with contextlib.suppress(Exception):
            return self.file or source.describe(index) or None
        return None

    def after_crash(self, error: str) -> "list[RangeCheck] | Problem":
        if len(self.indices) == 1:
            return Problem(self._file(as_source(self.dataset), self.indices[0]), self.indices[0], None, error)
        return [replace(self, indices=range(index, index + 1)) for index in self.indices]


def range_checks(
    dataset: Dataset, rules: Rules, size: int, names: Sequence[str] | None, file: str | None
) -> list[RangeCheck]:
    """A check for each chunk, or where there are none, for each `size` samples."""
    layout, length = as_source(dataset).layout(), len(dataset)
    chunks = layout.groups().counts.cumsum().tolist() if layout is not None and layout.chunked else []
    ranges = itertools.starmap(range, itertools.pairwise([0, *chunks])) if chunks else even_ranges(length, size or 1)
    return [RangeCheck(dataset, rules, rows, names, file, is_chunk=bool(chunks)) for rows in ranges if rows]


def even_ranges(length: int, size: int) -> list[range]:
    return [range(start, min(start + size, length)) for start in range(0, length, size)]


@dataclass(frozen=True)
class FileCheck:
    """A file of a table or of tokens, or with its `layout` a batch file."""

    source: SourceSpec
    rules: Rules
    path: str
    layout: tuple[ArrayLayout, ArrayLayout] | None = None
    size: int = 1

    def run(self) -> Findings:
        found = Findings()
        with _noting(found, name := redact(self.path)):
            dataset = self._open()
            names = self.source.field_names(dataset)
            for check in range_checks(dataset, self.rules, len(dataset), names, name):
                found.add(check.run())
        return found

    def _open(self) -> Dataset:
        if self.layout is None:
            return replace(self.source, names=(self.path,)).chunked_if_large().open().dataset
        return Arrays(*(np.fromfile(self.path, "<f4", math.prod(s), offset=o).reshape(s) for s, o in self.layout))

    def after_crash(self, error: str) -> Problem:
        return Problem(redact(self.path), None, None, error)


def check_stream(samples: Iterator[Sample], rules: Rules) -> Iterator[Findings]:
    """A stream has no way past an exception, so that is the last finding."""
    for index in itertools.count():
        found = Findings(1)
        with _noting(found, None, index):
            if (sample := next(samples, found)) is found:
                return
            found.problems += [Problem(None, index, *fault) for fault in rules.faults(flatten(sample), found)]
        if found.problems and found.problems[-1].field is None:
            last = found.problems.pop()
            yield Findings(1, [replace(last, error=f"{last.error}; the stream cannot be read past this")])
            return
        yield found
