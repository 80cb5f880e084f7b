"""A corpus from token files, local or remote, which are cut by their index or after each `eos`."""

import contextlib
import os
from collections.abc import Iterable

import numpy as np

from batchline._errors import EmptyError
from batchline._formats.find_files import find_files
from batchline._formats.megatron import document_ends
from batchline._formats.token_blocks import CHUNK_TOKENS, TokenBlocks
from batchline._formats.token_file import TOKEN_SUFFIXES, TokenFile, check_one_type, inspect_tokens, open_local
from batchline._io.file import File, LocalFile, changed_error
from batchline._io.index_file import FileVersion
from batchline._io.locations import is_remote
from batchline._io.parallel import in_parallel
from batchline._io.urls import expand_files
from batchline._sources.chunk_store import REQUESTS_AT_ONCE, ChunkStore
from batchline._types import Indices
from batchline._workers.block_pass import BlockPass
from batchline._workers.prepared import Block, Prepared, prepare
from batchline.text._corpus import CacheDir, Corpus, LocalTokens, RemoteTokens, TokenStore, folder_for

_DOCUMENTS_IN_BLOCK = 2**18
_TYPES = dict.fromkeys(("offsets", "counts"), np.dtype(np.int64))


def corpus_from_files(
    names: Iterable["str | os.PathLike[str]"], eos: int | None, dtype: np.dtype | None, cache_dir: CacheDir
) -> Corpus:
    urls = expand_files(names, None, TOKEN_SUFFIXES, _local_matches)
    remote = any(map(is_remote, urls))
    opened = in_parallel(lambda n: _OpenedFile(urls[n], dtype, cache_dir), range(len(urls)), REQUESTS_AT_ONCE * remote)
    files = [file.tokens for file in opened]
    check_one_type(files, "make one Sequences for each type, and join those with Concat")
    if uncut := next((file for file in files if file.megatron is None), None):
        _check_eos(uncut, eos)
    versions = {name: version for file in opened for name, version in file.versions.items()}
    store: TokenStore = RemoteTokens(urls, files, versions, cache_dir) if remote else LocalTokens(files)
    starts = np.cumsum([0, *(file.tokens for file in files)]).tolist()
    sizes = [(f.megatron.documents, _DOCUMENTS_IN_BLOCK) if f.megatron else (f.tokens, CHUNK_TOKENS) for f in files]
    blocks = [(n, at, min(at + step, size)) for n, (size, step) in enumerate(sizes) for at in range(0, size, step)]
    if not blocks:
        raise EmptyError(f"there is no document in {files[0].path}" + " or the other files" * (len(files) > 1))

    def cut(block: int) -> Block:
        number, first, stop = blocks[block]
        file, start = files[number], starts[number]
        if file.megatron:
            with contextlib.closing(opened[number].open(file.megatron.path)) as index:
                ends = document_ends(file.megatron, index, first, stop)
        else:
            found = store.read(start + first, start + stop) == eos
            found[-1] |= stop == file.tokens
            ends = first + 1 + np.flatnonzero(found)
        offsets = start + ends
        return {"offsets": offsets if block else np.append(0, offsets), "counts": np.array([number, len(ends)])}

    keys = [file.keys for file in opened]
    key = None if any(None in own for own in keys) else repr((eos if uncut else None, files[0].dtype.str, keys))
    small = not remote and sum(size / step for size, step in sizes) < 0.25
    work = BlockPass("Finding documents", len(blocks), cut, least_workers=REQUESTS_AT_ONCE // 2 if remote else 1)
    prepared = prepare(folder_for(key, cache_dir, small), _TYPES, work)
    corpus = Corpus(prepared, store, None, key, cache_dir, _FilePlaces([file.path for file in files], prepared))
    if eos is not None and not uncut:
        _check_eos_agrees(corpus, eos)
    return corpus


def _local_matches(path: str) -> list[str]:
    """A name may also be Megatron's prefix. What a glob matches beside token files is passed over."""
    is_prefix = not os.path.isfile(path) and os.path.isfile(f"{path}.idx")
    matches = find_files(f"{path}.bin" if is_prefix else path, TOKEN_SUFFIXES)
    return [match for match in matches if match.lower().endswith(TOKEN_SUFFIXES)] or matches


def _check_eos(file: TokenFile, eos: int | None) -> None:
    if eos is None:
        raise ValueError(f"{file.path} has no Megatron index beside it, so give eos, the token that ends each document")
    if eos > np.iinfo(file.dtype).max:
        raise ValueError(f"eos={eos} cannot occur in {file.path}, which reads as {file.dtype}; give its dtype")


def _check_eos_agrees(corpus: Corpus, eos: int) -> None:
    """An index wins over `eos`, so the user must hear of it if they plainly differ."""
    if (first := int(corpus.offsets.searchsorted(0, "right"))) < len(corpus.offsets):
        end = int(corpus.offsets[first])
        if (last := corpus.tokens.read(end - 1, end)[0]) != eos:
            raise ValueError(
                f"{corpus.describe(first - 1)} ends with {last} by the file's index, and not with eos={eos}; "
                "leave eos out to cut by the index"
            )


class _OpenedFile:
    """A token file, with the versions of all that was read to tell what it holds."""

    def __init__(self, url: str, dtype: np.dtype | None, cache_dir: CacheDir) -> None:
        self._url, self._dtype, self._cache_dir = url, dtype, cache_dir
        self.versions: dict[str, FileVersion] = {}
        self.keys: list[tuple[str, str] | None] = []  # `None` for a file whose change could go unseen
        file = self._remote(url) if is_remote(url) else LocalFile(url, url)
        self.tokens = inspect_tokens(self._noted(file), dtype, self._beside)

    def open(self, name: str) -> File:
        """A file beside it, which must be as it was."""
        if not is_remote(self._url):
            return LocalFile(name, name, self.versions[name])
        if (file := self._remote_beside(name)).version().tag != self.versions[name].tag:
            raise changed_error(name)
        return file

    def _remote(self, url: str) -> File:
        return ChunkStore([url], TokenBlocks(np.dtype(np.uint8), {}), self._cache_dir).open(0)

    def _remote_beside(self, name: str) -> File:
        base, mark, query = self._url.partition("?")
        return self._remote(f"{base.rpartition('/')[0]}/{name.rpartition('/')[2]}{mark}{query}")

    def _noted(self, file: File) -> File:
        self.versions[file.name] = version = file.version()
        self.keys.append((file.key, version.tag) if file.has_version(version) else None)
        return file

    def _beside(self, name: str) -> File | None:
        if not is_remote(self._url):
            return (file := open_local(name)) and self._noted(file)
        try:
            return self._noted(self._remote_beside(name))
        except FileNotFoundError:
            return None
        except PermissionError as error:
            # A bucket that may not be listed says this of what is absent. Only the tokens' type would be a guess.
            if self._dtype is not None:
                return None
            error.add_note("if the tokens have no such file beside them, give their dtype")
            raise


class _FilePlaces:
    def __init__(self, paths: list[str], prepared: Prepared) -> None:
        numbers, counts = prepared["counts"].reshape(-1, 2).T
        self._paths = paths
        self._starts: Indices = np.cumsum([0, *np.bincount(numbers, counts, len(paths)).astype(np.int64)])

    def __call__(self, document: int) -> str:
        file = int(self._starts.searchsorted(document, "right")) - 1
        return f"document {document - self._starts[file]} (counting from 0) of {self._paths[file]}"
