"""What a server without keys does with the requests of other sites' pages."""

import contextlib
import http.client

import httpx
import pytest

from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.proto.layerline_pb2 import HttpHeader, HttpRequest
from layerline_coordinator.api.keys import Keys
from layerline_coordinator.server.app import create_app
from layerline_coordinator.server.replica_forwarding import serve_forwarded
from layerline_coordinator.serving.coordinator import Coordinator
from support.processes import assert_refused, layerline, serving

BODY = '{"prompt": "a", "max_tokens": 1}'
EVIL = "http://evil.example"


def status(server, headers, path="/v1/completions"):
    if path == "/v1/completions":
        return server.post(path, content=BODY, headers=headers).status_code
    return httpx.get(server.url + path, headers=headers, trust_env=False).status_code


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": EVIL, "Content-Type": "text/plain"},
        {"Origin": "null", "Content-Type": "application/x-www-form-urlencoded"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"},
        {"Origin": EVIL, "Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"},
        {"Origin": EVIL, "X-Forwarded-Host": "evil.example"},
        {"Host": "evil.example:8080", "Origin": f"{EVIL}:8080", "Sec-Fetch-Site": "same-origin"},
        *({"Host": f"{start}evil.example."} for start in ("", "localhost.", "127.0.0.1.", "localhost:1@")),
    ],
    ids=str,
)
def test_another_sites_request_is_refused(server, headers):
    assert status(server, headers) == 403


def test_another_site_reads_nothing_but_may_link_to_the_page(server):
    for path in ("/", "/v1/cluster", "/metrics"):
        assert status(server, {"Host": "evil.example"}, path) == 403
        assert status(server, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, path) == 403
        assert status(server, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, path) == 200


def test_the_refusal_comes_before_the_body_and_says_what_to_do(server):
    for header, flag in [({"Origin": EVIL}, "--cors-origin"), ({"Host": "llm.example"}, "--allowed-host")]:
        address = server.url.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as connection:
            connection.request("POST", "/v1/completions", headers=header | {"Content-Length": "99"})
            reply = connection.getresponse()
            assert reply.status == 403 and flag in reply.read().decode()


def test_programs_and_the_own_page_are_served(server):
    for headers in [
        {"Content-Type": "application/x-www-form-urlencoded"},  # curl -d
        {"Content-Type": "text/plain", "Sec-Fetch-Mode": "cors"},  # Node's fetch
        {"Origin": server.url},
        {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"},  # through a proxy
    ]:
        assert status(server, headers) == 200
    for host in ("LocalHost:1", "[::1]:1", "10.0.0.1", "host.docker.internal", "smol", "smol.ai.svc:8080"):
        assert status(server, {"Host": host}, "/v1/models") == 200


def test_a_proxy_can_be_named(tiny_model):
    with serving(tiny_model, "--allowed-host=llm.example", "--allowed-host=*.corp.example") as server:
        assert status(server, {"Host": "llm.example:81", "Origin": "http://llm.example:81"}) == 200
        assert status(server, {"Origin": "http://llm.example"}) == 200  # The proxy has rewritten Host.
        assert status(server, {"Host": "a.corp.example"}) == 200
        assert status(server, {"Host": "a.corp.example", "Origin": "http://b.corp.example"}) == 403
        assert status(server, {"Host": "llm.example", "Origin": EVIL}) == 403
        assert status(server, {"Host": "evilcorp.example"}) == 403
    assert_refused(layerline("serve", tiny_model, "--allowed-host=http://llm.example"), "no scheme or port")


@pytest.mark.parametrize(
    "address,headers,has_keys,settings,expected",
    [
        ("10.1.2.3", {"Host": "llm.example"}, False, {}, 200),
        ("10.1.2.3", {"Host": "llm.example", "Origin": "http://llm.example:81"}, False, {}, 200),
        ("10.1.2.3", {"Origin": "http://llm.example", "X-Forwarded-Host": "llm.example"}, False, {}, 200),
        ("10.1.2.3", {"Host": "llm.example", "Origin": EVIL}, False, {}, 403),
        ("127.0.0.1", {"Host": "llm.example"}, False, {}, 403),
        ("[::1]", {"Host": "llm.example"}, False, {}, 403),
        ("127.0.0.1", {"Host": "llm.example"}, True, {}, 200),
        ("127.0.0.1", {"Host": "llm.example"}, False, {"allowed_hosts": ["*"]}, 200),
        ("127.0.0.1", {"Origin": EVIL}, False, {"allowed_hosts": ["*"]}, 403),
        ("127.0.0.1", {"Origin": EVIL}, False, {"cors_origins": [EVIL]}, 200),
    ],
    ids=str,
)
async def test_a_pod_judges_by_the_address_that_was_dialled(
    tmp_path, address, headers, has_keys, settings, expected
):
    """The transport calls the application directly, so no packet goes to these addresses."""
    (tmp_path / "keys").write_text("key")
    async with contextlib.AsyncExitStack() as stack:
        coordinator = Coordinator(settings=ApiSettings(**settings))
        stack.push_async_callback(coordinator.close)
        app = create_app(coordinator, Keys(tmp_path / "keys" if has_keys else None))
        client = await stack.enter_async_context(httpx.AsyncClient(transport=httpx.ASGITransport(app)))
        assert (await client.get(f"http://{address}:8080/metrics", headers=headers)).status_code == expected


async def test_a_request_that_a_replica_passed_on_is_not_judged_again():
    coordinator = Coordinator()
    headers = [HttpHeader(name=b"origin", value=EVIL.encode())]
    request = HttpRequest(path="/v1/completions", headers=headers, body=BODY.encode())
    replies = [reply async for reply in serve_forwarded(create_app(coordinator), request)]
    await coordinator.close()
    assert b"no model is being served" in b"".join(reply.body for reply in replies)
