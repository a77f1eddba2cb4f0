"""A coordinator that was told to stop, or whose replica takes no more requests."""

import time

import httpx
import pytest

from layerline.protocol.coordinator_state import Routing
from layerline_coordinator.api.keys import Keys
from layerline_coordinator.api.middleware import admission
from layerline_coordinator.server.app import create_app
from layerline_coordinator.serving.coordinator import Coordinator


async def test_it_takes_new_requests_for_five_minutes_only():
    coordinator = Coordinator()
    transport = httpx.ASGITransport(create_app(coordinator))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        replies = []
        for seconds in (290, 310):
            coordinator.traffic.stopping_since = time.monotonic() - seconds
            replies.append(await http.post("/v1/completions", json={"prompt": "a"}))
    await coordinator.close()
    messages = [reply.json()["error"]["message"] for reply in replies]
    assert messages == ["no model is being served yet", "the server is stopping"]
    assert replies[1].headers["connection"] == "close"


@pytest.mark.parametrize(
    ("headers", "is_full", "status"),
    [
        ({}, False, 401),
        ({"Authorization": "Bearer friend"}, True, 429),
        ({"Authorization": "Bearer friend"}, False, 503),
    ],
)
async def test_any_refusal_ends_its_connection_once_the_replica_is_closed(tmp_path, headers, is_full, status):
    (tmp_path / "keys").write_text("friend")
    coordinator = Coordinator()
    coordinator.traffic.num_completions = 2 * coordinator.settings.concurrent_requests * is_full
    transport = httpx.ASGITransport(create_app(coordinator, Keys(tmp_path / "keys")))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers) as http:
        replies = []
        for is_open in (True, False):
            coordinator.traffic.route(Routing(open=is_open))
            replies.append(await http.post("/v1/completions", json={"prompt": "a"}))
    await coordinator.close()
    seen = [(reply.status_code, reply.headers.get("connection")) for reply in replies]
    assert seen == [(status, None), (status, "close")]


async def test_a_body_that_trickles_does_not_keep_it(monkeypatch):
    async def trickle():
        for byte in b'{"prompt": "a"}':
            yield bytes([byte])

    monkeypatch.setattr(admission, "_UPLOAD_GRACE_SECONDS", -1.0)
    coordinator = Coordinator()
    transport = httpx.ASGITransport(create_app(coordinator))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        at_rest = await http.post("/v1/completions", content=trickle())
        coordinator.traffic.stopping_since = time.monotonic()
        stopping = await http.post("/v1/completions", content=trickle())
    await coordinator.close()
    assert [reply.json()["error"]["code"] for reply in (at_rest, stopping)] == ["Unavailable", "BodyTimeout"]
