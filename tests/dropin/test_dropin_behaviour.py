"""The drop-in's arguments, attributes, exceptions and workers."""

import contextlib
import copy
import gc
import inspect
import multiprocessing.connection
import os
import pickle
import signal
import threading
import time

import pytest
from datasets_for_tests import Calls
from support import run_script, same

torch = pytest.importorskip("torch")

from dropin_data import Indexed, Streamed, indices, seed_all  # noqa: E402
from torch.utils import data  # noqa: E402

import batchline as bl  # noqa: E402
from batchline.torch import DataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
seeds = pytest.mark.parametrize("seed", [None, 3])


def once(path):
    """True only the first time, in whichever process."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def outcomes(batches):
    """What each `next()` gives or raises, up to the end."""
    seen = []
    while True:
        try:
            seen.append(next(batches).tolist())
        except StopIteration:
            if hasattr(batches, "_shutdown_workers"):
                batches._shutdown_workers()  # PyTorch's exceptions leave it in a cycle, whose collection takes seconds
            return seen
        except Exception as error:
            seen.append(type(error))


def test_signature_and_attributes_are_pytorchs():
    ours, theirs = (inspect.signature(kind).parameters.values() for kind in (DataLoader, data.DataLoader))
    assert [(p.name, p.kind, p.default) for p in ours][:-1] == [(p.name, p.kind, p.default) for p in theirs]
    loaders = [kind(range(10), 3, True, num_workers=1) for kind in (DataLoader, data.DataLoader)]
    ours, theirs = ({k: type(v) for k, v in vars(loader).items() if k[0] != "_"} for loader in loaders)
    assert ours == theirs
    assert isinstance(loaders[0], data.DataLoader) and DataLoader[int]
    assert len(loaders[0]) == len(iter(loaders[0])) == 4


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": -1},
        {"batch_size": 0},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [0, 1]},
        {"multiprocessing_context": "thread", "num_workers": 1},
        {"sampler": [0, 9]},
        {"sampler": [0, 1.5]},
        {"batch_sampler": [[]]},
        {"sampler": 5},
    ],
)
def test_bad_arguments_raise_what_pytorch_raises(arguments):
    dataset = data.TensorDataset(torch.arange(3))
    with pytest.raises(Exception) as theirs:
        list(data.DataLoader(dataset, **arguments))
    with pytest.raises(theirs.type):
        list(DataLoader(dataset, **arguments))


def test_bad_arguments_for_workers_raise_the_kinds_that_pytorch_raises():
    with pytest.raises(AssertionError, match="prefetch_factor"):
        iter(DataLoader(range(3), num_workers=1, prefetch_factor=0))
    with pytest.raises(KeyError, match="starting worker 0"):
        list(DataLoader(range(3), num_workers=1, worker_init_fn=lambda worker: {}[worker]))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("error", [KeyError, StopIteration])
def test_a_samples_exception_comes_at_its_turn(workers, error):
    def sample(index):
        if index == 5:
            raise error(index)
        return index

    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    ours, theirs = (kind(Calls(10, sample), 2, **options) for kind in (DataLoader, data.DataLoader))
    assert outcomes(iter(ours)) == outcomes(iter(theirs))


def test_an_exception_names_the_worker_and_the_index():
    with pytest.raises(ZeroDivisionError, match=r"Caught ZeroDivisionError in DataLoader worker process 1.* index 3"):
        list(DataLoader(Calls(6, lambda index: 1 / (index - 3)), 2, num_workers=2))
    with pytest.raises(ZeroDivisionError, match="the sample at index 3"):
        list(DataLoader(Calls(6, lambda index: 1 / (index - 3)), 2))


class Breaks(data.IterableDataset):
    def __iter__(self):
        yield from range(3)
        if (worker := data.get_worker_info()) is None or worker.id == 0:
            raise OSError("broken")
        yield from range(3, 8)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_streams_exception_comes_at_its_turn(workers):
    ours, theirs = (kind(Breaks(), 2, num_workers=workers) for kind in (DataLoader, data.DataLoader))
    assert outcomes(iter(ours)) == outcomes(iter(theirs))


@seeds
def test_a_timeout_has_pytorchs_words_and_loses_nothing(tmp_path, seed):
    dataset = Calls(6, lambda index: time.sleep(60) if index == 2 and once(tmp_path / "slept") else index)
    batches = iter(DataLoader(dataset, num_workers=2, timeout=5, seed=seed))
    seen = [next(batches).item(), next(batches).item()]
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 5 seconds.*index 2"):
        next(batches)
    assert seen + [batch.item() for batch in batches] == list(range(6))


@seeds
def test_a_batch_that_kills_its_workers_has_pytorchs_words(seed):
    loader = DataLoader(Calls(4, lambda index: die() if index == 2 else index), num_workers=1, seed=seed)
    words = r"DataLoader worker .* exited unexpectedly.* is killed by signal.* index 2"
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match=words):
        list(loader)


def test_a_replaced_worker_keeps_the_indices_and_repeats_no_random_number(tmp_path):
    dataset = Calls(20, lambda index: die() if index == 9 and once(tmp_path / "died") else (index, torch.rand(())))
    seed_all(0)
    with pytest.warns(RuntimeWarning, match="A new worker"):
        ours = list(DataLoader(dataset, num_workers=2))
    seed_all(0)
    theirs = list(data.DataLoader(dataset, num_workers=2, multiprocessing_context="fork"))
    assert same(ours[:9], theirs[:9]) and same(ours[::2], theirs[::2])
    assert [index.item() for index, _ in ours] == list(range(20))
    assert len({number.item() for _, number in ours}) == 20


class Mortal(Streamed):
    """Worker 0 dies in its fifth sample if the file is not there."""

    def __init__(self, path):
        super().__init__(12)
        self.path = path

    def __iter__(self):
        for count, sample in enumerate(super().__iter__()):
            if count == 4 and once(self.path):
                die()
            yield sample


def test_a_streams_replaced_worker_catches_up_exactly(tmp_path):
    seed_all(0)
    with pytest.warns(RuntimeWarning, match="A new worker"):
        ours = list(DataLoader(Mortal(tmp_path / "died"), 2, num_workers=2))
    seed_all(0)
    assert same(ours, list(data.DataLoader(Mortal(tmp_path / "died"), 2, num_workers=2)))


def test_a_persistent_stream_worker_that_cannot_catch_up_is_an_error(tmp_path):
    (tmp_path / "died").touch()
    with DataLoader(Mortal(tmp_path / "died"), 2, num_workers=2, persistent_workers=True) as loader:
        first = indices(loader)
        (tmp_path / "died").unlink()
        with pytest.warns(RuntimeWarning), pytest.raises(bl.WorkerError, match="exited unexpectedly"):
            list(loader)
        again = indices(loader)
    assert again != first and sorted(i for b in again for i in b) == sorted(i for b in first for i in b)


class Waits(data.IterableDataset):
    def __init__(self, event):
        self.event = event

    def __iter__(self):
        if data.get_worker_info().id == 0:
            self.event.wait(60)
            yield 0
        else:
            yield from range(1, 3)


@pytest.mark.parametrize("stream", [False, True])
def test_out_of_order_a_slow_batch_holds_up_no_other(stream):
    event = multiprocessing.Event()
    dataset = Waits(event) if stream else Calls(3, lambda index: index if index or not event.wait(60) else 0)
    batches = iter(DataLoader(dataset, num_workers=2, in_order=False))
    first = next(batches).item()
    event.set()
    assert first == 1 and sorted(batch.item() for batch in batches) == [0, 2]


def test_workers_load_before_the_first_next():
    event = multiprocessing.Event()
    batches = iter(DataLoader(Calls(3, lambda index: event.set() or index), num_workers=1))
    assert event.wait(60) and next(batches) == 0


def alive(pid):
    return any(child.pid == pid for child in multiprocessing.active_children())


@seeds
def test_workers_end_with_their_pass_unless_persistent(seed):
    pids = Calls(4, lambda index: os.getpid())
    loader = DataLoader(pids, num_workers=1, seed=seed)
    dropped, ended = next(iter(loader)), list(loader).pop()
    assert not alive(dropped.item()) and not alive(ended.item())
    loader = DataLoader(pids, num_workers=1, persistent_workers=True, seed=seed)
    (pid,) = {batch.item() for _ in range(2) for batch in loader}
    assert alive(pid)
    loader.close()
    assert not alive(pid)
    pid = list(loader).pop().item()
    assert alive(pid)
    del loader
    assert not alive(pid)


@seeds
def test_settings_assigned_between_passes_count(seed):
    loader = DataLoader(Calls(2, lambda index: os.getpid()), 2, seed=seed)
    assert list(loader).pop().tolist() == [os.getpid()] * 2
    loader.num_workers, loader.collate_fn = 1, set
    ((pid,),) = loader
    assert pid != os.getpid() and loader.epoch == 2


@seeds
def test_a_loader_can_be_copied_and_iterated_twice_at_once(seed):
    loader = DataLoader(range(6), 2, num_workers=1, seed=seed)
    assert all(same(a, b) for a, b in zip(loader, loader, strict=True))
    assert same(list(pickle.loads(pickle.dumps(loader))), list(copy.deepcopy(loader)))


class Pinnable:
    def __init__(self, samples):
        self.values, self.thread = [sample["noise"] for sample in samples], None

    def pin_memory(self):
        self.thread = threading.current_thread()
        return self


@pytest.mark.parametrize("workers", [0, 2])
def test_custom_pin_memory_methods_are_called_and_change_no_batch(monkeypatch, workers):
    def epochs(kind, **options):
        seed_all(0)
        loader = kind(
            Indexed(20), 2, collate_fn=Pinnable, num_workers=workers, persistent_workers=workers > 0, **options
        )
        return [next(iter(loader)), *loader]

    theirs = epochs(data.DataLoader)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: torch.__version__ < "2.7")  # which asks only this
    monkeypatch.delattr(torch.cuda, "set_device")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cpu"))
    ours = epochs(DataLoader, pin_memory=True)
    assert [batch.values for batch in ours] == [batch.values for batch in theirs]
    assert all(batch.thread and (batch.thread is threading.current_thread()) == (not workers) for batch in ours)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("workers", [0, 2])
@seeds
def test_batches_are_pinned(workers, seed):
    for dataset in (data.TensorDataset(torch.rand(9, 3)), [(torch.rand(3),) for _ in range(9)]):
        batches = list(DataLoader(dataset, 2, num_workers=workers, pin_memory=True, seed=seed))
        assert same(batches, list(data.DataLoader(dataset, 2))) and all(batch[0].is_pinned() for batch in batches)
    pinnable = DataLoader(Indexed(4), 2, collate_fn=Pinnable, num_workers=workers, pin_memory=True, seed=seed)
    assert all(batch.thread for batch in pinnable)


class TooShort(Streamed):
    def __len__(self):
        return 2


def test_pytorchs_warnings_are_given():
    loader = DataLoader(TooShort(3))
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="Length of IterableDataset"):
        assert len(list(loader)) == 3
    if torch.__version__ >= "2.8" and not torch.accelerator.is_available():
        with pytest.warns(UserWarning, match="no accelerator is found"):
            assert len(list(DataLoader(range(3), pin_memory=True))) == 3


def test_a_pytorch_that_lacks_a_private_name_is_named():
    code = """
        import torch.utils.data._utils.worker as worker
        del worker._generate_state
        import batchline.torch
    """
    last = run_script(code, check=False).stderr.splitlines()[-1]
    assert "_generate_state" in last and torch.__version__ in last and "batchline.DataLoader" in last


def test_the_import_leaves_transformers_alone():
    run_script("import sys; from batchline.torch import DataLoader; assert 'transformers' not in sys.modules")


class Counting(data.IterableDataset):
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return map(self.function, range(1000))


@pytest.mark.parametrize(
    "make",
    [lambda load: Calls(1000, load), lambda load: data.Subset(Calls(1000, load), range(1000)), Counting],
    ids=["indexed", "subset", "stream"],
)
def test_a_worker_ends_between_samples_and_is_not_killed(make):
    begun, loaded = multiprocessing.Event(), multiprocessing.RawValue("i", 0)

    def load(index):
        begun.set()
        time.sleep(0.01)
        loaded.value += 1
        return index

    before = set(multiprocessing.active_children())
    batches = iter(DataLoader(make(load), 1000, num_workers=1))
    (worker,) = set(multiprocessing.active_children()) - before
    ended = os.dup(worker.sentinel)
    assert begun.wait(60)
    del batches
    assert multiprocessing.connection.wait([ended], 60) and loaded.value < 1000
    os.close(ended)
    while worker.exitcode is None:
        time.sleep(0.01)
    assert worker.exitcode == 0


def test_an_exception_in_a_subset_names_its_sample():
    subset = data.Subset(Calls(9, lambda index: 1 // (index - 7)), [8, 7, 6])
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(subset, 3))
    assert caught.value.__notes__ == ["while loading the sample at index 1"]


@seeds
def test_a_samples_exception_leaves_no_worker_for_the_garbage_collector(seed):
    pids = []
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            for batch in DataLoader(Calls(2, lambda index: os.getpid() // (1 - index)), num_workers=1, seed=seed):
                pids.append(batch.item())
        assert len(pids) == 1 and not alive(pids[0])
    finally:
        gc.enable()


@seeds
def test_closing_ends_the_workers_of_an_unfinished_pass(seed):
    with DataLoader(Calls(9, lambda index: os.getpid()), num_workers=1, seed=seed) as loader:
        batches = iter(loader)
        pid = next(batches).item()
    assert not alive(pid)


@seeds
def test_a_resumed_iterator_has_the_loaders_length(seed):
    loader = DataLoader(range(9), 2, seed=seed)
    loader.load_state_dict(loader.state_dict())
    assert len(iter(loader)) == 5
