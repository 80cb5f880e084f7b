"""The epochs and the state of a drop-in that mirrors PyTorch's order and randomness."""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from batchline._context.ranks import detect
from batchline._context.seeding import kept_globals
from batchline._errors import StateError, integer
from batchline._loader.cursor import Mark
from batchline._loader.options import flag
from batchline._loader.state import State, check_order, parse
from batchline._native.core import free_idle_memory
from batchline._order.iterable import nested
from batchline._workers.manager import WorkerManager
from batchline.torch._iterator import Batches, checksum
from batchline.torch._place import (
    Place,
    Snapshot,
    epoch_sampler,
    generators_of,
    length_of,
    sampler_epoch,
    stateful_sampler,
)


class _Iterators(weakref.WeakSet[Batches]):
    """Those that may have workers. A copy of the loader has none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Iterators, ()


class Mirrored:
    """Invariant: the state stands at `_loaded` if there is one, else in `_live` until that has ended."""

    def __init__(self, own_sampler: bool) -> None:
        self._own_sampler = own_sampler
        self._manager = WorkerManager()
        self._iterators = _Iterators()
        self._live: Place | None = None
        self._loaded: Place | None = None
        self._chosen: int | None = None
        self._base_seed: int | None = None  # what persistent workers began with
        self._sampler_epoch: int | None = None  # as last seen

    def set_epoch(self, epoch: int) -> None:
        epoch = integer("epoch", epoch, 0, 2**63 - 1)
        if self._loaded is not None:
            if self._loaded.epoch != epoch:
                self._loaded = Place(epoch, base_seed=self._base_seed)
        elif self._live is not None and _barely_begun(self._live):
            self._live.epoch = epoch  # Lightning names the first epoch after it has called iter()
        else:
            self._chosen = epoch

    def _follow_sampler(self, loader: Any) -> None:
        told, self._sampler_epoch = self._sampler_epoch, sampler_epoch(loader)
        if self._sampler_epoch is not None and self._sampler_epoch != told and self._sampler_epoch >= 0:
            self.set_epoch(self._sampler_epoch)

    def _next_epoch(self) -> int:
        if self._chosen is not None or self._live is None:
            return self._chosen or 0
        return self._live.epoch + (not _barely_begun(self._live))

    def _standing(self, loader: Any) -> Place:
        if self._loaded is not None:
            return self._loaded
        if self._live is not None and not self._live.ended and self._chosen is None:
            return self._live
        return Place(self._next_epoch(), sampler_epoch=sampler_epoch(loader), base_seed=self._base_seed)

    def epoch(self, loader: Any) -> int:
        return self._standing(loader).epoch

    def iterator(self, loader: Any) -> Iterator[Any]:
        if self._loaded is not None:
            return _Resumed(partial(self._resume, loader), partial(len, loader))
        self._follow_sampler(loader)
        if loader._iterator is None:
            self._base_seed = None
        return self._begin(loader, Place(self._next_epoch(), base_seed=self._base_seed))

    def _resume(self, loader: Any) -> Batches:
        self._follow_sampler(loader)
        if (place := self._loaded) is None:  # another iterator has taken it
            return self.iterator(loader)  # type: ignore[return-value]
        if place.at_iter is None:
            return self._begin(loader, Place(place.epoch, base_seed=place.base_seed))
        if place.base_seed is not None and place.turns:
            warnings.warn(
                "persistent workers carry their random numbers over from earlier epochs, so if the IterableDataset "
                "shuffles itself, this resumed epoch may repeat or miss samples. With seed= it resumes exactly",
                RuntimeWarning,
                stacklevel=3,
            )
        with kept_globals():
            place.at_iter.restore(loader)
            return self._begin(loader, copy.deepcopy(place))

    def _begin(self, loader: Any, place: Place) -> Batches:
        place.at_iter, place.sampler_epoch = place.at_iter or Snapshot.take(loader), sampler_epoch(loader)
        batches: Batches | None = loader._iterator
        if batches is None:
            if loader.num_workers:
                loader.check_worker_number_rationality()
            batches = Batches(loader, self._manager, place)
            self._iterators.add(batches)
        else:
            batches.begin(loader, place)
        if loader.persistent_workers and loader.num_workers:
            loader._iterator, self._base_seed = batches, batches._base_seed
        if not loader.num_workers and not place.position:
            batches.before_first = partial(_note_first_next, loader, place)
        self._live, self._loaded, self._chosen = place, None, None
        return batches

    def save(self, loader: Any) -> dict[str, Any]:
        place = self._standing(loader)
        extra = {
            "rank": detect().rank,
            "base_seed": self._base_seed,
            "sampler_epoch": place.sampler_epoch,
            "now": Snapshot.take(loader, with_globals=False).as_dict(),
        }
        if place.at_iter is not None:
            iterable = isinstance(loader.dataset, IterableDataset)
            extra["pass"] = {
                "new_workers": place.base_seed is None,
                "at_iter": place.at_iter.as_dict(),
                "at_next": place.at_next and place.at_next.as_dict(),
                "beyond": sorted(place.beyond),
                "turns": list(place.turns),
                "next_worker": place.next_worker,
                "checksum": place.checksum if place is self._loaded else None if iterable else checksum(place.last),
                "complete": _is_complete(loader, place),
            }
        return State(Mark(0, place.epoch, place.position), _order(loader), extra).as_dict()

    def load(self, loader: Any, saved: Any) -> None:
        state, order = parse(saved), _order(loader)
        if "randomness" not in state.order:
            raise StateError("the state is that of a loader with a seed, and this one has none: pass it seed=")
        try:
            place, now, complete = _parse_place(state)
        except (KeyError, TypeError, ValueError) as error:
            raise StateError(f"the state is damaged: {type(error).__name__}: {error}") from None
        fits = state.order == order
        if not fits and (place.at_iter is None or complete):
            # Between epochs PyTorch's loader may be swapped for any other, so ours may too.
            place = Place(place.epoch + complete)
        else:
            check_order(state.order, order)
            _check_snapshots(loader, [now, place.at_iter, place.at_next])
            now.restore(loader)
            if place.sampler_epoch is not None and (sampler := epoch_sampler(loader)) is not None:
                sampler.set_epoch(place.sampler_epoch)
        self.close(loader)
        if not loader.persistent_workers:
            place.base_seed = None
        self._live, self._loaded, self._chosen = None, place, None
        self._base_seed, self._sampler_epoch = place.base_seed, sampler_epoch(loader)
        if place.at_iter is not None and state.extra["pass"]["new_workers"]:
            place.base_seed = None  # this pass draws it again
        if complete and not self._own_sampler and self._sampler_epoch is None:
            # Nobody can tell us through this sampler that the next epoch has begun, as Lightning would.
            self.set_epoch(state.mark.epoch + 1)

    def close(self, loader: Any) -> None:
        for batches in list(self._iterators):
            batches._shutdown_workers()
        loader._iterator = None
        self._manager.close()
        free_idle_memory()


class _Resumed:
    """The pass after `load_state_dict` begins at its first `next()`: Lightning names the epoch after `iter()`."""

    def __init__(self, begin: Callable[[], Batches], length: Callable[[], int]) -> None:
        self._begin, self._length = begin, length
        self._batches: Batches | None = None

    def __iter__(self) -> "_Resumed":
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._begin()
        return next(self._batches)

    def __len__(self) -> int:
        return self._length()


def _barely_begun(place: Place) -> bool:
    """A pass that goes no further than this was a peek, and is not counted as an epoch."""
    return place.position <= 1 and not place.ended


def _note_first_next(loader: Any, place: Place) -> None:
    place.at_next, place.sampler_epoch = Snapshot.take(loader), sampler_epoch(loader)


def _is_complete(loader: Any, place: Place) -> bool:
    """Whether `len(loader)` batches have been received. Lightning then ends the epoch without asking for more."""
    if isinstance(loader.dataset, IterableDataset) and loader._IterableDataset_len_called is None:
        return False  # asking would make PyTorch warn where the length is wrong
    with kept_globals():  # a batch sampler may shuffle to count its batches
        return place.position == length_of(loader)


def _order(loader: Any) -> dict[str, Any]:
    order = {
        "randomness": "pytorch",
        "batch_size": loader.batch_size,
        "drop_last": loader.drop_last,
        "generators": len(generators_of(loader)),
    }
    if isinstance(loader.dataset, IterableDataset):
        return {**order, "stream": type(loader.dataset).__name__, "num_workers": loader.num_workers}
    sampler = " of ".join(type(part).__name__ for part in nested(loader._index_sampler))
    return {**order, "length": length_of(loader.dataset), "sampler": sampler, "world_size": detect().world_size}


def _parse_place(state: State) -> tuple[Place, Snapshot, bool]:
    extra = state.extra
    place = Place(state.mark.epoch, position=state.mark.position)
    for name in ("base_seed", "sampler_epoch"):
        setattr(place, name, None if extra[name] is None else integer(f"its {name}", extra[name], -(2**63), 2**63))
    now = Snapshot.parse(extra["now"])
    if not place.position and "pass" not in extra:
        return place, now, False
    saved = extra["pass"]
    flag("its new_workers", saved["new_workers"])
    place.at_iter = Snapshot.parse(saved["at_iter"])
    place.at_next = saved["at_next"] and Snapshot.parse(saved["at_next"])
    place.beyond = {integer("a batch's number", turn) for turn in saved["beyond"]}
    place.turns = [integer("a worker's count", turn) for turn in saved["turns"]]
    if len(place.turns) != state.order.get("num_workers", 0):
        raise ValueError(f"it has counts for {len(place.turns)} workers")
    place.next_worker = integer("its next_worker", saved["next_worker"])
    # Lightning hands rank 0's state to all ranks, whose indices differ.
    if integer("its rank", extra["rank"]) == detect().rank and saved["checksum"] is not None:
        place.checksum = integer("its checksum", saved["checksum"])
    return place, now, flag("its complete", saved["complete"])


def _check_snapshots(loader: Any, snapshots: list[Snapshot | None]) -> None:
    """Try each one out, so that a damaged state fails as it is loaded, and changes nothing."""
    before = Snapshot.take(loader)
    try:
        for snapshot in filter(None, snapshots):
            if (snapshot.sampler is None) != (stateful_sampler(loader) is None):
                raise ValueError("only one of its sampler and this loader's has a state of its own")
            snapshot.restore(loader)
    except Exception as error:
        raise StateError(f"the state is damaged, or does not fit: {type(error).__name__}: {error}") from None
    finally:
        before.restore(loader)
