"""A corpus from a dataset of texts or of tokens, which one pass copies into the cache."""

import contextlib
import hashlib
import warnings
from collections.abc import Iterator, Mapping

import numpy as np

from batchline._errors import EmptyError
from batchline._native.text import IGNORED
from batchline._sources.dataset import Dataset, as_source
from batchline._sources.identity import stored_identity
from batchline._sources.look_ahead import LookAhead
from batchline._sources.protocol import Source, describe_index
from batchline._types import Indices, Sample
from batchline._workers.block_pass import BlockPass
from batchline._workers.prepared import Block, prepare
from batchline.text._corpus import CacheDir, Corpus, PreparedTokens, folder_for
from batchline.text._tokenizer import TextEncoder

# A pass has about this many blocks, so that it is spread evenly, within these limits on a block's documents.
_BLOCKS, _LEAST_DOCUMENTS, _MOST_DOCUMENTS = 256, 4, 2048
_CHARACTERS_AT_ONCE = 2**18  # a tokenizer's results take a hundred times the memory of our arrays
_LABEL_TYPE = np.dtype(np.int32)


def corpus_from_samples(
    dataset: Dataset,
    encoder: TextEncoder | None,
    column: str,
    eos: int | None,
    dtype: np.dtype | None,
    cache_dir: CacheDir,
) -> Corpus:
    if not len(source := as_source(dataset)):
        raise EmptyError("there is no document: the source is empty")
    if dtype is None:
        narrow = encoder is not None and max(encoder.vocabulary or 2**31, (eos or 0) + 1) <= 2**16
        dtype = np.dtype(np.uint16 if narrow else np.int32)
    if eos is not None and eos > np.iinfo(dtype).max:
        raise ValueError(f"eos={eos} does not fit the dtype {dtype}")
    reader = _SampleReader(source, encoder, column, eos, dtype)
    # A list of tokens is in memory already, and copying it takes no longer than telling whether it is in the cache.
    listed = isinstance(dataset, list | tuple)
    in_memory = listed and encoder is None and cache_dir is None
    key = None
    if encoder is not None and encoder.identity is None:
        problem = "the tokenizer cannot be pickled, so it cannot be told from another"
        warnings.warn(f"{problem}: its tokens are kept in memory, and not in the cache", stacklevel=3)
    elif not in_memory:
        slow = not listed and source.runs_user_code
        identity = stored_identity(dataset) or reader.content_identity("processes" if slow else None)
        key = repr((identity, encoder and encoder.identity, column, eos, dtype.str, reader.block_size))
    types = {"offsets": np.dtype(np.int64), "tokens": dtype} | ({"labels": _LABEL_TYPE} if reader.has_labels else {})
    title = "Reading documents" if encoder is None else "Tokenizing"
    backend = None if listed and encoder is None else "processes"
    work = BlockPass(title, reader.blocks, reader.tokens, backend, look_ahead=reader.look_ahead)
    prepared = prepare(folder_for(key, cache_dir, small=False), types, work)
    labels = PreparedTokens(prepared, "labels") if reader.has_labels else None
    return Corpus(prepared, PreparedTokens(prepared, "tokens"), labels, key, cache_dir, _SamplePlaces(source))


class _SamplePlaces:
    """A pickled copy leaves the source behind, which workers have no other use for."""

    def __init__(self, source: Source | None = None) -> None:
        self._source = source

    def __reduce__(self) -> tuple[object, ...]:
        return _SamplePlaces, ()

    def __call__(self, document: int) -> str:
        return (self._source is not None and self._source.describe(document)) or f"document {document}"


