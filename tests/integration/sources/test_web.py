"""Models on a web server, with the faults that such servers have."""

import base64
import os
import random
import select
import shutil
import socket
import ssl
import threading

import pytest
import trustme

from layerline.errors import LayerlineError
from layerline.sources.disk.download import download
from layerline.sources.http_client import transport
from layerline.sources.http_client.remote_file import RemoteFile
from layerline.sources.model_reader import ModelReader, read_model_header, read_supplied
from layerline.sources.options import SourceOptions
from layerline.sources.resolve import resolve
from layerline.sources.server.pod import origin_problem
from layerline.sources.uri import parse_uri
from support.origins import digest_of, offered, read, secret
from support.range_server import RangeHandler, range_server


def refusal(uri, **options):
    with pytest.raises(LayerlineError) as raised, offered(uri, **options) as location:
        read(location)
    assert "hush" not in str(raised.value)
    return f"{raised.value.reason}: {raised.value}"


def replace_file(path, data):
    later = path.stat().st_mtime + 5
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, (later, later))


def test_shards_read_a_public_file_from_its_own_server(web, joined):
    with offered(f"{web.url}/m-00001-of-00003.gguf") as location:
        pass
    assert read(location) == joined
    assert len(location.model_dump_json()) < 600

    web.requests.clear()
    header = read_model_header(location, vocabulary=False)
    padding = 3 * 32
    assert web.sent <= len(joined) - sum(tensor.size for tensor in header.tensors.values()) + padding


@pytest.mark.parametrize("seed", range(4))
def test_cut_and_shortened_answers_are_continued_at_the_very_byte(web, whole, seed):
    rng = random.Random(seed)
    with offered(f"{web.url}/m.gguf{'?relayed' * (seed % 2)}") as location:
        web.cut_after, web.longest_range = rng.randrange(2000, 30_000), rng.randrange(2000, 60_000)
        web.requests.clear()
        assert read(location) == whole
    assert len(web.requests) > 8 and web.sent == len(whole) + 1  # the last is the closing check


def test_a_busy_server_is_waited_for_and_a_dead_one_is_given_up(web, whole, pauses):
    with offered(f"{web.url}/m.gguf?relayed") as location:
        failures = [(429, 7), (503, 9999), (500, "soon")]
        web.intercept = lambda h: failures and h.answer(failures[0][0], Retry_After=failures.pop(0)[1])
        assert read(location) == whole and pauses == [7, 60, 4]
        web.cut_after = 0
        with pytest.raises(LayerlineError, match=r"cannot read m\.gguf at 127") as raised:
            read(location)
    assert raised.value.reason == "SourceUnavailable" and pauses[3:] == [0.2, 1, 4]


def test_the_deadline_is_for_silence_and_not_for_the_whole(web, whole, monkeypatch):
    monkeypatch.setattr(transport, "STALL_SECONDS", 0.25)
    location, over = web.location("m.gguf"), threading.Event()
    web.bytes_per_second = 20_000
    assert read(location, 0, 30_000) == whole[:30_000]  # six times the deadline, and more than all its tries
    web.intercept = lambda _: over.wait()
    with pytest.raises(LayerlineError, match="made no progress"):
        read(location)
    over.set()


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified"])
@pytest.mark.parametrize("query", ["", "?relayed"])
def test_a_file_that_changes_is_noticed(web, site, other, validator, query):
    web.validators, uri = [validator], f"{web.url}/m.gguf{query}"
    watched = resolve(parse_uri(uri), lambda *_: None)
    with offered(uri) as location:
        assert origin_problem(watched) is None
        replace_file(site / "m.gguf", other)
        with pytest.raises(LayerlineError, match="has changed"):
            read(location, 100_000, 10)
    assert origin_problem(watched).reason == "ModelChanged"
    assert refusal(uri, pinned=location.content).startswith("ModelChanged")


