"""An HTTP server on loopback that serves bytes from a dict, lists them as the clouds do, and misbehaves as told."""

import contextlib
import functools
import hashlib
import os
import re
import socket
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class Server(ThreadingHTTPServer):
    """`faults[path]` lists what the next requests meet:

    - a status, or (status, headers, body);
    - "drop", "silence", "cut" (in the middle of the body), or "stall" (there, until `resume`);
    - a function, which is called with the handler and gives any of these, or `None`.

    `usual` is such a function for every request that has no fault left. `headers` are added to each object's own, and
    `None` takes one away.
    """

    request_queue_size = 128

    def __init__(self, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults, self.headers = {}, defaultdict(list), {}
        self.requests, self.logins, self.agents, self.sent, self.heard, self.times = [], [], [], [], [], []
        self.etags, self.ranges, self.chunked = True, True, False
        self.most_bytes, self.page_size, self.bytes_sent = None, 1000, 0
        self.stalled, self.resume, self.changed = threading.Event(), threading.Event(), threading.Condition()
        self.connections, self.usual = [], None

    def wait_until(self, condition):
        with self.changed:
            return self.changed.wait_for(condition, 20)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.connection)
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        path, query = unquote(path).lstrip("/"), dict(parse_qsl(query))
        server.requests.append(self.path)
        server.logins.append(self.headers["Authorization"])
        server.agents.append(self.headers["User-Agent"])
        server.heard.append(self.headers)
        server.times.append(time.monotonic())
        fault = server.faults[path].pop(0) if server.faults[path] else server.usual
        fault = fault(self) if callable(fault) else fault
        if fault in ("drop", "silence"):
            server.resume.wait(60 if fault == "silence" else 0)
            self.close_connection = True
        elif isinstance(fault, int | tuple):
            self.reply(*fault if isinstance(fault, tuple) else (fault, {}, f"You asked for {self.path}".encode()))
        else:
            self.answer(path, query, fault)

    def answer(self, path, query, fault):
        if "list-type" in query:  # S3 and Google
            self.send_body(200, {}, self.s3_listing(path, query), fault)
        elif query.get("comp") == "list":
            self.send_body(200, {}, self.azure_listing(path, query), fault)
        elif path in self.server.files:
            self.send_object(path, fault)
        else:
            self.reply(404, {}, f"You asked for {self.path}".encode())

    def page(self, bucket, query, after):
        """The next keys and folders, escaped, and the last of them if more follow."""
        prefix = query.get("prefix", "")
        keys = [name.removeprefix(f"{bucket}/") for name in self.server.files if name.startswith(f"{bucket}/{prefix}")]
        if "delimiter" in query:
            keys = [prefix + "".join(key[len(prefix) :].partition("/")[:2]) for key in keys]
        keys = sorted({key for key in keys if key > after})
        page = [escape(key) for key in keys[: self.server.page_size]]
        return page, page[-1] if len(page) < len(keys) else ""

    def s3_listing(self, bucket, query):
        page, last = self.page(bucket, query, query.get("continuation-token") or query.get("start-after", ""))
        file = "<Contents><Key>{}</Key><Size>1</Size><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
        folder = "<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>"
        text = "".join((folder if key.endswith("/") else file).format(key) for key in page)
        text += f"<NextContinuationToken>{last}</NextContinuationToken>" if last else ""
        return f'<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{text}</ListBucketResult>'.encode()

    def azure_listing(self, container, query):
        page, last = self.page(container, query, query.get("marker") or query.get("startFrom", ""))
        facts = f"<Last-Modified>{DATE}</Last-Modified><Content-Length>1</Content-Length><Content-Type>x</Content-Type>"
        file = f"<Blob><Name>{{}}</Name><Properties>{facts}</Properties></Blob>"
        folder = "<BlobPrefix><Name>{}</Name></BlobPrefix>"
        text = "".join((folder if key.endswith("/") else file).format(key) for key in page)
        return f"<EnumerationResults><Blobs>{text}</Blobs><NextMarker>{last}</NextMarker></EnumerationResults>".encode()

    def send_object(self, path, fault):
        server, content = self.server, self.server.files[path]
        own = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "Last-Modified": DATE}
        status, headers = 200, (own if server.etags else {}) | server.headers
        if self.headers.get("If-None-Match", "") == headers.get("ETag"):
            return self.reply(304, headers)
        if asked := server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, last = int(asked[1]), min(int(asked[2] or len(content)), len(content) - 1)
            if start > last:
                return self.reply(416, {})
            headers["Content-Range"] = f"bytes {start}-{last}/{len(content)}"
            status, content = 206, content[start : last + 1]
        with server.changed:
            server.sent.append(path)
            server.bytes_sent += len(content)
            server.changed.notify_all()
        self.send_body(status, headers, content, fault)

    def send_body(self, status, headers, content, fault):
        server, half = self.server, len(content) // 2
        framing = {"Transfer-Encoding": "chunked"} if server.chunked else {"Content-Length": len(content)}
        self.send_head(status, framing | headers)
        stop = half if fault == "cut" else min(server.most_bytes or len(content), len(content))
        self.close_connection = stop < len(content) or "Content-Length" in headers
        for piece in filter(None, [content[: min(half, stop)], content[half:stop]]):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece) if server.chunked else piece)
            if fault == "stall":
                server.stalled.set()
                server.resume.wait()
        if server.chunked and stop == len(content):
            self.wfile.write(b"0\r\n\r\n")

    def reply(self, status, headers, body=b""):
        self.send_head(status, {"Content-Length": len(body), **headers})
        self.wfile.write(body)

    def send_head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value).encode().decode("latin-1"))
        self.end_headers()

    def log_message(self, *arguments):
        pass


def clear_environment(monkeypatch, folder):
    """No account, endpoint or proxy of this machine's, and one certificate, as all of them are slow to load."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "HF_", "HUGGING_", "SSL_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    (folder / "root.pem").write_text(_one_certificate())
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "root.pem"))


@functools.cache
def _one_certificate():
    import certifi

    return re.search(r"(?s)-----BEGIN.*?END CERTIFICATE-----\n", certifi.contents())[0]


@contextlib.contextmanager
def serving(server=None):
    with server or Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.resume.set()
            server.shutdown()
            thread.join()
            for connection in server.connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
