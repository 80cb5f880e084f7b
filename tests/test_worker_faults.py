import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import psutil
import pytest
from datasets_for_tests import Calls, Noisy, flat
from support import run_script, same

import batchline as bl
from batchline._context.running import heartbeat
from batchline._workers.manager import WorkerLease, WorkerManager
from batchline._workers.protocol import AnyWorker, WorkerConfig

pytestmark = pytest.mark.usefixtures("no_leftovers")
METHODS = ["fork", "forkserver", "spawn"]


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr("batchline._workers.processes._GRACE_SECONDS", 0.5)


def workers_end():
    return all_end([psutil.Process(child.pid) for child in multiprocessing.active_children()], 20)


@pytest.mark.parametrize("method", METHODS)
def test_a_killed_worker_gives_a_warning_and_the_same_batches(method):
    loader = bl.DataLoader(Noisy(60), 2, True, seed=0, num_workers=2, multiprocessing_context=method)
    found = []
    with pytest.warns(RuntimeWarning, match="SIGKILL.*A new worker takes over"):
        for step, batch in enumerate(loader):
            found.append(batch)
            if step in (3, 17):
                victim = multiprocessing.active_children()[0]
                os.kill(victim.pid, signal.SIGKILL)
                victim.join()
    assert same(found, list(bl.DataLoader(Noisy(60), 2, True, seed=0))) and loader.stats().restarts == 2


def test_a_persistent_worker_that_dies_between_epochs_is_replaced():
    with bl.DataLoader(range(9), num_workers=1, persistent_workers=True) as loader:
        list(loader)
        multiprocessing.active_children()[0].kill()
        with pytest.warns(RuntimeWarning, match="exited unexpectedly"):
            assert flat(loader) == list(range(9))


