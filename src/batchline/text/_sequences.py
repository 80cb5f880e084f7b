"""Rows of one length, packed from documents."""

import operator
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from batchline._errors import EmptyError, choice, integer
from batchline._native.core import empty
from batchline._native.text import LONGEST_ROW, WINDOW, Packing, finish_rows, pieces_of, plan
from batchline._sources.dataset import BuiltinDataset, DatasetSource
from batchline._sources.layout import ChunkLayout
from batchline._sources.protocol import Source
from batchline._types import Indices
from batchline._workers.block_pass import BlockPass
from batchline._workers.prepared import Block, Prepared, prepare
from batchline.text._corpus import GROUP_TOKENS, Corpus, CorpusLayout, folder_for
from batchline.text._documents import Documents

_WINDOWS_IN_BLOCK = 32
_PLAN_TYPES: dict[str, np.dtype] = {
    "order": np.dtype(np.uint16),
    "rows": np.dtype(np.int64),
    "totals": np.dtype(np.int64),
}
_SMALL_PLAN = 2**16  # documents and rows


class Sequences(BuiltinDataset):
    """Rows of one length, packed from documents.

    A sample is a dict of three `int64` arrays: `input_ids`; `position_ids`, which restart with each document or piece
    of one; and unshifted `labels`, which are -100 at each piece's first token and on padding. Unless you ask to
    truncate, every token is in exactly one row.

    Args:
        documents: The `Documents` to pack.
        length: The number of tokens in a row.
        packing: `"best_fit"` cuts only documents that are longer than a row, and pads what is left over. `"concat"`
            joins documents end to end and cuts anywhere.
        overlong: What `"best_fit"` does with a document that is longer than a row: `"split"` it over rows,
            `"truncate"` it, or raise an `"error"`.
        pad: The token that fills the rest of a row.
        seed: Varies which documents share a row. The loader's own seed orders the rows.
    """

    def __init__(
        self,
        documents: Documents,
        length: int,
        *,
        packing: str = "best_fit",
        overlong: str = "split",
        pad: int = 0,
        seed: int = 0,
    ) -> None:
        if not isinstance(documents, Documents):
            raise TypeError(f"Sequences takes Documents, not {type(documents).__name__}: pass text.Documents(source)")
        self._corpus = documents._corpus
        self._length = integer("length", length, 1, LONGEST_ROW)
        self._pad = integer("pad", pad, -(2**63), 2**63 - 1)
        choice("packing", packing, "best_fit", "concat")
        choice("overlong", overlong, "split", "truncate", "error")
        if packing == "concat" and overlong != "split":
            raise ValueError(f'packing="concat" cuts documents anywhere, so it cannot go with overlong={overlong!r}')
        if not self._corpus.offsets[-1]:
            raise EmptyError(f"there is no token to pack: all {len(documents)} documents are empty")
        self._plan = _planned(self._corpus, self._length, packing, overlong, integer("seed", seed, 0, 2**64 - 1))

    @property
    def dropped_tokens(self) -> int:
        """How many tokens `overlong="truncate"` has cut off."""
        return int(self._plan["totals"][1::2].sum())

    @property
    def padding_tokens(self) -> int:
        """How many places in all the rows are padding."""
        return len(self) * self._length - int(self._corpus.offsets[-1]) + self.dropped_tokens

    def __len__(self) -> int:
        return len(self._plan["rows"]) // 3

    def __getitem__(self, index: int) -> dict[str, Indices]:
        return Sequences.__getitems__(self, [index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[dict[str, Indices]]:
        batch = self._read(np.array(list(map(operator.index, indices)), np.int64), np.empty)
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def __getbatch__(self, indices: ArrayLike) -> dict[str, Indices]:
        rows = np.asarray(indices)
        if rows.ndim != 1 or (rows.dtype.kind not in "iu" and rows.size):
            raise TypeError(f"indices must be a row of integers, not {rows.dtype} of shape {rows.shape}")
        return self._read(rows, empty)

    def describe(self, index: int) -> str:
        """Which tokens of which documents a row holds, by file and row."""
        corpus, told = self._corpus, []
        for place, document, start, count in self._pieces(np.array([operator.index(index)])).tolist():
            what = "is padding"
            if document >= 0:
                what = f"from token {start - corpus.offsets[document]} of {corpus.describe(document)}"
            told.append(f"[{place}:{place + count}] {what}")
        return "; ".join(told)

    def __repr__(self) -> str:
        counts = f"{self.padding_tokens:,} tokens of padding and {self.dropped_tokens:,} dropped"
        return f"<Sequences: {len(self):,} rows of {self._length}, with {counts}>"

    def _pieces(self, rows: Indices) -> Indices:
        return pieces_of(self._corpus.offsets, self._plan["order"], self._plan["rows"], rows, self._length)

    def _read(self, rows: Indices, allocate: Callable[[tuple[int, int], type], np.ndarray]) -> dict[str, Indices]:
        corpus, pieces, shape = self._corpus, self._pieces(rows), (len(rows), self._length)
        ids, positions, labels = out = [allocate(shape, np.int64) for _ in range(3)]
        corpus.tokens.copy(pieces, out)
        if corpus.labels is not None:
            corpus.labels.copy(pieces, [labels])
        finish_rows(pieces, self._pad, out)
        return {"input_ids": ids, "position_ids": positions, "labels": labels}

    def _group_counts(self) -> Indices:
        """A group is whole windows, since the rows of a window lie all over its tokens."""
        rows = self._plan["totals"][::2]
        groups = (np.cumsum(rows) - rows) * self._length // GROUP_TOKENS
        return np.add.reduceat(rows, np.flatnonzero(np.diff(groups, prepend=-1)))

    def _layout(self) -> ChunkLayout:
        return CorpusLayout(self._corpus.tokens, len(self), self._group_counts, self._pieces)

    def _as_source(self) -> Source:
        return DatasetSource(self, self.describe, self._layout, runs_user_code=False)


def _planned(corpus: Corpus, length: int, packing: str, overlong: str, seed: int) -> Prepared:
    offsets, step = corpus.offsets, _WINDOWS_IN_BLOCK * WINDOW
    kind = Packing.CONCAT if packing == "concat" else Packing.TRUNCATE if overlong == "truncate" else Packing.SPLIT

    def plan_block(block: int) -> Block:
        if overlong == "error" and (lengths := np.diff(offsets[block * step : (block + 1) * step + 1])).max() > length:
            place = int((lengths > length).argmax())
            raise ValueError(
                f"{corpus.describe(block * step + place)} has {lengths[place]} tokens, more than a row of {length}; "
                'overlong="split" or "truncate" would cut it'
            )
        made = plan(offsets, block * _WINDOWS_IN_BLOCK, (block + 1) * _WINDOWS_IN_BLOCK, length, kind, seed)
        return dict(zip(_PLAN_TYPES, made, strict=True))

    key = corpus.key and repr((corpus.key, length, packing, overlong, seed))
    folder = folder_for(key, corpus.cache_dir, small=len(offsets) + offsets[-1] // length < _SMALL_PLAN)
    return prepare(folder, _PLAN_TYPES, BlockPass("Planning rows", -(-(len(offsets) - 1) // step), plan_block))
