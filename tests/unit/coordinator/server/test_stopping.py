"""A coordinator that was told to stop, and that no successor relieves."""

import time

import httpx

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
