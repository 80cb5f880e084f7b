"""Holds a worker's numerical libraries to one thread each: the other cores have workers of their own."""

import functools
import os
import sys
from typing import Any

from threadpoolctl import ThreadpoolController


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
            if library.internal_api == "openblas" and hasattr(library.dynlib, "blas_thread_shutdown_"):
                library.dynlib.blas_thread_shutdown_()
    for module, function, count in (("torch", "set_num_threads", 1), ("cv2", "setNumThreads", 0)):
        if setter := getattr(sys.modules.get(module), function, None):
            setter(count)


def thread_pools() -> list[Any]:
    return _thread_pools(len(sys.modules))


@functools.lru_cache(1)
def _thread_pools(modules: int) -> list[Any]:
    """The search takes as long as the fork itself, so it is repeated only after an import."""
    return ThreadpoolController().lib_controllers
