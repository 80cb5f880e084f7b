"""From indices to a batch, by PyTorch's rules. Unlike its own fetchers, these let a worker end between samples."""

import operator
from collections.abc import Callable
from functools import partial
from time import perf_counter

from torch.utils.data import Dataset, Subset

from batchline._context.running import PLACE, STOP, running
from batchline._native.core import SampleLoop
from batchline._types import Batch, Sample
from batchline.torch._rows import TensorRows
from batchline.torch._stacking import quickened


class Fetcher:
    """Keeps the last batch's times."""

    collate_seconds = 0.0
    loop: SampleLoop | None = None
    _collate: Callable[[Sample], Batch]

    def _collated(self, samples: Sample) -> Batch:
        started, batch = perf_counter(), self._collate(samples)
        self.collate_seconds = perf_counter() - started
        return batch


class MapFetcher(Fetcher):
    """Says in `running.progress` which sample it is in."""

    _cold = True

    def __init__(
        self, dataset: Dataset, batched: bool, collate_fn: Callable[[Sample], Batch], rows: TensorRows | None
    ) -> None:
        self._dataset, self._batched, self._rows = dataset, batched, rows
        self._collate = quickened(collate_fn)

    def fetch(self, indices: Sample) -> Batch:
        if self._rows is not None and (batch := self._rows(indices)) is not None:
            return batch
        dataset, progress, self.loop = self._dataset, running.progress, None
        if not self._batched:
            return self._collated(dataset[indices])
        while type(dataset) is Subset:  # its `__getitems__` would hide the loop
            dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
        if getitems := getattr(dataset, "__getitems__", None):
            return self._collated(getitems(indices))
        samples: list[Sample] = []
        self.loop, self._cold = SampleLoop(self._cold), False
        self.loop.run(indices, partial(operator.getitem, dataset), None, samples, progress)
        progress[PLACE] = -1
        return self._collated(samples)


class StreamFetcher(Fetcher):
    """One pass over an `IterableDataset`. Of the indices, only their number counts."""

    def __init__(self, dataset: Dataset, batched: bool, collate_fn: Callable[[Sample], Batch], drop_last: bool) -> None:
        self.ended = False
        self._samples, self._batched, self._drop_last = iter(dataset), batched, drop_last
        self._collate = quickened(collate_fn)

    def fetch(self, indices: Sample) -> Batch:
        if self.ended:
            raise StopIteration
        source, progress = self._samples, running.progress
        if not self._batched:
            return self._collated(next(source))
        samples = []
        try:
            for _ in indices:
                if progress[STOP]:
                    raise SystemExit
                samples.append(next(source))
        except StopIteration:
            self.ended = True
        if not samples or (self._drop_last and self.ended):
            raise StopIteration
        return self._collated(samples)
