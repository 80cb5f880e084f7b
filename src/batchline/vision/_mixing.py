"""Transforms of a whole batch, which mix each row with the one before it."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from batchline._collate.tensors import is_plain_tensor, to_array, to_tensor
from batchline._collate.tree import is_tensor, leaves, map_leaves
from batchline._context.running import rng
from batchline._errors import integer
from batchline._native.core import empty
from batchline._native.image import mix_rows
from batchline._types import Batch
from batchline.vision._arguments import number


class _Mixer:
    def __init__(
        self,
        *,
        alpha: float = 1.0,
        num_classes: int | None = None,
        labels_getter: Callable[[Batch], Batch] | str = "default",
    ) -> None:
        self._alpha = number("alpha", alpha, 1e-100)
        self._num_classes = None if num_classes is None else integer("num_classes", num_classes, 1)
        if labels_getter != "default" and not callable(labels_getter):
            raise ValueError(f"labels_getter must be 'default' or a function of the batch, not {labels_getter!r}")
        self._labels_of = labels_getter if callable(labels_getter) else _find_labels
        self._user_code = callable(labels_getter)

    def __call__(self, *batch: Batch) -> Batch:
        given = batch[0] if len(batch) == 1 else batch
        labels = self._labels_of(given)
        shares = self._one_hot(labels)
        arrays = [leaf for leaf in leaves(given) if _is_array(leaf) and leaf is not labels]
        images = [leaf for leaf in arrays if leaf.ndim >= 4] or [leaf for leaf in arrays if leaf.ndim == 3][:1]
        name = type(self).__name__
        if not images or any(len(image) != len(labels) for image in images):
            found = [tuple(leaf.shape) for leaf in arrays]
            raise ValueError(
                f"{name} needs a batch of {len(labels)} images, but has {found}: give it as batch_transform"
            )
        if any(leaf.shape[1:] == _size(images[0]) and leaf is not images[0] for leaf in arrays):
            raise ValueError(f"{name} cannot mix masks, and the batch has a field of their shape")
        mixed, share = self._mix(images, float(rng().beta(self._alpha, self._alpha)))
        results = dict(zip(map(id, images), mixed, strict=True)) | {id(labels): _blend(shares, share)}
        return map_leaves(lambda leaf: results.get(id(leaf), leaf), given)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(alpha={self._alpha}, num_classes={self._num_classes})"

    def _mix(self, images: list[Batch], share: float) -> tuple[list[Batch], float]:
        """The mixed images, and the share that each row has of itself."""
        raise NotImplementedError

    def _one_hot(self, labels: Batch) -> Batch:
        if not _is_array(labels) or labels.ndim not in (1, 2):
            raise ValueError(
                f"{type(self).__name__} needs a batch's labels, of shape (batch,) or (batch, classes), not "
                f"{labels!r:.80}: give it to the loader as batch_transform"
            )
        values = to_array(labels.cpu() if is_tensor(labels) else labels)
        if labels.ndim == 2:
            if self._num_classes not in (None, labels.shape[1]):
                raise ValueError(f"the labels have {labels.shape[1]} columns, but num_classes={self._num_classes}")
            shares = values if values.dtype.kind == "f" else values.astype(np.float32)
        elif self._num_classes is None:
            raise ValueError("labels that are class numbers need num_classes")
        elif values.dtype.kind not in "iu" or not 0 <= values.min() <= values.max() < self._num_classes:
            raise ValueError(f"labels must be integers below num_classes={self._num_classes}, not {values!r:.200}")
        else:
            shares = np.zeros((len(values), self._num_classes), np.float32)
            shares[np.arange(len(values)), values] = 1
        return to_tensor(shares).to(labels.device) if is_tensor(labels) else shares


class MixUp(_Mixer):
    """Blends each image of a batch, and its label, with the one before. Pass it to the loader as `batch_transform`.

    Args:
        alpha: The share of each image is drawn from Beta(alpha, alpha), once for the batch.
        num_classes: Needed for labels that are class numbers, which become rows with a share for each class.
        labels_getter: A function from the batch to its labels. By default they are a tuple's second field, or the
            field of a dict that has "label" in its name or is called "cls".
    """

    def _mix(self, images: list[Batch], share: float) -> tuple[list[Batch], float]:
        return [_blend(batch, share) for batch in images], share


class CutMix(_Mixer):
    """Pastes into each image of a batch a random box of the one before, and blends their labels by area.

    Pass it to the loader as `batch_transform`. Its arguments are those of `MixUp`.
    """

    def _mix(self, images: list[Batch], share: float) -> tuple[list[Batch], float]:
        height, width = size = _size(images[0])
        if any(_size(batch) != size for batch in images):
            raise ValueError(f"CutMix needs images of one size, not {[_size(batch) for batch in images]}")
        y, x = rng().integers(size).tolist()
        down, across = (int(0.5 * math.sqrt(1 - share) * side) for side in size)
        rows, columns = (
            slice(max(y - down, 0), min(y + down, height)),
            slice(max(x - across, 0), min(x + across, width)),
        )
        area = (rows.stop - rows.start) * (columns.stop - columns.start)
        return [_paste(batch, rows, columns) for batch in images], 1 - area / (height * width)


def _find_labels(batch: Batch) -> Batch:
    """torchvision's rule, and WebDataset's "cls"."""
    holder = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else batch
    if _is_array(holder) and holder is not batch:
        return holder
    if isinstance(holder, Mapping):
        tests: list[Callable[[str], bool]] = [lambda n: n == "labels", lambda n: "label" in n, lambda n: n == "cls"]
        if found := [key for test in tests for key in holder if test(str(key).lower())]:
            return holder[found[0]]
    raise ValueError(
        "cannot find the labels: expected a batch (images, labels), or a dict with 'label' in a key or with 'cls'. "
        "Give MixUp and CutMix to the loader as batch_transform, and for other batches pass labels_getter"
    )


def _is_array(value: Batch) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _channels_last(images: Batch) -> bool:
    """Arrays have their channels last and tensors first, unless the shape says otherwise."""
    last, first = images.shape[-1] <= 4, images.shape[-3] <= 4
    return images.ndim > 3 and (not is_tensor(images) if last == first else last)


def _size(images: Batch) -> tuple[int, ...]:
    return tuple(images.shape[-3:-1] if _channels_last(images) else images.shape[-2:])


def _as_array(batch: Batch) -> np.ndarray | None:
    if not is_tensor(batch):
        return batch
    return batch.numpy() if is_plain_tensor(batch) and str(batch.dtype) != "torch.bfloat16" else None


def _blend(batch: Batch, share: float) -> Batch:
    array = _as_array(batch)
    if array is not None and array.dtype in (np.float32, np.uint8):
        out = empty(array.shape, array.dtype)
        mix_rows(np.ascontiguousarray(array).reshape(len(out), -1), share, out.reshape(len(out), -1))
        return to_tensor(out) if is_tensor(batch) else out
    if "float" not in str(batch.dtype):
        raise TypeError(f"MixUp cannot blend these images of {batch.dtype}: convert them with ToDtype first")
    return (batch.roll(1, 0) if is_tensor(batch) else np.roll(batch, 1, 0)) * (1 - share) + batch * share


def _paste(batch: Batch, rows: slice, columns: slice) -> Batch:
    box = (..., rows, columns, slice(None)) if _channels_last(batch) else (..., rows, columns)
    if (source := _as_array(batch)) is None:
        source, out = batch, batch.clone()
    else:
        out = empty(source.shape, source.dtype)
        out[:] = source
    out[1:][box], out[0][box] = source[:-1][box], source[-1][box]
    return to_tensor(out) if is_tensor(batch) else out
