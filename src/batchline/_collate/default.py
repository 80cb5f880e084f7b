"""The default collation."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import NoReturn

import numpy as np

from batchline._collate.planned import Planned
from batchline._collate.tensors import empty_tensor, is_plain_tensor, one_kind, stack_into, to_tensor, torch_module
from batchline._collate.tree import Key, check_depth, fields, is_tensor, rebuild
from batchline._native.core import collate_flat, empty, stack
from batchline._types import Batch, Sample

Path = tuple[Key, ...]

NUMBERS = (bool, int, float, complex, np.number, np.bool_, np.datetime64)
_PYTHON_TYPES: dict[type, type] = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


def collate(samples: Sequence[Sample]) -> Batch:
    """Turn a list of samples into a batch.

    Arrays, tensors, numbers and lists of numbers are stacked. Tuples, other lists, mappings and dataclasses are
    collated field by field and keep their type. Anything else stays in a list. If any field is a tensor, all are.
    """
    if not len(samples):
        raise ValueError("cannot collate an empty list of samples")
    batch = collate_flat(samples, collate_at)
    return one_kind(collate_at((), samples) if batch is None else batch)


collate._user_code = False  # type: ignore[attr-defined]


def collate_at(path: Path, values: Sequence[Sample]) -> Batch:
    """Collate the values that the samples have at `path`."""
    first = values[0]
    if isinstance(first, np.ndarray):
        batch = stack(values)
        return _stack_arrays(path, values) if batch is None else batch
    if is_tensor(first):
        return _stack_tensors(path, values)
    if isinstance(first, NUMBERS):
        return _stack_numbers(path, values)
    if type(first) is list and _holds_numbers(values):
        return _stack_lists(path, values)
    if type(first) is Planned:
        return first.run([value.plan for value in values])
    if fields(first) is None:
        return _leave(path, values)
    keys, columns = split(path, values)
    try:
        batches = [collate_at((*path, key), column) for key, column in zip(keys, columns, strict=True)]
    except ValueError as error:
        # Lists of records that happen to be of one length come this far, and then differ in their keys or shapes.
        if type(first) is list and all(map(_is_record, first)) and "samples" in vars(error):
            error.args = (str(error).partition("; ")[0] + _records_advice(path),)
        raise
    return rebuild(first, keys, batches)


def split(path: Path, values: Sequence[Sample]) -> tuple[Sequence[Key], list[Sequence[Sample]]]:
    """Containers of one structure, as their keys and a column of values for each key."""
    check_depth(len(path))
    first = values[0]
    found = fields(first)
    assert found is not None
    keys = found[0]
    kinds = set(map(type, values))
    if (kinds == {dict} or kinds == {tuple}) and len(set(map(len, values))) == 1:
        try:
            return keys, [list(map(itemgetter(key), values)) for key in keys]
        except KeyError:
            pass  # and is explained below
    family: type | tuple[type, ...] = (
        (tuple, list) if isinstance(first, tuple | list) else Mapping if isinstance(first, Mapping) else type(first)
    )
    if not all(issubclass(kind, family) for kind in kinds):
        _mismatch(path, values, "kind", _type_name, lambda value: not isinstance(value, family))
    if isinstance(first, tuple | list):
        if len(set(map(len, values))) > 1:
            _mismatch(path, values, "length", len)
        return keys, list(zip(*values, strict=True))
    if family is not Mapping:
        return keys, [[getattr(value, str(key)) for value in values] for key in keys]
    names = first.keys()
    if any(value.keys() != names for value in values):
        _mismatch(path, values, "keys", lambda value: sorted(map(repr, value)), lambda value: value.keys() != names)
    return keys, [[value[key] for value in values] for key in keys]


def _holds_numbers(lists: Sequence[Sample]) -> bool:
    sample = next((value for value in lists if type(value) is list and value), None)
    return sample is not None and all(issubclass(kind, NUMBERS) for kind in set(map(type, sample)))


def _stack_lists(path: Path, values: Sequence[Sample]) -> Batch:
    if any(type(value) is not list for value in values):
        return _stack_arrays(path, values)
    if len(set(map(len, values))) > 1:
        _mismatch(path, values, "shape", lambda value: (len(value),))
    flat = [number for value in values for number in value]
    if not all(issubclass(kind, NUMBERS) for kind in set(map(type, flat))):
        _mismatch(path, values, "kind", lambda v: sorted({*map(_type_name, v)}), lambda v: not _holds_numbers([v]))
    return _stack_numbers(path, flat).reshape(len(values), -1)


def _stack_numbers(path: Path, values: Sequence[Sample]) -> Batch:
    kinds = set(map(type, values))
    if len(kinds) == 1 and (dtype := _PYTHON_TYPES.get(type(values[0]))):
        try:
            return np.array(values, dtype)
        except OverflowError:
            pass
    if not all(issubclass(kind, NUMBERS) for kind in kinds):
        return _stack_arrays(path, values)
    batch = np.array(values)
    if batch.dtype.kind not in "bium" and all(issubclass(kind, int | np.integer) for kind in kinds):
        # NumPy would round these to floats, or keep them as objects.
        least, most = min(map(int, values)), max(map(int, values))
        if least >= -(2**63) and most < (2**63 if least < 0 else 2**64):
            return np.array([int(value) for value in values], np.int64 if most < 2**63 else np.uint64)
        raise OverflowError(f"{field_name(path)} has integers from {least} to {most}, which no 64-bit type holds")
    return batch


def _stack_arrays(path: Path, values: Sequence[Sample]) -> Batch:
    if any(map(is_tensor, values)):
        return _stack_tensors(path, values)
    if not all(map(_stackable, values)):
        _mismatch(path, values, "kind", _type_name, lambda value: not _stackable(value))
    arrays: list[np.ndarray] = [np.asanyarray(value) for value in values]
    if len({array.shape for array in arrays}) > 1:
        _mismatch(path, arrays, "shape", lambda array: array.shape)
    if len({array.dtype.kind in "US" for array in arrays}) > 1:
        _mismatch(path, arrays, "dtype", lambda array: array.dtype)
    if any(type(array).__name__ == "MaskedArray" for array in arrays):
        return np.ma.stack(arrays)
    try:
        dtype = common_dtype(arrays).newbyteorder("=")
    except TypeError:
        _mismatch(path, arrays, "dtype", lambda array: array.dtype)
    batch = empty((len(arrays), *arrays[0].shape), dtype)
    for place, array in enumerate(arrays):
        batch[place, ...] = array
    return batch


def common_dtype(arrays: Sequence[np.ndarray]) -> np.dtype:
    """NumPy's choice, unless that would round `uint64` and signed integers to floats."""
    dtypes = {array.dtype for array in arrays}
    found = np.result_type(*dtypes)
    if found.kind == "f" and all(dtype.kind in "biu" for dtype in dtypes):
        raise TypeError(f"no integer type holds all of {', '.join(sorted(map(str, dtypes)))}")
    return found