@pytest.mark.parametrize(
    ("die", "fate"), [(lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"), (lambda: os._exit(3), "exit code 3")]
)
def test_a_sample_that_always_kills_is_named_at_its_turn(die, fate):
    batches = iter(bl.DataLoader(Calls(12, lambda i: die() if i == 7 else i), 3, num_workers=2))
    with pytest.warns(RuntimeWarning):
        assert flat([next(batches), next(batches)]) == list(range(6))
        with pytest.raises(bl.WorkerError, match=rf"{fate}.*index 7.*indices \[6, 7, 8\].*killed two workers"):
            next(batches)
    assert flat(batches) == [9, 10, 11]


def test_workers_that_cannot_start_are_not_started_for_ever():
    with pytest.warns(RuntimeWarning), pytest.raises(bl.WorkerError, match="while starting, for the second time"):
        list(bl.DataLoader([1], num_workers=1, worker_init_fn=lambda _: os._exit(1)))


def test_a_sample_that_calls_exit_is_an_error():
    with pytest.raises(bl.WorkerError, match="SystemExit"):
        list(bl.DataLoader(Calls(2, sys.exit), num_workers=1))


@pytest.mark.parametrize("workers", ["num_workers=2", "num_workers=2, backend='threads'", "num_workers=0"])
def test_a_sample_that_hangs_is_named_and_the_program_can_exit(workers):
    result = run_script(
        f"""
        import time, batchline as bl
        list(bl.DataLoader(range(12), 3, timeout=4, transform=lambda i: time.sleep(999 * (i == 7)), {workers}))
        """,
        check=False,
        timeout=60,
    )
    last = result.stderr.splitlines()[-1]
    assert last.startswith("batchline.LoaderTimeout: DataLoader timed out after 4 seconds: worker ")
    assert last.endswith("is in the sample at index 7")


def test_after_a_timeout_the_iterator_goes_on_from_the_same_batch(tmp_path):
    def load(index):
        time.sleep(999 * (index == 2 and not (tmp_path / "mended").exists()))
        return index

    batches = iter(bl.DataLoader(Calls(4, load), num_workers=1, timeout=4))
    assert flat([next(batches), next(batches)]) == [0, 1]
    with pytest.raises(bl.LoaderTimeout):
        next(batches)
    assert workers_end()
    (tmp_path / "mended").touch()
    assert flat(batches) == [2, 3]


@contextlib.contextmanager
def stuck_consumer(arguments):
    """A consumer in a process group of its own, with two workers stuck in samples."""
    code = f"""
        import ctypes, os, signal, time, batchline as bl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        consumer = os.getpid()
        def load(index):
            os.write(1, b"%d\\n" % os.getpid())
            time.sleep(999) if os.getpid() == consumer else ctypes.PyDLL(None).sleep(999)  # with the GIL held
        list(bl.DataLoader(range(9), transform=load, num_workers=2, {arguments}))
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], start_new_session=True, **pipes) as consumer:
        try:
            yield consumer, [psutil.Process(int(consumer.stdout.readline())) for _ in range(2)]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(consumer.pid, signal.SIGKILL)


def all_end(processes, seconds=3):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(alive, processes))


@pytest.mark.parametrize("method", METHODS)
def test_no_worker_outlives_a_killed_consumer(method):
    with stuck_consumer(f"multiprocessing_context='{method}'") as (consumer, workers):
        consumer.kill()
        assert all_end(workers)


@pytest.mark.parametrize("arguments", [*(f"multiprocessing_context='{m}'" for m in METHODS), "backend='threads'"])
def test_ctrl_c_gives_one_traceback_and_an_exit(arguments):
    with stuck_consumer(arguments) as (consumer, workers):
        os.killpg(consumer.pid, signal.SIGINT)
        errors = consumer.communicate(timeout=10)[1]
        assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n") and all_end(workers)


@pytest.mark.parametrize("arguments", ["backend='processes'", "backend='threads', transform=abs", "backend='threads'"])
def test_hundreds_of_breaks_leak_nothing(arguments):
    run_script(f"""
        import gc, threading, time, numpy as np, psutil, batchline as bl
        gc.disable()
        loader, me = bl.DataLoader(np.ones((64, 50_000)), 4, num_workers=2, {arguments}), psutil.Process()
        def after(breaks):
            for _ in range(breaks):
                for batch in loader:
                    break
            while me.children() or threading.active_count() > 1:
                time.sleep(0.01)
            return me.num_fds(), me.num_threads(), len(me.children()), me.memory_info().rss
        before, now = after(20), after(200)
        assert now[0] == before[0] and now[1] <= before[1] + 2 and now[2] == 0, (before, now)
        assert now[3] < before[3] + 40e6, (before, now)
    """)


@pytest.mark.parametrize("policy", [{}, {"on_error": "skip", "max_errors": 0}])
def test_a_loop_left_by_an_error_ends_its_workers_without_the_garbage_collector(policy):
    with contextlib.suppress(ZeroDivisionError):
        for _ in bl.DataLoader(Calls(99, lambda i: 1 / (i - 2)), num_workers=2, **policy):
            assert len(multiprocessing.active_children()) == 2
    assert workers_end()


def test_an_error_keeps_no_thread_alive_without_the_garbage_collector():
    run_script("""
        import contextlib, gc, threading, batchline as bl
        gc.disable()
        threads = {"num_workers": 2, "backend": "threads"}
        policies = [{}, {"on_error": "replace"}, {"on_error": "skip", "max_errors": 0}]
        for data in (range(64), bl.Stream(range(64))):
            for options in [threads | policy for policy in policies] + [threads | {"worker_init_fn": lambda n: 1 / 0}]:
                with contextlib.suppress(ZeroDivisionError, ValueError):
                    list(bl.DataLoader(data, 8, transform=lambda n: 1 // 0, **options))
                for thread in set(threading.enumerate()) - {threading.current_thread()}:
                    thread.join(10)
                    assert not thread.is_alive(), (data, options)
    """)


@pytest.mark.parametrize(
    ("limit", "value", "arguments", "option"),
    [
        ("FSIZE", 2**30, "np.ones((2, 2**23), 'u1')", "-f"),
        ("FSIZE", 2**30, "np.ones((2, 2**23 - 2**14), 'u1')", "-f"),
        ("FSIZE", 2**30, "[bytes(2**24)]", "-f"),
        ("FSIZE", 2**30, "bl.Stream([bytes(2**24)]), transform=len", "-f"),
        ("FSIZE", 2**20, "range(4)", "-f"),
        ("NOFILE", 9, "range(4)", "-n"),
        ("NOFILE", 64, "range(4), transform=lambda n: [open(os.devnull) for _ in range(99)]", "-n"),
        ("AS", 2**35, "range(4), transform=lambda n: np.empty(2**36, 'u1')", "-v"),
    ],
)
def test_a_ulimit_that_gets_in_the_way_is_named(limit, value, arguments, option):
    result = run_script(f"""
        import os, resource, traceback, numpy as np, batchline as bl
        loader = bl.DataLoader({arguments}, num_workers=2, backend="processes")
        resource.setrlimit(resource.RLIMIT_{limit}, ({value}, {value}))
        try:
            list(loader)
        except (MemoryError, OSError) as error:
            print(*traceback.format_exception_only(error))
    """)
    assert f"`ulimit {option}` allows {value:,}" in result.stdout and not result.stderr


def test_an_error_too_large_for_its_slot_still_arrives():
    result = run_script("""
        import resource, batchline as bl
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, 2**26))
        def fail(n):
            raise ValueError("x" * 2**20)
        try:
            list(bl.DataLoader(range(4), num_workers=2, transform=fail))
        except bl.WorkerError as error:
            print(error)
    """)
    assert result.stdout.startswith("loading raised ValueError: xxx") and not result.stderr


class Replaying:
    gathering = None

    def start(self, info, own_process):
        pass

    def __call__(self, task):
        for _ in range(30):
            time.sleep(0.05)
            heartbeat()
        return "caught up"


@pytest.mark.parametrize("backend", ["threads", "processes"])
def test_a_heartbeat_starts_the_timeout_afresh(backend):
    lease = WorkerLease(WorkerManager(), WorkerConfig(1, backend, timeout=1.0))
    assert [result for _, result in lease.run(Replaying(), [AnyWorker(0)])] == ["caught up"]
    lease.end(sound=True)


def test_a_break_does_not_wait_for_stuck_workers():
    for _ in bl.DataLoader(Calls(9, lambda i: time.sleep(999 * i)), num_workers=2):
        break
    assert workers_end()


def test_a_break_lets_a_worker_finish_its_sample_but_not_its_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("batchline._workers.processes._GRACE_SECONDS", 30)
    begun, left = multiprocessing.Event(), multiprocessing.Event()

    def load(index):
        with open(tmp_path / str(index), "w") as file:
            if index >= 4:
                begun.set()
                left.wait()
            file.write("whole")

    for _ in bl.DataLoader(Calls(99, load), 4, num_workers=1):
        begun.wait()
        break
    left.set()  # so the break has not waited for the sample
    assert workers_end()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys("01234", "whole")


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"multiprocessing_context='{method}', transform=slow" for method in METHODS),
        "backend='threads', transform=slow",
        "backend='threads', transform=lambda x: bl.collate([x] * 200)[0]",
        "backend='threads'",
        "backend='processes', persistent_workers=True",
    ],
)
def test_a_script_that_ends_with_a_live_iterator_exits_in_silence(arguments):
    code = f"""
        import time, numpy as np, batchline as bl
        slow = lambda x: time.sleep(999 * (x[0] > 0))
        batches = iter(bl.DataLoader(np.arange(4e6).reshape(99 + 1, -1), num_workers=2, {arguments}))
        next(batches)
    """
    result = run_script(code, timeout=60, env={**os.environ, "PYTHONWARNINGS": "error::ResourceWarning"})
    assert result.stdout == result.stderr == ""


@pytest.mark.parametrize("backend", ["threads", "processes"])
def test_a_fork_of_the_consumer_leaves_its_workers_alone(backend):
    run_script(f"""
        import os, sys, numpy as np, batchline as bl
        loader = bl.DataLoader(np.arange(9), num_workers=2, backend="{backend}", persistent_workers=True)
        batches = iter(loader)
        next(batches), next(batches)
        if not (child := os.fork()):
            del batches
            os._exit(len(list(loader)))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        assert len(list(batches)) == 7 and loader.stats().restarts == 0
    """)


def test_closing_from_another_thread_ends_a_wait():
    begun = multiprocessing.Event()
    loader = bl.DataLoader(np.arange(4), num_workers=1, transform=lambda _: begun.set() or time.sleep(999))
    closer = threading.Thread(target=lambda: begun.wait(60) and loader.close())
    closer.start()
    with pytest.raises(bl.Error, match="closed"):
        list(loader)
    closer.join()
    assert workers_end()


def test_a_datasets_alarm_rings_in_a_worker_and_its_programs_heed_ctrl_c():
    result = run_script("""
        import signal, subprocess, time, batchline as bl

        def ring(*arguments):
            raise TimeoutError

        def load(index):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                time.sleep(20)
            except TimeoutError:
                return subprocess.run("kill -INT $$", shell=True).returncode

        signal.signal(signal.SIGALRM, ring)
        print(*bl.DataLoader([0], None, transform=load, num_workers=1, multiprocessing_context="fork"))
    """)
    assert result.stdout == f"{-signal.SIGINT}\n"


def test_cheap_batches_that_are_answered_in_groups_survive_a_kill_and_keep_their_errors():
    loader = bl.DataLoader(range(600), 1, transform=lambda n: n // (n != 400), num_workers=2)
    batches, found = iter(loader), []
    with pytest.warns(RuntimeWarning, match="exited unexpectedly"):
        for step in range(600):
            if step == 200:
                assert batches._lease._handle.queue._pool.group > 1
                multiprocessing.active_children()[0].kill()
            try:
                found += next(batches).tolist()
            except ZeroDivisionError:
                found.append("error")
    assert found == [*range(400), "error", *range(401, 600)]
