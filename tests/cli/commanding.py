"""Running the command, and making data for it."""

import contextlib
import http.server
import io
import json
import subprocess
import sys
import tarfile
import threading
from dataclasses import dataclass

import numpy as np
from PIL import Image

import batchline as bl
from batchline._cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run(*arguments, status=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        result = Result(main([str(argument) for argument in arguments]), out.getvalue(), err.getvalue())
    assert result.status == status, result
    return result


def fails(*arguments, status=1):
    """The one line of a command that fails."""
    result = run(*arguments, status=status)
    (line,) = result.err.splitlines()
    assert line.startswith("batchline: error: ")
    assert not result.out
    return line


def run_without(modules, *arguments):
    """In a new process, as if these modules were not installed."""
    code = f"""
import sys
class Absent:
    def find_spec(name, *rest):
        if name in {modules!r}:
            raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)
sys.meta_path.insert(0, Absent)
from batchline._cli import main
sys.exit(main())
"""
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr)


class _Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving():
    """The URL of the current folder."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Quiet) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def encoded(colour=None, size=(48, 32), kind="JPEG"):
    """An image of one colour, or of noise."""
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    file = io.BytesIO()
    (Image.fromarray(noise) if colour is None else Image.new("RGB", size, colour)).save(file, kind)
    return file.getvalue()


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def write_shards(pattern, samples, max_count=10):
    with bl.ShardWriter(pattern, max_count=max_count) as writer:
        for sample in samples:
            writer.write(sample)


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))


def photo_samples(count):
    data = encoded()
    return [{"jpg": data, "cls": number % 3} for number in range(count)]
