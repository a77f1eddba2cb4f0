"""A web server for a folder. It counts what it sends, and has the faults of real ones on request."""

import contextlib
import re
import socket
import threading
import time
from dataclasses import dataclass
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

from layerline.protocol.model_location import ModelLocation


@dataclass
class Request:
    """One request that the server received, and how much it sent in reply."""

    path: str  # with its query
    headers: dict
    start: int = 0
    sent: int = 0  # bytes of a file


class RangeServer(ThreadingHTTPServer):
    """Serves the folder on loopback, and keeps a list of its requests."""

    request_queue_size = 128

    def __init__(self, folder, handler):
        super().__init__(("127.0.0.1", 0), handler)
        # What the kernel would queue here has not been sent, and must not count as that.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 128 << 10)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.ranges = True
        self.lengths = True  # False, with no ranges: a file ends where the connection does
        self.validators = ("ETag", "Last-Modified")
        self.bytes_per_second = None  # for each answer
        self.cut_after = None  # bytes of each answer, or of the next `cuts` that are longer
        self.cuts = None
        self.longest_range = None
        self.intercept = lambda handler: False  # True if it has answered

    @property
    def sent(self):
        return sum(request.sent for request in self.requests)

    def location(self, name, content=None):
        """Returns one file's location, for a test that needs no source."""
        size = (self.folder / name).stat().st_size
        return ModelLocation(name=name, content=content or name, url=f"{self.url}/{quote(name)}", size=size)


class RangeHandler(BaseHTTPRequestHandler):
    """Answers one connection, with the faults that its server is set to have."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        self.record = Request(self.path, dict(self.headers))
        self.server.requests.append(self.record)
        if not self.server.intercept(self):
            self.route(unquote(self.path.partition("?")[0]))

    do_HEAD = do_GET

    def route(self, path):
        self.send_file(self.server.folder / path.lstrip("/"))

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
        return True

    def send_file(self, path):
        server = self.server
        if not path.is_file():
            return self.answer(404)
        info = path.stat()
        known = {
            "ETag": f'"{info.st_mtime_ns:x}-{info.st_size:x}"',
            "Last-Modified": formatdate(info.st_mtime, usegmt=True),
        }
        headers = {name: known[name] for name in server.validators}
        start, end = 0, info.st_size
        wanted = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted:
            start = int(wanted[1])
            if start >= end:
                return self.answer(416, Content_Range=f"bytes */{end}")
            end = min(end, int(wanted[2] or end) + 1, start + (server.longest_range or end))
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{info.st_size}"
        self.answer(206 if wanted else 200, Content_Length=end - start if server.lengths else None, **headers)
        self.close_connection |= not server.lengths
        if server.cut_after is not None and server.cut_after < end - start and server.cuts != 0:
            server.cuts = server.cuts and server.cuts - 1
            end, self.close_connection = start + server.cut_after, True
        if self.command == "GET":
            self.send_bytes(path, start, end)
        return True

    def send_bytes(self, path, start, end):
        rate = self.server.bytes_per_second
        step = min(1 << 20, max(1, rate // 20)) if rate else 1 << 16
        self.record.start = start
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            for offset in range(start, end, step):
                chunk = file.read(min(step, end - offset))
                self.record.sent += len(chunk)  # first, so that whoever has the bytes finds them counted
                self.wfile.write(chunk)
                if rate:
                    time.sleep(len(chunk) / rate)


def together(count, matches=lambda handler: True):
    """Returns an `intercept` that holds requests until `count` are open at once, and then sets `met`."""
    barrier = threading.Barrier(count, lambda: setattr(gate, "met", True), timeout=30)

    def gate(handler):
        if not gate.met and matches(handler):
            with contextlib.suppress(threading.BrokenBarrierError):
                barrier.wait()

    gate.met = False
    return gate


@contextlib.contextmanager
def range_server(folder, handler=RangeHandler, tls=None, **settings):
    with RangeServer(folder, handler) as server:
        vars(server).update(settings)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
