"""What `loader.sampler` is."""

from collections.abc import Iterator
from typing import Any

from batchline._errors import integer
from batchline._loader.cursor import Cursor
from batchline._loader.feed import Feed
from batchline._loader.indexed import IndexedFeed


class SamplerView:
    """The loader's sampler in all but `set_epoch`, which picks the loader's epoch: Lightning calls only that."""

    __slots__ = ("_cursor", "_feed")
    _cursor: Cursor
    _feed: Feed

    def __init__(self, feed: Feed, cursor: Cursor) -> None:
        object.__setattr__(self, "_feed", feed)
        object.__setattr__(self, "_cursor", cursor)

    def set_epoch(self, epoch: int) -> None:
        self._cursor.set_epoch(integer("epoch", epoch, 0, 2**63 - 1))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return SamplerView if self._feed.sampler is None else type(self._feed.sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._feed.sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._feed.sampler, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _same, (self._feed.sampler,)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return self._feed.extent()[1]

    def __iter__(self) -> Iterator[Any]:
        sampler = self._feed.sampler
        if isinstance(self._feed, IndexedFeed) and not hasattr(sampler, "__iter__"):
            return self._feed.order(self._cursor.mark._replace(position=0))
        return iter(sampler)

    def __eq__(self, other: object) -> bool:
        return self._feed.sampler is (other._feed.sampler if type(other) is SamplerView else other)

    def __hash__(self) -> int:
        return id(self._feed)

    def __repr__(self) -> str:
        return repr(self._feed.sampler)


def _same(sampler: Any) -> Any:
    return sampler
