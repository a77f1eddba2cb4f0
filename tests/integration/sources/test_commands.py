"""What the commands do with a remote model, and what they say of it."""

import json

import httpx
import pytest
from typer.testing import CliRunner

from layerline.errors import LayerlineError
from layerline.sources.model_reader import read_model_header
from layerline.sources.status import SourceStatus
from layerline_cli.app import app
from support.origins import digest_of, read
from support.processes import eventually, free_port, serving, started
from support.range_server import range_server

MANIFEST = """\
kind: InferenceCluster
spec:
  model: {uri: "s3://site/m-00001-of-00003.gguf", endpoint: "%s", tokenizer: {uri: "pvc://a/b"}}
  cache: {tokens: 4096, keyType: f32}
  shards: [{name: a, resources: {limits: {memory: 1Gi}}}]
"""


def layerline(*arguments):
    """In this process, since a new one costs more than these tests."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("ranges", [True, False])
def test_plan_reads_only_the_header(site, whole, web, ranges):
    header = len(whole) - sum(
        t.size for t in read_model_header(web.location("m.gguf"), vocabulary=False).tensors.values()
    )
    with (site / "m.gguf").open("ab") as file:
        file.truncate(1 << 30)
    with range_server(site, ranges=ranges) as server:
        uri = server.url.replace("//", "//me:hush@") + "/m.gguf?hush"
        result = layerline("plan", uri, "--shard", "1Gi", "--json", "--digest", digest_of(b""))
    assert json.loads(result.stdout)["model"] == f"{server.url}/m.gguf"
    assert result.stderr == "the digest is not checked, since only the header is read\n"
    assert server.sent < (header + (65 << 10) if ranges else 32 << 20)  # or what fits in sockets' buffers


def test_plan_takes_a_manifests_source_and_options(site, tmp_path):
    def kv(*flags):
        result = layerline("plan", "-f", tmp_path / "ic.yaml", "--json", *flags)
        assert "not checked, since pvc://a/b" in result.stderr
        return json.loads(result.stdout)["shards"][0]["memory"]["kv"]

    with range_server(site.parent) as bucket:
        (tmp_path / "ic.yaml").write_text(MANIFEST % bucket.url)
        assert kv() / kv("--value-type", "f32") == (4 + 2) / (4 + 4)


def test_plan_refuses_what_serve_would(site):
    with pytest.raises(LayerlineError, match="choose one"):
        layerline("plan", site / "m.gguf", "--shard", "1Gi", "--mmap", "--mlock")
    with pytest.raises(LayerlineError, match="template"):
        layerline("plan", site / "m.gguf", "--shard", "1Gi", "--chat-template-text", "{% for %}")


def test_serve_takes_a_signed_url_a_template_and_options(web, site, whole, monkeypatch):
    (site / "t.jinja").write_text("{{ messages and raise_exception('the supplied one') }}")
    monkeypatch.setenv("LAYERLINE_KEY_TYPE", "f32")
    uri = web.url.replace("//", "//me:hush@") + "/m.gguf?hush"
    with serving(uri, "--digest", digest_of(whole), "--chat-template", f"{web.url}/t.jinja?hush") as server:
        answer = server.post("/v1/completions", json={"prompt": "a", "max_tokens": 2}).json()
        chat = server.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "a"}]})
        assert "hush" not in server.get("/v1/cluster").text + server.process.log()
    assert (
        answer["system_fingerprint"].startswith(digest_of(whole) + "~")
        and "+" in answer["system_fingerprint"]
    )
    assert "the supplied one" in chat.text


def test_a_source_pod_reports_a_full_disk_and_waits_for_a_missing_file(web, site, whole):
    def status(port):
        response = httpx.get(f"http://127.0.0.1:{port}/status", trust_env=False)
        return SourceStatus.model_validate_json(response.text)

    web.ranges, ports = False, (free_port(), free_port())
    with (
        started("source", f"{web.url}/m.gguf", "--port", ports[0], "--disk-limit", "100Ki"),
        started("source", f"{web.url}/late.gguf", "--port", ports[1]),
    ):
        assert eventually(lambda: status(ports[0]).problem).reason == "DiskFull"
        assert eventually(lambda: status(ports[1]).problem).reason == "ModelNotFound"
        (site / "m.gguf").rename(site / "late.gguf")
        assert read(eventually(lambda: status(ports[1]).location)) == whole


@pytest.mark.parametrize("uri", ["s3://site/m.gguf", "hf://org/repo"])
@pytest.mark.parametrize("repeated", [False, True])
def test_a_manifests_endpoint_is_not_shown_the_users_own_keys(web, tmp_path, monkeypatch, uri, repeated):
    for name in ("HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "hush")
    (tmp_path / "ic.yaml").write_text((MANIFEST % web.url).replace("s3://site/m-00001-of-00003.gguf", uri))
    with pytest.raises(LayerlineError):
        layerline("plan", "-f", tmp_path / "ic.yaml", *(["--endpoint", web.url] if repeated else []))
    assert {"hush" in str(request.headers) for request in web.requests} == {repeated}
