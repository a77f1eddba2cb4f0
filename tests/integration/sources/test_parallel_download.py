"""The source's own downloads, over several connections."""

import json
import random
import zlib

import pytest

from layerline.errors import LayerlineError
from layerline.sources.disk.download import download
from layerline.sources.http_client.connection_pool import CONNECTIONS, RequestSizer
from layerline.sources.http_client.remote_file import open_remote
from layerline.sources.options import SourceOptions
from support.processes import eventually
from support.range_server import together

STEP = 4096
DATA = random.Random(0).randbytes(24 * STEP)


@pytest.fixture
def fetch(web, monkeypatch):
    monkeypatch.setattr("layerline.sources.http_client.connection_pool.MIN_REQUEST_BYTES", STEP)
    (web.folder / "data").write_bytes(DATA)
    file = open_remote("data", f"{web.url}/data", immutable=True)
    web.requests.clear()
    return lambda progress=lambda *_: None: download([file], progress, SourceOptions())[0].path.read_bytes()


def test_a_download_uses_all_connections_at_once(web, fetch):
    web.intercept = gate = together(CONNECTIONS)
    assert fetch() == DATA and gate.met and web.sent == len(DATA)


def fail_in_two_places(web, fetch):
    done = [0]

    def refuse_last(handler):
        if handler.headers["Range"].startswith((f"bytes={3 * STEP}-", f"bytes={20 * STEP}-")):
            eventually(lambda: done[-1] == 22 * STEP)
            return handler.answer(403)
        return False

    web.intercept = refuse_last
    with pytest.raises(LayerlineError, match="403"):
        fetch(lambda _, count, __: done.append(count))
    web.intercept = lambda _: False
    web.requests.clear()


def test_the_next_run_fetches_only_the_gaps_and_what_is_damaged(web, fetch, tmp_path):
    fail_in_two_places(web, fetch)
    with next(tmp_path.glob("cache/v1/downloads/*/*.partial")).open("r+b") as file:
        file.seek(10 * STEP + 5)
        file.write(b"damage")
    assert fetch() == DATA
    assert sorted((r.start, r.sent) for r in web.requests) == [(i * STEP, STEP) for i in (3, 10, 20)]


def test_a_download_with_a_note_of_version_1_is_continued(web, fetch, tmp_path):
    fail_in_two_places(web, fetch)
    (note,) = tmp_path.glob("cache/v1/downloads/*/*.progress")
    note.with_suffix(".partial").write_bytes(DATA[:50_000] + b"never noted")
    note.write_text(json.dumps({"version": 1, "size": 50_000, "crc": zlib.crc32(DATA[:50_000])}))
    assert fetch() == DATA and web.sent == len(DATA) - 50_000


@pytest.mark.parametrize("shards", [2, 12])
def test_400_gb_take_fewer_requests_than_a_hub_allows_an_address(shards):
    left, requests, sizer = 400 * 10**9 // shards, 0, RequestSizer()
    while left > 0:
        left, requests = left - sizer.next_size(left), requests + 1
    assert shards * requests < 3000
