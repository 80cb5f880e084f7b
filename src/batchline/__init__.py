"""Fast, reproducible, resumable training batches for PyTorch, JAX and NumPy."""

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batchline._collate.default import collate
    from batchline._collate.pad import Pad, Padded
    from batchline._collate.records import PadRecords
    from batchline._context.running import epoch, rng, worker_info
    from batchline._errors import EmptyError, Error, FormatError, LoaderTimeout, Skip, StateError, WorkerError
    from batchline._formats.batch_file import write_batch_file
    from batchline._formats.tar.writer import ShardWriter
    from batchline._loader.loader import DataLoader
    from batchline._order.basic import RandomSampler, SequentialSampler
    from batchline._order.bucket import BucketSampler
    from batchline._order.importance import ImportanceSampler
    from batchline._order.mix import MixSampler
    from batchline._order.protocol import Sampler
    from batchline._order.shard import ShardSampler
    from batchline._order.stratified import StratifiedSampler
    from batchline._order.weighted import WeightedRandomSampler
    from batchline._sources.arrays import Arrays
    from batchline._sources.batch_files import BatchFiles
    from batchline._sources.generated import Generated
    from batchline._sources.image_folder import ImageFolder
    from batchline._sources.packed import Packed
    from batchline._sources.shards import Shards
    from batchline._sources.split import random_split
    from batchline._sources.table import Table
    from batchline._sources.tokens import Tokens
    from batchline._sources.views import Concat, Subset
    from batchline._stream.stream import Stream
    from batchline._transforms.crops import CenterCrop, RandomResizedCrop
    from batchline._workers.numa import Numa

if sys.version_info >= (3, 14):
    importlib.import_module("batchline._workers.start_method")  # before a progress bar, say, can fix the default

__version__ = "0.2.0"

__all__ = [
    "Arrays",
    "BatchFiles",
    "BucketSampler",
    "CenterCrop",
    "Concat",
    "DataLoader",
    "EmptyError",
    "Error",
    "FormatError",
    "Generated",
    "ImageFolder",
    "ImportanceSampler",
    "LoaderTimeout",
    "MixSampler",
    "Numa",
    "Packed",
    "Pad",
    "PadRecords",
    "Padded",
    "RandomResizedCrop",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "ShardSampler",
    "ShardWriter",
    "Shards",
    "Skip",
    "StateError",
    "StratifiedSampler",
    "Stream",
    "Subset",
    "Table",
    "Tokens",
    "WeightedRandomSampler",
    "WorkerError",
    "collate",
    "epoch",
    "random_split",
    "rng",
    "worker_info",
    "write_batch_file",
]

# A module is imported when one of its names is first used, so a program pays only for what it needs.
# lazy_loader does the same, but its own imports take 4 ms or more, and all of this file takes 0.7.
_HOMES = {
    "_collate.default": ["collate"],
    "_collate.pad": ["Pad", "Padded"],
    "_collate.records": ["PadRecords"],
    "_context.running": ["epoch", "rng", "worker_info"],
    "_errors": ["EmptyError", "Error", "FormatError", "LoaderTimeout", "Skip", "StateError", "WorkerError"],
    "_formats.batch_file": ["write_batch_file"],
    "_formats.tar.writer": ["ShardWriter"],
    "_loader.loader": ["DataLoader"],
    "_order.basic": ["RandomSampler", "SequentialSampler"],
    "_order.bucket": ["BucketSampler"],
    "_order.importance": ["ImportanceSampler"],
    "_order.mix": ["MixSampler"],
    "_order.protocol": ["Sampler"],
    "_order.shard": ["ShardSampler"],
    "_order.stratified": ["StratifiedSampler"],
    "_order.weighted": ["WeightedRandomSampler"],
    "_sources.arrays": ["Arrays"],
    "_sources.batch_files": ["BatchFiles"],
    "_sources.generated": ["Generated"],
    "_sources.image_folder": ["ImageFolder"],
    "_sources.packed": ["Packed"],
    "_sources.shards": ["Shards"],
    "_sources.split": ["random_split"],
    "_sources.table": ["Table"],
    "_sources.tokens": ["Tokens"],
    "_sources.views": ["Concat", "Subset"],
    "_stream.stream": ["Stream"],
    "_transforms.crops": ["CenterCrop", "RandomResizedCrop"],
    "_workers.numa": ["Numa"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(importlib.import_module(f"batchline.{module}"), name)
                return value
        raise AttributeError(f"module 'batchline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
