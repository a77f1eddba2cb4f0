"""Logins that Docker keeps in a helper program, which these tests write."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from layerline.errors import LayerlineError
from layerline.sources.http_client.credentials import basic
from layerline.sources.origins.registry_login import DOCKER_HUB, RegistryAccess
from support.origins import TokenRegistry, digest_of, offered, read, secret
from support.range_server import range_server, together

GOOD = """echo '{"ServerURL": "x", "Username": "me", "Secret": "hush-good"}'"""
WRONG = """echo '{"Username": "me", "Secret": "hush-wrong"}'"""
NONE = "echo credentials not found in native keychain; exit 1"


@pytest.fixture
def registry(tmp_path, whole):
    (folder := tmp_path / "blobs").mkdir()
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": digest_of(whole)}
    (folder / layer["digest"]).write_bytes(whole)
    (folder / "latest").write_text(json.dumps({"layers": [layer]}))
    with range_server(folder, TokenRegistry, token="hush-1", login=basic("me:hush-good")) as server:
        server.host = server.url.removeprefix("http://")
        server.uri = f"oci://{server.host}/ai/m"
        yield server


@pytest.fixture
def docker(tmp_path, monkeypatch):
    """Writes Docker's configuration and helpers, and returns the file in which they note each call."""
    folder, calls = tmp_path / "DOCKER_CONFIG", tmp_path / "calls"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def configure(config, **helpers):
        (folder / "config.json").write_text(json.dumps(config))
        for name, script in helpers.items():
            program = folder / f"docker-credential-{name}"
            program.write_text(f'#!/bin/sh\necho "{name} $* $(cat)" >> {calls}\n{script}\n')
            program.chmod(0o755)
        return calls

    return configure


@pytest.mark.parametrize("own", [False, True])
def test_a_registrys_own_helper_comes_before_the_store(registry, docker, whole, own):
    helpers = {registry.host if own else "elsewhere": "cloud"}
    calls = docker(
        {"credsStore": "store", "credHelpers": helpers, "auths": {registry.host: {}}},
        store=WRONG if own else GOOD,
        cloud=GOOD if own else WRONG,
    )
    with offered(registry.uri) as location:
        assert read(location) == whole
    assert calls.read_text() == f"{'cloud' if own else 'store'} get {registry.host}\n"


def test_the_files_own_login_serves_if_the_helper_has_none(registry, docker, whole, caplog):
    login = {"username": "me", "password": "hush-good"}
    docker({"credsStore": "store", "auths": {registry.host: login}}, store=NONE)
    with offered(registry.uri) as location:
        assert read(location) == whole and not caplog.text


def test_docker_hubs_login_is_asked_for_by_the_name_that_docker_gave_it(docker):
    calls = docker({"credsStore": "store"}, store=GOOD)
    assert RegistryAccess(f"https://{DOCKER_HUB}", "ai/m", None)._login() == "me:hush-good"
    assert calls.read_text() == "store get https://index.docker.io/v1/\n"


@pytest.mark.parametrize(
    ("name", "script", "reason"),
    [
        ("absent", "", "cannot run docker-credential-absent"),
        ("../store", "", "not the name of a credential helper"),
        ("store", "echo hush; exit 3", "docker-credential-store get` fails"),
        ("store", "echo hush", "docker-credential-store get` fails"),
        ("store", """echo '{"Username": "<token>", "Secret": "hush"}'""", "identity token"),
    ],
)
def test_a_broken_helper_is_named_and_keeps_no_public_model_back(
    registry, docker, whole, caplog, name, script, reason
):
    docker({"credsStore": name}, store=script)
    with pytest.raises(LayerlineError, match="needs credentials"), offered(registry.uri):
        pass
    assert reason in caplog.text
    registry.login = None
    with offered(registry.uri) as location:
        assert read(location) == whole


def test_a_secret_cannot_have_a_program_run(registry, docker, tmp_path):
    calls = docker({"credsStore": "store"}, store=GOOD)
    folder = secret(tmp_path / "secret", **{".dockerconfigjson": '{"credsStore": "store"}'})
    with pytest.raises(LayerlineError, match="with a login for"), offered(registry.uri, credentials=folder):
        pass
    assert not calls.exists()


def test_a_token_that_expires_for_many_connections_is_renewed_once(registry, docker, whole):
    calls = docker({"credsStore": "store"}, store=f"sleep 0.5; {GOOD}")
    with offered(registry.uri) as location, ThreadPoolExecutor(8) as pool:
        calls.unlink()
        registry.token = "hush-2"
        registry.intercept = gate = together(8, lambda h: h.headers["Authorization"] == "Bearer hush-1")
        assert b"".join(pool.map(lambda start: read(location, start, 9), range(0, 72, 9))) == whole[:72]
    assert gate.met and len(calls.read_text().splitlines()) == 1
