"""How a SOURCE on the command line is opened."""

import os
import warnings
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from batchline._cli import media
from batchline._cli.kinds import expanded, visible
from batchline._cli.output import counted, some
from batchline._cli.user_code import Pipeline, open_object
from batchline._errors import EmptyError, require
from batchline._formats.array_paths import is_stored_array
from batchline._formats.find_files import find_files
from batchline._formats.token_file import TOKEN_SUFFIXES, inspect_tokens, token_type
from batchline._io.file import LocalFile
from batchline._io.locations import is_remote, redact
from batchline._io.urls import Options, expand_files
from batchline._sources.arrays import Arrays
from batchline._sources.batch_files import BatchFiles
from batchline._sources.dataset import BuiltinDataset
from batchline._sources.image_folder import IMAGE_SUFFIXES, ImageFolder
from batchline._sources.shards import Shards
from batchline._sources.table import Table
from batchline._sources.tokens import Tokens
from batchline._types import Sample

if TYPE_CHECKING:
    from batchline._formats.table_paths import TablePath

_TOKEN_WINDOW = 1024
_LARGE_TABLE = 2**28  # bytes in its files


@dataclass(frozen=True)
class SourceSpec:
    kind: str
    names: tuple[str, ...]
    fields: tuple[str, ...] | None = None
    allow_pickle: bool = False
    storage_options: Options = None
    options: dict[str, Sample] = field(default_factory=dict)  # the other arguments of its class

    def __str__(self) -> str:
        return some([redact(name) for name in self.names], 2)

    @property
    def files(self) -> list[str]:
        """Of arrays, tokens and media."""
        if self.kind == "tokens":
            from batchline.text._from_files import _local_matches

            return expand_files(self.names, None, TOKEN_SUFFIXES, _local_matches)
        names = [each for name in self.names for each in expanded(name)]
        suffixes = media.SUFFIXES if self.kind == "media" else (".npy",)
        return [path for name in names for path in ([name] if is_stored_array(name) else find_files(name, suffixes))]

    @property
    def tables(self) -> "list[TablePath]":
        require("pyarrow", "table")
        from batchline._formats.table_fields import Fields
        from batchline._formats.table_paths import find_tables

        return find_tables(self.names, Fields(self.fields), self.storage_options, self.options.get("format"))

    def chunked_if_large(self) -> "SourceSpec":
        """For a command that reads rows only once, and so gains nothing from having them in memory."""
        if self.kind != "table" or any(map(is_remote, self.names)):
            return self
        files = self.tables
        large = sum(file.size or os.path.getsize(file.path) for file in files) > _LARGE_TABLE
        has_chunks = {file.format for file in files} in ({"parquet"}, {"arrow"})
        return replace(self, options=self.options | {"in_memory": False}) if large and has_chunks else self

    def open(self) -> Pipeline:
        name = self.names[0]
        access: dict[str, Sample] = {"storage_options": self.storage_options, "allow_pickle": self.allow_pickle}
        match self.kind:
            case "object":
                return open_object(name)
            case "shards":
                return Pipeline(Shards(self.names, self.fields, **access))
            case "batches":
                return Pipeline(BatchFiles(name))
            case "images":
                return Pipeline(_open_images(self.names))
            case "npy" | "arrays":
                return Pipeline(Arrays(*self.files))
            case "media":
                return Pipeline(_MediaFiles(self.files))
            case "tokens":
                return Pipeline(_open_tokens(self.files, **self.options))
        return Pipeline(Table(self.names, self.fields, **access, **self.options))

    def field_names(self, dataset: object) -> tuple[str, ...] | None:
        """Names for the parts of a sample that is a tuple or a bare value."""
        if self.kind in ("npy", "arrays"):
            stems = tuple(os.path.splitext(os.path.basename(redact(path).rstrip("/")))[0] for path in self.files)
            return stems if len(set(stems)) == len(stems) else None
        if self.kind == "images":
            return ("image", "class") if isinstance(dataset, ImageFolder) else ("image",)
        return {"shards": self.fields, "batches": ("inputs", "targets"), "tokens": ("tokens",)}.get(self.kind)


class ImageFiles(BuiltinDataset):
    """Images with no classes. A sample is a file's bytes."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Sample:
        with open(self._paths[index], "rb", buffering=0) as file:
            return file.readall()

    def _describe(self, index: int) -> str:
        return self._paths[index]


class _MediaFiles(ImageFiles):
    """A sample has the file's bytes under its extension, as in a shard."""

    def __getitem__(self, index: int) -> Sample:
        return {self._paths[index].rpartition(".")[2].lower(): super().__getitem__(index)}


def _open_images(names: tuple[str, ...]) -> ImageFolder | ImageFiles:
    if len(names) == 1 and os.path.isdir(names[0]):
        loose = sum(name.lower().endswith(IMAGE_SUFFIXES) for name in visible(names[0]))
        try:
            folder = ImageFolder(names[0])
        except EmptyError:
            if not loose:
                raise
        else:
            # A preview beside the class folders is no part of the data; nor are thumbnails beside the photos.
            fewer, where = (loose, "directly in") if len(folder) > loose else (len(folder), "in the subfolders of")
            if fewer:
                warnings.warn(f"left out {counted(fewer, 'image')} {where} {names[0]}", stacklevel=1)
            if len(folder) > loose:
                return folder
    return ImageFiles(find_files([each for name in names for each in expanded(name)], IMAGE_SUFFIXES))


def _open_tokens(paths: list[str], eos: int | None = None, dtype: str | None = None) -> BuiltinDataset:
    """Documents, or windows where nothing says how the tokens are cut."""
    from batchline.text import Documents

    if eos is None and not any(map(is_remote, paths)):
        files = [inspect_tokens(LocalFile(path, path), None if dtype is None else token_type(dtype)) for path in paths]
        if not all(file.megatron for file in files):
            return Tokens(paths, min([_TOKEN_WINDOW, *(file.tokens for file in files if file.tokens)]), dtype)
    return Documents(paths, eos=eos, dtype=dtype)
