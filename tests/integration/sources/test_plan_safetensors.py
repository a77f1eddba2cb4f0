"""`layerline plan` on a repository of safetensors, which it must neither download nor convert."""

import json

import pytest
from typer.testing import CliRunner

from layerline.errors import LayerlineError
from layerline_cli.app import app
from support import models
from support.origins import Hub, digest_of
from support.range_server import range_server

COMMIT = "c" * 40


def plan(*arguments):
    result = CliRunner().invoke(app, ["plan", *map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout) | {"model": result.stderr}


@pytest.fixture(scope="module")
def original():
    return models.original("135M")


@pytest.fixture(scope="module")
def converted():
    return models.converted("135M", "Q8_0")


@pytest.fixture
def hub(original, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "downloads"))
    (tmp_path / "commits").mkdir()
    (tmp_path / "commits" / COMMIT).symlink_to(original)
    with range_server(tmp_path / "commits", Hub, token=None, stated=None, refs={"main": COMMIT}) as server:
        server.flags = ["--endpoint", server.url]
        yield server


def test_the_plan_is_that_of_the_conversion_and_takes_only_the_table(hub, converted, tmp_path):
    shards = ["--shard", "450Mi", "--shard", "380Mi"]
    expected = plan(converted, *shards)
    unchecked = {"model": "the digest is not checked, since only the header is read\n"}
    assert plan("hf://org/repo", *shards, *hub.flags, "--digest", digest_of(b"")) == expected | unchecked
    with (hub.folder / COMMIT / "model.safetensors").open("rb") as file:
        table = 8 + int.from_bytes(file.read(8), "little")
    assert sum(request.sent for request in hub.requests if ".safetensors" in request.path) == table + 1
    assert not list(tmp_path.rglob("*.gguf"))


def test_a_smaller_conversion_is_named(hub):
    with pytest.raises(LayerlineError, match="largest quantisation that fits is hf://org/repo:Q8_0,"):
        plan("hf://org/repo:F16", "--shard", "540Mi", *hub.flags)


@pytest.mark.parametrize("start", [b"\xff" * 8, b"\2" + bytes(7) + b"[]", b"\7" + bytes(7) + b'{"a":1}'])
def test_a_file_without_a_table_is_refused(hub, original, start):
    (folder := hub.folder / COMMIT).unlink()
    folder.mkdir()
    for file in original.glob("*.json"):
        (folder / file.name).symlink_to(file)
    (folder / "model.safetensors").write_bytes(start + bytes(99))
    with pytest.raises(LayerlineError, match=r"model\.safetensors does not start with a table of tensors"):
        plan("hf://org/repo", "--shard", "1Gi", *hub.flags)
