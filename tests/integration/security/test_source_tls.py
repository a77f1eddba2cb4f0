"""A real source under mutual TLS, as its readers, its operator and strangers find it."""

import contextlib
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from layerline.errors import LayerlineError
from layerline.protocol.model_location import ModelLocation
from layerline.rpc import tls
from layerline.rpc.certificate_authority import issue
from layerline.sources.http_client import remote_file, transport
from layerline.sources.model_reader import read_supplied
from layerline.sources.server import listener
from layerline.sources.status import SourceStatus
from layerline_operator.children import source_pods
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.policy.lost_pods import LostPodDetector
from support.fake_kube import CLUSTER, FakeKube
from support.origins import offered, read
from support.processes import eventually, free_port, started
from support.tls import assert_serves_only, fetched, write_files

OWN, FOREIGN = issue("own"), issue("other")
SHARD = OWN["shard"].files()
OPEN = {"Layerline-Admit-Plaintext": "yes"}


class Source:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.status_url = f"http://127.0.0.1:{self.port}/status"

    def location(self):
        status = fetched(self.status_url, SHARD)
        return status and SourceStatus.model_validate_json(status).location


@pytest.fixture(scope="module")
def source(tiny_model, tmp_path_factory):
    source = Source(write_files(tmp_path_factory.mktemp("tls"), OWN["source"].files()))
    flags = "--port", source.port, "--tls-dir", source.folder, "--chat-template-text", "ours"
    with started("source", tiny_model, *flags) as process:
        eventually(source.location)
        yield source
        assert "Traceback" not in process.log()


@pytest.fixture
def become(monkeypatch):
    monkeypatch.setattr(remote_file, "sleep", lambda _: None)
    return lambda certificates: monkeypatch.setattr(tls, "_of_process", lambda: certificates)


def test_only_the_resources_own_get_the_status_the_bytes_or_the_template(source):
    location = source.location()
    for url in (source.status_url, location.url, location.supplied.url):
        assert_serves_only(url, SHARD, FOREIGN["shard"].files())


def test_a_shard_reads_it_past_any_proxy_and_trusts_no_other(source, tiny_model, become, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    location = source.location()
    become(OWN["shard"])
    assert read(location) == tiny_model.read_bytes()
    assert read_supplied(location) == {"chat_template": b"ours"}
    become(OWN["shard"].model_copy(update={"authorities": FOREIGN["shard"].authorities}))
    with pytest.raises(LayerlineError, match="certificate verify failed"):
        read(location)
    become(None)
    with pytest.raises(LayerlineError, match="--tls-dir"):
        read(location)


def test_new_files_count_at_once(source):
    url = source.location().url
    try:
        write_files(source.folder, FOREIGN["source"].files())
        assert_serves_only(url, FOREIGN["shard"].files(), SHARD)
    finally:
        write_files(source.folder, OWN["source"].files())


async def test_only_the_operator_opens_it_to_plain_text_and_knows_when_it_is_shut(
    source, become, monkeypatch
):
    monkeypatch.setattr(source_pods, "SOURCE_PORT", source.port)
    become(OWN["operator"])
    pod = Pod("source", role="source", ip="127.0.0.1", started=True, source_tls=True)
    seen, url = (
        source_pods.SourcePods(CLUSTER, FakeKube().children, OperatorConfig("a", "b"), LostPodDetector()),
        source.location().url,
    )
    for files in (None, SHARD, OWN["coordinator"].files(), FOREIGN["operator"].files()):
        fetched(source.status_url, files, OPEN)
    assert fetched(url, None) is None

    await seen.observe([pod], plaintext=True)
    assert seen.in_plaintext and seen.statuses[pod].location.url.startswith("http://")
    assert fetched(url, None) == fetched(url, SHARD) == b"GGUF"
    # A rotation's question changes nothing.
    assert (await source_pods.ask_source(pod)).certificates == OWN["source"].fingerprint
    with monkeypatch.context() as unreachable:
        unreachable.setattr(source_pods, "SOURCE_PORT", free_port())
        await seen.observe([pod], plaintext=False)
    assert seen.in_plaintext and fetched(url, None)
    await seen.observe([pod], plaintext=False)
    assert not seen.in_plaintext and seen.statuses[pod].location.url == url and fetched(url, None) is None


def is_cut(line):
    try:
        return line.recv(1, socket.MSG_DONTWAIT) == b""
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


def test_callers_that_stall_in_the_handshake_or_before_it_make_room_for_others(source):
    with contextlib.ExitStack() as stack:
        lines = [
            stack.enter_context(socket.create_connection(("127.0.0.1", source.port))) for _ in range(256 + 36)
        ]
        for line in lines[-2::-2]:
            with contextlib.suppress(ConnectionError):
                line.sendall(b"\x16")
        assert source.location()
        eventually(lambda: sum(map(is_cut, lines)) >= 36, seconds=8)


def test_a_request_that_is_never_finished_is_cut_off(tiny_model, monkeypatch):
    monkeypatch.setattr(listener, "_REQUEST_SECONDS", 0.3)
    with offered(tiny_model) as at, socket.create_connection(transport.origin_of(at.url)[1:]) as line:
        eventually(lambda: is_cut(line) or not line.send(b"G"), seconds=8)


@contextlib.contextmanager
def origin(context, redirect=None):
    """Yields its address, and the certificate that each caller showed."""
    shown = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            shown.append(self.connection.getpeercert())
            self.send_response(302 if redirect else 200)
            self.send_header("Location", redirect or "")
            self.send_header("Content-Length", "4")
            self.end_headers()
            self.wfile.write(b"GGUF")

    context.load_verify_locations(cadata=OWN["shard"].authorities)
    context.verify_mode = ssl.CERT_OPTIONAL
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", shown
        server.shutdown()


def test_no_other_origin_sees_the_certificate_or_is_judged_by_its_authority(become, tmp_path, monkeypatch):
    def at(url):
        return ModelLocation(name="m", content="c", url=url, size=4)

    system, public, member = trustme.CA(), *(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) for _ in range(2))
    system.issue_cert("127.0.0.1").configure_cert(public)
    system.cert_pem.write_to_path(tmp_path / "system.pem")
    write_files(tmp_path, OWN["source"].files())
    member.load_cert_chain(tmp_path / "tls.crt", tmp_path / "tls.key")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.pem"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(transport, "_pool", transport._pool.__wrapped__)  # which reads that file once
    become(OWN["shard"])
    with origin(public) as (outside, seen_outside), origin(member, f"https://{outside}/m") as (ours, seen):
        assert read(at(f"https://{outside}/m")) == read(at(f"mtls://{ours}/m")) == b"GGUF"
        for url in (f"https://{ours}/m", f"mtls://{outside}/m"):
            with pytest.raises(LayerlineError, match="certificate verify failed"):
                read(at(url))
        assert seen_outside == [None, None] and len(seen) == 1 and seen[0]
    with origin(public, f"mtls://{ours}/m") as (luring, _), pytest.raises(LayerlineError, match="redirects"):
        read(at(f"https://{luring}/m"))
