"""Where cached files go, and how they are named."""

import contextlib
import hashlib
import os
import stat
import tempfile

from batchline._io.locations import local_only


def cache_root(given: "str | os.PathLike[str] | None") -> str:
    """`given`, else $BATCHLINE_CACHE, else the user's cache folder, or a temporary one if that cannot be written."""
    if named := given or os.environ.get("BATCHLINE_CACHE"):
        return os.path.abspath(local_only(named))
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "batchline")
    with contextlib.suppress(OSError):
        os.makedirs(usual, 0o700, exist_ok=True)
    if not os.access(usual, os.W_OK):
        with contextlib.suppress(OSError):
            fallback = os.path.join(tempfile.gettempdir(), f"batchline-{os.getuid()}")
            os.makedirs(fallback, 0o700, exist_ok=True)
            if stat.S_ISDIR((status := os.lstat(fallback)).st_mode) and status.st_uid == os.getuid():
                return fallback
    return os.path.abspath(usual)


def hashed(text: str) -> str:
    """A file name that stands for a text and does not reveal it."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()
