"""This process's connection to a Ray cluster."""

import signal
import threading
from concurrent.futures import Future
from types import ModuleType

from batchline._context.seeding import kept_globals
from batchline._errors import require

_joining = threading.Lock()


def joined_ray() -> ModuleType:
    """The `ray` module, connected: as the user left it, or else to the running cluster, or else to a new local one."""
    with _joining:
        ray = require("ray", "ray")
        if ray.is_initialized():
            return ray
        if threading.current_thread() is not threading.main_thread():
            done: Future[None] = Future()
            threading.Thread(target=_join_and_stay, args=(ray, done), name="batchline-ray", daemon=True).start()
            done.result()
            return ray
        # Ray replaces the handler, which may be the one that saves a checkpoint, and draws ports from `random`.
        handler = signal.getsignal(signal.SIGTERM)
        try:
            with kept_globals():
                ray.init(include_dashboard=False)
        finally:
            if callable(handler):
                signal.signal(signal.SIGTERM, handler)
        return ray


def _join_and_stay(ray: ModuleType, done: Future[None]) -> None:
    """On Linux, a local cluster's processes are killed when the thread that started them ends."""
    try:
        ray.init(include_dashboard=False)
    except BaseException as error:
        done.set_exception(error)
    else:
        done.set_result(None)
        threading.Event().wait()


def connection(ray: ModuleType) -> tuple[str, str] | None:
    """A value that changes when Ray is shut down or started again. Most of Ray's calls would start it unasked."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def share_of_cluster(world_size: int) -> int:
    """This rank's share of the cluster's CPUs, less one for the rank itself."""
    return max(1, int(joined_ray().cluster_resources().get("CPU", 0)) // world_size - 1)
