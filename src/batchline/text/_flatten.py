"""A batch of documents as one row, for attention that takes their lengths."""

from collections.abc import Mapping, Sequence

import numpy as np

from batchline._native.text import IGNORED
from batchline._types import Batch, Indices, Sample

_KEYS = ("input_ids", "position_ids", "labels", "attention_mask")


def flatten(samples: Sequence[Sample]) -> dict[str, Batch]:
    """A `collate_fn` for token arrays, or for dicts with `input_ids` and perhaps `labels` and `position_ids`.

    It gives `input_ids`, `position_ids` and `labels` of shape (1, tokens), and the `cu_seq_lens_q`, `cu_seq_lens_k`,
    `max_length_q` and `max_length_k` that `transformers` passes to variable-length attention.

    Args:
        samples: The documents or packed rows of one batch. Tokens that an `attention_mask` hides are left out.
    """
    fields = zip(*(_fields(sample, number) for number, sample in enumerate(samples)), strict=True)
    ids, positions, labels = (np.concatenate(arrays) for arrays in fields)
    starts = np.flatnonzero(positions == 0)
    labels[starts] = IGNORED
    bounds = np.append(starts, len(ids)).astype(np.int32)
    longest = int(np.diff(bounds).max(initial=0))
    return {
        "input_ids": ids[None],
        "position_ids": positions[None],
        "labels": labels[None],
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
    }


flatten._user_code = False  # type: ignore[attr-defined]


def _fields(sample: Sample, number: int) -> tuple[Indices, Indices, Indices]:
    """A sample's tokens, positions and labels, without what its `attention_mask` hides."""
    given, place = sample if isinstance(sample, Mapping) else {"input_ids": sample}, f"sample {number} of the batch"
    if "input_ids" not in given:
        raise ValueError(f"{place} has no 'input_ids', but only {list(given)}")
    found = {name: np.asarray(given[name]) for name in _KEYS if name in given}
    for name, array in found.items():
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
            raise TypeError(f"the {name} of {place} must be a flat list of integers, not {array!r:.80}")
        if len(array) != len(found["input_ids"]):
            raise ValueError(f"{place} has {len(found['input_ids'])} tokens, but {len(array)} in its {name}")
    real = found["attention_mask"] != 0 if "attention_mask" in found else slice(None)
    found = {name: array[real].astype(np.int64, copy=False) for name, array in found.items()}
    ids = found["input_ids"]
    positions = found["position_ids"] if "position_ids" in found else np.arange(len(ids))
    if len(ids) and positions[0]:
        raise ValueError(f"the position_ids of {place} must start at 0")
    return ids, positions, found.get("labels", ids)