def _stackable(value: Sample) -> bool:
    return isinstance(value, (np.ndarray, *NUMBERS)) or is_tensor(value) or _holds_numbers([value])


def _stack_tensors(path: Path, values: Sequence[Sample]) -> Batch:
    torch = torch_module()
    first = values[0]
    if is_tensor(first) and is_plain_tensor(first):
        batch = empty_tensor((len(values), *first.shape), first.dtype)
        if stack_into(batch, values):
            return batch
    if not all(map(_stackable, values)):
        _mismatch(path, values, "kind", _type_name, lambda value: not _stackable(value))
    tensors = [value if is_tensor(value) else to_tensor(np.asarray(value)) for value in values]
    if len({tensor.shape for tensor in tensors}) > 1:
        _mismatch(path, tensors, "shape", lambda tensor: tuple(tensor.shape))
    return torch.stack(tensors)


def _leave(path: Path, values: Sequence[Sample]) -> list[Sample]:
    # Were this let through, the result would hang on which sample happened to come first.
    if len(set(map(type, values))) > 1 and any(_stackable(value) or fields(value) for value in values):
        _mismatch(path, values, "kind", _type_name, lambda value: bool(_stackable(value) or fields(value)))
    return list(values)


def _type_name(value: Sample) -> str:
    return "None" if value is None else type(value).__name__


def field_name(path: Path) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in path)


def _mismatch(
    path: Path,
    values: Sequence[Sample],
    quality: str,
    describe: Callable[[Sample], object],
    odd: Callable[[Sample], bool] | None = None,
) -> NoReturn:
    expected = describe(values[0])
    other = next(i for i, value in enumerate(values) if (odd(value) if odd else describe(value) != expected))
    advice = ""
    if any(map(_holds_records, values)):
        advice = _records_advice(path)
    elif quality in ("shape", "length"):
        advice = "; pad them, for example with batchline.Pad, or pass a collate_fn"
    raise sample_error(
        f"cannot collate {field_name(path)}: sample 0 of the batch has {quality} {expected}, "
        f"but sample {other} has {quality} {describe(values[other])}{advice}",
        (0, other),
    )


def _is_record(value: Sample) -> bool:
    return fields(value) is not None and type(value) not in (tuple, list)


def _holds_records(value: Sample) -> bool:
    listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim)
    return bool(listed) and len(value) > 0 and all(map(_is_record, value))


def _records_advice(path: Path) -> str:
    cure = f"give {field_name(path)} batchline.PadRecords() in collate_fn"
    if not path:
        cure = "pass collate_fn=batchline.PadRecords()"
    elif len(path) == 1 and isinstance(path[0], str):
        cure += f", as in collate_fn={{{path[0]!r}: PadRecords()}}"
    return f"; these are lists of records, so {cure}"


def sample_error(message: str, places: tuple[int, ...]) -> ValueError:
    """An error whose `samples` are the places in the batch of those at fault, which lets the loader name them."""
    error = ValueError(message)
    vars(error)["samples"] = places
    return error
