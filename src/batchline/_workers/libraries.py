"""Holds a worker's numerical libraries to one thread each: the other cores have workers of their own."""

import contextlib
import functools
import os
import sys

from threadpoolctl import LibController, ThreadpoolController


def ask_for_one_thread() -> None:
    """For the libraries that are yet to be loaded."""
    for name in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "RAYON"):
        os.environ[f"{name}_NUM_THREADS"] = "1"


def hold_to_one_thread() -> None:
    """For those that are loaded."""
    for library in thread_pools():
        if library.num_threads != 1:
            library.set_num_threads(1)
            # That call makes OpenBLAS start the threads that the fork lost, and they would spin a while.
            if library.internal_api == "openblas":
                with contextlib.suppress(AttributeError):  # not every build exports it
                    library.dynlib.blas_thread_shutdown_()
    with contextlib.suppress(KeyError, AttributeError):
        sys.modules["torch"].set_num_threads(1)
    with contextlib.suppress(KeyError, AttributeError):
        sys.modules["cv2"].setNumThreads(0)


def thread_pools() -> list[LibController]:
    return _thread_pools(len(sys.modules))


@functools.lru_cache(1)
def _thread_pools(modules: int) -> list[LibController]:
    """The search takes as long as the fork itself, so it is repeated only after an import."""
    return ThreadpoolController().lib_controllers
