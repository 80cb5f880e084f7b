"""Between the workers and the consumer: the output's kind, pinning, and the copy to a device one step ahead."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Protocol

from batchline._context.running import WorkerInfo
from batchline._context.user_code import is_a, is_sharding
from batchline._errors import choice
from batchline._loader.options import flag
from batchline._loader.producer import Loaded, Result, is_empty
from batchline._loader.stats import Stats
from batchline._types import Batch
from batchline._workers.failure import Failure
from batchline._workers.manager import WorkerLease, WorkerManager
from batchline._workers.protocol import AnyWorker, WorkerConfig

if TYPE_CHECKING:
    from batchline._device.sharding import GlobalRows


class Staging(Protocol):
    """Made for each pass on the consumer's thread, whose current device it takes."""

    threaded: bool  # whether `begin` runs on a thread of its own, one batch ahead of the consumer

    def begin(self, batch: Batch, /) -> Batch: ...

    def finish(self, begun: Batch, /) -> Batch:
        """On the consumer's thread: the batch, ready for use."""


def staged(results: Iterator[Result], staging: Staging, totals: Stats) -> Iterator[Result]:
    """The results, with `staging.begin` applied by a thread."""
    lease = WorkerLease(WorkerManager(), WorkerConfig(1, "threads", prefetch_factor=1))
    try:
        for task, begun in lease.run(_StagingJob(staging, totals), map(AnyWorker, results)):
            yield task.value[0], begun
            del task, begun
    finally:
        lease.interrupt()
        lease.end(sound=False)


class _StagingJob:
    gathering = None

    def __init__(self, staging: Staging, totals: Stats) -> None:
        self._begin, self._totals = staging.begin, totals

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        """The thread needs no set-up."""

    def __call__(self, task: AnyWorker[Result]) -> Loaded | Failure:
        loaded, started = task.value[1], perf_counter()
        if isinstance(loaded, Failure) or is_empty(loaded):
            return loaded
        begun = self._begin(loaded[0])
        self._totals.device_seconds += perf_counter() - started
        return begun, *loaded[1:]

    def describe(self, task: AnyWorker[Result], place: int) -> str:
        return "the copy to pinned memory or the device"


class DeviceStaging(Staging):
    def __init__(self, output: str, device: object, pin: bool, rows: "GlobalRows | None" = None) -> None:
        from batchline._device.output import converter

        self._convert = converter(output, device, rows)
        self._transfer = None
        self.threaded = pin or device is not None
        if self.threaded and output == "torch":
            from batchline._device.transfer import Transfer

            self._transfer = Transfer(device, pin)

    def begin(self, batch: Batch, /) -> Batch:
        batch = batch if self._convert is None else self._convert(batch)
        return batch if self._transfer is None else self._transfer.begin(batch)

    def finish(self, begun: Batch, /) -> Batch:
        return begun if self._transfer is None else self._transfer.finish(begun)


def checked_staging(
    output: str | None, device: object, pin_memory: bool, rows: "GlobalRows | None" = None
) -> Callable[[], Staging] | None:
    """What makes each pass's staging, or `None` if batches go out as they are."""
    choice("output", output, None, "numpy", "torch", "jax")
    pin = flag("pin_memory", pin_memory)
    if output is None and not pin and device is None:
        return None
    for_jax = is_sharding(device) or is_a(device, "jax", "Device")
    output = output or ("jax" if for_jax else "torch")
    if (pin and output != "torch") or (device is not None and output == "numpy"):
        raise ValueError(f"{'pin_memory' if pin else 'device'} cannot go with output={output!r}")
    from batchline._device.output import converter

    converter(output, device)  # a missing package or device should stop the program here
    if output == "torch" and (pin or device is not None):
        from batchline._device.transfer import can_pin, torch_device

        found = None if device is None else torch_device(device)
        device, pin = None if found is None or found.type == "cpu" else found, pin and can_pin()
    return partial(DeviceStaging, output, device, pin, rows)
