"""A batch as NumPy arrays, PyTorch tensors or JAX arrays."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np

from batchline._collate.tensors import to_array, to_tensors, torch_module
from batchline._collate.tree import map_leaves
from batchline._device.sharding import GlobalArrays, GlobalRows, for_axes
from batchline._errors import require
from batchline._types import Batch


def converter(
    output: str | None, device: object = None, rows: GlobalRows | None = None
) -> Callable[[Batch], Batch] | None:
    """The function that gives one pass's batches this kind. For JAX it also starts the copy to `device`."""
    if output is None:
        return None
    if output == "jax":
        jax, device = require("jax", "jax"), jax_device(device)
        if rows is None:
            return partial(map_leaves, partial(_to_jax, jax, lambda x: jax.device_put(x, for_axes(device, x.ndim))))
        arrays = GlobalArrays(device, rows)
        return lambda batch: arrays.checked(map_leaves(partial(_to_jax, jax, arrays.put), batch))
    if output == "torch":
        torch_module()
    return to_tensors if output == "torch" else partial(map_leaves, to_array)


def jax_device(device: object) -> object:
    """A device or sharding as it is; a name such as "cuda:1" as JAX's device."""
    if not isinstance(device, str):
        return device
    platform, _, number = device.partition(":")
    try:
        return require("jax", "jax").local_devices(backend=platform)[int(number or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        raise ValueError(f"JAX has no device {device!r}: {error}") from None


def _to_jax(jax: ModuleType, put: Callable[[Batch], Batch], leaf: Batch) -> Batch:
    leaf = to_array(leaf)
    if not isinstance(leaf, np.ndarray | np.number | np.bool_):
        return put(leaf) if isinstance(leaf, jax.Array) else leaf
    array = np.asarray(leaf)
    if array.dtype.kind not in "biufc" and array.dtype.type.__module__ != "ml_dtypes":
        return leaf
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype and narrow.kind in "iu" and array.size:
        limits = np.iinfo(narrow)
        for value in (int(array.min()), int(array.max())):
            if not limits.min <= value <= limits.max:
                raise OverflowError(
                    f"JAX narrows {array.dtype} to {narrow}, which cannot hold the {value} in a field of shape "
                    f"{array.shape}; set jax_enable_x64, or use output='numpy'"
                )
    return put(array)
