import dataclasses
import errno
import threading
import traceback

import numpy as np
import pytest
from datasets_for_tests import Calls, fails_at, flat
from support import check_promises

import batchline as bl

WORKERS = [{}, {"num_workers": 2, "backend": "threads"}, {"num_workers": 2}]
everywhere = pytest.mark.parametrize("workers", WORKERS, ids=["inline", "threads", "processes"])


def shown(error):
    return "".join(traceback.format_exception(error))


@everywhere
def test_an_error_comes_at_its_turn_with_its_type_traceback_and_index(workers):
    class Local(Exception):
        def __init__(self, text):
            super().__init__(f"<{text}>")

    loader = bl.DataLoader(Calls(12, fails_at({7}, Local)), 3, **workers)
    batches = iter(loader)
    assert flat([next(batches), next(batches)]) == list(range(6))
    with pytest.raises(Local) as caught:
        next(batches)
    assert str(caught.value) == "<bad 7>" and "index 7 in epoch 0" in caught.value.__notes__[0]
    assert 'raise error(f"bad {index}")' in shown(caught.value)
    assert loader.step == 2 and flat(batches) == [9, 10, 11]


@everywhere
@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration])
def test_stop_iteration_never_looks_like_the_end(workers, kind):
    for place in ({"dataset": Calls(9, fails_at({4}, kind))}, {"dataset": range(9), "transform": fails_at({4}, kind)}):
        loader = bl.DataLoader(**place, **workers)
        with pytest.raises(bl.WorkerError, match=f"{kind.__name__}: bad 4") as caught:
            list(loader)
        assert "index 4" in caught.value.__notes__[0] and "in load" in shown(caught.value)
        with pytest.raises(bl.WorkerError):
            loader.batch(4)


class NeedsTwo(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} {b}")


@pytest.mark.parametrize("make", [lambda text: ValueError(text, threading.Lock()), lambda text: NeedsTwo(text, 2)])
def test_an_exception_that_cannot_be_pickled_arrives_as_a_worker_error(make):
    with pytest.raises(bl.WorkerError, match=r"cannot be pickled.*bad 4") as caught:
        list(bl.DataLoader(Calls(9, fails_at({4}, make)), num_workers=1))
    assert "index 4" in caught.value.__notes__[0] and "in load" in shown(caught.value)


def test_a_batch_that_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match=r"while pickling the batch of indices \[0\]"):
        list(bl.DataLoader(Calls(2, lambda _: threading.Lock()), num_workers=1))


@everywhere
def test_skip_leaves_the_sample_out_logs_and_counts(workers, caplog):
    loader = bl.DataLoader(Calls(9, fails_at({1, 3, 4, 5})), 3, on_error="skip", **workers)
    assert [batch.tolist() for batch in loader] == [[0, 2], [6, 7, 8]]
    assert (loader.stats().errors, loader.stats().samples) == (4, 5)
    assert "KeyError" in caplog.messages[0] and "index 1" in caplog.messages[0]


def test_the_skip_exception_filters_without_counting():
    loader = bl.DataLoader(range(6), 2, transform=fails_at({0, 1, 2}, bl.Skip), max_errors=0)
    assert flat(loader) == [3, 4, 5] and loader.stats().errors == 0


@pytest.mark.parametrize(
    "order", [{"shuffle": True}, {"sampler": range(13)}, {"batch_sampler": [[0, 1], [2, 3], [5, 6]]}]
)
def test_replace_keeps_batches_full_and_the_promises(order):
    size = 1 if "batch_sampler" in order else 2
    dataset = Calls(12 + ("sampler" in order), fails_at({1, 4, 9}))
    epochs = check_promises(dataset, batch_size=size, on_error="replace", presplit=False, **order)
    assert all(len(batch) == 2 for batch in epochs[0][:-1]) and not {1, 4, 9} & set(flat(epochs[0]))


def test_replace_gives_up_loudly():
    with pytest.raises(KeyError, match="none of them loaded"):
        list(bl.DataLoader(Calls(4, fails_at(range(4))), 2, on_error="replace", max_errors=None))


