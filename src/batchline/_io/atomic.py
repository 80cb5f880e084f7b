"""Writing a file that appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO


class TempFile:
    """A hidden file that takes the place of `path` when it is published. A link keeps pointing at the file."""

    def __init__(self, path: str) -> None:
        self._path = os.path.realpath(path)
        folder, name = os.path.split(self._path)
        os.makedirs(folder, exist_ok=True)
        self._hidden = os.path.join(folder, f".{name[:50]}.{os.urandom(6).hex()}.part")
        self.file: BinaryIO = open(self._hidden, "xb")  # noqa: SIM115

    def publish(self, durable: bool = True) -> None:
        """With `durable`, the name appears only once the content is on the disk."""
        with self.file:
            if durable:
                self.file.flush()
                os.fsync(self.file.fileno())
        os.replace(self._hidden, self._path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._hidden)


@contextlib.contextmanager
def new_file(path: str, durable: bool = True) -> Iterator[BinaryIO]:
    """A draft that is published when the block ends, unless it raises."""
    draft = TempFile(path)
    try:
        yield draft.file
        draft.publish(durable)
    except BaseException:
        draft.discard()
        raise


def save_if_possible(path: str, content: bytes) -> bool:
    """Write a file that can be made again, and say whether that worked."""
    try:
        with new_file(path, durable=False) as file:
            file.write(content)
    except OSError:
        return False
    return True
