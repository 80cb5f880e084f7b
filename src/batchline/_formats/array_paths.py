"""Which paths and URLs name an array in an HDF5 file or a Zarr store. This imports neither library."""

import os
import re

from batchline._io.locations import is_remote, is_web, local_path, signature

ZARR_METADATA = ("zarr.json", ".zarray", ".zattrs", ".zgroup")
_HDF5 = re.compile(r"(?i)\.(h5|hdf5|hdf|he5|h5ad|nc|nc4|loom)(?=/|$)")
_ZARR = re.compile(r"(?i)\.zarr(?=/|$)")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def is_stored_array(path: str) -> bool:
    """Whether this names an HDF5 file or a Zarr store, or an array in one."""
    return bool(split_hdf5(path)) or is_zarr(path)


def split_query(url: str) -> tuple[str, str]:
    """A URL without its query, and that with its "?"."""
    query = "".join(url.partition("?")[1:]) if is_web(url) else signature(url)
    return url.removesuffix(query), query


def absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(os.path.expanduser(local_path(path)))


def split_hdf5(path: str) -> tuple[str, str] | None:
    """The file, and the name within it. A local file is known by its content, and a remote one by its suffix."""
    path, query = split_query(absolute(path))
    if is_remote(path):
        found = _HDF5.search(path, path.find("/", path.index("://") + 3))
        return (path[: found.end()] + query, path[found.end() :].strip("/")) if found else None
    file = path
    while not os.path.exists(file):
        file = os.path.dirname(file)
    if not os.path.isfile(file) or file.lower().endswith(".npy"):
        return None
    if not _HDF5.search(os.path.basename(file)):
        with open(file, "rb") as opened:
            start = opened.read(520)
        if _SIGNATURE not in (start[:8], start[512:]):  # MATLAB's header comes first
            return None
    return file, path[len(file) :].strip("/")


def is_zarr(path: str) -> bool:
    path = split_query(absolute(path))[0]
    if is_remote(path) or os.path.isfile(path):
        return is_remote(path) and bool(_ZARR.search(path))
    return bool(_ZARR.search(path)) or any(os.path.isfile(os.path.join(path, name)) for name in ZARR_METADATA)


def zarr_root(path: str) -> str:
    """The store that holds a path, as far as the names tell."""
    path, query = split_query(path)
    return path[: max((found.end() for found in _ZARR.finditer(path)), default=None)] + query
