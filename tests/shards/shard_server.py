"""An HTTP server on loopback that serves bytes from a dict, and fails as it is told to."""

import contextlib
import hashlib
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Server(ThreadingHTTPServer):
    """`faults[path]` lists what the next requests meet: a status, "drop", "cut", or "stall" (until `resume`)."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults = {}, defaultdict(list)
        self.requests, self.logins, self.agents, self.sent = [], [], [], []
        self.etags = True
        self.stalled, self.resume, self.changed = threading.Event(), threading.Event(), threading.Condition()

    def wait_until(self, condition):
        with self.changed:
            return self.changed.wait_for(condition, 20)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(self.path.partition("?")[0]).lstrip("/")
        server.requests.append(self.path)
        server.logins.append(self.headers["Authorization"])
        server.agents.append(self.headers["User-Agent"])
        fault = server.faults[path].pop(0) if server.faults[path] else None
        if fault == "drop":
            return
        if isinstance(fault, int) or path not in server.files:
            return self.send_error(fault or 404, explain=f"You asked for {self.path}")
        content = server.files[path]
        etag = f'"{hashlib.sha1(content).hexdigest()}"'
        fresh = self.headers["If-None-Match"] == etag
        self.send_response(304 if fresh else 200)
        self.send_header("Content-Length", len(content))
        if server.etags:
            self.send_header("ETag", etag)
            self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        if not fresh:
            with server.changed:
                server.sent.append(path)
                server.changed.notify_all()
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            if not fresh:
                self.send_body(content, fault)

    def send_body(self, content, fault):
        half = len(content) // 2
        self.wfile.write(content[:half])
        if fault == "stall":
            self.server.stalled.set()
            self.server.resume.wait()
        if fault != "cut":
            self.wfile.write(content[half:])

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving():
    with Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.resume.set()
            server.shutdown()
            thread.join()
