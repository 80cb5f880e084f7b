"""One of two JAX processes with two devices each. It checks what it can alone, and prints what the two must share."""

import json
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from loopback import bind_jax_collectives

import batchline as bl

ADDRESS, PROCESS = sys.argv[1], int(sys.argv[2])
bind_jax_collectives()
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(ADDRESS, 2, PROCESS, coordinator_bind_address=ADDRESS, cluster_detection_method="deactivate")
GRID = np.array(jax.devices()).reshape(2, 2)  # a row for each process


def sharding(*spec, grid=GRID):
    return NamedSharding(Mesh(grid, ("process", "local")), PartitionSpec(*spec))


DATA, EVERYWHERE = sharding(("process", "local")), sharding()


def unchanged(batch):
    return batch


def whole(batch):
    everywhere = NamedSharding(jax.tree.leaves(batch)[0].sharding.mesh, PartitionSpec())
    return jax.tree.map(np.asarray, jax.jit(unchanged, out_shardings=everywhere)(batch))


def held(array):
    """What this process's devices hold."""
    return sorted({value for shard in array.addressable_shards for value in np.ravel(shard.data).tolist()})


def noisy(sample):
    return sample["id"], sample["x"] + np.float32(bl.rng().random())


def check_global_batches(device, rank, world_size, /, **options):
    """Each step holds the samples of one process's step of the global size, with the same draws."""
    data = {"id": np.arange(27), "x": np.arange(108, dtype=np.float32).reshape(27, 4)}
    common = {"shuffle": True, "drop_last": True, "transform": noisy}
    loader = bl.DataLoader(data, 8 // world_size, device=device, **common, **options)
    alone = bl.DataLoader(data, 8, seed=0, distributed=False, **common)
    own = bl.DataLoader(
        data["id"], 8 // world_size, shuffle=True, drop_last=True, seed=0, rank=rank, world_size=world_size
    )
    assert len(loader) == 3
    for batch, (ids, x), own_ids in zip(loader, alone, own, strict=True):
        assert batch[1].sharding == device and batch[1].shape == (8, 4)
        assert held(batch[0]) == sorted(own_ids)
        found_ids, found_x = whole(batch)
        np.testing.assert_array_equal(np.sort(found_ids), np.sort(ids))
        np.testing.assert_array_equal(found_x[np.argsort(found_ids)], x[np.argsort(ids)])
    np.testing.assert_array_equal(whole(loader.batch(2, 0))[1], found_x)


def replicas():
    """With no seed given, and only one rank."""
    loader = bl.DataLoader(np.arange(1000), 500, shuffle=True, device=sharding("local"))
    return [[shard.data.tolist()[:5] for shard in batch.addressable_shards] for batch in loader]


def check_a_stream():
    loader = bl.DataLoader(bl.Stream(range(19)), 4, drop_last=True, device=DATA)
    assert [sorted(whole(batch).tolist()) for batch in loader] == [list(range(8)), list(range(8, 16))]


def check_a_resume_under_another_sharding():
    first = bl.DataLoader(np.arange(24), 4, shuffle=True, seed=3, device=DATA)
    seen = whole(next(batches := iter(first))).tolist()
    resumed = bl.DataLoader(np.arange(24), 8, shuffle=True, device=sharding("local"))
    resumed.load_state_dict(first.state_dict())
    batches.close()
    assert sorted(seen + [value for batch in resumed for value in whole(batch).tolist()]) == list(range(24))


def check_that_every_process_may_load_the_whole_batch():
    loader = bl.DataLoader(np.arange(12), 8, output="jax", device=DATA, distributed=False)
    assert [whole(batch).tolist() for batch in loader] == [list(range(8)), list(range(8, 12))]


def check_padded_accuracy(samples, device):
    x = np.random.default_rng(0).normal(size=(samples, 4)).astype(np.float32)
    y, traces = np.arange(samples) % 4, []

    @jax.jit
    def step(batch, mask):
        traces.append(mask.shape)
        return ((batch[0].argmax(1) == batch[1]) & mask).sum(), mask.sum()

    loader = bl.DataLoader((x, y), 4, shuffle=True, pad_last=True, device=device)
    right, count = np.sum([[int(total) for total in step(*padded)] for padded in loader], axis=0)
    assert (right, count, len(traces)) == ((x.argmax(1) == y).sum(), samples, 1)


def check_refusals():
    for message, options in [
        (f"rank {PROCESS} of 2, but .* rank {1 - PROCESS} of 2", {"rank": 1 - PROCESS, "world_size": 2}),
        ("drop_last=True or pad_last=True", {"dataset": np.arange(12)}),
        ("drop_last=True or pad_last=True", {"dataset": iter(range(16))}),
        ("multiple of 2, not 3", {"batch_size": 3, "drop_last": True}),
        ("batch_sampler", {"batch_size": 1, "batch_sampler": [[0, 1]], "presplit": False}),
        ("on_error='replace'", {"on_error": "skip"}),
        ("Pad needs a length", {"collate_fn": bl.Pad(multiple_of=8)}),
        ("output='numpy'", {"output": "numpy"}),
        ("differ in number", {"device": NamedSharding(Mesh(GRID.ravel()[:3], "data"), PartitionSpec("data"))}),
        ("no device of this process", {"device": sharding("local", grid=GRID[1 - PROCESS][None])}),
    ]:
        with pytest.raises(ValueError, match=message):
            bl.DataLoader(**{"dataset": np.arange(16), "batch_size": 4, "device": DATA, **options})
    for message, collate in [
        (r"shape \(\) cannot be joined", np.sum),
        (r"shape \(2,\) cannot be joined", lambda samples: np.array(samples[:2])),
        ("but the first one's were", lambda samples: np.zeros((4, 1 + samples[0]))),
    ]:
        with pytest.raises(ValueError, match=message):
            list(bl.DataLoader(np.arange(16), 4, collate_fn=collate, device=DATA))


check_global_batches(DATA, PROCESS, 2)
check_global_batches(DATA, PROCESS, 2, distributed=True, num_workers=2, backend="threads")
check_global_batches(sharding("process"), PROCESS, 2, rank=PROCESS, world_size=2)
check_global_batches(sharding("process", "local"), PROCESS, 2)
check_global_batches(sharding("process", grid=GRID[::-1]), 1 - PROCESS, 2)
check_global_batches(sharding(("local", "process")), PROCESS, 2)
check_global_batches(sharding("local", "process"), 0, 1, distributed=True)
check_global_batches(EVERYWHERE, 0, 1)
check_padded_accuracy(43, DATA)
check_padded_accuracy(17, sharding("process", "local"))
check_padded_accuracy(1, DATA)
check_padded_accuracy(43, sharding("local"))
check_a_stream()
check_a_resume_under_another_sharding()
check_that_every_process_may_load_the_whole_batch()
check_refusals()
print("found", json.dumps({"replicas": replicas()}))
