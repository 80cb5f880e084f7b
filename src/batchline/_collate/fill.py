"""The value that fills gaps, and the type in which samples lose nothing."""

import cmath
from collections.abc import Sequence

import numpy as np

from batchline._types import Sample


class Fill:
    """A user's padding value, as each type of array takes it."""

    def __init__(self, value: object) -> None:
        value = _plain(value)
        if not isinstance(value, int | float | complex | str | bytes):
            hint = " (does the tokenizer have a pad token?)" if value is None else ""
            raise TypeError(f"value must be a number or a string, not {value!r:.80}{hint}")
        self.value = value
        self._known: dict[np.dtype, np.ndarray] = {}

    def as_type(self, dtype: np.dtype) -> np.ndarray:
        """The value as an array of no axes. Its type is `dtype`, widened for text that needs the room."""
        if (known := self._known.get(dtype)) is None:
            known = self._known[dtype] = self._convert(dtype)
        return known

    def among(self, example: Sample) -> complex | str | bytes:
        """What stands for a gap among Python objects like `example`."""
        kind = str if isinstance(example, str) else bytes if isinstance(example, bytes) else None
        return self.value if kind is None or isinstance(self.value, kind) else kind()

    def _convert(self, dtype: np.dtype) -> np.ndarray:
        value = self.value
        if dtype.kind in "US":
            text = np.array(self.among("" if dtype.kind == "U" else b""))
            return text.astype(np.result_type(text, dtype))
        if dtype.kind == "b":
            return np.array(value == 1)
        try:
            if _holds(dtype, value):
                return np.array(value, dtype)
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError(f"cannot pad {dtype} with value={value!r}: choose a value of that type, or convert the data")


def _plain(value: Sample) -> object:
    """The Python value of a NumPy scalar, or of an array or tensor with no axes."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _holds(dtype: np.dtype, value: Sample) -> bool:
    if isinstance(value, str | bytes):
        return dtype.kind in "OmM"
    if dtype.kind in "iu":
        return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value)
    if dtype.kind in "fc":
        with np.errstate(over="ignore"):
            return bool(np.isfinite(np.array(value, dtype))) == cmath.isfinite(value)
    return True


def common_type(arrays: Sequence[np.ndarray]) -> np.dtype:
    """A type that holds every value of the arrays unchanged."""
    dtypes = {array.dtype for array in arrays}
    names = " and ".join(sorted(map(str, dtypes))) if len(dtypes) > 1 else ""
    kinds = {dtype.kind for dtype in dtypes}
    if "O" in kinds:
        return np.dtype(object)
    try:
        if len(kinds) > 1 and kinds & set("US"):
            raise TypeError
        common = np.result_type(*dtypes)
    except TypeError:
        raise ValueError(f"cannot pad {names} into one array") from None
    if common.kind in "fc" and (integers := [array for array in arrays if array.dtype.kind in "iu" and array.size]):
        least, most = min(int(array.min()) for array in integers), max(int(array.max()) for array in integers)
        if kinds <= set("biu") and (least >= 0 or most < 2**63):
            return np.dtype(np.int64 if most < 2**63 else np.uint64)
        if max(-least, most) > 2**53:
            raise ValueError(f"cannot pad {names} into one array: {common} would round integers past 2**53")
    return common if common.isnative else common.newbyteorder("=")
