"""`batchline show`."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import TypedDict

import click
import numpy as np

from batchline._cli import drawing
from batchline._cli.fields import (
    as_label,
    as_numbers,
    class_name,
    class_names,
    flatten,
    is_pillow_image,
    named,
    picture_format,
    usual_label,
)
from batchline._cli.media import MediaFacts, inspect_media, media_kind
from batchline._cli.output import Report, check_destination, counted, reports, some
from batchline._cli.source import SourceSpec
from batchline._cli.source_options import SourceCommand, takes_source
from batchline._collate.tree import is_tensor
from batchline._errors import Error, FormatError
from batchline._formats.canvas import SUFFIXES, label_text, save
from batchline._formats.images import pillow
from batchline._sources.shards import Shards
from batchline._transforms.inputs import picture
from batchline._types import Sample

_MOST_ROWS = 60


class _Summary(TypedDict, total=False):
    name: str
    type: str
    present: int
    least_shape: list[int]
    most_shape: list[int]
    min: float
    max: float
    not_finite: int
    bytes: list[int]
    example: str
    seconds: list[float]
    rate: list[float]


@click.command(cls=SourceCommand, short_help="List a dataset's fields and shapes, and draw some samples.")
@click.option("-n", "--samples", "count", type=click.IntRange(1, 1024), default=32, help="Samples to inspect.")
@click.option("--shuffle/--no-shuffle", default=True, help="Take random samples, or the first ones.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The seed for choosing them.")
@click.option("-o", "--out", metavar="FILE.png", help="Draw the samples in a grid, and save that here.")
@click.option("--image", metavar="FIELD", help="The field to draw. By default, the first image, sound or video.")
@click.option("--label", metavar="FIELD", help="The field to write under each drawn sample.")
@takes_source
@reports
def show(
    source: SourceSpec,
    report: Report,
    count: int,
    shuffle: bool,
    seed: int,
    out: str | None,
    image: str | None,
    label: str | None,
) -> None:
    """Count the samples in SOURCE, and list the fields, types, shapes and values of some of them."""
    if out:
        check_destination("--out", out, SUFFIXES, source.names)
        pillow()
    elif image or label:
        raise click.UsageError("--image and --label choose what to draw, which needs --out")
    pipeline = source.chunked_if_large().open()
    dataset, length = pipeline.dataset, pipeline.length
    names = source.field_names(dataset)
    origins, taken = zip(*pipeline.first_samples(count, shuffle, seed), strict=True)
    samples = [flatten(sample, names) for sample in taken]
    seen = dict.fromkeys(name for sample in samples for name in sample)
    fields = [_summary(name, [sample[name] for sample in samples if name in sample]) for name in seen]
    shards = len(dataset.counts) if isinstance(dataset, Shards) else None
    classes = class_names(dataset)

    if out:
        _draw(samples, origins, classes, image, label, out)

    size = "a stream of unknown length" if length is None else counted(length, "sample")
    report.line(f"{source} ({source.kind}): {size}" + (f" in {counted(shards, 'shard')}" if shards else ""))
    if classes:
        report.line(f"{counted(len(classes), 'class')}: {some(classes)}")
    heading = ("field", "type", "shape", f"values in {counted(len(samples), 'sample')}")
    report.table([heading, *(_row(field, len(samples)) for field in fields[:_MOST_ROWS])], "<<<<")
    if len(fields) > _MOST_ROWS:
        report.line(f"and {counted(len(fields) - _MOST_ROWS, 'more field')}; --json lists them all")
    if out:
        report.line()
        report.line(f"wrote {out}")
    report.result(
        kind=source.kind,
        samples=length,
        shards=shards,
        classes=classes or None,
        seen=len(samples),
        fields=fields,
        out=out,
    )


def _draw(
    samples: list[dict[str, Sample]],
    origins: Sequence[str],
    classes: list[str],
    image: str | None,
    label: str | None,
    out: str,
) -> None:
    every = {name: value for sample in reversed(samples) for name, value in sample.items()}
    pictures = [named("--image", image, every)] if image else [n for n, v in every.items() if drawing.can_draw(n, v)]
    if not pictures or not drawing.can_draw(pictures[0], every[pictures[0]]):
        raise Error(
            f"there is no picture to draw in {some(pictures or list(every), 20)}; a picture is an encoded image, "
            "sound or video, or an array of height and width with no or up to 4 channels"
        )
    label = named("--label", label, every) if label else usual_label(every)
    label = label or next((name for name in ("txt", "__key__") if name in every), None)
    tiles = []
    for origin, sample in zip(origins, samples, strict=True):
        caption = class_name(as_label(sample.get(label)), classes) if label else None
        name = next((name for name in pictures if name in sample), "")
        tiles.append(drawing.Tile(origin, name, sample.get(name), "" if caption is None else label_text(caption)))
    save(drawing.contact_sheet(tiles), out)


def _type_and_shape(value: Sample) -> tuple[str, tuple[int, ...]]:
    if kind := picture_format(value):
        with contextlib.suppress(ImportError, FormatError):
            return f"{kind} bytes", picture(value)[1:]
        return f"{kind} bytes", ()
    with contextlib.suppress(AttributeError):
        return str(value.dtype), tuple(value.shape)
    if is_pillow_image(value):
        return f"Pillow {value.mode}", (value.height, value.width)
    return type(value).__name__, (len(value),) if isinstance(value, list) else ()


def _media(name: str, values: Sequence[Sample]) -> list[tuple[str, MediaFacts] | None]:
    """The kind and facts of each value that is a sound or video, and can be opened."""
    found: list[tuple[str, MediaFacts] | None] = [None] * len(values)
    for place, value in enumerate(values):
        if not picture_format(value) and (kind := media_kind(name, value)):
            try:
                found[place] = kind, inspect_media(kind, value)
            except (ImportError, FormatError) as error:
                warnings.warn(f"field {name}: {error}", stacklevel=1)
    return found


def _summary(name: str, values: Sequence[Sample]) -> _Summary:
    media = _media(name, values)
    described = [
        (f"{each[0]} bytes", each[1].shape) if each else _type_and_shape(v)
        for each, v in zip(media, values, strict=True)
    ]
    types, shapes = zip(*described, strict=True)
    by_rank = [[shape for shape in shapes if len(shape) == rank] for rank in sorted(set(map(len, shapes)))]
    summary: _Summary = {
        "name": name,
        "type": " or ".join(sorted(set(types))),
        "present": len(values),
        "least_shape": np.min(by_rank[0], axis=0).tolist(),
        "most_shape": np.max(by_rank[-1], axis=0).tolist(),
    }
    arrays = [array for array in map(as_numbers, values) if array is not None and array.dtype.kind != "c"]
    if finite := [part for array in arrays if (part := array[np.isfinite(array)]).size]:
        number = float if any(part.dtype.kind == "f" for part in finite) else int
        summary["min"], summary["max"] = number(min(p.min() for p in finite)), number(max(p.max() for p in finite))
    if odd := sum(array.size for array in arrays) - sum(part.size for part in finite):
        summary["not_finite"] = odd
    if facts := [each[1] for each in media if each]:
        seconds, rates = [each.seconds for each in facts], [each.rate for each in facts]
        summary["seconds"], summary["rate"] = [min(seconds), max(seconds)], [min(rates), max(rates)]
    if sizes := [len(value) for value in values if isinstance(value, bytes)]:
        summary["bytes"] = [min(sizes), max(sizes)]
    elif not arrays and not is_tensor(values[0]) and isinstance(values[0], str | list | dict):
        text = repr(values[0])
        summary["example"] = text if len(text) <= 60 else f"{text[:57]}..."
    return summary


def _span(least: float, most: float, between: str = " to ") -> str:
    ends = [f"{end:.4g}" if isinstance(end, float) else str(end) for end in (least, most)]
    return between.join(dict.fromkeys(ends))


def _row(field: _Summary, seen: int) -> tuple[str, ...]:
    least, most = field["least_shape"], field["most_shape"]
    if len(least) == len(most):
        shape = " x ".join(_span(*ends, "..") for ends in zip(least, most, strict=True))
    else:
        shape = f"{len(least)} to {len(most)} axes"
    values = [
        _span(field["min"], field["max"]) if "min" in field else "",
        f"{field['not_finite']:,} NaN or infinite" if "not_finite" in field else "",
        f"{_span(field['seconds'][0], field['seconds'][1])} s" if "seconds" in field else "",
        f"{_span(field['rate'][0], field['rate'][1])} Hz" if "rate" in field else "",
        f"{_span(field['bytes'][0], field['bytes'][1])} bytes" if "bytes" in field else "",
        field.get("example", ""),
        f"only in {field['present']}" if field["present"] < seen else "",
    ]
    return field["name"], field["type"], shape, "; ".join(filter(None, values))
