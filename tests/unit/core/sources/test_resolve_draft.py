"""Finding, pinning, checking and planning for a draft model."""

import contextlib
import hashlib
import json

import gguf
import pytest
from typer.testing import CliRunner

from layerline.errors import LayerlineError
from layerline.sources.model_reader import ModelReader
from layerline.sources.options import SourceOptions
from layerline.sources.resolve import resolve
from layerline.sources.server.range_server import SourceServer
from layerline.sources.uri import parse_uri
from layerline_cli.app import app
from layerline_coordinator.serving.model import open_model
from support.range_server import range_server
from support.runtime import served_file
from support.tiny import END, TOKENS, other_vocabulary, write_tiny_model, write_with_draft


@pytest.fixture
def pair(tmp_path):
    return write_with_draft(tmp_path, layers=4)


@contextlib.contextmanager
def served(uri, draft, **options):
    with contextlib.closing(SourceServer("127.0.0.1", 0)) as source:
        source.model = resolve(
            parse_uri(str(uri)), lambda *_: None, SourceOptions(draft=str(draft), **options)
        )
        yield source.location_of(source.model, "127.0.0.1")


def bytes_at(location):
    return b"".join(ModelReader(location).read(0, location.size))


def refusal(uri, draft, **options):
    with pytest.raises(LayerlineError) as raised, served(uri, draft, **options) as location:
        open_model(location)
    return raised.value.reason, str(raised.value)


def test_a_draft_makes_a_new_revision_of_the_same_weights(pair):
    with served_file(pair[0]) as alone, served(*pair) as both:
        assert both.revision != alone.revision and both.weights == alone.weights
        assert [bytes_at(both), bytes_at(both.draft)] == [path.read_bytes() for path in pair]


def test_the_pin_and_the_digest_hold_the_draft_to_its_bytes(pair):
    digest = "sha256:" + hashlib.sha256(pair[1].read_bytes()).hexdigest()
    with served(*pair, draft_digest=digest) as first, served(*pair, pinned=first.content) as again:
        assert again.content == first.content
    write_tiny_model(pair[1], layers=1)
    for options, reason in [
        ({"pinned": first.content}, "ModelChanged"),
        ({"draft_digest": digest}, "DigestMismatch"),
    ]:
        found, message = refusal(*pair, **options)
        assert found == reason and message.startswith("the draft model: ")


def test_credentials_go_with_the_draft_only_to_the_models_own_server(pair, tmp_path):
    (keys := tmp_path / "keys").mkdir()
    (keys / "token").write_text("hush")
    with range_server(tmp_path) as own, range_server(tmp_path) as other:
        own.intercept = lambda handler: (
            handler.headers["Authorization"] != "Bearer hush" and handler.answer(401)
        )
        for server in (own, other):
            uris = f"{own.url}/{pair[0].name}", f"{server.url}/{pair[1].name}"
            with served(*uris, credentials=keys) as location:
                assert bytes_at(location.draft) == pair[1].read_bytes()
                assert "hush" not in location.model_dump_json()
    assert other.requests and not any("Authorization" in request.headers for request in other.requests)


def vocabulary_with(last, kind):
    def edit(writer, _):
        for key in ("tokens", "token_type"):
            del writer.kv_data[0][f"tokenizer.ggml.{key}"]
        writer.add_token_list([*TOKENS[:END], last])
        writer.add_token_types([gguf.TokenType.NORMAL] * END + [kind])

    return edit


def test_only_special_tokens_may_differ(pair, tmp_path):
    def draft(edit):
        return write_tiny_model(tmp_path / "other.gguf", layers=1, edit=edit)

    with served(pair[0], draft(vocabulary_with("<stop>", gguf.TokenType.CONTROL))) as location:
        assert open_model(location).profile.draft.weight_bytes
    for edit, words in [
        (other_vocabulary, f"its token 0 is {TOKENS[1]!r} and the model's is {TOKENS[0]!r}"),
        (vocabulary_with("ba", gguf.TokenType.NORMAL), f"its token {END} is 'ba'"),
    ]:
        reason, message = refusal(pair[0], draft(edit))
        assert reason == "DraftMismatch" and words in message


def planned(*arguments):
    result = CliRunner().invoke(app, ["plan", *map(str, arguments), "--json"], catch_exceptions=False)
    return [shard["memory"] for shard in json.loads(result.stdout)["shards"]]


def test_the_plan_counts_the_draft_on_the_last_stage_alone(pair, tmp_path):
    groups = [
        {
            "name": name,
            "layers": {"start": start, "end": start + 2},
            "resources": {"limits": {"memory": "1Gi"}},
        }
        for name, start in [("a", 0), ("b", 2)]
    ]

    def manifest(**fields):
        spec = {"model": {"uri": "pvc://claim/a.gguf", **fields}, "shards": groups}
        (tmp_path / "ic.yaml").write_text(json.dumps({"kind": "InferenceCluster", "spec": spec}))
        return pair[0], "-f", tmp_path / "ic.yaml"

    first, last = planned(*manifest())
    with range_server(tmp_path) as server:
        same, heavier = planned(*manifest(draft={"uri": f"{server.url}/{pair[1].name}"}))
    assert planned(*manifest(draft={"uri": "pvc://claim/b.gguf"}), "--draft-model", pair[1]) == [
        same,
        heavier,
    ]
    assert same == first and heavier["workspace"] > last["workspace"]
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(pair[1]).tensors)
    assert stored <= heavier["weights"] - last["weights"] < 1.1 * stored
    # The draft model's pool is four contexts, of two layers, with keys and values for two heads of 16 halves.
    assert heavier["kv"] - last["kv"] == 4 * 512 * 2 * 2 * 2 * 16 * 2