@pytest.mark.parametrize(("limit", "passes"), [(3, True), (2, False), (0.3, True), (0.25, False), (None, True)])
def test_max_errors_counts_within_an_epoch(limit, passes):
    loader = bl.DataLoader(Calls(10, fails_at({1, 5, 8})), 2, on_error="skip", max_errors=limit)
    if passes:
        assert len(flat(loader)) == len(flat(loader)) == 7
    else:
        with pytest.raises(KeyError, match=f"past max_errors={limit}"):
            list(loader)


def test_a_full_disk_is_not_passed_over():
    with pytest.raises(OSError, match="bad 1"):
        list(bl.DataLoader(Calls(3, fails_at({1}, lambda text: OSError(errno.ENOSPC, text))), on_error="skip"))


def test_an_emptied_batch_is_an_error_on_several_ranks():
    with pytest.raises(bl.EmptyError, match="no sample is left"):
        list(bl.DataLoader(Calls(4, fails_at({0, 2})), 2, on_error="skip", rank=0, world_size=2))


@pytest.mark.parametrize("method", ["__getitems__", "__getbatch__"])
def test_a_failed_batch_fetch_is_retried_sample_by_sample(method):
    def fetch(self, indices):
        samples = [self[i] for i in indices]
        return samples if method == "__getitems__" else np.array(samples)

    dataset = type("Batched", (Calls,), {method: fetch})(6, fails_at({4}))
    assert flat(bl.DataLoader(dataset, 3, on_error="skip")) == [0, 1, 2, 3, 5]
    with pytest.raises(KeyError, match="index 4"):
        list(bl.DataLoader(dataset, 3))


def test_the_exceptions_have_their_bases():
    for kind in (bl.FormatError, bl.StateError, bl.EmptyError):
        assert issubclass(kind, bl.Error) and issubclass(kind, ValueError)
    assert bl.WorkerError.__bases__ == (bl.Error, RuntimeError)
    assert bl.LoaderTimeout.__bases__ == (bl.Error, TimeoutError, RuntimeError)


@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_indices_are_those_of_the_samples_that_came(policy):
    loader = bl.DataLoader(Calls(12, fails_at({1, 6})), 4, on_error=policy, num_workers=1)
    assert [batch.tolist() == loader.indices().tolist() for batch in loader] == [True] * 3


@pytest.mark.parametrize("owner", ["dataset", "sampler"])
def test_stop_iteration_in_set_epoch_is_not_the_end(owner):
    class Exhausted(list):
        def set_epoch(self, epoch):
            next(iter(()))

    with pytest.raises(bl.WorkerError, match="StopIteration"):
        list(bl.DataLoader(**{"dataset": range(2), owner: Exhausted([0, 1])}))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_that_is_a_frozen_dataclass_can_be_skipped(workers):
    @dataclasses.dataclass(frozen=True)
    class Unreadable(Exception):
        path: str

    loader = bl.DataLoader(Calls(4, fails_at({1}, Unreadable)), 2, on_error="skip", num_workers=workers)
    assert flat(loader) == [0, 2, 3]


def from_a_full_disk():
    error = ValueError("could not decode")
    error.__cause__ = OSError(errno.ENOSPC, "No space left on device")
    return error


MACHINE_FAULTS = [
    ModuleNotFoundError("no module named 'cv2'"),
    MemoryError(),
    OSError(errno.EMFILE, "Too many open files"),
    RuntimeError("can't start new thread"),
    from_a_full_disk(),
]


@pytest.mark.parametrize("fault", MACHINE_FAULTS, ids=repr)
def test_a_fault_of_the_machine_is_not_taken_for_a_bad_sample(fault):
    def transform(number):
        if number == 3:
            raise fault
        return number

    for samples in (
        bl.DataLoader(range(6), 3, transform=transform, on_error="skip"),
        bl.DataLoader(range(6), 3, transform=transform, on_error="replace", num_workers=1, backend="threads"),
        bl.Stream(range(6)).map(transform, on_error="skip"),
    ):
        with pytest.raises(type(fault)) as caught:
            list(samples)
        assert "a fault of the machine or installation" in shown(caught.value)
