"""One plan of an image transform, carried out on every frame of a clip."""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from batchline._collate.default import collate
from batchline._context.running import keyed
from batchline._context.user_code import runs_user_code
from batchline._transforms.geometry import Axis
from batchline._transforms.moves import Job, render
from batchline._transforms.protocol import Transform
from batchline._transforms.steps import Result, Step, assembled, results_of
from batchline._types import Batch

# Writes a frame into the canvas: at least these rows and columns, or all.
Paint: TypeAlias = Callable[[tuple[range, range] | None], None]


def transform_frames(transform: Transform, key: int, canvas: np.ndarray, frames: Iterable[Paint], count: int) -> Batch:
    """The `count` frames, transformed with the same draws, as one batch."""
    if isinstance(transform, Step) and not runs_user_code(transform):
        with keyed(key):
            value = transform._planned(canvas)
        results = results_of(value)
        clips = [np.empty((count, *result.layout()[0]), result.layout()[1]) for result in results]
        jobs = [result.jobs(clip[0]) for result, clip in zip(results, clips, strict=True)]
        # A step that cannot be planned has already computed something from the empty canvas.
        if jobs and all(len(own) == 1 and _is_all_of(own[0][0], canvas) for own in jobs):
            _fill(results, clips, _region([own[0] for own in jobs]), frames)
            return assembled(value, (result.wrap(clip, True) for result, clip in zip(results, clips, strict=True)))
    changed = []
    for paint in frames:
        paint(None)
        with keyed(key):
            changed.append(transform(canvas.copy()))
    return collate(changed)


def _is_all_of(source: bytes | np.ndarray, canvas: np.ndarray) -> bool:
    return isinstance(source, np.ndarray) and source.__array_interface__ == canvas.__array_interface__


def _fill(results: list[Result], clips: list[np.ndarray], region: tuple[range, range], frames: Iterable[Paint]) -> None:
    for row, paint in enumerate(frames):
        paint(region)
        render([job for result, clip in zip(results, clips, strict=True) for job in result.jobs(clip[row])])
        for result, clip in zip(results, clips, strict=True):
            result.finish(clip[row])


def _region(jobs: list[Job]) -> tuple[range, range]:
    """The rows and columns that the jobs read. Each begins with a resampling, which ends with its two axes."""
    axes = [np.array(ops[0][2:], np.int64).reshape(2, -1).tolist() for _, ops, _, _ in jobs]
    rows, columns = ([_span(Axis._make(own[side])) for own in axes] for side in (0, 1))
    return _covering(rows), _covering(columns)


def _span(axis: Axis) -> range:
    scale = axis.length / axis.resized
    reach = 2 * max(scale, 1) + 1  # of the widest filter
    begin, end = math.floor(axis.offset * scale - reach), math.ceil((axis.offset + axis.size) * scale + reach)
    return range(axis.start + max(begin, 0), axis.start + min(end, axis.length))


def _covering(spans: list[range]) -> range:
    return range(min(span.start for span in spans), max(span.stop for span in spans))
