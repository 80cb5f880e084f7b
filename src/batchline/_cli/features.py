"""From the samples of a source to rows of numbers, and labels, for `umap`."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from batchline._cli.fields import (
    Label,
    as_label,
    as_numbers,
    class_name,
    class_names,
    flatten,
    is_picture,
    named,
    usual_label,
)
from batchline._cli.output import progress, some
from batchline._cli.source import SourceSpec
from batchline._cli.user_code import is_one_shot
from batchline._errors import Error
from batchline._transforms.crops import CenterCrop
from batchline._types import Sample

_USED_UP = "the source is used up after one reading; name a function that makes it"


@dataclass(frozen=True)
class Features:
    """The transform that gives a sample's row and label."""

    names: Sequence[str] | None
    inputs: list[str]
    label: str | None
    crop: CenterCrop | None

    def __call__(self, sample: Sample) -> tuple[np.ndarray, Label]:
        values = flatten(sample, self.names)
        parts = [self._numbers(name, values) for name in self.inputs]
        row = parts[0] if len(parts) == 1 and parts[0].ndim else np.concatenate([part.ravel() for part in parts])
        return row, as_label(values.get(self.label)) if self.label else None

    def _numbers(self, name: str, values: dict[str, Sample]) -> np.ndarray:
        if name not in values and self.crop:  # a PNG among the JPEGs
            name = next((other for other, value in values.items() if is_picture(other, value)), name)
        value = values[named("--input", name, values)]
        if self.crop and is_picture(name, value):
            return self.crop(value)
        if (array := as_numbers(value)) is None or array.dtype.kind == "c":
            raise Error(f"the field {name!r} must hold real numbers or an image, not {value!r:.60}")
        # Python's numbers may be whole in one sample and not in the next.
        return array.astype(np.float64) if isinstance(value, int | float | list) else array


def choose_features(
    first: Sample,
    names: Sequence[str] | None,
    inputs: str | None,
    label: str | None,
    size: int,
    fitted_on: Sequence[str],
) -> Features:
    """`fitted_on` has a loaded model's columns, if it knows their names."""
    sample = flatten(first, names)
    label = named("--label", label, sample) if label else usual_label(sample)
    if label and sample[label] is not None and as_label(sample[label]) is None:
        raise Error(f"--label must name a text or one number, and {label!r} is a {type(sample[label]).__name__}")
    if inputs:
        chosen = [named("--input", name.strip(), sample) for name in inputs.split(",")]
    elif fitted_on and set(fitted_on) <= sample.keys():
        chosen = list(fitted_on)
    else:
        rest = {name: value for name, value in sample.items() if name != label}
        numbers = {name: array for name, value in rest.items() if (array := as_numbers(value)) is not None}
        large = [name for name, array in numbers.items() if array.size > 1]
        images = [name for name, value in rest.items() if is_picture(name, value)]
        # A list of numbers beside an image is more likely its box than its features.
        chosen = ([name for name in large if not isinstance(rest[name], list)] or images or large)[:1] or list(numbers)
        if not chosen:
            raise Error(f"there are no numbers or images to map in {some(list(sample), 20)}")
        if fitted_on and len(chosen) > 1:
            raise Error(
                f"the model was fitted on {some(fitted_on, 20)}, but the source has {some(chosen, 20)}; "
                "name the fields that match those, in order, with --input"
            )
    pictures = any(is_picture(name, sample[name]) for name in chosen)
    return Features(names, chosen, label, CenterCrop(size, size) if pictures else None)


@contextlib.contextmanager
def read_rows(
    source: SourceSpec, inputs: str | None, label: str | None, size: int, fitted_on: Sequence[str]
) -> Iterator[tuple[np.ndarray, list[Label] | None, Features]]:
    """The rows and their labels. A fit reads rows many times, so they are decoded once, into a temporary file."""
    pipeline = source.chunked_if_large().open()
    dataset = pipeline.dataset
    if is_one_shot(dataset):
        raise Error(_USED_UP)
    first = pipeline.first_samples(1)[0][1]
    features = choose_features(first, source.field_names(dataset), inputs, label, size, fitted_on)
    if source.kind == "npy" and features.names and len(features.inputs) == 1:
        arrays = {n: np.load(path, mmap_mode="r") for n, path in zip(features.names, source.files, strict=True)}
        column = arrays[features.label].ravel().tolist() if features.label else None
        yield arrays[features.inputs[0]], column, features
        return
    steps = {"transform": [pipeline.transform, features], "num_workers": "auto" if features.crop else 0}
    labels: list[Label] = []
    like: np.ndarray | None = None
    classes = class_names(dataset)
    with tempfile.TemporaryFile(prefix="batchline-") as file:
        with (
            pipeline.loader(batch_size=64, collate_fn=list, on_error="raise", **steps) as loader,
            progress("Reading", pipeline.length, "samples") as bar,
        ):
            for batch in loader:
                for row, value in batch:
                    like = row.copy() if like is None else like
                    if row.shape != like.shape or not np.can_cast(row.dtype, like.dtype):
                        raise Error(
                            f"{pipeline.describe(len(labels))} gives {row.dtype} of shape {row.shape}, but the first "
                            f"gives {like.dtype} of shape {like.shape}; all rows must be alike"
                        )
                    if row.dtype.kind == "f" and not np.isfinite(row).all():
                        place = int(np.argmin(np.isfinite(row).ravel())) if row.size == len(features.inputs) else None
                        raise Error(
                            f"{pipeline.describe(len(labels))} has a missing value, NaN or infinity in "
                            f"{some(features.inputs) if place is None else features.inputs[place]}: fill it in, as "
                            "--nulls does for a table, or leave the field out with --input"
                        )
                    file.write(row.astype(like.dtype, copy=False).tobytes())
                    labels.append(class_name(as_label(value), classes))
                bar.update(len(batch))
        if like is None:
            raise Error(_USED_UP)
        if pipeline.length not in (None, len(labels)):
            raise Error(
                f"the source raised Skip for {pipeline.length - len(labels):,} of its {pipeline.length:,} samples, so "
                "the points would not line up with it: leave those out with a Subset"
            )
        file.flush()
        yield (
            np.memmap(file, like.dtype, "r", shape=(len(labels), *like.shape)),
            labels if features.label else None,
            features,
        )
