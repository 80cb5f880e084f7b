"""Tar files for the tests, and both ways to read them."""

import io
import tarfile

import numpy as np

import batchline as bl
from batchline._formats.tar.stream import read_samples
from batchline._io.reading import open_stream


def member(name, data=b"", form=tarfile.PAX_FORMAT, **attributes):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for key, value in attributes.items():
        setattr(info, key, value)
    return info.tobuf(form, "utf-8", "surrogateescape") + data + bytes(-len(data) % 512)


def link(name, target, form=tarfile.PAX_FORMAT):
    return member(name, form=form, type=tarfile.LNKTYPE, linkname=target)


def archive(*members):
    return b"".join(members) + bytes(1024)


def saved(path, content):
    path.write_bytes(content)
    return str(path)


def npy(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(array), **options)
    return file.getvalue()


def numbered(first, count, padding=0):
    """An archive whose samples have their number as key and as cls."""
    return archive(
        *(
            member(f"{i}.cls", b"%d" % i) + member(f"{i}.bin", bytes([i % 256]) * padding)
            for i in range(first, first + count)
        )
    )


def without_urls(samples):
    return [
        {name: value for name, value in sample.items() if "url__" not in name and "path__" not in name}
        for sample in samples
    ]


def by_index(url, **options):
    shards = bl.Shards(url, decode=False, **options)
    return without_urls(shards[i] for i in range(len(shards)))


def by_stream(url, **options):
    with open_stream(url, allow_pipe=True, **options) as reader:
        return without_urls(read_samples(reader, url))


def by_pipe(path):
    return by_stream(f"pipe:cat '{path}'")