class _SampleReader:
    """Reads and checks the samples, a block at a time."""

    def __init__(
        self, source: Source, encoder: TextEncoder | None, column: str, eos: int | None, dtype: np.dtype
    ) -> None:
        self._source, self._encoder, self._column, self._eos, self._dtype = source, encoder, column, eos, dtype
        self._ending = np.array([eos or 0])
        self.block_size = min(max(len(source) // _BLOCKS, _LEAST_DOCUMENTS), _MOST_DOCUMENTS)
        self.blocks = -(-len(source) // self.block_size)
        self.has_labels = encoder is None and _has_labels(self._read(0))

    def content_identity(self, backend: str | None) -> str:
        work = BlockPass("Checking the cache", self.blocks, self._hash, backend, look_ahead=self.look_ahead)
        return hashlib.blake2b(b"".join(work.results())).hexdigest()

    def look_ahead(self, first: int) -> LookAhead | None:
        if (layout := self._source.layout()) is None or not layout.cached:
            return None
        return LookAhead(layout, (np.array(self._indices(block)) for block in range(first, self.blocks)))

    def _hash(self, block: int) -> bytes:
        if self._encoder is None:
            parts = [array.tobytes() for array in self.tokens(block).values()]
        else:
            parts = [text.encode(errors="surrogatepass") for text in self._texts(self._indices(block))]
        return hashlib.sha256(np.array([len(parts), *map(len, parts)]).tobytes() + b"".join(parts)).digest()

    def tokens(self, block: int) -> Block:
        indices = self._indices(block)
        samples = self._samples(indices) if self._encoder is None else self._encoded(self._encoder, indices)
        documents = [self._document(sample, index) for sample, index in zip(samples, indices, strict=True)]
        offsets = np.cumsum([0, *(len(tokens) for tokens, _ in documents)])
        tokens, labels = zip(*documents, strict=True)
        found = {
            "offsets": offsets[block > 0 :],
            "tokens": self._joined("token", tokens, self._dtype, offsets, indices),
        }
        if self.has_labels:
            found["labels"] = self._joined("label", labels, _LABEL_TYPE, offsets, indices)
        return found

    def _indices(self, block: int) -> range:
        return range(block * self.block_size, min((block + 1) * self.block_size, len(self._source)))

    def _name(self, index: int) -> str:
        return f"the document at {describe_index(self._source, index)}"

    def _read(self, index: int) -> Sample:
        try:
            return self._source.read(index)
        except Exception as error:
            error.add_note(f"while reading {self._name(index)}")
            raise

    def _samples(self, indices: range) -> list[Sample]:
        if self._source.read_samples is not None:
            with contextlib.suppress(Exception):  # reading one by one finds the sample, and names it
                return self._source.read_samples(list(indices))
        return list(map(self._read, indices))

    def _field(self, sample: Sample, key: str, index: int) -> Sample:
        if not isinstance(sample, Mapping):
            return sample
        if key not in sample:
            advice = "name it with column=" if self._encoder else "text needs a tokenizer, and other keys column="
            raise ValueError(f"{self._name(index)} has no {key!r}, but only {list(sample)}; {advice}")
        return sample[key]

    def _texts(self, indices: range) -> list[str]:
        texts = [
            self._field(sample, self._column, n) for sample, n in zip(self._samples(indices), indices, strict=True)
        ]
        for text, index in zip(texts, indices, strict=True):
            if not isinstance(text, str):
                found = "null" if text is None else f"{type(text).__name__}, {text!r:.40}"
                raise TypeError(f"the text of {self._name(index)} must be a string, but is {found}")
        return texts

    def _encoded(self, encoder: TextEncoder, indices: range) -> Iterator[Sample]:
        texts, first, size = self._texts(indices), 0, 0
        for stop, text in enumerate(texts, 1):
            if (size := size + len(text)) >= _CHARACTERS_AT_ONCE or stop == len(texts):
                yield from self._encode(encoder, texts[first:stop], indices[first:stop])
                first, size = stop, 0

    def _encode(self, encoder: TextEncoder, texts: list[str], indices: range) -> list[Sample]:
        try:
            return encoder.encode(texts)
        except Exception as error:
            for text, index in zip(texts, indices, strict=True):
                try:
                    encoder.encode([text])
                except Exception:
                    error.add_note(f"while tokenizing {self._name(index)}")
                    break
            raise

    def _document(self, sample: Sample, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Its tokens and its labels."""
        key = "input_ids" if self._column == "text" else self._column
        tokens = labels = self._integers("tokens", self._field(sample, key, index), index)
        if _has_labels(sample) != self.has_labels:
            raise ValueError(f"{self._name(index)} has {'no ' * self.has_labels}labels, unlike the first document")
        if self.has_labels:
            labels = self._integers("labels", sample["labels"], index, len(tokens))
        if isinstance(sample, Mapping) and sample.get("attention_mask") is not None:
            real = self._integers("attention_mask", sample["attention_mask"], index, len(tokens), "iub") != 0
            tokens, labels = tokens[real], labels[real]
        if self._eos is not None:
            tokens = np.concatenate([tokens, self._ending], dtype=np.int64, casting="unsafe")
        return tokens, labels

    def _integers(self, name: str, given: Sample, index: int, length: int = -1, kinds: str = "iu") -> np.ndarray:
        if isinstance(given, str):
            raise TypeError(f"{self._name(index)} is text, which needs a tokenizer")
        try:
            array = np.asarray(given)
        except ValueError:  # its lists are ragged
            array = np.asarray(None)
        if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
            raise TypeError(f"the {name} of {self._name(index)} must be a flat list of integers, not {given!r:.80}")
        if 0 <= length != len(array):
            raise ValueError(f"{self._name(index)} has {length} tokens, but {len(array)} in its {name}")
        return array

    def _joined(
        self, name: str, arrays: tuple[np.ndarray, ...], dtype: np.dtype, offsets: Indices, indices: range
    ) -> np.ndarray:
        joined = np.concatenate(arrays, dtype=np.int64, casting="unsafe")
        wrong = (joined < 0) | (joined > np.iinfo(dtype).max)
        if (wrong := wrong & (joined != IGNORED) if name == "label" else wrong).any():
            number = int(offsets.searchsorted(wrong.argmax(), "right")) - 1
            place = wrong.argmax() - offsets[number]
            raise ValueError(
                f"{name} {place} of {self._name(indices[number])} is {arrays[number][place]}, which does not fit the "
                f"dtype {dtype}: {name}s lie in 0 … {np.iinfo(dtype).max}"
            )
        return joined.astype(dtype)


def _has_labels(sample: Sample) -> bool:
    return isinstance(sample, Mapping) and "labels" in sample
