"""Videos as a `Format`, so that their frame indexes are made, cached and checked as those of shards are."""

from batchline._errors import FormatError
from batchline._formats.media.video import open_video
from batchline._formats.protocol import ChunkPlace, ChunkReader, Format, Scan, Span
from batchline._io.cache import EntryWriter
from batchline._io.file import File, LocalFile
from batchline._types import Indices


class VideoFormat(Format):
    """A scan's rows are frames. A damaged file has none, and its `header` is the error's message."""

    name = suffix = "video1"
    settings = ""

    def may_read_in_place(self, url: str) -> bool:
        return True

    def scan(self, file: File) -> Scan:
        assert isinstance(file, LocalFile)
        file.check_unchanged()
        try:
            with open_video(file.path) as video:
                index = video.scan()
            scan = Scan([Span(index.frames)], index=index.to_bytes(), in_place=True)
        except FormatError as error:
            scan = Scan([Span(0)], str(error), in_place=True)
        file.check_unchanged()
        return scan

    def unpack(self, place: ChunkPlace, out: EntryWriter) -> tuple[int, bytes]:
        raise AssertionError("a video is read where it lies")

    def reader(self, starts: Indices) -> ChunkReader:
        raise AssertionError("clips are read by their frames, and not as rows")
