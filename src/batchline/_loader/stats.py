"""What a loader counts and times."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields
from itertools import chain
from typing import NamedTuple

from batchline._context.timing import Probe, Timing
from batchline._workers.protocol import WorkerConfig

_MOST_SLOWEST = 5


class SlowSample(NamedTuple):
    seconds: float
    description: str


@dataclass
class Stats:
    """Totals since the loader was made, on this rank. Printed, it says what holds the training back, and what to try.

    Attributes:
        batches: The batches that you have received.
        samples: The samples in them. Without `seed=`, the drop-in counts a batch as one sample unless its indices are
            a list or an array, and it counts an `IterableDataset`'s short batches as full.
        errors: The samples that raised, and were skipped or replaced.
        restarts: The workers that died.
        workers: The number of workers in the latest pass.
        backend: What they were, or `None` with no workers.
        elapsed_seconds: The time within passes, so not that of validation between them.
        wait_seconds: The part of that time which your loop spent waiting for a batch.
        startup_seconds: The part of that wait which was for each pass's first batch.
        read_seconds: The time in the dataset or in a stream's stages, and in seeding. Like the next two, it is summed
            over the workers.
        transform_seconds: The time in `transform` and `batch_transform`.
        collate_seconds: The time in collation, unless the dataset or a native transform makes the batch itself.
        device_seconds: The time to convert batches to `output`, pin them, and start their copy to the device.
        slowest: Up to five samples that took over 1 ms, or batches read in one call that took over 10 ms, each with its
            `seconds` and `description`. A worker's first sample is left out, since it pays for imports.
    """

    batches: int = 0
    samples: int = 0
    wait_seconds: float = 0.0
    errors: int = 0
    restarts: int = 0
    workers: int = 0
    backend: str | None = None
    elapsed_seconds: float = 0.0
    startup_seconds: float = 0.0
    read_seconds: float = 0.0
    transform_seconds: float = 0.0
    collate_seconds: float = 0.0
    device_seconds: float = 0.0
    slowest: tuple[SlowSample, ...] = ()

    def __post_init__(self) -> None:
        self._report: Callable[[], str] | None = None

    def as_dict(self) -> dict[str, float]:
        """The numbers, for a logger: all but `backend`, and of `slowest` only the first's `slowest_seconds`."""
        numbers = {one.name: getattr(self, one.name) for one in fields(self) if one.name not in ("backend", "slowest")}
        return numbers | {"slowest_seconds": self.slowest[0].seconds if self.slowest else 0.0}

    def __str__(self) -> str:
        return self._report() if self._report else repr(self)


class Meter:
    """The running totals behind `Stats`. A batch's timing only joins `pending`, since adding it up would cost more."""

    def __init__(self) -> None:
        self.totals = Stats()
        self.pending: list[Timing] = []
        self.config: WorkerConfig | None = None  # of the latest pass
        self.passes = 0
        self.probe = Probe()  # for the drop-in, whose job lasts only one pass
        self.probed = self.blocked = 0.0
        self.steps: Counter[str] = Counter()

    def add_up(self) -> Stats:
        totals, (pending, self.pending) = self.totals, (self.pending, [])
        if not pending:
            return totals
        read, transform, collate, details = zip(*pending, strict=True)
        totals.read_seconds += sum(read)
        totals.transform_seconds += sum(transform)
        totals.collate_seconds += sum(collate)
        slowest = {text: seconds for seconds, text in totals.slowest}
        for detail in chain.from_iterable(details):
            self.probed += detail.probed
            self.blocked += detail.blocked
            for name, seconds in detail.steps:
                self.steps[name] += seconds
            if detail.slowest is not None:
                seconds, text = detail.slowest
                slowest[text] = max(seconds, slowest.get(text, 0.0))
        ranked = sorted((SlowSample(seconds, text) for text, seconds in slowest.items()), reverse=True)
        totals.slowest = tuple(ranked[:_MOST_SLOWEST])
        return totals

    @property
    def work_seconds(self) -> float:
        totals = self.add_up()
        return totals.read_seconds + totals.transform_seconds + totals.collate_seconds
