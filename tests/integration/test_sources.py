"""Resolving and serving models, against a hub of our own that speaks the real one's HTTP."""

import contextlib
import hashlib
import json
import os
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from layerline.errors import LayerlineError
from layerline.sources.ranges import read_pieces
from layerline.sources.resolve import resolve
from layerline.sources.server import SourceServer
from layerline.sources.uri import parse_uri
from support import models
from support.runtime import served_file

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Files are redirected to a second host name, as the real hub sends them to its CDN."""

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, token = self.server, self.headers.get("Authorization")
        hub.requests.append((self.path, token))
        if blob := re.fullmatch("/cdn/(.{40})/(.+)", self.path):
            data = hub.commits[blob[1]][blob[2]]
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                part = data[int(wanted[1]) : int(wanted[2]) + 1]
                return self.answer(206, part[: hub.cut_after], Content_Length=len(part))
            return self.answer(200, data)
        route = re.fullmatch(
            r"(?:/api/models)?/org/repo(?:/(?:revision|resolve)/([^/?]+))?(?:/([^?]+))?(\?.*)?", self.path
        )
        if not route or (hub.token and token != f"Bearer {hub.token}"):
            return self.answer(401, X_Error_Code="RepoNotFound")
        commit = {None: hub.main, "main": hub.main, "v1": OLD}.get(route[1], route[1])
        if commit not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if not route[2]:
            siblings = [{"rfilename": name} for name in hub.commits[commit]]
            return self.answer(
                200, json.dumps({"id": "org/repo", "sha": commit, "siblings": siblings}).encode()
            )
        data = hub.commits[commit][route[2]]
        location = f"http://localhost:{hub.server_port}/cdn/{commit}/{route[2]}"
        etag = hashlib.sha256(data).hexdigest()
        return self.answer(
            302, Location=location, X_Repo_Commit=commit, X_Linked_Etag=etag, X_Linked_Size=len(data)
        )

    do_HEAD = do_GET


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.token, server.main, server.cut_after = [], None, NEW, None
        server.commits = {
            OLD: {"m-Q8_0.gguf": b"old"},
            NEW: {"m-Q8_0.gguf": b"new 8", "m.q4_k_m.gguf": b"new 4"},
        }
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def read(location):
    return b"".join(bytes(p) for p in read_pieces(location, 0, location.size, memoryview(bytearray(1 << 16))))


@contextlib.contextmanager
def offered(hub, uri, progress=lambda *_: None, **options):
    with contextlib.closing(SourceServer("127.0.0.1", 0)) as source:
        source.model = resolve(parse_uri(uri), progress, endpoint=hub.url, **options)
        yield source.location_of(source.model, "127.0.0.1")


@pytest.mark.parametrize(
    "suffix,content",
    [(":Q4_K_M", b"new 4"), ("/m-Q8_0.gguf", b"new 8"), ("@v1", b"old"), (f":q8_0@{OLD}", b"old")],
)
def test_a_public_gguf_is_read_from_the_hub_itself(hub, suffix, content):
    with offered(hub, f"hf://org/repo{suffix}") as location:
        assert read(location) == content and location.url.startswith(hub.url)


def test_a_cut_transfer_is_resumed(hub):
    hub.commits[NEW], hub.cut_after = {"big.gguf": random.Random(0).randbytes(200_000)}, 100_000
    with offered(hub, "hf://org/repo") as location:
        assert read(location) == hub.commits[NEW]["big.gguf"]


def test_a_pin_outlives_the_branch(hub):
    hub.main = OLD
    with offered(hub, "hf://org/repo:Q8_0") as first:
        hub.main = NEW
        with offered(hub, "hf://org/repo:Q8_0", pinned=first.revision) as again:
            assert read(first) == read(again) == b"old"


def test_a_token_reaches_only_the_hub(hub, monkeypatch):
    hub.token = "hf_secret"
    with pytest.raises(LayerlineError, match="needs a token"), offered(hub, "hf://org/repo:Q8_0"):
        pass
    monkeypatch.setenv("HF_TOKEN", hub.token)
    with offered(hub, "hf://org/repo:Q8_0") as location:
        assert read(location) == b"new 8" and hub.token not in location.model_dump_json()
    assert {token for path, token in hub.requests if path.startswith("/cdn")} == {None}


@pytest.mark.parametrize(
    "uri,message",
    [
        ("hf://org/repo", "several GGUF files.*m-Q8_0.gguf, m.q4_k_m.gguf"),
        ("hf://org/repo:Q5_K_M", "no Q5_K_M; it has m-Q8_0.gguf"),
        ("hf://org/repo@v9", "no revision v9"),
        ("hf://org/other", "no repository org/other"),
        ("hf://org", "not of the form"),
        ("pvc://claim/../etc/passwd", "must not contain"),
    ],
)
def test_what_cannot_be_found_is_named(hub, uri, message):
    with pytest.raises(LayerlineError, match=message), offered(hub, uri):
        pass


def test_safetensors_are_converted_once_with_progress(hub):
    hub.commits[NEW] = {file.name: file.read_bytes() for file in models.original("135M").iterdir()}
    seen = {}
    with offered(
        hub, "hf://org/repo", lambda activity, done, total: seen.update({activity: done == total})
    ) as first:
        assert seen == {"Downloading": True, "Converting": True, "Hashing": True}
        assert abs(first.size - models.converted("135M", "Q8_0").stat().st_size) < 100
    with offered(hub, "hf://org/repo:Q8_0", lambda *_: pytest.fail("nothing is left to do")) as second:
        assert second.revision == first.revision
    with (
        pytest.raises(LayerlineError, match="convert only to Q8_0, Q4_0, F16"),
        offered(hub, "hf://org/repo:Q2_K"),
    ):
        pass


def test_a_file_overwritten_in_place_is_refused(tiny_model, tmp_path):
    path, original = tmp_path / "model.gguf", tiny_model.read_bytes()
    path.write_bytes(original)
    with served_file(path) as location:
        assert location.revision == f"sha256:{hashlib.sha256(original).hexdigest()}"
        times = path.stat()
        path.write_bytes(original[:-1] + b"!")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        with pytest.raises(LayerlineError, match="was overwritten"):
            read(location)
        with pytest.raises(LayerlineError, match="was overwritten"):
            resolve(parse_uri(str(path)), lambda *_: None, pinned=location.revision)

        path.write_bytes(original)
        assert read(location) == original
        (tmp_path / "next").write_bytes(b"other")
        (tmp_path / "next").rename(path)
        assert read(location) == original
