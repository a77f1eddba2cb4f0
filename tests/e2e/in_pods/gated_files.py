"""Serves ranges of the files in a folder. While NAME.stall exists, the second half of NAME.gguf waits."""

import re
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER = Path(sys.argv[1])


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        file = FOLDER / Path(self.path).name
        size = file.stat().st_size
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        while first > size // 2 and file.with_suffix(".stall").exists():
            time.sleep(0.05)
        with file.open("rb") as opened:
            opened.seek(first)
            piece = opened.read(last + 1 - first)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{first + len(piece) - 1}/{size}")
        self.send_header("Content-Length", len(piece))
        self.send_header("ETag", f'"{file.stem}"')
        self.end_headers()
        self.wfile.write(piece)


ThreadingHTTPServer(("", 8000), Files).serve_forever()
