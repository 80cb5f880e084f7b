"""Between the workers and the consumer: the output's kind, and the copy to a device one step ahead."""

from collections.abc import Iterator
from typing import Any

from batchline._context.running import WorkerInfo
from batchline._device.output import converter
from batchline._loader.options import Destination
from batchline._workers.failure import Failure
from batchline._workers.manager import WorkerLease, WorkerManager
from batchline._workers.protocol import AnyWorker, WorkerConfig


class Stage:
    """Made on the consumer's thread, whose current device it takes. It is also the job of its own copying thread."""

    gathering = None

    def __init__(self, destination: Destination) -> None:
        self._convert = converter(destination.output, destination.device)
        self._transfer = None
        self._ahead = destination.pin or destination.device is not None
        self._lease: WorkerLease[Any, Any] | None = None
        if self._ahead and destination.output == "torch":
            from batchline._device.transfer import Transfer

            self._transfer = Transfer(destination.device, destination.pin)

    def run(self, results: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        if not self._ahead:
            return results
        self._lease = WorkerLease(WorkerManager(), WorkerConfig(1, "threads", prefetch_factor=1), self)
        return ((item.value[0], staged) for item, staged in self._lease.run(map(AnyWorker, results)))

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        """The copying thread needs no set-up."""

    def __call__(self, item: AnyWorker[tuple[Any, Any]]) -> Any:
        result = item.value[1]
        return result if isinstance(result, Failure) or not len(result[1]) else (self._begin(result[0]), *result[1:])

    def describe(self, task: Any, place: int) -> str:
        return "the copy to the device"

    def _begin(self, batch: Any) -> Any:
        batch = batch if self._convert is None else self._convert(batch)
        return batch if self._transfer is None else self._transfer.begin(batch)

    def finish(self, batch: Any) -> Any:
        """On the consumer's thread: a batch from `run`, ready for use."""
        if not self._ahead:
            batch = self._begin(batch)
        return batch if self._transfer is None else self._transfer.finish(batch)

    def whole(self, batch: Any) -> Any:
        """The same for a batch that has not been through `run`."""
        return self.finish(self._begin(batch) if self._ahead else batch)

    def end(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.interrupt()
            lease.end(False)
