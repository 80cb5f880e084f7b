"""The drop-in: PyTorch's constructor and attributes, in front of one of two kinds of order."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Self, TypeVar

import torch.utils.data

from batchline._errors import integer
from batchline._loader.lightning import callers, follow_lightning
from batchline._loader.options import StartMethod
from batchline._loader.stats import Stats
from batchline._types import Batch, Sample, StateDict
from batchline.torch._checkpoint import epoch_sampler
from batchline.torch._compat import TorchCompat
from batchline.torch._seeded import EpochForwarder, SeededEpochs

Item = TypeVar("Item", covariant=True)


class DataLoader(torch.utils.data.DataLoader[Item]):
    """A drop-in for `torch.utils.data.DataLoader` that runs on batchline's workers, and can resume in mid-epoch.

    It takes PyTorch's arguments, and gives the batches that PyTorch would give after the same `torch.manual_seed`.

    Args:
        seed: Use the order and the randomness of `batchline.DataLoader` in place of PyTorch's. They are the same for
            any number of workers, and resume exactly. A dataset's `seed(n)` method is then called too, `generator`
            and data pipes are refused, and batches always come in order.
    """

    _just_loaded: StateDict | None = None
    _rebuilt: "DataLoader[Item] | None" = None

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[Item],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Sample] | None = None,
        batch_sampler: Iterable[Sample] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Sample], Batch] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: StartMethod = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
    ) -> None:
        if seed is not None and generator is not None:
            raise ValueError("seed and generator both decide the order: pass one of them")
        if seed is not None and isinstance(dataset, torch.utils.data.IterDataPipe | torch.utils.data.MapDataPipe):
            raise ValueError("a DataPipe is shuffled and sharded by PyTorch's own seeds: pass generator=, not seed=")
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order = in_order
        own_sampler = sampler is None and batch_sampler is None
        self._epochs = TorchCompat(own_sampler) if seed is None else SeededEpochs(own_sampler)
        if seed is not None:
            # Lightning rebuilds a loader from those of its arguments that it finds in vars().
            self.seed = integer("seed", seed, 0, 2**64 - 1)
        # Lightning tells the epoch only to `sampler` and `batch_sampler.sampler`. The user's objects stay unchanged.
        if own_sampler:
            self.sampler.set_epoch = self._epochs.set_epoch
        elif seed is not None and epoch_sampler(self) is None:
            if sampler is None:
                self.sampler.set_epoch = self._epochs.set_epoch
            elif self.batch_sampler is not None:
                self.batch_sampler.sampler = EpochForwarder(sampler, self._epochs.set_epoch)

        # On several ranks Fabric iterates a copy around a DistributedSampler, and the user holds only the original.
        for frame in callers("Fabric._setup_dataloader"):
            if isinstance(original := frame.f_locals.get("dataloader"), DataLoader):
                original._rebuilt = self
                if original._just_loaded is not None:
                    self.load_state_dict(original._just_loaded)

    def __iter__(self) -> Iterator[Item]:
        follow_lightning(self, self._just_loaded)
        self._just_loaded = self._rebuilt = None
        return self._epochs.iterator(self)

    def __setattr__(self, name: str, value: object) -> None:
        # A subclass may have a seed of its own.
        if name == "seed" and type(self) is DataLoader and not isinstance(self._epochs, SeededEpochs):
            raise ValueError("this loader follows PyTorch's generators: to give it a seed, pass seed= when making it")
        super().__setattr__(name, value)

    @property
    def epoch(self) -> int:
        """The current epoch. Assign it to choose the epoch of the next loop."""
        return self.__dict__["epoch"] if "epoch" in self.__dict__ else self._epochs.epoch(self)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        if type(self) is DataLoader:
            self._epochs.set_epoch(epoch)
        else:
            self.__dict__["epoch"] = epoch  # a subclass written for PyTorch counts its own

    def state_dict(self) -> StateDict:
        """The position after the last batch that your loop has received, as a JSON value."""
        return self._epochs.save(self) if self._rebuilt is None else self._rebuilt.state_dict()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next loop continue from a saved state."""
        loader = self if self._rebuilt is None else self._rebuilt
        loader._epochs.load(loader, state)
        loader._just_loaded = dict(state)

    def stats(self) -> Stats:
        """Counts and timings so far. Printed, they say whether the loader holds the training back, and what to try."""
        return self._epochs.stats(self) if self._rebuilt is None else self._rebuilt.stats()

    def __repr__(self) -> str:
        stats = self._epochs.stats(self)
        workers = f"{stats.workers}" + f", backend={stats.backend!r}" * bool(stats.workers)
        name, data = type(self).__name__, type(self.dataset).__name__
        return f"<{name} of {data}, batch_size={self.batch_size}, workers={workers}>"

    def close(self) -> None:
        """End all workers, also those of an unfinished loop, and free their memory. The next loop starts new ones."""
        self._epochs.close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


DataLoader.__module__ = "batchline.torch"