def test_a_file_that_changes_during_an_answer_never_arrives_whole(web, site, whole, other):
    with offered(f"{web.url}/m.gguf") as location:
        web.bytes_per_second = 1_000_000
        pieces = ModelReader(location).read(0, len(whole))
        received = len(next(pieces))
        replace_file(site / "m.gguf", other)
        with pytest.raises(LayerlineError, match="has changed"):
            for piece in pieces:
                received += len(piece)
    assert received < len(whole)


@pytest.mark.parametrize(
    "faults",
    [
        {"ranges": False},
        {"ranges": False, "lengths": False},
        {"ranges": False, "validators": [], "cut_after": 150_000, "cuts": 3},
        {"validators": []},
    ],
    ids=str,
)
def test_a_server_without_ranges_or_validators_is_copied_once(web, whole, faults):
    vars(web).update(faults)
    with offered(f"{web.url}/m.gguf") as location:
        assert len(web.requests) <= 5
        web.requests.clear()
        assert read(location) == whole and location.content == digest_of(whole) and not web.requests


def test_two_versions_are_not_joined_where_there_is_no_validator(web, site, other):
    def change_after_the_cut(_):
        if web.cuts == 0:
            replace_file(site / "m.gguf", other)

    vars(web).update(validators=[], cut_after=150_000, cuts=1, intercept=change_after_the_cut)
    assert refusal(f"{web.url}/m.gguf").startswith("ModelChanged")


def test_a_digest_is_checked_on_the_bytes_that_are_served(web, site, whole, other, tmp_path):
    uri = f"{web.url}/m.gguf"
    assert refusal(uri, digest=digest_of(other)).startswith("DigestMismatch")
    assert not any((tmp_path / "cache").glob("*/downloads/*/*"))
    with offered(uri, digest=digest_of(whole)) as location:
        times = (site / "m.gguf").stat()
        (site / "m.gguf").write_bytes(other)
        os.utime(site / "m.gguf", ns=(times.st_atime_ns, times.st_mtime_ns))  # its validators now lie
        assert read(location) == whole


def test_a_digest_makes_do_with_validators_that_never_agree(web, site, whole):
    web.intercept = lambda _: replace_file(site / "m.gguf", b"")
    assert refusal(f"{web.url}/m.gguf").startswith("ModelChanged")
    with offered(f"{web.url}/m.gguf", digest=digest_of(whole)) as location:
        assert read(location) == whole


def test_a_download_is_continued_by_the_next_run_and_then_kept(web, site, whole, other, tmp_path):
    def interrupt(activity, done, _):
        if done > 100_000:
            raise KeyboardInterrupt

    uri, web.longest_range = f"{web.url}/m.gguf", 50_000
    with pytest.raises(KeyboardInterrupt), offered(uri, interrupt, digest=digest_of(whole)):
        pass
    for most in (len(whole) - 90_000, 10_000):
        web.requests.clear()
        with offered(uri, digest=digest_of(whole)) as location:
            assert read(location) == whole and web.sent < most
    replace_file(site / "m.gguf", other)
    with offered(uri, digest=digest_of(other)):
        assert [copy.read_bytes() for copy in (tmp_path / "cache").glob("*/downloads/*/*")] == [other]


def test_room_is_checked_before_a_download(web, whole, monkeypatch):
    uri, options = f"{web.url}/m.gguf", {"digest": digest_of(whole)}
    assert "DiskFull: downloading the model takes 219.1 KiB of disk, and the limit is 100.0 KiB" in refusal(
        uri, disk_limit=100 << 10, **options
    )
    usage = shutil.disk_usage(".")._replace(free=50 << 10)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        assert "has 50.0 KiB" in refusal(uri, **options)
    assert web.sent < len(whole) // 10
    web.ranges = web.lengths = False
    assert refusal(uri, disk_limit=100 << 10).startswith("DiskFull")


