"""Batches of tensors into pinned memory, and on to a device."""

import warnings
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from batchline._collate.tensors import is_plain_tensor, raw_view, torch_module
from batchline._collate.tree import is_tensor, map_leaves
from batchline._io.parallel import cores, in_parallel
from batchline._types import Batch

if TYPE_CHECKING:
    import torch

_MOST_COPIERS, _WORTH_A_THREAD = 4, 4 << 20


def torch_device(device: object) -> "torch.device":
    """The device, checked to be there."""
    torch = torch_module()
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} is not a device that is there: {error}") from None
    if found.type not in ("cpu", "meta"):
        try:
            count = getattr(torch, found.type).device_count()
        except AttributeError:  # a kind of device that this build of PyTorch does not have
            count = 0
        if (found.index or 0) >= count:
            raise ValueError(f"device={device!r} is not there: PyTorch sees {count} {found.type} devices")
    return found


def can_pin() -> bool:
    """Whether there is an accelerator to pin memory for; warns if not."""
    if _accelerator() is not None:
        return True
    warnings.warn("pin_memory is set, but there is no accelerator to pin memory for, so it is not", stacklevel=4)
    return False


def _accelerator(kind: str | None = None) -> ModuleType | None:
    """PyTorch's module for an accelerator that has streams and pinned memory."""
    modules = [getattr(torch_module(), name) for name in ("cuda", "xpu") if kind in (None, name)]
    return next((module for module in modules if module.device_count()), None)


class Transfer:
    """Made on the consumer's thread. `begin` may run on another; `finish` runs on the consumer's again.

    Invariant: the consumer's stream waits for a batch's copy before it uses the batch, and the side stream gets that
    memory back only after the consumer's work on it.
    """

    def __init__(self, device: "torch.device | None", pin: bool) -> None:
        self._device = None if device is None or device.type == "cpu" else device
        self._module = _accelerator(None if self._device is None else self._device.type)
        self._pin = pin or self._device is not None
        self._stream = None
        if self._module is not None:
            self._index = None if self._device is None else self._device.index
            if self._index is None:
                self._index = self._module.current_device()
            if self._device is not None:
                self._device = torch_module().device(self._device.type, self._index)
                self._stream = self._module.Stream(self._device)

    def begin(self, batch: Batch) -> tuple[Batch, "torch.cuda.Event | None"]:
        if self._module is None or not self._pin:
            return batch, None
        # Without this, a new thread would make a context on device 0 from every rank. It may also be the caller's
        # thread, whose current device must stay.
        with self._module.device(self._index):
            batch = map_leaves(_pinned, batch)
            if self._stream is None:
                return batch, None
            with self._module.stream(self._stream):
                batch = map_leaves(lambda x: x.to(self._device, non_blocking=True) if _copies_early(x) else x, batch)
                return batch, self._stream.record_event()

    def finish(self, begun: tuple[Batch, "torch.cuda.Event | None"]) -> Batch:
        batch, copied = begun
        if self._device is None:
            return batch
        stream = None
        if copied is not None and self._module is not None:
            stream = self._module.current_stream(self._device)
            stream.wait_event(copied)

        def arrive(leaf: Batch) -> Batch:
            if stream is not None and is_tensor(leaf) and leaf.device == self._device and not leaf.is_sparse:
                leaf.record_stream(stream)
                return leaf
            # We cannot see into other objects to guard their memory, so they move on the consumer's own stream.
            return leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf

        return map_leaves(arrive, batch)


def _copies_early(leaf: Batch) -> bool:
    return is_tensor(leaf) and is_plain_tensor(leaf)


def _pinned(leaf: Batch) -> Batch:
    if not is_tensor(leaf):
        return leaf.pin_memory() if callable(getattr(leaf, "pin_memory", None)) else leaf
    if not leaf.is_cpu or leaf.is_sparse or leaf.is_pinned():
        return leaf
    if not is_plain_tensor(leaf):
        return leaf.pin_memory()
    # PyTorch's allocator reuses pinned blocks once their copies are done. NumPy fills this one, because PyTorch would
    # wake a thread on every core, and those are the workers'.
    pinned = torch_module().empty_like(leaf, pin_memory=True)
    copy_in_parts(raw_view(pinned), raw_view(leaf))
    return pinned


def copy_in_parts(out: np.ndarray, source: np.ndarray) -> None:
    """One thread copies about 4 GB a second, which a fast step outruns. So up to a quarter of the cores help."""
    parts = min(_MOST_COPIERS, out.nbytes // _WORTH_A_THREAD)
    if parts < 2 or (parts := min(parts, cores() // 4)) < 2:
        np.copyto(out, source)
        return
    axis = next((axis for axis, size in enumerate(out.shape) if size >= parts), 0)
    outs, sources = np.array_split(out, parts, axis), np.array_split(source, parts, axis)
    in_parallel(lambda part: np.copyto(outs[part], sources[part]), range(parts), parts)
