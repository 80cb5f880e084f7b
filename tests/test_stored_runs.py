"""Whole runs of the first release, for every source, sampler and stream stage, and for the drop-in.

tests/golden/runs.json has each run's batches, as digests, and the state after each of them. A new case is recorded by
running this file as a script, which leaves the cases that are there as they are.
"""

import hashlib
import json
import random
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import batchline as bl
import batchline.torch
from batchline import Stream

GOLDEN = Path(__file__).parent / "golden" / "runs.json"
N = 14
DATA = np.arange(N)


def write_files(folder):
    """Each kind of file under names that sort one way as text, and another way as numbers."""
    for suffix in ("tar", "tgz"):
        with bl.ShardWriter(folder / suffix / f"p-%d.{suffix}", max_count=2) as writer:
            for i in range(23):
                writer.write({"cls": i, "npy": np.full(2, i, np.float32), "txt": f"t{i}"})
    (folder / "tables").mkdir(), (folder / "tokens").mkdir()
    for number in (1, 2, 10):
        rows = {"a": np.arange(4) + 10 * number, "b": np.arange(4) / number, "s": [f"{number}-{i}" for i in range(4)]}
        pq.write_table(pa.table(rows), folder / "tables" / f"p-{number}.parquet")
        (np.arange(13, dtype=np.uint16) + 100 * number).tofile(folder / "tokens" / f"p-{number}.bin")
    for number in range(11):
        bl.write_batch_file(folder / "batches" / f"batch_{number}.bin", np.full((1, 2), number), [number])
    for i in range(9):
        (folder / "images" / "abc"[i % 3]).mkdir(parents=True, exist_ok=True)
        pixels = (np.arange(20 * 24 * 3).reshape(20, 24, 3) * (i + 1) % 251).astype(np.uint8)
        Image.fromarray(pixels).save(folder / "images" / "abc"[i % 3] / f"{i * 4}.bmp")
    return folder


def draw(sample=0):
    own = bl.rng().random() if bl.rng() is bl.rng() else 0.0  # the drop-in with no seed leaves it unseeded
    return sample, own, random.random(), np.random.rand(), torch.rand(()).item()


class Drawing:
    own_seed = epoch = 0

    def __len__(self):
        return N

    def __getitem__(self, index):
        return *draw(index), self.own_seed, self.epoch

    def seed(self, seed):
        self.own_seed = seed

    def set_epoch(self, epoch):
        self.epoch = epoch


class Failing(Drawing):
    def __getitem__(self, index):
        if index % 5 == 2:
            raise ValueError(index)
        return draw(index)


class Shuffling:
    def __len__(self):
        return N

    def __iter__(self):
        return iter(np.random.permutation(N).tolist())


class Rotating(Shuffling):
    start = 0

    def __iter__(self):
        self.start += 3
        return iter(np.roll(DATA, self.start).tolist())

    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


class Iterated(torch.utils.data.IterableDataset):
    def mine(self):
        info = torch.utils.data.get_worker_info()
        return range(N) if info is None else range(5 + 4 * info.id)

    def __iter__(self):
        return map(draw, self.mine())


class Stateful(Iterated):
    at = 0

    def __iter__(self):
        while self.at < len(self.mine()):
            self.at += 1
            yield draw(self.at)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


async def doubled(item):
    return 2 * item, bl.rng().random()


def not_nine(item):
    if item == 9:
        raise ValueError(item)
    return item


def pairs(items):
    return zip(items, items, strict=False)


def ours(dataset, batch_size=4, **options):
    return bl.DataLoader(dataset, batch_size, seed=3, **options)


def shuffled(dataset, **options):
    return ours(dataset, shuffle=True, **options)


def drop_in(dataset, batch_size=4, **options):
    return batchline.torch.DataLoader(dataset, batch_size, **options)


def shards(folder, kind="tar"):
    return bl.Shards(folder / kind, ("cls", "npy", "txt"))


def tars(folder):
    return Stream.shards(folder / "tar")


def tensors():
    return torch.utils.data.TensorDataset(torch.arange(N), torch.arange(N) / 4)


