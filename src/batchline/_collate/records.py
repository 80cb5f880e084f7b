"""Collating each sample's list of records, such as the signals in a recording or the boxes in a photo."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from batchline._collate.fill import Fill
from batchline._collate.pad import Padded, mask_of, too_long
from batchline._collate.ragged import as_array, filled
from batchline._collate.tensors import one_kind, to_tensor
from batchline._collate.tree import is_tensor
from batchline._errors import integer
from batchline._types import Batch, Sample


class PadRecords:
    """A `collate_fn` from lists of dicts to `Padded(values={key: array (batch, longest, …)}, mask)`.

    Args:
        value: What stands for padding, a missing key and `None`. Strings get `""`. A dict gives each key its own
            value, and 0 to the keys that it leaves out.
        length: The size of the second axis in every batch.
        keys: The keys to keep. By default, all that the batch has. With a dict of example values, each key has its
            example's type, and at least its shape, in every batch.
    """

    _user_code = False

    def __init__(self, value: object = 0, *, length: int | None = None, keys: Iterable[Hashable] | None = None) -> None:
        self._fills = {key: Fill(own) for key, own in value.items()} if isinstance(value, Mapping) else {}
        self._fill = Fill(0 if isinstance(value, Mapping) else value)
        self._length = None if length is None else integer("length", length, 1)
        if isinstance(keys, str | bytes):
            raise TypeError(f"keys must be a list of keys, as in keys=[{keys!r}]")
        # A set's order would differ between processes.
        self._keys = None if keys is None else sorted(keys, key=repr) if isinstance(keys, set | frozenset) else [*keys]
        if self._keys is not None and (unused := [key for key in self._fills if key not in self._keys]):
            raise ValueError(f"value names {unused}, which keys={self._keys} leaves out")
        given = keys.items() if isinstance(keys, Mapping) else ()
        self._examples = {key: example for key, example in given if example is not None}
        for key, example in self._examples.items():
            if isinstance(example, type | np.dtype) or type(example).__name__ == "dtype":
                raise TypeError(f"keys needs an example value for {key!r}, such as np.float32(0), not a type")

    def __call__(self, samples: Sequence[Sample]) -> Padded:
        if not len(samples):
            raise ValueError("cannot pad an empty list of samples")
        records = [record for place, sample in enumerate(samples) for record in _records(place, sample)]
        lengths = list(map(len, samples))
        length = self._length or max(lengths)
        if max(lengths) > length:
            raise too_long(lengths, length, "records", "raise length, or cut the lists in a transform")
        mask = mask_of(lengths, length)
        rows, slots = mask.nonzero()

        values = {}
        keys = dict.fromkeys(key for record in records for key in record) if self._keys is None else self._keys
        for key in keys:
            entries = [record.get(key) for record in records]
            present = [place for place, entry in enumerate(entries) if entry is not None]
            fill = self._fills.get(key, self._fill)
            try:
                column = self._column(key, [entries[place] for place in present], fill)
                values[key] = filled((*mask.shape, *column.shape[1:]), [column], fill, is_tensor(column))
            except (ValueError, OverflowError) as error:
                raise type(error)(f"in the records' key {key!r}: {error}") from None
            values[key][rows[present], slots[present]] = column[len(column) - len(present) :]
        return one_kind(Padded(values, mask))

    def _column(self, key: Hashable, entries: list[Sample], fill: Fill) -> Batch:
        """The entries as one array. The key's example comes first, so that it has a say in the shape and the gaps."""
        if key not in self._examples:
            return as_array(entries, fill)
        example = self._examples[key]
        return _converted(as_array([example, *entries], fill), as_array([example], fill))


def _converted(column: Batch, like: Batch) -> Batch:
    """`column` in the type of `like`. Floats may be rounded, but no other value may change."""
    if is_tensor(like):
        column = to_tensor(column)
        result, rounds = column.to(like.dtype), like.is_floating_point() or like.is_complex()
    else:
        column = column.numpy(force=True) if is_tensor(column) else column
        if like.dtype.kind not in "biufc" or column.dtype == like.dtype:
            return column
        if column.dtype.kind not in "biuf" + like.dtype.kind:
            raise ValueError(f"the example in keys is {like.dtype}, but the records hold {column.dtype}")
        with np.errstate(all="ignore"):
            result, rounds = column.astype(like.dtype), like.dtype.kind in "fc"
    changed = (abs(result) == np.inf) != (abs(column) == np.inf) if rounds else result != column
    if changed.any():
        raise ValueError(f"the example in keys is {like.dtype}, which cannot hold {column[changed][0].item()!r}")
    return result


def _records(place: int, sample: Sample) -> list[Mapping[Hashable, Sample]]:
    problem = f"PadRecords needs a list of dicts for each sample, but sample {place} of the batch"
    if not isinstance(sample, list | tuple | np.ndarray):
        raise TypeError(f"{problem} is of type {type(sample).__name__}")
    records = []
    for record in sample:
        if type(record) is dict or isinstance(record, Mapping):
            records.append(record)
        elif dataclasses.is_dataclass(record):
            records.append({field.name: getattr(record, field.name) for field in dataclasses.fields(record)})
        elif hasattr(record, "_asdict"):
            records.append(record._asdict())
        else:
            hint = "; to pad one field, pass collate_fn=(None, PadRecords())" if isinstance(sample, tuple) else ""
            raise TypeError(f"{problem} holds a value of type {type(record).__name__}{hint}")
    return records
