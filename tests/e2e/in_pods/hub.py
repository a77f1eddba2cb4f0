"""A hub whose every repository is private and has one commit, with the files in FOLDER/ORG/REPO."""

import hashlib
import json
import re
import shutil
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER, TOKEN = Path(sys.argv[1]), sys.argv[2]
COMMIT = "c0ffee" * 6 + "c0de"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        listing = re.fullmatch(r"/api/models/([\w-]+/[\w-]+)(/revision/\w+)?", path)
        download = re.fullmatch(rf"/([\w-]+/[\w-]+)/resolve/{COMMIT}/([\w.-]+)", path)
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.start(401, 0, {"X-Error-Code": "RepoNotFound"})
        elif listing:
            files = [{"rfilename": file.name} for file in (FOLDER / listing[1]).iterdir()]
            body = json.dumps({"id": listing[1], "sha": COMMIT, "siblings": files}).encode()
            self.start(200, len(body), {"Content-Type": "application/json"})
            self.wfile.write(body)
        elif download:
            file = FOLDER / download[1] / download[2]
            etag = hashlib.sha256(path.encode()).hexdigest()
            self.start(200, file.stat().st_size, {"X-Repo-Commit": COMMIT, "ETag": f'"{etag}"'})
            if self.command == "GET":
                with file.open("rb") as content:
                    shutil.copyfileobj(content, self.wfile)
        else:
            self.start(404, 0, {})

    do_HEAD = do_GET

    def start(self, status, size, headers):
        self.send_response(status)
        for name, value in {"Content-Length": size, **headers}.items():
            self.send_header(name, value)
        self.end_headers()


ThreadingHTTPServer(("", 8000), Hub).serve_forever()
