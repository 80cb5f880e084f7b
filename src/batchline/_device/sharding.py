"""JAX shardings: which rows of a global batch this process holds, and those rows as a global array."""

import sys
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from batchline._collate.tree import leaves
from batchline._context.user_code import is_a, is_sharding
from batchline._types import Batch

if TYPE_CHECKING:
    import jax
    from jax.sharding import Sharding


def for_axes(device: object, axes: int) -> object:
    """A sharding without the axes that a field lacks, so that one sharding serves images, labels and masks."""
    if not is_sharding(device) or not is_a(device, "jax.sharding", "NamedSharding") or len(device.spec) <= axes:
        return device
    spec = sys.modules["jax.sharding"].PartitionSpec(*device.spec[:axes])
    return type(device)(device.mesh, spec, memory_kind=device.memory_kind)


class GlobalRows(NamedTuple):
    """This process's rows of a global batch. Processes that hold the same rows are replicas, with the same `rank`."""

    rank: int
    world_size: int
    parts: int  # into which they are cut for its devices
    batch_size: int | None


def process_share(sharding: "Sharding") -> tuple[int, int, int]:
    """The first three fields of `GlobalRows`."""
    axes = len(sharding.spec) if is_a(sharding, "jax.sharding", "NamedSharding") else 1
    starts: dict[int, set[int]] = {}
    for device, index in sharding.devices_indices_map((len(sharding.device_set),) * max(1, axes)).items():
        starts.setdefault(device.process_index, set()).add(index[0].start or 0)
    shares = sorted({tuple(sorted(rows)) for rows in starts.values()})
    if len({len(rows) for rows in shares}) > 1 or sum(map(len, shares)) > len(set().union(*shares)):
        raise ValueError(
            f"device={sharding} gives the processes rows that overlap in part, or differ in number, so it makes no "
            "ranks of them. Arrange the mesh so that each process's devices form a block of it, or pass "
            "distributed=False to have every process load the whole batch"
        )
    if (process := sys.modules["jax"].process_index()) not in starts:
        raise ValueError(f"device={sharding} has no device of this process, number {process}")
    return shares.index(tuple(sorted(starts[process]))), len(shares), len(shares[0])


class GlobalArrays:
    """Makes one pass's fields into global arrays.

    No process sees another's shapes, and JAX takes them to be equal. So each must keep those of its first batch.
    """

    def __init__(self, sharding: object, rows: GlobalRows) -> None:
        self._sharding, self._rows = sharding, rows
        self._first: list[str] | None = None

    def put(self, field: "np.ndarray | jax.Array") -> "jax.Array":
        """Unlike `jax.device_put`, this waits for no other process, so it may run beside the training step."""
        _, world_size, _, batch_size = self._rows
        if world_size > 1 and (not field.ndim or len(field) % (batch_size or 1)):
            raise ValueError(
                f"a field of shape {field.shape} cannot be joined with those of the other processes: under a sharding "
                f"that spans them, each needs a first axis{f' of batch_size={batch_size}' if batch_size else ''}"
            )
        shape = (len(field) * world_size, *field.shape[1:]) if field.ndim else ()
        return sys.modules["jax"].make_array_from_process_local_data(for_axes(self._sharding, field.ndim), field, shape)

    def checked(self, batch: Batch) -> Batch:
        if self._rows.world_size == 1:
            return batch
        shapes = [f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves(batch) if is_a(leaf, "jax", "Array")]
        self._first = self._first or shapes
        if shapes != self._first:
            raise ValueError(
                f"this batch's global arrays are {', '.join(shapes)}, but the first one's were "
                f"{', '.join(self._first)}. Under a sharding that spans processes, all batches need the same shapes, "
                "or those of two processes could differ: pad them to a fixed length"
            )
        return batch
