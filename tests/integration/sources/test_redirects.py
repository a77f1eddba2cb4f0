"""A hub counts requests and its CDN does not, so a signed link is used while it lasts."""

import random
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest

from layerline.errors import LayerlineError
from layerline.sources.http_client.connection_pool import CONNECTIONS
from layerline.sources.http_client.credentials import Authorization
from layerline.sources.http_client.remote_file import open_remote

STEP = 100
DATA = random.Random(0).randbytes(60 * STEP)


@pytest.fixture
def hub(web):
    """Redirects /data to a link on another host, which is good until `epoch` changes."""
    (web.folder / "signed").write_bytes(DATA)
    web.epoch, web.signs_range, web.target = 0, False, "signed"

    def redirect(handler):
        wanted = handler.headers["Range"]
        if handler.path == "/data" and web.target:
            only = f"&only={wanted}" if wanted and web.signs_range else ""
            link = f"http://localhost:{web.server_port}/{web.target}?epoch={web.epoch}{only}"
            return handler.answer(302, Location=link)
        signed = parse_qs(urlsplit(handler.path).query)
        is_good = signed.get("epoch") == [str(web.epoch)] and signed.get("only", [wanted]) == [wanted]
        return handler.path != "/data" and not is_good and handler.answer(403)

    web.intercept = redirect
    return web


def opened(hub, **options):
    file = open_remote("data", f"{hub.url}/data", Authorization("hush"), **options)
    hub.requests.clear()
    return file


def read(file, steps):
    return b"".join(chunk for step in steps for chunk in file.read(step * STEP, STEP))


@pytest.mark.parametrize("immutable", [True, False])
@pytest.mark.parametrize("signs_range", [False, True])
def test_the_hub_is_asked_only_when_the_link_has_expired(hub, immutable, signs_range):
    hub.signs_range, file = signs_range, opened(hub, immutable=immutable)
    first = read(file, range(30))
    hub.epoch += 1
    assert first + read(file, range(30, 60)) == DATA
    assert sum(request.path == "/data" for request in hub.requests) == 2 + signs_range
    assert all(("Authorization" in request.headers) == (request.path == "/data") for request in hub.requests)


def test_each_connection_asks_the_hub_at_most_twice(hub):
    hub.signs_range, file = True, opened(hub, immutable=True)
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        assert b"".join(pool.map(lambda step: read(file, [step % 60]), range(180))) == 3 * DATA
    assert sum(request.path == "/data" for request in hub.requests) <= 2 * CONNECTIONS


def test_a_server_that_stops_redirecting_is_asked_for_the_range(hub):
    file = opened(hub, immutable=True)
    first = read(file, range(30))
    (hub.folder / "data").write_bytes(DATA)
    hub.epoch, hub.target = 1, None
    assert first + read(file, range(30, 60)) == DATA
    assert sum("Range" not in request.headers for request in hub.requests) == 1


def test_a_link_to_another_version_is_forgotten(hub):
    file = opened(hub)
    (hub.folder / "other").write_bytes(DATA + b"more")
    hub.target = "other"
    with pytest.raises(LayerlineError, match="has changed"):
        read(file, [0])
    hub.target = "signed"
    assert read(file, range(60)) == DATA


def test_the_watch_on_a_file_asks_its_origin_and_not_the_link(hub):
    file = opened(hub)
    read(file, [0])
    (hub.folder / "other").write_bytes(DATA + b"more")
    hub.target = "other"
    with pytest.raises(LayerlineError, match="has changed"):
        file.check()