@pytest.mark.parametrize(
    "login,query,keys,expected",
    [
        ("me:hush%40x@", "", {}, "Basic " + base64.b64encode(b"me:hush@x").decode()),
        ("", "?sig=hush%2B", {}, "sig=hush%2B"),
        ("", "", {"username": "me", "password": "hush"}, "Basic " + base64.b64encode(b"me:hush").decode()),
        ("", "", {"token": "\ufeffhush\r"}, "Bearer hush"),
        ("", "", {"query": "?sig=hush%2B"}, "sig=hush%2B"),
    ],
)
def test_credentials_reach_only_their_own_host(web, site, joined, tmp_path, login, query, keys, expected):
    def guard(handler):
        path, _, signature = handler.path.partition("?")
        if expected not in (handler.headers["Authorization"], signature):
            return handler.answer(403, handler.path.encode())
        return handler.answer(302, Location=web.url + path)

    (site / "t.jinja").write_text("template")
    with range_server(site, intercept=guard) as guarded:
        uri = f"{guarded.url.replace('//', f'//{login}')}/m-00001-of-00003.gguf{query}"
        options = {"credentials": secret(tmp_path / "secret", **keys)} if keys else {}
        with offered(uri, supplied={"chat_template": f"{web.url}/t.jinja"}, **options) as location:
            assert read(location) == joined and "hush" not in location.model_dump_json()
            web.cut_after = 0
            assert refusal(uri, **options).startswith("SourceUnavailable")
            guarded.intercept = lambda handler: handler.answer(403, handler.path.encode())
            with pytest.raises(LayerlineError, match="answered 403: check the name and the credentials"):
                read(location)
    assert [r for r in web.requests if "Authorization" in r.headers or "hush" in repr(r)] == []


def test_mistakes_are_named_without_the_secret(web, site, tmp_path):
    host = web.url.replace("//", "//me:hush@")
    (site / "page.gguf").write_text("<html>")
    (site / "empty.gguf").write_text("")
    (site / "m-00003-of-00003.gguf").unlink()
    for uri, message in [
        (f"{host}/absent.gguf?hush", "ModelNotFound: absent.gguf at 127.0.0.1"),
        (f"{host}/m-00001-of-00003.gguf?hush", "ModelNotFound: m-00003-of-00003.gguf at"),
        (f"{host}/page.gguf?hush", "not a GGUF"),
        (f"{host}/empty.gguf?hush", "not a GGUF"),
        (f"{host}?hush", "not of the form https://HOST/PATH"),
        (f"{host}99/m.gguf?hush", "not of the form"),
        (f"{host}/../m.gguf?hush", "must not contain"),
        ("ftp://me:hush@127.0.0.1/m.gguf", "ftp:// is not supported"),
    ]:
        assert message in refusal(uri)
    uri = f"{web.url}/m.gguf"
    assert "lacks token" in refusal(uri, credentials=secret(tmp_path / "a", tokn="hush"))
    assert "not one line" in refusal(uri, credentials=secret(tmp_path / "b", token="hush\nX: y"))
    assert "applies only to" in refusal(uri, region="eu-west-1")
    for answer, message in [
        (lambda h: h.answer(302, Location=h.path), "redirects more than 10 times"),
        (lambda h: h.answer(302, Location=f"file://{site}/m.gguf?hush"), "something other than http"),
        (lambda h: h.answer(302, Location="http://[hush"), "something other than http"),
        (lambda h: h.answer(206, b"G", Content_Encoding="gzip"), "is sent compressed"),
        (lambda h: h.answer(206, b"G"), "did not say which"),
        (lambda h: h.answer(206, b"G", Content_Range="bytes 5-5/99"), "another range"),
    ]:
        web.intercept = answer
        assert message in refusal(f"{uri}?hush")


class Proxy(RangeHandler):
    def do_CONNECT(self):
        self.server.requests.append(self.headers["Proxy-Authorization"])
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.answer(200)
            peer = {far: self.connection, self.connection: far}
            while data := (ready := select.select(peer, [], [])[0][0]).recv(1 << 16):
                peer[ready].sendall(data)


