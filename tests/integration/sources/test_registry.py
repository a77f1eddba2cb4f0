"""OCI artifacts: pushed by ORAS to a real registry, and as Docker's and Ollama's registries have them."""

import base64
import json

import pytest

from layerline.errors import LayerlineError
from layerline.sources.model_reader import read_supplied
from support import origins
from support.origins import digest_of, offered, oras_push, pull_secret, read
from support.range_server import range_server

DOCKER, OLLAMA = "application/vnd.docker.ai.gguf.v3", "application/vnd.ollama.image.model"


def refusal(uri, **options):
    with pytest.raises(LayerlineError) as raised, offered(uri, **options):
        pass
    assert "hush" not in str(raised.value)
    return f"{raised.value.reason}: {raised.value}"


def test_what_oras_pushes_is_served(site, whole, other, joined, parts, tmp_path, monkeypatch):
    (site / "t.jinja").write_text("template")
    (site / "other.gguf").write_bytes(other)
    names = [part.name for part in parts]
    with origins.registry(tmp_path) as host:
        uri, login = f"oci://{host}/team/m", {"credentials": pull_secret(tmp_path / "secret", host)}
        digest = oras_push(f"{host}/team/m:latest", site, *reversed(names), "t.jinja")
        with offered(uri, supplied={"chat_template": f"{uri}#t.jinja"}, **login) as first:
            assert read(first) == joined and read_supplied(first) == {"chat_template": b"template"}
            assert first.name == "m" and first.content.startswith(digest)

        oras_push(f"{host}/team/m:latest", site, "m.gguf", "other.gguf")
        for reference, pinned in [(f"{uri}@{digest}", None), (f"{uri}:latest", first.weights)]:
            with offered(reference, pinned=pinned, **login) as again:
                assert read(again) == joined
        assert "add #FILE to choose from m.gguf, other.gguf" in refusal(uri, **login)
        assert refusal(f"{uri}#m.gguf", digest=digest_of(other), **login).startswith("DigestMismatch")
        assert "has no v9 of team/m" in refusal(f"{uri}:v9", **login)
        oras_push(f"{host}/team/m:lacking", site, *names[:2])
        assert "lacks the part m-00003-of-00003.gguf" in refusal(f"{uri}:lacking", **login)

        assert "it needs credentials" in refusal(uri)
        assert "check the name and the credentials" in refusal(
            uri, credentials=pull_secret(tmp_path / "wrong", host, "hush-wrong")
        )
        assert f"a login for {host}" in refusal(uri, credentials=pull_secret(tmp_path / "far", "localhost:1"))
        (tmp_path / "secret/.dockerconfigjson").rename(tmp_path / "secret/config.json")
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "secret"))
        with offered(f"{uri}#m.gguf", digest=digest_of(whole)) as checked:
            assert read(checked) == whole


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "blobs").mkdir()
    with range_server(tmp_path / "blobs", origins.TokenRegistry, token="hush-1", login=None) as server:

        def put(data, media_type, tag=None):
            for name in filter(None, [digest_of(data), tag]):
                (server.folder / name).write_bytes(data)
            return {"mediaType": media_type, "digest": digest_of(data), "size": len(data)}

        def publish(*layers, tag="latest"):
            manifest = json.dumps({"schemaVersion": 2, "layers": [put(*layer) for layer in layers]})
            return put(manifest.encode(), "application/vnd.oci.image.manifest.v1+json", tag)

        server.put, server.publish = put, publish
        server.uri = server.url.replace("http", "oci") + "/ai/m"
        yield server


@pytest.mark.parametrize("private", [False, True])
def test_tokens_are_renewed_and_stay_away_from_the_blobs_host(hub, parts, joined, tmp_path, private):
    hub.publish(*((part.read_bytes(), DOCKER) for part in parts), (b"projector", f"{DOCKER}.mmproj"))
    options = {}
    if private:
        login = f"{origins.REGISTRY_USER}:{origins.REGISTRY_PASSWORD}"
        hub.login = "Basic " + base64.b64encode(login.encode()).decode()
        assert refusal(hub.uri).startswith("ModelForbidden")
        options["credentials"] = pull_secret(tmp_path / "secret", f"{hub.url}/v1/")
    with offered(hub.uri, **options) as location:
        hub.token = "hush-2"
        assert read(location) == joined and "hush" not in location.model_dump_json()
    assert {r.headers.get("Authorization") for r in hub.requests if r.path.startswith("/cdn")} == {None}


