"""Splitting a dataset at random. Which samples go where is a stored order."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import ArrayLike

from batchline._errors import integer
from batchline._native.core import mix, permute
from batchline._sources.views import Subset, indexed
from batchline._types import Indices

_SPLIT = 0x73706C6974  # keeps a split unrelated to a loader's shuffle under the same seed


def random_split(
    dataset: object,
    fractions: Sequence[float],
    seed: int = 0,
    *,
    stratify: ArrayLike | Iterable[Hashable] | None = None,
) -> list[Subset]:
    """Split a dataset at random into `Subset`s that share no sample. Each keeps the dataset's own order.

    Args:
        dataset: Any indexed dataset, or arrays.
        fractions: The parts' shares, which sum to 1, or their sizes, which sum to the dataset's length.
        seed: Decides which samples go where, in every release and on every machine alike.
        stratify: A label for each sample. Every part then has the labels in the same proportions.
    """
    source = indexed(dataset)
    length = len(source)
    shares = list(fractions)
    if not shares or not all(share >= 0 for share in shares):
        raise ValueError(f"fractions must be one or more numbers of at least 0, not {shares}")
    if all(isinstance(share, int | np.integer) for share in shares) and sum(shares) == length:
        ends = [int(end) for end in accumulate(shares)]
    elif math.isclose(math.fsum(shares), 1, abs_tol=1e-6):
        ends = [min(length, round(float(end) * length)) for end in accumulate(shares[:-1])] + [length]
    else:
        raise ValueError(f"fractions must sum to 1, or be counts that sum to {length}; {shares} sum to {sum(shares)}")
    key = mix(integer("seed", seed, 0, 2**64 - 1), _SPLIT)
    if stratify is None:
        return [Subset(source, np.sort(permute(np.arange(a, b), length, key))) for a, b in pairwise([0, *ends])]
    if isinstance(stratify, str):
        raise TypeError(f"stratify needs the labels themselves, as from table.column({stratify!r}), not a name")
    from batchline._order.stratified import class_numbers  # which other splits need not import

    if len(classes := class_numbers(stratify)) != length:
        raise ValueError(f"stratify needs a label for each of the {length} samples, but has {len(classes)}")
    parts = _stratified_parts(classes, np.diff([0, *ends]), key)
    return [Subset(source, parts == part) for part in range(len(ends))]


def _stratified_parts(classes: Indices, sizes: Indices, key: int) -> Indices:
    """Each sample's part. A part takes its share of what is left of each class, and the largest remainders round up."""
    left = np.bincount(classes)
    tiebreak = permute(np.arange(len(left)), len(left), mix(key, 1))
    quotas = np.empty((len(left), len(sizes)), np.int64)
    for part, size in enumerate(sizes):
        quota, remainder = np.divmod(left * size, max(left.sum(), 1))
        quota[np.lexsort((tiebreak, -remainder))[: size - quota.sum()]] += 1
        quotas[:, part], left = quota, left - quota
    shuffled = permute(np.arange(len(classes)), len(classes), key)
    parts = np.empty_like(classes)
    parts[shuffled[classes[shuffled].argsort(kind="stable")]] = np.repeat(np.indices(quotas.shape)[1], quotas.ravel())
    return parts
