"""How a field's name decides what its bytes mean, and how fields are chosen from a sample."""

import functools
import io
import pickle
from collections.abc import Callable, Iterable, Mapping, Set
from functools import partial
from typing import TypeAlias

from batchline._errors import FormatError, require
from batchline._errors import choice as one_of
from batchline._formats import images as image_fields
from batchline._formats.arrays import MOST_EXPANDED, decode_npy, decode_npz, decode_ten
from batchline._formats.compression import GZIP_MAGIC, decompress
from batchline._formats.structured import decode_cbor, decode_json, decode_msgpack
from batchline._types import Sample

Codec: TypeAlias = Callable[[bytes], Sample]
Choice: TypeAlias = tuple[str, ...]

TEXTS = ("txt", "text", "transcript")
INTEGERS = ("cls", "cls2", "index", "inx", "id")
PICKLES = ("pkl", "pickle", "pyd")

_ALWAYS_PLAUSIBLE = 2**26
_PLAUSIBLE_RATIO = 100


def _torch(data: bytes) -> Sample:
    return require("torch", "torch").load(io.BytesIO(data), map_location="cpu", weights_only=False)


def _refuse_pickle(data: bytes) -> Sample:
    raise ValueError("it is a pickle, which can run any code; pass allow_pickle=True if you trust this data")


def _integer(data: bytes) -> int:
    try:
        return int(data)
    except ValueError:
        return int(data.decode("utf-8-sig"))  # as Windows editors save it


def gunzip(data: bytes, most: int = MOST_EXPANDED) -> bytes:
    """What expands implausibly is measured before it is kept, so that refusing it takes little memory."""
    if not data.startswith(GZIP_MAGIC) and data:
        raise ValueError(f"expected gzip data, found {len(data)} bytes that start with {data[:12]!r}")
    pieces, size, plausible = [], 0, _plausible_size(data)
    for piece in decompress(iter([data]), "gzip", "the field"):
        if (size := size + len(piece)) > most:
            raise ValueError(f"it expands past the limit of {most >> 20:,} MiB")
        if size <= plausible:
            pieces.append(piece)
    return b"".join(pieces if size <= plausible else decompress(iter([data]), "gzip", "the field"))


def _plausible_size(data: bytes) -> int:
    return min(max(_ALWAYS_PLAUSIBLE, _PLAUSIBLE_RATIO * len(data)), MOST_EXPANDED)


def _gzipped(codec: Codec | None, data: bytes) -> Sample:
    nested = codec in (decode_json, decode_msgpack, decode_cbor)  # a byte of these can become a Python object
    plain = gunzip(data, _plausible_size(data) if nested else MOST_EXPANDED)
    return codec(plain) if codec else plain


_CODECS: dict[str, Codec] = {
    **dict.fromkeys(TEXTS, bytes.decode),
    **dict.fromkeys(INTEGERS, _integer),
    **dict.fromkeys(("json", "jsn"), decode_json),
    **dict.fromkeys(("mp", "msg"), decode_msgpack),
    **dict.fromkeys(("ten", "tb"), decode_ten),
    **dict.fromkeys((*PICKLES, "pth"), _refuse_pickle),
    "npy": decode_npy,
    "npz": decode_npz,
    "cbor": decode_cbor,
}
_TRUSTING_CODECS: dict[str, Codec] = {
    **_CODECS,
    **dict.fromkeys(PICKLES, pickle.loads),
    "pth": _torch,
    "npy": partial(decode_npy, allow_pickle=True),
    "npz": partial(decode_npz, allow_pickle=True),
}


@functools.lru_cache(4096)
def _codec(field: str, images: str | None, allow_pickle: bool) -> Codec | None:
    if field.startswith("__"):
        return partial(bytes.decode, errors="surrogateescape")
    *_, inner, extension = f".{field}".lower().split(".")
    compressed = extension == "gz"
    extension = inner if compressed else extension
    if images and extension in image_fields.EXTENSIONS:
        codec: Codec | None = partial(image_fields.decode_image, spec=images)
    else:
        codec = (_TRUSTING_CODECS if allow_pickle else _CODECS).get(extension)
    return partial(_gzipped, codec) if compressed else codec


class Decoder:
    """Turns a raw sample into a new, decoded one. Images stay encoded unless `images` is a spec such as "rgb8"."""

    def __init__(self, images: str | None = None, allow_pickle: bool = False) -> None:
        self.images = None if images is None else image_fields.check_spec(images)
        self.allow_pickle = bool(one_of("allow_pickle", allow_pickle, True, False))

    def codec(self, field: str) -> Codec | None:
        """`None` for a field that stays bytes."""
        return _codec(field, self.images, self.allow_pickle)

    def __call__(self, sample: Mapping[str, Sample]) -> dict[str, Sample]:
        """Values that are not bytes pass as they are."""
        decoded = dict(sample)
        for field, value in sample.items():
            if isinstance(value, bytes) and (codec := _codec(field, self.images, self.allow_pickle)):
                try:
                    decoded[field] = codec(value)
                except (ImportError, MemoryError):  # no fault of the field's, so not to be skipped as one
                    raise
                except Exception as error:
                    cause = str(error) or type(error).__name__
                    raise FormatError(
                        f"cannot decode the field {field!r} of {describe_sample(sample)}: {cause}"
                    ) from error
        return decoded


def describe_sample(sample: Mapping[str, Sample]) -> str:
    """Which sample this is, for a message."""
    key = f"sample {sample['__key__']!r}" if "__key__" in sample else "a sample"
    return f"{key} in {sample['__url__']}" if "__url__" in sample else key


def parse_fields(fields: str | Iterable[str]) -> tuple[Choice, ...]:
    """`("jpg;png", "cls")`, or `"jpg;png cls"`, as `(("jpg", "png"), ("cls",))`."""
    if isinstance(fields, Mapping | Set):  # a set's order differs from process to process
        raise TypeError(f'fields must be names in order, such as ("jpg;png", "cls"), not a {type(fields).__name__}')
    given = fields.split() if isinstance(fields, str) else list(fields)
    if not all(isinstance(field, str) for field in given):
        raise TypeError(f'fields must be names such as "cls" or "jpg;png", not {given!r}')
    choices = tuple(tuple(name.strip() for name in field.split(";")) for field in given)
    if not choices or not all(map(all, choices)):
        raise ValueError(f'fields must be one or more names such as "cls" or "jpg;png", not {given!r}')
    return choices


def pick(sample: Mapping[str, Sample], choice: Choice) -> Sample:
    """The value of the first of these fields that a stream's sample has."""
    for field in choice:
        if field in sample:
            return sample[field]
    error = missing_field(sample, choice, sample)
    if "__url__" in sample:  # a stream sees that a sample is scattered only when its key comes back
        error.add_note(
            "if the tar has it elsewhere: a stream needs a sample's members to be adjacent. "
            "Repack with `tar --sort=name -cf new.tar folder`, or read it with batchline.Shards"
        )
    raise error


def missing_field(sample: Mapping[str, Sample], choice: Choice, present: Iterable[str]) -> FormatError:
    names = [repr(field) for field in present if field not in ("__key__", "__url__")]
    shown = ", ".join(names[:20]) + ", …" * (len(names) > 20)
    return FormatError(
        f"{describe_sample(sample)} has no field {' or '.join(map(repr, choice))}; it has {shown or 'none'}"
    )
