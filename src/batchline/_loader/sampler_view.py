"""What `loader.sampler` is."""

from collections.abc import Iterable, Iterator

from batchline._loader.indexed import IndexedProducer
from batchline._loader.position import EpochTracker
from batchline._loader.producer import BatchProducer
from batchline._types import Sample


class SamplerView:
    """The loader's sampler in all but `set_epoch`, which picks the loader's epoch: Lightning calls only that."""

    __slots__ = ("_producer", "_tracker")
    _producer: BatchProducer
    _tracker: EpochTracker

    def __init__(self, producer: BatchProducer, tracker: EpochTracker) -> None:
        object.__setattr__(self, "_producer", producer)
        object.__setattr__(self, "_tracker", tracker)

    def set_epoch(self, epoch: int) -> None:
        self._tracker.set_epoch(epoch)

    def _viewed(self) -> object:
        """`None` for a stream."""
        return self._producer.plan.sampler.sampler if isinstance(self._producer, IndexedProducer) else None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return SamplerView if (sampler := self._viewed()) is None else type(sampler)

    def __getattr__(self, name: str) -> Sample:
        return getattr(self._viewed(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._viewed(), name, value)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _same, (self._viewed(),)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return self._producer.length().positions

    def __iter__(self) -> Iterator[Sample]:
        if isinstance(sampler := self._viewed(), Iterable):
            return iter(sampler)
        if not isinstance(self._producer, IndexedProducer):
            raise TypeError("a stream has no sampler")
        return self._producer.order(self._tracker.position._replace(offset=0))

    def __eq__(self, other: object) -> bool:
        return self._viewed() is (other._viewed() if type(other) is SamplerView else other)

    def __hash__(self) -> int:
        return id(self._producer)

    def __repr__(self) -> str:
        return repr(self._viewed())


def _same(sampler: object) -> object:
    return sampler
