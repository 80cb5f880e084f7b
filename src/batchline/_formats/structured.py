"""Fields that hold nested values: JSON, MessagePack and CBOR, with bounds on what a small field can become."""

import json
from collections.abc import Callable, Mapping

from batchline._errors import require
from batchline._types import Sample

MOST_SHARED_VALUES = 2**20
_MOST_INTEGER_BYTES = 4096  # dividing one, or making it a decimal, takes quadratic time
_MOST_UNCHECKED_ITEMS = 2**13


def decode_json(data: bytes) -> Sample:
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("it is nested more deeply than Python's recursion limit") from None


def decode_msgpack(data: bytes) -> Sample:
    msgpack = require("msgpack", "formats")
    try:
        return msgpack.unpackb(data, strict_map_key=False, max_array_len=_MOST_UNCHECKED_ITEMS)
    except ValueError:
        pass
    # A list is allocated at the length that it claims, at every level. So long ones are first shown to be there.
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    try:
        unpacker.skip()
    except msgpack.StackError:
        raise ValueError("it is nested more than 1,024 levels deep") from None
    except msgpack.FormatError:
        raise ValueError("it is not MessagePack, as it has a byte that begins no value") from None
    except msgpack.OutOfData:
        raise ValueError(f"it is cut short at byte {len(data)}") from None
    return msgpack.unpackb(data, strict_map_key=False)


def decode_cbor(data: bytes) -> Sample:
    cbor2 = require("cbor2", "formats")
    listed = b"\x9f%b\xff" % data  # as the items of a list, since `loads` ignores what follows the first value
    try:
        values = cbor2.loads(listed, semantic_decoders=_CBOR_TAGS)
    except cbor2.CBORDecodeError:
        shared = _SharedValues()
        tags = _CBOR_TAGS | {28: cbor2.shareable_decoder(lambda immutable: shared.begin()), 29: shared.get}
        try:
            values = cbor2.loads(listed, semantic_decoders=tags)
        except cbor2.CBORDecodeError as error:
            raise ValueError(f"{error}: {error.__cause__}" if error.__cause__ else str(error)) from None
    if len(values) != 1:
        raise ValueError(f"expected one CBOR value, found {len(values)}")
    return values[0]


def _big_integer(digits: bytes, immutable: bool) -> int:
    if not isinstance(digits, bytes) or len(digits) > _MOST_INTEGER_BYTES:
        raise ValueError(f"an integer must be stored as at most {_MOST_INTEGER_BYTES} bytes")
    return int.from_bytes(digits)


def _refuse_reference(number: int, immutable: bool) -> None:
    raise ValueError("references need _SharedValues")


_CBOR_TAGS: dict[int, Callable[..., object]] = {
    2: _big_integer,
    3: lambda digits, immutable: -1 - _big_integer(digits, immutable),
    29: _refuse_reference,
}


class _SharedValues:
    """CBOR's tags 28 and 29. Whatever walks or hashes the result meets a shared value once for each reference."""

    def __init__(self) -> None:
        self._finished: dict[int, object] = {}
        self._sizes: dict[int, int] = {}  # by id
        self._begun = self._referred = 0

    def begin(self) -> tuple[None, Callable[[object], object]]:
        number, self._begun = self._begun, self._begun + 1
        return None, lambda value: self._finished.setdefault(number, value)

    def get(self, number: int, immutable: bool) -> object:
        if number not in self._finished:
            raise ValueError("a shared value contains itself, or is missing")
        self._referred += self._size(value := self._finished[number])
        if self._referred > MOST_SHARED_VALUES:
            raise ValueError(f"its references expand past the limit of {MOST_SHARED_VALUES:,} values")
        return value

    def _size(self, whole: object) -> int:
        """The values within it. A shared one is walked once, so that refusing takes no longer than parsing."""
        tag, size, waiting = require("cbor2", "formats").CBORTag, 0, [whole]
        while waiting:
            size += self._sizes.get(id(value := waiting.pop()), 1)
            if id(value) in self._sizes:
                continue
            if isinstance(value, list | tuple | set | frozenset):
                waiting += value
            elif isinstance(value, Mapping):
                waiting += [*value, *value.values()]
            elif isinstance(value, tag):
                waiting.append(value.value)
        return self._sizes.setdefault(id(whole), size)
