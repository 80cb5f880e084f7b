"""One request for an object and its reply, as the web client and the bucket client both see them."""

import io
import re
from collections.abc import Generator
from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from batchline._io.locations import is_hub, redact

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

Pieces: TypeAlias = Generator[bytes | memoryview, None, None]

# As S3 and Azure put it in XML, and Google in XML or JSON. The server's other words may repeat a signature.
_ERROR_CODE = re.compile(r'(?:<Code>|"(?:reason|code|error)"\s*:\s*")([A-Za-z][\w.]{0,60})[<"]')


class ObjectRequest(NamedTuple):
    start: int = 0
    stop: int | None = None
    unless_etag: str = ""
    is_retry: bool = False

    @property
    def is_range(self) -> bool:
        return self.start > 0 or self.stop is not None


class ReplyHead(NamedTuple):
    """`size` is the whole object's, if the server says. `start` is where the body begins, if it is a range."""

    etag: str
    modified: float
    size: int | None
    start: int | None
    gzipped: bool


class ObjectReply(NamedTuple):
    head: ReplyHead
    body: Pieces


class PieceReader(io.RawIOBase):
    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, into: "WriteableBuffer") -> int:
        while not self._rest:
            if (piece := next(self._pieces, None)) is None:
                return 0
            self._rest = memoryview(piece)
        count = min(len(target := memoryview(into)), len(self._rest))
        target[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count

    def close(self) -> None:
        self._pieces.close()
        super().close()


class ObjectChanged(OSError):
    """An object was replaced between two requests for it."""


class Throttled(ConnectionError):
    """A 429 or 503, with the seconds that the server asks us to wait, if they are known."""

    wait = 0.0


class RequestRefused(ConnectionError):
    """Asking again would not help. Any other `ConnectionError` is worth a retry."""


class RangeRefused(RequestRefused):
    """A 416: the object ends before the range begins."""


def status_error(url: str, status: int, body: str, code: str = "", wait: float = 0.0) -> OSError:
    """The error for an HTTP status. It names the store's own code, and holds no secret."""
    found = _ERROR_CODE.search(f"<Code>{code}<{body}")
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    name, cause = redact(url), f"{status} {found[1] if found else phrase}".strip()
    if status in (404, 410):
        return FileNotFoundError(f"{name} was not found ({cause})")
    if status in (401, 403):
        advice = "restore it from the archive" if "ObjectState" in cause else "check the credentials or the signature"
        if is_hub(url):
            advice = "check the name, and for a private or gated dataset accept its terms and set HF_TOKEN"
        return PermissionError(f"access to {name} was refused ({cause}); {advice}")
    text = f"cannot read {name}: the server answered {cause}"
    if status in (429, 503):
        throttled = Throttled(text)
        throttled.wait = wait
        return throttled
    if status == 408 or status >= 500:
        return ConnectionError(text)
    return RangeRefused(text) if status == 416 else RequestRefused(text)