def test_https_is_verified_kept_open_proxied_and_never_left_for_http(web, site, whole, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    clients = set()
    with range_server(site, tls=context, intercept=lambda h: clients.add(h.client_address)) as secure:
        assert "certificate verify failed" in refusal(f"{secure.url}/m.gguf")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        transport._pool.cache_clear()
        with offered(f"{secure.url}/m.gguf") as location:
            assert read(location) == whole and len(clients) == 1
            with range_server(site, Proxy) as proxy, monkeypatch.context() as patch:
                patch.setenv("https_proxy", proxy.url.replace("//", "//me:hush@"))
                assert read(location) == whole
                assert proxy.requests == ["Basic " + base64.b64encode(b"me:hush").decode()]
        secure.intercept = lambda handler: handler.answer(302, Location=web.url + handler.path)
        assert "something other than https" in refusal(f"{secure.url}/m.gguf") and not web.requests
    transport._pool.cache_clear()


def test_supplied_files_travel_with_the_model_and_are_part_of_its_name(web, site):
    (site / "tokenizer.json").write_bytes(b"\xef\xbb\xbf{}\r\n")
    (site / "config.json").write_bytes(b"[]")
    files = {"tokenizer": f"{web.url}/tokenizer.json", "tokenizer_config": str(site / "config.json")}
    options = {"supplied": files, "template_text": "{{ 'é' }}"}
    with offered(site / "m.gguf") as plain, offered(site / "m.gguf", **options) as first:
        assert read_supplied(plain) == {}
        assert read_supplied(first) == {
            "tokenizer": b"\xef\xbb\xbf{}\r\n",
            "tokenizer_config": b"[]",
            "chat_template": "{{ 'é' }}".encode(),
        }
    (site / "config.json").write_bytes(b"[1]")
    with offered(site / "m.gguf", **options) as second:
        assert len({plain.content, first.content, second.content}) == 3
        assert plain.weights == first.weights == second.weights
    assert "a supplied tokenizer or chat" in refusal(site / "m.gguf", pinned=first.content, **options)

    (site / "long.jinja").write_bytes(b"x" * ((1 << 20) + 1))
    web.ranges = web.lengths = False
    for uri in (f"{web.url}/long.jinja", str(site / "long.jinja")):
        message = refusal(site / "m.gguf", supplied={"chat_template": uri})
        assert "the chat template: it is longer than the limit of 1.0 MiB" in message


def test_a_download_that_saw_a_change_is_not_continued(web, whole):
    file = RemoteFile("m.gguf", f"{web.url}/m.gguf", len(whole), '"old"')

    def changing(handler):
        if len(web.requests) > 1:
            return False
        return handler.answer(206, bytes(5000), ETag='"old"', Content_Range=f"bytes 0-4999/{len(whole)}")

    web.intercept = changing
    with pytest.raises(LayerlineError, match="has changed"):
        download([file], lambda *_: None, SourceOptions())
    web.intercept = lambda h: h.answer(200, whole, ETag='"old"')
    assert download([file], lambda *_: None, SourceOptions())[0].path.read_bytes() == whole


@pytest.mark.parametrize("encoding", ["", "Identity", "aws-chunked"])
def test_an_encoding_that_changes_nothing_is_read(web, whole, encoding):
    web.intercept = lambda h: h.answer(200, whole, Content_Encoding=encoding)
    assert read(web.location("m.gguf")) == whole


def test_an_origins_conflict_is_not_taken_for_our_own_problem(web):
    body = LayerlineError("DiskFull", "planted").problem.model_dump_json().encode()
    web.intercept = lambda h: h.answer(409, body)
    with pytest.raises(LayerlineError, match="answered 409"):
        read(web.location("m.gguf"))


def test_a_download_leaves_the_margin_free(web, whole, monkeypatch):
    disk = shutil.disk_usage(web.folder)._replace(used=90 << 30, free=10 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    uri, digest = f"{web.url}/m.gguf", digest_of(whole)
    with (
        pytest.raises(LayerlineError, match="16% that is left"),
        offered(uri, digest=digest, disk_keep_free=16),
    ):
        pass
    with offered(uri, digest=digest, disk_keep_free=9) as location:
        assert read(location) == whole