RUNS = {
    "Arrays": lambda _: shuffled(bl.Arrays(x=DATA, y=DATA / 2)),
    "a tuple of tensors": lambda _: shuffled((torch.arange(N), DATA), drop_last=True),
    "a tuple with a dataset": lambda _: shuffled((DATA, Drawing())),
    "a list": lambda _: shuffled([{"n": i} for i in range(N)], transform={"n": draw}),
    "single samples": lambda _: shuffled(DATA[:4], batch_size=None, transform=draw),
    "Packed": lambda _: shuffled(bl.Packed(map(str, DATA)), transform=draw),
    "Generated": lambda _: shuffled(bl.Generated(draw, N, seed=2)),
    "Table": lambda f: shuffled(bl.Table(f / "tables")),
    "Table stacked": lambda f: ours(bl.Table(f / "tables" / "*.parquet", {"x": ["a", "b"], "s": "s"})),
    "Tokens": lambda f: shuffled(bl.Tokens(f / "tokens", 4, stride=3)),
    "BatchFiles": lambda f: shuffled(bl.BatchFiles(f / "batches")),
    "BatchFiles whole": lambda f: ours(bl.BatchFiles(f / "batches", whole=True)),
    "Shards in order": lambda f: ours(shards(f), 8),
    "Shards": lambda f: shuffled(shards(f), batch_size=8),
    "Shards compressed": lambda f: shuffled(shards(f, "tgz"), batch_size=8),
    "Shards compressed on ranks": lambda f: shuffled(shards(f, "tgz"), batch_size=2, rank=2, world_size=5),
    "Shards in a Subset": lambda f: shuffled(bl.Subset(shards(f, "tgz"), DATA * 7 % 23)),
    "Shards in a Concat": lambda f: shuffled(bl.Concat(bl.Shards(f / "tgz", "cls"), (DATA,)), batch_size=10),
    "Shards in a tuple": lambda f: shuffled((shards(f, "tgz"), np.arange(23)), batch_size=8),
    "ImageFolder, random crop": lambda f: shuffled(
        bl.ImageFolder(f / "images"), transform=(bl.RandomResizedCrop(6, flip=True), None)
    ),
    "ImageFolder, centre crop": lambda f: ours(bl.ImageFolder(f / "images"), transform=(bl.CenterCrop(6, 8), draw)),
    "Subset": lambda _: shuffled(bl.random_split(Drawing(), [0.3, 0.7], seed=1)[1]),
    "Concat": lambda _: shuffled(bl.Concat(Drawing(), bl.Subset(Drawing(), [3, 1]))),
    "PyTorch's views": lambda _: shuffled(torch.utils.data.Subset(torch.utils.data.ConcatDataset([Drawing()]), DATA)),
    "own dataset in workers": lambda _: shuffled(Drawing(), num_workers=2, collate_fn=draw),
    "own dataset on ranks": lambda _: shuffled(Drawing(), batch_size=2, rank=1, world_size=3),
    "skip": lambda _: shuffled(Failing(), on_error="skip"),
    "replace": lambda _: shuffled(Failing(), on_error="replace"),
    "replace in shards": lambda _: ours(Failing(), sampler=bl.ShardSampler([6, 1, 7], 2), on_error="replace"),
    "replace, iterable sampler": lambda _: ours(Failing(), sampler=Shuffling(), on_error="replace"),
    "SequentialSampler": lambda _: ours(DATA, sampler=bl.SequentialSampler(N)),
    "RandomSampler": lambda _: ours(DATA, 8, sampler=bl.RandomSampler(N, num_samples=30)),
    "RandomSampler, replacement": lambda _: ours(DATA, sampler=bl.RandomSampler(N, True)),
    "WeightedRandomSampler": lambda _: ours(DATA, sampler=bl.WeightedRandomSampler(DATA)),
    "ImportanceSampler": lambda _: ours(DATA, sampler=bl.ImportanceSampler(DATA / 4)),
    "MixSampler": lambda _: ours(DATA, sampler=bl.MixSampler([4, 10], [2, 1])),
    "StratifiedSampler": lambda _: ours(DATA, sampler=bl.StratifiedSampler(DATA % 3)),
    "ShardSampler": lambda _: ours(DATA, 2, sampler=bl.ShardSampler([5, 0, 9]), rank=1, world_size=2),
    "BucketSampler": lambda _: ours(Drawing(), 1, batch_sampler=bl.BucketSampler(DATA + 1, 4, 30)),
    "iterable sampler": lambda _: ours(Drawing(), sampler=Shuffling()),
    "iterable sampler with a state": lambda _: ours(DATA, sampler=Rotating()),
    "iterable sampler, presplit": lambda _: ours(Drawing(), sampler=Shuffling(), presplit=True, rank=1, world_size=2),
    "iterable batch sampler": lambda _: ours(
        Drawing(), 1, batch_sampler=torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(DATA), 4, False)
    ),
    "shuffle": lambda _: ours(Stream(range(N)).shuffle(5).shuffle(3, seed=1).shuffle(4, vary=False), transform=draw),
    "map": lambda _: ours(Stream(range(N)).map(draw).select(lambda _: bl.rng().random() < 0.8).map(draw)),
    "map concurrently": lambda _: ours(Stream(range(N)).map(doubled, concurrency=3)),
    "map and skip": lambda _: ours(Stream(range(N)).map(not_nine, on_error="skip").check_empty().single_node_only()),
    "slice and repeat": lambda _: ours(Stream(range(N)).shuffle(N).slice(1, 12, 2).repeat(2)),
    "with_epoch": lambda _: ours(Stream(range(5)).shuffle(5).with_epoch(7), 2, rank=1, world_size=2),
    "batched": lambda _: ours(Stream(range(N)).batched(3).shuffle(3).unbatched().compose(pairs), 2),
    "mix": lambda _: ours(Stream.mix([Stream(range(9)).shuffle(4), Stream(range(50, 55)).shuffle(4)], [2, 1])),
    "read_tars": lambda f: ours(tars(f).shuffle(9).read_tars().decode().rename(y="cls").to_tuple("y", "npy"), 8),
    "split_by_node": lambda _: ours(Stream(range(N)).map(draw).split_by_node().shuffle(3), 2, rank=1, world_size=2),
    "split_by_worker": lambda f: ours(
        tars(f).shuffle(9).split_by_worker().read_tars().decode().to_tuple("cls").map(draw), 5, num_workers=2
    ),
    "IterableDataset": lambda _: ours(Iterated()),
    "IterableDataset in workers": lambda _: ours(Iterated(), 2, num_workers=2),
    "IterableDataset with a state": lambda _: ours(Stateful(), 2, rank=1, world_size=3, presplit=False),
    "IterableDataset with a state in workers": lambda _: ours(Stateful(), 2, num_workers=2),
    "drop-in": lambda _: drop_in(tensors(), 8, shuffle=True),
    "drop-in, generator": lambda _: drop_in(tensors(), 8, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "drop-in, workers": lambda _: drop_in(Drawing(), 8, shuffle=True, num_workers=2),
    "drop-in, persistent": lambda _: drop_in(Drawing(), 8, shuffle=True, num_workers=2, persistent_workers=True),
    "drop-in, sampler with a state": lambda _: drop_in(DATA, 8, sampler=Rotating()),
    "drop-in, stream": lambda _: drop_in(Iterated(), 8),
    "drop-in, stream in workers": lambda _: drop_in(Iterated(), 4, num_workers=2),
    "drop-in, seed": lambda _: drop_in(Drawing(), shuffle=True, seed=3),
    "drop-in, seed and tensors": lambda _: drop_in(tensors(), shuffle=True, seed=3),
    "drop-in, seed and sampler": lambda _: drop_in(Drawing(), sampler=Shuffling(), seed=3),
    "drop-in, seed and stream": lambda _: drop_in(Iterated(), 2, num_workers=2, seed=3),
}


