"""The fields of a sample: their names, and which are pictures, numbers and labels."""

import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from batchline._cli.output import some
from batchline._collate.tree import check_depth, fields, is_tensor
from batchline._context.user_code import is_a
from batchline._errors import Error
from batchline._formats.arrays import tensor_to_numpy
from batchline._types import Sample

Label: TypeAlias = str | int | float | None

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"....ftypavif",
    "TIFF": rb"II\*\0|MM\0\*",
    "BMP": rb"BM....\0\0\0\0",
    "PPM": rb"P[1-6]\s+[#0-9]",
    "JPEG 2000": rb"\0\0\0\x0cjP  ",
}
_PICTURE_NAME = re.compile(r"(?:^|[.;])(jpe?g|jfif|png|gif|webp|avif|tiff?|bmp|p[pgb]m|jp2)(?:\.gz)?$", re.IGNORECASE)
_LABEL_NAMES = ("cls", "class", "label", "labels", "target", "targets", "y", "category")


def flatten(sample: Sample, names: Sequence[str] | None = None) -> dict[str, Sample]:
    """Every value in a sample under a name such as "json.width". `names` are those of a tuple's parts."""
    if names is not None:
        sample = dict(zip(names, sample if isinstance(sample, tuple) else [sample], strict=True))
    return dict(_leaves("", sample, 0))


def _leaves(name: str, value: Sample, depth: int) -> Iterator[tuple[str, Sample]]:
    check_depth(depth)
    found = fields(value)
    is_series = isinstance(value, list) and (len(value) > 16 or all(isinstance(v, int | float | str) for v in value))
    if found is None or not found[0] or is_series:
        yield name or "sample", value
        return
    for key, part in zip(getattr(value, "_fields", found[0]), found[1], strict=True):
        yield from _leaves(f"{name}.{key}" if name else str(key), part, depth + 1)


def named(option: str, name: str, sample: dict[str, Sample]) -> str:
    if name not in sample:
        raise Error(f"{option} names the field {name!r}, but the sample has {some(list(sample), 20)}")
    return name


def picture_format(value: Sample) -> str | None:
    """How an image is encoded, by its first bytes."""
    if not isinstance(value, bytes):
        return None
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, value, re.DOTALL)), None)


def is_encoded_picture(name: str, value: Sample) -> bool:
    """A field that is named like one counts, whatever it holds. One that is named otherwise is known by its bytes."""
    return isinstance(value, bytes) and bool(_PICTURE_NAME.search(name) or picture_format(value))


def is_pillow_image(value: Sample) -> bool:
    return is_a(value, "PIL.Image", "Image")


def is_picture(name: str, value: Sample) -> bool:
    return is_encoded_picture(name, value) or is_pillow_image(value)


def as_numbers(value: Sample) -> np.ndarray | None:
    """A number, array, tensor or list of numbers as an array; otherwise `None`."""
    if is_tensor(value):
        value = tensor_to_numpy(value)
    if not (isinstance(value, int | float | complex | list) or hasattr(value, "__array__")):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biufc" else None


def as_label(value: Sample) -> Label:
    """A text or a single real number as a plain value; otherwise `None`."""
    if isinstance(value, str | int | float):
        return value.item() if isinstance(value, np.generic) else value
    array = as_numbers(value)
    return array.item() if array is not None and array.size == 1 and array.dtype.kind != "c" else None


def usual_label(sample: dict[str, Sample]) -> str | None:
    """The field that is named like a label, or the second of a pair."""
    single = [name for name, value in sample.items() if as_label(value) is not None and not name.startswith("__")]
    for usual in _LABEL_NAMES:
        for name in single:
            if name.lower().rpartition(".")[2] == usual:
                return name
    return single[0] if len(sample) == 2 and single == list(sample)[1:] else None


def class_names(dataset: object) -> list[str]:
    classes = getattr(dataset, "classes", None)
    return list(map(str, classes)) if isinstance(classes, list | tuple) else []


def class_name(label: Label, classes: list[str]) -> Label:
    return classes[label] if type(label) is int and 0 <= label < len(classes) else label
