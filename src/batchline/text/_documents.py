"""Documents of tokens, as an indexed dataset."""

import contextlib
import glob
import operator
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import DTypeLike

from batchline._errors import integer
from batchline._formats.megatron import index_bytes, megatron_type
from batchline._formats.token_file import token_type
from batchline._io.atomic import TempFile
from batchline._io.locations import local_only
from batchline._sources.adapt import as_dataset
from batchline._sources.dataset import BuiltinDataset, DatasetSource, is_indexed
from batchline._sources.layout import ChunkLayout
from batchline._sources.protocol import Source
from batchline._types import Indices
from batchline.text._corpus import GROUP_TOKENS, Corpus, CorpusLayout
from batchline.text._from_files import corpus_from_files
from batchline.text._from_samples import corpus_from_samples
from batchline.text._tokenizer import as_encoder

_SAVED_AT_ONCE = 2**22  # tokens


class Documents(BuiltinDataset):
    """Documents of tokens, from token files, from samples of tokens, or from text and a tokenizer.

    A sample is one document's tokens as `int64`, or, if it has labels, a dict of `input_ids` and `labels`. Tokenizing,
    or finding where documents end, is done once on all cores and cached. An interrupted pass goes on where it stopped.

    Args:
        source: Token files, local or remote, as a path, URL, glob, Megatron prefix or a list of them. Or an indexed
            dataset, such as a list or a `Table`, of token lists, of dicts with `input_ids` and perhaps `labels`, or,
            with a `tokenizer`, of texts or of dicts that have one.
        tokenizer: One of `transformers` or `tokenizers`, an object with `encode`, or a function from a text to tokens.
        column: The key of the text in a sample. With no tokenizer, the key of the tokens, if that is not `input_ids`.
        eos: The token that ends a document. With a tokenizer it is appended to each. Token files with no Megatron
            index are cut after it.
        dtype: The type in which tokens are stored. For files, it is needed only if they do not state it.
        cache_dir: The folder for tokens, offsets and the plans of `Sequences`. By default `$BATCHLINE_CACHE`, or else
            `~/.cache/batchline`.
    """

    def __init__(
        self,
        source: object,
        *,
        tokenizer: object = None,
        column: str = "text",
        eos: int | None = None,
        dtype: DTypeLike | None = None,
        cache_dir: "str | os.PathLike[str] | None" = None,
    ) -> None:
        eos = None if eos is None else integer("eos", eos, 0, 2**63 - 1)
        stored = None if dtype is None else token_type(dtype)
        if tokenizer is not None and _names_files(source):
            raise TypeError(
                "a path is read as token files; to tokenize a table's text, give Table(path), "
                "and for plain text files, give a list of their texts"
            )
        source = [source] if isinstance(source, str | os.PathLike) else source
        self._corpus: Corpus
        if tokenizer is None and isinstance(source, list | tuple) and source and _is_path(source[0]):
            if column != "text":
                raise ValueError(f"token files have no columns, so column={column!r} cannot be used")
            self._corpus = corpus_from_files(source, eos, stored, cache_dir)
            return
        if not is_indexed(dataset := source if isinstance(source, list | tuple) else as_dataset(source)):
            raise TypeError(f"source must be token files, or have __len__ and __getitem__: {type(source).__name__}")
        if tokenizer is None and eos is not None:
            raise ValueError("eos cuts token files, or follows a tokenized text; these documents need neither")
        encoder = None if tokenizer is None else as_encoder(tokenizer)
        self._corpus = corpus_from_samples(dataset, encoder, column, eos, stored, cache_dir)

    @property
    def lengths(self) -> Indices:
        """The number of tokens in each document."""
        return np.diff(self._corpus.offsets)

    def __len__(self) -> int:
        return len(self._corpus.offsets) - 1

    def __getitem__(self, index: int) -> Indices | dict[str, Indices]:
        corpus, index = self._corpus, self._checked(index)
        start, stop = corpus.offsets[index : index + 2].tolist()
        tokens = corpus.tokens.read(start, stop)
        return tokens if corpus.labels is None else {"input_ids": tokens, "labels": corpus.labels.read(start, stop)}

    def describe(self, index: int) -> str:
        """The file and row that a document came from."""
        return self._corpus.describe(self._checked(index))

    def save(self, prefix: "str | os.PathLike[str]") -> None:
        """Write Megatron's `prefix.bin` and `prefix.idx`. Files of those names stay until both new ones are whole."""
        corpus, prefix = self._corpus, local_only(prefix).removesuffix(".bin")
        if corpus.labels is not None:
            raise ValueError("these documents have labels, which Megatron's files cannot hold")
        dtype, total = megatron_type(corpus.tokens.dtype), int(corpus.offsets[-1])
        with contextlib.ExitStack() as cleanup:
            files, paths = [], [f"{prefix}.bin", f"{prefix}.idx"]
            for path in paths:
                files.append(TempFile(path))
                cleanup.callback(files[-1].discard)
            for piece in index_bytes(corpus.offsets, dtype):
                files[1].file.write(piece)
            for start in range(0, total, _SAVED_AT_ONCE):
                tokens = corpus.tokens.read(start, min(start + _SAVED_AT_ONCE, total))
                if (largest := tokens.max()) > np.iinfo(dtype).max:
                    document = int(corpus.offsets.searchsorted(start + tokens.argmax(), "right")) - 1
                    raise ValueError(
                        f"the token {largest} in {self.describe(document)} does not fit Megatron's {dtype}"
                    )
                files[0].file.write(tokens.astype(dtype).data)
            _publish_together(files, paths)

    def __repr__(self) -> str:
        return f"<Documents: {len(self):,} with {self._corpus.offsets[-1]:,} tokens>"

    def _checked(self, index: int) -> int:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} documents")
        return index % len(self)

    def _pieces(self, indices: Indices) -> Indices:
        starts = self._corpus.offsets[indices]
        return np.stack([0 * indices, indices, starts, self._corpus.offsets[indices + 1] - starts], 1)

    def _group_counts(self) -> Indices:
        offsets = self._corpus.offsets
        starts = offsets.searchsorted(np.arange(GROUP_TOKENS, offsets[-1], GROUP_TOKENS))
        return np.diff(starts, prepend=0, append=len(self))

    def _layout(self) -> ChunkLayout:
        return CorpusLayout(self._corpus.tokens, len(self), self._group_counts, self._pieces)

    def _as_source(self) -> Source:
        return DatasetSource(self, self.describe, self._layout, runs_user_code=False)


def _names_files(source: object) -> bool:
    if isinstance(source, list | tuple) and source:
        return all(isinstance(name, str | os.PathLike) and "." in str(name) and os.path.isfile(name) for name in source)
    return isinstance(source, str | os.PathLike)


def _is_path(value: object) -> bool:
    """In a list, a text that was given without its tokenizer must not pass for a file's name."""
    return isinstance(value, os.PathLike) or (
        isinstance(value, str) and (not any(map(str.isspace, value)) or bool(glob.glob(value)) or os.path.exists(value))
    )


def _publish_together(files: list[TempFile], paths: list[str]) -> None:
    """Two renames are not one step, so nothing slow, and no signal's exception, may come between them."""

    def publish() -> None:
        for file in files:
            file.publish(durable=False)

    with contextlib.ExitStack() as old:
        for file, path in zip(files, paths, strict=True):
            file.file.flush()
            os.fsync(file.file.fileno())
            with contextlib.suppress(FileNotFoundError):
                old.enter_context(open(path, "rb"))  # else the rename would wait until its blocks are freed
        with ThreadPoolExecutor(1) as thread:
            thread.submit(publish).result()
