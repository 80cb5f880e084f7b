"""The order in which workers that each read a stream of their own give their batches."""

from collections.abc import Callable, Sequence


class RoundRobin:
    """Workers take turns, leaving out those whose streams have ended. `given` counts each one's batches so far."""

    def __init__(self, given: Sequence[int], first: int | None = None) -> None:
        self._given = list(given)
        self._ended: set[int] = set()
        # Unless it is known, the turn follows that of the last worker that is ahead.
        self._next = len(given) - self._given[::-1].index(max(given)) if first is None else first

    def __bool__(self) -> bool:
        return len(self._ended) < len(self._given)

    def end(self, worker: int) -> None:
        self._ended.add(worker)

    def take(self, load: Callable[[int], int] | None = None) -> tuple[int, int]:
        """The worker whose turn it is, or the first with the least `load`; and its batch's number."""
        count = len(self._given)
        live = (turn % count for turn in range(self._next, self._next + count) if turn % count not in self._ended)
        worker = next(live) if load is None else min(live, key=load)
        self._next = worker + 1
        self._given[worker] += 1
        return worker, self._given[worker] - 1