def plain(value):
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [type(value).__name__, *map(plain, value)]
    return [str(value.dtype), value.tolist()] if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value


def digest(value):
    return hashlib.sha256(json.dumps(plain(value)).encode()).hexdigest()[:12]


def fresh(name, folder, seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    return RUNS[name](folder)


def resumed(name, folder, state):
    with fresh(name, folder, 1) as loader:
        loader.load_state_dict(state)
        return [digest(batch) for _ in range(2) for batch in loader]


def record(name, folder):
    """Two epochs, the digests of the states within them, and one whole state with what a resumed loader gives."""
    with fresh(name, folder, 0) as loader:
        steps = [(digest(batch), loader.state_dict()) for _ in range(2) for batch in loader]
    states = json.loads(json.dumps([state for _, state in steps]))
    state = states[len(states) // 2]
    return {
        "batches": [batch for batch, _ in steps],
        "states": list(map(digest, states)),
        "state": state,
        "resumed": resumed(name, folder, state),
    }


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def golden():
    return json.loads(GOLDEN.read_text())


@pytest.mark.filterwarnings("ignore:the epoch's last step repeats", "ignore:This DataLoader will create")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_batches_and_states_of_the_first_release_and_resumes_from_its_state(name, files, golden):
    assert record(name, files) == golden[name]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    known = json.loads(GOLDEN.read_text()) if GOLDEN.exists() else {}
    with tempfile.TemporaryDirectory() as temporary:
        written = write_files(Path(temporary))
        runs = {name: known.get(name) or record(name, written) for name in RUNS}
    GOLDEN.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in runs.items()) + "\n}\n")
