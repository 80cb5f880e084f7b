"""What a JAX sharding that spans processes means for a loader: its rank, and the batches that it must give."""

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from batchline._collate.fieldwise import functions_in
from batchline._collate.pad import Pad
from batchline._collate.records import PadRecords
from batchline._context.ranks import Ranks
from batchline._device.sharding import GlobalRows, process_share
from batchline._loader.options import Batching
from batchline._loader.processing import Processing
from batchline._loader.producer import EpochLength

if TYPE_CHECKING:
    from jax.sharding import Sharding

_WHY = "device= is a sharding that spans processes, whose batches must all have one shape"


def checked_rows(device: "Sharding", given: Ranks | None, batch_size: int | None) -> GlobalRows | None:
    """This process's rows of a global batch; `None` where the ranks that were `given` decide what it loads."""
    if given is not None:
        # Some processes may together be one rank, with others under a sharding of their own.
        if len({each.process_index for each in device.device_set}) < sys.modules["jax"].process_count():
            return None
        if given.world_size == 1:
            return GlobalRows(0, 1, 1, batch_size)
    rows = GlobalRows(*process_share(device), batch_size)
    if given is not None and (given.rank, given.world_size) != (rows.rank, rows.world_size):
        raise ValueError(
            f"the sharding in device= makes this process rank {rows.rank} of {rows.world_size}, but the loader was "
            f"told that it is rank {given.rank} of {given.world_size}: leave out rank, world_size and distributed"
        )
    if batch_size is not None and batch_size % rows.parts:
        raise ValueError(
            f"the sharding in device= cuts each process's batch into {rows.parts} parts, so batch_size must be a "
            f"multiple of {rows.parts}, not {batch_size}"
        )
    return rows


def check_shapes(
    rows: GlobalRows, batching: Batching, processing: Processing, length: Callable[[], EpochLength]
) -> None:
    """Refuse what would give the processes batches of different shapes: JAX would hang, or compute nonsense."""
    if rows.world_size * rows.parts == 1:
        return
    if batching.batched:
        raise ValueError(f"{_WHY}, so it cannot go with a batch_sampler: use batch_size and a sampler")
    if processing.on_error == "skip" and not batching.pad_last:
        raise ValueError(f"{_WHY}, and on_error='skip' shortens them: use on_error='replace', or pad_last=True")
    for collate in functions_in("collate_fn", processing.collate_spec):
        if rows.world_size > 1 and isinstance(collate, Pad | PadRecords) and collate._length is None:
            raise ValueError(f"{_WHY}, so {type(collate).__name__} needs a length=")
    if batching.drop_last or batching.pad_last:
        return
    with contextlib.suppress(TypeError):  # a stream may have no length
        if (epoch := length()).samples == epoch.steps * (batching.batch_size or 1):
            return
    raise ValueError(f"{_WHY}, and an epoch's last may be short: pass drop_last=True or pad_last=True")
