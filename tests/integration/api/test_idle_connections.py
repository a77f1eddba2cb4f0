"""Connections that ask for nothing, or never finish asking, against a server with few descriptors."""

import contextlib
import http.client
import json
import resource
import socket

import httpx
import psutil
import pytest

from support.processes import eventually, serving

DESCRIPTORS = 1024
FLOOD = 1100
KEY = {"Authorization": "Bearer key"}
REQUEST = {"prompt": "a", "max_tokens": 2}
POST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer key\r\n"


@pytest.fixture(scope="module")
def cramped(tiny_model, tmp_path_factory):
    """Its hard limit is as low as its soft one, and it reads its keys from a file every second."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text("key")
    limited = ["sh", "-c", f'ulimit -n {DESCRIPTORS} && exec "$@"', "sh"]
    flags = ["--api-keys", keys, "--max-concurrent-requests=900", "--max-total-tokens=4096"]
    with serving(tiny_model, *flags, "--max-batch-size=1", prefix=limited) as server:
        yield server


@contextlib.contextmanager
def flood(server, opening, count=FLOOD):
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", httpx.URL(server.url).port)
        connections = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(count)]
        for connection in connections:
            with contextlib.suppress(ConnectionError):
                connection.sendall(opening)
        yield connections


def complete(server):
    return server.post("/v1/completions", json=REQUEST, headers=KEY)


@pytest.mark.parametrize(
    "opening",
    [b"", POST, b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n", POST + b"Content-Length: 9\r\n\r\n{"],
    ids=["silent", "half a head", "kept alive", "half a body"],
)
def test_a_flood_locks_nobody_out_and_costs_no_shard(cramped, opening):
    with flood(cramped, opening):
        assert complete(cramped).status_code == 200
        assert psutil.Process(cramped.process.pid).num_fds() < DESCRIPTORS - 128
        cluster = httpx.get(f"{cramped.url}/v1/cluster", headers=KEY, trust_env=False).json()
        assert (cluster["phase"], cluster["problem"], cluster["counters"]["recoveries"]) == (
            "Serving",
            None,
            0,
        )
    assert "does not answer" not in cramped.process.log() and "Traceback" not in cramped.process.log()


def test_a_flood_spares_a_working_clients_connection(cramped):
    with contextlib.closing(http.client.HTTPConnection(cramped.url.removeprefix("http://"))) as client:
        client.request("GET", "/health")
        client.getresponse().read()
        with flood(cramped, b""):
            assert complete(cramped).status_code == 200
            client.request("GET", "/health")
            assert client.getresponse().status == 200


def test_more_requests_than_descriptors_are_told_so_and_probes_still_pass(cramped):
    body = json.dumps(REQUEST | {"max_tokens": 4000, "ignore_eos": True}).encode()
    with flood(cramped, POST + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)) as connections:
        assert connections[-1].recv(12) == b"HTTP/1.1 429"
        assert cramped.get("/health").status_code == 200
    eventually(lambda: complete(cramped).status_code == 200)


def test_endless_headers_are_refused(cramped):
    with flood(cramped, POST + b"X: ", 1) as (connection,), pytest.raises(ConnectionError):
        for _ in range(64):
            connection.sendall(b"x" * (1 << 20))


def test_a_trickle_keeps_neither_its_connection_nor_its_admission_slot(tiny_model):
    def trickled(connection):
        """What the server has answered, once it has."""
        try:
            connection.sendall(b" ")
            connection.setblocking(False)
            return connection.recv(12) or b"closed"
        except ConnectionError:
            return b"closed"

    low_soft_limit = ["sh", "-c", 'ulimit -S -n 256 && exec "$@"', "sh"]
    with (
        serving(tiny_model, "--max-concurrent-requests=1", prefix=low_soft_limit) as server,
        flood(server, b"", 1) as (silent,),
        flood(server, POST + b"X: ", 1) as (head,),
        flood(server, POST + b"Content-Length: 9999\r\nExpect: 100-continue\r\n\r\n", 1) as (body,),
    ):
        assert b"100 Continue" in body.recv(99)
        assert eventually(lambda: body.send(b" ") and trickled(head), 45) == b"closed"
        assert silent.recv(1) == b""
        eventually(lambda: body.send(b" ") and complete(server).status_code == 200, 45)
        assert body.recv(12) == b"HTTP/1.1 408"
        soft, hard = psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE)
        assert soft == hard
