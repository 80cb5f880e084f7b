"""Collating sequences of unequal length."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchline._collate.default import sample_error
from batchline._collate.fill import Fill
from batchline._collate.ragged import as_row, has_axes, pad_rows
from batchline._collate.tensors import to_tensor, torch_module
from batchline._collate.tree import MOST_LEVELS, is_tensor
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
    """A `collate_fn` that pads arrays, tensors or lists to the batch's largest size on every axis.

    Args:
        value: What to pad with.
        length: Pad `axis` to this size in every batch. A longer sample is an error.
        multiple_of: Round the size of `axis` up to a multiple of this.
        side: Where `axis` is padded: `"right"` or `"left"`. The other axes are padded at their end.
        truncate: Cut the end off a sample that is longer than `length`.
        mask: Return `Padded(values, mask)`, where the mask is true for what is not padding.
        axis: The axis of a sample that is its length. By default, the first.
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
        axis: int | None = None,
    ) -> None:
        self._fill = Fill(value)
        self._length = None if length is None else integer("length", length, 1)
        self._multiple_of = 1 if multiple_of is None else integer("multiple_of", multiple_of, 1)
        self._left = choice("side", side, "right", "left") == "left"
        self._truncate = choice("truncate", truncate, True, False)
        self._mask = choice("mask", mask, True, False)
        self._axis = 0 if axis is None else integer("axis", axis, -MOST_LEVELS, MOST_LEVELS)
        self._may_warn = mask and axis is None
        if truncate and length is None:
            raise ValueError("truncate=True needs a length to cut to")

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        samples = tuple(samples)
        lengths, axis = _lengths(samples), 0
        if self._axis:
            samples, lengths, axis = self._along_axis(samples)
        longest = max(lengths)
        if self._length is not None and longest > self._length:
            if not self._truncate:
                raise too_long(lengths, self._length, "entries", "raise length, or pass truncate=True")
            try:
                kept = (slice(None),) * axis + (slice(self._length),) if axis else slice(self._length)
                samples = tuple(s[kept] if count else s for s, count in zip(samples, lengths, strict=True))
            except (TypeError, KeyError):
                _check_sequences(samples)
                raise
            lengths = [min(count, self._length) for count in lengths]
        length = -(-(self._length or longest) // self._multiple_of) * self._multiple_of

        values = self._pad_alike(samples, lengths, length, axis) if longest else None
        if values is None:
            _check_sequences(samples)
            values = pad_rows(samples, self._fill, length, self._left, axis=axis)
            if self._may_warn and min(lengths) == longest:
                self._warn_of_mask(samples)
        if not self._mask:
            return values
        mask = mask_of(lengths, length, self._left)
        return Padded(values, to_tensor(mask).to(values.device) if is_tensor(values) else mask)

    def _along_axis(self, samples: tuple[Sample, ...]) -> tuple[tuple[Sample, ...], list[int], int]:
        """The samples as arrays or tensors, their lengths, and the axis as counted from their first."""
        if set(map(type, samples)) != {np.ndarray}:
            _check_sequences(samples)
            samples = tuple(as_row(sample, self._fill) for sample in samples)
        widest = max(samples, key=lambda row: (0 not in row.shape, row.ndim))
        if not -widest.ndim <= self._axis < widest.ndim:
            if not any(0 not in row.shape for row in samples):  # empty lists do not show their axes
                return samples, [0] * len(samples), 0
            raise ValueError(f"Pad has axis={self._axis}, but the samples have shapes like {tuple(widest.shape)}")
        axis = self._axis % widest.ndim
        return samples, [row.shape[axis] if row.ndim == widest.ndim else 0 for row in samples], axis

    def _warn_of_mask(self, samples: tuple[Sample, ...]) -> None:
        """Samples that are alike on their first axis and differ on their last are probably (channels, time)."""
        shapes = sorted({tuple(getattr(sample, "shape", ())) for sample in samples})
        if len({shape[-1] for shape in shapes if len(shape) > 1}) > 1:
            import logging  # which is slow to import

            self._may_warn = False
            logging.getLogger("batchline").warning(
                "Pad's mask covers the first axis, so it does not show the padding between the shapes %s and %s. "
                "Pass axis=-1 for samples such as (channels, time), or axis=0 to keep this mask.",
                shapes[0],
                shapes[-1],
            )

    def _pad_alike(self, samples: tuple[Sample, ...], lengths: list[int], length: int, axis: int) -> Batch:
        """The batch, if the samples are of one plain kind and differ only in length. It equals that of `pad_rows`."""
        example = samples[lengths.index(max(lengths))]
        if type(example) is np.ndarray:
            space = self._space(
                (len(samples), *example.shape[:axis], length, *example.shape[axis + 1 :]), example.dtype
            )
            return space[0] if space and pad.from_arrays(samples, *space, self._left, axis) else None
        if type(example) is list and type(example[0]) is int:
            space = self._space((len(samples), length), _INT64)
            return space[0] if space and pad.from_lists(samples, *space, self._left) else None
        if is_tensor(example) and type(example) is torch_module().Tensor and example.is_cpu:
            return self._pad_tensors(samples, lengths, length, axis, example)
        return None

    def _pad_tensors(
        self, samples: tuple[Sample, ...], lengths: list[int], length: int, axis: int, example: Sample
    ) -> Batch:
        torch, dtype = torch_module(), example.dtype
        try:
            if not all(sample.dtype is dtype for sample in samples):
                return None
            if axis or example.numel() * example.element_size() > _WORTH_JOINING:
                values = self._pad_alike(tuple(sample.numpy() for sample in samples), lengths, length, axis)
                return None if values is None else torch.from_numpy(values)
            joined = torch.cat(samples).numpy()
        except (AttributeError, RuntimeError, TypeError, ValueError):  # other shapes, gradients, a type NumPy lacks
            return None
        space = self._space((len(samples), length, *joined.shape[1:]), joined.dtype)
        return torch.from_numpy(space[0]) if space and pad.from_joined(joined, lengths, *space, self._left) else None

    def _space(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray] | None:
        if dtype.kind not in "biufc" or not dtype.isnative:
            return None
        try:
            fill = self._fill.as_type(dtype)
        except ValueError:  # the other samples may yet bring a type that holds it
            return None
        return empty(shape, dtype), fill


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
