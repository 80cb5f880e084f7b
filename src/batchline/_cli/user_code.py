"""`module:object`: a dataset, loader or function of the user's."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import click

from batchline._collate.fieldwise import Spec
from batchline._context.user_code import is_a
from batchline._errors import Error
from batchline._loader.loader import DataLoader
from batchline._sources.adapt import as_dataset
from batchline._sources.dataset import as_source, is_indexed, is_torch_stream
from batchline._sources.protocol import Source, describe_index
from batchline._stream.sources import as_iterable, is_iterable
from batchline._types import Sample
from batchline._workers.protocol import WorkerConfig

if TYPE_CHECKING:
    import torch

_NAME = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d][\w.]*)")


@dataclass(frozen=True)
class Pipeline:
    """A dataset and what is done with it."""

    dataset: Sample
    transform: Spec = None
    collate_fn: Spec = None
    batching: dict[str, object] = field(default_factory=dict)  # a loader's arguments for order and batch size
    on_error: str = "raise"
    workers: WorkerConfig | None = None  # of the user's own loader
    batch_transform: Spec = None  # only `bench` makes batches, and so applies this

    @property
    def length(self) -> int | None:
        return len(self.dataset) if is_indexed(self.dataset) else None

    @property
    def source(self) -> Source | None:
        """`None` for a stream."""
        return as_source(self.dataset) if is_indexed(self.dataset, sized=False) else None

    def describe(self, number: int) -> str:
        return f"sample {number}" if (source := self.source) is None else describe_index(source, number)

    def loader(self, **arguments: object) -> DataLoader:
        steps = {"transform": self.transform, "collate_fn": self.collate_fn, "on_error": self.on_error}
        make: Callable[..., DataLoader] = DataLoader
        return make(self.dataset, max_errors=None, distributed=False, **{"seed": 0, **steps, **arguments})

    def first_samples(self, count: int, shuffle: bool = False, seed: int = 0) -> list[tuple[str, Sample]]:
        """Each with where it is from."""
        indexed = self.length is not None
        with self.loader(batch_size=count, collate_fn=list, shuffle=shuffle and indexed, seed=seed) as loader:
            if not (samples := next(iter(loader), None)):
                raise Error("the source has no sample")
            numbers = map(int, loader.indices()) if indexed else range(len(samples))
            return list(zip(map(self.describe, numbers), samples, strict=True))


def is_object_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def find_object(text: str) -> Sample:
    """What `package.module:name` or `path/file.py:name` stands for. The current folder is searched first."""
    if not (parts := _NAME.fullmatch(text)):
        raise click.UsageError(f"expected module:object or file.py:object, not {text}")
    module, folder = parts[1], os.getcwd()
    if from_file := module.endswith(".py"):
        os.stat(module)
        folder, module = os.path.split(os.path.abspath(module).removesuffix(".py"))
    sys.path[:0] = [path for path in dict.fromkeys((folder, os.getcwd())) if path not in sys.path]
    importlib.invalidate_caches()
    try:
        found = importlib.import_module(module)
    except (Exception, SystemExit) as error:
        error.add_note(f"while importing {module} for {text}")
        raise
    if from_file and os.path.realpath(getattr(found, "__file__", None) or "") != os.path.realpath(parts[1]):
        raise Error(f"the name {module} belongs to another module; rename {parts[1]}")
    for name in parts[2].split("."):
        found = getattr(found, name)
    return found


def open_object(text: str) -> Pipeline:
    found = find_object(text)
    if inspect.isclass(found) or (callable(found) and not _is_data(found)):
        make = found
        try:
            found = make()
        except Exception as error:
            error.add_note(f"while calling {text} with no arguments")
            raise
        if is_one_shot(found):
            found = as_iterable(lambda: (yield from make()))  # which can be read more than once
    if isinstance(found, DataLoader):
        return _of_loader(found)
    if is_a(found, "torch.utils.data", "DataLoader"):
        return _of_torch_loader(found)
    if not _is_data(found):
        raise Error(f"{text} is a {type(found).__name__}, not a dataset, a loader, or a function that returns one")
    return Pipeline(as_dataset(found))


def is_one_shot(data: object) -> bool:
    return isinstance(data, Iterator) and not (is_indexed(data) or is_torch_stream(data) or hasattr(data, "seed"))


def _is_data(value: object) -> bool:
    return is_indexed(value) or is_iterable(value)


def _of_loader(loader: DataLoader) -> Pipeline:
    processing, order = loader._processing, loader._batching
    batching: dict[str, object] = {"batch_size": order.batch_size, "shuffle": order.shuffle, "sampler": order.sampler}
    return Pipeline(
        loader.dataset,
        processing.transform_spec,
        processing.collate_spec,
        {"batch_sampler": order.sampler} if order.batched else batching,
        processing.on_error,
        loader._context.workers,
        processing.batch_transform,
    )


def _of_torch_loader(loader: "torch.utils.data.DataLoader") -> Pipeline:
    stock = getattr(loader.collate_fn, "__module__", "").startswith("torch.utils.data")
    if not is_indexed(loader.dataset, sized=False):
        batching = {"batch_size": loader.batch_size}
    elif loader.batch_size is None and loader.batch_sampler is not None:
        batching = {"batch_sampler": loader.batch_sampler}
    else:
        batching = {"batch_size": loader.batch_size, "sampler": loader.sampler}
    workers = WorkerConfig(loader.num_workers, "processes", loader.prefetch_factor or 2)
    return Pipeline(loader.dataset, None, None if stock else loader.collate_fn, batching, workers=workers)
