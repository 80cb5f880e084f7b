"""Collating sequences of unequal length."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchline._collate.default import sample_error
from batchline._collate.fill import Fill
from batchline._collate.ragged import has_axes, pad_rows
from batchline._collate.tensors import to_tensor, torch_module
from batchline._collate.tree import is_tensor
from batchline._errors import choice, integer
from batchline._native import pad
from batchline._native.core import empty
from batchline._types import Batch, Sample

_INT64 = np.dtype(np.int64)
# Up to this many bytes a tensor, copying all twice costs less than asking each for its memory.
_WORTH_JOINING = 16 << 10


class Padded(NamedTuple):
    """A padded batch, and a boolean `mask` of shape (batch, length) that is true where the values are real."""

    values: Batch
    mask: Batch


class Pad:
    """A `collate_fn` that pads arrays, tensors or lists with `value` to the batch's largest size on every axis.

    `length`, `multiple_of` and `side` govern a sample's first axis; the others are padded at their end. A sample longer
    than `length` is an error, or with `truncate` loses its end. With `mask` the result is `Padded(values, mask)`.
    """

    _user_code = False

    def __init__(
        self,
        value: object = 0,
        *,
        length: int | None = None,
        multiple_of: int | None = None,
        side: str = "right",
        truncate: bool = False,
        mask: bool = False,
    ) -> None:
        self._fill = Fill(value)
        self._length = None if length is None else integer("length", length, 1)
        self._multiple_of = 1 if multiple_of is None else integer("multiple_of", multiple_of, 1)
        self._left = choice("side", side, "right", "left") == "left"
        self._truncate = choice("truncate", truncate, True, False)
        self._mask = choice("mask", mask, True, False)
        if truncate and length is None:
            raise ValueError("truncate=True needs a length to cut to")

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        samples = tuple(samples)
        lengths = _lengths(samples)
        longest = max(lengths)
        if self._length is not None and longest > self._length:
            if not self._truncate:
                raise too_long(lengths, self._length, "entries", "raise length, or pass truncate=True")
            try:
                samples = tuple(sample[: self._length] for sample in samples)
            except (TypeError, KeyError):
                _check_sequences(samples)
                raise
            lengths = [min(count, self._length) for count in lengths]
        length = -(-(self._length or longest) // self._multiple_of) * self._multiple_of

        values = self._pad_alike(samples, lengths, length) if longest else None
        if values is None:
            _check_sequences(samples)
            values = pad_rows(samples, self._fill, length, self._left)
        if not self._mask:
            return values
        mask = mask_of(lengths, length, self._left)
        return Padded(values, to_tensor(mask).to(values.device) if is_tensor(values) else mask)

    def _pad_alike(self, samples: tuple[Sample, ...], lengths: list[int], length: int) -> Batch:
        """The batch, if the samples are of one plain kind and differ only in length. It equals that of `pad_rows`."""
        example = samples[lengths.index(max(lengths))]
        if type(example) is np.ndarray:
            space = self._space(len(samples), length, example.shape[1:], example.dtype)
            return space[0] if space and pad.from_arrays(samples, *space, self._left) else None
        if type(example) is list and type(example[0]) is int:
            space = self._space(len(samples), length, (), _INT64)
            return space[0] if space and pad.from_lists(samples, *space, self._left) else None
        if is_tensor(example) and type(example) is torch_module().Tensor and example.is_cpu:
            return self._pad_tensors(samples, lengths, length, example)
        return None

    def _pad_tensors(self, samples: tuple[Sample, ...], lengths: list[int], length: int, example: Sample) -> Batch:
        torch, dtype = torch_module(), example.dtype
        try:
            if not all(sample.dtype is dtype for sample in samples):
                return None
            if example.numel() * example.element_size() > _WORTH_JOINING:
                values = self._pad_alike(tuple(sample.numpy() for sample in samples), lengths, length)
                return None if values is None else torch.from_numpy(values)
            joined = torch.cat(samples).numpy()
        except (AttributeError, RuntimeError, TypeError, ValueError):  # other shapes, gradients, a type NumPy lacks
            return None
        space = self._space(len(samples), length, joined.shape[1:], joined.dtype)
        return torch.from_numpy(space[0]) if space and pad.from_joined(joined, lengths, *space, self._left) else None

    def _space(
        self, count: int, length: int, inner: tuple[int, ...], dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray] | None:
        if dtype.kind not in "biufc" or not dtype.isnative:
            return None
        try:
            fill = self._fill.as_type(dtype)
        except ValueError:  # the other samples may yet bring a type that holds it
            return None
        return empty((count, length, *inner), dtype), fill


def mask_of(lengths: Sequence[int], length: int, left: bool = False) -> NDArray[np.bool_]:
    mask = empty((len(lengths), length), np.bool_)
    pad.from_joined(np.ones(sum(lengths), np.bool_), list(lengths), mask, np.array(False), left)
    return mask


def too_long(lengths: Sequence[int], length: int, unit: str, advice: str) -> ValueError:
    place = next(place for place, count in enumerate(lengths) if count > length)
    message = f"sample {place} of the batch has {lengths[place]} {unit}, more than length={length}: {advice}"
    return sample_error(message, (place,))


def _lengths(samples: tuple[Sample, ...]) -> list[int]:
    if not samples:
        raise ValueError("cannot pad an empty list of samples")
    if type(samples[0]) not in (np.ndarray, list) and not is_tensor(samples[0]):
        _check_sequences(samples)
    try:
        if is_tensor(samples[0]):
            return [sample.shape[0] for sample in samples]  # a tensor's `len` is written in Python
    except (AttributeError, IndexError):
        pass
    try:
        return list(map(len, samples))
    except TypeError:
        _check_sequences(samples)
        raise


def _check_sequences(samples: tuple[Sample, ...]) -> None:
    for place, sample in enumerate(samples):
        if isinstance(sample, Mapping):
            advice = f"name the fields to pad, as in collate_fn={{{next(iter(sample), 'tokens')!r}: Pad()}}"
        elif isinstance(sample, tuple) and any(map(has_axes, sample)):
            advice = "give each field its own function, as in collate_fn=(Pad(), None)"
        elif isinstance(sample, list | tuple) and sample and isinstance(sample[0], Mapping):
            advice = "for lists of dicts there is PadRecords"
        elif not has_axes(sample):
            advice = "it needs an array, a tensor or a list with at least one axis"
        else:
            continue
        raise TypeError(f"Pad cannot pad sample {place} of the batch, of type {type(sample).__name__}: {advice}")
