"""An order in which every stretch has the classes at their shares."""

from collections.abc import Hashable, Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from batchline._errors import choice
from batchline._order.inputs import digest, integers, refuse, vector
from batchline._order.parts import Blend, members_by_group
from batchline._order.protocol import Fingerprint, SamplerHooks
from batchline._types import Indices, Sample


class StratifiedSampler(SamplerHooks):
    """A permutation in which every stretch, and so every batch, has the classes' overall shares.

    `labels` has a class for each sample: numbers, strings or any hashable values. With `balance` the classes get equal
    shares of an epoch of the same length: a small class is used up before it repeats, and a large one is sampled.
    """

    def __init__(self, labels: ArrayLike | Iterable[Hashable], balance: bool = False) -> None:
        self._balance = bool(choice("balance", balance, True, False))
        classes = class_numbers(labels)
        if not len(classes):
            raise ValueError("labels must not be empty")
        self._digest, self._made_for = digest(classes), len(classes)
        self._members, sizes = members_by_group(classes, int(classes.max()) + 1)
        self._blend = Blend(sizes, np.ones_like(sizes) if balance else sizes)

    @property
    def balance(self) -> bool:
        return self._balance

    def __len__(self) -> int:
        return len(self._members)

    def indices_at(self, positions: Indices, seed: int) -> Indices:
        return self._members[self._blend.at(integers("positions", positions, len(self)), seed)]

    def fingerprint(self) -> Fingerprint:
        return {"kind": "stratified", "n": len(self), "labels": self._digest, "balance": self._balance}


def class_numbers(labels: Sample) -> Indices:
    """Class numbers in order of first appearance, so that neither the labels' type nor their names matter."""
    if isinstance(labels, list | tuple | Iterator):  # as an array, 1 and "1" would be one class
        return _classes_of_objects(labels)
    array = vector("labels", labels)
    if array.dtype.kind not in "biuf":
        return _classes_of_objects(array.tolist())
    refuse("labels", array, array != array, "name a class")
    if not len(array):
        return np.empty(0, np.int64)
    if array.dtype.kind != "f" and array.min() >= 0 and int(array.max()) < len(array):
        codes = array.astype(np.int64, copy=False)
    else:
        codes = np.unique(array, return_inverse=True)[1]
    first_seen = np.full(int(codes.max()) + 1, len(codes))
    np.minimum.at(first_seen, codes, np.arange(len(codes)))
    numbers = np.empty_like(first_seen)
    numbers[np.argsort(first_seen, kind="stable")] = np.arange(len(numbers))
    return numbers[codes]


def _classes_of_objects(labels: Iterable[Sample]) -> Indices:
    numbers: dict[Hashable, int] = {}
    classes: list[int] = []
    for label in labels:
        # Tensors hash by identity, which would make each one a class.
        value = label.tolist() if hasattr(label, "tolist") else label
        try:
            number = numbers.get(value)
        except TypeError:
            raise TypeError(
                f"labels must have one class for each sample, but labels[{len(classes)}] is {label!r:.80}: "
                "take the argmax of one-hot rows, or make a tuple of several labels"
            ) from None
        if number is None:
            if (value == value) is not True:  # NaN, or pandas' NA
                raise ValueError(f"labels must name a class, but labels[{len(classes)}] is {value}")
            number = numbers[value] = len(numbers)
        classes.append(number)
    return np.array(classes, np.int64)
