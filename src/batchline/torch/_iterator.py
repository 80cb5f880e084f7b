"""The iterator that draws from PyTorch's generators what, and when, PyTorch's own would."""

import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind, _sharding_worker_init_fn
from torch.utils.data.graph_settings import apply_sharding

from batchline._errors import StateError
from batchline._order.iterable import as_indices
from batchline._workers.manager import WorkerManager
from batchline._workers.protocol import WorkerConfig
from batchline.torch._job import FetchJob
from batchline.torch._place import Place, Snapshot
from batchline.torch._routes import Inline, Workers
from batchline.torch._rows import sliced

# A batch of a TensorDataset with fewer bytes is gathered sooner than it is handed from one thread to another.
_WORTH_A_THREAD = 1 << 20


class Batches(_BaseDataLoaderIter):
    """PyTorch's base class makes the draws and gives the warnings. `before_first` runs once, in the first `next()`."""

    _base_seed: Any
    _route: Inline | Workers | None = None
    before_first: Callable[[], None] | None = None

    def __init__(self, loader: Any, manager: WorkerManager, place: Place) -> None:
        # A resumed pass of persistent workers was not their first, so it drew nothing here.
        untouched = None if place.base_seed is None else Snapshot.take(loader)
        super().__init__(loader)
        if untouched is not None:
            untouched.restore(loader)
            self._base_seed = place.base_seed
        if self._num_workers == 0 and self._timeout != 0:
            raise AssertionError("a DataLoader without workers requires timeout == 0")
        if self._num_workers and loader.prefetch_factor is not None and loader.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._manager = manager
        self.begin(loader, place)

    def _make_route(self, loader: Any) -> Inline | Workers:
        iterable = self._dataset_kind == _DatasetKind.Iterable
        job = FetchJob(
            self._dataset, iterable, self._auto_collation, self._collate_fn, self._drop_last, self._base_seed
        )
        pin = (self._pin_memory_device or "cuda") if self._pin_memory else None
        is_pipe = isinstance(self._dataset, IterDataPipe | MapDataPipe)
        if self._num_workers == 0:
            if is_pipe:
                apply_sharding(self._dataset, self._world_size, self._rank)
            rows = job.rows()
            self._gathers = rows is not None
            return Inline(job, rows, 0, pin)
        job.worker_init_fn = loader.worker_init_fn
        if is_pipe:
            job.worker_init_fn = partial(_sharding_worker_init_fn, job.worker_init_fn, self._world_size, self._rank)
        rows = job.rows() if job.worker_init_fn is None else None
        self._gathers = rows is not None
        config = WorkerConfig(
            self._num_workers,
            "processes" if rows is None else "threads",
            loader.prefetch_factor or 2,
            self._persistent_workers,
            self._timeout or None,
            loader.multiprocessing_context,
            rank=self._rank,
            world_size=self._world_size,
            in_order=loader.in_order,
        )
        if rows is not None:
            if pin is None and rows.row_bytes * (loader.batch_size or 1) < _WORTH_A_THREAD:
                return Inline(job, rows, config.depth, pin)
            job.open(rows)
        return Workers(self._manager, config, job, pin)

    def begin(self, loader: Any, place: Place) -> None:
        """Begin a pass, at the place's position."""
        first_seed = self._shared_seed
        if self._num_workers:
            self._reset(loader)
        # New workers keep a DataPipe's seed from before that.
        shared_seed = first_seed if place.base_seed is None else self._shared_seed
        self.place, self._num_yielded = place, place.position
        self._route = route = self._route or self._make_route(loader)
        resumed = place.position > 0 or bool(place.beyond)
        if self._dataset_kind == _DatasetKind.Iterable:
            route.begin(enumerate(self._sampler_iter), place, shared_seed)
            if resumed and isinstance(route, Inline):
                (place.at_next or place.at_iter).restore(loader)  # type: ignore[union-attr]
                route.catch_up()
            return
        if resumed and place.at_next is not None:
            place.at_next.restore(loader)
        order = (self._gathers and sliced(self._index_sampler)) or self._sampler_iter
        route.begin(_rest(order, place) if resumed else enumerate(order), place, None)

    def __next__(self) -> Any:
        if self.before_first is not None:
            before_first, self.before_first = self.before_first, None
            before_first()
        # The base class spends longer on a label for the profiler than a small batch takes to gather.
        if self._IterableDataset_len_called is not None or torch.autograd._profiler_enabled():
            return super().__next__()
        batch = self._next_data()
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Any:
        try:
            return self._route.__next__()  # type: ignore[union-attr]
        except StopIteration:
            self.place.ended = self.place.ended or isinstance(self._route, Inline)
            raise

    def _shutdown_workers(self) -> None:
        """PyTorch's name for this, which scripts use."""
        if self._route is not None:
            self._route.close()

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            self._shutdown_workers()


def checksum(indices: Any) -> int | None:
    """Of a batch's indices, if they are integers."""
    if indices is None:
        return None
    listed = isinstance(indices, list | tuple | range) or getattr(indices, "ndim", 0) == 1
    found = as_indices(indices if listed else [indices])
    return None if isinstance(found, list) else zlib.crc32(found.astype("<i8").tobytes())


def _rest(order: Iterator[Any], place: Place) -> Iterator[tuple[int, Any]]:
    """Read the sampler up to a loaded place, and return the batches that are still to come."""
    numbered = enumerate(order)
    turn = -1
    for turn, place.last in islice(numbered, place.position):  # noqa: B007, B020
        pass
    if turn + 1 < place.position:
        raise StateError(f"the state is after batch {place.position}, but the sampler ends after {turn + 1}")
    if place.checksum is not None and place.checksum != checksum(place.last):
        warnings.warn(
            "the sampler does not repeat the order in which the state was saved, so this epoch may repeat or miss "
            "samples. Give the sampler state_dict() and load_state_dict(), or the loader a seed=",
            RuntimeWarning,
            stacklevel=2,
        )
    received = set(place.beyond)
    return (item for item in numbered if item[0] not in received)
