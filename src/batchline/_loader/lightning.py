"""Exact resume under Lightning's Trainer and Fabric.

Both call `sampler.set_epoch` with a count of their own after a state was loaded, and the Trainer loads no state at all
if it was asked for its number of steps first. Neither offers a loader a hook, so a loader finds them in its call stack.
"""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Protocol

from batchline._context.user_code import is_stateful, length_of
from batchline._errors import StateError
from batchline._types import StateDict

if TYPE_CHECKING:
    from lightning.pytorch.loops import _FitLoop
    from lightning.pytorch.loops.fetchers import _DataFetcher

_MOST_FRAMES = 16  # between a loader's method and the framework's function that calls it


class _Loader(Protocol):
    @property
    def epoch(self) -> int: ...

    @property
    def sampler(self) -> object: ...

    def load_state_dict(self, state: Mapping[str, object]) -> None: ...


def callers(function: str) -> Iterator[FrameType]:
    """The nearby frames of Lightning's functions of that qualified name."""
    frame = sys._getframe(1).f_back if "lightning_utilities" in sys.modules else None
    for _ in range(_MOST_FRAMES):
        if frame is None:
            return
        if frame.f_code.co_qualname == function and "lightning" in frame.f_globals.get("__name__", ""):
            yield frame
        frame = frame.f_back


def in_training_loop() -> bool:
    return any(callers("_TrainingEpochLoop.advance"))


def follow_lightning(loader: _Loader, loaded: StateDict | None) -> None:
    """Called by `iter(loader)`, with the state that was loaded since the last call."""
    with _private_names():
        for frame in callers("_FabricDataLoader.__iter__") if loaded else ():
            loader.load_state_dict(loaded or {})
            frame.f_locals["self"]._num_iter_calls = loader.epoch + 1
        for frame in callers("_FitLoop.setup_data"):
            if not any(callers("_FitLoop.on_advance_start")):
                loop = frame.f_locals["self"]
                vars(loop.epoch_loop).setdefault("on_run_start", _FirstEpoch(loop)).add(loader, loaded)


@contextlib.contextmanager
def _private_names() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError) as error:
        _warn(
            f"batchline does not know this version of Lightning ({error}), so a resume may repeat or miss samples. "
            "Upgrade batchline, or use Lightning 2.6"
        )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class _FirstEpoch:
    """Runs once in place of the epoch loop's `on_run_start`, by when the Trainer knows its own place."""

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self._loaders: dict[int, tuple[_Loader, StateDict | None]] = {}

    def add(self, loader: _Loader, loaded: StateDict | None) -> None:
        if loaded or id(loader) not in self._loaders:
            self._loaders[id(loader)] = loader, loaded

    def __call__(self, fetcher: "_DataFetcher") -> None:
        loop = self._loop
        del loop.epoch_loop.on_run_start
        with _private_names():
            used = loop._combined_loader.flattened
            self._loaders = {key: entry for key, entry in self._loaders.items() if key in map(id, used)}
            if loop.trainer.ckpt_path is None:
                self._check_own_states()
            else:
                keys = map(id, filter(is_stateful, used))
                self._resume(fetcher, dict(zip(keys, loop._combined_loader_states_to_load, strict=False)))
        loop.epoch_loop.on_run_start(fetcher)

    def _check_own_states(self) -> None:
        epoch = self._loop.epoch_progress.current.processed
        if any(state and state["epoch"] != epoch for _, state in self._loaders.values()):
            _warn(
                f"the Trainer starts at epoch {epoch}, which replaces the state that was loaded into its loader. "
                "To resume, pass ckpt_path= to fit(): a checkpoint holds the loader's state"
            )

    def _resume(self, fetcher: "_DataFetcher", pending: dict[int, StateDict]) -> None:
        """`pending` are the checkpoint's states, if the Trainer has not loaded them."""
        loop = self._loop
        epoch, done = loop.epoch_progress.current.processed, loop.epoch_loop.batch_progress.current.ready
        unsized = fetcher.length is None  # then the Trainer has read a batch already
        again = unsized and not done
        if pending and loop.restarting:
            loop._load_combined_loader_states()
            again = True
        for key, (loader, loaded) in self._loaders.items():
            state = pending.get(key, loaded)
            if done:
                self._in_mid_epoch(loader, state, done, unsized)
                continue
            ahead = state if state and state["position"] and state["epoch"] == epoch else None  # it was cycled
            if ahead and "complete" in ahead and type(getattr(loader.sampler, "epoch", None)) is int:
                # The seeded drop-in has given its DistributedSampler this epoch, so an unbroken run takes the next.
                loader.load_state_dict({**ahead, "epoch": epoch + 1, "position": 0, "complete": False})
                continue
            if ahead and (loop.restarting or key not in pending):
                loader.load_state_dict({**ahead, "epoch": epoch + 1})
            elif state and key in pending and "extra" in state and "randomness" not in state["order"]:
                # The Trainer loads no state after an epoch's end, where the data may change. A sampler needs its own.
                with contextlib.suppress(StateError):
                    loader.load_state_dict({**state, "epoch": epoch + 1} if state["position"] else state)
            _set_sampler_epoch(loop, loader, epoch)
        if again:
            iter(fetcher)

    def _in_mid_epoch(self, loader: _Loader, state: StateDict | None, done: int, unsized: bool) -> None:
        if state is None:
            _warn(
                f"the checkpoint is from batch {done} of an epoch and has no state for this loader, so that epoch "
                "starts again and is cut short. Resume from a checkpoint of an epoch's end"
            )
        elif unsized:
            _warn(
                "Lightning reads a stream with no length one batch ahead, so this resume in mid-epoch misses one "
                "batch. Give the stream a length with with_epoch(n)"
            )
        else:
            loader.load_state_dict(state)  # after set_epoch, since a loader that is cycled has an epoch of its own
            step = getattr(loader, "step", done)
            if step < done and length_of(loader) == self._loop.max_batches:
                _warn(
                    f"the data resumes at batch {step} of its epoch, but Lightning counts {done}, so this epoch will "
                    "be cut short. Keep the batch size times the number of ranks, or resume from an epoch's end"
                )


def _set_sampler_epoch(loop: "_FitLoop", loader: _Loader, epoch: int) -> None:
    sys.modules[type(loop).__module__]._set_sampler_epoch(loader, epoch)
