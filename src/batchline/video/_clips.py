"""Every clip of a list of videos."""

import logging

import numpy as np

from batchline._errors import EmptyError, FormatError, checked_index, integer
from batchline._formats.find_files import Paths, find_files
from batchline._formats.media.file import VIDEO_SUFFIXES
from batchline._formats.protocol import Span
from batchline._sources.chunk_store import ChunkStore
from batchline._sources.dataset import BuiltinDataset, DatasetSource
from batchline._sources.protocol import Source
from batchline._transforms.protocol import Transform
from batchline._types import Indices, Sample
from batchline.video._reader import LONGEST_CLIP, ClipReader


class Clips(BuiltinDataset):
    """A dataset of all the clips in some local videos. A sample is `uint8` RGB, frames × height × width × 3.

    The videos are indexed once, into the cache. One that is too short has no clip. A damaged one counts as one clip,
    which raises an error when it is read.

    Args:
        paths: A file, a folder, a glob or a list of them.
        frames: The number of frames in a clip.
        stride: Take every `stride`-th frame.
        step: The number of frames from one clip's start to the next: by default `frames * stride`, so that clips do
            not overlap.
        transform: Applied to each frame, with the same random draws for all, so that a clip gets one crop.
    """

    def __init__(
        self, paths: Paths, frames: int, stride: int = 1, *, step: int | None = None, transform: Transform | None = None
    ) -> None:
        frames, self._stride = integer("frames", frames, 1, LONGEST_CLIP), integer("stride", stride, 1, 2**31)
        self._step = frames * self._stride if step is None else integer("step", step, 1, 2**62)
        self._span = (frames - 1) * self._stride + 1
        self._reader, self._draws = ClipReader(transform), transform is not None
        from batchline._formats.media.video_format import VideoFormat

        self._store = ChunkStore(find_files(paths, VIDEO_SUFFIXES), VideoFormat())
        scans = self._store.scan_all(list(range(len(self.paths))), "Indexing videos")
        lengths = np.array([scan.spans[0].rows for scan in scans], np.int64)
        counts = np.maximum((lengths - self._span) // self._step + 1, 0)
        errors = [scan.header for scan in scans if scan.header]
        short = np.flatnonzero((counts == 0) & (lengths > 0))
        if errors and not counts.any():
            raise FormatError(errors[0])
        if not counts.any():
            raise EmptyError(f"a clip spans {self._span:,} frames, and the longest video has {lengths.max():,}")
        log = logging.getLogger("batchline").warning
        if errors:
            log("%d of %d videos are damaged, and raise when they are read: %s", len(errors), len(scans), errors[0])
        if len(short):
            log("%d of %d videos are too short for a clip, such as %s", len(short), len(scans), self.paths[short[0]])
        self._starts = np.concatenate([[0], np.cumsum(counts + (lengths == 0))])

    @property
    def paths(self) -> list[str]:
        """The videos, in the order of their clips."""
        return self._store.urls

    @property
    def counts(self) -> Indices:
        """Each video's number of clips. `np.repeat(labels, clips.counts)` gives every clip its video's label."""
        return np.diff(self._starts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"<Clips: {len(self)} clips in {len(self.paths)} videos>"

    def __getitem__(self, index: int) -> Sample:
        from batchline._formats.media.video import FrameIndex, open_video

        number, first = self._locate(index)
        with self._store.stored(number, Span(0), 0) as (file, _):
            if error := file.index.notes["header"]:
                raise FormatError(error)
            frames = FrameIndex.from_bytes(file.index.body())
        with open_video(file.path) as video:
            return self._reader.read(video, frames, range(first, first + self._span, self._stride))

    def _locate(self, index: int) -> tuple[int, int]:
        """A clip's video and first frame."""
        index = checked_index(index, len(self))
        number = int(self._starts.searchsorted(index, "right")) - 1
        return number, int(index - self._starts[number]) * self._step

    def _describe(self, index: int) -> str:
        number, first = self._locate(index)
        return f"{self.paths[number]}, from frame {first}"

    def _as_source(self) -> Source:
        return DatasetSource(self, self._describe, runs_user_code=self._reader.runs_user_code)
