"""A folder on loopback, from a process of its own, with ranges, ETags and a wait before each answer."""

import contextlib
import multiprocessing
import os
import re
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@contextlib.contextmanager
def serving(folder: Path, latency: float = 0.0) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):
                super().handle()

        def do_GET(self) -> None:
            time.sleep(latency)
            if not (path := folder / self.path.lstrip("/")).is_file():
                return self.send_error(404)
            status, asked = path.stat(), re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            size = status.st_size
            start, stop = (int(asked[1]), min(int(asked[2] or size) + 1, size)) if asked else (0, size)
            os.write(log, f"{path.name} {stop - start}\n".encode())
            self.send_response(206 if asked else 200)
            self.send_header("ETag", f'"{status.st_mtime_ns}"')
            self.send_header("Content-Length", str(stop - start))
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
            self.end_headers()
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)

        def log_message(self, *arguments: object) -> None:
            pass

    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        os.close(log)
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.terminate()
            process.join()


def take_log(folder: Path) -> list[tuple[str, int]]:
    """The file and the number of bytes of each answer since the last call."""
    lines = (folder / "log").read_text().splitlines()
    (folder / "log").write_text("")
    return [(name, int(size)) for name, size in map(str.split, lines)]
