"""An order in which every stretch has the classes at their shares."""

from collections.abc import Hashable, Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from batchline._errors import choice
from batchline._order.inputs import digest, integers, refuse, starts_of, vector
from batchline._order.parts import Turns, key_for, members_by_group, shuffle_within
from batchline._order.protocol import Fingerprint, SamplerHooks
from batchline._types import Indices, Sample


class StratifiedSampler(SamplerHooks):
    """A shuffle in which every batch has the classes in the proportions of the whole dataset.

    Args:
        labels: Each sample's class: numbers, strings or any hashable values. NaN and pandas' `NA` are errors.
        balance: Give all classes equal shares of an epoch of the same length. A small class is then used up before
            it repeats, and only part of a large one is seen.
    """

    def __init__(self, labels: ArrayLike | Iterable[Hashable], balance: bool = False) -> None:
        self._balance = bool(choice("balance", balance, True, False))
        classes = class_numbers(labels)
        if not len(classes):
            raise ValueError("labels must not be empty")
        self._digest, self._made_for = digest(classes), len(classes)
        self._members, sizes = members_by_group(classes, int(classes.max()) + 1)
        self._sizes, self._starts = sizes, starts_of("sizes", sizes)
        self._turns = Turns(np.ones_like(sizes) if balance else sizes)

    @property
    def balance(self) -> bool:
        return self._balance

    def __len__(self) -> int:
        return len(self._members)

    def indices_at(self, positions: Indices, seed: int) -> Indices:
        classes, turns = self._turns.at(integers("positions", positions, len(self)), seed)
        offsets = shuffle_within(classes, turns, self._sizes[classes], key_for(seed, b"members"))
        return self._members[self._starts[classes] + offsets]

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