def test_an_ollama_model_comes_through_an_index_and_a_mirror(hub, whole):
    entry = hub.publish((whole, OLLAMA), (b"{{ .Prompt }}", "application/vnd.ollama.image.template"))
    attestation = hub.publish(tag=None) | {
        "annotations": {"vnd.docker.reference.type": "attestation-manifest"}
    }
    hub.put(json.dumps({"manifests": [entry, attestation]}).encode(), "", "8b")
    with offered("oci://localhost:1/ai/m:8b", endpoint=hub.url) as location:
        assert read(location) == whole and location.content.startswith(entry["digest"])


@pytest.mark.parametrize("status", [400, 404, 500])
def test_a_pin_holds_on_a_registry_that_gives_manifests_only_by_tag(hub, whole, other, status):
    hub.intercept = lambda handler: "/manifests/sha256:" in handler.path and handler.answer(status)
    digest, uri = hub.publish((whole, OLLAMA), tag="8b")["digest"], f"{hub.uri}:8b"
    with offered(uri) as first:
        for reference, pinned in [(uri, first.content), (f"{uri}@{digest}", None)]:
            with offered(reference, pinned=pinned) as again:
                assert again.revision == first.revision and read(again) == whole
    moved = hub.publish((other, OLLAMA), tag="8b")["digest"]
    assert f"its tag 8b now names {moved}" in refusal(uri, pinned=first.content)


def test_a_projector_with_the_models_media_type_is_passed_over(hub, whole, parts, joined, projector):
    pieces = [part.read_bytes() for part in parts]
    for blobs, expected in [
        ([whole, projector], whole),
        ([projector, whole], whole),
        ([*pieces, projector], joined),
    ]:
        hub.publish(*((blob, OLLAMA) for blob in blobs))
        with offered(hub.uri) as location:
            assert read(location) == expected
    hub.publish((projector, OLLAMA), (projector, OLLAMA))
    assert "projector" in refusal(hub.uri)


@pytest.mark.parametrize("media_type", [DOCKER, "application/octet-stream"])
def test_layers_that_are_named_as_companions_are_passed_over(hub, whole, companions, media_type):
    layers = [
        hub.put(data, media_type) | {"annotations": {"org.opencontainers.image.title": name}}
        for name, data in (companions | {"m-Q8_0.gguf": whole}).items()
    ]
    hub.put(json.dumps({"layers": layers}).encode(), "", "latest")
    with offered(hub.uri) as location:
        assert read(location) == whole


def test_what_would_be_served_wrongly_is_refused(hub, whole, other):
    hub.publish((whole, OLLAMA), (b"LoRA", "application/vnd.ollama.image.adapter"))
    assert "has a LoRA adapter" in refusal(hub.uri)
    hub.publish((b"tar", "application/vnd.oci.image.layer.v1.tar+gzip"))
    assert "has no GGUF; it has application/vnd.oci.image.layer.v1.tar+gzip" in refusal(hub.uri)
    first, second = hub.publish((other, DOCKER)), hub.publish((whole, DOCKER))
    hub.put(json.dumps({"manifests": [first, second]}).encode(), "", "index")
    assert "add @DIGEST to choose" in refusal(f"{hub.uri}:index")
    hub.put(b'{"layers": [{"digest": "../x"}]}', "", "odd")
    assert "not an OCI manifest" in refusal(f"{hub.uri}:odd")

    (hub.folder / first["digest"]).write_bytes((hub.folder / "latest").read_bytes())
    assert refusal(f"{hub.uri}@{first['digest']}").startswith("DigestMismatch")
    (hub.folder / digest_of(whole)).write_bytes(other)
    hub.ranges = False
    assert refusal(hub.uri).startswith("DigestMismatch")
